"""Joins samples into a batch."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor


def batched_coordinates(coords: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None) -> Tensor:
    """Concatenates `[N, D]` coordinates after each sample's index. int32 rounds down. The default device is the CPU."""
    if dtype not in (torch.int32, torch.float32):
        raise ValueError(f"dtype: expected torch.int32 or torch.float32, got {dtype}")
    samples = [torch.as_tensor(sample) for sample in coords]
    if len({sample.shape[1:] for sample in samples}) != 1 or samples[0].dim() != 2:
        raise ValueError(f"coords: expected matrices with equal columns, got {[list(each.shape) for each in samples]}")
    rounded = (sample.floor() if dtype == torch.int32 and sample.is_floating_point() else sample for sample in samples)
    converted = (sample.to(device or "cpu", dtype) for sample in rounded)
    return torch.cat([torch.nn.functional.pad(sample, (1, 0), value=index) for index, sample in enumerate(converted)])


def sparse_collate(
    coords: Sequence[Any],
    feats: Sequence[Any],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple[Any, ...]:
    """Returns the batch's coordinates, its features, and its labels if there are any."""
    row_counts = [list(map(len, samples)) for samples in (coords, feats)]
    if row_counts[0] != row_counts[1]:
        raise ValueError(f"feats: expected the row counts of coords, {row_counts[0]}, got {row_counts[1]}")
    device = coords[0].device if device is None and coords and isinstance(coords[0], Tensor) else device
    batch = batched_coordinates(coords, dtype, device), torch.cat([torch.as_tensor(sample) for sample in feats])
    if labels is None:
        return batch
    is_array = isinstance(labels[0], (np.ndarray, Tensor))
    return *batch, torch.cat([torch.as_tensor(sample) for sample in labels]) if is_array else list(labels)


def batch_sparse_collate(data: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None) -> tuple[Any, ...]:
    """`sparse_collate` of samples that are tuples, for a `DataLoader`."""
    coords, feats, *labels = zip(*data, strict=True)
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


class SparseCollation:
    """`batch_sparse_collate` of the first samples that have at most `limit_numpoints` rows, if that is positive."""

    def __init__(self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Any = None) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Sequence[Any]) -> tuple[Any, ...]:
        limit, totals = self.limit_numpoints, accumulate(len(sample[0]) for sample in list_data)
        sample_count = sum(limit <= 0 or total <= limit for total in totals)
        if sample_count < len(list_data):
            message = "limit_numpoints of %d keeps %d of %d samples"
            logging.getLogger(__name__).warning(message, limit, sample_count, len(list_data))
        return batch_sparse_collate(list_data[:sample_count], self.dtype, self.device)
