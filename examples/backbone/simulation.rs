//! A simulated street scan from a 64-beam LiDAR on a car's roof. The sensor is at the origin and faces along x.

use std::f32::consts::PI;

type Vector = [f32; 3];

const GROUND_Z: f32 = -1.73;
const MAX_RANGE: f32 = 80.0;

enum Shape {
    Box { min: Vector, max: Vector },
    Foliage { center: Vector, radius: f32 },
}

/// Returns a box whose base is on the ground plane.
fn make_box([x, y]: [f32; 2], [length, width, height]: Vector) -> Shape {
    Shape::Box {
        min: [x - length / 2.0, y - width / 2.0, GROUND_Z],
        max: [x + length / 2.0, y + width / 2.0, GROUND_Z + height],
    }
}

impl Shape {
    /// Returns the distance to the first intersection along the unit vector `ray`, if there is one.
    fn intersect_ray(&self, ray: Vector, rng: &mut fastrand::Rng) -> Option<f32> {
        let (entry, exit) = match *self {
            Self::Box { min, max } => (0..3).fold((0.0f32, MAX_RANGE), |(entry, exit), axis| {
                let (a, b) = (min[axis] / ray[axis], max[axis] / ray[axis]);
                (entry.max(a.min(b)), exit.min(a.max(b)))
            }),
            Self::Foliage { center, radius } => {
                let dot_center = |other: Vector| (0..3).map(|axis| center[axis] * other[axis]).sum::<f32>();
                let half_chord = (radius * radius - dot_center(center) + dot_center(ray) * dot_center(ray)).sqrt();
                // The penetration depth into foliage is exponentially distributed.
                (dot_center(ray) - half_chord - rng.f32().ln(), dot_center(ray) + half_chord)
            }
        };
        (0.0 < entry && entry < exit).then_some(entry)
    }
}

/// Returns the shapes of a street with an intersection at x = 28 m, each with its reflectance.
fn build_street(rng: &mut fastrand::Rng) -> Vec<(Shape, f32)> {
    let mut shapes = vec![(make_box([0.0, 0.0], [200.0, 200.0, 0.01]), 0.15)];
    let mut car_positions = vec![[13.0, 2.2], [22.0, -1.9], [37.0, 2.0], [51.0, -2.1]];
    for side in [-1.0, 1.0] {
        for x in [2.0, 13.0, 44.0, 55.0, 66.0] {
            shapes.push((make_box([x, side * (32.0 + 6.0 * rng.f32())], [10.0, 12.0, 9.0]), 0.4));
        }
        for x in [5.0, 11.0, 17.0, 39.0, 46.0, 53.0, 60.0] {
            let (y, radius) = (side * (12.0 + 8.0 * rng.f32()), 1.2 + rng.f32());
            shapes.push((make_box([x, y], [0.3, 0.3, 2.0]), 0.3));
            shapes.push((Shape::Foliage { center: [x, y, GROUND_Z + 1.2 + radius], radius }, 0.5));
            shapes.push((make_box([x + 3.0 * rng.f32(), side * (9.0 + rng.f32())], [0.4, 0.5, 1.7]), 0.25));
            car_positions.extend((rng.f32() < 0.5).then_some([x + 2.0, side * 6.5]));
        }
        shapes.extend([9.0, 52.0].map(|x| (make_box([x, side * 9.5], [28.0, 3.0, 0.15]), 0.3)));
    }
    for position in car_positions {
        shapes.extend([(make_box(position, [4.4, 1.8, 0.9]), 0.7), (make_box(position, [2.3, 1.6, 1.45]), 0.1)]);
    }
    shapes
}

/// Returns rows of x, y, z and reflectance for the forward 180 degrees.
pub fn simulate_scan() -> Vec<f32> {
    const BEAM_COUNT: usize = 64;
    const AZIMUTH_COUNT: usize = 720;
    let mut rng = fastrand::Rng::with_seed(1);
    let (shapes, mut points) = (build_street(&mut rng), Vec::new());
    for beam in 0..BEAM_COUNT {
        // The beams are closest together near the horizon.
        let beam_fraction = beam as f32 / BEAM_COUNT as f32;
        let (sin_elevation, cos_elevation) =
            (2.0 - 12.0 * beam_fraction - 15.0 * beam_fraction * beam_fraction).to_radians().sin_cos();
        for step in 0..AZIMUTH_COUNT {
            let (sin_azimuth, cos_azimuth) = (PI * ((step as f32 + 0.5) / AZIMUTH_COUNT as f32 - 0.5)).sin_cos();
            let ray = [cos_elevation * cos_azimuth, cos_elevation * sin_azimuth, sin_elevation];
            let hits = shapes
                .iter()
                .filter_map(|(shape, reflectance)| Some((shape.intersect_ray(ray, &mut rng)?, *reflectance)));
            if let Some((distance, reflectance)) = hits.min_by(|a, b| a.0.total_cmp(&b.0)) {
                let distance = distance + 0.04 * (rng.f32() - 0.5);
                points.extend(ray.map(|component| component * distance));
                points.push(reflectance + 0.1 * rng.f32());
            }
        }
    }
    points
}
