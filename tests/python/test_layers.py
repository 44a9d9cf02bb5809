"""Pools, dense conversion, sums, containers and the pair-list functions."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import sparsevox.pytorch as sp
from sparsevox import mmcv
from support import find_first_rows, gather_rows, make_input, make_random_input, scatter_to_dense


def assert_output_and_gradient_match(x, output, reference):
    features = x.features.detach().cpu().requires_grad_()
    expected = reference(features)
    gradient = torch.randn_like(expected)
    assert_close(output.cpu(), expected)
    actual = torch.autograd.grad(output, x.features, gradient.to(output.device))
    assert_close(actual, torch.autograd.grad(expected, features, gradient), check_device=False)


@pytest.fixture(params=[0, 20], ids=["distinct", "duplicates"])
def x(device, request):
    x = make_random_input(device, duplicates=request.param, dtype=torch.float64)
    x.features.requires_grad_()
    return x


@pytest.mark.parametrize("layer_class", [sp.SparseMaxPool3d, sp.SparseAvgPool3d])
def test_pools_match_dense(x, layer_class):
    y, indices = layer_class(3, 2, 1)(x), x.indices.cpu()

    def compute_reference(features):
        dense, active = (
            scatter_to_dense(values, indices, x.spatial_shape, 2) for values in (features, features.detach() ** 0)
        )
        if layer_class is sp.SparseMaxPool3d:
            return gather_rows(
                functional.max_pool3d(dense.masked_fill(active == 0, -torch.inf), 3, 2, 1), y.indices.cpu()
            )
        sums, counts = (
            gather_rows(functional.avg_pool3d(tensor, 3, 2, 1), y.indices.cpu()) for tensor in (dense, active)
        )
        return sums / counts

    assert_output_and_gradient_match(x, y.features, compute_reference)


def test_pool_stride_defaults_to_its_kernel_and_keeps_negatives(device):
    y = sp.SparseMaxPool1d(2)(make_input(device, [[-3] * 3, [-1] * 3], [[0, 2], [0, 3]], [8]))
    assert (y.features.tolist(), y.indices.tolist(), y.spatial_shape) == ([[-1] * 3], [[0, 1]], [4])


@pytest.mark.parametrize(
    ("layer_class", "reduce"), [(sp.SparseGlobalMaxPool, torch.amax), (sp.SparseGlobalAvgPool, torch.mean)]
)
def test_global_pools(x, layer_class, reduce):
    x.batch_size, samples = 3, x.indices[:, 0].cpu()

    def compute_reference(features):
        return torch.stack([*(reduce(features[samples == b], 0) for b in range(2)), features.new_zeros(3)])

    assert_output_and_gradient_match(x, layer_class()(x), compute_reference)


@pytest.mark.parametrize("channels_first", [True, False])
def test_dense(x, channels_first):
    dense = x.dense(channels_first)
    assert dense.is_contiguous()
    assert_output_and_gradient_match(
        x,
        dense,
        lambda f: scatter_to_dense(f, x.indices.cpu(), x.spatial_shape, 2).movedim(1, 1 if channels_first else -1),
    )


def test_from_dense(x):
    y = sp.SparseConvTensor.from_dense(x.dense(False))
    assert y.indices.tolist() == sorted(x.indices.unique(dim=0).tolist()) and y.spatial_shape == x.spatial_shape
    assert_output_and_gradient_match(
        x, y.features, lambda f: gather_rows(scatter_to_dense(f, x.indices.cpu(), [7, 8, 9], 2), y.indices.cpu())
    )


def test_sparse_add(x, device):
    other = make_random_input(device, dtype=torch.float64)
    y = sp.functional.sparse_add(x, other)
    sites, rows = torch.cat([x.indices, other.indices]).cpu().unique(dim=0, return_inverse=True)
    assert torch.equal(y.indices.cpu(), sites)
    assert_output_and_gradient_match(
        x, y.features, lambda f: f.new_zeros(len(sites), 3).index_add(0, rows, torch.cat([f, other.features.cpu()]))
    )
    with pytest.raises(ValueError, match="spatial shape"):
        sp.functional.sparse_add(x, make_random_input(device, (9, 9, 9)))


def test_remove_duplicates(x):
    assert torch.equal(sp.spatial.RemoveDuplicate()(x).features, x.features[find_first_rows(x.indices).unique()])


def test_row_by_row_operations(device):
    x = make_random_input(device)
    values = x.features.clone()
    assert torch.equal(sp.AddTable()([x, x, x.minus()]).features, values)
    branches = sp.ConcatTable().add(sp.Identity()).add(sp.SparseReLU())(x)
    assert torch.equal(sp.JoinTable()(branches).features, torch.cat([values, values.relu()], 1))
    x += x + values
    assert_close(x.features, 3 * values)
    with pytest.raises(ValueError, match="replace_feature"):
        x.features = values


@pytest.mark.parametrize("convert", [tuple, np.array, torch.tensor, lambda s: list(torch.tensor(s)), np.float32])
def test_spatial_shape_accepts_any_integer_sequence(convert):
    x = make_random_input("cpu")
    shape = sp.SparseConvTensor(x.features, x.indices, convert([7, 8, 9]), np.int64(2)).spatial_shape
    assert shape == [7, 8, 9] and {type(size) for size in shape} == {int}


def test_sequential(device):
    model = sp.SparseSequential(OrderedDict(a=nn.Linear(3, 5), b=sp.SparseBatchNorm(5)), c=sp.ToDense())
    model.add(nn.Flatten())
    assert len(model) == 4 and list(dict(model.named_children())) == ["a", "b", "c", "3"] and model[-2] is model.c
    assert model.to(device)(make_random_input(device)).shape == (2, 5 * 7 * 8 * 9)


def test_voxel_count_is_recorded(device):
    layer = sp.SparseConv3d(3, 5, 3, 2, 1, record_voxel_count=True).to(device)
    counts = [len(layer(make_random_input(device, rows=rows)).features) for rows in (10, 50, 20)]
    assert layer.state_dict()["max_num_voxels_during_training"].tolist() == [max(counts)]


@pytest.mark.parametrize("subm", [True, False])
def test_pair_lists_equal_layers(x, device, subm):
    layer = (sp.SubMConv3d if subm else sp.SparseConv3d)(3, 5, 3, 2, 1, bias=False, indice_key="k")
    y = layer.to(device, torch.float64)(x)
    out_indices, pairs, counts = mmcv.get_indice_pairs(x.indices, 2, x.spatial_shape, 3, 2, 1, subm=subm)
    assert torch.equal(out_indices, y.indices) and pairs.shape == (27, 2, len(x.indices))
    assert torch.equal((pairs[:, 0] >= 0).sum(1).int(), counts)
    _, _, forward, backward, *_ = sp.ops.get_indice_pairs_implicit_gemm(
        x.indices, 2, [7, 8, 9], None, 3, 2, 1, 1, 0, subm
    )

    inputs, gradient = (x.features, layer.weight), torch.randn_like(y.features)
    expected = torch.autograd.grad(y.features, inputs, gradient)
    for features in (
        mmcv.indice_conv(x.features, layer.weight.movedim(0, -1), pairs, counts, len(out_indices), False, subm),
        sp.functional.indice_conv(*inputs, pairs.transpose(0, 1), counts, len(out_indices), sp.ConvAlgo.Native),
        sp.functional.implicit_gemm(*inputs, forward, backward, [], [], [], [], len(out_indices), [], True, subm),
    ):
        assert_close(features, y.features)
        assert_close(torch.autograd.grad(features, inputs, gradient), expected)
    assert_close(sp.ops.indice_conv_backward(*inputs, gradient, pairs.transpose(0, 1), counts), expected)
    assert_close(sp.ops.implicit_gemm_backward(*inputs, gradient, forward), expected)


def test_pair_lists_invert_and_pool(device):
    x = make_random_input(device, dtype=torch.float64)
    x.features.requires_grad_()
    out_indices, pairs, counts = mmcv.get_indice_pairs(x.indices, 2, x.spatial_shape, 3, 2, 1)
    _, _, forward, backward, *_ = sp.ops.get_indice_pairs_implicit_gemm(x.indices, 2, [7, 8, 9], None, 3, 2, 1, 1, 0)
    y, mean = sp.SparseMaxPool3d(3, 2, 1, indice_key="k")(x), sp.SparseAvgPool3d(3, 2, 1)(x).features
    assert torch.equal(mmcv.indice_maxpool(x.features, pairs, counts, len(out_indices)), y.features)
    gradient = torch.randn_like(mean)
    expected = torch.autograd.grad(y.features, x.features, gradient)[0]
    assert_close(sp.ops.indice_maxpool_implicit_gemm_backward(x.features, y.features, gradient, backward), expected)
    means, window_counts = sp.ops.indice_avgpool_implicit_gemm(x.features, forward, len(out_indices))
    assert_close(means, mean)
    expected = torch.autograd.grad(mean, x.features, gradient)[0]
    assert_close(sp.ops.indice_avgpool_implicit_gemm_backward(gradient, backward, window_counts), expected)

    inverse = sp.SparseInverseConv3d(3, 5, 3, "k").to(device, torch.float64)
    upsampled = mmcv.fused_indice_conv(
        y.features, inverse.weight.movedim(0, -1), inverse.bias, pairs, counts, 150, True
    )
    assert_close(upsampled, inverse(y).features)


def test_hash_table(device):
    def make_tensor(*values):
        return torch.tensor(values, device=device)

    table = sp.hash.HashTable(torch.device(device), torch.int64, torch.int64, 8)
    assert table.query(make_tensor(1))[1].tolist() == [True]
    table.insert(make_tensor(7, 3, 7), make_tensor(1, 2, 3))
    assert table.insert_exist_keys(make_tensor(3, 9), make_tensor(5, 6)).tolist() == [0, 1]
    assert [tensor.tolist() for tensor in table.query(make_tensor(7, 9, 3))] == [[3, 0, 5], [False, True, False]]
    assert table.assign_arange_().item() == 2
    assert [tensor.tolist() for tensor in table.items()] == [[3, 7], [0, 1], [2]]
