"""Objects that sparsevox 0.1.0 pickled still load. Running this file with that release writes the fixture."""

import gzip
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsevox
import sparsevox.pytorch as sp
from sparsevox.dropin.cumm import tensorview
from sparsevox.dropin.utils import Point2VoxelCPU3d
from sparsevox.pytorch.hash import HashTable
from sparsevox.pytorch.utils import PointToVoxel

FIXTURE = Path(__file__).with_name("pickles-0.1.0.pt.gz")
GRID = ([0.5] * 3, [0, 0, 0, 1, 2, 3], 3, 8, 2)


def write_fixture():
    torch.manual_seed(0)
    encoder = sp.SparseSequential(
        sp.SubMConv2d(2, 2, 3, indice_key="fine"),
        sp.SparseBatchNorm(2),
        nn.ReLU(),
        sp.SparseConv2d(2, 2, 2, 2, indice_key="down", record_voxel_count=True),
    )
    decoder = sp.SparseSequential(
        sp.SparseInverseConv2d(2, 2, 2, "down"),
        sp.SubMConv2d(2, 2, 3, indice_key="fine"),
        sp.SparseMaxPool2d(2),
        sp.SparseGlobalAvgPool(),
    )
    x = sp.SparseConvTensor(torch.randn(3, 2), torch.tensor([[0, 0, 1], [0, 1, 1], [0, 3, 2]]).int(), [4, 4], 1)
    with torch.no_grad():
        encoded = encoder.eval()(x)
        objects = {"encoder": encoder, "decoder": decoder, "input": x, "encoded": encoded, "output": decoder(encoded)}
    table = HashTable(torch.device("cpu"), torch.int64, torch.int64)
    table.insert(torch.tensor([7, 3]), torch.tensor([1, 2]))
    objects |= {"table": table, "voxelizers": (PointToVoxel(*GRID), Point2VoxelCPU3d(*GRID))}
    objects |= {"settings": sparsevox.Voxelizer(*GRID[:2]), "protocol_4": pickle.dumps(encoded, 4)}
    torch.save(objects, buffer := io.BytesIO())
    FIXTURE.write_bytes(gzip.compress(buffer.getvalue(), mtime=0))


@pytest.fixture
def objects():
    return torch.load(io.BytesIO(gzip.decompress(FIXTURE.read_bytes())), weights_only=False)


@torch.no_grad()
def test_models_and_tensors_with_their_indice_dict(objects):
    encoder, decoder = objects["encoder"], objects["decoder"]
    assert encoder[0].weight_shape == [2, 3, 3, 2]
    for encoded in (objects["encoded"], pickle.loads(objects["protocol_4"]), encoder(objects["input"])):
        assert_close(decoder(encoded), objects["output"])
        assert encoded.indice_dict["down"].indice_pair_num.sum() == 3


def test_voxelizers(objects):
    points, (voxelizer, numpy_voxelizer) = torch.rand(20, 3), objects["voxelizers"]
    expected = PointToVoxel(*GRID)(points)
    assert_close(voxelizer(points), expected)
    assert_close(numpy_voxelizer.point_to_voxel(tensorview.from_numpy(points.numpy()))[0].numpy(), expected[0].numpy())
    assert vars(voxelizer) == vars(PointToVoxel(*GRID)) and objects["settings"] == sparsevox.Voxelizer(*GRID[:2])


def test_hash_table(objects):
    objects["table"].insert(torch.tensor([5]), torch.tensor([9]))
    assert [tensor.tolist() for tensor in objects["table"].items()] == [[3, 5, 7], [2, 9, 1], [3]]


if __name__ == "__main__":
    write_fixture()
