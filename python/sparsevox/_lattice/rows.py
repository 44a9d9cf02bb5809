"""Moves features between rows: reductions by index, per-sample normalization and interpolation."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from .._torch.dispatch import call_operator
from .._torch.traced import TracedTensor
from .level import Level, get_vector
from .tracing import pass_to_engine, scatter_maxima

_gather, _scatter = torch.ops.sparsevox.gather.default, torch.ops.sparsevox.scatter.default
_interpolate = torch.ops.sparsevox.interpolate.default
_normalize_samples = torch.ops.sparsevox.normalize_samples.default


def widen_features(features: Tensor) -> Tensor:
    """Converts 16-bit floats to float32."""
    return features.to(torch.promote_types(features.dtype, torch.float32))


def gather_rows(features: Tensor, index: Tensor) -> Tensor:
    """Returns `features[index]`, with zeros for -1, and with a deterministic gradient."""
    return call_operator(_gather, features, index)


def scatter_rows(features: Tensor, index: Tensor, row_count: Any, reduce: str) -> Tensor:
    """Returns the sum, mean or max of the rows that have each index. In a trace, only a sum may have the index -1."""
    if not isinstance(index, TracedTensor):
        return call_operator(_scatter, features, index, row_count, reduce)
    target, valid_index = features.new_zeros(row_count, features.shape[1]), index.clamp(min=0)
    if reduce == "sum":
        return target.index_add(0, valid_index, features.masked_fill(index[:, None] < 0, 0))
    if reduce == "max":
        return scatter_maxima(features, valid_index, target)
    return target.index_reduce(0, valid_index, features, "mean", include_self=False)


def pool_samples(features: Tensor, level: Level, reduce: str) -> Tensor:
    """Returns `[batch size, channels]`, with zeros for a sample without rows."""
    return call_operator(_scatter, features, level.get_batch_indices(), level.sites.batch_size, reduce)


def normalize_samples(features: Tensor, level: Level, group_count: int, epsilon: float) -> Tensor:
    """Normalizes each group of channels over the rows of each sample. The result has at least 32 bits."""
    arguments = level.get_batch_indices(), level.sites.batch_size, group_count, epsilon
    return call_operator(_normalize_samples, widen_features(features), *arguments)


def sum_weighted_rows(features: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Returns the sum over `k` of `weights[:, k] * features[index[:, k]]`. The index -1 adds nothing."""
    return call_operator(_interpolate, features, index, weights.detach())


def list_corners(dims: int) -> list[tuple[int, ...]]:
    """Returns the offsets of the corners of a cell, with the last axis fastest."""
    return list(itertools.product((0, 1), repeat=dims))


def compute_corner_weights(positions: Tensor) -> Tensor:
    """Returns the multilinear weights of `list_corners` for `[N, D]` positions, in units of cells."""
    positions = pass_to_engine(positions)
    fractions = positions - positions.floor()
    is_upper = get_vector(tuple(list_corners(positions.shape[1])), positions).bool()
    factors = torch.where(is_upper, fractions[:, None], 1 - fractions[:, None]).unbind(2)
    weights = factors[0]
    for factor in factors[1:]:
        weights = weights * factor
    return weights
