"""Weights saved by spconv, in its current and legacy layouts."""

import importlib.util
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsevox.pytorch as sp
from sparsevox.dropin import constants
from support import make_network, run_python

LEGACY_LAYOUTS = {"RSCK": lambda weight: weight.movedim(0, -1), "RSKC": lambda weight: weight.movedim(0, -2)}


def load_weight(layer, weight):
    layer.load_state_dict({"weight": weight})
    return layer.weight.detach()


@pytest.mark.parametrize("layout", LEGACY_LAYOUTS)
def test_legacy_layouts_convert_once(monkeypatch, layout):
    weight = torch.randn(5, 3, 3, 3, 4)
    layer = sp.SubMConv3d(4, 5, 3, bias=False)
    assert torch.equal(load_weight(layer, LEGACY_LAYOUTS[layout](weight)), weight)
    monkeypatch.setattr(constants, "SAVED_WEIGHT_LAYOUT", layout)
    assert torch.equal(load_weight(layer, LEGACY_LAYOUTS[layout](weight)), weight)
    assert torch.equal(load_weight(layer, weight), weight)


@pytest.mark.parametrize("layout", LEGACY_LAYOUTS)
def test_equal_channel_counts_require_an_explicit_layout(monkeypatch, layout):
    weight, layer = torch.randn(4, 3, 3, 3, 4), sp.SubMConv3d(4, 4, 3, bias=False)
    with pytest.raises(ValueError, match="SPCONV_SAVED_WEIGHT_LAYOUT"):
        load_weight(layer, LEGACY_LAYOUTS[layout](weight))
    monkeypatch.setattr(constants, "SAVED_WEIGHT_LAYOUT", layout)
    assert torch.equal(load_weight(layer, LEGACY_LAYOUTS[layout](weight)), weight)


def test_legacy_kernel_one_weights_keep_their_memory_order():
    weight = torch.randn(1, 1, 1, 4, 4)
    assert torch.equal(load_weight(sp.SubMConv3d(4, 4, 1, bias=False), weight).flatten(), weight.flatten())


def test_framework_loader_overrides_the_conversion(monkeypatch):
    def load_state(self, state, prefix, *args):
        state[prefix + "weight"] = state[prefix + "weight"].movedim(-1, 0)
        nn.Module._load_from_state_dict(self, state, prefix, *args)

    monkeypatch.setattr(constants, "SAVED_WEIGHT_LAYOUT", "RSCK")
    monkeypatch.setattr(sp.SparseModule, "_load_from_state_dict", load_state)
    weight = torch.randn(3, 3, 3, 3, 3)
    assert torch.equal(load_weight(sp.SubMConv3d(3, 3, 3, bias=False), LEGACY_LAYOUTS["RSCK"](weight)), weight)


SAVE_SCRIPT = """
import sys, torch, spconv.pytorch
sys.path.insert(0, sys.argv[2])
from support import make_random_input, make_network
torch.manual_seed(0)
model, x = make_network(spconv.pytorch, bias=False).eval(), make_random_input("cpu")
for layer in model.modules():
    layer.algo = spconv.pytorch.ConvAlgo.Native  # a CUDA build's default does not run on the CPU
y = model(spconv.pytorch.SparseConvTensor(x.features, x.indices, x.spatial_shape, 2))
torch.save((model.state_dict(), x.features, x.indices, y.features.detach()), sys.argv[1])
"""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    if importlib.util.find_spec("spconv") is None:
        pytest.skip("spconv is not installed")
    path = tmp_path_factory.mktemp("spconv") / "saved.pt"
    run_python("-c", SAVE_SCRIPT, path, Path(__file__).parent, OMP_NUM_THREADS="1")  # spconv's CPU path has a data race
    return torch.load(path)


def test_state_saved_by_spconv_reproduces_its_outputs(device, checkpoint):
    state, features, indices, expected = checkpoint
    model = make_network(bias=False).to(device).eval()
    model.load_state_dict(state)
    x = sp.SparseConvTensor(features.to(device), indices.to(device), [7, 8, 9], 2)
    assert_close(model(x).features.cpu(), expected)
