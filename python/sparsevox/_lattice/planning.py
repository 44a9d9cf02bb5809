"""The Rust core's lattices, which place a grid in unbounded coordinates, and the geometries between them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from .. import _native
from .._torch.geometry import Geometry

Integers = tuple[int, ...]
# The first and the last allowed cell on each axis.
Limits = tuple[tuple[int, int], ...]
MAX_CELL = 1 << 40
_MAX_CACHED_PLANS = 1024


class Lattice(NamedTuple):
    """On each axis, the position `i` of a grid of `shape` has the coordinate `(origin + i) * spacing`."""

    origin: Integers
    shape: Integers
    spacing: Integers


class Window(NamedTuple):
    """On each axis, tap `r` has the offset `r * dilation - padding`, in units of the smaller tensor stride."""

    kernel: Integers
    padding: Integers
    dilation: Integers

    def is_centered(self) -> bool:
        return all(size % 2 and padding == size // 2 * step for size, padding, step in zip(*self, strict=True))

    def mirror(self) -> Window:
        """Returns the window that has the negated offsets."""
        padding = tuple((size - 1) * step - padding for size, padding, step in zip(*self, strict=True))
        return self._replace(padding=padding)

    def compute_offsets(self, stride: Integers) -> list[tuple[int, int, int]]:
        """Returns each axis's tap count, first offset and step, in coordinates."""
        return [(size, -padding * unit, step * unit) for size, padding, step, unit in zip(*self, stride, strict=True)]


class Connection(NamedTuple):
    """A layer's geometry, and the lattices that its sites must be on."""

    fine: Lattice
    coarse: Lattice
    geometry: Geometry


def _import_lattice(fields: Any) -> Lattice:
    return Lattice(*map(tuple, fields))


def _import_connection(fine: Any, coarse: Any, text: str) -> Connection:
    fields = json.loads(text)
    kind, last_name = fields["kind"], "output_padding"
    if "output_shape" in fields:
        kind, last_name = f"{kind}_onto_grid", "output_shape"
    settings = (tuple(fields[name]) for name in ("kernel", "stride", "padding", "dilation", last_name))
    return Connection(_import_lattice(fine), _import_lattice(coarse), Geometry(kind, *settings))


def enclose_cells(first: Sequence[int], last: Sequence[int], spacing: Integers, alignment: int) -> Lattice:
    return _import_lattice(_native.enclose_cells(first, last, spacing, alignment))


def unite_lattices(first: Lattice, second: Lattice) -> Lattice:
    return first if first == second else _import_lattice(_native.unite_lattices(first, second))


@lru_cache(_MAX_CACHED_PLANS)
def connect_lattices(fine: Lattice, coarse: Lattice, window: Window, fine_stride: Integers) -> Connection:
    return _import_connection(*_native.connect_lattices(fine, coarse, window.compute_offsets(fine_stride)))


@lru_cache(_MAX_CACHED_PLANS)
def derive_lattice(
    method: str, lattice: Lattice, stride: Integers, window: Window, fine_stride: Integers, limits: Limits | None
) -> Connection:
    """`method` is `downsample`, `expand` or `upsample`, and `stride` is the output's tensor stride."""
    limits = limits or ((-MAX_CELL, MAX_CELL),) * len(stride)
    offsets = window.compute_offsets(fine_stride)
    return _import_connection(*_native.derive_lattice(method, lattice, stride, offsets, limits))
