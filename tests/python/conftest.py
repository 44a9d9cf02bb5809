import os
from pathlib import Path

import pytest
import torch

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=requires_gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=requires_gpu)])
def gpu(request):
    return request.param


@pytest.fixture
def c_library():
    built = [Path(__file__).parents[2] / "target" / profile / "libsparsevox_c.so" for profile in ("release", "debug")]
    path = os.environ.get("SPARSEVOX_C_LIBRARY") or max(filter(Path.exists, built), key=os.path.getmtime, default=None)
    return Path(path) if path else pytest.skip("run `cargo build -p sparsevox-c`, or set SPARSEVOX_C_LIBRARY")


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def disable_cudnn_tf32(monkeypatch):
    """torch's dense convolutions are the reference for float32 results."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
