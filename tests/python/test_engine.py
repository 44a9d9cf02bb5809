"""Model files from PyTorch to NumPy, Rust and C, and the engine's lifetime on a GPU."""

import ctypes
import gc
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsevox
import sparsevox.pytorch as sp
from sparsevox.engine import Status
from sparsevox.pytorch.functional import prune, sparse_add
from support import clone_without_cache, make_network, make_random_input, run_python

ROOT = Path(__file__).parents[2]
SHAPE = [17, 32, 32]
VOXELIZER = sparsevox.Voxelizer([0.25] * 3, [0, 0, 0, 8, 8, 4], max_points=3)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.down = make_network(), sp.SparseConv3d(5, 3, 3, 2, 1)

    def forward(self, x):
        fine = self.body(x)
        return {"fine": fine, "map": self.down(fine).dense()}


def voxelize_points(points):
    voxels = sparsevox.voxelize(points, *VOXELIZER[:2], max_points=VOXELIZER.max_points, batch_index=0)
    return sp.SparseConvTensor(torch.from_numpy(voxels.features), torch.from_numpy(voxels.coords), SHAPE, 1)


@pytest.fixture
def saved_model(tmp_path):
    """A directory with a model and a scan, the scan's points, and PyTorch's results for them."""
    model, points = Detector().eval(), np.random.default_rng(0).uniform(-1, 8, (6000, 3)).astype(np.float32)
    sp.compile(model, make_random_input("cpu", SHAPE), voxelizer=VOXELIZER).save(tmp_path / "model.safetensors")
    points.tofile(tmp_path / "scan.bin")
    with torch.no_grad():
        result = model(voxelize_points(points))
    return tmp_path, points, [each.numpy() for each in (result["fine"].features, result["fine"].indices, result["map"])]


def assert_all_close(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_close(*(torch.as_tensor(each).cpu() for each in pair), rtol=1e-4, atol=1e-5)


def test_numpy_runs_a_file_without_torch(device, saved_model):
    directory, points, expected = saved_model
    script = f"""
import sys, numpy as np, sparsevox
engine = sparsevox.load({str(directory / "model.safetensors")!r}, {device!r})
result = engine(sparsevox.read_points({str(directory / "scan.bin")!r}, 3))
np.savez({str(directory / "result.npz")!r}, *result["fine"][:2], result["map"])
assert "torch" not in sys.modules and result["fine"].spatial_shape == {SHAPE}
"""
    run_python("-c", script)
    assert_all_close(np.load(directory / "result.npz").values(), expected)

    engine, x = sparsevox.load(directory / "model.safetensors", device), voxelize_points(points)
    features, indices = x.features.numpy(), x.indices.numpy()
    for arguments in [
        (np.asfortranarray(features.astype(">f8")), indices.astype(np.int64)),
        (x.features.to(device), x.indices.to(device)),
        (torch.from_numpy(points).to(device),),
    ]:
        result = engine(*arguments)
        assert_all_close([*result["fine"][:2], result["map"]], expected)
    for arguments, message in [
        ((features, indices + 0.5), "expected integers"),
        ((features, indices.astype(np.int64) + 2**32), "int32"),
        ((indices, indices), "float32"),
        ((features[:, :2], indices), r"\[_, 3\]"),
        ((points, None, 2), "1 for points"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine(*arguments)


@pytest.mark.parametrize(("dtype", "numpy_dtype"), [(torch.half, np.float16), (torch.bfloat16, np.float32)])
def test_numpy_results_of_16_bit_models(dtype, numpy_dtype):
    x = make_random_input("cpu", dtype=dtype)
    compiled = sp.compile(make_network().to(dtype).eval(), x)
    features = compiled.engine(x.features.float().numpy(), x.indices.numpy(), 2)["output"].features
    assert features.dtype == numpy_dtype and np.array_equal(features, compiled(x).features.float().numpy())


def test_invalid_files_are_named(saved_model):
    directory = saved_model[0]
    original = (directory / "model.safetensors").read_bytes()
    newer = original.replace(b'"version":"1"', b'"version":"3"')
    for contents, message in [(original[:-9], "bad.bin"), (original[:-1] + b"\x55", "corrupt"), (newer, "upgrade")]:
        (directory / "bad.bin").write_bytes(contents)
        with pytest.raises(OSError, match=message):
            sparsevox.load(directory / "bad.bin", "cpu")
    with pytest.raises(FileNotFoundError, match="absent"):
        sparsevox.load(directory / "absent", "cpu")
    assert sparsevox.load(ROOT / "tests" / "data" / "version1.safetensors", "cpu").outputs[0] == "scores"


def test_without_a_gpu_the_default_is_the_cpu_and_cuda_is_an_error(saved_model):
    script = f"""
import sparsevox
try:
    sparsevox.load({str(saved_model[0] / "model.safetensors")!r}, "cuda")
except RuntimeError as error:
    print(error, sparsevox.load({str(saved_model[0] / "model.safetensors")!r}).device)
"""
    printed = run_python("-c", script, CUDA_VISIBLE_DEVICES="")
    assert "NVIDIA driver" in printed and printed.split()[-1] == "cpu"


def test_from_pytorch_to_rust_and_cpp(saved_model, c_library):
    directory, _, expected = saved_model
    model, scan = directory / "model.safetensors", directory / "scan.bin"
    run_python("-m", "sparsevox", "run", model, scan, "--columns=3", "--output", directory)
    assert_all_close([np.load(directory / "scan" / f"{name}.npy") for name in ("fine", "fine-coords", "map")], expected)

    if not (shutil.which("cmake") and shutil.which("pkg-config")):
        pytest.skip("the Rust half passed, and the C++ half needs cmake and pkg-config")

    def run_command(*command, **environment):
        process = subprocess.run(
            command, cwd=directory, env={**os.environ, **environment}, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    source, prefix = ROOT / "bindings" / "c", directory / "prefix"
    run_command("cmake", "-S", source, "-B", "library", f"-DSPARSEVOX_LIBRARY={c_library}")
    run_command("cmake", "--install", "library", "--prefix", prefix)
    run_command("cmake", "-S", source / "example", "-B", "example", f"-DCMAKE_PREFIX_PATH={prefix}")
    run_command("cmake", "--build", "example")
    flags = run_command(
        "pkg-config", "--cflags", "--libs", "sparsevox", PKG_CONFIG_PATH=str(prefix / "lib" / "pkgconfig")
    )
    run_command(
        "c++",
        "-std=c++17",
        "-Wall",
        "-Werror",
        source / "example" / "run_scan.cpp",
        *flags.split(),
        "-o",
        "pkg_config_build",
    )
    for program in ("example/run_scan", "./pkg_config_build"):
        printed = run_command(program, model, scan, "result", LD_LIBRARY_PATH=str(prefix / "lib"))
        assert printed == f"fine: {len(expected[0])} rows\nmap: 1 grids\n"
        features = np.concatenate([expected[0].ravel(), expected[2].ravel()])
        assert_all_close([np.fromfile(directory / "result", np.float32)], [features])


@pytest.mark.skipif(not shutil.which("cbindgen"), reason="no cbindgen")
def test_the_header_is_current():
    generated = subprocess.run(["cbindgen", "--quiet"], cwd=ROOT / "bindings" / "c", capture_output=True, check=True)
    assert generated.stdout == (ROOT / "bindings" / "c" / "include" / "sparsevox.h").read_bytes()


def test_c_runs_on_the_callers_stream_and_buffers(device, saved_model, c_library):
    directory, points, expected = saved_model
    library, engine, pointer, size = ctypes.CDLL(str(c_library)), ctypes.c_void_p(), ctypes.c_void_p, ctypes.c_size_t
    library.sparsevox_last_error.restype = ctypes.c_char_p

    def check_result(result, code=0, message=b""):
        assert result == code and message in library.sparsevox_last_error(), library.sparsevox_last_error()

    ordinal, path = 0 if device == "cuda" else -1, os.fsencode(directory / "model.safetensors")
    check_result(library.sparsevox_load(path + b"x", ordinal, ctypes.byref(engine)), 2, b"safetensorsx")
    check_result(library.sparsevox_load(None, ordinal, ctypes.byref(engine)), 1, b"path")
    check_result(library.sparsevox_load(path, ordinal, ctypes.byref(engine)))
    x = voxelize_points(points)
    features, indices, rows = x.features.to(device), x.indices.to(device), len(x.indices)
    outputs = [
        torch.ones(shape, device=device) for shape in [(2 * rows, 5), (2 * rows, 4), (2, *expected[2].shape[1:])]
    ]
    outputs[1], status = outputs[1].int(), torch.ones(3, dtype=torch.int32, device=device)
    # Every field is a size_t, except the frame's first two, which share one and are zero: sparse and float32.
    frame = (size * 5)(0, features.data_ptr(), indices.data_ptr(), rows, 1)
    buffers = (size * 8)(outputs[0].data_ptr(), outputs[1].data_ptr(), rows - 1, 0, outputs[2].data_ptr(), 0, 2, 0)
    side_stream = torch.cuda.Stream() if device == "cuda" else None
    stream, buffer_count = pointer(side_stream and side_stream.cuda_stream), size(2)

    def assert_filled():
        torch.get_device_module(device).synchronize()
        assert_all_close([outputs[0][:rows], outputs[1][:rows], outputs[2][:1]], expected)
        assert (outputs[1][rows:] == -1).all() and (outputs[2][1] == 1).all()
        outputs[0].zero_()
        torch.get_device_module(device).synchronize()

    torch.get_device_module(device).synchronize()
    check_result(library.sparsevox_run(engine, stream, frame, buffers, buffer_count), 3, b"fine")
    assert (buffers[3], buffers[7]) == (rows, 1)
    check_result(library.sparsevox_run(engine, stream, frame, buffers, size(1)), 1, b"2 outputs")
    check_result(library.sparsevox_run(engine, stream, None, buffers, buffer_count), 1, b"frame")
    buffers[2] = 2 * rows
    check_result(library.sparsevox_run(engine, stream, frame, buffers, buffer_count))
    assert_filled()
    check_result(library.sparsevox_reserve(engine, stream, frame, ctypes.c_double(1.5), buffers, buffer_count))
    queued = library.sparsevox_enqueue(engine, stream, frame, None, buffers, buffer_count, pointer(status.data_ptr()))
    if device == "cpu":
        check_result(queued, 1, b"on a GPU")
    else:
        check_result(queued)
        assert_filled()
        assert status.tolist()[:2] == [Status.DONE, rows] and 1.5 * rows < buffers[3] <= 2 * rows
    library.sparsevox_free(engine)


def test_c_reports_data_dependent_row_counts(device, c_library, tmp_path):
    class Pruning(nn.Module):
        def __init__(self):
            super().__init__()
            self.subm = sp.SubMConv3d(3, 3, 3, groups=3)

        def forward(self, x):
            first, second = (prune(x, x.features[:, channel] > 0) for channel in (0, 1))
            return sparse_add(first, self.subm(second, onto=first), second)

    model, path = Pruning().to(device).eval(), tmp_path / "model.safetensors"
    sp.compile(model, make_random_input(device, SHAPE)).save(path)
    library, engine, size = ctypes.CDLL(str(c_library)), ctypes.c_void_p(), ctypes.c_size_t
    assert library.sparsevox_load(os.fsencode(path), 0 if device == "cuda" else -1, ctypes.byref(engine)) == 0
    for x in (make_random_input(device, SHAPE, rows) for rows in (100, 3000, 20)):
        with torch.no_grad():
            expected = model(x)
        features, indices = torch.empty_like(expected.features), torch.empty_like(expected.indices)
        frame = (size * 5)(0, x.features.data_ptr(), x.indices.data_ptr(), len(x.indices), x.batch_size)
        buffer = (size * 4)(features.data_ptr(), indices.data_ptr(), 1, 0)
        assert library.sparsevox_run(engine, None, frame, buffer, size(1)) == 3
        assert buffer[3] == len(indices) < len(x.indices)
        buffer[2] = buffer[3]
        assert library.sparsevox_run(engine, None, frame, buffer, size(1)) == 0
        assert_all_close([features, indices], [expected.features, expected.indices])
    library.sparsevox_free(engine)


def test_precompiled_kernels_are_all_that_a_gpu_needs(gpu, tmp_path):
    layers = sp.SparseSequential(sp.SubMConv3d(3, 128, 3), sp.SparseConv3d(128, 128, 2, 2), sp.ToDense())
    model, cache = tmp_path / "model.safetensors", tmp_path / "cache"
    sp.compile(
        layers.half().eval(),
        make_random_input("cpu", [41, 200, 200], dtype=torch.half),
        voxelizer=VOXELIZER._replace(voxel_size=[0.1] * 3),
    ).save(model)
    scans = [tmp_path / f"{count}.bin" for count in (100, 400_000)]
    for scan in scans:
        np.random.default_rng(0).uniform(0, 8, (int(scan.stem), 3)).astype(np.float32).tofile(scan)
    arch = "{}.{}".format(*torch.cuda.get_device_capability(0))
    run_python("-m", "sparsevox", "precompile", model, "--arch", arch, "--output", cache, CUDA_VISIBLE_DEVICES="")
    before = set(cache.iterdir())
    run_python("-m", "sparsevox", "run", model, *scans, "--columns=3", "--device=cuda", SPARSEVOX_CACHE_DIR=str(cache))
    assert set(cache.iterdir()) == before


def test_torch_captures_an_engine_in_a_graph(gpu):
    model, full_input = Detector().to(gpu).eval(), make_random_input(gpu, SHAPE, 5000)
    engine, count = sp.compile(model, full_input).engine, torch.zeros(1, dtype=torch.int32, device=gpu)
    engine.reserve(full_input.features[:1000], full_input.indices[:1000], 2, factor=1.5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs, status = engine.enqueue(full_input.features * 2, full_input.indices, 2, count)
    for rows, expected in [(900, Status.DONE), (5000, Status.OUTGROWN), (5001, Status.INVALID), (10, Status.DONE)]:
        count.fill_(rows)
        graph.replay()
        assert status[0] == expected, rows
        if expected == Status.DONE:
            with torch.no_grad():
                eager = model(sp.SparseConvTensor(full_input.features[:rows] * 2, full_input.indices[:rows], SHAPE, 2))
            assert status[1] == rows
            assert_all_close([outputs["fine"].features[:rows], outputs["map"]], [eager["fine"].features, eager["map"]])


def test_ten_thousand_frames_use_constant_memory(device):
    def measure_memory():
        gc.collect()
        torch.get_device_module(device).synchronize()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return (
            pages * os.sysconf("SC_PAGE_SIZE"),
            compiled.engine.memory(),
            device == "cuda" and torch.cuda.mem_get_info(),
        )

    max_row_count = 5000 if device == "cuda" else 20
    full_input = make_random_input(device, SHAPE, max_row_count)
    compiled, measurements = sp.compile(Detector().to(device).eval(), full_input), []
    compiled(full_input)
    for frames in (1000, 10_000):
        for rows in torch.randint(max_row_count, (frames,)).tolist():
            compiled(
                clone_without_cache(
                    sp.SparseConvTensor(full_input.features[:rows], full_input.indices[:rows], SHAPE, 2)
                )
            )
        measurements.append(measure_memory())
    assert measurements[1][0] - measurements[0][0] < 2**21 and measurements[1][1:] == measurements[0][1:]


def test_the_exported_detector_example(device, tmp_path):
    script = ROOT / "examples" / "export_detector.py"
    printed = run_python(script, tmp_path / "model.safetensors", "--frames=2", "--device", device)
    assert "2 frames" in printed and "(1, 192, 64, 64)" in printed and "with 0 occupied" not in printed
