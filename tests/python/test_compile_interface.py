"""What a compiled module and its model file take and return: grids, derived indices, inputs, outputs and containers."""

import dataclasses
from collections import OrderedDict, UserDict, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import sparsevox
import sparsevox.pytorch as sp
from compile_support import assert_outputs_match, assert_results_match, save_and_load
from sparsevox.pytorch.utils import gather_features_by_pc_voxel_id
from support import make_network, make_random_input

SHAPE = (7, 8, 9)
GRIDS = [((5, 30, 6), 2), ((40, 4, 11), 2), ((3, 3, 50), 2)]
# The number of times that a model's `forward` has run, which includes traces.
CALLS = []


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.body, self.down, self.linear = make_network(), sp.SparseConv3d(3, 4, 3, 2, 1), nn.Linear(5, 3)
        self.function = function
        self.eval().requires_grad_(False)

    def forward(self, first, second=None, third=None, fourth=None):
        CALLS.append(None)
        return self.function(self, *(each for each in (first, second, third, fourth) if each is not None))


def run_without_tracing(compiled, *arguments):
    CALLS.clear()
    result = compiled(*arguments)
    assert not CALLS
    return result


def make_sorted_input(device, shape, batch):
    """Its rows are ordered by sample, and its last row is at the far corner of the grid."""
    x = make_random_input(device, shape, 60, batch)
    indices = x.indices[x.indices[:, 0].argsort()]
    indices[-1] = torch.tensor([batch, *shape]) - 1
    return sp.SparseConvTensor(x.features, indices, shape, batch)


def run_from_offsets(m, points):
    counts = torch.diff(points["offset"], prepend=torch.zeros(1, dtype=torch.long, device=points["offset"].device))
    batch = torch.arange(len(counts), device=counts.device).repeat_interleave(counts)
    indices = torch.cat([batch[:, None].int(), points["grid"].int()], 1)
    shape = (points["grid"].max(0).values + 1).tolist()
    x = sp.SparseConvTensor(points["features"], indices, shape, batch[-1].tolist() + 1)
    return m.body(x).features + x.indices[:, 1:2], m.down(x)


def run_from_filled_indices(m, features, xyz, batch):
    indices = torch.empty(len(xyz), 4, dtype=torch.int32, device=xyz.device)
    indices[:, 0], indices[:, 1:] = batch, xyz.flip(1)
    return m.down(
        sp.SparseConvTensor(features, indices, [size + 1 for size in indices[:, 1:].amax(0)], batch.max() + 1)
    )


GRID_PROGRAMS = {
    "sparse_tensor": (lambda m, x: (m.body(x), y := m.down(x), y.spatial_shape), lambda x: [x]),
    "list": (
        lambda m, features, indices, shape, batch: m.down(sp.SparseConvTensor(features, indices, shape, batch)),
        lambda x: [x.features, x.indices, x.spatial_shape, x.batch_size],
    ),
    "maximum": (
        lambda m, f, i: m.down(sp.SparseConvTensor(f, i, i.max(0)[0][1:] + 1, int(i[-1, 0]) + 1)),
        lambda x: [x.features, x.indices],
    ),
    "offsets": (
        run_from_offsets,
        lambda x: [
            {"features": x.features, "grid": x.indices[:, 1:].long(), "offset": x.indices[:, 0].bincount().cumsum(0)}
        ],
    ),
    "filled": (run_from_filled_indices, lambda x: [x.features, x.indices[:, 1:].flip(1), x.indices[:, 0].long()]),
}


@pytest.mark.parametrize("name", GRID_PROGRAMS)
def test_a_new_grid_needs_no_trace_and_no_engine(device, tmp_path, name):
    function, get_arguments = GRID_PROGRAMS[name]
    model = Model(function).to(device)
    compiled = sp.compile(model, *get_arguments(make_sorted_input(device, SHAPE, 2)))
    engine = save_and_load(compiled, tmp_path)
    for shape, batch in [*GRIDS, (SHAPE, 1), (SHAPE, 5)]:
        x = make_sorted_input(device, shape, batch)
        arguments = get_arguments(x)
        expected = model(*arguments)
        assert_results_match(
            run_without_tracing(compiled, *arguments) if batch == 2 else compiled(*arguments), expected
        )
        assert_outputs_match(engine(x.features, x.indices, batch, spatial_shape=shape), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.down(x).features / x.spatial_shape[1],
        lambda m, x: m.down(x).features * (2 if m.down(x).spatial_shape[0] > 10 else 3),
        lambda m, x: m.down(x).features[:, :3] * torch.tensor(np.array(x.spatial_shape) * 0.5),
        lambda m, x: m.down(x).features * (2 if type(x.spatial_shape[0]) is int else 3),
        lambda m, x: m.down(x).dense(),
    ],
)
def test_a_result_that_depends_on_the_grid_follows_it(tmp_path, function):
    model = Model(function)
    compiled = sp.compile(model, make_random_input("cpu", SHAPE))
    engine = save_and_load(compiled, tmp_path)
    for x in (make_random_input("cpu", shape, 60, batch) for shape, batch in GRIDS):
        assert_results_match(compiled(x), model(x))
        with pytest.raises(RuntimeError, match="shape"):
            engine(x.features, x.indices, 2, spatial_shape=x.spatial_shape)


def test_indices_are_derived_in_the_models_precision():
    def quantize_points(m, points):
        with torch.autocast("cpu", enabled=False):
            cells = (points @ torch.eye(3).flip(0)).int()
        return m.down(sp.SparseConvTensor(points, nn.functional.pad(cells, (1, 0)), [4000] * 3, 1)).indices

    model, points = Model(quantize_points), torch.rand(50, 3) * 3999
    with torch.autocast("cpu", torch.bfloat16):
        assert_results_match(sp.compile(model, points[:9])(points), model(points))


def test_a_branch_on_a_value_of_an_argument_is_guarded(tmp_path):
    def scale_by_level(m, x, levels):
        assert (levels >= 0).all(), "negative level"
        return m.down(x).features * (2 if levels.max() > 3 else 1)

    model, x = Model(scale_by_level), make_random_input("cpu")
    compiled = sp.compile(model, x, torch.tensor([1, 2]))
    for levels in (torch.tensor([5, 0, 0]), torch.tensor([3]), torch.tensor([9])):
        assert_results_match(compiled(x, levels), model(x, levels))
    with pytest.raises(AssertionError, match="negative level"):
        compiled(x, torch.tensor([-1]))
    with pytest.raises(ValueError, match="reads from a tensor"):
        compiled.save(tmp_path / "model")


def test_inputs_of_every_kind(device, tmp_path):
    def combine_inputs(m, x, extras):
        y = m.body(x.replace_feature(x.features * extras["weights"][:, None]))
        points = m.linear(y.features[extras["voxel"]]) + extras["points"]
        pooled = torch.zeros_like(x.features).index_add(0, extras["voxel"], points)
        scaled = y.replace_feature(y.features * extras["style"].sigmoid()[y.indices[:, 0]])
        return points, pooled, scaled.dense().amax(2) + extras["image"]

    def make_frame(rows, point_count, batch):
        shapes = {"weights": [rows], "points": [point_count, 3], "style": [batch, 5], "image": [batch, 5, *SHAPE[1:]]}
        extras = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
        return make_random_input(device, SHAPE, rows, batch), {
            **extras,
            "voxel": torch.randint(rows, [point_count], device=device),
        }

    model = Model(combine_inputs).to(device)
    compiled = sp.compile(model, *make_frame(30, 70, 2))
    engine = save_and_load(compiled, tmp_path)
    assert sorted(engine.inputs) == ["image", "points", "style", "voxel", "weights"]
    for x, extras in (make_frame(90, 20, 2), make_frame(50, 50, 2), make_frame(40, 200, 3)):
        assert_results_match(compiled(x, extras), expected := model(x, extras))
        inputs = {**extras, "image": extras["image"].permute(0, 2, 3, 1)}
        assert_outputs_match(engine(x.features, x.indices, x.batch_size, inputs=inputs), expected)
    extras["voxel"][3] = 40
    with pytest.raises(RuntimeError, match="indices: expected a value in"):
        compiled(x, extras)


def test_row_counts_that_are_equal_in_the_example_may_differ():
    model, x = Model(lambda m, x, index: m.body(x).features[index]), make_random_input("cpu", rows=20)
    compiled = sp.compile(model, x, torch.arange(20))
    for index in (torch.tensor([3, -1, 3]), torch.arange(20).flip(0), torch.tensor([[0, 1], [5, 4], [2, 2]])[:, 0]):
        assert_results_match(compiled(x, index), model(x, index))


def test_points_without_a_voxel_get_the_invalid_value(device):
    model = Model(lambda m, x, voxels: gather_features_by_pc_voxel_id(m.body(x).features, voxels, -5)).to(device)
    x, voxels = make_random_input(device), torch.tensor([4, -1, 149, 0, -1], device=device)
    assert_results_match(sp.compile(model, x, voxels[:3])(x, voxels), model(x, voxels))


@pytest.mark.parametrize("axis_order", ["zyx", "xyz"])
def test_a_file_that_averages_and_gathers_points_takes_a_point_cloud(device, tmp_path, axis_order):
    def segment_points(m, frame):
        means = frame["voxels"].sum(1) / frame["counts"].view(-1, 1).clamp(min=1)
        x = sp.SparseConvTensor(means, frame["indices"], [8, 8, 8], 1)
        return m.down(x), m.linear(m.body(x).features)[frame["point_voxels"]] + frame["points"]

    def make_frame(count):
        points = torch.rand(count, 3) * torch.tensor([3.9, 3.9, 1.9])
        voxels = sparsevox.voxelize(points.numpy(), *voxelizer[:2], max_points=4, features="zero_padded", batch_index=0)
        arrays = [
            voxels.features,
            voxels.counts,
            voxels.coords[:, [0, 1, 2, 3] if axis_order == "zyx" else [0, 3, 2, 1]],
        ]
        values = [*map(torch.from_numpy, arrays), torch.from_numpy(voxels.point_voxels).long(), points]
        return {name: value.to(device) for name, value in zip(names, values, strict=True)}

    names = ["voxels", "counts", "indices", "point_voxels", "points"]
    voxelizer = sparsevox.Voxelizer([0.5] * 3, [0, 0, 0, 4, 4, 2], 4, axis_order=axis_order)
    model, frame = Model(segment_points).to(device), make_frame(900)
    engine = save_and_load(sp.compile(model, make_frame(200), voxelizer=voxelizer), tmp_path)
    assert_outputs_match(engine(frame["points"]), model(frame))
    with pytest.raises(ValueError, match=r"max_points of 4.*got 5"):
        sp.compile(model, frame, voxelizer=voxelizer._replace(max_points=5))


@dataclasses.dataclass(frozen=True, slots=True)
class Prediction:
    logits: torch.Tensor
    stride: int
    sparse: sp.SparseConvTensor = None


@dataclasses.dataclass
class Rescaled:
    scores: torch.Tensor

    def __post_init__(self):
        self.scores = self.scores * 2


class AttributeDict(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class MirroredDict(OrderedDict):
    def __init__(self, first):
        super().__init__(first=first)
        self.first = first


def test_results_keep_their_containers(tmp_path):
    def wrap_results(m, x):
        y = m.down(x)
        f = y.features
        mappings = AttributeDict(a=f + 1), MirroredDict(f + 2), UserDict(b=f + 3), defaultdict(list, c=f + 4)
        return Prediction(-f, 2, y), Rescaled(f), SimpleNamespace(nested=mappings), f.max(1)

    model, x = Model(wrap_results), make_random_input("cpu")
    compiled = sp.compile(model, make_random_input("cpu", rows=9))
    assert_results_match(result := compiled(x), model(x))
    assert_outputs_match(save_and_load(compiled, tmp_path)(x.features, x.indices, 2), model(x))
    attribute_dict, mirrored, _, default = result[2].nested
    assert attribute_dict.a is attribute_dict["a"] and mirrored.first is mirrored["first"] and default["other"] == []


def test_entries_of_a_dict_argument_may_be_attributes():
    def write_attribute(m, frame):
        frame.y = m.down(frame.x)
        return frame

    model, x = Model(write_attribute), make_random_input("cpu")
    assert_results_match(sp.compile(model, AttributeDict(x=x))(AttributeDict(x=x)), model(AttributeDict(x=x)))


def test_a_test_for_a_key_of_a_dict_argument_is_guarded():
    model = Model(lambda m, frame: m.down(frame["x"]).features * ("scale" in frame.keys()))  # noqa: SIM118
    x = make_random_input("cpu")
    compiled = sp.compile(model, {"x": x})
    for frame in ({"x": x}, {"x": x, "scale": None}):
        assert_results_match(compiled(frame), model(frame))


def test_outputs_selects_results_and_drops_the_others(tmp_path):
    def write_results(m, frame):
        y = m.down(frame["x"])
        frame.update(head={"a": y.features, "b": -y.features}, header=m.body(frame["x"]), stride=2)
        return frame, y.features.cumsum(0), y.indices

    model, x = Model(write_results), make_random_input("cpu")
    compiled, expected = sp.compile(model, {"x": x}, outputs=["head", "2"]), model({"x": x})
    del expected[0]["header"]
    assert_results_match(compiled({"x": x}), (expected[0], None, expected[2]))
    assert save_and_load(compiled, tmp_path).outputs == ["head.a", "head.b", "2"]
    assert compiled.engine.memory() < sp.compile(model, {"x": x}, outputs=["head", "header"]).engine.memory()
    with pytest.raises(NotImplementedError, match="`cumsum`"):
        sp.compile(model, {"x": x})
    with pytest.raises(ValueError, match=r"outputs: expected names among .*'head\.a'.* got 'hea'"):
        sp.compile(model, {"x": x}, outputs=["hea"])


def test_an_unsupported_operation_is_reported_at_its_source_line():
    def sort_channels(m, x):
        ordered = m.down(x).features.sort(1).values
        return ordered.relu() + 1

    with pytest.raises(NotImplementedError) as error:
        sp.compile(Model(sort_channels), make_random_input("cpu"))
    assert str(error.value).splitlines() == [
        "an engine cannot express `sort`",
        f'  File "{__file__}", line {sort_channels.__code__.co_firstlineno + 1}',
        "    ordered = m.down(x).features.sort(1).values",
    ]
