"""The module that `compile` returns for a model in eval mode."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from os import PathLike
from typing import Any

import torch
from torch import nn

from .. import _native
from ..engine import Engine, Voxelizer, create_engine
from .cached_trace import CachedTrace
from .export import build_file_network, build_unconverted_network
from .model_state import ModelView
from .quantization import QuantizationOptions, QuantizationReport, Quantizer, parse_options
from .snapshot import ModelSnapshot
from .traced_module import MAX_CACHED_TRACES, TracedModule
from .tracer import Call, Trace
from .trainable import Trainable
from .validation import trace_call


class Compiled(TracedModule):
    """Takes and returns what its model does, without gradients. `engine` is the `sparsevox.Engine` of the example."""

    engine: Engine
    _quantizer: Quantizer | None = None

    def __init__(
        self,
        model: nn.Module,
        example: tuple[Any, ...],
        voxelizer: Voxelizer | None,
        example_keywords: dict[str, Any] | None = None,
        outputs: Collection[str] | None = None,
        quantization: QuantizationOptions | None = None,
    ) -> None:
        super().__init__(outputs)
        if model.training:
            raise ValueError("model: expected one in eval mode, got one in training mode: call model.eval()")
        # Not a child module: `train`, `to` and checkpoints do not affect the engine's weights.
        self._snapshot = ModelSnapshot(model)
        self._view = ModelView(self._snapshot.get_model())
        keywords = example_keywords or {}
        trace = trace_call(self._create_call((*example, *keywords.values()), tuple(keywords)))
        if quantization is not None:
            self._quantizer = Quantizer(
                trace, quantization, lambda each: trace_call(self._create_call(each, tuple(keywords)))
            )
        network = self._quantize_network(build_file_network(trace, voxelizer), trace)
        self._engine_key = trace.plan.get_key(), None if trace.plan.accepts_any_shape else trace.plan.shape
        # It may add outputs to the plan, which the model file does not get.
        entry = CachedTrace(trace, self._view)
        self.engine = create_engine(network, str(entry.device), trace.results.save_errors)
        self._add_to_cache(entry, trace)

    @property
    def quantization_report(self) -> QuantizationReport | None:
        """The precision and the error of each layer, if the model was compiled with a `precision`."""
        return None if self._quantizer is None else self._quantizer.report

    def _read_model(self) -> ModelView:
        return self._view

    def _quantize_network(self, network: _native.Network, trace: Trace) -> _native.Network:
        if self._quantizer is not None:
            self._quantizer.quantize_network(network, trace.plan)
        return network

    def _create_call(self, arguments: tuple[Any, ...], keywords: tuple[str, ...]) -> Call:
        return Call(self._snapshot, self._snapshot.instantiate(), arguments, keywords, self._selection)

    def _add_trace(self, arguments: tuple[Any, ...], keywords: tuple[str, ...]) -> CachedTrace:
        trace = trace_call(self._create_call(arguments, keywords))
        self._add_to_cache(entry := CachedTrace(trace, self._view), trace)
        return entry

    def _add_to_cache(self, entry: CachedTrace, trace: Trace) -> None:
        plan = trace.plan
        # Once a second shape has occurred, one engine serves all others.
        any_shape = plan.accepts_any_shape or (not plan.has_fixed_grid and plan.shape != self.engine.spatial_shape)
        candidates = [(self._engine_key, self.engine), *((other.engine_key, other.engine) for other in self._cache)]
        key, engine = self._find_engine(plan, candidates) or (
            (plan.get_key(), None if any_shape else plan.shape),
            create_engine(
                self._quantize_network(build_unconverted_network(trace, any_shape), trace), str(entry.device)
            ),
        )
        entry.set_engine(engine, key)
        self._cache = (entry, *self._cache[: MAX_CACHED_TRACES - 1])

    def _run_eagerly(self, arguments: tuple[Any, ...], keywords: tuple[str, ...], device: torch.device) -> Any:
        call = self._create_call(arguments, keywords)
        call.model.to(device)
        return call.run()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_view": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._view = ModelView(self._snapshot.get_model())

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the model file of the example's trace, which `sparsevox.load`, Rust, C and the command read."""
        self.engine.save(path)


def compile(
    model: nn.Module,
    *example: Any,
    voxelizer: Voxelizer | None = None,
    outputs: Collection[str] | None = None,
    precision: str | None = None,
    calibration: Iterable[Any] | None = None,
    float_layers: Collection[str] = (),
    **keywords: Any,
) -> Any:
    """Traces `model(*example, **keywords)` into one fused engine. See docs/compile.md.

    A model in eval mode is copied, and becomes a `Compiled`. One in training mode becomes a `Trainable`, which is
    differentiable and shares the model's parameters.

    Each argument is a `SparseConvTensor`, a tensor, a constant, or a dict of those. No data of the example is
    kept. An operation that an engine cannot express raises `NotImplementedError` with its name and its source line.
    With a `voxelizer`, the engine and its file also take raw points. With `outputs`, it computes only the results
    that have those names.

    With a `precision` of "int8" or "fp8", layers compute in 8 bits with ranges from the frames of `calibration`, except
    in the modules that `float_layers` names. See docs/quantization.md.
    """
    quantization = parse_options(precision, calibration, float_layers)
    if model.training:
        if quantization is not None:
            raise ValueError(f"precision: expected None for a model in training mode, got {precision!r}")
        if voxelizer is not None:
            raise ValueError("voxelizer: expected None for a model in training mode, which has no model file")
        return Trainable(model, example, keywords, outputs)
    return Compiled(model, example, voxelizer, keywords, outputs, quantization)
