//! Packing a weight on the GPU, into the layout of [`GpuWeight::new`].

use super::weight::{Algorithm, ChannelGroup, GpuWeight, RowLayout};
use crate::{
    base::{DType, Result},
    launch::{DevicePtr, FastDivmod, KernelSpec, LaunchContext, define_kernel},
    ops::conv2d::{phases::Phase, weight::LayerShape},
    runtime::constants::MAX_PACKED_PHASES,
    tensor::TensorView,
};

define_kernel! {
    path = "conv2d/pack_weight.cu";
    test_constants = "SOURCE_DTYPE=1 DESTINATION_DTYPE=2";
    struct PackWeightParams {
        source: DevicePtr,
        layout: PackLayout,
        phase_sources: [PhaseSource; MAX_PACKED_PHASES],
        values: DevicePtr,
        phases: DevicePtr<Phase>,
        groups: DevicePtr<ChannelGroup>,
    }
    /// # Safety
    /// `layout` and the leading `phase_sources` must describe `source` and `values`, which have the kernel's dtypes. The
    /// grid must have a row of blocks for each of those phases, as must `phases`. `groups` must have the entries of
    /// `layout`.
    unsafe fn launch_pack_weight;
}

/// `PackLayout` in the kernel. Strides are in elements.
#[repr(C)]
#[derive(Clone, Copy)]
struct PackLayout {
    /// Those of a group, an output channel and an input channel.
    source_strides: [isize; 3],
    /// Those of a row, a tap and an input channel.
    value_strides: [usize; 3],
    padded_c_in: FastDivmod,
    group_count: u32,
    group_c_in: u32,
    group_width: u32,
    rows_per_group: u32,
    entries_per_group: u32,
    entry_width: u32,
}

/// `PhaseSource` in the kernel: a phase, and the offsets of its taps in the source.
#[repr(C)]
#[derive(Clone, Copy)]
struct PhaseSource {
    first_offset: isize,
    tap_strides: [isize; 2],
    phase: Phase,
}

impl PhaseSource {
    /// The kernel indices of a phase are evenly spaced along each axis.
    fn new(phase: Phase, shape: &LayerShape, source_strides: &[isize]) -> Self {
        let (taps, width) =
            (&shape.phases.tap_order[phase.first_tap as usize..][..phase.tap_count()], shape.window.kernel[1]);
        let get_offset = |index: usize| {
            taps.get(index)
                .map(|tap| (tap / width) as isize * source_strides[2] + (tap % width) as isize * source_strides[3])
        };
        let first_offset = get_offset(0).unwrap_or(0);
        let tap_strides =
            [phase.tap_counts[1] as usize, 1].map(|index| get_offset(index).map_or(0, |offset| offset - first_offset));
        Self { first_offset, tap_strides, phase }
    }
}

impl GpuWeight {
    /// # Safety
    /// `weight` must be a float tensor on the launcher's GPU. Its axes must be the groups of `shape`, which have one
    /// width, that width, the two kernel sizes, and the input channels of a group.
    pub unsafe fn pack_on_device(launcher: &LaunchContext, weight: TensorView, shape: &LayerShape) -> Result<Self> {
        let RowLayout { algorithm, c_in, max_group_width, row_alignment } = RowLayout::select(shape);
        let (group_count, group_width, tap_count) = (shape.groups.len(), shape.max_group_width(), shape.tap_count());
        let (rows_per_group, entries_per_group) =
            (group_width.next_multiple_of(row_alignment), group_width.div_ceil(max_group_width));
        let (row_count, strides) = (group_count * rows_per_group, weight.layout().strides());
        let (value_shape, value_strides) = match algorithm {
            Algorithm::Direct => ([tap_count, c_in, row_count], [1, c_in * row_count, row_count]),
            _ => ([row_count, tap_count, c_in], [tap_count * c_in, c_in, 1]),
        };
        let layout = PackLayout {
            source_strides: [strides[0], strides[1], strides[4]],
            value_strides,
            padded_c_in: FastDivmod::new(c_in),
            group_count: group_count as u32,
            group_c_in: shape.group_c_in as u32,
            group_width: group_width as u32,
            rows_per_group: rows_per_group as u32,
            entries_per_group: entries_per_group as u32,
            entry_width: max_group_width as u32,
        };
        let values = launcher.allocate_uninit(shape.dtype, &value_shape)?;
        let phases = launcher.allocate_uninit(DType::I32, &[shape.phases.list.len(), size_of::<Phase>() / 4])?;
        let groups =
            launcher.allocate_uninit(DType::I32, &[group_count * entries_per_group, size_of::<ChannelGroup>() / 4])?;
        let spec = KernelSpec::new()
            .with("SOURCE_DTYPE", weight.dtype() as usize)
            .with("DESTINATION_DTYPE", shape.dtype as usize);
        let function = launcher.get_or_load_function(&spec)?;
        for (index, batch) in shape.phases.list.chunks(MAX_PACKED_PHASES).enumerate() {
            let config = function.with_grid([function.get_block_count(row_count * c_in), batch.len()]);
            let phase_sources =
                std::array::from_fn(|index| PhaseSource::new(batch[index.min(batch.len() - 1)], shape, strides));
            // SAFETY: the results are allocated above for `layout`, and the caller guarantees the shape of `weight`.
            unsafe {
                launch_pack_weight(launcher, config, |tracker| PackWeightParams {
                    source: tracker.track(&weight),
                    layout,
                    phase_sources,
                    values: tracker.track(&values),
                    phases: tracker.track::<Phase>(&phases).wrapping_add(index * MAX_PACKED_PHASES),
                    groups: tracker.track(&groups),
                })
            }?;
        }
        Ok(Self { algorithm, c_in, values, phases, groups, is_tracked: true })
    }
}
