"""Residual blocks. `downsample` is a module that converts the input to the output's channels and coordinates."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..convolution import MinkowskiConvolution
from ..nonlinearity import MinkowskiReLU
from ..normalization import MinkowskiBatchNorm


class _ResidualBlock(nn.Module):
    """Has the modules `conv1`, `norm1`, `conv2` and so on."""

    expansion = 1
    # The kernel size of each convolution. The first of size 3 has the block's stride.
    _kernel_sizes: tuple[int, ...]

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        sizes = self._kernel_sizes
        channel_counts = [inplanes, *[planes] * (len(sizes) - 1), planes * self.expansion]
        for index, size in enumerate(sizes):
            conv = MinkowskiConvolution(
                channel_counts[index],
                channel_counts[index + 1],
                kernel_size=size,
                stride=stride if index == sizes.index(3) else 1,
                dilation=dilation if size > 1 else 1,
                dimension=dimension,
            )
            self.add_module(f"conv{index + 1}", conv)
            self.add_module(f"norm{index + 1}", MinkowskiBatchNorm(conv.out_channels, momentum=bn_momentum))
        self.relu = MinkowskiReLU(inplace=True)
        self.downsample = downsample

    def forward(self, x: Any) -> Any:
        output = x
        for index in range(1, len(self._kernel_sizes) + 1):
            output = output if index == 1 else self.relu(output)
            output = getattr(self, f"norm{index}")(getattr(self, f"conv{index}")(output))
        output += x if self.downsample is None else self.downsample(x)
        return self.relu(output)


class BasicBlock(_ResidualBlock):
    """Two convolutions of size 3."""

    _kernel_sizes = (3, 3)


class Bottleneck(_ResidualBlock):
    """Convolutions of size 1, 3 and 1. The output has `planes * expansion` channels."""

    expansion = 4
    _kernel_sizes = (1, 3, 1)
