"""Which `indices` tensors users could have written without a version bump: through `.data`, NumPy or DLPack."""

from __future__ import annotations

import sys
import weakref
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .compat import get_storage_address, get_storage_use_count, get_tensor_use_count, is_transforming

# By `id`, because tensors compare elementwise.
exposed_tensors: dict[int, weakref.ref[Tensor]] = {}


def mark_exposed(indices: Tensor) -> None:
    """Records that a user has a reference to `indices`."""
    key, tensors = id(indices), exposed_tensors
    if key not in tensors:
        tensors[key] = weakref.ref(indices, lambda _: tensors.pop(key, None))


def _count_references(owner: Any, attribute: str) -> tuple[int, ...]:
    """The references to the tensor `attribute` of `owner` and to its storage, from Python and from C++."""
    tensor = getattr(owner, attribute)
    storage = tensor.untyped_storage()
    python_counts = sys.getrefcount(tensor), sys.getrefcount(storage)
    return *python_counts, get_tensor_use_count(tensor), get_storage_use_count(get_storage_address(storage))


@cache
def _get_exclusive_counts() -> tuple[int, ...]:
    return _count_references(SimpleNamespace(tensor=torch.empty(1, device="cpu")), "tensor")


def is_exclusive(owner: Any, attribute: str) -> bool:
    """Whether the memory of the tensor `attribute` of `owner` can be reached only through that attribute."""
    if type(getattr(owner, attribute)) is not Tensor or is_transforming():
        return False
    # A storage that cannot be resized belongs to another library, as after `torch.from_numpy`.
    is_resizable: bool = getattr(owner, attribute).untyped_storage().resizable()
    return is_resizable and _count_references(owner, attribute) == _get_exclusive_counts()
