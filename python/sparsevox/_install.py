"""Makes the names `spconv`, `cumm`, `MinkowskiEngine` and `torchsparse` resolve to this package."""

import importlib
import importlib.util
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_MINKOWSKI_MODULES = {
    "MinkowskiCommon": "common",
    "MinkowskiCoordinateManager": "manager",
    "MinkowskiFunctional": "functional",
    "MinkowskiKernelGenerator": "kernel_generator",
    "MinkowskiNonlinearity": "nonlinearity",
    "MinkowskiNormalization": "normalization",
    "MinkowskiOps": "ops",
    "MinkowskiPooling": "pooling",
    "MinkowskiSparseTensor": "sparse_tensor",
    "MinkowskiTensor": "tensor",
    "MinkowskiTensorField": "tensor_field",
}
# The first matching prefix applies.
_SPCONV_ALIASES = {"spconv.pytorch": "sparsevox.pytorch", "spconv": "sparsevox.dropin", "cumm": "sparsevox.dropin.cumm"}
_MINKOWSKI_ALIASES = {
    **{f"MinkowskiEngine.{name}": f"sparsevox.minkowski.{module}" for name, module in _MINKOWSKI_MODULES.items()},
    "MinkowskiEngine": "sparsevox.minkowski",
    # MinkowskiEngine adds its directory to `sys.path`, so its modules are also top-level ones.
    **{name: f"sparsevox.minkowski.{module}" for name, module in _MINKOWSKI_MODULES.items()},
}
_TORCHSPARSE_ALIASES = {"torchsparse": "sparsevox.torchsparse"}

TORCHSPARSE_VERSIONS = ("2.1", "1.4")
# The release whose conventions `sparsevox.torchsparse` follows.
torchsparse_version = TORCHSPARSE_VERSIONS[0]


def resolve_alias(name: str, aliases: dict[str, str] = _SPCONV_ALIASES) -> str | None:
    prefixes = (prefix for prefix in aliases if name == prefix or name.startswith(prefix + "."))
    return next((aliases[prefix] + name.removeprefix(prefix) for prefix in prefixes), None)


class _AliasFinder(MetaPathFinder, Loader):
    """Binds the same module object to both names, so that classes and patches are shared."""

    def __init__(self, aliases: dict[str, str]) -> None:
        self._aliases = aliases

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        target_name = resolve_alias(fullname, self._aliases)
        target_spec = target_name and importlib.util.find_spec(target_name)
        if not target_spec:
            return None
        is_package = target_spec.submodule_search_locations is not None
        return ModuleSpec(fullname, self, origin=target_spec.origin, loader_state=target_name, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)

    def install(self, function_name: str) -> None:
        if self in sys.meta_path:
            return
        if imported_names := [name for name in self._aliases if name in sys.modules]:
            raise RuntimeError(f"{imported_names[0]} has already been imported: call {function_name}() first")
        sys.meta_path.insert(0, self)


_SPCONV_FINDER = _AliasFinder(_SPCONV_ALIASES)
_MINKOWSKI_FINDER = _AliasFinder(_MINKOWSKI_ALIASES)
_TORCHSPARSE_FINDER = _AliasFinder(_TORCHSPARSE_ALIASES)


def install_as_spconv() -> None:
    """Makes later imports of `spconv` and `cumm.tensorview` in this process resolve to sparsevox.

    Call it before anything imports spconv. `python -m sparsevox.run` also covers a script's subprocesses.
    """
    _SPCONV_FINDER.install("install_as_spconv")


def install_as_minkowski() -> None:
    """Makes later imports of `MinkowskiEngine` in this process resolve to `sparsevox.minkowski`.

    Call it before anything imports MinkowskiEngine. `python -m sparsevox.run` also covers a script's subprocesses.
    """
    _MINKOWSKI_FINDER.install("install_as_minkowski")


def install_as_torchsparse(version: str = "2.1") -> None:
    """Makes later imports of `torchsparse` in this process resolve to `sparsevox.torchsparse`.

    `version` is "2.1" or "1.4", and selects that release's conventions for the whole process. Call it before anything
    imports torchsparse. `python -m sparsevox.run` also covers a script's subprocesses.
    """
    global torchsparse_version
    if version not in TORCHSPARSE_VERSIONS:
        raise ValueError(f"version: expected one of {TORCHSPARSE_VERSIONS}, got {version!r}")
    _TORCHSPARSE_FINDER.install("install_as_torchsparse")
    if version != torchsparse_version and "torchsparse" in sys.modules:
        raise RuntimeError(f"version: torchsparse has already been imported as {torchsparse_version}, got {version!r}")
    torchsparse_version = version
