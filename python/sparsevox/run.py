"""usage: python -m sparsevox.run [--torchsparse VERSION] script.py [argument ...]
       python -m sparsevox.run [--torchsparse VERSION] -m module [argument ...]

Runs Python with sparsevox instead of spconv, MinkowskiEngine and TorchSparse, in the script and in all its
subprocesses. VERSION is 2.1, the default, or 1.4.
"""

import os
import sys
from pathlib import Path

from ._install import TORCHSPARSE_VERSIONS


def main() -> None:
    arguments, version = sys.argv[1:], os.environ.get("SPARSEVOX_TORCHSPARSE_VERSION", TORCHSPARSE_VERSIONS[0])
    if arguments and arguments[0].startswith("--torchsparse="):
        arguments[:1] = arguments[0].split("=", 1)
    if arguments[:1] == ["--torchsparse"]:
        version, arguments = "".join(arguments[1:2]), arguments[2:]
    if version not in TORCHSPARSE_VERSIONS:
        sys.exit(f"--torchsparse: expected one of {TORCHSPARSE_VERSIONS}, got {version!r}")
    if not arguments:
        sys.exit(__doc__)
    if arguments[0] in ("-h", "--help"):
        print(__doc__, end="")
        return
    directories = [str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, directories))}
    environment["SPARSEVOX_TORCHSPARSE_VERSION"] = version
    os.execve(sys.executable, [sys.executable, *arguments], environment)


if __name__ == "__main__":
    main()
