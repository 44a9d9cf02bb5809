// The intersection of rotated rectangles. `src/ops/detection/cpu/footprint.rs` has the same arithmetic.
#pragma once
#include "common/types.cuh"

DEVICE float clamp_value(float value, float low, float high) { return fminf(fmaxf(value, low), high); }

DEVICE bool is_finite_value(float value) { return (bit_cast<u32>(value) & 0x7f800000) != 0x7f800000; }

// A box in the bird's-eye view. A degenerate box has zero half sizes.
struct Footprint {
    float x, y, half_dx, half_dy, cos, sin;

    DEVICE float get_area() const { return 4 * half_dx * half_dy; }

    // Returns the integral of x dy along an edge in this box's frame, with x and y clamped to the box.
    DEVICE float integrate_edge(float start_x, float start_y, float end_x, float end_y) const {
        float first_y = clamp_value(start_y, -half_dy, half_dy), last_y = clamp_value(end_y, -half_dy, half_dy);
        float first_x = start_x + __fdividef(first_y - start_y, end_y - start_y) * (end_x - start_x);
        float last_x = start_x + __fdividef(last_y - start_y, end_y - start_y) * (end_x - start_x);
        float low = fminf(first_x, last_x), high = fmaxf(first_x, last_x);
        float middle = 0.5f * (clamp_value(low, -half_dx, half_dx) + clamp_value(high, -half_dx, half_dx));
        float entry = clamp_value(-half_dx, low, high), exit = clamp_value(half_dx, low, high);
        float integral = half_dx * ((high - exit) - (entry - low)) + middle * (exit - entry);
        float mean_x = high > low ? __fdividef(integral, high - low) : middle;
        return first_y == last_y ? 0.0f : (last_y - first_y) * mean_x;
    }

    // Returns the area of the intersection.
    //
    // Clamping the outline of `other` to this box gives a closed curve that encloses the intersection, and Green's
    // theorem gives its area. That is continuous in the corners, so coincident edges need no special case.
    DEVICE float intersect(const Footprint& other) const {
        // Transform `other` to this box's frame. Equal yaws must give the exact identity.
        float offset_x = other.x - x, offset_y = other.y - y;
        float center_x = cos * offset_x + sin * offset_y, center_y = cos * offset_y - sin * offset_x;
        bool has_equal_yaw = cos == other.cos && sin == other.sin;
        float relative_cos = has_equal_yaw ? 1.0f : cos * other.cos + sin * other.sin;
        float relative_sin = has_equal_yaw ? 0.0f : cos * other.sin - sin * other.cos;

        // A separating axis gives exactly 0, where the integral would leave a rounding error.
        float abs_cos = fabsf(relative_cos), abs_sin = fabsf(relative_sin);
        float projected_x = relative_cos * center_x + relative_sin * center_y;
        float projected_y = relative_cos * center_y - relative_sin * center_x;
        bool is_overlapping = fabsf(center_x) < half_dx + abs_cos * other.half_dx + abs_sin * other.half_dy &&
                              fabsf(center_y) < half_dy + abs_sin * other.half_dx + abs_cos * other.half_dy &&
                              fabsf(projected_x) < other.half_dx + abs_cos * half_dx + abs_sin * half_dy &&
                              fabsf(projected_y) < other.half_dy + abs_sin * half_dx + abs_cos * half_dy;
        if (!is_overlapping) return 0;

        float corners_x[4], corners_y[4], area = 0;
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            float local_x = i == 0 || i == 3 ? other.half_dx : -other.half_dx;
            float local_y = i < 2 ? other.half_dy : -other.half_dy;
            corners_x[i] = center_x + (relative_cos * local_x - relative_sin * local_y);
            corners_y[i] = center_y + (relative_sin * local_x + relative_cos * local_y);
        }
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            area += integrate_edge(corners_x[i], corners_y[i], corners_x[(i + 1) % 4], corners_y[(i + 1) % 4]);
        }
        return clamp_value(area, 0, fminf(get_area(), other.get_area()));
    }
};

// `box` is [x, y, z, dx, dy, dz, yaw].
DEVICE Footprint make_footprint(const float* box) {
    float x = box[0], y = box[1], dx = box[3], dy = box[4], yaw = box[6];
    bool is_valid = dx > 0 && dy > 0 && is_finite_value(x) && is_finite_value(y) && is_finite_value(dx * dy) &&
                    is_finite_value(yaw);
    return {x, y, is_valid ? 0.5f * dx : 0.0f, is_valid ? 0.5f * dy : 0.0f, cosf(yaw), sinf(yaw)};
}

// Returns the IoU from the area or volume of two boxes and of their intersection, or 0 if it is undefined.
DEVICE float compute_iou(float intersection, float first, float second) {
    float iou = intersection / (first + second - intersection);
    return intersection > 0 && iou > 0 ? fminf(iou, 1) : 0.0f;
}
