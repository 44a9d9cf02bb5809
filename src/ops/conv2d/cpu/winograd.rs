//! Winograd's F(2x2, 3x3) for 3x3 layers with a stride of 1, which needs 16 products per 2x2 outputs instead of 36.
//!
//! A block of 2x2 outputs reads a patch of 4x4 inputs. The patch and the kernel are transformed to 16 planes, each
//! plane is one GEMM, and the inverse transform gives the outputs. The transforms only add and halve, so the rounding
//! error is about that of a direct sum. The input must have no infinity.

use pulp::Simd;

use super::{
    GemmOperands,
    panels::{ColumnBlock, iter_column_blocks},
};
use crate::{
    base::{Result, host_memory::try_filled},
    cpu::simd::dispatch,
    ops::{
        conv::cpu::microkernel::{AlignedBuffer, MicrokernelTask, get_panel_width, run_microkernel},
        conv2d::weight::LayerShape,
        cpu::Accumulator,
    },
    tensor::{Tensor, TensorView},
};

const PLANE_COUNT: usize = 16;
/// The minimum input and output channel count of a group that amortizes the transforms.
const MIN_CHANNELS: usize = 32;
/// The blocks that are transformed together. It is a multiple of each row count of the microkernel.
const BATCH_LEN: usize = 48;
/// The maximum block count of a task.
const MAX_TASK_LEN: usize = 8 * BATCH_LEN;
/// The maximum column count of a batch's products.
const MAX_BLOCK_COLUMNS: usize = 64;
/// The elements between planes, which keep their rows in different cache sets.
const PLANE_PADDING: usize = 16;

pub(super) fn is_profitable(shape: &LayerShape) -> bool {
    let window = shape.window;
    !window.transposed
        && [window.kernel, window.stride, window.dilation] == [[3; 2], [1; 2], [1; 2]]
        && shape.group_c_in.min(shape.c_out() / shape.groups.len()) >= MIN_CHANNELS
}

/// Transforms contiguous accumulators of shape `[out, 9, in]` to `[out, 16, in]`, rounding once.
pub(super) fn transform_weight<A: Accumulator>(weight: TensorView) -> Result<Tensor> {
    let transform = |[a, b, c]: [f64; 3]| [a, 0.5 * (a + b + c), 0.5 * (a - b + c), c];
    let [c_out, _, c_in] = weight.shape_array();
    let mut values = try_filled(A::zero(), c_out * PLANE_COUNT * c_in)?;
    for (taps, planes) in weight.typed::<A>()?.as_slice()?.chunks(9 * c_in).zip(values.chunks_mut(PLANE_COUNT * c_in)) {
        for k in 0..c_in {
            let rows = [0, 1, 2].map(|y| transform([0, 1, 2].map(|x| taps[(3 * y + x) * c_in + k].into())));
            for x in 0..4 {
                for (y, value) in transform(rows.map(|row| row[x])).into_iter().enumerate() {
                    planes[(4 * y + x) * c_in + k] = A::from_f64(value);
                }
            }
        }
    }
    Tensor::from_vec(values, &[c_out, PLANE_COUNT, c_in])
}

/// Writes the input transform of four vectors of channels to the start of each `step` elements of `output`.
#[inline(always)]
fn transform_inputs<A: Accumulator>([a, b, c, d]: [&[A]; 4], output: &mut [A], step: usize) {
    let len = a.len();
    let (b, c, d) = (&b[..len], &c[..len], &d[..len]);
    let (first, rest) = output.split_at_mut(step);
    let (second, rest) = rest.split_at_mut(step);
    let (third, fourth) = rest.split_at_mut(step);
    let (first, second, third, fourth) = (&mut first[..len], &mut second[..len], &mut third[..len], &mut fourth[..len]);
    for k in 0..len {
        (first[k], second[k], third[k], fourth[k]) = (a[k] - c[k], b[k] + c[k], c[k] - b[k], b[k] - d[k]);
    }
}

/// Writes the output transform of the `len` channels at each `step` elements of `products` to two rows of `output`.
#[inline(always)]
fn transform_products<A: Accumulator>(products: &[A], step: usize, len: usize, output: &mut [A]) {
    let (a, b) = (&products[..len], &products[step..][..len]);
    let (c, d) = (&products[2 * step..][..len], &products[3 * step..][..len]);
    let (first, second) = output[..2 * len].split_at_mut(len);
    for k in 0..len {
        (first[k], second[k]) = (a[k] + b[k] + c[k], b[k] - c[k] - d[k]);
    }
}

/// The sample and the first output coordinates of a block.
type Block = (usize, [usize; 2]);

pub(super) struct WinogradTask<'a, A>(pub GemmOperands<'a, A>);

/// The buffers that a thread reuses between batches.
#[derive(Default)]
struct ThreadScratch {
    inputs: AlignedBuffer,
    products: AlignedBuffer,
    /// The intermediate values of one block's transform.
    rows: AlignedBuffer,
}

impl<A: Accumulator> WinogradTask<'_, A> {
    /// Returns a pixel of the block's patch, unless it is in the padding or is not active.
    #[inline(always)]
    fn find_patch_pixel(&self, (sample, [y, x]): Block, row: usize, column: usize) -> Option<usize> {
        let [[top, _], [left, _]] = self.0.shape.window.padding;
        let coordinates = [(y + row) as isize - top as isize, (x + column) as isize - left as isize];
        self.0.input.find_pixel(sample, coordinates).filter(|&pixel| self.0.is_active[pixel])
    }

    /// Writes one group's transformed patch to the start of each plane. `rows` has one row of scratch for each plane,
    /// followed by a row of zeros.
    #[inline(always)]
    fn transform_patch(&self, block: Block, first_channel: usize, rows: &mut [A], planes: &mut [A], plane_len: usize) {
        let c_in = self.0.shape.group_c_in;
        let (rows, zeros) = rows.split_at_mut(PLANE_COUNT * c_in);
        for y in 0..4 {
            let mut pixels = [&zeros[..c_in]; 4];
            for (x, channels) in pixels.iter_mut().enumerate() {
                if let Some(pixel) = self.find_patch_pixel(block, y, x) {
                    *channels = &self.0.input.get_pixel(pixel)[first_channel..][..c_in];
                }
            }
            transform_inputs(pixels, &mut rows[4 * y * c_in..], c_in);
        }
        for x in 0..4 {
            let get_row = |y: usize| &rows[(4 * y + x) * c_in..][..c_in];
            transform_inputs(
                [get_row(0), get_row(1), get_row(2), get_row(3)],
                &mut planes[x * plane_len..],
                4 * plane_len,
            );
        }
    }

    /// Stores the pixels of `block` that are in bounds. `sums` has their four rows, in column-major order.
    ///
    /// # Safety
    /// No other thread may store `block` concurrently.
    #[inline(always)]
    unsafe fn store_block(&self, (sample, [y, x]): Block, columns: &ColumnBlock, sums: &mut [A]) {
        let [_, height, width, _] = self.0.writer.shape();
        for (index, sums) in sums.chunks_exact_mut(columns.output_channels.len()).enumerate() {
            let (y, x) = (y + index % 2, x + index / 2);
            if y < height && x < width {
                // SAFETY: the pixel belongs to `block`, which the caller guarantees that no other thread stores.
                unsafe { self.0.writer.write((sample * height + y) * width + x, columns.output_channels.start, sums) };
            }
        }
    }

    /// Computes and stores up to `BATCH_LEN` blocks.
    ///
    /// # Safety
    /// No other thread may store these blocks concurrently.
    unsafe fn run_batch<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        blocks: &[Block],
        scratch: &mut ThreadScratch,
    ) -> Result<()> {
        let (shape, width) = (self.0.shape, get_panel_width::<A, S>(VECTORS));
        let (c_in, row_count) = (shape.group_c_in, blocks.len().next_multiple_of(ROWS));
        let input_pitch = c_in.next_multiple_of(PLANE_PADDING) + PLANE_PADDING;
        let input_plane_len = row_count * input_pitch + PLANE_PADDING;
        let inputs = scratch.inputs.get_slice::<A>(PLANE_COUNT * input_plane_len)?;
        let rows = scratch.rows.get_slice::<A>((PLANE_COUNT + 1) * c_in.max(MAX_BLOCK_COLUMNS))?;
        let mut transformed_channel = None;
        for columns in iter_column_blocks(shape, width, MAX_BLOCK_COLUMNS / width) {
            if transformed_channel.replace(columns.first_input_channel) != Some(columns.first_input_channel) {
                rows.fill(A::zero());
                dispatch!(
                    simd,
                    for (row, &block) in blocks.iter().enumerate() {
                        let planes = &mut inputs[row * input_pitch..];
                        self.transform_patch(block, columns.first_input_channel, rows, planes, input_plane_len);
                    }
                );
            }

            let (pitch, len) = (columns.panels.len() * width, columns.output_channels.len());
            let plane_len = row_count * pitch + PLANE_PADDING;
            let products = scratch.products.get_slice::<A>(PLANE_COUNT * plane_len)?;
            let planes = inputs.chunks_exact(input_plane_len).zip(products.chunks_exact_mut(plane_len));
            dispatch!(
                simd,
                for (plane, (inputs, products)) in planes.enumerate() {
                    products.fill(A::zero());
                    for (column, panel) in (0..).step_by(width).zip(columns.panels.clone()) {
                        let panel =
                            self.0.panels[(panel * PLANE_COUNT + plane) * c_in * width..][..c_in * width].as_ptr();
                        let (inputs, products) = (inputs.as_ptr(), products[column..].as_mut_ptr());
                        for first_row in (0..row_count).step_by(ROWS) {
                            // SAFETY: both planes have `row_count` rows, which is a multiple of `ROWS`. A row of
                            // `inputs` has `c_in` values, and one of `products` has `width` from `column`. `panel` has
                            // `c_in` rows.
                            unsafe {
                                run_microkernel::<A, S, ROWS, VECTORS>(
                                    simd,
                                    std::array::from_fn(|row| inputs.add((first_row + row) * input_pitch)),
                                    c_in,
                                    |k| (k, panel.add(k * width)),
                                    |row| products.add((first_row + row) * pitch),
                                    |_| {},
                                );
                            }
                        }
                    }
                }
            );

            let (halves, sums) = rows[..12 * len].split_at_mut(8 * len);
            dispatch!(
                simd,
                for (row, &block) in blocks.iter().enumerate() {
                    for y in 0..4 {
                        transform_products(
                            &products[4 * y * plane_len + row * pitch..],
                            plane_len,
                            len,
                            &mut halves[2 * y * len..],
                        );
                    }
                    for x in 0..2 {
                        transform_products(&halves[x * len..], 2 * len, len, &mut sums[2 * x * len..]);
                    }
                    // SAFETY: the caller guarantees that no other thread stores `block`.
                    unsafe { self.store_block(block, &columns, sums) };
                }
            );
        }
        Ok(())
    }
}

impl<A: Accumulator> MicrokernelTask<A> for WinogradTask<'_, A> {
    type Output = Result<()>;

    fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(self, simd: S) -> Result<()> {
        let (threads, [batch_size, height, width, _]) = (self.0.threads, self.0.writer.shape());
        let (rows, columns, panel_width) = (height.div_ceil(2), width.div_ceil(2), get_panel_width::<A, S>(VECTORS));
        let block_count = batch_size * rows * columns;
        // A block's result does not depend on its batch, so the task size may depend on the thread count.
        let task_len = block_count.div_ceil(4 * threads.threads().max(1)).next_multiple_of(BATCH_LEN).min(MAX_TASK_LEN);
        threads.try_for_each((0..block_count).step_by(task_len), |scratch: &mut ThreadScratch, first_block| {
            let blocks = (first_block..block_count.min(first_block + task_len))
                .map(|index| (index / columns / rows, [index / columns % rows * 2, index % columns * 2]));
            let is_active = |&block: &Block| (0..16).any(|i| self.find_patch_pixel(block, i / 4, i % 4).is_some());
            let (active, inactive): (Vec<_>, Vec<_>) = blocks.partition(is_active);
            for batch in active.chunks(BATCH_LEN) {
                // SAFETY: each block belongs to one task.
                unsafe { self.run_batch::<S, ROWS, VECTORS>(simd, batch, scratch) }?;
            }
            let sums = scratch.rows.get_slice::<A>(4 * MAX_BLOCK_COLUMNS)?;
            dispatch!(
                simd,
                for block in inactive {
                    for columns in iter_column_blocks(self.0.shape, panel_width, MAX_BLOCK_COLUMNS / panel_width) {
                        let sums = &mut sums[..4 * columns.output_channels.len()];
                        sums.fill(A::zero());
                        // SAFETY: each block belongs to one task.
                        unsafe { self.store_block(block, &columns, sums) };
                    }
                }
            );
            Ok(())
        })
    }
}
