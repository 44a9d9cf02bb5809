// The input indices that an output index reads along one axis. It mirrors `src/ops/grid2d/sampling.rs`.
#pragma once
#include "common/types.cuh"

enum class SamplingKind { WINDOW, PADDED_WINDOW, ADAPTIVE, CONSTANT, REFLECT, REPLICATE, NEAREST, LINEAR };
enum class Combination { COPY, MAX, MEAN, INTERPOLATE };

struct Axis {
    int input_size, output_size, kernel, stride, dilation, padding[2];
    double scale, center;
};

// The input indices `first + i * step` for i less than `count`, which are all in bounds.
struct Taps {
    int first, count, step = 1, divisor = count;
    Accum fraction = 0;

    // Returns the weight of index `i` in an interpolation.
    DEVICE Accum get_weight(int i) const { return i ? fraction : 1 - fraction; }

    DEVICE bool contains(int index) const {
        return index >= first && (index - first) % step == 0 && (index - first) / step < count;
    }
};

template <SamplingKind Kind>
DEVICE Taps get_taps(const Axis& axis, int index) {
    const int last = axis.input_size - 1, shifted = index - axis.padding[0];
    if constexpr (Kind == SamplingKind::WINDOW || Kind == SamplingKind::PADDED_WINDOW) {
        const int start = index * axis.stride - axis.padding[0];
        auto count_taps_below = [&](int end) {
            return min((max(end - start, 0) + axis.dilation - 1) / axis.dilation, axis.kernel);
        };
        const int skipped = count_taps_below(0);
        Taps taps = {start + skipped * axis.dilation, count_taps_below(axis.input_size) - skipped, axis.dilation};
        if (Kind == SamplingKind::PADDED_WINDOW) taps.divisor = count_taps_below(axis.input_size + axis.padding[1]);
        return taps;
    } else if constexpr (Kind == SamplingKind::ADAPTIVE) {
        const int first = u64(index) * axis.input_size / axis.output_size;
        const int end = (u64(index + 1) * axis.input_size + axis.output_size - 1) / axis.output_size;
        return {first, end - first};
    } else if constexpr (Kind == SamplingKind::CONSTANT) {
        return {shifted, shifted >= 0 && shifted <= last};
    } else if constexpr (Kind == SamplingKind::REFLECT) {
        return {last - abs(last - abs(shifted)), 1};
    } else if constexpr (Kind == SamplingKind::REPLICATE) {
        return {min(max(shifted, 0), last), 1};
    } else if constexpr (Kind == SamplingKind::NEAREST) {
        return {min(int(fminf((index + float(axis.center)) * float(axis.scale), last)), last), 1};
    } else {
        static_assert(Kind == SamplingKind::LINEAR, "get_taps has no case for Kind");
        const Accum center = axis.center, position = max((index + center) * Accum(axis.scale) - center, Accum(0));
        const int first = min(position, Accum(axis.input_size));
        return first >= last ? Taps{last, 1} : Taps{first, 2, 1, 2, position - first};
    }
}

struct IndexRange {
    int begin, end;
};

// Returns a range that has every output index that reads the input `index`.
template <SamplingKind Kind>
DEVICE IndexRange find_readers(const Axis& axis, int index) {
    const int shifted = index + axis.padding[0];
    IndexRange range = {shifted, shifted + 1};
    if constexpr (Kind == SamplingKind::WINDOW || Kind == SamplingKind::PADDED_WINDOW) {
        range = {(shifted - (axis.kernel - 1) * axis.dilation + axis.stride - 1) / axis.stride,
                 shifted / axis.stride + 1};
    } else if constexpr (Kind == SamplingKind::REFLECT || Kind == SamplingKind::REPLICATE) {
        constexpr bool IS_REFLECTION = Kind == SamplingKind::REFLECT;
        if (index <= (IS_REFLECTION ? axis.padding[0] : 0)) range.begin = 0;
        if (axis.input_size - 1 - index <= (IS_REFLECTION ? axis.padding[1] : 0)) range.end = axis.output_size;
    } else if constexpr (Kind != SamplingKind::CONSTANT) {
        // Both ends of the taps ascend with the output index.
        auto find_first = [&](bool compares_end) {
            int low = 0, high = axis.output_size;
            while (low < high) {
                const int middle = low + (high - low) / 2;
                const Taps taps = get_taps<Kind>(axis, middle);
                if (taps.first + (compares_end ? taps.count : 0) > index) {
                    high = middle;
                } else {
                    low = middle + 1;
                }
            }
            return low;
        };
        range = {find_first(true), find_first(false)};
    }
    return {max(range.begin, 0), min(range.end, axis.output_size)};
}
