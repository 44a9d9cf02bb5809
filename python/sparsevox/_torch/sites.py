"""Validated coordinates, and the kernel maps that are cached on them.

Each has `parts`, the list that the operators take. Unless it was created in a trace or under a mode, it also has a
`native` object over the same memory, which is faster to call. A map that a native call built creates its list on
first use.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _native
from .compat import assert_async, get_version
from .exposure import exposed_tensors, is_exclusive, mark_exposed
from .geometry import Geometry, infer_output_shape
from .stream_ordered import StreamOrdered, has_data, is_usable, record_fence
from .torch_compile import reject_torchscript

_ops = torch.ops.sparsevox


def _get_indices_version(indices: Tensor) -> int:
    """An inference tensor has no version counter, so only a comparison of its values detects a write."""
    return 0 if indices.is_inference() else get_version(indices)


class KernelMap(StreamOrdered):
    """A layer's neighbor table. It refers only to its output sites, so no reference cycle retains GPU memory."""

    __slots__ = ("_backward", "_is_target_used", "_native_backward", "inverse", "is_traced", "target")
    native: _native.KernelMap | None

    def __init__(
        self, parts: list[Tensor], native: _native.KernelMap | None = None, fence: _native.Fence | None = None
    ) -> None:
        self.is_traced = native is None and is_compiling()
        if native is None and not self.is_traced:
            native, fence = _native.KernelMap.from_parts(parts), record_fence(parts[2])
        StreamOrdered.__init__(self, parts, native, fence)
        self.target: Sites | None = None
        self._is_target_used = False
        self.inverse: KernelMap | None = None
        self._backward: StreamOrdered | None = None
        self._native_backward: StreamOrdered | None = None

    def get_output_sites(self, input_sites: Sites) -> Sites:
        """Returns the sites for one call's output. Unless those are the input's, no other call shares its `indices`."""
        target = self.target
        if target is None:
            return input_sites
        if not self._is_target_used:
            self._is_target_used = True
            return target
        sites = Sites(target._parts, target.batch_size, target.shape, target.native, target.fence)
        sites.maps = target.maps
        return sites

    def try_acquire(self) -> bool:
        """Acquires a cached map for the current stream. False means that the caller must build it again."""
        if is_compiling():
            return self.is_traced
        fence = self.fence
        if fence is None:
            return not self.is_traced
        if fence.get_other_stream() is None:
            return True
        if is_usable(fence):
            self.acquire()
            return True
        return False

    def get_backward_parts(self) -> list[Tensor]:
        """The parts of the backward map, which is built on first use and shared by every layer that has this map."""
        if self._backward is None:
            parts = _ops.backward_map.default(self.parts)
            self._backward = StreamOrdered(parts, None, None if is_compiling() else record_fence(parts[2]))
        return self._backward.parts

    def get_native_backward(self) -> _native.BackwardMap | None:
        """Like `get_backward_parts`, for native calls. `None` means that the caller must use the operators."""
        cached = self._native_backward
        if cached is None:
            self.acquire()
            native = self.native.build_backward() if self.native else None
            if native:
                self._native_backward = StreamOrdered([], native, self.fence and self.fence.record_next())
            return native
        if cached.fence is not None and cached.fence.get_other_stream() is not None:
            cached.acquire()
        return cached.native  # type: ignore[no-any-return]


class Sites(StreamOrdered):
    """The library's own copy of a set of coordinates, which no write to an `indices` tensor can reach."""

    __slots__ = (
        "_copy_fence",
        "batch_size",
        "is_shared",
        "is_traced",
        "maps",
        "row_count",
        "shape",
        "user_indices",
        "version",
    )
    native: _native.Sites | None

    def __init__(
        self,
        parts: list[Tensor],
        batch_size: int,
        shape: list[int],
        native: _native.Sites | None = None,
        fence: _native.Fence | None = None,
    ) -> None:
        self.is_traced = is_compiling()
        if self.is_traced:
            native = fence = None
        else:
            native, fence = native or _native.Sites.from_parts(parts), fence or record_fence(parts[2])
        StreamOrdered.__init__(self, parts, native, fence)
        self.row_count = parts[1].shape[0]
        self.batch_size = batch_size
        self.shape = shape
        self.maps: dict[Geometry, KernelMap] = {}
        # The tensor that users see as `indices`, and its version when it held these coordinates.
        self.user_indices: Tensor | None = None
        self.version: int | None = None
        # Whether `user_indices` is the caller's tensor, which the caller may write without reading `indices`.
        self.is_shared = False
        # It follows the copy into `user_indices`, if a capture recorded that.
        self._copy_fence: _native.Fence | None = None

    @staticmethod
    def from_indices(
        indices: Tensor, batch_size: int, shape: list[int], strict: bool = False, is_shared: bool = True
    ) -> Sites:
        reject_torchscript()
        built = None if is_compiling() else _native.Sites.build(indices, batch_size, shape, strict)
        parts, native = built or (_ops.sites.default(indices, batch_size, shape, strict), None)
        sites = Sites(parts, batch_size, list(shape), native)
        if not sites.is_traced:
            sites.user_indices, sites.version, sites.is_shared = indices, _get_indices_version(indices), is_shared
            if sites.fence is None:  # on the CPU a comparison needs no synchronization, so any alias is followed
                mark_exposed(indices)
        return sites

    @staticmethod
    def from_union(sets: Sequence[Sites]) -> Sites:
        return Sites(
            _ops.union_sites([part for sites in sets for part in sites.parts]), sets[0].batch_size, sets[0].shape
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Sites.from_indices, (_ops.site_indices.default(self.parts), self.batch_size, self.shape)

    def acquire(self) -> None:
        # Traced sites are ordered before the features that came with them, but their stream is unknown.
        if self.is_traced and (fence := record_fence(self._parts[2])):
            self._acquire_after(fence)
        StreamOrdered.acquire(self)

    def copy_for_trace(self) -> Sites:
        """A copy for torch.compile to add maps to. Those have no fence, so other calls must not find them."""
        sites = Sites(self._parts, self.batch_size, self.shape)
        sites.maps = dict(self.maps)
        return sites

    def get_indices(self) -> Tensor:
        """The tensor that users see. Most layers' outputs never need it, so it is created on demand."""
        if is_compiling():
            if self.user_indices is None:
                self.user_indices = _ops.site_indices.default(self.parts)
            return self.user_indices
        indices = self._get_user_indices()
        if indices is None:
            with torch.inference_mode(False):
                indices = _ops.site_indices.default(self.parts)
            self.version, self._copy_fence = get_version(indices), self.publish([indices])
            self.user_indices = indices
        mark_exposed(indices)
        return indices

    def _get_user_indices(self) -> Tensor | None:
        """`user_indices`, unless it is a copy that only the graph of another capture writes."""
        indices = self.user_indices
        if self._copy_fence is None or indices is None or get_version(indices) != self.version:
            return indices
        return indices if is_usable(self._copy_fence) else None

    def is_valid_for(self, indices: Tensor | None, batch_size: int, shape: list[int], reuses_key: bool) -> bool:
        """Whether these are the sites of a sparse tensor. An `indices` of `None` means `user_indices`.

        In spconv a layer that `reuses_key` ignores the indices, so `is_shared` alone causes no comparison for it.
        """
        if (
            batch_size != self.batch_size
            or shape != self.shape
            or (indices is not None and indices is not self.user_indices)
        ):
            return False
        if self.user_indices is None:
            return True
        if is_compiling() or self.version is None or _get_indices_version(self.user_indices) != self.version:
            return False
        may_differ = id(self.user_indices) in exposed_tensors or (self.is_shared and not reuses_key)
        return not may_differ or self._compare_user_indices()

    def _compare_user_indices(self) -> bool:
        indices = self._get_user_indices()
        if indices is None or not has_data(indices):
            return True
        is_equal = self.native.has_coordinates(indices) if self.native else None
        if is_equal is None:
            coordinates = _ops.site_indices.default(self.parts)
            if indices.is_cuda and torch.cuda.is_current_stream_capturing():
                # A capture cannot read the result, so each replay checks it.
                assert_async((indices == coordinates).all(), "indices changed after their maps were built")
                return True
            is_equal = indices.device == coordinates.device and torch.equal(indices, coordinates)
        del indices
        if is_equal and is_exclusive(self, "user_indices"):
            self.is_shared = False
            exposed_tensors.pop(id(self.user_indices), None)
        return is_equal

    def get_kernel_map(self, geometry: Geometry, row_bytes: int = 128) -> KernelMap:
        """Returns the map to the output sites of `geometry`. A new one is tuned for rows of `row_bytes` bytes."""
        kernel_map = self.maps.get(geometry)
        if kernel_map is None or not kernel_map.try_acquire():
            kernel_map = self.maps[geometry] = self._build_map(geometry, row_bytes)
        return kernel_map

    def acquire_native(self) -> _native.Sites | None:
        """Returns `native` for the current stream. `None` means that the caller must use the operators."""
        if is_compiling():
            return None
        if self.fence is not None or self.is_traced:
            self.acquire()
        return self.native

    def _build_map(self, geometry: Geometry, row_bytes: int) -> KernelMap:
        native = self.acquire_native()
        built = native and native.build_map(geometry, row_bytes)
        if built:
            kernel_map = KernelMap([], built[0], self.fence and self.fence.record_next())
            if built[1]:
                (parts, native), shape = built[1]
                kernel_map.target = Sites(parts, self.batch_size, shape, native, kernel_map.fence)
            return kernel_map
        target = None
        if geometry.kind != "submanifold":
            parts = _ops.output_sites.default(self.parts, *geometry)
            target = Sites(parts, self.batch_size, infer_output_shape(self.shape, geometry))
        kernel_map = KernelMap(_ops.kernel_map.default(self.parts, (target or self).parts, *geometry, False, row_bytes))
        kernel_map.target = target
        return kernel_map

    def get_inverse_map(self, geometry: Geometry, output_sites: Sites, row_bytes: int) -> KernelMap:
        """Returns the map to these sites from `output_sites`, which lie on the output grid of `geometry`."""
        forward = self.maps.get(geometry)
        if is_compiling() or not (forward and forward.target and forward.target._parts is output_sites._parts):
            forward = None
        if forward is not None and forward.inverse is not None and forward.inverse.try_acquire():
            return forward.inverse
        inverse = output_sites.build_map_to(self, geometry, True, row_bytes)
        if forward is not None:
            forward.inverse = inverse
        return inverse

    def build_map_to(self, target: Sites, geometry: Geometry, is_inverse: bool, row_bytes: int) -> KernelMap:
        """Returns a new map from these sites to `target`."""
        source, native_target = self.acquire_native(), target.acquire_native()
        built = source and native_target and source.build_map_to(native_target, geometry, is_inverse, row_bytes)
        if built:
            return KernelMap([], built, target.fence and target.fence.record_next())
        return KernelMap(_ops.kernel_map.default(self.parts, target.parts, *geometry, is_inverse, row_bytes))
