"""The builder calls that a trace has recorded. Equal calls share one node."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._torch.traced import TracedTensor
from .digest import compute_digest
from .errors import Location, UnsupportedError, find_user_location, raise_unsupported
from .live import LiveTensor
from .live_tracker import LiveTracker

# A size in this range is a placeholder for a row count, or is derived from one.
PLACEHOLDER_SIZES = range(1 << 30, 1 << 62)
NODE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)
# By digest, so that the traces of one model share the copies of its weights.
_ARRAYS: WeakValueDictionary[str, NDArray[Any]] = WeakValueDictionary()
WEIGHTED_METHODS = ("conv", "inverse_conv", "conv_onto", "conv2d", "linear")
_METHODS_WITHOUT_GRADIENT = ("detach", "first_channel", "decode_boxes")
RowKind = Literal["argument", "convolved", "pruned", "union", "assigned", "stacked", "dense"]


def get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_array(tensor: Tensor) -> NDArray[Any]:
    """A contiguous copy. NumPy has no bfloat16, and float32 represents it exactly."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to("cpu", dtype).numpy(force=True).copy()


@dataclass(eq=False)
class Rows:
    """A set of rows: the sites of a sparse tensor, the rows of arguments or of a stack, or the cells of a dense grid.

    `sizes` has a size for each row axis: the batch size and the spatial shape of a dense grid, and otherwise one
    placeholder, which stands for the row count in the shapes of proxies. `anchor` is a node that has these rows.
    """

    kind: RowKind
    key: str
    sizes: tuple[int, ...]
    parents: tuple[Rows, ...] = ()
    own_shape: list[Any] | None = None
    anchor: Node | None = None
    # The node that holds assigned coordinates.
    coordinates: Node | None = None
    # Whether the eager model has these rows in another order, such as that of their hashes.
    is_reordered: bool = False

    def __repr__(self) -> str:
        return self.key

    @property
    def root(self) -> Rows:
        """The same rows without assigned coordinates."""
        return self.parents[0] if self.kind == "assigned" else self

    @property
    def shape(self) -> list[Any]:
        """The spatial shape of sites. It is empty for the arguments until they have indices."""
        if self.own_shape is not None:
            return self.own_shape
        return self.parents[0].shape if self.kind in ("pruned", "union") else []

    @property
    def is_dense(self) -> bool:
        return self.kind == "dense"

    @property
    def is_per_sample(self) -> bool:
        return self.is_dense and len(self.sizes) == 1

    @property
    def has_model_order(self) -> bool:
        """Whether each row has the index that it has in the eager model."""
        inherits_order = self.kind in ("assigned", "pruned", "stacked")
        return not self.is_reordered and (not inherits_order or all(each.has_model_order for each in self.parents))

    def is_empty_if(self, empty_keys: frozenset[str]) -> bool:
        """Whether it has no rows whenever the sets of `empty_keys` have none."""
        is_derived_empty = bool(self.parents) and all(parent.is_empty_if(empty_keys) for parent in self.parents)
        return self.key in empty_keys or is_derived_empty


@dataclass(eq=False)
class Node:
    """A call of a method of `_native.Network`. An input is a node, a list of nodes, or any node of some `Rows`.

    `level` is None for a constant. Channel `c` has the identifier `first_channel + c`, which is unique in the graph.
    """

    graph: Graph
    index: int
    method: str
    inputs: tuple[Any, ...]
    settings: dict[str, Any]
    level: Rows | None
    channel_count: int
    dtype: torch.dtype
    first_channel: int
    digest: str
    requires_grad: bool = False
    location: Location = field(default_factory=find_user_location)

    def __repr__(self) -> str:
        return self.digest

    def iterate_operands(self) -> Iterator[Node]:
        for each in self.inputs:
            if not isinstance(each, Rows):
                yield from each if isinstance(each, list) else (each,)


class Graph:
    """The nodes of one trace, of which an engine gets those that its outputs need. `seed` selects the placeholders.

    A trace for a trainable module has `live` tensors, and `tracks_gradients` unless the call is under `no_grad`.
    """

    def __init__(self, seed: int = 0, live: LiveTracker | None = None, tracks_gradients: bool = False) -> None:
        self._seed, self.live, self.tracks_gradients = seed, live, tracks_gradients
        # The model's grad mode while a handler, which is in inference mode, is running.
        self.grad_mode: bool | None = None
        # The batch norms that update running statistics, whether or not an output depends on them.
        self.updates: list[Node | UnsupportedError] = []
        self.dropout_count = 0
        self.nodes: list[Node] = []
        # The `first_channel` of each node, which NumPy searches without a copy.
        self._first_channels = array("q")
        self._nodes_by_digest: dict[str, Node] = {}
        self.rows_by_key: dict[str, Rows] = {}
        self.rows_by_size: dict[int, Rows] = {}
        self.device = torch.device("cpu")
        # Set when the model first uses indices. `indices_input` is the argument that holds them, if one does.
        self.input_rows: Rows | None = None
        self.indices_input: Node | None = None
        self.batch_size: int | None = None
        # The nodes that hold the largest batch index of some sites, and those sites.
        self.batch_maxima: dict[Node, Rows] = {}
        # What the sparse tensors of `_lattice` share within a trace.
        self.front_end_state: dict[str, Any] = {}

    def compute_rows_key(self, kind: RowKind, parents: Sequence[Rows], detail: Any) -> str:
        return compute_digest((kind, list(parents), detail))

    def get_rows(self, kind: RowKind, parents: Sequence[Rows] = (), detail: Any = None, **fields: Any) -> Rows:
        """The one set that is derived from `parents` in the way that `kind` and `detail` describe."""
        key = self.compute_rows_key(kind, parents, detail)
        if key not in self.rows_by_key:
            start = PLACEHOLDER_SIZES.start
            size = start + int(compute_digest((key, self._seed)), 16) % start | 1
            fields.setdefault("sizes", (parents[0].sizes if kind == "assigned" else (size,)))
            rows = self.rows_by_key[key] = Rows(kind, key, parents=tuple(parents), **fields)
            if not rows.is_dense:
                self.rows_by_size.setdefault(rows.sizes[0], rows)
        return self.rows_by_key[key]

    def get_dense_rows(self, shape: Sequence[int], batch_size: int | None = None) -> Rows:
        """The cells of a batch of `shape`, which is empty for the samples themselves."""
        batch_size = batch_size or self.batch_size
        if batch_size is None:
            raise_unsupported("a reduction over rows before the first sparse layer")
        sizes = tuple(map(int, shape))
        return self.get_rows("dense", detail=sizes, sizes=(batch_size, *sizes))

    def is_grad_enabled(self) -> bool:
        return self.tracks_gradients and (torch.is_grad_enabled() if self.grad_mode is None else self.grad_mode)

    def read_tensor(self, tensor: Tensor) -> LiveTensor | NDArray[Any]:
        """The live tensor that `tensor` is, or else a copy of its values. Integers are always constants."""
        if self.live is not None and (live := self.live.find(tensor)) is not None:
            if tensor.is_floating_point():
                return live if tensor.device == self.device else live.move_to(self.device)
            self.live.specialize(tensor)
        return to_array(tensor)

    def add_node(
        self,
        method: str,
        inputs: Sequence[Any] = (),
        /,
        *,
        level: Rows | None = None,
        channel_count: int | None = None,
        dtype: torch.dtype | None = None,
        requires_grad: bool = False,
        **settings: Any,
    ) -> Node:
        """Records a call, whose tensors among `settings` are copied unless they are live. Settings of None are omitted.

        By default, the result has the first variable operand's rows, and the first operand's channel count and dtype.
        """
        settings = {name: value for name, value in settings.items() if value is not None}
        for name, value in settings.items():
            if isinstance(value, TracedTensor):
                raise_unsupported(f"a {name} that depends on the input")
            value = self.read_tensor(value) if isinstance(value, Tensor) else value
            if isinstance(value, LiveTensor):
                value = value.remove_narrowing() if method in WEIGHTED_METHODS else value
                value = value if self.is_grad_enabled() else value.detach()
                requires_grad |= value.requires_grad
            settings[name] = value
        if self.tracks_gradients and method != "detach" and not self.is_grad_enabled():
            inputs = [list(map(add_detach, each)) if isinstance(each, list) else add_detach(each) for each in inputs]
        contents = {name: compute_digest(value) for name, value in settings.items()}
        digest = compute_digest((method, list(inputs), contents, dtype, level, requires_grad))
        if digest in self._nodes_by_digest:
            return self._nodes_by_digest[digest]
        settings |= {
            name: _ARRAYS.setdefault(contents[name], each)
            for name, each in settings.items()
            if isinstance(each, np.ndarray)
        }
        first_channel = self.nodes[-1].first_channel + self.nodes[-1].channel_count if self.nodes else 0
        node = Node(self, len(self.nodes), method, tuple(inputs), settings, level, 0, torch.bool, first_channel, digest)
        operands = list(node.iterate_operands())
        node.level = level or next((operand.level for operand in operands if operand.level), None)
        node.channel_count = operands[0].channel_count if channel_count is None else channel_count
        node.dtype = dtype or operands[0].dtype
        if node.dtype.is_floating_point and method not in _METHODS_WITHOUT_GRADIENT:
            node.requires_grad = requires_grad or any(operand.requires_grad for operand in operands)
        if node.level is not None and node.level.anchor is None and node.level not in inputs:
            node.level.anchor = node
        self.nodes.append(node)
        self._first_channels.append(first_channel)
        self._nodes_by_digest[digest] = node
        return node

    def find_owners(self, channels: NDArray[np.int64]) -> NDArray[np.intp]:
        """The index of the node of each channel identifier."""
        return np.searchsorted(self._first_channels, channels, "right") - 1


def add_detach(node: Any) -> Any:
    """The same values without a gradient. `Rows` are returned as they are."""
    if isinstance(node, Rows) or not node.requires_grad:
        return node
    if node.method == "add_constant":
        fields = {"level": node.level, "channel_count": node.channel_count, "dtype": node.dtype}
        return node.graph.add_node("add_constant", values=node.settings["values"].detach(), **fields)
    return node.graph.add_node("detach", [node])


def add_cast(node: Node, dtype: torch.dtype) -> Node:
    if node.dtype == dtype:
        return node
    if dtype not in NODE_DTYPES:
        raise_unsupported(f"a tensor of {dtype}")
    # A conversion to a wider float is exact, so the next one may start from its source.
    source = node.inputs[0] if node.method == "cast" else None
    if source and source.dtype.is_floating_point and torch.promote_types(source.dtype, node.dtype) == node.dtype:
        return add_cast(source, dtype)
    return node.graph.add_node("cast", [node], dtype=dtype)


def add_coordinates(graph: Graph, level: Rows) -> Node:
    """The int32 indices of the sites `level`."""
    if level.coordinates is not None:
        return add_cast(level.coordinates, torch.int32)
    return graph.add_node("coordinates", [level], level=level, channel_count=1 + len(level.shape), dtype=torch.int32)
