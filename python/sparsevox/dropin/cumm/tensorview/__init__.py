"""The array wrapper that the voxelizers of `spconv.utils` take and return."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from . import gemm

__all__ = ["Tensor", "from_numpy", "gemm"]


class Tensor:
    """A NumPy array, or the torch tensor that `cuda()` returns."""

    def __init__(self, data: Any) -> None:
        self.data = data

    @property
    def shape(self) -> list[int]:
        return list(self.data.shape)

    def dim(self, axis: int) -> int:
        return self.shape[axis]

    def cuda(self) -> Tensor:
        import torch

        return Tensor(torch.as_tensor(self.data, device="cuda"))

    def cpu(self) -> Tensor:
        return Tensor(self.data.cpu().numpy()) if hasattr(self.data, "cpu") else self

    def numpy_view(self) -> NDArray[Any]:
        array: NDArray[Any] = self.cpu().data
        return array

    def numpy(self) -> NDArray[Any]:
        """Returns a copy as a NumPy array."""
        return self.numpy_view().copy()


def from_numpy(array: NDArray[Any]) -> Tensor:
    """Wraps `array` without a copy."""
    return Tensor(array)
