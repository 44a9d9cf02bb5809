"""Imported only while torch.compile traces, because these decorators load the compiler."""

from collections.abc import Callable
from typing import Any

import torch

from .compat import allows_dynamic_output_shapes


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def can_trace_sites() -> bool:
    """Whether this trace accepts operators whose output shapes depend on data, as with `fullgraph=True`."""
    return torch.compiler.is_exporting() or allows_dynamic_output_shapes()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def call_without_dynamo(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return function(*arguments, **keywords)
