"""The shape of a layer's kernel."""

from __future__ import annotations

from functools import cache
from math import prod
from typing import Any

from .._lattice.planning import Integers, Window
from .common import RegionType, expand_integers

_MAX_DIMENSION = 4


@cache
def create_window(kernel_size: Integers, dilation: Integers) -> Window:
    """An axis of odd size is centered. One of even size starts at the output's coordinate."""
    padding = tuple(size // 2 * step * (size % 2) for size, step in zip(kernel_size, dilation, strict=True))
    return Window(kernel_size, padding, dilation)


@cache
def list_cross_taps(kernel_size: Integers) -> Integers:
    """Returns the index in a cube of each tap of a cross: the center, then each axis's positive and negative taps."""
    center = prod(kernel_size) // 2
    taps = [center]
    for axis, size in enumerate(kernel_size):
        offsets = (*range(1, size // 2 + 1), *range(-(size // 2), 0))
        taps += [center + offset * prod(kernel_size[:axis]) for offset in offsets]
    return tuple(taps)


def get_settings(generator: KernelGenerator) -> tuple[Any, ...]:
    """Returns the fields that a layer reads in each call."""
    return (
        generator.kernel_size,
        generator.kernel_stride,
        generator.kernel_dilation,
        generator.region_type,
        generator.expand_coordinates,
    )


class KernelGenerator:
    """A kernel's size, stride, dilation and region, which is a cube or a cross."""

    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: Any = None,
        expand_coordinates: bool = False,
        axis_types: Any = None,
        dimension: int = -1,
    ) -> None:
        if dimension is None or not 1 <= dimension <= _MAX_DIMENSION:
            raise ValueError(f"dimension: expected 1 to {_MAX_DIMENSION}, got {dimension}")
        if region_type not in (RegionType.HYPER_CUBE, RegionType.HYPER_CROSS):
            raise NotImplementedError(f"region_type: expected HYPER_CUBE or HYPER_CROSS, got {region_type!r}")
        settings = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
        for name, value in settings.items():
            settings[name] = list(expand_integers(name, value, dimension))
            if min(settings[name]) < 1:
                raise ValueError(f"{name}: expected positive values, got {value}")
        self.kernel_size, self.kernel_stride, self.kernel_dilation = settings.values()
        self.region_type, self.region_offsets, self.axis_types = region_type, region_offsets, axis_types
        self.dimension, self.expand_coordinates = dimension, expand_coordinates
        self.kernel_volume = prod(self.kernel_size)
        if region_type == RegionType.HYPER_CROSS:
            if self.kernel_volume % 2 == 0:
                raise ValueError(f"kernel_size: expected odd sizes for HYPER_CROSS, got {kernel_size}")
            self.kernel_volume = len(list_cross_taps(tuple(self.kernel_size)))
        # In MinkowskiEngine too, this is true if the layer has no stride.
        self.requires_strided_coordinates = set(self.kernel_stride) == {1}

    def __repr__(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.kernel_stride}, dilation={self.kernel_dilation}"
