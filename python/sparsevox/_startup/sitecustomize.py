"""Runs when a Python process starts under `python -m sparsevox.run`, which adds its directory to PYTHONPATH."""

import importlib.util
import os
import sys
from importlib.machinery import PathFinder

# Python runs only the first module of this name, so this one runs the module that it shadows.
_shadowed = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != os.path.dirname(__file__)])
if _shadowed is not None and _shadowed.loader is not None:
    _shadowed.loader.exec_module(importlib.util.module_from_spec(_shadowed))

# Loaded without its package, which would import NumPy before the script has set its thread counts.
_spec = PathFinder.find_spec("sparsevox._install", [os.path.dirname(os.path.dirname(__file__))])
assert _spec is not None and _spec.loader is not None
_install = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_install)
_install.install_as_spconv()
_install.install_as_minkowski()
_install.install_as_torchsparse(os.environ.get("SPARSEVOX_TORCHSPARSE_VERSION", "2.1"))
