"""`HashTable` against a dict."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sparsevox.pytorch.hash import HashTable


@pytest.mark.parametrize("key_dtype", [torch.int32, torch.int64])
def test_random_operations_match_a_dict(device, key_dtype):
    generator, table, expected = random.Random(0), HashTable(torch.device(device), key_dtype, torch.float32), {}
    for step in range(150):
        keys = torch.randint(-300, 300, [generator.choice([0, 1, 3, 40])], dtype=key_dtype, device=device)
        values = torch.randn(len(keys), device=device)
        entries = list(zip(keys.tolist(), values.tolist(), strict=True))
        is_absent = [key not in expected for key, _ in entries]
        output = values.clone()
        result, mask = table.query(keys, output)
        assert result is output and mask.tolist() == is_absent
        assert output.tolist() == [expected.get(key, value) for key, value in entries]
        if step % 4 == 3:
            assert table.insert_exist_keys(keys, values).tolist() == is_absent
            expected.update((key, value) for key, value in entries if key in expected)
        else:
            table.insert(keys, values)
            expected.update(entries)
        if step % 50 == 49:
            keys, values, count = table.items()
            assert list(zip(keys.tolist(), values.tolist(), strict=True)) == sorted(expected.items())
            assert count.item() == len(expected)


class OutputElementCounter(TorchDispatchMode):
    element_count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.element_count += sum(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


def test_interleaved_inserts_and_queries_take_subquadratic_work():
    def count_elements(insert_count):
        table = HashTable(torch.device("cpu"), torch.int64, torch.int64)
        with OutputElementCounter() as counter:
            for keys in batches[:insert_count]:
                table.insert(keys, keys)
                table.query(keys)
                table.insert_exist_keys(keys, keys)
        return counter.element_count

    batches = torch.randperm(128 * 8).split(8)
    assert count_elements(128) < 16 * count_elements(16)


def test_invalid_arguments_leave_the_table_unchanged(device):
    table, keys = HashTable(torch.device(device), torch.int32, torch.int32), torch.arange(3, device=device).int()
    table.insert(keys, keys)
    for arguments, message in [
        ((keys, keys[:2]), r"values.*\[3\].*\[2\]"),
        ((keys[None], keys), r"keys.*\[1, 3\]"),
        ((keys.long() << 32, keys), "keys.*int32.*int64"),
        ((keys, keys / 2), "values.*int32.*float32"),
    ]:
        for method in (table.insert, table.query, table.insert_exist_keys):
            with pytest.raises(ValueError, match=message):
                method(*arguments)
    assert [tensor.tolist() for tensor in table.items()] == [[0, 1, 2], [0, 1, 2], [3]]
