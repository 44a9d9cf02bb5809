"""The values of a convolution's `act_type`."""

from enum import Enum


class Activation(Enum):
    None_ = 0
    ReLU = 1
    Sigmoid = 2
    LeakyReLU = 3
