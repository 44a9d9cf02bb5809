"""Convolutions whose kernel is stored as `[taps, in, out]`."""

from __future__ import annotations

import torch
from torch import Tensor

from .._torch import precompile
from .._torch.conv_function import convolve
from .._torch.geometry import Geometry
from .._torch.sites import KernelMap
from .._torch.tap_order import TapOrder
from .planning import Integers, Window


def convolve_taps(
    features: Tensor, kernel: Tensor, order: TapOrder, bias: Tensor | None, kernel_map: KernelMap, groups: int = 1
) -> Tensor:
    if precompile.has_pending_layers and type(features) is Tensor and features.is_cuda:
        precompile.compile_pending_layers(features)
    return convolve(features, kernel, bias, kernel_map, groups, order)


def convolve_pointwise(features: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    if features.dim() != 2 or features.shape[1] != kernel.shape[0]:
        raise ValueError(f"features: expected shape [rows, {kernel.shape[0]}], got {list(features.shape)}")
    return torch.mm(features, kernel) if bias is None else torch.addmm(bias, features, kernel)


def get_typical_geometry(window: Window, stride: Integers) -> Geometry:
    """Returns a geometry that needs the same GPU kernels as the layer usually does."""
    if window.is_centered() and set(stride) == {1}:
        return Geometry("submanifold", window.kernel, (), (), window.dilation)
    return Geometry("floor", window.kernel, stride, window.padding, window.dilation)
