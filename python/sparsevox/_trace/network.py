"""Selects the nodes that the outputs need, assigns the arguments to the engine's inputs, and calls the Rust builder."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from .. import _native
from ..engine import Voxelizer
from .context import Context
from .errors import UnsupportedError, raise_unsupported
from .graph import WEIGHTED_METHODS, Node, Rows, get_dtype_name
from .live import LiveTensor
from .outputs import Output
from .symbols import SymbolicInt, get_example_value

# The nodes that are no layers: a gather or a scatter by one of them becomes a layer on sites.
_INDEX_METHODS = {"mask_index": "the result of `nonzero`"}
# The settings of a batch norm that it writes.
_STATISTIC_NAMES = ("mean", "variance", "batch_count")


def get_input_name(node: Node) -> str:
    name: str = node.settings["name"]
    return name


class NetworkPlan:
    """The live nodes of a trace, in order.

    `features` is the argument that becomes node 0, `masks` are those that follow its channels, and `inputs` the others.
    """

    def __init__(self, context: Context, outputs: list[Output]) -> None:
        self._context, self._graph = context, context.graph
        assert self._graph.input_rows is not None
        self._input_rows = self._graph.input_rows
        # Each node's inputs, with a node in place of each `Rows`. None stands for node 0.
        self._operands: dict[Node, list[Any]] = {}
        self._anchors: dict[Rows | None, Node | None] = {self._input_rows: None}
        self._add_nodes(output.node for output in outputs if not output.is_argument)
        for update in self._graph.updates:
            if isinstance(update, UnsupportedError):
                raise update
            self._add_nodes([update])
        self.features = self._select_features()
        self.outputs = [
            output
            for output in outputs
            if output.node in self._operands or output.node is self.features or self._is_frame_indices(output.node)
        ]
        self._add_nodes([self.features, *(output.node for output in self.outputs)])

        inputs = [node for node in self._operands if node.method == "add_input" and not self._is_frame_indices(node)]
        inputs = sorted((node for node in inputs if node is not self.features), key=lambda node: node.index)
        self.masks = [
            node for node in inputs if (self.get_kind(node), node.dtype, node.channel_count) == ("site", torch.bool, 1)
        ]
        self.inputs = [node for node in inputs if node not in self.masks]
        points = {node.level: node for node in self.inputs if self.get_kind(node) == "point"}
        if len(points) > 1:
            names, location = list(map(get_input_name, points.values())), list(points.values())[-1].location
            raise UnsupportedError(f"more than one row count besides that of the sites, as of {names}", location)
        self._resolve_shapes()
        # By digest, the live tensors that the layers read, and those that they update.
        self.parameters: dict[str, LiveTensor] = {}
        self.statistics: dict[str, LiveTensor] = {}
        for node in self._operands:
            for name, value in node.settings.items():
                if isinstance(value, LiveTensor):
                    is_updated = node.method == "batch_norm" and name in _STATISTIC_NAMES
                    (self.statistics if is_updated else self.parameters)[value.digest] = value
        self.has_dropout = any(node.method == "dropout" for node in self._operands)

    def _is_frame_indices(self, node: Node) -> bool:
        source = node.inputs[0] if node.method == "cast" else node
        return source is self._graph.indices_input and node.dtype in (torch.int32, torch.int64)

    def _add_nodes(self, roots: Iterable[Node]) -> None:
        pending, found = list(roots), set()
        while pending:
            node = pending.pop()
            if node not in found and node not in self._operands:
                found.add(node)
                pending += () if self._is_frame_indices(node) else node.iterate_operands()
        for node in sorted(found, key=lambda node: node.index):
            if node.method in _INDEX_METHODS:
                raise UnsupportedError(f"{_INDEX_METHODS[node.method]}, except as an index of rows", node.location)
            if node not in self._operands:
                inputs = () if self._is_frame_indices(node) else node.inputs
                self._operands[node] = [self._get_anchor(each) if isinstance(each, Rows) else each for each in inputs]
                self._anchors.setdefault(node.level, node)

    def _get_anchor(self, rows: Rows) -> Node | None:
        if rows not in self._anchors:
            self._add_nodes(
                [rows.anchor or next(iter(self._context.arguments_by_rows[rows].values())).read().to_node()]
            )
        return self._anchors[rows]

    def _select_features(self) -> Node:
        """The features of a sparse argument, or else the first argument of floats that has a row for each site."""
        arguments = self._context.arguments_by_rows[self._input_rows]
        for path, proxy in arguments.items():
            if path[2] in ("features", "F") and proxy.meta.is_floating_point():
                return proxy.read().to_node()
        nodes = [node for node in self._operands if node.method == "add_input" and node.level is self._input_rows]
        nodes = [node for node in nodes if get_input_name(node) not in self._context.derived_inputs]
        nodes = [node for node in nodes if node.dtype.is_floating_point]
        if nodes:
            return min(nodes, key=lambda node: (node is self._graph.indices_input, node.index))
        # The features are constants, or come from the indices. An engine still takes a matrix, which it does not read.
        for proxy in arguments.values():
            if proxy.meta.is_floating_point():
                return proxy.read().to_node()
        raise_unsupported("a model without an argument of floating-point features for each site")

    def _resolve_shapes(self) -> None:
        levels = [node.level for node in self._operands if node.level is not None]
        is_dense = any(level.is_dense and not level.is_per_sample for level in levels)
        assigned = [node.level for node in self._operands if node.method == "assign_coordinates" and node.level]
        dense_outputs = [output.node.level for output in self.outputs if output.form.startswith("channels")]
        has_dense_output = any(level and not level.is_per_sample for level in dense_outputs)
        self.has_fixed_grid = is_dense or has_dense_output or bool(assigned)
        shape = self._input_rows.shape
        self.shape: list[int] = list(map(int if self.has_fixed_grid else get_example_value, shape))
        for level in assigned:
            if not level.shape:  # the result of `unique` that no sparse tensor uses
                assert level.coordinates is not None
                level.shape.extend([max(self.shape)] * (level.coordinates.channel_count - 1))
        self._assigned_shapes = [list(map(int, level.shape)) for level in assigned]

    @property
    def accepts_any_shape(self) -> bool:
        """Whether the shape comes from the arguments, and the model has made no other use of it."""
        slots = {
            slot
            for size in self._input_rows.shape
            if isinstance(size, SymbolicInt)
            for slot in size.expression.get_slots()
        }
        return bool(slots) and not self.has_fixed_grid and not slots & self._context.prelude.specialized_slots

    def get_kind(self, node: Node) -> str:
        assert node.level is not None
        if node.level.is_dense:
            return "sample" if node.level.is_per_sample else "dense"
        return "site" if node.level is self._input_rows else "point"

    def get_key(self) -> Any:
        """Equal for two plans whose networks are equal, except for the spatial shape of the input."""
        names = [list(map(get_input_name, nodes)) for nodes in ([self.features], self.masks, self.inputs)]
        outputs = [(output.node.digest, output.form) for output in self.outputs]
        return (
            names,
            outputs,
            list(map(repr, self._graph.updates)),
            len(self.shape),
            self._assigned_shapes,
            self._graph.device,
        )

    def _find_input_cast(self) -> Node | None:
        """A cast that is the only use of the features. The engine converts a frame while it copies it."""
        users = [node for node in self._operands if self.features in node.iterate_operands()]
        is_only_use = len(users) == 1 and all(output.node is not self.features for output in self.outputs)
        return users[0] if is_only_use and users[0].method == "cast" and users[0].dtype.is_floating_point else None

    def _find_voxel_fields(self) -> dict[Node, str]:
        """The inputs that a voxelizer supplies. Each is recognized by its rows and its shape, if it alone has those."""
        point_shape = self.features.settings["item_shape"]
        candidates: dict[str, list[Node]] = {"point_count": [], "point_voxel": [], "points": []}
        for node in self.inputs:
            kind, is_float = self.get_kind(node), node.dtype.is_floating_point
            if kind == "site" and node.channel_count == 1 and len(point_shape) == 2:
                candidates["point_count"].append(node)
            elif kind == "point" and node.channel_count == 1 and node.dtype in (torch.int32, torch.int64):
                candidates["point_voxel"].append(node)
            elif kind == "point" and is_float and node.settings["item_shape"] == point_shape[-1:]:
                candidates["points"].append(node)
        return {nodes[0]: field for field, nodes in candidates.items() if len(nodes) == 1}

    def build(self, any_shape: bool, voxelizer: Voxelizer | None = None) -> tuple[_native.Network, list[int]]:
        """Returns the network without outputs, and the index in it of each output's node.

        The nodes of `self.inputs` are its inputs, in their order.
        """
        input_cast, channel_count = self._find_input_cast(), self.features.channel_count
        input_dtype = (input_cast or self.features).dtype
        dtype = next((node.dtype for node in self._operands if node.method in WEIGHTED_METHODS), input_dtype)
        total_count = channel_count + len(self.masks)
        network = _native.Network(get_dtype_name(dtype), total_count, self.shape, get_dtype_name(input_dtype))
        if any_shape:
            network.allow_any_shape()
        declared = {
            digest: declare(digest, get_dtype_name(live.dtype), live.shape)
            for declare, tensors in ((network.add_parameter, self.parameters), (network.add_statistic, self.statistics))
            for digest, live in tensors.items()
        }
        indices: dict[Node | None, int] = {
            None: 0,
            self.features: network.slice(0, 0, channel_count) if self.masks else 0,
        }
        if input_cast is not None:
            indices[input_cast] = indices[self.features]
        for channel, node in enumerate(self.masks, channel_count):
            indices[node] = network.cast(network.slice(0, channel, channel + 1), "bool")
        fields = {} if voxelizer is None else self._find_voxel_fields()
        for node in self.inputs:
            name, dtype_name = get_input_name(node), get_dtype_name(node.dtype)
            assert node.level is not None
            if node in fields:
                indices[node] = network.add_voxelizer_input(name, fields[node], dtype_name, node.channel_count)
            else:
                indices[node] = network.add_input(
                    name, self.get_kind(node), node.channel_count, dtype_name, node.level.sizes[1:]
                )
        if voxelizer is not None:
            self._set_voxelizer(network, voxelizer)
        for node, operands in self._operands.items():
            if node not in indices:
                inputs = [
                    [indices[part] for part in each] if isinstance(each, list) else indices[each] for each in operands
                ]
                try:
                    indices[node] = self._add_layer(network, node, inputs, declared)
                except ValueError as error:
                    raise UnsupportedError(f"this `{node.method}` layer ({error})", node.location) from None
        self.node_indices = indices
        return network, [indices[output.node] for output in self.outputs]

    def _set_voxelizer(self, network: _native.Network, voxelizer: Voxelizer) -> None:
        voxel_size, point_range, max_points, max_voxels, axis_order = voxelizer
        point_shape = self.features.settings["item_shape"]
        if len(point_shape) > 1 and point_shape[:-1] != (max_points,):
            name = get_input_name(self.features)
            raise ValueError(f"voxelizer: expected max_points of {point_shape[0]}, as in {name!r}, got {max_points}")
        sizes, bounds = list(map(float, voxel_size)), list(map(float, point_range))
        network.set_voxelizer(sizes, bounds, max_points, max_voxels, axis_order, len(point_shape) > 1)

    def _add_layer(self, network: _native.Network, node: Node, inputs: list[Any], declared: dict[str, Any]) -> int:
        dtype_name, settings = get_dtype_name(node.dtype), dict(node.settings)
        settings.pop("serial", None)
        if self._is_frame_indices(node):
            coordinates = network.coordinates(0)
            return coordinates if node.dtype == torch.int32 else network.cast(coordinates, dtype_name)
        if node.method == "row_index":  # `resample` returns 0 for a missing site
            one = network.add_scalar(1.0, "int32")
            numbers = network.resample(network.binary(network.row_indices(inputs[1]), one, "add"), inputs[0])
            return network.cast(network.binary(numbers, one, "subtract"), dtype_name)
        if node.method == "first_channel":
            return network.cast(network.slice(inputs[0], 0, 1), dtype_name)
        if node.level is None and node.channel_count == 1 and isinstance(settings.get("values"), np.ndarray):
            (number,) = settings["values"].tolist()
            if math.isfinite(number) and float(number) == number:
                return network.add_scalar(float(number), dtype_name)
        if node.method in ("cast", "add_constant"):
            settings["dtype"] = dtype_name
        elif node.method == "assign_coordinates":
            assert node.level is not None
            settings["shape"] = list(map(get_example_value, node.level.shape))
        for name, value in settings.items():
            if isinstance(value, (np.ndarray, LiveTensor)):
                settings[name] = declared[value.digest] if isinstance(value, LiveTensor) else _native.Parameter(value)
        index: int = getattr(network, node.method)(*inputs, **settings)
        return index
