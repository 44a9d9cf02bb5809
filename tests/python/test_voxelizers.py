"""spconv's voxelizer classes."""

import copy
import multiprocessing
import pickle

import numpy as np
import pytest
import torch

from sparsevox.dropin.cumm import tensorview
from sparsevox.dropin.utils import Point2VoxelCPU3d
from sparsevox.pytorch.utils import PointToVoxel, gather_features_by_pc_voxel_id
from support import make_network, make_random_input

GRID = {
    "vsize_xyz": [0.5, 0.25, 1],
    "coors_range_xyz": np.array([0, 0, 0, 1, 1, 1], np.float32),
    "num_point_features": 4,
}


def make_points(entries):
    return torch.tensor([[x, 0.3, 0.0, value] for x, value in entries])


def test_point_to_voxel(device):
    voxelizer = PointToVoxel(**GRID, max_num_voxels=9, max_num_points_per_voxel=3, device=torch.device(device))
    scan = make_points([(0.5, 1), (1, 0), (0, 10), (float("nan"), 0), (0.75, 3), (-0.1, 0)]).to(device)
    assert voxelizer.grid_size == [1, 4, 2]
    for copied in (voxelizer, copy.deepcopy(voxelizer), pickle.loads(pickle.dumps(voxelizer))):
        voxels, coords, counts, ids = copied.generate_voxel_with_id(scan)
        mean_padded = copied(scan, empty_mean=True)[0]
        assert (voxels[..., 3].tolist(), mean_padded[..., 3].tolist()) == (
            [[1, 3, 0], [10, 0, 0]],
            [[1, 3, 2], [10] * 3],
        )
        assert (coords.tolist(), counts.tolist(), ids.tolist()) == (
            [[0, 1, 1], [0, 1, 0]],
            [2, 1],
            [0, -1, 1, -1, 0, -1],
        )
    assert (coords.dtype, counts.dtype, ids.dtype, ids.device.type) == (torch.int32, torch.int32, torch.int64, device)
    assert gather_features_by_pc_voxel_id(counts, ids, 7).tolist() == [2, 7, 1, 7, 2, 7]
    with pytest.raises(ValueError, match=r"points.*4.*\[6, 3\]"):
        voxelizer(scan[:, :3])


def test_limits_keep_the_first_points_and_voxels():
    voxelizer = Point2VoxelCPU3d(**GRID, max_num_voxels=1, max_num_points_per_voxel=2)
    scan = make_points([(0.5, 1), (0, 2), (0.5, 3), (0.5, 4)]).double().numpy()
    for copied in (voxelizer, copy.deepcopy(voxelizer), pickle.loads(pickle.dumps(voxelizer))):
        voxels, coords, counts = (tensor.numpy() for tensor in copied.point_to_voxel(tensorview.from_numpy(scan)))
        assert (voxels[..., 3].tolist(), coords.tolist(), counts.tolist()) == ([[1, 3]], [[0, 1, 1]], [2])
    assert voxels.dtype == np.float32


def count_points(scan):
    return int(PointToVoxel([0.02] * 3, [0, 0, 0, 1, 1, 1], 4, 10**6, 20)(torch.from_numpy(scan))[2].numpy().sum())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_worker_after_the_parent_has_run(device):
    make_network().to(device)(make_random_input(device, (20, 30, 30), 5000))
    scan = torch.rand(100_000, 4).mul(0.99).numpy()
    assert count_points(scan) == len(scan)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(count_points, [scan]).get(60) == len(scan)
