"""A trace that runs on a trainer, and the autograd node of its calls."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._nvrtc import add_wheel_nvrtc_directories
from .._torch.compat import get_raw_apply, increment_versions, is_transforming
from ..engine import call_with_memory_retry
from .cached_trace import GUARD_FAILED, CachedTrace
from .errors import raise_unsupported
from .live import LiveProgram, list_dependencies
from .model_state import ModelState
from .tracer import Trace

_run_forward = torch.ops.sparsevox._run_trainer_forward.default
_run_backward = torch.ops.sparsevox._run_trainer_backward.default


class _TapeBuffer(bytearray):
    """The memory of a tensor that holds the handle of a tape, and keeps the tape alive."""

    tape: _native.Tape


class _ForwardResults(NamedTuple):
    """The differentiable outputs of a forward pass. The first `input_count` operands of its node are inputs."""

    outputs: list[Tensor]
    tape: _native.Tape
    input_count: int
    # The backward pass reads them, so they must not be modified before it.
    frozen_weights: list[Tensor]


class _TrainerFunction(torch.autograd.Function):
    """It is applied after the forward pass has been launched, so that its host time overlaps with the GPU's work."""

    @staticmethod
    def forward(ctx: Any, results: _ForwardResults, *operands: Tensor) -> Any:
        # The tape is a saved tensor, so that torch frees it after the backward pass, and a checkpoint recomputes it.
        buffer = _TapeBuffer(results.tape.handle.to_bytes(8, "little"))
        buffer.tape = results.tape
        handle = torch.frombuffer(buffer, dtype=torch.int64)
        ctx.save_for_backward(handle, *operands[results.input_count :], *results.frozen_weights)
        ctx.set_materialize_grads(False)
        return tuple(results.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("a compiled module has no second derivatives: expected `create_graph=False`")
        # Unpacking raises if a parameter has been modified since the forward pass.
        handle = ctx.saved_tensors[0]
        used = [index for index, gradient in enumerate(gradients) if gradient is not None]
        if not used:
            return (None,) * len(ctx.needs_input_grad)
        arguments = [gradients[index] for index in used], used, handle.item()
        results = call_with_memory_retry(_native.run_trainer_backward, *arguments)
        if results is None:
            tensors, missing = call_with_memory_retry(_run_backward, *arguments)
            results = list(tensors)
            for index in missing.tolist():
                results.insert(index, None)
        return None, *results


_raw_apply = get_raw_apply(_TrainerFunction)


def create_trainer(trace: Trace, any_shape: bool) -> _native.Trainer:
    """A trainer whose outputs are those that the trace requests."""
    plan, outputs = trace.plan, trace.results.requested_outputs
    network, nodes = plan.build(any_shape)
    for index, output in enumerate(outputs):
        network.add_output(str(index), nodes[plan.outputs.index(output)], output.form)
    flags = [
        [each.requires_grad for each in items]
        for items in ([plan.features, *plan.inputs], plan.parameters.values(), [output.node for output in outputs])
    ]
    add_wheel_nvrtc_directories()
    try:
        return call_with_memory_retry(_native.Trainer, network, str(trace.graph.device), *flags)
    except ValueError as error:
        raise_unsupported(f"this model for training ({error})")


class TrainingTrace(CachedTrace):
    engine: _native.Trainer  # type: ignore[assignment]

    def __init__(self, trace: Trace, state: ModelState) -> None:
        super().__init__(trace, state)
        plan, results, tracker = trace.plan, trace.results, trace.graph.live
        assert tracker is not None
        self._tracks_gradients = trace.graph.tracks_gradients
        for constant in self._prelude.list_constants() if self._prelude else ():
            tracker.specialize(constant, allows_gradient=True)
        guarded = [live for live, _ in tracker.guards.values()]
        self._guard_program = LiveProgram(guarded, tracker.source_count)
        self._guarded_values = [values for _, values in tracker.guards.values()]

        parameters, live_results = list(plan.parameters.values()), results.live_tensors[::-1]
        if any(live.digest in plan.statistics for live in list_dependencies([*parameters, *live_results, *guarded])):
            raise_unsupported("reading a running statistic that the same call updates")
        self._program = LiveProgram([*parameters, *live_results], tracker.source_count)
        self._parameter_count = len(parameters)
        self._statistic_indices = [live.index for live in plan.statistics.values()]
        self._has_dropout = plan.has_dropout

        # The indices of the differentiable tensors among the inputs, the parameters and the engine's results.
        self._input_indices = [index for index, node in enumerate([plan.features, *plan.inputs]) if node.requires_grad]
        self._parameter_indices = [index for index, live in enumerate(parameters) if live.requires_grad]
        self._output_indices = [
            results.request_output(output) for output in results.requested_outputs if output.node.requires_grad
        ]

    @cached_property
    def _frozen_weight_indices(self) -> list[int]:
        frozen_indices = set(range(self._parameter_count)).difference(self._parameter_indices)
        return sorted(filter(self.engine.is_weight, frozen_indices))

    def check_guards(self, arguments: tuple[Any, ...]) -> bool:
        return torch.is_grad_enabled() == self._tracks_gradients and super().check_guards(arguments)

    def run(self, arguments: tuple[Any, ...], sources: list[Tensor]) -> Any:
        if self._guarded_values:
            with torch.no_grad():
                if not all(map(torch.equal, self._guard_program.run(sources), self._guarded_values)):
                    return GUARD_FAILED
        return super().run(arguments, sources)

    def _run_network(
        self, inputs: list[Tensor], indices: Tensor | None, shape: list[int], sources: list[Tensor]
    ) -> list[Tensor] | None:
        live, statistics = self._program.run(sources), list(map(sources.__getitem__, self._statistic_indices))
        tape = _native.Tape() if self._output_indices else None
        # A checkpoint restores the state of this generator before it repeats the call.
        seed = int(torch.randint(1 << 62, (), device="cpu")) if self._has_dropout else 0
        backups = [tensor.detach().clone() for tensor in statistics] if self._nonempty_tensors else []
        arguments = (
            *(inputs[0], indices, self._batch_size, self.engine.handle, inputs[1:], shape),
            *(live[: self._parameter_count], statistics, seed, tape and tape.handle),
        )
        tensors = call_with_memory_retry(_native.run_trainer_forward, *arguments)
        if tensors is None:
            with torch.no_grad():
                tensors = list(call_with_memory_retry(_run_forward, *arguments))
        increment_versions(statistics)
        if self._has_empty_tensor(tensors):
            for tensor, backup in zip(statistics, backups, strict=True):
                tensor.detach().copy_(backup)
            return None
        if tape is not None:
            outputs = [tensors[index] for index in self._output_indices]
            frozen_weights = [live[index] for index in self._frozen_weight_indices]
            results = _ForwardResults(outputs, tape, len(self._input_indices), frozen_weights)
            operands = *map(inputs.__getitem__, self._input_indices), *map(live.__getitem__, self._parameter_indices)
            apply: Callable[..., Any] = _TrainerFunction.apply if is_transforming() else _raw_apply
            for index, output in zip(self._output_indices, apply(results, *operands), strict=True):
                tensors[index] = output
        return tensors + live[self._parameter_count :]
