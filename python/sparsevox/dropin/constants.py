"""spconv's configuration constants."""

import os
from pathlib import Path

PACKAGE_NAME = "spconv"
PACKAGE_ROOT = Path(__file__).resolve().parent

# The weight layout of the checkpoints to load, used when a shape is ambiguous: KRSC, RSKC or RSCK.
SAVED_WEIGHT_LAYOUT = os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", "")
# The file that `debug_utils.spconv_save_debug_data` writes.
SPCONV_DEBUG_SAVE_PATH = os.environ.get("SPCONV_DEBUG_SAVE_PATH", "")

# The weight of every layer is `[out, *kernel, in]`.
ALL_WEIGHT_IS_KRSC = True
FILTER_HWIO = False

# Whether float32 convolutions may use TF32, whatever torch's own setting is.
SPCONV_ALLOW_TF32 = False

# These select among spconv's implementations. They have its defaults, and assigning them has no effect.
DISABLE_JIT = False
NDIM_DONT_CARE = 3
SPCONV_CPP_GEMM = True
SPCONV_CPP_INDICE_PAIRS = True
SPCONV_CPP_INDICE_PAIRS_IGEMM = False
SPCONV_DEBUG_CPP_ONLY = False
SPCONV_DEBUG_NVRTC_KERNELS = False
SPCONV_DEBUG_WEIGHT = False
SPCONV_DIRECT_TABLE_HASH_SIZE_SCALE = 1.1
SPCONV_DO_SORT = True
SPCONV_FX_TRACE_MODE = False
SPCONV_USE_DIRECT_TABLE = True
