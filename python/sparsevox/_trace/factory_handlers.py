"""New tensors that have the rows of a proxy. Any other new tensor is an ordinary constant."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .broadcasting import conform
from .graph import PLACEHOLDER_SIZES, Graph
from .proxy import Buffer, ProxyTensor, create_meta
from .registry import Result, register_decomposition, register_operation
from .value import Value
from .view_handlers import find_rows


@register_decomposition("full")
def _trace_full(
    graph: Graph, shape: Sequence[int], fill_value: Any, dtype: Any = None, device: Any = None, **_: Any
) -> Tensor:
    if all(size not in PLACEHOLDER_SIZES for size in shape):
        return torch.full(shape, fill_value, dtype=dtype, device=device)
    constant = torch.full((), fill_value, dtype=dtype, device=device)
    value = conform(Value.from_constant(graph, constant), *find_rows(graph, shape))
    return ProxyTensor.create(graph, create_meta(shape, constant.dtype), Buffer(value), constant.device)


@register_decomposition("new_full")
def _trace_new_full(graph: Graph, x: Tensor, shape: Sequence[int], fill_value: Any, **options: Any) -> Tensor:
    return _trace_full(graph, shape, fill_value, options.get("dtype") or x.dtype, options.get("device") or x.device)


@register_operation("full_like")
def _trace_full_like(result: Result, x: ProxyTensor, fill_value: Any, **_: Any) -> Value:
    value = x.read()
    constant = Value.from_constant(result.graph, torch.full((), fill_value, dtype=result.dtype, device="cpu"))
    return conform(constant, value.rows, value.patterns)


def _call_with_fill_value(handler: Any, fill_value: float, *args: Any, **options: Any) -> Any:
    return handler(*args, fill_value, **options)


for _name, _fill_value in (("zeros", 0.0), ("empty", 0.0), ("ones", 1.0)):
    register_decomposition(_name)(partial(_call_with_fill_value, _trace_full, _fill_value))
    register_decomposition(f"new_{_name}")(partial(_call_with_fill_value, _trace_new_full, _fill_value))
    register_operation(f"{_name}_like")(partial(_call_with_fill_value, _trace_full_like, _fill_value))
