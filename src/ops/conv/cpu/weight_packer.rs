//! Packing a weight into panels that the microkernel reads sequentially.

use std::mem::MaybeUninit;

use crate::{
    base::{Result, host_memory::init_filled},
    cpu::{CpuContext, simd::dispatch},
    launch::Context,
    map::NeighborTable,
    ops::cpu::{Accumulator, MatrixView, RowScratch, to_accumulator_uninit},
    tensor::{Tensor, TensorView},
};

/// The minimum element count that amortizes the cost of a task.
const TASK_ELEMENTS: usize = 1 << 15;

/// Writes four rows as the first four columns of `panel`.
#[inline(always)]
fn transpose_4_rows<A: Accumulator>(rows: [&[A]; 4], panel: &mut [MaybeUninit<A>], width: usize) {
    let [a, b, c, d] = rows.map(|row| row.as_chunks::<4>().0);
    for ((((a, b), c), d), block) in a.iter().zip(b).zip(c).zip(d).zip(panel.chunks_mut(4 * width)) {
        let block = &mut block[..3 * width + 4];
        for k in 0..4 {
            let (row, new) = (&mut block[k * width..][..4], MaybeUninit::new);
            (row[0], row[1], row[2], row[3]) = (new(a[k]), new(b[k]), new(c[k]), new(d[k]));
        }
    }
    for k in 4 * a.len()..rows[0].len() {
        panel[k * width..][..4].write_copy_of_slice(&rows.map(|row| row[k]));
    }
}

/// Converts eight rows to f32, and writes them as the first eight columns of `panel`. The row length must be a multiple
/// of 4.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
fn transpose_8_rows(dtype: crate::base::DType, rows: [&[u8]; 8], panel: &mut [MaybeUninit<f32>], width: usize) {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use crate::{base::DType, ops::cpu::half_convert::convert_8_to_f32};

    /// `convert` returns one vector from four values, in `N` bytes, of each of two rows.
    #[target_feature(enable = "avx2,f16c")]
    fn transpose_with<const N: usize>(
        rows: [&[u8]; 8],
        panel: &mut [MaybeUninit<f32>],
        width: usize,
        convert: impl Fn([[u8; N]; 2]) -> __m256,
    ) {
        let rows = rows.map(|row| row.as_chunks::<N>().0);
        let len = rows[0].len();
        assert!(rows.iter().all(|row| row.len() == len));
        for index in 0..len {
            let load = |row: usize| convert([rows[row][index], rows[row + 4][index]]);
            let zip = |a, b| [_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b)];
            let (even, odd) = (zip(load(0), load(2)), zip(load(1), load(3)));
            let columns: [[f32; 8]; 4] = cast([zip(even[0], odd[0]), zip(even[1], odd[1])]);
            for (k, column) in columns.iter().enumerate() {
                panel[(4 * index + k) * width..][..8].write_copy_of_slice(column);
            }
        }
    }

    let join = |[low, high]: [[u8; 8]; 2]| _mm_set_epi64x(cast(high), cast(low));
    match dtype {
        DType::F16 => transpose_with(rows, panel, width, |chunks| convert_8_to_f32(DType::F16, join(chunks))),
        DType::BF16 => transpose_with(rows, panel, width, |chunks| convert_8_to_f32(DType::BF16, join(chunks))),
        _ => transpose_with::<16>(rows, panel, width, |[low, high]| _mm256_set_m128(cast(high), cast(low))),
    }
}

/// Buffers for weight rows that are converted to the accumulator dtype.
pub(in crate::ops) type PackScratch<A> = [Vec<A>; 4];

/// Packs a weight into panels of shape `[in, width]`.
pub(in crate::ops) struct WeightPacker<'a> {
    weight: MatrixView<'a>,
    /// Output channels, taps and input channels.
    sizes: [usize; 3],
    width: usize,
    /// An input gradient's weight is a view with transposed channels, and with reversed taps if the map is symmetric.
    is_transposed: bool,
    has_reversed_taps: bool,
}

impl<'a> WeightPacker<'a> {
    pub fn new(weight: TensorView<'a>, width: usize) -> Result<Self> {
        let (sizes, is_transposed) = (weight.shape_array(), !weight.layout().is_contiguous());
        let has_reversed_taps = is_transposed && weight.layout().strides()[1] < 0;
        let contiguous_view = if is_transposed { weight.permute(&[2, 1, 0])? } else { weight };
        let weight = MatrixView::new(if has_reversed_taps { contiguous_view.flip(1)? } else { contiguous_view })?;
        Ok(Self { weight, sizes, width, is_transposed, has_reversed_taps })
    }

    /// Initializes the whole `panel` of `tap` that starts at the output channel `first_channel`. Columns beyond the
    /// last channel are zero.
    #[inline(never)]
    pub fn pack_panel<A: Accumulator>(
        &self,
        tap: usize,
        first_channel: usize,
        panel: &mut [MaybeUninit<A>],
        [a, b, c, d]: &mut PackScratch<A>,
    ) {
        let Self { weight, sizes: [c_out, tap_count, _], width, is_transposed, has_reversed_taps } = *self;
        let (tap, column_count) =
            (if has_reversed_taps { tap_count - 1 - tap } else { tap }, width.min(c_out - first_channel));
        if column_count < width {
            init_filled(panel, A::zero());
        }
        if is_transposed {
            return dispatch!(for (k, row) in panel.chunks_exact_mut(width).enumerate() {
                to_accumulator_uninit(
                    weight.dtype,
                    weight.get_bytes((k * tap_count + tap) * c_out + first_channel, column_count),
                    &mut row[..column_count],
                );
            });
        }
        let (get_row_index, mut index) = (|column: usize| (first_channel + column) * tap_count + tap, 0);
        #[cfg(target_arch = "x86_64")]
        if size_of::<A>() == 4 && weight.width.is_multiple_of(4) && crate::ops::cpu::half_convert::has_avx2_f16c() {
            let (bytes, row_bytes) = weight.as_bytes_with_pitch();
            while index + 8 <= column_count {
                let rows =
                    std::array::from_fn(|column| &bytes[get_row_index(index + column) * row_bytes..][..row_bytes]);
                // SAFETY: `has_avx2_f16c` has detected AVX2 and F16C.
                unsafe {
                    transpose_8_rows(
                        weight.dtype,
                        rows,
                        crate::base::host_memory::cast_uninit(&mut panel[index..]),
                        width,
                    )
                };
                index += 8;
            }
        }
        dispatch!({
            while index + 4 <= column_count {
                let (a, b) = (weight.get_row(get_row_index(index), a), weight.get_row(get_row_index(index + 1), b));
                transpose_4_rows(
                    [a, b, weight.get_row(get_row_index(index + 2), c), weight.get_row(get_row_index(index + 3), d)],
                    &mut panel[index..],
                    width,
                );
                index += 4;
            }
            for column in index..column_count {
                panel
                    .chunks_exact_mut(width)
                    .zip(weight.get_row(get_row_index(column), a))
                    .for_each(|(row, &value)| row[column] = MaybeUninit::new(value));
            }
        });
    }

    /// Returns all panels, as `[taps, panels, in, width]`. Those of taps without an entry in `table` stay
    /// uninitialized. It passes each of the others to `inspect_panel`, while the panel is in cache.
    pub fn pack_all_panels<A: Accumulator>(
        &self,
        threads: &dyn CpuContext,
        table: &NeighborTable,
        inspect_panel: &(dyn Fn(&[A]) + Sync),
    ) -> Result<Tensor> {
        let ([c_out, tap_count, c_in], width, entries) = (self.sizes, self.width, table.entries.as_slice::<i32>()?);
        let (panels_per_tap, row_count) = (c_out.div_ceil(width), table.row_count());
        let mut packed = Context::Cpu(threads).allocate_uninit(A::DTYPE, &[tap_count, panels_per_tap, c_in, width])?;
        let panels_per_task = TASK_ELEMENTS.div_ceil(c_in * width);
        let tasks = packed.as_uninit_slice::<A>()?.chunks_mut(panels_per_task * c_in * width).enumerate();
        threads.try_for_each(tasks, |scratch: &mut PackScratch<A>, (task, panels)| {
            scratch.reserve_elements(c_in)?;
            for (panel, panel_index) in panels.chunks_exact_mut(c_in * width).zip(task * panels_per_task..) {
                if entries[panel_index / panels_per_tap * row_count..][..row_count].iter().any(|&entry| entry >= 0) {
                    self.pack_panel(panel_index / panels_per_tap, panel_index % panels_per_tap * width, panel, scratch);
                    // SAFETY: `pack_panel` has initialized the whole panel.
                    inspect_panel(unsafe { panel.assume_init_ref() });
                }
            }
            Ok(())
        })?;
        Ok(packed)
    }
}
