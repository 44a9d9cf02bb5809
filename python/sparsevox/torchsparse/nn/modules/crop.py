"""Selects the rows inside a box."""

from collections.abc import Sequence

from torch import nn

from ...tensor import SparseTensor
from ..functional.crop import spcrop


class SparseCrop(nn.Module):
    """Keeps the positions from `coords_min` to below `coords_max`."""

    def __init__(self, coords_min: Sequence[int] | None = None, coords_max: Sequence[int] | None = None) -> None:
        super().__init__()
        self.coords_min, self.coords_max = coords_min, coords_max

    def forward(self, input: SparseTensor) -> SparseTensor:
        return spcrop(input, self.coords_min, self.coords_max)
