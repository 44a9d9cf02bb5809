"""How a tensor among the results is obtained from an output of the engine."""

from __future__ import annotations

from typing import NamedTuple

from . import layout
from .graph import PLACEHOLDER_SIZES, Graph, Node, Rows
from .proxy import Content, Rearranged, View, get_value


class Output(NamedTuple):
    """A named result: `node` in the layout `form` of a model file, after `transposition` and then `views`.

    `factors` is the order of the result's row axes, other than the batch, and of its channels.
    """

    name: str
    node: Node
    form: str
    transposition: tuple[View, ...] = ()
    views: tuple[View, ...] = ()
    factors: layout.Pattern = ()
    # The shape of `form`. The views reshape to it if they change nothing.
    base_shape: tuple[int, ...] = ()
    # Whether it is an argument, which a compiled call returns itself.
    is_argument: bool = False

    def get_unconverted_form(self) -> str:
        """The form in which a compiled call receives it."""
        if self.form in ("channels_first", "channels_last"):
            return self.form
        assert self.node.level is not None
        return "sparse" if has_sites(self.node.graph, self.node.level) else "features"

    def get_views(self) -> list[View]:
        is_identity = not self.transposition and self.views[:1] == (("reshape", self.base_shape),)
        return [*self.transposition, *self.views[is_identity:]]


def has_sites(graph: Graph, rows: Rows) -> bool:
    return rows is graph.input_rows or rows.kind in ("convolved", "pruned", "union", "assigned")


def _create_reshape(shape: tuple[int, ...] | list[int]) -> View:
    return "reshape", tuple(-1 if size in PLACEHOLDER_SIZES else size for size in shape)


def create_output(name: str, content: Content) -> Output:
    value, extra_views = (content.value, content.views) if isinstance(content, Rearranged) else (get_value(content), ())
    node, sizes = value.to_node(), value.row_sizes
    assert value.rows is not None
    factors = layout.flatten_patterns(value.patterns, sizes)
    sample_factors = layout.create_pattern((factor for factor in factors if factor != ~0), sizes)
    row_factors, channel_count = [~axis for axis in range(len(sizes))], node.channel_count
    if not value.rows.is_dense:
        form = "vector" if value.shape == sizes else "features"
    elif len(sizes) > 1 and sample_factors == layout.create_pattern([channel_count, *row_factors[1:]], sizes):
        form = "channels_first"
    else:
        form = "channels_last"
    if node.method == "to_dense" and not node.settings:  # the engine writes either layout directly
        node = node.inputs[0]

    # The base has all channel factors in one axis. `order` has the index in `factors` of each factor of the base.
    split = 1 if form == "channels_first" else len(sizes)
    before, after = (
        [factors.index(each) for each in part if each in factors] for part in (row_factors[:split], row_factors[split:])
    )
    order = [*before, *(index for index, factor in enumerate(factors) if factor >= 0), *after]
    transposition: tuple[View, ...] = ()
    if order != sorted(order):
        factor_sizes = [layout.get_factor_size(factors[index], sizes) for index in order]
        transposition = _create_reshape(factor_sizes), ("permute", tuple(map(order.index, range(len(order)))))
    base_shape = sizes if form == "vector" else (*sizes[:split], channel_count, *sizes[split:])
    if value.rows.is_dense:
        views = (("reshape", value.shape), *extra_views)
        return Output(name, node, form, transposition, views, sample_factors, base_shape)
    return Output(
        name, node, form, transposition, (_create_reshape(value.shape),), factors, _create_reshape(base_shape)[1]
    )
