"""Hashes of coordinates, and lookups by hash."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...._lattice.level import Level
from ...._lattice.tracing import TracedSequence
from ...._torch.traced import TracedTensor
from ...._trace.row_order import mark_reordered, require_distinct_if_reordered
from ..._coordinates import is_legacy, move_batch_first

# FNV-1a over 32-bit values. The offset basis is 14695981039346656037 in two's complement.
_FNV_OFFSET, _FNV_PRIME = -3750763034362895579, 1099511628211
_LEGACY_HASH_BITS = 60
_UNIQUE_FLAGS = ("return_inverse", "return_counts")


class _TracedHashes(TracedSequence):
    """What `sphash` returns in a trace. A graph compares the coordinates themselves.

    `cells` has the batch index first. With `is_distinct`, the hashes are those of its distinct rows.
    """

    def __init__(self, cells: Tensor, offsets: list[list[int]] | None, is_distinct: bool = False) -> None:
        self.cells, self.offsets, self._is_distinct = cells, offsets, is_distinct

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> _TracedHashes:
        if function.__name__ != "unique" or args[0].offsets or any(map((kwargs or {}).get, _UNIQUE_FLAGS)):
            raise NotImplementedError(f"an engine cannot express `{function.__name__}` of the result of sphash")
        return cls(args[0].cells, None, is_distinct=True)

    @cached_property
    def level(self) -> Level:
        level = Level.from_cells(self.cells, (1, 1, 1))
        distinct = level.remove_duplicates() if self._is_distinct else None
        if distinct is None:
            require_distinct_if_reordered(level)
            return level
        mark_reordered(distinct[0])
        return distinct[0]

    @property
    def shape(self) -> Any:
        row_count = self.level.sites.row_count
        return (row_count,) if self.offsets is None else (len(self.offsets), row_count)

    def __len__(self) -> int:
        return len(self.level.get_positions() if self.offsets is None else self.offsets)

    def get_cells(self) -> Tensor:
        return self.level.get_cells() if self._is_distinct else self.cells


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Any:
    """Returns the int64 hash of each row, or with `[taps, 3]` offsets the `[taps, rows]` hashes of the sums."""
    cells = move_batch_first(coords)
    if offsets is not None and (offsets.dim() != 2 or offsets.shape[1] != 3):
        raise ValueError(f"offsets: expected shape [taps, 3], got {list(offsets.shape)}")
    if isinstance(cells, TracedTensor):
        return _TracedHashes(cells, None if offsets is None else offsets.tolist())
    if offsets is not None:
        coords = coords + torch.nn.functional.pad(offsets, (0, 1) if is_legacy() else (1, 0))[:, None]
    hashes: Any = _FNV_OFFSET
    for column in (coords.long() & 0xFFFFFFFF).unbind(-1):
        hashes = (column ^ hashes) * _FNV_PRIME
    if is_legacy():
        hashes = (hashes >> _LEGACY_HASH_BITS & 0xF) ^ (hashes & (1 << _LEGACY_HASH_BITS) - 1)
    return hashes


def sphashquery(queries: Any, references: Any) -> Tensor:
    """Returns the int64 index of the first of `references` that equals each of `queries`, or -1."""
    if isinstance(references, _TracedHashes) and isinstance(queries, _TracedHashes) and references.offsets is None:
        level, cells = references.level, queries.get_cells()
        return (
            level.find_rows(cells) if queries.offsets is None else level.find_neighbors(cells, queries.offsets).T
        ).long()
    if references.dim() != 1:
        raise ValueError(f"references: expected shape [rows], got {list(references.shape)}")
    if not references.shape[0]:
        return torch.full_like(queries, -1, dtype=torch.int64)
    keys, order = references.sort(stable=True)
    positions = torch.searchsorted(keys, queries.contiguous()).clamp_(max=len(keys) - 1)
    return torch.where(keys[positions] == queries, order[positions], -1)
