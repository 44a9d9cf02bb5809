"""The benchmark's networks. Each takes a `library`: a module with the API of `spconv.pytorch`."""

from collections.abc import Callable
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
from torch import nn


def build_conv_block(library: ModuleType, conv: Any) -> nn.Module:
    """Returns `conv` followed by batch normalization and ReLU."""
    block: nn.Module = library.SparseSequential(conv, nn.BatchNorm1d(conv.out_channels), nn.ReLU())
    return block


def build_submanifold_conv(library: ModuleType, in_channels: int, out_channels: int, level: int) -> Any:
    """Returns a 3x3x3 convolution that shares its kernel map with the others of resolution `level`."""
    return library.SubMConv3d(in_channels, out_channels, 3, padding=1, bias=False, indice_key=f"subm{level}")


def build_submanifold_block(library: ModuleType, in_channels: int, out_channels: int, level: int) -> nn.Module:
    return build_conv_block(library, build_submanifold_conv(library, in_channels, out_channels, level))


class ResidualBlock(nn.Module):
    """ResNet's basic block, with a 1x1x1 projection on the shortcut if the channel count changes."""

    def __init__(self, library: ModuleType, in_channels: int, out_channels: int, level: int) -> None:
        super().__init__()
        self.conv1 = build_submanifold_conv(library, in_channels, out_channels, level)
        self.norm1 = nn.BatchNorm1d(out_channels)
        self.conv2 = build_submanifold_conv(library, out_channels, out_channels, level)
        self.norm2 = nn.BatchNorm1d(out_channels)
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels:
            projection = library.SubMConv3d(in_channels, out_channels, 1, bias=False)
            self.shortcut = library.SparseSequential(projection, nn.BatchNorm1d(out_channels))

    def forward(self, input: Any) -> Any:
        hidden = self.conv1(input)
        hidden = hidden.replace_feature(self.norm1(hidden.features).relu())
        hidden = self.conv2(hidden)
        return hidden.replace_feature((self.norm2(hidden.features) + self.shortcut(input).features).relu())


def build_detection_backbone(
    library: ModuleType,
    in_channels: int,
    stage_channels: tuple[int, int, int, int],
    block_counts: tuple[int, int, int, int],
    build_block: Callable[[ModuleType, int, int, int], nn.Module],
) -> nn.Module:
    """Returns four stages with strides 1, 2, 4 and 8, and an output convolution that reduces only the height."""
    stage_inputs = [build_submanifold_block(library, in_channels, stage_channels[0], 0)]
    for channels, padding in zip(pairwise(stage_channels), (1, 1, (0, 1, 1)), strict=True):
        conv = library.SparseConv3d(*channels, 3, stride=2, padding=padding, bias=False)
        stage_inputs.append(build_conv_block(library, conv))

    backbone = nn.Sequential()
    for level, channel_count in enumerate(stage_channels):
        backbone.append(stage_inputs[level])
        backbone.extend(build_block(library, channel_count, channel_count, level) for _ in range(block_counts[level]))
    output_conv = library.SparseConv3d(stage_channels[-1], 128, (3, 1, 1), stride=(2, 1, 1), bias=False)
    return backbone.append(build_conv_block(library, output_conv))


def build_second(library: ModuleType, in_channels: int) -> nn.Module:
    """Returns the sparse backbone of SECOND (Yan et al., 2018), as OpenPCDet configures it."""
    return build_detection_backbone(library, in_channels, (16, 32, 64, 64), (1, 2, 2, 2), build_submanifold_block)


def build_centerpoint(library: ModuleType, in_channels: int) -> nn.Module:
    """Returns the residual sparse backbone of CenterPoint (Yin et al., 2021)."""
    return build_detection_backbone(library, in_channels, (16, 32, 64, 128), (2, 2, 2, 2), ResidualBlock)


def build_residual_stage(
    library: ModuleType, in_channels: int, out_channels: int, level: int, block_count: int
) -> list[nn.Module]:
    channel_counts = [in_channels] + [out_channels] * block_count
    return [ResidualBlock(library, *channels, level) for channels in pairwise(channel_counts)]


class UNet34(nn.Module):
    """MinkUNet34C (Choy et al., 2019) without its classifier. The tuples are indexed by resolution level."""

    ENCODER_CHANNELS = (32, 32, 64, 128, 256)
    ENCODER_BLOCK_COUNTS = (0, 2, 3, 4, 6)
    DECODER_CHANNELS = (96, 96, 128, 256, 256)
    DECODER_BLOCK_COUNT = 2

    def __init__(self, library: ModuleType, in_channels: int) -> None:
        super().__init__()
        stem_conv = library.SubMConv3d(in_channels, self.ENCODER_CHANNELS[0], 5, padding=2, bias=False)
        self.stem = build_conv_block(library, stem_conv)
        self.encoders, self.upsamplers, self.decoders = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level, (skip_channels, coarse_channels) in enumerate(pairwise(self.ENCODER_CHANNELS)):
            key = f"downsample{level}"
            conv = library.SparseConv3d(skip_channels, coarse_channels, 2, stride=2, bias=False, indice_key=key)
            block_count = self.ENCODER_BLOCK_COUNTS[level + 1]
            blocks = build_residual_stage(library, coarse_channels, coarse_channels, level + 1, block_count)
            self.encoders.append(nn.Sequential(build_conv_block(library, conv), *blocks))

            out_channels, decoded_channels = self.DECODER_CHANNELS[level : level + 2]
            conv = library.SparseInverseConv3d(decoded_channels, out_channels, 2, indice_key=key, bias=False)
            self.upsamplers.insert(0, build_conv_block(library, conv))
            joined_channels = out_channels + skip_channels
            blocks = build_residual_stage(library, joined_channels, out_channels, level, self.DECODER_BLOCK_COUNT)
            self.decoders.insert(0, nn.Sequential(*blocks))

    def forward(self, input: Any) -> Any:
        hidden, skip_features = self.stem(input), []
        for encoder in self.encoders:
            skip_features.append(hidden.features)
            hidden = encoder(hidden)
        for upsampler, decoder in zip(self.upsamplers, self.decoders, strict=True):
            hidden = upsampler(hidden)
            hidden = decoder(hidden.replace_feature(torch.cat([hidden.features, skip_features.pop()], dim=1)))
        return hidden


def initialize_weights(model: nn.Module) -> None:
    """Sets the weights of `model` from a fixed seed, so that they are equal in every library.

    The variance of a sparse layer is 3 / fan-in. He's 2 / fan-in assumes that every tap has an input, and would let
    the float16 activations of a sparse network approach underflow.
    """
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            fan_in = parameter.numel() // len(parameter)
            nn.init.normal_(parameter, std=((2 if parameter.dim() == 4 else 3) / fan_in) ** 0.5, generator=generator)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)
