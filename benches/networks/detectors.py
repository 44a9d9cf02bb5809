"""Whole detectors, from voxels to the maps of their heads, as OpenPCDet configures them."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .models import build_centerpoint, build_second

BEV_CHANNELS = 256
NECK_CHANNELS = 512


def append_norm_and_relu(conv: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU())


def build_dense_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return append_norm_and_relu(nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False))


class ParallelBranches(nn.ModuleList):
    """Concatenates the results of its modules on one input."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.cat([branch(input) for branch in self], dim=1)


class Neck(nn.Module):
    """Six convolutions at each of two resolutions, whose results are joined at the finer one."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            build_dense_block(BEV_CHANNELS, 128), *(build_dense_block(128, 128) for _ in range(5))
        )
        coarse = nn.Sequential(build_dense_block(128, 256, stride=2), *(build_dense_block(256, 256) for _ in range(5)))
        coarse.append(append_norm_and_relu(nn.ConvTranspose2d(256, NECK_CHANNELS // 2, 2, stride=2, bias=False)))
        projection = append_norm_and_relu(nn.ConvTranspose2d(128, NECK_CHANNELS // 2, 1, bias=False))
        self.join = ParallelBranches([projection, coarse])

    def forward(self, input: Tensor) -> Any:
        return self.join(self.fine(input))


class Detector(nn.Module):
    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.neck, self.head = backbone, Neck(), head

    def forward(self, input: Any) -> Any:
        return self.head(self.neck(self.backbone(input).dense().flatten(1, 2)))


def build_anchor_detector(library: ModuleType, in_channels: int) -> nn.Module:
    """Returns SECOND for KITTI: 6 anchors, each with 3 class scores, 7 box values and 2 direction scores."""
    head = ParallelBranches(nn.Conv2d(NECK_CHANNELS, 6 * count, 1) for count in (3, 7, 2))
    return Detector(build_second(library, in_channels), head)


def build_center_detector(library: ModuleType, in_channels: int) -> nn.Module:
    """Returns CenterPoint for nuScenes: 6 tasks, each with a heatmap and 5 regressions."""
    channel_counts = [count for class_count in (1, 2, 2, 1, 2, 2) for count in (class_count, 2, 1, 3, 2, 2)]
    branches = (build_dense_block(64, 64).append(nn.Conv2d(64, count, 3, padding=1)) for count in channel_counts)
    head = nn.Sequential(build_dense_block(NECK_CHANNELS, 64), ParallelBranches(branches))
    return Detector(build_centerpoint(library, in_channels), head)
