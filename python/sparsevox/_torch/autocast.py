"""Casts of a layer's operands under autocast."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .compat import is_any_autocast_enabled


def get_autocast_dtype(features: Tensor) -> torch.dtype | None:
    """Returns the dtype that autocast casts a layer's operands to, or None if it does not apply."""
    if not is_any_autocast_enabled():
        return None
    device = "cuda" if features.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and features.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return None


@contextmanager
def disable_autocast() -> Iterator[None]:
    devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    for device in devices:
        torch.set_autocast_enabled(device, False)
    try:
        yield
    finally:
        for device in devices:
            torch.set_autocast_enabled(device, True)


def cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor if dtype is None or tensor.dtype == dtype else tensor.to(dtype)


def cast_vector(vector: Tensor | None, dtype: torch.dtype | None) -> Tensor | None:
    """Like `cast`, but keeps a float32 per-channel vector, which kernels read directly."""
    return vector if vector is None or dtype is None or vector.dtype == torch.float32 else cast(vector, dtype)
