"""The contents of a traced tensor: for each element, the channel of a node that holds it.

Views, slices, concatenations and assignments along channel axes only rearrange that table. It becomes layers when an
operation needs the tensor as one node.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import layout
from .errors import raise_unsupported
from .graph import NODE_DTYPES, Graph, Node, Rows, add_cast, add_coordinates, add_detach, to_array
from .layout import Patterns
from .live import LiveTensor

Channels = NDArray[np.int64]
# With more runs of channels from different nodes, one selection from the concatenated nodes replaces their slices.
_MAX_CONCATENATED_RUNS = 64


@dataclass(frozen=True, eq=False)
class Value:
    """`channels` has the channel shape of `patterns`, and holds channel identifiers. `rows` is None for a constant.

    Each row axis occurs once in `patterns`. Only a reduction over all samples leaves equal rows and no batch axis.
    """

    graph: Graph
    rows: Rows | None
    patterns: Patterns
    channels: Channels
    dtype: torch.dtype

    @staticmethod
    def from_node(node: Node, patterns: Patterns | None = None) -> Value:
        """By default, the row axes are followed by one axis of channels."""
        assert node.level is not None
        rows = node.level.root
        if patterns is None:
            patterns = layout.create_patterns(
                [*(~axis for axis in range(len(rows.sizes))), node.channel_count], rows.sizes
            )
        shape = layout.get_channel_shape(patterns)
        channels = node.first_channel + np.arange(node.channel_count)
        channels = np.broadcast_to(channels[0], shape) if node.channel_count == 1 else channels.reshape(shape)
        return Value(node.graph, rows, patterns, channels, node.dtype)

    @staticmethod
    def from_constant(graph: Graph, tensor: Tensor) -> Value:
        """Equal elements get equal identifiers, unless the tensor is live."""
        if tensor.dtype not in NODE_DTYPES:
            raise_unsupported(f"a constant of {tensor.dtype}")
        source = graph.read_tensor(tensor)
        values: LiveTensor | NDArray[Any]
        if isinstance(source, LiveTensor):
            values, positions = source.reshape((tensor.numel(),)), np.arange(tensor.numel())
        else:
            bits, positions = np.unique(source.reshape(-1).view(f"u{source.itemsize}"), return_inverse=True)
            values = bits.view(source.dtype)
        node = graph.add_node("add_constant", channel_count=values.shape[0], dtype=tensor.dtype, values=values)
        channels = (node.first_channel + positions).reshape(source.shape)
        return Value(graph, None, layout.create_patterns(source.shape), channels, tensor.dtype)

    @property
    def row_sizes(self) -> tuple[int, ...]:
        return () if self.rows is None else self.rows.sizes

    @property
    def shape(self) -> tuple[int, ...]:
        return layout.get_shape(self.patterns, self.row_sizes)

    @property
    def has_row_axes(self) -> bool:
        return any(map(layout.get_row_axes, self.patterns))

    def with_channels(self, channels: Any, patterns: Sequence[layout.Pattern]) -> Value:
        """The same rows with other channels. The sizes of the axes without row factors are taken from `channels`."""
        channels = np.asarray(channels)
        patterns = [
            pattern if layout.get_row_axes(pattern) else layout.create_pattern([size])
            for pattern, size in zip(patterns, channels.shape, strict=True)
        ]
        return replace(self, patterns=tuple(patterns), channels=channels)

    def try_reshape(self, shape: Sequence[int]) -> Value | None:
        patterns = layout.reshape_patterns(self.patterns, self.row_sizes, shape)
        if patterns is None:
            return None
        return replace(self, patterns=patterns, channels=self.channels.reshape(layout.get_channel_shape(patterns)))

    def permute(self, dims: Sequence[int]) -> Value:
        return self.with_channels(self.channels.transpose(dims), [self.patterns[dim] for dim in dims])

    def with_rank(self, rank: int) -> Value:
        """Prepends axes of size 1, as broadcasting does."""
        count = rank - len(self.patterns)
        return self.with_channels(
            self.channels.reshape((1,) * count + self.channels.shape), ((),) * count + self.patterns
        )

    def cast(self, dtype: torch.dtype) -> Value:
        if dtype == self.dtype:
            return self
        constants = self.find_constants()
        if constants is None and self.rows is None:
            return self._replace_nodes(partial(_cast_constant, dtype=dtype), dtype)
        if constants is None:
            return Value.from_node(add_cast(self.to_node(), dtype), self.patterns)
        channels = Value.from_constant(self.graph, torch.from_numpy(constants).to(dtype)).channels
        return replace(self, channels=channels, dtype=dtype)

    def detach(self) -> Value:
        return self._replace_nodes(add_detach, self.dtype)

    def list_nodes(self) -> list[Node]:
        """The nodes that hold its channels."""
        return [self.graph.nodes[index] for index in np.unique(self.graph.find_owners(self.channels))]

    def _replace_nodes(self, convert: Callable[[Node], Node], dtype: torch.dtype) -> Value:
        owners, channels = self.graph.find_owners(self.channels), self.channels
        for node in self.list_nodes():
            offset = convert(node).first_channel - node.first_channel
            channels = np.where(owners == node.index, self.channels + offset, channels)
        return replace(self, channels=channels, dtype=dtype)

    def read_constants(self) -> LiveTensor | NDArray[Any] | None:
        """Like `find_constants`, and also if the channels are those of one live tensor."""
        nodes = self.list_nodes()
        if len(nodes) == 1 and nodes[0].level is None:
            values: LiveTensor | NDArray[Any] = nodes[0].settings["values"]
            return values.take(self.channels - nodes[0].first_channel)
        return self.find_constants()

    def find_constants(self) -> NDArray[Any] | None:
        """The values of `channels`, if they are all constants that are not live."""
        owners, nodes = self.graph.find_owners(self.channels), self.list_nodes()
        if any(node.level is not None or isinstance(node.settings["values"], LiveTensor) for node in nodes):
            return None
        constants = np.empty(self.channels.shape, to_array(torch.empty(0, dtype=self.dtype, device="cpu")).dtype)
        for node in nodes:
            is_owned = owners == node.index
            constants[is_owned] = node.settings["values"][self.channels[is_owned] - node.first_channel]
        return constants

    def to_operand(self) -> Node:
        """A node for an elementwise layer, which may be a constant or have one channel that stands for all."""
        channels = self.channels.reshape(-1)
        return _gather_channels(self.graph, channels[:1] if (channels == channels[:1]).all() else channels)

    def to_node(self) -> Node:
        """A node whose channels are those of the tensor, in row-major order."""
        return broadcast_constant(_gather_channels(self.graph, self.channels.reshape(-1)), self.rows)


def _cast_constant(node: Node, dtype: torch.dtype) -> Node:
    values = node.settings["values"]
    if isinstance(values, LiveTensor) and not dtype.is_floating_point:
        raise_unsupported(f"converting a parameter or a buffer to {dtype}")
    values = values.cast(dtype) if isinstance(values, LiveTensor) else torch.from_numpy(values).to(dtype)
    return node.graph.add_node("add_constant", channel_count=node.channel_count, dtype=dtype, values=values)


def _select_channels(node: Node, indices: Channels) -> Node:
    graph, start, count = node.graph, int(indices[0]), len(indices)
    if node.level is None:
        values = node.settings["values"].take(indices)
        return graph.add_node("add_constant", channel_count=count, dtype=node.dtype, values=values)
    if not np.array_equal(indices, np.arange(start, start + count)):
        return graph.add_node("select_channels", [node], channel_count=count, indices=indices.tolist())
    if count == node.channel_count:
        return node
    return graph.add_node("slice", [node], channel_count=count, start=start, end=start + count)


def _concatenate(nodes: list[Node]) -> Node:
    return nodes[0].graph.add_node("concat", nodes, channel_count=sum(node.channel_count for node in nodes))


def _gather_channels(graph: Graph, channels: Channels) -> Node:
    if not len(channels):
        raise_unsupported("a tensor without channels")
    owners = graph.find_owners(channels)
    bounds = [0, *(np.flatnonzero(np.diff(owners)) + 1), len(channels)]
    nodes = [graph.nodes[index] for index in np.unique(owners)]
    if len(nodes) > 1 and all(node.level is None for node in nodes):
        constants = Value(graph, None, ((len(channels),),), channels, nodes[0].dtype).find_constants()
        if constants is None:
            raise_unsupported("joining a parameter or a buffer with other constants in a tensor of features")
        return graph.add_node("add_constant", channel_count=len(channels), dtype=nodes[0].dtype, values=constants)
    if len(bounds) - 1 > max(len(nodes), _MAX_CONCATENATED_RUNS):
        all_channels = np.concatenate([node.first_channel + np.arange(node.channel_count) for node in nodes])
        return _select_channels(_concatenate(nodes), np.searchsorted(all_channels, channels))
    runs = [(graph.nodes[owners[start]], channels[start:end]) for start, end in pairwise(bounds)]
    parts = [_select_channels(node, run - node.first_channel) for node, run in runs]
    return parts[0] if len(parts) == 1 else _concatenate(parts)


def get_anchor(graph: Graph, rows: Rows) -> Rows:
    """Returns `rows`, once some node has them, for a layer that reads only the rows of an operand."""
    if rows.is_per_sample and rows.anchor is None:
        assert graph.input_rows is not None
        source = add_cast(add_coordinates(graph, graph.input_rows), torch.float32)
        graph.add_node("pool_samples", [source], level=rows, reduce="max")
    if rows.is_dense and rows.anchor is None:
        raise_unsupported("a constant map whose spatial axis has joined the channels")
    return rows


def broadcast_constant(node: Node, rows: Rows | None) -> Node:
    """Repeats a constant node for each of `rows`. Any other node is returned as it is."""
    if node.level is not None:
        return node
    if rows is None:
        raise_unsupported("features that do not come from the input")
    graph = node.graph
    column = graph.add_node("first_channel", [get_anchor(graph, rows)], level=rows, channel_count=1, dtype=node.dtype)
    return _select_channels(_concatenate([node, column]), np.arange(node.channel_count))
