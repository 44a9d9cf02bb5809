//! Compiling the kernels of many layers at once.

use super::{
    Epilogue, Normalization, batch_norm, batch_norm_gradient, grouped_conv, grouped_conv_input_gradient,
    grouped_conv_weight_gradient, mixed_conv_input_gradient, round_weight, sum_rows,
};
use crate::{
    base::{DType, Result},
    launch::{Context, GpuContext},
    map::{BackwardMap, Geometry, KernelMap, Sites},
    runtime::{KernelCollector, LaunchTarget, Stream},
    tensor::Allocation,
};

/// A convolution layer whose kernels [`prepare`] compiles.
#[derive(Clone, Copy, Debug)]
pub struct Upcoming {
    /// The layer's geometry.
    pub geometry: Geometry,
    /// The dtype of the features.
    pub dtype: DType,
    /// The input and output channel counts.
    pub channels: [usize; 2],
    /// The group count.
    pub groups: usize,
    /// Whether to also compile the kernels of the gradients, and of a batch norm of the result.
    pub gradients: bool,
}

fn collect_kernels(context: Context, layer: &Upcoming) -> Result<()> {
    let (Upcoming { geometry, dtype, channels: [c_in, c_out], groups, gradients }, dims) =
        (*layer, layer.geometry.dims());
    let fine_sites =
        Sites::new(context, context.allocate_uninit(DType::I32, &[1, 1 + dims])?.view()?, 1, &vec![1 << 10; dims])?;
    let (input, output) = match geometry.is_inverse() {
        true => (fine_sites.convolved(context, &geometry.inverse())?, fine_sites),
        false => (fine_sites.clone(), fine_sites.convolved(context, &geometry)?),
    };
    let map = KernelMap::new(context, &input, &output, &geometry)?;
    let (features, weight) = (
        context.allocate_uninit(dtype, &[1, c_in])?,
        context.allocate_uninit(dtype, &[c_out, geometry.taps(), c_in / groups.max(1)])?,
    );
    let result = grouped_conv(context, features.erased(), weight.erased(), &map, groups, &Epilogue::default())?;
    // Under mixed precision, the weight is kept in float32.
    let f32_weight = (dtype.size() == 2).then(|| context.allocate_uninit(DType::F32, weight.shape())).transpose()?;
    f32_weight.iter().try_for_each(|f32_weight| round_weight(context, f32_weight.erased(), dtype).map(drop))?;
    if gradients {
        let backward = BackwardMap::new(context, &map)?;
        grouped_conv_input_gradient(context, result.erased(), weight.erased(), &backward, groups)?;
        if let Some(f32_weight) = &f32_weight {
            mixed_conv_input_gradient(context, result.erased(), f32_weight.erased(), &backward, groups)?;
        }
        for result_dtype in [dtype, dtype.accumulator()] {
            grouped_conv_weight_gradient(context, result.erased(), features.erased(), &backward, groups, result_dtype)?;
        }
        sum_rows(context, result.erased())?;
        let norm_input = context.allocate_uninit(dtype, &[2, c_out])?;
        let (_, statistics) = batch_norm(context, norm_input.erased(), &Normalization::default(), None)?;
        batch_norm_gradient(context, norm_input.erased(), norm_input.erased(), statistics.erased(), true, dtype)?;
    }
    Ok(())
}

/// A dry run that selects the kernels that `caller` would.
struct DryRunContext<'a> {
    target: LaunchTarget,
    caller: &'a dyn GpuContext,
}

impl GpuContext for DryRunContext<'_> {
    fn device(&self) -> usize {
        self.target.device()
    }

    fn stream(&self) -> Result<Stream> {
        self.target.stream()
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        self.target.allocate(dtype, shape)
    }

    fn allows_tf32(&self) -> bool {
        self.caller.allows_tf32()
    }

    fn get_launch_target(&self) -> Result<LaunchTarget> {
        Ok(self.target.clone())
    }
}

/// Compiles and loads, in parallel, the kernels of `layers` and of their maps. Otherwise each kernel is compiled
/// serially at its first use. An invalid layer is skipped, and returns its error when it is run.
pub fn prepare(gpu: &dyn GpuContext, layers: &[Upcoming]) -> Result<()> {
    let collector = KernelCollector::new(gpu.stream()?.gpu);
    let context = DryRunContext { target: LaunchTarget::DryRun(collector.clone()), caller: gpu };
    for layer in layers {
        let _ = collect_kernels((&context).into(), layer);
    }
    collector.load_kernels()
}
