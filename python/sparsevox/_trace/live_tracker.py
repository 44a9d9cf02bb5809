"""Recognizes the live tensors among the ordinary tensors that a trace encounters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.traced import TracedTensor
from .digest import compute_digest
from .errors import raise_unsupported
from .live import LiveTensor


def get_data_address(tensor: Tensor) -> int | None:
    """The address of its storage, if it has elements."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided and tensor.numel() else None


def get_layout_key(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for two tensors of one storage that have the same elements at the same indices."""
    strides = tuple(stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size != 1)
    return tensor.storage_offset(), tensor.shape, strides, tensor.dtype


class LiveTracker:
    """`sources` stand for the model's tensors in the traced copy, and `requires_grad` has a flag for each."""

    def __init__(self, sources: Sequence[Tensor], requires_grad: Sequence[bool]) -> None:
        self.source_count = len(sources)
        # The entries keep their tensors alive, so that no identifier or address is used again.
        self._entries_by_id: dict[int, tuple[Tensor, LiveTensor]] = {}
        self._entries_by_address: dict[int, dict[tuple[Any, ...], LiveTensor]] = {}
        # The identifiers of the call's own tensors, which only the tracer reads.
        self.argument_ids: set[int] = set()
        # By digest, the tensors whose values the trace depends on, with a copy of those values.
        self.guards: dict[str, tuple[LiveTensor, Tensor]] = {}
        # The counter of batches that a batch norm module has incremented, until its operation follows.
        self.batch_count: LiveTensor | None = None
        for index, (tensor, flag) in enumerate(zip(sources, requires_grad, strict=True)):
            fields = tuple(tensor.shape), tensor.dtype, flag
            self.add(tensor, LiveTensor("source", *fields, compute_digest((index, fields)), index=index))

    def add(self, tensor: Tensor, live: LiveTensor) -> None:
        self._entries_by_id[id(tensor)] = tensor, live
        if address := get_data_address(tensor):
            self._entries_by_address.setdefault(address, {}).setdefault(get_layout_key(tensor), live)

    def find(self, value: Any) -> LiveTensor | None:
        """The live tensor that `value` is, or None for a proxy, a constant or any other value."""
        if not isinstance(value, Tensor) or isinstance(value, TracedTensor):
            return None
        if id(value) in self._entries_by_id:
            return self._entries_by_id[id(value)][1]
        if id(value) in self.argument_ids:
            return None
        if entries := self._entries_by_address.get(get_data_address(value) or 0):
            # `Tensor.data` creates an alias without an operation, and a closure may hold the model's own tensor.
            live = entries.get(get_layout_key(value))
            if live is None:
                raise_unsupported("a view of a parameter or a buffer that the call has not created")
            return live if value.requires_grad else live.detach()
        if value.requires_grad:
            raise_unsupported("a tensor that requires a gradient, other than an argument or a parameter of the model")
        return None

    def find_view_base(self, tensor: Tensor, operand: LiveTensor) -> LiveTensor | None:
        """The earlier tensor that `tensor`, which is a view of `operand`, equals."""
        base = self._entries_by_address.get(get_data_address(tensor) or 0, {}).get(get_layout_key(tensor))
        while operand is not base and operand.kind == "view":
            operand = operand.operands[0]
        return base if operand is base else None

    def specialize(self, value: Any, allows_gradient: bool = False) -> None:
        """If `value` is a live tensor, restricts the trace to calls in which it has its current values."""
        live = self.find(value)
        if live is not None and live.digest not in self.guards:
            if live.requires_grad and not allows_gradient:
                raise_unsupported("reading the values of a parameter that requires a gradient")
            self.guards[live.digest] = live, value.detach().clone()
