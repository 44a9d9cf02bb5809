"""Grouped and depthwise layers against ungrouped layers whose weight is zero between the groups."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsevox.pytorch as sp
from support import clone_without_cache, compute_relative_error, make_random_input

LAYERS = {
    "subm": lambda *channels, **groups: sp.SubMConv3d(*channels, 3, **groups),
    "strided": lambda *channels, **groups: sp.SparseConv3d(*channels, 3, 2, 1, **groups),
    "transposed": lambda *channels, **groups: sp.SparseConvTranspose3d(*channels, 3, 2, 1, **groups),
    "inverse": lambda *channels, **groups: sp.SparseInverseConv3d(*channels, 3, "k", **groups),
}


def expand_grouped_weight(weight, groups):
    """Returns the equivalent block-diagonal weight."""
    blocks = weight.unflatten(0, (groups, -1))
    return torch.einsum("go...i,gh->go...hi", blocks, torch.eye(groups).to(weight)).flatten(-2).flatten(0, 1)


@pytest.mark.parametrize(("c_out", "groups"), [(6, 6), (4, 2)])
@pytest.mark.parametrize("name", LAYERS)
def test_matches_an_ungrouped_layer(device, name, c_out, groups):
    x = make_random_input(device, duplicates=10, dtype=torch.float64, channels=6)
    if name == "inverse":
        x = sp.SparseMaxPool3d(3, 2, 1, indice_key="k")(x)
    layer, ungrouped = (LAYERS[name](6, c_out, groups=count).to(device, torch.float64) for count in (groups, 1))
    assert layer.weight.shape == (c_out, 3, 3, 3, 6 // groups) and f"groups={groups}" in repr(layer)
    leaves = (x.features.requires_grad_(), layer.weight, layer.bias)
    actual = layer(x).features
    expected = ungrouped._conv_forward(True, x, expand_grouped_weight(layer.weight, groups), layer.bias).features
    gradient = torch.randn_like(expected)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, leaves, gradient), torch.autograd.grad(expected, leaves, gradient))


def test_kernel_one_uses_the_torch_layout(device):
    x, layer = (
        make_random_input(device, dtype=torch.float64, channels=6),
        sp.SubMConv3d(6, 6, 1, groups=6).to(device).double(),
    )
    assert_close(layer(x).features, x.features * layer.weight.flatten() + layer.bias)


@pytest.mark.parametrize(("c_out", "groups"), [(6, 6), (4, 2)])
def test_second_derivatives(device, c_out, groups):
    x = make_random_input(device, rows=40, dtype=torch.float64, channels=6)
    layer = LAYERS["strided"](6, c_out, groups=groups).to(device, torch.float64)

    def run_layer(features, weight):
        return layer._conv_forward(True, x.replace_feature(features), weight, layer.bias).features

    assert torch.autograd.gradgradcheck(run_layer, (x.features.requires_grad_(), layer.weight), fast_mode=True)


@pytest.mark.parametrize("groups", [6, 2])
def test_engine_matches_eager(device, groups):
    model = sp.SparseSequential(
        sp.SubMConv3d(6, 6, 3, groups=groups),
        nn.ReLU(),
        sp.SparseConv3d(6, 6, 3, 2, 1, groups=groups, indice_key="k"),
        LAYERS["inverse"](6, 6, groups=groups),
    )
    compiled = sp.compile(model.to(device).eval(), make_random_input(device, channels=6))
    for x in (make_random_input(device, rows=rows, channels=6) for rows in (150, 0, 600, 20)):
        assert_close(compiled(x).features, model(clone_without_cache(x)).features)


def test_fused_autocast_and_compiled_outputs_match(device):
    x = make_random_input(device, channels=6)
    model = sp.SparseSequential(sp.SubMConv3d(6, 6, 3, groups=6), nn.BatchNorm1d(6), nn.ReLU()).to(device).eval()

    def run_step(module):
        output = module(clone_without_cache(x)).features
        return output, *torch.autograd.grad(output.float().square().sum(), list(model.parameters()))

    expected = run_step(model)
    with torch.no_grad():
        assert_close(model(x).features, expected[0])
    with torch.autocast(device, torch.float16):
        assert max(map(compute_relative_error, run_step(model), expected)) < 2e-3
    assert_close(run_step(torch.compile(model, backend="aot_eager")), expected)
