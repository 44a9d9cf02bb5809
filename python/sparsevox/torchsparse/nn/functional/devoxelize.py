"""From voxels to points, by trilinear interpolation. Corners are in the order of `get_kernel_offsets(2)`."""

from __future__ import annotations

from torch import Tensor

from ...._lattice.rows import compute_corner_weights, sum_weighted_rows, widen_features
from ..._coordinates import is_legacy

_WEIGHT_EPSILON = 1e-8


def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """Returns the weight of each corner, normalized over the corners whose `idx_query` is not -1.

    The first three columns of `coords` are the positions. `idx_query` and the result are `[points, 8]` in 2.1, and
    `[8, points]` in 1.4.
    """
    weights = compute_corner_weights(widen_features(coords.detach()[:, :3]) / scale)
    weights = weights.masked_fill((idx_query.T if is_legacy() else idx_query) == -1, 0)
    weights = weights / (weights.sum(1, keepdim=True) + _WEIGHT_EPSILON)
    return weights.T.contiguous() if is_legacy() else weights


def spdevoxelize(feats: Tensor, coords: Tensor, weights: Tensor) -> Tensor:
    """Returns the weighted sum of the rows of `feats` at the `[points, 8]` indices `coords`, of which -1 is skipped."""
    return sum_weighted_rows(feats, coords, weights)
