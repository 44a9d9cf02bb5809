//! Channel reductions and normalizations on the GPU.

use super::{
    ChannelGroups, ChannelReduce, NormProblem,
    gradient::{NormGradientTerms, ReduceGradientProblem},
};
use crate::{
    base::{DType, Result},
    copy::get_common_alignment,
    launch::{DevicePtr, FastDivmod, KernelParams, KernelSpec, LaunchContext, define_kernel},
    ops::{Activation, gpu::is_vector_aligned},
    tensor::{Tensor, TensorView},
};

/// `GroupLayout` in `cuda/channels/groups.cuh`.
#[repr(C)]
struct GroupLayout {
    /// The number of groups in all rows.
    group_count: usize,
    groups_per_row: FastDivmod,
    input_strides: [isize; 2],
}

define_kernel! {
    path = "channels/reduce.cu";
    test_constants = "INPUT_DTYPE=2 GROUP_SIZE=96 GROUP_STRIDE=1 VECTOR_SIZE=8 LANES_PER_GROUP=8 IS_ALIGNED=1 \
                      REDUCTION=4";
    struct ReduceParams {
        input: DevicePtr,
        layout: GroupLayout,
        output: DevicePtr,
    }
    /// # Safety
    /// `input` must have the kernel's dtype and alignment, and the groups of `layout`. `output` must have an element of
    /// the result's dtype for each group.
    unsafe fn launch_reduce;
}

define_kernel! {
    path = "channels/normalize.cu";
    test_constants = "INPUT_DTYPE=2 GROUP_SIZE=96 GROUP_STRIDE=1 VECTOR_SIZE=8 LANES_PER_GROUP=8 IS_ALIGNED=1 NORM=0 \
                      ACTIVATION_FUNCTION=2";
    struct NormalizeParams {
        input: DevicePtr,
        layout: GroupLayout,
        epsilon: f64,
        scale: DevicePtr,
        shift: DevicePtr,
        activation_parameter: f64,
        output: DevicePtr,
    }
    /// # Safety
    /// `input` must have the kernel's dtype and alignment, and the groups of `layout`. `output` must be packed, with
    /// the same dtype and shape. `scale` and `shift` must both be null, or both have an accumulator for each channel.
    /// All but `input` must be aligned to 16 bytes.
    unsafe fn launch_normalize;
}

define_kernel! {
    path = "channels/normalize_gradient.cu";
    test_constants = "INPUT_DTYPE=2 GROUP_SIZE=96 GROUP_STRIDE=1 VECTOR_SIZE=8 LANES_PER_GROUP=8 IS_ALIGNED=1 NORM=0 \
                      ACTIVATION_FUNCTION=2";
    struct NormalizeGradientParams {
        input: DevicePtr,
        layout: GroupLayout,
        epsilon: f64,
        scale: DevicePtr,
        shift: DevicePtr,
        activation_parameter: f64,
        gradient: DevicePtr,
        normalized_output: DevicePtr,
        affine_gradient: DevicePtr,
        output: DevicePtr,
    }
    /// # Safety
    /// As for [`launch_normalize`]. `gradient`, and the other two matrices unless they are null, must be like `output`.
    unsafe fn launch_normalize_gradient;
}

define_kernel! {
    path = "channels/reduce_gradient.cu";
    test_constants = "DTYPE=2";
    struct ReduceGradientParams {
        gradient: DevicePtr,
        selected_indices: DevicePtr<i64>,
        divisor: f64,
        group_size: FastDivmod,
        group_stride: FastDivmod,
        element_count: usize,
        output: DevicePtr,
    }
    /// # Safety
    /// `output` must have `element_count` elements, which the groups partition. `gradient`, and `selected_indices`
    /// unless it is null, must have an element for each group.
    unsafe fn launch_reduce_gradient;
}

/// Returns the spec of a kernel that includes `cuda/channels/groups.cuh`, its layout and its thread count.
///
/// The assignment of channels to threads does not depend on the alignment of `input`, so neither does the order of a
/// sum.
fn make_group_spec<P: KernelParams>(input: TensorView, groups: ChannelGroups) -> (KernelSpec<P>, GroupLayout, usize) {
    let (ChannelGroups { size, stride }, element_size) = (groups, input.dtype().size());
    let (vector_size, lanes_per_group) = match stride {
        1 => {
            let vector_size = (get_common_alignment([size * element_size]) / element_size).min(8);
            // Two loads in flight for each thread hide more latency than one.
            (vector_size, ((size / vector_size).next_power_of_two() / 2).clamp(1, 32))
        }
        // Adjacent threads have adjacent groups, so their loads coalesce.
        _ => (1, 1),
    };
    let spec = KernelSpec::new()
        .with("INPUT_DTYPE", input.dtype() as usize)
        .with("GROUP_SIZE", size)
        .with("GROUP_STRIDE", stride)
        .with("VECTOR_SIZE", vector_size)
        .with("LANES_PER_GROUP", lanes_per_group)
        .with("IS_ALIGNED", is_vector_aligned(input, vector_size).into());
    let group_count = input.layout().len() / size;
    let input_strides = [0, 1].map(|axis| input.layout().strides()[axis]);
    let layout = GroupLayout { group_count, groups_per_row: FastDivmod::new(input.shape()[1] / size), input_strides };
    (spec, layout, group_count * lanes_per_group)
}

/// # Safety
/// `input` must be a matrix on the GPU whose channels `groups` partitions, and `dtype` the result of
/// [`ChannelReduce::infer_dtype`].
pub(super) unsafe fn reduce_channels(
    launcher: &LaunchContext,
    input: TensorView,
    groups: ChannelGroups,
    reduction: ChannelReduce,
    dtype: DType,
) -> Result<Tensor> {
    let (spec, layout, thread_count) = make_group_spec(input, groups);
    let config = launcher.configure_1d(&spec.with("REDUCTION", reduction as usize), thread_count)?;
    let output = launcher.allocate_uninit(dtype, &[input.shape()[0], input.shape()[1] / groups.size])?;
    // SAFETY: the spec and the layout describe `input`, and `output` has an element for each group.
    unsafe {
        launch_reduce(launcher, config, |tracker| ReduceParams {
            input: tracker.track(&input),
            layout,
            output: tracker.track(&output),
        })
    }?;
    Ok(output)
}

pub(super) fn normalize_channels(launcher: &LaunchContext, problem: &NormProblem) -> Result<Tensor> {
    let NormProblem { input, groups, norm, epsilon, affine: [scale, shift], activation } = *problem;
    let (spec, layout, thread_count) = make_group_spec(input, groups);
    let spec = spec.with("NORM", norm as usize).with("ACTIVATION_FUNCTION", activation.kernel_constant());
    let output = launcher.allocate_uninit(input.dtype(), input.shape())?;
    // SAFETY: the spec and the layout describe `input`, `output` is a new tensor of its dtype and shape, and the
    // vectors of a `NormProblem` are checked and aligned.
    unsafe {
        launch_normalize(launcher, launcher.configure_1d(&spec, thread_count)?, |tracker| NormalizeParams {
            input: tracker.track(&input),
            layout,
            epsilon,
            scale: tracker.track(&scale),
            shift: tracker.track(&shift),
            activation_parameter: activation.kernel_slope(),
            output: tracker.track(&output),
        })
    }?;
    Ok(output)
}

/// `gradient` must be packed and aligned, with the dtype and the shape of the input.
pub(super) fn normalize_gradient(
    launcher: &LaunchContext,
    problem: &NormProblem,
    gradient: TensorView,
) -> Result<NormGradientTerms> {
    let NormProblem { input, groups, norm, epsilon, affine: [scale, shift], activation } = *problem;
    let (spec, layout, thread_count) = make_group_spec(input, groups);
    let spec = spec.with("NORM", norm as usize).with("ACTIVATION_FUNCTION", activation.kernel_constant());
    let allocate_matrix = || launcher.allocate_uninit(input.dtype(), input.shape());
    let terms = NormGradientTerms {
        input_gradient: allocate_matrix()?,
        normalized: scale.is_some().then(allocate_matrix).transpose()?,
        affine_gradient: (scale.is_some() && activation != Activation::None).then(allocate_matrix).transpose()?,
    };
    // SAFETY: the spec and the layout describe `input`, the other matrices are packed and like it, and the vectors of a
    // `NormProblem` are checked and aligned.
    unsafe {
        launch_normalize_gradient(launcher, launcher.configure_1d(&spec, thread_count)?, |tracker| {
            NormalizeGradientParams {
                input: tracker.track(&input),
                layout,
                epsilon,
                scale: tracker.track(&scale),
                shift: tracker.track(&shift),
                activation_parameter: activation.kernel_slope(),
                gradient: tracker.track(&gradient),
                normalized_output: tracker.track(&terms.normalized),
                affine_gradient: tracker.track(&terms.affine_gradient),
                output: tracker.track(&terms.input_gradient),
            }
        })
    }?;
    Ok(terms)
}

pub(super) fn reduce_gradient(launcher: &LaunchContext, problem: &ReduceGradientProblem) -> Result<Tensor> {
    let &ReduceGradientProblem { gradient, selected_indices, divisor, groups } = problem;
    let output = launcher.allocate_uninit(gradient.dtype(), &problem.get_input_shape())?;
    let element_count = output.layout().len();
    let config = launcher.configure_1d(&KernelSpec::new().with_dtype(gradient.dtype()), element_count)?;
    // SAFETY: the tensors of `problem` are packed, and `output` has a group for each of their elements.
    unsafe {
        launch_reduce_gradient(launcher, config, |tracker| ReduceGradientParams {
            gradient: tracker.track(&gradient),
            selected_indices: tracker.track(&selected_indices),
            divisor,
            group_size: FastDivmod::new(groups.size),
            group_stride: FastDivmod::new(groups.stride),
            element_count,
            output: tracker.track(&output),
        })
    }?;
    Ok(output)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        launch::Context,
        ops::{ChannelNorm::*, validate::ALL_DTYPES},
        runtime::assert_compiles,
    };

    #[test]
    fn every_reduction_and_norm_compiles() -> Result<()> {
        use ChannelReduce::*;
        let mut groups = [(1, 1), (96, 1), (5, 3), (4104, 1), (20, 1)].into_iter().cycle();
        let mut keys = Vec::new();
        for &dtype in ALL_DTYPES {
            for (reduction, norm) in
                [(Sum, Layer), (Mean, Rms), (Max, L2), (Min, L1), (Argmax, Softmax), (Argmin, LogSoftmax)]
            {
                let groups = groups.next().map(|(size, stride)| ChannelGroups { size, stride }).unwrap();
                let input = Tensor::zeros(&Context::CPU, dtype, &[1, groups.size * groups.stride])?;
                let key = make_group_spec::<ReduceParams>(input.erased(), groups).0.key;
                keys.extend(reduction.infer_dtype(dtype).map(|_| key.with("REDUCTION", reduction as usize)));
                if DType::FLOATS.contains(&dtype) {
                    let key = make_group_spec::<NormalizeParams>(input.erased(), groups).0.key;
                    keys.push(key.with("NORM", norm as usize).with("ACTIVATION_FUNCTION", 0));
                }
                if dtype == DType::F32 {
                    let key = make_group_spec::<NormalizeGradientParams>(input.erased(), groups).0.key;
                    keys.push(key.with("NORM", norm as usize).with("ACTIVATION_FUNCTION", 0));
                }
            }
        }
        assert_compiles(&keys, &[80]);
        Ok(())
    }
}
