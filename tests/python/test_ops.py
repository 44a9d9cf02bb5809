"""torch.ops.sparsevox: registration, gradients and compilation."""

import pytest
import torch
from torch.testing import assert_close

import sparsevox.ops
import sparsevox.pytorch as sp
from sparsevox.detection import AnchorDecoder, Nms
from support import make_network, make_random_input, run_python

ops = torch.ops.sparsevox
STRIDED = sparsevox.ops.Geometry("strided", (3, 3, 3), (2, 2, 2), (1, 1, 1))
REGISTERED = [name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if name.startswith("sparsevox::")]
NAMES = sorted(name for name in REGISTERED if not name.startswith("_"))


def make_sample_arguments(device):
    """Arguments for every operator."""

    def make_floats(*shape, gradient=True):
        return torch.randn(shape, dtype=torch.float64).to(device).requires_grad_(gradient)

    indices, shape = make_random_input(device, (4, 4, 5), rows=30, duplicates=4).indices, [4, 4, 5]
    sites = ops.sites(indices, 2, shape)
    coarse = ops.output_sites(sites, *STRIDED)
    map, rows = ops.kernel_map(sites, coarse, *STRIDED), coarse[1].shape[0]
    backward, index = ops.backward_map(map), torch.randint(-1, 6, (34,)).to(device)
    features, weight, gradient = make_floats(34, 3), make_floats(5, 3, 3, 3, 3), make_floats(rows, 5)
    vectors = [make_floats(5, gradient=False).abs() for _ in range(5)]
    boxes = make_floats(9, 7, gradient=False).abs()
    decoder = AnchorDecoder([[0, 1, 1, 1, 0]], 2, (0, 0), (1, 1), Nms(0.1))
    return {
        "box_iou_bev": (boxes, boxes[:4]),
        "box_iou_3d": (boxes, boxes[:4]),
        "rotated_nms": (boxes, boxes[:, 0], 0.1, 5),
        "circle_nms": (boxes, boxes[:, 0], 0.5, 12),
        "decode_boxes": ([make_floats(2, count, 3, 4, gradient=False) for count in (2, 7)], decoder.settings),
        "sites": (indices, 2, shape),
        "site_indices": (coarse,),
        "output_sites": (sites, *STRIDED),
        "union_sites": (sites + ops.sites(indices[:5].flip(0), 2, shape),),
        "rows_of": (sites, ops.sites(indices[:5], 2, shape)),
        "kernel_map": (coarse, sites, *STRIDED, True),
        "backward_map": (ops.kernel_map(coarse, coarse, "submanifold", [3, 3, 3]),),
        "indice_pairs": (sites, coarse, *STRIDED),
        "map_from_pairs": (*ops.indice_pairs(sites, coarse, *STRIDED), 34, rows),
        "occupied": (make_floats(2, *shape, 3, gradient=False).relu(),),
        "voxelize": (torch.rand(50, 3).to(device), [0.5] * 3, [0.0] * 3 + [1.0] * 3, 3, 6),
        "conv": (features, weight, map, make_floats(5)),
        "fused_conv": (features.detach(), weight.detach(), map, *vectors, 1e-3, 0.0),
        "conv_input_gradient": (gradient, weight, map, backward),
        "conv_weight_gradient": (gradient, features, map, backward, [3, 3, 3]),
        "batch_norm": (features, make_floats(3), make_floats(3), 1e-3, True),
        "batch_norm_gradient": (
            make_floats(34, 3, gradient=False),
            features.detach(),
            ops.batch_norm(features)[1],
            True,
        ),
        "sum_rows": (gradient,),
        "pool": (features, map, "max"),
        "pool_gradient": (
            make_floats(rows, 3),
            features.detach(),
            make_floats(rows, 3, gradient=False),
            map,
            backward,
            "mean",
        ),
        "gather": (make_floats(6, 3), index),
        "scatter_add": (make_floats(6, 3), features, index),
        "scatter": (features, index, 6, "max"),
        "scatter_gradient": (make_floats(6, 3), features.detach(), index, make_floats(6, 3, gradient=False), "mean"),
        "interpolate": (make_floats(6, 3), index.view(17, 2), make_floats(17, 2, gradient=False)),
        "interpolate_gradient": (make_floats(17, 3), index.view(17, 2), make_floats(17, 2, gradient=False), 6),
        "normalize_samples": (make_floats(34, 6), indices[:, 0], 2, 2, 1e-3),
        "normalize_samples_gradient": (features.detach().sin(), features.detach(), indices[:, 0], 2, 3, 1e-3),
        "to_dense": (features, sites, 2, shape, True),
        "sample_dense": (make_floats(2, *shape, 3), sites),
    }


@pytest.mark.parametrize("name", NAMES)
def test_opcheck_and_gradcheck(device, name):
    op, arguments = getattr(ops, name).default, make_sample_arguments(device)[name]
    torch.library.opcheck(op, arguments)
    if any(isinstance(argument, torch.Tensor) and argument.requires_grad for argument in arguments):
        assert torch.autograd.gradcheck(op, arguments, fast_mode=True)


def test_missing_derivatives_raise(device):
    features, map, _ = make_sample_arguments(device)["pool"]
    first = torch.autograd.grad(ops.pool(features, map, "max").square().sum(), features, create_graph=True)[0]
    with pytest.raises(NotImplementedError, match="second derivative"):
        first.sum().backward()
    with pytest.raises(NotImplementedError, match="inference"):
        ops.fused_conv(*make_sample_arguments(device)["conv"]).sum().backward()


@pytest.mark.parametrize("argument_count", [1, 2, 5])
def test_batch_norm_has_second_derivatives(device, argument_count):
    arguments = make_sample_arguments(device)["batch_norm"][:argument_count]
    assert torch.autograd.gradgradcheck(lambda *each: ops.batch_norm(*each)[0], arguments, fast_mode=True)


def test_invalid_lists_are_rejected(device):
    features, weight, map, _ = make_sample_arguments(device)["conv"]
    sites = make_sample_arguments(device)["site_indices"][0]
    for invalid_map in (
        map[:2],
        sites,
        [map[0][:3], *map[1:]],
        [*map[:2], map[2][:5], *map[3:]],
        [map[0] - 9, *map[1:]],
    ):
        with pytest.raises(RuntimeError, match="sparsevox::conv"):
            ops.conv(features, weight, invalid_map)
    assert ops.conv(features, weight, map).shape[1] == 5


@pytest.fixture
def reset_compiler():
    torch.compiler.reset()


def assert_outputs_and_gradients_match(compiled, eager, parameters):
    assert_close(compiled, eager)
    assert_close(*(torch.autograd.grad(output.square().sum(), parameters) for output in (compiled, eager)))


def test_fullgraph_with_changing_rows(device, reset_compiler):
    def function(features, indices, first, second):
        sites = ops.sites(indices, 2, [7, 8, 9])
        coarse = ops.output_sites(sites, *STRIDED)
        features = ops.conv(features, first, ops.kernel_map(sites, sites, "submanifold", [3, 3, 3])).relu()
        return ops.conv(features, second, ops.kernel_map(sites, coarse, *STRIDED)) * 2, ops.site_indices(coarse)

    weights = [torch.randn(shape).to(device).div(9).requires_grad_() for shape in ((5, 3, 3, 3, 3), (3, 3, 3, 3, 5))]
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for rows in (100, 130, 20):
        x = make_random_input(device, rows=rows)
        with torch.compiler.set_stance("default" if rows == 100 else "fail_on_recompile"):
            actual = compiled(x.features, x.indices, *weights)
        expected = function(x.features, x.indices, *weights)
        assert torch.equal(actual[1], expected[1])
        assert_outputs_and_gradients_match(actual[0], expected[0], weights)


class Residual(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.last = body, sp.SubMConv3d(5, 3, 3, indice_key="fine")

    def forward(self, x):
        y = self.body(x)
        y = self.last(y.replace_feature(y.features.tanh()))
        return y.replace_feature(y.features + x.features).dense()


@pytest.mark.filterwarnings("error:Dynamo")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_model(device, reset_compiler, fullgraph):
    body = make_network()
    if fullgraph:  # torch cannot trace a batch norm over a number of rows that depends on the data
        body = sp.SparseSequential(*(block[0] for block in list(body)[:4]), body[4])
    model = Residual(body).to(device, torch.float64)
    compiled = torch.compile(model, fullgraph=fullgraph, dynamic=True, backend="aot_eager")
    for rows in (100, 130):
        x = make_random_input(device, rows=rows, dtype=torch.float64)
        assert_outputs_and_gradients_match(compiled(x), model(x), list(model.parameters()))


def test_export_does_not_freeze_a_map(device):
    class Wrapped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = make_network()

        def forward(self, features, indices):
            return self.model(sp.SparseConvTensor(features, indices, [7, 8, 9], 2)).dense()

    model, x, other = Wrapped().to(device).eval(), make_random_input(device), make_random_input(device, rows=90)
    rows = {0: torch.export.Dim("rows")}
    with torch.no_grad():
        exported = torch.export.export(model, (x.features, x.indices), dynamic_shapes=(rows, rows)).module()
    assert_close(exported(other.features, other.indices), model(other.features, other.indices))


def test_library_loads_without_the_package():
    script = f"""
import sys, torch
torch.ops.load_library({sparsevox.ops.library_path()!r})
print(torch.ops.sparsevox.gather(torch.tensor([[1], [2]]), torch.tensor([1, -1])).tolist(), "sparsevox" in sys.modules)
"""
    assert run_python("-c", script).strip() == "[[2], [0]] False"
