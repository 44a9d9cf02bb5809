"""What only a trace for training has: the end of a gradient's path, batch statistics and dropout."""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch import Tensor

from .._torch.compat import is_forward_grad_enabled
from . import layout
from .broadcasting import conform, require_channel_axes
from .errors import UnsupportedError, raise_unsupported
from .graph import Graph
from .live_operations import TRACED_BATCH_COUNT
from .proxy import ProxyTensor, create_proxy
from .registry import Result, register_decomposition, register_operation
from .value import Value


def reject_autograd_function(graph: Graph, leaves: list[Any]) -> None:
    """Raises if an operation on `leaves` runs in the `forward` of a `Function`, whose `backward` a trace would skip."""
    if graph.live is None or not graph.tracks_gradients:
        return
    # Apart from inference mode, only a `Function` disables both modes of differentiation.
    if torch.is_grad_enabled() or is_forward_grad_enabled() or torch.is_inference_mode_enabled():
        return
    for leaf in leaves:
        live = graph.live.find(leaf)
        if leaf.get_requires_grad() if isinstance(leaf, ProxyTensor) else live is not None and live.requires_grad:
            raise_unsupported("the gradient of a custom autograd function")


def _add_batch_norm(x: ProxyTensor, **settings: Any) -> Value:
    value = require_channel_axes(x.read(), [1])
    others = (value.patterns[0], *value.patterns[2:])
    if value.rows is None or prod(layout.get_shape(others, value.row_sizes)) != prod(value.row_sizes):
        raise_unsupported("`batch_norm` with statistics over a channel axis, as of a tensor [rows, channels, points]")
    # Two calls of one module are two updates.
    node = value.graph.add_node("batch_norm", [value.to_node()], serial=len(value.graph.updates), **settings)
    return Value.from_node(node, value.patterns)


def add_batch_norm(x: ProxyTensor, momentum: float, **settings: Any) -> Value:
    """Adds a batch norm with the statistics of the frame. `settings` are its epsilon and its vectors."""
    graph, tracker = x.graph, x.graph.live
    if tracker is None:
        raise_unsupported("`batch_norm` with the statistics of the frame")
    batch_count, tracker.batch_count = tracker.batch_count, None
    running = [tracker.find(settings[name]) for name in ("mean", "variance") if settings[name] is not None]
    try:
        if any(live is None or live.kind != "source" or live.requires_grad for live in running):
            raise_unsupported("`batch_norm` with running statistics that are not buffers of the model")
        is_cumulative = momentum == 1 / TRACED_BATCH_COUNT
        value = _add_batch_norm(x, momentum=None if is_cumulative else momentum, batch_count=batch_count, **settings)
    except UnsupportedError as error:
        graph.updates += [error] if running else []
        raise
    graph.updates += [value.to_node()] if running else []
    return value


def _add_dropout(x: Tensor, probability: float) -> Tensor:
    if not isinstance(x, ProxyTensor) or x.graph.live is None:
        raise_unsupported("`dropout` in training mode")
    value = x.read()
    if value.rows is None or value.channels.size * prod(value.row_sizes) != x.meta.numel():
        raise_unsupported("random numbers for a reduction over all samples")
    x.graph.dropout_count += 1
    node = x.graph.add_node("dropout", [value.to_node()], probability=probability, serial=x.graph.dropout_count)
    return create_proxy(Value.from_node(node, value.patterns))


@register_decomposition("dropout")
def _trace_dropout(_: Graph, x: Tensor, probability: float, is_training: bool) -> Tensor:
    return _add_dropout(x, probability) if is_training and probability else x


@register_decomposition("feature_dropout")
def _trace_feature_dropout(graph: Graph, x: Tensor, probability: float, is_training: bool) -> Tensor:
    if not is_training or not probability:
        return x
    value = x.read() if isinstance(x, ProxyTensor) else None
    if value is None or value.rows is None or value.patterns[:1] != layout.create_patterns([~0], value.row_sizes):
        raise_unsupported("`dropout2d` of a tensor whose first axis is not the batch or the rows")
    rows = graph.get_dense_rows([], x.shape[0]) if value.rows.is_dense else value.rows
    patterns = layout.create_patterns([~0, x.shape[1], *[1] * (x.dim() - 2)], rows.sizes)
    ones = conform(Value.from_constant(graph, torch.ones((), dtype=x.dtype)), rows, patterns)
    return x * _add_dropout(create_proxy(ones), probability)


@register_decomposition("alpha_dropout", "feature_alpha_dropout")
def _trace_alpha_dropout(_: Graph, x: Tensor, probability: float, is_training: bool) -> Tensor:
    return raise_unsupported("`alpha_dropout` in training mode") if is_training and probability else x


@register_operation("bernoulli")
def _trace_bernoulli(_: Result, x: ProxyTensor, probability: Any = None, generator: Any = None) -> Tensor:
    if x.graph.live is None or not isinstance(probability, float) or generator is not None:
        raise_unsupported("the random operation `bernoulli`")
    return _add_dropout(torch.ones_like(x, dtype=torch.float32), 1 - probability) != 0
