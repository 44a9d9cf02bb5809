"""Inference engines for NumPy arrays and torch tensors. Only torch inputs import torch. See docs/engine.md."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from functools import cache
from os import PathLike
from typing import Any, NamedTuple, TypeVar

import numpy as np

from . import _native
from ._nvrtc import add_wheel_nvrtc_directories

__all__ = ["Engine", "Sparse", "Status", "Voxelizer", "load"]

Result = TypeVar("Result")


class Sparse(NamedTuple):
    """A sparse output: `[N, C]` features at int32 `[N, 1 + D]` indices, in grids of `spatial_shape`."""

    features: Any
    indices: Any
    spatial_shape: list[int]


class Voxelizer(NamedTuple):
    """How an engine converts points to its input, as `sparsevox.voxelize` does.

    `voxel_size` and `point_range` are x first. `axis_order`, "zyx" or "xyz", is that of the model's indices.
    """

    voxel_size: Sequence[float]
    point_range: Sequence[float]
    max_points: int | None = None
    max_voxels: int | None = None
    axis_order: str = "zyx"


class Status(IntEnum):
    """The first element of the status that `Engine.enqueue` returns. The outputs are valid only with `DONE`."""

    DONE = 0
    OUTGROWN = 1
    """The frame has more sites than were reserved, or has duplicate sites while the reserved frame had none."""
    INVALID = 2
    """An index is out of range, or `count` is negative or exceeds the input's row count."""


@cache
def _load_operator(name: str) -> Callable[..., Any]:
    """Returns a function that calls the engine operator `name` on torch tensors, without gradients."""
    import torch

    from ._torch.compat import get_dual_level
    from ._torch.tangents import reject_tangents

    operator = getattr(torch.ops.sparsevox, name).default

    def call_operator(features: Any, *arguments: Any) -> Any:
        if get_dual_level() >= 0:
            reject_tangents("sparsevox.Engine", (features,))
        return call_with_memory_retry(operator, features.detach(), *arguments)

    return call_operator


def _is_gpu_out_of_memory(error: Exception) -> bool:
    message = str(error).lower().replace("_", " ")
    return "out of memory" in message and "cuda" in message


def call_with_memory_retry(function: Callable[..., Result], *arguments: Any) -> Result:
    """Engines allocate from the driver. If that fails, this releases torch's cached GPU memory and calls once more.

    In a process that uses torch's CUDA backend, a second failure raises `torch.OutOfMemoryError`.
    """
    try:
        return function(*arguments)
    except (MemoryError, RuntimeError) as error:
        torch = sys.modules.get("torch")
        if torch is None or not _is_gpu_out_of_memory(error) or not torch.cuda.is_initialized():
            raise
    torch.cuda.empty_cache()
    try:
        return function(*arguments)
    except (MemoryError, RuntimeError) as error:
        if _is_gpu_out_of_memory(error):
            raise torch.OutOfMemoryError(str(error)) from None
        raise


def _to_float_array(values: Any) -> Any:
    array = np.asarray(values)
    if array.dtype.kind != "f" or array.itemsize > 8:
        raise ValueError(f"features: expected dtype float16, float32 or float64, got {array.dtype}")
    return np.require(array, array.dtype.newbyteorder("="), "A")


def _convert_array(name: str, values: Any, dtype: str) -> Any:
    """Returns `values` as an array of `dtype`, with float32 for bfloat16. Only floats may be rounded."""
    array = np.asarray(values)
    with np.errstate(invalid="ignore"):
        converted = np.require(array, "float32" if dtype == "bfloat16" else dtype, "A")
    if converted is not array and converted.dtype.kind != "f" and not np.array_equal(converted, array):
        raise ValueError(f"{name}: expected integers in the range of {dtype}, got {array[converted != array][0]}")
    return converted


def _convert_tensor(name: str, values: Any, dtype: str) -> Any:
    """Returns a torch tensor in `dtype`. Checking a narrowing to integers would synchronize, so that is an error."""
    torch = sys.modules["torch"]
    target = getattr(torch, dtype)
    if not isinstance(values, torch.Tensor):
        raise ValueError(f"{name}: expected a tensor, as the features are, got {type(values).__name__}")
    if not target.is_floating_point and torch.promote_types(values.dtype, target) != target:
        raise ValueError(f"{name}: expected dtype {dtype}, got {values.dtype}")
    return values.detach().to(target)


def _flatten_channels(values: Any) -> Any:
    """Returns `[rows]` or `[rows, ...]` as a matrix."""
    return values if values.ndim in (0, 2) else values.reshape(len(values), math.prod(values.shape[1:]))


def _to_sizes(spatial_shape: Sequence[int] | None) -> list[int]:
    return [] if spatial_shape is None else [int(size) for size in spatial_shape]


class Engine:
    """A fused network on one device, from `sparsevox.load` or `sparsevox.pytorch.compile`."""

    def __init__(self, native: _native.Engine, save_errors: Sequence[str] = ()) -> None:
        self._native, self._handle, self._save_errors = native, native.handle, tuple(save_errors)
        self.device = native.device
        self.dtype = native.dtype
        self.channels = native.channels
        self.spatial_shape = native.shape
        self._inputs, self._outputs = native.inputs, native.outputs
        self.inputs = [name for name, *_ in self._inputs]
        self.outputs = [name for name, *_ in self._outputs]

    def _convert_inputs(
        self, inputs: Mapping[str, Any] | None, is_points: bool, convert: Callable[[str, Any, str], Any]
    ) -> list[Any]:
        """Returns the values of `inputs` in the engine's order, dtypes and ranks."""
        if not self._inputs and not inputs:
            return []
        expected = {
            name: (dtype, shape) for name, dtype, shape, is_supplied in self._inputs if not (is_points and is_supplied)
        }
        inputs = inputs or {}
        if inputs.keys() != expected.keys():
            raise ValueError(f"inputs: expected the names {list(expected)}, got {list(inputs)}")
        converted = [(convert(name, inputs[name], dtype), shape) for name, (dtype, shape) in expected.items()]
        return [_flatten_channels(values) if len(shape) == 1 else values for values, shape in converted]

    def _call_operator(
        self,
        name: str,
        frame: tuple[Any, Any, int],
        option: Any,
        inputs: Mapping[str, Any] | None,
        spatial_shape: Sequence[int] | None,
    ) -> Any:
        features, indices, batch_size = frame
        if features.ndim > 2 and indices is not None:
            features = _flatten_channels(features)
        tensors = self._convert_inputs(inputs, indices is None, _convert_tensor)
        shape = _to_sizes(spatial_shape)
        return _load_operator(name)(features, indices, batch_size, self._handle, option, tensors, shape)

    def __call__(
        self,
        features: Any,
        indices: Any = None,
        batch_size: int = 1,
        *,
        inputs: Mapping[str, Any] | None = None,
        spatial_shape: Sequence[int] | None = None,
    ) -> dict[str, Any]:
        """Runs `[N, C]` features at `[N, 1 + D]` indices, or one point cloud if `indices` is None.

        `inputs` has a value for each name in `self.inputs` that the voxelizer does not supply. `spatial_shape` is the
        frame's, if the model accepts any.

        Each output is a `Sparse` or an array. torch tensors must be on the engine's device, and so are their
        results. Any other input is converted to NumPy arrays and returns arrays, with float32 for bfloat16.
        """
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(features, torch.Tensor):
            results = self._call_operator("_run_engine", (features, indices, batch_size), (), inputs, spatial_shape)
            return self._name_outputs(results, spatial_shape)
        features = _to_float_array(features)
        if indices is not None:
            indices = _convert_array("indices", indices, "int32")
            features = _flatten_channels(features) if features.ndim > 2 else features
        arrays, shape = self._convert_inputs(inputs, indices is None, _convert_array), _to_sizes(spatial_shape)
        results = call_with_memory_retry(self._native.run, features, indices, batch_size, arrays, shape)
        return self._name_outputs(results, spatial_shape)

    def reserve(
        self,
        features: Any,
        indices: Any = None,
        batch_size: int = 1,
        factor: float = 1.2,
        *,
        inputs: Mapping[str, Any] | None = None,
        spatial_shape: Sequence[int] | None = None,
    ) -> None:
        """Builds a new plan for frames of torch tensors with up to `factor` times the sites of this one."""
        self._call_operator("_reserve_engine", (features, indices, batch_size), factor, inputs, spatial_shape)

    def enqueue(
        self,
        features: Any,
        indices: Any = None,
        batch_size: int = 1,
        count: Any = None,
        *,
        inputs: Mapping[str, Any] | None = None,
        spatial_shape: Sequence[int] | None = None,
    ) -> tuple[dict[str, Any], Any]:
        """Enqueues a frame of CUDA tensors without synchronizing, as CUDA graph capture needs. Call `reserve` first.

        `count`, int32 `[1]`, is the number of valid rows. Sparse outputs are padded with indices of -1. The second
        result is int32 `[1 + outputs]`: a `Status`, which must be checked, and then each output's site count.
        An engine that a graph has captured keeps its memory until the process exits.
        """
        frame = (features, indices, batch_size)
        *tensors, status = self._call_operator("_enqueue_engine", frame, count, inputs, spatial_shape)
        return self._name_outputs(tensors, spatial_shape), status

    def infer_output_shapes(self, spatial_shape: Sequence[int]) -> list[list[int]]:
        """The spatial shape of each output, for a frame of `spatial_shape`."""
        return self._native.infer_output_shapes(_to_sizes(spatial_shape))

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the model file that `sparsevox.load`, Rust, C and the `sparsevox` command read."""
        if self._save_errors:
            raise ValueError(f"a model file cannot reproduce the model: {'; '.join(self._save_errors)}")
        self._native.save(path)

    def memory(self) -> int:
        """The bytes of weights and planned buffers that it holds on its device, which torch does not count."""
        return self._native.memory()

    def _name_outputs(self, tensors: list[Any], spatial_shape: Sequence[int] | None) -> dict[str, Any]:
        remaining = iter(tensors)
        shapes = None if spatial_shape is None else self.infer_output_shapes(spatial_shape)
        outputs: dict[str, Any] = {}
        for index, (name, is_sparse, shape) in enumerate(self._outputs):
            values = next(remaining)
            outputs[name] = (
                Sparse(values, next(remaining), shapes[index] if shapes else shape[:]) if is_sparse else values
            )
        return outputs

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_engine, (*self._native.to_graph(), self.device, self._save_errors)

    def __repr__(self) -> str:
        return (
            f"Engine({self.channels} channels on {self.spatial_shape} to {self.outputs}, {self.dtype}, {self.device})"
        )


def create_engine(network: _native.Network, device: str, save_errors: Sequence[str] = ()) -> Engine:
    """An engine of `network` on `device`. With `save_errors`, `save` raises."""
    add_wheel_nvrtc_directories()
    return Engine(call_with_memory_retry(_native.Engine, network, device), save_errors)


def _restore_engine(graph: str, arrays: dict[str, Any], device: str, save_errors: Sequence[str]) -> Engine:
    """Unpickles an engine. Pickles refer to this function by name."""
    add_wheel_nvrtc_directories()
    return Engine(call_with_memory_retry(_native.Engine.from_graph, graph, arrays, device), save_errors)


def load(path: str | PathLike[str], device: object = None, outputs: Sequence[str] | None = None) -> Engine:
    """The engine of a model file on `device`: "cpu", "cuda" or "cuda:N", and by default the first GPU if it is usable.

    With `outputs`, it computes only the outputs of these names. A file that is corrupt, inconsistent or from a newer
    release raises `OSError`.
    """
    add_wheel_nvrtc_directories()
    return Engine(call_with_memory_retry(_native.Engine.load, path, None if device is None else str(device), outputs))
