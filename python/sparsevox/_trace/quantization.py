"""Calibration for `compile`, and the transfer of its ranges to the network of each trace."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from .. import _native
from .._nvrtc import add_wheel_nvrtc_directories
from ..engine import call_with_memory_retry
from .cached_trace import GUARD_FAILED, CachedTrace
from .export import build_unconverted_network
from .graph import Node, to_array
from .guards import get_call_context
from .model_state import ModelView
from .network import NetworkPlan
from .tracer import Trace

_PRECISIONS = ("int8", "fp8")


class LayerReport(NamedTuple):
    """A convolution or a linear layer. `modules` are the names of those that have its weight."""

    node: int
    modules: list[str]
    precision: str
    input_range: float | None
    relative_error: float | None


class QuantizationReport(NamedTuple):
    """The precision and the error of each layer. `str` returns them as a table."""

    layers: list[LayerReport]
    table: str

    def __str__(self) -> str:
        return self.table


class QuantizationOptions(NamedTuple):
    """The arguments of `compile`."""

    precision: str
    calibration: Iterable[Any]
    float_layers: Collection[str]


def parse_options(precision: str | None, calibration: Any, float_layers: Collection[str]) -> QuantizationOptions | None:
    """Returns None if the arguments of `compile` ask for no quantization."""
    if precision is None and calibration is None and not float_layers:
        return None
    if precision not in _PRECISIONS:
        raise ValueError(f"precision: expected 'int8' or 'fp8' with calibration or float_layers, got {precision!r}")
    if not isinstance(calibration, Iterable) or isinstance(calibration, Tensor | Mapping | str):
        raise ValueError(f"calibration: expected an iterable of frames, got {type(calibration).__name__}")
    if isinstance(float_layers, str):
        raise ValueError(f"float_layers: expected a list of module names, got {float_layers!r}")
    return QuantizationOptions(precision, calibration, tuple(float_layers))


class _FrameReader(CachedTrace):
    """Converts the arguments of a call to the arrays of an engine's frame, and runs nothing."""

    _frame: Any = None

    def _run_network(self, inputs: list[Tensor], indices: Tensor | None, shape: list[int], _: list[Tensor]) -> None:
        assert indices is not None
        features, *others = map(to_array, inputs)
        self._frame = (features, to_array(indices), self._batch_size, others, shape)

    def read_frame(self, arguments: tuple[Any, ...], keywords: tuple[str, ...]) -> Any:
        """Returns `GUARD_FAILED` if the call needs another trace, and None if the model skips its empty frame."""
        self._frame = None
        if self.context != get_call_context(arguments, keywords) or not self.check_guards(arguments):
            return GUARD_FAILED
        return GUARD_FAILED if self.run(arguments, []) is GUARD_FAILED else self._frame


def _create_reader(trace: Trace) -> _FrameReader:
    reader, plan = _FrameReader(trace, ModelView(trace.call.model)), trace.plan
    reader.set_engine(None, (plan.get_key(), plan.shape if plan.has_fixed_grid else None))
    return reader


def _iterate_frames(trace: Trace, calibration: Iterable[Any], trace_arguments: Callable[[Any], Trace]) -> Iterable[Any]:
    """Yields the arrays of each frame. A frame with another batch size or shape is traced to find them."""
    reader, keywords, argument_count = _create_reader(trace), trace.call.keywords, len(trace.call.arguments)
    for index, item in enumerate(calibration):
        arguments = tuple(item) if isinstance(item, tuple | list) else (item,)
        if len(arguments) != argument_count:
            raise ValueError(f"calibration frame {index}: expected {argument_count} arguments, got {len(arguments)}")
        if (frame := reader.read_frame(arguments, keywords)) is GUARD_FAILED:
            other = _create_reader(trace_arguments(arguments))
            if (
                other.engine_key != reader.engine_key
                or (frame := other.read_frame(arguments, keywords)) is GUARD_FAILED
            ):
                raise ValueError(
                    f"calibration frame {index}: expected arguments for which the model runs the example's layers, "
                    "with its dtypes and its device, got others"
                )
            reader = other
        if frame is not None:
            yield frame


def _compute_fingerprint(values: np.ndarray[Any, Any]) -> tuple[int, int]:
    """Identifies a weight in any axis order."""
    return values.size, int(values.view(f"u{values.itemsize}").sum(dtype=np.uint64))


def _find_module_names(model: nn.Module, nodes: Iterable[Node]) -> dict[Node, list[str]]:
    """The names of the modules that have the weight of each of `nodes` as a parameter, in its dtype or the node's."""
    layers = [node for node in nodes if "weight" in node.settings]
    dtypes, names = {node.dtype for node in layers}, dict[tuple[int, int], list[str]]()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.dim() > 1 and parameter.is_floating_point():
            for key in {_compute_fingerprint(to_array(parameter.to(dtype))) for dtype in {*dtypes, parameter.dtype}}:
                names.setdefault(key, []).append(name.rpartition(".")[0])
    return {node: names.get(_compute_fingerprint(node.settings["weight"]), []) for node in layers}


def _select_float_nodes(module_names: dict[Node, list[str]], float_layers: Collection[str]) -> set[Node]:
    selected = set()
    for prefix in float_layers:
        nodes = {
            node for node, names in module_names.items() if any(f"{name}.".startswith(f"{prefix}.") for name in names)
        }
        if not nodes:
            raise ValueError(
                f"float_layers: expected names of modules that hold a traced layer's weight, got {prefix!r}"
            )
        selected |= nodes
    return selected


class Quantizer:
    """The input range of each 8-bit layer. `trace_arguments` traces the model of `trace` on other arguments."""

    def __init__(self, trace: Trace, options: QuantizationOptions, trace_arguments: Callable[[Any], Trace]) -> None:
        network = build_unconverted_network(trace, not trace.plan.has_fixed_grid)
        indices = {node: index for node, index in trace.plan.node_indices.items() if node is not None}
        module_names = _find_module_names(trace.call.model, indices)
        float_indices = [indices[node] for node in _select_float_nodes(module_names, options.float_layers)]

        add_wheel_nvrtc_directories()
        calibration, largest = call_with_memory_retry(_native.Calibration, network, str(trace.graph.device)), None
        for frame in _iterate_frames(trace, options.calibration, trace_arguments):
            call_with_memory_retry(calibration.add_frame, frame)
            largest = frame if largest is None or len(frame[0]) > len(largest[0]) else largest
        if largest is None:
            raise ValueError("calibration: expected at least one frame with a site, got none")
        rows, table = call_with_memory_retry(calibration.quantize_layers, options.precision, float_indices, largest)

        nodes = {indices[node]: node for node in module_names}
        layers = [LayerReport(row[0], module_names[nodes[row[0]]], *row[1:]) for row in rows]
        columns = ["module", *(", ".join(layer.modules) for layer in layers)]
        lines = [f"{line}  {name}".rstrip() for line, name in zip(table.splitlines(), columns, strict=True)]
        self.report, self._precision = QuantizationReport(layers, "\n".join(lines)), options.precision
        # A digest identifies a layer and all that it depends on, in any trace.
        self._ranges = {nodes[layer.node].digest: layer.input_range for layer in layers if layer.input_range}

    def quantize_network(self, network: _native.Network, plan: NetworkPlan) -> None:
        """Quantizes each layer of `network`, which `plan` has built, that the calibrated trace also has."""
        for node, index in plan.node_indices.items():
            if node is not None and node.digest in self._ranges:
                network.set_quantization(index, self._precision, self._ranges[node.digest])
