"""Cached maps and lazily created tensors are ordered across streams and CUDA graph captures."""

import gc
import subprocess
import sys
import weakref
from contextlib import nullcontext

import pytest
import torch

import sparsevox.pytorch as sp
from support import OperatorCounter, clone_without_cache, make_random_input

DELAY_CYCLES = 100_000_000


def make_large_input(gpu, channels=5):
    return make_random_input(gpu, shape=(24, 24, 24), rows=6000, channels=channels)


def poison_cache(gpu):
    """Overwrites the memory that torch's allocator holds for the current stream."""
    blocks = [torch.full((1 << power,), -1, dtype=torch.int32, device=gpu) for power in range(8, 20) for _ in range(8)]
    del blocks


@pytest.fixture(params=[nullcontext, OperatorCounter], ids=["native", "operators"])
def call_path(request):
    return request.param


@pytest.fixture
def stem(gpu):
    return sp.SparseSequential(
        sp.SubMConv3d(3, 5, 3), sp.SparseConv3d(5, 3, 3, 2, 1, indice_key="down"), sp.SubMConv3d(3, 5, 3)
    ).to(gpu)


LAYERS = {
    "dilated": lambda: sp.SubMConv3d(5, 3, 3, dilation=2),
    "inverse": lambda: sp.SparseInverseConv3d(5, 3, 3, "down"),
    "pool": lambda: sp.pool.SparseMaxPool(3, 3, dilation=2, subm=True),
    "strided": lambda: sp.SparseConv3d(5, 3, 3, 2, 1),
}


@torch.no_grad()
@pytest.mark.parametrize("kind", LAYERS)
def test_a_map_built_on_a_busy_stream_is_awaited(gpu, stem, call_path, kind):
    layer, source = LAYERS[kind]().to(gpu), make_large_input(gpu, 3)
    expected, x = layer(stem(source)).features, stem(source)
    busy, idle = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(busy):
        poison_cache(gpu)
    torch.cuda.synchronize()
    with call_path():
        with torch.cuda.stream(busy):
            torch.cuda._sleep(DELAY_CYCLES)
            first = layer(x).features
        with torch.cuda.stream(idle):
            second = layer(x).features
    torch.cuda.synchronize()
    assert torch.equal(first, expected) and torch.equal(second, expected)


FIRST_SHARED_MAP_PROGRAM = f"""
import sys, torch, sparsevox.pytorch as sp
torch.set_grad_enabled(False)
stem, layer = sp.SubMConv3d(3, 3, 3).cuda(), sp.SubMConv3d(3, 3, 3, dilation=2).cuda()
sources = [sp.SparseConvTensor.from_dense(torch.randn(1, 16, 16, size, 3).cuda()) for size in (20, 19)]
layer(stem(sources[0]))
x, stream, graph = stem(sources[1]), torch.cuda.Stream(), torch.cuda.CUDAGraph()
torch.cuda.synchronize()
torch.cuda._sleep({DELAY_CYCLES})
expected = layer(x).features
with torch.cuda.stream(stream):
    if sys.argv[1] == "eager":
        actual = layer(x).features
    else:
        graph.capture_begin()
        actual = layer(x).features
        graph.capture_end()
        graph.replay()
torch.cuda.synchronize()
assert torch.equal(actual, expected)
"""


@pytest.mark.parametrize("mode", ["eager", "capture"])
def test_the_first_map_that_leaves_the_default_stream_is_awaited(gpu, mode):
    subprocess.run([sys.executable, "-c", FIRST_SHARED_MAP_PROGRAM, mode], check=True)


@pytest.mark.parametrize("backward", [False, True])
def test_maps_outlive_the_work_of_a_consumer_stream(gpu, stem, call_path, backward):
    layer, source, consumer = sp.SparseConv3d(5, 3, 3, 2, 1).to(gpu), make_large_input(gpu, 3), torch.cuda.Stream()

    def run(x):
        features = x.features.detach().requires_grad_()
        output = layer(x.replace_feature(features)).features
        if backward:
            torch.cuda._sleep(DELAY_CYCLES)
            return torch.autograd.grad(output, features, output.detach())[0]
        return output.detach()

    with call_path():
        with torch.no_grad():
            x = stem(source)
        expected = run(x)
        x.features.record_stream(consumer)
        x.indices.record_stream(consumer)
        x.dense()
        consumer.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(consumer):
            torch.cuda._sleep(DELAY_CYCLES)
            actual = run(x)
    del x
    poison_cache(gpu)
    torch.cuda.synchronize()
    assert torch.equal(actual, expected)


@torch.no_grad()
def test_indices_read_on_a_busy_stream_are_valid_on_any(gpu, stem):
    source, busy = make_large_input(gpu, 3), torch.cuda.Stream()
    expected, x = stem(source).indices, stem(source)
    with torch.cuda.stream(busy):
        poison_cache(gpu)
    torch.cuda.synchronize()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(DELAY_CYCLES)
        assert x.indices.shape == expected.shape
    assert torch.equal(x.indices, expected)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["dilated", "inverse", "pool"])
def test_a_map_built_during_capture_is_private_to_that_graph(gpu, stem, call_path, kind):
    layer, source = LAYERS[kind]().to(gpu), make_large_input(gpu, 3)
    expected, x = layer(stem(source)).features, stem(source)
    graphs, outputs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], []
    for graph in graphs:
        with torch.cuda.graph(graph), call_path():
            outputs.append([layer(x).features, layer(x).features])
    assert torch.equal(layer(x).features, expected)
    for graph, results in zip(reversed(graphs), reversed(outputs), strict=True):
        graph.replay()
        assert all(torch.equal(result, expected) for result in results)


@torch.no_grad()
def test_indices_read_during_capture_are_valid_after_it(gpu, stem):
    layer, source, graph = sp.SubMConv3d(5, 3, 3).to(gpu), make_large_input(gpu, 3), torch.cuda.CUDAGraph()
    expected, x = layer(stem(source)), stem(source)
    with torch.cuda.graph(graph):
        indices = x.indices
        output = layer(x).features
    assert torch.equal(x.indices, expected.indices) and torch.equal(layer(x).features, expected.features)
    graph.replay()
    assert torch.equal(indices, expected.indices) and torch.equal(output, expected.features)


@torch.no_grad()
def test_a_graph_keeps_its_maps_alive_until_it_is_destroyed(gpu, stem):
    layer, graph = sp.SparseConv3d(5, 3, 3, 2, 1).to(gpu), torch.cuda.CUDAGraph()
    x = stem(make_large_input(gpu, 3))
    features, expected = x.features, layer(x).features
    buffer = weakref.ref(x._sites.maps[layer._get_geometry()].parts[2])
    with torch.cuda.graph(graph):
        output = layer(x).features
    del x
    poison_cache(gpu)
    graph.replay()
    assert torch.equal(output, expected) and features.shape[1] == 5
    del graph
    for _ in range(1000):  # the driver releases it on a thread of its own
        torch.cuda.synchronize()
        layer(make_large_input(gpu))
        gc.collect(0)
        if buffer() is None:
            break
    assert buffer() is None


def test_a_captured_training_step_uses_maps_from_its_warmup(gpu, stem):
    layer, side, graph = sp.SubMConv3d(5, 3, 3).to(gpu), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        x = stem(make_large_input(gpu, 3))

    def get_gradient(x):
        output = layer(x).features
        return torch.autograd.grad(output, layer.weight, output.detach())[0]

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        get_gradient(x)
    with torch.cuda.graph(graph):
        gradient = get_gradient(x)
    graph.replay()
    assert torch.equal(gradient, get_gradient(clone_without_cache(x)))


@torch.no_grad()
def test_torch_compile_shares_no_map_with_other_calls(device):
    layer, x = (
        sp.SubMConv3d(5, 3, 3, dilation=2).to(device),
        sp.SubMConv3d(3, 5, 3).to(device)(make_random_input(device)),
    )
    x = sp.SparseConv3d(5, 5, 3, 2, 1).to(device)(x)
    actual = torch.compile(lambda x: layer(x).features, fullgraph=True, backend="eager")(x)
    with OperatorCounter() as counter:
        expected = layer(x).features
    assert counter.counts["kernel_map"] == 1 and torch.equal(actual, expected)
