"""Selects the modules after a convolution that its kernels can compute."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from .compat import (
    get_dual_level,
    get_running_statistics,
    get_weight_and_bias,
    has_no_forward_hooks,
    has_no_hooks,
    is_transforming,
)

# Exact types, because a subclass may override anything.
_NORM_TYPES: list[type] = [nn.BatchNorm1d, nn.SyncBatchNorm]
LOCAL_NORM_TYPES: list[type] = [nn.BatchNorm1d]
_RELU_TYPES: list[type] = [nn.ReLU]
_BASE_TENSOR_TYPES = {Tensor, nn.Parameter, type(None)}


def register_fusable_subclasses(*subclasses: type) -> None:
    """Declares that each of `subclasses` computes the same features as the torch module that it derives from."""
    for types in (_NORM_TYPES, LOCAL_NORM_TYPES, _RELU_TYPES):
        types += [subclass for subclass in subclasses if issubclass(subclass, tuple(types))]


def match_epilogue(next_modules: Sequence[Any]) -> tuple[tuple[Any, ...], int]:
    """Matches a batch norm with running statistics and then a ReLU, each optional, in nonempty `next_modules`.

    Returns the `EpilogueArgs` and the number of modules that they replace.
    """
    module, module_count = next_modules[0], 0
    norm_arguments: tuple[Any, ...] = (None, None, None, None, 0.0)
    if type(module) in _NORM_TYPES:
        mean, variance, _ = get_running_statistics(module)
        if module.training or variance is None or not has_no_forward_hooks(module):
            return (), 0
        norm_arguments = (mean, variance, *get_weight_and_bias(module), module.eps)
        module, module_count = next_modules[1] if len(next_modules) > 1 else None, 1
    if type(module) in _RELU_TYPES and has_no_forward_hooks(module):
        return (*norm_arguments, 0.0), module_count + 1
    if type(module) is nn.LeakyReLU and has_no_forward_hooks(module):
        return (*norm_arguments, module.negative_slope), module_count + 1
    return (*norm_arguments, 1.0), module_count


def match_training_norm(next_modules: Sequence[Any], features: Tensor) -> tuple[Any, Any, Any] | None:
    """Returns the arguments of `apply_batch_norm` for the training batch norm `next_modules[0]` and an optional ReLU.

    Returns None for the settings, tensor subclasses and transforms that only torch's own module supports.
    """
    norm = next_modules[0]
    if is_compiling() or is_transforming() or get_dual_level() >= 0 or not has_no_hooks(norm):
        return None
    (scale, shift), epsilon = get_weight_and_bias(norm), norm.eps
    types = _BASE_TENSOR_TYPES
    if type(features) not in types or type(scale) not in types or type(shift) not in types:
        return None
    if type(epsilon) is not float or epsilon <= 0:
        return None
    running = None
    if norm.track_running_stats:
        (mean, variance, batch_count), momentum = get_running_statistics(norm), norm.momentum
        if not (
            type(mean) is type(variance) is type(batch_count) is Tensor
            and mean.is_contiguous()
            and variance.is_contiguous()
        ):
            return None
        if momentum is not None and not (isinstance(momentum, (int, float)) and 0 <= momentum <= 1):
            return None
        running = mean, variance, batch_count, momentum
    has_relu = len(next_modules) > 1 and type(next_modules[1]) in _RELU_TYPES and has_no_hooks(next_modules[1])
    return scale, shift, (epsilon, has_relu, running)
