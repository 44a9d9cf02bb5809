"""Traces a call repeatedly, to find what a single trace would freeze: random values, state and tests of row counts."""

from __future__ import annotations

import pickle
import random
import threading
from contextlib import suppress

import numpy as np
import torch

from .._tensor.sparse_tensor import SparseConvTensor
from .errors import UnsupportedError, raise_unsupported
from .executed_code import ExecutedCode
from .graph import Rows
from .guards import has_no_rows
from .model_state import LiveSnapshot, describe_call_effects
from .network import NetworkPlan
from .proxy import create_meta
from .tracer import TRACE_LOCK, Call, Options, Trace
from .value_snapshot import SnapshotScope, ValueSnapshot


def _get_random_state() -> object:
    """The global generators' state, or None if another thread could advance it."""
    return (random.getstate(), pickle.dumps(np.random.get_state())) if threading.active_count() == 1 else None


def _trace_with_samples(call: Call, options: Options) -> Trace:
    """If the arguments fail as rows, tries again with those as long as the batch as values for each sample."""
    trace = Trace(call, options)
    try:
        return trace.run(may_restart=True)
    except UnsupportedError:
        context, sparse = trace.context, [each for each in call.arguments if isinstance(each, SparseConvTensor)]
        batch_size = context.graph.batch_size or (sparse[0].batch_size if sparse else -1)
        rows = context.rows_by_count.get(batch_size)
        if options.sample_paths or rows is None or rows is context.graph.input_rows:
            raise
        paths = frozenset(context.arguments_by_rows[rows])
        if any(attribute is not None for _, _, attribute in paths):
            raise
    return Trace(call.reset(), trace.options._replace(sample_paths=paths, batch_size=batch_size)).run(may_restart=True)


def _take_snapshot(trace: Trace, scope: SnapshotScope) -> ValueSnapshot:
    snapshot = trace.call.snapshot
    live_tensors = [*snapshot.tensors, *snapshot.aliases] if isinstance(snapshot, LiveSnapshot) else []
    return ValueSnapshot(scope, list(trace.call.model.modules()), live_tensors)


def _trace_and_verify(call: Call, options: Options) -> Trace:
    code = ExecutedCode()
    while True:
        with TRACE_LOCK, code.record():
            trace = _trace_with_samples(call, options)
        context, options = trace.context, trace.options
        # The input's rows count as nonempty, whatever the example has.
        empty_rows = context.rows_by_count.get(0)
        if (
            empty_rows in (None, trace.graph.input_rows)
            or empty_rows.key not in context.tested_keys - options.empty_keys
        ):
            break
        call, options = call.reset(), options._replace(empty_keys=frozenset([empty_rows.key]))
    for rows, arguments in context.arguments_by_rows.items():
        if rows.key in context.tested_keys and rows is not trace.graph.input_rows:
            trace.guards.append((next(iter(arguments)), has_no_rows, rows.key in options.empty_keys))

    # With other placeholders and plain integers, this also finds any that has reached the result.
    random_state, effects = _get_random_state(), trace.graph.live and describe_call_effects(trace.call.model)
    scope = SnapshotScope(code, context.operand_ids, trace.graph.live is not None)
    values = _take_snapshot(trace, scope)
    other = Trace(trace.call, options._replace(seed=1, is_symbolic=False)).run()
    later_values = _take_snapshot(trace, scope)
    trace.scope = scope._replace(ignored=frozenset(values.list_changed_shared_locations(later_values)))
    if name := values.find_changed_attribute(later_values):
        raise_unsupported(f"the attribute {name!r}, which each call of the model changes")
    for name, (description, _) in describe_call_effects(trace.call.model).items() if effects else ():
        if effects and effects.get(name, (None,))[0] != description:
            raise_unsupported(f"the attribute {name!r}, which each call of the model changes")
    if other.get_result_key() != trace.get_result_key() or (
        random_state is not None and _get_random_state() not in (None, random_state)
    ):
        raise_unsupported("a model that uses random numbers, or whose result changes from call to call")
    return trace


def trace_call(call: Call) -> Trace:
    """A trace that is valid for every call that passes its guards, except for those of `find_branching_rows`."""
    # The first inference of a shape imports modules, which must not happen in a trace.
    create_meta([1], torch.float32).relu()
    # A model may use a symbolic size where only an `int` works.
    with suppress(Exception):
        return _trace_and_verify(call, Options())
    return _trace_and_verify(call.reset(), Options(is_symbolic=False))


def find_branching_rows(trace: Trace) -> dict[Rows, bool]:
    """The sets of rows for which the trace is invalid when they are empty, each with whether the model then raises."""
    graph, tested_keys, branches = trace.graph, trace.context.tested_keys, {}
    for rows in (graph.rows_by_key[key] for key in sorted(tested_keys)):
        if rows.kind == "argument" and rows is not graph.input_rows:
            continue
        empty_keys = trace.options.empty_keys | {rows.key}
        try:
            other = Trace(trace.call, trace.options._replace(empty_keys=empty_keys)).run()
        except Exception as error:
            branches[rows] = not isinstance(error, NotImplementedError)
            continue
        new_keys = other.context.tested_keys - tested_keys
        has_new_tests = any(not other.graph.rows_by_key[key].is_empty_if(empty_keys) for key in new_keys)
        has_new_guards = any(guard not in trace.guards for guard in other.guards) or not (
            other.context.prelude.guards.items() <= trace.context.prelude.guards.items()
        )
        if has_new_tests or has_new_guards or other.get_result_key(empty_keys) != trace.get_result_key(empty_keys):
            branches[rows] = False
    return branches


def request_row_counts(trace: Trace, branches: dict[Rows, bool]) -> list[int]:
    """Adds an output with each of these sets but the input's, and with each of the context's `required_rows`.

    Returns their indices among the engine's tensors.
    """
    results, input_rows = trace.results, trace.graph.input_rows
    if any(rows is not input_rows or not does_raise for rows, does_raise in branches.items()):
        results.save_errors.append("the model's result depends on a test for an empty tensor: remove that branch")
    indices = [
        results.request_row_count(rows) for rows in branches | trace.context.required_rows if rows is not input_rows
    ]
    if indices:
        trace.plan = NetworkPlan(trace.context, results.outputs)
    return indices
