"""Trains a small centre-head detector on simulated streets, and saves one model file that goes from points to boxes.

It prints the precision and the recall of that file on unseen streets. `sparsevox run`, Rust and C also run the file.
"""

from __future__ import annotations

import argparse
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import trange

import sparsevox
import sparsevox.pytorch as spconv
from sparsevox.detection import CenterDecoder, Detections, Nms, box_iou_bev, unpack_boxes


class ObjectClass(NamedTuple):
    name: str
    size: tuple[float, float, float]
    max_count: int  # In one street.
    min_iou: float  # The bird's-eye-view IoU that a correct detection needs.


class Street(NamedTuple):
    points: Tensor  # [N, 3]
    boxes: Tensor  # [M, 7]
    labels: Tensor  # [M]


CLASSES = [
    ObjectClass("car", (4.3, 1.8, 1.5), 12, 0.5),
    ObjectClass("truck", (7.0, 2.4, 2.8), 2, 0.5),
    ObjectClass("pedestrian", (0.7, 0.7, 1.75), 8, 0.25),
]
GROUND_Z, MIN_OBJECT_POINTS = -1.9, 10
VOXEL_SIZE, POINT_RANGE, GRID_SHAPE = [0.2, 0.2, 0.25], [-25.6, -12.8, -2.2, 25.6, 12.8, 1.8], [16, 128, 256]
CELL_SIZE, MAP_HEIGHT, MAP_WIDTH = 0.8, 32, 64


def sample_boxes(count: int, size: tuple[float, float, float], max_yaw: float) -> Tensor:
    """Returns boxes that stand on the ground, with sizes within 10% of `size`."""
    sizes = torch.tensor(size) * (0.9 + 0.2 * torch.rand(count, 3))
    x, y, yaw = ((2 * torch.rand(count, 3) - 1) * torch.tensor([23, 9.5, max_yaw])).T
    return torch.column_stack([x, y, GROUND_Z + sizes[:, 2] / 2, sizes, yaw])


def cast_rays(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the points of a 40-beam LiDAR at the origin, and the index of each point's box, or -1 for the ground."""
    pitch, azimuth = torch.cartesian_prod(torch.linspace(-0.42, 0.08, 40), torch.arange(600) * math.tau / 600).T
    rays = torch.stack([pitch.cos() * azimuth.cos(), pitch.cos() * azimuth.sin(), pitch.sin()])
    distances, box_indices = GROUND_Z / rays[2].clamp(max=-1e-3), torch.full((rays.shape[1],), -1)
    for index, box in enumerate(boxes):
        # Intersect the rays with the box's three slabs, in the box's frame.
        cos, sin = math.cos(box[6]), math.sin(box[6])
        rotation, half_size = torch.tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]), box[3:6, None] / 2
        center, directions = rotation @ box[:3, None], rotation @ rays
        middles, half_lengths = center / directions, half_size / directions.abs()
        entries, exits = (middles - half_lengths).amax(0), (middles + half_lengths).amin(0)
        is_hit = (entries > 0) & (entries < exits) & (entries < distances)
        distances, box_indices = entries.where(is_hit, distances), box_indices.masked_fill(is_hit, index)
    return (rays * (distances + 0.02 * torch.randn_like(distances))).T, box_indices


def simulate_street() -> Street:
    """Returns a scan of labelled objects among unlabelled poles, hedges and buildings."""
    sensor = torch.tensor([[0, 0, 0, 5, 3, 1, 0.0]])
    objects = [sample_boxes(object_class.max_count, object_class.size, 0.9) for object_class in CLASSES]
    clutter = [sample_boxes(6, (0.25, 0.25, 5), 0), sample_boxes(3, (3, 0.9, 1), 0.2)]
    buildings = sample_boxes(6, (12, 2, 8), 0.03)
    buildings[:, 1] = 12.8 * buildings[:, 1].sign()
    boxes = torch.cat([sensor, *objects, *clutter, buildings])
    labels = torch.cat([torch.full((len(group),), label) for label, group in enumerate(objects)])
    labels = nn.functional.pad(labels, (1, len(boxes) - len(labels) - 1), value=-1)

    # Remove the sensor's own box, and each box that overlaps an earlier one.
    is_placed = ~(box_iou_bev(boxes, boxes) > 0).triu(1).any(0) & (torch.arange(len(boxes)) > 0)
    boxes, labels = boxes[is_placed], labels[is_placed]
    points, box_indices = cast_rays(boxes)

    # An object that is almost fully occluded is removed with its points.
    is_hidden = (labels >= 0) & ((box_indices + 1).bincount(minlength=len(boxes) + 1)[1:] < MIN_OBJECT_POINTS)
    is_kept = (points.norm(dim=1) < 40) & ~torch.isin(box_indices, is_hidden.nonzero())
    is_labelled = (labels >= 0) & ~is_hidden
    return Street(points[is_kept], boxes[is_labelled], labels[is_labelled])


def apply_random_flips(street: Street) -> Street:
    """Mirrors x and y at random. The boxes are symmetric, so their yaws stay between -pi/2 and pi/2."""
    x_sign, y_sign = (2 * torch.randint(2, (2,)) - 1).tolist()
    signs = torch.tensor([x_sign, y_sign, 1, 1, 1, 1, x_sign * y_sign])
    return Street(street.points * signs[:3], street.boxes * signs, street.labels)


def make_sparse_block(conv: Any) -> nn.Module:
    return spconv.SparseSequential(conv, nn.BatchNorm1d(conv.out_channels), nn.ReLU())


def make_dense_block(in_channels: int, out_channels: int, dilation: int = 1) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, 3, padding=dilation, dilation=dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU())


class Detector(nn.Module):
    """A sparse backbone, a dense neck and a centre head with one task. It returns maps in training, and else boxes."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = spconv.SparseSequential(
            nn.BatchNorm1d(3),
            make_sparse_block(spconv.SubMConv3d(3, 16, 3, bias=False)),
            make_sparse_block(spconv.SparseConv3d(16, 16, 2, 2, bias=False)),
            make_sparse_block(spconv.SubMConv3d(16, 16, 3, bias=False)),
            make_sparse_block(spconv.SparseConv3d(16, 32, 2, 2, bias=False)),
            make_sparse_block(spconv.SparseConv3d(32, 32, (4, 1, 1), bias=False)),
        )
        self.neck = nn.Sequential(*(make_dense_block(32, 32, dilation) for dilation in (1, 2, 2, 1)))
        self.head = nn.Conv2d(32, len(CLASSES) + 8, 3, padding=1)
        # Most cells are empty, so the heatmap starts at a low score.
        nn.init.constant_(self.head.get_parameter("bias")[: len(CLASSES)], -4)
        self.decoder = CenterDecoder(
            [range(len(CLASSES))],
            POINT_RANGE[:2],
            [CELL_SIZE] * 2,
            Nms(0.05, max_boxes=50),
            top_k=100,
            score_threshold=0.3,
            peaks_only=True,
        )

    def forward(self, x: spconv.SparseConvTensor) -> dict[str, Tensor]:
        # The heatmap's channels, followed by the offset, z, the log size and the yaw's cosine and sine.
        maps = self.head(self.neck(self.backbone(x).dense().flatten(1, 2)))
        if self.training:
            return {"maps": maps}
        return {"boxes": self.decoder([maps.split([len(CLASSES), 2, 1, 3, 2], dim=1)])}


def voxelize_streets(streets: list[Street], device: str) -> spconv.SparseConvTensor:
    samples = [
        sparsevox.voxelize(street.points.numpy(), VOXEL_SIZE, POINT_RANGE, batch_index=index)
        for index, street in enumerate(streets)
    ]
    features = torch.from_numpy(np.concatenate([voxels.features for voxels in samples]))
    coords = torch.from_numpy(np.concatenate([voxels.coords for voxels in samples]))
    return spconv.SparseConvTensor(features.to(device), coords.to(device), GRID_SHAPE, len(streets))


def compute_loss(maps: Tensor, street: Street) -> Tensor:
    """Returns CenterNet's focal loss on one sample's heatmap, plus an L1 loss on the boxes around each centre."""
    boxes, labels = street.boxes.to(maps.device), street.labels.to(maps.device)
    cells = torch.cartesian_prod(torch.arange(MAP_HEIGHT), torch.arange(MAP_WIDTH)).flip(1).to(maps.device)
    offsets = (boxes[:, None, :2] - boxes.new_tensor(POINT_RANGE[:2])) / CELL_SIZE - cells  # [boxes, cells, 2]
    gaussians = (-offsets.floor().square().sum(2) / (0.5 * boxes[:, 3:4])).exp()

    logits, regressions = maps.flatten(1).split([len(CLASSES), 8])
    targets = torch.zeros_like(logits).scatter_reduce(0, labels[:, None].expand_as(gaussians), gaussians, "amax")
    positive_losses = -nn.functional.logsigmoid(logits) * (-logits).sigmoid().square()
    negative_losses = -nn.functional.logsigmoid(-logits) * logits.sigmoid().square() * (1 - targets) ** 4
    heatmap_loss = positive_losses.where(targets == 1, negative_losses).sum()

    box_indices, cell_indices = (gaussians > 0.05).nonzero().T
    shapes = torch.column_stack([boxes[:, 2], boxes[:, 3:6].log(), boxes[:, 6].cos(), boxes[:, 6].sin()])
    errors = regressions.T[cell_indices] - torch.cat([offsets[box_indices, cell_indices], shapes[box_indices]], 1)
    weights = (gaussians / gaussians.sum(1, keepdim=True))[box_indices, cell_indices]
    loss: Tensor = (heatmap_loss + errors.abs().sum(1) @ weights) / max(len(boxes), 1)
    return loss


def train_model(step_count: int, device: str, is_compiled: bool) -> Detector:
    model, streets = Detector().to(device), [simulate_street() for _ in trange(min(step_count, 200), desc="simulating")]
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=step_count)
    # The compiled module shares the parameters and the running statistics of `model`.
    forward = spconv.compile(model, voxelize_streets(streets[:1] * 2, device)) if is_compiled else model
    for _ in (progress_bar := trange(step_count, desc=f"training on {device}")):
        batch = [apply_random_flips(streets[index]) for index in torch.randint(len(streets), (2,))]
        maps = forward(voxelize_streets(batch, device))["maps"]
        loss = torch.stack([compute_loss(*sample) for sample in zip(maps, batch, strict=True)]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        progress_bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
    return model.eval()


def count_matches(detections: Detections, street: Street, label: int) -> list[int]:
    """Returns one class's numbers of correct detections, of detections and of objects. An object matches only once."""
    ious = box_iou_bev(detections.boxes[detections.labels == label], street.boxes[street.labels == label])
    is_matched = torch.zeros(ious.shape[1], dtype=torch.bool)
    for row in ious:
        available_ious = row.masked_fill(is_matched, 0)
        if (available_ious >= CLASSES[label].min_iou).any():
            is_matched[available_ious.argmax()] = True
    return [int(is_matched.sum()), *ious.shape]


def print_metrics(engine: sparsevox.Engine, streets: list[Street]) -> None:
    counts = np.zeros((len(CLASSES), 3), dtype=int)
    for street in streets:
        (detections,) = unpack_boxes(torch.from_numpy(engine(street.points.numpy())["boxes"]))
        counts += [count_matches(detections, street, label) for label in range(len(CLASSES))]
    names = [f"{object_class.name} (label {label})" for label, object_class in enumerate(CLASSES)]
    for name, (correct_count, detection_count, object_count) in zip(
        [*names, "all"], [*counts, counts.sum(0)], strict=True
    ):
        precision, recall = correct_count / max(detection_count, 1), correct_count / max(object_count, 1)
        print(f"{name}: precision {precision:.1%}, recall {recall:.1%} of {object_count} objects")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the model file to write")
    parser.add_argument("--scan", type=Path, help="also write an unseen street to this .bin file, with 3 columns")
    parser.add_argument("--steps", type=int, default=800, help="training steps (default: 800)")
    parser.add_argument("--test-streets", type=int, default=50, help="unseen streets to evaluate on (default: 50)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--compile", action="store_true", help="train the compiled model")
    args = parser.parse_args()
    if min(args.steps, args.test_streets) < 1:
        parser.error(f"--steps and --test-streets: expected at least 1, got {args.steps} and {args.test_streets}")
    for path in filter(None, [args.model, args.scan]):
        if path.is_dir() or not path.parent.is_dir():
            parser.error(f"expected the path of a file in an existing directory, got {path}")

    torch.manual_seed(args.seed)
    test_streets, start_time = [simulate_street() for _ in range(args.test_streets)], time.perf_counter()
    model = train_model(args.steps, args.device, args.compile)
    print(f"trained in {time.perf_counter() - start_time:.0f} s")

    example, voxelizer = voxelize_streets(test_streets[:1], args.device), sparsevox.Voxelizer(VOXEL_SIZE, POINT_RANGE)
    try:
        spconv.compile(model, example, voxelizer=voxelizer).save(args.model)
        if args.scan:
            test_streets[0].points.numpy().tofile(args.scan)
    except OSError as error:
        parser.error(str(error))
    print_metrics(sparsevox.load(args.model, args.device), test_streets)


if __name__ == "__main__":
    main()
