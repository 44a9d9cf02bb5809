"""Importing this registers `torch.ops.sparsevox`, with fake kernels and gradients. See docs/torch-ops.md."""

from . import _native
from ._torch.geometry import Geometry

__all__ = ["Geometry", "library_path"]


def library_path() -> str:
    """Returns the path of the shared library that contains the operators."""
    return _native.__file__
