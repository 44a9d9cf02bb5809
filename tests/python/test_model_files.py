"""A model file returns what its model returns, and an engine survives forks, cached memory and graph capture."""

import ctypes
import gc
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsevox
import sparsevox.pytorch as sp
from sparsevox.engine import Status
from support import make_network, make_random_input, run_python
from test_engine import SHAPE, VOXELIZER, voxelize_points


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.function = sp.SparseConv3d(3, 4, 2, 2), function
        self.eval()

    def forward(self, x):
        return self.function(x, self.conv(x))


def return_every_form(x, y):
    dense = y.dense()
    batch_size, _, depth, height, width = dense.shape
    return {
        "permuted": dense.permute(0, 1, 4, 2, 3).flatten(1, 2),
        "reshaped": dense.view(batch_size, -1, height, width),
        "shuffled": dense.view(-1, 2, 2, depth, height * width).transpose(2, 4).flatten(1).double(),
        "batch_last": y.dense(False).permute(4, 1, 2, 3, 0).flatten(3),
        "features": y.features,
        "same_features": y.features,
        "indices": y.indices,
        "long_indices": y.indices.long(),
        "pairs": y.features.view(-1, 2, 2),
        "vector": y.features[:, 1].double(),
        "mask": y.features[:, 0] > 0,
        "input": x.features,
    }


@pytest.mark.parametrize("example_batch_size", [1, 2])
def test_python_loads_every_result_at_every_batch_size(device, tmp_path, example_batch_size):
    model = Model(return_every_form).to(device)
    sp.compile(model, make_random_input(device, batch=example_batch_size)).save(tmp_path / "model")
    engine = sparsevox.load(tmp_path / "model", device)
    for x in (
        make_random_input(device, batch=1),
        make_random_input(device, batch=5),
        make_random_input(device, rows=0),
    ):
        with torch.no_grad():
            expected = model(x)
        assert_close(engine(x.features, x.indices, x.batch_size), expected)
        arrays = engine(x.features.cpu().numpy(), x.indices.cpu().numpy(), x.batch_size)
        assert_close({name: torch.from_numpy(array) for name, array in arrays.items()}, expected, check_device=False)


def test_c_writes_every_result(device, tmp_path, c_library):
    model, x = Model(return_every_form).to(device), make_random_input(device, batch=3)
    sp.compile(model, make_random_input(device, batch=1)).save(tmp_path / "model")
    with torch.no_grad():
        expected = list(model(x).values())
    library, engine, size = ctypes.CDLL(str(c_library)), ctypes.c_void_p(), ctypes.c_size_t
    assert library.sparsevox_load(os.fsencode(tmp_path / "model"), -(device == "cpu"), ctypes.byref(engine)) == 0
    frame = (size * 5)(0, x.features.data_ptr(), x.indices.data_ptr(), len(x.indices), x.batch_size)
    buffers = (size * 4 * len(expected))()
    assert library.sparsevox_run(engine, None, frame, buffers, size(len(expected))) == 3
    actual = []
    for index, (buffer, tensor) in enumerate(zip(buffers, expected, strict=True)):
        shape = (size * 9)()
        assert library.sparsevox_get_output_shape(engine, size(index), size(buffer[3]), shape) == 0
        actual.append(tensor.new_empty(shape[1 : 1 + shape[0]]))
        buffer[0], buffer[2] = actual[-1].data_ptr(), buffer[3]
    assert library.sparsevox_run(engine, None, frame, buffers, size(len(expected))) == 0
    assert_close(actual, expected)
    library.sparsevox_free(engine)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: y.features / x.batch_size,
        lambda x, y: y.dense().squeeze(0),
        lambda x, y: y.dense().view(4, 48),
    ],
)
def test_a_file_that_depends_on_the_batch_size_rejects_others(tmp_path, function):
    model, x = Model(function), make_random_input("cpu", batch=1)
    sp.compile(model, x).save(tmp_path / "model")
    engine = sparsevox.load(tmp_path / "model", "cpu")
    with pytest.raises(ValueError, match=r"batch_size: expected 1.*got 2"):
        engine(x.features.numpy(), x.indices.numpy(), 2)
    assert_close(engine(x.features, x.indices)["output"], model(x).detach())
    assert b'"version":"2"' in (tmp_path / "model").read_bytes()


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("constant tensor", lambda x, y: (y.features, torch.ones(2))),
        ("two different results", lambda x, y: {"a.b": y.features, "a": {"b": -y.features}}),
        ("squeeze", lambda x, y: y.features[:, :1].squeeze()),
        ("more than 8 axes", lambda x, y: y.dense().view(-1, 1, 1, 1, 1, 1, 1, 1, 1)),
    ],
)
def test_save_rejects_results_that_a_file_cannot_hold(tmp_path, message, function):
    model, x = Model(function), make_random_input("cpu")
    compiled = sp.compile(model, x)
    with torch.no_grad():
        assert_close(compiled(x), model(x))
    with pytest.raises(ValueError, match=message):
        compiled.save(tmp_path / "model")
    assert not (tmp_path / "model").exists()


FORK_SCRIPT = """
import os, signal, sys
import numpy as np
import sparsevox

def count_pool_threads():
    names = [open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task")]
    return sum(name.startswith("sparsevox-") for name in names)

points = np.random.default_rng(0).uniform(0, 8, (20_000, 3)).astype(np.float32)
inputs = [points]
if sys.argv[2] == "torch":
    import torch
    torch.set_num_threads(3)
    inputs.append(torch.from_numpy(points))
engine = sparsevox.load(sys.argv[1], "cpu")
expected = [np.asarray(engine(each)["output"].features) for each in inputs][0]
print(count_pool_threads(), flush=True)
if os.fork() == 0:
    signal.alarm(30)
    engines = (engine, sparsevox.load(sys.argv[1], "cpu"))
    results = [run(each)["output"].features for run in engines for each in inputs]
    os._exit(0 if all(np.array_equal(np.asarray(result), expected) for result in results) else 1)
assert os.wait()[1] == 0
"""


@pytest.mark.parametrize("setting", ["OMP_NUM_THREADS", "RAYON_NUM_THREADS", "torch"])
def test_a_cpu_engine_obeys_the_thread_count_and_runs_after_a_fork(tmp_path, monkeypatch, setting):
    sp.compile(make_network().eval(), make_random_input("cpu", SHAPE), voxelizer=VOXELIZER).save(tmp_path / "model")
    for variable in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)
    environment = {} if setting == "torch" else {setting: "3"}
    assert run_python("-c", FORK_SCRIPT, tmp_path / "model", setting, **environment) == "3\n"


def test_an_engine_runs_when_torch_caches_the_free_memory(gpu):
    def fill_cache():
        """Returns blocks that hold the free memory. Once they are dropped, torch caches it."""
        blocks = []
        for size in (1 << 30, 1 << 25, 1 << 21, 1 << 20):
            try:
                while True:
                    blocks.append(torch.empty(size, dtype=torch.uint8, device=gpu))
            except torch.OutOfMemoryError:
                pass
        return blocks

    model = make_network().to(gpu).eval()
    frames = [make_random_input(gpu, (64, 128, 128), rows) for rows in (50_000, 500_000)]
    with torch.no_grad():
        expected = [model(x).features for x in frames]
    try:
        fill_cache()
        compiled = sp.compile(model, frames[0])
        blocks = fill_cache()
        with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
            compiled.engine.reserve(frames[0].features, frames[0].indices, 2, factor=100)
        del blocks
        for x, features in zip(frames, expected, strict=True):
            fill_cache()
            actual = compiled(x).features
            assert_close(actual, features, rtol=1e-4, atol=1e-5)
    finally:
        torch.cuda.empty_cache()


def test_a_captured_graph_is_independent_of_later_frames_and_outlives_its_engine(gpu):
    model, x, other = Model(return_every_form).to(gpu), make_random_input(gpu), make_random_input(gpu, rows=100)
    engine = sp.compile(model, x).engine
    engine.reserve(x.features, x.indices, 2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs, status = engine.enqueue(x.features, x.indices, 2)
    with torch.no_grad():
        expected, other_expected = model(x), model(other)
    memory = engine.memory()
    assert_close(engine(other.features, other.indices, 2), other_expected)
    assert engine.memory() > memory
    del engine
    gc.collect()
    sp.compile(Model(return_every_form).to(gpu), other)(other)
    graph.replay()
    assert status[0] == Status.DONE
    assert_close({name: outputs[name][: len(value)] for name, value in expected.items()}, expected)


def test_the_command_writes_every_result(tmp_path):
    model, points = Model(return_every_form), np.random.default_rng(0).uniform(0, 4, (500, 3)).astype(np.float32)
    sp.compile(model, make_random_input("cpu", SHAPE), voxelizer=VOXELIZER).save(tmp_path / "model")
    np.save(tmp_path / "scan.npy", points)
    options = ["--device=cpu", "--output", tmp_path, "--picture", tmp_path / "scan.png"]
    run_python("-m", "sparsevox", "run", tmp_path / "model", tmp_path / "scan.npy", *options)
    with torch.no_grad():
        for name, expected in model(voxelize_points(points)).items():
            assert_close(torch.from_numpy(np.load(tmp_path / "scan" / f"{name}.npy")).to(expected.dtype), expected)
