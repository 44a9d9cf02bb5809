"""A layer's geometry, and its output shape for sizes that may be symbolic."""

from collections.abc import Sequence
from typing import NamedTuple

Axes = Sequence[int]


class Geometry(NamedTuple):
    """The trailing arguments of `output_sites`, `kernel_map` and `indice_pairs`. An empty setting is the default."""

    # "submanifold", "strided", "transposed" or "floor". With the suffix "_onto_grid", `output_padding` is the output
    # shape of a strided or transposed layer, and `padding` may be negative.
    kind: str
    kernel: tuple[int, ...]
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    output_padding: tuple[int, ...] = ()


Geometry.__module__ = "sparsevox.ops"  # pickles refer to the public path


def get_conv_output_size(input_size: Axes, kernel_size: Axes, stride: Axes, padding: Axes, dilation: Axes) -> list[int]:
    """Returns the spatial shape after a regular convolution, for as many axes as `input_size` has."""
    axes = zip(input_size, kernel_size, stride, padding, dilation, strict=False)
    return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]


def get_deconv_output_size(
    input_size: Axes, kernel_size: Axes, stride: Axes, padding: Axes, dilation: Axes, output_padding: Axes
) -> list[int]:
    """Returns the spatial shape after a transposed convolution. As in spconv, `dilation` has no effect."""
    axes = zip(input_size, kernel_size, stride, padding, output_padding, strict=False)
    return [(n - 1) * s - 2 * p + k + extra for n, k, s, p, extra in axes]


def infer_output_shape(shape: list[int], geometry: Geometry) -> list[int]:
    """Like `_native.compute_output_shape`, without validation, and in arithmetic that torch.compile can trace."""
    kind, kernel, stride, padding, dilation, output_padding = geometry
    if kind == "submanifold":
        return shape
    if kind == "floor":
        return [(size + step - 1) // step for size, step in zip(shape, stride, strict=True)]
    if kind.endswith("_onto_grid"):
        return list(output_padding)
    if kind == "transposed":
        return get_deconv_output_size(shape, kernel, stride, padding, dilation, output_padding)
    return get_conv_output_size(shape, kernel, stride, padding, dilation)
