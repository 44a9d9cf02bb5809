"""Convolutions. A kernel is `[taps, in, out]`, with the first spatial axis fastest."""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from .._lattice.conv import convolve_pointwise, convolve_taps, get_typical_geometry
from .._lattice.level import get_vector
from .._torch.compat import get_kernel_and_bias
from .._torch.precompile import KernelDescription, register_pending_layer
from .._torch.tap_order import get_tap_order
from .._torch.torch_compile import no_partial_graph
from ._layer import KernelMapLayer
from .common import ConvolutionMode
from .kernel_generator import KernelGenerator, list_cross_taps
from .sparse_tensor import SparseTensor, create_sparse_tensor


class _Convolution(KernelMapLayer):
    """`kernel_shape` is `[taps, in, out]`, `[in, out]` for a matrix product, or `[taps, channels]` with groups."""

    bias: nn.Parameter | None

    def __init__(
        self,
        channel_counts: tuple[int, int],
        groups: int | None,
        bias: bool,
        generator: KernelGenerator,
        is_transpose: bool,
    ) -> None:
        super().__init__(generator, is_transpose)
        (self.in_channels, self.out_channels), self._groups = channel_counts, groups
        tap_count = generator.kernel_volume
        self.use_mm = groups is None and tap_count == 1 and generator.requires_strided_coordinates
        kernel_shape = channel_counts if self.use_mm else (tap_count, *channel_counts[: 1 if groups else 2])
        self.kernel = nn.Parameter(torch.empty(kernel_shape))
        self.register_parameter("bias", nn.Parameter(torch.empty(1, self.out_channels)) if bias else None)
        self.reset_parameters(is_transpose)
        register_pending_layer(self)

    def _configure_kernel(self) -> None:
        self._tap_order = get_tap_order(self._window.kernel, True)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        channel_count = self.out_channels if is_transpose else self.in_channels
        bound = (channel_count * self.kernel_generator.kernel_volume) ** -0.5
        for parameter in (self.kernel, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def _describe_kernels(self, _: list[Any]) -> KernelDescription | None:
        geometry, channel_counts = (
            get_typical_geometry(self._window, self._stride),
            (self.in_channels, self.out_channels),
        )
        return None if self.use_mm else (self.kernel, geometry, self.is_transpose, channel_counts, self._groups or 1)

    def _fill_cube(self, kernel: Tensor) -> Tensor:
        """Returns the kernel of a cross as that of a cube, with zeros for the other taps."""
        taps = get_vector(list_cross_taps(self._window.kernel), kernel).long()
        return kernel.new_zeros(prod(self._window.kernel), *kernel.shape[1:]).index_copy(0, taps, kernel)

    @no_partial_graph
    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        """`coordinates` selects the output's: a tensor, a `CoordinateMapKey` or a `SparseTensor`."""
        self._prepare_call(input)
        features, (kernel, bias) = input._F, get_kernel_and_bias(self)
        bias = None if bias is None else bias.view(-1)
        if self.use_mm:
            return input._replace_features(convolve_pointwise(features, kernel, bias))
        row_bytes = max(self.in_channels, self.out_channels) * features.element_size()
        kernel_map, target = self._get_kernel_map(input, coordinates, row_bytes)
        kernel = self._fill_cube(kernel) if self._is_cross else kernel
        kernel = kernel.unsqueeze(1) if self._groups else kernel
        features = convolve_taps(features, kernel, self._tap_order, bias, kernel_map, self._groups or 1)
        return create_sparse_tensor(features, input._manager, target)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {super().extra_repr()}"


class MinkowskiConvolutionBase(_Convolution):
    """The base of the regular and the transposed convolutions. `convolution_mode` has no effect."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: Any = -1,
    ) -> None:
        generator = kernel_generator or KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
        generator.expand_coordinates = expand_coordinates
        super().__init__((in_channels, out_channels), None, bias, generator, is_transpose)
        self.convolution_mode = convolution_mode


class _DirectedConvolution(MinkowskiConvolutionBase):
    is_transpose = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        settings = (in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator)
        super().__init__(*settings, self.is_transpose, expand_coordinates, convolution_mode, dimension)


class MinkowskiConvolution(_DirectedConvolution):
    """Outputs the input's coordinates, rounded down to multiples of the new tensor stride."""


class MinkowskiConvolutionTranspose(_DirectedConvolution):
    """Outputs the manager's coordinates of the new tensor stride, and generates them if it has none."""

    is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """Outputs every sum of an input coordinate and a kernel offset."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        settings = (in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator)
        super().__init__(*settings, True, True, convolution_mode, dimension)


class MinkowskiChannelwiseConvolution(_Convolution):
    """A depthwise convolution. Its kernel is `[taps, channels]`."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        generator = kernel_generator or KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
        super().__init__((in_channels, in_channels), in_channels, bias, generator, False)


class MinkowskiDepthwiseConvolution(MinkowskiChannelwiseConvolution):
    """The name in ConvNeXt V2's fork of MinkowskiEngine. `convolution_mode` and `use_cuda_kernel` have no effect."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int = -1,
        use_cuda_kernel: bool = True,
    ) -> None:
        super().__init__(in_channels, kernel_size, stride, dilation, bias, kernel_generator, dimension)
