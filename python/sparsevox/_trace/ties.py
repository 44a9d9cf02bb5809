"""The gradient of a maximum or a minimum that torch divides among equal elements. A layer passes it to the first.

The result is the detached extremum, plus the mean of the tied elements' differences from it. Those are exactly zero.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .elementwise_handlers import widen
from .proxy import list_leaves


def _get_finite_part(extreme: Tensor) -> Tensor:
    return widen(extreme).nan_to_num(0.0, 0.0, 0.0)


def select_ties(x: Tensor, extreme: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the terms of the `total` and of the `count` of `average_ties`. `extreme` has no gradient."""
    is_tied = x == extreme
    differences = torch.where(is_tied, widen(x) - _get_finite_part(extreme), 0)
    return differences, is_tied.to(differences.dtype)


def average_ties(extreme: Tensor, total: Tensor, count: Tensor) -> Tensor:
    return _get_finite_part(extreme) + total / count


def _measure_excluded_target_tie() -> bool:
    with torch.inference_mode(False), torch.enable_grad():
        source, index = torch.zeros(1, device="cpu", requires_grad=True), torch.zeros(1, dtype=torch.long, device="cpu")
        result = source.detach().scatter_reduce(0, index, source, "amax", include_self=False)
        return float(list_leaves(result.grad_fn(torch.ones_like(result)))[-1]) < 1  # type: ignore[misc, operator]


# Whether torch counts a scatter's target among the tied elements although `include_self` is False.
COUNTS_EXCLUDED_TARGET = _measure_excluded_target_tie()
