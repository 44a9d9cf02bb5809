"""The API of TorchSparse, which `import torchsparse` resolves to after `install_as_torchsparse()`.

It follows release 2.1, unless `install_as_torchsparse(version="1.4")` has been called. See docs/torchsparse.md.
"""

from typing import Any

from .. import _install
from .._lattice.names import define_missing_name_handler
from .._trace.compiled import compile as compile
from . import backend, backends, nn, utils
from .operators import cat, generative_add
from .tensor import PointTensor, SparseTensor

__all__ = ["PointTensor", "SparseTensor", "backend", "backends", "cat", "generative_add", "nn", "tune", "utils"]
_raise_missing_name = define_missing_name_handler(__name__, "torchsparse.md")


def tune(*args: Any, **kwargs: Any) -> None:
    """Has no effect: kernels are selected without timing, so that results are deterministic."""


def __getattr__(name: str) -> str:
    return f"{_install.torchsparse_version}.0" if name == "__version__" else _raise_missing_name(name)
