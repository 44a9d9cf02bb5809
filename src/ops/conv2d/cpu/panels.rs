//! A weight in the panels that the microkernel reads.

use std::ops::Range;

use pulp::Simd;

use crate::{
    base::Result,
    launch::Context,
    ops::{
        conv::cpu::{
            microkernel::{MicrokernelTask, dispatch_microkernel, get_panel_width},
            weight_packer::{PackScratch, WeightPacker},
        },
        conv2d::weight::LayerShape,
        cpu::{Accumulator, RowScratch},
    },
    tensor::{Tensor, TensorView},
};

/// Returns the panels of a contiguous `[out, taps, in / groups]` weight, as `[panels, taps, in / groups, width]`. Each
/// group starts a new panel.
pub(super) fn pack_panels<A: Accumulator>(weight: TensorView, shape: &LayerShape) -> Result<Tensor> {
    struct PackTask<'a>(TensorView<'a>, &'a LayerShape);

    impl<A: Accumulator> MicrokernelTask<A> for PackTask<'_> {
        type Output = Result<Tensor>;

        fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(self, _: S) -> Result<Tensor> {
            pack_with_width::<A>(self.0, self.1, get_panel_width::<A, S>(VECTORS))
        }
    }

    dispatch_microkernel::<A, _>(shape.max_group_width(), PackTask(weight, shape))
}

fn pack_with_width<A: Accumulator>(weight: TensorView, shape: &LayerShape, width: usize) -> Result<Tensor> {
    let [_, tap_count, c_in] = weight.shape_array();
    let panel_count = shape.groups.iter().map(|group| group.len().div_ceil(width)).sum();
    let mut packed = Context::CPU.allocate_uninit(A::DTYPE, &[panel_count, tap_count, c_in, width])?;
    let (mut panels, mut scratch) = (packed.as_uninit_slice::<A>()?.chunks_mut(c_in * width), PackScratch::default());
    scratch.reserve_elements(c_in)?;
    for group in &shape.groups {
        let packer = WeightPacker::new(weight.slice(0, group.clone())?, width)?;
        for first_channel in (0..group.len()).step_by(width) {
            for (tap, panel) in (0..tap_count).zip(&mut panels) {
                packer.pack_panel(tap, first_channel, panel, &mut scratch);
            }
        }
    }
    Ok(packed)
}

/// Consecutive output channels of one group, whose accumulators a task keeps in cache together.
pub(super) struct ColumnBlock {
    pub first_input_channel: usize,
    pub output_channels: Range<usize>,
    pub panels: Range<usize>,
}

/// Iterates over blocks of at most `max_panel_count` panels of `width` channels.
pub(super) fn iter_column_blocks(
    shape: &LayerShape,
    width: usize,
    max_panel_count: usize,
) -> impl Iterator<Item = ColumnBlock> {
    let block_width = width * max_panel_count;
    let ranges = shape.groups.iter().enumerate().flat_map(move |(index, group)| {
        group.clone().step_by(block_width).map(move |start| (index, start..group.end.min(start + block_width)))
    });
    ranges.scan(0, move |panel_end, (index, output_channels)| {
        let first_panel = std::mem::replace(panel_end, *panel_end + output_channels.len().div_ceil(width));
        Some(ColumnBlock {
            first_input_channel: index * shape.group_c_in,
            output_channels,
            panels: first_panel..*panel_end,
        })
    })
}
