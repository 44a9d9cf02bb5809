//! Sparse convolution and its gradients.

pub(super) mod cpu;
pub(super) mod gpu;
mod groups;
pub(super) mod mlp;
pub(super) mod quantized;

use super::{
    Activation, Requantization,
    cpu::dispatch_accumulator,
    elementwise::cast::{cast_and_transpose_weight, check_weight_cast, round_weight},
    padding::pad_rows,
    scatter::accumulate_overflow_rows,
    validate::{check_channel_vector, check_float_matrix, check_storage_or_accumulator_dtype},
};
use crate::{
    base::{DType, Dyn, Result, require},
    copy::{CowTensor, make_contiguous_aligned},
    launch::{Context, LaunchContext},
    map::{BackwardMap, KernelMap, NeighborTable, PairLists},
    tensor::{
        Tensor, TensorView,
        check::{arg, optional},
    },
};

/// The maximum input or output channel count.
pub const MAX_CHANNELS: usize = 1 << 16;

/// The operations that [`conv`] applies to each accumulator before it rounds and stores it:
///
/// `activation((sum + bias - mean) * scale / sqrt(variance + epsilon) + shift + residual)`
///
/// Absent operands are skipped. The five vectors have a value for each output channel, in the features' dtype or in its
/// [accumulator](crate::DType::accumulator), so a batch norm's tensors need no conversion.
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue<'a> {
    /// The layer's bias.
    pub bias: Option<TensorView<'a>>,
    /// A batch norm's running mean.
    pub mean: Option<TensorView<'a>>,
    /// A batch norm's running variance.
    pub variance: Option<TensorView<'a>>,
    /// Added to the variance.
    pub epsilon: f64,
    /// A factor, such as a batch norm's weight.
    pub scale: Option<TensorView<'a>>,
    /// Added after the factor, such as a batch norm's bias.
    pub shift: Option<TensorView<'a>>,
    /// A tensor with the output's shape and dtype.
    pub residual: Option<TensorView<'a>>,
    /// Applied last.
    pub activation: Activation,
}

impl<'a> Epilogue<'a> {
    /// Checks the bias, mean, variance, scale and shift against `features` and `c_out`, and makes them contiguous.
    pub(super) fn check_vectors(
        &self,
        context: Context,
        features: TensorView,
        c_out: usize,
    ) -> Result<[Option<CowTensor<'a>>; 5]> {
        let Self { bias, mean, variance, scale, shift, .. } = *self;
        let named = [("bias", bias), ("mean", mean), ("variance", variance), ("scale", scale), ("shift", shift)];
        let mut vectors = [const { None }; 5];
        for (packed, (name, vector)) in vectors.iter_mut().zip(named) {
            check_channel_vector(name, vector, features, c_out)?;
            *packed = vector.map(|vector| make_contiguous_aligned(context, vector)).transpose()?;
        }
        Ok(vectors)
    }
}

/// A checked convolution with contiguous tensors and at least one output row.
struct Problem<'a> {
    features: TensorView<'a>,
    /// `[out, taps, in / groups]`. On the CPU, an input gradient uses a transposed view of the contiguous weight.
    weight: TensorView<'a>,
    table: &'a NeighborTable,
    /// Bias, mean, variance, scale and shift.
    vectors: [Option<TensorView<'a>>; 5],
    residual: Option<TensorView<'a>>,
    epsilon: f64,
    activation: Activation,
    /// Only the GPU's implicit GEMMs support it. Without it, the residual and the output have the features' dtype.
    requantization: Option<Requantization>,
}

impl Problem<'_> {
    fn get_output_dtype(&self) -> DType {
        self.requantization.map_or(self.features.dtype(), |requantization| requantization.output_dtype)
    }

    fn get_output_shape(&self) -> [usize; 2] {
        [self.table.row_count(), self.weight.shape()[0]]
    }
}

pub(crate) fn check_channel_count(name: &str, channel_count: usize) -> Result<usize> {
    require!((1..=MAX_CHANNELS).contains(&channel_count), "{name}", "1 to {MAX_CHANNELS} channels", "{channel_count}");
    Ok(channel_count)
}

/// Like [`check_float_matrix`], but checks the channel count before it copies.
fn check_operand<'a, T>(
    context: Context,
    name: &str,
    view: TensorView<'a, T>,
    row_count: usize,
) -> Result<CowTensor<'a>> {
    if let [_, channel_count] = *view.shape() {
        check_channel_count(name, channel_count)?;
    }
    check_float_matrix(context, name, view, Some(row_count))
}

/// Returns the channel count of each group.
fn get_channels_per_group(name: &str, channel_count: usize, group_count: usize) -> Result<usize> {
    let is_divisor = group_count > 0 && channel_count.is_multiple_of(group_count);
    require!(is_divisor, "groups", "a divisor of the {channel_count} channels of the {name}", "{group_count}");
    Ok(channel_count / group_count)
}

/// Returns the `[out, taps, in]` sizes of `weight`. `expected_channels` has the output and input channel counts, where
/// known. `accepts` checks the kernel axes, and `describe_kernel` formats them for the error message.
fn check_weight_shape(
    weight: TensorView,
    expected_channels: [Option<usize>; 2],
    accepts: impl FnOnce(&[usize]) -> bool,
    describe_kernel: impl FnOnce() -> String,
) -> Result<[usize; 3]> {
    let matches_expected = |expected: Option<usize>, size: usize| expected.is_none_or(|expected| expected == size);
    let (c_out, tap_count, c_in) = match *weight.shape() {
        [c_out, ref kernel_axes @ .., c_in]
            if matches_expected(expected_channels[0], c_out)
                && matches_expected(expected_channels[1], c_in)
                && accepts(kernel_axes) =>
        {
            (c_out, kernel_axes.iter().product(), c_in)
        }
        ref shape => {
            let [c_out, c_in] = expected_channels.map(|expected| expected.map_or("_".into(), |size| size.to_string()));
            return Err(crate::base::Error::argument(
                "weight",
                format!("shape [{c_out}, {}, {c_in}]", describe_kernel()),
                format!("{shape:?}"),
            ));
        }
    };
    Ok([check_channel_count("weight", c_out)?, tap_count, check_channel_count("weight", c_in)?])
}

/// Returns `weight` as a contiguous tensor of the `shape` that [`check_weight_shape`] has returned.
fn flatten_weight<'a>(context: Context, weight: TensorView<'a>, shape: [usize; 3]) -> Result<CowTensor<'a>> {
    Ok(match make_contiguous_aligned(context, weight)? {
        CowTensor::Borrowed(view) => CowTensor::Borrowed(view.reshape(&shape)?),
        CowTensor::Copied(tensor) => CowTensor::Copied(tensor.reshape(&shape)?),
    })
}

fn run_conv(
    context: Context,
    features: TensorView,
    weight: TensorView,
    table: &NeighborTable,
    epilogue: &Epilogue,
) -> Result<Tensor> {
    let (dtype, shape) = (features.dtype(), [table.row_count(), weight.shape()[0]]);
    let vectors = epilogue.check_vectors(context, features, shape[1])?;
    optional("residual", epilogue.residual).like(features)?.shape(&shape)?;
    if table.row_count() == 0 {
        return context.allocate_uninit(dtype, &shape);
    }
    let residual = epilogue.residual.map(|residual| make_contiguous_aligned(context, residual)).transpose()?;
    let problem = Problem {
        features,
        weight,
        table,
        vectors: vectors.each_ref().map(|vector| vector.as_ref().map(CowTensor::view)),
        residual: residual.as_ref().map(CowTensor::view),
        epsilon: epilogue.epsilon,
        activation: epilogue.activation,
        requantization: None,
    };
    let group_count = features.shape()[1] / weight.shape()[2];
    let is_depthwise = group_count > 1 && [features.shape()[1], shape[1]] == [group_count; 2];
    match context {
        Context::Cpu(threads) if is_depthwise => {
            dispatch_accumulator!(dtype, cpu::depthwise::forward(threads, &problem))
        }
        Context::Gpu(gpu) if is_depthwise => gpu::depthwise::forward(&LaunchContext::new(gpu)?, &problem),
        _ if group_count > 1 => groups::forward(context, &problem, group_count),
        Context::Cpu(threads) => dispatch_accumulator!(dtype, cpu::forward(threads, &problem)),
        Context::Gpu(gpu) => gpu::forward(&LaunchContext::new(gpu)?, &problem),
    }
}

/// Convolves `[input rows, in]` features with an `[out, *kernel, in]` or `[out, taps, in]` weight, which is read in
/// place, and returns `[output rows, out]`. It is a cross-correlation, like PyTorch's `conv3d`.
///
/// ```
/// use sparsevox::{Context, Geometry, KernelMap, Sites, TensorView, ops};
/// let cpu = Context::CPU;
/// let sites = Sites::new(cpu, TensorView::new(&[0, 1, 0, 2, 0, 3], &[3, 2])?, 1, &[8])?;
/// let map = KernelMap::new(cpu, &sites, &sites, &Geometry::submanifold(&[3])?)?;
/// let features = TensorView::new(&[1.0f32, 10.0, 100.0], &[3, 1])?;
/// let weight = TensorView::new(&[1.0f32, 2.0, 3.0], &[1, 3, 1])?;
/// let output = ops::conv(cpu, features, weight, &map, &Default::default())?;
/// assert_eq!(output.as_slice::<f32>()?, [32.0, 321.0, 210.0]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn conv<T>(
    context: Context,
    features: TensorView<T>,
    weight: TensorView<T>,
    map: &KernelMap,
    epilogue: &Epilogue,
) -> Result<Tensor> {
    grouped_conv(context, features, weight, map, 1, epilogue)
}

/// [`conv`] with the channels split into `group_count` independent groups, as in PyTorch. The weight is `[out, *kernel,
/// in / group_count]`.
///
/// A layer with one input and one output channel per group is depthwise, and has dedicated kernels. Any other takes
/// about as long as an ungrouped convolution of each group, or of several small groups together. A NaN or an infinity
/// affects only its own group.
///
/// ```
/// use sparsevox::{Context, Geometry, KernelMap, Sites, TensorView, ops};
/// let cpu = Context::CPU;
/// let sites = Sites::new(cpu, TensorView::new(&[0, 1, 0, 2], &[2, 2])?, 1, &[8])?;
/// let map = KernelMap::new(cpu, &sites, &sites, &Geometry::submanifold(&[3])?)?;
/// let features = TensorView::new(&[1.0f32, 2.0, 10.0, 20.0], &[2, 2])?;
/// let weight = TensorView::new(&[1.0f32, 1.0, 1.0, 0.0, 0.0, -1.0], &[2, 3, 1])?;
/// let output = ops::grouped_conv(cpu, features, weight, &map, 2, &Default::default())?;
/// assert_eq!(output.as_slice::<f32>()?, [11.0, -20.0, 11.0, 0.0]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn grouped_conv<T>(
    context: Context,
    features: TensorView<T>,
    weight: TensorView<T>,
    map: &KernelMap,
    group_count: usize,
    epilogue: &Epilogue,
) -> Result<Tensor> {
    map.require_on(context)?;
    let features = check_operand(context, "features", features, map.input_rows())?;
    let features = features.view();
    arg("weight", weight).like(features)?;
    let describe_kernel = || map.get_kernel_sizes().iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    let c_in = get_channels_per_group("features", features.shape()[1], group_count)?;
    let accepts = |axes: &[usize]| map.matches_kernel_shape(axes);
    let shape = check_weight_shape(weight.erase(), [None, Some(c_in)], accepts, describe_kernel)?;
    let weight = flatten_weight(context, weight.erase(), shape)?;
    get_channels_per_group("output", weight.view().shape()[0], group_count)?;
    run_conv(context, features, weight.view(), &map.table, epilogue)
}

/// Returns the gradient of [`conv`] with respect to its features, from the `gradient` of its result before the
/// epilogue.
pub fn conv_input_gradient<T>(
    context: Context,
    gradient: TensorView<T>,
    weight: TensorView<T>,
    backward: &BackwardMap,
) -> Result<Tensor> {
    grouped_conv_input_gradient(context, gradient, weight, backward, 1)
}

/// [`conv_input_gradient`] for [`grouped_conv`].
pub fn grouped_conv_input_gradient<T>(
    context: Context,
    gradient: TensorView<T>,
    weight: TensorView<T>,
    backward: &BackwardMap,
    group_count: usize,
) -> Result<Tensor> {
    compute_input_gradient(context, gradient.erase(), weight.erase(), backward, group_count, false)
}

/// [`grouped_conv_input_gradient`] with a float32 `weight` that [`round_weight`] rounds to the dtype of the `gradient`.
/// On the GPU it launches one kernel fewer than the two calls.
pub fn mixed_conv_input_gradient(
    context: Context,
    gradient: TensorView,
    weight: TensorView,
    backward: &BackwardMap,
    group_count: usize,
) -> Result<Tensor> {
    if group_count == 1 && matches!(context, Context::Gpu(_)) {
        return compute_input_gradient(context, gradient, weight, backward, group_count, true);
    }
    compute_input_gradient(
        context,
        gradient,
        round_weight(context, weight, gradient.dtype())?.erased(),
        backward,
        group_count,
        false,
    )
}

/// `casts_weight` requires a GPU context and one group.
fn compute_input_gradient(
    context: Context,
    gradient: TensorView,
    weight: TensorView,
    backward: &BackwardMap,
    group_count: usize,
    casts_weight: bool,
) -> Result<Tensor> {
    backward.require_on(context)?;
    let gradient = check_operand(context, "gradient", gradient, backward.output_rows())?;
    let (gradient, tap_count) = (gradient.view(), backward.taps());
    if casts_weight {
        check_weight_cast(context, weight, gradient.dtype())?;
    } else {
        arg("weight", weight).like(gradient)?;
    }
    let accepts = |axes: &[usize]| axes.iter().product::<usize>() == tap_count;
    let shape = check_weight_shape(weight, [Some(gradient.shape()[1]), None], accepts, || format!("{tap_count} taps"))?;
    if group_count == 1 && matches!(context, Context::Gpu(_)) && !weight.layout().is_contiguous() {
        let view = transpose_strided_weight(weight, backward.is_symmetric)?;
        let copied = if casts_weight { round_weight(context, view, gradient.dtype()) } else { view.copy_to(context) }?;
        let transposed = copied.erased().reshape(&[shape[2], tap_count, shape[0]])?;
        return run_input_gradient(context, gradient, transposed, backward, None);
    }
    let weight = flatten_weight(context, weight, shape)?;
    let transposed = view_transposed(weight.view(), group_count, backward.is_symmetric)?;
    let [_, c_in, _, c_out] = transposed.shape_array();
    let shape = [group_count * c_in, tap_count, c_out];
    let copied = match context {
        Context::Gpu(gpu) if casts_weight => {
            // SAFETY: `flatten_weight` has packed `weight`, and `check_weight_cast` has checked its dtype and device.
            Some(unsafe {
                cast_and_transpose_weight(
                    &LaunchContext::new(gpu)?,
                    weight.view(),
                    gradient.dtype(),
                    backward.is_symmetric,
                )
            }?)
        }
        Context::Cpu(_) if group_count == 1 => None,
        _ => Some(transposed.copy_to(context)?),
    };
    let transposed = copied.as_ref().map_or(transposed, Tensor::erased).reshape(&shape)?;
    run_input_gradient(context, gradient, transposed, backward, None)
}

fn run_input_gradient(
    context: Context,
    gradient: TensorView,
    transposed: TensorView,
    backward: &BackwardMap,
    addend: Option<TensorView>,
) -> Result<Tensor> {
    // A residual has the rows of the table, so the addend's overflow rows are zeros.
    let table = &backward.reverse_table;
    let residual =
        addend.map(|addend| pad_rows(context, CowTensor::Borrowed(addend), table.row_count())).transpose()?;
    let epilogue = Epilogue { residual: residual.as_ref().map(CowTensor::view), ..Epilogue::default() };
    accumulate_overflow_rows(context, run_conv(context, gradient, transposed, table, &epilogue)?, backward)
}

/// Views an `[out, *kernel, in]` weight, whose kernel axes may not be mergeable, as that of its input gradient.
fn transpose_strided_weight(weight: TensorView, is_symmetric: bool) -> Result<TensorView> {
    let last_axis = weight.shape().len() - 1;
    let mut axes = Vec::from_iter(0..=last_axis);
    axes.swap(0, last_axis);
    (1..last_axis).filter(|_| is_symmetric).try_fold(weight.permute(&axes)?, |view, axis| view.flip(axis))
}

fn view_transposed(weight: TensorView, group_count: usize, is_symmetric: bool) -> Result<TensorView> {
    let [c_out, tap_count, c_in] = weight.shape_array();
    let shape = [group_count, get_channels_per_group("gradient", c_out, group_count)?, tap_count, c_in];
    check_channel_count("weight", group_count * c_in)?;
    let transposed: TensorView<Dyn> = weight.reshape(&shape)?.permute(&[0, 3, 2, 1])?;
    if is_symmetric { transposed.flip(2) } else { Ok(transposed) }
}

/// Views an `[out, taps, in / groups]` weight as the `[groups, in / groups, taps, out / groups]` weight of its input
/// gradient. `is_symmetric` is [`KernelMap::is_symmetric`] of its map.
pub fn transpose_weight(weight: TensorView, group_count: usize, is_symmetric: bool) -> Result<TensorView> {
    arg("weight", weight).shape(&[None, None, None])?;
    view_transposed(weight, group_count, is_symmetric)
}

/// [`grouped_conv_input_gradient`] plus `addend`, for a weight that is already [transposed](transpose_weight).
pub fn transposed_conv_input_gradient(
    context: Context,
    gradient: TensorView,
    transposed: TensorView,
    backward: &BackwardMap,
    addend: Option<TensorView>,
) -> Result<Tensor> {
    backward.require_on(context)?;
    let gradient = check_operand(context, "gradient", gradient, backward.output_rows())?;
    let gradient = gradient.view();
    arg("transposed", transposed).like(gradient)?.shape(&[None, None, Some(backward.taps()), None])?;
    let [group_count, c_in, tap_count, _] = transposed.shape_array();
    let c_out = get_channels_per_group("gradient", gradient.shape()[1], group_count)?;
    arg("transposed", transposed).shape(&[group_count, c_in, tap_count, c_out])?;
    let shape = [check_channel_count("transposed", group_count * c_in)?, tap_count, c_out];
    optional("addend", addend).like(gradient)?.shape(&[backward.input_rows(), shape[0]])?;
    let transposed = make_contiguous_aligned(context, transposed)?;
    run_input_gradient(context, gradient, transposed.view().reshape(&shape)?, backward, addend)
}

/// Returns the `[out, taps, in]` gradient of [`conv`] with respect to its weight, from the `gradient` of its result
/// before the epilogue. The bias gradient is [`sum_rows`](super::sum_rows) of `gradient`.
pub fn conv_weight_gradient<T>(
    context: Context,
    gradient: TensorView<T>,
    features: TensorView<T>,
    backward: &BackwardMap,
) -> Result<Tensor> {
    compute_weight_gradient(context, gradient.erase(), features.erase(), backward, 1, gradient.dtype())
}

/// [`conv_weight_gradient`] in the operands' [accumulator](crate::DType::accumulator), for training in mixed precision.
pub fn conv_weight_gradient_wide<T>(
    context: Context,
    gradient: TensorView<T>,
    features: TensorView<T>,
    backward: &BackwardMap,
) -> Result<Tensor> {
    compute_weight_gradient(context, gradient.erase(), features.erase(), backward, 1, gradient.dtype().accumulator())
}

/// Returns the `[out, taps, in / group_count]` gradient of [`grouped_conv`] with respect to its weight. `result_dtype`
/// must be the operands' dtype or its [accumulator](crate::DType::accumulator).
pub fn grouped_conv_weight_gradient<T>(
    context: Context,
    gradient: TensorView<T>,
    features: TensorView<T>,
    backward: &BackwardMap,
    group_count: usize,
    result_dtype: DType,
) -> Result<Tensor> {
    check_storage_or_accumulator_dtype("result", result_dtype, gradient.dtype())?;
    compute_weight_gradient(context, gradient.erase(), features.erase(), backward, group_count, result_dtype)
}

fn compute_weight_gradient(
    context: Context,
    gradient: TensorView,
    features: TensorView,
    backward: &BackwardMap,
    group_count: usize,
    result_dtype: DType,
) -> Result<Tensor> {
    backward.require_on(context)?;
    let gradient = check_operand(context, "gradient", gradient, backward.output_rows())?;
    arg("features", features).like(gradient.view())?;
    let features = check_operand(context, "features", features, backward.input_rows())?;
    run_weight_gradient(context, gradient.view(), features.view(), backward.get_pair_lists(), group_count, result_dtype)
}

/// Whether the gradient of an `[out, taps, in / group_count]` weight reads the pair lists of a padded symmetric map
/// of `row_count` rows.
pub(crate) fn requires_pair_lists(
    context: Context,
    dtype: DType,
    shape: [usize; 3],
    group_count: usize,
    row_count: usize,
) -> Result<bool> {
    let Context::Gpu(gpu) = context else { return Ok(true) };
    Ok(group_count > 1 || !gpu::reads_padded_table(&LaunchContext::new(gpu)?, dtype, shape, row_count))
}

/// Returns the weight gradient of `pairs`, for float matrices of one dtype on the context's device.
pub(super) fn run_weight_gradient(
    context: Context,
    gradient: TensorView,
    features: TensorView,
    pairs: PairLists,
    group_count: usize,
    result_dtype: DType,
) -> Result<Tensor> {
    let operands = [make_contiguous_aligned(context, gradient)?, make_contiguous_aligned(context, features)?];
    let [gradient, features] = operands.each_ref().map(CowTensor::view);
    let (c_out, c_in) = (gradient.shape()[1], get_channels_per_group("features", features.shape()[1], group_count)?);
    let (shape, is_depthwise) = (
        [c_out, pairs.tap_count(), c_in],
        get_channels_per_group("gradient", c_out, group_count)? * c_in == 1 && group_count > 1,
    );
    let is_supported = !pairs.is_omitted()
        || !requires_pair_lists(context, gradient.dtype(), shape, group_count, gradient.shape()[0])?;
    require!(is_supported, "backward", "a map with pair lists for a weight of shape {shape:?}", "one without");
    match context {
        _ if pairs.capacity() == 0 && !pairs.is_omitted() => Tensor::zeros(&context, result_dtype, &shape),
        Context::Cpu(threads) if is_depthwise => {
            dispatch_accumulator!(
                gradient.dtype(),
                cpu::depthwise::weight_gradient(threads, gradient, features, pairs, result_dtype)
            )
        }
        Context::Gpu(gpu) if is_depthwise => {
            gpu::depthwise::weight_gradient(&LaunchContext::new(gpu)?, gradient, features, pairs, result_dtype)
        }
        _ if group_count > 1 => {
            groups::weight_gradient(context, [gradient, features], pairs, group_count, result_dtype)
        }
        Context::Cpu(threads) => {
            dispatch_accumulator!(
                gradient.dtype(),
                cpu::weight_gradient(threads, gradient, features, pairs, result_dtype)
            )
        }
        Context::Gpu(gpu) => gpu::weight_gradient(&LaunchContext::new(gpu)?, gradient, features, pairs, result_dtype),
    }
}
