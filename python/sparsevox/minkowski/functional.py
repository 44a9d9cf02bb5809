"""The row-wise functions and the losses of `torch.nn.functional`, on the features of their first argument."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.nn import functional

from .._lattice.names import define_missing_name_handler
from .tensor import Tensor

_ROW_FUNCTIONS = (
    "alpha_dropout batch_norm celu dropout elu gelu glu gumbel_softmax hardshrink hardsigmoid hardswish hardtanh "
    "leaky_relu linear log_softmax logsigmoid normalize prelu relu relu6 rrelu selu sigmoid silu softmax softmin "
    "softplus softshrink softsign tanh tanhshrink threshold"
)
_LOSSES = (
    "binary_cross_entropy binary_cross_entropy_with_logits cross_entropy hinge_embedding_loss kl_div l1_loss mse_loss "
    "multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss nll_loss poisson_nll_loss smooth_l1_loss "
    "soft_margin_loss"
)


def _define_function(name: str, is_loss: bool) -> Callable[..., Any]:
    function = getattr(functional, name)

    def apply(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = function(input._F, *args, **kwargs)
        return result if is_loss else input._replace_features(result)

    apply.__name__ = apply.__qualname__ = name
    apply.__doc__ = f"`torch.nn.functional.{name}` of the features."
    return apply


globals().update({name: _define_function(name, False) for name in _ROW_FUNCTIONS.split()})
globals().update({name: _define_function(name, True) for name in _LOSSES.split()})
__getattr__ = define_missing_name_handler(__name__, "minkowski.md")
