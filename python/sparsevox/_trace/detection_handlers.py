"""The decoding of a detection head's maps."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._native import get_decoder_output_shape
from .dense_handlers import get_map_node
from .proxy import ProxyTensor, create_proxy
from .registry import register_operator
from .value import Value


@register_operator("decode_boxes")
def _trace_decode_boxes(maps: Sequence[Tensor], decoder: str) -> ProxyTensor:
    nodes = [get_map_node(x) for x in maps]
    graph, (max_boxes, column_count) = nodes[0].graph, get_decoder_output_shape(decoder)
    rows = graph.get_dense_rows([max_boxes], maps[0].shape[0])
    node = graph.add_node(
        "decode_boxes", [nodes], level=rows, channel_count=column_count, dtype=torch.float32, decoder_json=decoder
    )
    return create_proxy(Value.from_node(node))
