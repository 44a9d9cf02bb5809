"""Calls of the registered operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .compat import BelowAutograd, get_dual_level
from .sites import KernelMap

_pool = torch.ops.sparsevox.pool.default


def call_operator(op: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Calls `op`, and skips its autograd kernel if no derivative can be recorded."""
    if is_compiling() or torch.is_grad_enabled() or get_dual_level() >= 0:
        return op(*arguments)
    with BelowAutograd():
        return op(*arguments)


def pool(features: Tensor, kernel_map: KernelMap, reduce: str) -> Tensor:
    return call_operator(_pool, features, kernel_map.parts, reduce)
