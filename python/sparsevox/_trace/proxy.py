"""Proxies for a frame's tensors during tracing. They hold no data, so no value of a frame can become a constant."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._torch.compat import make_wrapper_subclass
from .._torch.traced import TracedTensor
from .broadcasting import conform
from .errors import UnsupportedError, raise_unsupported
from .graph import PLACEHOLDER_SIZES, Graph, Rows
from .value import Value

# The position of an argument, then a key in it if it is a dict, then an attribute of a sparse tensor.
Path = tuple[int, Any, str | None]
# The name of a method of `Tensor`, which is `reshape` or `permute`, and its sizes or axes.
View = tuple[str, tuple[int, ...]]


class Rearranged(NamedTuple):
    """A dense value after views that split a row axis. It can be a result, and any other use raises `error`."""

    value: Value
    views: tuple[View, ...]
    error: UnsupportedError


# The result of an unsupported operation is its error, which is raised only if a result of the model depends on it.
Content = Value | Rearranged | UnsupportedError


@dataclass(eq=False)
class Buffer:
    """The memory that a proxy shares with its views. The content of an argument is a function that creates its node."""

    content: Content | Callable[[], Value]
    version: int = 0
    # The argument that it is the memory of.
    source: Path | None = None
    # Whether the prelude can compute it from the arguments.
    is_in_prelude: bool = False
    # Whether the argument `source` gets a gradient.
    requires_grad: bool = False


class ProxyTensor(TracedTensor):
    """An argument of the traced call, or a tensor that is computed from one."""

    graph: Graph
    # A tensor on the meta device, with its dtype, sizes and strides.
    meta: Tensor
    buffer: Buffer
    # The functions that derive its content from the buffer's.
    views: tuple[Callable[[Content], Content], ...] = ()
    # Its index among the values of the prelude.
    slot: int | None = None
    # Whether its shape is known to be the same in every frame, even if its content is an error.
    has_static_shape: bool = False
    # Whether `squeeze` has been applied to its row axis, which removes that axis from a frame of one row.
    is_squeezed: bool = False
    # The rows of an argument, or the sites that it represents. `metadata` is the layer of a kernel map.
    level: Rows
    metadata: Any = None

    @staticmethod
    def create(
        graph: Graph, meta: Tensor, buffer: Buffer, device: torch.device, is_inference: bool = True, **fields: Any
    ) -> ProxyTensor:
        # torch's `checkpoint` saves its arguments, which must therefore not be inference tensors.
        with torch.inference_mode(is_inference and not graph.tracks_gradients):
            proxy: ProxyTensor = make_wrapper_subclass(
                ProxyTensor, meta.shape, strides=meta.stride(), dtype=meta.dtype, device=device
            )
        vars(proxy).update(fields, graph=graph, meta=meta, buffer=buffer)
        return proxy

    def get_content(self) -> Content:
        if callable(self.buffer.content):
            self.buffer.content = self.buffer.content()
        content = self.buffer.content
        for view in self.views:
            content = view(content)
        return content

    def read(self) -> Value:
        return get_value(self.get_content())

    def get_requires_grad(self) -> bool:
        """What `requires_grad` is in the model. An argument that has not been read gets no node."""
        if callable(self.buffer.content) or not self.graph.tracks_gradients:
            return self.buffer.requires_grad and not self.views
        return _requires_grad(self.get_content())

    def write(self, content: Content) -> None:
        """Replaces its elements, in every view of its buffer."""
        buffer = self.buffer
        if buffer.source is not None:
            raise_unsupported("writing into an argument, unless it is cloned first")
        graph = self.graph
        is_detached = graph.tracks_gradients and (detach_content in self.views or not graph.is_grad_enabled())
        if is_detached and (_requires_grad(buffer.content) or _requires_grad(content)):
            raise_unsupported("writing into a tensor that requires a gradient, under `no_grad` or through `detach`")
        buffer.version += 1
        try:
            buffer.content = self._merge_into_buffer(get_value(content)) if self.views else content
        except UnsupportedError as error:
            buffer.content = error

    def _merge_into_buffer(self, value: Value) -> Value:
        assert not callable(self.buffer.content)
        base = get_value(self.buffer.content)
        if base.rows is None and not value.has_row_axes:
            base = replace(base, rows=value.rows)
        elif self.read().rows not in (None, base.rows):
            raise_unsupported("writing into a part of a spatial axis")
        positions = replace(base, channels=np.arange(base.channels.size).reshape(base.channels.shape))
        for view in self.views:
            positions = positions if view is detach_content else get_value(view(positions))
        channels = base.channels.flatten()
        channels[positions.channels] = conform(value, base.rows, positions.patterns).channels
        return replace(base, channels=channels.reshape(base.channels.shape))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise_unsupported("a tensor that the model has stored during an earlier call, or passed to another thread")

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<traced {self.meta.dtype} tensor {describe_shape(self.meta.shape)}>"


def get_value(content: Content) -> Value:
    if isinstance(content, Value):
        return content
    raise content.error if isinstance(content, Rearranged) else content


def _requires_grad(content: Any) -> bool:
    value = content.value if isinstance(content, Rearranged) else content
    return isinstance(value, Value) and any(node.requires_grad for node in value.list_nodes())


def detach_content(content: Content) -> Content:
    if isinstance(content, Rearranged):
        return content._replace(value=content.value.detach())
    return content.detach() if isinstance(content, Value) else content


def create_meta(shape: Iterable[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def create_proxy(value: Value) -> ProxyTensor:
    """A new contiguous tensor."""
    meta, is_static = create_meta(value.shape, value.dtype), value.rows is None or value.rows.is_dense
    return ProxyTensor.create(value.graph, meta, Buffer(value), value.graph.device, has_static_shape=is_static)


def read(graph: Graph, tensor: Tensor) -> Value:
    """The value of a proxy or of a constant."""
    return tensor.read() if isinstance(tensor, ProxyTensor) else Value.from_constant(graph, tensor)


def describe_shape(shape: Iterable[int]) -> str:
    return f"[{', '.join('rows' if size in PLACEHOLDER_SIZES else str(size) for size in shape)}]"


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to each leaf of nested lists, tuples, dicts and slices."""
    kind = type(value)
    if kind is dict:
        return {key: map_nested(function, each) for key, each in value.items()}
    if kind is slice:
        return slice(*map_nested(function, (value.start, value.stop, value.step)))
    if kind in (list, tuple) or hasattr(kind, "n_fields"):
        return kind([map_nested(function, each) for each in value])
    if kind is torch.Size:
        return tuple(map(function, value))
    return function(value)


def list_leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_nested(leaves.append, value)
    return leaves


def find_proxies(value: Any) -> list[ProxyTensor]:
    return [leaf for leaf in list_leaves(value) if isinstance(leaf, ProxyTensor)]
