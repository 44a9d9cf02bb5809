// Two linear layers of a 16-bit MLP on sm_90, whose hidden features never leave the registers.
//
// Blocks are persistent. A producer thread loads a tile of input rows for each consumer, and then the weights of both
// layers for one chunk of hidden channels at a time, with TMA. Each consumer warpgroup computes 64 rows. The
// accumulators of a chunk have the layout of operand A, so after the activation they are the input of the second layer.
//
// Constants: DTYPE; C_IN, C_HIDDEN and C_OUT, the channel counts; BLOCK_N, which is C_OUT; HIDDEN_ACTIVATION and
// ACTIVATION; NUM_CONSUMER_WARPGROUPS, NUM_INPUT_STAGES, NUM_WEIGHT_STAGES and SHARED_BYTES.
#include "conv/sm90_weight_tile.cuh"
#include "mma/sm90_pipeline.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/tma.cuh"
#include "ptx/warpgroup.cuh"
#include "ptx/wgmma.cuh"

constexpr int TILE_ROWS = 64, NUM_THREADS = 128 * (NUM_CONSUMER_WARPGROUPS + 1);

// The consumers take the registers that the producer does not need, in multiples of 8.
constexpr int INITIAL_REGISTERS = 65536 / NUM_THREADS / 8 * 8, PRODUCER_REGISTERS = 32;
constexpr int CONSUMER_REGISTERS =
    (INITIAL_REGISTERS + (INITIAL_REGISTERS - PRODUCER_REGISTERS) / NUM_CONSUMER_WARPGROUPS) / 8 * 8;

// A K block and a chunk both have 128 bytes of channels.
constexpr int CHUNK_SIZE = 64, NUM_CHUNKS = C_HIDDEN / CHUNK_SIZE, NUM_K_BLOCKS = ceil_div(C_IN, CHUNK_SIZE);
static_assert(sizeof(Element) == 2 && C_HIDDEN % CHUNK_SIZE == 0 && BLOCK_N == C_OUT, "a block has all channels");

// NOTE: the 128-byte swizzle requires 1024-byte alignment.
struct alignas(1024) SharedStorage {
    u8 inputs[NUM_INPUT_STAGES][NUM_CONSUMER_WARPGROUPS][NUM_K_BLOCKS][TILE_ROWS * 128];
    struct {
        u8 hidden[NUM_K_BLOCKS][CHUNK_SIZE * 128], output[C_OUT * 128];
    } weights[NUM_WEIGHT_STAGES];
};
static_assert(SHARED_BYTES == sizeof(SharedStorage), "the host must allocate all stages");

constexpr int INPUT_TILE_BYTES = NUM_K_BLOCKS * TILE_ROWS * 128, OUTPUT_WEIGHT_OFFSET = NUM_K_BLOCKS * CHUNK_SIZE * 128;
using InputPipeline = PipelineState<NUM_INPUT_STAGES, NUM_CONSUMER_WARPGROUPS * INPUT_TILE_BYTES>;
using WeightPipeline = PipelineState<NUM_WEIGHT_STAGES, OUTPUT_WEIGHT_OFFSET + C_OUT * 128>;

// The scale and the shift of two adjacent hidden channels.
using HiddenAffine = Vector<float, 4>;

// Returns the first row of the tile of `warpgroup` in `pass`. Consecutive tiles go to different blocks, so that those
// of the last pass are spread over all SMs.
DEVICE u32 get_first_row(u32 pass, u32 warpgroup) {
    return ((pass * NUM_CONSUMER_WARPGROUPS + warpgroup) * gridDim.x + blockIdx.x) * TILE_ROWS;
}

// Loads the rows from `first_row` of a matrix of C_IN channels, with one arrival on `barrier` for each K block.
template <int NumRows>
DEVICE void load_rows(Mbarrier barrier, u32 destination, const TmaDescriptor& descriptor, int first_row) {
    #pragma unroll
    for (int i = 0; i < NUM_K_BLOCKS; i++) {
        tma_load_5d(barrier, destination + i * NumRows * 128, NumRows * 128, descriptor,
                    {i * CHUNK_SIZE, first_row, 0, 0, 0});
    }
}

// The descriptors describe the [row_count][C_IN] input, the [C_HIDDEN][C_IN] weight and the [C_OUT][C_HIDDEN] weight.
// `hidden_scale` and `hidden_shift` are [C_HIDDEN]. The other parameters are those of `conv/forward_parameters.cuh`.
KERNEL(NUM_THREADS, 1)
sparsevox_conv_sm90_mlp(const __grid_constant__ TmaDescriptor input_descriptor,
                        const __grid_constant__ TmaDescriptor hidden_weight_descriptor,
                        const __grid_constant__ TmaDescriptor weight_descriptor, u64 row_count,
                        const float* hidden_scale, const float* hidden_shift, double hidden_slope, const void* scale,
                        const void* shift, const Residual* __restrict__ residual, EpilogueParams epilogue,
                        Output* __restrict__ output) {
    extern __shared__ SharedStorage shared_memory[];
    __shared__ ChannelAffine affine;
    __shared__ HiddenAffine hidden_affine[C_HIDDEN / 2];
    __shared__ InputPipeline::Barriers input_barriers;
    __shared__ WeightPipeline::Barriers weight_barriers;

    const int warpgroup = make_warp_uniform(threadIdx.x / 128);
    InputPipeline inputs(shared_memory->inputs, input_barriers);
    WeightPipeline weights(shared_memory->weights, weight_barriers);

    // NOTE: TMA accesses the barriers through the async proxy, so their initialization needs a proxy fence.
    if (threadIdx.x < 32) {
        inputs.init_barriers(NUM_CONSUMER_WARPGROUPS * NUM_K_BLOCKS, 4 * NUM_CONSUMER_WARPGROUPS);
        weights.init_barriers(NUM_K_BLOCKS + 1, 4 * NUM_CONSUMER_WARPGROUPS);
    }
    fence_proxy_async();
    affine.load(0, epilogue, nullptr, nullptr, nullptr, scale, shift);
    for (int i = 2 * threadIdx.x; i < C_HIDDEN; i += 2 * NUM_THREADS)
        hidden_affine[i / 2] = {{hidden_scale[i], hidden_scale[i + 1], hidden_shift[i], hidden_shift[i + 1]}};
    __syncthreads();
    wait_for_preceding_grid();

    // Producer thread.
    if (warpgroup == NUM_CONSUMER_WARPGROUPS) {
        warpgroup_reg_dealloc<PRODUCER_REGISTERS>();
        if (threadIdx.x % 128) return;
        for (u32 pass = 0; get_first_row(pass, 0) < row_count; pass++) {
            const u32 input_address = inputs.producer_acquire();
            #pragma unroll 1
            for (int i = 0; i < NUM_CONSUMER_WARPGROUPS; i++) {
                load_rows<TILE_ROWS>(inputs.full_barrier(), input_address + i * INPUT_TILE_BYTES, input_descriptor,
                                     get_first_row(pass, i));
            }
            inputs.advance();
            for (int channel = 0; channel < C_HIDDEN; channel += CHUNK_SIZE, weights.advance()) {
                const u32 address = weights.producer_acquire();
                load_rows<CHUNK_SIZE>(weights.full_barrier(), address, hidden_weight_descriptor, channel);
                load_weight_tile(weights.full_barrier(), address + OUTPUT_WEIGHT_OFFSET, weight_descriptor, 0,
                                 2 * channel, 0);
            }
        }
        return;
    }

    // Consumer warpgroups.
    warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    for (u32 pass = 0; get_first_row(pass, 0) < row_count; pass++) {
        const u32 input_desc = make_smem_desc(inputs.consumer_wait() + warpgroup * INPUT_TILE_BYTES);
        const u32 first_row = get_first_row(pass, warpgroup);

        // A warpgroup without rows, which is in the block's last pass, only releases the weights.
        if (first_row >= row_count) {
            #pragma unroll 1
            for (int chunk = 0; chunk < NUM_CHUNKS; chunk++, weights.advance()) {
                weights.consumer_wait();
                consumer_release(weights.empty_barrier());
            }
            return;
        }

        float accum[C_OUT / 8][4] = {};
        warpgroup_fence_operand(accum);

        // Main loop over the chunks. One warpgroup's products overlap with the others' activations.
        #pragma unroll 1
        for (int chunk = 0; chunk < NUM_CHUNKS; chunk++, weights.advance()) {
            // The first layer. Descriptors count 16 bytes. TMA has written zeros beyond the last input channel.
            const u32 weight_desc = make_smem_desc(weights.consumer_wait());
            float hidden_accum[CHUNK_SIZE / 8][4] = {};
            warpgroup_fence_operand(hidden_accum);
            warpgroup_arrive();
            #pragma unroll
            for (int k = 0; k < ceil_div(C_IN, 16); k++) {
                wgmma_async<false>(hidden_accum, input_desc + k / 4 * TILE_ROWS * 8 + k % 4 * 2,
                                   weight_desc + k / 4 * CHUNK_SIZE * 8 + k % 4 * 2);
            }
            warpgroup_commit_batch();
            warpgroup_wait<0>();
            warpgroup_fence_operand(hidden_accum);
            if (chunk == NUM_CHUNKS - 1) consumer_release(inputs.empty_barrier());

            // The activation. A register holds two channels of one row.
            Vector<u32, 4> hidden[CHUNK_SIZE / 16];
            #pragma unroll
            for (int i = 0; i < CHUNK_SIZE / 4; i++) {
                const HiddenAffine factors = hidden_affine[chunk * CHUNK_SIZE / 2 + i / 2 * 4 + get_lane_index() % 4];
                auto activate = [&](int j) {
                    const float value = fma(hidden_accum[i / 2][i % 2 * 2 + j], factors[j], factors[2 + j]);
                    return compute_activation<ActivationKind(HIDDEN_ACTIVATION)>(value, float(hidden_slope));
                };
                hidden[i / 4][i % 4] = convert_and_pack<Element>(activate(0), activate(1));
            }
            #pragma unroll
            for (int k = 0; k < CHUNK_SIZE / 16; k++) warpgroup_fence_operand(hidden[k].data);

            // The second layer.
            warpgroup_arrive();
            #pragma unroll
            for (int k = 0; k < CHUNK_SIZE / 16; k++)
                wgmma_async_from_registers(accum, hidden[k], weight_desc + OUTPUT_WEIGHT_OFFSET / 16 + 2 * k);
            warpgroup_commit_batch();
            warpgroup_wait<0>();
            warpgroup_fence_operand(accum);
            consumer_release(weights.empty_barrier());
        }
        inputs.advance();

        // Epilogue.
        const u32 row = first_row + threadIdx.x / 32 % 4 * 16 + get_lane_index() / 4, output_rows[] = {row, row + 8};
        store_wgmma_tiles<64>(accum, output_rows, row_count, 0, affine, epilogue, residual, output);
    }
}
