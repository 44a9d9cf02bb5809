"""Compares outputs, whose row order differs between libraries."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

MAX_SAMPLE_ROW_COUNT = 10_000


class OutputSample(NamedTuple):
    """The sorted linear indices of all sites, and the features of evenly spaced sites in that order."""

    linear_indices: NDArray[np.intp]
    features: NDArray[np.float64]


def sample_output(output: Any) -> OutputSample:
    """Samples a `SparseConvTensor` of any library, or dense `[batch, channels, height, width]` maps."""
    if isinstance(output, torch.Tensor):
        cells = output.detach().permute(0, 2, 3, 1).flatten(0, 2)
        sampled_cells = cells[:: 1 + len(cells) // MAX_SAMPLE_ROW_COUNT]
        return OutputSample(np.arange(len(cells)), sampled_cells.cpu().double().numpy())
    coordinates = tuple(output.indices.cpu().numpy().T)
    linear_indices = np.asarray(np.ravel_multi_index(coordinates, (output.batch_size, *output.spatial_shape)))
    order = linear_indices.argsort()
    sampled_rows = order[:: 1 + len(order) // MAX_SAMPLE_ROW_COUNT].tolist()
    return OutputSample(linear_indices[order], output.features.detach()[sampled_rows].cpu().double().numpy())


def compute_relative_error(actual: OutputSample, expected: OutputSample) -> float:
    """Returns the norm of the feature difference over the norm of `expected`, or infinity if the sites differ."""
    if not np.array_equal(actual.linear_indices, expected.linear_indices):
        return math.inf
    return float(np.linalg.norm(actual.features - expected.features) / np.linalg.norm(expected.features))
