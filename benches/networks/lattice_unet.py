"""The benchmark's U-Net, written against the APIs of MinkowskiEngine and TorchSparse."""

from itertools import pairwise
from types import ModuleType
from typing import Any

from torch import nn

from .models import UNet34


class Layers:
    """Builds the layers of `library`, which has the API of either."""

    def __init__(self, library: ModuleType) -> None:
        self._library, self._is_minkowski = library, hasattr(library, "MinkowskiConvolution")

    def build_conv(self, channels: tuple[int, int], size: int, stride: int = 1, is_transposed: bool = False) -> Any:
        library = self._library
        if not self._is_minkowski:
            return library.nn.Conv3d(*channels, size, stride, transposed=is_transposed)
        layer_type = library.MinkowskiConvolutionTranspose if is_transposed else library.MinkowskiConvolution
        return layer_type(*channels, size, stride, dimension=3)

    def build_relu(self) -> Any:
        return self._library.MinkowskiReLU() if self._is_minkowski else self._library.nn.ReLU()

    def append_norm(self, conv: Any) -> nn.Sequential:
        norm_type = self._library.MinkowskiBatchNorm if self._is_minkowski else self._library.nn.BatchNorm
        return nn.Sequential(conv, norm_type(conv.out_channels))

    def append_norm_and_relu(self, conv: Any) -> nn.Sequential:
        return self.append_norm(conv).append(self.build_relu())


class ResidualBlock(nn.Module):
    def __init__(self, layers: Layers, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.branch = layers.append_norm_and_relu(layers.build_conv((in_channels, out_channels), 3))
        self.branch.extend(layers.append_norm(layers.build_conv((out_channels, out_channels), 3)))
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels:
            self.shortcut = layers.append_norm(layers.build_conv((in_channels, out_channels), 1))
        self.relu = layers.build_relu()

    def forward(self, input: Any) -> Any:
        return self.relu(self.branch(input) + self.shortcut(input))


def build_residual_stage(layers: Layers, in_channels: int, out_channels: int, block_count: int) -> nn.Sequential:
    channel_counts = [in_channels] + [out_channels] * block_count
    return nn.Sequential(*(ResidualBlock(layers, *channels) for channels in pairwise(channel_counts)))


class LatticeUNet34(nn.Module):
    """It has the layers of `UNet34`."""

    def __init__(self, library: ModuleType, in_channels: int) -> None:
        super().__init__()
        layers, self.concatenate = Layers(library), library.cat
        self.stem = layers.append_norm_and_relu(layers.build_conv((in_channels, UNet34.ENCODER_CHANNELS[0]), 5))
        self.encoders, self.upsamplers, self.decoders = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level, (skip_channels, coarse_channels) in enumerate(pairwise(UNet34.ENCODER_CHANNELS)):
            encoder = layers.append_norm_and_relu(layers.build_conv((skip_channels, coarse_channels), 2, 2))
            block_count = UNet34.ENCODER_BLOCK_COUNTS[level + 1]
            self.encoders.append(encoder + build_residual_stage(layers, coarse_channels, coarse_channels, block_count))

            out_channels, decoded_channels = UNet34.DECODER_CHANNELS[level : level + 2]
            conv = layers.build_conv((decoded_channels, out_channels), 2, 2, is_transposed=True)
            self.upsamplers.insert(0, layers.append_norm_and_relu(conv))
            decoder = build_residual_stage(
                layers, out_channels + skip_channels, out_channels, UNet34.DECODER_BLOCK_COUNT
            )
            self.decoders.insert(0, decoder)

    def forward(self, input: Any) -> Any:
        hidden, skips = self.stem(input), []
        for encoder in self.encoders:
            skips.append(hidden)
            hidden = encoder(hidden)
        for upsampler, decoder in zip(self.upsamplers, self.decoders, strict=True):
            hidden = decoder(self.concatenate([upsampler(hidden), skips.pop()]))
        return hidden
