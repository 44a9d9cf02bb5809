"""Helpers for tests of sparse layers."""

import itertools
import math
import unittest
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class TestCase(unittest.TestCase):
    """Adds assertions on arrays. Shapes must be equal, and NaN equals NaN."""

    def assertAllEqual(self, a: Any, b: Any) -> None:
        self.assertEqual(np.shape(a), np.shape(b))
        np.testing.assert_array_equal(a, b)

    def assertAllClose(self, a: Any, b: Any, rtol: float = 1e-6, atol: float = 1e-6, msg: str = "") -> None:
        """Compares two arrays, or two dicts of arrays."""
        self.assertEqual(isinstance(a, dict), isinstance(b, dict), msg)
        if isinstance(a, dict):
            self.assertCountEqual(a, b, msg)
            for key in a:
                self.assertAllClose(a[key], b[key], rtol, atol, f"{key}: {msg}")
        else:
            self.assertEqual(np.shape(a), np.shape(b), msg)
            np.testing.assert_allclose(a, b, rtol, atol, err_msg=msg)


def params_grid(*params: Sequence[Any]) -> list[list[Any]]:
    """Returns the Cartesian product of `params`."""
    return [list(combination) for combination in itertools.product(*params)]


def generate_sparse_data(
    shape: Sequence[int],
    num_points: Sequence[int],
    num_channels: int,
    integer: bool = False,
    data_range: tuple[Any, Any] = (-1, 1),
    with_dense: bool = True,
    dtype: DTypeLike = np.float32,
    shape_scale: int = 1,
) -> dict[str, NDArray[Any]]:
    """Returns random `features` and `indices`, with `num_points[i]` distinct sites in sample `i`.

    The batch index is the last column of `indices`, and coordinates are multiples of `shape_scale`. With `with_dense`,
    `features_dense` has the same values as `[B, C, *shape]`.
    """
    grid = [size // shape_scale for size in shape]
    if max(num_points) > math.prod(grid):
        raise ValueError(f"num_points: expected at most {math.prod(grid)} for each sample, got {list(num_points)}")
    cells = np.concatenate([np.random.permutation(math.prod(grid))[:count] for count in num_points])
    coordinates = [axis * shape_scale for axis in np.unravel_index(cells, grid)]
    batch_indices = np.repeat(np.arange(len(num_points)), num_points)
    sample: Any = np.random.randint if integer else np.random.uniform
    features = sample(*data_range, size=(len(cells), num_channels)).astype(dtype)
    data = {"features": features, "indices": np.stack([*coordinates, batch_indices], 1).astype(np.int32)}
    if with_dense:
        data["features_dense"] = np.zeros((len(num_points), num_channels, *shape), dtype)
        np.moveaxis(data["features_dense"], 1, -1)[(batch_indices, *coordinates)] = features
    return data
