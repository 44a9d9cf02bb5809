"""The identity layer."""

from typing import TypeVar

from torch import nn

Size = TypeVar("Size")


class SizePreserving:
    """A mixin for layers whose input and output have the same spatial size."""

    def input_spatial_size(self, out_size: Size) -> Size:
        return out_size


class Identity(SizePreserving, nn.Identity):
    """Returns its input, sparse or dense."""
