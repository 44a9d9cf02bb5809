"""A model file with further inputs, any spatial shape and a choice of outputs, from NumPy, torch and C."""

import ctypes
import os

import numpy as np
import pytest
import torch

import sparsevox
import sparsevox.pytorch
from sparsevox import _native

FEATURES, INDICES = np.float32([[1], [2], [4]]), np.int32([[0, 0], [0, 1], [0, 20]])
INPUTS = {"gain": np.float32([1, 10, 100]), "voxel": np.int64([2, 2, 0, -2])}
# With 21 cells, the pooling drops the last site.
POOLED = {21: [[21]], 22: [[21], [400]]}


@pytest.fixture
def model_path(tmp_path):
    network = _native.Network("float32", 1, [4])
    network.allow_any_shape()
    scaled = network.multiply(0, network.add_input("gain", "site", 1, "float32"))
    pooled = network.pool(scaled, ("strided", (2,), (2,), (0,), (1,), ()), "sum")
    at_points = network.gather_rows(scaled, network.add_input("voxel", "point", 1, "int64"))
    network.add_output("pooled", pooled, "sparse")
    network.add_output("at_points", network.cast(at_points, "int64"), "vector")
    _native.Engine(network, "cpu").save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_inputs_and_shapes_are_passed_by_name(device, model_path, library):
    def convert(array):
        return array if library == "numpy" else torch.from_numpy(array).to(device)

    engine, frame = sparsevox.load(model_path, device), (convert(FEATURES), convert(INDICES))
    inputs = {name: convert(INPUTS[name]) for name in reversed(engine.inputs)}
    with pytest.raises(ValueError, match=r"inputs: expected the names \['gain', 'voxel'\], got \[\]"):
        engine(*frame, spatial_shape=[21])
    with pytest.raises(ValueError, match="voxel: expected"):
        engine(*frame, inputs=inputs | {"voxel": convert(np.float32([0.5]))}, spatial_shape=[21])
    with pytest.raises((ValueError, RuntimeError), match=r"gain.*\[3, 1\]"):
        engine(*frame, inputs=inputs | {"gain": inputs["gain"][:2]}, spatial_shape=[21])
    for size, expected in POOLED.items():
        outputs = engine(*frame, inputs=inputs, spatial_shape=[size])
        assert outputs["pooled"].features.tolist() == expected and outputs["pooled"].spatial_shape == [size // 2]
        assert (
            outputs["at_points"].tolist() == [400, 400, 1, 20] and outputs["at_points"].dtype == inputs["voxel"].dtype
        )


def test_outputs_are_chosen_at_load(model_path):
    outputs = sparsevox.load(model_path, "cpu", ["at_points"])(FEATURES, INDICES, inputs=INPUTS, spatial_shape=[21])
    assert list(outputs) == ["at_points"]
    with pytest.raises(ValueError, match="boxes"):
        sparsevox.load(model_path, "cpu", ["boxes"])


def test_a_captured_frame_keeps_its_shape_and_reports_an_invalid_index(gpu, model_path):
    engine, graph = sparsevox.load(model_path, gpu), torch.cuda.CUDAGraph()
    frame = [torch.from_numpy(array).to(gpu) for array in (FEATURES, INDICES)]
    inputs = {name: torch.from_numpy(array).to(gpu) for name, array in INPUTS.items()}
    engine.reserve(*frame, inputs=inputs, spatial_shape=[30])
    with torch.cuda.graph(graph):
        outputs, status = engine.enqueue(*frame, inputs=inputs, spatial_shape=[21])
    assert engine(*frame, inputs=inputs, spatial_shape=[22])["pooled"].features.tolist() == POOLED[22]
    graph.replay()
    assert status.tolist() == [0, 1, 4] and outputs["at_points"][:4].tolist() == [400, 400, 1, 20]
    inputs["voxel"][1] = 3
    graph.replay()
    assert status[0] == sparsevox.engine.Status.INVALID


def test_c_binds_inputs_and_sets_the_shape(device, model_path, c_library):
    library, engine, size = ctypes.CDLL(str(c_library)), ctypes.c_void_p(), ctypes.c_size_t
    library.sparsevox_last_error.restype = ctypes.c_char_p
    names, ordinal = (ctypes.c_char_p * 1)(b"pooled"), 0 if device == "cuda" else -1
    assert library.sparsevox_load_outputs(os.fsencode(model_path), ordinal, names, size(1), ctypes.byref(engine)) == 0
    assert (library.sparsevox_output_count(engine), library.sparsevox_get_bound_input_count(engine)) == (1, 2)
    features, indices, *inputs = (torch.from_numpy(array).to(device) for array in (FEATURES, INDICES, *INPUTS.values()))
    output = torch.zeros(4, 1, device=device)
    frame, buffer = (size * 5)(0, features.data_ptr(), indices.data_ptr(), 3, 1), (size * 4)(output.data_ptr(), 0, 4, 0)
    assert (
        library.sparsevox_run(engine, None, frame, buffer, size(1)) == 1 and b"gain" in library.sparsevox_last_error()
    )
    for index, tensor in enumerate(inputs):
        assert (
            library.sparsevox_bind_input(engine, size(index), ctypes.c_void_p(tensor.data_ptr()), size(len(tensor)))
            == 0
        )
    assert library.sparsevox_bind_input(engine, size(2), None, size(0)) == 1
    for cell_count, expected in POOLED.items():
        assert library.sparsevox_set_shape(engine, (size * 1)(cell_count), size(1)) == 0
        assert library.sparsevox_run(engine, None, frame, buffer, size(1)) == 0, library.sparsevox_last_error()
        assert output[: buffer[3]].tolist() == expected
    library.sparsevox_free(engine)
