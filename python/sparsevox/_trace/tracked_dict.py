"""A dict argument that records which entries the model reads and writes."""

from __future__ import annotations

from collections.abc import Callable, KeysView
from typing import Any

from .errors import raise_unsupported
from .guards import MISSING


class TrackedDict(dict[Any, Any]):
    """Entries are guarded and converted by `read_entry` when they are first read. All others may be anything."""

    def __init__(
        self, position: int, entries: dict[Any, Any], read_entry: Callable[[Any], Any], guard_keys: Callable[[], None]
    ) -> None:
        super().__init__(entries)
        self.position, self._read_entry, self._guard_keys = position, read_entry, guard_keys
        self.written_keys: dict[Any, None] = {}
        self._read_keys: set[Any] = set()
        # Set last, since from then on `__setattr__` writes entries.
        self._has_attribute_keys = type(entries) is not dict and any(
            isinstance(key, str) and getattr(entries, key, MISSING) is value for key, value in entries.items()
        )

    def __getattr__(self, name: str) -> Any:
        if vars(self).get("_has_attribute_keys") and name in self:
            return self[name]
        raise AttributeError(f"a traced dict has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if "_has_attribute_keys" not in vars(self):
            super().__setattr__(name, value)
        elif self._has_attribute_keys:
            self[name] = value
        else:
            raise_unsupported(f"setting the attribute {name!r} of a dict argument")

    def __contains__(self, key: object) -> bool:
        if key not in self._read_keys and key not in self.written_keys:
            self._read_keys.add(key)
            if (value := self._read_entry(key)) is not MISSING:
                super().__setitem__(key, value)
        return super().__contains__(key)

    def __getitem__(self, key: Any) -> Any:
        self.__contains__(key)
        return super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.written_keys[key] = None
        super().__setitem__(key, value)

    def __delitem__(self, key: Any) -> None:
        self._guard_keys()
        self.written_keys[key] = None
        super().__delitem__(key)

    def __len__(self) -> int:
        self._guard_keys()
        return super().__len__()

    def keys(self) -> Any:
        return KeysView(self)

    def get(self, key: Any, default: Any = None, /) -> Any:
        return self[key] if self.__contains__(key) else default

    def pop(self, key: Any, *default: Any) -> Any:
        self.__contains__(key)
        self.written_keys[key] = None
        return super().pop(key, *default)

    def setdefault(self, key: Any, default: Any = None, /) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __iter__(self, *_: Any) -> Any:
        raise_unsupported("iterating over, comparing or copying the whole input dict")

    values = items = copy = popitem = clear = __iter__
    __or__ = __ror__ = __ior__ = __eq__ = __ne__ = __reversed__ = __iter__
