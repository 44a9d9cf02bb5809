"""Trains a small sparse U-Net for semantic segmentation on one scan, and evaluates it on another.

Without arguments both scans are simulated streets. Labels are a .npy vector with a class index for each point.
"""

from __future__ import annotations

import argparse
import importlib
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import trange

import sparsevox

GROUND, BUILDING, CAR, POLE, TREE_CROWN = range(5)


class Scan(NamedTuple):
    points: Tensor  # [N, 3]
    labels: Tensor  # [N]


def simulate_scan(seed: int) -> Scan:
    """Samples labelled points from a ground plane, from the surfaces of boxes, and from tree crowns on some poles."""
    generator = np.random.default_rng(seed)
    objects = [(generator.uniform((-20, -20, 0), (20, 20, 0.05), (12_000, 3)), GROUND)]
    box_classes = [(BUILDING, 4, (8, 8, 6), 2500), (CAR, 12, (4.4, 1.8, 1.5), 400), (POLE, 12, (0.2, 0.2, 4), 80)]
    for label, box_count, box_size, point_count in box_classes:
        for position in generator.uniform((-17, -17, 0), (17, 17, 0), (box_count, 3)):
            cube = generator.uniform(-0.5, 0.5, (point_count, 3))
            surface = 0.5 * cube / np.abs(cube).max(1, keepdims=True) + (0, 0, 0.5)
            objects.append((position + surface[surface[:, 2] > 0] * box_size, label))
            if label == POLE and generator.random() < 0.5:
                objects.append((generator.normal(position + np.array([0, 0, 4.5]), 0.6, (400, 3)), TREE_CROWN))
    labels = np.concatenate([np.full(len(points), label) for points, label in objects])
    return Scan(torch.from_numpy(np.concatenate([points for points, _ in objects])).float(), torch.from_numpy(labels))


def read_scan(points_path: Path, labels_path: Path, column_count: int | None) -> Scan:
    """Returns the finite points, centered on their median, and their labels."""
    points = sparsevox.read_points(points_path, column_count)[:, :3]
    labels = np.load(labels_path).ravel().astype(np.int64)
    if len(points) != len(labels):
        raise ValueError(f"{labels_path}: expected a label for each of {len(points)} points, got {len(labels)}")
    is_finite = np.isfinite(points).all(1)
    centered = points[is_finite] - np.median(points[is_finite], 0)
    return Scan(torch.from_numpy(centered).float(), torch.from_numpy(labels[is_finite]))


class UNet(nn.Module):
    """`library` is a module with the API of `spconv.pytorch`."""

    def __init__(self, library: Any, class_count: int, channel_counts: tuple[int, ...] = (16, 32, 48, 64)) -> None:
        super().__init__()

        def build_block(conv: Any) -> Any:
            return library.SparseSequential(conv, nn.BatchNorm1d(conv.out_channels), nn.ReLU())

        def build_submanifold_block(in_channels: int, out_channels: int, level: int) -> Any:
            return build_block(library.SubMConv3d(in_channels, out_channels, 3, bias=False, indice_key=f"level{level}"))

        self.stem = build_submanifold_block(2, channel_counts[0], 0)
        self.encoders, self.upsamplers, self.decoders = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level in range(len(channel_counts) - 1):
            fine_channels, coarse_channels, key = channel_counts[level], channel_counts[level + 1], f"down{level}"
            strided = library.SparseConv3d(fine_channels, coarse_channels, 3, 2, 1, bias=False, indice_key=key)
            submanifold_block = build_submanifold_block(coarse_channels, coarse_channels, level + 1)
            self.encoders.append(library.SparseSequential(build_block(strided), submanifold_block))
            inverse = library.SparseInverseConv3d(coarse_channels, fine_channels, 3, key, bias=False)
            self.upsamplers.append(build_block(inverse))
            self.decoders.append(build_submanifold_block(2 * fine_channels, fine_channels, level))
        self.head = nn.Linear(channel_counts[0], class_count)

    def forward(self, x: Any) -> Any:
        skips = [self.stem(x)]
        for encoder in self.encoders:
            skips.append(encoder(skips[-1]))
        x = skips.pop()
        for upsampler, decoder in zip(self.upsamplers[::-1], self.decoders[::-1], strict=True):
            x = upsampler(x)
            x = decoder(x.replace_feature(torch.cat([x.features, skips.pop().features], 1)))
        return self.head(x.features)


def voxelize_points(library: Any, points: Tensor, voxel_size: float, device: str) -> tuple[Any, Tensor]:
    """Returns the sparse tensor and each point's voxel. A voxel's features are a constant and its mean height."""
    voxels = sparsevox.voxelize(points.numpy(), [voxel_size] * 3, batch_index=0)
    features = nn.functional.pad(torch.from_numpy(voxels.features[:, 2:]), (1, 0), value=1.0)
    x = library.SparseConvTensor(features.to(device), torch.from_numpy(voxels.coords).to(device), voxels.shape, 1)
    return x, torch.from_numpy(voxels.point_voxels).to(device)


def compute_point_logits(library: Any, model: nn.Module, points: Tensor, voxel_size: float, device: str) -> Tensor:
    x, point_voxels = voxelize_points(library, points, voxel_size, device)
    logits: Tensor = model(x)[point_voxels]
    return logits


def apply_random_yaw(points: Tensor) -> Tensor:
    angle = 2 * math.pi * float(torch.rand(()))
    sin, cos = math.sin(angle), math.cos(angle)
    return points @ torch.tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", nargs=2, type=Path, metavar=("POINTS", "LABELS"))
    parser.add_argument("--test", nargs=2, type=Path, metavar=("POINTS", "LABELS"))
    parser.add_argument("--columns", type=int, help="the number of float32 values per point in a raw .bin file")
    parser.add_argument("--ignore", type=int, default=-1, help="the label of unlabelled points (default: -1)")
    parser.add_argument("--voxel", type=float, default=0.3, help="the voxel edge length (default: 0.3)")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--library", default="sparsevox.pytorch", help="a module with the API of spconv.pytorch")
    parser.add_argument("--compile", action="store_true", help="train the compiled model")
    args = parser.parse_args()
    if (args.train is None) != (args.test is None):
        parser.error("expected both --train and --test, or neither")
    if args.steps < 1:
        parser.error(f"--steps: expected at least 1, got {args.steps}")
    try:
        train_scan, test_scan = (
            read_scan(paths[0], paths[1], args.columns) if paths else simulate_scan(seed)
            for seed, paths in enumerate([args.train, args.test])
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))

    library = importlib.import_module(args.library)
    if args.compile and not hasattr(library, "compile"):
        parser.error(f"--compile: expected a library that has `compile`, got {args.library}")
    torch.manual_seed(args.seed)
    class_count = 1 + int(train_scan.labels[train_scan.labels != args.ignore].max())
    model: nn.Module = UNet(library, class_count).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    start_time, labels = time.perf_counter(), train_scan.labels.to(args.device)
    if args.compile:
        model = library.compile(model, voxelize_points(library, train_scan.points, args.voxel, args.device)[0])
    for _ in (progress_bar := trange(args.steps, desc=f"training on {args.device}")):
        logits = compute_point_logits(library, model, apply_random_yaw(train_scan.points), args.voxel, args.device)
        loss = nn.functional.cross_entropy(logits, labels, ignore_index=args.ignore)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        progress_bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    elapsed_seconds = time.perf_counter() - start_time

    with torch.no_grad():
        logits = compute_point_logits(library, model.eval(), test_scan.points, args.voxel, args.device)
    is_labelled = test_scan.labels != args.ignore
    predicted, expected = logits.argmax(1).cpu()[is_labelled], test_scan.labels[is_labelled]
    accuracy, majority_fraction = (predicted == expected).float().mean(), expected.bincount().max() / len(expected)
    print(f"accuracy {accuracy:.1%} (majority class {majority_fraction:.1%}), trained in {elapsed_seconds:.1f} s")


if __name__ == "__main__":
    main()
