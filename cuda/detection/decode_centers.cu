// Collects and decodes the selected items of a centre head. Segment `sample * task_count + task` is one task.
#include "detection/collect.cuh"

// The data of `velocity` and `iou` are null if the head has no such map.
struct CenterTask {
    MapView heatmap, offset, height, size, rotation, velocity, iou;
    u32 first_class, class_count;
};

// `labels` and `iou_exponents` have the classes of all tasks in order.
struct CenterHead {
    CenterTask tasks[MAX_CENTER_TASKS];
    u32 labels[MAX_DETECTION_CLASSES];
    float iou_exponents[MAX_DETECTION_CLASSES];
    float origin[2], cell_size[2], center_range[6];
    u32 has_center_range, task_count;
};

KERNEL(NUM_THREADS)
sparsevox_detection_decode_centers(CollectBuffers buffers, const __grid_constant__ CenterHead head, u32 width) {
    collect_candidates(buffers, [&](u32 index, u32 score_key, Candidate& candidate) {
        const CenterTask& task = head.tasks[blockIdx.y % head.task_count];
        u32 cell_index = index / task.class_count, channel = index % task.class_count;
        Cell cell = {blockIdx.y / head.task_count, cell_index / width, cell_index % width};

        float *values = candidate.values, rotation[2];
        float logit = task.heatmap.read(cell, channel);
        task.offset.read_channels<2>(cell, 0, values);
        task.height.read_channels<1>(cell, 0, values + 2);
        task.size.read_channels<3>(cell, 0, values + 3);
        task.rotation.read_channels<2>(cell, 0, rotation);
        if (task.velocity.data) task.velocity.read_channels<2>(cell, 0, values + 7);

        values[0] = (cell.column + values[0]) * head.cell_size[0] + head.origin[0];
        values[1] = (cell.row + values[1]) * head.cell_size[1] + head.origin[1];
        #pragma unroll
        for (int i = 3; i < 6; i++) values[i] = expf(values[i]);
        values[6] = atan2f(rotation[1], rotation[0]);
        candidate.score = compute_score(logit);
        candidate.label = head.labels[task.first_class + channel];

        if (task.iou.data) {
            float iou = 0.5f * (task.iou.read(cell, 0) + 1), exponent = head.iou_exponents[task.first_class + channel];
            // Unlike `clamp_value`, these comparisons preserve NaN.
            iou = iou < 0 ? 0.0f : iou > 1 ? 1.0f : iou;
            candidate.score = powf(candidate.score, 1 - exponent) * powf(iou, exponent);
            score_key = make_score_key(candidate.score);
        }
        #pragma unroll
        for (int axis = 0; axis < 3; axis++) {
            bool is_in_range = values[axis] >= head.center_range[axis] && values[axis] <= head.center_range[axis + 3];
            if (head.has_center_range && !is_in_range) score_key = 0;
        }
        return score_key;
    });
}
