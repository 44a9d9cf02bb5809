"""Inputs, a small network, and dense references.

Most tests use 3 and 5 channels, since on the GPU each new combination is a kernel to compile.
"""

import math
import os
import subprocess
import sys
from collections import Counter

import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import sparsevox.pytorch as sp


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that run."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op._opname] += 1
        return op(*args, **(kwargs or {}))


def make_random_input(device, shape=(7, 8, 9), rows=150, batch=2, duplicates=0, dtype=torch.float32, channels=3):
    cells = torch.randperm(batch * math.prod(shape))[:rows]
    cells = torch.cat([cells, cells[: duplicates // 2], cells[: duplicates - duplicates // 2]])
    indices = torch.stack(torch.unravel_index(cells[torch.randperm(len(cells))], (batch, *shape)), 1).int()
    features = torch.randn(len(indices), channels).to(device, dtype)
    return sp.SparseConvTensor(features, indices.to(device), shape, batch)


def make_input(device, features, indices, shape, batch=1):
    features = torch.tensor(features, dtype=torch.float32, device=device)
    return sp.SparseConvTensor(features, torch.tensor(indices, dtype=torch.int32, device=device), shape, batch)


def clone_without_cache(x):
    """Returns the same features and indices, without cached sites or maps."""
    return sp.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, x.batch_size)


def make_network(library=sp, bias=True):
    def make_block(conv):
        norm = nn.BatchNorm1d(conv.out_channels)
        for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(vector, 0.2, 1)
        return library.SparseSequential(conv, norm, nn.ReLU())

    return library.SparseSequential(
        make_block(library.SubMConv3d(3, 5, 3, bias=bias, indice_key="fine")),
        make_block(library.SparseConv3d(5, 3, 3, 2, 1, bias=False, indice_key="down")),
        make_block(library.SubMConv3d(3, 5, 3, bias=False)),
        make_block(library.SparseInverseConv3d(5, 3, 3, "down", bias=False)),
        library.SubMConv3d(3, 5, 1, indice_key="fine"),
    )


def find_first_rows(indices):
    """For each row, the first row at its site."""
    first = {}
    return torch.tensor([first.setdefault(tuple(site), row) for row, site in enumerate(indices.tolist())])


def scatter_to_dense(features, indices, shape, batch):
    """Returns a channels-first tensor of the first row at each site."""
    rows = find_first_rows(indices).unique()
    dense = features.new_zeros(batch, *shape, features.shape[1])
    return dense.index_put(tuple(indices[rows].long().T), features[rows]).movedim(-1, 1)


def gather_rows(dense, indices):
    return dense.movedim(1, -1)[tuple(indices.long().T)]


def compute_dense_conv(dense, weight, stride=1, padding=0, dilation=1):
    convolve = getattr(functional, f"conv{dense.dim() - 2}d")
    return convolve(dense, weight.movedim(-1, 1), None, stride, padding, dilation)


def compute_dense_transposed_conv(dense, weight, stride, padding, dilation, shape):
    convolve = getattr(functional, f"conv_transpose{dense.dim() - 2}d")
    output = convolve(dense, weight.movedim(-1, 0), None, stride, dilation=dilation)
    output = functional.pad(output, [0, 8] * len(shape))
    return output[(..., *(slice(start, start + size) for start, size in zip(padding, shape, strict=True)))]


def compute_relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / expected.norm())


def run_python(*arguments, **environment):
    """Returns the standard output of a Python subprocess, which must succeed."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return process.stdout
