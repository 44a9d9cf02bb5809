"""The usual voxel grid of each dataset, and a simulated scanner with about its point density."""

from typing import NamedTuple

from .simulation import Scanner, build_room, build_street


class Dataset(NamedTuple):
    voxel_size: tuple[float, float, float]
    point_range: tuple[float, float, float, float, float, float]
    channel_count: int
    scanner: Scanner
    max_yaw_degrees: float = 180.0
    """The largest rotation about z that is applied to a scan."""


DATASETS = {
    # KITTI's detection scans cover only the front camera's field of view.
    "kitti": Dataset(
        voxel_size=(0.05, 0.05, 0.1),
        point_range=(0, -40, -3, 70.4, 40, 1),
        channel_count=4,
        scanner=Scanner(build_street, 40, (-15.5, 2), 420, azimuth_span=80),
        max_yaw_degrees=17,
    ),
    "nuscenes": Dataset(
        voxel_size=(0.075, 0.075, 0.2),
        point_range=(-54, -54, -5, 54, 54, 3),
        channel_count=5,
        scanner=Scanner(build_street, 32, (-30.5, 10.5), 1080, sweep_count=10, sweep_spacing=0.25),
    ),
    "waymo": Dataset(
        voxel_size=(0.1, 0.1, 0.15),
        point_range=(-75.2, -75.2, -2, 75.2, 75.2, 4),
        channel_count=5,
        scanner=Scanner(build_street, 64, (-17.6, 2.4), 2650, height=2.2, ground_z=0),
    ),
    "semantickitti": Dataset(
        voxel_size=(0.05, 0.05, 0.05),
        point_range=(-51.2, -51.2, -4, 51.2, 51.2, 2.4),
        channel_count=4,
        scanner=Scanner(build_street, 64, (-22, 2), 2000),
    ),
    "scannet": Dataset(
        voxel_size=(0.02, 0.02, 0.02),
        point_range=(-7.68, -7.68, -0.32, 7.68, 7.68, 3.52),
        channel_count=6,
        scanner=Scanner(
            build_room, 90, (-60, 30), 380, sweep_count=4, sweep_spacing=1, range_noise=0.003, height=1.5, ground_z=0
        ),
    ),
}
