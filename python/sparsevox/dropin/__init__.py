"""The package that `import spconv` resolves to after `sparsevox.install_as_spconv()`."""

from . import constants
from .core import AlgoHint, ConvAlgo

__all__ = ["SPCONV_VERSION_NUMBERS", "AlgoHint", "ConvAlgo", "constants"]

# The spconv release whose API this implements. Frameworks parse it as a number, so it takes no suffix.
__version__ = "2.3.8"
SPCONV_VERSION_NUMBERS = [int(number) for number in __version__.split(".")]
