"""The convolution. Its weight is `[taps, in, out]`, in the order of `get_kernel_offsets`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...._lattice.conv import convolve_pointwise, convolve_taps
from ...._lattice.planning import Integers
from ...._torch.autocast import get_autocast_dtype
from ...._torch.torch_compile import no_partial_graph
from ..._coordinates import compute_coords, create_level, is_legacy
from ...tensor import SparseTensor
from ...utils.utils import make_ntuple
from . import _layer
from .conv_config import get_modes

_ONES = (1, 1, 1)
_LEGACY_PARAMETERS = ("dilation", "transposed")
_PARAMETERS = ("padding", "dilation", "config", "transposed", "generative", "training")


def bind_options(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Names the trailing arguments of a function whose parameters, `names`, depend on the release."""
    if len(args) > len(names) or not kwargs.keys() <= set(names[len(args) :]):
        actual = f"{len(args)} positional ones and {list(kwargs)}"
        advice = "install_as_torchsparse(version=...) selects the release"
        raise TypeError(f"expected the arguments {names} after stride, got {actual}: {advice}")
    return dict(zip(names, args, strict=False), **kwargs)


def apply_convolution(
    input: SparseTensor,
    weight: Tensor,
    bias: Tensor | None,
    window: tuple[Integers, Integers, Integers],
    config: Any,
    transposed: bool,
    generative: bool,
) -> SparseTensor:
    """`window` is the kernel size, the stride and the padding."""
    if not isinstance(input, SparseTensor):
        raise TypeError(f"input: expected a SparseTensor, got {type(input).__name__}")
    feats, plan = input.feats, _layer.plan_layer(*window, None if is_legacy() else get_modes(config))
    if feats.dtype != weight.dtype and torch.float16 in (feats.dtype, weight.dtype) and not get_autocast_dtype(feats):
        feats, weight, bias = feats.half(), weight.half(), None if bias is None else bias.half()
    if window[0] == window[1] == _ONES:
        return input._replace_features(convolve_pointwise(feats, weight, bias))
    row_bytes = max(weight.shape[-2:]) * feats.element_size()
    if transposed:
        get_map = _layer.get_generative_map if generative else _layer.get_transposed_map
        kernel_map, output, spatial_range = get_map(input, plan, row_bytes)
        weight = weight.flip(0) if generative and weight.dim() == 3 else weight
    elif plan.stride == _ONES:
        output = input._get_coordinate_set(plan)
        kernel_map = output.level.get_map(output.level, plan.window, False, row_bytes)
        spatial_range = input.spatial_range and _layer.compute_output_range(plan, input.spatial_range)
    else:
        kernel_map, output, spatial_range = _layer.get_strided_map(input, plan, row_bytes)
    feats = convolve_taps(feats, weight if weight.dim() == 3 else weight[None], plan.tap_order, bias, kernel_map)
    return input._replace_rows(feats, output, spatial_range)


@no_partial_graph
def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Any,
    bias: Tensor | None = None,
    stride: Any = 1,
    *args: Any,
    **kwargs: Any,
) -> SparseTensor:
    """After `stride`, 2.1 has `padding, dilation, config, transposed, generative, training`.

    1.4 has `dilation, transposed`. As in both releases, `dilation` has no effect.
    """
    options = bind_options(_LEGACY_PARAMETERS if is_legacy() else _PARAMETERS, args, kwargs)
    window = make_ntuple(kernel_size, 3), make_ntuple(stride, 3), make_ntuple(options.get("padding", 0), 3)
    flags = options.get("transposed", False), options.get("generative", False)
    return apply_convolution(input, weight, bias, window, options.get("config"), *flags)


def spdownsample(coords: Tensor, stride: Any = 2, kernel_size: Any = 2, *args: Any, **kwargs: Any) -> Tensor:
    """Returns a strided layer's output coordinates.

    After `kernel_size`, 2.1 has `padding, spatial_range, downsample_mode`, with the output's range. 1.4 has
    `tensor_stride`.
    """
    names = ("tensor_stride",) if is_legacy() else ("padding", "spatial_range", "downsample_mode")
    options = bind_options(names, args, kwargs)
    modes = None if is_legacy() else ("hashmap", options.get("downsample_mode", "spconv"))
    padding = make_ntuple(options.get("padding", 0), 3)
    plan = _layer.plan_layer(make_ntuple(kernel_size, 3), make_ntuple(stride, 3), padding, modes)
    level = create_level(coords, make_ntuple(options.get("tensor_stride", 1), 3))
    return compute_coords(_layer.downsample_level(level, plan, options.get("spatial_range"), 0))
