"""Conversion of torch tensors to `cumm.tensorview` tensors, and queries of the current CUDA device."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..dropin.cumm import tensorview


def torch_tensor_to_tv(
    ten: Tensor,
    dtype: torch.dtype | None = None,
    shape: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
) -> tensorview.Tensor:
    """Returns a view of the memory of `ten`, reinterpreted with `dtype`, `shape` and `stride` where they are given."""
    view = ten.detach() if dtype is None else ten.detach().view(dtype)
    if stride is not None:
        view = view.as_strided(view.shape if shape is None else shape, stride)
    elif shape is not None:
        view = view.view(*shape)
    return tensorview.Tensor(view if view.is_cuda else view.numpy())


def torch_tensors_to_tv(*tens: Tensor) -> Iterator[tensorview.Tensor]:
    return map(torch_tensor_to_tv, tens)


def get_current_stream() -> int:
    """Returns the handle of torch's current CUDA stream."""
    return int(torch.cuda.current_stream().cuda_stream)


def get_arch() -> tuple[int, int]:
    """Returns the compute capability of the current CUDA device."""
    return torch.cuda.get_device_capability()
