"""The part of TorchSparse's extension module that programs call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._lattice.level import Level
from .._lattice.names import define_missing_name_handler
from .nn.functional.hash import sphashquery
from .nn.utils import list_kernel_offsets


@dataclass
class _Entries:
    """The keys or cells of all insertions, the last insertion first, and the value of each."""

    keys: Tensor | None = None
    # None while they are the row indices.
    values: Tensor | None = None
    level: Level | None = None

    def insert(self, keys: Tensor) -> None:
        if self.keys is None:
            self.keys = keys.clone()
            return
        new_rows, old_rows = (torch.arange(len(each), device=keys.device) for each in (keys, self.keys))
        self.values = torch.cat([new_rows, old_rows if self.values is None else self.values])
        self.keys = torch.cat([keys, self.keys])

    def get_results(self, rows: Tensor) -> Tensor:
        """Returns the value plus one for each of `rows`, and 0 for -1."""
        return (rows + 1 if self.values is None else functional.pad(self.values + 1, (0, 1))[rows]).int()


class GPUHashTable:
    """Finds rows by key or by coordinates, on either device. Results are row indices plus one, or 0 if there is none.

    Tables that are constructed from the same buffers have the same contents. The capacity is unlimited.
    """

    def __init__(self, *capacity_or_buffers: Any) -> None:
        entries = _Entries(), _Entries()
        if capacity_or_buffers and isinstance(buffer := capacity_or_buffers[0], Tensor):
            entries = vars(buffer).setdefault("sparsevox_hash_table", entries)
        self._by_key, self._by_cell = entries

    def insert_vals(self, keys: Tensor) -> None:
        self._by_key.insert(keys)

    def lookup_vals(self, keys: Tensor) -> Tensor:
        stored = self._by_key.keys
        return self._by_key.get_results(sphashquery(keys, keys.new_empty(0) if stored is None else stored))

    def insert_coords(self, coords: Tensor) -> None:
        """`coords` is int32 `[N, 4]`, with the batch index last."""
        entries = self._by_cell
        entries.insert(coords.roll(1, 1))
        assert entries.keys is not None
        entries.level = Level.from_cells(entries.keys, (1, 1, 1))

    def lookup_coords(self, coords: Tensor, kernel_sizes: Tensor, strides: Tensor, kernel_volume: int) -> Tensor:
        """Returns `[N, kernel_volume]`: the row at `coords * strides` plus each offset of `get_kernel_offsets`."""
        if (level := self._by_cell.level) is None:
            raise ValueError("lookup_coords: expected a table that insert_coords has filled, got an empty one")
        cells = torch.cat([coords[:, 3:], coords[:, :3] * strides], 1)
        return self._by_cell.get_results(level.find_neighbors(cells, list_kernel_offsets(tuple(kernel_sizes.tolist()))))


__getattr__ = define_missing_name_handler(__name__, "torchsparse.md")
