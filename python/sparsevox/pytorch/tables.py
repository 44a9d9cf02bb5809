"""Layers that take or return several tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .core import SparseConvTensor
from .functional import require_same_grid, sparse_add
from .identity import SizePreserving
from .modules import SparseModule


def _require_aligned(tensors: Sequence[SparseConvTensor]) -> None:
    require_same_grid(tensors)
    row_counts = [tensor.features.shape[0] for tensor in tensors]
    if any(count != row_counts[0] for count in row_counts):
        raise ValueError(f"input: expected equal row counts, got {row_counts}; AddTableMisaligned compares coordinates")


class JoinTable(SizePreserving, SparseModule):
    """Concatenates channels row by row, without comparing coordinates."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        _require_aligned(input)
        return input[0].replace_feature(torch.cat([tensor.features for tensor in input], 1))


class AddTable(SizePreserving, SparseModule):
    """Adds row by row, without comparing coordinates."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        _require_aligned(input)
        return sum(input[1:], input[0].shadow_copy())


class AddTableMisaligned(SizePreserving, SparseModule):
    """Adds site by site, over the union of the sites."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


class ConcatTable(SparseModule):
    """Applies each child module to the same input, and returns the list of outputs."""

    def add(self, module: nn.Module) -> ConcatTable:
        self.add_module(str(len(self._modules)), module)
        return self

    def input_spatial_size(self, out_size: Any) -> Any:
        """Delegates to the first child module."""
        first_child: Any = next(self.children())
        return first_child.input_spatial_size(out_size)

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]
