"""Comparisons of a compiled module, and of its model file, with the eager model."""

import dataclasses
from collections import UserDict
from types import SimpleNamespace

import torch

import sparsevox
import sparsevox.pytorch as sp
from sparsevox.engine import Sparse
from support import compute_relative_error


def get_entries(value):
    """The named parts of a container, or None for any other value."""
    if isinstance(value, (dict, UserDict)):
        return dict(value)
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(enumerate(value)) if isinstance(value, (list, tuple)) else None


def assert_results_match(actual, expected, tolerance=2e-5):
    assert type(actual) is type(expected)
    if isinstance(expected, sp.SparseConvTensor):
        assert (actual.spatial_shape, actual.batch_size) == (expected.spatial_shape, expected.batch_size)
        assert_results_match([actual.features, actual.indices], [expected.features, expected.indices], tolerance)
    elif (entries := get_entries(expected)) is not None:
        assert list(get_entries(actual)) == list(entries)
        for key, each in get_entries(actual).items():
            try:
                assert_results_match(each, entries[key], tolerance)
            except AssertionError as error:
                raise AssertionError(f"entry {key!r}: {error}") from error
    elif isinstance(expected, torch.Tensor):
        assert (actual.shape, actual.dtype, actual.device) == (expected.shape, expected.dtype, expected.device)
        if not torch.equal(actual, expected):
            assert expected.is_floating_point()
            error = compute_relative_error(actual, expected)
            assert error < tolerance, f"relative error {error}"
    else:
        assert actual is expected or actual == expected


def name_tensors(value, name=""):
    """The tensors of a result, by their names in a model file. A sparse tensor is its features and its indices."""
    if isinstance(value, (sp.SparseConvTensor, Sparse)):
        return {f"{name or 'output'}.{field}": getattr(value, field) for field in ("features", "indices")}
    if isinstance(value, torch.Tensor):
        return {name or "output": value}
    parts = [name_tensors(each, f"{name}.{key}".lstrip(".")) for key, each in (get_entries(value) or {}).items()]
    return {key: tensor for part in parts for key, tensor in part.items()}


def assert_outputs_match(outputs, expected, tolerance=2e-5):
    """Compares what an engine returns with the model's result."""
    assert_results_match(name_tensors(outputs), name_tensors(expected), tolerance)


def save_and_load(compiled, directory):
    compiled.save(directory / "model.safetensors")
    return sparsevox.load(directory / "model.safetensors", compiled.engine.device)
