"""Records the Python code that a model executes, and so the names of the variables and attributes that it can read."""

from __future__ import annotations

import builtins
import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from torch import nn

from .errors import get_package, is_user_namespace

Namespace = dict[str, Any]
# What these packages read does not reach a result.
IGNORED_PACKAGES = ("importlib", "_frozen_importlib", "_frozen_importlib_external", "logging", "warnings")
# Code that has one of these names can read any attribute.
_REFLECTION_NAMES = {"vars", "__dict__", "attrgetter", "methodcaller", "__getattribute__", "__reduce_ex__"}


def _list_names(code: CodeType) -> list[str]:
    constants = (each for constant in code.co_consts for each in (constant if type(constant) is tuple else (constant,)))
    return [code.co_name, *code.co_names, *(each for each in constants if type(each) is str)]


def _list_global_reads(code: CodeType) -> list[str]:
    return [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]


class ExecutedCode:
    """Its attributes are complete once the block of `record` has ended."""

    def __init__(self) -> None:
        # The code outside torch, NumPy, this package and the standard library.
        self.user_code: set[CodeType] = set()
        # By address, the globals of that code, with the names that it reads in them.
        self.global_reads: dict[int, tuple[Namespace, set[str]]] = {}
        # The names in that code and in the standard library's functions that it calls, and those in all code.
        self.user_names: set[str] = set()
        self.all_names: set[str] = set()
        # Whether a function of that code can read attributes that it does not name, and whether one gets a module.
        self.uses_reflection = self.module_uses_reflection = False

    def _wrap_reader(self, reader: Callable[..., Any]) -> Callable[..., Any]:
        def read_attribute(owner: Any, name: str, /, *default: Any) -> Any:
            self.user_names.add(name)
            return reader(owner, name, *default)

        return read_attribute

    @contextmanager
    def record(self) -> Iterator[None]:
        """Records the calls of this thread. It adds names to modules' globals, so two blocks must not overlap."""
        # By the address of a code object, which is faster to hash. The first dict keeps the objects alive.
        codes: dict[int, CodeType] = {}
        user_callers: set[int] = set()
        standard_codes: set[int] = set()
        replaced: list[tuple[Namespace, str]] = []
        previous = sys.gettrace()

        def add_user_names(frame: FrameType) -> None:
            code, namespace = frame.f_code, frame.f_globals
            user_callers.add(id(code))
            self.user_names.update(_list_names(code))
            if not _REFLECTION_NAMES.isdisjoint(code.co_names):
                self.uses_reflection = True
                self.module_uses_reflection |= any(
                    issubclass(type(each), nn.Module) for each in frame.f_locals.values()
                )
            for name in ("getattr", "hasattr"):
                if name in code.co_names and name not in namespace:
                    namespace[name] = self._wrap_reader(getattr(builtins, name))
                    replaced.append((namespace, name))

        def trace_call(frame: FrameType, event: Any, argument: Any) -> Any:
            key = id(code := frame.f_code)
            if key not in codes:
                codes[key], namespace = code, frame.f_globals
                if is_user_namespace(namespace):
                    self.user_code.add(code)
                    self.global_reads.setdefault(id(namespace), (namespace, set()))[1].update(_list_global_reads(code))
                    add_user_names(frame)
                elif (package := get_package(namespace)) in sys.stdlib_module_names:
                    standard_codes.update(() if package in IGNORED_PACKAGES else (key,))
                elif namespace.get("__package__") != __package__:
                    self.all_names.update(_list_names(code))
            if key in standard_codes and frame.f_back is not None and id(frame.f_back.f_code) in user_callers:
                standard_codes.remove(key)
                add_user_names(frame)
            if previous is None:
                return None
            local_function = previous(frame, event, argument)
            sys.settrace(trace_call)  # the trace function of coverage.py installs itself when it is called
            return local_function

        sys.settrace(trace_call)
        try:
            yield
        finally:
            if sys.gettrace() is trace_call:  # a debugger may have replaced it
                sys.settrace(previous)
            for namespace, name in replaced:
                namespace.pop(name, None)
            self.all_names |= self.user_names
