"""mmcv's functional forms: `[taps, 2, rows]` pairs and `[*kernel, in, out]` filters. All are differentiable."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .pytorch import ops


def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Sequence[int],
    ksize: Any = 3,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    out_padding: Any = 0,
    subm: bool = False,
    transpose: bool = False,
    grid: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output indices, the pairs and each tap's pair count. `grid` has no effect."""
    settings = (ksize, stride, padding, dilation, out_padding, subm, transpose)
    out_indices, pairs, counts = ops.get_indice_pairs(indices, batch_size, spatial_shape, None, *settings)
    return out_indices, pairs.transpose(0, 1).contiguous(), counts


def fused_indice_conv(
    features: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
) -> Tensor:
    """`indice_conv` with a bias."""
    filters, pairs = filters.movedim(-1, 0), indice_pairs.transpose(0, 1)
    return ops.fused_indice_conv(features, filters, bias, pairs, indice_pair_num, num_activate_out, inverse, subm)


def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
) -> Tensor:
    """Convolves over the pairs. `inverse` swaps their input and output rows."""
    return fused_indice_conv(features, filters, None, indice_pairs, indice_pair_num, num_activate_out, inverse, subm)


def indice_maxpool(features: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor, num_activate_out: int) -> Tensor:
    """Returns the maximum of each output's inputs, which may be negative. mmcv clamps it to zero."""
    return ops.indice_maxpool(features, indice_pairs.transpose(0, 1), indice_pair_num, num_activate_out)
