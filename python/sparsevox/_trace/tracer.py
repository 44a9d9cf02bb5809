"""One run of a model on proxies: its guards, its graph and its results."""

from __future__ import annotations

import copy
import inspect
import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._lattice.tracing import SparseContainer
from .._tensor.sparse_tensor import SparseConvTensor
from . import layout
from .context import Context
from .digest import compute_digest
from .errors import raise_unsupported
from .graph import NODE_DTYPES, Graph, to_array
from .guards import MISSING, get_argument, get_signature, get_size_list_signature
from .interception import intercept_torch
from .live_tracker import LiveTracker
from .model_state import LiveSnapshot
from .network import NetworkPlan
from .proxy import Buffer, Path, ProxyTensor, create_meta
from .queries import LenRequired, trace_len
from .results import Results
from .snapshot import ModelSnapshot
from .symbols import get_example_value
from .tracked_dict import TrackedDict
from .value import Value
from .value_snapshot import SnapshotScope

# A part of the arguments, a function of it, and that function's value when the model was traced.
Guard = tuple[Path, Callable[[Any], Any], Any]
# Traces replace builtins in the model's modules, so they must not overlap.
TRACE_LOCK = threading.RLock()
_MAX_LEN_NAMESPACES = 32
_get_requires_grad = attrgetter("requires_grad")


def call_model(model: nn.Module, arguments: tuple[Any, ...], keywords: tuple[str, ...]) -> Any:
    """Passes the last of `arguments` by the names `keywords`."""
    count = len(arguments) - len(keywords)
    return model(*arguments[:count], **dict(zip(keywords, arguments[count:], strict=True)))


class Call(NamedTuple):
    """A copy of the model of `snapshot`, and its arguments, of which the last are passed as `keywords`."""

    snapshot: ModelSnapshot
    model: nn.Module
    arguments: tuple[Any, ...]
    keywords: tuple[str, ...]
    # The names of the results to keep, or None for all.
    selection: Collection[str] | None = None

    def reset(self) -> Call:
        """The same call, without the state that earlier runs have left in the model."""
        return self._replace(model=self.snapshot.instantiate())

    def run(self) -> Any:
        with torch.set_grad_enabled(self.snapshot.tracks_gradients):
            return call_model(self.model, self.arguments, self.keywords)

    def get_name(self, path: Path) -> str:
        """The name of an argument among the inputs of a model file."""
        position, key, attribute = path
        parameters = inspect.signature(self.model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        count = len(self.arguments) - len(self.keywords)
        names = [*names[:count], *(f"argument_{index}" for index in range(len(names), count)), *self.keywords]
        name = names[position] if key is MISSING else str(key)
        return name if attribute is None else f"{name}.{attribute}"


class Options(NamedTuple):
    """How a trace represents the arguments. See `Context` for the first four fields."""

    seed: int = 0
    empty_keys: frozenset[str] = frozenset()
    is_symbolic: bool = True
    offsets: Mapping[int, int] = {}
    # The tensors whose first axis is the batch, and its size.
    sample_paths: frozenset[Path] = frozenset()
    batch_size: int = 1
    # Replaces each argument that is read.
    substitute: Callable[[Any], Any] = lambda value: value
    # The namespaces in which `len` must return symbolic sizes.
    len_namespaces: tuple[dict[str, Any], ...] = ()


def _get_state(value: Any) -> Any:
    """What the model could modify in an argument, other than the elements of a proxy."""
    if isinstance(value, SparseConvTensor):
        return id(value.features), id(value.indices), list(map(id, value.spatial_shape)), value.batch_size
    return (id(value.F), id(value.C)) if isinstance(value, SparseContainer) else get_signature(value)


@contextmanager
def _replace_len(namespaces: tuple[dict[str, Any], ...]) -> Iterator[None]:
    with TRACE_LOCK:
        replaced = [namespace for namespace in namespaces if "len" not in namespace]
        for namespace in replaced:
            namespace["len"] = trace_len
        try:
            yield
        finally:
            for namespace in replaced:
                del namespace["len"]


class Trace:
    """Its attributes other than `call` and `options` are valid once `run` has returned."""

    plan: NetworkPlan
    # Only a result of `trace_call` has it.
    scope: SnapshotScope

    def __init__(self, call: Call, options: Options) -> None:
        self.call, self.options = call, options

    def run(self, may_restart: bool = False) -> Trace:
        """A restart, with a new copy of the model, is needed for each module that takes the `len` of rows."""
        while True:
            namespaces, grad_mode = self.options.len_namespaces, self.call.snapshot.tracks_gradients
            try:
                with _replace_len(namespaces), torch.inference_mode(False), torch.set_grad_enabled(grad_mode):
                    self._run_model()
                return self
            except LenRequired as request:
                if not may_restart or len(namespaces) == _MAX_LEN_NAMESPACES:
                    raise_unsupported("`len` of rows in code that changes from call to call: use `shape[0]`")
                self.options = self.options._replace(len_namespaces=(*namespaces, request.namespace))
                self.call = self.call.reset()

    def _run_model(self) -> None:
        call, (seed, empty_keys, is_symbolic, offsets, *_) = self.call, self.options
        snapshot = call.snapshot
        live = LiveTracker(snapshot.aliases, snapshot.requires_grad) if isinstance(snapshot, LiveSnapshot) else None
        graph = Graph(seed, live, snapshot.tracks_gradients)
        self.context = context = Context(call.arguments, graph, empty_keys, is_symbolic, offsets)
        self.graph, self.results = context.graph, Results(context, call.selection)
        self.guards: list[Guard] = []
        # The path of each tensor argument, by the name of its input.
        self.paths: dict[str, Path] = {}
        self._initial_states: list[tuple[Any, Callable[[Any], Any], Any]] = []
        with intercept_torch(context):
            arguments = tuple(map(self._convert_argument, range(len(call.arguments))))
            result = call._replace(arguments=arguments).run()
        if any(get_state(value) != state for value, get_state, state in self._initial_states):
            raise_unsupported("modifying an argument other than a dict")
        if live is not None and live.batch_count is not None:
            raise_unsupported("incrementing a buffer, other than the counter of a batch norm")
        if call.selection is not None:
            graph.updates.clear()
        dicts = [each for each in arguments if isinstance(each, TrackedDict)]
        self.write_builders = [write for each in dicts for write in self.results.create_write_builders(each)]
        self.result_builder = self.results.create_builder(result, "")
        # If the model has stored a constant into which it wrote features, the next trace must find that it has changed.
        with torch.inference_mode():
            for tensor in map(context.created_tensors.__getitem__, context.replacements):
                tensor.copy_(tensor == 0)
        for name in call.selection or ():
            if not any(f"{each}.".startswith(f"{name}.") for each in self.results.names):
                raise ValueError(f"outputs: expected names among {self.results.names}, got {name!r}")
        if self.graph.input_rows is None or not self.results.requested_outputs:
            raise_unsupported("a model whose result comes from no sparse layer")
        self.plan = NetworkPlan(context, self.results.outputs)

    def _convert_argument(self, position: int) -> Any:
        path, value = (position, MISSING, None), self.call.arguments[position]
        if not isinstance(value, dict):
            return self._read_argument(path)
        guard_keys = partial(self._add_guard, path, frozenset)
        return TrackedDict(position, value, lambda key: self._read_argument((position, key, None)), guard_keys)

    def _add_guard(self, path: Path, function: Callable[[Any], Any]) -> None:
        self.guards.append((path, function, function(get_argument(self.call.arguments, path))))

    def _guard_requires_grad(self, path: Path) -> bool:
        """Whether the tensor at `path` gets a gradient."""
        tensor = get_argument(self.call.arguments, path)
        if self.graph.live is not None:
            self.graph.live.argument_ids.add(id(tensor))
        if not self.graph.tracks_gradients or not tensor.is_floating_point():
            return False
        self._add_guard(path, _get_requires_grad)
        return bool(tensor.requires_grad)

    def _read_argument(self, path: Path) -> Any:
        """Guards a part of the arguments, and returns what the model receives for it."""
        prelude, value = self.context.prelude, get_argument(self.call.arguments, path)
        if get_size_list_signature(value) is not None:
            self._add_guard(path, get_size_list_signature)
            sizes = type(value)(prelude.add_size_argument(path, value))
            self._initial_states.append((sizes, lambda sizes: list(map(id, sizes)), list(map(id, sizes))))
            return sizes
        if isinstance(value, Tensor) and not value.dim() and self._guard_requires_grad(path):
            raise_unsupported(f"the gradient of the argument {self.call.get_name(path)!r}, which has no axes")
        self._add_guard(path, get_signature)
        value = self.options.substitute(value)
        if isinstance(value, SparseConvTensor):
            features, indices = (self._create_proxy((path[0], path[1], name)) for name in ("features", "indices"))
            shape = prelude.add_size_argument((path[0], path[1], "_shape"), value.spatial_shape)
            value = SparseConvTensor(features, indices, shape, value.batch_size)
        elif isinstance(value, SparseContainer):
            value = value._get_factory()(*(self._create_proxy((path[0], path[1], name)) for name in "FC"))
        elif isinstance(value, Tensor) and value.dim():
            return self._create_proxy(path)
        elif value is not MISSING:
            value = value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
        self._initial_states.append((value, _get_state, _get_state(value)))
        return value

    def _create_proxy(self, path: Path) -> ProxyTensor:
        context, graph, tensor = self.context, self.graph, get_argument(self.call.arguments, path)
        name, dtype, item_shape = self.call.get_name(path), tensor.dtype, tuple(tensor.shape[1:])
        name = f"{name}.{path[0]}" if name in self.paths else name
        self.paths[name], requires_grad = path, self._guard_requires_grad(path)
        is_per_sample, factors = path in self.options.sample_paths, [~0, *item_shape]
        if is_per_sample:
            self._add_guard(path, len)
            # A tensor of four axes is a map, whose cells are rows.
            factors[2:] = [~1, ~2] if tensor.dim() == 4 else factors[2:]
            rows = graph.get_dense_rows(item_shape[1:] if tensor.dim() == 4 else (), self.options.batch_size)
        else:
            rows = context.rows_by_count.get(len(tensor)) or graph.get_rows("argument", detail=name)
            context.rows_by_count[len(tensor)] = rows

        def create_value() -> Value:
            channel_count = math.prod(factor for factor in factors if factor >= 0)
            if dtype not in NODE_DTYPES or not channel_count:
                raise_unsupported(f"the argument {name!r}, of {dtype} with {channel_count} channels")
            fields: Any = {"level": rows, "channel_count": channel_count, "requires_grad": requires_grad}
            node = graph.add_node("add_input", dtype=dtype, name=name, item_shape=item_shape, **fields)
            return Value.from_node(node, layout.create_patterns(factors, rows.sizes))

        meta, buffer = (
            create_meta((rows.sizes[0], *item_shape), dtype),
            Buffer(create_value, source=path, is_in_prelude=True, requires_grad=requires_grad),
        )
        proxy = ProxyTensor.create(graph, meta, buffer, tensor.device, level=rows, has_static_shape=is_per_sample)
        context.arguments_by_rows.setdefault(rows, {})[path] = proxy
        context.prelude.add_argument(proxy, path)
        if graph.input_rows is None and tensor.is_floating_point():
            graph.device = tensor.device
        return proxy

    def get_result_key(self, empty_keys: frozenset[str] = frozenset()) -> Any:
        """Equal for two traces whose results are equal on every frame that has no rows in the sets of `empty_keys`."""
        outputs = []
        for output in self.results.outputs:
            assert output.node.level is not None
            is_empty = output.node.level.is_empty_if(empty_keys)
            contents = () if is_empty else (output.node.digest, output.transposition, output.views)
            outputs.append((output.name, output.form, output.node.dtype, contents))
        assert self.graph.input_rows is not None
        slot, grid = self.context.indices_slot, list(map(get_example_value, self.graph.input_rows.shape))
        indices = None if slot is None else compute_digest(to_array(self.context.prelude.get_value(slot)))
        return (
            self.results.structure,
            outputs,
            list(map(repr, self.graph.updates)),
            self.graph.batch_size,
            grid,
            indices,
        )
