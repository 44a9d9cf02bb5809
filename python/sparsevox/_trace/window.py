"""The settings of `ops::Window2d`, from the arguments of torch's layers."""

from collections.abc import Sequence
from typing import Any


def to_pair(values: int | Sequence[int]) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * (2 // len(values))


def create_window(kernel: Any, stride: Any, padding: Any, dilation: Any = 1, **fields: Any) -> dict[str, Any]:
    window = {"kernel": to_pair(kernel), "stride": to_pair(stride or kernel), "dilation": to_pair(dilation)}
    paddings = [[amount, amount] for amount in to_pair(padding)]
    return {**window, "padding": paddings, "transposed": False, "output_padding": [0, 0], **fields}
