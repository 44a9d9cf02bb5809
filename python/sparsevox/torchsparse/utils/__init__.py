"""Argument conversions, quantization and collation."""

from ..._lattice.names import define_missing_name_handler
from .utils import make_divisible, make_ntuple, make_tensor, to_dense

__all__ = ["make_divisible", "make_ntuple", "make_tensor", "to_dense"]
__getattr__ = define_missing_name_handler(__name__, "torchsparse.md")
