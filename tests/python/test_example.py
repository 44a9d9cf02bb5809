"""Tests of examples/train_segmentation.py."""

import re
from pathlib import Path

import pytest

from support import run_python


@pytest.mark.parametrize("options", [[], ["--compile"]], ids=["eager", "compiled"])
def test_accuracy_exceeds_majority_class_baseline(options):
    script = Path(__file__).parents[2] / "examples" / "train_segmentation.py"
    output = run_python(script, "--steps=20", "--voxel=0.8", "--device=cpu", *options, OMP_NUM_THREADS="1")
    accuracy, majority_percentage = map(float, re.findall(r"([\d.]+)%", output))
    assert accuracy > majority_percentage + 20
