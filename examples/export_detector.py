"""Exports a detector's sparse backbone as a model file, then runs that file in a frame loop that needs only NumPy.

Without scans, the frames are simulated. The file also runs under `sparsevox run`, and from Rust and C.
"""

from __future__ import annotations

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import sparsevox
import sparsevox.pytorch as spconv

VOXELIZER = sparsevox.Voxelizer([0.1, 0.1, 0.2], [0, -25.6, -3, 51.2, 25.6, 1], max_points=5)
SHAPE = [21, 512, 512]


def make_block(conv: Any) -> nn.Module:
    return spconv.SparseSequential(conv, nn.BatchNorm1d(conv.out_channels), nn.ReLU())


class Backbone(nn.Module):
    """Takes and returns a dict, as OpenPCDet's modules do. Its weights are random: load a checkpoint in practice."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = spconv.SparseSequential(make_block(spconv.SubMConv3d(4, 16, 3, bias=False)))
        for c_in, c_out in [(16, 32), (32, 64), (64, 64)]:
            self.stages.add(make_block(spconv.SparseConv3d(c_in, c_out, 3, 2, 1, bias=False)))
            self.stages.add(make_block(spconv.SubMConv3d(c_out, c_out, 3, bias=False)))

    def forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        x = spconv.SparseConvTensor(batch["voxel_features"], batch["voxel_coords"].int(), SHAPE, batch["batch_size"])
        batch["spatial_features"] = self.stages(x).dense().flatten(1, 2)
        return batch


def export_model(path: Path, dtype: torch.dtype) -> None:
    """The example determines only dtypes and channel counts, so it may be empty. No GPU is needed."""
    example = {"voxel_features": torch.empty(0, 4, dtype=dtype), "voxel_coords": torch.empty(0, 4), "batch_size": 1}
    spconv.compile(Backbone().to(dtype).eval(), example, voxelizer=VOXELIZER).save(path)


def simulate_scan(seed: int) -> Any:
    """Returns points in rings on the ground, and on vertical poles."""
    random = np.random.default_rng(seed)
    count = random.integers(10_000, 20_000)
    angle, distance = random.uniform(-0.8, 0.8, count), 4 * 1.04 ** random.integers(0, 64, count)
    height = np.where(np.sin(40 * angle + seed) > 0.95, random.uniform(-1.7, 1, count), -1.7)
    return np.stack([distance * np.cos(angle), distance * np.sin(angle), height, random.random(count)], 1).astype(
        np.float32
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the file to write")
    parser.add_argument("scans", type=Path, nargs="*", help="files with x, y, z and reflectance first")
    parser.add_argument("--columns", type=int, help="floats in each point of a .bin file")
    parser.add_argument("--frames", type=int, default=50, help="simulated frames (default: 50)")
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="float16")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the first GPU if it is usable)")
    args = parser.parse_args()
    if args.frames < 1:
        parser.error("--frames must be at least 1")
    try:
        export_model(args.model, getattr(torch, args.dtype))
        engine, times = sparsevox.load(args.model, args.device), []
        for frame in tqdm(args.scans or range(args.frames), desc=f"running on {engine.device}"):
            points = sparsevox.read_points(frame, args.columns)[:, :4] if args.scans else simulate_scan(frame)
            start = time.perf_counter()
            bev_map = engine(points)["spatial_features"]
            times.append(1e3 * (time.perf_counter() - start))
    except (OSError, ValueError, RuntimeError) as error:
        parser.error(str(error))
    occupied = np.count_nonzero(bev_map.any((0, 1)))
    print(f"{len(times)} frames, {statistics.median(times):.2f} ms each from host points to a host map")
    print(f"the last map is {bev_map.shape}, with {occupied} occupied columns")


if __name__ == "__main__":
    main()
