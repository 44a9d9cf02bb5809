"""Simulated scans: rays from a rotating LiDAR are cast into a scene of axis-aligned boxes. Lengths are in meters."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_RANGE = 80.0


class Box(NamedTuple):
    base_center: tuple[float, float, float]
    size: tuple[float, float, float]
    mean_penetration: float = 0.0
    """The mean distance that a ray travels inside the box before it returns: positive for vegetation."""


class Scanner(NamedTuple):
    """A LiDAR that moves along x, and the scene around it. Angles are in degrees."""

    build_scene: Callable[[np.random.Generator], list[Box]]
    beam_count: int
    elevation_range: tuple[float, float]
    azimuth_count: int
    azimuth_span: float = 360.0
    sweep_count: int = 1
    sweep_spacing: float = 0.0
    range_noise: float = 0.02
    height: float = 1.75
    """The sensor's height above the ground."""
    ground_z: float = -1.75
    """The ground's z coordinate in the scan."""


def build_street(generator: np.random.Generator) -> list[Box]:
    """Returns a street along x with parked cars, hedges, trees and buildings on both sides."""
    uniform = generator.uniform
    boxes = [Box((0, 0, -1), (2 * MAX_RANGE, 2 * MAX_RANGE, 1))]
    for side in (-1, 1):
        for x in range(-60, 61, 15):
            boxes.append(Box((x + uniform(-4, 4), side * uniform(3.5, 6), 0), (4.4, 1.8, 1.5)))
            boxes.append(Box((x + uniform(-4, 4), side * uniform(9, 14), 0), (6, 1.5, 1.2), mean_penetration=0.4))
            boxes.append(Box((x + uniform(-6, 6), side * uniform(10, 20), 1.5), (4, 4, 5), mean_penetration=1.5))
            boxes.append(Box((x, side * uniform(22, 36), 0), (12, 10, uniform(5, 12))))
    return boxes


def build_room(generator: np.random.Generator) -> list[Box]:
    """Returns a floor of 5 by 4 meters with four walls and furniture."""
    uniform = generator.uniform
    boxes = [Box((0, 0, -0.1), (5, 4, 0.1))]
    for side in (-1, 1):
        boxes += [Box((side * 2.55, 0, 0), (0.1, 4, 2.6)), Box((0, side * 2.05, 0), (5, 0.1, 2.6))]
        for x in (-1.8, -0.6, 0.6, 1.8):
            size = (uniform(0.4, 1), uniform(0.4, 0.8), uniform(0.4, 1.6))
            boxes.append(Box((x, side * uniform(0.9, 1.6), 0), size))
    return boxes


def cast_rays(
    origin: NDArray[np.float64], directions: NDArray[np.float64], boxes: list[Box], generator: np.random.Generator
) -> NDArray[np.float64]:
    """Returns the distance to the nearest return along each of the `[3, N]` unit `directions`, or infinity."""
    distances = np.full(directions.shape[1], np.inf)
    with np.errstate(divide="ignore"):
        reciprocals = 1 / directions
    for box in boxes:
        minimum = np.subtract(box.base_center, origin) - np.multiply(box.size, (0.5, 0.5, 0))
        slab_distances = minimum[:, None] * reciprocals, (minimum + box.size)[:, None] * reciprocals
        entry_distances = np.minimum(*slab_distances).max(axis=0)
        exit_distances = np.maximum(*slab_distances).min(axis=0)
        if box.mean_penetration:
            entry_distances += generator.exponential(box.mean_penetration, len(distances))
        is_hit = (entry_distances > 0) & (entry_distances < exit_distances)
        np.minimum(distances, entry_distances, out=distances, where=is_hit)
    return distances


def simulate_scan(scanner: Scanner) -> NDArray[np.float32]:
    """Returns the `[N, 3]` points of all sweeps of `scanner`. The result is deterministic."""
    generator = np.random.default_rng(0)
    boxes = scanner.build_scene(generator)
    azimuths, elevations = np.meshgrid(
        np.radians(scanner.azimuth_span) * ((np.arange(scanner.azimuth_count) + 0.5) / scanner.azimuth_count - 0.5),
        np.radians(np.linspace(*scanner.elevation_range, scanner.beam_count)),
    )
    components = [np.cos(elevations) * np.cos(azimuths), np.cos(elevations) * np.sin(azimuths), np.sin(elevations)]
    directions = np.reshape(components, (3, -1))

    sweeps = []
    for sweep_index in range(scanner.sweep_count):
        origin = np.array([scanner.sweep_spacing * (sweep_index - (scanner.sweep_count - 1) / 2), 0, scanner.height])
        distances = cast_rays(origin, directions, boxes, generator)
        distances += generator.normal(0, scanner.range_noise, len(distances))
        in_range = distances < MAX_RANGE
        sweeps.append((directions[:, in_range] * distances[in_range]).T + origin + (0, 0, scanner.ground_z))
    return np.concatenate(sweeps, dtype=np.float32)
