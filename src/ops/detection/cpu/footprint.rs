//! The intersection of rotated rectangles. `cuda/detection/footprint.cuh` has the same arithmetic.

/// A box in the bird's-eye view. A degenerate box has zero half sizes, and a NaN radius that fails every comparison.
#[derive(Clone, Copy)]
pub(super) struct Footprint {
    x: f32,
    y: f32,
    half_dx: f32,
    half_dy: f32,
    cos: f32,
    sin: f32,
    radius: f32,
}

fn clamp(value: f32, low: f32, high: f32) -> f32 {
    value.max(low).min(high)
}

impl Footprint {
    pub fn new(values: &[f32]) -> Self {
        let (x, y, dx, dy, yaw) = (values[0], values[1], values[3], values[4], values[6]);
        let is_valid = dx > 0.0 && dy > 0.0 && [x, y, dx * dy, yaw].iter().all(|value| value.is_finite());
        let (half_dx, half_dy) = if is_valid { (0.5 * dx, 0.5 * dy) } else { (0.0, 0.0) };
        let (sin, cos) = yaw.sin_cos();
        Self { x, y, half_dx, half_dy, cos, sin, radius: if is_valid { half_dx.hypot(half_dy) } else { f32::NAN } }
    }

    pub fn get_area(&self) -> f32 {
        4.0 * self.half_dx * self.half_dy
    }

    /// Returns whether the centres are at most `distance` apart.
    #[inline]
    pub fn is_within(&self, other: &Self, distance: f32) -> bool {
        let (x, y) = (other.x - self.x, other.y - self.y);
        x * x + y * y <= distance * distance
    }

    /// Returns the integral of x dy along an edge in this box's frame, with x and y clamped to the box.
    fn integrate_edge(&self, [start_x, start_y]: [f32; 2], [end_x, end_y]: [f32; 2]) -> f32 {
        let [first_y, last_y] = [start_y, end_y].map(|y| clamp(y, -self.half_dy, self.half_dy));
        if first_y == last_y {
            return 0.0;
        }
        let [first_x, last_x] =
            [first_y, last_y].map(|y| start_x + (y - start_y) / (end_y - start_y) * (end_x - start_x));
        let (low, high) = (first_x.min(last_x), first_x.max(last_x));
        let middle = 0.5 * (clamp(low, -self.half_dx, self.half_dx) + clamp(high, -self.half_dx, self.half_dx));
        let (entry, exit) = (clamp(-self.half_dx, low, high), clamp(self.half_dx, low, high));
        let integral = self.half_dx * ((high - exit) - (entry - low)) + middle * (exit - entry);
        (last_y - first_y) * if high > low { integral / (high - low) } else { middle }
    }

    /// Returns the area of the intersection.
    ///
    /// Clamping the outline of `other` to this box gives a closed curve that encloses the intersection, and Green's
    /// theorem gives its area. That is continuous in the corners, so coincident edges need no special case.
    #[inline]
    pub fn intersect(&self, other: &Self) -> f32 {
        if !self.is_within(other, self.radius + other.radius) {
            return 0.0;
        }

        // Transform `other` to this box's frame. Equal yaws must give the exact identity.
        let (offset_x, offset_y) = (other.x - self.x, other.y - self.y);
        let (x, y) = (self.cos * offset_x + self.sin * offset_y, self.cos * offset_y - self.sin * offset_x);
        let (cos, sin) = match (self.cos, self.sin) == (other.cos, other.sin) {
            true => (1.0, 0.0),
            false => (self.cos * other.cos + self.sin * other.sin, self.cos * other.sin - self.sin * other.cos),
        };

        // A separating axis gives exactly 0, where the integral would leave a rounding error.
        let (abs_cos, abs_sin) = (cos.abs(), sin.abs());
        if x.abs() >= self.half_dx + abs_cos * other.half_dx + abs_sin * other.half_dy
            || y.abs() >= self.half_dy + abs_sin * other.half_dx + abs_cos * other.half_dy
            || (cos * x + sin * y).abs() >= other.half_dx + abs_cos * self.half_dx + abs_sin * self.half_dy
            || (cos * y - sin * x).abs() >= other.half_dy + abs_sin * self.half_dx + abs_cos * self.half_dy
        {
            return 0.0;
        }

        let corners = [(1.0, 1.0), (-1.0, 1.0), (-1.0, -1.0), (1.0, -1.0)].map(|(sign_x, sign_y)| {
            let (local_x, local_y) = (sign_x * other.half_dx, sign_y * other.half_dy);
            [x + (cos * local_x - sin * local_y), y + (sin * local_x + cos * local_y)]
        });
        let area = (0..4).map(|index| self.integrate_edge(corners[index], corners[(index + 1) % 4])).sum();
        clamp(area, 0.0, self.get_area().min(other.get_area()))
    }
}

/// Returns the IoU from the area or volume of two boxes and of their intersection, or 0 if it is undefined.
pub(super) fn compute_iou(intersection: f32, first: f32, second: f32) -> f32 {
    let iou = intersection / (first + second - intersection);
    if intersection > 0.0 && iou > 0.0 { iou.min(1.0) } else { 0.0 }
}
