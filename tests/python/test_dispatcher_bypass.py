"""Eager layers bypass the dispatcher, with results that torch cannot distinguish from those of the operators."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sparsevox.pytorch as sp
from support import OperatorCounter, clone_without_cache, make_network, make_random_input


def run_step(model, x, dtype=None):
    features = x.features.detach().requires_grad_()
    with torch.autocast(features.device.type, dtype, enabled=dtype is not None):
        y = model(clone_without_cache(x).replace_feature(features)).features
    return y, *torch.autograd.grad(y, [features, *model.parameters()], y.detach())


@pytest.fixture
def layer(device):
    return sp.SubMConv3d(3, 5, 3).to(device)


def test_eager_calls_bypass_the_dispatcher(device):
    x, model = make_random_input(device), make_network(bias=False).to(device).eval()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        run_step(model, x)
        with torch.no_grad():
            model(clone_without_cache(x))
    assert not [event.name for event in profile.events() if event.name.startswith("sparsevox::")]


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_the_operators_are_bitwise_equal(device, dtype):
    layers = [sp.SubMConv3d(3, 33, 3), sp.SparseConv3d(33, 35, (3, 1, 1), 2), sp.SubMConv3d(35, 35, 3, groups=35)]
    x, model = (
        make_random_input(device, duplicates=4 * (dtype is torch.bfloat16)),
        sp.SparseSequential(*layers).to(device),
    )
    with OperatorCounter() as counter:
        expected = run_step(model, x, dtype)
    assert counter.counts["conv"] == counter.counts["conv_input_gradient"] == 3
    assert all(map(torch.equal, run_step(model, x, dtype), expected))


def test_autocast_casts_a_weight_of_any_dtype(device, layer):
    x, bfloat16_layer = make_random_input(device), copy.deepcopy(layer.bfloat16())
    expected = run_step(layer.float(), x, torch.float16)
    actual = run_step(bfloat16_layer, x, torch.float16)
    assert torch.equal(actual[0], expected[0]) and torch.equal(actual[2], expected[2].bfloat16())


def test_a_mode_may_begin_between_the_passes(device, layer):
    x = make_random_input(device)
    y = layer(x).features
    with OperatorCounter() as counter:
        gradient = torch.autograd.grad(y, layer.weight, y.detach())[0]
    assert counter.counts["conv_weight_gradient"] == 1 and torch.equal(gradient, run_step(layer, x)[2])


def test_subclasses_and_function_modes_intercept_the_operator(device, layer):
    x, calls = make_random_input(device), []

    class RecordingTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    class RecordingMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **(kwargs or {}))

    assert torch.equal(layer(x.replace_feature(x.features.as_subclass(RecordingTensor))).features, layer(x).features)
    with RecordingMode():
        layer(x)
    assert calls.count(torch.ops.sparsevox.conv.default) == 2


def test_a_lazily_negated_view(device, layer):
    x = make_random_input(device)
    negated = torch.complex(x.features, x.features).conj().imag
    assert negated.is_neg() and torch.equal(layer(x.replace_feature(negated)).features, layer(x.minus()).features)


@pytest.mark.parametrize("edited", ["features", "weight"])
def test_an_edit_of_a_saved_tensor_is_detected(device, layer, edited):
    x = make_random_input(device)
    y = layer(x).features
    with torch.no_grad():
        (x.features if edited == "features" else layer.weight).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    x, model = make_random_input(device), make_network().to(device)
    expected = run_step(model, x)
    features = x.features.requires_grad_()
    y = checkpoint(lambda features: model(x.replace_feature(features)).features, features, use_reentrant=reentrant)
    y.backward(y.detach())
    assert all(map(torch.equal, [y, features.grad, *(each.grad for each in model.parameters())], expected))


def test_a_parametrized_weight_is_used(device, layer):
    x, reference = make_random_input(device), copy.deepcopy(layer)
    torch.nn.utils.parametrize.register_parametrization(layer, "weight", torch.nn.Tanh())
    reference.weight.data.tanh_()
    assert torch.equal(layer(x).features, reference(x).features)


@torch.no_grad()
def test_a_cuda_graph_may_use_a_map_from_another_stream(gpu):
    x, layer, graph = make_random_input(gpu), sp.SubMConv3d(3, 5, 3).to(gpu), torch.cuda.CUDAGraph()
    cached, delayed_features = layer(x), torch.zeros_like(x.features)
    with torch.cuda.graph(graph):
        y = layer(cached.replace_feature(delayed_features)).features
    delayed_features.copy_(x.features)
    graph.replay()
    assert torch.equal(y, cached.features)
