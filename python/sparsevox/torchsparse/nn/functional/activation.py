"""Activations. As in TorchSparse, they modify the features by default."""

from torch.nn import functional

from ...tensor import SparseTensor


def relu(input: SparseTensor, inplace: bool = True) -> SparseTensor:
    return input._replace_features(functional.relu(input.feats, inplace))


def silu(input: SparseTensor, inplace: bool = True) -> SparseTensor:
    return input._replace_features(functional.silu(input.feats, inplace))


def leaky_relu(input: SparseTensor, negative_slope: float = 0.1, inplace: bool = True) -> SparseTensor:
    return input._replace_features(functional.leaky_relu(input.feats, negative_slope, inplace))
