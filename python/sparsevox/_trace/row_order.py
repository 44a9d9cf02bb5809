"""Sites whose rows a graph has in another order than the eager model, such as voxels in the order of their hashes."""

from __future__ import annotations

from typing import cast

from .._lattice.level import Level
from .proxy import ProxyTensor, read
from .symbols import SymbolicRowCount


def mark_reordered(level: Level) -> None:
    cast(ProxyTensor, level.sites.parts[2]).level.root.is_reordered = True


def require_distinct_if_reordered(level: Level) -> None:
    """A lookup finds the first row at a site, which depends on the order. So a call with duplicates runs eagerly."""
    sites = level.sites.parts[2]
    if not isinstance(sites, ProxyTensor) or sites.level.has_model_order:
        return
    batch_indices = level.get_batch_indices()
    is_distinct = level.find_first_rows().float().amin() > 0
    rows = read(sites.graph, batch_indices[(batch_indices >= 0) & is_distinct]).rows
    assert rows is not None
    cast(SymbolicRowCount, batch_indices.shape[0]).context.required_rows[rows] = None
