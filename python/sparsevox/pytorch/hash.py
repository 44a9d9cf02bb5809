"""A table from integer keys to values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Run(NamedTuple):
    """Distinct keys in ascending order, and their values."""

    keys: Tensor
    values: Tensor


def _sort_entries(keys: Tensor, values: Tensor) -> _Run:
    """A duplicate key takes its last value."""
    keys, order = keys.sort(stable=True)
    keys, counts = keys.unique_consecutive(return_counts=True)
    return _Run(keys, values[order[counts.cumsum(0) - 1]])


class HashTable:
    """spconv's `HashTable`, with deterministic results. `max_size` does not limit the number of keys.

    It is a log-structured merge tree: a list of sorted runs, oldest first, each more than twice as long as the next.
    So `insert` takes amortized, and `query` worst-case, O(log² n) time per key.
    """

    def __init__(
        self, device: torch.device, key_dtype: torch.dtype, value_dtype: torch.dtype, max_size: int = -1
    ) -> None:
        self.device, self.key_dtype, self.value_dtype, self.max_size = device, key_dtype, value_dtype, max_size
        self.is_cpu = torch.device(device).type == "cpu"
        self.key_itemsize, self.value_itemsize = key_dtype.itemsize, value_dtype.itemsize
        keys, values = (torch.empty(0, dtype=dtype, device=device) for dtype in (key_dtype, value_dtype))
        self._runs = [_Run(keys, values)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_keys" in state:  # pickles of 0.1.0 have a single run
            HashTable.__init__(self, state["_keys"].device, state["key_dtype"], state["value_dtype"])
            self._runs = [_Run(state.pop("_keys"), state.pop("_values"))]
        vars(self).update(state)

    def _convert_keys(self, keys: Tensor) -> Tensor:
        if keys.dim() != 1:
            raise ValueError(f"keys: expected shape [count], got {list(keys.shape)}")
        return _convert_argument("keys", keys, self._runs[0].keys).contiguous()

    def _convert_values(self, values: Tensor | None, count: int) -> Tensor:
        stored = self._runs[0].values
        if values is None:
            return stored.new_zeros(count)
        if values.shape != (count,):
            raise ValueError(f"values: expected shape [{count}], as for keys, got {list(values.shape)}")
        return _convert_argument("values", values, stored)

    def _merge_runs(self, start: int) -> _Run:
        """Replaces the runs from index `start` on with a single run, and returns it."""
        if len(runs := self._runs[start:]) > 1:
            self._runs[start:] = [_sort_entries(*(torch.cat(tensors) for tensors in zip(*runs, strict=True)))]
        return self._runs[-1]

    def _make_count(self, count: int) -> Tensor:
        return torch.tensor([count], dtype=self.key_dtype, device=self.device)

    def insert(self, keys: Tensor, values: Tensor | None = None) -> None:
        """Inserts `keys` with `values`, which default to zeros. A duplicate key takes its last value."""
        keys = self._convert_keys(keys)
        run = _sort_entries(keys, self._convert_values(values, len(keys)))
        start, merged_count = len(self._runs), len(run.keys)
        if merged_count == 0:
            return
        self._runs.append(run)
        while start > 0 and len(self._runs[start - 1].keys) <= 2 * merged_count:
            start -= 1
            merged_count += len(self._runs[start].keys)
        self._merge_runs(start)

    def query(self, keys: Tensor, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the values of `keys`, written into `values` if it is given, and a bool mask of the absent keys."""
        keys = self._convert_keys(keys)
        result = self._convert_values(values, len(keys))
        is_absent = torch.ones_like(keys, dtype=torch.bool)
        for run in self._runs:
            if len(run.keys):
                positions = torch.searchsorted(run.keys, keys).clamp_(max=len(run.keys) - 1)
                differs = run.keys[positions] != keys
                result = torch.where(differs, result, run.values[positions])
                is_absent &= differs
        return result if values is None else values.copy_(result), is_absent

    def insert_exist_keys(self, keys: Tensor, values: Tensor) -> Tensor:
        """Updates the values of the keys that are present, and returns a uint8 mask of the absent keys."""
        is_absent = self.query(keys)[1]
        self.insert(keys[~is_absent], self._convert_values(values, len(keys))[~is_absent])
        return is_absent.to(torch.uint8)

    def assign_arange_(self) -> Tensor:
        """Sets each key's value to its index in ascending key order, and returns the number of keys."""
        keys = self._merge_runs(0).keys
        self._runs = [_Run(keys, torch.arange(len(keys), dtype=self.value_dtype, device=keys.device))]
        return self._make_count(len(keys))

    def items(self, max_size: int = -1) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the keys in ascending order, their values and their count, limited to `max_size` if that is set."""
        keys, values = (tensor[: None if max_size < 0 else max_size].clone() for tensor in self._merge_runs(0))
        return keys, values, self._make_count(len(keys))


def _convert_argument(name: str, tensor: Tensor, stored: Tensor) -> Tensor:
    """Converts `tensor` to the dtype of `stored`, if that is a promotion."""
    if tensor.device != stored.device or torch.promote_types(tensor.dtype, stored.dtype) != stored.dtype:
        raise ValueError(f"{name}: expected {stored.dtype} on {stored.device}, got {tensor.dtype} on {tensor.device}")
    return tensor.to(stored.dtype)
