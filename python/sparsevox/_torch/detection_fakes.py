"""The result shapes of the operators on boxes, and their backward functions, which raise."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .._native import get_decoder_output_shape
from .tangents import TangentCheckingLibrary

_library = TangentCheckingLibrary("sparsevox")


def _make_iou_matrix(first: Tensor, second: Tensor) -> Tensor:
    return first.new_empty((first.shape[0], second.shape[0]), dtype=torch.float32)


def _make_kept_indices(boxes: Tensor, scores: Tensor, threshold: float, max_boxes: int) -> Tensor:
    return boxes.new_empty(max_boxes, dtype=torch.int32)


def _make_decoded_boxes(maps: list[Tensor], decoder: str) -> Tensor:
    return maps[0].new_empty((maps[0].shape[0], *get_decoder_output_shape(decoder)), dtype=torch.float32)


def _register_missing_backward(name: str) -> None:
    def raise_error(ctx: Any, gradient: Tensor) -> NoReturn:
        raise NotImplementedError(f"sparsevox::{name} has no gradient: detach its arguments or its result")

    torch.library.register_autograd(f"sparsevox::{name}", raise_error, lib=_library)


for _name in ("box_iou_bev", "box_iou_3d"):
    torch.library.register_fake(f"sparsevox::{_name}", _make_iou_matrix)
    _register_missing_backward(_name)
for _name in ("rotated_nms", "circle_nms"):
    torch.library.register_fake(f"sparsevox::{_name}", _make_kept_indices)
torch.library.register_fake("sparsevox::decode_boxes", _make_decoded_boxes)
_register_missing_backward("decode_boxes")
