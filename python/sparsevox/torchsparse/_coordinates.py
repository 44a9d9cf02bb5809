"""The coordinate conventions of the two releases, and the link between a `coords` tensor and its level."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _install
from .._lattice.level import Level, divide_positions
from .._lattice.planning import Integers
from .._torch.compat import get_version
from .._torch.stream_ordered import has_data
from .._trace.row_order import require_distinct_if_reordered
from .._trace.samples import record_if_rebuilt


def is_legacy() -> bool:
    """Whether the conventions are those of 1.4: the batch index is last, and coordinates include the tensor stride."""
    return _install.torchsparse_version == "1.4"


def move_batch_first(coords: Tensor) -> Tensor:
    """Validates a user's coordinates, and returns them in int32 with the batch index first."""
    if not isinstance(coords, Tensor):
        raise TypeError(f"coords: expected a tensor, got {type(coords).__name__}")
    if coords.dtype != torch.int32 or coords.dim() != 2 or coords.shape[1] != 4:
        raise ValueError(f"coords: expected torch.int32 of shape [rows, 4], got {coords.dtype} {list(coords.shape)}")
    return coords.roll(1, 1) if is_legacy() else coords


def create_level(coords: Tensor, stride: Integers) -> Level:
    level = (Level.from_coordinates if is_legacy() else Level.from_cells)(move_batch_first(coords), stride)
    record_if_rebuilt(level)
    require_distinct_if_reordered(level)
    return level


def compute_coords(level: Level) -> Tensor:
    """Returns a new tensor of the level's coordinates, in the current conventions."""
    if is_legacy():
        return level.get_coordinates().roll(-1, 1)
    if level.lattice.spacing == level.stride:
        return level.get_cells()
    return divide_positions(level.get_coordinates(), level.stride)


class CoordinateSet:
    """A level, and the tensor that users see as its `coords`, which is created on first use."""

    __slots__ = ("level", "map_keys", "tensor", "version")

    def __init__(self, level: Level, tensor: Tensor | None = None) -> None:
        self.level, self.tensor = level, tensor
        # The keys of the kernel maps that layers have requested on these coordinates.
        self.map_keys: set[Hashable] = set()
        # An inference tensor has no version counter.
        self.version = None if tensor is None or tensor.is_inference() else get_version(tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the tensor has another version, and that of a modified tensor must not match the level.
        return CoordinateSet, (self.level, self.tensor if self.is_current(self.level.stride) else None)

    def get_tensor(self) -> Tensor:
        if self.tensor is None:
            with torch.inference_mode(False):
                tensor = compute_coords(self.level)
            self.level.sites.publish([tensor])
            self.version, self.tensor = get_version(tensor), tensor
        return self.tensor

    def is_current(self, stride: Integers) -> bool:
        """Whether the level has `stride`, and the tensor has not been modified."""
        tensor = self.tensor
        is_modified = tensor is not None and self.version is not None and get_version(tensor) != self.version
        return not is_modified and self.level.stride == stride

    def is_current_for(self, stride: Integers, map_key: Hashable) -> bool:
        """Like `is_current`, but it also detects writes that change no version, unless `map_key` has a cached map."""
        if not self.is_current(stride):
            return False
        tensor = self.tensor
        if tensor is None or map_key in self.map_keys or is_compiling() or not has_data(tensor):
            return True
        if self.level.is_traced() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
            return True
        return torch.equal(tensor, compute_coords(self.level))
