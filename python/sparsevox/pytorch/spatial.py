"""Layers that change the set of active sites."""

import torch

from .._torch.torch_compile import no_partial_graph
from .core import SparseConvTensor
from .modules import SparseModule


class RemoveDuplicate(SparseModule):
    """Keeps the first row at each site."""

    @no_partial_graph
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        sites = x._get_sites()
        first_rows = torch.ops.sparsevox.rows_of(sites.parts, sites.parts)
        return x.select_by_index(first_rows == torch.arange(sites.row_count, device=first_rows.device))
