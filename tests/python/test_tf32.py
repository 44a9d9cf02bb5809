"""float32 layers use TF32 only while torch's or spconv's setting allows it."""

from contextlib import nullcontext

import pytest
import torch

import sparsevox.pytorch as sp
from sparsevox._torch.tf32 import is_tf32_allowed
from sparsevox.dropin import constants
from support import OperatorCounter, clone_without_cache, compute_relative_error, make_network, make_random_input

SETTINGS = {
    "allow_tf32": (torch.backends.cuda.matmul, "allow_tf32", True),
    "fp32_precision": (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "spconv": (constants, "SPCONV_ALLOW_TF32", True),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_each_setting_is_read(setting):
    owner, name, value = SETTINGS[setting]
    original = getattr(owner, name)
    assert not is_tf32_allowed()
    try:
        setattr(owner, name, value)
        assert is_tf32_allowed()
    finally:
        setattr(owner, name, original)


@pytest.mark.parametrize("path", ["native", "operators", "engine", "training"])
def test_results_follow_the_current_setting(gpu, path, monkeypatch):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the GPU has no TF32")
    x, model = make_random_input(gpu), make_network().to(gpu).train(path == "training")
    run_model = sp.compile(model, x) if path in ("engine", "training") else model

    def compute_features():
        with OperatorCounter() if path == "operators" else nullcontext():
            return run_model(clone_without_cache(x)).features.detach()

    exact = compute_features()
    with monkeypatch.context() as patch:
        patch.setattr(*SETTINGS["spconv"])
        assert 1e-5 < compute_relative_error(compute_features(), exact) < 3e-3
    assert torch.equal(compute_features(), exact)
