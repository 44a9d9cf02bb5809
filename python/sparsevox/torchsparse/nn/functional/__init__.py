"""The functional forms of the layers, and conversions between points and voxels."""

from ...._lattice.names import define_missing_name_handler
from . import conv_config
from .activation import leaky_relu, relu, silu
from .conv import conv3d, spdownsample
from .conv_config import (
    ConvMode,
    Dataflow,
    get_conv_mode,
    get_downsample_mode,
    get_kmap_mode,
    set_conv_mode,
    set_downsample_mode,
    set_kmap_mode,
)
from .crop import spcrop
from .devoxelize import calc_ti_weights, spdevoxelize
from .hash import sphash, sphashquery
from .pooling import global_avg_pool, global_max_pool
from .voxelize import spcount, spvoxelize

__all__ = [
    "ConvMode",
    "Dataflow",
    "calc_ti_weights",
    "conv3d",
    "conv_config",
    "get_conv_mode",
    "get_downsample_mode",
    "get_kmap_mode",
    "global_avg_pool",
    "global_max_pool",
    "leaky_relu",
    "relu",
    "set_conv_mode",
    "set_downsample_mode",
    "set_kmap_mode",
    "silu",
    "spcount",
    "spcrop",
    "spdevoxelize",
    "spdownsample",
    "sphash",
    "sphashquery",
    "spvoxelize",
]
__getattr__ = define_missing_name_handler(__name__, "torchsparse.md")
