"""Linear layers, normalizations and softmax, on rows of any kind."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import layout
from .broadcasting import require_channel_axes
from .elementwise_handlers import widen
from .errors import raise_unsupported
from .gradient_handlers import add_batch_norm
from .proxy import ProxyTensor, create_proxy
from .reduction_handlers import compute_variance, group_channels, normalize_dims, ungroup_channels
from .registry import Result, register_operation
from .value import Value
from .window import create_window

# A linear layer on `[rows, k, channels]` is a layer for each of the `k` vectors of a row.
_MAX_VECTORS_PER_ROW = 256


def _add_linear_on_map(value: Value, weight: Tensor, bias: Tensor | None) -> Value:
    """A linear layer on the flattened map of each sample is a convolution whose kernel covers the map."""
    graph, sizes, factors = value.graph, value.row_sizes, value.patterns[1]
    row_dims = [1 + factors.index(factor) for factor in (~1, ~2) if factor in factors]
    kernel = weight.reshape(len(weight), *(layout.get_factor_size(factor, sizes) for factor in factors))
    kernel = kernel.movedim(row_dims, (1, 2)[: len(row_dims)]).reshape(len(weight), *sizes[1:], -1)
    settings: Any = {"weight": kernel, "bias": bias, "window": create_window(sizes[1:], 1, 0)}
    node = graph.add_node(
        "conv2d", [value.to_node()], level=graph.get_dense_rows([1, 1]), channel_count=len(weight), **settings
    )
    node = graph.add_node("pool_samples", [node], level=graph.get_dense_rows([]), reduce="sum")
    return Value.from_node(node)


def add_linear(x: Any, weight: Any, bias: Any) -> Value:
    if not isinstance(x, ProxyTensor) or isinstance(weight, ProxyTensor):
        raise_unsupported("a matrix product other than features times a constant matrix")
    if not x.dtype.is_floating_point:
        raise_unsupported(f"a matrix product in {x.dtype}")
    value = x.read()
    is_map = len(value.row_sizes) == 3 and value.patterns[:-1] == layout.create_patterns([~0], value.row_sizes)
    if is_map and layout.get_row_axes(value.patterns[-1]):
        return _add_linear_on_map(value, weight, bias)
    value = require_channel_axes(value, [-1])
    vectors, channels = value.channels.reshape(-1, value.channels.shape[-1]), []
    if len(vectors) > _MAX_VECTORS_PER_ROW:
        raise_unsupported(f"a matrix product on {len(vectors)} vectors of each row, more than {_MAX_VECTORS_PER_ROW}")
    for vector in vectors:
        source = value.with_channels(vector, [()]).to_node()
        node = value.graph.add_node("linear", [source], channel_count=len(weight), weight=weight, bias=bias)
        channels.append(node.first_channel + np.arange(len(weight)))
    return value.with_channels(np.reshape(channels, (*value.channels.shape[:-1], -1)), value.patterns)


@register_operation("linear")
def _trace_linear(_: Result, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.dim() == 2 and (bias is None or (bias.shape == weight.shape[:1] and not isinstance(bias, ProxyTensor))):
        return add_linear(x, weight, bias)
    product = x @ weight.t()
    return product if bias is None else product + bias


@register_operation("matmul", "mm", "mv", "bmm")
def _trace_matmul(_: Result, a: Tensor, b: Tensor) -> Any:
    if isinstance(a, ProxyTensor) and not isinstance(b, ProxyTensor) and b.shape[:-2].numel() == 1:
        product = create_proxy(add_linear(a, b.reshape(b.shape[-2:] if b.dim() > 1 else (-1, 1)).t(), None))
        return product.squeeze(-1) if b.dim() == 1 else product[(None,) * (b.dim() - a.dim())]
    if not isinstance(a, ProxyTensor) and a.shape[:-2].numel() == 1 and min(a.dim(), b.dim()) > 1:
        return (b.mT @ a.mT).mT
    if min(a.dim(), b.dim()) < 2:
        raise_unsupported("a matrix product with a vector that depends on the input")
    # Small matrices within each row. A product over the rows is rejected here.
    for operand, dim in ((a, -1), (b, -2)):
        if isinstance(operand, ProxyTensor):
            require_channel_axes(operand.read(), [dim])
    return (widen(a).unsqueeze(-1) * widen(b).unsqueeze(-3)).sum(-2)


@register_operation("addmm")
def _trace_addmm(result: Result, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    if (beta, alpha) == (1, 1) and not isinstance(b, ProxyTensor):
        return _trace_linear(result, a, b.t(), bias)
    return a @ b * alpha + (bias * beta if beta else 0)


def _add_affine_layer(x: ProxyTensor, dims: Sequence[int], epsilon: float = 0.0, **vectors: Tensor | None) -> Value:
    """Adds a `norm` layer whose vectors, which may all be None, have the sizes of the axes `dims`."""
    value = require_channel_axes(x.read(), dims)
    arrays: dict[str, Any] = {}
    shape = [size if dim in dims else 1 for dim, size in enumerate(value.channels.shape)]
    for name, vector in vectors.items():
        if isinstance(vector, ProxyTensor):
            raise_unsupported(f"a {name} that depends on the input")
        if vector is not None:
            arrays[name] = vector.reshape(shape).expand(value.channels.shape).flatten()
    if not arrays:
        return value
    return Value.from_node(value.graph.add_node("norm", [value.to_node()], epsilon=epsilon, **arrays), value.patterns)


@register_operation("batch_norm")
def _trace_batch_norm(
    _: Result, x: ProxyTensor, scale: Any, shift: Any, mean: Any, variance: Any, *settings: Any
) -> Value:
    is_training, momentum, epsilon, _uses_cudnn = settings
    if not isinstance(x, ProxyTensor):
        raise_unsupported("`batch_norm` of a constant with parameters that depend on the input")
    if is_training or mean is None or variance is None:
        return add_batch_norm(x, momentum, epsilon=epsilon, mean=mean, variance=variance, scale=scale, shift=shift)
    return _add_affine_layer(x, [1], epsilon, mean=mean, variance=variance, scale=scale, shift=shift)


def _has_row_axes(x: ProxyTensor, dims: Sequence[int]) -> bool:
    return any(layout.get_row_axes(x.read().patterns[dim]) for dim in dims)


def _normalize(x: Any, dims: list[int], norm: str, epsilon: float = 0.0) -> Any:
    """`norm` is the name of a `ChannelNorm`. Over rows or cells it is composed of reductions."""
    if not isinstance(x, ProxyTensor):
        raise_unsupported("a normalization of a constant with parameters that depend on the input")
    if not _has_row_axes(x, dims):
        value = x.read()
        node, size, stride, order = group_channels(value, dims)
        node = value.graph.add_node("normalize_channels", [node], norm=norm, size=size, stride=stride, epsilon=epsilon)
        return create_proxy(ungroup_channels(node, value.patterns, order))
    wide = widen(x)
    if norm == "layer":
        result = (wide - wide.mean(dims, True)) * (compute_variance(x, dims, 0, True) + epsilon).rsqrt()
    elif norm == "rms":
        result = wide * (wide.square().mean(dims, True) + epsilon).rsqrt()
    else:
        shifted = wide - wide.detach().amax(dims, True)
        total = shifted.exp().sum(dims, True)
        result = shifted.exp() / total if norm == "softmax" else shifted - total.log()
    return result.to(x.dtype)


def _normalize_last_axes(x: ProxyTensor, count: int, norm: str, epsilon: float, scale: Any, shift: Any) -> Any:
    dims = list(range(x.dim() - count, x.dim()))
    result: Any = _normalize(x, dims, norm, epsilon)
    if _has_row_axes(x, dims) or isinstance(scale, ProxyTensor) or isinstance(shift, ProxyTensor):
        result = result if scale is None else result * scale
        return result if shift is None else result + shift
    return _add_affine_layer(result, dims, scale=scale, shift=shift)


@register_operation("layer_norm")
def _trace_layer_norm(
    _: Result,
    x: ProxyTensor,
    shape: Sequence[int],
    scale: Any = None,
    shift: Any = None,
    epsilon: float = 1e-5,
    *__: Any,
) -> Any:
    return _normalize_last_axes(x, len(shape), "layer", epsilon, scale, shift)


@register_operation("rms_norm")
def _trace_rms_norm(_: Result, x: ProxyTensor, shape: Sequence[int], scale: Any = None, epsilon: Any = None) -> Any:
    epsilon = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if epsilon is None else epsilon
    return _normalize_last_axes(x, len(shape), "rms", epsilon, scale, None)


@register_operation("group_norm")
def _trace_group_norm(
    _: Result, x: ProxyTensor, groups: int, scale: Any = None, shift: Any = None, epsilon: float = 1e-5, *__: Any
) -> Value:
    grouped = torch.unflatten(create_proxy(require_channel_axes(x.read(), [1])), 1, (groups, -1))
    normalized = _normalize(grouped, list(range(2, grouped.dim())), "layer", epsilon).flatten(1, 2)
    return _add_affine_layer(normalized, [1], scale=scale, shift=shift)


@register_operation("instance_norm")
def _trace_instance_norm(
    result: Result, x: ProxyTensor, scale: Any, shift: Any, mean: Any, variance: Any, *settings: Any
) -> Value:
    uses_input_statistics, _momentum, epsilon, _uses_cudnn = settings
    if uses_input_statistics and mean is None:
        return _trace_group_norm(result, x, x.shape[1], scale, shift, epsilon)
    if uses_input_statistics:
        raise_unsupported("`instance_norm` that updates running statistics")
    return _trace_batch_norm(result, x, scale, shift, mean, variance, *settings)


def _trace_softmax(norm: str, result: Result, x: ProxyTensor, dim: int, *_: Any, **__: Any) -> Any:
    return _normalize(x.to(result.dtype), normalize_dims(dim, x.dim()), norm)


@register_operation("scaled_dot_product_attention")
def _trace_attention(
    _: Result, query: Tensor, key: Tensor, value: Tensor, *args: Any, scale: Any = None, **options: Any
) -> Tensor:
    if any(isinstance(each, Tensor) or each for each in (*args, *options.values())):
        raise_unsupported("`scaled_dot_product_attention` with a mask, dropout or grouped queries")
    scores = widen(query) @ widen(key).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    return torch.matmul(scores.softmax(-1), widen(value))


for _name in ("softmax", "log_softmax"):
    register_operation(_name, f"_{_name}")(partial(_trace_softmax, _name))
