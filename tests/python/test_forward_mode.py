"""No layer drops a tangent silently."""

import pytest
import torch
from torch.autograd import forward_ad

import sparsevox.pytorch as sp
from sparsevox.pytorch import functional
from sparsevox.pytorch.utils import gather_features_by_pc_voxel_id
from support import make_network, make_random_input

MODULES = {
    "fused": lambda: make_network()[0].eval().requires_grad_(False),
    "training": lambda: make_network()[0],
    "convolution": lambda: sp.SubMConv3d(3, 5, 3).requires_grad_(False),
    "pool": lambda: sp.SparseMaxPool3d(2),
    "global_pool": sp.SparseGlobalAvgPool,
    "dense": sp.ToDense,
}
FUNCTIONS = {
    "add": lambda x: functional.sparse_add(x, x),
    "gather": lambda x: gather_features_by_pc_voxel_id(x.features, x.indices[:, 1].contiguous()),
}


def get_tangent_by_transform(function, features):
    return torch.func.jvp(function, (features,), (torch.ones_like(features),))[1]


def get_tangent_by_dual_tensor(function, features):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(features, torch.ones_like(features)))).tangent


@pytest.mark.parametrize("name", [*MODULES, *FUNCTIONS])
@pytest.mark.parametrize("get_tangent", [get_tangent_by_transform, get_tangent_by_dual_tensor])
@pytest.mark.parametrize("is_grad_enabled", [False, True])
def test_a_tangent_raises(device, name, get_tangent, is_grad_enabled):
    x, block = make_random_input(device), FUNCTIONS.get(name) or MODULES[name]().to(device)

    def add_skip_connection(features):
        output = block(x.replace_feature(features))
        return getattr(output, "features", output).sum() + features

    with torch.set_grad_enabled(is_grad_enabled), pytest.raises(RuntimeError, match=r"forward.mode|setup_context"):
        get_tangent(add_skip_connection, x.features)


@pytest.mark.parametrize("get_tangent", [get_tangent_by_transform, get_tangent_by_dual_tensor])
def test_a_block_without_a_tangent_is_a_constant(device, get_tangent):
    x, block = make_random_input(device), make_network()[0].to(device).eval().requires_grad_(False)
    expected = block(x).features[:, :3]
    assert torch.equal(get_tangent(lambda scale: scale * block(x).features[:, :3], x.features), expected)


@pytest.mark.parametrize("get_tangent", [get_tangent_by_transform, get_tangent_by_dual_tensor])
def test_an_engine_rejects_a_tangent(device, get_tangent):
    x = make_random_input(device)
    compiled = sp.compile(sp.SubMConv3d(3, 3, 3).to(device).eval(), x)
    for run_engine in (
        lambda features: compiled(x.replace_feature(features)),
        lambda features: compiled.engine(features, x.indices, 2)["output"],
        lambda features: compiled.engine.enqueue(features, x.indices, 2)[0]["output"],
    ):
        with pytest.raises(NotImplementedError, match=r"forward-mode.*argument 0"):
            get_tangent(lambda features, run=run_engine: run(features).features + features, x.features)
