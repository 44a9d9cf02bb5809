"""Allocation failures raise what torch raises, and print nothing."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import contextlib, resource, sys, torch, sparsevox.pytorch as sp
device, path = sys.argv[1:]
def run(row_count):
    zeros = torch.zeros(row_count, 4, device=device)
    with torch.device(device) if path == "operators" else contextlib.nullcontext():
        return layer(sp.SparseConvTensor(zeros, zeros.int(), [4, 4, 4], 1)).features
layer = sp.SubMConv3d(4, 1 << 16, (1, 1, 3)).to(device)
expected, page_count = run(2), int(open("/proc/self/statm").read().split()[0])
if device == "cpu":
    resource.setrlimit(resource.RLIMIT_AS, [page_count * resource.getpagesize() + (512 << 20)] * 2)
try:
    run(1 << 14 if device == "cpu" else 1 << 22)
except RuntimeError as error:
    print(type(error).__name__, torch.equal(run(2), expected), error)
"""


@pytest.mark.parametrize("path", ["native", "operators"])
def test_out_of_memory_is_torchs_error(device, path):
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    command = [sys.executable, "-W", "ignore", "-c", SCRIPT, device, path]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.stderr == ""
    error_type, is_next_call_correct, message = process.stdout.split(maxsplit=2)
    assert is_next_call_correct == "True" and "frame #" not in message
    assert ("CUDA out of memory" if device == "cuda" else "can't allocate memory") in message
    if (device, path) != ("cpu", "operators"):  # there the error is the one that torch's CPU allocator throws
        assert error_type == "OutOfMemoryError"
