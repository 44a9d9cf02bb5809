"""Rotated IoU, non-maximum suppression (NMS) and box decoders for PyTorch. See docs/detection.md.

A box is `[x, y, z, dx, dy, dz, yaw]`: its centre, its size, and its counterclockwise rotation about the z axis.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from . import _native, _torch  # noqa: F401

__all__ = [
    "AnchorDecoder",
    "CenterDecoder",
    "Detections",
    "Nms",
    "box_iou_3d",
    "box_iou_bev",
    "circle_nms",
    "rotated_nms",
    "unpack_boxes",
]

_ops = torch.ops.sparsevox


def box_iou_bev(first: Tensor, second: Tensor) -> Tensor:
    """Returns the float32 `[N, M]` bird's-eye-view IoU of `[N, 7]` and `[M, 7]` boxes. Further columns are ignored."""
    ious: Tensor = _ops.box_iou_bev(first, second)
    return ious


def box_iou_3d(first: Tensor, second: Tensor) -> Tensor:
    """Like `box_iou_bev`, for volumes."""
    ious: Tensor = _ops.box_iou_3d(first, second)
    return ious


def _remove_padding(indices: Tensor) -> Tensor:
    return indices[indices >= 0]


def rotated_nms(boxes: Tensor, scores: Tensor, iou_threshold: float, max_boxes: int | None = None) -> Tensor:
    """Returns the int32 indices of the boxes that remain after greedy NMS, in descending order of score.

    A box suppresses those whose `box_iou_bev` with it exceeds `iou_threshold`. With `max_boxes`, the result has that
    length and is padded with -1, so that the call does not synchronize.
    """
    indices: Tensor = _ops.rotated_nms(boxes, scores, iou_threshold, boxes.shape[0] if max_boxes is None else max_boxes)
    return _remove_padding(indices) if max_boxes is None else indices


def circle_nms(boxes: Tensor, scores: Tensor, radius: float, max_boxes: int | None = None) -> Tensor:
    """Like `rotated_nms`, but a box suppresses those whose centre is at most `radius` from its own, in x and y."""
    indices: Tensor = _ops.circle_nms(boxes, scores, radius, boxes.shape[0] if max_boxes is None else max_boxes)
    return _remove_padding(indices) if max_boxes is None else indices


class Detections(NamedTuple):
    """The `[N, 7]` boxes of one sample, or `[N, 9]` with velocities, their scores and their int64 labels."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor


def unpack_boxes(decoded: Tensor) -> list[Detections]:
    """Splits a decoder's `[batch, max_boxes, columns]` result into samples without padding. It synchronizes."""
    if decoded.ndim != 3 or decoded.shape[2] not in (9, 11):
        raise ValueError(f"decoded: expected shape [batch, max_boxes, 9 or 11], got {list(decoded.shape)}")
    counts = (decoded[..., -1] >= 0).sum(1).tolist()
    samples = [rows[:count] for rows, count in zip(decoded, counts, strict=True)]
    return [Detections(rows[:, :-2], rows[:, -2], rows[:, -1].long()) for rows in samples]


@dataclass(frozen=True)
class Nms:
    """The NMS of a decoder.

    Attributes:
        threshold: An IoU for the kind "rotated", or a distance for "circle". A sequence has one for each label.
        kind: The measure that `threshold` applies to.
        per_class: Whether a box suppresses only boxes with the same label.
        max_candidates: The number of highest-scoring boxes that enter one NMS.
        max_boxes: The maximum number of boxes that one NMS returns.
    """

    threshold: float | Sequence[float]
    kind: Literal["rotated", "circle"] = "rotated"
    per_class: bool = False
    max_candidates: int = 4096
    max_boxes: int = 500


def _convert_to_builtin(value: Any) -> Any:
    """Converts the NumPy arrays, scalars and tensors in a decoder's settings for `json.dumps`."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence):
        return list(value)
    raise TypeError(f"expected numbers or sequences of numbers in a decoder's settings, got {type(value).__name__}")


class _Decoder(torch.nn.Module):
    """A module that calls `torch.ops.sparsevox.decode_boxes` with the JSON in `settings`."""

    def __init__(self, kind: str, nms: Nms, **settings: Any) -> None:
        super().__init__()
        settings["nms"] = asdict(nms)
        settings["nms"]["thresholds"] = torch.as_tensor(settings["nms"].pop("threshold"), dtype=torch.float64).flatten()
        self.settings = json.dumps({kind: settings}, default=_convert_to_builtin)
        self.output_shape = tuple(_native.get_decoder_output_shape(self.settings))

    def extra_repr(self) -> str:
        return self.settings

    def _decode(self, maps: list[Tensor]) -> Tensor:
        decoded: Tensor = _ops.decode_boxes(maps, self.settings)
        return decoded


def _require_openpcdet_setting(name: str, actual: Any, *supported: Any) -> None:
    if actual not in supported:
        raise ValueError(f"{name}: expected {' or '.join(map(repr, supported))}, got {actual!r}")


class CenterDecoder(_Decoder):
    """Decodes the maps of a centre head into float32 `[batch, max_boxes, columns]`.

    Args:
        task_labels: For each task, the label of each heatmap channel.
        origin: The x and y of the lower corner of cell (0, 0).
        cell_size: The x and y extents of a cell.
        nms: The NMS of each task.
        top_k: The number of highest heatmap values that each task decodes.
        score_threshold: A box's heatmap score must exceed this value.
        peaks_only: Whether to ignore a heatmap value that has a greater one in its 3x3 neighborhood.
        center_range: The inclusive bounds of a box's centre: the minimum x, y and z, then the maximum.
        has_velocity: Whether each task has a velocity map.
        iou_exponents: For each label, the exponent `e` in the final score `score ** (1 - e) * iou ** e`.
    """

    def __init__(
        self,
        task_labels: Sequence[Sequence[int]],
        origin: Sequence[float],
        cell_size: Sequence[float],
        nms: Nms,
        *,
        top_k: int = 500,
        score_threshold: float = 0.1,
        peaks_only: bool = False,
        center_range: Sequence[float] | None = None,
        has_velocity: bool = False,
        iou_exponents: Sequence[float] | None = None,
    ) -> None:
        super().__init__(
            "center",
            nms,
            task_labels=task_labels,
            origin=origin,
            cell_size=cell_size,
            top_k=top_k,
            score_threshold=score_threshold,
            peaks_only=peaks_only,
            center_range=center_range,
            has_velocity=has_velocity,
            iou_exponents=iou_exponents,
        )
        self.map_names = ["hm", "center", "center_z", "dim", "rot"]
        self.map_names += ["vel"] * has_velocity + ["iou"] * (iou_exponents is not None)

    @classmethod
    def from_openpcdet(cls, head: Any) -> "CenterDecoder":
        """Returns the decoder of an OpenPCDet `CenterHead`."""
        config, head_config = head.model_cfg.POST_PROCESSING, head.separate_head_cfg
        nms_config, top_k = config.NMS_CONFIG, config.MAX_OBJ_PER_SAMPLE
        _require_openpcdet_setting("NMS_TYPE", nms_config.NMS_TYPE, "nms_gpu", "class_specific_nms")
        if nms_config.NMS_TYPE == "nms_gpu":
            nms = Nms(nms_config.NMS_THRESH, "rotated", False, nms_config.NMS_PRE_MAXSIZE, nms_config.NMS_POST_MAXSIZE)
        else:
            _require_openpcdet_setting("NMS_CONFIG.SCORE_THRESH", nms_config.get("SCORE_THRESH"), None)
            if min(nms_config.NMS_PRE_MAXSIZE) < top_k:
                raise ValueError(
                    f"NMS_PRE_MAXSIZE: expected values of at least {top_k}, got {nms_config.NMS_PRE_MAXSIZE}"
                )
            # OpenPCDet's class-specific NMS does not apply NMS_POST_MAXSIZE.
            nms = Nms(nms_config.NMS_THRESH, per_class=True, max_candidates=top_k, max_boxes=top_k)
        uses_iou = config.get("USE_IOU_TO_RECTIFY_SCORE", False) and "iou" in head_config.HEAD_DICT
        return cls(
            head.class_id_mapping_each_head,
            head.point_cloud_range[:2],
            [size * head.feature_map_stride for size in head.voxel_size[:2]],
            nms,
            top_k=top_k,
            score_threshold=config.SCORE_THRESH or 0.0,
            center_range=config.POST_CENTER_LIMIT_RANGE,
            has_velocity="vel" in head_config.HEAD_ORDER,
            iou_exponents=config.IOU_RECTIFIER if uses_iou else None,
        )

    def forward(self, tasks: Sequence[Mapping[str, Tensor] | Sequence[Tensor]]) -> Tensor:
        """Each task has raw `[batch, channels, height, width]` maps, with the keys or in the order of `map_names`."""
        maps: list[Tensor] = []
        for index, task in enumerate(tasks):
            if isinstance(task, Mapping) and all(name in task for name in self.map_names):
                maps += [task[name] for name in self.map_names]
            elif isinstance(task, Sequence) and len(task) == len(self.map_names):
                maps += task
            else:
                actual = list(task) if isinstance(task, Mapping) else f"a {type(task).__name__} of length {len(task)}"
                raise ValueError(f"tasks[{index}]: expected the maps {self.map_names}, got {actual}")
        if not maps:
            raise ValueError("tasks: expected at least 1 task, got 0")
        return self._decode(maps)


class AnchorDecoder(_Decoder):
    """Decodes the maps of an anchor head into float32 `[batch, max_boxes, columns]`.

    Args:
        anchors: The `[z, dx, dy, dz, yaw]` of each of a cell's anchors.
        class_count: The number of classes.
        origin: The x and y of the anchors of cell (0, 0).
        cell_size: The x and y distances between the anchors of adjacent cells.
        nms: With `per_class`, each class has a separate NMS. Otherwise an anchor has only its best class.
        score_threshold: The minimum score of a box.
        has_sincos_yaw: Whether the residual of the yaw is a cosine and a sine.
        has_velocity: Whether the residuals end with a velocity.
        direction_bin_count: The number of sectors of the direction classifier, or 0 if the head has none.
        direction_offset: The yaw at which sector 0 starts if `direction_limit_offset` is 0.
        direction_limit_offset: The fraction of a sector by which every sector starts earlier.
    """

    def __init__(
        self,
        anchors: Sequence[Sequence[float]],
        class_count: int,
        origin: Sequence[float],
        cell_size: Sequence[float],
        nms: Nms,
        *,
        score_threshold: float = 0.1,
        has_sincos_yaw: bool = False,
        has_velocity: bool = False,
        direction_bin_count: int = 0,
        direction_offset: float = 0.0,
        direction_limit_offset: float = 0.0,
    ) -> None:
        direction = {
            "bin_count": direction_bin_count,
            "offset": direction_offset,
            "limit_offset": direction_limit_offset,
        }
        super().__init__(
            "anchor",
            nms,
            anchors=anchors,
            class_count=class_count,
            origin=origin,
            cell_size=cell_size,
            score_threshold=score_threshold,
            has_sincos_yaw=has_sincos_yaw,
            has_velocity=has_velocity,
            direction=direction if direction_bin_count else None,
        )

    @classmethod
    def from_openpcdet(cls, head: Any, post_processing: Any) -> "AnchorDecoder":
        """Returns the decoder of an OpenPCDet `AnchorHeadSingle`, with the detector's `POST_PROCESSING` settings."""
        config, nms_config, coder = head.model_cfg, post_processing.NMS_CONFIG, head.box_coder
        _require_openpcdet_setting("USE_MULTIHEAD", head.use_multihead, False)
        _require_openpcdet_setting("BOX_CODER", type(coder).__name__, "ResidualCoder")
        _require_openpcdet_setting("code_size", coder.code_size - coder.encode_angle_by_sincos, 7, 9)
        _require_openpcdet_setting("NMS_TYPE", nms_config.NMS_TYPE, "nms_gpu")
        _require_openpcdet_setting("OUTPUT_RAW_SCORE", post_processing.get("OUTPUT_RAW_SCORE", False), False)

        # Each anchor set is [heights, rows, columns, sizes, rotations, values].
        _require_openpcdet_setting("len(anchor_bottom_heights)", max(len(anchors) for anchors in head.anchors), 1)
        anchors = torch.cat([anchors[0].flatten(2, 3) for anchors in head.anchors], dim=2).cpu().double()
        if not torch.equal(anchors[..., :2], anchors[:, :, :1, :2].expand_as(anchors[..., :2])):
            raise ValueError("align_center: expected the same value for all anchor sets, got different values")
        origin, interval_counts = anchors[0, 0, 0, :2], torch.tensor([anchors.shape[1] - 1, anchors.shape[0] - 1])
        return cls(
            anchors[0, 0, :, 2:7].tolist(),
            head.num_class,
            origin.tolist(),
            ((anchors[-1, -1, 0, :2] - origin) / interval_counts.clamp(min=1)).tolist(),
            Nms(
                nms_config.NMS_THRESH,
                per_class=nms_config.MULTI_CLASSES_NMS,
                max_candidates=nms_config.NMS_PRE_MAXSIZE,
                max_boxes=nms_config.NMS_POST_MAXSIZE,
            ),
            score_threshold=post_processing.SCORE_THRESH or 0.0,
            has_sincos_yaw=coder.encode_angle_by_sincos,
            has_velocity=coder.code_size >= 9,
            direction_bin_count=0 if head.conv_dir_cls is None else config.NUM_DIR_BINS,
            direction_offset=config.get("DIR_OFFSET", 0.0),
            direction_limit_offset=config.get("DIR_LIMIT_OFFSET", 0.0),
        )

    def forward(self, classes: Tensor, residuals: Tensor, directions: Tensor | None = None) -> Tensor:
        """Each map is the raw `[batch, anchors * values, height, width]` output of the head."""
        return self._decode([classes, residuals] if directions is None else [classes, residuals, directions])
