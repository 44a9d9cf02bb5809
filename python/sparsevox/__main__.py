"""The `sparsevox` command."""

import signal
import sys

from . import _native
from ._nvrtc import add_wheel_nvrtc_directories


def main() -> int:
    """Runs the command in `sys.argv` and returns its exit status."""
    # Python's own handler would not run until the command had finished.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    add_wheel_nvrtc_directories()
    return _native.run_command(["sparsevox", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
