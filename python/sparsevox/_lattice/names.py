"""The error for a name of another library that sparsevox does not implement."""

from collections.abc import Callable
from typing import NoReturn


def define_missing_name_handler(module_name: str, page: str) -> Callable[[str], NoReturn]:
    """Returns a module's `__getattr__`. `page` is the file in docs/ that lists the implemented names."""

    def raise_missing_name(name: str) -> NoReturn:
        raise AttributeError(f"{module_name} does not implement {name!r}: docs/{page} lists the supported names")

    return raise_missing_name
