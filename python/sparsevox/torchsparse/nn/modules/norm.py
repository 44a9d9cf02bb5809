"""Normalization layers."""

from typing import Any

from torch import nn

from ...._lattice.batch_norm import try_batch_norm
from ...._lattice.rows import normalize_samples
from ...._torch.torch_compile import no_partial_graph
from .activation import FeaturesMixin


class BatchNorm(nn.BatchNorm1d):
    """`nn.BatchNorm1d` on the features."""

    def forward(self, input: Any) -> Any:
        feats = try_batch_norm(self, input.feats)
        return input._replace_features(super().forward(input.feats) if feats is None else feats)


class InstanceNorm(FeaturesMixin, nn.InstanceNorm1d):
    """`nn.InstanceNorm1d` on the features. As in TorchSparse, that normalizes each row over its channels."""


class GroupNorm(nn.GroupNorm):
    """Normalizes each group of channels over the rows of each sample."""

    @no_partial_graph
    def forward(self, input: Any) -> Any:
        if input.feats.shape[1] != self.num_channels:
            raise ValueError(f"input: expected {self.num_channels} channels, got {input.feats.shape[1]}")
        feats = normalize_samples(input.feats, input._get_coordinate_set().level, self.num_groups, self.eps)
        feats = feats * self.weight + self.bias if self.affine else feats
        return input._replace_features(feats.to(input.feats.dtype))
