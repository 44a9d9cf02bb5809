"""`compile` with a precision: accuracy, the report, later traces, files and invalid arguments."""

import pickle

import pytest
import torch
from torch import nn

import sparsevox
import sparsevox.pytorch as spconv


class Model(nn.Module):
    def __init__(self, is_dense=False):
        super().__init__()
        self.stem = spconv.SparseSequential(spconv.SubMConv3d(4, 32, 3), nn.BatchNorm1d(32), nn.ReLU())
        self.block = spconv.SparseSequential(spconv.SubMConv3d(32, 32, 3), nn.ReLU(), spconv.SubMConv3d(32, 32, 3))
        self.neck = nn.Conv2d(64, 32, 3, padding=1) if is_dense else None

    def forward(self, x):
        x = self.stem(x)
        x = x.replace_feature(torch.relu(self.block(x).features + x.features))
        return x.features if self.neck is None else self.neck(x.dense().flatten(1, 2))


def make_model(device, is_dense=False):
    torch.manual_seed(0)
    return Model(is_dense).to(device).eval()


def make_frame(device, seed, shape=(2, 8, 8), batch_size=1):
    generator = torch.Generator().manual_seed(seed)
    indices = (torch.rand(batch_size, *shape, generator=generator) < 0.5).nonzero().int()
    features = torch.randn(len(indices), 4, generator=generator)
    return spconv.SparseConvTensor(features.to(device), indices.to(device), list(shape), batch_size)


def compile_model(model, device, precision="int8", **options):
    calibration = (make_frame(device, seed) for seed in range(1, 9))
    return spconv.compile(model, make_frame(device, 0), precision=precision, calibration=calibration, **options)


def measure_error(compiled, model, frame):
    with torch.no_grad():
        expected = model(frame)
    return float((compiled(frame) - expected).norm() / expected.norm())


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.03), ("fp8", 0.08)])
def test_quantized_model_is_close_and_its_file_is_equal(device, tmp_path, precision, tolerance):
    if precision == "fp8" and device != "cpu" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("the GPU has no fp8 tensor cores")
    model, frame = make_model(device, is_dense=True), make_frame(device, 9)
    compiled = compile_model(model, device, precision)
    assert 1e-3 < measure_error(compiled, model, frame) < tolerance

    layers = compiled.quantization_report.layers
    assert [layer.modules for layer in layers] == [["stem.0"], ["block.0"], ["block.2"], ["neck"]]
    assert [layer.precision for layer in layers] == ["float32", precision, precision, precision]
    assert all(0 < layer.relative_error < tolerance for layer in layers)
    assert str(compiled.quantization_report).splitlines()[2].split()[4::3] == [precision, "block.0"]

    compiled.save(tmp_path / "model")
    (loaded,) = sparsevox.load(tmp_path / "model", device)(frame.features, frame.indices).values()
    assert torch.equal(loaded, compiled(frame))
    assert torch.equal(pickle.loads(pickle.dumps(compiled))(frame), compiled(frame))


def test_other_shapes_and_batch_sizes_calibrate_and_stay_quantized(device):
    model, frame = make_model(device), make_frame(device, 0)
    calibration = [(make_frame(device, 1, (3, 9, 7)),), make_frame(device, 2, batch_size=3), frame]
    compiled = spconv.compile(model, frame, precision="int8", calibration=calibration)
    larger = spconv.SparseConvTensor(frame.features, frame.indices, [5, 20, 20], 2)
    assert torch.equal(compiled(larger), compiled(frame))
    assert 1e-4 < measure_error(compiled, model, larger) < 0.03


@pytest.mark.parametrize(("names", "expected"), [(["block"], ["neck"]), (["block.0", "neck"], ["block.2"])])
def test_float_layers_name_modules(names, expected):
    layers = compile_model(make_model("cpu", is_dense=True), "cpu", float_layers=names).quantization_report.layers
    assert [layer.modules[0] for layer in layers if layer.precision == "int8"] == expected


def test_layers_under_autocast_have_module_names():
    with torch.autocast("cpu", torch.bfloat16):
        layers = compile_model(make_model("cpu", True), "cpu", float_layers=["neck"]).quantization_report.layers
    assert (layers[2].precision, layers[3].precision, layers[3].modules) == ("int8", "bfloat16", ["neck"])


def test_invalid_arguments_are_rejected():
    model, frame = make_model("cpu"), make_frame("cpu", 0)
    empty = spconv.SparseConvTensor(frame.features[:0], frame.indices[:0], frame.spatial_shape, 1)
    infinite = frame.replace_feature(frame.features / 0)
    other_grid = spconv.SparseConvTensor(frame.features, frame.indices, [2, 9, 9], 1)
    for options, message in [
        ({"precision": "int4"}, "precision: expected 'int8' or 'fp8'.*'int4'"),
        ({"precision": None}, "precision: .* got None"),
        ({"calibration": None}, "calibration: expected an iterable of frames, got NoneType"),
        ({"calibration": frame}, "calibration: expected an iterable of frames, got SparseConvTensor"),
        ({"calibration": []}, "calibration: expected at least one frame"),
        ({"calibration": [empty]}, "calibration: expected at least one frame"),
        ({"calibration": [frame, infinite]}, "calibration frame 1: expected finite values"),
        ({"calibration": [(frame, frame)]}, "calibration frame 0: expected 1 arguments, got 2"),
        ({"float_layers": "block"}, "float_layers: expected a list"),
        ({"float_layers": ["bloc"]}, "float_layers: .* got 'bloc'"),
    ]:
        with pytest.raises(ValueError, match=message):
            spconv.compile(model, frame, **{"precision": "int8", "calibration": [frame], **options})
    with pytest.raises(ValueError, match="calibration frame 0: expected arguments for which"):
        spconv.compile(make_model("cpu", is_dense=True), frame, precision="int8", calibration=[other_grid])
    assert spconv.compile(model, frame).quantization_report is None
    with pytest.raises(ValueError, match="precision: expected None for a model in training mode"):
        spconv.compile(model.train(), frame, precision="int8", calibration=[frame])
