"""spconv's functions on explicit pair lists. Layers do not use them: each call rebuilds a kernel map.

Pairs are int32 `[2, taps, rows]`, input rows then output rows, with a count for each tap. The `implicit_gemm` functions
take tables instead: the input row at `[tap, output row]`, or the reverse, with -1 where there is no pair.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._tensor.pair_tables import build_pair_tables, build_table
from .._torch.conv_function import convolve
from .._torch.dispatch import pool
from .._torch.geometry import get_conv_output_size, get_deconv_output_size, infer_output_shape
from .._torch.gradients import conv_backward
from .._torch.sites import KernelMap
from ..dropin.core import ConvAlgo
from ..dropin.cumm.tensorview.gemm import Activation
from ..ops import Geometry
from ._activation import apply_activation
from .core import expand_nd

__all__ = [
    "INT32_MAX",
    "ConvAlgo",
    "fused_indice_conv",
    "get_conv_output_size",
    "get_deconv_output_size",
    "get_indice_pairs",
    "get_indice_pairs_implicit_gemm",
    "global_pool_rearrange",
    "implicit_gemm",
    "implicit_gemm_backward",
    "indice_avgpool_implicit_gemm",
    "indice_avgpool_implicit_gemm_backward",
    "indice_conv",
    "indice_conv_backward",
    "indice_maxpool",
    "indice_maxpool_backward",
    "indice_maxpool_implicit_gemm",
    "indice_maxpool_implicit_gemm_backward",
    "maximum_value_int_",
]

INT32_MAX = torch.iinfo(torch.int32).max
_ops = torch.ops.sparsevox


def require_channel_count(features: Tensor, expected_count: int) -> None:
    if features.dim() != 2 or features.shape[1] != expected_count:
        raise ValueError(
            f"features: expected {expected_count} channels, shape [rows, {expected_count}], got {list(features.shape)}"
        )


def _build_map_from_pairs(
    pairs: Tensor, counts: Tensor, input_count: int, output_count: int, inverse: bool = False, subm: bool = False
) -> KernelMap:
    counts = counts.to(pairs.device)
    if subm and pairs.dim() == 3 and counts.shape == pairs.shape[1:2]:  # spconv's counts are zero from the centre on
        centre = len(counts) // 2
        remaining_counts = (pairs[0, centre:] >= 0).sum(1, dtype=counts.dtype)
        counts = torch.cat([counts[:centre], torch.where(counts[centre:].any(), counts[centre:], remaining_counts)])
    return KernelMap(_ops.map_from_pairs(pairs.flip(0) if inverse else pairs, counts, input_count, output_count))


def _build_map_from_table(table: Tensor, input_count: int) -> KernelMap:
    output_rows = (table < 0).sort(dim=1, stable=True).indices
    pairs = torch.stack([table.gather(1, output_rows), output_rows.int()])
    return _build_map_from_pairs(pairs, (table >= 0).sum(1, dtype=torch.int32), input_count, table.shape[1])


def _compute_conv(features: Tensor, filters: Tensor, bias: Tensor | None, kernel_map: KernelMap) -> Tensor:
    require_channel_count(features, filters.shape[-1])
    return convolve(features, filters, bias, kernel_map)


def _compute_conv_gradients(
    features: Tensor, filters: Tensor, gradient: Tensor, kernel_map: KernelMap
) -> tuple[Any, Any]:
    require_channel_count(features, filters.shape[-1])
    maps = (kernel_map.parts, kernel_map.get_backward_parts())
    return conv_backward(gradient, (True, True, False), features, filters, *maps, 1)[:2]


def _compute_max_pool_gradient(features: Tensor, pooled: Tensor, gradient: Tensor, kernel_map: KernelMap) -> Any:
    return _ops.pool_gradient(gradient, features, pooled, kernel_map.parts, kernel_map.get_backward_parts(), "max")


def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Sequence[int],
    algo: ConvAlgo | None,
    ksize: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    out_padding: Any,
    subm: bool = False,
    transpose: bool = False,
    num_out_act_bound: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output indices, the pairs and the pair count of every tap, for a submanifold layer too.

    A positive `num_out_act_bound` limits the output of a strided or transposed layer to its first rows.
    """
    ndim = indices.shape[1] - 1
    settings = {"ksize": ksize, "stride": stride, "padding": padding, "dilation": dilation, "out_padding": out_padding}
    kind = "submanifold" if subm else "transposed" if transpose else "strided"
    geometry = Geometry(kind, *(tuple(expand_nd(ndim, value, name)) for name, value in settings.items()))
    source = _ops.sites(indices, batch_size, expand_nd(ndim, spatial_shape, "spatial_shape"))
    target = source if subm else _ops.output_sites(source, *geometry)
    if not subm and 0 < num_out_act_bound < target[1].shape[0]:
        shape = infer_output_shape(expand_nd(ndim, spatial_shape), geometry)
        target = _ops.sites(_ops.site_indices(target)[:num_out_act_bound], batch_size, shape)
    pairs, counts = _ops.indice_pairs(source, target, *geometry)
    return indices if subm else _ops.site_indices(target), pairs, counts


def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
    algo: ConvAlgo | None = None,
    timer: object = None,
    bias: Tensor | None = None,
    act_alpha: float = 0.0,
    act_beta: float = 0.0,
    act_type: Activation = Activation.None_,
) -> Tensor:
    """Convolves with `[out, *kernel, in]` filters. With `subm`, the counts from the centre tap on may be zero."""
    kernel_map = _build_map_from_pairs(indice_pairs, indice_pair_num, len(features), num_activate_out, inverse, subm)
    return apply_activation(_compute_conv(features, filters, bias, kernel_map), act_type, act_alpha)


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
    """Calls `indice_conv` with `bias`."""
    return indice_conv(features, filters, indice_pairs, indice_pair_num, num_activate_out, inverse, subm, bias=bias)


def indice_conv_backward(
    features: Tensor,
    filters: Tensor,
    out_bp: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    inverse: bool = False,
    subm: bool = False,
    algo: ConvAlgo | None = None,
    timer: object = None,
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the features and of the filters."""
    kernel_map = _build_map_from_pairs(indice_pairs, indice_pair_num, len(features), len(out_bp), inverse, subm)
    return _compute_conv_gradients(features, filters, out_bp, kernel_map)


def indice_maxpool(features: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor, num_activate_out: int) -> Tensor:
    return pool(features, _build_map_from_pairs(indice_pairs, indice_pair_num, len(features), num_activate_out), "max")


def indice_maxpool_backward(
    features: Tensor, out_features: Tensor, out_bp: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor
) -> Any:
    kernel_map = _build_map_from_pairs(indice_pairs, indice_pair_num, len(features), len(out_bp))
    return _compute_max_pool_gradient(features, out_features, out_bp, kernel_map)


def get_indice_pairs_implicit_gemm(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Sequence[int],
    algo: ConvAlgo | None,
    ksize: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    out_padding: Any,
    subm: bool = False,
    transpose: bool = False,
    is_train: bool = True,
    alloc: object = None,
    timer: object = None,
    num_out_act_bound: int = -1,
    direct_table: bool = True,
    do_sort: bool = True,
) -> tuple[Any, ...]:
    """Returns the output indices, the pair counts, both tables, their tap masks and row orders, and the split masks."""
    settings = (ksize, stride, padding, dilation, out_padding, subm, transpose, num_out_act_bound)
    out_indices, pairs, counts = get_indice_pairs(indices, batch_size, spatial_shape, algo, *settings)
    return out_indices, counts, *build_pair_tables(pairs, len(indices), len(out_indices), subm, algo, do_sort)


def implicit_gemm(
    features: Tensor,
    filters: Tensor,
    pair_fwd: Tensor,
    pair_mask_fwd_splits: object,
    mask_argsort_fwd_splits: object,
    num_activate_out: int,
    masks: object,
    is_train: bool,
    is_subm: bool,
    timer: object = None,
    fp32_accum: bool | None = None,
    bias: Tensor | None = None,
    act_alpha: float = 0.0,
    act_beta: float = 0.0,
    act_type: Activation = Activation.None_,
    output_scale: float = 1.0,
    scale: Tensor | None = None,
    output_add: Tensor | None = None,
    output_add_scale: float = 0.0,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, None, int]:
    """Returns the output, then None and 0 for spconv's output mask and mask width, which no function here reads."""
    if output_scale != 1 or scale is not None or output_add is not None:
        raise NotImplementedError(
            "output_scale, scale and output_add apply to quantized features: expected 1.0, None and None, "
            f"got {output_scale}, {type(scale).__name__} and {type(output_add).__name__}"
        )
    output = _compute_conv(features, filters, bias, _build_map_from_table(pair_fwd, len(features)))
    return apply_activation(output, act_type, act_alpha).to(output_dtype or output.dtype), None, 0


def implicit_gemm_backward(
    features: Tensor,
    filters: Tensor,
    out_bp: Tensor,
    pair_fwd: Tensor,
    pair_bwd: Tensor | None = None,
    pair_mask_fwd_splits: object = None,
    pair_mask_bwd_splits: object = None,
    mask_argsort_fwd_splits: object = None,
    mask_argsort_bwd_splits: object = None,
    mask_output_fwd: object = None,
    masks: object = None,
    mask_width: int = 0,
    is_subm: bool = False,
    timer: object = None,
    fp32_accum: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the features and of the filters. The arguments after `pair_fwd` have no effect."""
    return _compute_conv_gradients(features, filters, out_bp, _build_map_from_table(pair_fwd, len(features)))


def indice_maxpool_implicit_gemm(features: Tensor, indice_pairs: Tensor, num_activate_out: int) -> Tensor:
    return pool(features, _build_map_from_table(indice_pairs, len(features)), "max")


def indice_maxpool_implicit_gemm_backward(
    features: Tensor, out_features: Tensor, out_bp: Tensor, indice_pairs: Tensor
) -> Any:
    """`indice_pairs` is the backward table."""
    input_rows = torch.arange(indice_pairs.shape[1], dtype=indice_pairs.dtype, device=indice_pairs.device)
    forward_table = build_table(indice_pairs, input_rows.expand_as(indice_pairs), len(out_bp))
    return _compute_max_pool_gradient(
        features, out_features, out_bp, _build_map_from_table(forward_table, len(features))
    )


def indice_avgpool_implicit_gemm(
    features: Tensor, indice_pairs: Tensor, num_activate_out: int, calc_count: bool = True
) -> tuple[Tensor, Tensor]:
    """Returns each window's mean and its number of active inputs."""
    counts = (indice_pairs >= 0).sum(0, dtype=torch.int32)
    return pool(features, _build_map_from_table(indice_pairs, len(features)), "mean"), counts


def indice_avgpool_implicit_gemm_backward(out_bp: Tensor, indice_pairs: Tensor, count_out: Tensor) -> Tensor:
    """`indice_pairs` is the backward table."""
    return pool(out_bp / count_out.clamp(min=1)[:, None], _build_map_from_table(indice_pairs, len(out_bp)), "sum")


def global_pool_rearrange(coords: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
    """Returns int32 `[batch_size, rows]` row indices of each sample, padded with -1, and the samples' row counts.

    Rows with a negative batch index are skipped.
    """
    if coords.dim() != 2 or coords.shape[1] == 0:
        raise ValueError(f"coords: expected shape [rows, 1 + axes], got {list(coords.shape)}")
    if len(coords) and (maximum := int(coords[:, 0].max())) >= batch_size:
        raise ValueError(f"coords: expected batch indices below batch_size {batch_size}, got {maximum}")
    is_member = coords[:, 0] == torch.arange(batch_size, device=coords.device)[:, None]
    is_padding, rows = (~is_member).sort(dim=1, stable=True)
    return rows.int().masked_fill_(is_padding, -1), is_member.sum(1, dtype=torch.int32)


def maximum_value_int_(ten: Tensor, value: int) -> None:
    """Replaces each element of `ten` with the maximum of itself and `value`."""
    ten.clamp_(min=value)
