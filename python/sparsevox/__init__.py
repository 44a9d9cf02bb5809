"""Fast, repeatable sparse convolution for point clouds.

`sparsevox.pytorch` has the layers and `sparsevox.ops` the operators. Importing this package does not import torch.
"""

from ._install import install_as_minkowski, install_as_spconv, install_as_torchsparse
from ._native import __version__
from .engine import Engine, Voxelizer, load
from .points import read_point_cloud, read_points, voxelize, voxelize_dynamic

__all__ = [
    "Engine",
    "Voxelizer",
    "__version__",
    "install_as_minkowski",
    "install_as_spconv",
    "install_as_torchsparse",
    "load",
    "read_point_cloud",
    "read_points",
    "voxelize",
    "voxelize_dynamic",
]
