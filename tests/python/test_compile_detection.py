"""Detectors that are compiled from points to boxes, and examples/train_detector.py."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsevox
import sparsevox.pytorch as sp
from sparsevox.detection import AnchorDecoder, CenterDecoder, Nms, unpack_boxes
from support import make_random_input, run_python

ROOT = Path(__file__).parents[2]


class Detector(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.backbone = kind, sp.SubMConv3d(3, 4, 3)
        if kind == "center":
            self.decoder = CenterDecoder([[1], [0, 2]], (0, 0), (1, 1), Nms(0.1), top_k=10, has_velocity=True)
            channel_counts = [1, 2, 1, 3, 2, 2, 2, 2, 1, 3, 2, 2]
        else:
            anchors = [[0, 2, 1, 1, 0], [0, 2, 1, 1, 1.57]]
            self.decoder = AnchorDecoder(anchors, 3, (0, 0), (1, 1), Nms(0.1, max_boxes=20), direction_bin_count=2)
            channel_counts = [6, 14, 4]
        self.heads = nn.ModuleList(nn.Conv2d(16, count, 3, padding=1) for count in channel_counts)

    def forward(self, x):
        features = self.backbone(x).dense().flatten(1, 2)
        maps = [head(features) for head in self.heads]
        decoded = self.decoder([maps[:6], maps[6:]]) if self.kind == "center" else self.decoder(*maps)
        return {"decoded": decoded, "scores": decoded[..., -2], "labels": decoded[..., -1].long()}


@pytest.mark.parametrize("kind", ["center", "anchor"])
def test_compiled_detector_matches_eager(device, kind, tmp_path):
    # In float64, the heads' rounding errors cannot change the order of the boxes.
    model = Detector(kind).to(device, torch.float64).eval()
    example, frame = (make_random_input(device, (4, 8, 9), rows=rows, dtype=torch.float64) for rows in (10, 150))
    compiled = sp.compile(model, example)
    with torch.no_grad():
        expected = model(frame)
        assert_close(compiled(frame), expected)
    assert all(len(detections.boxes) > 3 for detections in unpack_boxes(expected["decoded"]))

    compiled.save(tmp_path / "model")
    engine = sparsevox.load(tmp_path / "model", device)
    outputs = engine(frame.features.detach(), frame.indices, frame.batch_size)
    assert_close(dict(outputs), expected)


def test_nms_in_a_compiled_model_is_rejected_by_name():
    class Suppressor(nn.Module):
        def forward(self, x):
            return sparsevox.detection.rotated_nms(x.features.repeat(1, 3), x.features[:, 0], 0.5, 10)

    with pytest.raises(NotImplementedError, match="rotated_nms"):
        sp.compile(Suppressor().eval(), make_random_input("cpu"))


@pytest.fixture(scope="module")
def trained_detector(tmp_path_factory):
    """Returns the example's output, the paths of its model and its scan, and that scan's boxes."""
    directory = tmp_path_factory.mktemp("detector")
    model, scan = directory / "detector.safetensors", directory / "street.bin"
    arguments = [model, "--scan", scan, "--steps=60", "--test-streets=5", "--device=cpu"]
    printed = run_python(ROOT / "examples" / "train_detector.py", *arguments, OMP_NUM_THREADS="1")
    (boxes,) = sparsevox.load(model, "cpu")(np.fromfile(scan, np.float32).reshape(-1, 3))["boxes"]
    return printed, model, scan, boxes[boxes[:, -1] >= 0]


def assert_table_matches(lines, boxes):
    table = np.array([re.findall(r"-?[\d.]+", line) for line in lines], dtype=float)
    assert len(boxes) > 0
    np.testing.assert_allclose(table, boxes[:, [8, 7, *range(7)]], atol=0.0051)


def test_example_learns_to_detect_objects(trained_detector):
    precision, recall = re.search(r"all: precision ([\d.]+)%, recall ([\d.]+)%", trained_detector[0]).groups()
    assert min(float(precision), float(recall)) > 10


def test_command_prints_and_saves_the_boxes(trained_detector, tmp_path):
    _, model, scan, boxes = trained_detector
    printed = run_python("-m", "sparsevox", "run", model, scan, "--columns=3", "--device=cpu", "--output", tmp_path)
    assert_table_matches(printed.splitlines()[3:], boxes)
    assert np.array_equal(np.load(tmp_path / "street" / "boxes.npy"), boxes)


@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
def test_cpp_example_prints_the_boxes(trained_detector, c_library, tmp_path):
    (_, model, scan, boxes), source, program = trained_detector, ROOT / "bindings" / "c", tmp_path / "run_scan"
    flags = ["-std=c++17", "-Wall", "-Werror", f"-I{source / 'include'}", f"-Wl,-rpath,{c_library.parent}"]
    subprocess.run(["c++", *flags, source / "example" / "run_scan.cpp", c_library, "-o", program], check=True)
    header, *lines = subprocess.check_output([program, model, scan, tmp_path / "result"], text=True).splitlines()
    assert header == f"boxes: {len(boxes)} boxes"
    assert_table_matches(lines, boxes)
