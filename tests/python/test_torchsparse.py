"""The TorchSparse API of releases 2.1 and 1.4, against dense float64 references."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional

import sparsevox.torchsparse as ts
from lattice_support import (
    add_offsets,
    assert_close_with_gradients,
    compute_dense_conv,
    compute_dense_interpolation,
    gather_windows,
    list_offsets,
    make_coordinates,
    make_features,
    randomize_parameters,
    round_down,
)
from sparsevox import _install
from sparsevox.torchsparse import nn as spnn
from sparsevox.torchsparse.nn import functional as F
from sparsevox.torchsparse.utils.collate import sparse_collate_fn
from sparsevox.torchsparse.utils.quantize import sparse_quantize
from support import OperatorCounter

ORIGIN = torch.zeros(1, 3, dtype=torch.int64)


@pytest.fixture(params=["1.4", "hashmap", "hashmap_on_the_fly"])
def mode(request, monkeypatch):
    """Selects release 1.4, or a `kmap_mode` of 2.1."""
    if request.param == "1.4":
        monkeypatch.setattr(_install, "torchsparse_version", "1.4")
    else:
        monkeypatch.setitem(F.conv_config.get_default_conv_config(), "kmap_mode", request.param)
    return request.param


def is_legacy():
    return ts.__version__ == "1.4.0"


def export_coordinates(coordinates, stride=1):
    return coordinates.roll(-1, 1) if is_legacy() else coordinates // torch.tensor([1, *[stride] * 3]).int()


def get_coordinates(x):
    return x.C.cpu().roll(1, 1) if is_legacy() else x.C.cpu() * torch.tensor([1, *x.s]).int()


def make_input(device, stride=1, spatial_range=None, **options):
    coordinates = make_coordinates(stride=stride, **options)
    features = make_features(coordinates, device)
    x = ts.SparseTensor(features, export_coordinates(coordinates, stride).to(device), stride, spatial_range)
    return x, features, coordinates


def get_offsets(kernel_size, starts=None, scale=1):
    """By default an axis starts at `-((size - 1) // 2)`. x is fastest for an odd number of taps, and otherwise z."""
    starts = starts or [-((size - 1) // 2) for size in kernel_size]
    axes = [range(start, start + size) for start, size in zip(starts, kernel_size, strict=True)]
    return list_offsets(axes, np.prod(kernel_size) % 2, scale)


def check_conv(layer, output, features, coordinates, offsets, expected_coordinates):
    assert torch.equal(get_coordinates(output), expected_coordinates)
    expected = compute_dense_conv(features, coordinates, layer.kernel, offsets, expected_coordinates)
    expected = expected if layer.bias is None else expected + layer.bias.cpu()
    assert_close_with_gradients(output.F, expected, [features, *layer.parameters()])


def check_strided_pair(device, x, coordinates, settings, offsets, expected_coordinates, **options):
    down = spnn.Conv3d(3, 5, *settings, bias=True, **options).to(device, torch.float64)
    up = spnn.Conv3d(5, 3, *settings, transposed=True).to(device, torch.float64)
    y = down(x)
    check_conv(down, y, x.F, coordinates, offsets, expected_coordinates)
    z = up(y)
    check_conv(up, z, y.F, expected_coordinates, -offsets, coordinates)
    assert z.C is x.C and z.s == x.s and z.spatial_range == x.spatial_range
    return y


@pytest.mark.parametrize("kernel_size", [(3, 3, 3), (1, 1, 1), (3, 1, 2)])
def test_convolution_without_a_stride(device, mode, kernel_size):
    x, features, coordinates = make_input(device, stride=2)
    layer = spnn.Conv3d(3, 5, kernel_size, dilation=2, bias=True).to(device, torch.float64)
    starts = [0, 0, 0] if mode == "hashmap_on_the_fly" and kernel_size == (3, 1, 2) else None
    check_conv(layer, layer(x), features, coordinates, get_offsets(kernel_size, starts, 2), coordinates)


def test_a_kernel_of_the_size_of_the_stride(device, mode):
    x, _, coordinates = make_input(device)
    expected = round_down(coordinates, (2, 2, 2))
    if mode == "hashmap_on_the_fly":  # the window of the largest coordinate, 4, would end beyond it
        expected = expected[(expected[:, 1:] < 4).all(1)]
    assert check_strided_pair(device, x, coordinates, (2, 2), get_offsets((2, 2, 2)), expected).s == (2, 2, 2)


@pytest.mark.parametrize("first", [-5, 0])
def test_a_kernel_larger_than_the_stride(device, mode, first):
    (x, _, coordinates), offsets = make_input(device, first=first, last=5), get_offsets((3, 3, 3))
    expected = add_offsets(coordinates, offsets, (2, 2, 2))
    expected = expected[(expected[:, 1:] >= first if mode == "1.4" else expected[:, 1:] <= 5).all(1)]
    check_strided_pair(device, x, coordinates, (3, 2), offsets, expected, **({} if mode == "1.4" else {"padding": 1}))


def test_a_spatial_range_bounds_the_output(device):
    (x, _, coordinates), offsets = (
        make_input(device, 1, (2, 9, 9, 8), first=0, last=7),
        get_offsets([3] * 3, [-1, -1, 0]),
    )
    expected = add_offsets(coordinates, -offsets, (2, 2, 2))
    expected = expected[((expected[:, 1:] >= 0) & (expected[:, 1:] <= torch.tensor([8, 8, 4]))).all(1)]
    y = check_strided_pair(device, x, coordinates, (3, 2), offsets, expected, padding=(1, 1, 0))
    assert y.spatial_range == (2, 5, 5, 3)
    dense = y.dense()
    assert dense.shape == (2, 5, 5, 3, 5) and torch.equal(dense[tuple(y.C.T)], y.F)
    assert dense.count_nonzero() == y.F.numel()


def test_other_modes_of_strided_layers(monkeypatch):
    (x, _, coordinates), offsets = make_input("cpu"), get_offsets((3, 3, 3))
    config = F.conv_config.get_default_conv_config().copy()
    config.kmap_mode, config.downsample_mode = "hashmap", "minkowski"
    check_strided_pair("cpu", x, coordinates, (3, 2), offsets, round_down(coordinates, (2, 2, 2)), config=config)

    monkeypatch.setattr(ts.tensor, "_allows_negative_coordinates", True)
    expected = add_offsets(coordinates, offsets, (2, 2, 2))
    check_strided_pair("cpu", x, coordinates, (3, 2), offsets, expected[(expected[:, 1:] >= -4).all(1)], padding=1)


@pytest.mark.parametrize("size", [2, 3])
def test_generative_layers(device, size):
    (x, features, coordinates), offsets = make_input(device, 2, row_count=30), get_offsets([size] * 3)
    layer = spnn.Conv3d(3, 5, size, 2, transposed=True, generative=True).to(device, torch.float64)
    check_conv(layer, layer(x), features, coordinates, offsets, add_offsets(coordinates, offsets))


def test_generative_add(device):
    (a, a_features, a_coordinates), (b, b_features, b_coordinates) = make_input(device), make_input(device, first=0)
    total, union = ts.generative_add(a, b), torch.cat([a_coordinates, b_coordinates]).unique(dim=0)
    expected = gather_windows(a_features, a_coordinates, ORIGIN, union) + gather_windows(
        b_features, b_coordinates, ORIGIN, union
    )
    assert torch.equal(total.C.cpu(), union)
    assert_close_with_gradients(total.F, expected[:, 0], [a_features, b_features])


def test_generative_add_sums_duplicates(device):
    coords = torch.tensor([[0, 1, 1, 1], [0, 2, 2, 2], [0, 1, 1, 1]], dtype=torch.int32, device=device)
    a = ts.SparseTensor(torch.tensor([[1.0], [2.0], [4.0]], device=device), coords)
    assert ts.generative_add(a, ts.SparseTensor(a.F[:1] * 8, coords[:1])).F.tolist() == [[13], [2]]


def test_hash_table_insertions_accumulate_in_its_buffers(device):
    buffers = torch.zeros(8, dtype=torch.int64, device=device), torch.zeros(8, dtype=torch.int32, device=device)
    for keys in ([5, 6, 7], [9, 5], [8]):
        ts.backend.GPUHashTable(*buffers).insert_vals(torch.tensor(keys, device=device))
    results = ts.backend.GPUHashTable(*buffers).lookup_vals(torch.arange(4, 10, device=device))
    assert results.tolist() == [0, 2, 2, 3, 1, 1]


def test_norms_and_global_pooling(device, mode):
    coordinates = make_coordinates()
    features = make_features(coordinates, device, 6)
    x, masks = (
        ts.SparseTensor(features, export_coordinates(coordinates).to(device)),
        [coordinates[:, 0] == i for i in (0, 1)],
    )
    norm, expected = randomize_parameters(spnn.GroupNorm(2, 6).to(device, torch.float64)), torch.zeros_like(features)
    for mask in masks:
        expected[mask] = functional.group_norm(features[mask].T[None], 2, norm.weight, norm.bias)[0].T
    assert_close_with_gradients(norm(x).F, expected, [features, *norm.parameters()])

    norm = randomize_parameters(spnn.BatchNorm(6).to(device, torch.float64))
    expected = functional.batch_norm(features, None, None, norm.weight, norm.bias, training=True).relu()
    assert_close_with_gradients(spnn.ReLU()(norm(x)).F, expected, [features, *norm.parameters()])
    for layer, reduce in ((spnn.GlobalAvgPool(), torch.mean), (spnn.GlobalMaxPool(), torch.amax)):
        assert_close_with_gradients(layer(x), torch.stack([reduce(features[mask], 0) for mask in masks]), [features])


def test_points_to_voxels(device, mode):
    cells = torch.cat([torch.randint(2, (200, 1)), torch.randint(-2, 2, (200, 3))], 1).int()
    features, voxels = make_features(cells, device), make_coordinates(60, -2, 2)
    index = F.sphashquery(*(F.sphash(export_coordinates(each).to(device)) for each in (cells, voxels)))
    is_member = (voxels[:, None] == cells).all(2)
    assert torch.equal(index.cpu(), torch.where(is_member.any(0), is_member.int().argmax(0), -1)) and index.min() == -1
    counts = F.spcount(index.int(), len(voxels))
    assert torch.equal(counts.cpu(), is_member.sum(1, dtype=torch.int32))
    expected = is_member.double() @ features.cpu() / is_member.sum(1, keepdim=True).clamp(min=1)
    assert_close_with_gradients(F.spvoxelize(features, index, counts), expected, [features])


def test_voxels_to_points(device, mode):
    x, features, coordinates = make_input(device, 2, row_count=600)
    points = torch.cat([torch.randint(2, (100, 1)), torch.rand(100, 3).double() * 20 - 10], 1)
    divisor, scale = torch.tensor([1, 2, 2, 2]), 2 if is_legacy() else 1
    corners = export_coordinates((points // divisor * divisor).int(), 2).to(device)
    index = F.sphashquery(F.sphash(corners, spnn.utils.get_kernel_offsets(2, scale, device=device)), F.sphash(x.C))
    positions = points[:, 1:].to(device) * scale / 2
    weights = F.calc_ti_weights(positions, index, 2).T if is_legacy() else F.calc_ti_weights(positions, index.T)
    coverage = compute_dense_interpolation(torch.ones_like(features), coordinates, points, 2)
    expected = compute_dense_interpolation(features, coordinates, points, 2) / (coverage + 1e-8)
    assert_close_with_gradients(F.spdevoxelize(x.F, index.T, weights), expected, [features])


def test_hash_values_and_tables(device, mode):
    coords, expected = torch.tensor([[1, -2, 3, 0]], dtype=torch.int32, device=device), 14695981039346656037
    for value in coords[0].tolist():
        expected = (expected ^ value % 2**32) * 1099511628211 % 2**64
    assert F.sphash(coords).item() % 2**64 == (expected >> 60 ^ expected % 2**60 if is_legacy() else expected)

    table, rows = ts.backend.GPUHashTable(8), [[0, 0, 0, 0], [0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 1, 1]]
    table.insert_coords(coords := torch.tensor(rows, dtype=torch.int32, device=device))
    sizes, strides = (torch.full((3,), value, dtype=torch.int32, device=device) for value in (2, 1))
    assert table.lookup_coords(coords[:1], sizes, strides, 8).tolist() == [[1, 2, 0, 0, 3, 0, 0, 0]]


def test_rebuilt_tensors_share_maps_through_the_cache(mode):
    x, _, _ = make_input("cpu")
    conv, down, up = spnn.Conv3d(3, 3), spnn.Conv3d(3, 3, 2, 2), spnn.Conv3d(3, 3, 2, 2, transposed=True)
    y = torch.nn.Sequential(conv, down, conv, up).double()[:3](x)
    rebuilt = ts.SparseTensor(y.F, y.C, y.s)
    if mode == "1.4":
        rebuilt.cmaps, rebuilt.kmaps = y.cmaps, y.kmaps
        assert rebuilt.cmaps[(2, 2, 2)] is y.C
    else:
        rebuilt._caches = y._caches
        assert rebuilt._caches.cmaps[(1, 1, 1)][0] is x.C
    with OperatorCounter() as counter:
        z = conv(rebuilt)
    assert counter.counts["conv"] == 1 and not {"sites", "kernel_map"} & set(counter.counts)
    assert torch.equal(up(z).F, up(conv(y)).F)


def test_modified_coordinates_are_indexed_again(device):
    (x, features, coordinates), layer = make_input(device), spnn.Conv3d(3, 5).to(device, torch.float64)
    layer(x)
    x.C[:, 1] *= -1
    mirrored = get_coordinates(x)
    check_conv(layer, layer(x), features, mirrored, get_offsets((3, 3, 3)), mirrored)
    x.C = coordinates.to(device)
    check_conv(layer, layer(x), features, coordinates, get_offsets((3, 3, 3)), coordinates)
    with torch.inference_mode():
        assert torch.equal(layer(ts.SparseTensor(features, x.C.clone())).F, layer(copy.deepcopy(x)).F)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("settings", [(5, 1), (2, 2)])
def test_a_new_map_follows_writes_without_a_version_bump(device, grad_mode, settings):
    x, features, _ = make_input(device)
    first, second = spnn.Conv3d(3, 5), spnn.Conv3d(5, 3, *settings)
    first, second = first.to(device, torch.float64), second.to(device, torch.float64)
    with grad_mode():
        y = first(ts.SparseTensor(features, x.C.clone()))
        y.C.data[:, 1] *= -1
        actual, expected = second(y), second(ts.SparseTensor(y.F, y.C.clone()))
    assert torch.equal(actual.C, expected.C) and torch.equal(actual.F, expected.F)


def test_functional_forms(mode):
    (x, features, coordinates), layer = make_input("cpu"), spnn.Conv3d(3, 5, 3, 3).double()
    assert torch.equal(F.conv3d(x, layer.kernel, 3, None, 3).F, layer(x).F)
    assert torch.equal(F.spdownsample(x.C, 2, 2), export_coordinates(round_down(coordinates, (2, 2, 2)), 2))
    cropped = spnn.SparseCrop((-1, -9, -9), (3, 9, 0))(x)
    mask = (coordinates[:, 1] >= -1) & (coordinates[:, 1] < 3) & (coordinates[:, 3] < 0)
    assert torch.equal(cropped.F, features[mask]) and torch.equal(get_coordinates(cropped), coordinates[mask])
    assert torch.equal(ts.cat([x, spnn.utils.fapply(x + x, torch.neg)]).F, torch.cat([features, -2 * features], 1))


def test_quantization_and_collation(mode):
    points = np.array([[0.7, 0.2, 0], [-0.2, 0.1, 0], [0.9, 0.4, 0]])
    cells, first_rows, inverse = sparse_quantize(points, 0.5, return_index=True, return_inverse=True)
    assert (cells.tolist(), first_rows.tolist(), inverse.tolist()) == ([[-1, 0, 0], [1, 0, 0]], [1, 0], [1, 0, 1])
    batch = sparse_collate_fn([{"x": ts.SparseTensor(points[first_rows], cells), "label": inverse, "name": "a"}] * 2)
    assert get_coordinates(batch["x"]).tolist() == [[0, -1, 0, 0], [0, 1, 0, 0], [1, -1, 0, 0], [1, 1, 0, 0]]
    assert batch["label"].shape == (2, 3) and batch["name"] == ["a", "a"]


def test_invalid_input_is_rejected(device):
    (x, features, _), layer = make_input(device, 2), spnn.Conv3d(3, 3, 2, 2, transposed=True).to(device).double()
    with pytest.raises(ValueError, match="expected an earlier layer with the kernel_size"):
        layer(x)
    with pytest.raises(ValueError, match=r"coords: expected torch.int32 of shape \[rows, 4\], got torch.int64"):
        layer(ts.SparseTensor(features, x.C.long()))
    with pytest.raises(AttributeError, match=r"version=.1\.4"):
        x.cmaps.clear()
    with pytest.raises(AttributeError, match="does not implement 'ToBEVReduction'"):
        spnn.ToBEVReduction()
    with pytest.raises(TypeError, match="indice_key"):
        spnn.Conv3d(3, 3, indice_key="key")
    assert spnn.Conv3d(3, 3, 2, 2).to(device).double()(ts.SparseTensor(features[:0], x.C[:0])).F.shape == (0, 3)
