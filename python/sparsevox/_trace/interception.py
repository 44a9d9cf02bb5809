"""Intercepts torch functions above ATen, for symbolic sizes, the prelude and the sparse operators."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch.compat import OPERATOR_MODULE, DisableTorchFunctionSubclass, get_version
from .._torch.traced import TracedInt
from .context import Context
from .dispatch import OperationTracer
from .errors import UnsupportedError, raise_unsupported
from .gradient_handlers import reject_autograd_function
from .graph import PLACEHOLDER_SIZES
from .live_tracker import LiveTracker, get_data_address
from .proxy import Buffer, ProxyTensor, create_meta, describe_shape, find_proxies, list_leaves, map_nested
from .queries import MAX_READ_ELEMENTS, QUERIES, is_in_prelude
from .registry import OPERATORS
from .sparse_handlers import register_input_sites
from .symbols import Expression, SymbolicInt, SymbolicRowCount
from .value import Value

# The functions whose integer arguments are sizes, so that a placeholder can stand for a row count.
_SIZE_FUNCTIONS = {"view", "reshape", "unflatten", "expand", "broadcast_to", "repeat", "zeros", "ones", "empty", "full"}
_SIZE_FUNCTIONS |= {"new_zeros", "new_ones", "new_empty", "new_full"}
_IN_PLACE_OPERATORS = {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "and", "or", "xor")
}
_EQUIVALENTS = {"data": torch.detach, "__deepcopy__": lambda x, _: x.clone()}
# The functions that read the data of an ordinary tensor without an ATen operation.
_DATA_READERS = {"tolist", "numpy", "__array__", "__dlpack__", "__reduce_ex__"}
_LIST_READERS = {"tensor", "as_tensor", "new_tensor"}
_FACTORIES = {"zeros", "ones", "full", "empty"}
_FACTORIES |= {form for name in _FACTORIES for form in (f"new_{name}", f"{name}_like")}


def _get_name(function: Any) -> str:
    """An operator's overload is named `conv.default`, and the getter of a property `__get__`."""
    name: str = function.__name__
    return function.__self__.__name__ if name == "__get__" else name.split(".")[0]


def _is_in_place(name: str) -> bool:
    return name == "__setitem__" or name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _is_slice_of_all_rows(x: Tensor, index: Any) -> bool:
    """Whether `index` is `:count`, with the row count of `x`."""
    if type(index) is not slice or not isinstance(count := index.stop, SymbolicRowCount):
        return False
    return index.start is index.step is None and x.shape[:1] == (count.rows.sizes[0] * count.factor,)


def _find_error(proxies: list[ProxyTensor]) -> UnsupportedError | None:
    contents = (proxy.get_content() for proxy in proxies if not callable(proxy.buffer.content))
    return next((content for content in contents if isinstance(content, UnsupportedError)), None)


def replace_written_constant(context: Context, value: Any) -> Any:
    """Returns the proxy of a constant into which the model has written features, and any other value as it is."""
    if not context.replacements or type(value) is not Tensor:
        return value
    address = get_data_address(value)
    if address not in context.replacements:
        return value
    if context.created_tensors[address] is not value:
        raise_unsupported("a view of a constant into which features are written later")
    return context.replacements[address]


def _call_on_constants(tracker: LiveTracker, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a function that reads no proxy, in a trace that has live tensors."""
    name = getattr(function, "__name__", None)
    if name in _DATA_READERS or name in _LIST_READERS:
        for leaf in args[:1] if name in _DATA_READERS else list_leaves([each for each in args if type(each) is list]):
            tracker.specialize(leaf)
    elif name == "__set__" and tracker.find(args[0]):
        raise_unsupported(f"setting `{function.__self__.__name__}` of a parameter or a buffer")
    elif name == "__get__" and _get_name(function) == "requires_grad" and (live := tracker.find(args[0])):
        return live.requires_grad
    elif function is torch.empty:
        # `checkpoint` calls its function directly if its dummy tensor requires no gradient.
        kwargs = {**kwargs, "requires_grad": False}
    return function(*args, **kwargs)


class FunctionTracer(TorchFunctionMode):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._call(function, args, kwargs or {})
        is_created = type(result) is Tensor and getattr(function, "__name__", None) in _FACTORIES
        if is_created and (address := get_data_address(result)):
            self._context.created_tensors[address] = result
        return result

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        context = self._context
        context.operand_ids.update(map(id, list_leaves((args, kwargs))))
        if context.replacements:
            args, kwargs = map_nested(lambda leaf: replace_written_constant(context, leaf), (args, kwargs))
        if not any(isinstance(leaf, (ProxyTensor, TracedInt)) for leaf in list_leaves((args, kwargs))):
            live = context.graph.live
            return function(*args, **kwargs) if live is None else _call_on_constants(live, function, args, kwargs)
        name = _get_name(function)
        if any(proxy.graph is not context.graph for proxy in find_proxies((args, kwargs))):
            raise_unsupported("a tensor that the model has stored during an earlier call")
        with DisableTorchFunctionSubclass():
            if name in QUERIES:
                return QUERIES[name](context, *args, **kwargs)
            reject_autograd_function(context.graph, list_leaves((args, kwargs)))
            context.function_name, context.written_buffers = name, []
            context.graph.grad_mode = torch.is_grad_enabled()
            try:
                with torch.inference_mode():
                    if getattr(function, "__module__", None) == OPERATOR_MODULE:
                        return self._trace_operator(name, args, kwargs)
                    return self._trace_function(_EQUIVALENTS.get(name, function), name, args, kwargs)
            except UnsupportedError as error:
                error.operation = error.operation or name
                raise
            finally:
                context.function_name = context.graph.grad_mode = None

    def _trace_operator(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name not in OPERATORS:
            raise_unsupported(f"`sparsevox.{name}`")
        if name == "sites" and self._context.graph.input_rows is None:
            register_input_sites(self._context, *args[:3])
        elif name in ("kernel_map", "union_sites", "rows_of", "to_dense", "output_sites"):
            parts = [part for each in args if type(each) is list for part in each]
            if any(type(part) is Tensor for part in parts):
                raise_unsupported("indices that do not come from the input")
        return OPERATORS[name](*args, **kwargs)

    def _trace_function(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        context = self._context
        if _is_in_place(name) and args and type(args[0]) is Tensor and find_proxies((args, kwargs)):
            args = (self._replace_constant(args[0]), *args[1:])
        if name == "__getitem__" and _is_slice_of_all_rows(*args):
            args = (args[0], slice(None))
        leaves, proxies = list_leaves((args, kwargs)), find_proxies((args, kwargs))
        counts = [leaf for leaf in leaves if isinstance(leaf, SymbolicRowCount)]
        is_recorded = all(map(is_in_prelude, proxies)) and all(count.rows.kind == "argument" for count in counts)
        error = _find_error(proxies) if is_recorded else None
        fill_value = kwargs.get("fill_value", args[-1]) if name.endswith("full") else None
        if (counts and name not in _SIZE_FUNCTIONS) or name == "arange" or isinstance(fill_value, SymbolicRowCount):
            count_error = UnsupportedError(f"`{name}` with the number of rows, or with a size that changes")
            if not is_recorded:
                raise count_error
            error = error or count_error
        if error is None:
            args, kwargs = map_nested(
                lambda leaf: leaf.specialize() if type(leaf) is SymbolicInt else leaf, (args, kwargs)
            )
        step = context.prelude.create_step(function, args, kwargs, self._count_rows) if is_recorded else None
        if error is None:
            try:
                result = self._call_on_proxies(function, name, args, kwargs)
            except UnsupportedError as raised:
                if step is None or any(proxy.buffer.source for proxy in proxies[:1] if _is_in_place(name)):
                    raise
                error = raised
            else:
                self._record(step, result)
                return result
        assert step is not None
        error.operation = error.operation or name
        try:
            return self._evaluate_in_prelude(step, proxies, error)
        except UnsupportedError:
            raise error from None

    def _replace_constant(self, tensor: Tensor) -> Tensor:
        context, address = self._context, get_data_address(tensor)
        if address is None or context.created_tensors.get(address) is not tensor:
            return tensor
        buffer, meta = Buffer(Value.from_constant(context.graph, tensor)), create_meta(tensor.shape, tensor.dtype)
        proxy = ProxyTensor.create(context.graph, meta, buffer, tensor.device, has_static_shape=True)
        self._record(context.prelude.create_step(torch.clone, [tensor], {}), proxy)
        context.replacements[address] = proxy
        return proxy

    def _count_rows(self, count: SymbolicRowCount) -> Expression:
        argument = next(iter(self._context.arguments_by_rows[count.rows].values()))
        return Expression(operator.mul, (Expression(len, (Expression(None, (argument.slot,)),)), count.factor))

    def _substitute_placeholder(self, leaf: Any) -> Any:
        if not isinstance(leaf, SymbolicRowCount):
            return leaf
        self._context.graph.rows_by_size[leaf.rows.sizes[0]] = leaf.rows
        return leaf.rows.sizes[0] * leaf.factor

    def _call_on_proxies(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = [leaf for leaf in list_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        args, kwargs = map_nested(self._substitute_placeholder, (args, kwargs))
        try:
            result = function(*args, **kwargs)
        except UnsupportedError:
            raise
        except (RuntimeError, IndexError) as error:
            shapes = ", ".join(f"{operand.dtype} {describe_shape(operand.shape)}" for operand in operands)
            raise UnsupportedError(f"`{name}` of {shapes}") from error
        if any(not isinstance(leaf, (Tensor, torch.dtype, str, type(None))) for leaf in list_leaves(result)):
            raise_unsupported(f"`{name}`")
        self._propagate_squeeze(name, args, kwargs, result)
        return result

    def _propagate_squeeze(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        operands = [each for each in find_proxies((args, kwargs)) if each.meta.numel() in PLACEHOLDER_SIZES]
        is_squeezed = bool(operands) and all(each.is_squeezed for each in operands) and name not in _SIZE_FUNCTIONS
        if name == "squeeze" and operands:
            dims = list_leaves((args[1:], kwargs.get("dim", ()))) or range(args[0].dim())
            is_squeezed |= any(args[0].shape[dim] in PLACEHOLDER_SIZES for dim in dims)
        for proxy in find_proxies(result):
            if all(proxy is not operand for operand in operands):
                proxy.is_squeezed = is_squeezed

    def _record(self, step: Any, result: Any) -> None:
        """Adds `step` to the prelude, or notes that its results are not in it."""
        context, results = self._context, find_proxies(result)
        if step is None:
            for buffer in context.written_buffers:
                buffer.is_in_prelude = False
        elif results or context.written_buffers:
            for proxy in results:
                proxy.buffer.is_in_prelude = True
            context.prelude.add_step(step, result, context.written_buffers)

    def _evaluate_in_prelude(self, step: Any, operands: list[ProxyTensor], error: UnsupportedError) -> Any:
        """Runs a call on the example's data. Any use of its results but as indices or sizes raises `error`."""
        context = self._context
        data = [context.prelude.get_value(operand.slot or 0) for operand in operands]
        versions = list(map(get_version, data))

        def convert(leaf: Any) -> Any:
            if leaf is None:
                return None
            if not isinstance(leaf, Tensor):
                raise error
            buffer = Buffer(error, is_in_prelude=True)
            for operand, tensor in zip(operands, data, strict=True):
                if leaf is tensor:
                    return operand
                if leaf.untyped_storage() is tensor.untyped_storage():
                    buffer = operand.buffer
            rows = context.rows_by_count.get(leaf.shape[0]) if leaf.dim() else None
            meta = create_meta(leaf.shape if rows is None else (*rows.sizes, *leaf.shape[1:]), leaf.dtype)
            views = () if buffer.content is error else (lambda _: error,)
            return ProxyTensor.create(context.graph, meta, buffer, leaf.device, views=views)

        result = context.prelude.evaluate_step(step, lambda outputs: map_nested(convert, outputs))
        if type(result) in (list, tuple):
            if len(result) > MAX_READ_ELEMENTS:
                raise error
            context.prelude.guard_result_count(step, operands)
        for operand, tensor, version in zip(operands, data, versions, strict=True):
            if get_version(tensor) != version:
                operand.write(error)
                step.written_buffers.append(operand.buffer)
        return result


@contextmanager
def intercept_torch(context: Context) -> Iterator[None]:
    with FunctionTracer(context), OperationTracer(context):
        yield
