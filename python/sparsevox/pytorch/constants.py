"""Properties of the installed torch."""

import re

import torch

PYTORCH_VERSION = [int(number) for number in re.findall(r"\d+", torch.__version__)[:3]]
TORCH_HAS_AMP = True


def is_amp_enabled() -> bool:
    """Returns whether CUDA autocast is enabled."""
    return torch.is_autocast_enabled()
