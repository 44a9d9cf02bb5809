"""`compile` on models that use the MinkowskiEngine and TorchSparse APIs."""

import copy

import pytest
import torch
from torch import nn

import sparsevox
import sparsevox.minkowski as ME
import sparsevox.torchsparse as ts
from lattice_support import make_coordinates, randomize_parameters
from sparsevox import _install
from sparsevox.minkowski.modules.resnet_block import BasicBlock
from sparsevox.torchsparse import nn as spnn
from sparsevox.torchsparse.nn import functional as F


class MinkowskiUNet(nn.Module):
    """It takes points, of which several may be in one voxel."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(ME.MinkowskiConvolution(3, 5, 3, dimension=3), ME.MinkowskiInstanceNorm(5))
        downsample = ME.MinkowskiConvolution(5, 3, 1, 2, dimension=3)
        self.block = BasicBlock(5, 3, stride=2, downsample=downsample, dimension=3)
        self.up = ME.MinkowskiConvolutionTranspose(3, 5, 2, 2, dimension=3)
        self.head = ME.MinkowskiConvolution(10, 3, 1, bias=True, dimension=3)

    def forward(self, features, points):
        field = ME.TensorField(features, points)
        skip = self.stem(field.sparse())
        y = self.head(ME.cat(self.up(self.block(skip)), skip))
        return y.slice(field).F, y


class MinkowskiDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.conv = ME.MinkowskiMaxPooling(3, 2, dimension=3), ME.MinkowskiConvolution(3, 3, 2, dimension=3)
        self.up = ME.MinkowskiGenerativeConvolutionTranspose(3, 3, 2, 2, dimension=3)

    def forward(self, x):
        coarse = self.conv(self.pool(x))
        averages = ME.MinkowskiAvgPooling(2, 2, dimension=3)(x)
        y = self.up(coarse) + ME.MinkowskiPoolingTranspose(2, 2, dimension=3)(averages)
        y = ME.MinkowskiPruning()(y, coarse.features_at_coordinates(y.C.to(y.dtype))[:, 0] > 0.01)
        pooled = ME.MinkowskiGlobalAvgPooling()(y)
        return ME.MinkowskiBroadcastMultiplication()(y, pooled), pooled


class PointEncoder(nn.Module):
    """Its batch norm and its activation precede the first use of the coordinates."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(ME.MinkowskiLinear(3, 5), ME.MinkowskiBatchNorm(5))
        self.conv = ME.MinkowskiConvolution(5, 3, 3, dimension=3)

    def forward(self, features, points):
        field = self.stem(ME.TensorField(features, points))
        y = self.conv(ME.TensorField(field.F.relu_(), points).sparse())
        return y.F + y.F.new_ones(len(y), 1)


class SpatioTemporalNet(nn.Module):
    """It has four axes and constant features."""

    def __init__(self):
        super().__init__()
        self.conv = ME.MinkowskiConvolution(2, 3, 3, dimension=4)

    def forward(self, times, points):
        cells = torch.cat([points, times[:, :1]], 1).floor().int()
        return self.conv(ME.SparseTensor(points.new_ones(len(points), 2), cells))


class TorchSparseUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(spnn.Conv3d(3, 5), spnn.BatchNorm(5), spnn.ReLU(True))
        downsamples = spnn.Conv3d(5, 3, 2, 2), spnn.Conv3d(3, 5, 3, 2, bias=True)
        upsamples = spnn.Conv3d(5, 3, 3, 2, transposed=True), spnn.Conv3d(3, 5, 2, 2, transposed=True)
        self.encoder, self.decoder = nn.Sequential(*downsamples), nn.Sequential(*upsamples, spnn.GroupNorm(1, 5))

    def forward(self, x):
        skip = self.stem(x)
        coarse = self.encoder(skip)
        return ts.cat([self.decoder(coarse), skip]), coarse


class PointVoxelNet(nn.Module):
    """It is written for release 1.4. No layer can compute its batch indices."""

    def __init__(self):
        super().__init__()
        self.conv = spnn.Conv3d(3, 5, 2, 2)

    def forward(self, features, positions, counts):
        batch_indices = torch.repeat_interleave(counts)
        points = torch.cat([positions, batch_indices[:, None].to(positions.dtype)], 1)
        cells = points.floor().int()
        hashes = F.sphash(cells)
        distinct = torch.unique(hashes)
        index = F.sphashquery(hashes, distinct)
        counts = F.spcount(index.int(), len(distinct))
        coords = F.spvoxelize(points.floor(), index, counts).round().int()
        y = self.conv(ts.SparseTensor(F.spvoxelize(features, index, counts), coords))
        corners = torch.cat([cells[:, :3] // 2 * 2, cells[:, 3:]], 1)
        offsets = spnn.utils.get_kernel_offsets(2, 2, device=features.device)
        neighbors = F.sphashquery(F.sphash(corners, offsets), F.sphash(y.C))
        return F.spdevoxelize(y.F, neighbors.T.contiguous(), F.calc_ti_weights(points, neighbors, 2).T.contiguous())


class Function(nn.Module):
    """Returns `function(self, ...)`."""

    def __init__(self, function, conv):
        super().__init__()
        self.function, self.conv = function, conv

    def forward(self, *arguments):
        return self.function(self, *arguments)


def make_points(device, row_count, shift):
    points = torch.cat([torch.randint(2, (row_count, 1)), torch.rand(row_count, 3) * 8 - 4 + shift], 1)
    return torch.randn(row_count, 3).double().to(device), points.double().to(device)


def make_legacy_points(device, row_count, shift):
    features, points = make_points(device, row_count, shift)
    return features, points[:, 1:], torch.tensor([40, row_count - 40], device=device)


def make_minkowski_input(device, row_count, shift):
    coordinates = make_coordinates(row_count, shift - 5, shift + 4).to(device)
    return (ME.SparseTensor(torch.randn(len(coordinates), 3).double().to(device), coordinates),)


def make_torchsparse_input(device, row_count, shift):
    coordinates = make_coordinates(row_count, shift - 7, shift + 6).to(device)
    coordinates = coordinates.roll(-1, 1) if ts.__version__ == "1.4.0" else coordinates
    return (ts.SparseTensor(torch.randn(len(coordinates), 3).double().to(device), coordinates),)


CASES = {
    "minkowski-unet": (MinkowskiUNet, make_points, "2.1"),
    "minkowski-decoder": (MinkowskiDecoder, make_minkowski_input, "2.1"),
    "point-encoder": (PointEncoder, make_points, "2.1"),
    "spatio-temporal": (SpatioTemporalNet, make_points, "2.1"),
    "torchsparse-2.1": (TorchSparseUNet, make_torchsparse_input, "2.1"),
    "torchsparse-1.4": (TorchSparseUNet, make_torchsparse_input, "1.4"),
    "points-and-voxels": (PointVoxelNet, make_legacy_points, "1.4"),
}


@pytest.fixture(params=CASES)
def case(request, monkeypatch, device):
    """Returns a model, and a function from a row count and a shift of the coordinates to its arguments."""
    model_type, make_arguments, version = CASES[request.param]
    monkeypatch.setattr(_install, "torchsparse_version", version)
    model = randomize_parameters(model_type().to(device, torch.float64))
    return model, lambda row_count, shift=0: make_arguments(device, row_count, shift)


def flatten_results(results):
    """Returns the tensors, and the coordinates and the stride of each sparse one."""
    flattened = []
    for result in results if isinstance(results, tuple) else (results,):
        stride = getattr(result, "tensor_stride", None) or getattr(result, "s", None)
        flattened += [result] if stride is None else [result.F, result.C, stride]
    return flattened


def test_inference(case):
    model, make_arguments = case
    compiled = ME.compile(model.eval(), *make_arguments(150))
    # The last frame is outside the lattice of the first trace.
    for row_count, shift, trace_count in ((200, 0, 1), (90, 1, 1), (150, -5000, 2)):
        arguments = make_arguments(row_count, shift)
        with torch.no_grad():
            torch.testing.assert_close(flatten_results(compiled(*arguments)), flatten_results(model(*arguments)))
        assert len(compiled._cache) == trace_count


def test_training(case):
    model, make_arguments = case
    reference = copy.deepcopy(model)
    compiled = ts.compile(model, *make_arguments(150))
    for row_count in (200, 90):
        arguments, results = make_arguments(row_count), []
        for module, owner in ((compiled, model), (reference, reference)):
            outputs = flatten_results(module(*arguments))
            loss = sum(each.sin().sum() for each in outputs if isinstance(each, torch.Tensor) and each.requires_grad)
            results.append((outputs, torch.autograd.grad(loss, list(owner.parameters())), owner.state_dict()))
        torch.testing.assert_close(*results)


def test_a_model_file_takes_coordinates_relative_to_the_origin(device, tmp_path):
    model = nn.Sequential(ME.MinkowskiConvolution(3, 5, 3, 2, dimension=3)).to(device, torch.float64).eval()
    ME.compile(model, *make_minkowski_input(device, 150, 0)).save(tmp_path / "model.safetensors")
    (x,) = make_minkowski_input(device, 100, 0)
    positions = x.C + torch.tensor([0, 2048, 2048, 2048], dtype=torch.int32, device=device)
    outputs = sparsevox.load(tmp_path / "model.safetensors", device)(x.F, positions, 2)
    torch.testing.assert_close([outputs["output.F"], outputs["output.C"]], [model(x).F, model(x).C])


def test_gradient_of_tied_points_and_voxels(device):
    def pool_points(m, features, points):
        field = ME.TensorField(features, points, quantization_mode=ME.SparseTensorQuantizationMode.MAX_POOL)
        return m.conv(ME.MinkowskiMaxPooling(3, 2, dimension=3)(field.sparse())).F

    model = Function(pool_points, conv=ME.MinkowskiConvolution(3, 3, 3, dimension=3)).to(device, torch.float64)
    features, points = make_points(device, 400, 0)
    features = features.round().requires_grad_()
    modules = ME.compile(model, features, points), model
    torch.testing.assert_close(*(torch.autograd.grad(module(features, points).sum(), features) for module in modules))


def test_global_pooling_omits_a_sample_without_rows(device):
    model = nn.Sequential(ME.MinkowskiConvolution(3, 5, 3, dimension=3), ME.MinkowskiGlobalAvgPooling())
    (x,) = make_minkowski_input(device, 100, 0)
    compiled = ME.compile(model.to(device, torch.float64).eval(), x)
    second_sample = ME.SparseTensor(*(each[x.C[:, 0] == 1] for each in (x.F, x.C)))
    torch.testing.assert_close(flatten_results(compiled(second_sample)), flatten_results(model(second_sample)))


REBUILT_PROGRAMS = {
    "minkowski-pooling": lambda f, c: ME.MinkowskiGlobalAvgPooling()(ME.SparseTensor(f, c)).F,
    "minkowski-decomposition": lambda f, c: ME.SparseTensor(f, c).decomposed_features,
    "torchsparse-pooling": lambda f, c: spnn.GlobalMaxPool()(ts.SparseTensor(f, c)),
}


@pytest.mark.parametrize("name", REBUILT_PROGRAMS)
def test_a_rebuilt_tensor_has_its_own_batch_size(device, name):
    def rebuild(m, x):
        mask = (y := m.conv(x)).F[:, 0] > 0
        return REBUILT_PROGRAMS[name](y.F[mask], y.C[mask])

    model = Function(rebuild, ME.MinkowskiConvolution(3, 3, 2, 2, dimension=3)).to(device, torch.float64).eval()
    (x,) = make_minkowski_input(device, 100, 0)
    compiled = ME.compile(model, x)
    # The mask removes the last sample of the second frame.
    for frame in (x, ME.SparseTensor(x.F * (x.C[:, :1] == 0), x.C)):
        torch.testing.assert_close(compiled(frame), model(frame))


def test_transposed_layer_does_not_generate_coordinates_that_are_outside_the_module(device):
    down = ME.MinkowskiConvolution(3, 3, 2, 2, dimension=3).to(device, torch.float64).eval()
    up = ME.MinkowskiConvolutionTranspose(3, 3, 2, 2, dimension=3).to(device, torch.float64).eval()
    (x,) = make_minkowski_input(device, 100, 0)
    for call in (lambda: ME.compile(up, down(x)), lambda: up(ME.compile(down, x)(x))):
        with pytest.raises(NotImplementedError, match="compile the transposed layer together"):
            call()
    coarse = down(x)
    compiled = ME.compile(up, ME.SparseTensor(coarse.F, coarse.C, 2))
    torch.testing.assert_close(flatten_results(compiled(coarse)), flatten_results(up(coarse)))


def test_a_model_file_takes_the_features_of_a_field(device):
    conv = ME.MinkowskiConvolution(3, 5, 2, 2, dimension=3)
    model = Function(lambda m, field: m.conv(field.sparse()).slice(field).F, conv).to(device, torch.float64)
    assert ME.compile(model.eval(), ME.TensorField(*make_points(device, 100, 0))).engine.channels == 3


def voxelize_by_hash(features, cells):
    """Returns the voxels in the order of their hashes, and each point's voxel."""
    distinct = torch.unique(hashes := F.sphash(cells))
    index = F.sphashquery(hashes, distinct)
    counts = F.spcount(index.int(), len(distinct))
    coords = F.spvoxelize(cells.double(), index, counts).round().int()
    return ts.SparseTensor(F.spvoxelize(features, index, counts), coords), index


@pytest.mark.parametrize("source", ["argument", "other voxels", "arithmetic"])
def test_an_index_that_depends_on_the_order_of_hashes_is_rejected(device, source):
    def gather_voxels(m, features, cells, argument):
        (x, index), (_, other) = voxelize_by_hash(features, cells), voxelize_by_hash(features, cells // 2)
        return m.conv(x).F[{"argument": argument, "other voxels": other, "arithmetic": index // 2}[source]]

    features, points = make_points(device, 100, 4)
    model = Function(gather_voxels, spnn.Conv3d(3, 3)).to(device, torch.float64).eval()
    with pytest.raises(NotImplementedError, match="order of hashes"):
        ts.compile(model, features, points.int(), torch.zeros(100, dtype=torch.int64, device=device))


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("lookup", ["convolution", "sphashquery"])
def test_duplicates_among_rows_in_the_order_of_hashes(device, lookup, is_training):
    def merge_voxels(m, features, cells):
        x, index = voxelize_by_hash(features, cells)
        halved = x.C // 2
        if lookup == "convolution":
            return m.conv(ts.SparseTensor(x.F, halved)).F[index]
        return m.conv(x).F[F.sphashquery(F.sphash(cells // 2), F.sphash(halved))]

    model = Function(merge_voxels, spnn.Conv3d(3, 3)).to(device, torch.float64).train(is_training)
    eager_calls = []
    features, points = make_points(device, 100, 4)
    distinct_cells = points.int() * 2
    compiled = ts.compile(model, features, distinct_cells)
    run_eagerly = compiled._run_eagerly
    compiled._run_eagerly = lambda *arguments: eager_calls.append(None) or run_eagerly(*arguments)
    for cells, eager_call_count in ((distinct_cells, 0), (points.int(), 1), (distinct_cells, 1)):
        torch.testing.assert_close(compiled(features, cells), model(features, cells))
        assert len(eager_calls) == eager_call_count
    assert is_training or len(compiled.engine.outputs) == 1


def test_generative_add_with_duplicates(device):
    model = Function(lambda m, x: ts.generative_add(x, m.conv(x)).F, conv=spnn.Conv3d(3, 3)).to(device, torch.float64)
    (x,) = make_torchsparse_input(device, 100, 7)
    compiled, repeated = ts.compile(model.eval(), x), ts.SparseTensor(x.F.repeat(2, 1), x.C.repeat(2, 1))
    torch.testing.assert_close(compiled(repeated), model(repeated))
