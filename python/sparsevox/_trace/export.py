"""The outputs of a model file, and the batch sizes for which the file is valid."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _native
from .._tensor.sparse_tensor import SparseConvTensor
from ..engine import Voxelizer
from .outputs import Output
from .proxy import View
from .tracer import Trace

_MAX_RANK = 8
_PROBED_BATCH_SIZES = (1, 2, 3, 4, 8, 17, 1021)
# The probes above this size are skipped if tracing takes more nodes or larger constants for each further sample.
_MAX_COSTLY_BATCH_SIZE = 17


def _replace_batch_size(old: int, new: int, include_scalars: bool, value: Any) -> Any:
    if isinstance(value, SparseConvTensor) and value.batch_size == old:
        value = value.shadow_copy()
        value.batch_size = new
    elif include_scalars and (type(value) is int or isinstance(value, np.integer)) and value == old:
        value = new
    elif include_scalars and isinstance(value, Tensor) and not value.dim() and value.item() == old:
        value = torch.tensor(new, device=value.device)
    return value


def _find_batch_slots(trace: Trace) -> list[int]:
    """The prelude's slots of the batch size. A file has no prelude, so other values that it read are a save error."""
    prelude = trace.context.prelude
    slots_by_value: dict[Any, list[int]] = {}
    for slot in sorted(prelude.read_slots & prelude.specialized_slots):
        value = prelude.get_value(slot)
        slots_by_value.setdefault(slot if type(value) is bool else (value,), []).append(slot)
    batch_slots: list[int] = []
    if prelude.has_listed_rows:
        trace.results.save_errors.append("the model converts the rows of an argument to a list")
    for slots in slots_by_value.values():
        try:
            other = Trace(trace.call, trace.options._replace(offsets=dict.fromkeys(slots, 1))).run()
        except Exception as error:
            is_harmless = type(prelude.get_value(slots[0])) is bool and not isinstance(error, NotImplementedError)
        else:
            is_batch_size = other.graph.batch_size != trace.graph.batch_size
            batch_slots += slots if is_batch_size else []
            is_harmless = is_batch_size or other.plan.shape != trace.plan.shape
        if not is_harmless:
            trace.results.save_errors.append("the model's result depends on a value that it reads from a tensor")
            break
    return batch_slots


def _generalize_view(views: Sequence[View]) -> View:
    """One view for all batch sizes, from its instances in traces of different batch sizes."""
    sizes = tuple(axis[0] if len(set(axis)) == 1 else -1 for axis in zip(*(sizes for _, sizes in views), strict=True))
    method = views[0][0]
    if any(other != method for other, _ in views) or sizes.count(-1) != (method == "reshape"):
        raise ValueError(f"views: expected one axis that scales with the batch size, got {views}")
    return method, sizes


def _generalize_output(instances: dict[int, Output]) -> list[View]:
    """The views for all batch sizes, from an output's instance for each. Without a batch, none transposes it."""
    outputs = list(instances.values())
    if outputs[0].form == "sparse":
        return []
    transpositions = [output.transposition for batch_size, output in instances.items() if batch_size > 1]
    general = outputs[0]._replace(
        transposition=tuple(map(_generalize_view, zip(*transpositions, strict=True))),
        views=tuple(map(_generalize_view, zip(*(output.views for output in outputs), strict=True))),
        base_shape=(-1, *outputs[0].base_shape[1:]),
    )
    return general.get_views()


def _get_batch_invariants(trace: Trace) -> Any:
    plan = trace.plan
    return plan.get_key(), plan.shape, [(output.name, output.factors) for output in plan.outputs]


def _measure_cost(trace: Trace) -> tuple[int, int]:
    return len(trace.graph.nodes), trace.context.max_constant_size


def _find_general_views(trace: Trace, batch_slots: Collection[int]) -> list[list[View]] | None:
    """Each output's views for any batch size, or None if the model computes something else at another batch size."""
    batch_size, is_constant_batch = trace.graph.batch_size or 1, True
    # An integer argument may be the batch size, or may equal it by chance.
    for include_scalars in (False, True):
        instances, is_costly = {batch_size: trace.plan.outputs}, False
        try:
            for size in sorted({*_PROBED_BATCH_SIZES, batch_size + 1} - {batch_size}):
                if is_costly and size > max(_MAX_COSTLY_BATCH_SIZE, batch_size + 1):
                    continue
                substitute = partial(_replace_batch_size, batch_size, size, include_scalars)
                offsets = dict.fromkeys(batch_slots, size - batch_size)
                other = Trace(
                    trace.call, trace.options._replace(substitute=substitute, offsets=offsets, batch_size=size)
                ).run()
                is_constant_batch &= other.graph.batch_size == batch_size
                if other.graph.batch_size != size or _get_batch_invariants(other) != _get_batch_invariants(trace):
                    break
                instances[size] = other.plan.outputs
                is_costly |= _measure_cost(other) != _measure_cost(trace)
            else:
                return [
                    _generalize_output(dict(zip(instances, each, strict=True)))
                    for each in zip(*instances.values(), strict=True)
                ]
        except Exception:
            # The model rejects that batch size, or its views differ in structure.
            is_constant_batch = False
    views = [output.get_views() for output in trace.plan.outputs]
    return views if is_constant_batch and not any(views) and not trace.options.sample_paths else None


def build_file_network(trace: Trace, voxelizer: Voxelizer | None) -> _native.Network:
    """The network of the model file. What it cannot reproduce is added to the trace's `save_errors`."""
    plan, save_errors = trace.plan, trace.results.save_errors
    network, nodes = plan.build(plan.accepts_any_shape, voxelizer)
    general_views = _find_general_views(trace, _find_batch_slots(trace))
    if general_views is None:
        network.set_fixed_batch_size(trace.graph.batch_size or 1)
    dropped_names = [output.name for output in trace.results.outputs if output not in plan.outputs]
    save_errors += [f"the result {name!r} is an argument that is not an input of the engine" for name in dropped_names]
    names: list[str] = []
    for index, (output, node) in enumerate(zip(plan.outputs, nodes, strict=True)):
        name, views = output.name, general_views[index] if general_views else output.get_views()
        try:
            if "\0" in name or name in names:
                raise ValueError("its name contains NUL, or belongs to two different results")
            if any(len(sizes) > _MAX_RANK for _, sizes in views):
                raise ValueError(f"it has a view of more than {_MAX_RANK} axes")
            network.add_output(name, node, output.form, views)
        except ValueError as error:
            save_errors.append(f"the result {name!r} cannot be an output: {error}")
            network.add_output(name := f"<unconverted output {index}>", node, output.form)
        names.append(name)
    return network


def build_unconverted_network(trace: Trace, any_shape: bool) -> _native.Network:
    """The network of an engine that only compiled calls run."""
    network, nodes = trace.plan.build(any_shape)
    for index, (output, node) in enumerate(zip(trace.plan.outputs, nodes, strict=True)):
        network.add_output(str(index), node, output.form)
    return network
