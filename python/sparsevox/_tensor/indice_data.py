"""The entries of `SparseConvTensor.indice_dict`.

Layers store an `IndiceData`, and read only the `source`, `target` and `geometry` of an entry. The two base classes have
spconv's constructors, for programs that build entries themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._torch.compat import tree_flatten
from .._torch.geometry import Geometry, infer_output_shape
from .._torch.sites import Sites
from ..dropin.core import ConvAlgo
from .pair_tables import PairTables, build_pair_tables, build_table

Result = TypeVar("Result")


def _define_attribute(getter: Callable[[Any], Any]) -> Any:
    """Returns a read-only property, typed so that it can override, or be overridden by, a writable attribute."""
    return property(getter)


class _Entry:
    """The attributes that both of spconv's classes have, and the conversion of those to sites and a geometry."""

    out_indices: Tensor
    indices: Tensor
    spatial_shape: list[int]
    out_spatial_shape: list[int]
    is_subm: bool
    algo: ConvAlgo
    ksize: list[int]
    stride: list[int]
    dilation: list[int]
    padding: list[int]

    def _get_forward_table(self) -> Tensor:
        raise NotImplementedError

    def convert_for_layers(self, batch_size: int | None = None) -> IndiceData:
        """Returns the entry that a layer would have stored. `batch_size` defaults to the smallest valid one."""
        if batch_size is None:
            batch_size = 1 + max([0, *torch.cat([self.indices, self.out_indices])[:, 0].unique().tolist()])
        source = target = Sites.from_indices(self.indices, batch_size, [int(size) for size in self.spatial_shape])
        kernel, stride, padding, dilation = map(tuple, (self.ksize, self.stride, self.padding, self.dilation))
        candidates = [Geometry("submanifold", kernel, (), (), dilation)]
        if not self.is_subm:
            target = Sites.from_indices(self.out_indices, batch_size, [int(size) for size in self.out_spatial_shape])
            candidates = [Geometry("strided", kernel, stride, padding, dilation)]
            transposed = Geometry("transposed", kernel, stride, padding, dilation, (0,) * len(kernel))
            sizes = zip(target.shape, infer_output_shape(source.shape, transposed), strict=True)
            output_padding = tuple(actual - unpadded for actual, unpadded in sizes)
            if min(output_padding) >= 0:
                candidates.append(transposed._replace(output_padding=output_padding))
        for geometry in candidates:
            if infer_output_shape(source.shape, geometry) == target.shape:
                entry = IndiceData(source, target, geometry, self.algo, stride, padding)
                if torch.equal(entry.pair_fwd, self._get_forward_table()):
                    return entry
        raise ValueError(
            f"indice_dict: expected an entry with the pairs of ksize {self.ksize}, stride {self.stride}, padding "
            f"{self.padding} and dilation {self.dilation}, got other pairs; pass custom pairs to functional.indice_conv"
        )

    source: Sites = _define_attribute(lambda self: self.convert_for_layers().source)
    target: Sites = _define_attribute(lambda self: self.convert_for_layers().target)
    geometry: Geometry = _define_attribute(lambda self: self.convert_for_layers().geometry)


class NativeIndiceData(_Entry):
    """spconv's `IndiceData`: `[2, taps, rows]` pair lists."""

    def __init__(
        self,
        out_indices: Tensor,
        indices: Tensor,
        indice_pairs: Tensor,
        indice_pair_num: Tensor,
        spatial_shape: list[int],
        out_spatial_shape: list[int],
        is_subm: bool,
        algo: ConvAlgo,
        ksize: list[int],
        stride: list[int],
        dilation: list[int],
        padding: list[int],
        voxel_num: Any = None,
    ) -> None:
        self.out_indices, self.indices = out_indices, indices
        self.indice_pairs, self.indice_pair_num = indice_pairs, indice_pair_num
        self.spatial_shape, self.out_spatial_shape = spatial_shape, out_spatial_shape
        self.is_subm, self.algo, self.voxel_num = is_subm, algo, voxel_num
        self.ksize, self.stride, self.dilation, self.padding = ksize, stride, dilation, padding

    def _get_forward_table(self) -> Tensor:
        return build_table(self.indice_pairs[1], self.indice_pairs[0], len(self.out_indices))


class ImplicitGemmIndiceData(_Entry):
    """spconv's `ImplicitGemmIndiceData`: `[taps, rows]` tables and their tap masks."""

    def __init__(
        self,
        out_indices: Tensor,
        indices: Tensor,
        pair_fwd: Tensor,
        pair_bwd: Tensor,
        pair_mask_fwd_splits: list[Tensor],
        pair_mask_bwd_splits: list[Tensor],
        mask_argsort_fwd_splits: list[Tensor],
        mask_argsort_bwd_splits: list[Tensor],
        masks: list[Any],
        spatial_shape: list[int],
        out_spatial_shape: list[int],
        is_subm: bool,
        algo: ConvAlgo,
        ksize: list[int],
        stride: list[int],
        dilation: list[int],
        padding: list[int],
        in_voxel_num: Any = None,
        out_voxel_num: Any = None,
    ) -> None:
        self.out_indices, self.indices = out_indices, indices
        self.pair_fwd, self.pair_bwd, self.masks = pair_fwd, pair_bwd, masks
        self.pair_mask_fwd_splits, self.pair_mask_bwd_splits = pair_mask_fwd_splits, pair_mask_bwd_splits
        self.mask_argsort_fwd_splits, self.mask_argsort_bwd_splits = mask_argsort_fwd_splits, mask_argsort_bwd_splits
        self.spatial_shape, self.out_spatial_shape = spatial_shape, out_spatial_shape
        self.is_subm, self.algo, self.in_voxel_num, self.out_voxel_num = is_subm, algo, in_voxel_num, out_voxel_num
        self.ksize, self.stride, self.dilation, self.padding = ksize, stride, dilation, padding

    def _get_forward_table(self) -> Tensor:
        return self.pair_fwd


class IndiceData(NativeIndiceData, ImplicitGemmIndiceData):
    """The sites that the first layer with an `indice_key` connected, with the attributes of both of spconv's classes.

    Pairs, tables and masks are computed on first access. `stride` and `padding` are those of a submanifold layer, whose
    `geometry` omits them.
    """

    voxel_num = in_voxel_num = out_voxel_num = None
    # These shadow the base class's properties, so that instances can store them.
    source: Sites = cast(Sites, None)
    target: Sites = cast(Sites, None)
    geometry: Geometry = cast(Geometry, None)

    def __init__(
        self,
        source: Sites,
        target: Sites,
        geometry: Geometry,
        algo: ConvAlgo = ConvAlgo.MaskImplicitGemm,
        stride: Sequence[int] = (),
        padding: Sequence[int] = (),
    ) -> None:
        self.source = source
        self.target = target
        self.geometry = geometry
        self._settings = (algo, stride, padding)

    def __reduce__(self) -> tuple[Any, ...]:
        return IndiceData, (self.source, self.target, self.geometry, *self._settings)

    def _get_or_compute(self, name: str, compute: Callable[[], Result]) -> Result:
        """Caches a result for each CUDA stream, except during graph capture, when the kernels do not run."""
        coordinates = self.source.parts[2]
        if is_compiling() or (coordinates.is_cuda and torch.cuda.is_current_stream_capturing()):
            return compute()
        key = (name, torch.cuda.current_stream(coordinates.device) if coordinates.is_cuda else None)
        cache = vars(self).setdefault("_cache", {})
        if key not in cache:
            with torch.inference_mode(False):
                computed = compute()
            self.target.publish([leaf for leaf in tree_flatten(computed)[0] if isinstance(leaf, Tensor)])
            cache[key] = computed
        result: Result = cache[key]
        return result

    def _compute_pairs(self) -> tuple[Tensor, Tensor]:
        pairs, counts = torch.ops.sparsevox.indice_pairs(self.source.parts, self.target.parts, *self.geometry)
        if self.is_subm:  # spconv counts only the taps before the centre
            counts[len(counts) // 2 :] = 0
        return pairs, counts

    def _get_pairs(self) -> tuple[Tensor, Tensor]:
        return self._get_or_compute("pairs", self._compute_pairs)

    def _get_tables(self) -> PairTables:
        settings = (self.source.row_count, self.target.row_count, self.is_subm, self.algo)
        return self._get_or_compute("tables", lambda: build_pair_tables(self._compute_pairs()[0], *settings))

    indices = _define_attribute(lambda self: self.source.get_indices())
    out_indices = _define_attribute(lambda self: self.target.get_indices())
    spatial_shape = _define_attribute(lambda self: list(self.source.shape))
    out_spatial_shape = _define_attribute(lambda self: list(self.target.shape))
    is_subm = _define_attribute(lambda self: self.geometry.kind == "submanifold")
    algo = _define_attribute(lambda self: self._settings[0])
    ksize = _define_attribute(lambda self: list(self.geometry.kernel))
    stride = _define_attribute(lambda self: list(self.geometry.stride or self._settings[1] or [1] * len(self.ksize)))
    padding = _define_attribute(lambda self: list(self.geometry.padding or self._settings[2] or [0] * len(self.ksize)))
    dilation = _define_attribute(lambda self: list(self.geometry.dilation))
    indice_pairs = _define_attribute(lambda self: self._get_pairs()[0])
    indice_pair_num = _define_attribute(lambda self: self._get_pairs()[1])
    pair_fwd = _define_attribute(lambda self: self._get_tables().pair_fwd)
    pair_bwd = _define_attribute(lambda self: self._get_tables().pair_bwd)
    pair_mask_fwd_splits = _define_attribute(lambda self: self._get_tables().pair_mask_fwd_splits)
    pair_mask_bwd_splits = _define_attribute(lambda self: self._get_tables().pair_mask_bwd_splits)
    mask_argsort_fwd_splits = _define_attribute(lambda self: self._get_tables().mask_argsort_fwd_splits)
    mask_argsort_bwd_splits = _define_attribute(lambda self: self._get_tables().mask_argsort_bwd_splits)
    masks = _define_attribute(lambda self: self._get_tables().masks)


def retarget_indice_dict(entries: dict[str, IndiceData], sites: Sites) -> dict[str, IndiceData]:
    """Returns the `indice_dict` of a tensor whose rows have been replaced by `sites`, on the same grid."""
    return {
        key: IndiceData(entry.source, sites, entry.geometry, entry.algo) if entry.target.shape == sites.shape else entry
        for key, entry in entries.items()
        if not (entry.is_subm and entry.target.shape == sites.shape)
    }
