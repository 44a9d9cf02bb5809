"""The hash by which a trace recognizes equal nodes, rows and tensors."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np


def compute_digest(value: Any) -> str:
    """A hash of a NumPy array, or of any other value's `repr`."""
    if isinstance(value, np.ndarray):
        return compute_digest((value.dtype.str, value.shape, hashlib.sha256(np.ascontiguousarray(value).data).digest()))
    return hashlib.sha256(repr(value).encode()).hexdigest()
