"""Forward-mode differentiation raises. Otherwise torch would treat a custom operator's tangent as zero."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .compat import get_dual_level


def reject_tangents(name: str, arguments: Iterable[Any], start: int = 0) -> None:
    """Raises if one of `arguments` has a tangent. The message numbers them from `start`."""
    if get_dual_level() < 0:
        return
    for index, argument in enumerate(arguments, start):
        if isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None:
            raise NotImplementedError(f"{name} has no forward-mode derivative, but argument {index} has a tangent")


class TangentCheckingLibrary(torch.library.Library):
    """Registers autograd kernels that call `reject_tangents` first."""

    def __init__(self, namespace: str) -> None:
        super().__init__(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]

    def impl(self, op_name: Any, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        name = f"{self.ns}::{op_name}"

        def check_and_call(keyset: Any, *arguments: Any) -> Any:
            reject_tangents(name, arguments)
            return fn(keyset, *arguments)

        super().impl(op_name, check_and_call, *args, **kwargs)  # type: ignore[no-untyped-call]
