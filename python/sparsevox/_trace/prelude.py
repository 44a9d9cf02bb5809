"""The torch calls by which a model derives indices, a spatial shape or a batch size from its arguments.

A trace records every call that reads only arguments and constants. If the model reads a result on the host, or uses it
as its indices, each later call repeats the calls that the result depends on, before it runs the engine.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .errors import UnsupportedError
from .graph import PLACEHOLDER_SIZES
from .guards import get_argument, get_autocast_dtypes
from .proxy import Buffer, Path, ProxyTensor, list_leaves, map_nested
from .symbols import Expression, SymbolicInt, SymbolicRowCount

_MAX_CACHED_SHAPES = 256


class _Step(NamedTuple):
    """A call whose arguments contain expressions. `outputs` has a slot for each leaf of its result."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[int]
    written_buffers: list[Buffer]

    def call(self, values: Mapping[int, Any]) -> Any:
        def resolve(leaf: Any) -> Any:
            return leaf.evaluate(values) if type(leaf) is Expression else leaf

        return self.function(*map_nested(resolve, self.args), **map_nested(resolve, self.kwargs))

    def get_input_slots(self) -> set[int]:
        leaves = list_leaves((self.args, self.kwargs))
        return {slot for leaf in leaves if type(leaf) is Expression for slot in leaf.get_slots()}


def _apply_autocast(function: Callable[..., Any], dtypes: dict[str, torch.dtype], devices: Iterable[str]) -> Any:
    for device in devices:
        function = torch.autocast(device, dtypes.get(device), enabled=device in dtypes)(function)
    return function


class Prelude:
    """`offsets` changes the integer in each of its slots, to find what a trace depends on."""

    def __init__(self, arguments: tuple[Any, ...], is_symbolic: bool, offsets: Mapping[int, int]) -> None:
        self._is_symbolic, self._offsets = is_symbolic, offsets
        self._autocast_dtypes = get_autocast_dtypes()
        self._steps: list[_Step] = []
        self._evaluated_count, self._slot_count = 0, 1
        # The data of each slot in the traced call. Slot 0 holds its arguments.
        self._values: dict[int, Any] = {0: arguments}
        # The error of each slot whose data a trace cannot compute. It is raised if that data is needed.
        self._errors: dict[int, UnsupportedError] = {}
        self._buffers: dict[int, Buffer] = {}
        self._arguments: dict[int, Path] = {}
        self._size_arguments: list[tuple[Path, list[int]]] = []
        self.guards: dict[Expression, Any] = {}
        # The slots of the values that were read from tensors, and of those whose value a model file depends on.
        self.read_slots: set[int] = set()
        self.specialized_slots: set[int] = set()
        # By `id`, the steps whose number of results is guarded, and whether that depends on a row count.
        self._guarded_steps: set[int] = set()
        self.has_listed_rows = False

    def _add_slot(self) -> int:
        self._slot_count += 1
        return self._slot_count - 1

    def bind(self, proxy: ProxyTensor) -> int:
        """Gives `proxy` a slot, which the caller makes the output of a step."""
        slot = self._add_slot()
        proxy.slot, self._buffers[slot] = slot, proxy.buffer
        return slot

    def add_argument(self, proxy: ProxyTensor, path: Path) -> None:
        self._arguments[self.bind(proxy)] = path

    def add_size_argument(self, path: Path, sizes: Sequence[int]) -> list[Any]:
        """The integers of the list at `path`."""
        slots = [self._add_slot() for _ in sizes]
        self._size_arguments.append((path, slots))
        self._values.update(zip(slots, sizes, strict=True))
        return [self._create_size(slot) for slot in slots]

    def create_step(self, function: Callable[..., Any], args: Any, kwargs: Any, count_rows: Any = None) -> _Step:
        """`count_rows` converts a `SymbolicRowCount` to an expression."""

        def convert(leaf: Any) -> Any:
            if isinstance(leaf, ProxyTensor):
                return Expression(None, (leaf.slot,))
            if isinstance(leaf, SymbolicRowCount):
                return count_rows(leaf)
            if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter):
                return leaf.clone()
            return leaf.expression if isinstance(leaf, SymbolicInt) else leaf

        # The step may run outside the region of autocast that the model has entered.
        if (dtypes := get_autocast_dtypes()) != self._autocast_dtypes:
            function = _apply_autocast(function, dtypes, {*dtypes, *self._autocast_dtypes})
        return _Step(function, map_nested(convert, tuple(args)), map_nested(convert, kwargs), [], [])

    def add_step(self, step: _Step, result: Any, written_buffers: Iterable[Buffer] = ()) -> None:
        """Records a call whose proxies are `result`. It is evaluated only if a later step needs its data."""
        for leaf in list_leaves(result):
            is_new = isinstance(leaf, ProxyTensor) and leaf.slot is None
            step.outputs.append(self.bind(leaf) if is_new else self._add_slot())
        step.written_buffers.extend(written_buffers)
        self._steps.append(step)

    def get_value(self, slot: int) -> Any:
        """The data of `slot` in the traced call."""
        with torch.inference_mode(False), torch.no_grad():
            for argument_slot, path in self._arguments.items():
                if argument_slot not in self._values:
                    self._values[argument_slot] = get_argument(self._values[0], path).clone()
            for step in self._steps[self._evaluated_count :]:
                self._evaluated_count += 1
                try:
                    self._values.update(zip(step.outputs, list_leaves(self._call_step(step)), strict=True))
                except UnsupportedError as error:
                    # Such as a batch norm or a dropout in training, which only the engine runs.
                    written = [each for each, buffer in self._buffers.items() if buffer in step.written_buffers]
                    self._errors.update(dict.fromkeys((*step.outputs, *written), error))
        if slot in self._errors:
            raise self._errors[slot]
        return self._values[slot]

    def _call_step(self, step: _Step) -> Any:
        for slot in step.get_input_slots() & self._errors.keys():
            raise self._errors[slot]
        return step.call(self._values)

    def evaluate_step(self, step: _Step, convert: Callable[[Any], Any]) -> Any:
        """Records a call, runs it on the data of the traced call, and returns `convert` of its result."""
        self.get_value(0)
        with torch.inference_mode(False), torch.no_grad():
            data = self._call_step(step)
        result = convert(data)
        self.add_step(step, result)
        self._evaluated_count += 1
        self._values.update(zip(step.outputs, list_leaves(data), strict=True))
        return result

    def read(self, function: Callable[[Tensor], Any], proxy: ProxyTensor) -> Any:
        """`function` of the data of `proxy`: an integer, a bool, or nested lists of those."""
        step = self.create_step(function, [proxy], {})
        result, slots = self.evaluate_step(step, lambda data: data), iter(step.outputs)
        self.read_slots.update(step.outputs)
        if type(result) is list and function is Tensor.tolist:
            self.guard_result_count(step, [proxy])
        return map_nested(lambda _: self._create_size(next(slots)), result)

    def guard_result_count(self, step: _Step, operands: Iterable[ProxyTensor]) -> None:
        """Restricts the trace to calls in which `step`, which returns a list, has as many results."""
        self._guarded_steps.add(id(step))
        self.has_listed_rows |= any(operand.meta.numel() in PLACEHOLDER_SIZES for operand in operands)

    def _create_size(self, slot: int) -> Any:
        value, offset = self._values[slot], self._offsets.get(slot, 0)
        value = value ^ bool(offset) if type(value) is bool else value + offset
        size = SymbolicInt(self, Expression(None, (slot,)), value)
        return size if self._is_symbolic and type(value) is int else size.specialize()

    def add_guard(self, expression: Expression, expected: Any, restricts_file: bool) -> None:
        self.guards[expression] = expected
        if restricts_file:
            self.specialized_slots |= expression.get_slots()

    def create_program(self, tensor_slots: Iterable[int], sizes: Sequence[Any]) -> PreludeProgram | None:
        """What a later call runs to check the guards, and to get some tensors and `sizes`, which are expressions."""
        expressions = [each for each in (*self.guards, *sizes) if type(each) is Expression]
        size_slots = {slot for expression in expressions for slot in expression.get_slots()}
        live_slots, steps = size_slots | set(tensor_slots), []
        if not live_slots and not self._guarded_steps:
            return None
        for step in reversed(self._steps):
            live_buffers = {self._buffers.get(slot) for slot in live_slots}
            is_used = live_slots.intersection(step.outputs) or live_buffers.intersection(step.written_buffers)
            if is_used or id(step) in self._guarded_steps:
                live_slots |= step.get_input_slots()
                steps.append(step._replace(written_buffers=[]))
        arguments = [(path, slot) for slot, path in self._arguments.items() if slot in live_slots]
        size_arguments = [(path, slots) for path, slots in self._size_arguments if live_slots.intersection(slots)]
        return PreludeProgram(arguments, size_arguments, steps[::-1], size_slots, self.guards, sizes)


class PreludeProgram:
    """The part of a prelude that a trace depends on. Threads may share it."""

    def __init__(
        self,
        arguments: list[tuple[Path, int]],
        size_arguments: list[tuple[Path, list[int]]],
        steps: list[_Step],
        size_slots: set[int],
        guards: dict[Expression, Any],
        sizes: Sequence[Any],
    ) -> None:
        self._arguments, self._size_arguments, self._steps = arguments, size_arguments, steps
        self._size_slots = sorted(size_slots)
        is_direct = not steps and len(size_arguments) == 1
        # The common case, in which all integers are the spatial shape of one argument.
        self._shape_path = size_arguments[0][0] if is_direct else None
        slots = size_arguments[0][1] if is_direct else self._size_slots

        @lru_cache(_MAX_CACHED_SHAPES)
        def evaluate_sizes(*integers: int) -> list[int] | None:
            values = dict(zip(slots, integers, strict=True))
            if any(expression.evaluate(values) != expected for expression, expected in guards.items()):
                return None
            return [size.evaluate(values) if type(size) is Expression else size for size in sizes]

        self._evaluate_sizes = evaluate_sizes

    def list_argument_paths(self) -> list[Path]:
        """The tensor arguments that it reads."""
        return [path for path, _ in self._arguments]

    def list_constants(self) -> list[Any]:
        """The arguments of its calls that are not computed."""
        return list_leaves([(step.args, step.kwargs) for step in self._steps])

    def run(self, arguments: tuple[Any, ...]) -> tuple[list[int] | None, dict[int, Any]]:
        """Returns the sizes, or None if a guard fails, and the value of each slot that it has computed."""
        try:
            if self._shape_path is not None:
                return self._evaluate_sizes(*get_argument(arguments, self._shape_path)), {}
            values = {slot: get_argument(arguments, path) for path, slot in self._arguments}
            for path, slots in self._size_arguments:
                values.update(zip(slots, get_argument(arguments, path), strict=True))
            with torch.no_grad():
                for step in self._steps:
                    values.update(zip(step.outputs, list_leaves(step.call(values)), strict=True))
            sizes = self._evaluate_sizes(*(values[slot] for slot in self._size_slots))
        except (RuntimeError, ValueError, LookupError, ArithmeticError):
            # A new trace raises the same error if the model reaches that call.
            return None, {}
        return sizes, values
