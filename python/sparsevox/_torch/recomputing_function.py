"""Exposes a differentiable function as a `torch.autograd.Function`, which programs can subclass."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def make_forward(operation: Callable[..., Tensor]) -> Any:
    """Returns the `forward` of a `RecomputingFunction`. Its parameters after `ctx` are those of `operation`."""

    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Tensor:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = bound.args
        device = arguments[0].device.type
        ctx.operation = operation
        ctx.autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        ctx.constants = [None if isinstance(value, Tensor) else value for value in arguments]
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in arguments))
        return operation(*arguments)

    signature = inspect.signature(operation)
    parameters = [inspect.signature(forward).parameters["ctx"], *signature.parameters.values()]
    forward.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return staticmethod(forward)


class RecomputingFunction(torch.autograd.Function):
    """The backward pass calls the operation again and differentiates it."""

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad(), torch.autocast(*ctx.autocast):
            # Each argument gets its own view, so that the gradients of aliased or dependent arguments are separate.
            saved = zip(ctx.saved_tensors, ctx.constants, strict=True)
            arguments = [constant if tensor is None else tensor.view_as(tensor) for tensor, constant in saved]
            output = ctx.operation(*arguments)
        is_input = [isinstance(value, Tensor) and value.requires_grad for value in arguments]
        inputs = [value for value, selected in zip(arguments, is_input, strict=True) if selected]
        gradients = iter(torch.autograd.grad(output, inputs, grad_output, create_graph=torch.is_grad_enabled()))
        return tuple(next(gradients) if selected else None for selected in is_input)
