"""sparsevox.pytorch.compile against the eager model."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import sparsevox.pytorch as sp
from compile_support import assert_results_match
from sparsevox.dropin.cumm.tensorview.gemm import Activation
from sparsevox.pytorch.functional import merge_duplicates, prune, sparse_add, sparse_cat, sparse_mul
from sparsevox.pytorch.spatial import RemoveDuplicate
from support import clone_without_cache, make_network, make_random_input

SHAPE = (17, 30, 32)
Pair = namedtuple("Pair", "first second")


class Model(nn.Module):
    """Layers that `forward` may use in any way."""

    def __init__(self, forward):
        super().__init__()
        self.body = make_network()
        self.subm, self.norm, self.linear = sp.SubMConv3d(3, 3, 3), make_network()[1][1], nn.Linear(3, 5)
        self.down = sp.SparseConv3d(3, 3, 3, 2, 1, record_voxel_count=True)
        self.up, self.pool = sp.SparseConvTranspose3d(3, 3, 2, 2), sp.SparseMaxPool3d(3, 2, 1)
        self.grouped = sp.SparseSequential(
            sp.SubMConv3d(3, 3, 3, groups=3), nn.ReLU(), sp.SparseConv3d(3, 6, 2, 2, groups=3)
        )
        self.run = forward

    def forward(self, *arguments):
        return self.run(self, *arguments)


def run_residual(m, x):
    y = m.subm(x)
    features = m.norm(y.features)
    features += x.features
    functional.relu(features, inplace=True)
    return y.replace_feature(features)


def run_arithmetic(m, x):
    y = m.subm(x).features
    kept = y.clone()
    y.mul_(m.norm.weight).sub_(0.5).sigmoid_()
    mixed = torch.cat([1 - y / 3, -kept, torch.add(x.features, y, alpha=2)], dim=-1)
    return functional.dropout(functional.leaky_relu(mixed, 0.1), training=False).contiguous(), kept @ m.linear.weight.T


def run_rebuilt(m, x):
    coarse = m.down(x)
    if coarse.features.shape[0] > 0:
        assert coarse.features.shape[0] == coarse.indices.shape[0]
    rebuilt = sp.SparseConvTensor(coarse.features, coarse.indices, coarse.spatial_shape, coarse.batch_size)
    return sp.AddTable()([m.subm(rebuilt), m.pool(x)]), coarse.indices


def run_activated(m, x):
    m.subm.act_type = Activation.Sigmoid
    return sp.JoinTable()([m.subm(x, add_input=x), x])


def run_generative(m, x):
    """Upsamples, prunes by a score, and returns to the input's sites through an inverse layer."""
    upsampled = m.up(m.pool(x))
    keep = (m.linear(upsampled.features)[:, 1:2].sigmoid() > 0.5).squeeze()
    kept = m.subm(prune(upsampled, keep)) + prune(upsampled, keep)
    coarse = m.body[1](m.body[0](x))
    pruned = prune(coarse, ~(coarse.features[:, 0] <= 0.4) | (coarse.features[:, -1] > coarse.features[:, 1]))
    return kept, kept.dense(), keep, m.body[3](m.body[2](pruned)), pruned.indices


def run_selected(m, x):
    mask = (x.features[:, 0] >= 0) & (x.features[..., 2] < 1)
    first = sp.SparseConvTensor(x.features[mask], x.indices[mask, :], x.spatial_shape, x.batch_size)
    gated = first.replace_feature(first.features * (first.features[:, 1] > 0)[:, None].float())
    return m.subm(gated), m.down(x.select_by_index(~mask)), prune(x, x.features[:, 0] > 99), x.indices[mask]


def run_set_operations(m, x):
    a, b = prune(x, x.features[:, 0] > 0), prune(m.subm(x), x.features[:, 1] > 0)
    gate = b.replace_feature(b.features[:, :1])
    merged = [merge_duplicates(each, reduce) for each in (x, a) for reduce in ("sum", "mean", "max")]
    return m.subm(sparse_add(a, b, a)), sparse_cat(a, gate), sparse_mul(a, b), sparse_mul(gate, x), merged


def run_onto(m, x):
    a, coarse = prune(x, x.features[:, 0] > 0), m.body[1](m.body[0](x))
    union = sp.tables.AddTableMisaligned()([coarse, m.pool(a)])
    return (
        m.subm(a, onto=x),
        m.subm(a, onto=a),
        m.subm(a, onto=a.indices),
        m.down(x, onto=m.pool(a).indices),
        m.body[3][0](m.body[2](coarse), onto=a),
        m.body[3](m.body[2](union)),
    )


PROGRAMS = {
    "generative": run_generative,
    "selected": run_selected,
    "set_operations": run_set_operations,
    "onto": run_onto,
    "sequential": lambda m, x: m.body(x),
    "residual": run_residual,
    "arithmetic": run_arithmetic,
    "rebuilt": run_rebuilt,
    "activated": run_activated,
    "grouped": lambda m, x: m.grouped(x),
    "head": lambda m, x: m.linear(m.subm(x).features),
    "transposed": lambda m, x: m.up(m.pool(x)),
    "dense": lambda m, x: Pair(m.down(x).dense().flatten(1, 2), {"last": [m.subm(x).dense(False), x.features, 7]}),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_matches_eager_on_frames_of_any_size(device, name):
    model = Model(PROGRAMS[name]).to(device).eval()
    compiled = sp.compile(model, make_random_input(device, SHAPE, 200))
    frames = [make_random_input(device, SHAPE, rows) for rows in (200, 0, 10, 10_000, 200)]
    frames += [
        make_random_input(device, SHAPE, 300, duplicates=20),
        make_random_input(device, SHAPE, batch=3),
        make_random_input(device, (9, 9, 40)),
    ]
    results = [compiled(x) for x in frames]
    with torch.no_grad():
        for x, result in zip(frames, results, strict=True):
            assert_results_match(result, model(clone_without_cache(x)))
    assert model.down.record_voxel_count


def test_mask_arguments_are_extra_channels_of_the_engine(device):
    model = Model(lambda m, x, keep, extras: m.subm(prune(x, keep & extras["near"][:, 0]))).to(device).eval()

    def make_frame(rows):
        x = make_random_input(device, SHAPE, rows)
        return x, torch.rand(rows, device=device) < 0.7, {"near": torch.rand(rows, 1, device=device) < 0.7}

    compiled = sp.compile(model, *make_frame(100))
    for x, keep, extras in (make_frame(50), make_frame(0), make_frame(3000)):
        with torch.no_grad():
            assert_results_match(compiled(x, keep, extras), expected := model(x, keep, extras))
    engine_output = compiled.engine(torch.column_stack([x.features, extras["near"], keep]), x.indices, 2)["output"]
    assert_results_match(engine_output.features, expected.features)
    with pytest.raises(ValueError, match=r"argument_1: expected 3000 rows.*2999"):
        compiled(x, keep[1:], extras)


def test_flagged_rows_serve_as_target_coordinates(device):
    model = Model(lambda m, x, is_target: m.subm(prune(x, ~is_target), onto=prune(x, is_target))).to(device).eval()
    x, target = make_random_input(device), make_random_input(device, rows=60, duplicates=6)
    rows = [torch.cat(pair) for pair in [(x.features, target.features), (x.indices, target.indices)]]
    arguments = sp.SparseConvTensor(*rows, x.spatial_shape, 2), torch.arange(216, device=device) >= 150
    with torch.no_grad():
        assert_results_match(sp.compile(model, *arguments)(*arguments), model.subm(x, onto=target))


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float, torch.double])
def test_comparisons_are_exact(device, dtype):
    def compare(m, x):
        first = x.features[:, 0]
        return m.pool(x), first > 0.1, first >= 0.1, first < 0.1, first <= 0.1, ~(first > 0), first >= 0

    x = make_random_input(device, rows=9, dtype=dtype)
    x.features[:, 0] = torch.tensor([0.1, 0.1, 0.1, 0, -0.0, torch.nan, torch.inf, -torch.inf, 1], dtype=torch.double)
    x.features[:2, 0] = x.features[:2, 0].cpu().nextafter(torch.tensor([0, 1], dtype=dtype))
    model = Model(compare).eval()
    assert_results_match(sp.compile(model, x)(x)[1:], model(x)[1:])


def run_backbone(m, batch):
    x = sp.SparseConvTensor(batch["voxel_features"], batch["voxel_coords"].int(), np.array(SHAPE), batch["batch_size"])
    fine = m.subm(x)
    out = m.down(fine)
    batch.update({"encoded": out, "stride": 2, "scales": {"fine": fine}})
    n, c, d, h, w = (dense := out.dense()).shape
    batch["spatial_features"] = dense.view(n, c * d, h, w)
    if not batch.get("keep"):
        del batch["voxel_coords"]
    return batch


def test_a_backbone_takes_and_returns_a_dict(device):
    def make_frame(rows, batch, **extras):
        x = make_random_input(device, SHAPE, rows, batch)
        others = {"frame_id": np.array([str(rows)]), "calibration": object(), "boxes": torch.rand(rows, 7), **extras}
        return {"voxel_features": x.features, "voxel_coords": x.indices.float(), "batch_size": batch, **others}

    model, example = Model(run_backbone).to(device).eval(), make_frame(100, 1)
    with torch.inference_mode():
        compiled = sp.compile(model, example)
    detector, engine = nn.Sequential(compiled).train(), compiled.engine
    assert "encoded" not in example and engine.outputs == ["encoded", "scales.fine", "spatial_features"]
    for batch in (make_frame(500, 1), make_frame(40, 2), make_frame(40, 2, keep=True)):
        with torch.no_grad():
            expected = model(dict(batch))
        assert detector(batch) is batch and compiled.engine is engine
        assert_results_match(batch, expected)


def test_several_arguments_and_a_copy_of_the_weights(device):
    model = Model(lambda m, features, indices, batch: m.body(sp.SparseConvTensor(features, indices, SHAPE, batch)))
    x = make_random_input(device, SHAPE)
    compiled = sp.compile(model.to(device).eval(), x.features.requires_grad_(), x.indices, 2)
    with torch.no_grad():
        expected = model(x.features, x.indices, 3)
        for parameter in model.parameters():
            parameter.zero_()
    assert_results_match(compiled(x.features, x.indices, 3), expected)
    assert not compiled(x.features, x.indices, 2).features.requires_grad


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.half, 4e-3), (torch.bfloat16, 3e-2), (torch.double, 1e-12)])
def test_dtypes_and_autocast(device, dtype, tolerance):
    model, x = make_network().to(device).eval(), make_random_input(device, SHAPE, 2000)
    with torch.no_grad():
        if dtype != torch.double:
            with torch.autocast(device, dtype):
                compiled = sp.compile(model, x)
                assert compiled.engine.dtype in str(dtype)
                assert_results_match(compiled(x), model(clone_without_cache(x)), tolerance)
        model, x = model.to(dtype), x.replace_feature(x.features.to(dtype))
        assert_results_match(sp.compile(model, x)(x), model(clone_without_cache(x)), tolerance)


CONSTANT_INDICES = torch.zeros(1, 4, dtype=torch.int32)
UNSUPPORTED_PROGRAMS = {
    "`cumsum`": lambda m, x: m.subm(x).features.cumsum(0),
    "`nonzero`": lambda m, x: m.subm(x).features[:, 0].nonzero(),
    "`item`": lambda m, x: m.subm(x).features * x.features.max().item(),
    "`numpy`": lambda m, x: m.subm(x).features.numpy(),
    "`tolist`": lambda m, x: x.indices.tolist(),
    "`__int__`": lambda m, x: m.subm(x).features * int(m.down(x).indices.max()),
    "`__bool__`": lambda m, x: m.subm(x) if m.subm(x).features.sum() > 0 else x,
    "`data_ptr`": lambda m, x: m.subm(x).features * x.features.data_ptr(),
    "`stride`": lambda m, x: m.subm(x).features * x.features.T.contiguous().stride(0),
    "`add` with `out`": lambda m, x: torch.add(y := m.subm(x).features, 1, out=y),
    "`arange`": lambda m, x: RemoveDuplicate()(m.subm(x)),
    r"along the axis of the rows.*`__getitem__`": lambda m, x: m.subm(x).features[1:],
    "splits the rows": lambda m, x: m.subm(x).dense().view(2, 3, 7, 4, 2, 9).relu(),
    "convolution over 3 axes": lambda m, x: functional.conv3d(m.subm(x).dense(), torch.ones(1, 3, 2, 2, 2)),
    "differs between rows or cells": lambda m, x: m.subm(x).dense() + torch.arange(2.0).view(2, 1, 1, 1, 1),
    "indices that do not come from the input": lambda m, x: m.subm(x, onto=CONSTANT_INDICES),
    "`div` with the number of rows": lambda m, x: m.subm(x).features / x.features.shape[0],
    "`div` with the number": lambda m, x: m.subm(x).features / len(x.features),
    "branch that depends": lambda m, x: m.subm(x) if x.features.size(0) < 1000 else x,
    "value or a branch": lambda m, x: [m.subm(x) for _ in range(len(x.features))],
    "`full` with the number": lambda m, x: m.subm(x).features + torch.full((3,), x.features.shape[0]),
    r"`add` of .*\[rows, 3\].*\[150, 3\]": lambda m, x: m.subm(x).features + torch.ones(150, 3),
    r"`add` of .*\[rows, 3\].*\[rows, 3\]": lambda m, x: m.down(x) + x,
    "different sites": lambda m, x: m.subm(x.replace_feature(m.down(x).features)),
    "different axes": lambda m, x: m.subm(x).features[:, :1] * x.features[:, 0],
    "statistics of the frame": lambda m, x: m.norm.train()(m.subm(x).features),
    "another batch size": lambda m, x: m.subm(sp.SparseConvTensor(m.subm(x).features, x.indices, (9, 9, 9), 3)),
    "the call has not created": lambda m, x: m.linear.bias[:3].add_(m.subm(x).features.sum(0)),
    "no sparse layer": lambda m, x: x.features.relu(),
}


@pytest.mark.parametrize("message", UNSUPPORTED_PROGRAMS)
def test_unsupported_operations_are_named(message):
    with pytest.raises(NotImplementedError, match=message):
        sp.compile(Model(UNSUPPORTED_PROGRAMS[message]).eval(), make_random_input("cpu"))


def test_invalid_arguments_are_named_and_the_next_call_works(device):
    model, x = make_network().to(device), make_random_input(device)
    with pytest.raises(ValueError, match=r"model.eval\(\)"):
        sp.Compiled(model, (x,), None)
    compiled = sp.compile(model.eval(), x)
    expected, invalid = compiled(x), clone_without_cache(x)
    invalid.indices[7, 3] = 9
    with pytest.raises(RuntimeError, match="9 in row 7"):
        compiled(invalid)
    with pytest.raises(RuntimeError, match=r"\[149, 4\]"):
        compiled(x.replace_feature(x.features[1:]))
    with pytest.raises(ValueError, match="features: expected 3 channels"):
        compiled(make_random_input(device, channels=4))
    assert torch.equal(compiled(x).features, expected.features)
    assert torch.equal(torch.compile(lambda x: compiled(x).features * 1, backend="eager")(x), expected.features)


def test_layers_may_precede_the_input_features_and_shape():
    class LateInputModel(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.conv = torch.nn.Linear(4, 5), sp.SparseConv3d(5, 6, 2, 2)

        def forward(self, features, indices, is_dropped):
            is_kept = ~is_dropped
            indices = indices[is_kept]
            return self.conv(sp.SparseConvTensor(self.linear(features)[is_kept], indices, [8, 8, 8], 1)).dense()

    rows, model = torch.arange(8), LateInputModel().eval()
    arguments = torch.randn(8, 4), (rows[:, None] * torch.tensor([0, 1, 1, 1])).int(), rows % 3 == 0
    torch.testing.assert_close(sp.compile(model, *arguments)(*arguments), model(*arguments))
