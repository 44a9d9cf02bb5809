"""Edge cases of sparse convolutions: unusual sizes, huge grids, threads, processes and memory."""

import gc
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import sparsevox.pytorch as sp
from support import (
    clone_without_cache,
    compute_dense_conv,
    gather_rows,
    make_input,
    make_network,
    make_random_input,
    run_python,
)


def fill_weight_with_ones(layer, device):
    torch.nn.init.ones_(layer.weight)
    return layer.to(device)


def run_step(model, x):
    """Returns the output and the gradients."""
    x = clone_without_cache(x)
    y = model(x.replace_feature(features := x.features.detach().requires_grad_()))
    return y.indices, y.features, *torch.autograd.grad(y.features, [features, *model.parameters()], y.features.detach())


def is_bitwise_equal(a, b):
    return all(torch.equal(*pair) for pair in zip(a, b, strict=True))


def test_literal_expected_values(device):
    line = make_input(device, [[1], [10], [100]], [[0, 0, 0, x] for x in (1, 2, 3)], [4, 4, 4])
    layer = sp.SubMConv3d(1, 1, (1, 1, 3), bias=False)
    layer.weight.data.view(-1).copy_(torch.tensor([1, 2, 3]))
    assert layer.to(device)(line).features[1].item() == 321

    layer = fill_weight_with_ones(sp.SubMConv3d(1, 1, 3), device).eval()
    torch.nn.init.constant_(layer.bias, 0.5)
    assert layer(make_input(device, [[1]], [[0, 1, 1, 1]], [4, 4, 4])).features.item() == 1.5

    y = sp.SparseConv2d(1, 1, 1, 2).to(device)(make_input(device, [[1]], [[0, 2, 2]], [4, 4]))
    assert (y.indices.tolist(), y.spatial_shape) == ([[0, 1, 1]], [2, 2])
    y = sp.SparseConv3d(1, 1, 1, padding=(1, 0, 1)).to(device)(make_input(device, [[1]], [[0, 0, 25, 2]], [4, 30, 4]))
    assert y.indices.tolist() == [[0, 1, 25, 3]]


def test_samples_without_rows_keep_their_batch_index(device):
    x = make_input(device, [[1, 2], [3, 6], [5, 5]], [[0, 1], [0, 2], [2, 1]], [4], batch=4)
    assert x.dense().shape == (4, 2, 4)
    assert sp.SparseGlobalAvgPool()(x).tolist() == [[2, 4], [0, 0], [5, 5], [0, 0]]
    assert sp.SparseGlobalMaxPool()(x).tolist() == [[3, 6], [0, 0], [5, 5], [0, 0]]


def test_float_indices_are_rejected(device):
    x = make_random_input(device)
    with pytest.raises(ValueError, match=r"indices.*int32.*float32"):
        sp.SparseConvTensor(x.features, x.indices.float(), x.spatial_shape, 2)
    x.indices = x.indices.float()
    with pytest.raises(RuntimeError, match=r"indices.*int32.*float32"):
        sp.SubMConv3d(3, 5, 3).to(device)(x)


@pytest.mark.parametrize(("kernel", "c_in", "c_out"), [(4, 9, 1), (5, 1, 9)])
def test_large_kernels_and_odd_channel_counts(device, kernel, c_in, c_out):
    x, layer = (
        make_random_input(device, channels=c_in),
        sp.SparseConv3d(c_in, c_out, kernel, 2, 1, bias=False).to(device),
    )
    y, dense = layer(x), compute_dense_conv(x.dense().cpu(), layer.weight.cpu(), 2, 1)
    assert_close(y.features.cpu(), gather_rows(dense, y.indices.cpu()))


def test_two_strided_layers_on_one_tensor(device):
    x = make_random_input(device)
    before = (x.features.clone(), x.indices.clone())
    a, b = (sp.SparseConv3d(3, 5, 3, 2, 1, indice_key="k").to(device)(x) for _ in range(2))
    assert torch.equal(a.indices, b.indices) and is_bitwise_equal((x.features, x.indices), before)
    assert (x.spatial_shape, x.indice_dict) == ([7, 8, 9], {})


def test_grids_beyond_32_bits(device):
    y = sp.SparseMaxPool2d(2, 2)(make_input(device, [[-7]], [[31, 65535, 65535]], [65536, 65536], 32))
    assert (y.indices.tolist(), y.features.tolist()) == ([[31, 32767, 32767]], [[-7]])

    model, shape, small = make_network().to(device).eval(), [41, 1600, 1408], make_random_input(device, batch=1)
    corner = small.indices + torch.tensor([0, 34, 1592, 1399], dtype=torch.int32, device=device)
    indices = corner.repeat(24, 1)
    indices[:, 0] = torch.arange(24).repeat_interleave(len(corner))
    batched = model(sp.SparseConvTensor(small.features.repeat(24, 1), indices, shape, 24)).features
    assert_close(batched, model(sp.SparseConvTensor(small.features, corner, shape, 1)).features.repeat(24, 1))


def test_memory_scales_with_voxel_count_not_grid_size(device):
    x = make_random_input(device, rows=10, batch=1)
    sites = torch.ops.sparsevox.sites(x.indices * 15, 1, [127, 3199, 2815])
    coarse = torch.ops.sparsevox.output_sites(sites, "strided", [3] * 3, [2] * 3, [1] * 3)
    assert sum(part.untyped_storage().nbytes() for part in sites + coarse) < 16 << 20


def hash_step(device, run_count):
    """Returns the hash of a training step on 100,000 voxels, and asserts that all runs are bitwise equal."""
    torch.manual_seed(0)
    x, model = make_random_input(device, (20, 100, 100), 100_000, duplicates=100), make_network().to(device).eval()
    first = run_step(model, x)
    assert all(is_bitwise_equal(first, run_step(model, x)) for _ in range(run_count - 1))
    return hashlib.sha256(b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in first)).hexdigest()


def test_runs_and_processes_are_bitwise_equal(device):
    code = f"import sys; sys.path.insert(0, {os.path.dirname(__file__)!r}); import {__name__} as tests"
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(run_python, "-c", f"{code}; print(tests.hash_step({device!r}, 1))")
        assert hash_step(device, 20 if device == "cuda" else 2) == other.result().strip()


def test_eight_threads_on_their_own_streams(device):
    model, frames = (
        make_network().to(device).eval(),
        [make_random_input(device, rows=100 + 50 * index) for index in range(8)],
    )
    expected = [run_step(model, x) for x in frames]

    def run_frames(start):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return all(
                is_bitwise_equal(run_step(model, frames[index % 8]), expected[index % 8])
                for index in range(start, start + 8)
            )

    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(run_frames, range(8)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="no second GPU")
def test_non_current_gpu():
    x, model = make_random_input("cuda:0"), make_network().to("cuda:0").eval()
    expected = run_step(model, x)
    moved = sp.SparseConvTensor(x.features.to("cuda:1"), x.indices.to("cuda:1"), x.spatial_shape, 2)
    actual = run_step(model.to("cuda:1"), moved)
    assert torch.cuda.current_device() == 0 and all(tensor.device.index == 1 for tensor in actual)
    assert_close(actual, expected, check_device=False)


def test_a_smaller_input_works_after_memory_runs_out(gpu):
    x, model = make_random_input(gpu), make_network().to(gpu).eval()
    expected, rows = run_step(model, x), 1 << 22
    zeros = torch.zeros(rows, 4, device=gpu)
    huge = sp.SparseConvTensor(zeros, zeros.int(), [4, 4, 4], 1)
    with pytest.raises(RuntimeError, match="CUDA out of memory"):  # the output would take a tebibyte
        sp.SubMConv3d(4, 1 << 16, (1, 1, 3)).to(gpu)(huge)
    assert is_bitwise_equal(run_step(model, x), expected)


MEMORY_LIMIT_SCRIPT = """
import resource, torch, sparsevox.pytorch as sp
def run_layer(rows):
    zeros = torch.zeros(rows, 4)
    return layer(sp.SparseConvTensor(zeros, zeros.int(), [4, 4, 4], 1)).features
layer = sp.SubMConv3d(4, 1 << 16, (1, 1, 3))
expected, pages = run_layer(2), int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, [pages * resource.getpagesize() + (512 << 20)] * 2)
try:
    run_layer(1 << 14)
except RuntimeError as error:
    print(error, torch.equal(run_layer(2), expected))
"""


def test_a_smaller_input_works_after_host_memory_runs_out():
    output = run_python("-c", MEMORY_LIMIT_SCRIPT, CUDA_VISIBLE_DEVICES="")
    assert "memory" in output and output.split()[-1] == "True"


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_16_bit_features_with_float32_weights_under_autocast(device, dtype):
    x, model = (
        make_random_input(device, dtype=dtype),
        sp.SparseSequential(*(block[0] for block in list(make_network())[:4]), make_network()[4]),
    )
    with torch.autocast(device, dtype):
        trained = model.to(device)(x).features
        assert trained.dtype == dtype and torch.equal(model.eval()(x).features, trained)
        with torch.inference_mode():
            assert torch.equal(model(x).features, trained)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_torchscript_tracing_is_rejected(device):
    class Traced(torch.nn.Sequential):
        def forward(self, features, indices):
            return self[0](sp.SparseConvTensor(features, indices, [7, 8, 9], 2)).features

    model, x = make_network().to(device).eval(), make_random_input(device)
    for body in (model, sp.compile(model, x)):
        with pytest.raises(NotImplementedError, match=r"torch\.jit\.trace.*torch\.export"):
            torch.jit.trace(Traced(body), (x.features, x.indices))
        assert_close(body(x).features, model(x).features)


def test_new_row_counts_do_not_recompile(gpu, monkeypatch, tmp_path):
    model = sp.SparseSequential(sp.SubMConv3d(64, 64, 3), sp.SparseConv3d(64, 96, 3, 2, 1)).to(gpu).half()
    for rows in (300, 1, 5_000, 200_000):
        run_step(model, make_random_input(gpu, (20, 100, 100), rows, dtype=torch.float16, channels=64))
        monkeypatch.setenv("SPARSEVOX_CACHE_DIR", str(tmp_path))
    assert not [path.name for path in tmp_path.rglob("*") if path.is_file()]


def test_memory_is_constant_over_training_steps(device):
    """SPARSEVOX_TEST_STEPS sets the number of steps."""
    model = sp.SparseSequential(sp.SubMConv3d(3, 5, 3), sp.SparseConv3d(5, 3, 3, 2, 1)).to(device)
    optimizer, all_rows = torch.optim.SGD(model.parameters(), 1e-4), make_random_input(device, (20, 30, 30), 8000)
    max_row_count = 4000 if device == "cuda" else 100

    def run_training(step_count):
        for index in range(step_count):
            rows = slice(index * 37 % 4000, index * 37 % 4000 + 1 + index * 911 % max_row_count)
            x = sp.SparseConvTensor(all_rows.features[rows], all_rows.indices[rows], all_rows.spatial_shape, 2)
            optimizer.zero_grad()
            model(x).features.square().mean().backward()
            optimizer.step()
        torch.get_device_module(device).synchronize()
        with open("/proc/self/statm") as sizes:
            host = int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), host

    gc.collect()  # so that no tensor of an earlier test is freed between the two measurements
    before, after = run_training(200), run_training(int(os.environ.get("SPARSEVOX_TEST_STEPS", "10000")))
    assert after[0] == before[0] and after[1] <= before[1] + (4 << 20) and after[2] <= before[2] + (8 << 20)
