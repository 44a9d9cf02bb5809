"""The results, gradients and running statistics of compiled operations equal those of eager ones."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import sparsevox.pytorch as sp
from sparsevox.pytorch import functional as sparse_functional
from training_support import Program, assert_steps_match, compile_with_reference, make_frame, make_parameter


def to_map(x):
    return x.dense().flatten(1, 2)


def run_under_no_grad(function, *arguments):
    with torch.no_grad():
        return function(*arguments)


def assign_channels(m, x):
    features = x.features.clone()
    features[:, 1:3] = m.vector[:2]
    features[:, 0] *= x.features[:, 4].detach()
    return features


def quantize(features):
    """Returns few distinct values, including zero, with the gradient of the identity."""
    return (features * 2).round().detach() + (features - features.detach())


def scatter_ties(m, x, reduce):
    source, index = quantize(x.features), x.indices[:, 0].long()
    zeros, results = source.new_zeros(x.batch_size, 5), []
    maxima = quantize(sp.SparseGlobalMaxPool()(x))
    for target in (zeros, maxima, -maxima, torch.full_like(zeros, -torch.inf), maxima * 0 + m.vector):
        for include_self in (False, True):
            results.append(target.index_reduce(0, index, source.clamp(min=-9), reduce, include_self=include_self))
    expanded = index[:, None].expand_as(source)
    return [each.nan_to_num(0, 0, 0) for each in results], zeros.scatter_reduce(
        0, expanded, source * (source < 0), reduce, include_self=False
    )


def scatter_ties_into_sites(_, x):
    distinct, index = torch.unique(
        x.indices // torch.tensor([1, 2, 2, 2], device=x.indices.device), dim=0, return_inverse=True
    )
    source = quantize(x.features)
    return source.new_zeros(distinct.shape[0], 5).index_reduce(0, index, source, "amax", include_self=False)


def reduce_ties(_, x):
    y = quantize(x.features)
    pooled = [pool(x.replace_feature(y)) for pool in (sp.SparseMaxPool3d(2, 2), sp.SparseGlobalMaxPool())]
    elementwise = y.maximum(y.flip(1)), y.minimum(y.flip(1)), y.abs(), y.clamp(y.flip(1)), functional.leaky_relu(y)
    dense = to_map(x.replace_feature(y))
    maps = functional.max_pool2d(dense, 3, 2, 1), functional.adaptive_max_pool2d(dense, 2), dense.amax((2, 3))
    return pooled, elementwise, maps, y.amax(0), y.amin(), y.max(), y.min(1).values, y.norm(torch.inf, 1)


def make_members():
    norm, dense_norm = nn.BatchNorm1d(5), nn.BatchNorm2d(20, momentum=None)
    for parameter in (*norm.parameters(), *dense_norm.parameters()):
        nn.init.uniform_(parameter, 0.5, 1)
    return {
        "vector": make_parameter(5),
        "scalar": make_parameter(),
        "matrix": make_parameter(5, 5),
        "positions": make_parameter(1, 20, 6, 5),
        "linear": nn.Linear(5, 5),
        "conv": sp.SubMConv3d(5, 5, 3, indice_key="stem"),
        "down": sp.SparseConv3d(5, 5, 2, 2, indice_key="down"),
        "up": sp.SparseInverseConv3d(5, 5, 2, "down"),
        "norm": norm,
        "plain_norm": nn.BatchNorm1d(5, affine=False, track_running_stats=False),
        "dense_norm": dense_norm,
        "layer_norm": nn.LayerNorm(5),
        "conv2d": nn.Conv2d(20, 20, 3, padding=1),
        "transposed": nn.ConvTranspose2d(20, 4, 2, 2),
        "embedding": nn.Embedding(6, 5, padding_idx=1),
        "prelu": nn.PReLU(5),
    }


CASES = {
    "derived vectors": lambda m, x: x.features * (m.vector * 2) + m.vector.exp().flip(0) * m.scalar,
    "derived weights": lambda m, x: functional.linear(x.features @ m.matrix.t(), m.linear.weight.tanh(), m.vector),
    "tied weights": lambda m, x: m.conv(m.conv(x)).features @ m.linear.weight + m.linear(x.features),
    "parameter views": lambda m, x: x.features[:, :4].unflatten(1, (2, 2)) * m.vector[1:3] / m.scalar,
    "expanded parameter": lambda m, x: torch.cat([x.features, m.vector.expand(x.features.shape[0], 5)[:, 1:]], 1),
    "requires_grad": lambda m, x: x.features * (1 + m.vector.requires_grad + 2 * x.features.detach().requires_grad),
    "parameter results": lambda m, x: (x, m.vector, m.matrix.abs().sum()),
    "detached parameters": lambda m, x: x.features * m.vector.detach() + m.vector.data * m.scalar,
    "detach": lambda m, x: x.features + (x.features.round() - x.features).detach() * m.linear(x.features.data),
    "no_grad": lambda m, x: run_under_no_grad(lambda: m.norm(m.conv(x).features)) * m.conv(x).features,
    "view under no_grad": lambda m, x: run_under_no_grad(lambda: x.features[:, :1].clone()) * x.features,
    "checkpoint": lambda m, x: checkpoint(m.linear, x.features, use_reentrant=False),
    "assignment": assign_channels,
    "norm called twice": lambda m, x: m.norm(x.features) * m.norm(x.features) + m.plain_norm(x.features),
    "unused norm": lambda m, x: (m.norm(m.conv(x).features), x)[1],
    "residual": lambda m, x: (m.norm(m.conv(x).features) + x.features).relu_(),
    "layer norm": lambda m, x: functional.gelu(m.layer_norm(x.features)).softmax(1),
    "bounds": lambda m, x: (
        (y := x.features - x.features.detach()).clamp(0, 1) + functional.relu6(y) + y.clamp_max(0) + m.prelu(y)
    ),
    "equal maxima": lambda m, x: (y := x.features - x.features.detach()).max(1).values + y.amax(1) + y.min(),
    "scatter maximum ties": partial(scatter_ties, reduce="amax"),
    "scatter minimum ties": partial(scatter_ties, reduce="amin"),
    "scatter ties into sites": scatter_ties_into_sites,
    "other ties": reduce_ties,
    "global map pooling": lambda m, x: (functional.adaptive_max_pool2d(y := m.conv2d(to_map(x)), 1), y.amin((2, 3))),
    "norm of zero": lambda m, x: (y := x.features - x.features.detach()).norm(dim=1) + y.std(1),
    "large softplus": lambda m, x: functional.softplus(x.features * 1000, 3) + functional.selu(x.features * 1000),
    "embedding": lambda m, x: x.features * m.embedding(x.indices[:, 2]),
    "strided": lambda m, x: (y := m.down(x), m.up(y)),
    "pooling": lambda m, x: (sp.SparseMaxPool3d(2, 2)(x), sp.SparseAvgPool3d(2, 2)(x), sp.SparseGlobalMaxPool()(x)),
    "pruning": lambda m, x: m.down(sparse_functional.prune(x, x.features[:, 0] > 0)),
    "union": lambda m, x: sparse_functional.sparse_add(sparse_functional.prune(x, x.features[:, 0] > 0), m.conv(x)),
    "reductions": lambda m, x: x.features - x.features.mean(0),
    "dense result": lambda m, x: x.dense(),
    "dense layers": lambda m, x: m.transposed(m.dense_norm(m.conv2d(to_map(x))).relu()),
    "dense resampling": lambda m, x: functional.interpolate(
        functional.max_pool2d(m.conv2d(to_map(x)), 2), scale_factor=2, mode="bilinear"
    ),
    "position embedding": lambda m, x: m.conv2d(to_map(x)) * m.positions,
}


@pytest.mark.parametrize("name", CASES)
def test_operation_matches_eager(device, name):
    modules = compile_with_reference(
        Program(CASES[name], **make_members()), device, make_frame(device, 30, requires_grad=True)
    )
    for rows in (60, 90):
        assert_steps_match(*modules, make_frame(device, rows, requires_grad=True))
        with torch.no_grad():
            for parameter in (each for module in modules for each in module.parameters()):
                parameter.mul_(0.9)
    assert len(modules[0]._cache) == 1


@pytest.mark.parametrize("step", [1, -1])
def test_recomputed_concatenation_of_a_block_and_its_input(device, step):
    def merge_block(m, x):
        skip = m.norms[0](x.features).relu()
        block = (m.norms[1](m.block(x.replace_feature(skip)).features) + skip).relu()
        return m.merge(x.replace_feature(torch.cat([skip, block][::step], 1)))

    # The parameters are larger than the activations, so the forward pass keeps as little as it can.
    layers = {"block": sp.SubMConv3d(5, 5, 3), "merge": sp.SubMConv3d(10, 64, 3)}
    model = Program(merge_block, norms=nn.ModuleList(nn.BatchNorm1d(5) for _ in range(2)), **layers)
    assert_steps_match(*compile_with_reference(model, device), make_frame(device))


def run_random_blocks(seed, m, x):
    """Applies norms, convolutions, residuals and concatenations to random earlier values."""
    rng, values = random.Random(seed), [x.features]
    for norm, conv, merge in zip(m.norms, m.convs, m.merges, strict=True):
        a, b, c = (rng.choice(values[-3:]) for _ in range(3))
        layer, y = rng.choice([(None, a), (conv, a), (merge, torch.cat([a, b], 1))])
        y = y if layer is None else layer(x.replace_feature(y)).features
        y = norm(y) + c if rng.random() < 0.5 else norm(y)
        values.append(rng.choice([torch.relu, torch.relu, functional.silu, torch.clone])(y))
    return m.head(x.replace_feature(torch.cat(rng.sample(values[-4:], 3), 1)))


@pytest.mark.parametrize("seed", range(8))
def test_random_blocks_match_eager(device, seed):
    members = {
        "norms": nn.ModuleList(nn.BatchNorm1d(5) for _ in range(6)),
        "convs": nn.ModuleList(sp.SubMConv3d(5, 5, 3) for _ in range(6)),
        "merges": nn.ModuleList(sp.SubMConv3d(10, 5, 3) for _ in range(6)),
        "head": sp.SubMConv3d(15, 32 if seed % 2 else 1, 3),
    }
    model = Program(partial(run_random_blocks, seed), **members)
    assert_steps_match(*compile_with_reference(model, device), make_frame(device))


def test_gradients_of_several_inputs(device):
    def compute_result(m, x, site_values, mask, point_values, point_sites):
        return (x.features * site_values[:, None] * mask[:, None])[point_sites] * point_values, site_values

    x, options = make_frame(device), {"device": device, "dtype": torch.float64, "requires_grad": True}
    sites = torch.randint(60, (70,), device=device)
    arguments = x, torch.randn(60, **options), x.features[:, 0] > 0, torch.randn(70, 5, **options), sites
    assert_steps_match(*compile_with_reference(Program(compute_result), device, *arguments), *arguments)


def test_derived_indices_and_changing_grid(device):
    class Segmenter(Program):
        def forward(self, features, points):
            xyz = (points / self.voxel_size).long()
            indices = functional.pad(xyz, (1, 0)).int()
            return super().forward(sp.SparseConvTensor(features, indices, (xyz.amax(0) + 1).tolist(), 1))

    model, x = Segmenter(lambda _, x: x), make_frame(device, batch=1, requires_grad=True)
    model.register_buffer("voxel_size", torch.full((3,), 0.5))
    modules = compile_with_reference(model, device, x.features, points := x.indices[:, 1:].double())
    for offset, trace_count in ((0, 1), (7, 1), (7, 2)):
        for module in (model, modules[1]):
            module.voxel_size.fill_(0.5 / trace_count)
        assert_steps_match(*modules, x.features, points + offset)
        assert len(modules[0]._cache) == trace_count


def test_gradient_of_scalar_argument_is_rejected():
    model, x, scale = Program(lambda _, x, scale: x.features * scale), make_frame("cpu"), torch.tensor(2.0)
    compiled, _ = compile_with_reference(model, "cpu", x, scale)
    with pytest.raises(NotImplementedError, match="gradient of the argument 'argument_1'"):
        compiled(x, scale.requires_grad_())


def test_reparametrized_weights(device):
    def make_model():
        torch.manual_seed(0)
        model = Program(lambda m, x: m.linear(x.features), linear=nn.Linear(5, 5)).to(device, torch.float64)
        parametrizations.weight_norm(model.linear)
        prune.l1_unstructured(model.stem, "weight", 0.5)
        return model

    assert_steps_match(sp.compile(make_model(), make_frame(device)), make_model(), make_frame(device))


def test_changed_buffers_are_followed(device):
    def compute_result(m, x):
        return x.features[:, m.order] * m.offset.sum().item() + m.offset

    model = Program(compute_result, order=torch.arange(5, device=device))
    model.register_buffer("offset", torch.randn(5))
    modules = compile_with_reference(model, device)
    for change in (lambda m: m.order.copy_(m.order.flip(0)), lambda m: m.offset.data.add_(1)):
        assert_steps_match(*modules, make_frame(device))
        for module in (model, modules[1]):
            change(module)
    assert_steps_match(*modules, make_frame(device))


# Each takes the model, the sparse tensor and two `[rows, 5]` tensors, and returns another.
STEPS = [
    lambda m, x, a, b: m.conv(x.replace_feature(a)).features,
    lambda m, x, a, b: m.up(m.down(x.replace_feature(a))).features,
    lambda m, x, a, b: m.linear(a),
    lambda m, x, a, b: a @ m.matrix,
    lambda m, x, a, b: m.norm(a),
    lambda m, x, a, b: (m.norm(a) + b).relu(),
    lambda m, x, a, b: m.layer_norm(a),
    lambda m, x, a, b: a + b,
    lambda m, x, a, b: a * b.sigmoid(),
    lambda m, x, a, b: a * m.vector - m.scalar,
    lambda m, x, a, b: torch.where(a > 0, a, b),
    lambda m, x, a, b: torch.cat([a[:, 3:], b[:, :3]], 1),
    lambda m, x, a, b: a[:, [0, 0, 2, 4, 1]],
    lambda m, x, a, b: functional.silu(a),
    lambda m, x, a, b: a.log_softmax(1),
    lambda m, x, a, b: a * b.sum(1, keepdim=True).tanh(),
    lambda m, x, a, b: a - b.mean(0),
    lambda m, x, a, b: a.detach(),
    lambda m, x, a, b: a.clone().add_(b),
    lambda m, x, a, b: run_under_no_grad(m.linear, a),
    lambda m, x, a, b: run_under_no_grad(torch.Tensor.mul_, a.clone(), 2),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_program_matches_eager_or_is_rejected(device, seed):
    generator = random.Random(seed)
    program = [(generator.choice(STEPS), generator.randint(0, index)) for index in range(7)]
    result_index = generator.randint(0, len(program))

    def run_program(m, x):
        values = [x.features]
        for step, operand_index in program:
            values.append(step(m, x, values[-1], values[operand_index]))
        return values[-1], values[result_index]

    model = Program(run_program, **make_members())
    for parameter in model.parameters():
        parameter.requires_grad_(generator.random() < 0.8)
    model.norm.train(generator.random() < 0.7)
    x = make_frame(device, requires_grad=generator.random() < 0.5)
    try:
        modules = compile_with_reference(model, device, x)
    except NotImplementedError as error:
        assert "under `no_grad`" in str(error)
    else:
        assert_steps_match(*modules, x)
