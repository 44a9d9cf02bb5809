//! The decomposition of a window into phases, each of which is an ordinary convolution.
//!
//! A transposed window has a phase for each residue of the output coordinates modulo the stride, with only the taps
//! that reach that residue. Any other window is one phase. Along each axis, tap `t` at position `p` of a phase reads
//! the input at `p * input_stride + input_offset + t * tap_step`, for the output at
//! `p * output_stride + output_offset`.

use crate::ops::Window2d;

/// `Phase` in `cuda/conv2d/weight_tables.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub(super) struct Phase {
    /// The index in [`Phases::tap_order`] of the first tap. The others follow in row-major order.
    pub first_tap: u32,
    pub tap_counts: [u32; 2],
    pub input_offset: [i32; 2],
    pub output_offset: [u32; 2],
}

impl Phase {
    pub fn tap_count(&self) -> usize {
        (self.tap_counts[0] * self.tap_counts[1]) as usize
    }
}

#[derive(Clone, Debug)]
pub(super) struct Phases {
    pub list: Vec<Phase>,
    /// The row-major kernel indices of the taps, phase by phase.
    pub tap_order: Vec<usize>,
    pub input_stride: [usize; 2],
    pub output_stride: [usize; 2],
    pub tap_step: [usize; 2],
}

/// Returns the kernel index and the input offset of each tap along `axis` that reaches the output `residue`, in
/// ascending order of offset.
fn list_axis_taps(window: &Window2d, axis: usize, residue: usize) -> Vec<(usize, i32)> {
    let [stride, dilation, padding] =
        [window.stride[axis], window.dilation[axis], window.padding[axis][0]].map(|value| value as i32);
    let taps = (0..window.kernel[axis]).map(|tap| (tap, tap as i32 * dilation - padding));
    if !window.transposed {
        return taps.collect();
    }
    let distances = taps.rev().map(|(tap, offset)| (tap, residue as i32 - offset));
    distances.filter(|(_, distance)| distance % stride == 0).map(|(tap, distance)| (tap, distance / stride)).collect()
}

impl Phases {
    /// `window` must be valid.
    pub fn new(window: &Window2d) -> Self {
        let (input_stride, output_stride) =
            if window.transposed { ([1; 2], window.stride) } else { (window.stride, [1; 2]) };
        let [rows, columns]: [Vec<_>; 2] =
            [0, 1].map(|axis| (0..output_stride[axis]).map(|residue| list_axis_taps(window, axis, residue)).collect());
        let tap_step = [&rows, &columns].map(|residues| {
            residues.iter().find(|taps| taps.len() > 1).map_or(1, |taps| (taps[1].1 - taps[0].1) as usize)
        });
        let (mut list, mut tap_order) = (Vec::new(), Vec::new());
        for (row_residue, row_taps) in (0..).zip(&rows) {
            for (column_residue, column_taps) in (0..).zip(&columns) {
                list.push(Phase {
                    first_tap: tap_order.len() as u32,
                    tap_counts: [row_taps, column_taps].map(|taps| taps.len() as u32),
                    input_offset: [row_taps, column_taps].map(|taps| taps.first().map_or(0, |tap| tap.1)),
                    output_offset: [row_residue, column_residue],
                });
                for (row, _) in row_taps {
                    tap_order.extend(column_taps.iter().map(|(column, _)| row * window.kernel[1] + column));
                }
            }
        }
        Self { list, tap_order, input_stride, output_stride, tap_step }
    }

    /// Returns the number of positions of `phase` along each axis of an output of `output_shape`.
    pub fn count_positions(&self, phase: &Phase, output_shape: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|axis| {
            output_shape[axis].saturating_sub(phase.output_offset[axis] as usize).div_ceil(self.output_stride[axis])
        })
    }
}
