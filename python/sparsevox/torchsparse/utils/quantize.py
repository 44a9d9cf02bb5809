"""Keeps one point of each voxel."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._lattice.quantization import find_distinct_rows, ravel_rows, round_to_cells

__all__ = ["sparse_quantize"]


def ravel_hash(x: NDArray[Any]) -> NDArray[np.uint64]:
    """Returns each row's row-major index in the bounding box of all rows."""
    return ravel_rows(x)


def sparse_quantize(
    coords: Any, voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    """Returns the distinct voxels in coordinate order, and optionally each one's first point and each point's voxel."""
    if np.ndim(coords) != 2 or np.shape(voxel_size) not in ((), np.shape(coords)[1:]):
        actual = f"{list(np.shape(coords))} and {voxel_size}"
        raise ValueError(f"expected coords of shape [points, axes] and a voxel_size for all or each axis, got {actual}")
    cells = round_to_cells(np.asarray(coords) / np.atleast_1d(voxel_size))
    first_rows, inverse = find_distinct_rows(cells)
    extras = [array for array, is_requested in ((first_rows, return_index), (inverse, return_inverse)) if is_requested]
    return [cells[first_rows], *extras] if extras else cells[first_rows]
