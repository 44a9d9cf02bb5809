//! The weight gradient on the CPU. Each fixed segment of a tap's pairs has a partial sum, and those are added in order.

use std::{array::from_fn, ops::Range};

use pulp::Simd;

use super::{
    microkernel::{AlignedBuffer, MicrokernelTask, dispatch_microkernel, get_panel_width, run_microkernel},
    zero_skipping::{
        PanelVectors,
        weight_gradient::{BlockRows, SegmentSums, select_panel},
    },
};
use crate::{
    base::{DType, Result, host_memory::init_filled},
    cpu::{
        CpuContext,
        simd::{CACHE_LINE_BYTES, dispatch, is_avx2, prefetch},
    },
    launch::Context,
    map::PairLists,
    ops::cpu::{Accumulator, MatrixView, fill_rows},
    tensor::{Tensor, TensorView},
};

/// The pairs that one microkernel call reduces.
pub(super) const BLOCK_K: usize = 64;
/// The target element count of all partial sums, within the bounds on the segment count.
const PARTIAL_ELEMENTS: usize = 1 << 21;

pub(in crate::ops::conv) fn weight_gradient<A: Accumulator>(
    threads: &dyn CpuContext,
    gradient: TensorView,
    features: TensorView,
    pairs: PairLists,
    result_dtype: DType,
) -> Result<Tensor> {
    dispatch_microkernel::<A, _>(
        features.shape()[1],
        WeightGradientTask { threads, gradient, features, pairs, result_dtype },
    )
}

struct WeightGradientTask<'a> {
    threads: &'a dyn CpuContext,
    gradient: TensorView<'a>,
    features: TensorView<'a>,
    pairs: PairLists<'a>,
    result_dtype: DType,
}

/// Returns the pair ranges of about `target_count` segments, and each tap's range of segments. Neither depends on the
/// thread count.
pub(super) fn split_pairs(pairs: PairLists, target_count: usize) -> Result<[Vec<Range<usize>>; 2]> {
    let (pair_count, mut segments, mut tap_segments) = (pairs.capacity(), Vec::new(), Vec::new());
    let (segment_len, mut begin) = (pair_count.div_ceil(target_count).max(24 * BLOCK_K), 0);
    for &end in &pairs.tap_offsets.as_slice::<i32>()?[1..] {
        let (end, first_segment) = ((end as usize).clamp(begin, pair_count), segments.len());
        segments.extend((begin..end).step_by(segment_len).map(|start| start..end.min(start + segment_len)));
        tap_segments.push(first_segment..segments.len());
        begin = end;
    }
    Ok([segments, tap_segments])
}

/// The features or the gradient, as a microkernel operand.
struct Operand<'a> {
    matrix: MatrixView<'a>,
    /// The elements of each row that the microkernel reads. Results for those beyond the matrix's width are unused.
    padded_width: usize,
}

impl Operand<'_> {
    /// Returns the tensor's values if they need neither conversion nor padding.
    fn as_direct_slice<A: Accumulator>(&self) -> Option<&[A]> {
        self.matrix.as_slice().filter(|_| self.matrix.width == self.padded_width)
    }

    /// Returns the pitch of gathered rows, in elements. An odd number of cache lines distributes a column over the
    /// cache sets.
    fn get_pitch(&self) -> usize {
        (self.padded_width.div_ceil(16) | 1) * 16
    }

    /// Copies the rows at the element `offsets` into `buffer`.
    fn gather_rows<'a, A: Accumulator, S: Simd>(
        &self,
        offsets: &[usize],
        buffer: &'a mut AlignedBuffer,
    ) -> Result<&'a [A]> {
        let gathered = buffer.get_slice(offsets.len() * self.get_pitch())?;
        self.matrix.gather_rows::<A, S>(offsets, gathered, self.get_pitch());
        Ok(gathered)
    }

    /// Returns values in which each of `offsets` starts a padded row. If the rows must be gathered into `buffer`, it
    /// rewrites `offsets`.
    fn get_or_gather_rows<'a, A: Accumulator, S: Simd>(
        &'a self,
        offsets: &mut [usize],
        buffer: &'a mut AlignedBuffer,
    ) -> Result<&'a [A]> {
        if let Some(values) = self.as_direct_slice() {
            return Ok(values);
        }
        let gathered = self.gather_rows::<A, S>(offsets, buffer)?;
        offsets.iter_mut().enumerate().for_each(|(index, start)| *start = index * self.get_pitch());
        Ok(gathered)
    }

    /// Returns one prefetch list for each cache line of a row.
    fn iter_prefetch_lists<'a>(&self, rows: &'a [i32]) -> impl Iterator<Item = PrefetchList<'a>> {
        let (bytes, row_bytes) = self.matrix.as_bytes_with_pitch();
        (0..row_bytes).step_by(CACHE_LINE_BYTES).map(move |index| PrefetchList {
            start: bytes.as_ptr().wrapping_add(index),
            row_bytes,
            rows,
        })
    }
}

/// The addresses of the same cache line in each of `rows`.
pub(super) struct PrefetchList<'a> {
    start: *const u8,
    row_bytes: usize,
    rows: &'a [i32],
}

impl PrefetchList<'_> {
    /// Prefetches the line of `row`, which may be out of bounds.
    #[inline(always)]
    fn prefetch_row(&self, row: i32) {
        prefetch(self.start.wrapping_add((row as u32 as usize).wrapping_mul(self.row_bytes)));
    }

    /// Prefetches the lines of group `index` of `N` rows, if that group is complete.
    #[inline(always)]
    pub fn prefetch_rows<const N: usize>(&self, index: usize) {
        if let Some(rows) = self.rows.as_chunks::<N>().0.get(index) {
            rows.iter().for_each(|&row| self.prefetch_row(row));
        }
    }

    #[inline(always)]
    pub fn prefetch_all_rows(&self) {
        self.rows.iter().for_each(|&row| self.prefetch_row(row));
    }
}

/// Adds the outer products of `k_size` pairs to the `[height, pitch]` accumulators. `get_operands(k)` returns the
/// offset of a pair's row in `a`, and a pointer to its other row. Each microkernel call consumes one of
/// `prefetch_lists`, one row per `k`, which hides the latency of the next block's rows.
///
/// # Safety
/// For each `k`, `a` must be readable for `height` elements from the offset, and the pointer for `pitch` elements. Each
/// prefetch list must have `k_size` rows. `height` must be even, and `pitch` a multiple of the panel width.
#[inline(always)]
unsafe fn accumulate_outer_products<'a, A: Accumulator, S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    (accumulators, [height, pitch]): (&mut [A], [usize; 2]),
    a: *const A,
    k_size: usize,
    get_operands: impl Fn(usize) -> (usize, *const A),
    mut prefetch_lists: impl Iterator<Item = PrefetchList<'a>>,
) {
    for n_offset in (0..pitch).step_by(get_panel_width::<A, S>(VECTORS)) {
        let (columns, mut m_offset) = (accumulators[n_offset..].as_mut_ptr(), 0);
        while m_offset < height {
            let prefetch_list = prefetch_lists.next().unwrap_or(PrefetchList {
                start: columns.cast(),
                row_bytes: 0,
                rows: &[0; BLOCK_K],
            });
            let get_a_row = |row: usize| a.wrapping_add(m_offset + row);
            let get_output_row = |row: usize| columns.wrapping_add((m_offset + row) * pitch);
            // SAFETY: the caller guarantees that each pair has `height` and `pitch` readable elements, and that each
            // prefetch list has `k_size` rows. The block is within `height`, which is even.
            m_offset += unsafe {
                let get_panel_operands = |k: usize| {
                    prefetch_list.prefetch_row(*prefetch_list.rows.get_unchecked(k));
                    let (offset, b) = get_operands(k);
                    (offset, b.add(n_offset))
                };
                if m_offset + ROWS <= height {
                    run_microkernel::<A, S, ROWS, VECTORS>(
                        simd,
                        from_fn(get_a_row),
                        k_size,
                        get_panel_operands,
                        get_output_row,
                        |_| (),
                    );
                    ROWS
                } else {
                    run_microkernel::<A, S, 2, VECTORS>(
                        simd,
                        from_fn(get_a_row),
                        k_size,
                        get_panel_operands,
                        get_output_row,
                        |_| (),
                    );
                    2
                }
            };
        }
    }
    prefetch_lists.for_each(|prefetch_list| prefetch_list.prefetch_all_rows());
}

impl<A: Accumulator> MicrokernelTask<A> for WeightGradientTask<'_> {
    type Output = Result<Tensor>;

    fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(self, simd: S) -> Result<Tensor> {
        let (Self { threads, gradient, features, pairs, result_dtype }, width) =
            (self, get_panel_width::<A, S>(VECTORS));
        let (c_out, c_in) = (gradient.shape()[1], features.shape()[1]);
        let (height, pitch) = (c_out.next_multiple_of(2), c_in.next_multiple_of(width));
        let (input_row_count, output_row_count) = (features.shape()[0], gradient.shape()[0]);
        let gradient = Operand { matrix: MatrixView::new(gradient)?, padded_width: height };
        let features = Operand { matrix: MatrixView::new(features)?, padded_width: pitch };
        let gathers_both = gradient.as_direct_slice::<A>().or(features.as_direct_slice()).is_none();
        let (inputs, outputs) = pairs.rows.as_slice::<i32>()?.split_at(pairs.capacity());
        let [segments, tap_segments] = split_pairs(pairs, (PARTIAL_ELEMENTS / (c_out * c_in)).clamp(64, 512))?;
        let skipping_panel = select_panel::<A, S>(features.matrix, c_out, pairs.capacity() / tap_segments.len());

        let mut partials = Context::Cpu(threads).allocate_uninit(A::DTYPE, &[segments.len(), height, pitch])?;
        let mut tasks: Vec<_> = partials.as_uninit_slice::<A>()?.chunks_mut(height * pitch).zip(segments).collect();
        // Order the tasks by output row, so that all taps read a range of rows while it is in cache.
        tasks.sort_by_key(|(_, segment)| outputs[segment.start.midpoint(segment.end)]);
        threads.try_for_each(
            tasks.into_iter(),
            |([a, b], sums): &mut ([AlignedBuffer; 2], SegmentSums), (accumulators, segment)| {
                let accumulators = init_filled(accumulators, A::zero());
                // The element offsets of each pair's rows.
                let [mut a_offsets, mut b_offsets] = [[0; BLOCK_K]; 2];
                for begin in segment.clone().step_by(BLOCK_K) {
                    let (end, mut k_size) = (segment.end.min(begin + BLOCK_K), 0);
                    for (&input, &output) in inputs[begin..end].iter().zip(&outputs[begin..end]) {
                        let [input, output] = [input, output].map(|row| row as u32 as usize);
                        if input < input_row_count && output < output_row_count {
                            (a_offsets[k_size], b_offsets[k_size]) = (output * c_out, input * c_in);
                            k_size += 1;
                        }
                    }
                    let next = end.min(inputs.len() - k_size);
                    let prefetch_lists = features
                        .iter_prefetch_lists(&inputs[next..][..k_size])
                        .chain(gradient.iter_prefetch_lists(&outputs[next..][..k_size]));
                    let (accumulators, a_offsets, b_offsets) =
                        ((&mut *accumulators, [height, pitch]), &mut a_offsets[..k_size], &mut b_offsets[..k_size]);
                    if const { is_avx2::<S>() && size_of::<A>() == 4 }
                        && let Some(vectors) = skipping_panel
                    {
                        let rows = [
                            BlockRows {
                                values: gradient.get_or_gather_rows::<A, S>(a_offsets, a)?,
                                offsets: a_offsets,
                            },
                            BlockRows {
                                values: features.get_or_gather_rows::<A, S>(b_offsets, b)?,
                                offsets: b_offsets,
                            },
                        ];
                        match vectors {
                            PanelVectors::Eight => sums.add_block::<A, S, 8>(simd, [c_out, c_in], rows, prefetch_lists),
                            PanelVectors::Twelve => {
                                sums.add_block::<A, S, 12>(simd, [c_out, c_in], rows, prefetch_lists)
                            }
                        }?;
                    } else if gathers_both {
                        // Gathered rows have a constant pitch, so the microkernel loads no offsets. That amortizes the
                        // cost of converting 16-bit values.
                        let (a, b) =
                            (gradient.gather_rows::<A, S>(a_offsets, a)?, features.gather_rows::<A, S>(b_offsets, b)?);
                        let (pitches, a, b) = ([gradient.get_pitch(), features.get_pitch()], a.as_ptr(), b.as_ptr());
                        let get_operands = move |k: usize| (k * pitches[0], b.wrapping_add(k * pitches[1]));
                        // SAFETY: `a` and `b` each have `k_size` gathered rows, padded to `height` and to `pitch`. Each
                        // prefetch list has `k_size` rows.
                        dispatch!(simd, unsafe {
                            accumulate_outer_products::<A, S, ROWS, VECTORS>(
                                simd,
                                accumulators,
                                a,
                                k_size,
                                get_operands,
                                prefetch_lists,
                            )
                        });
                    } else {
                        let a = gradient.get_or_gather_rows::<A, S>(a_offsets, a)?.as_ptr();
                        let b = features.get_or_gather_rows::<A, S>(b_offsets, b)?.as_ptr();
                        // SAFETY: `a_offsets` and `b_offsets` each have `k_size` offsets of rows that are padded to
                        // `height` and to `pitch`. Each prefetch list has `k_size` rows.
                        dispatch!(simd, unsafe {
                            let get_operands =
                                |k: usize| (*a_offsets.get_unchecked(k), b.add(*b_offsets.get_unchecked(k)));
                            accumulate_outer_products::<A, S, ROWS, VECTORS>(
                                simd,
                                accumulators,
                                a,
                                k_size,
                                get_operands,
                                prefetch_lists,
                            )
                        });
                    }
                }
                skipping_panel.map_or(Ok(()), |vectors| {
                    sums.drain_transposed(get_panel_width::<A, S>(vectors as usize), [c_out, c_in], accumulators, pitch)
                })
            },
        )?;

        let partials = partials.as_slice::<A>()?;
        let weight_gradient = fill_rows(
            threads,
            result_dtype,
            [c_out * tap_segments.len(), c_in],
            4,
            |(), row, accumulators: &mut [A]| {
                accumulators.fill(A::zero());
                for segment in tap_segments[row % tap_segments.len()].clone() {
                    let partial = &partials[(segment * height + row / tap_segments.len()) * pitch..];
                    accumulators.iter_mut().zip(partial).for_each(|(sum, &value)| *sum += value);
                }
            },
        )?;
        weight_gradient.reshape(&[c_out, tap_segments.len(), c_in])
    }
}
