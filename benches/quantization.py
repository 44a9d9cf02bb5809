"""Trains the two examples on simulated streets, and compares their accuracy in float16, int8 and fp8.

Training, calibration and scoring use different streets.
"""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import sparsevox.pytorch as spconv
from sparsevox.detection import unpack_boxes

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
detector, segmentation = map(importlib.import_module, ["train_detector", "train_segmentation"])

VOXEL_SIZE, SEGMENTATION_STEPS, DETECTOR_STEPS = 0.3, 100, 800


def to_float16(frame: spconv.SparseConvTensor) -> spconv.SparseConvTensor:
    return frame.replace_feature(frame.features.half())


def compile_precisions(model: nn.Module, frames: list[spconv.SparseConvTensor]) -> Iterator[tuple[str, Any]]:
    """Yields a description and the compiled model for each precision."""
    model, frames = model.eval().half(), list(map(to_float16, frames))
    yield "float16", spconv.compile(model, frames[0])
    for precision in ("int8", "fp8"):
        compiled = spconv.compile(model, frames[0], precision=precision, calibration=frames)
        precisions = [layer.precision for layer in compiled.quantization_report.layers]
        yield f"{precision} in {precisions.count(precision)} of {len(precisions)} layers", compiled


def measure_segmentation(device: str) -> None:
    scans, model = list(map(segmentation.simulate_scan, range(14))), segmentation.UNet(spconv, 5).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, SEGMENTATION_STEPS)
    for _ in range(SEGMENTATION_STEPS):
        points = segmentation.apply_random_yaw(scans[0].points)
        logits = segmentation.compute_point_logits(spconv, model, points, VOXEL_SIZE, device)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, scans[0].labels.to(device)).backward()
        optimizer.step()
        scheduler.step()

    samples = [segmentation.voxelize_points(spconv, scan.points, VOXEL_SIZE, device) for scan in scans[1:]]
    labels = torch.cat([scan.labels for scan in scans[1:6]])
    for description, compiled in compile_precisions(model, [frame for frame, _ in samples[5:]]):
        predicted = torch.cat([compiled(to_float16(frame)).argmax(1)[voxels] for frame, voxels in samples[:5]])
        accuracy = (predicted.cpu() == labels).float().mean()
        print(f"segmentation, {description}: accuracy {accuracy:.2%} of {len(labels)} points", flush=True)


def measure_detector(device: str) -> None:
    model, streets = (
        detector.train_model(DETECTOR_STEPS, device, False),
        [detector.simulate_street() for _ in range(166)],
    )
    frames = [detector.voxelize_streets([street], device) for street in streets]
    for description, compiled in compile_precisions(model, frames[:16]):
        counts = np.zeros(3, dtype=int)
        for frame, street in zip(frames[16:], streets[16:], strict=True):
            (detections,) = unpack_boxes(compiled(to_float16(frame))["boxes"].cpu())
            for label in range(len(detector.CLASSES)):
                counts += detector.count_matches(detections, street, label)
        precision, recall = counts[0] / counts[1:]
        print(f"detector, {description}: precision {precision:.2%}, recall {recall:.2%} of {counts[2]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    for measure in (measure_segmentation, measure_detector):
        torch.manual_seed(0)
        measure(device)


if __name__ == "__main__":
    main()
