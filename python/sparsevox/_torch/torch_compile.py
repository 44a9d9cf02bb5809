"""Under torch.compile, a layer is either fully traced or run eagerly: it never contains a graph break."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from .compat import is_jit_tracing

Function = TypeVar("Function", bound=Callable[..., Any])


def reject_torchscript() -> None:
    """Raises under `torch.jit.trace`, which drops the tensor lists that operators return and records invalid graphs."""
    if not is_dynamo_compiling() and is_jit_tracing():
        advice = "use torch.export, or sparsevox.pytorch.compile and its model file"
        raise NotImplementedError(f"torch.jit.trace cannot record sparse layers: {advice}")


def no_partial_graph(function: Function) -> Function:
    """Makes torch.compile trace all of `function`, or else run all of it eagerly."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # Dynamo skips a frame that names neither a tensor nor `torch`, and then compiles its callees one by one.
        if torch.compiler.is_dynamo_compiling():
            from . import dynamo

            if not dynamo.can_trace_sites():
                return dynamo.call_without_dynamo(function, *args, **kwargs)
        return function(*args, **kwargs)

    # torch.compile limits the number of cache entries for each code object.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return cast(Function, update_wrapper(wrapper, function))
