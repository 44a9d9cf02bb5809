"""The settings of convolutions in 2.1. Only `kmap_mode` and `downsample_mode` have an effect."""

from __future__ import annotations

from enum import Enum
from typing import Any

KMAP_MODES = ("hashmap_on_the_fly", "hashmap")
DOWNSAMPLE_MODES = ("spconv", "minkowski")


class Dataflow(Enum):
    ImplicitGEMM = 0
    GatherScatter = 1
    FetchOnDemand = 2
    CodedCSR = 3


class ConvMode(Enum):
    mode0 = 0
    mode1 = 1
    mode2 = 2


class ConvConfig(dict[str, Any]):
    """A dict whose entries are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the configuration has no setting {name!r}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def copy(self) -> ConvConfig:
        return ConvConfig(self)


_default_config = ConvConfig(
    dataflow=Dataflow.ImplicitGEMM,
    ifsort=False,
    kmap_mode=KMAP_MODES[0],
    downsample_mode=DOWNSAMPLE_MODES[0],
    split_mask_num=1,
    split_mask_num_bwd=3,
    epsilon=0.0,
    mm_thresh=0,
    FOD_fusion=True,
)
_global_config: Any = None
_conv_mode = ConvMode.mode0


def require_mode(name: str, mode: str, modes: tuple[str, ...]) -> str:
    if mode not in modes:
        raise ValueError(f"{name}: expected one of {modes}, got {mode!r}")
    return mode


def get_modes(config: Any) -> tuple[str, str]:
    """Returns the `kmap_mode` and the `downsample_mode` of a layer whose own configuration is `config`, or None."""
    config = config or _global_config or _default_config
    return config.get("kmap_mode", KMAP_MODES[0]), config.get("downsample_mode", DOWNSAMPLE_MODES[0])


def get_default_conv_config(conv_mode: ConvMode = ConvMode.mode0, training: bool = False) -> ConvConfig:
    """Returns the configuration that applies if there is no global one. It is not a copy."""
    return _default_config


def get_global_conv_config() -> Any:
    return _global_config


def set_global_conv_config(conv_config: Any) -> None:
    global _global_config
    _global_config = conv_config


def clear_global_conv_config() -> None:
    set_global_conv_config(None)


def get_kmap_mode() -> str:
    return get_modes(_default_config)[0]


def set_kmap_mode(kmap_mode: str) -> None:
    """Sets it in the default configuration."""
    _default_config.kmap_mode = require_mode("kmap_mode", kmap_mode, KMAP_MODES)


def get_downsample_mode() -> str:
    return get_modes(_default_config)[1]


def set_downsample_mode(downsample_mode: str) -> None:
    """Sets it in the default configuration."""
    _default_config.downsample_mode = require_mode("downsample_mode", downsample_mode, DOWNSAMPLE_MODES)


def get_conv_mode() -> ConvMode:
    return _conv_mode


def set_conv_mode(conv_mode: ConvMode | int) -> None:
    global _conv_mode
    _conv_mode = ConvMode(conv_mode)
