"""Keeps one point of each voxel."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._lattice.quantization import find_distinct_rows, ravel_rows, round_to_cells

_FNV_OFFSET, _FNV_PRIME = np.uint64(14695981039346656037), np.uint64(1099511628211)


def fnv_hash_vec(arr: NDArray[Any]) -> NDArray[np.uint64]:
    """Returns the FNV-1 hash of each row, over its values as uint64."""
    hashes = np.full(len(arr), _FNV_OFFSET)
    for column in arr.T:
        hashes = hashes * _FNV_PRIME ^ column.astype(np.uint64)
    return hashes


def ravel_hash_vec(arr: NDArray[Any]) -> NDArray[np.uint64]:
    """Returns each row's row-major index in the bounding box of all rows."""
    return ravel_rows(arr)


def _find_first_rows(cells: NDArray[np.int32]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Like `find_distinct_rows`, in the order of the first occurrences."""
    first_rows, inverse = find_distinct_rows(cells)
    order = first_rows.argsort()
    return first_rows[order], order.argsort()[inverse]


def unique_coordinate_map(coordinates: Tensor, tensor_stride: Any = 1) -> tuple[Tensor, Tensor]:
    """Returns the first row that has each distinct coordinate, and each row's index among those."""
    first_rows, inverse = _find_first_rows(coordinates.numpy(force=True))
    return torch.from_numpy(first_rows).to(coordinates.device), torch.from_numpy(inverse).to(coordinates.device)


def sparse_quantize(
    coordinates: Any,
    features: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Any = "cpu",
) -> Any:
    """Returns the distinct voxels of `[N, D]` points, and then what the arguments request, in their order.

    A voxel has the features of its first point. Its label is `ignore_label` if those of its points differ. The voxels
    and indices are tensors, unless there are labels and the points are a NumPy array.
    """
    if coordinates.ndim != 2:
        raise ValueError(f"coordinates: expected shape [points, axes], got {list(coordinates.shape)}")
    for name, values in (("features", features), ("labels", labels)):
        if values is not None and len(values) != len(coordinates):
            raise ValueError(f"{name}: expected {len(coordinates)} rows, as in coordinates, got {len(values)}")
    is_tensor = isinstance(coordinates, Tensor)
    if quantization_size is not None:
        if not np.isscalar(quantization_size):
            sizes = [float(size) for size in quantization_size]
            quantization_size = torch.tensor(sizes, device=coordinates.device) if is_tensor else np.array(sizes)
        coordinates = coordinates / quantization_size
    cells = round_to_cells(coordinates.numpy(force=True) if is_tensor else coordinates)
    first_rows, inverse = _find_first_rows(cells)

    def convert(array: NDArray[Any]) -> Any:
        return torch.from_numpy(array).to(device) if is_tensor or labels is None else array

    if return_maps_only and labels is None:
        return (convert(first_rows), convert(inverse)) if return_inverse else convert(first_rows)
    results = [convert(cells[first_rows])]
    if features is not None:
        results.append(features[first_rows])
    if labels is not None:
        point_labels = labels.numpy(force=True) if isinstance(labels, Tensor) else np.asarray(labels)
        point_labels = point_labels.reshape(len(cells)).astype(np.int64 if is_tensor else np.int32)
        voxel_labels = point_labels[first_rows]
        voxel_labels[inverse[point_labels != voxel_labels[inverse]]] = ignore_label
        results.append(convert(voxel_labels))
    results += [
        convert(array)
        for array, is_requested in ((first_rows, return_index), (inverse, return_inverse))
        if is_requested
    ]
    return tuple(results) if len(results) > 1 else results[0]
