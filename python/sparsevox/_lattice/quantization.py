"""Finds the distinct rows of integer coordinates with NumPy, which is safe in the workers of a `DataLoader`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def ravel_rows(rows: NDArray[Any]) -> NDArray[np.uint64]:
    """Returns each row's row-major index in the bounding box of all rows. It wraps beyond 2^64 cells."""
    keys = np.zeros(len(rows), np.uint64)
    for column in rows.T if len(rows) else ():
        offsets = (column.astype(np.int64) - np.int64(column.min())).astype(np.uint64)
        keys = keys * (offsets.max() + np.uint64(1)) + offsets
    return keys


def find_distinct_rows(rows: NDArray[np.int32]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns the first index of each distinct row, in coordinate order, and each row's index among those."""
    cell_count = np.prod(np.ptp(rows.astype(np.float64), axis=0) + 1) if len(rows) else 0
    keys, axis = (ravel_rows(rows), None) if cell_count < 2.0**63 else (rows, 0)
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True, axis=axis)
    return first_indices, inverse.reshape(-1)


def round_to_cells(positions: NDArray[Any]) -> NDArray[np.int32]:
    """Rounds down to int32."""
    cells, limits = np.floor(positions), np.iinfo(np.int32)
    is_valid = (cells >= limits.min) & (cells < limits.max + 1)
    if not is_valid.all():
        raise ValueError(f"coordinates: expected finite voxel indices that fit in int32, got {cells[~is_valid][0]}")
    result: NDArray[np.int32] = cells.astype(np.int32)
    return result
