"""The activations of spconv's `act_type`."""

import torch
from torch import Tensor

from ..dropin.cumm.tensorview.gemm import Activation


def apply_activation(features: Tensor, kind: Activation, alpha: float) -> Tensor:
    match Activation(kind):
        case Activation.ReLU:
            return torch.relu(features)
        case Activation.Sigmoid:
            return torch.sigmoid(features)
        case Activation.LeakyReLU:
            return torch.nn.functional.leaky_relu(features, alpha)
        case Activation.None_:
            return features
