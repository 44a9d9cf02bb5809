"""The MinkowskiEngine API, against dense float64 references."""

import copy
import operator
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import sparsevox.minkowski as ME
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
    scatter_to_grid,
)
from sparsevox.minkowski.modules.resnet_block import BasicBlock, Bottleneck
from support import OperatorCounter

Mode = ME.SparseTensorQuantizationMode
# A kernel size, a stride and a dilation.
WINDOWS = [
    ((3, 3, 3), (1, 1, 1), 1),
    ((2, 2, 2), (1, 1, 1), 2),
    ((2, 2, 2), (2, 2, 2), 1),
    ((3, 3, 3), (2, 2, 2), 1),
    ((1, 1, 1), (2, 2, 2), 1),
    ((4, 3, 1), (2, 3, 1), 2),
]


def get_offsets(kernel_size, scale=1):
    """An odd axis is centered, an even one starts at zero, and x is fastest."""
    axes = [range(-(size // 2), size // 2 + 1) if size % 2 else range(size) for size in kernel_size]
    return list_offsets(axes, True, scale)


def make_input(device, stride=1, **options):
    coordinates = make_coordinates(stride=stride, **options)
    features = make_features(coordinates, device)
    return ME.SparseTensor(features, coordinates.to(device), stride), features, coordinates


def check_conv(layer, output, features, coordinates, offsets, expected_coordinates):
    assert torch.equal(output.C.cpu(), expected_coordinates)
    expected = compute_dense_conv(features, coordinates, layer.kernel, offsets, expected_coordinates)
    expected = expected if layer.bias is None else expected + layer.bias.cpu()
    assert_close_with_gradients(output.F, expected, [features, *layer.parameters()])


@pytest.mark.parametrize(("kernel_size", "stride", "dilation"), WINDOWS)
def test_convolution_and_its_transpose(device, kernel_size, stride, dilation):
    x, features, coordinates = make_input(device)
    settings, offsets = (kernel_size, stride, dilation), get_offsets(kernel_size, dilation)
    down = ME.MinkowskiConvolution(3, 5, *settings, bias=True, dimension=3).to(device, torch.float64)
    y = down(x)
    check_conv(
        down, y, features, coordinates, offsets, coordinates if max(stride) == 1 else round_down(coordinates, stride)
    )
    assert y.tensor_stride == list(stride)

    up = ME.MinkowskiConvolutionTranspose(5, 3, *settings, dimension=3).to(device, torch.float64)
    z = up(y)
    check_conv(up, z, y.F, y.C, -offsets, coordinates)
    assert z.coordinate_map_key == x.coordinate_map_key


def test_offsets_scale_with_the_tensor_stride(device):
    x, features, coordinates = make_input(device, stride=2)
    layer = ME.MinkowskiConvolution(3, 5, 3, 2, dimension=3).to(device, torch.float64)
    check_conv(layer, layer(x), features, coordinates, get_offsets((3, 3, 3), 2), round_down(coordinates, (4, 4, 4)))


def test_coordinates_need_not_be_multiples_of_the_tensor_stride():
    coordinates, layer = make_coordinates(), ME.MinkowskiConvolution(3, 5, 3, 2, dimension=3).double()
    features = make_features(coordinates, "cpu")
    y = layer(ME.SparseTensor(features, coordinates, tensor_stride=2))
    check_conv(layer, y, features, coordinates, get_offsets((3, 3, 3), 2), round_down(coordinates, (4, 4, 4)))


@pytest.mark.parametrize("layer_type", [ME.MinkowskiGenerativeConvolutionTranspose, ME.MinkowskiConvolutionTranspose])
@pytest.mark.parametrize("size", [2, 3])
def test_transposed_layers_generate_coordinates(device, layer_type, size):
    x, features, coordinates = make_input(device, stride=2, row_count=30)
    layer, offsets = layer_type(3, 5, size, 2, dimension=3).to(device, torch.float64), get_offsets([size] * 3)
    y = layer(x)
    check_conv(layer, y, features, coordinates, -offsets, add_offsets(coordinates, offsets))

    down = ME.MinkowskiConvolution(5, 3, 2, 2, dimension=3).to(device, torch.float64)
    check_conv(down, down(y), y.F, y.C, get_offsets((2, 2, 2)), coordinates)


def test_a_transposed_layer_finds_its_target_after_pruning(device):
    x, _, coordinates = make_input(device)
    y = ME.MinkowskiAvgPooling(2, 2, dimension=3)(x)
    mask = y.F[:, 0] > 0
    pruned = ME.MinkowskiPruning()(y, mask)
    assert torch.equal(pruned.C, y.C[mask]) and torch.equal(pruned.F, y.F[mask])
    layer = ME.MinkowskiConvolutionTranspose(3, 5, 3, 2, dimension=3).to(device, torch.float64)
    check_conv(layer, layer(pruned), pruned.F, pruned.C, -get_offsets((3, 3, 3)), coordinates)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (2, 2)])
def test_expand_coordinates(size, stride):
    (x, features, coordinates), offsets = make_input("cpu"), get_offsets([size] * 3)
    layer = ME.MinkowskiConvolution(3, 5, size, stride, expand_coordinates=True, dimension=3).double()
    check_conv(layer, layer(x), features, coordinates, offsets, add_offsets(coordinates, offsets, [stride] * 3))


def test_custom_output_coordinates(device):
    (x, features, coordinates), targets = make_input(device, first=0, last=9), make_coordinates(first=-9, last=3)
    layer = ME.MinkowskiConvolution(3, 5, 3, dimension=3).to(device, torch.float64)
    y = layer(x, targets.to(device))
    for output in (y, layer(x, y), layer(x, y.coordinate_map_key)):
        check_conv(layer, output, features, coordinates, get_offsets((3, 3, 3)), targets)


@pytest.mark.parametrize("dims", [1, 2, 4])
def test_other_dimensions(dims):
    x, features, coordinates = make_input("cpu", dims=dims, first=-2, last=2)
    layer = ME.MinkowskiConvolution(3, 1, 3, 2, dimension=dims).double()
    y = layer(x)
    expected = sum(
        (coordinates == y.C[:, None] + functional.pad(offset, (1, 0))).all(2).double() @ features @ matrix
        for offset, matrix in zip(get_offsets([3] * dims), layer.kernel, strict=True)
    )
    assert torch.equal(y.C, round_down(coordinates, [2] * dims))
    assert_close_with_gradients(y.F, expected, [features, layer.kernel])


def test_pointwise_channelwise_and_cross_kernels(device):
    x, features, coordinates = make_input(device)
    pointwise = ME.MinkowskiConvolution(3, 5, 1, bias=True, dimension=3).to(device, torch.float64)
    assert pointwise.kernel.shape == (3, 5) and pointwise.bias.shape == (1, 5)
    check_conv(pointwise, pointwise(x), features, coordinates, get_offsets((1, 1, 1)), coordinates)

    generator = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=3)
    cross = ME.MinkowskiConvolution(3, 5, kernel_generator=generator, dimension=3).to(device, torch.float64)
    offsets = torch.tensor([[0, 0, 0], [1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0], [0, 0, 1], [0, 0, -1]])
    check_conv(cross, cross(x), features, coordinates, offsets, coordinates)

    for layer_type in (ME.MinkowskiChannelwiseConvolution, ME.MinkowskiDepthwiseConvolution):
        layer = layer_type(3, 3, dimension=3).to(device, torch.float64)
        expected = compute_dense_conv(features, coordinates, layer.kernel.diag_embed(), get_offsets([3] * 3), x.C)
        assert_close_with_gradients(layer(x).F, expected, [features, layer.kernel])


def test_results_do_not_depend_on_the_origin(device):
    """The strides multiply to more than the alignment of a lattice, and one is not a power of two."""
    strides, coordinates = [3, 2, 2, 2, 2, 2, 2, 2], make_coordinates(first=-40, last=40)
    layers = [ME.MinkowskiAvgPooling(3, stride, dimension=3) for stride in strides]
    model = nn.Sequential(*layers, *(ME.MinkowskiPoolingTranspose(3, stride, dimension=3) for stride in strides[::-1]))
    features, shift = make_features(coordinates, device), 384 * torch.tensor([0, -5_000_000, 4_000_001, 1]).int()
    near, far = (model(ME.SparseTensor(features, each.to(device))) for each in (coordinates, coordinates + shift))
    assert torch.equal(far.C.cpu(), coordinates + shift) and torch.equal(near.F, far.F) and near.F.any()


@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 2), (3, 3), (3, 1)])
def test_local_pooling(device, size, stride):
    x, features, coordinates = make_input(device)
    offsets = list_offsets([range(size)] * 3, True) if size == stride else get_offsets([size] * 3)
    targets = coordinates if stride == 1 else round_down(coordinates, [stride] * 3)
    sums = gather_windows(features, coordinates, offsets, targets).sum(1)
    counts = gather_windows(torch.ones_like(features), coordinates, offsets, targets).sum(1)
    maxima = gather_windows(features, coordinates, offsets, targets, -torch.inf).amax(1)
    for name, expected in (("Sum", sums), ("Avg", sums / counts), ("Max", maxima)):
        y = getattr(ME, f"Minkowski{name}Pooling")(size, stride, dimension=3)(x)
        assert torch.equal(y.C.cpu(), targets)
        assert_close_with_gradients(y.F, expected, [features])
    unpooled = ME.MinkowskiPoolingTranspose(size, stride, dimension=3)(y)
    assert_close_with_gradients(unpooled.F, gather_windows(y.F, y.C, -offsets, coordinates).sum(1), [features])


@pytest.mark.parametrize(("size", "stride", "first"), [(17, 8, -8), (33, 1, -16), (20, 20, 0), (18, 3, 0)])
def test_pooling_with_more_taps_than_a_kernel_map(device, size, stride, first):
    x, features, coordinates = make_input(device, 2, first=-25, last=25)
    targets = coordinates if stride == 1 else round_down(coordinates, [2 * stride] * 3)
    offsets = (coordinates - targets[:, None]).to(device)
    taps = offsets[..., 1:] // 2 - first
    is_inside = ((offsets[..., 0] == 0) & ((taps >= 0) & (taps < size)).all(2))[..., None]
    sums, maxima = (features * is_inside).sum(1), features.where(is_inside, -torch.inf).amax(1)
    for name, expected in (("Sum", sums), ("Avg", sums / is_inside.sum(1)), ("Max", maxima)):
        y = getattr(ME, f"Minkowski{name}Pooling")(size, stride, dimension=3)(x)
        assert torch.equal(y.C.cpu(), targets) and y.tensor_stride == [2 * stride] * 3
        assert_close_with_gradients(y.F, expected.cpu(), [features])


def test_one_tied_input_receives_the_gradient_of_max_pooling(device):
    coordinates = torch.tensor([[0, -1, 0], [0, -2, 1], [0, -2, 0], [0, 4, 4]], dtype=torch.int32, device=device)
    features = torch.tensor([[1, 2, torch.nan], [1, 2, 3], [1, 0, 3], [0, 0, 0]], device=device, requires_grad=True)
    ME.MinkowskiMaxPooling(2, 2, dimension=2)(ME.SparseTensor(features, coordinates)).F.sum().backward()
    assert features.grad.tolist() == [[0, 0, 1], [0, 1, 0], [1, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize("batch_indices", [[0, 1], [1, 3]])
def test_global_pooling_and_broadcasts(device, batch_indices):
    coordinates = make_coordinates().to(device)
    features, sample = make_features(coordinates, device), coordinates[:, 0].long()
    coordinates[:, 0] = torch.tensor(batch_indices, device=device)[sample]
    x = ME.SparseTensor(features, coordinates)
    for name, reduce in (("Sum", torch.sum), ("Max", torch.amax), ("Avg", torch.mean), ("", torch.mean)):
        y = getattr(ME, f"MinkowskiGlobal{name}Pooling")()(x)
        assert y.C.tolist() == [[index, 0, 0, 0] for index in batch_indices] and y.tensor_stride == [0, 0, 0]
        assert_close_with_gradients(y.F, torch.stack([reduce(features[sample == i], 0) for i in (0, 1)]), [features])
    broadcast = y.F[sample]
    results = {"": broadcast, "Addition": features + broadcast, "Multiplication": features * broadcast}
    for name, expected in {**results, "Concatenation": torch.cat([features, broadcast], 1)}.items():
        assert_close_with_gradients(getattr(ME, f"MinkowskiBroadcast{name}")()(x, y).F, expected, [features])


def test_instance_norm(device):
    x, features, coordinates = make_input(device)
    layer = randomize_parameters(ME.MinkowskiInstanceNorm(3).to(device, torch.float64))
    expected = torch.zeros_like(features)
    for mask in (coordinates[:, 0] == 0, coordinates[:, 0] == 1):
        expected[mask] = functional.instance_norm(features[mask].T[None], eps=1e-8)[0].T * layer.weight + layer.bias
    assert_close_with_gradients(layer(x).F, expected, [features, *layer.parameters()])


@pytest.mark.parametrize("is_training", [True, False])
def test_batch_norm(device, is_training):
    x, features, _ = make_input(device)
    layer = randomize_parameters(ME.MinkowskiBatchNorm(3).to(device, torch.float64)).train(is_training)
    reference = copy.deepcopy(layer.bn)
    assert_close_with_gradients(layer(x).F, reference(features), [features])
    with torch.no_grad():
        torch.testing.assert_close(layer(x).F, reference(features))
    torch.testing.assert_close(layer.bn.state_dict(), reference.state_dict())
    converted = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(nn.Sequential(layer))[0]
    assert isinstance(converted.bn, nn.SyncBatchNorm) and converted.bn.weight is layer.bn.weight


@pytest.mark.parametrize("stride", [1, 2])
def test_interpolation(device, stride):
    x, features, coordinates = make_input(device, stride, row_count=600)
    points = torch.cat([torch.randint(2, (100, 1)), torch.rand(100, 3).double() * 26 - 13], 1).to(device)
    expected = compute_dense_interpolation(features, coordinates, points, stride)
    assert_close_with_gradients(x.features_at_coordinates(points), expected, [features])
    result, (input_rows, output_rows), weights = ME.MinkowskiInterpolation(True, True)(x, points)
    terms = features[input_rows] * weights[:, None]
    torch.testing.assert_close(result, torch.zeros_like(result).index_add(0, output_rows, terms))
    results = ME.MinkowskiInterpolationFunction().apply(x.F, points, x.coordinate_map_key, x.coordinate_manager)
    torch.testing.assert_close(results, (result, input_rows, output_rows, weights))


def test_splat_is_the_adjoint_of_interpolation(device):
    points = torch.cat([torch.randint(2, (50, 1)), torch.rand(50, 3).double() * 8 - 4], 1).to(device)
    field = ME.TensorField(make_features(points, device), points)
    splatted = field.splat()
    probe = splatted * torch.randn_like(splatted.F)
    torch.testing.assert_close((probe.F * splatted.F).sum(), (probe.interpolate(field).F * field.F).sum())


@pytest.mark.parametrize(
    ("mode", "reduce"),
    [
        (Mode.RANDOM_SUBSAMPLE, lambda rows: rows[0]),
        (Mode.UNWEIGHTED_AVERAGE, lambda rows: rows.mean(0)),
        (Mode.UNWEIGHTED_SUM, lambda rows: rows.sum(0)),
        (Mode.MAX_POOL, lambda rows: rows.amax(0)),
    ],
)
def test_duplicates_are_merged_in_the_order_of_first_occurrence(device, mode, reduce):
    points = torch.cat([torch.randint(2, (100, 1)), torch.rand(100, 3) * 3 - 2], 1).to(device)
    features, cells = make_features(points, device), points.floor().int()
    distinct = torch.tensor(list(dict.fromkeys(map(tuple, cells.tolist()))), dtype=torch.int32, device=device)
    expected = torch.stack([reduce(features[(cells == cell).all(1)]) for cell in distinct])
    field, x = (
        ME.TensorField(features, points, quantization_mode=mode),
        ME.SparseTensor(features, cells, quantization_mode=mode),
    )
    for tensor in (x, field.sparse()):
        assert torch.equal(tensor.C, distinct)
        assert_close_with_gradients(tensor.F, expected, [features])
    assert torch.equal(cells[x.unique_index], distinct) and torch.equal(distinct[x.inverse_mapping], cells)
    assert torch.equal(x.slice(x).F, x.F[x.inverse_mapping])


@pytest.mark.parametrize("stride", [1, 2])
def test_slice_reads_the_voxel_of_each_point(device, stride):
    points = torch.cat([torch.randint(2, (200, 1)), torch.rand(200, 3) * 6 - 3], 1).to(device)
    field = ME.TensorField(make_features(points, device), points)
    y = ME.MinkowskiSumPooling(3, stride, dimension=3)(field.sparse())
    divisor = torch.tensor([1, stride, stride, stride], device=device)
    expected = gather_windows(y.F, y.C, get_offsets((1, 1, 1)), points // divisor * divisor)[:, 0]
    assert_close_with_gradients(y.slice(field).F, expected, [field.F])
    assert torch.equal(y.cat_slice(field).F, torch.cat([y.slice(field).F, field.F], 1))


def test_arithmetic_over_the_union(device):
    (a, a_features, a_coordinates), b_coordinates = make_input(device, first=-2, last=2), make_coordinates(400, 0, 3)
    b_features = make_features(b_coordinates, device)
    b = ME.SparseTensor(b_features, b_coordinates.to(device), coordinate_manager=a.coordinate_manager)
    union, origin = torch.cat([a_coordinates, b_coordinates]).unique(dim=0), get_offsets((1, 1, 1))
    cases = [(operator.add, 0), (operator.sub, 0), (operator.mul, 1), (operator.truediv, 1)]
    for function, identity in [*cases, (ME.MinkowskiUnion(), 0)]:
        left = gather_windows(a_features, a_coordinates, origin, union)[:, 0]
        right = gather_windows(b_features, b_coordinates, origin, union, identity)[:, 0]
        result, expected = function(a, b), left + right if isinstance(function, nn.Module) else function(left, right)
        assert torch.equal(result.C.cpu(), union)
        assert_close_with_gradients(result.F, expected, [a_features, b_features])


def test_dense_conversions(device):
    x, features, coordinates = make_input(device, stride=2)
    start = torch.full((3,), -18, dtype=torch.int32)
    dense, _, stride = x.dense(torch.Size([2, 3, 19, 19, 19]), start)
    expected = scatter_to_grid(features, coordinates)[:, ::2, ::2, ::2].movedim(-1, 1)
    assert_close_with_gradients(dense, expected, [features])
    assert stride.tolist() == [2, 2, 2]
    assert len(ME.to_sparse(dense)) == len(x) and torch.equal(ME.to_sparse(dense).dense(dense.shape)[0], dense)
    assert torch.equal(ME.MinkowskiToDenseTensor()(ME.to_sparse_all(dense)), dense)


def test_rows_by_sample_and_kernel_maps(device):
    x, features, coordinates = make_input(device)
    for sample, (positions, rows) in enumerate(zip(*x.decomposed_coordinates_and_features, strict=True)):
        mask = coordinates[:, 0] == sample
        assert torch.equal(positions.cpu(), coordinates[mask, 1:]) and torch.equal(rows, features[mask])
    manager, key = x.coordinate_manager, x.coordinate_map_key
    coarse_key, offsets = manager.stride(key, 2), get_offsets((3, 3, 3))
    coarse, pairs = manager.get_coordinates(coarse_key), manager.kernel_map(key, coarse_key, 2, 3)
    counts = gather_windows(torch.ones_like(features), coordinates, offsets, coarse)[:, :, 0].sum(0)
    assert {tap: rows.shape[1] for tap, rows in pairs.items()} == dict(enumerate(counts.tolist()))
    assert all(((x.C[rows[0]] - coarse[rows[1]])[:, 1:].cpu() == offsets[tap]).all() for tap, rows in pairs.items())


@pytest.mark.parametrize("stride", [(64, 64, 64), (20, 1, 300)])
def test_a_manager_takes_a_stride_beyond_the_limit_of_a_layer(device, stride):
    x, _, coordinates = make_input(device, first=-200, last=200)
    key = x.coordinate_manager.stride(x.coordinate_map_key, stride)
    assert key.get_tensor_stride() == list(stride)
    assert torch.equal(x.coordinate_manager.get_coordinates(key).cpu(), round_down(coordinates, stride))


def test_feature_layers_keep_the_coordinates():
    x, features, _ = make_input("cpu")
    y = ME.MinkowskiFunctional.relu(ME.MinkowskiLeakyReLU(0.5)(x) - x)
    assert torch.equal(y.F, (functional.leaky_relu(features, 0.5) - features).relu())
    assert y.coordinate_map_key == x.coordinate_map_key
    assert torch.equal(ME.cat(x, y).F, torch.cat([features, y.F], 1))
    torch.testing.assert_close([ME.mean(x, y).F, ME.var([x, y]).F], [(x.F + y.F) / 2, (x.F - y.F) ** 2 / 4])
    rebuilt = ME.SparseTensor(y.F, coordinate_map_key=x.coordinate_map_key, coordinate_manager=x.coordinate_manager)
    assert torch.equal(rebuilt.C, x.C)


def test_residual_blocks_have_the_keys_of_checkpoints():
    x, _, _ = make_input("cpu")
    downsample = ME.MinkowskiConvolution(3, 8, 1, 2, dimension=3)
    block = Bottleneck(3, 2, stride=2, downsample=downsample, dimension=3).double()
    shapes = {name: list(value.shape) for name, value in block.named_parameters() if "bias" not in name}
    assert shapes == {
        **{"conv1.kernel": [3, 2], "conv2.kernel": [27, 2, 2], "conv3.kernel": [2, 8], "downsample.kernel": [1, 3, 8]},
        **{"norm1.bn.weight": [2], "norm2.bn.weight": [2], "norm3.bn.weight": [8]},
    }
    assert block(x).tensor_stride == [2, 2, 2]
    block = BasicBlock(3, 3, dimension=3).double()
    hidden = block.relu(block.norm1(block.conv1(x)))
    torch.testing.assert_close(block(x).F, (block.norm2(block.conv2(hidden)).F + x.F).relu())


def test_autocast_and_determinism(device):
    (x, _, _), dtype = make_input(device), torch.float16
    model = nn.Sequential(ME.MinkowskiConvolution(3, 5, 3, 2, dimension=3), ME.MinkowskiBatchNorm(5)).to(device)
    expected = model(x.float()).F
    with torch.autocast(device, dtype):
        first, second = model(x).F, model(x).F
    assert first.dtype == dtype and torch.equal(first, second)
    torch.testing.assert_close(first.float(), expected, rtol=0, atol=0.02)
    gradients = [torch.autograd.grad(y[:, 0] @ y[:, 1], model[0].kernel)[0] for y in (first, expected)]
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()


def test_later_writes_to_the_arguments_do_not_reach_the_manager(device):
    coordinates, manager = torch.tensor([[0, 1, 2, 3], [0, 4, 5, 6]], device=device).int(), ME.CoordinateManager(3)
    points, features, expected = coordinates.float(), torch.ones(2, 1, device=device), coordinates.tolist()
    x, field = ME.SparseTensor(features, coordinates), ME.TensorField(features, points)
    key = manager.insert_field(points, 1)
    coordinates.data.zero_(), points.data.zero_()
    assert x.C.tolist() == field.sparse().C.tolist() == manager.get_coordinate_field(key).tolist() == expected


def test_empty_tensors_and_copies(device):
    x, _, _ = make_input(device)
    down, up = (
        layer(3, 3, 2, 2, dimension=3).to(device).double()
        for layer in (ME.MinkowskiConvolution, ME.MinkowskiConvolutionTranspose)
    )
    assert up(down(ME.SparseTensor(x.F[:0], x.C[:0]))).shape == (0, 3)
    y = down(x).detach()
    assert torch.equal(up(pickle.loads(pickle.dumps(y))).F, up(y).F)
    y.C.zero_()
    assert torch.equal(down(x).C, x.coordinate_manager.get_coordinates(2)) and down(x).C.any()


def test_the_shared_manager():
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        a, b = (make_input("cpu")[0] for _ in range(2))
        assert a.coordinate_manager is b.coordinate_manager and a.coordinate_map_key != b.coordinate_map_key
    finally:
        ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER)
        ME.clear_global_coordinate_manager()


def test_quantization_and_collation():
    points = np.array([[0.7, 0.2], [-0.2, 0.1], [0.9, 0.4], [-0.4, 0.3], [3.0, 0.0]])
    results = ME.utils.sparse_quantize(points, points, np.array([1, 2, 5, 2, 7]), -1, True, True, quantization_size=0.5)
    cells, features, labels, first_rows, inverse = (each.tolist() for each in results)
    assert cells == [[1, 0], [-1, 0], [6, 0]] and features == points[[0, 1, 4]].tolist()
    assert (labels, first_rows, inverse) == ([-1, 2, 7], [0, 1, 4], [0, 1, 0, 1, 2])
    assert ME.utils.sparse_quantize(torch.tensor(points), return_maps_only=True).tolist() == [0, 1, 4]

    samples = [(points[:2], points[:2], np.zeros(2)), (points[4:], points[4:], np.ones(1))]
    coordinates, _, labels = ME.utils.batch_sparse_collate(samples)
    assert coordinates.tolist() == [[0, 0, 0], [0, -1, 0], [1, 3, 0]] and labels.tolist() == [0, 0, 1]
    assert len(ME.utils.SparseCollation(limit_numpoints=2)(samples)[0]) == 2
    deviation = ME.utils.kaiming_normal_(torch.empty(27, 20, 50), mode="fan_out", nonlinearity="relu").std()
    assert deviation.item() == pytest.approx((2 / 27 / 50) ** 0.5, rel=0.03)


def test_invalid_input_is_rejected(device):
    x, features, coordinates = make_input(device)
    conv, wide = ME.MinkowskiConvolution(3, 5, 3, dimension=3).to(device).double(), [[0, 0, 0, 0], [0, *[1 << 29] * 3]]
    cases = [
        (lambda: ME.SparseTensor(features, x.C[1:]), "coordinates: expected shape"),
        (lambda: ME.SparseTensor(features), "either coordinates"),
        (lambda: ME.SparseTensor(features, -x.C), "batch indices of at least 0, got -1"),
        (lambda: ME.SparseTensor(features, x.C / 0), "fit in int32"),
        (lambda: ME.SparseTensor(features[:2], torch.tensor(wide, device=device)), r"2\^59"),
        (lambda: ME.SparseTensor(features, x.C * 0, quantization_mode=Mode.NO_QUANTIZATION), "distinct rows"),
        (lambda: ME.MinkowskiConvolution(3, 5, dimension=3), "kernel_size: expected positive"),
        (lambda: ME.MinkowskiConvolution(3, 5, 3, dimension=5), "dimension: expected 1 to 4"),
        (lambda: ME.MinkowskiConvolution(3, 5, 3, dimension=2)(x), "2 spatial axes, got 3"),
        (lambda: ME.MinkowskiPoolingTranspose(2, 2, dimension=3)(x), "multiple of the layer's stride"),
        (lambda: ME.cat(x, ME.MinkowskiAvgPooling(2, 2, dimension=3)(x)), "same coordinate map"),
        (lambda: ME.MinkowskiPruning()(x, x.F[:, 0]), "mask: expected bool"),
        (x.dense, "min_coordinate"),
    ]
    for call, message in cases:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(AttributeError, match="does not implement 'spmm'"):
        ME.spmm()
    check_conv(conv, conv(x), features, coordinates, get_offsets((3, 3, 3)), coordinates)


def test_changed_kernel_generator_takes_effect(device):
    coordinates = make_coordinates()
    x = ME.SparseTensor(make_features(coordinates, device), coordinates.to(device))
    layer, expected = (ME.MinkowskiConvolution(3, 5, 3, *each, dimension=3) for each in ((1, 1), (2, (2, 1, 1))))
    expected.load_state_dict(layer.to(device, torch.float64).state_dict(), assign=True)
    layer(x)
    layer.kernel_generator.kernel_stride, layer.kernel_generator.kernel_dilation[0] = [2, 2, 2], 2
    assert torch.equal(layer(x).F, expected(x).F)
    pool = ME.MinkowskiSumPooling(3, dimension=3)
    pool.kernel_generator = ME.KernelGenerator(2, 2, dimension=3)
    assert torch.equal(pool(x).F, ME.MinkowskiSumPooling(2, 2, dimension=3)(x).F)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("kernel_size", [(3, 1, 5), (2, 3, 2), (3, 3, 3, 3)])
def test_native_calls_equal_the_operators(device, dtype, kernel_size):
    coordinates = make_coordinates(first=-2, last=2, dims=len(kernel_size))
    layer = ME.MinkowskiConvolution(70, 33, kernel_size, dimension=len(kernel_size)).to(device)
    features = make_features(coordinates, device, 70).float()

    def run_step():
        with torch.autocast(features.device.type, dtype, enabled=dtype is not None):
            y = layer(ME.SparseTensor(features, coordinates.to(device))).F
        return y, *torch.autograd.grad(y, [features, layer.kernel], y.detach())

    with OperatorCounter() as counter:
        expected = run_step()
    assert counter.counts["conv"] == 1 and all(map(torch.equal, run_step(), expected))
