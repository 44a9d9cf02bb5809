"""`SparseConvTensor`, whose public path is in `sparsevox.pytorch.core`."""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx import Node, Proxy
from torch.nn import Module

from .._torch.compat import UNPATCHED_MODULE_CALL, is_fx_symbolic_tracing
from .._torch.dispatch import call_operator
from .._torch.exposure import is_exclusive, mark_exposed
from .._torch.sites import Sites
from .._torch.torch_compile import no_partial_graph
from .._torch.traced import TracedInt, TracedTensor
from ..dropin.core import ConvAlgo
from ..dropin.tools import CUDAKernelTimer
from .fx import make_traceable, record_constant, record_construction
from .indice_data import IndiceData

_ops = torch.ops.sparsevox
_to_dense = _ops.to_dense.default
_DISABLED_TIMER = CUDAKernelTimer(False)


def _convert_to_int(name: str, value: Any) -> int:
    integer = int(value)
    if integer != value:
        raise ValueError(f"{name}: expected an integer, got {value}")
    return integer


def _convert_size(name: str, value: Any) -> Any:
    """Like `_convert_to_int`, but a size that `compile` traces stays symbolic."""
    if isinstance(value, TracedTensor) and not value.is_floating_point():
        value = value.item()
    return value if isinstance(value, TracedInt) else _convert_to_int(name, value)


def convert_to_int_list(name: str, values: Any) -> list[int]:
    if type(values) is not list and hasattr(values, "tolist"):
        values = values.tolist()
    integers = [*values]
    for value in integers:
        if type(value) is not int:
            return [_convert_size(name, value) for value in integers]
    return integers


class SparseConvTensor:
    """`[N, C]` features at int32 `[N, 1 + D]` indices: a batch index, then a position in `spatial_shape`.

    The first layer that reads the indices validates them. With `strict` the constructor validates them, and duplicate
    sites are an error. The other arguments after `indice_dict` have no effect.
    """

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Any,
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[str, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
        *,
        strict: bool = False,
    ) -> None:
        # torch.fx patches `Module.__call__` while it traces, which is faster to test than its thread-local flag.
        if Module.__call__ is not UNPATCHED_MODULE_CALL and is_fx_symbolic_tracing():
            options = {"grid": grid, "voxel_num": voxel_num, "indice_dict": indice_dict, "force_algo": force_algo}
            flags = {"benchmark": benchmark, "strict": strict}
            keywords: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
            keywords |= {name: value for name, value in flags.items() if value is not False}
            if record_construction(self, (features, indices, spatial_shape, batch_size), keywords):
                return
        self._features = features
        # None means the user-visible tensor of `_sites`, which is created lazily.
        self._indices: Tensor | None = indices
        self._sites: Sites | None = None
        self._shape = convert_to_int_list("spatial_shape", spatial_shape)
        self.batch_size = batch_size if type(batch_size) is int else int(_convert_size("batch_size", batch_size))
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid = grid
        self.voxel_num = voxel_num
        self.benchmark = benchmark
        self.benchmark_record: dict[str, Any] = {}
        self._timer: Any = _DISABLED_TIMER
        self.force_algo = force_algo
        self.int8_scale: Any = None
        if features.dim() != 2:
            raise ValueError(f"features: expected shape [rows, channels], got {list(features.shape)}")
        if indices.dtype != torch.int32:
            raise ValueError(f"indices: expected dtype torch.int32, got {indices.dtype}")
        if len(shape := indices.shape) != 2 or shape[1] != 1 + len(self._shape):
            expected = f"shape [rows, {1 + len(self._shape)}] for spatial_shape {self._shape}"
            raise ValueError(f"indices: expected {expected}, got {list(indices.shape)}")
        if self.batch_size < 1:
            raise ValueError(f"batch_size: expected at least 1, got {batch_size}")
        if strict:
            self._sites = Sites.from_indices(indices, self.batch_size, self._shape, strict=True)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__init__ is not SparseConvTensor.__init__:
            cls.__init__ = make_traceable(cls.__init__)  # type: ignore[method-assign]

    def __fx_create_arg__(self, tracer: Any) -> Node:
        """Represents in a torch.fx graph a tensor with constant indices. Its features may be a proxy."""
        constant = record_constant(tracer, self.replace_feature(torch.empty(0, 0)))
        arguments = (constant, tracer.create_arg(self._features))
        node: Node = tracer.create_node("call_method", "replace_feature", arguments, {})
        return node

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, value: Tensor) -> None:
        raise ValueError("features cannot be assigned: use x = x.replace_feature(features)")

    @property
    def indices(self) -> Tensor:
        if self._indices is not None:
            if not is_compiling():
                mark_exposed(self._indices)
            return self._indices
        assert self._sites is not None
        return self._sites.get_indices()

    @indices.setter
    def indices(self, value: Tensor) -> None:
        self._indices = value

    @property
    def spatial_shape(self) -> list[int]:
        return self._shape

    @spatial_shape.setter
    def spatial_shape(self, value: Any) -> None:
        self._shape = convert_to_int_list("spatial_shape", value)

    @property
    def thrust_allocator(self) -> object:
        """An opaque cache. Code that rebuilds a tensor field by field copies it, which preserves the kernel maps."""
        return self._sites

    @thrust_allocator.setter
    def thrust_allocator(self, value: object) -> None:
        self._indices = self.indices
        self._sites = value if isinstance(value, Sites) else None

    @property
    def spatial_size(self) -> int:
        return prod(self._shape)

    def replace_feature(self, feature: Tensor) -> SparseConvTensor:
        """Returns a tensor with the features `feature`, which shares this tensor's indices and `indice_dict`."""
        new = object.__new__(SparseConvTensor)
        new._features = feature
        new._indices = self._indices
        new._sites = self._sites
        new._shape = self._shape.copy()
        new.batch_size = self.batch_size
        new.indice_dict = self.indice_dict
        new.grid = self.grid
        new.voxel_num = self.voxel_num
        new.benchmark = self.benchmark
        new.benchmark_record = self.benchmark_record
        new._timer = self._timer
        new.force_algo = self.force_algo
        new.int8_scale = self.int8_scale
        return new

    def shadow_copy(self) -> SparseConvTensor:
        return self.replace_feature(self._features)

    def _with_sites(self, sites: Sites, features: Tensor, indice_dict: dict[str, IndiceData]) -> SparseConvTensor:
        """Returns a layer's output: `features` at `sites`, with this tensor's other attributes."""
        new = self.replace_feature(features)
        new._indices = None
        new._sites = sites
        new._shape = sites.shape.copy()
        new.indice_dict = indice_dict
        return new

    def _get_sites(self, candidate: Sites | None = None) -> Sites:
        """Returns the validated sites: the cached ones or a key's `candidate` if they match, otherwise new ones."""
        sites = self._sites
        if sites is not None and sites.is_valid_for(self._indices, self.batch_size, self._shape, candidate is not None):
            return sites.copy_for_trace() if is_compiling() else sites
        is_shared = is_compiling() or not is_exclusive(self, "_indices")
        indices = self.indices if self._indices is None else self._indices
        if candidate is not None and candidate.is_valid_for(indices, self.batch_size, self._shape, True):
            return candidate
        return Sites.from_indices(indices, self.batch_size, self._shape, is_shared=is_shared)

    def _get_row_count(self) -> int:
        if self._indices is not None:
            return self._indices.shape[0]
        assert self._sites is not None
        return self._sites.row_count

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_indices": self.indices, "_sites": None}

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self._features.shape}]"

    def find_indice_pair(self, key: str | None) -> IndiceData | None:
        return None if key is None else self.indice_dict.get(key)

    @no_partial_graph
    def dense(self, channels_first: bool = True) -> Tensor:
        """Returns contiguous `[B, C, *shape]` or `[B, *shape, C]`. A duplicate site gets its first row."""
        sites = self._get_sites()
        return call_operator(_to_dense, self._features, sites.parts, sites.batch_size, sites.shape, channels_first)

    @classmethod
    def from_dense(cls, x: Tensor) -> SparseConvTensor:
        """Converts the sites of `[B, *shape, C]` that have a nonzero channel, in coordinate order."""
        batch_size, shape = x.shape[0], x.shape[1:-1]
        indices = _ops.occupied.default(x.detach())
        if isinstance(x, Proxy):
            parts = _ops.sites.default(indices, batch_size, shape)
            return cls(_ops.sample_dense.default(x, parts), indices, shape, batch_size)
        sites = Sites.from_indices(indices, batch_size, list(shape), is_shared=False)
        sparse = cls(_ops.sample_dense.default(x, sites.parts), indices, list(shape), batch_size)
        sparse._sites = sites
        return sparse

    def select_by_index(self, valid_indices: Tensor) -> SparseConvTensor:
        """Returns the rows that a mask or a list of row indices selects, with an empty `indice_dict`."""
        new = self.replace_feature(self._features[valid_indices])
        new._indices, new._sites, new.indice_dict = self.indices[valid_indices], None, {}
        return new

    def minus(self) -> SparseConvTensor:
        return self.replace_feature(-self._features)

    def __add__(self, other: SparseConvTensor | Tensor) -> SparseConvTensor:
        """Adds row by row, without comparing coordinates. `functional.sparse_add` compares them."""
        return self.replace_feature(self._features + (other.features if isinstance(other, SparseConvTensor) else other))

    __radd__ = __add__

    def __iadd__(self, other: SparseConvTensor | Tensor) -> SparseConvTensor:
        self._features += other.features if isinstance(other, SparseConvTensor) else other
        return self

    @property
    def is_quantized(self) -> bool:
        return self._features.is_quantized

    def q_scale(self) -> float:
        return self._features.q_scale()

    def dequantize(self) -> SparseConvTensor:
        return self.replace_feature(self._features.dequantize())
