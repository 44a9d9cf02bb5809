"""How sparse tensors on lattices take part in `compile`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from .._torch.sites import Sites
from .._torch.traced import TracedInt, TracedTensor


class SparseContainer:
    """An argument or a result of `compile` that consists of the features `F` and the coordinates `C`."""

    F: Any
    C: Any

    def _get_factory(self) -> Callable[[Tensor, Tensor], Any]:
        """Returns a function that builds such a container. It equals those of containers with the same settings."""
        raise NotImplementedError

    def _get_result_coordinates(self) -> Any:
        """Returns the values of `C`, computed from the sites if possible, so that a model file can return them."""
        return self.C


class EagerCallRequired(NotImplementedError):
    """No trace can give the result for these arguments, which are on `device`. A compiled call then runs eagerly."""

    def __init__(self, message: str, device: torch.device) -> None:
        super().__init__(message)
        self.device = device


class TracedSequence:
    """A Python object in a trace, whose length is the first size of its `shape`."""

    shape: Any


def get_trace_state(tensor: Any) -> dict[str, Any] | None:
    """Returns a dict that lives as long as the trace of `tensor`, or None if `tensor` is not traced."""
    return tensor.graph.front_end_state if isinstance(tensor, TracedTensor) else None  # type: ignore[attr-defined]


def guard_value(value: Any) -> int:
    """Returns an integer that was read from a tensor. A trace is then valid only for it, but its model file for any."""
    if not isinstance(value, TracedInt):
        return int(value)
    example: int = value.value  # type: ignore[attr-defined]
    value.__eq__(example)  # a comparison adds the guard
    return example


def require_all_samples(tensor: Tensor) -> None:
    """Restricts the trace of `tensor` to inputs that have rows for each batch index below their largest."""
    cells = (get_trace_state(tensor) or {})["input_cells"]
    if not guard_value(torch.bincount(cells[:, 0]).all().int().item()):
        raise EagerCallRequired(
            "coordinates: global pooling expected an example with rows in every sample", cells.device
        )


def create_row_indices(sites: Sites) -> Tensor:
    """Returns the int32 index of each row."""
    buffer = sites.parts[2]
    if isinstance(buffer, TracedTensor):
        indices: Tensor = handle_torch_function(create_row_indices, (buffer,), buffer)
        return indices
    return torch.arange(sites.row_count, dtype=torch.int32, device=buffer.device)


def scatter_maxima(features: Tensor, index: Tensor, zeros: Tensor) -> Tensor:
    """Like `zeros.index_reduce` in a trace, but the first of tied rows gets the gradient, as from the operator."""
    maxima: Tensor = handle_torch_function(scatter_maxima, (index,), features, index, zeros)
    return maxima


def pass_to_engine(rows: Tensor) -> Tensor:
    """Returns `rows`. If a trace derives them from the arguments in a way that no layer can, they become an input."""
    if isinstance(rows, TracedTensor):
        rows = handle_torch_function(pass_to_engine, (rows,), rows)
    return rows
