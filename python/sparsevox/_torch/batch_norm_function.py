"""A training batch norm, the ReLU after it and the convolution before it, as one autograd node."""

from typing import Any

import torch
from torch import Tensor

from .._native import batch_norm as native_batch_norm
from .._native import batch_norm_gradient as native_batch_norm_gradient
from .autocast import cast, cast_vector, get_autocast_dtype
from .compat import get_raw_apply, increment_versions, is_graph_retained
from .conv_function import ConvConfig, apply_conv_function, run_conv_backward, run_conv_forward
from .gradients import batch_norm_backward
from .sites import KernelMap

_ops = torch.ops.sparsevox
# The epsilon and whether a ReLU follows, and then None or the running mean, variance, count of batches and momentum.
NormConfig = tuple[float, bool, tuple[Any, ...] | None]


def _run_batch_norm_forward(
    features: Tensor, scale: Tensor | None, shift: Tensor | None, norm_config: NormConfig
) -> Any:
    epsilon, relu, running = norm_config
    results = native_batch_norm(features, scale, shift, norm_config)
    if results is None:
        op = _ops.batch_norm if running is None else _ops._tracked_batch_norm
        results = op.default(features, scale, shift, epsilon, relu, *(running or ()))
    if running is not None:
        increment_versions(running[:3])
    return results


def _run_batch_norm_backward(
    gradient: Tensor, features: Tensor, scale: Tensor | None, statistics: Tensor, norm_config: NormConfig
) -> Any:
    epsilon, relu, _ = norm_config
    results = None if torch.is_grad_enabled() else native_batch_norm_gradient(gradient, features, statistics, relu)
    return results or batch_norm_backward(gradient, features, scale, statistics, epsilon, relu)


class _BatchNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, scale: Tensor | None, shift: Tensor | None, norm_config: NormConfig) -> Any:
        output, statistics = _run_batch_norm_forward(features, scale, shift, norm_config)
        ctx.save_for_backward(features, scale, statistics)
        ctx.norm_config = norm_config
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        features, scale, statistics = ctx.saved_tensors
        grad_features, grad_scale, grad_shift = _run_batch_norm_backward(
            gradient, features, scale, statistics, ctx.norm_config
        )
        needs_grad = ctx.needs_input_grad
        return grad_features, grad_scale if needs_grad[1] else None, grad_shift if needs_grad[2] else None, None


class _ConvBatchNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: Tensor | None,
        shift: Tensor | None,
        configs: tuple[ConvConfig, NormConfig],
    ) -> Any:
        conv_output = run_conv_forward(features, weight, bias, configs[0])
        output, statistics = _run_batch_norm_forward(conv_output, scale, shift, configs[1])
        ctx.save_for_backward(features, weight, conv_output, scale, statistics)
        ctx.configs = configs
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (features, weight, conv_output, scale, statistics), (config, norm_config) = ctx.saved_tensors, ctx.configs
        if not is_graph_retained():  # frees `conv_output` before the convolution's gradients are allocated
            ctx.configs = None
            ctx.maybe_clear_saved_tensors()
        if torch.is_grad_enabled():  # second derivatives need the graph from `conv_output` to its operands
            recomputed = apply_conv_function(features, weight, None, config)
            conv_output = conv_output + (recomputed - recomputed.detach())
        gradient, grad_scale, grad_shift = _run_batch_norm_backward(
            gradient, conv_output, scale, statistics, norm_config
        )
        del conv_output
        needs_grad = ctx.needs_input_grad
        conv_gradients = run_conv_backward(gradient, needs_grad[:3], features, weight, config)
        return *conv_gradients, grad_scale if needs_grad[3] else None, grad_shift if needs_grad[4] else None, None


apply_batch_norm = get_raw_apply(_BatchNormFunction)
_apply_conv_batch_norm = get_raw_apply(_ConvBatchNormFunction)


def convolve_and_normalize(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kernel_map: KernelMap,
    groups: int,
    norm: tuple[Any, Any, NormConfig],
) -> Tensor:
    """`norm` is the arguments of `apply_batch_norm` after the features."""
    dtype = get_autocast_dtype(features)
    if dtype is not None:
        features, bias = cast(features, dtype), cast_vector(bias, dtype)
    scale, shift, norm_config = norm
    config = kernel_map, groups, dtype, None
    return _apply_conv_batch_norm(features, weight, bias, scale, shift, (config, norm_config))
