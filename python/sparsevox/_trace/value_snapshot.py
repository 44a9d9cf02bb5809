"""The Python values that a trace may have read, other than its arguments: attributes, globals and closures.

The search starts at the model's modules and at the globals of the executed code. In an object it follows only the
attributes that the code names, so that a reference to an optimizer or a data set costs nothing.
"""

from __future__ import annotations

import gc
import os
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from operator import is_
from types import CellType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple
from weakref import ReferenceType

import numpy as np
import torch
from torch import Tensor, nn

from .. import _native
from .._torch.compat import MEMBER_ATTRIBUTES
from .._torch.traced import TracedTensor
from .digest import compute_digest
from .errors import get_package, is_user_namespace
from .executed_code import IGNORED_PACKAGES, ExecutedCode
from .guards import MISSING, SCALAR_TYPES

# The address of an object, and the name of one of its attributes, or None for its items.
Location = tuple[int, str | None]
_SCALAR_TYPES = (*SCALAR_TYPES, complex, np.number, np.bool_, range)
# The garbage collector lists the objects that these refer to.
_REFERRING_TYPES = (partial, MethodType, property, staticmethod, classmethod, MappingProxyType, slice)
_TENSOR_LIBRARIES = ("torch", "numpy", "sparsevox")
_BASE_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class SnapshotScope(NamedTuple):
    """What a trace has read. It holds no tensor."""

    code: ExecutedCode
    # The addresses of the tensors that torch's functions received.
    used_tensors: Collection[int]
    # Whether the modules' attributes can change. Those of a private copy cannot, but its classes and functions can.
    includes_attributes: bool
    # What each run of the model changes without an effect on its result, such as a log.
    ignored: Collection[Location] = ()


def _get_class_dict(cls: type) -> dict[str, Any]:
    """The dict behind `vars(cls)`."""
    namespace: dict[str, Any] = gc.get_referents(vars(cls))[0]
    return namespace


def _get_class_package(cls: type) -> str:
    return get_package({"__name__": cls.__module__})


def _read_slot(descriptor: Any, owner: Any) -> tuple[Any]:
    try:
        return (descriptor.__get__(owner),)
    except (AttributeError, ValueError):  # an empty slot or cell
        return (MISSING,)


def _read_memory(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, (np.ndarray, np.generic)):
        return (bytes(value),)
    return value.dtype, value.shape, value.tobytes()


def _view_bytes(tensor: Tensor) -> Tensor:
    values = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    values = values.resolve_conj().resolve_neg().contiguous()
    return values.as_strided([values.numel()], [1]).view(torch.uint8)


def _get_tensor_type(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.device, tensor.requires_grad


class ValueSnapshot:
    """The values at one time. Snapshots of one scope have equal `key`s if the code reads equal values in them.

    `live_tensors` are read by each call, so only their identity matters. An object is *shared* if a copy of the model
    refers to the same object.
    """

    def __init__(self, scope: SnapshotScope, modules: Collection[nn.Module], live_tensors: Iterable[Tensor]) -> None:
        self._scope, self._excluded = scope, {*map(id, modules), *map(id, live_tensors)}
        self._description: list[Any] = []
        # By address and whether it is shared, each object with its serial number. No address is reused while they live.
        self._visited: dict[tuple[int, bool], tuple[int, Any]] = {}
        self._pending: deque[tuple[Any, bool]] = deque()
        self._contents: dict[tuple[Location, bool], list[Any]] = {}
        self._dicts: list[tuple[dict[Any, Any], Collection[str] | None]] = []
        self._lists: list[list[Any]] = []
        self._checks: list[Callable[[], bool]] = []
        # Whether the object that is being visited is shared, and whether it can change.
        self._is_shared = self._is_guarded = True
        self._add_globals()
        for module in modules:
            self._is_shared, self._is_guarded = False, scope.includes_attributes
            self._add_module(module)
        while self._pending:
            value, self._is_shared = self._pending.popleft()
            self._is_guarded = self._is_shared or scope.includes_attributes
            self._visit(value)
        self.key = compute_digest(self._description)
        self._guard = _native.ModelGuard(self._dicts, self._lists, [])

    def is_unchanged(self) -> bool:
        return self._guard.is_unchanged() and (not self._checks or all(check() for check in self._checks))

    def list_changed_shared_locations(self, later: ValueSnapshot) -> list[Location]:
        return [key[0] for key, contents in self._contents.items() if key[1] and later._contents.get(key) != contents]

    def find_changed_attribute(self, later: ValueSnapshot) -> str | None:
        """The name of an attribute, in an object that the model owns, that has another scalar in `later`."""
        for key, contents in self._contents.items():
            (_, name), is_shared = key
            is_scalar = name is not None and isinstance(contents[0], str)
            if is_scalar and not is_shared and later._contents.get(key, contents) != contents:
                return name
        return None

    def _describe(self, value: Any, is_shared: bool) -> str | int:
        """The text of a scalar, or the serial number of an object, which is then visited."""
        if isinstance(value, _SCALAR_TYPES):
            return f"{type(value).__qualname__} {value!r}"
        key = id(value), is_shared
        if key not in self._visited:
            self._visited[key] = len(self._visited), value
            self._pending.append((value, is_shared))
        return self._visited[key][0]

    def _add_values(self, owner: Any, name: str | None, values: Collection[Any], is_shared: bool = False) -> bool:
        """Describes the `values` at a location, and returns whether the caller must guard it."""
        if (id(owner), name) in self._scope.ignored:
            return False
        descriptions = [self._describe(value, is_shared or self._is_shared) for value in values]
        if self._is_guarded:
            self._description.append((name, descriptions))
            pairs = zip(descriptions, values, strict=True)
            contents = [each if isinstance(each, str) else id(value) for each, value in pairs]
            self._contents[(id(owner), name), self._is_shared] = contents
        return self._is_guarded

    def _add_items(self, owner: Any, name: str | None, read: Callable[[], Collection[Any]]) -> None:
        """Describes and guards the objects that `read` returns."""
        expected = read()
        if self._add_values(owner, name, expected):
            self._checks.append(lambda: len(items := read()) == len(expected) and all(map(is_, items, expected)))

    def _add_entries(self, namespace: dict[str, Any], names: Collection[str] | None) -> None:
        """Describes and guards the variables of `namespace` that have one of `names`, or all."""
        entries = [entry for entry in list(dict.items(namespace)) if names is None or entry[0] in names]
        guarded = {name for name, value in entries if self._add_values(namespace, name, [value])}
        if self._is_guarded:
            self._dicts.append((namespace, guarded))

    def _add_globals(self) -> None:
        code = self._scope.code
        for namespace, names in code.global_reads.values():
            self._add_entries(namespace, names)
        if not code.user_names.isdisjoint(("environ", "getenv")):
            self._describe(os.environ, True)

    def _add_module(self, module: nn.Module) -> None:
        """`ModelState` describes and guards its attributes, but not their contents."""
        code = self._scope.code
        for name, value in vars(module).items():
            is_covered = isinstance(value, _SCALAR_TYPES) or (name in _BASE_MODULE_ATTRIBUTES and not value)
            is_covered |= name in MEMBER_ATTRIBUTES or isinstance(value, Tensor)
            if (name in code.all_names or code.module_uses_reflection) and not is_covered:
                self._add_values(module, name, [value])
        self._add_class(type(module), module, code.all_names)

    def _add_class(self, cls: type, instance: Any, names: Collection[str] | None) -> None:
        """Adds the slots of `instance`, and the users' classes among the bases of `cls`."""
        for base in cls.__mro__:
            if is_user_namespace({"__name__": base.__module__}):
                self._describe(base, True)
            for name, member in list(vars(base).items()) if "__slots__" in vars(base) else ():
                if type(member) is MemberDescriptorType and (names is None or name in names):
                    self._add_items(instance, name, partial(_read_slot, member, instance))

    def _get_readable_names(self, cls: type) -> Collection[str] | None:
        code = self._scope.code
        if any(_get_class_package(base) in _TENSOR_LIBRARIES for base in cls.__mro__):
            return code.all_names
        return None if code.uses_reflection else code.user_names

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if id(value) in self._excluded or issubclass(kind, TracedTensor):
            self._add_identity(value)
        elif issubclass(kind, (type, ModuleType, FunctionType)):
            self._add_identity(value)
            self._is_shared = self._is_guarded = True
            self._visit_definition(value)
        elif _get_class_package(kind) in IGNORED_PACKAGES:
            self._add_identity(value)
        else:
            self._description += [id(kind)] if self._is_guarded else []
            self._visited.setdefault((id(kind), False), (-1, kind))
            names, attributes = self._get_readable_names(kind), None
            with suppress(AttributeError):
                attributes = object.__getattribute__(value, "__dict__")
            if not self._visit_contents(value) and attributes is None and not hasattr(kind, "__slots__"):
                self._add_identity(value)
            if isinstance(attributes, dict) and attributes is not value:
                self._add_entries(attributes, names if names is None or "__wrapped__" not in attributes else None)
            self._add_class(kind, value, names)

    def _add_identity(self, value: Any) -> None:
        self._description += [id(value)] if self._is_guarded else []

    def _visit_definition(self, value: Any) -> None:
        code = self._scope.code
        if isinstance(value, ModuleType):
            if is_user_namespace(vars(value)):
                self._add_entries(vars(value), code.user_names)
        elif isinstance(value, type):
            if is_user_namespace({"__name__": value.__module__}):
                names = code.all_names if issubclass(value, nn.Module) else code.user_names
                self._add_entries(_get_class_dict(value), names)
                self._add_class(value, None, ())
        elif value.__code__ in code.user_code:
            self._add_values(value, None, [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__])
            self._add_entries(vars(value), code.user_names)
        elif "__wrapped__" in vars(value):
            self._add_values(value, None, [value.__wrapped__])

    def _visit_contents(self, value: Any) -> bool:
        """Adds what a container holds, and returns False for any other object."""
        kind = type(value)
        if issubclass(kind, (tuple, frozenset)):
            self._add_values(value, None, value)
        elif issubclass(kind, list):
            self._lists += [value] if self._add_values(value, None, list.copy(value)) else []
        elif issubclass(kind, dict):
            if self._add_values(value, None, [each for entry in list(dict.items(value)) for each in entry]):
                self._dicts.append((value, None))
                if issubclass(kind, OrderedDict) and len(value) > 1:  # `move_to_end` does not change the base dict
                    self._add_items(value, "keys()", lambda: list(OrderedDict.__iter__(value)))
        elif issubclass(kind, (set, deque)):
            self._add_items(value, None, partial(list, value))
        elif kind is CellType:
            self._add_items(value, None, partial(_read_slot, vars(CellType)["cell_contents"], value))
        elif issubclass(kind, ReferenceType):
            self._add_values(value, None, [value()], is_shared=True)
        elif issubclass(kind, _REFERRING_TYPES):
            self._add_values(value, None, gc.get_referents(value))
        elif issubclass(kind, np.ndarray) and value.dtype == object:
            self._add_items(value, None, lambda: list(value.flat))
        elif issubclass(kind, (np.ndarray, np.void, bytearray, array, memoryview)):
            expected = _read_memory(value)
            if self._add_values(
                value, None, [compute_digest(np.frombuffer(expected[-1], np.uint8)), str(expected[:-1])]
            ):
                self._checks.append(lambda: _read_memory(value) == expected)
        elif issubclass(kind, Tensor):
            self._add_tensor(value)
        else:
            return False
        return True

    def _add_tensor(self, tensor: Tensor) -> None:
        """Compares the elements, since a write through `data` or NumPy does not increment the version."""
        is_used = not self._is_shared or id(tensor) in self._scope.used_tensors
        if not (self._is_guarded and is_used) or tensor.is_meta:
            return
        expected, expected_type = _view_bytes(tensor).clone(), _get_tensor_type(tensor)
        if self._add_values(tensor, None, [compute_digest(expected.cpu().numpy()), str(expected_type)]):
            self._checks.append(
                lambda: _get_tensor_type(tensor) == expected_type and torch.equal(_view_bytes(tensor), expected)
            )
