"""Operations across different sites, against their dense forms."""

import pytest
import torch
from torch.testing import assert_close

import sparsevox.pytorch as sp
from sparsevox.pytorch.functional import merge_duplicates, prune, sparse_cat, sparse_mul
from support import compute_dense_conv, compute_dense_transposed_conv, gather_rows, make_input, make_random_input


def make_leaf_input(device, **settings):
    x = make_random_input(device, dtype=torch.float64, **settings)
    x.features.requires_grad_()
    return x


def assert_values_and_gradients_match(actual, expected, leaves):
    assert_close(actual, expected)
    gradient = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(each, leaves, gradient, retain_graph=True) for each in (actual, expected)))


@pytest.mark.parametrize("duplicates", [0, 20])
def test_concatenation_and_multiplication(device, duplicates):
    a, b, gate = (make_leaf_input(device, duplicates=duplicates, channels=channels) for channels in (3, 3, 1))
    joined = sparse_cat(a, gate, b, make_random_input(device, rows=0, dtype=torch.float64))
    expected = torch.cat([a.dense(), gate.dense(), b.dense(), 0 * a.dense()], 1)
    assert joined.indices.tolist() == expected.any(1).nonzero().tolist()
    assert_values_and_gradients_match(joined.dense(), expected, (a.features, b.features, gate.features))
    for other in (b, gate):
        assert torch.equal(sparse_mul(a, other).indices, a.indices)
        assert_values_and_gradients_match(
            sparse_mul(a, other).dense(), a.dense() * other.dense(), (a.features, other.features)
        )


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_merging_duplicates(device, reduce):
    x = make_leaf_input(device, duplicates=40)
    merged, (sites, index) = merge_duplicates(x, reduce), x.indices.unique(dim=0, return_inverse=True)
    assert torch.equal(merged.indices, sites)
    expected = x.features.new_zeros(len(sites), 3).scatter_reduce(
        0, index[:, None].expand(-1, 3), x.features, reduce.replace("max", "amax"), include_self=False
    )
    assert_values_and_gradients_match(merged.features, expected, x.features)


def test_layers_follow_pruning(device):
    x = make_leaf_input(device)
    down, subm, up = (
        layer.to(device, torch.float64)
        for layer in (
            sp.SparseConv3d(3, 5, 3, 2, 1, indice_key="down"),
            sp.SubMConv3d(5, 5, 3, indice_key="coarse"),
            sp.SparseInverseConv3d(5, 3, 3, "down"),
        )
    )
    coarse = subm(down(x))
    mask = coarse.features[:, 0] > coarse.features[:, 0].median()
    pruned = prune(coarse, mask)
    assert torch.equal(pruned.indices, coarse.indices[mask])
    zeroed = coarse.replace_feature(coarse.features * mask[:, None])
    assert_values_and_gradients_match(subm(pruned).features, subm(zeroed).features[mask], x.features)
    assert_values_and_gradients_match(up(pruned).features, up(zeroed).features, x.features)
    assert up(prune(coarse, mask & False)).features.shape == x.features.shape


@pytest.mark.parametrize("name", ["subm", "pointwise", "strided", "transposed", "inverse"])
def test_convolution_onto_target_sites(device, name):
    x = make_leaf_input(device)
    if name == "inverse":
        x = sp.SparseMaxPool3d(3, 2, 1, indice_key="k")(x)
    layer, reference = {
        "subm": (sp.SubMConv3d(3, 5, 3), lambda grid, w: compute_dense_conv(grid, w, 1, 1)),
        "pointwise": (sp.SubMConv3d(3, 5, 1), lambda grid, w: (grid.movedim(1, -1) @ w.view(3, 5)).movedim(-1, 1)),
        "strided": (sp.SparseConv3d(3, 5, 3, 2, 1), lambda grid, w: compute_dense_conv(grid, w, 2, 1)),
        "transposed": (
            sp.SparseConvTranspose3d(3, 5, 3, 2, 1),
            lambda grid, w: compute_dense_transposed_conv(grid, w, 2, [1] * 3, 1, (13, 15, 17)),
        ),
        "inverse": (
            sp.SparseInverseConv3d(3, 5, 3, "k"),
            lambda grid, w: compute_dense_transposed_conv(grid, w, 2, [1] * 3, 1, (7, 8, 9)),
        ),
    }[name]
    layer.to(device, torch.float64)
    dense = reference(x.dense().cpu(), layer.weight.cpu()).to(device)
    target = make_random_input(device, dense.shape[2:], 60, duplicates=6)
    for onto in (target, target.indices):
        y = layer(x, onto=onto)
        assert torch.equal(y.indices, target.indices) and y.spatial_shape == target.spatial_shape
        assert_values_and_gradients_match(
            y.features, gather_rows(dense, target.indices) + layer.bias, (x.features, layer.weight, layer.bias)
        )


def test_an_inverse_undoes_a_layer_onto_target_sites(device):
    x, target = make_random_input(device), make_random_input(device, (4, 4, 5), 30)
    middle = sp.SparseConv3d(3, 5, 3, 2, 1, indice_key="k").to(device)(x, onto=target)
    assert torch.equal(sp.SparseInverseConv3d(5, 3, 3, "k").to(device)(middle).indices, x.indices)


def test_invalid_arguments_are_named(device):
    x, duplicated = make_random_input(device), make_input(device, [[1], [2], [3]], [[0, 5], [0, 2], [0, 5]], [9])
    for call, message in [
        (
            lambda: sp.SparseConvTensor(duplicated.features, duplicated.indices, [9], 1, strict=True),
            r"\[0, 5\] in rows 0 and 2",
        ),
        (lambda: prune(x, x.features[1:, 0] > 0), r"mask.*\[150\].*\[149\]"),
        (lambda: prune(x, x.indices[:, 0]), "mask.*bool.*int32"),
        (lambda: prune(x.replace_feature(x.features[1:]), x.features[:, 0] > 9), "features.*150.*149"),
        (lambda: merge_duplicates(x, "min"), "sum, mean or max"),
        (lambda: sparse_cat(x, duplicated), r"spatial shape.*\[9\]"),
        (lambda: sparse_cat(x, x.replace_feature(x.features[1:])), "features.*150.*149"),
        (lambda: sparse_mul(x.replace_feature(x.features[:1]), x), "features.*150.*1"),
        (lambda: sparse_mul(x, make_random_input(device, channels=2)), r"channels.*\[3, 2\]"),
        (lambda: sp.SparseConv3d(3, 5, 3, 2, 1).to(device)(x, onto=x), r"\[4, 4, 5\].*\[7, 8, 9\]"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()
    assert torch.equal(sp.SparseConvTensor(x.features, x.indices, x.spatial_shape, 2, strict=True).dense(), x.dense())
