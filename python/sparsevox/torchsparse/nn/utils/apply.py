"""Applies a function to the features."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...tensor import SparseTensor


def fapply(input: SparseTensor, fn: Callable[..., Tensor], *args: Any, **kwargs: Any) -> SparseTensor:
    """Returns a tensor with the features `fn(input.feats, *args, **kwargs)`."""
    return input._replace_features(fn(input.feats, *args, **kwargs))
