"""The operators' gradients, written in the same operators, so that they have gradients too."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .compat import tree_flatten, tree_unflatten
from .tangents import TangentCheckingLibrary

_library = TangentCheckingLibrary("sparsevox")
_ops = torch.ops.sparsevox
_input_gradient = _ops.conv_input_gradient.default
_weight_gradient = _ops.conv_weight_gradient.default
Parts = list[Tensor]
# Takes the output's gradient, `needs_grad` and the saved values. Returns the gradients of the leading arguments.
BackwardFunction = Callable[..., Sequence[Any]]


def _register_backward(
    name: str, save: Callable[..., Sequence[Any]], has_auxiliary_outputs: bool = False
) -> Callable[[BackwardFunction], BackwardFunction]:
    """Registers a backward function. `save` selects its saved values from the operator's result and arguments.

    With `has_auxiliary_outputs`, results after the first have no gradient.
    """

    def setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        if has_auxiliary_outputs:
            ctx.mark_non_differentiable(*output[1:])
        leaves, ctx.structure = tree_flatten(save(output, *inputs))
        ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))
        ctx.constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def register(function: BackwardFunction) -> BackwardFunction:
        def backward(ctx: Any, gradient: Tensor, *others: Tensor) -> tuple[Any, ...]:
            leaves = [a if b is None else b for a, b in zip(ctx.constants, ctx.saved_tensors, strict=True)]
            # torch omits trailing arguments that have their defaults.
            needs_grad = ctx.needs_input_grad
            gradients = dict(
                enumerate(function(gradient, (*needs_grad, False, False), *tree_unflatten(leaves, ctx.structure)))
            )
            return tuple(
                [None] * len(is_needed) if isinstance(is_needed, list) else gradients.get(i)
                for i, is_needed in enumerate(needs_grad)
            )

        torch.library.register_autograd(f"sparsevox::{name}", backward, setup_context=setup, lib=_library)
        return function

    return register


def conv_backward(
    gradient: Tensor,
    needs_grad: Sequence[bool],
    features: Tensor,
    weight: Tensor,
    map: Parts,
    backward: Parts,
    groups: int,
    use_accumulator_dtype: bool = False,
) -> tuple[Any, Any, Any]:
    """The gradients of a convolution's features, weight and bias, where needed."""
    gradient = gradient.contiguous()
    return (
        _input_gradient(gradient, weight, map, backward, groups) if needs_grad[0] else None,
        _weight_gradient(gradient, features, map, backward, weight.shape[1:-1], use_accumulator_dtype, groups)
        if needs_grad[1]
        else None,
        _ops.sum_rows.default(gradient) if needs_grad[2] else None,
    )


@_register_backward("conv", lambda output, features, weight, map, bias, groups: (features, weight, map, groups))
def _conv_backward(
    gradient: Tensor, needs_grad: Sequence[bool], features: Tensor, weight: Tensor, map: Parts, groups: int
) -> Sequence[Any]:
    *operands, bias = conv_backward(
        gradient, (*needs_grad[:2], needs_grad[3]), features, weight, map, _ops.backward_map(map), groups
    )
    return *operands, None, bias


@_register_backward("fused_conv", lambda *unused: ())
def _fused_conv_backward(gradient: Tensor, needs_grad: Sequence[bool]) -> Sequence[Any]:
    raise NotImplementedError("sparsevox::fused_conv is for inference: use sparsevox::conv for gradients")


@_register_backward("conv_input_gradient", lambda output, *arguments: arguments)
def _conv_input_gradient_backward(
    grad_output: Tensor,
    needs_grad: Sequence[bool],
    gradient: Tensor,
    weight: Tensor,
    map: Parts,
    backward: Parts,
    groups: int,
) -> Sequence[Any]:
    return (
        _ops.conv(grad_output, weight, map, None, groups) if needs_grad[0] else None,
        _weight_gradient(gradient, grad_output, map, backward, weight.shape[1:-1], False, groups)
        if needs_grad[1]
        else None,
    )


@_register_backward("conv_weight_gradient", lambda output, *arguments: (*arguments[:4], arguments[-1]))
def _conv_weight_gradient_backward(
    grad_output: Tensor,
    needs_grad: Sequence[bool],
    gradient: Tensor,
    features: Tensor,
    map: Parts,
    backward: Parts,
    groups: int,
) -> Sequence[Any]:
    grad_output = grad_output.to(features.dtype)
    return (
        _ops.conv(features, grad_output, map, None, groups) if needs_grad[0] else None,
        _input_gradient(gradient, grad_output, map, backward, groups) if needs_grad[1] else None,
    )


@_register_backward("sum_rows", lambda output, matrix: (matrix.shape[0],))
def _sum_rows_backward(gradient: Tensor, needs_grad: Sequence[bool], row_count: int) -> Sequence[Any]:
    return (gradient.expand(row_count, -1),)


def batch_norm_backward(
    gradient: Tensor, features: Tensor, scale: Tensor | None, statistics: Tensor, epsilon: float, relu: bool
) -> Any:
    """The gradients of a batch norm's features, scale and shift. For second derivatives, in torch's own operators."""
    if not torch.is_grad_enabled():
        return _ops.batch_norm_gradient.default(gradient, features, statistics, relu)
    values, gradient, row_count = features.to(statistics.dtype), gradient.to(statistics.dtype), max(len(features), 1)
    if relu:
        gradient = gradient.masked_fill((values - statistics[0]) * statistics[2] + statistics[3] <= 0, 0)
    centred = values - values.sum(0) / row_count
    inverse_std = (centred.square().sum(0) / row_count + epsilon).rsqrt()
    normalized = centred * inverse_std
    grad_scale, grad_shift = (gradient * normalized).sum(0), gradient.sum(0)
    grad_values = (gradient - (grad_shift + normalized * grad_scale) / row_count) * (
        inverse_std if scale is None else inverse_std * scale
    )
    return grad_values.to(features.dtype), grad_scale, grad_shift


@_register_backward(
    "batch_norm", lambda output, features, scale, shift, *rest: (features, scale, output[1], *rest), True
)
def _batch_norm_backward(gradient: Tensor, needs_grad: Sequence[bool], *saved: Any) -> Sequence[Any]:
    return [
        each if is_needed else None
        for each, is_needed in zip(batch_norm_backward(gradient, *saved), needs_grad, strict=False)
    ]


@_register_backward("batch_norm_gradient", lambda *unused: ())
def _batch_norm_gradient_backward(gradient: Tensor, needs_grad: Sequence[bool]) -> Sequence[Any]:
    raise NotImplementedError("for second derivatives, differentiate sparsevox::batch_norm with create_graph=True")


_MAXIMA = ("max", "first_max")


def _require_linear(reduce: str) -> str:
    if reduce in _MAXIMA:
        raise NotImplementedError("sparsevox has no second derivative of a maximum")
    return reduce


def _save_for_max(reduce: str, source: Tensor, reduced: Tensor) -> Sequence[Tensor]:
    """Only a maximum's gradient reads the values, so other reductions allow in-place writes to them."""
    return (source, reduced) if reduce in _MAXIMA else ()


@_register_backward(
    "pool", lambda output, features, map, reduce: (_save_for_max(reduce, features, output), map, reduce)
)
def _pool_backward(
    gradient: Tensor, needs_grad: Sequence[bool], saved: Sequence[Tensor], map: Parts, reduce: str
) -> Sequence[Any]:
    features, pooled = saved or (gradient, gradient)
    return (_ops.pool_gradient(gradient, features, pooled, map, _ops.backward_map(map), reduce),)


@_register_backward("pool_gradient", lambda output, gradient, features, pooled, map, backward, reduce: (map, reduce))
def _pool_gradient_backward(grad_output: Tensor, needs_grad: Sequence[bool], map: Parts, reduce: str) -> Sequence[Any]:
    return (_ops.pool(grad_output, map, _require_linear(reduce)),)


@_register_backward("gather", lambda output, source, index: (index, source.shape[0]))
def _gather_backward(gradient: Tensor, needs_grad: Sequence[bool], index: Tensor, row_count: int) -> Sequence[Any]:
    return (_ops.scatter(gradient, index, row_count, "sum"),)


@_register_backward("scatter_add", lambda output, target, source, index: (index,))
def _scatter_add_backward(gradient: Tensor, needs_grad: Sequence[bool], index: Tensor) -> Sequence[Any]:
    return gradient, _ops.gather(gradient, index) if needs_grad[1] else None


@_register_backward(
    "scatter", lambda output, source, index, row_count, reduce: (_save_for_max(reduce, source, output), index, reduce)
)
def _scatter_backward(
    gradient: Tensor, needs_grad: Sequence[bool], saved: Sequence[Tensor], index: Tensor, reduce: str
) -> Sequence[Any]:
    source, reduced = saved or (gradient, gradient)
    return (_ops.scatter_gradient(gradient, source, index, reduced, reduce),)


@_register_backward(
    "scatter_gradient", lambda output, gradient, source, index, reduced, reduce: (index, gradient.shape[0], reduce)
)
def _scatter_gradient_backward(
    grad_output: Tensor, needs_grad: Sequence[bool], index: Tensor, row_count: int, reduce: str
) -> Sequence[Any]:
    return (_ops.scatter(grad_output, index, row_count, _require_linear(reduce)),)


def _require_constant_weights(needs_grad: Sequence[bool]) -> None:
    if needs_grad[2]:
        raise NotImplementedError("sparsevox::interpolate has no gradient of its weights: detach them")


@_register_backward("interpolate", lambda output, features, index, weights: (index, weights, features.shape[0]))
def _interpolate_backward(gradient: Tensor, needs_grad: Sequence[bool], *saved: Any) -> Sequence[Any]:
    _require_constant_weights(needs_grad)
    return (_ops.interpolate_gradient(gradient, *saved),)


@_register_backward("interpolate_gradient", lambda output, gradient, index, weights, row_count: (index, weights))
def _interpolate_gradient_backward(grad_output: Tensor, needs_grad: Sequence[bool], *saved: Any) -> Sequence[Any]:
    _require_constant_weights(needs_grad)
    return (_ops.interpolate(grad_output, *saved),)


@_register_backward("normalize_samples", lambda output, *arguments: arguments)
def _normalize_samples_backward(gradient: Tensor, needs_grad: Sequence[bool], *saved: Any) -> Sequence[Any]:
    return (_ops.normalize_samples_gradient(gradient, *saved),)


@_register_backward("normalize_samples_gradient", lambda *unused: ())
def _normalize_samples_gradient_backward(gradient: Tensor, needs_grad: Sequence[bool]) -> Sequence[Any]:
    raise NotImplementedError("sparsevox::normalize_samples has no second derivative")


@_register_backward("to_dense", lambda output, features, sites, batch, shape, channels_first: (sites, channels_first))
def _to_dense_backward(
    gradient: Tensor, needs_grad: Sequence[bool], sites: Parts, channels_first: bool
) -> Sequence[Any]:
    return (_ops.sample_dense(gradient.movedim(1, -1) if channels_first else gradient, sites),)


@_register_backward("sample_dense", lambda output, dense, sites: (sites, list(dense.shape)))
def _sample_dense_backward(
    gradient: Tensor, needs_grad: Sequence[bool], sites: Parts, shape: Sequence[int]
) -> Sequence[Any]:
    return (_ops.to_dense(gradient, sites, shape[0], shape[1:-1], False),)
