"""What every PyTorch front end needs. Importing this registers the operators, their fake kernels and gradients."""

import torch

from .. import _native
from .._nvrtc import add_wheel_nvrtc_directories
from .tf32 import is_tf32_allowed

_native.register_operators()
_native.set_tf32_reader(is_tf32_allowed)
if torch.version.cuda:
    add_wheel_nvrtc_directories()

from . import detection_fakes, fakes, gradients  # noqa: E402, F401
