"""Arithmetic, comparisons, logic and activations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .broadcasting import broadcast_values
from .errors import raise_unsupported
from .graph import Graph, Node
from .proxy import ProxyTensor, create_proxy, list_leaves, read
from .registry import Result, register_operation
from .value import Value, broadcast_constant

_UNARY_FUNCTIONS = (
    *("neg", "abs", "sign", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "erf", "floor", "ceil", "trunc"),
)
_PREDICATES = {"isnan": "is_nan", "isinf": "is_inf", "isfinite": "is_finite"}
_BINARY_FUNCTIONS = {
    **{name: name for name in ("remainder", "fmod", "minimum", "maximum", "atan2", "floor_divide")},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
    "mul": "multiply",
}
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_ACTIVATIONS = {name.lower(): name for name in ("Sigmoid", "Silu", "Tanh", "Mish", "Hardswish", "Hardsigmoid")}
# The layers whose kernels can apply a scale and a shift for each channel.
_AFFINE_PRODUCERS = ("conv", "inverse_conv", "conv_onto", "conv2d", "linear", "norm", "normalize_channels")


def _read_operand(graph: Graph, operand: Any, dtype: torch.dtype) -> Value:
    if not isinstance(operand, ProxyTensor):
        if isinstance(operand, complex):
            raise_unsupported("a complex constant")
        tensor = operand if isinstance(operand, Tensor) else torch.from_numpy(np.array(operand))
        return Value.from_constant(graph, tensor.to(dtype))
    return operand.read().cast(dtype)


def _get_number(graph: Graph, operand: Any) -> float | None:
    """The value of a Python number, or of a constant without axes that is not live."""
    if isinstance(operand, Tensor):
        is_variable = isinstance(operand, ProxyTensor) or (graph.live is not None and graph.live.find(operand))
        operand = None if is_variable or operand.dim() else operand.item()
    return operand if isinstance(operand, (int, float)) else None


def _to_nodes(values: Sequence[Value]) -> list[Node]:
    nodes = [value.to_operand() for value in values]
    if all(node.level is None for node in nodes):
        nodes[0] = broadcast_constant(nodes[0], values[0].rows)
    return nodes


def _add_layer(method: str, nodes: list[Node], like: Value, dtype: torch.dtype, **settings: Any) -> Value:
    channel_count = max(node.channel_count for node in nodes)
    node = like.graph.add_node(method, nodes, channel_count=channel_count, dtype=dtype, **settings)
    return Value.from_node(node, like.patterns)


def _try_add_affine_layer(function: str, nodes: list[Node]) -> Node | None:
    """A scale or a shift of a layer's result, as a `norm`, which becomes part of that layer's kernel."""
    x, constant = nodes if nodes[1].level is None or function == "subtract" else nodes[::-1]
    if function not in ("add", "subtract", "multiply") or constant.level or x.method not in _AFFINE_PRODUCERS:
        return None
    if x.graph.live is not None:  # a live constant has no values to test
        return None
    vector = constant.settings["values"].astype(np.float64) * (-1 if function == "subtract" else 1)
    # Folding a constant that is not finite into a neighbouring scale or shift would turn infinities into NaN.
    if len(vector) > x.channel_count or not (np.abs(vector) <= np.finfo(np.float32).max).all():
        return None
    vectors: Any = {"scale" if function == "multiply" else "shift": np.resize(vector, x.channel_count)}
    return x.graph.add_node("norm", [x], epsilon=0.0, **vectors)


def _add_binary(function: str, result: Result, a: Any, b: Any, dtype: torch.dtype | None = None) -> Value:
    """`dtype` is that of the operands, and by default the result's."""
    graph, dtype = result.graph, dtype or result.dtype
    values = broadcast_values([_read_operand(graph, operand, dtype) for operand in (a, b)], result.shape)
    nodes = _to_nodes(values)
    if dtype.itemsize == 2 and result.dtype == dtype and function in ("add", "subtract", "multiply", "divide"):
        # As in torch, these read a number with the precision of float32.
        for index, number in enumerate(_get_number(graph, operand) for operand in (a, b)):
            if number is not None and nodes[index].level is None:
                nodes[index] = graph.add_node(
                    "add_constant", channel_count=1, dtype=dtype, values=np.array([float(number)])
                )
    if dtype.is_floating_point and (affine := _try_add_affine_layer(function, nodes)):
        return Value.from_node(affine, values[0].patterns)
    has_equal_operands = all(node.level for node in nodes) and nodes[0].channel_count == nodes[1].channel_count
    if dtype.is_floating_point and has_equal_operands and function in ("add", "multiply"):
        return _add_layer(function, nodes, values[0], dtype)
    return _add_layer("binary", nodes, values[0], result.dtype, op=function)


def _add_unary(method: str, result: Result, x: ProxyTensor, dtype: torch.dtype | None = None, **settings: Any) -> Value:
    value = x.read().cast(dtype or result.dtype)
    return _add_layer(method, _to_nodes([value]), value, result.dtype, **settings)


def _add_activation(name: str, result: Result, x: ProxyTensor, *arguments: float) -> Value:
    return _add_unary("activation", result, x, name=name, arguments=list(map(float, arguments)))


def _get_common_dtype(a: Any, b: Any) -> torch.dtype:
    return torch.result_type(*(each.meta if isinstance(each, ProxyTensor) else each for each in (a, b)))


def _trace_comparison(function: str, result: Result, a: Any, b: Any) -> Value:
    return _add_binary(function, result._replace(dtype=torch.bool), a, b, _get_common_dtype(a, b))


def _trace_logic(function: str, result: Result, a: Any, b: Any) -> Value:
    return _add_binary(function, result._replace(dtype=torch.bool), a, b)


def _trace_arithmetic(function: str, result: Result, a: Any, b: Any, alpha: float = 1) -> Value:
    # An in-place operation computes in the operands' common dtype, which may be wider than the result's.
    result = result._replace(dtype=torch.promote_types(_get_common_dtype(a, b), result.dtype))
    if alpha != 1:
        b = (b.to(result.dtype) if isinstance(b, Tensor) else b) * alpha
    return _add_binary(function, result, a, b)


@register_operation("rsub")
def _trace_reflected_subtract(result: Result, a: Any, b: Any, alpha: float = 1) -> Value:
    return _trace_arithmetic("subtract", result, b, a, alpha)


@register_operation("div")
def _trace_divide(result: Result, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    return _trace_arithmetic(f"{rounding_mode}_divide" if rounding_mode else "divide", result, a, b)


@register_operation("pow")
def _trace_power(result: Result, a: Any, b: Any) -> Value:
    exponent = None if isinstance(b, Tensor) else b
    if exponent == 2:
        return _trace_arithmetic("multiply", result, a, a)
    if exponent in (0.5, -0.5):
        return _add_unary("unary", result, a, op="sqrt" if exponent == 0.5 else "rsqrt")
    return _trace_arithmetic("power", result, a, b)


@register_operation("round")
def _trace_round(result: Result, x: ProxyTensor, decimals: int = 0) -> Value:
    if decimals:
        raise_unsupported("`round` with `decimals`")
    return _add_unary("unary", result, x, op="round")


@register_operation("logical_not")
def _trace_logical_not(result: Result, x: ProxyTensor) -> Value:
    return _add_unary("unary", result._replace(dtype=torch.bool), x, op="not")


@register_operation("where")
def _trace_where(result: Result, condition: Tensor, a: Any, b: Any) -> Value:
    operands = [_read_operand(result.graph, each, result.dtype) for each in (a, b)]
    values = broadcast_values([read(result.graph, condition).cast(torch.bool), *operands], result.shape)
    return _add_layer("select", _to_nodes(values), values[0], result.dtype)


@register_operation("masked_fill")
def _trace_masked_fill(result: Result, x: Tensor, mask: Tensor, fill_value: Any) -> Value:
    return _trace_where(result, mask, fill_value, x)


def _measure_clamp_gradient(bound: float | Tensor) -> float:
    """Returns the gradient of `clamp` at its bound, which differs between versions of torch."""
    with torch.inference_mode(False), torch.enable_grad():
        result: Any = torch.zeros((), device="cpu", requires_grad=True).clamp(min=bound)
        return float(list_leaves(result.grad_fn(torch.ones_like(result)))[0])


_SCALAR_BOUND_GRADIENT = _measure_clamp_gradient(0)
_TENSOR_BOUND_GRADIENT = _measure_clamp_gradient(torch.zeros((), device="cpu"))


@register_operation("clamp")
def _trace_clamp(result: Result, x: Any, lower: Any = None, upper: Any = None) -> Any:
    for function, bound in (("maximum", lower), ("minimum", upper)):
        if bound is not None:
            clamped = create_proxy(_add_binary(function, result, x, bound))
            gradient = _TENSOR_BOUND_GRADIENT if isinstance(bound, Tensor) else _SCALAR_BOUND_GRADIENT
            # At a tie, a maximum or a minimum passes half of the gradient.
            is_exact = gradient == 0.5 or not clamped.get_requires_grad()
            x = clamped if is_exact else torch.where(x == bound, x if gradient else x.detach(), clamped)
    return x


@register_operation("hardtanh")
def _trace_hardtanh(_: Result, x: ProxyTensor, lower: float = -1, upper: float = 1) -> Tensor:
    if x.get_requires_grad():  # the gradient at a bound is zero
        return torch.where(x <= lower, lower, torch.where(x >= upper, upper, x))
    return x.clamp(lower, upper)


@register_operation("relu")
def _trace_relu(result: Result, x: ProxyTensor) -> Value:
    return (
        _add_activation("Relu", result, x) if result.dtype.is_floating_point else _add_binary("maximum", result, x, 0)
    )


@register_operation("leaky_relu")
def _trace_leaky_relu(result: Result, x: ProxyTensor, slope: float = 0.01) -> Value:
    return _add_activation("LeakyRelu", result, x, slope)


@register_operation("gelu")
def _trace_gelu(result: Result, x: ProxyTensor, approximate: str = "none") -> Value:
    return _add_activation("GeluTanh" if approximate == "tanh" else "Gelu", result, x)


@register_operation("elu")
def _trace_elu(result: Result, x: ProxyTensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    if input_scale != 1:
        return torch.where(x > 0, x, (mask_operand(x, x > 0) * input_scale).expm1() * alpha) * scale
    activated = create_proxy(_add_activation("Elu", result, x, alpha))
    return activated if scale == 1 else activated * scale


@register_operation("softplus")
def _trace_softplus(result: Result, x: ProxyTensor, beta: float = 1, threshold: float = 20) -> Any:
    if (beta, threshold) == (1, 20):
        return _add_activation("Softplus", result, x)
    scaled = widen(x) * beta
    return torch.where(scaled > threshold, x, mask_operand(scaled, scaled > threshold).exp().log1p() / beta)


@register_operation("prelu")
def _trace_prelu(_: Result, x: Tensor, weight: Tensor) -> Tensor:
    return torch.where(x > 0, x, x * weight.reshape(-1, *[1] * (x.dim() - 2)))


@register_operation("nan_to_num")
def _trace_nan_to_num(result: Result, x: Tensor, nan: Any = None, positive: Any = None, negative: Any = None) -> Tensor:
    if not result.dtype.is_floating_point:
        return x
    limit = torch.finfo(result.dtype).max
    infinite = torch.where(x == -math.inf, -limit if negative is None else negative, x)
    return torch.where(
        x.isnan(), nan or 0.0, torch.where(x == math.inf, limit if positive is None else positive, infinite)
    )


def mask_operand(x: Tensor, is_unused: Tensor) -> Tensor:
    """If `x` requires a gradient, replaces its unused elements by 1, so that no infinite derivative multiplies 0."""
    return torch.where(is_unused, 1, x) if isinstance(x, ProxyTensor) and x.get_requires_grad() else x


def widen(x: Tensor) -> Tensor:
    """Converts to the dtype in which torch's kernels compute intermediate results."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


# Operations that are expressions in those above.
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "clamp_min": lambda x, bound: x.clamp(min=bound),
    "clamp_max": lambda x, bound: x.clamp(max=bound),
    "celu": lambda x, alpha=1: functional.elu(widen(x) / alpha) * alpha,
    "threshold": lambda x, threshold, value: torch.where(x <= threshold, value, x),
    "hardshrink": lambda x, bound=0.5: torch.where(x.abs() <= bound, 0, x),
    "softshrink": lambda x, bound=0.5: x - torch.where(x.abs() <= bound, x, x.clamp(-bound, bound)),
    "log_sigmoid": lambda x: -functional.softplus(-x),
    "glu": lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid(),
    "sinh": lambda x: (widen(x).expm1() - (-widen(x)).expm1()) / 2,
    "cosh": lambda x: (widen(x).exp() + (-widen(x)).exp()) / 2,
    "hypot": lambda a, b: (a.double().square() + b.double().square()).sqrt(),
    "channel_shuffle": lambda x, groups: x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2),
    "frac": lambda x: x - x.trunc(),
    "logit": lambda x, eps=None: (lambda p: (p / (1 - p)).log())(
        widen(x) if eps is None else widen(x).clamp(eps, 1 - eps)
    ),
    "lerp": lambda start, end, weight: start + weight * (widen(end) - start),
    "addcmul": lambda x, a, b, value=1: x + widen(a) * b * value,
    "addcdiv": lambda x, a, b, value=1: x + widen(a) / b * value,
    "__lshift__": lambda x, count: x * 2**count,
    "__rshift__": lambda x, count: x // 2**count,
}


def _trace_formula(formula: Callable[..., Tensor], _: Result, *args: Any, **kwargs: Any) -> Tensor:
    return formula(*args, **kwargs)


for _name in _UNARY_FUNCTIONS:
    register_operation(_name)(partial(_add_unary, "unary", op=_name))
register_operation("bitwise_not")(partial(_add_unary, "unary", op="not"))
for _name, _function in _PREDICATES.items():
    register_operation(_name)(lambda result, x, op=_function: _add_unary("unary", result, x, x.dtype, op=op))
for _name, _function in {**_BINARY_FUNCTIONS, "add": "add", "sub": "subtract"}.items():
    register_operation(_name)(partial(_trace_arithmetic, _function))
for _name, _function in _COMPARISONS.items():
    register_operation(_name)(partial(_trace_comparison, _function))
for _function in ("and", "or", "xor"):
    register_operation(f"logical_{_function}")(partial(_trace_logic, _function))
for _name, _function in _ACTIVATIONS.items():
    register_operation(_name)(partial(_add_activation, _function))
for _name, _formula in _FORMULAS.items():
    register_operation(_name)(partial(_trace_formula, _formula))
