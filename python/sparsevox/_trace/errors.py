"""The error for what an engine cannot express, with the line of the user's code that caused it."""

from __future__ import annotations

import linecache
import sys
from types import FrameType
from typing import Any, NamedTuple, NoReturn

_LIBRARY_PACKAGES = {"sparsevox", "torch", "numpy", *sys.stdlib_module_names}


class Location(NamedTuple):
    """A line of source code."""

    filename: str
    line_number: int

    def __str__(self) -> str:
        source = linecache.getline(self.filename, self.line_number).strip()
        return f'\n  File "{self.filename}", line {self.line_number}\n    {source}'.rstrip()


def get_package(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def is_user_namespace(namespace: dict[str, Any]) -> bool:
    return get_package(namespace) not in _LIBRARY_PACKAGES


def find_user_frame() -> FrameType:
    """The innermost frame that belongs neither to torch nor to this package."""
    frame = sys._getframe()
    while frame.f_back is not None and not is_user_namespace(frame.f_globals):
        frame = frame.f_back
    return frame


def find_user_location() -> Location:
    frame = find_user_frame()
    return Location(frame.f_code.co_filename, frame.f_lineno)


def is_called_by_model() -> bool:
    """Whether the tracer's caller is outside this package, whose own layers compute the same for any size."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return get_package(frame.f_globals) != "sparsevox"


class UnsupportedError(NotImplementedError):
    """`operation` is the torch function whose arguments `description` refers to, once that is known."""

    def __init__(self, description: str, location: Location | None = None) -> None:
        super().__init__(description)
        self.description, self.location = description, location or find_user_location()
        self.operation: str | None = None

    def __str__(self) -> str:
        is_named = self.operation is None or f"`{self.operation}`" in self.description
        context = "" if is_named else f" (in `{self.operation}`)"
        return f"an engine cannot express {self.description}{context}{self.location}"


def raise_unsupported(description: str) -> NoReturn:
    raise UnsupportedError(description)
