"""Live tensors, which each call of a trainable module reads again: the model's own, and those derived from them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._torch.autocast import disable_autocast
from .digest import compute_digest

LiveKind = Literal["source", "view", "cast", "computed"]


@dataclass(frozen=True, eq=False)
class LiveTensor:
    """`function` of `operands`. One of the kind "source" is instead the model's tensor at `index`."""

    kind: LiveKind
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    digest: str
    function: Callable[..., Tensor] = torch.clone
    operands: tuple[LiveTensor, ...] = ()
    index: int = -1

    def __repr__(self) -> str:
        return self.digest

    def _derive(self, description: Any, function: Callable[[Tensor], Tensor], **fields: Any) -> LiveTensor:
        fields = {"kind": "computed", "digest": compute_digest((self, description)), **fields}
        return replace(self, function=function, operands=(self,), **fields)

    def detach(self) -> LiveTensor:
        return self._derive("detach", Tensor.detach, requires_grad=False) if self.requires_grad else self

    def move_to(self, device: torch.device) -> LiveTensor:
        return self._derive(device, lambda tensor: tensor.to(device))

    def cast(self, dtype: torch.dtype) -> LiveTensor:
        requires_grad = self.requires_grad and dtype.is_floating_point
        return self._derive(dtype, lambda tensor: tensor.to(dtype), dtype=dtype, requires_grad=requires_grad)

    def reshape(self, shape: tuple[int, ...]) -> LiveTensor:
        return self if shape == self.shape else self._derive(shape, lambda tensor: tensor.reshape(shape), shape=shape)

    def take(self, positions: NDArray[np.int64]) -> LiveTensor:
        """The elements of a vector at `positions`, which may have any shape."""
        start, count = int(positions.flat[0]), positions.size
        if not np.array_equal(positions.reshape(-1), np.arange(start, start + count)):

            @cache
            def get_index(device: torch.device) -> Tensor:
                with torch.inference_mode(False):
                    return torch.tensor(positions, device=device)

            description = compute_digest(positions)
            return self._derive(description, lambda tensor: tensor[get_index(tensor.device)], shape=positions.shape)
        if (count,) == self.shape:
            return self.reshape(positions.shape)
        part = self._derive(range(start, start + count), lambda tensor: tensor.narrow(0, start, count), shape=(count,))
        return part.reshape(positions.shape)

    def remove_narrowing(self) -> LiveTensor:
        """The same tensor before a cast from float32 to 16 bits, which a layer of 16 bits applies itself."""
        if self.kind == "cast" and (self.operands[0].dtype, self.dtype.itemsize) == (torch.float32, 2):
            return self.operands[0]
        if self.kind == "view" and (wide := self.operands[0].remove_narrowing()) is not self.operands[0]:
            return replace(self, dtype=wide.dtype, operands=(wide,), digest=compute_digest((self, "wide")))
        return self


def list_dependencies(tensors: Iterable[LiveTensor]) -> list[LiveTensor]:
    """The distinct tensors among `tensors` and their operands, each after its own operands."""
    found: dict[str, LiveTensor] = {}

    def visit(tensor: LiveTensor) -> None:
        if tensor.digest not in found:
            for operand in tensor.operands:
                visit(operand)
            found[tensor.digest] = tensor

    for tensor in tensors:
        visit(tensor)
    return list(found.values())


class LiveProgram:
    """Computes live tensors with torch, so that autograd takes their gradients back to the model's parameters."""

    def __init__(self, results: Sequence[LiveTensor], source_count: int) -> None:
        slots: dict[str, int] = {}
        self._steps: list[tuple[Callable[..., Tensor], list[int], bool]] = []
        for tensor in list_dependencies(results):
            slots[tensor.digest] = tensor.index if tensor.kind == "source" else source_count + len(self._steps)
            if tensor.kind != "source":
                operands = [slots[operand.digest] for operand in tensor.operands]
                is_detached = not tensor.requires_grad and any(each.requires_grad for each in tensor.operands)
                self._steps.append((tensor.function, operands, is_detached))
        self._result_slots = [slots[tensor.digest] for tensor in results]

    def run(self, sources: list[Tensor]) -> list[Tensor]:
        values = sources
        if self._steps:
            values = sources.copy()
            with disable_autocast():
                for function, operands, is_detached in self._steps:
                    value = function(*map(values.__getitem__, operands))
                    values.append(value.detach() if is_detached else value)
        return list(map(values.__getitem__, self._result_slots))
