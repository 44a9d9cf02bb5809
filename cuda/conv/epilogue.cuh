// The epilogue of the forward kernels, for BLOCK_N of the C_OUT channels:
//
//   output = activation((accum + bias - mean) * scale / sqrt(variance + epsilon) + shift + residual)
//
// A kernel that requantizes also has the constants OUTPUT_DTYPE and RESIDUAL_DTYPE, and those of
// `specialize_epilogue`. It scales an 8-bit residual before the addition, and an 8-bit output after the activation.
#pragma once
#include "common/activation.cuh"
#include "common/convert.cuh"
#include "common/math.cuh"
#include "common/quantize.cuh"
#include "common/thread.cuh"

#ifdef OUTPUT_DTYPE
constexpr bool REQUANTIZES = true;
using Output = ElementType<OUTPUT_DTYPE>;
using Residual = ElementType<RESIDUAL_DTYPE>;
#else
constexpr bool REQUANTIZES = false;
using Output = Element;
using Residual = Element;
#endif

// The bit of each per-channel vector in `accumulator_dtype_mask`.
enum ChannelVector { BIAS, MEAN, VARIANCE, SCALE, SHIFT };

struct EpilogueParams {
    u32 accumulator_dtype_mask;  // A set bit means that the vector holds `Accum` instead of `Element`.
    u32 is_identity;             // Whether the accumulators are stored unmodified.
    double epsilon;
    double slope;  // The argument of `apply_activation`.
    float residual_scale, output_multiplier;
};

// Replaces run-time parameters with the constants that equal them, in a kernel that has these: HAS_RESIDUAL, and
// FIXED_SLOPE, the activation's parameter if that is 0 or 1, and otherwise 2. The epilogue then has no jumps, whose
// instruction cache misses a block with a single tile cannot amortize.
DEVICE void specialize_epilogue(EpilogueParams& epilogue, const Residual* __restrict__& residual) {
#ifdef FIXED_SLOPE
    epilogue.is_identity = false;
    if constexpr (FIXED_SLOPE < 2) epilogue.slope = FIXED_SLOPE;
    if constexpr (HAS_RESIDUAL) {
        __builtin_assume(residual != nullptr);
    } else {
        residual = nullptr;
    }
#endif
}

// Returns the channel whose weights must be in MMA column `column`, so that a lane's accumulators in `GroupSize`
// adjacent 16x8 tiles are consecutive channels, which it can store as one vector.
template <int GroupSize>
DEVICE int get_permuted_channel(int column) {
    return column / (8 * GroupSize) * 8 * GroupSize + column % 8 / 2 * 2 * GroupSize + column / 8 % GroupSize * 2 +
           column % 2;
}

// The per-channel vectors, folded into one multiply-add per channel. It is stored in shared memory.
struct ChannelAffine {
    alignas(16) Accum multiplier[BLOCK_N], addend[BLOCK_N];

    // The vectors of a layer with 8-bit operands are always f32.
    using VectorElement = conditional_t<sizeof(Element) == 1, float, Element>;

    // Loads the channels from `n_offset`. All threads must call it, followed by `__syncthreads`.
    DEVICE void load(int n_offset, const EpilogueParams& epilogue, const void* bias, const void* mean,
                     const void* variance, const void* scale, const void* shift) {
        for (int i = threadIdx.x; i < BLOCK_N; i += blockDim.x) {
            int channel = min(n_offset + i, C_OUT - 1);
            auto load_value = [&](const void* vector, int bit, Accum default_value) {
                if (!vector) return default_value;
                bool has_accumulator_dtype = epilogue.accumulator_dtype_mask >> bit & 1;
                return has_accumulator_dtype ? static_cast<const Accum*>(vector)[channel]
                                             : to_accumulator(static_cast<const VectorElement*>(vector)[channel]);
            };

            Accum factor = load_value(scale, SCALE, 1);
            if (variance) factor /= sqrt(load_value(variance, VARIANCE, 1) + Accum(epilogue.epsilon));
            multiplier[i] = factor;
            addend[i] = (load_value(bias, BIAS, 0) - load_value(mean, MEAN, 0)) * factor + load_value(shift, SHIFT, 0);
        }
    }
};

#ifndef OUTPUT_PITCH
#define OUTPUT_PITCH C_OUT
#endif

// The layout of a packed residual of C_OUT channels, and of an output whose rows are OUTPUT_PITCH elements apart.
struct MatrixLayout {
    // The alignment in bytes of each row's first channel.
    static constexpr int ALIGNMENT = get_alignment(C_OUT * sizeof(Output), 16);
    static constexpr u32 output_pitch = OUTPUT_PITCH, residual_pitch = C_OUT;
    static_assert(OUTPUT_PITCH * sizeof(Output) % ALIGNMENT == 0, "the pitch must preserve the alignment");

    // Returns whether a channel of the block's BLOCK_N exists.
    DEVICE bool has_channel(u32 channel) const { return C_OUT % BLOCK_N == 0 || channel < C_OUT; }
};

// The epilogue of one thread's `NumChannels` consecutive channels from `n_offset + channel_in_block`, in those
// `output_rows` that are less than `row_count`.
template <int NumChannels, int NumRows, class Layout>
struct ThreadEpilogue {
    // NOTE: a vector store must be aligned to its size, which the row pitch limits.
    static constexpr int STORE_BYTES = constexpr_min(NumChannels * sizeof(Output), Layout::ALIGNMENT);
    static constexpr int STORE_SIZE = STORE_BYTES / sizeof(Output), NUM_STORES = NumChannels / STORE_SIZE;
    static_assert(NumChannels % STORE_SIZE == 0, "stores must cover the channels exactly");

    using Accumulators = Vector<Accum, NumChannels>[NumRows];
    using AccumVector = Vector<Accum, STORE_SIZE>;
    using ResidualVector = Vector<Residual, STORE_SIZE>;
    using ResidualBytes = Vector<RawBytes<alignof(ResidualVector)>, sizeof(ResidualVector) / alignof(ResidualVector)>;
    using Residuals = ResidualBytes[NUM_STORES][NumRows];

    const u32 (&output_rows)[NumRows];
    u32 row_count;
    int n_offset;
    const EpilogueParams& epilogue;
    const Residual* residual;
    Output* output;
    const Layout& layout;

    // NOTE: the compiler moves no load above a conditional store. If this were part of `store`, each load would wait
    // for the preceding one.
    DEVICE void load_residuals(Residuals& residuals, int channel_in_block) const {
        #pragma unroll
        for (int i = 0; i < NUM_STORES * NumRows; i++) {
            const u32 channel = n_offset + channel_in_block + i / NumRows * STORE_SIZE, row = output_rows[i % NumRows];
            ResidualBytes bytes = {};
            if (residual && row < row_count && layout.has_channel(channel))
                bytes = *reinterpret_cast<const ResidualBytes*>(residual + channel + u64(row) * layout.residual_pitch);
            residuals[i / NumRows][i % NumRows] = bytes;
        }
    }

    DEVICE void add_residual(AccumVector& values, ResidualBytes bytes) const {
        if constexpr (sizeof(Residual) == 1) {
            auto residual_values = dequantize<Residual, STORE_SIZE>(bytes[0]);
            #pragma unroll
            for (int i = 0; i < STORE_SIZE; i++)
                values[i] = fma(residual_values[i], epilogue.residual_scale, values[i]);
        } else {
            auto residual_values = to_accumulator(bit_cast<ResidualVector>(bytes));
            #pragma unroll
            for (int i = 0; i < STORE_SIZE; i++) values[i] += residual_values[i];
        }
    }

    // Stores the accumulators after `make_transform(store_index)(values, row_index)` has modified them.
    template <class MakeTransform>
    DEVICE void store_transformed(const Accumulators& accum, int channel_in_block, MakeTransform make_transform) const {
        #pragma unroll
        for (int index = 0; index < NUM_STORES; index++) {
            const u32 channel = n_offset + channel_in_block + index * STORE_SIZE;
            if (!layout.has_channel(channel)) break;

            const auto transform = make_transform(index);
            #pragma unroll
            for (int row = 0; row < NumRows; row++) {
                if (output_rows[row] >= row_count) continue;

                AccumVector values;
                #pragma unroll
                for (int i = 0; i < STORE_SIZE; i++) values[i] = accum[row][index * STORE_SIZE + i];
                transform(values, row);

                auto* target = reinterpret_cast<RawBytes<STORE_BYTES>*>(output + channel +
                                                                        u64(output_rows[row]) * layout.output_pitch);
                if constexpr (sizeof(Output) == 1) {
                    *target = quantize<Output>(values, epilogue.output_multiplier);
                } else {
                    *target = bit_cast<RawBytes<STORE_BYTES>>(from_accumulator<Output>(values));
                }
            }
        }
    }

    DEVICE void store_unmodified(const Accumulators& accum, int channel_in_block) const {
        store_transformed(accum, channel_in_block, [](int) { return [](AccumVector&, int) {}; });
    }

    DEVICE void store(const Accumulators& accum, int channel_in_block, const ChannelAffine& affine,
                      const Residuals& residuals) const {
        store_transformed(accum, channel_in_block, [&](int index) {
            const auto multiplier = reinterpret_cast<const AccumVector*>(affine.multiplier + channel_in_block)[index];
            const auto addend = reinterpret_cast<const AccumVector*>(affine.addend + channel_in_block)[index];
            return [&, index, multiplier, addend](AccumVector& values, int row) {
                #pragma unroll
                for (int i = 0; i < STORE_SIZE; i++) values[i] = fma(values[i], multiplier[i], addend[i]);
                if (residual) add_residual(values, residuals[index][row]);

                const Accum slope = epilogue.slope;
                #pragma unroll
                for (int i = 0; i < STORE_SIZE; i++) {
                    if (!is_identity_activation(slope)) apply_activation(values[i], slope);
                }
            };
        });
    }
};

// Runs a `ThreadEpilogue`.
template <int NumChannels, int NumRows, class Layout = MatrixLayout>
DEVICE void store_channels(const Vector<Accum, NumChannels> (&accum)[NumRows], const u32 (&output_rows)[NumRows],
                           u32 row_count, int n_offset, int channel_in_block, const ChannelAffine& affine,
                           const EpilogueParams& epilogue, const Residual* __restrict__ residual,
                           Output* __restrict__ output, const Layout& layout = {}) {
    using Epilogue = ThreadEpilogue<NumChannels, NumRows, Layout>;
    const Epilogue thread = {output_rows, row_count, n_offset, epilogue, residual, output, layout};
    if (epilogue.is_identity) return thread.store_unmodified(accum, channel_in_block);

    typename Epilogue::Residuals residuals;
    thread.load_residuals(residuals, channel_in_block);
    thread.store(accum, channel_in_block, affine, residuals);
}

// Runs the epilogue of a warp's `NumTiles` 16x8 accumulator tiles, whose columns are in the order of
// `get_permuted_channel<4>`. `output_rows` are this lane's two rows. It loads the residual of `BatchChannels` channels
// at a time, which in 16 bits takes a register for every four.
template <int BatchChannels, class Tile, int NumTiles, class Layout = MatrixLayout>
DEVICE void store_mma_tiles(const Tile (&tiles)[NumTiles], const u32 (&output_rows)[2], u32 row_count, int n_offset,
                            int warp_n_offset, const ChannelAffine& affine, const EpilogueParams& epilogue,
                            const Residual* residual, Output* output, const Layout& layout = {}) {
    static_assert(NumTiles % 4 == 0 && BatchChannels % 32 == 0, "tiles must form complete groups of 32 channels");
    constexpr int NUM_TILE_GROUPS = NumTiles / 4, BATCH_GROUPS = BatchChannels / 32;
    using Epilogue = ThreadEpilogue<8, 2, Layout>;
    const Epilogue thread = {output_rows, row_count, n_offset, epilogue, residual, output, layout};
    const int first_channel = warp_n_offset + get_lane_index() % 4 * 8;

    typename Epilogue::Accumulators accum[NUM_TILE_GROUPS];
    #pragma unroll
    for (int i = 0; i < 4 * NumTiles; i++) accum[i / 16][i / 2 % 2][i / 4 % 4 * 2 + i % 2] = tiles[i / 4][i % 4];

    if (epilogue.is_identity) {
        #pragma unroll
        for (int group = 0; group < NUM_TILE_GROUPS; group++)
            thread.store_unmodified(accum[group], first_channel + 32 * group);
        return;
    }

    typename Epilogue::Residuals residuals[BATCH_GROUPS];
    #pragma unroll
    for (int group = 0; group < NUM_TILE_GROUPS; group++) {
        #pragma unroll
        for (int i = 0; i < BATCH_GROUPS; i++) {
            if (group % BATCH_GROUPS == 0 && group + i < NUM_TILE_GROUPS)
                thread.load_residuals(residuals[i], first_channel + 32 * (group + i));
        }
        thread.store(accum[group], first_channel + 32 * group, affine, residuals[group % BATCH_GROUPS]);
    }
}
