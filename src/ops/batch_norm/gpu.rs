//! Batch norm on the GPU. Each direction has two launches with the same grid: a reduction, and an elementwise pass.

use super::{FusedNormalization, NormGradients, Running, StatisticsUse};
use crate::{
    base::{DType, Result, require},
    launch::{AsKernelArg, DevicePtr, KernelParams, KernelSpec, LaunchContext, define_kernel},
    ops::{
        Activation,
        gpu::{is_vector_aligned, make_vectorized_spec},
    },
    runtime::constants::{BATCH_NORM_MIN_ROWS_PER_THREAD, BATCH_NORM_SAVED_ROWS, BATCH_NORM_THREADS},
    tensor::{Tensor, TensorView, TensorViewMut},
};

const ABSENT: Option<TensorView> = None;

define_kernel! {
    path = "batch_norm/reduce.cu";
    test_constants = "DTYPE=2 VECTOR_SIZE=8 IS_BACKWARD=0 HAS_RESIDUAL=0 ACTIVATION=0";
    struct ReduceParams {
        features: DevicePtr,
        gradient: DevicePtr,
        residual: DevicePtr,
        tiling: Tiling,
        valid_row_count: DevicePtr<u32>,
        saved_statistics: DevicePtr,
        slope: f64,
        partials: DevicePtr,
        batch_counter: DevicePtr<i64>,
        residual_gradient: DevicePtr,
        gradient_row_pitch: u32,
    }
    /// # Safety
    /// `tiling` and the grid must be from [`Tiling::new`] for the packed `features`. `partials` must have two
    /// accumulators for each chunk and channel. `valid_row_count` and `batch_counter` must each be null or valid. With
    /// `IS_BACKWARD`, `gradient` must be like `features` with rows `gradient_row_pitch` vectors apart, and
    /// `saved_statistics` must be null or packed, with all rows
    /// for each channel. With `HAS_RESIDUAL`, `residual` and `residual_gradient` must be like `features`.
    unsafe fn launch_reduce;
}

define_kernel! {
    path = "batch_norm/apply.cu";
    test_constants = "DTYPE=2 VECTOR_SIZE=8 IS_BACKWARD=0 HAS_RESIDUAL=0 ACTIVATION=0";
    struct ApplyParams {
        features: DevicePtr,
        gradient: DevicePtr,
        residual: DevicePtr,
        tiling: Tiling,
        valid_row_count: DevicePtr<u32>,
        saved_statistics: DevicePtr,
        slope: f64,
        partials: DevicePtr,
        batch_counter: DevicePtr<i64>,
        scale: DevicePtr,
        shift: DevicePtr,
        running_mean: DevicePtr,
        running_variance: DevicePtr,
        accumulator_dtype_mask: u64,
        epsilon: f64,
        momentum: f64,
        source: StatisticsSource,
        batch_variance: DevicePtr,
        output: DevicePtr,
        strided_row_pitch: u32,
    }
    /// # Safety
    /// The leading parameters must be valid for [`launch_reduce`], whose results `partials` must hold unless it is
    /// null. `output` must be null or like `features`, and the grid may have only its first chunk. Each per-channel
    /// vector must be null or have the dtype that `accumulator_dtype_mask` states. `IS_BACKWARD` requires `scale` and
    /// `shift`, and the forward pass requires `saved_statistics`. `running_mean` requires `running_variance`, and for
    /// the statistics of a batch, `batch_counter` if `momentum` is negative. `strided_row_pitch` must be the vectors
    /// between the rows of `gradient` with `IS_BACKWARD`, and otherwise of `output`.
    unsafe fn launch_apply;
}

/// `StatisticsSource` in `cuda/batch_norm/apply.cu`.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq)]
enum StatisticsSource {
    Batch,
    Running,
    Saved,
}

impl FusedNormalization<'_> {
    fn get_statistics_source(&self) -> StatisticsSource {
        if self.frozen.is_some() { StatisticsSource::Running } else { StatisticsSource::Batch }
    }
}

/// `Tiling` in `cuda/batch_norm/tiling.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Tiling {
    row_count: u32,
    rows_per_chunk: u32,
    chunk_count: u32,
    vectors_per_row: u32,
    log2_lanes_per_row: u32,
}

impl Tiling {
    /// Returns the tiling and its grid of column tiles by chunks, with about one block per SM. No chunk is empty unless
    /// `row_count` is 0. If `is_padded`, the kernels partition the valid rows among at most as many chunks.
    fn new(
        row_count: usize,
        vectors_per_row: usize,
        row_bytes: usize,
        sm_count: usize,
        is_padded: bool,
    ) -> (Self, [usize; 2]) {
        // A full tile and a partial one would give half of the blocks less work.
        let tile_bytes = if (256..512).contains(&row_bytes) { 128 } else { 256 };
        let lanes_per_row =
            (tile_bytes * vectors_per_row / row_bytes.max(1)).min(vectors_per_row.next_power_of_two()).clamp(1, 32);
        let tile_count = vectors_per_row.div_ceil(lanes_per_row).max(1);
        let max_chunk_count = (sm_count / tile_count).max(1);
        let min_rows_per_chunk = BATCH_NORM_MIN_ROWS_PER_THREAD * BATCH_NORM_THREADS / lanes_per_row;
        let rows_per_chunk = row_count.div_ceil(max_chunk_count).max(min_rows_per_chunk);
        let chunk_count =
            row_count.div_ceil(if is_padded { min_rows_per_chunk } else { rows_per_chunk }).clamp(1, max_chunk_count);
        let tiling = Self {
            row_count: row_count as u32,
            rows_per_chunk: rows_per_chunk as u32,
            chunk_count: chunk_count as u32,
            vectors_per_row: vectors_per_row as u32,
            log2_lanes_per_row: lanes_per_row.ilog2(),
        };
        (tiling, [tile_count, chunk_count])
    }
}

/// The arguments that depend on the direction.
struct PassArguments<'a> {
    source: StatisticsSource,
    gradient: Option<TensorView<'a>>,
    saved_statistics: &'a dyn AsKernelArg,
    batch_counter: &'a dyn AsKernelArg,
    /// The scale and the shift or their gradients, and the running mean and variance.
    vectors: [&'a dyn AsKernelArg; 4],
    /// The dtype of the first two vectors, and of the last two.
    dtypes: [Option<DType>; 2],
    momentum: Option<f64>,
    batch_variance: Option<TensorView<'a>>,
    residual_gradient: Option<&'a Tensor>,
    output: Option<&'a TensorViewMut<'a>>,
}

/// # Safety
/// The arguments must meet the preconditions of [`launch_reduce`] and [`launch_apply`] on the tensors.
unsafe fn run_kernels(
    launcher: &LaunchContext,
    features: TensorView,
    normalization: &FusedNormalization,
    arguments: PassArguments,
) -> Result<()> {
    let PassArguments { gradient, saved_statistics, batch_counter, residual_gradient, output, .. } = arguments;
    let FusedNormalization { residual, result, activation, row_count: valid_row_count, .. } = *normalization;
    let (dtype, [row_count, channel_count]) = (features.dtype(), features.shape_array());
    require!(channel_count <= i32::MAX as usize, "features", "fewer than 2^31 channels", "{channel_count}");
    let (is_backward, source) = (gradient.is_some(), arguments.source);

    // In the backward pass, a residual moves the activation's gradient to the first kernel, which stores it.
    let (reduce_residual, apply_residual) = if is_backward { (residual.or(result), None) } else { (None, residual) };
    let reduce_activation = if is_backward { activation } else { Activation::None };
    let apply_activation = if reduce_residual.is_some() { Activation::None } else { activation };
    let apply_gradient = residual_gradient.map(Tensor::erased).or(gradient);
    let (reduce_spec, vectors_per_row) = make_spec(features, is_backward, reduce_residual.is_some(), reduce_activation);
    let reduce_spec = if is_backward && result.is_some() { reduce_spec.with("READS_RESULT", 1) } else { reduce_spec };
    let apply_spec = make_spec(features, is_backward, apply_residual.is_some(), apply_activation).0;
    let (sm_count, is_padded) = (launcher.properties().processors, valid_row_count.is_some());
    let (tiling, grid) = Tiling::new(row_count, vectors_per_row, channel_count * dtype.size(), sm_count, is_padded);

    let get_row_pitch = |matrix: Option<TensorView>| match matrix.filter(|matrix| !matrix.layout().is_contiguous()) {
        Some(matrix) => (matrix.layout().strides()[0] as usize / (channel_count / vectors_per_row)) as u32,
        None => vectors_per_row as u32,
    };

    let allocate_partials = || launcher.allocate_uninit(dtype.accumulator(), &[grid[1], channel_count, 2]);
    let partials = (is_backward || source == StatisticsSource::Batch).then(allocate_partials).transpose()?;
    let apply =
        launcher.get_or_load_function(&apply_spec)?.with_grid([grid[0], if output.is_some() { grid[1] } else { 1 }]);
    if partials.is_some() {
        // SAFETY: the grid is that of `tiling`, for which `partials` is allocated. The caller guarantees the
        // preconditions on the other tensors.
        unsafe {
            launch_reduce(launcher, launcher.get_or_load_function(&reduce_spec)?.with_grid(grid), |tracker| {
                ReduceParams {
                    features: tracker.track(&features),
                    gradient: tracker.track(&gradient),
                    residual: tracker.track(&reduce_residual),
                    tiling,
                    valid_row_count: tracker.track(&valid_row_count),
                    saved_statistics: tracker.track(saved_statistics),
                    slope: reduce_activation.kernel_slope(),
                    partials: tracker.track(&partials),
                    batch_counter: tracker.track(batch_counter),
                    residual_gradient: tracker.track(&residual_gradient),
                    gradient_row_pitch: get_row_pitch(gradient),
                }
            })
        }?;
    }
    let [parameter_bit, running_bit] = arguments.dtypes.map(|actual| u64::from(actual == Some(dtype.accumulator())));
    let [scale, shift, running_mean, running_variance] = arguments.vectors;
    // SAFETY: `partials` is absent or holds the results of the launch above. The caller guarantees the preconditions
    // on the other tensors.
    unsafe {
        launch_apply(launcher, apply, |tracker| ApplyParams {
            features: tracker.track(&features),
            gradient: tracker.track(&apply_gradient),
            residual: tracker.track(&apply_residual),
            tiling,
            valid_row_count: tracker.track(&valid_row_count),
            saved_statistics: tracker.track(saved_statistics),
            slope: apply_activation.kernel_slope(),
            partials: tracker.track(&partials),
            batch_counter: tracker.track(batch_counter),
            scale: tracker.track(scale),
            shift: tracker.track(shift),
            running_mean: tracker.track(running_mean),
            running_variance: tracker.track(running_variance),
            accumulator_dtype_mask: parameter_bit | running_bit << 1,
            epsilon: normalization.epsilon,
            momentum: arguments.momentum.unwrap_or(-1.0),
            source,
            batch_variance: tracker.track(&arguments.batch_variance),
            output: tracker.track(&output),
            strided_row_pitch: get_row_pitch(apply_gradient.or(output.map(TensorViewMut::view))),
        })
    }
}

/// Returns the spec of either kernel, and the vectors per row.
fn make_spec<P: KernelParams>(
    features: TensorView,
    is_backward: bool,
    has_residual: bool,
    activation: Activation,
) -> (KernelSpec<P>, usize) {
    let (spec, vectors_per_row) = make_vectorized_spec(features);
    let spec = spec.with("IS_BACKWARD", is_backward.into()).with("HAS_RESIDUAL", has_residual.into());
    (spec.with("ACTIVATION", activation.kernel_constant()).with_early_launch(), vectors_per_row)
}

/// Whether the kernels can access `matrix` in place, as the output of the forward pass or the gradient of that.
pub(super) fn has_vector_rows(matrix: TensorView) -> bool {
    let (channel_count, vectors_per_row) = (matrix.shape()[1], make_vectorized_spec::<ApplyParams>(matrix).1);
    channel_count > 0
        && u32::try_from(matrix.layout().strides()[0]).is_ok()
        && is_vector_aligned(matrix, channel_count / vectors_per_row)
}

pub(super) fn forward(
    launcher: &LaunchContext,
    features: TensorView,
    normalization: &FusedNormalization,
    statistics_use: StatisticsUse,
    output: TensorViewMut,
) -> Result<Tensor> {
    let saved_row_count = statistics_use.get_saved_row_count();
    let saved_statistics =
        launcher.allocate_uninit(features.dtype().accumulator(), &[saved_row_count, features.shape()[1]])?;
    let (running, batch_variance): (Option<&Running>, _) = match &statistics_use {
        StatisticsUse::Update(running) => (running.as_ref(), None),
        StatisticsUse::Save => {
            (None, Some(saved_statistics.erased().slice(0, BATCH_NORM_SAVED_ROWS..saved_row_count)?))
        }
    };
    let (mean, variance) = running.map(|running| (&running.mean, &running.variance)).unzip();
    let ([mean, variance], running_dtype): ([&dyn AsKernelArg; 2], _) = match &normalization.frozen {
        Some([mean, variance]) => ([mean, variance], Some(mean.dtype())),
        None => ([&mean, &variance], mean.map(|mean| mean.dtype())),
    };
    let arguments = PassArguments {
        source: normalization.get_statistics_source(),
        gradient: None,
        saved_statistics: &saved_statistics,
        batch_counter: &running.map(|running| &running.batches),
        vectors: [&normalization.scale, &normalization.shift, mean, variance],
        dtypes: [normalization.scale.or(normalization.shift).map(|view| view.dtype()), running_dtype],
        momentum: running.and_then(|running| running.momentum),
        batch_variance,
        residual_gradient: None,
        output: Some(&output),
    };
    // SAFETY: `check_and_run_forward` has packed the arguments and checked their dtypes and shapes. `output` is like
    // `features`, and packed or supported by `has_vector_rows`.
    unsafe { run_kernels(launcher, features, normalization, arguments) }?;
    Ok(saved_statistics)
}

pub(super) fn recompute(
    launcher: &LaunchContext,
    [features, saved_statistics]: [TensorView; 2],
    normalization: &FusedNormalization,
) -> Result<Tensor> {
    let mut output = launcher.allocate_uninit(features.dtype(), features.shape())?;
    let arguments = PassArguments {
        source: StatisticsSource::Saved,
        gradient: None,
        saved_statistics: &saved_statistics,
        batch_counter: &ABSENT,
        vectors: [&ABSENT; 4],
        dtypes: [None; 2],
        momentum: None,
        batch_variance: None,
        residual_gradient: None,
        output: Some(&output.erased_mut()?),
    };
    // SAFETY: `recompute_batch_norm` has packed its arguments and checked their dtypes and shapes.
    unsafe { run_kernels(launcher, features, normalization, arguments) }?;
    Ok(output)
}

/// Returns the gradients of the scale and the shift, and writes those of the features and the residual to `outputs`.
///
/// # Safety
/// The matrices must be alike, and packed except for a `gradient` that [`has_vector_rows`] supports.
/// `outputs` must have been allocated by `launcher`. `saved_statistics` must
/// be packed. It may be absent only if the features' gradient is, and the residual's gradient only if the residual is.
unsafe fn run_backward(
    launcher: &LaunchContext,
    [gradient, features]: [TensorView; 2],
    saved_statistics: Option<TensorView>,
    normalization: &FusedNormalization,
    parameter_dtype: DType,
    (output, residual_gradient): (Option<TensorViewMut>, Option<&Tensor>),
) -> Result<[Tensor; 2]> {
    let allocate_vector = || launcher.allocate_uninit(parameter_dtype, &features.shape()[1..]);
    let (scale_gradient, shift_gradient) = (allocate_vector()?, allocate_vector()?);
    let arguments = PassArguments {
        source: normalization.get_statistics_source(),
        gradient: Some(gradient),
        saved_statistics: &saved_statistics,
        batch_counter: &ABSENT,
        vectors: [&scale_gradient, &shift_gradient, &ABSENT, &ABSENT],
        dtypes: [Some(parameter_dtype), None],
        momentum: None,
        batch_variance: None,
        residual_gradient,
        output: output.as_ref(),
    };
    // SAFETY: the vectors are allocated above, and the caller guarantees the other tensors.
    unsafe { run_kernels(launcher, features, normalization, arguments) }?;
    Ok([scale_gradient, shift_gradient])
}

pub(super) fn backward(
    launcher: &LaunchContext,
    [gradient, features, saved_statistics]: [TensorView; 3],
    normalization: &FusedNormalization,
    parameter_dtype: DType,
) -> Result<NormGradients> {
    let allocate_matrix = || launcher.allocate_uninit(features.dtype(), features.shape());
    let has_residual = normalization.residual.or(normalization.result).is_some();
    let (mut output, residual) = (allocate_matrix()?, has_residual.then(allocate_matrix).transpose()?);
    let outputs = (Some(output.erased_mut()?), residual.as_ref());
    // SAFETY: `compute_gradients` has packed its arguments and checked their dtypes and shapes.
    let [scale, shift] = unsafe {
        run_backward(launcher, [gradient, features], Some(saved_statistics), normalization, parameter_dtype, outputs)
    }?;
    Ok(NormGradients { features: output, residual, scale, shift })
}

pub(super) fn sum_products(
    launcher: &LaunchContext,
    matrices: [TensorView; 2],
    row_count: Option<TensorView>,
    dtype: DType,
) -> Result<[Tensor; 2]> {
    let identity = FusedNormalization { row_count, ..FusedNormalization::default() };
    // SAFETY: `sum_valid_products` has packed its arguments and checked their dtypes and shapes.
    unsafe { run_backward(launcher, matrices, None, &identity, dtype, (None, None)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::{KernelKey, TEST_ARCHITECTURES, assert_compiles};

    #[test]
    fn kernels_compile() {
        let mut kernels = Vec::new();
        for (dtype, vector_size) in [(DType::F16, 8), (DType::BF16, 1), (DType::F32, 4), (DType::F64, 2)] {
            for (path, residual_direction) in [(ReduceParams::PATH, 1), (ApplyParams::PATH, 0)] {
                let key = KernelKey::new(path).with("DTYPE", dtype as usize).with("VECTOR_SIZE", vector_size);
                kernels.extend([0, 1].map(|is_backward| {
                    let has_residual = is_backward == residual_direction && vector_size >= 4;
                    key.clone()
                        .with("IS_BACKWARD", is_backward)
                        .with("HAS_RESIDUAL", has_residual.into())
                        .with("ACTIVATION", 0)
                }));
            }
        }
        assert_compiles(&kernels, TEST_ARCHITECTURES);
    }

    #[test]
    fn grid_covers_matrix_with_tiles_that_fit_shared_memory() {
        for row_count in [2, 2049, 1 << 20, i32::MAX as usize] {
            for (vectors_per_row, vector_bytes) in (1..300).flat_map(|count| [2, 4, 8, 16].map(|bytes| (count, bytes)))
            {
                let (tiling, [tile_count, chunk_count]) =
                    Tiling::new(row_count, vectors_per_row, vectors_per_row * vector_bytes, 132, false);
                let (lanes_per_row, rows_per_chunk) = (1 << tiling.log2_lanes_per_row, tiling.rows_per_chunk as usize);
                assert!(lanes_per_row <= 32 && lanes_per_row * vector_bytes <= 256);
                assert!(tile_count * lanes_per_row >= vectors_per_row);
                assert!((chunk_count - 1) * rows_per_chunk < row_count && row_count <= chunk_count * rows_per_chunk);
            }
        }
    }
}
