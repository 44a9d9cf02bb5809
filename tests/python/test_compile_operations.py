"""Each family of torch operations, in a compiled module and in its model file, against the eager model."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import sparsevox.pytorch as sp
from compile_support import assert_outputs_match, assert_results_match, save_and_load
from support import clone_without_cache, make_random_input

SHAPE = (4, 12, 16)


class Model(nn.Module):
    """Calls `function` with the input, and with a convolution's result of 12 channels on a grid of 2 by 6 by 8."""

    def __init__(self, function, *layers):
        super().__init__()
        self.conv, self.function, self.layers = sp.SparseConv3d(3, 12, 2, 2), function, nn.ModuleList(layers)
        for parameter in self.layers.parameters():
            nn.init.uniform_(parameter, -0.5, 0.5)
        for name, buffer in self.layers.named_buffers():
            if "running" in name:
                nn.init.uniform_(buffer, 0.5, 1)
        self.eval()

    def forward(self, x):
        return self.function(self.conv(x), *self.layers)


def assert_model_compiles(model, device, directory, tolerance=2e-5):
    model = model.to(device)
    compiled = sp.compile(model, make_random_input(device, SHAPE, 40, batch=1))
    engine = save_and_load(compiled, directory)
    for x in (make_random_input(device, SHAPE, rows, batch) for rows, batch in ((90, 1), (400, 3))):
        with torch.no_grad():
            expected = model(clone_without_cache(x))
        assert_results_match(compiled(x), expected, tolerance)
        assert_outputs_match(engine(x.features, x.indices, x.batch_size), expected, tolerance)


def assign_channels(f):
    f = f.clone()
    view = f[:, 2:6]
    view.mul_(2)
    f[:, 0] = f[:, 1] + view[:, 0]
    f[:, [7, 9]] = 0.5
    f.index_fill_(1, torch.tensor([8], device=f.device), 2)
    f[:, 10:] += f[:, :2]
    f[f[:, 3] > 0] = -1.0
    padded = f.new_zeros(len(f), 14)
    padded[:, 1:13] = f
    return f, view, padded


def assign_rows(f):
    result, mask = f.clone(), f[:, 0] > 0
    result[mask] = f[mask].exp()
    result[~mask, :3] *= 2
    result[torch.where(f[:, 1] > 0)[0]] = f[f[:, 1] > 0][:, :1]
    result[f[:, 2] > 0.2] = f.mean(0)
    return result


ROW_PROGRAMS = {
    "activations": lambda f: [
        *(
            getattr(functional, name)(f * 4)
            for name in ("gelu", "silu", "mish", "hardswish", "hardsigmoid", "softplus")
        ),
        *(
            getattr(functional, name)(f * 4)
            for name in ("elu", "selu", "celu", "relu6", "logsigmoid", "softsign", "glu")
        ),
        *(getattr(functional, name)(f * 4) for name in ("hardtanh", "hardshrink", "softshrink", "tanhshrink")),
        functional.gelu(f, approximate="tanh"),
        functional.softplus(f, 2.0, 1.0),
        functional.threshold(f, 0.1, -3.0),
        functional.prelu(f, torch.linspace(0, 1, 12, device=f.device)),
    ],
    "functions": lambda f: [
        *(getattr(f, name)() for name in ("abs", "sign", "exp", "exp2", "expm1", "sin", "cos", "atan", "erf", "tanh")),
        *(getattr(f, name)() for name in ("sinh", "cosh", "square", "floor", "ceil", "round", "trunc", "frac")),
        *(getattr(f.abs() + 1, name)() for name in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal")),
        *(f.sigmoid().logit(), f.log().nan_to_num(2.0), f.log().isnan(), (1 / f.relu()).isinf(), f.isfinite()),
    ],
    "arithmetic": lambda f: [
        *(f / (f.abs() + 1), 2 / (f.exp() + 1), f**3, 2**f, f.exp() ** f, f % 0.7, f.fmod(0.7), f // 0.7),
        *(f.clamp(-0.2, 0.3), f.clamp(min=f[:, :1]), torch.max(f, f.flip(1)), torch.atan2(f, f.roll(1, 1))),
        *(torch.where(f > 0, f, 0.5), f.masked_fill(f >= f[:, 3:4], 1), torch.lerp(f, -f, 0.3), f.addcmul(f, f)),
    ],
    "integers": lambda f: [
        *(i := (f * 20).long(), i // 3, i % 3, i * i - 1, i / 4, i << 2, i >> 1, i & 5, ~i, i == 2, i.int().sum(1)),
        *((f > 0) ^ (i > 3), (f > 0) + (i < 0), (f > 0).sum(1), (f > 0).any(1), (f > -1).all(1), f.half().float()),
        torch.full_like(i, 2**31 - 1) + i.new_full((12,), 2**40),
        functional.one_hot(f.argmax(1), 12),
    ],
    "rearrangements": lambda f: [
        *(*f.chunk(3, 1), *f.split([5, 7], -1), f[:, ::5], f[:, [3, 3, 0]], f[..., -1], f.narrow(1, 2, 3)),
        f.view(-1, 3, 4).transpose(1, 2).reshape(f.shape[0], -1),
        torch.stack(f.unbind(1)[::-1], 1),
        functional.channel_shuffle(f[:, :, None], 3),
        *(f.repeat(1, 2), f.repeat_interleave(2, 1), functional.pad(f, (1, -2), value=3.0), f.T[2:5].T),
        f[: f.shape[0]],
        torch.cat([torch.ones(f.shape[0], 2, device=f.device), f, torch.zeros_like(f[:, :1])], 1),
    ],
    "assignments": assign_channels,
    "assignments_to_rows": assign_rows,
    "reductions": lambda f: [
        *(g := f.view(len(f), 3, 4)).max(1),
        *(g.sum(2), g.mean(1), g.amin((1, 2)), g.argmin(2), f.var(1), f.std(1, unbiased=False, keepdim=True)),
        *(f.norm(dim=1), g.norm(1, 1), f.norm(math.inf, 1), f.logsumexp(1), f.view(-1, 2, 3, 2).sum((1, 3))),
        (g @ g.mT).flatten(1),
        functional.scaled_dot_product_attention(g, g, g),
        *(*torch.var_mean(g, 1), g.cumsum(1), g.gather(1, g.argmin(1, True)), f.gather(1, (f[:, :2] > 0).long() * 7)),
        functional.cosine_similarity(f, f.flip(1)),
    ],
    "normalizations": lambda f: [
        *(f.softmax(1), f.log_softmax(-1), f.view(-1, 3, 4).softmax(1).flatten(1)),
        *(functional.normalize(f), functional.normalize(f, 1.0)),
    ],
    "all_rows": lambda f: [f - f.mean(0), f / f.abs().amax(0, True), f - f.min(), f * f.std(0), f.softmax(0)],
    "all_rows_of_integers": lambda f: [(i := (f * 20).int()) - i.amin(0), i - i.long().max(), i - i.sum(0)],
}


@pytest.mark.parametrize("name", ROW_PROGRAMS)
def test_operations_on_features(device, tmp_path, name):
    assert_model_compiles(Model(lambda y: ROW_PROGRAMS[name](y.features)), device, tmp_path)


def test_layers_on_features(device, tmp_path):
    def apply_layers(y, layer_norm, rms_norm, group_norm, linear, pointwise):
        f = y.features
        grouped = linear(f.view(-1, 3, 4)).flatten(1)
        return layer_norm(f), rms_norm(f), group_norm(f), grouped, pointwise(f.T[None])[0].T

    layers = nn.LayerNorm(12), nn.RMSNorm(12), nn.GroupNorm(3, 12), nn.Linear(4, 5), nn.Conv1d(12, 5, 1)
    assert_model_compiles(Model(apply_layers, *layers), device, tmp_path)


def test_convolutions_along_channels(device, tmp_path):
    def apply_layers(y, gate, strided):
        weights = gate(sp.SparseGlobalAvgPool()(y).unsqueeze(1)).squeeze(1)
        return y.features * weights[y.indices[:, 0]], strided(y.features.view(-1, 2, 6))

    layers = nn.Conv1d(1, 1, 5, padding=2, bias=False), nn.Conv1d(2, 4, 2, 2, 1, 3, groups=2)
    assert_model_compiles(Model(apply_layers, *layers), device, tmp_path)


MAP_LAYERS = {
    "convolutions": lambda: [
        nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(24, 8, 3, 2, bias=False), nn.BatchNorm2d(8), nn.ReLU(True)),
        nn.Conv2d(24, 6, (3, 2), (1, 2), (2, 0), (2, 1), groups=3),
        nn.Conv2d(24, 24, 3, padding="same", groups=24, padding_mode="reflect"),
        nn.ConvTranspose2d(24, 6, 3, 2, 1, 1, groups=2),
        nn.Sequential(nn.ConvTranspose2d(24, 5, 2, 2), nn.GELU(), nn.Dropout2d(), nn.Conv2d(5, 3, 1)),
    ],
    "pools": lambda: [
        *(nn.MaxPool2d(3, 1, 1), nn.MaxPool2d(4, 3, ceil_mode=True), nn.AvgPool2d(2)),
        *(nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.AdaptiveAvgPool2d((2, 3)), nn.AdaptiveMaxPool2d(4)),
        nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(24, 3)),
    ],
    "resizes": lambda: [
        *(nn.Upsample(scale_factor=2), nn.Upsample((7, 5), mode="nearest-exact")),
        *(nn.Upsample(scale_factor=(1.6, 2.2), mode="bilinear"), nn.UpsamplingBilinear2d((9, 11))),
        *(nn.ConstantPad2d((1, 0, -1, 2), 0.5), nn.ReplicationPad2d((0, 2, 1, 0))),
    ],
    "rearrangements": lambda: [
        *(nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.CircularPad2d((2, 1, 0, 3))),
        nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(24 * 12, 5)),
    ],
    "normalizations": lambda: [nn.GroupNorm(4, 24), nn.InstanceNorm2d(24, affine=True), nn.Softmax2d(), nn.PReLU(24)],
}


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("name", MAP_LAYERS)
def test_layers_on_maps(device, tmp_path, name, is_transposed):
    def apply_layers(y, *layers):
        bev = y.dense().flatten(1, 2)
        return [layer(bev.mT if is_transposed else bev) for layer in layers]

    assert_model_compiles(Model(apply_layers, *MAP_LAYERS[name]()), device, tmp_path)


def test_operations_on_maps(device, tmp_path):
    def apply_operations(y, conv, gate, norm, linear):
        dense = y.dense()
        bev = dense.relu().flatten(1, 2)
        residual = conv(bev)
        residual += bev
        pooled = gate(functional.adaptive_avg_pool2d(residual, 1))
        boxes = residual.permute(0, 2, 3, 1).contiguous().view(len(bev), -1, 4)
        boxes[..., 3] = boxes[..., :3].exp().sum(-1)
        return [
            *(residual * pooled.sigmoid(), boxes, torch.cat([bev, pooled.expand_as(bev)], 1)),
            linear(norm(residual.permute(0, 2, 3, 1))).permute(0, 3, 1, 2),
            boxes * torch.linspace(0, 1, 288 * 4, device=device).view(1, 288, 4).repeat(len(bev), 1, 1),
            *(residual + torch.arange(8, device=device), bev * torch.arange(24, device=device)[:, None, None]),
            *(dense.amax(2), dense[:, :, 1], dense.mean((2, 3, 4)), dense * 2, residual.argmax(1)),
            *(residual.roll((2, 1, -3), (1, 2, 3)), torch.cat([bev, residual[..., :3]], 3)),
            *(residual[:, :5, 1:, :-2], residual.flatten(2).softmax(2), residual.flatten(2).transpose(1, 2)),
            conv(y.dense(False).permute(0, 1, 4, 2, 3).flatten(1, 2)),
            residual.view(-1, 24, 3, 2, 8).permute(0, 3, 1, 2, 4).double(),
        ]

    layers = nn.Conv2d(24, 24, 3, padding=1), nn.Conv2d(24, 24, 1), nn.LayerNorm(24), nn.Linear(24, 5)
    assert_model_compiles(Model(apply_operations, *layers), device, tmp_path)


def test_global_pooling_and_its_broadcast(device, tmp_path):
    def pool_samples(y, linear):
        f, batch = y.features, y.indices[:, 0].long()
        mean, total = sp.SparseGlobalAvgPool()(y), f.new_zeros(y.batch_size, 12)
        total.index_add_(0, batch, f)
        counts, index = torch.bincount(batch, minlength=y.batch_size), batch[:, None].expand_as(f)
        return [
            *(f * linear(mean).sigmoid()[batch], sp.SparseGlobalMaxPool()(y), total / counts[:, None], counts),
            torch.full_like(total, 0.3).scatter_reduce(0, index, f, "amin").gather(0, index),
            torch.zeros_like(total).scatter_reduce(0, index, f, "mean", include_self=False).index_select(0, batch),
            y.dense() + mean[:, :, None, None, None],
        ]

    assert_model_compiles(Model(pool_samples, nn.Linear(12, 12)), device, tmp_path)


def test_a_loop_over_the_samples(device):
    def pool_in_loop(y):
        means = torch.stack([y.features[y.indices[:, 0] == index].mean(0) for index in range(y.batch_size)])
        return means, y.features - means[y.indices[:, 0]]

    model = Model(pool_in_loop).to(device)
    compiled = sp.compile(model, make_random_input(device, SHAPE, batch=1))
    for x in (make_random_input(device, SHAPE, batch=batch) for batch in (1, 3)):
        with torch.no_grad():
            assert_results_match(compiled(x), model(x))


def test_a_batch_size_from_the_largest_batch_index(device):
    def sum_samples(y):
        batch = y.indices[:, 0].long()
        sums = y.features.new_zeros(int(batch[:, None].expand(-1, 12).max()) + 1, 12).index_add(0, batch, y.features)
        return sums, (y.indices[:, 0].max() + 1).item()

    model, x = Model(sum_samples).to(device), make_random_input(device, SHAPE, batch=2)
    compiled = sp.compile(model, x)
    # The last sample of the second frame is empty.
    for frame in (x, sp.SparseConvTensor(x.features, x.indices, SHAPE, 3)):
        with torch.no_grad():
            assert_results_match(compiled(frame), model(frame))


def test_tables_maps_and_masks_are_indexed_by_rows(device, tmp_path):
    def look_up(y, embedding, conv, norm):
        batch, depth, height, width = y.indices.long().unbind(1)
        bev, kept = conv(norm(y.dense()).flatten(1, 2)), torch.where(y.features[:, 0] > 0)[0]
        pruned = sp.SparseConvTensor(y.features[kept], y.indices[kept], y.spatial_shape, y.batch_size)
        return (
            embedding(width),
            embedding.weight[:, 0][depth - 2],
            bev[batch, :, height - 1, width],
            bev[..., 1::3],
            pruned,
        )

    layers = nn.Conv2d(24, 5, 3, padding=1), nn.BatchNorm3d(12)
    assert_model_compiles(Model(look_up, nn.Embedding(8, 5), *layers), device, tmp_path)
    x = make_random_input(device, SHAPE)
    with pytest.raises(RuntimeError, match="indices: expected a value in"):
        sp.compile(Model(look_up, nn.Embedding(7, 5), *layers).to(device), x)(x)


def merge_scales(y, down, bev_conv):
    """Moves a coarser scale to the grid of `y`, drops the height, and sums the rows of each cell."""
    coarse = down(y)
    coarse.indices[:, 1:] *= 2
    features, indices = torch.cat([y.features, coarse.features]), torch.cat([y.indices, coarse.indices])
    cells, inverse, counts = torch.unique(indices[:, [0, 2, 3]], dim=0, return_inverse=True, return_counts=True)
    sums = features.new_zeros((cells.shape[0], 12)).index_add_(0, inverse, features)
    bev = bev_conv(sp.SparseConvTensor(sums, cells, y.spatial_shape[1:], y.batch_size))
    return bev, bev.dense(), coarse, counts, features - sums[inverse]


def shift_sites(y, down, _):
    moved = sp.SparseConvTensor(y.features, y.indices + y.indices.new_tensor([0, 1, 0, 2]), [3, 6, 10], y.batch_size)
    centers = (y.indices[:, [3, 2, 1]].float() + 0.5) * torch.tensor([0.1, 0.2, 0.4], device=y.indices.device)
    return down(moved), moved.replace_feature(torch.cat([moved.features, centers], 1)), y.indices[:, 1:].long()


def pool_cells(y, *_):
    coarse_indices = torch.cat([y.indices[:, :1], y.indices[:, 1:] // 2], 1)
    cells, inverse = coarse_indices.unique(dim=0, return_inverse=True)
    maxima = y.features.new_zeros(len(cells), 12)
    return maxima.scatter_reduce_(0, inverse[:, None].expand(-1, 12), y.features, "amax", include_self=False)[inverse]


@pytest.mark.parametrize("function", [merge_scales, shift_sites, pool_cells])
def test_computed_coordinates(device, tmp_path, function):
    assert_model_compiles(Model(function, sp.SparseConv3d(12, 12, 3, 2, 1), sp.SubMConv2d(12, 5, 3)), device, tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_selects_each_dtype(device, tmp_path, dtype):
    def apply_layers(y, norm, linear, conv):
        f = linear(norm(y.features.float()))
        with torch.autocast(device, enabled=False):
            full = linear(f.float())
        return f, full, f + full, f.softmax(1), f.exp(), f * 1e-3, conv(y.dense().flatten(1, 2))

    model = Model(apply_layers, nn.LayerNorm(12), nn.Linear(12, 12), nn.Conv2d(24, 5, 3))
    with torch.autocast(device, dtype):
        assert_model_compiles(model, device, tmp_path, 4 * torch.finfo(dtype).eps)
