"""The settings that allow TF32 in float32 convolutions."""

import sys

import torch


def is_tf32_allowed() -> bool:
    """The extension calls this whenever it selects a float32 kernel."""
    spconv_constants = sys.modules.get("sparsevox.dropin.constants")
    if spconv_constants is not None and spconv_constants.SPCONV_ALLOW_TF32:
        return True
    # Unlike `allow_tf32`, this reflects each of torch's ways to set the precision.
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
