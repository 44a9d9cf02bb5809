"""Integers that change with each frame: row counts, which a trace never knows, and sizes that the host computes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
from torch import Tensor

from .._torch.traced import TracedInt
from .errors import is_called_by_model, raise_unsupported
from .graph import Rows

if TYPE_CHECKING:
    from .context import Context
    from .prelude import Prelude

_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "lshift", "rshift", "and", "or", "xor", "truediv", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_CONVERSIONS = ("int", "index", "float", "hash", "round", "trunc", "floor", "ceil", "abs", "neg", "pos", "invert")


class SymbolicRowCount(TracedInt):
    """The unknown number of `rows`, times `factor`. The context records each comparison with zero."""

    def __init__(self, context: Context, rows: Rows, factor: int = 1) -> None:
        self.context, self.rows, self.factor = context, rows, factor

    def raise_unsupported(self, *_: Any) -> NoReturn:
        raise_unsupported("a value or a branch that depends on the number of rows")

    node = property(raise_unsupported)

    def __bool__(self) -> bool:
        return not (is_called_by_model() and self.context.test_is_empty(self.rows))

    def __gt__(self, other: object) -> bool:
        if type(other) is not int or other > 0:
            self.raise_unsupported()
        return other < 0 or bool(self)

    def __ge__(self, other: object) -> bool:
        return self > other - 1 if type(other) is int else self.raise_unsupported()

    def __lt__(self, other: object) -> bool:
        return not self >= other

    def __le__(self, other: object) -> bool:
        return not self > other

    def __eq__(self, other: object) -> bool:
        if isinstance(other, SymbolicRowCount) and (other.rows, other.factor) == (self.rows, self.factor):
            return True
        return not self > other and other == 0

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __mul__(self, other: object) -> SymbolicRowCount:
        if type(other) is not int or other < 1:
            self.raise_unsupported()
        return SymbolicRowCount(self.context, self.rows, self.factor * other)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return "rows" if self.factor == 1 else f"{self.factor} * rows"


class Expression(NamedTuple):
    """`function` of `operands`, which are expressions or constants. Without one, it reads a slot of the prelude."""

    function: Callable[..., Any] | None
    operands: tuple[Any, ...]

    def evaluate(self, values: Mapping[int, Any]) -> Any:
        if self.function is None:
            return values[self.operands[0]]
        return self.function(*(each.evaluate(values) if type(each) is Expression else each for each in self.operands))

    def get_slots(self) -> set[int]:
        if self.function is None:
            return set(self.operands)
        return {slot for each in self.operands if type(each) is Expression for slot in each.get_slots()}


class SymbolicInt(TracedInt):
    """An integer that each call computes from its arguments. Any use but integer arithmetic adds a guard."""

    def __init__(self, prelude: Prelude, expression: Expression, value: int) -> None:
        self.prelude, self.expression, self.value = prelude, expression, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def specialize(self) -> int:
        """Returns its value, to which the trace is restricted from now on."""
        self.prelude.add_guard(self.expression, self.value, restricts_file=True)
        return self.value

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        return repr(self.specialize())

    def __format__(self, specification: str) -> str:
        return format(self.specialize(), specification)

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return int, (self.specialize(),)

    def __deepcopy__(self, _: Any) -> SymbolicInt:
        return self


def get_example_value(size: Any) -> Any:
    """The value of `size` in the traced call, without a guard."""
    return size.value if isinstance(size, SymbolicInt) else size


def get_expression(size: Any) -> Any:
    return size.expression if isinstance(size, SymbolicInt) else size


def _define_operator(name: str, is_reflected: bool) -> Callable[[SymbolicInt, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def apply(self: SymbolicInt, other: Any) -> Any:
        if isinstance(other, (Tensor, SymbolicRowCount)):
            return NotImplemented
        other = int(other) if isinstance(other, np.integer) else other
        if not isinstance(other, int) or name in ("truediv", "pow"):
            other = other.specialize() if isinstance(other, SymbolicInt) else other
            return function(other, self.specialize()) if is_reflected else function(self.specialize(), other)
        operands = (other, self) if is_reflected else (self, other)
        expression = Expression(function, tuple(map(get_expression, operands)))
        value = function(*map(get_example_value, operands))
        if name not in _COMPARISONS:
            return SymbolicInt(self.prelude, expression, value)
        if expression.operands[0] != expression.operands[1]:
            # An engine repeats the checks of this package's layers.
            self.prelude.add_guard(expression, value, restricts_file=is_called_by_model())
        return value

    return apply


def _define_conversion(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: getattr(self.specialize(), f"__{name}__")(*arguments)


for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(SymbolicInt, f"__{_name}__", _define_operator(_name, False))
for _name in _ARITHMETIC:
    setattr(SymbolicInt, f"__r{_name}__", _define_operator(_name, True))
for _name in _CONVERSIONS:
    setattr(SymbolicInt, f"__{_name}__", _define_conversion(_name))
for _name in {*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_CONVERSIONS} - {"mul", "rmul"}:
    setattr(SymbolicRowCount, f"__{_name}__", SymbolicRowCount.raise_unsupported)
