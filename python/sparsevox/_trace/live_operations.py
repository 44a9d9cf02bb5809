"""Records the ATen operations on live tensors that read no proxy, so that each call can repeat them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._torch.compat import get_schema
from .digest import compute_digest
from .errors import raise_unsupported
from .graph import Graph, to_array
from .live import LiveKind, LiveTensor
from .live_tracker import LiveTracker, get_data_address
from .proxy import list_leaves, map_nested

# What a batch norm module reads from its counter while it is traced. Without a momentum, it passes the reciprocal.
TRACED_BATCH_COUNT = 2**40 + 1
_CAST_NAMES = ("to", "_to_copy", "type_as")
# A later call may find the model's tensors in another memory format, of which a view fails.
_RESHAPE_NAMES = ("view", "_unsafe_view")


def _list_written_tensors(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    parameters = get_schema(op).arguments
    values = {**dict(zip((parameter.name for parameter in parameters), args, strict=False)), **kwargs}
    return list_leaves([values.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write])


def _trace_increment(tracker: LiveTracker, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
    counter = tracker.find(args[0])
    is_counter = counter is not None and (counter.kind, counter.shape, counter.dtype) == ("source", (), torch.int64)
    is_increment = name == "add_" and not kwargs and len(args) == 2 and type(args[1]) is int and args[1] == 1
    if not (is_counter and is_increment) or tracker.batch_count is not None:
        raise_unsupported(f"`{name}` into a parameter or a buffer, or into a tensor that is computed from one")
    tracker.batch_count = counter
    tensor: Tensor = args[0]
    return tensor


def _create_replay(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], index: int | None) -> Callable[..., Any]:
    """`op` as a function of the live tensors among its arguments. `index` selects one of several results."""
    others = args[1:]
    is_unary = not any(isinstance(leaf, LiveTensor) for leaf in list_leaves((others, kwargs)))
    if index is None and is_unary and isinstance(args[0], LiveTensor):
        return lambda operand: op(operand, *others, **kwargs)

    def replay(*operands: Tensor) -> Any:
        remaining = iter(operands)
        call = map_nested(lambda leaf: next(remaining) if isinstance(leaf, LiveTensor) else leaf, (args, kwargs))
        result = op(*call[0], **call[1])
        return result if index is None else list_leaves(result)[index]

    return replay


def _copy_constant(leaf: Any) -> Any:
    """Autograd cannot save a tensor that was created in inference mode."""
    with torch.inference_mode(False):
        return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _describe_leaf(leaf: Any) -> Any:
    return (leaf.dtype, leaf.device, compute_digest(to_array(leaf))) if isinstance(leaf, Tensor) else leaf


def run_constant_operation(graph: Graph, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs `op`, which reads no proxy. If it reads a live tensor, its results are live."""
    tracker = graph.live
    if tracker is None or name == "result_type":
        return op(*args, **kwargs)
    leaves = list_leaves((tuple(args), kwargs))
    operands = tuple(filter(None, map(tracker.find, leaves)))
    if not operands:
        return op(*args, **kwargs)
    if _list_written_tensors(op, args, kwargs):
        return _trace_increment(tracker, name, args, kwargs)
    if tracker.batch_count in operands:
        if name not in ("item", "_local_scalar_dense"):
            raise_unsupported(f"`{name}` of a buffer that the model has incremented")
        return TRACED_BATCH_COUNT
    if "batch_norm" in name or name == "instance_norm":
        raise_unsupported(f"`{name}` of a tensor that does not depend on the input")
    result = op(*args, **kwargs)
    template = map_nested(lambda leaf: tracker.find(leaf) or _copy_constant(leaf), (tuple(args), kwargs))
    description = str(op), map_nested(_describe_leaf, template)
    is_differentiable = name != "detach" and graph.is_grad_enabled() and any(each.requires_grad for each in operands)
    for index, tensor in enumerate(list_leaves(result)):
        if not isinstance(tensor, Tensor):
            for leaf in leaves if tensor is not None else ():
                tracker.specialize(leaf)
        elif all(tensor is not leaf for leaf in leaves):
            requires_grad = is_differentiable and tensor.is_floating_point()
            is_unary = operands == (tracker.find(args[0]),) and requires_grad == operands[0].requires_grad
            kind = _classify_result(name, tensor, args[0]) if is_unary else "computed"
            function = _create_replay(op, template[0], template[1], None if tensor is result else index)
            if name in _RESHAPE_NAMES and kind == "view":
                function = partial(Tensor.reshape, shape=tuple(tensor.shape))
            digest = compute_digest((description, index, requires_grad))
            live = LiveTensor(kind, tuple(tensor.shape), tensor.dtype, requires_grad, digest, function, operands)
            tracker.add(tensor, (kind == "view" and tracker.find_view_base(tensor, operands[0])) or live)
    return result


def _classify_result(name: str, result: Tensor, operand: Tensor) -> LiveKind:
    if result.dtype != operand.dtype:
        return "cast" if name in _CAST_NAMES and result.device == operand.device else "computed"
    is_view = name not in _CAST_NAMES and get_data_address(result) == get_data_address(operand)
    return "view" if is_view else "computed"
