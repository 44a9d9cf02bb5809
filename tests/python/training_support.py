"""Comparisons of a trainable module with a copy of its model that runs eagerly."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

import sparsevox.pytorch as sp
from compile_support import name_tensors
from support import make_random_input


class Program(sp.SparseModule):
    """Returns `function(self, x, ...)`, where `x` is the result of a convolution. `members` become attributes."""

    def __init__(self, function, **members):
        super().__init__()
        self.stem, self.function = sp.SubMConv3d(3, 5, 3, indice_key="stem"), function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x, *arguments):
        return self.function(self, self.stem(x), *arguments)


def make_parameter(*shape):
    return nn.Parameter(torch.randn(shape))


def make_frame(device, rows=60, dtype=torch.float64, requires_grad=False, **options):
    x = make_random_input(device, shape=(4, 6, 5), rows=rows, dtype=dtype, **options)
    x.features.requires_grad_(requires_grad)
    return x


def compile_with_reference(model, device, *arguments, dtype=torch.float64):
    """Returns the compiled model and an eager copy."""
    reference = copy.deepcopy(model.to(device, dtype))
    return sp.compile(model, *(arguments or [make_frame(device, 30, dtype)])), reference


def compute_loss(result):
    """A sum with a different weight for each element, which no normalization makes constant."""
    loss = 0
    for tensor in name_tensors(result).values():
        if tensor.is_floating_point():
            weights = torch.arange(tensor.numel(), device=tensor.device, dtype=torch.float64).cos()
            loss = loss + (tensor.flatten() * weights).sum()
    return loss


def get_gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def run_step(module, *arguments):
    """Returns the results, the gradients and the state after a forward and a backward pass."""
    inputs = [tensor for tensor in name_tensors(arguments).values() if tensor.requires_grad]
    module.zero_grad()
    for tensor in inputs:
        tensor.grad = None
    result = module(*arguments)
    if (loss := compute_loss(result)).requires_grad:
        loss.backward()
    return {
        "results": name_tensors(result),
        "requires_grad": {name: tensor.requires_grad for name, tensor in name_tensors(result).items()},
        "gradients": get_gradients(module),
        "input gradients": [tensor.grad for tensor in inputs],
        "state": copy.deepcopy(module.state_dict()),
    }


def assert_steps_match(compiled, reference, *arguments):
    assert_close(run_step(compiled, *arguments), run_step(reference, *arguments))
