"""The outputs that a model's results need from the engine, and how the results are rebuilt from them."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._lattice.tracing import SparseContainer
from .._tensor.sparse_tensor import SparseConvTensor
from .context import Context
from .digest import compute_digest
from .errors import raise_unsupported
from .graph import Node, Rows
from .guards import MISSING, SCALAR_TYPES, get_argument, get_constant_signature
from .interception import intercept_torch, replace_written_constant
from .live import LiveTensor
from .outputs import Output, create_output
from .proxy import Buffer, ProxyTensor, describe_shape
from .sites import find_sites, is_same_shape, move_to_sites
from .symbols import SymbolicInt, SymbolicRowCount, get_example_value, get_expression
from .tracked_dict import TrackedDict
from .value import Value

# Builds a part of the result from the engine's tensors, the call's arguments, and the values of `Results.sizes`.
OutputBuilder = Callable[[list[Tensor], tuple[Any, ...], Any], Any]
_CONSTANT_TYPES = (*SCALAR_TYPES, np.ndarray, np.generic)


def _build_missing(*_: Any) -> Any:
    return MISSING


def _get_attributes(value: Any) -> dict[str, Any]:
    attributes = getattr(value, "__dict__", {})
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    slots = {field.name: getattr(value, field.name) for field in fields if hasattr(value, field.name)}
    return {} if attributes is value else {**slots, **attributes}


class Results:
    """Collects the result of a traced call, and its writes to dict arguments. `selection` is `compile`'s `outputs`."""

    def __init__(self, context: Context, selection: Collection[str] | None) -> None:
        self._context, self._graph, self._selection = context, context.graph, selection
        self.outputs: list[Output] = []
        # The names of all tensors, including those that are not selected.
        self.names: list[str] = []
        # The outputs that a compiled call requests, of which no two have the same node and layout.
        self.requested_outputs: list[Output] = []
        # The integers among the results that the prelude computes.
        self.sizes: list[Any] = []
        # The results that are live tensors. They follow the engine's tensors, in reverse order.
        self.live_tensors: list[LiveTensor] = []
        # The containers, shapes and constants of the results, for comparing two traces.
        self.structure: list[Any] = []
        # Why a model file cannot reproduce the results.
        self.save_errors: list[str] = []
        self._buffers: dict[int, Buffer] = {}
        self._open_containers: set[int] = set()

    def request_output(self, output: Output) -> int:
        """Adds an output, and returns the index of its features among the tensors that the engine returns."""
        self._add_output(output)
        tensor_index, key = 0, (output.node, output.get_unconverted_form())
        for other in self.requested_outputs:
            if (other.node, other.get_unconverted_form()) == key:
                return tensor_index
            tensor_index += 2 if other.get_unconverted_form() == "sparse" else 1
        self.requested_outputs.append(output)
        return tensor_index

    def _add_output(self, output: Output) -> None:
        if output not in self.outputs:
            self.outputs.append(output)

    def create_write_builders(self, argument: TrackedDict) -> list[tuple[int, Any, OutputBuilder]]:
        entries = [(key, dict.get(argument, key, MISSING)) for key in argument.written_keys]
        self.structure.append((argument.position, list(argument.written_keys)))
        return [(argument.position, key, self.create_builder(value, str(key))) for key, value in entries]

    def _is_selected(self, name: str) -> bool:
        self.names.append(name)
        return self._selection is None or any(f"{name}.".startswith(f"{each}.") for each in self._selection)

    def create_builder(self, value: Any, name: str) -> OutputBuilder:
        """A tensor that is not selected is built as `MISSING`, which its container omits or replaces with None."""
        value = replace_written_constant(self._context, value)
        self.structure.append((name, int if isinstance(value, SymbolicInt) else type(value)))
        if isinstance(value, TrackedDict):
            position = value.position
            self.structure.append(position)
            return lambda _, arguments, __: arguments[position]
        if isinstance(value, SymbolicInt):
            index = self._add_sizes([value])
            return lambda _, __, sizes: sizes[index]
        if value is MISSING or isinstance(value, _CONSTANT_TYPES):
            return self._create_constant_builder(value)
        if isinstance(value, (dict, list, tuple, UserDict, SimpleNamespace)) or dataclasses.is_dataclass(value):
            if id(value) in self._open_containers:
                raise_unsupported(f"the result {name!r}, which contains itself")
            self._open_containers.add(id(value))
            builder = self._create_container_builder(value, f"{name}." if name else "")
            self._open_containers.remove(id(value))
            return builder
        name = name or "output"
        if not self._is_selected(name):
            return _build_missing
        if isinstance(value, SparseConvTensor):
            return self._create_sparse_builder(value, name)
        if isinstance(value, SparseContainer):
            with intercept_torch(self._context):
                factory, coordinates = value._get_factory(), value._get_result_coordinates()
            self.structure.append(factory)
            parts = self.create_builder(value.F, f"{name}.F"), self.create_builder(coordinates, f"{name}.C")
            return lambda *call: factory(parts[0](*call), parts[1](*call))
        if isinstance(value, ProxyTensor):
            return self._create_tensor_builder(value, name)
        if not isinstance(value, Tensor):
            kind = (
                "that is a number of rows" if isinstance(value, SymbolicRowCount) else f"of type {type(value).__name__}"
            )
            raise_unsupported(f"a result {kind}, {name!r}")
        if self._graph.live is not None and (live := self._graph.live.find(value)) is not None:
            self.structure.append(live.digest)
            self.live_tensors.append(live)
            index = -len(self.live_tensors)
            return lambda tensors, *_: tensors[index]
        self.save_errors.append(f"the result {name!r} is a constant tensor")
        tensor = value.detach().clone()
        self.structure.append((tensor.dtype, tensor.shape, compute_digest(tensor.tolist())))
        return lambda *_: tensor.clone()

    def _add_sizes(self, sizes: list[Any]) -> int:
        self.structure += [get_constant_signature(get_example_value(size)) for size in sizes]
        self.sizes += map(get_expression, sizes)
        return len(self.sizes) - len(sizes)

    def _create_constant_builder(self, value: Any) -> OutputBuilder:
        self.structure.append(get_constant_signature(value))
        if isinstance(value, np.ndarray):
            array = copy.deepcopy(value)
            return lambda *_: copy.deepcopy(array)
        return lambda *_: value

    def _create_element_builder(self, value: Any, name: str) -> OutputBuilder:
        builder = self.create_builder(value, name)
        return (lambda *_: None) if builder is _build_missing else builder

    def _create_container_builder(self, value: Any, prefix: str) -> OutputBuilder:
        kind: Any = type(value)
        if isinstance(value, (list, tuple)):
            builders = [self._create_element_builder(each, f"{prefix}{index}") for index, each in enumerate(value)]
            construct = getattr(kind, "_make", kind)
            return lambda *call: construct([build(*call) for build in builders])
        items = dict(value.items()) if isinstance(value, (dict, UserDict)) else {}
        entries = {key: self.create_builder(each, f"{prefix}{key}") for key, each in items.items()}
        entries = {key: build for key, build in entries.items() if build is not _build_missing}
        if kind is dict:
            return lambda *call: {key: build(*call) for key, build in entries.items()}

        # Constructors may take other arguments, or repeat the model's computations, so none is called.
        attributes = _get_attributes(value)
        if isinstance(value, UserDict):
            del attributes["data"]
        mirrored_keys = [key for key, each in attributes.items() if key in items and items[key] is each]
        attribute_builders = {
            key: self._create_element_builder(each, f"{prefix}{key}")
            for key, each in attributes.items()
            if key not in mirrored_keys
        }
        base: Any = OrderedDict if isinstance(value, OrderedDict) else dict if isinstance(value, dict) else None
        is_own_namespace = getattr(value, "__dict__", None) is value
        factory = {"default_factory": value.default_factory} if isinstance(value, defaultdict) else {}

        def build_object(*call: Any) -> Any:
            instance, data = kind.__new__(kind), {key: build(*call) for key, build in entries.items()}
            fields = {**factory, **{key: data.get(key) for key in mirrored_keys}}
            fields |= {key: build(*call) for key, build in attribute_builders.items()}
            if base is not None:
                for key, each in data.items():
                    base.__setitem__(instance, key, each)
                fields |= {"__dict__": instance} if is_own_namespace else {}
            elif issubclass(kind, UserDict):
                fields["data"] = data
            for key, each in fields.items():
                (kind.__setattr__ if kind is SimpleNamespace else object.__setattr__)(instance, key, each)
            return instance

        return build_object

    def _requires_copy(self, tensor_index: int, x: ProxyTensor) -> bool:
        """Whether an earlier result, which in the model shares no memory with `x`, has the same engine tensor."""
        return self._buffers.setdefault(tensor_index, x.buffer) is not x.buffer

    def _require_proxy(self, tensor: Tensor) -> ProxyTensor:
        tensor = replace_written_constant(self._context, tensor)
        if not isinstance(tensor, ProxyTensor) or tensor.graph is not self._graph:
            raise_unsupported("a sparse result that does not come from the input, or comes from an earlier call")
        return tensor

    def _find_sparse_node(self, x: SparseConvTensor, features: Value, indices: Value) -> Node | None:
        """The features as a node whose sites are `indices`, if layers have produced or validated those."""
        node = indices.to_node()
        candidates = [
            find_sites(node),
            *(rows for rows in self._graph.rows_by_key.values() if rows.coordinates is node),
        ]
        is_matrix = features.rows is indices.rows and features.patterns[:1] == ((~0,),) and len(features.patterns) == 2
        for sites in candidates:
            if (
                sites
                and is_matrix
                and x.batch_size == self._graph.batch_size
                and is_same_shape(sites.shape, x.spatial_shape)
            ):
                return move_to_sites(features.to_node(), sites)
        return None

    def _create_sparse_builder(self, x: SparseConvTensor, name: str) -> OutputBuilder:
        with intercept_torch(self._context):
            if self._graph.input_rows is None:
                x._get_sites()
            features, indices = self._require_proxy(x.features), self._require_proxy(x.indices)
        node, batch_size = self._find_sparse_node(x, features.read(), indices.read()), x.batch_size
        start, end = self._add_sizes(x.spatial_shape), len(self.sizes)
        self.structure.append(batch_size)
        if node is None:
            parts = [
                self._create_tensor_builder(features, f"{name}.features"),
                self._create_tensor_builder(indices, f"{name}.indices"),
            ]
            return lambda *call: SparseConvTensor(parts[0](*call), parts[1](*call), call[2][start:end], batch_size)
        index = self.request_output(Output(name, node, "sparse"))
        copy_features, copy_indices = self._requires_copy(index, features), self._requires_copy(index + 1, indices)

        def build(tensors: list[Tensor], _: tuple[Any, ...], sizes: list[int]) -> SparseConvTensor:
            features, indices = tensors[index], tensors[index + 1]
            features, indices = (
                features.clone() if copy_features else features,
                indices.clone() if copy_indices else indices,
            )
            return SparseConvTensor(features, indices, sizes[start:end], batch_size)

        return build

    def _create_argument_builder(self, x: ProxyTensor, name: str) -> OutputBuilder:
        source, is_detached = x.buffer.source, not self._graph.tracks_gradients
        assert source is not None
        self.structure.append(source)
        try:
            self._add_output(create_output(name, x.get_content())._replace(is_argument=True))
        except NotImplementedError as error:
            self.save_errors.append(f"the result {name!r} is an argument, and {error}")

        def build(_: list[Tensor], arguments: tuple[Any, ...], __: Any) -> Tensor:
            tensor: Tensor = get_argument(arguments, source)
            return tensor.detach() if is_detached and tensor.requires_grad else tensor

        return build

    def _create_tensor_builder(self, x: ProxyTensor, name: str) -> OutputBuilder:
        x = self._require_proxy(x)
        self.structure.append((x.meta.dtype, describe_shape(x.meta.shape), x.is_squeezed))
        if x.buffer.source is not None and not x.views:
            return self._create_argument_builder(x, name)
        output = create_output(name, x.get_content())
        index, views = self.request_output(output), output.get_views()
        if output.form == "vector":
            views = [("reshape", (-1,))]
        # After a reduction over all samples, each of them has the result.
        is_repeated = output.form == "channels_last" and np.prod(output.base_shape) != x.meta.numel()
        is_copy, is_contiguous = self._requires_copy(index, x), x.meta.is_contiguous() and bool(views)
        is_squeezed = x.is_squeezed and output.get_unconverted_form() in ("sparse", "features")
        if is_squeezed:
            self.save_errors.append(f"the rank of the result {name!r} depends on its row count: use `squeeze(1)`")
        if is_repeated:
            self.save_errors.append(f"the result {name!r} is a reduction over all samples")

        def build(tensors: list[Tensor], *_: Any) -> Tensor:
            tensor = tensors[index][:1] if is_repeated else tensors[index]
            tensor = tensor.clone() if is_copy else tensor
            for method, sizes in views:
                tensor = getattr(tensor, method)(sizes)
            tensor = tensor.contiguous() if is_contiguous else tensor
            return tensor.squeeze(0) if is_squeezed else tensor

        return build

    def request_row_count(self, rows: Rows) -> int:
        """Adds an output that has `rows`, and returns its index among the engine's tensors."""
        node = self._graph.add_node("first_channel", [rows], level=rows, channel_count=1, dtype=torch.float32)
        return self.request_output(Output(f"<rows {len(self.outputs)}>", node, "features"))
