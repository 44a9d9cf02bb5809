"""The properties of a call that a trace may depend on, in a form that later calls are compared with."""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._lattice.tracing import SparseContainer
from .._tensor.sparse_tensor import SparseConvTensor
from .._torch.compat import is_any_autocast_enabled
from .errors import raise_unsupported
from .proxy import Path

MISSING = object()
SCALAR_TYPES = (type(None), bool, int, float, str, bytes, Enum, torch.dtype, torch.device)


def get_argument(arguments: tuple[Any, ...], path: Path) -> Any:
    position, key, attribute = path
    value = arguments[position] if key is MISSING else arguments[position].get(key, MISSING)
    return value if attribute is None else getattr(value, attribute)


def get_autocast_dtypes() -> dict[str, torch.dtype]:
    """The dtype of each type of device on which autocast is enabled."""
    return {device: torch.get_autocast_dtype(device) for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)}


def get_call_context(arguments: tuple[Any, ...], keywords: tuple[str, ...]) -> tuple[Any, ...]:
    """The types of the arguments, the names of the keyword arguments, and torch's state that affects dtypes."""
    autocast_state = is_any_autocast_enabled() and get_autocast_dtypes()
    return tuple(map(type, arguments)), keywords, autocast_state, torch.get_default_dtype()


def get_signature(value: Any) -> Any:
    """Everything that a trace can observe of an argument, except for its row count and its spatial shape."""
    if isinstance(value, SparseConvTensor):
        features = value._features
        return features.dtype, features.device, features.shape[1:], len(value._shape), value.batch_size
    if isinstance(value, SparseContainer):
        return get_signature(value.F), get_signature(value.C), value._get_factory()
    if isinstance(value, Tensor):
        return value.dtype, value.device, value.shape[1:], value.dim() or get_constant_signature(value.item())
    return get_constant_signature(value)


def get_constant_signature(value: Any) -> Any:
    """Distinguishes 1, True and 1.0, and 0.0 from -0.0. NaN equals itself."""
    if isinstance(value, float):
        return type(value), value.hex()
    if value is MISSING or isinstance(value, SCALAR_TYPES):
        return type(value), value
    if isinstance(value, (np.ndarray, np.generic)):
        contents = get_constant_signature(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return type(value), value.dtype.str, value.shape, contents
    if isinstance(value, (list, tuple)):
        return type(value), [get_constant_signature(each) for each in value]
    raise_unsupported(f"an input of type {type(value).__name__}, other than as an argument or an entry of a dict")


def get_size_list_signature(value: Any) -> Any:
    """The type and the length of a list of integers that could be a spatial shape, and None for any other value."""
    is_size_list = type(value) in (list, tuple, torch.Size) and 1 < len(value) < 5 and {*map(type, value)} == {int}
    return (type(value), len(value)) if is_size_list else None


def has_no_rows(tensor: Tensor) -> bool:
    return not tensor.shape[0]
