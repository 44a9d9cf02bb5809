"""The operators that only `_lattice` calls, and the functions of `_lattice.tracing`."""

from math import prod

from torch import Tensor

from . import layout
from .context import Context
from .elementwise_handlers import widen
from .errors import UnsupportedError
from .index_handlers import scatter_rows
from .proxy import Buffer, ProxyTensor, create_proxy, read
from .queries import QUERIES, is_in_prelude
from .registry import OPERATORS, register_operator
from .sites import add_own_row_index
from .value import Value


@register_operator("interpolate")
def _trace_interpolate(x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    columns = range(index.shape[1])
    terms: list[Tensor] = [widen(OPERATORS["gather"](x, index[:, k])) * weights[:, k, None] for k in columns]
    return sum(terms[1:], terms[0]).to(x.dtype)


@register_operator("normalize_samples")
def _trace_normalize_samples(x: Tensor, index: Tensor, batch_size: int, group_count: int, epsilon: float) -> Tensor:
    def compute_means(matrix: Tensor) -> Tensor:
        means: Tensor = OPERATORS["scatter"](matrix, index, batch_size, "mean")
        groups: Tensor = means.unflatten(1, (group_count, -1))
        return means if group_count == x.shape[1] else groups.mean(2, keepdim=True).expand_as(groups).flatten(1)

    centered = widen(x) - compute_means(widen(x))[index]
    return (centered * (compute_means(centered * centered) + epsilon).rsqrt()[index]).to(x.dtype)


def _trace_row_indices(context: Context, sites_part: ProxyTensor) -> ProxyTensor:
    return create_proxy(Value.from_node(add_own_row_index(context.graph, sites_part.level), ((~0,),)))


def _trace_maxima(context: Context, x: Tensor, index: ProxyTensor, zeros: Tensor) -> ProxyTensor:
    return create_proxy(scatter_rows(read(context.graph, x), index.read(), zeros.shape[0], "max"))


def _may_require_grad(context: Context, slot: int) -> bool:
    """Whether the prelude reads a tensor that requires a gradient, to compute `slot` or its guards."""
    program = context.prelude.create_program([slot], [])
    assert program is not None
    arguments = {path: proxy for proxies in context.arguments_by_rows.values() for path, proxy in proxies.items()}
    if any(arguments[path].buffer.requires_grad for path in program.list_argument_paths()):
        return True
    return any(isinstance(constant, Tensor) and constant.requires_grad for constant in program.list_constants())


def _trace_derived_input(context: Context, x: ProxyTensor) -> ProxyTensor:
    graph, rows = context.graph, context.graph.rows_by_size.get(x.meta.shape[0])
    if not is_in_prelude(x) or rows is None or not isinstance(x.get_content(), UnsupportedError):
        return x
    assert x.slot is not None
    if graph.tracks_gradients and _may_require_grad(context, x.slot):
        return x
    name, item_shape = f"derived_{len(context.derived_inputs)}", tuple(x.meta.shape[1:])
    node = graph.add_node(
        "add_input", level=rows, channel_count=prod(item_shape), dtype=x.meta.dtype, name=name, item_shape=item_shape
    )
    value = Value.from_node(node, layout.create_patterns([~0, *item_shape], rows.sizes))
    # A copy, which the model's later writes to `x` do not reach.
    copy = ProxyTensor.create(graph, x.meta, Buffer(value, is_in_prelude=True), x.device)
    context.prelude.add_step(context.prelude.create_step(Tensor.clone, [x], {}), copy)
    assert copy.slot is not None
    context.derived_inputs[name] = copy.slot
    return copy


QUERIES.update(create_row_indices=_trace_row_indices, pass_to_engine=_trace_derived_input, scatter_maxima=_trace_maxima)
