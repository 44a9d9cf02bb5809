"""Global pooling."""

from torch import Tensor, nn

from ...tensor import SparseTensor
from ..functional.pooling import global_avg_pool, global_max_pool


class GlobalAvgPool(nn.Module):
    """Returns `[batch size, channels]`: the mean of each sample's rows."""

    def forward(self, input: SparseTensor) -> Tensor:
        return global_avg_pool(input)


class GlobalMaxPool(nn.Module):
    """Returns `[batch size, channels]`: the maximum of each sample's rows."""

    def forward(self, input: SparseTensor) -> Tensor:
        return global_max_pool(input)
