"""Operations on tensors with different sites, and the differentiable forms of `ops`."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from .._tensor.indice_data import IndiceData, retarget_indice_dict
from .._torch.recomputing_function import RecomputingFunction, make_forward
from .._torch.sites import Sites
from .._torch.torch_compile import no_partial_graph
from .._trace.proxy import ProxyTensor
from ..dropin.core import ConvAlgo
from ..dropin.cumm.tensorview.gemm import Activation
from . import ops
from .core import SparseConvTensor

_ops = torch.ops.sparsevox


def require_same_grid(tensors: Sequence[SparseConvTensor]) -> None:
    grids = [(tensor.batch_size, tensor.spatial_shape) for tensor in tensors]
    if not grids or any(grid != grids[0] for grid in grids):
        raise ValueError(f"tensors: expected at least one, with equal batch size and spatial shape, got {grids}")


@no_partial_graph
def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """Returns the sum over the union of the sites, in coordinate order.

    The result keeps the `indice_dict` of the operand with the most rows if their row counts are equal.
    """
    require_same_grid(tens)
    channels = [tensor.features.shape[1] for tensor in tens]
    if any(count != channels[0] for count in channels):
        raise ValueError(f"tensors: expected equal numbers of channels, got {channels}")
    site_sets = [tensor._get_sites() for tensor in tens]
    union = Sites.from_union(site_sets)
    features, index = (
        [_get_checked_features(tensor) for tensor in tens],
        [_ops.rows_of(union.parts, sites.parts) for sites in site_sets],
    )
    if isinstance(index[0], ProxyTensor):
        terms = [_ops.scatter(*pair, union.row_count, "sum") for pair in zip(features, index, strict=True)]
        return tens[0]._with_sites(
            union, sum(terms[1:], terms[0]), retarget_indice_dict(_find_consistent_entries(tens), union)
        )
    total = _ops.scatter(torch.cat(features), torch.cat(index), union.row_count, "sum")
    largest = max(tens, key=SparseConvTensor._get_row_count)
    return largest._with_sites(union, total, largest.indice_dict if largest._get_row_count() == union.row_count else {})


def _find_consistent_entries(tensors: Sequence[SparseConvTensor]) -> dict[str, IndiceData]:
    """Returns the entries whose key denotes the same layer in all `tensors`. A trace has no row counts to compare."""
    entries = [entry for tensor in tensors for entry in tensor.indice_dict.items()]
    layers = [(key, (entry.source.parts[0].level, entry.geometry)) for key, entry in entries]  # type: ignore[attr-defined]
    return {key: entry for key, entry in entries if len({layer for other, layer in layers if other == key}) == 1}


def _get_checked_features(x: SparseConvTensor) -> Tensor:
    if x.features.shape[0] != x._get_row_count():
        raise ValueError(f"features: expected {x._get_row_count()} rows, as in the indices, got {x.features.shape[0]}")
    return x.features


def _resample(x: SparseConvTensor, sites: Sites, onto: Sites) -> Tensor:
    """Returns the first row of `x` at each site of `onto`, or zeros."""
    features: Tensor = _ops.gather(_get_checked_features(x), _ops.rows_of(sites.parts, onto.parts))
    return features


@no_partial_graph
def sparse_cat(*tensors: SparseConvTensor) -> SparseConvTensor:
    """Concatenates channels over the union of the sites, in coordinate order, with zeros for missing rows."""
    require_same_grid(tensors)
    site_sets = [tensor._get_sites() for tensor in tensors]
    union = Sites.from_union(site_sets)
    parts = [_resample(tensor, sites, union) for tensor, sites in zip(tensors, site_sets, strict=True)]
    return tensors[0]._with_sites(union, torch.cat(parts, 1), {})


@no_partial_graph
def sparse_mul(a: SparseConvTensor, b: SparseConvTensor) -> SparseConvTensor:
    """Multiplies each row of `a` by the row of `b` at its site, or by zero. A single channel is broadcast."""
    require_same_grid((a, b))
    channels = (a.features.shape[1], b.features.shape[1])
    if channels[0] != channels[1] and 1 not in channels:
        raise ValueError(f"tensors: expected equal numbers of channels, or one, got {list(channels)}")
    sites = a._get_sites()
    return a._with_sites(sites, _get_checked_features(a) * _resample(b, b._get_sites(), sites), a.indice_dict)


@no_partial_graph
def merge_duplicates(x: SparseConvTensor, reduce: Literal["sum", "mean", "max"] = "sum") -> SparseConvTensor:
    """Reduces the rows at each site to one row, in coordinate order."""
    sites = x._get_sites()
    merged = Sites.from_union([sites])
    return x._with_sites(
        merged,
        _ops.scatter(_get_checked_features(x), _ops.rows_of(merged.parts, sites.parts), merged.row_count, reduce),
        {},
    )


@no_partial_graph
def prune(x: SparseConvTensor, mask: Tensor) -> SparseConvTensor:
    """Selects the rows where `mask` is true, in order. The entries that inverse layers need are preserved."""
    if mask.dtype != torch.bool or mask.shape != (x._get_row_count(),):
        raise ValueError(
            f"mask: expected torch.bool of shape [{x._get_row_count()}], got {mask.dtype} of {list(mask.shape)}"
        )
    selected_rows = mask if isinstance(mask, ProxyTensor) else mask.nonzero()[:, 0]
    sites = Sites.from_indices(_ops.gather(x.indices, selected_rows), x.batch_size, x.spatial_shape, is_shared=False)
    return x._with_sites(
        sites, _ops.gather(_get_checked_features(x), selected_rows), retarget_indice_dict(x.indice_dict, sites)
    )


sparse_add_hash_based = sparse_add
indice_maxpool = ops.indice_maxpool


def _define_conv(name: str, inverse: bool, subm: bool) -> Callable[..., Tensor]:
    def convolve(
        features: Tensor,
        filters: Tensor,
        indice_pairs: Tensor,
        indice_pair_num: Tensor,
        num_activate_out: int,
        algo: ConvAlgo | None = None,
        timer: object = None,
        bias: Tensor | None = None,
        act_alpha: float = 0.0,
        act_beta: float = 0.0,
        act_type: Activation = Activation.None_,
    ) -> Tensor:
        operands = (features, filters, indice_pairs, indice_pair_num, num_activate_out)
        return ops.indice_conv(*operands, inverse, subm, algo, timer, bias, act_alpha, act_beta, act_type)

    convolve.__name__ = convolve.__qualname__ = name
    convolve.__doc__ = f"Calls `ops.indice_conv` with `inverse={inverse}` and `subm={subm}`."
    return convolve


indice_conv = _define_conv("indice_conv", inverse=False, subm=False)
indice_subm_conv = _define_conv("indice_subm_conv", inverse=False, subm=True)
indice_inverse_conv = _define_conv("indice_inverse_conv", inverse=True, subm=False)


def implicit_gemm(
    features: Tensor,
    filters: Tensor,
    pair_fwd: Tensor,
    pair_bwd: Tensor,
    pair_mask_fwd_splits: object,
    pair_mask_bwd_splits: object,
    mask_argsort_fwd_splits: object,
    mask_argsort_bwd_splits: object,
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
) -> Tensor:
    """Returns the output features of `ops.implicit_gemm`."""
    tables = (pair_fwd, pair_mask_fwd_splits, mask_argsort_fwd_splits, num_activate_out, masks)
    epilogue = (bias, act_alpha, act_beta, act_type)
    return ops.implicit_gemm(features, filters, *tables, is_train, is_subm, timer, fp32_accum, *epilogue)[0]


def indice_maxpool_implicit_gemm(
    features: Tensor, indice_pairs_fwd: Tensor, indice_pairs_bwd: Tensor, num_activate_out: int
) -> Tensor:
    return ops.indice_maxpool_implicit_gemm(features, indice_pairs_fwd, num_activate_out)


def indice_avgpool_implicit_gemm(
    features: Tensor, indice_pairs_fwd: Tensor, indice_pairs_bwd: Tensor, num_activate_out: int, calc_count: bool = True
) -> Tensor:
    return ops.indice_avgpool_implicit_gemm(features, indice_pairs_fwd, num_activate_out)[0]


class SparseConvFunction(RecomputingFunction):
    forward = make_forward(indice_conv)


class SubMConvFunction(RecomputingFunction):
    forward = make_forward(indice_subm_conv)


class SparseInverseConvFunction(RecomputingFunction):
    forward = make_forward(indice_inverse_conv)


class SparseImplicitGemmFunction(RecomputingFunction):
    forward = make_forward(implicit_gemm)


class SparseMaxPoolFunction(RecomputingFunction):
    forward = make_forward(indice_maxpool)


class SparseMaxPoolImplicitGemmFunction(RecomputingFunction):
    forward = make_forward(indice_maxpool_implicit_gemm)


class SparseAvgPoolImplicitGemmFunction(RecomputingFunction):
    forward = make_forward(indice_avgpool_implicit_gemm)
