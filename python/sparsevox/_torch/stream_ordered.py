"""Cached GPU buffers that order themselves across streams and CUDA graph captures."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _native
from .compat import DisableTorchFunction, FakeTensor
from .traced import TracedTensor


def has_data(tensor: Tensor) -> bool:
    """Whether `tensor` has real memory, unlike the tensors of a trace."""
    with DisableTorchFunction():
        return not (tensor.is_meta or isinstance(tensor, (FakeTensor, TracedTensor)))


def record_fence(tensor: Tensor) -> _native.Fence | None:
    """A fence on the current stream of the GPU that holds `tensor`, if any does."""
    if (type(tensor) is Tensor or has_data(tensor)) and tensor.is_cuda:
        return _native.Fence(tensor.get_device())
    return None


def is_usable(fence: _native.Fence | None) -> bool:
    """Whether the work before `fence` runs before the current stream's. That of another capture may never run."""
    if fence is None or fence.capture_id is None:
        return True
    stream = fence.get_other_stream()
    return stream is None or stream[1] == fence.capture_id


class StreamOrdered:
    """Buffers that users cannot see, so that they can neither wait for them nor call `record_stream` on them.

    `fence` follows the kernels that write them. It is `None` on the CPU, and under torch.compile. `parts` may be
    empty if there is a `native` object.
    """

    __slots__ = ("_acquired_streams", "_parts", "fence", "native")

    def __init__(self, parts: list[Tensor], native: Any, fence: _native.Fence | None) -> None:
        self._parts = parts
        self.native = native
        self.fence = fence
        self._acquired_streams: tuple[tuple[int, int | None], ...] = ()

    @property
    def parts(self) -> list[Tensor]:
        """The list that the operators take, acquired for the current stream."""
        if not is_compiling():
            self.acquire()
            if not self._parts:
                with torch.inference_mode(False):
                    self._parts = self.native.export_parts()
        return self._parts

    def acquire(self) -> None:
        """Orders the current stream after the writes, and the reuse of the memory after that stream's work."""
        fence = self.fence
        if fence is None or (stream := fence.get_other_stream()) is None or stream in self._acquired_streams:
            return
        self._acquire_after(fence)
        self._acquired_streams += (stream,)

    def publish(self, tensors: list[Tensor]) -> _native.Fence | None:
        """Makes `tensors`, just derived from these buffers, behave like results of the layer that created those.

        Users order their streams after that layer, which does not order them after this work, so it blocks the host.
        During a capture it cannot, and returns a fence that identifies the capture.
        """
        fence = record_fence(tensors[0])
        if fence is None or fence.capture_id is not None:
            return fence
        fence.synchronize()
        if self.fence is not None and self.fence.stream != fence.stream:
            handle, device = self.fence.stream, tensors[0].device
            stream = torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
            for tensor in tensors:
                tensor.record_stream(stream)
        return None

    def _acquire_after(self, fence: _native.Fence) -> None:
        fence.order_current_stream(self)
        for buffer in self._parts or self.native.get_buffers():
            if buffer.is_cuda:
                buffer.record_stream(torch.cuda.current_stream(buffer.device))
