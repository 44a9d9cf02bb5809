//! Bit masks of the nonzero features of each row.

use std::ops::Range;

use pulp::Simd;

use crate::{
    base::{DType, Result},
    cpu::{
        CpuContext,
        simd::{dispatch, pack_bitmask, prefetch_range},
    },
    launch::Context,
    ops::cpu::{Accumulator, get_rows_per_task},
    tensor::Tensor,
};

/// The prefetch distance of the pass over the features.
const PREFETCH_BYTES: usize = 2048;

/// Splits a row's channels into chunks of about equal length, each of which has one `u64` mask.
#[derive(Clone, Copy)]
pub(super) struct ChannelChunks {
    channel_count: usize,
    chunk_len: usize,
    pub chunk_count: usize,
}

impl ChannelChunks {
    pub fn new(channel_count: usize) -> Self {
        let chunk_count = channel_count.div_ceil(64);
        Self { channel_count, chunk_len: channel_count.div_ceil(chunk_count).next_multiple_of(8), chunk_count }
    }

    /// Returns the 1 to 64 channels of `chunk`.
    #[inline(always)]
    pub fn get_channels(&self, chunk: usize) -> Range<usize> {
        chunk * self.chunk_len..self.channel_count.min((chunk + 1) * self.chunk_len)
    }
}

/// Returns a mask whose bit `i` is set if `values[i]` is nonzero or NaN. `values` has at most 64 elements.
#[inline(always)]
fn pack_nonzero_bitmask<A: Accumulator, S: Simd>(values: &[A]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if const { size_of::<A>() == 4 && crate::cpu::simd::has_avx2::<S>() } && values.len().is_multiple_of(8) {
        use std::arch::x86_64::*;

        let mut mask = 0;
        for (index, &vector) in bytemuck::cast_slice::<A, [f32; 8]>(values).iter().enumerate() {
            // SAFETY: `S` is dispatched only on a CPU that supports its instructions, which include AVX2.
            let bits = unsafe {
                _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_NEQ_UQ>(bytemuck::cast(vector), _mm256_setzero_ps()))
            };
            mask |= (bits as u64) << (8 * index);
        }
        return mask;
    }
    pack_bitmask(values.iter().map(|value| !value.is_zero()))
}

/// Returns `[rows, chunks]` int64 masks of the nonzero `features`.
pub(super) fn build_nonzero_masks<A: Accumulator, S: Simd>(
    simd: S,
    threads: &dyn CpuContext,
    features: &[A],
    chunks: ChannelChunks,
) -> Result<Tensor> {
    let ChannelChunks { channel_count, chunk_count, .. } = chunks;
    let mut masks =
        Context::Cpu(threads).allocate_uninit(DType::I64, &[features.len() / channel_count, chunk_count])?;
    let rows_per_task = get_rows_per_task(channel_count);
    let mask_blocks = masks.as_uninit_slice::<i64>()?.chunks_mut(rows_per_task * chunk_count);
    threads.for_each(mask_blocks.zip(features.chunks(rows_per_task * channel_count)), |(), (masks, features)| {
        dispatch!(
            simd,
            for (masks, row) in masks.chunks_exact_mut(chunk_count).zip(features.chunks(channel_count)) {
                for (chunk, mask) in masks.iter_mut().enumerate() {
                    let values = &row[chunks.get_channels(chunk)];
                    prefetch_range(values.as_ptr().wrapping_byte_add(PREFETCH_BYTES), 64);
                    mask.write(pack_nonzero_bitmask::<A, S>(values) as i64);
                }
            }
        )
    });
    Ok(masks)
}
