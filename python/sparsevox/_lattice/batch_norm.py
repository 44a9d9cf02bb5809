"""Runs a `BatchNorm1d` module with the library's kernels, which need fewer launches than torch's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._native import frozen_batch_norm
from .._torch.batch_norm_function import apply_batch_norm
from .._torch.compat import get_running_statistics, get_weight_and_bias, has_no_forward_hooks
from .._torch.fusion import match_training_norm


def try_batch_norm(norm: Any, features: Tensor) -> Tensor | None:
    """Returns `norm(features)`, or None for the settings and tensors that only torch's own module supports."""
    if type(features) is not Tensor or features.dim() != 2:
        return None
    if norm.training:
        arguments = match_training_norm((norm,), features) if features.shape[0] > 1 else None
        return None if arguments is None else apply_batch_norm(features, *arguments)
    (mean, variance, _), (scale, shift) = get_running_statistics(norm), get_weight_and_bias(norm)
    if variance is None or is_compiling() or not has_no_forward_hooks(norm):
        return None
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (features, scale, shift)):
        return None
    return frozen_batch_norm(features, (mean, variance, scale, shift, norm.eps, 1.0))
