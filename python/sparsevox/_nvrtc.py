"""Locates the NVRTC library that pip installed."""

import importlib.util
from pathlib import Path

from . import _native


def add_wheel_nvrtc_directories() -> None:
    """torch's CUDA wheels install NVRTC in a directory that depends on the CUDA version."""
    spec = importlib.util.find_spec("nvidia")
    for root in (spec and spec.submodule_search_locations) or ():
        for library in sorted(Path(root).glob("*/lib/libnvrtc.so.*"), reverse=True):
            _native.add_nvrtc_directory(library.parent)
