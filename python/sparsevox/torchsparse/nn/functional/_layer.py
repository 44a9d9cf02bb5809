"""A convolution's window and output coordinates, which depend on the release and on its modes."""

from __future__ import annotations

from functools import lru_cache, partial
from operator import floordiv, mod, mul
from typing import Any, NamedTuple

from ...._lattice.level import Level
from ...._lattice.planning import MAX_CELL, Integers, Window
from ...._torch.geometry import get_conv_output_size
from ...._torch.sites import KernelMap
from ...._torch.tap_order import TapOrder, get_tap_order
from ..._coordinates import CoordinateSet
from ...tensor import SparseTensor, get_allow_negative_coordinates
from ..utils.kernel import is_x_fastest
from .conv_config import DOWNSAMPLE_MODES, KMAP_MODES, require_mode

ONES = (1, 1, 1)


class LayerPlan(NamedTuple):
    """The kernel reads `window`. The output has each cell whose `site_window` has an input.

    If that is None, the output has the input's cells divided by `stride` and rounded down.
    """

    stride: Integers
    window: Window
    site_window: Window | None
    padding: Integers
    tap_order: TapOrder
    is_legacy: bool


class StridedLayer(NamedTuple):
    """What a strided layer leaves in `kmaps`, for layers with the same settings and for its transposed layer."""

    plan: LayerPlan
    fine: CoordinateSet
    fine_range: Integers | None
    coarse: CoordinateSet
    coarse_range: Integers | None


# A kernel map, the output's coordinates, and their spatial range.
MapLookup = tuple[KernelMap, CoordinateSet, Integers | None]


@lru_cache(256)
def plan_layer(kernel: Integers, stride: Integers, padding: Integers, modes: tuple[str, str] | None) -> LayerPlan:
    """`modes` is the `kmap_mode` and the `downsample_mode`, or None for 1.4. Neither release applies a dilation."""
    if min(*kernel, *stride) < 1 or min(padding) < 0:
        actual = f"{kernel}, {stride} and {padding}"
        raise ValueError(f"expected a positive kernel_size and stride, and no negative padding, got {actual}")
    window = Window(kernel, tuple((size - 1) // 2 for size in kernel), ONES)
    is_floor = all(step in (1, size) for step, size in zip(stride, kernel, strict=True))
    site_window: Window | None = Window(kernel, padding, ONES)
    if modes is None:
        site_window = None if is_floor else window.mirror()
    elif require_mode("kmap_mode", modes[0], KMAP_MODES) == "hashmap":
        is_floor |= require_mode("downsample_mode", modes[1], DOWNSAMPLE_MODES) == "minkowski"
        site_window = None if is_floor else site_window
    elif stride != ONES:
        window = Window(kernel, padding, ONES)
    elif not is_x_fastest(kernel):
        window = Window(kernel, (0, 0, 0), ONES)
    return LayerPlan(stride, window, site_window, padding, get_tap_order(kernel, is_x_fastest(kernel)), modes is None)


def _compute_limits(
    plan: LayerPlan, output_range: Integers | None, axis: int, first: Any, last: Any
) -> tuple[Any, Any]:
    """Returns the output's first and last allowed cell on `axis`, from the input's. These may be tensors."""
    stride, shrinkage = plan.stride[axis], plan.window.kernel[axis] - 1 - 2 * plan.padding[axis]
    if plan.is_legacy:
        return -(-first // stride), MAX_CELL
    output_last = (last - shrinkage) // stride if output_range is None else output_range[1 + axis] - 1
    if get_allow_negative_coordinates():
        dividend = first + shrinkage
        return (dividend + (dividend < 0) * (stride - 1)) // stride, output_last  # rounds toward zero
    return (first < 0) * -MAX_CELL, output_last


def compute_output_range(plan: LayerPlan, spatial_range: Integers | None) -> Integers | None:
    if spatial_range is None:
        return None
    return spatial_range[0], *get_conv_output_size(
        spatial_range[1:], plan.window.kernel, plan.stride, plan.padding, ONES
    )


def downsample_level(level: Level, plan: LayerPlan, output_range: Integers | None, row_bytes: int) -> Level:
    """Returns the output sites of a strided layer."""
    stride = tuple(map(mul, level.stride, plan.stride))
    if plan.site_window is None:
        return level.downsample(stride, plan.window, row_bytes)
    if output_range is not None and not get_allow_negative_coordinates():
        return level.expand(stride, plan.site_window, row_bytes, tuple((0, size - 1) for size in output_range[1:]))
    return level.expand(stride, plan.site_window, row_bytes, partial(_compute_limits, plan, output_range))


def get_strided_map(input: SparseTensor, plan: LayerPlan, row_bytes: int) -> MapLookup:
    fine, cache = input._get_coordinate_set(plan), input._caches
    key = fine.level.stride, plan.window.kernel, plan.stride
    layer: StridedLayer | None = cache.kmaps.get(key)
    if layer is None or layer[:3] != (plan, fine, input.spatial_range):
        output_range = compute_output_range(plan, input.spatial_range)
        level = downsample_level(fine.level, plan, output_range, row_bytes)
        coarse = cache.kmaps.get(level.stride)
        coarse = (
            coarse if coarse and coarse.level is level and coarse.is_current(level.stride) else CoordinateSet(level)
        )
        layer = cache.kmaps[key] = StridedLayer(plan, fine, input.spatial_range, coarse, output_range)
        cache._register(coarse, output_range)
    return fine.level.get_map(layer.coarse.level, plan.window, False, row_bytes), layer.coarse, layer.coarse_range


def _get_fine_stride(input: SparseTensor, plan: LayerPlan) -> Integers:
    if any(map(mod, input.stride, plan.stride)):
        raise ValueError(
            f"input: expected a stride that is a multiple of the layer's, {plan.stride}, got {input.stride}"
        )
    return tuple(map(floordiv, input.stride, plan.stride))


def get_transposed_map(input: SparseTensor, plan: LayerPlan, row_bytes: int) -> MapLookup:
    """Inverts the strided layer that has the same kernel size and stride."""
    coarse = input._get_coordinate_set((plan, "transposed"))
    if plan.stride == ONES:
        return coarse.level.get_map(coarse.level, plan.window, True, row_bytes), coarse, input.spatial_range
    key = _get_fine_stride(input, plan), plan.window.kernel, plan.stride
    layer: StridedLayer | None = input._caches.kmaps.get(key)
    if layer is None:
        expected = "an earlier layer with the kernel_size {1} and the stride {2} on a tensor of stride {0}".format(*key)
        raise ValueError(f"input: a transposed convolution expected {expected}, got none in the tensor's cache")
    return layer.fine.level.get_map(coarse.level, layer.plan.window, True, row_bytes), layer.fine, layer.fine_range


def get_generative_map(input: SparseTensor, plan: LayerPlan, row_bytes: int) -> MapLookup:
    """Outputs each input plus each offset, and reads each output plus each offset. The map's taps are reversed."""
    coarse, spatial_range = input._get_coordinate_set(), input.spatial_range
    window = plan_layer(plan.window.kernel, plan.stride, plan.padding, None).window
    output_range = spatial_range and (spatial_range[0], *map(mul, spatial_range[1:], plan.stride))
    limits = tuple((0, size - 1) for size in output_range[1:]) if output_range else None
    output = CoordinateSet(coarse.level.upsample(_get_fine_stride(input, plan), window, row_bytes, limits))
    input._caches.cmaps.pop(output.level.stride, None)
    input._caches._register(output, output_range)
    return output.level.get_map(coarse.level, window.mirror(), True, row_bytes), output, output_range
