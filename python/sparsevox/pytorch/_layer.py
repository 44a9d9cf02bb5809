"""The base of convolutions and pools: their geometry, and the kernel map lookup by `indice_key`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._tensor.indice_data import IndiceData, retarget_indice_dict
from .._torch import precompile
from .._torch.geometry import Geometry, infer_output_shape
from .._torch.sites import KernelMap, Sites
from ..dropin.core import ConvAlgo
from .core import SparseConvTensor, expand_nd
from .modules import SparseModule

_VOXEL_COUNT_BUFFER = "max_num_voxels_during_training"
MapLookup = tuple[KernelMap, Sites, dict[str, IndiceData]]


class KernelMapLayer(SparseModule):
    """A layer that reads its input through a kernel map."""

    transposed = False
    inverse = False
    output_padding: list[int]

    def __init__(
        self,
        ndim: int,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        subm: bool,
        indice_key: str | None,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        super().__init__(name)
        self.ndim = ndim
        self.kernel_size = expand_nd(ndim, kernel_size, "kernel_size")
        self.stride = expand_nd(ndim, stride, "stride")
        self.padding = expand_nd(ndim, padding, "padding")
        self.dilation = expand_nd(ndim, dilation, "dilation")
        self.subm = subm
        self.indice_key = indice_key
        self.algo = ConvAlgo.MaskImplicitGemm if algo is None else algo
        self.record_voxel_count = record_voxel_count
        if record_voxel_count and not subm:
            self.register_buffer(_VOXEL_COUNT_BUFFER, torch.zeros(1, dtype=torch.int32))

    def get_max_num_voxels(self) -> Tensor | None:
        """Returns the maximum output row count so far, if `record_voxel_count` is set."""
        return self._buffers.get(_VOXEL_COUNT_BUFFER)

    def _convert_state_dict(self, state_dict: dict[str, Any], prefix: str) -> None:
        if _VOXEL_COUNT_BUFFER in self._buffers:
            state_dict.setdefault(prefix + _VOXEL_COUNT_BUFFER, self._buffers[_VOXEL_COUNT_BUFFER])

    def _get_geometry(self) -> Geometry:
        kernel, dilation = tuple(self.kernel_size), tuple(self.dilation)
        if self.subm:
            return Geometry("submanifold", kernel, (), (), dilation)
        kind, output_padding = ("transposed", tuple(self.output_padding)) if self.transposed else ("strided", ())
        return Geometry(kind, kernel, tuple(self.stride), tuple(self.padding), dilation, output_padding)

    def _get_kernel_map(self, x: SparseConvTensor) -> MapLookup:
        """Returns the kernel map for `x`, the output's sites and the output's `indice_dict`."""
        key, entries = self.indice_key, x.indice_dict
        entry = None if key is None else entries.get(key)
        if self.inverse:
            return self._get_inverse_map(x, entry)
        if entry is not None:
            geometry = entry.geometry
            is_shared = self.subm and geometry.kind == "submanifold"
            if not is_shared or geometry.kernel != tuple(self.kernel_size) or geometry.dilation != tuple(self.dilation):
                rule = "only submanifold layers of one kernel and dilation can share a key"
                raise ValueError(
                    f"indice_key {key!r}: {rule}, but it has {geometry} and this is {self._get_geometry()}"
                )
            sites = self._get_matching_sites(x, entry.source)
            return sites.get_kernel_map(geometry), sites, entries

        geometry = self._get_geometry()
        if self.subm and not all(size % 2 for size in geometry.kernel):
            raise ValueError(f"kernel_size: expected odd sizes in a submanifold layer, got {self.kernel_size}")
        if not is_compiling() and precompile.has_pending_layers and type(x._features) is Tensor and x._features.is_cuda:
            precompile.compile_pending_layers(x._features)
        sites = x._get_sites()
        kernel_map = sites.get_kernel_map(geometry, self._get_row_bytes(x))
        target = kernel_map.get_output_sites(sites)
        if key is not None:
            entries = {**entries, key: IndiceData(sites, target, geometry, self.algo, self.stride, self.padding)}
        if self.record_voxel_count and (count := self.get_max_num_voxels()) is not None:
            count.clamp_(min=target.row_count)
        return kernel_map, target, entries

    def _get_map_to_target(self, x: SparseConvTensor, onto: SparseConvTensor | Tensor) -> MapLookup:
        """Like `_get_kernel_map`, with `onto` as the output sites."""
        key, sites = self.indice_key, x._get_sites()
        forward_entry = self._get_forward_entry(x.find_indice_pair(key), x) if self.inverse else None
        geometry = forward_entry.geometry if forward_entry else self._get_geometry()
        if isinstance(onto, SparseConvTensor):
            target = onto._get_sites()
        else:
            target = Sites.from_indices(
                onto,
                sites.batch_size,
                forward_entry.source.shape if forward_entry else infer_output_shape(sites.shape, geometry),
            )
        parts = torch.ops.sparsevox.kernel_map(
            sites.parts, target.parts, *geometry, self.inverse, self._get_row_bytes(x)
        )
        entries = retarget_indice_dict(x.indice_dict, target)
        if key is not None and not self.subm and not self.inverse:
            entries[key] = IndiceData(sites, target, geometry, self.algo, self.stride, self.padding)
        return KernelMap(parts), target, entries

    def _get_forward_entry(self, entry: IndiceData | None, x: SparseConvTensor) -> IndiceData:
        """Returns `entry`, which must belong to a layer that this one can invert."""
        key = self.indice_key
        if entry is None:
            raise ValueError(f"indice_key: expected an earlier layer's, one of {list(x.indice_dict)}, got {key!r}")
        if entry.is_subm or entry.ksize != list(self.kernel_size):
            expected = f"a strided layer with kernel {self.kernel_size}"
            raise ValueError(f"indice_key {key!r}: expected {expected}, got {entry.geometry}")
        return entry

    def _get_inverse_map(self, x: SparseConvTensor, entry: IndiceData | None) -> MapLookup:
        entry = self._get_forward_entry(entry, x)
        kernel_map = entry.source.get_inverse_map(
            entry.geometry, self._get_matching_sites(x, entry.target), self._get_row_bytes(x)
        )
        return kernel_map, entry.source, x.indice_dict

    def _get_row_bytes(self, x: SparseConvTensor) -> int:
        """Returns the row size that a new map is tuned for. A pool costs as little as the smallest convolution."""
        return 0

    def _get_matching_sites(self, x: SparseConvTensor, stored: Sites) -> Sites:
        """Returns the sites of `x`, which must have the row count and spatial shape of `stored`."""
        sites = x._get_sites(stored)
        if sites is not stored and (
            sites.shape != stored.shape or not (is_compiling() or sites.row_count == stored.row_count)
        ):
            expected, actual = (f"{each.row_count} rows on a grid of {each.shape}" for each in (stored, sites))
            raise ValueError(f"indice_key {self.indice_key!r}: expected {expected}, as when first used, got {actual}")
        return sites

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "indice_key")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
