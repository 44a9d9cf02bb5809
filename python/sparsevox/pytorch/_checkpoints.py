"""Weights that were saved in the layouts of spconv 1.x, spconv 2.1 and mmcv."""

from torch import Tensor

from ..dropin import constants


def convert_weight_layout(name: str, saved: Tensor, shape: tuple[int, ...], pointwise: bool) -> Tensor:
    """Converts `saved` to `shape`, which is `[out, *kernel, in]`. If no layout matches, returns it unchanged."""
    c_out, *kernel, c_in = shape
    layouts = {"KRSC": shape, "RSCK": (*kernel, c_in, c_out), "RSKC": (*kernel, c_out, c_in)}
    declared = constants.SAVED_WEIGHT_LAYOUT
    if declared and declared not in layouts:
        raise ValueError(f"SPCONV_SAVED_WEIGHT_LAYOUT: expected one of {list(layouts)}, got {declared!r}")
    matching = [layout for layout, sizes in layouts.items() if sizes == tuple(saved.shape)]
    if not matching:
        return saved
    if pointwise:  # every version reads this memory as [in, out], regardless of its shape
        return saved.reshape(shape)
    if declared not in matching and matching == ["RSCK", "RSKC"] and c_in > 1:
        raise ValueError(
            f"{name}: shape {list(saved.shape)} matches two legacy layouts. Set SPCONV_SAVED_WEIGHT_LAYOUT to RSCK "
            "([*kernel, in, out]: spconv 1.x and mmcv) or to RSKC ([*kernel, out, in]: spconv 2.1)"
        )
    layout = declared if declared in matching else matching[0]
    return saved if layout == "KRSC" else saved.movedim(-1 if layout == "RSCK" else -2, 0)
