"""Sparse convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from .._tensor.indice_data import IndiceData
from .._torch.batch_norm_function import apply_batch_norm, convolve_and_normalize
from .._torch.compat import get_weight_and_bias, has_no_forward_hooks, has_no_hooks
from .._torch.conv_function import convolve, convolve_fused, try_apply_epilogue
from .._torch.fusion import LOCAL_NORM_TYPES, match_epilogue, match_training_norm
from .._torch.precompile import KernelDescription, register_pending_layer
from .._torch.torch_compile import no_partial_graph
from ..dropin.constants import FILTER_HWIO as FILTER_HWIO
from ..dropin.core import ConvAlgo
from ..dropin.cumm.tensorview.gemm import Activation
from ._activation import apply_activation
from ._checkpoints import convert_weight_layout
from ._layer import KernelMapLayer
from .core import SparseConvTensor as SparseConvTensor
from .core import expand_nd
from .ops import require_channel_count

# Every layer call reads these, and a global is faster to read than an attribute.
_INT8 = torch.int8
_NO_ACTIVATION = Activation.None_


class SparseConvolution(KernelMapLayer):
    """The base of every convolution. Its weight is `[out, *kernel, in / groups]`.

    `algo`, `fp32_accum` and `large_kernel_fast_algo` have no effect: accumulation is always in float32 or wider.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Any = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        act_type: Activation = Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        record_voxel_count = record_voxel_count and not inverse
        super().__init__(ndim, kernel_size, stride, padding, dilation, subm, indice_key, algo, record_voxel_count, name)
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups: expected a divisor of {in_channels} and of {out_channels} channels, got {groups}"
            )
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.groups = groups
        self.output_padding = expand_nd(ndim, output_padding, "output_padding")
        self.transposed = transposed
        self.inverse = inverse
        self.fp32_accum = fp32_accum
        self.act_type = act_type
        self.act_alpha = act_alpha
        self.act_beta = act_beta
        preserves_sites = subm or (prod(self.stride) == 1 and not any(self.padding + self.output_padding))
        self.conv1x1 = preserves_sites and prod(self.kernel_size) == 1 and groups == 1
        self.weight_shape = self._get_weight_shape()
        self.weight = nn.Parameter(torch.empty(self.weight_shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(out_channels, device=device, dtype=dtype)) if bias else None
        )
        self.reset_parameters()
        register_pending_layer(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        vars(self).setdefault("weight_shape", self._get_weight_shape())  # pickles of 0.1.0 have none
        register_pending_layer(self)

    def _describe_kernels(self, pending_layers: list[Any]) -> KernelDescription | None:
        if self.conv1x1:
            return None
        candidates = (layer for layer in pending_layers if self.inverse and isinstance(layer, SparseConvolution))
        forward_layers = (layer for layer in candidates if layer.is_inverseable() and not layer.inverse)
        forward_layer = next((layer for layer in forward_layers if layer.indice_key == self.indice_key), self)
        channel_counts = self.in_channels, self.out_channels
        return self.weight, forward_layer._get_geometry(), self.inverse, channel_counts, self.groups

    def _get_weight_shape(self) -> list[int]:
        return [self.out_channels, *self.kernel_size, self.in_channels // self.groups]

    def reset_parameters(self) -> None:
        bound = (self.in_channels // self.groups * prod(self.kernel_size)) ** -0.5
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    def extra_repr(self) -> str:
        groups = f", groups={self.groups}" if self.groups > 1 else ""
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}{groups}, bias={self.bias is not None}"

    @no_partial_graph
    def forward(
        self,
        input: SparseConvTensor,
        add_input: SparseConvTensor | None = None,
        *,
        onto: SparseConvTensor | Tensor | None = None,
    ) -> SparseConvTensor:
        """Convolves, adds the bias and the features of `add_input`, and applies `act_type`.

        With `onto`, a sparse tensor or int32 indices on the output grid, the result has those rows in their order.
        """
        weight, bias = get_weight_and_bias(self)
        # An override with spconv's signature has no `onto` parameter.
        return (self._conv_forward if onto is None else partial(self._conv_forward, onto=onto))(
            self.training,
            input,
            weight,
            bias,
            add_input,
            name=self.name,
            sparse_unique_name=self._sparse_unique_name,
            act_type=self.act_type,
            act_alpha=self.act_alpha,
            act_beta=self.act_beta,
        )

    def _conv_forward(
        self,
        training: bool,
        input: SparseConvTensor,
        weight: Tensor,
        bias: Tensor | None,
        add_input: SparseConvTensor | None = None,
        *,
        name: str | None = None,
        sparse_unique_name: str = "",
        act_type: Activation = Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
        onto: SparseConvTensor | Tensor | None = None,
    ) -> SparseConvTensor:
        if not isinstance(input, SparseConvTensor):
            raise TypeError(f"input: expected a SparseConvTensor, got {type(input).__name__}")
        features = input._features
        if features.shape[-1] != self.in_channels:
            require_channel_count(features, weight.shape[-1] * self.groups)
        if features.dtype is _INT8:  # every floating-point dtype represents these exactly
            input = input.replace_feature(features.to(weight.dtype))
        is_pointwise = self.conv1x1
        if is_pointwise and onto is None:
            output = self._convolve_pointwise(input, weight, bias)
        else:
            kernel_map, sites, entries = (
                self._get_kernel_map(input) if onto is None else self._get_map_to_target(input, onto)
            )
            if is_pointwise:
                weight = weight.reshape(self.in_channels, self.out_channels).T.unsqueeze(1)
            output = input._with_sites(sites, convolve(input._features, weight, bias, kernel_map, self.groups), entries)
        if add_input is not None:
            output._features = output._features + add_input.features
        if act_type is not _NO_ACTIVATION:
            output._features = apply_activation(output._features, act_type, act_alpha)
        return output

    def _get_forward_entry(self, entry: IndiceData | None, x: SparseConvTensor) -> IndiceData:
        if entry is not None and type(entry) is not IndiceData:  # spconv's constructors take no batch size
            entry = entry.convert_for_layers(x.batch_size)
        return super()._get_forward_entry(entry, x)

    def _get_row_bytes(self, x: SparseConvTensor) -> int:
        return max(self.in_channels, self.out_channels) * x._features.element_size()

    def _convolve_pointwise(self, input: SparseConvTensor, weight: Tensor, bias: Tensor | None) -> SparseConvTensor:
        # spconv reads this weight's memory as [in, out], and trained checkpoints depend on it.
        features, matrix = input._features, weight.reshape(self.in_channels, self.out_channels)
        entry = input.find_indice_pair(self.indice_key) if self.inverse else None
        if entry is not None and entry.ksize == self.kernel_size:
            kernel_map, sites, entries = self._get_kernel_map(input)
            return input._with_sites(sites, convolve(features, matrix.T.unsqueeze(1), bias, kernel_map), entries)
        if features.shape != (expected := (input._get_row_count(), self.in_channels)):
            raise ValueError(f"features: expected shape {list(expected)}, got {list(features.shape)}")
        if type(features) is Tensor and features.is_cpu and features.dtype == matrix.dtype == torch.float16:
            # On most CPUs, torch.mm is about 40 times slower in float16 than in float32.
            product = torch.mm(features.float(), matrix.float())
            return input.replace_feature((product if bias is None else product + bias).to(features.dtype))
        return input.replace_feature(
            torch.mm(features, matrix) if bias is None else torch.addmm(bias, features, matrix)
        )

    def _try_fuse(self, input: Any, next_modules: Sequence[nn.Module]) -> tuple[SparseConvTensor, int] | None:
        if not next_modules or not isinstance(input, SparseConvTensor) or not self._is_fusable():
            return None
        features = input._features
        if features.shape[-1] != self.in_channels or features.dtype is _INT8:  # `_conv_forward` handles these
            return None
        if type(next_modules[0]) in LOCAL_NORM_TYPES and next_modules[0].training:
            return self._try_fuse_training(input, next_modules)
        epilogue, module_count = match_epilogue(next_modules)
        if not module_count:
            return None
        weight, bias = get_weight_and_bias(self)
        if torch.is_grad_enabled() and any(
            tensor is not None and tensor.requires_grad for tensor in (weight, features, bias, *epilogue[:4])
        ):
            return None
        if self.conv1x1:
            output = self._convolve_pointwise(input, weight, bias)
            result = try_apply_epilogue(output._features, epilogue)
            return (output, 0) if result is None else (output.replace_feature(result), module_count)
        kernel_map, sites, entries = self._get_kernel_map(input)
        features = convolve_fused(features, weight, bias, kernel_map, self.groups, epilogue)
        return input._with_sites(sites, features, entries), module_count

    def _try_fuse_training(
        self, input: SparseConvTensor, next_modules: Sequence[nn.Module]
    ) -> tuple[SparseConvTensor, int] | None:
        features = input._features
        norm = match_training_norm(next_modules, features)
        if norm is None or not has_no_hooks(self):
            return None
        weight, bias = get_weight_and_bias(self)
        # With fewer than two rows, the batch norm is not fused and torch handles it.
        if self.conv1x1:
            output = self._convolve_pointwise(input, weight, bias)
            if output._get_row_count() < 2:
                return output, 0
            output._features = apply_batch_norm(output._features, *norm)
        else:
            kernel_map, sites, entries = self._get_kernel_map(input)
            if sites.row_count < 2:
                return input._with_sites(sites, convolve(features, weight, bias, kernel_map, self.groups), entries), 0
            output = input._with_sites(
                sites, convolve_and_normalize(features, weight, bias, kernel_map, self.groups, norm), entries
            )
        return output, 1 + norm[2][1]

    def _is_fusable(self) -> bool:
        """Returns whether a call runs only the convolution: no override, activation or hook."""
        cls = type(self)
        if cls.forward is not _ORIGINAL_FORWARD or cls._conv_forward is not _ORIGINAL_CONV_FORWARD:
            return False
        return "_conv_forward" not in self.__dict__ and self.act_type is _NO_ACTIVATION and has_no_forward_hooks(self)

    def _convert_state_dict(self, state_dict: dict[str, Any], prefix: str) -> None:
        super()._convert_state_dict(state_dict, prefix)
        name, shape = prefix + "weight", tuple(self._get_weight_shape())
        if isinstance(state_dict.get(name), Tensor):
            state_dict[name] = convert_weight_layout(name, state_dict[name], shape, self.conv1x1)


SparseConvolutionBase = SparseConvolution
_ORIGINAL_FORWARD, _ORIGINAL_CONV_FORWARD = SparseConvolution.forward, SparseConvolution._conv_forward


class _Regular(SparseConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            *(self.ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias),
            transposed=self.transposed,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            record_voxel_count=record_voxel_count,
            name=name,
        )


class _Transposed(_Regular):
    transposed = True


class _Submanifold(SparseConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            *(self.ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias),
            subm=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
        )


class _Inverse(SparseConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        indice_key: str | None,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        groups: int = 1,
    ) -> None:
        super().__init__(
            *(self.ndim, in_channels, out_channels, kernel_size),
            groups=groups,
            bias=bias,
            inverse=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
        )


class SparseConv1d(_Regular):
    """Outputs every site whose kernel window contains an input site, in coordinate order."""

    ndim = 1


class SparseConv2d(_Regular):
    """Outputs every site whose kernel window contains an input site, in coordinate order."""

    ndim = 2


class SparseConv3d(_Regular):
    """Outputs every site whose kernel window contains an input site, in coordinate order."""

    ndim = 3


class SparseConv4d(_Regular):
    """Outputs every site whose kernel window contains an input site, in coordinate order."""

    ndim = 4


class SubMConv1d(_Submanifold):
    """Outputs the input's sites, in the same order. Stride and padding are ignored."""

    ndim = 1


class SubMConv2d(_Submanifold):
    """Outputs the input's sites, in the same order. Stride and padding are ignored."""

    ndim = 2


class SubMConv3d(_Submanifold):
    """Outputs the input's sites, in the same order. Stride and padding are ignored."""

    ndim = 3


class SubMConv4d(_Submanifold):
    """Outputs the input's sites, in the same order. Stride and padding are ignored."""

    ndim = 4


class SparseConvTranspose1d(_Transposed):
    """Outputs every site in the kernel window of an input site, in coordinate order."""

    ndim = 1


class SparseConvTranspose2d(_Transposed):
    """Outputs every site in the kernel window of an input site, in coordinate order."""

    ndim = 2


class SparseConvTranspose3d(_Transposed):
    """Outputs every site in the kernel window of an input site, in coordinate order."""

    ndim = 3


class SparseConvTranspose4d(_Transposed):
    """Outputs every site in the kernel window of an input site, in coordinate order."""

    ndim = 4


class SparseInverseConv1d(_Inverse):
    """Outputs the input sites of the layer that has the same `indice_key`."""

    ndim = 1


class SparseInverseConv2d(_Inverse):
    """Outputs the input sites of the layer that has the same `indice_key`."""

    ndim = 2


class SparseInverseConv3d(_Inverse):
    """Outputs the input sites of the layer that has the same `indice_key`."""

    ndim = 3


class SparseInverseConv4d(_Inverse):
    """Outputs the input sites of the layer that has the same `indice_key`."""

    ndim = 4


DEFAULT_SPARSE_CONV_TYPES = {
    cls for base in (_Regular, _Submanifold, _Transposed, _Inverse) for cls in base.__subclasses__()
} - {_Transposed}
