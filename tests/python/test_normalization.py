"""A convolution fused with a batch norm in training, against torch's own modules."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsevox.pytorch as sp
from support import OperatorCounter, compute_relative_error, make_network, make_random_input


def make_block(device, kernel=3, activation=nn.ReLU, dtype=torch.float32, **settings):
    norm = nn.BatchNorm1d(5, **settings)
    for parameter in norm.parameters():
        nn.init.uniform_(parameter, -1, 1)
    return sp.SparseSequential(sp.SubMConv3d(3, 5, kernel), norm, activation()).to(device, dtype)


def copy_unfused(model):
    """A copy whose norm torch runs, since it has a hook."""
    unfused = copy.deepcopy(model)
    unfused[1].register_forward_hook(lambda *arguments: None)
    return unfused


def run_step(model, x):
    features = x.features.detach().requires_grad_()
    y = model(x.replace_feature(features)).features
    gradient = torch.arange(y.numel(), device=y.device).view_as(y).sin().to(y.dtype)
    return y, *torch.autograd.grad(y, [features, *model.parameters()], gradient), *model.buffers()


def is_fused(y):
    return "BatchNormFunction" in y.grad_fn.name()


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize(
    "settings", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"momentum": 1, "eps": 0.5}]
)
def test_matches_torch(device, kernel, settings):
    model = make_block(device, kernel, dtype=torch.float64, **settings)
    unfused = copy_unfused(model)
    for rows in (150, 2, 0, 70):
        x = make_random_input(device, rows=rows, dtype=torch.float64)
        actual, expected = run_step(model, x), run_step(unfused, x)
        assert is_fused(actual[0]) == (rows > 0) and not is_fused(expected[0])
        assert_close(actual, expected)


@pytest.mark.parametrize("activation", [nn.LeakyReLU, nn.Identity, lambda: nn.ReLU(inplace=True)])
def test_other_modules_follow_and_may_write_in_place(device, activation):
    x, model = make_random_input(device), make_block(device, activation=activation)
    model.add(nn.SiLU(inplace=True))
    unfused = copy_unfused(model)
    unfused[2].inplace = unfused[3].inplace = False
    assert_close(run_step(model, x), run_step(unfused, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_float16(device, dtype):
    x, model = make_random_input(device, dtype=dtype), make_block(device, dtype=dtype)
    with torch.autocast(device, torch.float16):
        expected, actual = run_step(copy_unfused(model), x), run_step(model, x)
    assert is_fused(actual[0]) and [each.dtype for each in actual] == [each.dtype for each in expected]
    # The convolution's bias has a gradient of zero, apart from rounding errors.
    assert max(compute_relative_error(actual[index], expected[index]) for index in (0, 1, 2, 4, 5, 6, 7, 8)) < 2e-3


def test_results_are_bitwise_equal_under_a_mode_and_without_gradients(device):
    x, model = make_random_input(device), make_block(device)
    mode_model, no_grad_model = copy.deepcopy(model), copy.deepcopy(model)
    expected = run_step(model, x)
    with OperatorCounter() as counter:
        assert all(map(torch.equal, run_step(mode_model, x), expected))
    assert counter.counts["_tracked_batch_norm"] == counter.counts["batch_norm_gradient"] == 1
    with torch.no_grad():
        assert torch.equal(no_grad_model(x).features, expected[0])
    assert all(map(torch.equal, no_grad_model.buffers(), model.buffers()))


def test_one_row_is_rejected_as_by_torch(device):
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        make_block(device)(make_random_input(device, rows=1))


def test_statistics_that_are_frozen_or_share_memory(device):
    x, model = make_random_input(device), make_block(device)
    model[1].track_running_stats = False
    assert is_fused(model(x).features) and not model[1].running_mean.any() and not model[1].num_batches_tracked
    model[1].track_running_stats, model[1].running_mean = True, model[1].running_var
    with pytest.raises(RuntimeError, match=r"running statistics.*no overlap"):
        model(x)


@pytest.mark.parametrize("kernel", [1, 3])
def test_second_derivatives(device, kernel):
    x, model = make_random_input(device, rows=30, dtype=torch.float64), make_block(device, kernel, dtype=torch.float64)

    def compute_penalty_gradients(model):
        inputs = [x.features.detach().requires_grad_(), *model.parameters()]
        y = model(x.replace_feature(inputs[0])).features
        first = torch.autograd.grad(y.pow(3).sum(), inputs, create_graph=True)
        return *first, *torch.autograd.grad(sum(each.square().sum() for each in first), inputs)

    assert_close(compute_penalty_gradients(model), compute_penalty_gradients(copy_unfused(model)))


@pytest.mark.parametrize("position", [1, 2])
def test_backward_hooks_still_run(device, position):
    model, calls = make_block(device), []
    model[position].register_full_backward_hook(lambda *arguments: calls.append(1))
    run_step(model, make_random_input(device))
    assert calls == [1]


def test_a_retained_graph_runs_twice_and_a_freed_one_raises(device):
    model = make_block(device)
    loss = model(make_random_input(device)).features.square().sum()
    first = torch.autograd.grad(loss, model[0].weight, retain_graph=True)[0]
    assert torch.equal(torch.autograd.grad(loss, model[0].weight)[0], first)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_running_statistics_are_written_like_any_tensor(device):
    block = make_network()[0].to(device)
    buffers = list(block.buffers())
    versions, expected = [buffer._version for buffer in buffers], [buffer.clone() for buffer in buffers]
    snapshots = [torch._lazy_clone(buffer) for buffer in buffers]
    block(make_random_input(device))
    assert all(buffer._version > version for buffer, version in zip(buffers, versions, strict=True))
    assert all(map(torch.equal, snapshots, expected)) and not any(map(torch.equal, buffers, expected))
