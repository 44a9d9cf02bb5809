"""Initialization of kernels."""

from torch import Tensor, nn


def kaiming_normal_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """`nn.init.kaiming_normal_` for `[taps, in, out]`. A matrix counts as `[out, in]`, as in MinkowskiEngine."""
    if tensor.dim() not in (2, 3) or mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f"expected 2 or 3 axes and the mode fan_in or fan_out, got {list(tensor.shape)} and {mode!r}")
    fan_in, fan_out = tensor.shape[::-1] if tensor.dim() == 2 else (len(tensor) * size for size in tensor.shape[1:])
    gain = nn.init.calculate_gain(nonlinearity, a)  # type: ignore[arg-type]
    return nn.init.normal_(tensor, 0, gain * (fan_in if mode.lower() == "fan_in" else fan_out) ** -0.5)
