"""torch's activations, on the features."""

from typing import Any

from torch import nn


class FeaturesMixin(nn.Module):
    """Applies the next class in the method resolution order to the features."""

    def forward(self, input: Any) -> Any:
        return input._replace_features(super().forward(input.feats))


class ReLU(nn.ReLU):
    """`nn.ReLU` on the features."""

    def forward(self, input: Any) -> Any:
        return input._replace_features(input.feats.relu_() if self.inplace else input.feats.relu())


class LeakyReLU(FeaturesMixin, nn.LeakyReLU):
    """`nn.LeakyReLU` on the features."""


class SiLU(FeaturesMixin, nn.SiLU):
    """`nn.SiLU` on the features."""
