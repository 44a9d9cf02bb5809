// The iteration space of a strided copy: RANK axes, outermost first, over units of UNIT_BYTES bytes.
#pragma once
#include "common/math.cuh"

static_assert(RANK <= MAX_COPY_RANK, "CopyAxes must hold every axis");

using Unit = RawBytes<UNIT_BYTES>;

// Strides are in units.
struct CopyAxis {
    FastDivmod size;
    i64 source_stride, destination_stride;
};

struct CopyAxes {
    CopyAxis axes[MAX_COPY_RANK];

    // Adds the offsets of the row-major `index` over the outermost `NumAxes` axes.
    template <int NumAxes>
    DEVICE void add_offsets(u64 index, i64& source_offset, i64& destination_offset) const {
        #pragma unroll
        for (int axis = NumAxes - 1; axis >= 0; axis--) {
            i64 coord = axis ? axes[axis].size.divmod(index) : index;
            source_offset += coord * axes[axis].source_stride;
            destination_offset += coord * axes[axis].destination_stride;
        }
    }

    // A 32-bit overload with about half the instructions. All offsets must fit in an `int`, and no inner axis may have
    // size 1, whose reciprocal overflows.
    template <int NumAxes>
    DEVICE void add_offsets(u32 index, int& source_offset, int& destination_offset) const {
        #pragma unroll
        for (int axis = NumAxes - 1; axis >= 0; axis--) {
            u32 quotient = axis ? u32(__umul64hi(index, axes[axis].size.reciprocal)) : 0;
            int coord = index - quotient * u32(axes[axis].size.divisor);
            source_offset += coord * int(axes[axis].source_stride);
            destination_offset += coord * int(axes[axis].destination_stride);
            index = quotient;
        }
    }
};
