"""The convolution layer."""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch import nn

from ...._lattice.conv import get_typical_geometry
from ...._torch.compat import get_kernel_and_bias
from ...._torch.precompile import KernelDescription, register_pending_layer
from ...._torch.torch_compile import no_partial_graph
from ..._coordinates import is_legacy
from ...tensor import SparseTensor
from ...utils.utils import make_ntuple
from ..functional._layer import plan_layer
from ..functional.conv import apply_convolution, bind_options

_LEGACY_PARAMETERS = ("dilation", "bias", "transposed")
_PARAMETERS = ("padding", *_LEGACY_PARAMETERS, "generative", "config")


class Conv3d(nn.Module):
    """A convolution whose `kernel` is `[taps, in, out]`, in the order of `get_kernel_offsets`.

    After `stride`, 2.1 has `padding=0, dilation=1, bias=False, transposed=False, generative=False, config=None`. 1.4
    has only `dilation`, `bias` and `transposed`. As in both releases, `dilation` has no effect.
    """

    bias: nn.Parameter | None

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Any = 3, stride: Any = 1, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__()
        options = bind_options(_LEGACY_PARAMETERS if is_legacy() else _PARAMETERS, args, kwargs)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride = make_ntuple(kernel_size, 3), make_ntuple(stride, 3)
        axes = zip(self.kernel_size, self.stride, make_ntuple(options.get("padding", 0), 3), strict=True)
        self.padding = tuple(size // 2 if size % 2 and step == 1 else padding for size, step, padding in axes)
        self.dilation, self._config = options.get("dilation", 1), options.get("config")
        self.transposed, self.generative = options.get("transposed", False), options.get("generative", False)
        if self.generative and not self.transposed:
            raise ValueError("transposed: expected True for a generative layer, got False")
        plan_layer(self.kernel_size, self.stride, self.padding, None)  # validates the settings
        self.kernel_volume = prod(self.kernel_size)
        is_matrix = self.kernel_volume == 1 and (is_legacy() or prod(self.stride) == 1)
        self.kernel = nn.Parameter(torch.empty((self.kernel_volume, in_channels, out_channels)[is_matrix:]))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if options.get("bias") else None)
        self.reset_parameters()
        register_pending_layer(self)

    def reset_parameters(self) -> None:
        bound = ((self.out_channels if self.transposed else self.in_channels) * self.kernel_volume) ** -0.5
        for parameter in (self.kernel, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def _describe_kernels(self, _: list[Any]) -> KernelDescription | None:
        if self.kernel_volume == prod(self.stride) == 1:
            return None
        geometry = get_typical_geometry(
            plan_layer(self.kernel_size, self.stride, self.padding, None).window, self.stride
        )
        return self.kernel, geometry, self.transposed, (self.in_channels, self.out_channels), 1

    @no_partial_graph
    def forward(self, input: SparseTensor) -> SparseTensor:
        (kernel, bias), window = get_kernel_and_bias(self), (self.kernel_size, self.stride, self.padding)
        return apply_convolution(input, kernel, bias, window, self._config, self.transposed, self.generative)

    def extra_repr(self) -> str:
        settings = f"kernel_size={self.kernel_size}, stride={self.stride}, transposed={self.transposed}"
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"
