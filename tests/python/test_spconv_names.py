"""spconv's public names: that they exist, and the behaviour of those that no other file tests."""

import importlib.util
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sparsevox.pytorch as sp
from sparsevox.dropin import constants, debug_utils, test_utils, tools, utils
from sparsevox.dropin.cumm.tensorview.gemm import Activation
from sparsevox.pytorch import functional, ops
from support import make_random_input, run_python

# Regular expressions for the names after "spconv." that are deliberately absent. docs/spconv.md lists the same groups.
ABSENT_NAMES = {
    "code generation, kernel tuning and build internals": [
        r"(__version__|algo|algocore|build|csrc|gencode)(\..*)?",
        r"constants\.(AllocKeys|BOOST_ROOT|EDITABLE_INSTALLED|SPCONV_BWD_SPLITK|SPCONV_NVRTC_MODE)",
        r"core\.\w+_PARAMS",
        r"cppconstants\.(BUILD_\w+_VERSION|COMPILED_CUDA_\w*ARCHS)",
        r"pytorch\.constants\.remove_(dotdev|plus)",
        r"pytorch\.core\.(SpConvTensorMeta|ThrustSortAllocator)",
        r"pytorch\.cppcore\.(TorchAllocator|TorchSpconvMatmul)",
        r"pytorch\.functional\.identity_decorator",
        r"pytorch\.ops\.((CONV|GEMM)(_CPP)?|DEBUG|DEBUG_INT64_HASH_K)",
    ],
    "scratch buffers": [
        r"pytorch\.hash\.HashTable\.(keys|values)_data",
        r"(pytorch\.)?utils\.Point\w+\.(voxels|indices|num_per_voxel|(dense)?hashdata|point_indice_data|\w+_static)",
    ],
    "spconv's own benchmarks and demos": [r"benchmark(\..*)?", r"pytorch\.hash\.main"],
    "quantization": [
        r"pytorch\.quantization(\..*)?",
        r"constants\.SPCONV_INT8_DEBUG",
        r"pytorch\.(conv\.)?\w+\.(scale|zero_point)",
    ],
    "box and NMS functions": [r"utils\.(BoxOps|rbbox_\w+|\w*non_max_suppression_cpu)", r"cppconstants\.HAS_BOOST"],
}


@pytest.mark.skipif(importlib.util.find_spec("spconv") is None, reason="spconv is not installed")
def test_only_the_listed_names_are_absent():
    output = run_python(Path(__file__).with_name("list_spconv_names.py"), OMP_NUM_THREADS="1")
    names = [name.removeprefix("spconv.") for name in output.split()]
    patterns = [pattern for group in ABSENT_NAMES.values() for pattern in group]
    assert [name for name in names if not any(re.fullmatch(pattern, name) for pattern in patterns)] == []
    assert [pattern for pattern in patterns if not any(re.fullmatch(pattern, name) for name in names)] == []


@pytest.mark.parametrize("name", ["conv", "subm", "inverse", "gemm", "max", "max-table", "mean-table"])
def test_autograd_functions_match_layers(device, name):
    x = make_random_input(device, rows=40, dtype=torch.float64)
    layer = {
        "subm": sp.SubMConv3d(3, 5, 3, indice_key="k"),
        "inverse": sp.SparseInverseConv3d(3, 5, 3, "k"),
        "max": sp.SparseMaxPool3d(3, 2, 1, indice_key="k"),
        "mean": sp.SparseAvgPool3d(3, 2, 1, indice_key="k"),
    }.get(name.removesuffix("-table"), sp.SparseConv3d(3, 5, 3, 2, 1, indice_key="k"))
    layer.to(device, torch.float64).act_type = Activation.Sigmoid
    x = sp.SparseMaxPool3d(3, 2, 1, indice_key="k")(x) if name == "inverse" else x
    inputs = (x.features.requires_grad_(), *layer.parameters())
    y = layer(x)
    entry, row_count = y.indice_dict["k"], len(y.features)
    pairs, tables = (entry.indice_pairs, entry.indice_pair_num, row_count), (entry.pair_fwd, entry.pair_bwd)
    epilogue = (*inputs[2:], 0.0, 0.0, Activation.Sigmoid)
    function, *arguments = {
        "conv": (functional.SparseConvFunction, *pairs, None, None, *epilogue),
        "subm": (functional.SubMConvFunction, *pairs, None, None, *epilogue),
        "inverse": (functional.SparseInverseConvFunction, *pairs, None, None, *epilogue),
        "gemm": (
            functional.SparseImplicitGemmFunction,
            *(*tables, [], [], [], [], row_count, entry.masks, True, False, None, None, *epilogue),
        ),
        "max": (functional.SparseMaxPoolFunction, *pairs),
        "max-table": (functional.SparseMaxPoolImplicitGemmFunction, *tables, row_count),
        "mean-table": (functional.SparseAvgPoolImplicitGemmFunction, *tables, row_count),
    }[name]

    class Subclass(function):
        @staticmethod
        def forward(ctx, *args):
            return function.forward(ctx, *args)

    def differentiate(output):
        gradients = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
        second_order = () if "max" in name else torch.autograd.grad(gradients[0].square().sum(), inputs)
        return output, gradients, second_order

    expected = differentiate(y.features)
    for cls in (function, Subclass):
        assert_close(differentiate(cls.apply(*inputs[:2], *arguments)), expected)


def test_fused_indice_conv_adds_the_bias(device):
    x, layer = make_random_input(device), sp.SparseConv3d(3, 5, 3, 2, 1).to(device)
    out_indices, *pairs = ops.get_indice_pairs(x.indices, 2, x.spatial_shape, None, 3, 2, 1, 1, 0)
    actual = ops.fused_indice_conv(x.features, layer.weight, layer.bias, *pairs, len(out_indices), False, False)
    assert_close(actual, layer(x).features)


def test_output_bound_and_split_masks(device):
    arguments = (make_random_input(device).indices, 2, [7, 8, 9], sp.ConvAlgo.MaskSplitImplicitGemm, 3, 2, 1, 1, 0)
    indices, _, table, *_ = ops.get_indice_pairs_implicit_gemm(*arguments)
    bounded = ops.get_indice_pairs_implicit_gemm(*arguments, num_out_act_bound=10)
    assert torch.equal(bounded[0], indices[:10]) and torch.equal(bounded[2], table[:, :10])
    assert [mask.item() for mask in bounded[8]] == [0x3FFF, 0x7FFC000]
    for tap_masks, split_mask in zip(bounded[4], bounded[8], strict=True):
        keys = (tap_masks[:, 0] & split_mask.item()).tolist()
        assert keys == sorted(keys)


def test_global_pool_rearrange(device):
    coords = torch.tensor([[2, 0], [0, 1], [-1, 2], [2, 3]], dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=r"coords.*batch_size 2, got 2"):
        ops.global_pool_rearrange(coords, 2)
    rows, counts = ops.global_pool_rearrange(coords, 3)
    assert (rows.tolist(), counts.tolist()) == ([[1, -1, -1, -1], [-1] * 4, [0, 3, -1, -1]], [1, 0, 2])
    assert rows.dtype == counts.dtype == torch.int32
    ops.maximum_value_int_(counts, 1)
    assert counts.tolist() == [1, 1, 2]


def test_layout_constants_describe_the_weight():
    layer = sp.SparseConv2d(3, 5, (1, 2))
    assert (constants.ALL_WEIGHT_IS_KRSC, constants.FILTER_HWIO) == (True, False)
    assert layer.weight_shape == list(layer.weight.shape) == [5, 1, 2, 3]


def test_voxelizer_metadata():
    metadata = utils.Point2VoxelCPU3d.calc_meta_data([0.5, 0.25, 1], [0, 1, 2, 1, 2, 5])
    assert metadata == ([1, 0.25, 0.5], [3, 4, 2], [8, 2, 1], [2, 1, 0, 5, 2, 1])


def test_timer_names_and_durations(device):
    timer = tools.CUDAKernelTimer(device == "cuda")
    with timer.namespace("layer"), timer.record("conv"):
        sp.SubMConv3d(3, 5, 3).to(device)(make_random_input(device))
    durations = timer.get_all_pair_time()
    assert list(durations) == ["layer.conv"] * timer.enable and all(value > 0 for value in durations.values())
    assert timer.collect_by_name("a", {"a.b": 1, "ab": 2, "c.a": 3}) == {"a.b": 1, "c.a": 3}


def test_tensorview_conversion_shares_memory():
    tensor = torch.zeros(2, 3)
    sp.cppcore.torch_tensor_to_tv(tensor, shape=[2], stride=[4]).numpy_view()[:] = 1
    assert tensor.tolist() == [[1, 0, 0], [0, 1, 0]]


def test_debug_helpers(capsys, monkeypatch, tmp_path):
    x = make_random_input("cpu").replace_feature(torch.tensor([[1.0, 3.0]]))
    assert sp.modules.PrintCurrentTime()(sp.modules.PrintTensorMeta()(x), "elapsed") is x
    assert capsys.readouterr().out.startswith("tensor(1.) tensor(3.) tensor(2.)\nelapsed ")
    monkeypatch.setattr(constants, "SPCONV_DEBUG_SAVE_PATH", str(tmp_path / "data"))
    debug_utils.spconv_save_debug_data([1, 2])
    assert pickle.loads((tmp_path / "data").read_bytes()) == [1, 2]


def test_generated_data_matches_its_dense_form():
    data, case = test_utils.generate_sparse_data([6, 8], [5, 12], 3, shape_scale=2), test_utils.TestCase()
    x = sp.SparseConvTensor(torch.tensor(data["features"]), torch.tensor(data["indices"][:, [2, 0, 1]]), [6, 8], 2)
    case.assertAllEqual(x.dense().numpy(), data["features_dense"])
    assert np.bincount(data["indices"][:, 2]).tolist() == [5, 12] and not (data["indices"][:, :2] % 2).any()
    with pytest.raises(AssertionError, match="features"):
        case.assertAllClose(data, data | {"features": data["features"] + 1})
    assert test_utils.params_grid([1, 2], "ab") == [[1, "a"], [1, "b"], [2, "a"], [2, "b"]]
