//! A weight in the layout of its GPU kernel, which does not depend on the architecture.

use super::narrow;
use crate::{
    base::{Device, Result},
    cpu::Host,
    launch::Context,
    ops::conv2d::weight::{LayerShape, Upload},
    tensor::{AccessTracker, Tensor, TensorView},
};

/// The minimum input channel count of a group that tensor cores compute.
const MIN_GEMM_GROUP_C_IN: usize = 8;
/// Each group of an implicit GEMM starts at a multiple of this many weight rows, which TMA permutes as a unit.
const GEMM_ROW_ALIGNMENT: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Algorithm {
    Direct,
    Narrow,
    ImplicitGemm,
}

/// `ChannelGroup` in `cuda/conv2d/weight_tables.cuh`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub(super) struct ChannelGroup {
    input_group: u32,
    weight_row: u32,
    first_channel: u32,
    channel_end: u32,
}

#[derive(Clone, Debug)]
pub(in crate::ops::conv2d) struct GpuWeight {
    pub(super) algorithm: Algorithm,
    /// The input channels of one group, including the padding that the kernel requires.
    pub(super) c_in: usize,
    pub(super) values: Tensor,
    pub(super) phases: Tensor,
    pub(super) groups: Tensor,
    /// Whether launches record their accesses to the tensors.
    pub is_tracked: bool,
}

fn make_table<T: bytemuck::Pod>(entries: &[T]) -> Result<Tensor> {
    Tensor::from_vec(bytemuck::cast_slice::<T, i32>(entries).to_vec(), &[entries.len(), size_of::<T>() / 4])
}

/// How the output channels of a layer become the rows of its packed weight.
pub(super) struct RowLayout {
    pub algorithm: Algorithm,
    /// The input channels of one group, including the padding that the kernel requires.
    pub c_in: usize,
    /// The maximum number of channels of an entry in the table of channel groups.
    pub max_group_width: usize,
    /// Each entry has a multiple of this many rows. If it exceeds 1, each of the layer's groups is one entry.
    pub row_alignment: usize,
}

impl RowLayout {
    pub fn select(shape: &LayerShape) -> Self {
        let is_quantized = shape.dtype.size() == 1;
        let aligned_c_in = shape.group_c_in.next_multiple_of(16 / shape.dtype.size());
        let (algorithm, c_in, max_group_width, row_alignment) =
            match narrow::select_block_n(shape).filter(|_| !is_quantized) {
                _ if !is_quantized && shape.groups.len() > 1 && shape.group_c_in < MIN_GEMM_GROUP_C_IN => {
                    (Algorithm::Direct, shape.group_c_in, 1, 1)
                }
                Some(block_n) => (Algorithm::Narrow, aligned_c_in, block_n, 1),
                None => (Algorithm::ImplicitGemm, aligned_c_in, shape.c_out(), GEMM_ROW_ALIGNMENT),
            };
        Self { algorithm, c_in, max_group_width, row_alignment }
    }
}

impl GpuWeight {
    /// `weight` is a contiguous host tensor of shape `[out, taps, in / groups]`.
    pub fn new(weight: TensorView, shape: &LayerShape, upload: Upload) -> Result<Self> {
        let RowLayout { algorithm, c_in, max_group_width, row_alignment } = RowLayout::select(shape);
        let (mut groups, mut row_count) = (Vec::new(), 0);
        for (input_group, channels) in (0..).zip(&shape.groups) {
            for first_channel in channels.clone().step_by(max_group_width) {
                let channel_end = channels.end.min(first_channel + max_group_width);
                let [weight_row, first, end] = [row_count, first_channel, channel_end].map(|value| value as u32);
                groups.push(ChannelGroup { input_group, weight_row, first_channel: first, channel_end: end });
                row_count += (channel_end - first_channel).next_multiple_of(row_alignment);
            }
        }

        let mut values = Tensor::zeros(&Host, shape.dtype, &[row_count, shape.tap_count(), c_in])?;
        let (source, destination) = (weight.as_bytes()?, values.erased_mut()?.into_bytes()?);
        let (tap_count, [tap_bytes, padded_tap_bytes]) =
            (shape.tap_count(), [shape.group_c_in, c_in].map(|count| count * shape.dtype.size()));
        for group in &groups {
            for (channel, row) in
                (group.first_channel as usize..group.channel_end as usize).zip(group.weight_row as usize..)
            {
                for (tap, kernel_index) in shape.phases.tap_order.iter().enumerate() {
                    destination[(row * tap_count + tap) * padded_tap_bytes..][..tap_bytes]
                        .copy_from_slice(&source[(channel * tap_count + kernel_index) * tap_bytes..][..tap_bytes]);
                }
            }
        }
        if algorithm == Algorithm::Direct {
            values = values.erased().permute(&[1, 2, 0])?.copy_to(Context::CPU)?;
        }
        let (phases, groups) = (upload(make_table(&shape.phases.list)?)?, upload(make_table(&groups)?)?);
        Ok(Self { algorithm, c_in, values: upload(values)?, phases, groups, is_tracked: false })
    }

    pub fn device(&self) -> Device {
        self.values.device()
    }

    /// The number of entries in the table of channel groups.
    pub(super) fn group_count(&self) -> usize {
        self.groups.shape()[0]
    }

    /// Returns the values, the table of phases and the table of channel groups.
    pub(super) fn get_views(&self) -> [TensorView<'_>; 3] {
        [&self.values, &self.phases, &self.groups].map(|tensor| match self.is_tracked {
            true => tensor.erased(),
            false => TensorView::from_tracked(tensor.raw, AccessTracker::Untracked),
        })
    }
}
