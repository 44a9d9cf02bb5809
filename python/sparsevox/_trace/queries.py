"""The methods of a proxy that return Python values: its shape, and integers that the prelude reads."""

from __future__ import annotations

from collections.abc import Callable, Sized
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._lattice.tracing import SparseContainer, TracedSequence
from .._torch.compat import VERSION_ATTRIBUTE
from .context import Context
from .errors import UnsupportedError, find_user_frame, raise_unsupported
from .graph import PLACEHOLDER_SIZES, get_dtype_name
from .proxy import ProxyTensor, map_nested
from .symbols import SymbolicInt, SymbolicRowCount
from .value import Value

# A longer list is data, whose length alone would need a new trace for each frame.
MAX_READ_ELEMENTS = 64


class LenRequired(BaseException):
    """The builtin `len` cannot return a symbolic size. The tracer replaces it in `namespace`, and starts again."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace


def trace_len(value: Any) -> Any:
    if isinstance(value, SparseContainer) and isinstance(value, Sized):
        value = value.F
    has_traced_length = isinstance(value, TracedSequence) or (isinstance(value, ProxyTensor) and value.dim())
    return value.shape[0] if has_traced_length else len(value)


def is_in_prelude(x: ProxyTensor) -> bool:
    return x.slot is not None and x.buffer.is_in_prelude


def _read_shape(tensor: Tensor) -> list[int]:
    return list(tensor.shape)


def _get_shape(context: Context, x: ProxyTensor) -> Any:
    shape, content = x.meta.shape, None if x.has_static_shape or callable(x.buffer.content) else x.get_content()
    if isinstance(content, UnsupportedError):
        if not is_in_prelude(x):
            raise content
        return torch.Size(context.prelude.read(_read_shape, x))
    if all(size not in PLACEHOLDER_SIZES for size in shape):
        return shape
    rows = content.rows if isinstance(content, Value) else x.level.root
    assert rows is not None
    sizes: list[Any] = [
        SymbolicRowCount(context, rows, size // rows.sizes[0]) if size in PLACEHOLDER_SIZES else size for size in shape
    ]
    return torch.Size(sizes)


def _get_size(context: Context, x: ProxyTensor, dim: int | None = None) -> Any:
    return _get_shape(context, x) if dim is None else _get_shape(context, x)[dim]


def _count_elements(context: Context, x: ProxyTensor) -> Any:
    return prod(_get_shape(context, x))


def _get_length(context: Context, x: ProxyTensor) -> int:
    if not x.meta.dim():
        raise TypeError("len() of a 0-d tensor")
    length, namespace = _get_shape(context, x)[0], find_user_frame().f_globals
    if type(length) is not int and "len" not in namespace:
        raise LenRequired(namespace)
    return int(length)


def _require_readable(context: Context, name: str, x: ProxyTensor, accepts_floats: bool = False) -> None:
    is_readable = is_in_prelude(x) and (accepts_floats or not x.meta.is_floating_point())
    if not is_readable or (
        x.meta.numel() > MAX_READ_ELEMENTS and context.prelude.get_value(x.slot or 0).numel() > MAX_READ_ELEMENTS
    ):
        raise_unsupported(f"`{name}`, except of a few integers that are computed from the arguments alone")


def _specialize(value: Any) -> Any:
    return map_nested(lambda size: size.specialize() if isinstance(size, SymbolicInt) else size, value)


def _define_read(name: str, function: Callable[[Tensor], Any], is_symbolic: bool) -> Callable[..., Any]:
    def read(context: Context, x: ProxyTensor) -> Any:
        _require_readable(context, name, x, accepts_floats=name == "__int__")
        result = context.prelude.read(function, x)
        return result if is_symbolic else _specialize(result)

    return read


def _read_array(context: Context, x: ProxyTensor, dtype: Any = None, **_: Any) -> Any:
    _require_readable(context, "numpy", x)
    return np.array(_specialize(context.prelude.read(Tensor.tolist, x)), dtype or get_dtype_name(x.meta.dtype))


def _make_getter(name: str) -> Callable[..., Any]:
    def get(_: Context, x: ProxyTensor, *args: Any, **kwargs: Any) -> Any:
        attribute = getattr(x, name)
        return attribute(*args, **kwargs) if callable(attribute) else attribute

    return get


_STATIC_ATTRIBUTES = (
    *("dtype", "device", "layout", "dim", "ndim", "element_size", "itemsize", "get_device", "grad", "grad_fn"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_signed", "is_quantized", "is_nested"),
    *("is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_sparse", "is_mkldnn", "is_leaf"),
)
QUERIES: dict[str, Callable[..., Any]] = {
    **{name: _make_getter(name) for name in _STATIC_ATTRIBUTES},
    "shape": _get_size,
    "size": _get_size,
    "numel": _count_elements,
    "__len__": _get_length,
    "__format__": lambda _, x, __: repr(x),
    "requires_grad": lambda _, x: x.get_requires_grad(),
    "is_inference": lambda *_: False,
    VERSION_ATTRIBUTE: lambda _, x: x.buffer.version,
    "tolist": _define_read("tolist", Tensor.tolist, True),
    "item": _define_read("item", Tensor.item, True),
    "__int__": _define_read("__int__", int, False),
    "__index__": _define_read("__index__", int, False),
    "__bool__": _define_read("__bool__", bool, False),
    "numpy": _read_array,
    "__array__": _read_array,
}
