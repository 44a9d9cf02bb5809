"""Compiles the GPU kernels of all new layers together, when the first of them runs."""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from .. import _native
from .autocast import get_autocast_dtype
from .geometry import Geometry

# A layer's weight, its geometry, whether it inverts that, its input and output channel counts, and its groups.
KernelDescription = tuple[Tensor, Geometry, bool, tuple[int, int], int]
_pending_layers: WeakSet[Any] = WeakSet()
has_pending_layers = False


def register_pending_layer(layer: Any) -> None:
    """Registers a convolution that has not run yet. Its `_describe_kernels` takes all pending layers."""
    global has_pending_layers
    _pending_layers.add(layer)
    has_pending_layers = True


def compile_pending_layers(features: Tensor) -> None:
    """Compiles the kernels of the pending layers on the GPU of `features`, in the current modes."""
    global has_pending_layers
    has_pending_layers = False
    layers = list(_pending_layers)
    _pending_layers.clear()
    descriptions = (layer._describe_kernels(layers) for layer in layers)
    configs = {
        (geometry, is_inverse, str(get_autocast_dtype(features) or weight.dtype), channel_counts, groups)
        for weight, geometry, is_inverse, channel_counts, groups in filter(None, descriptions)
        if weight.device == features.device
    }
    _native.precompile_layers(features.get_device(), list(configs), torch.is_grad_enabled())
