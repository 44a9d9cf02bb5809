// Collects and decodes the selected anchors. Segment `sample * group_count + group` has all classes if `group_count` is
// 1, and otherwise class `group`.
#include "detection/collect.cuh"

struct Anchor {
    float z, dx, dy, dz, yaw;
};

// `bin_count` is 0 if the head has no direction map.
struct AnchorHead {
    MapView classes, residuals, directions;
    Anchor anchors[MAX_CELL_ANCHORS];
    float origin[2], cell_size[2], direction_offset, direction_limit_offset;
    u32 anchor_count, class_count, group_count, residual_count, bin_count, has_sincos_yaw, has_velocity;
};

KERNEL(NUM_THREADS)
sparsevox_detection_decode_anchors(CollectBuffers buffers, const __grid_constant__ AnchorHead head, u32 width) {
    collect_candidates(buffers, [&](u32 index, u32 score_key, Candidate& candidate) {
        u32 cell_index = index / head.anchor_count, anchor_index = index % head.anchor_count;
        Cell cell = {blockIdx.y / head.group_count, cell_index / width, cell_index % width};
        Anchor anchor = head.anchors[anchor_index];

        float* values = candidate.values;
        u32 first_residual = anchor_index * head.residual_count;
        head.residuals.read_channels<7>(cell, first_residual, values);
        if (head.has_velocity)
            head.residuals.read_channels<2>(cell, first_residual + head.residual_count - 2, values + 7);

        float diagonal = sqrtf(anchor.dx * anchor.dx + anchor.dy * anchor.dy);
        values[0] = values[0] * diagonal + (cell.column * head.cell_size[0] + head.origin[0]);
        values[1] = values[1] * diagonal + (cell.row * head.cell_size[1] + head.origin[1]);
        values[2] = values[2] * anchor.dz + anchor.z;
        values[3] = expf(values[3]) * anchor.dx;
        values[4] = expf(values[4]) * anchor.dy;
        values[5] = expf(values[5]) * anchor.dz;
        if (head.has_sincos_yaw) {
            float sine = head.residuals.read(cell, first_residual + 7) + sinf(anchor.yaw);
            values[6] = atan2f(sine, values[6] + cosf(anchor.yaw));
        } else {
            values[6] += anchor.yaw;
        }

        if (head.bin_count) {
            u32 bin = head.directions.find_max(cell, anchor_index * head.bin_count, head.bin_count).offset;
            float period = 6.283185307f / head.bin_count, angle = values[6] - head.direction_offset;
            float wrapped = angle - floorf(angle / period + head.direction_limit_offset) * period;
            values[6] = wrapped + head.direction_offset + period * bin;
        }

        u32 first_class = blockIdx.y % head.group_count;
        ChannelMax best = head.classes.find_max(cell, anchor_index * head.class_count + first_class,
                                                head.class_count / head.group_count);
        candidate.score = compute_score(best.value);
        candidate.label = first_class + best.offset;
        return score_key;
    });
}
