"""Sites with signed coordinates and a tensor stride, and the kernel maps between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from operator import add, floordiv, mul
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import _native
from .._torch.dispatch import pool
from .._torch.geometry import Geometry
from .._torch.sites import KernelMap, Sites
from .._torch.traced import TracedTensor
from .planning import (
    Integers,
    Lattice,
    Limits,
    Window,
    connect_lattices,
    derive_lattice,
    enclose_cells,
    unite_lattices,
)
from .tracing import create_row_indices, get_trace_state, guard_value, pass_to_engine

_ops = torch.ops.sparsevox
# Six layers with a stride of 2 can follow before the sites must move to another origin.
_ALIGNMENT = 64
# A trace is valid for all frames that have its lattice, so that is much coarser.
_TRACE_ALIGNMENT = 2048
_serial_numbers = itertools.count()
# From an axis and the input's first and last cell on it, to the output's. They are integers, or tensors in a trace.
LimitFunction = Callable[[int, Any, Any], tuple[Any, Any]]


@lru_cache(256)
def _get_cached_vector(values: tuple[Any, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.int32, device=device)


def get_vector(values: tuple[Any, ...], like: Tensor) -> Tensor:
    """Returns `values` as an int32 tensor on the device of `like`. It must not be modified."""
    if type(like) is Tensor and like.is_cpu:
        return torch.tensor(values, dtype=torch.int32, device="cpu")
    # A cached tensor could be evicted while another stream reads it.
    vector = _get_cached_vector(values, like.device)
    if type(like) is Tensor:
        vector.record_stream(torch.cuda.current_stream(like.device))
    return vector


def transform_positions(indices: Tensor, scale: Sequence[int], offset: Sequence[int]) -> Tensor:
    """Returns `indices * scale + offset` on the spatial columns. It may return `indices` itself."""
    if any(factor != 1 for factor in scale):
        indices = indices * get_vector((1, *scale), indices)
    return indices + get_vector((0, *offset), indices) if any(offset) else indices


def divide_positions(indices: Tensor, divisor: Integers) -> Tensor:
    """Divides the spatial columns, and rounds down."""
    return indices if all(each == 1 for each in divisor) else indices // get_vector((1, *divisor), indices)


def _read_bounds(cells: Tensor) -> list[list[Any]]:
    """Returns the minimum and the maximum of each column. A trace includes a row of zeros, and so needs no branch."""
    if (native_bounds := _native.Sites.compute_bounds(cells)) is not None:
        return native_bounds
    if isinstance(cells, TracedTensor) or not cells.shape[0]:
        cells = functional.pad(cells, (0, 0, 0, 1))
    bounds = torch.cat(torch.aminmax(cells, dim=0)).tolist()
    return [bounds[: len(bounds) // 2], bounds[len(bounds) // 2 :]]


def _find_traced_lattice(cells: Tensor, spacing: Integers, state: dict[str, Any]) -> tuple[Lattice, int]:
    """Returns a lattice and a batch size. For cells that depend on features, those of the first coordinates."""
    try:
        first, last = _read_bounds(cells)
    except NotImplementedError:
        if "lattice" not in state:
            raise
        root, batch_size = state["lattice"]
        first = [origin * unit // step for origin, unit, step in zip(root.origin, root.spacing, spacing, strict=True)]
        last = [((origin + size) * unit - 1) // step for origin, size, unit, step in zip(*root, spacing, strict=True)]
        return enclose_cells(first, last, spacing, 1), batch_size
    state.setdefault("input_cells", cells)
    first, last, batch_size = first[1:], last[1:], int(last[0]) + 1
    first, last = (
        [guard_value(cell // _TRACE_ALIGNMENT) * _TRACE_ALIGNMENT for cell in bound] for bound in (first, last)
    )
    lattice = enclose_cells(first, last, spacing, _TRACE_ALIGNMENT)
    return lattice, max(batch_size, state.setdefault("lattice", (lattice, batch_size))[1])


class Level:
    """The sites of a sparse tensor. The lattice's spacing divides the tensor stride `stride`, and usually equals it.

    A *cell* is a batch index followed by coordinates in units of `stride`. A level caches the maps to coarser levels,
    and refers to no finer one, so no reference cycle retains GPU memory.
    """

    __slots__ = ("_bounds", "_downsampled", "_maps", "_moved_sites", "_serial_number", "lattice", "sites", "stride")

    def __init__(self, sites: Sites, lattice: Lattice, stride: Integers) -> None:
        self.sites, self.lattice, self.stride = sites, lattice, stride
        self._serial_number = next(_serial_numbers)
        self._maps: dict[Any, KernelMap] = {}
        self._downsampled: dict[Integers, Level] = {}
        self._moved_sites: dict[tuple[Lattice, int], Sites] = {}
        self._bounds: list[list[int]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Level, (self.sites, self.lattice, self.stride)

    @staticmethod
    def from_cells(cells: Tensor, stride: Integers, spacing: Integers | None = None) -> Level:
        """Indexes int32 `[N, 1 + D]` cells, in units of `spacing` if that is given. Rows may repeat."""
        spacing, bounds = spacing or stride, None
        if (state := get_trace_state(cells)) is not None:
            cells = pass_to_engine(cells) if "lattice" in state else cells
            lattice, batch_size = _find_traced_lattice(cells, spacing, state)
        else:
            first, last = _read_bounds(cells)
            if first[0] < 0:
                raise ValueError(f"coordinates: expected batch indices of at least 0, got {first[0]}")
            bounds, batch_size = [first[1:], last[1:]], last[0] + 1
            lattice = enclose_cells(first[1:], last[1:], spacing, _ALIGNMENT)
        positions = transform_positions(cells, (), [-cell for cell in lattice.origin])
        level = Level(Sites.from_indices(positions, batch_size, list(lattice.shape)), lattice, stride)
        level._bounds = bounds
        return level

    @staticmethod
    def from_coordinates(coordinates: Tensor, stride: Integers) -> Level:
        """Indexes int32 `[N, 1 + D]` coordinates, which need not be multiples of `stride`."""
        cells = divide_positions(coordinates, stride)
        try:
            is_exact = cells is coordinates or not guard_value(
                (transform_positions(cells, stride, ()) != coordinates).any().int().item()
            )
        except NotImplementedError:  # a trace cannot read coordinates that depend on features
            is_exact = False
        return (
            Level.from_cells(cells, stride) if is_exact else Level.from_cells(coordinates, stride, (1,) * len(stride))
        )

    @staticmethod
    def from_union(levels: Sequence[Level]) -> tuple[Level, list[Tensor]]:
        """Returns the distinct sites in coordinate order, and for each of `levels` its row at each of them, or -1."""
        lattice = reduce(unite_lattices, (level.lattice for level in levels))
        batch_size = max(level.sites.batch_size for level in levels)
        site_sets = [level._get_sites_on(lattice, batch_size) for level in levels]
        union = Sites.from_union(site_sets)
        return Level(union, lattice, levels[0].stride), [_ops.rows_of(sites.parts, union.parts) for sites in site_sets]

    def is_traced(self) -> bool:
        return self.sites.native is None and isinstance(self.sites.parts[2], TracedTensor)

    def get_positions(self) -> Tensor:
        """Returns a new tensor of each row's batch index and position on the lattice."""
        positions: Tensor = _ops.site_indices.default(self.sites.parts)
        return positions

    def get_batch_indices(self) -> Tensor:
        return self.get_positions()[:, 0]

    def get_cells(self) -> Tensor:
        """Returns a new tensor of each row's batch index and coordinates, in units of the lattice's spacing."""
        return transform_positions(self.get_positions(), (), self.lattice.origin)

    def get_coordinates(self) -> Tensor:
        """Returns a new tensor of each row's batch index and coordinates."""
        origin, _, spacing = self.lattice
        return transform_positions(self.get_positions(), spacing, list(map(mul, origin, spacing)))

    def _get_sites_on(self, lattice: Lattice, batch_size: int) -> Sites:
        """Returns the same rows on `lattice`, which has all cells of this level's."""
        if lattice == self.lattice and batch_size == self.sites.batch_size:
            return self.sites
        if (lattice, batch_size) not in self._moved_sites:
            scale = list(map(floordiv, self.lattice.spacing, lattice.spacing))
            offset = [
                old * factor - new for old, factor, new in zip(self.lattice.origin, scale, lattice.origin, strict=True)
            ]
            positions = transform_positions(self.get_positions(), scale, offset)
            self._moved_sites[lattice, batch_size] = Sites.from_indices(positions, batch_size, list(lattice.shape))
        return self._moved_sites[lattice, batch_size]

    def get_map(self, coarse: Level, window: Window, is_transposed: bool, row_bytes: int) -> KernelMap:
        """Returns the map to `coarse`, or if `is_transposed` from it. `coarse` may be this level."""
        key = coarse._serial_number, window, is_transposed
        kernel_map = self._maps.get(key)
        if kernel_map is None or not kernel_map.try_acquire():
            kernel_map = self._maps[key] = self._build_map(coarse, window, is_transposed, row_bytes)
        return kernel_map

    def _build_map(self, coarse: Level, window: Window, is_transposed: bool, row_bytes: int) -> KernelMap:
        if coarse is self and not is_transposed and window.is_centered():
            dilation = tuple(map(mul, window.dilation, map(floordiv, self.stride, self.lattice.spacing)))
            return self.sites.get_kernel_map(Geometry("submanifold", window.kernel, (), (), dilation), row_bytes)
        source, target, geometry = self._connect(coarse, window, is_transposed)
        return source.build_map_to(target, geometry, is_transposed, row_bytes)

    def list_pairs(self, coarse: Level, window: Window, is_transposed: bool) -> tuple[Tensor, list[int]]:
        """Returns the `[2, taps, rows]` input and output rows of `get_map`, and each tap's number of pairs."""
        source, target, geometry = self._connect(coarse, window, is_transposed)
        pairs, counts = _ops.indice_pairs(source.parts, target.parts, *geometry, is_transposed)
        return pairs, counts.tolist()

    def _connect(self, coarse: Level, window: Window, is_transposed: bool) -> tuple[Sites, Sites, Geometry]:
        """Returns a layer's input sites, its output sites, and the geometry from this level to `coarse`."""
        fine_lattice, coarse_lattice, geometry = connect_lattices(self.lattice, coarse.lattice, window, self.stride)
        batch_size = max(self.sites.batch_size, coarse.sites.batch_size)
        source, target = self._get_sites_on(fine_lattice, batch_size), coarse._get_sites_on(coarse_lattice, batch_size)
        return (target, source, geometry) if is_transposed else (source, target, geometry)

    def _derive(self, method: str, stride: Integers, window: Window, limits: Limits | None, row_bytes: int) -> Level:
        """Builds the output sites of a layer, and caches its map."""
        is_transposed = method == "upsample"
        fine_stride = stride if is_transposed else self.stride
        fine, coarse, geometry = derive_lattice(method, self.lattice, stride, window, fine_stride, limits)
        input_lattice, output_lattice = (coarse, fine) if is_transposed else (fine, coarse)
        sites = self._get_sites_on(input_lattice, self.sites.batch_size)
        kernel_map = sites.get_kernel_map(geometry, row_bytes)
        assert kernel_map.target is not None
        output = Level(kernel_map.target, output_lattice, stride)
        fine_level, coarse_level = (output, self) if is_transposed else (self, output)
        fine_level._maps[coarse_level._serial_number, window, is_transposed] = kernel_map
        if self.is_traced():
            # A graph refers to sites by a node that has them. An engine computes no features for this one.
            pool(self.get_positions()[:, :1].float(), kernel_map, "max")
        return output

    def downsample(self, stride: Integers, window: Window, row_bytes: int) -> Level:
        """Returns the coordinates rounded down to multiples of `stride`. The map of `window` is built with them."""
        if stride not in self._downsampled:
            self._downsampled[stride] = self._derive("downsample", stride, window, None, row_bytes)
        return self._downsampled[stride]

    def upsample(self, stride: Integers, window: Window, row_bytes: int, limits: Limits | None = None) -> Level:
        """Returns each sum of a coordinate and an offset of `window`, at the smaller tensor stride `stride`."""
        return self._derive("upsample", stride, window, limits, row_bytes)

    def _get_bounds(self) -> list[list[int]]:
        """Returns the first and the last cell on each axis, in units of the lattice's spacing."""
        if self._bounds is None:
            native = self.sites.acquire_native()
            bounds = (native and native.compute_own_bounds()) or _read_bounds(self.get_positions())
            self._bounds = [list(map(add, bound[1:], self.lattice.origin)) for bound in bounds]
        return self._bounds

    def expand(
        self, stride: Integers, window: Window, row_bytes: int, limits: Limits | LimitFunction | None = None
    ) -> Level:
        """Returns the multiples of `stride` whose `window` has a site, within the cells that `limits` allows."""
        if not callable(limits):
            return self._derive("expand", stride, window, limits, row_bytes)
        if not self.is_traced():
            scale = map(floordiv, self.stride, self.lattice.spacing)
            axes = enumerate(zip(*self._get_bounds(), scale, strict=True))
            exact_limits = tuple(limits(axis, first // factor, last // factor) for axis, (first, last, factor) in axes)
            return self._derive("expand", stride, window, exact_limits, row_bytes)
        output = self._derive("expand", stride, window, None, row_bytes)
        # A graph reduces rows as floats.
        input_cells = divide_positions(self.get_coordinates(), self.stride)[:, 1:].double()
        first_cells, last_cells = input_cells.amin(0).long(), input_cells.amax(0).long()
        cells, masks = output.get_cells().long(), []
        for axis in range(len(stride)):
            first, last = limits(axis, first_cells[axis], last_cells[axis])
            masks.append((cells[:, 1 + axis] >= first) & (cells[:, 1 + axis] <= last))
        return output.prune(reduce(torch.logical_and, masks))

    def prune(self, mask: Tensor) -> Level:
        """Returns the rows where `mask` is true, in order."""
        sites = Sites.from_indices(self.get_positions()[mask], self.sites.batch_size, self.sites.shape)
        return Level(sites, self.lattice, self.stride)

    def find_first_rows(self) -> Tensor:
        """Returns whether each row is the first at its site."""
        mask: Tensor = _ops.rows_of(self.sites.parts, self.sites.parts) == create_row_indices(self.sites)
        return mask

    def remove_duplicates(self) -> tuple[Level, Tensor, Tensor] | None:
        """Returns the first row at each site, the index of each such row, and for every row its site's index.

        Returns None if the rows are known to be distinct.
        """
        sites = self.sites
        if sites.native is not None and not sites.native.has_duplicates():
            return None
        distinct = self.prune(self.find_first_rows())
        parts = distinct.sites.parts
        return distinct, _ops.rows_of(sites.parts, parts), _ops.rows_of(parts, sites.parts)

    def find_rows(self, cells: Tensor) -> Tensor:
        """Returns the int32 index of the first row at each of the int32 `cells`, or -1."""
        sites, scale = self.sites, list(map(floordiv, self.stride, self.lattice.spacing))
        positions = transform_positions(pass_to_engine(cells), scale, [-cell for cell in self.lattice.origin])
        # The batch index has no upper limit in a trace, whose model file accepts other batch sizes.
        last_sample = torch.iinfo(torch.int32).max if self.is_traced() else sites.batch_size - 1
        last_position = get_vector((last_sample, *(size - 1 for size in sites.shape)), positions)
        clamped = torch.minimum(positions.clamp(min=0), last_position)
        rows = _ops.rows_of(sites.parts, Sites.from_indices(clamped, sites.batch_size, sites.shape).parts)
        return torch.where((clamped == positions).all(1), rows, -1)

    def find_neighbors(self, cells: Tensor, offsets: Sequence[Sequence[int]]) -> Tensor:
        """Returns `[N, len(offsets)]`: `find_rows` of `cells` plus each offset."""
        if isinstance(cells, TracedTensor):  # a graph cannot reshape its rows
            cells = pass_to_engine(cells)
            return torch.stack([self.find_rows(transform_positions(cells, (), offset)) for offset in offsets], 1)
        neighbors = cells[:, None] + get_vector(tuple((0, *offset) for offset in offsets), cells)
        return self.find_rows(neighbors.flatten(0, 1)).view(-1, len(offsets))
