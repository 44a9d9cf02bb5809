"""The base of convolutions and pools: how they find their output coordinates and their kernel map."""

from __future__ import annotations

import copy
from operator import floordiv, mod, mul
from typing import Any

from .._lattice.planning import Integers
from .._lattice.tracing import EagerCallRequired
from .._torch.sites import KernelMap
from .common import MinkowskiModuleBase, RegionType
from .kernel_generator import KernelGenerator, create_window, get_settings
from .manager import CoordinateMap, CoordinateMapKey
from .sparse_tensor import SparseTensor


class KernelMapLayer(MinkowskiModuleBase):
    """A layer that reads its input through a kernel map."""

    def __init__(self, kernel_generator: KernelGenerator, is_transpose: bool) -> None:
        super().__init__()
        self.kernel_generator, self.is_transpose = kernel_generator, is_transpose
        self.dimension = kernel_generator.dimension
        self._configure()

    def _configure(self) -> None:
        """Derives the layer's settings from its generator, which programs may modify or replace between calls."""
        settings = copy.deepcopy(get_settings(self.kernel_generator))
        size, stride, dilation, region_type, self._expands_coordinates = settings
        generator = KernelGenerator(size, stride, dilation, region_type=region_type, dimension=self.dimension)
        self._stride = tuple(generator.kernel_stride)
        self._window = create_window(tuple(generator.kernel_size), tuple(generator.kernel_dilation))
        self._is_cross = region_type == RegionType.HYPER_CROSS
        self._keeps_sites = set(self._stride) == {1} and not self._expands_coordinates and not self.is_transpose
        self._configure_kernel()
        self._generator_settings = settings

    def _configure_kernel(self) -> None:
        """Derives the settings of a subclass."""

    def _prepare_call(self, input: Any) -> None:
        """Validates `input`, and applies any change to the generator."""
        if get_settings(self.kernel_generator) != self._generator_settings:
            self._configure()
        if not isinstance(input, SparseTensor):
            raise TypeError(f"input: expected a SparseTensor, got {type(input).__name__}")
        if self.dimension != input._manager.D:
            raise ValueError(f"input: expected {self.dimension} spatial axes, got {input.D}")

    def _get_kernel_map(self, input: SparseTensor, coordinates: Any, row_bytes: int) -> tuple[KernelMap, CoordinateMap]:
        """Returns the kernel map and the output's coordinates."""
        source = input._map
        if self._keeps_sites and coordinates is None:
            level = source.level
            return level.get_map(level, self._window, False, row_bytes), source
        if coordinates is None:
            target = self._find_default_target(input, row_bytes)
        elif isinstance(coordinates, SparseTensor):
            target = coordinates._map
            if coordinates._manager is not input._manager:
                target = input._manager._add_map(target.stride, "", target.level)
        elif isinstance(coordinates, CoordinateMapKey):
            target = input._manager._find_map(coordinates)
        else:
            target, _ = input._manager._insert_coordinates(coordinates, self._get_output_stride(source.stride))
        fine, coarse = (target, source) if self.is_transpose else (source, target)
        return fine.level.get_map(coarse.level, self._window, self.is_transpose, row_bytes), target

    def _get_output_stride(self, stride: Integers) -> Integers:
        if self.is_transpose and any(map(mod, stride, self._stride)):
            expected = f"a tensor stride that is a multiple of the layer's stride {list(self._stride)}"
            raise ValueError(f"input: expected {expected}, got {list(stride)}")
        return tuple(map(floordiv if self.is_transpose else mul, stride, self._stride))

    def _find_default_target(self, input: SparseTensor, row_bytes: int) -> CoordinateMap:
        source, manager, window = input._map, input._manager, self._window
        stride = self._get_output_stride(source.stride)
        if not self._expands_coordinates:
            if not self.is_transpose:
                return manager._get_strided_map(source, stride, window, row_bytes)
            if existing := manager._maps.get((stride, "")):
                return existing
            if stride in manager._absent_strides:
                cause = f"the coordinates of tensor stride {list(stride)} are on the other side of a compiled module"
                advice = "compile the transposed layer together with the layers that produce them"
                raise EagerCallRequired(f"input: {cause}: {advice}", input.device)
        if self._is_cross:
            raise NotImplementedError("region_type: a layer that generates coordinates needs HYPER_CUBE")
        if self.is_transpose:
            return manager._add_map(stride, "", source.level.upsample(stride, window, row_bytes))
        # The offsets are added to the input's coordinates, although the kernel adds them to the output's.
        return manager._add_map(stride, "", source.level.expand(stride, window.mirror(), row_bytes))

    def extra_repr(self) -> str:
        return repr(self.kernel_generator)
