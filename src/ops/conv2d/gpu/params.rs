//! The operands, constants and parameters that all kernels share.

use super::weight::GpuWeight;
use crate::{
    copy::get_common_alignment,
    launch::{ArgumentTracker, DevicePtr, KernelParams, KernelSpec, define_parameters},
    ops::{
        conv::gpu::{EpilogueDtypes, EpilogueParams, specialize_epilogue},
        conv2d::{Problem, get_pixel_pitch, phases::Phase},
    },
    tensor::{TensorView, TensorViewMut},
};

/// `Geometry` in `cuda/conv2d/parameters.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub batch_size: u32,
    pub input_shape: [u32; 2],
    output_shape: [u32; 2],
    pub position_counts: [u32; 2],
    pub input_stride: [u32; 2],
    output_stride: [u32; 2],
    tap_step: [u32; 2],
    pub input_pitch: u32,
    residual_pitch: u32,
    output_pitch: u32,
    first_phase: Phase,
}

impl Geometry {
    /// The images of a pointwise layer become one column of pixels.
    fn new(problem: &Problem, output: TensorView) -> Self {
        let (phases, to_u32) = (&problem.shape.phases, |values: [usize; 2]| values.map(|value| value as u32));
        let [(batch_size, input_shape), (_, output_shape)] = [problem.input, output].map(|images| {
            let [batch_size, height, width, _] = images.shape_array();
            if problem.shape.is_pointwise() {
                (1, [batch_size * height * width, 1])
            } else {
                (batch_size, [height, width])
            }
        });
        let [input_pitch, residual_pitch, output_pitch] = [Some(problem.input), problem.residual, Some(output)]
            .map(|images| images.and_then(get_pixel_pitch).unwrap_or(0) as u32);
        Self {
            batch_size: batch_size as u32,
            input_shape: to_u32(input_shape),
            output_shape: to_u32(output_shape),
            position_counts: to_u32(phases.count_positions(&phases.list[0], output_shape)),
            input_stride: to_u32(phases.input_stride),
            output_stride: to_u32(phases.output_stride),
            tap_step: to_u32(phases.tap_step),
            input_pitch,
            residual_pitch,
            output_pitch,
            first_phase: phases.list[0],
        }
    }

    /// The positions of the first phase in all samples.
    pub fn position_count(&self) -> usize {
        (self.batch_size * self.position_counts[0] * self.position_counts[1]) as usize
    }

    pub fn make_tiling(&self, tile_shape: [usize; 2]) -> Tiling {
        let tile_shape = tile_shape.map(|size| size as u32);
        let tile_counts = [0, 1].map(|axis| self.position_counts[axis].div_ceil(tile_shape[axis]));
        Tiling { tile_shape, tile_counts, tile_count: self.batch_size * tile_counts[0] * tile_counts[1] }
    }
}

/// `Tiling` in `cuda/conv2d/parameters.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    tile_shape: [u32; 2],
    tile_counts: [u32; 2],
    pub tile_count: u32,
}

/// The channels that the blocks of a kernel compute.
#[derive(Clone, Copy)]
pub(super) struct ColumnTiling {
    pub block_n: usize,
    pub group_count: usize,
    pub tiles_per_group: usize,
}

/// Returns the alignment in bytes, up to 16, of every pixel of images that have a pixel pitch.
pub(super) fn get_pixel_alignment(images: TensorView) -> usize {
    get_common_alignment([images.as_ptr().addr(), get_pixel_pitch(images).unwrap_or(1) * images.dtype().size()])
}

define_parameters! {
    /// `CONV2D_PARAMETERS` in `cuda/conv2d/parameters.cuh`.
    pub(super) struct Conv2dParams {
        input: DevicePtr,
        weight: DevicePtr,
        phases: DevicePtr,
        groups: DevicePtr,
        bias: DevicePtr,
        mean: DevicePtr,
        variance: DevicePtr,
        scale: DevicePtr,
        shift: DevicePtr,
        residual: DevicePtr,
        output: DevicePtr,
        geometry: Geometry,
        epilogue: EpilogueParams,
    }
}

/// A checked problem whose input has the channels and the alignment that the algorithm of `weight` requires.
pub(super) struct Operands<'a> {
    pub problem: &'a Problem<'a>,
    pub weight: &'a GpuWeight,
    pub weight_views: [TensorView<'a>; 3],
    pub geometry: Geometry,
    output: &'a TensorViewMut<'a>,
}

impl<'a> Operands<'a> {
    pub fn new(problem: &'a Problem, weight: &'a GpuWeight, output: &'a TensorViewMut) -> Self {
        let geometry = Geometry::new(problem, output.view());
        Self { problem, weight, weight_views: weight.get_views(), geometry, output }
    }

    /// Returns tiles of `block_n` channels that cover each group of the weight's table.
    pub fn tile_groups(&self, block_n: usize) -> ColumnTiling {
        let tiles_per_group = self.problem.shape.max_group_width().div_ceil(block_n);
        ColumnTiling { block_n, group_count: self.weight.group_count(), tiles_per_group }
    }

    /// Returns `NUM_COLUMN_TILES`.
    pub fn count_column_tiles(&self, columns: ColumnTiling) -> usize {
        self.problem.shape.phases.list.len() * columns.group_count * columns.tiles_per_group
    }

    /// Returns a spec with the constants of `cuda/conv2d/parameters.cuh`.
    pub fn make_spec<P: KernelParams>(&self, columns: ColumnTiling) -> KernelSpec<P> {
        let Problem { shape, residual, activation, requantization, .. } = *self.problem;
        // A kernel that treats the layer as one group stores across the boundaries of the groups.
        let groups = &shape.groups[if columns.group_count == 1 { shape.groups.len() - 1 } else { 0 }..];
        let output_size = self.output.view().dtype().size();
        let group_ends = groups.iter().map(|group| group.end * output_size);
        // A residual of another size limits the channels per access, unless it is aligned to the widest one.
        let pixel_alignments =
            residual.into_iter().chain([self.output.view()]).map(|images| match get_pixel_alignment(images) {
                16 => 16,
                alignment => alignment / images.dtype().size() * output_size,
            });
        let spec = match EpilogueDtypes::new(requantization, residual) {
            Some(dtypes) => dtypes.add_constants(KernelSpec::new()),
            None => KernelSpec::new(),
        };
        specialize_epilogue(spec, residual.is_some(), activation)
            .with_dtype(shape.dtype)
            .with("C_IN", self.weight.c_in)
            .with("C_OUT", shape.c_out())
            .with("NUM_TAPS", shape.tap_count())
            .with("BLOCK_N", columns.block_n)
            .with("ACTIVATION", activation.kernel_constant())
            .with("NUM_PHASES", shape.phases.list.len())
            .with("NUM_GROUPS", columns.group_count)
            .with("N_TILES_PER_GROUP", columns.tiles_per_group)
            .with("STORE_ALIGNMENT", get_common_alignment(group_ends.chain(pixel_alignments)))
    }

    /// The parameters are valid for a kernel of the weight's algorithm whose spec is from [`Operands::make_spec`].
    pub fn make_params(&'a self, tracker: &mut ArgumentTracker<'a>) -> Conv2dParams {
        let Problem { input, vectors, residual, epsilon, activation, requantization, .. } = self.problem;
        let [weight, phases, groups] = self.weight_views.each_ref().map(|view| tracker.track(view));
        let [bias, mean, variance, scale, shift] = vectors.each_ref().map(|vector| tracker.track(vector));
        Conv2dParams {
            input: tracker.track(input),
            weight,
            phases,
            groups,
            bias,
            mean,
            variance,
            scale,
            shift,
            residual: tracker.track(residual),
            output: tracker.track(self.output),
            epilogue: EpilogueParams::new(
                input.dtype(),
                vectors,
                residual.is_some(),
                *epsilon,
                *activation,
                *requantization,
            ),
            geometry: self.geometry,
        }
    }
}
