"""Coordinate maps, their keys, and the manager that finds the output coordinates of a layer."""

from __future__ import annotations

from functools import cached_property
from math import prod
from operator import mul
from typing import Any

import torch
from torch import Tensor

from .._lattice.level import Level, divide_positions
from .._lattice.planning import Integers, Window
from .._lattice.tracing import get_trace_state, guard_value, require_all_samples
from .._torch.traced import TracedTensor
from .._trace.samples import is_rebuilt, require_rows_in_each_sample
from .common import GPUMemoryAllocatorType, RegionType, SparseTensorOperationMode, expand_integers
from .kernel_generator import KernelGenerator, create_window, list_cross_taps

# A tensor stride and a string.
Key = tuple[Integers, str]
_MAX_BLOCK_VOLUME = 64


class CoordinateMapKey:
    """Identifies a set of coordinates in a manager, by a tensor stride and a string."""

    def __init__(self, tensor_stride: Any, string_id: str | None = None) -> None:
        self._key: Key | None = None
        if string_id is None:  # the first argument is the number of columns
            self._column_count = int(tensor_stride)
        else:
            self.set_key(tensor_stride, string_id)

    def set_key(self, tensor_stride: Any, string_id: str | None = None) -> None:
        stride, string_id = tensor_stride if string_id is None else (tensor_stride, string_id)
        self._key, self._column_count = (tuple(stride), string_id), 1 + len(stride)

    def is_key_set(self) -> bool:
        return self._key is not None

    def get_key(self) -> tuple[list[int], str]:
        if self._key is None:
            raise ValueError("coordinate_map_key: expected a key that is set, got one that is not")
        return list(self._key[0]), self._key[1]

    def get_tensor_stride(self) -> list[int]:
        return self.get_key()[0]

    def get_coordinate_size(self) -> int:
        return self._column_count

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateMapKey) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"CoordinateMapKey{self.get_key() if self._key else (self._column_count,)}"


class CoordinateMap:
    """The coordinates of one key. `source` is a level, or a tensor that is indexed on first use."""

    def __init__(self, key: Key, source: Level | Tensor) -> None:
        self.stride, self.string_id = key
        self.key = CoordinateMapKey(*key)
        self.coordinates = None if isinstance(source, Level) else source
        if isinstance(source, Level):
            self.level = source
        # For the field that these coordinates are the voxels of, the row of each point.
        self.field_rows: dict[CoordinateMap, Tensor] = {}

    @cached_property
    def level(self) -> Level:
        assert self.coordinates is not None
        coordinates = convert_coordinates(self.coordinates, 1 + len(self.stride))
        return Level.from_coordinates(coordinates, tuple(max(step, 1) for step in self.stride))

    def get_row_count(self) -> int:
        return self.level.sites.row_count if self.coordinates is None else self.coordinates.shape[0]

    def copy_coordinates(self) -> Tensor:
        """Returns a new tensor, which any stream that is ordered after the map's layer may read."""
        if self.coordinates is not None:
            return self.coordinates.clone()
        coordinates = self.level.get_coordinates()
        self.level.sites.publish([coordinates])
        return coordinates

    def get_batch_indices(self) -> Tensor:
        return self.level.get_batch_indices() if self.coordinates is None else self.coordinates[:, 0].int()


def convert_coordinates(coordinates: Any, column_count: int) -> Tensor:
    """Rounds floats down, and checks that integers fit in int32."""
    if not isinstance(coordinates, Tensor):
        raise TypeError(f"coordinates: expected a tensor, got {type(coordinates).__name__}")
    if coordinates.dim() != 2 or coordinates.shape[1] != column_count:
        raise ValueError(f"coordinates: expected shape [rows, {column_count}], got {list(coordinates.shape)}")
    if coordinates.dtype == torch.int32:
        return coordinates
    rounded = coordinates.detach().floor() if coordinates.is_floating_point() else coordinates
    converted = rounded.int()
    if not isinstance(rounded, TracedTensor) and (is_invalid := converted != rounded).any():
        raise ValueError(f"coordinates: expected values that fit in int32, got {rounded[is_invalid][0].item()}")
    return converted


class CoordinateManager:
    """Holds the coordinates and kernel maps of related tensors. The arguments after `D` have no effect."""

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: Any = None,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
    ) -> None:
        if D < 1:
            raise ValueError(f"D: expected at least 1, got {D}")
        self.D, self.minkowski_algorithm = D, minkowski_algorithm
        self._maps: dict[Key, CoordinateMap] = {}
        self._fields: dict[Key, CoordinateMap] = {}
        # For an argument or a result of `compile`, tensor strides that only the original manager has coordinates of.
        self._absent_strides: frozenset[Integers] = frozenset()

    def _add_map(
        self, stride: Integers, string_id: str, source: Level | Tensor, is_field: bool = False
    ) -> CoordinateMap:
        """Adds a map. If its key exists, the string gets a suffix."""
        maps = self._fields if is_field else self._maps
        key = (stride, string_id)
        while key in maps:
            key = (stride, f"{key[1]}-{len(maps)}".lstrip("-"))
        maps[key] = CoordinateMap(key, source)
        return maps[key]

    def _find_map(self, key: Any, is_field: bool = False) -> CoordinateMap:
        """`key` is a `CoordinateMapKey`, or a tensor stride for the first map that has it."""
        maps = self._fields if is_field else self._maps
        if isinstance(key, CoordinateMapKey):
            found = maps.get(key._key) if key._key else None
        else:
            stride = expand_integers("tensor_stride", key, self.D)
            found = next((each for each in maps.values() if each.stride == stride), None)
        if found is None:
            raise ValueError(f"coordinate_map_key: expected one of this manager, {list(maps)}, got {key}")
        return found

    def _expand_stride(self, tensor_stride: Any) -> Integers:
        stride = expand_integers("tensor_stride", tensor_stride, self.D)
        if min(stride) < 1:
            raise ValueError(f"tensor_stride: expected positive values, got {tensor_stride}")
        return stride

    def _insert_level(self, level: Level, string_id: str = "") -> tuple[CoordinateMap, tuple[Tensor, Tensor] | None]:
        """Adds the distinct rows. If rows may repeat, also returns the first row at each site, and each row's site."""
        distinct = level.remove_duplicates()
        return self._add_map(level.stride, string_id, distinct[0] if distinct else level), distinct and distinct[1:]

    def _insert_coordinates(
        self, coordinates: Tensor, tensor_stride: Any, string_id: str = ""
    ) -> tuple[CoordinateMap, tuple[Tensor, Tensor] | None]:
        stride = self._expand_stride(tensor_stride)
        return self._insert_level(
            Level.from_coordinates(convert_coordinates(coordinates, 1 + self.D), stride), string_id
        )

    def _get_strided_map(
        self, source: CoordinateMap, stride: Integers, window: Window, row_bytes: int
    ) -> CoordinateMap:
        """Returns the map with the tensor stride `stride` and the string of `source`. A new one is added."""
        key = (stride, source.string_id)
        return self._maps.get(key) or self._add_map(*key, source.level.downsample(stride, window, row_bytes))

    def _get_first_map(self) -> CoordinateMap:
        """Returns the map that defines the samples of the batch."""
        if not self._fields and not self._maps:
            raise ValueError("coordinate_manager: expected one with coordinates, got an empty one")
        return next(iter((self._fields or self._maps).values()))

    def _get_origin_map(self, source: CoordinateMap) -> tuple[CoordinateMap, Tensor | None]:
        """Returns the map with a row for each sample that has rows, and their batch indices unless all samples do."""
        key = ((0,) * self.D, "")
        first = self._get_first_map()
        if source.level.sites.batch_size > first.level.sites.batch_size:
            batch_sizes = f"{first.level.sites.batch_size} samples, as its first, got {source.level.sites.batch_size}"
            raise ValueError(f"input: global pooling expected every tensor of a manager to have at most {batch_sizes}")
        if key not in self._maps:
            batch_indices = first.get_batch_indices()
            if isinstance(batch_indices, TracedTensor):
                if is_rebuilt(first.level):
                    require_rows_in_each_sample(batch_indices, first.level.sites.batch_size)
                else:
                    require_all_samples(batch_indices)
                present = torch.arange(first.level.sites.batch_size, dtype=torch.int32, device=batch_indices.device)
            else:
                present = batch_indices.unique()
            self._add_map(*key, torch.nn.functional.pad(present[:, None], (0, self.D)))
        origin = self._maps[key]
        is_complete = origin.get_row_count() == source.level.sites.batch_size == first.level.sites.batch_size
        return origin, None if is_complete else origin.get_batch_indices()

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: Any = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        """Returns the key of the distinct coordinates, the first row that has each, and each row's index among them."""
        added, indices = self._insert_coordinates(coordinates, tensor_stride, string_id)
        first_rows, inverse = indices or (torch.arange(len(coordinates), device=coordinates.device),) * 2
        return added.key, (first_rows.long(), inverse.long())

    def insert_field(self, coordinates: Tensor, tensor_stride: Any, string_id: str = "") -> CoordinateMapKey:
        points = coordinates.detach().clone()
        return self._add_map(self._expand_stride(tensor_stride), string_id, points, is_field=True).key

    def stride(self, coordinate_map_key: CoordinateMapKey, stride: Any, string_id: str = "") -> CoordinateMapKey:
        """Returns the key of the coordinates rounded down to a tensor stride that is `stride` times as large."""
        source, factors = self._find_map(coordinate_map_key), self._expand_stride(stride)
        key = tuple(map(mul, source.stride, factors)), string_id or source.string_id
        return (self._maps.get(key) or self._add_map(*key, _round_down(source.level, factors))).key

    def origin(self) -> CoordinateMapKey:
        """Returns the key of the result of global pooling."""
        return self._get_origin_map(self._get_first_map())[0].key

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        return self._find_map(coordinate_map_key).get_row_count()

    def get_coordinates(self, coords_key_or_tensor_strides: Any) -> Tensor:
        return self._find_map(coords_key_or_tensor_strides).copy_coordinates()

    def get_coordinate_field(self, coords_key_or_tensor_strides: Any) -> Tensor:
        return self._find_map(coords_key_or_tensor_strides, is_field=True).copy_coordinates()

    def number_of_unique_batch_indices(self) -> int:
        return self.size(self.origin())

    def origin_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        """Returns the batch indices that the manager has, and the rows of each batch index from 0 to the largest."""
        source = self._find_map(key)
        return self._get_origin_map(source)[0].get_batch_indices(), self._split_rows(source)

    def _split_rows(self, source: CoordinateMap) -> list[Tensor]:
        batch_indices, first = source.get_batch_indices(), self._get_first_map()
        batch_size = max(first.level.sites.batch_size, source.level.sites.batch_size)
        if isinstance(batch_indices, TracedTensor):
            if is_rebuilt(first.level):
                require_rows_in_each_sample(first.get_batch_indices(), batch_size)
            return [(batch_indices == sample).nonzero()[:, 0] for sample in range(batch_size)]
        counts = torch.bincount(batch_indices, minlength=batch_size).tolist()
        return list(batch_indices.argsort(stable=True).split(counts))

    def stride_map(self, in_key: CoordinateMapKey, stride_key: CoordinateMapKey) -> tuple[Tensor, Tensor]:
        """Returns each row of `in_key`, and the row of `stride_key` whose cell contains it."""
        source, target = self._find_map(in_key).level, self._find_map(stride_key).level
        rows = target.find_rows(divide_positions(source.get_coordinates(), target.stride)).long()
        return torch.arange(len(rows), device=rows.device), rows

    def kernel_map(
        self,
        in_key: Any,
        out_key: Any,
        stride: Any = 1,
        kernel_size: Any = 3,
        dilation: Any = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: Any = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """Returns the int32 `[2, pairs]` input and output rows of each tap that has any."""
        generator = KernelGenerator(kernel_size, stride, dilation, region_type=region_type, dimension=self.D)
        sizes, step = tuple(generator.kernel_size), -1 if is_transpose else 1
        fine, coarse = (self._find_map(key) for key in (in_key, out_key)[::step])
        if is_pool and generator.kernel_size == generator.kernel_stride:
            pairs = torch.stack(self.stride_map(fine.key, coarse.key)[::step]).int()
            return {0: pairs[:, (pairs >= 0).all(0)]}
        window = create_window(sizes, tuple(generator.kernel_dilation))
        table, counts = fine.level.list_pairs(coarse.level, window, is_transpose)
        # The taps are numbered with the first axis fastest.
        taps = torch.arange(len(counts), device="cpu").view(sizes).permute(*range(self.D)[::-1]).flatten().tolist()
        if region_type == RegionType.HYPER_CROSS:
            taps = [taps[tap] for tap in list_cross_taps(sizes)]
        return {index: table[:, tap, : counts[tap]] for index, tap in enumerate(taps) if counts[tap]}

    get_kernel_map = kernel_map

    def __repr__(self) -> str:
        return f"CoordinateManager(D={self.D}, keys={list(self._maps)})"


def get_block_window(stride: Integers) -> Window:
    """Returns the window of the sites that are rounded down to one output."""
    return Window(stride, (0,) * len(stride), (1,) * len(stride))


def _round_down(level: Level, factors: Integers) -> Level:
    """Multiplies the tensor stride by `factors`. A large block is divided by axis, since a kernel has limited taps."""
    steps = [factors]
    if prod(factors) > _MAX_BLOCK_VOLUME:
        steps = [(1,) * axis + (factor,) + (1,) * (len(factors) - axis - 1) for axis, factor in enumerate(factors)]
    for step in steps:
        level = level.downsample(tuple(map(mul, level.stride, step)), get_block_window(step), 0)
    return level


_operation_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_global_manager: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    """Selects whether new tensors share the global manager, which then keeps all coordinates until it is cleared."""
    global _operation_mode
    _operation_mode = SparseTensorOperationMode(operation_mode)


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _operation_mode


def global_coordinate_manager() -> CoordinateManager | None:
    return _global_manager


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    global _global_manager
    _global_manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    set_global_coordinate_manager(None)


def set_gpu_allocator(backend: GPUMemoryAllocatorType) -> None:
    """Has no effect: all memory comes from torch's allocator."""


def get_default_manager(coordinates: Tensor) -> CoordinateManager:
    """Returns the manager of a new tensor whose constructor has received none."""
    manager = CoordinateManager(guard_value(coordinates.shape[1]) - 1)
    if _operation_mode is SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return manager
    if (state := get_trace_state(coordinates)) is not None:
        shared: CoordinateManager = state.setdefault("manager", manager)
        return shared
    set_global_coordinate_manager(manager := _global_manager or manager)
    return manager
