"""How the axes of a tensor factor into the row axes and the channels of a node.

An axis has a pattern: its factors, from major to minor. A factor is `~axis` for a whole row axis, or else a channel
count. NCHW is `((~0,), (C,), (~1,), (~2,))`, and flattening its last three axes gives `((~0,), (C, ~1, ~2))`.
Factors of size 1 are omitted, and adjacent channel factors are merged.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod

Pattern = tuple[int, ...]
Patterns = tuple[Pattern, ...]


def get_factor_size(factor: int, row_sizes: Sequence[int]) -> int:
    return factor if factor >= 0 else row_sizes[~factor]


def create_pattern(factors: Iterable[int], row_sizes: Sequence[int] = ()) -> Pattern:
    pattern: list[int] = []
    for factor in factors:
        if factor >= 0 and pattern and pattern[-1] >= 0:
            pattern[-1] *= factor
        elif get_factor_size(factor, row_sizes) != 1:
            pattern.append(factor)
    return tuple(pattern)


def create_patterns(factors: Iterable[int], row_sizes: Sequence[int] = ()) -> Patterns:
    """The patterns of a tensor with an axis for each factor."""
    return tuple(create_pattern([factor], row_sizes) for factor in factors)


def flatten_patterns(patterns: Patterns, row_sizes: Sequence[int]) -> Pattern:
    return create_pattern((factor for pattern in patterns for factor in pattern), row_sizes)


def get_row_axes(pattern: Pattern) -> list[int]:
    return [~factor for factor in pattern if factor < 0]


def get_shape(patterns: Patterns, row_sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(get_factor_size(factor, row_sizes) for factor in pattern) for pattern in patterns)


def get_channel_shape(patterns: Patterns) -> tuple[int, ...]:
    """The shape of the part of the tensor that one row holds."""
    return tuple(prod(factor for factor in pattern if factor >= 0) for pattern in patterns)


def reshape_patterns(patterns: Patterns, row_sizes: Sequence[int], shape: Sequence[int]) -> Patterns | None:
    """The patterns of the same elements in `shape`, or None if that would split a row axis."""
    remaining, result = list(reversed(flatten_patterns(patterns, row_sizes))), []
    for size in shape:
        pattern = []
        while size != 1:
            factor = remaining.pop() if remaining else 0
            factor_size = get_factor_size(factor, row_sizes)
            if not factor_size or not size:
                return None
            if size % factor_size:
                if factor < 0 or factor % size:
                    return None
                remaining.append(factor // size)
                factor = factor_size = size
            pattern.append(factor)
            size //= factor_size
        result.append(tuple(pattern))
    return tuple(result)
