"""Traces ATen operations. torch infers each result's dtype, shape and strides on the meta device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._torch.autocast import disable_autocast
from .._torch.compat import DisableTorchFunction, EagerDispatchMode, get_schema
from . import (  # noqa: F401
    dense_handlers,
    detection_handlers,
    elementwise_handlers,
    factory_handlers,
    index_handlers,
    lattice_handlers,
    layer_handlers,
    reduction_handlers,
    samples,
    sparse_handlers,
    view_handlers,
)
from .context import Context
from .errors import UnsupportedError, find_user_location, raise_unsupported
from .gradient_handlers import reject_autograd_function
from .graph import PLACEHOLDER_SIZES
from .live_operations import run_constant_operation
from .proxy import (
    Buffer,
    Content,
    ProxyTensor,
    Rearranged,
    create_meta,
    detach_content,
    find_proxies,
    list_leaves,
    map_nested,
    read,
)
from .registry import DECOMPOSITIONS, OPERATIONS, VIEWS, Result

_SMALL_PLACEHOLDER = 100_003
_META = torch.device("meta")


def _to_meta(value: Any) -> Any:
    if isinstance(value, ProxyTensor):
        return value.meta
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return _META if isinstance(value, torch.device) else value


def _infer_results(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op(*map_nested(_to_meta, tuple(args)), **map_nested(_to_meta, kwargs))


def _estimate_results(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Like `_infer_results`, but also if the meta kernel cannot take a size as large as a placeholder."""
    try:
        return _infer_results(op, args, kwargs)
    except RuntimeError:
        placeholders = [
            size for proxy in find_proxies(tuple(args)) for size in proxy.shape if size in PLACEHOLDER_SIZES
        ]
        if not placeholders:
            raise

    def replace_size(old: int, new: int, x: Any) -> Any:
        return create_meta([new if size == old else size for size in x.shape], x.dtype) if isinstance(x, Tensor) else x

    small_args = map_nested(partial(replace_size, placeholders[0], _SMALL_PLACEHOLDER), tuple(args))
    return map_nested(
        partial(replace_size, _SMALL_PLACEHOLDER, placeholders[0]), _infer_results(op, small_args, kwargs)
    )


def _has_placeholder(sizes: Any) -> bool:
    return any(type(size) is int and size in PLACEHOLDER_SIZES for size in sizes)


def _get_functional_name(name: str) -> str:
    if name.startswith("__i"):
        return f"__{name[3:]}"
    return name if name.endswith("__") else name.removesuffix("_")


class OperationTracer(EagerDispatchMode):
    """In inference mode, it receives composite operations before torch selects kernels for a device."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        context, kwargs, name = self._context, kwargs or {}, op.__name__.split(".")[0]
        leaves = list_leaves((tuple(args), kwargs))
        sizes = leaves if name == "arange" else list_leaves([each for each in args if type(each) is list])
        has_row_count = context.function_name and kwargs.get("device") != _META and _has_placeholder(sizes)
        with DisableTorchFunction():
            reject_autograd_function(context.graph, leaves)
            if has_row_count or any(isinstance(leaf, ProxyTensor) for leaf in leaves):
                self._specialize_integers(leaves)
                result = self._trace(op, name, args, kwargs)
            else:
                self._reject_random_operation(op, name)
                result = run_constant_operation(context.graph, op, name, args, kwargs)
            if type(result) is Tensor and not result.is_meta:
                context.max_constant_size = max(context.max_constant_size, result.numel())
        return result

    def _specialize_integers(self, leaves: list[Any]) -> None:
        """Handlers read the values of indices, masks and counts."""
        if (live := self._context.graph.live) is not None:
            for leaf in leaves:
                if isinstance(leaf, Tensor) and not leaf.is_floating_point():
                    live.specialize(leaf)

    def _reject_random_operation(self, op: Any, name: str) -> None:
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise_unsupported(f"the random operation `{name}`")

    def _trace(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        is_in_place = get_schema(op).is_mutable
        key = _get_functional_name(name) if is_in_place else name
        if is_in_place and (key == name or torch.Tag.inplace_view in op.tags):
            raise_unsupported(f"`{name}` with `out`" if "out" in kwargs else f"`{name}`")
        if is_in_place and not isinstance(args[0], ProxyTensor):
            raise_unsupported(
                "writing features into a tensor that the call has not created, or into a view of a constant"
            )
        key = key if op.namespace == "aten" else f"{op.namespace}.{key}"
        key = op.__name__ if op.__name__ in DECOMPOSITIONS else key
        if key in VIEWS:
            return self._trace_view(op, VIEWS[key], args, kwargs)
        if key not in OPERATIONS and key not in DECOMPOSITIONS:
            with self:
                result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
            self._reject_random_operation(op, name)
            if op.is_view:
                return self._trace_view(op, lambda *_, **__: raise_unsupported(f"`{name}`"), args, kwargs)
        metas = _estimate_results(op, args, kwargs) if key in OPERATIONS else None
        try:
            # Autocast has already converted the operands, and must not apply to the handler's operations.
            with self, disable_autocast():
                if key in DECOMPOSITIONS:
                    results = DECOMPOSITIONS[key](self._context.graph, *args, **kwargs)
                    if not is_in_place:
                        return results
                    metas = args[0].meta
                elif key in OPERATIONS:
                    first = list_leaves(metas)[0]
                    results = OPERATIONS[key](
                        Result(self._context.graph, tuple(first.shape), first.dtype), *args, **kwargs
                    )
                else:
                    raise_unsupported(f"`{name}`")
                contents = [
                    self._to_content(*pair) for pair in zip(list_leaves(results), list_leaves(metas), strict=True)
                ]
        except UnsupportedError as error:
            error.operation = error.operation or self._context.function_name
            try:
                metas = _estimate_results(op, args, kwargs) if metas is None else metas
            except RuntimeError:
                raise error from None
            contents = [error] * len(list_leaves(metas))
        if self._context.graph.tracks_gradients and not self._context.graph.is_grad_enabled():
            contents = list(map(detach_content, contents))
        if is_in_place:
            args[0].write(contents[0])
            self._context.written_buffers.append(args[0].buffer)
            # The prelude cannot repeat a write that comes from no torch function, as in TorchScript.
            args[0].buffer.is_in_prelude &= self._context.function_name is not None
            return args[0]
        remaining = iter(contents)
        return map_nested(lambda meta: self._create_result(meta, Buffer(next(remaining)), args, kwargs), metas)

    def _to_content(self, result: Any, meta: Tensor) -> Content:
        if isinstance(result, ProxyTensor):
            result = result.get_content()
        if isinstance(result, UnsupportedError):
            result.operation = result.operation or self._context.function_name
            return result
        if isinstance(result, Rearranged):
            return result._replace(value=result.value.cast(meta.dtype))
        value = read(self._context.graph, result) if isinstance(result, Tensor) else result
        assert value.shape == meta.shape, f"internal error: traced shape {value.shape}, inferred shape {meta.shape}"
        return value.cast(meta.dtype)

    def _trace_view(self, op: Any, handler: Callable[..., Content], args: Any, kwargs: dict[str, Any]) -> Any:
        x, graph, location, function_name = (
            args[0],
            self._context.graph,
            find_user_location(),
            self._context.function_name,
        )
        metas = _infer_results(op, args, kwargs)
        shape = tuple(list_leaves(metas)[0].shape)

        def apply_view(content: Content) -> Content:
            if isinstance(content, UnsupportedError):
                return content
            try:
                content = handler(shape, content, *args[1:], **kwargs)
            except UnsupportedError as raised:
                content = raised
            error = content.error if isinstance(content, Rearranged) else content
            if isinstance(error, UnsupportedError) and error.operation is None:
                error.location, error.operation = location, function_name
            return content

        buffer, views = (x.buffer, x.views) if isinstance(x, ProxyTensor) else (Buffer(read(graph, x)), ())
        is_detached = graph.tracks_gradients and (op is torch.ops.aten.detach.default or not graph.is_grad_enabled())
        # A view shares the version counter of its base, which only a tensor outside inference mode can.
        results = map_nested(lambda meta: self._create_result(meta, buffer, args, kwargs, x.is_inference()), metas)
        for result in find_proxies(results):
            result.views = (*views, apply_view, detach_content) if is_detached else (*views, apply_view)
            # It also adds the node of an argument, so that arguments are ordered by their first use.
            result.get_content()
        return results

    def _create_result(
        self, meta: Any, buffer: Buffer, args: Any, kwargs: dict[str, Any], is_inference: bool = True
    ) -> Any:
        if not isinstance(meta, Tensor):
            return meta
        graph, operands = self._context.graph, find_proxies((tuple(args), kwargs))
        device = kwargs.get("device") or (operands or args)[0].device
        is_static = all(operand.has_static_shape for operand in operands) and not _has_placeholder(meta.shape)
        return ProxyTensor.create(graph, meta, buffer, device, is_inference, has_static_shape=is_static)
