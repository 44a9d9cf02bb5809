"""Functions for writing layers."""

from .apply import fapply
from .kernel import get_kernel_offsets, list_kernel_offsets

__all__ = ["fapply", "get_kernel_offsets", "list_kernel_offsets"]
