"""The base classes by which layers recognize the values that `sparsevox.pytorch.compile` passes to them."""

import torch
from torch import Tensor


class TracedTensor(Tensor):
    """A tensor without data."""


class TracedInt(torch.SymInt):
    """An integer that changes with each frame. torch's argument parser accepts it as a size, without converting it."""
