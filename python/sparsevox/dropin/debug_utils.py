"""Saves the arguments of a failed call for debugging."""

import pickle
import warnings
from pathlib import Path

from . import constants


def spconv_save_debug_data(data: object) -> None:
    """Pickles `data` to `SPCONV_DEBUG_SAVE_PATH` if that is set. A failure warns instead of raising."""
    if path := constants.SPCONV_DEBUG_SAVE_PATH:
        try:
            Path(path).write_bytes(pickle.dumps(data))
        except Exception as error:
            warnings.warn(f"SPCONV_DEBUG_SAVE_PATH: cannot save to {path!r}: {error}", stacklevel=2)
