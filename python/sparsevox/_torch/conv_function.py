"""The convolution of eager layers, and its autograd function.

An operator's registered gradient takes tens of microseconds per call, and builds a backward map each time. So eager
layers record their own `Function`, and call the native map, which also bypasses the dispatcher. If a mode or a tensor
subclass must intercept the operators, the native call returns `None` and the layer falls back to them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._native import frozen_batch_norm
from .autocast import cast, cast_vector, get_autocast_dtype
from .compat import BelowAutograd, get_raw_apply, is_graph_retained, is_transforming
from .dispatch import call_operator
from .gradients import conv_backward
from .sites import KernelMap
from .tap_order import TapOrder, convert_to_kernel, view_as_weight
from .traced import TracedTensor

_conv = torch.ops.sparsevox.conv.default
_fused_conv = torch.ops.sparsevox.fused_conv.default
# A convolution's map, its groups, the dtype that autocast casts its weight to, and any other layout of the weight.
ConvConfig = tuple[KernelMap, int, torch.dtype | None, TapOrder | None]
# A batch norm's mean, variance, weight, bias and epsilon, and the negative slope of a ReLU.
EpilogueArgs = tuple[Any, ...]


def _call_conv_operator(features: Tensor, weight: Tensor, bias: Tensor | None, config: ConvConfig) -> Tensor:
    kernel_map, groups, dtype, order = config
    return call_operator(_conv, features, cast(view_as_weight(weight, order), dtype), kernel_map.parts, bias, groups)


def run_conv_forward(features: Tensor, weight: Tensor, bias: Tensor | None, config: ConvConfig) -> Tensor:
    kernel_map, groups, dtype, order = config
    native = kernel_map.native
    output = native.conv(features, weight, bias, groups, dtype is not None, order) if native else None
    return _call_conv_operator(features, weight, bias, config) if output is None else output


def run_conv_backward(
    gradient: Tensor, needs_grad: Sequence[bool], features: Tensor, weight: Tensor, config: ConvConfig
) -> Any:
    """Returns the gradients of the features, weight and bias. That of a cast weight is not rounded."""
    kernel_map, groups, dtype, order = config
    native = kernel_map.native
    if native and not torch.is_grad_enabled() and (backward := kernel_map.get_native_backward()):
        results = native.compute_conv_gradients(backward, gradient, features, weight, groups, order, needs_grad)
        if results is not None:
            return results
    operand = cast(view_as_weight(weight, order), dtype)
    arguments = (gradient, needs_grad, features, operand, kernel_map.parts, kernel_map.get_backward_parts(), groups)
    if torch.is_grad_enabled():  # for second derivatives
        grad_features, grad_weight, grad_bias = conv_backward(*arguments)
    else:
        with BelowAutograd():
            grad_features, grad_weight, grad_bias = conv_backward(*arguments, operand.dtype != weight.dtype)
    if order is not None and grad_weight is not None:
        grad_weight = convert_to_kernel(grad_weight, order)
    return grad_features, grad_weight, grad_bias


class _ConvFunction(torch.autograd.Function):
    """Casts the weight itself in each pass, which saves an autograd node and a saved copy."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, config: ConvConfig) -> Any:
        ctx.save_for_backward(features, weight)
        ctx.config = config
        return run_conv_forward(features, weight, bias, config)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (features, weight), config = ctx.saved_tensors, ctx.config
        gradients = run_conv_backward(gradient, ctx.needs_input_grad[:3], features, weight, config)
        if not is_graph_retained():  # a loss that outlives its step must not hold the maps
            ctx.config = None
        return *gradients, None


apply_conv_function = get_raw_apply(_ConvFunction)


def convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kernel_map: KernelMap,
    groups: int = 1,
    order: TapOrder | None = None,
) -> Tensor:
    """With `order`, `weight` is `[taps, in / groups, out]`."""
    dtype = get_autocast_dtype(features)
    if dtype is not None:
        features, bias = cast(features, dtype), cast_vector(bias, dtype)
    config = kernel_map, groups, dtype, order
    if is_compiling():
        return _call_conv_operator(features, weight, bias, config)
    if not torch.is_grad_enabled() or (type(features) is not Tensor and isinstance(features, TracedTensor)):
        return run_conv_forward(features, weight, bias, config)
    apply: Callable[..., Tensor] = _ConvFunction.apply if is_transforming() else apply_conv_function
    return apply(features, weight, bias, config)


def _cast_epilogue(epilogue: EpilogueArgs, dtype: torch.dtype) -> EpilogueArgs:
    return (*[cast_vector(vector, dtype) for vector in epilogue[:4]], *epilogue[4:])


def try_apply_epilogue(features: Tensor, epilogue: EpilogueArgs) -> Tensor | None:
    """Applies a batch norm and an activation without gradients. Returns None if only torch's modules can."""
    if is_compiling():
        return None
    dtype = get_autocast_dtype(features)
    return frozen_batch_norm(features, epilogue if dtype is None else _cast_epilogue(epilogue, dtype))


def convolve_fused(
    features: Tensor, weight: Tensor, bias: Tensor | None, kernel_map: KernelMap, groups: int, epilogue: EpilogueArgs
) -> Tensor:
    """None of the tensors may need a gradient."""
    dtype = get_autocast_dtype(features)
    if dtype is not None:
        features, bias = cast(features, dtype), cast_vector(bias, dtype)
        epilogue = _cast_epilogue(epilogue, dtype)
    if not is_compiling() and kernel_map.native:
        output = kernel_map.native.conv(features, weight, bias, groups, dtype is not None, None, epilogue)
        if output is not None:
            return output
    return call_operator(_fused_conv, features, cast(weight, dtype), kernel_map.parts, bias, *epilogue, None, groups)
