"""Global pooling. A sample without rows gets zeros."""

from torch import Tensor

from ...._lattice.rows import pool_samples
from ...._torch.torch_compile import no_partial_graph
from ...._trace.samples import is_derived_from_rebuilt, require_rows_in_each_sample
from ...tensor import SparseTensor


def _pool(inputs: SparseTensor, reduce: str) -> Tensor:
    level = inputs._get_coordinate_set().level
    if is_derived_from_rebuilt(level):
        require_rows_in_each_sample(level.get_batch_indices(), level.sites.batch_size)
    return pool_samples(inputs.feats, level, reduce)


@no_partial_graph
def global_avg_pool(inputs: SparseTensor) -> Tensor:
    """Returns `[batch size, channels]`."""
    return _pool(inputs, "mean")


@no_partial_graph
def global_max_pool(inputs: SparseTensor) -> Tensor:
    """Returns `[batch size, channels]`."""
    return _pool(inputs, "max")
