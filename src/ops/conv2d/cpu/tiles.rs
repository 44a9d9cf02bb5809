//! The division of the output into tiles, each of which is one task.

use super::pixels::Pixels;
use crate::ops::conv2d::phases::{Phase, Phases};

/// The maximum position count of a tile.
const MAX_TILE_LEN: usize = 192;

/// Consecutive positions of one phase, in row-major order. Distinct positions have distinct output pixels.
pub(super) struct Tile<'a> {
    phases: &'a Phases,
    pub phase: &'a Phase,
    output_shape: [usize; 2],
    position_counts: [usize; 2],
    first_position: usize,
    pub len: usize,
}

impl<'a> Tile<'a> {
    /// Returns tiles that cover each pixel of an output of shape `[batch, height, width, _]` once.
    pub fn list(
        phases: &'a Phases,
        [batch_size, height, width, _]: [usize; 4],
    ) -> impl ExactSizeIterator<Item = Self> + Send {
        // The first phase has the most positions, so the last tiles of the others may be empty.
        let count_positions = move |phase| phases.count_positions(phase, [height, width]);
        let tile_count =
            (batch_size * count_positions(&phases.list[0]).iter().product::<usize>()).div_ceil(MAX_TILE_LEN);
        (0..tile_count * phases.list.len()).map(move |index| {
            let (phase, first_position) =
                (&phases.list[index % phases.list.len()], index / phases.list.len() * MAX_TILE_LEN);
            let position_counts @ [rows, columns] = count_positions(phase);
            let len = (batch_size * rows * columns).saturating_sub(first_position).min(MAX_TILE_LEN);
            Self { phases, phase, output_shape: [height, width], position_counts, first_position, len }
        })
    }

    /// Iterates over the sample and the coordinates of each position.
    #[inline(always)]
    fn iter_positions(&self) -> impl Iterator<Item = (usize, [usize; 2])> {
        let [rows, columns] = self.position_counts.map(|count| count.max(1));
        let (row, x) = (self.first_position / columns, self.first_position % columns);
        let get_next = move |&(sample, [y, x]): &(usize, [usize; 2])| match (y + 1 < rows, x + 1 < columns) {
            (_, true) => Some((sample, [y, x + 1])),
            (true, false) => Some((sample, [y + 1, 0])),
            (false, false) => Some((sample + 1, [0, 0])),
        };
        std::iter::successors(Some((row / rows, [row % rows, x])), get_next).take(self.len)
    }

    /// Iterates over the input pixel that the phase's `tap` reads at each position, which is `None` in the padding.
    #[inline(always)]
    pub fn iter_input_pixels(&self, input: &Pixels, tap: usize) -> impl Iterator<Item = Option<usize>> {
        let (Phases { input_stride, tap_step, .. }, columns) = (self.phases, self.phase.tap_counts[1] as usize);
        let tap = [tap / columns, tap % columns];
        let offset = [0, 1].map(|axis| self.phase.input_offset[axis] as isize + (tap[axis] * tap_step[axis]) as isize);
        self.iter_positions().map(move |(sample, [y, x])| {
            input.find_pixel(
                sample,
                [(y * input_stride[0]) as isize + offset[0], (x * input_stride[1]) as isize + offset[1]],
            )
        })
    }

    #[inline(always)]
    pub fn iter_output_pixels(&self) -> impl Iterator<Item = usize> {
        let ([height, width], stride) = (self.output_shape, self.phases.output_stride);
        let offset = self.phase.output_offset.map(|offset| offset as usize);
        self.iter_positions().map(move |(sample, [y, x])| {
            (sample * height + y * stride[0] + offset[0]) * width + x * stride[1] + offset[1]
        })
    }
}
