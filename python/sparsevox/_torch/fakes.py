"""The shapes of the operators' results, for torch.compile and torch.export.

Sites and maps are lists of a fixed length: a header, an empty tensor whose shape holds the row count, and flat buffers.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._native import BACKWARD_BUFFER_COUNT, MAP_BUFFER_COUNT, SITES_BUFFER_COUNT

Parts = list[Tensor]
Function = TypeVar("Function", bound=Callable[..., Any])


def _register_fake(function: Function) -> Function:
    torch.library.register_fake(f"sparsevox::{function.__name__}", function)
    return function


def _new_dynamic_size() -> Any:
    return torch.library.get_ctx().new_dynamic_size()


def _make_parts(like: Tensor, buffer_count: int, row_count: int, second_size: int) -> Parts:
    header = torch.empty(_new_dynamic_size(), dtype=torch.int64, device="cpu")
    shape_carrier = torch.empty((row_count, second_size, 0), dtype=torch.int32, device="cpu")
    return [
        header,
        shape_carrier,
        *(like.new_empty(_new_dynamic_size(), dtype=torch.int32) for _ in range(buffer_count)),
    ]


@_register_fake
def sites(indices: Tensor, batch: int, shape: Sequence[int], strict: bool = False) -> Parts:
    return _make_parts(indices, SITES_BUFFER_COUNT, indices.shape[0], 1 + len(shape))


@_register_fake
def site_indices(sites: Parts) -> Tensor:
    return sites[2].new_empty(sites[1].shape[:2])


@_register_fake
def output_sites(sites: Parts, *geometry: Any) -> Parts:
    return _make_parts(sites[2], SITES_BUFFER_COUNT, _new_dynamic_size(), sites[1].shape[1])


@_register_fake
def union_sites(sets: Parts) -> Parts:
    return _make_parts(sets[2], SITES_BUFFER_COUNT, _new_dynamic_size(), sets[1].shape[1])


@_register_fake
def rows_of(sites: Parts, other: Parts) -> Tensor:
    return sites[2].new_empty(other[1].shape[0])


@_register_fake
def kernel_map(input: Parts, output: Parts, *geometry: Any) -> Parts:
    return _make_parts(input[2], MAP_BUFFER_COUNT, output[1].shape[0], input[1].shape[0])


@_register_fake
def map_from_pairs(pairs: Tensor, counts: Tensor, input_rows: int, output_rows: int) -> Parts:
    return _make_parts(pairs, MAP_BUFFER_COUNT, output_rows, input_rows)


@_register_fake
def backward_map(map: Parts) -> Parts:
    return _make_parts(map[2], BACKWARD_BUFFER_COUNT, map[1].shape[0], map[1].shape[1])


@_register_fake
def indice_pairs(input: Parts, output: Parts, kind: str, kernel: Sequence[int], *rest: Any) -> tuple[Tensor, Tensor]:
    return input[2].new_empty((2, prod(kernel), _new_dynamic_size())), input[2].new_empty(prod(kernel))


@_register_fake
def conv(features: Tensor, weight: Tensor, map: Parts, bias: Tensor | None = None, groups: int = 1) -> Tensor:
    return features.new_empty((map[1].shape[0], weight.shape[0]))


@_register_fake
def fused_conv(features: Tensor, weight: Tensor, map: Parts, *epilogue: Any) -> Tensor:
    return conv(features, weight, map)


@_register_fake
def conv_input_gradient(gradient: Tensor, weight: Tensor, map: Parts, backward: Parts, groups: int = 1) -> Tensor:
    return gradient.new_empty((map[1].shape[1], weight.shape[-1] * groups))


@_register_fake
def conv_weight_gradient(
    gradient: Tensor,
    features: Tensor,
    map: Parts,
    backward: Parts,
    kernel: Sequence[int],
    wide: bool = False,
    groups: int = 1,
) -> Tensor:
    dtype = torch.promote_types(gradient.dtype, torch.float32) if wide else gradient.dtype
    return gradient.new_empty((gradient.shape[1], *kernel, features.shape[1] // groups), dtype=dtype)


@_register_fake
def sum_rows(matrix: Tensor) -> Tensor:
    return matrix.new_empty(matrix.shape[1])


@_register_fake
def batch_norm(features: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    accumulator_dtype = torch.promote_types(features.dtype, torch.float32)
    return features.new_empty(features.shape), features.new_empty((4, features.shape[1]), dtype=accumulator_dtype)


@_register_fake
def batch_norm_gradient(gradient: Tensor, features: Tensor, statistics: Tensor, *relu: bool) -> tuple[Tensor, ...]:
    return features.new_empty(features.shape), *(statistics.new_empty(features.shape[1]) for _ in range(2))


@_register_fake
def pool(features: Tensor, map: Parts, reduce: str) -> Tensor:
    return features.new_empty((map[1].shape[0], features.shape[1]))


@_register_fake
def pool_gradient(gradient: Tensor, features: Tensor, pooled: Tensor, map: Parts, *rest: Any) -> Tensor:
    return gradient.new_empty((map[1].shape[1], gradient.shape[1]))


@_register_fake
def gather(source: Tensor, index: Tensor) -> Tensor:
    return source.new_empty((index.shape[0], source.shape[1]))


@_register_fake
def scatter_add(target: Tensor, source: Tensor, index: Tensor) -> Tensor:
    return target.new_empty(target.shape)


@_register_fake
def scatter(source: Tensor, index: Tensor, rows: int, reduce: str) -> Tensor:
    return source.new_empty((rows, source.shape[1]))


@_register_fake
def scatter_gradient(gradient: Tensor, source: Tensor, index: Tensor, *rest: Any) -> Tensor:
    return gradient.new_empty((index.shape[0], gradient.shape[1]))


@_register_fake
def interpolate(features: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    return features.new_empty((index.shape[0], features.shape[1]))


@_register_fake
def interpolate_gradient(gradient: Tensor, index: Tensor, weights: Tensor, rows: int) -> Tensor:
    return gradient.new_empty((rows, gradient.shape[1]))


@_register_fake
def normalize_samples(features: Tensor, *rest: Any) -> Tensor:
    return features.new_empty(features.shape)


@_register_fake
def normalize_samples_gradient(gradient: Tensor, *rest: Any) -> Tensor:
    return gradient.new_empty(gradient.shape)


@_register_fake
def to_dense(features: Tensor, sites: Parts, batch: int, shape: Sequence[int], channels_first: bool) -> Tensor:
    channels = features.shape[1]
    return features.new_empty((batch, channels, *shape) if channels_first else (batch, *shape, channels))


@_register_fake
def sample_dense(dense: Tensor, sites: Parts) -> Tensor:
    return dense.new_empty((sites[1].shape[0], dense.shape[-1]))


@_register_fake
def occupied(dense: Tensor) -> Tensor:
    return dense.new_empty((_new_dynamic_size(), dense.dim() - 1), dtype=torch.int32)


@_register_fake
def voxelize(
    points: Tensor, voxel_size: Sequence[float], bounds: Sequence[float], max_points: int, *rest: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    voxel_count = _new_dynamic_size()
    return (
        points.new_empty((voxel_count, max_points, points.shape[1])),
        points.new_empty((voxel_count, len(voxel_size)), dtype=torch.int32),
        points.new_empty(voxel_count, dtype=torch.int32),
        points.new_empty(points.shape[0], dtype=torch.int32),
    )
