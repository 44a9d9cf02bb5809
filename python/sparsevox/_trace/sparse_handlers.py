"""The operators that sparse layers call. Sites and kernel maps are lists of proxies that hold their `level`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import _native
from .._torch.geometry import Geometry, infer_output_shape
from .context import Context
from .elementwise_handlers import widen
from .errors import UnsupportedError, raise_unsupported
from .graph import Graph, Rows, add_coordinates
from .index_handlers import scatter_rows
from .proxy import Buffer, ProxyTensor, create_meta, create_proxy, read
from .queries import is_in_prelude
from .registry import register_operator
from .sites import (
    add_resample,
    add_row_index,
    assign_sites,
    find_batch_column,
    find_row_index,
    find_sites,
    get_features_node,
    get_union_sites,
    is_same_shape,
    strip_integer_casts,
)
from .symbols import SymbolicRowCount, get_example_value
from .value import Value

Parts = list[ProxyTensor]
# A trainer reads a parameter of at most this many axes with any strides.
_MAX_STRIDED_RANK = 5


def _create_parts(
    graph: Graph, level: Rows, buffer_count: int = _native.SITES_BUFFER_COUNT, metadata: Any = None
) -> Parts:
    meta = create_meta((*level.sizes, 1 + len(level.shape)), torch.int32)

    def read_parts() -> Value:
        raise_unsupported("reading the buffers of sites or of a kernel map")

    return [ProxyTensor.create(graph, meta, Buffer(read_parts), graph.device, level=level, metadata=metadata)] * (
        2 + buffer_count
    )


def register_input_sites(context: Context, indices: ProxyTensor, batch_size: int, shape: Sequence[Any]) -> None:
    """The first indices that the model uses become the input's. They are an argument, or the prelude derives them."""
    graph, content = context.graph, indices.get_content()
    source = strip_integer_casts(content.to_node()) if isinstance(content, Value) else None
    while source is not None and source.method == "prune":
        source = strip_integer_casts(source.inputs[0])
    if source is not None and source.method == "add_input" and len(source.settings["item_shape"]) == 1:
        graph.indices_input, rows = source, source.level
    elif is_in_prelude(indices):
        context.indices_slot = indices.slot
        rows = context.rows_by_count.get(len(context.prelude.get_value(indices.slot or 0)))
    else:
        indices.read()
        raise_unsupported("first indices that are not computed from the arguments alone")
    if rows is None or rows.kind != "argument":
        raise_unsupported("first indices that do not have the rows of an argument")
    graph.input_rows, graph.batch_size, graph.device, rows.own_shape = rows, batch_size, indices.device, list(shape)
    if context.indices_slot is not None:
        # Other views of its buffer keep their content. Later writes to the buffer must not reach the engine's input.
        indices.buffer.is_in_prelude = indices.buffer.source is not None
        coordinates = Value.from_node(add_coordinates(graph, rows))
        if indices.views:
            buffer, version = indices.buffer, indices.buffer.version
            changed = UnsupportedError("writing into indices that are a view")
            indices.views = (lambda _: coordinates if buffer.version == version else changed,)
        else:
            indices.buffer.content = coordinates


@register_operator("sites")
def _trace_sites(indices: ProxyTensor, batch_size: int, shape: list[Any], strict: bool = False) -> Parts:
    graph = indices.graph
    if strict:
        raise_unsupported("`strict=True`")
    if batch_size != graph.batch_size:
        raise_unsupported("indices that move to another batch size")
    node = indices.read().to_node()
    sites = find_sites(node)
    if sites is not None and sites.kind == "union" and not sites.shape:  # the result of `unique`
        sites.shape.extend(map(int, shape))
    if sites is None or not is_same_shape(sites.shape, shape):
        sites = assign_sites(graph, node, list(map(int, shape)))
    return _create_parts(graph, sites)


@register_operator("output_sites")
def _trace_output_sites(sites: Parts, *settings: Any) -> Parts:
    graph, source, geometry = sites[0].graph, sites[0].level, Geometry(*settings)
    _native.compute_output_shape(list(map(get_example_value, source.shape)), geometry)
    level = graph.get_rows("convolved", [source], tuple(geometry), own_shape=infer_output_shape(source.shape, geometry))
    return _create_parts(graph, level)


@register_operator("site_indices")
def _trace_site_indices(sites: Parts) -> ProxyTensor:
    return create_proxy(Value.from_node(add_coordinates(sites[0].graph, sites[0].level)))


@register_operator("kernel_map")
def _trace_kernel_map(input: Parts, output: Parts, *settings: Any) -> Parts:
    graph, source, target = input[0].graph, input[0].level, output[0].level
    geometry, is_inverse = Geometry(*settings[:6]), any(settings[6:7])
    fine, coarse = (target, source) if is_inverse else (source, target)
    if geometry.kind != "submanifold":
        has_default_sites = coarse.key == graph.compute_rows_key("convolved", [fine], tuple(geometry))
    elif source is target and input[0] is not output[0] and all(size % 2 for size in geometry.kernel):
        # Between two copies of the same sites, the centre tap too reads the first of duplicate rows.
        padding = tuple(size // 2 * step for size, step in zip(geometry.kernel, geometry.dilation, strict=True))
        has_default_sites, geometry = False, geometry._replace(kind="strided", padding=padding)
    else:
        has_default_sites = source is target
    method = "conv_onto" if not has_default_sites else "inverse_conv" if is_inverse else "conv"
    return _create_parts(graph, target, _native.MAP_BUFFER_COUNT, (source, geometry, is_inverse, method))


@register_operator("conv")
def _trace_conv(x: Tensor, weight: Tensor, map: Parts, bias: Tensor | None = None, groups: int = 1) -> ProxyTensor:
    graph, level, (source, geometry, is_inverse, method) = map[0].graph, map[0].level, map[0].metadata
    inputs: list[Any] = [get_features_node(read(graph, x), source)]
    if not x.is_floating_point():
        raise_unsupported(f"a layer on {x.dtype}")
    if x.shape[1] != weight.shape[-1] * groups:
        raise ValueError(f"features: expected {weight.shape[-1] * groups} channels, got {x.shape[1]}")
    weight = weight.reshape(len(weight), *geometry.kernel, weight.shape[-1])
    settings: dict[str, Any] = {
        "weight": weight.contiguous() if weight.dim() > _MAX_STRIDED_RANK else weight,
        "bias": bias,
        "groups": groups,
    }
    if method != "inverse_conv":
        settings["geometry"] = (geometry, is_inverse) if method == "conv_onto" else geometry
    inputs += [level] if method == "conv_onto" else []
    return create_proxy(
        Value.from_node(graph.add_node(method, inputs, level=level, channel_count=len(weight), **settings))
    )


@register_operator("fused_conv")
def _trace_fused_conv(x: Tensor, weight: Tensor, map: Parts, bias: Tensor | None, *epilogue: Any) -> Tensor:
    mean, variance, scale, shift, epsilon, slope, residual, groups = epilogue
    node = _trace_conv(x, weight, map, bias, groups).read().to_node()
    if variance is not None:
        node = node.graph.add_node(
            "norm", [node], epsilon=epsilon, mean=mean, variance=variance, scale=scale, shift=shift
        )
    result: Tensor = create_proxy(Value.from_node(node))
    result = result if residual is None else result + residual
    return result if slope == 1 else result.relu() if slope == 0 else functional.leaky_relu(result, slope)


def _pool_by_convolution(x: Tensor, map: Parts, reduce: str) -> Tensor:
    """A graph pools only onto the output sites of a geometry, but convolves onto any."""
    if reduce in ("max", "first_max"):
        raise_unsupported("max pooling between sites that its geometry does not connect")

    def sum_windows(matrix: Tensor) -> Tensor:
        weight = torch.ones(matrix.shape[1], *map[0].metadata[1].kernel, 1, dtype=matrix.dtype)
        return _trace_conv(matrix, weight, map, groups=matrix.shape[1])

    sums = sum_windows(widen(x))
    return (sums if reduce == "sum" else sums / sum_windows(torch.ones_like(widen(x)[:, :1])).clamp(min=1)).to(x.dtype)


@register_operator("pool")
def _trace_pool(x: Tensor, map: Parts, reduce: str) -> Tensor:
    graph, (source, geometry, _, method) = map[0].graph, map[0].metadata
    if method != "conv":
        return _pool_by_convolution(x, map, reduce)
    inputs = [get_features_node(read(graph, x), source)]
    if reduce == "first_max":
        node = graph.add_node("first_max_pool", inputs, level=map[0].level, geometry=geometry)
    else:
        node = graph.add_node("pool", inputs, level=map[0].level, geometry=geometry, reduce=reduce)
    return create_proxy(Value.from_node(node))


@register_operator("to_dense")
def _trace_to_dense(x: Tensor, sites: Parts, batch_size: int, shape: list[Any], channels_first: bool) -> ProxyTensor:
    graph = sites[0].graph
    node = graph.add_node(
        "to_dense", [get_features_node(read(graph, x), sites[0].level)], level=graph.get_dense_rows(shape)
    )
    value = Value.from_node(node)
    return create_proxy(value.permute([0, 1 + len(shape), *range(1, 1 + len(shape))]) if channels_first else value)


@register_operator("union_sites")
def _trace_union_sites(parts: Parts) -> Parts:
    return _create_parts(parts[0].graph, get_union_sites(parts[0].graph, [part.level for part in parts]))


@register_operator("rows_of")
def _trace_rows_of(sites: Parts, other: Parts) -> ProxyTensor:
    return create_proxy(
        Value.from_node(add_row_index(sites[0].graph, other[0].level, sites[0].level, torch.int32), ((~0,),))
    )


@register_operator("gather")
def _trace_gather(x: Tensor, index: Tensor) -> Tensor:
    if not isinstance(index, ProxyTensor) or not isinstance(x, ProxyTensor):
        raise_unsupported("`sparsevox.gather` of a constant, or by a constant index")
    if row_index := find_row_index(index.read()):
        node = add_resample(get_features_node(x.read(), row_index[1]), row_index[1], row_index[0])
        return create_proxy(Value.from_node(node))
    if index.dtype == torch.bool or find_batch_column(index.read()):
        return x[index]
    # A negative index selects zeros.
    return x[index.clamp(min=0)].masked_fill(index[:, None] < 0, 0)


@register_operator("scatter")
def _trace_scatter(x: Tensor, index: Tensor, row_count: Any, reduce: str) -> ProxyTensor:
    value = index.read() if isinstance(index, ProxyTensor) else None
    # The operator skips a negative index, which a layer would count from the last row.
    if value is None or not (find_row_index(value) or find_batch_column(value)):
        raise_unsupported("`sparsevox.scatter` by an index that is neither the batch index nor comes from `rows_of`")
    if isinstance(row_count, SymbolicRowCount):
        value.graph.rows_by_size[row_count.rows.sizes[0]] = row_count.rows
        row_count = row_count.rows.sizes[0] * row_count.factor
    return create_proxy(scatter_rows(read(value.graph, x), value, row_count, reduce))
