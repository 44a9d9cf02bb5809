"""torch.fx tracing of models that construct sparse tensors."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import sparsevox.pytorch as sp
from sparsevox.dropin.cumm.tensorview.gemm import Activation
from sparsevox.pytorch import interpreter
from support import make_random_input


class LeafTracer(fx.Tracer):
    def is_leaf_module(self, module, name):
        return isinstance(module, sp.conv.SparseConvolution) or super().is_leaf_module(module, name)


class Model(nn.Module):
    def __init__(self, construct, *layers):
        super().__init__()
        self.construct, self.layers = construct, sp.SparseSequential(sp.SubMConv3d(3, 5, 3), *layers)

    def forward(self, features, indices, batch_size):
        y = self.layers(self.construct(features, indices, batch_size))
        return (y.replace_feature(y.features.relu()) + y.minus().shadow_copy()).dense(channels_first=False)


class ScaledTensor(sp.SparseConvTensor):
    def __init__(self, scale, features, indices):
        super().__init__(features * scale, indices, [7, 8, 9], 2)


CONSTRUCTORS = {
    "positional": lambda features, indices, size: sp.SparseConvTensor(features, indices, [7, 8, 9], size),
    "keywords": lambda features, indices, size: sp.SparseConvTensor(
        indices=indices.int(), features=features, spatial_shape=np.array([7, 8, 9]), batch_size=2, strict=True
    ),
    "traced-shape": lambda features, indices, size: sp.SparseConvTensor(features, indices, (7, 8, size + 7), size),
    "from-dense": lambda features, indices, size: sp.SparseConvTensor.from_dense(
        sp.SparseConvTensor(features, indices, [7, 8, 9], size).dense(False)
    ),
    "subclass": lambda features, indices, size: ScaledTensor(3, features, indices),
}


def trace_module(model):
    return fx.GraphModule(model, LeafTracer().trace(model))


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_traced_module_matches_eager(device, name):
    model = Model(CONSTRUCTORS[name]).to(device)
    traced = trace_module(model)
    for x, batch_size in ((make_random_input(device), 2), (make_random_input(device, rows=20), 3)):
        assert torch.equal(traced(x.features, x.indices, batch_size), model(x.features, x.indices, batch_size))


def test_construction_is_one_serializable_node():
    x, traced = make_random_input("cpu"), trace_module(Model(CONSTRUCTORS["positional"]))
    node = next(node for node in traced.graph.nodes if node.op != "placeholder")
    assert (node.target, node.args[2], node.kwargs) == (sp.SparseConvTensor, [7, 8, 9], {})
    assert torch.equal(copy.deepcopy(traced)(x.features, x.indices, 2), traced(x.features, x.indices, 2))
    assert torch.equal(pickle.loads(pickle.dumps(traced))(x.features, x.indices, 2), traced(x.features, x.indices, 2))


def test_constant_indices_take_traced_features(device):
    x = make_random_input(device)
    model = Model(lambda features, indices, size: x.replace_feature(features)).to(device)
    features = torch.randn_like(x.features)
    assert torch.equal(trace_module(model)(features, None, 2), model(features, None, 2))


def test_activation_node_can_be_folded_into_the_convolution(device):
    x, model = make_random_input(device), Model(CONSTRUCTORS["positional"], nn.Sigmoid()).to(device)
    traced = copy.deepcopy(trace_module(model))
    conv, activation = (node for node in traced.graph.nodes if node.op == "call_module")
    assert activation.args == (conv,)
    traced.get_submodule(conv.target).act_type = Activation.Sigmoid
    activation.replace_all_uses_with(conv)
    traced.graph.erase_node(activation)
    traced.recompile()
    assert_close(traced(x.features, x.indices, 2), model(x.features, x.indices, 2))


def test_interpreter_calls_the_registered_handlers(monkeypatch):
    monkeypatch.setattr(interpreter, "REGISTERED_NODE_HANDLERS", {})

    class Converted(nn.Sequential):
        def forward(self, features, indices):
            return self[0](sp.SparseConvTensor(features, indices, [7, 8, 9], 2)).dense()

    def convert_node(names, target, args, kwargs, name):
        names.append(name)
        return f"{name}({args[0]})"

    names, traced = [], trace_module(Converted(sp.SubMConv3d(3, 5, 3)))
    interpreter.register_node_handler(sp.SparseConvTensor, sp.SubMConv3d)(convert_node)
    with pytest.raises(ValueError, match=r"handler.*dense"):
        interpreter.NetworkInterpreter([], traced, ["f", "i"]).run()
    interpreter.register_method_handler("dense", str)(convert_node)
    assert interpreter.NetworkInterpreter(names, traced, ["f", "i"]).run() == ("dense(_0(sparse_conv_tensor(f)))",)
    assert names == ["sparse_conv_tensor", "_0", "dense"]
