//! Dense 2D convolution on the GPU. Every layer is one launch, after a copy of an input that is not aligned.

mod direct;
mod narrow;
mod pack;
mod params;
mod sm80;
mod sm90;
mod weight;

use params::{Operands, get_pixel_alignment};
use sm90::Sm90Config;
use weight::Algorithm;
pub(super) use weight::GpuWeight;

use super::Problem;
use crate::{
    base::Result,
    copy::CowTensor,
    launch::LaunchContext,
    ops::conv::gpu::{EpilogueDtypes, heuristics::check_gemm_dtype, pad_channels},
    tensor::{TensorView, TensorViewMut},
};

/// Returns `input` with each group padded to `c_in` channels, and with pixels that are aligned to 16 bytes.
fn align_input<'a>(
    launcher: &LaunchContext,
    input: TensorView<'a>,
    group_count: usize,
    c_in: usize,
) -> Result<CowTensor<'a>> {
    let [batch_size, height, width, channel_count] = input.shape_array();
    let groups = input.reshape(&[batch_size * height * width, group_count, channel_count / group_count])?;
    Ok(match pad_channels(launcher, groups, c_in)? {
        CowTensor::Copied(padded) => {
            CowTensor::Copied(padded.reshape(&[batch_size, height, width, group_count * c_in])?)
        }
        _ if get_pixel_alignment(input) < 16 => CowTensor::Copied(input.copy_to(launcher.context())?),
        _ => CowTensor::Borrowed(input),
    })
}

pub(super) fn forward(
    launcher: &LaunchContext,
    problem: &Problem,
    weight: &GpuWeight,
    output: &TensorViewMut,
) -> Result<()> {
    let input = match weight.algorithm {
        Algorithm::Direct => CowTensor::Borrowed(problem.input),
        _ => {
            check_gemm_dtype("input", problem.shape.dtype, launcher.architecture())?;
            let dtypes = EpilogueDtypes::new(problem.requantization, problem.residual);
            dtypes.map_or(Ok(()), |dtypes| dtypes.check(launcher.architecture()))?;
            align_input(launcher, problem.input, problem.shape.groups.len(), weight.c_in)?
        }
    };
    let problem = Problem { input: input.view(), ..*problem };
    let operands = Operands::new(&problem, weight, output);
    match weight.algorithm {
        Algorithm::Direct => direct::launch(launcher, &operands),
        Algorithm::Narrow => narrow::launch(launcher, &operands),
        Algorithm::ImplicitGemm => {
            match Sm90Config::select(&operands, launcher.architecture(), launcher.properties().processors) {
                Some(config) => config.launch(launcher),
                None => sm80::launch(launcher, &operands),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        base::{DType, Result},
        cpu::Host,
        launch::Context,
        ops::{
            Activation, Conv2dWeight, Epilogue, QuantizedEpilogue, Requantization, Window2d, conv2d,
            quantized_conv2d_into,
        },
        runtime::{KernelCollector, KernelKey, LaunchTarget, assert_configurations_fit},
        tensor::Tensor,
    };

    /// Returns the convolution kernels of a layer, and asserts that a larger image adds none.
    fn collect_kernels(
        arch: u32,
        dtype: DType,
        (window, c_in, widths): (Window2d, usize, &[usize]),
    ) -> Result<Vec<KernelKey>> {
        let collector = KernelCollector::for_arch(arch)?;
        let target = LaunchTarget::DryRun(collector.clone());
        let context = Context::from(&target);
        let weight = Tensor::zeros(&Host, dtype, &[widths.iter().sum(), window.kernel[0], window.kernel[1], c_in])?;
        let upload = |tensor: Tensor| context.allocate_uninit(tensor.dtype(), tensor.shape());
        let weight = Conv2dWeight::new(weight.erased(), window, widths, true, upload)?;
        let collect_for_size = |size| -> Result<_> {
            let input = context.allocate_uninit(dtype, &[1, size, size, c_in * widths.len()])?;
            if dtype.size() == 1 {
                let ([height, width], c_out) = (window.infer_output_shape([size; 2])?, weight.channels()[1]);
                let mut output = context.allocate_uninit(dtype, &[1, height, width, c_out])?;
                let vector = context.allocate_uninit(DType::F32, &[c_out])?;
                let requantization =
                    Requantization { output_dtype: dtype, output_multiplier: 1.0, residual_scale: 1.0 };
                let epilogue = QuantizedEpilogue {
                    affine: [vector.erased(); 2],
                    residual: None,
                    activation: Activation::Relu,
                    requantization,
                };
                quantized_conv2d_into(context, input.erased(), &weight, &epilogue, output.erased_mut()?)?;
            } else {
                conv2d(context, input.erased(), &weight, &Epilogue::default())?;
            }
            let mut kernels = collector.get_kernels();
            kernels.retain(|kernel| kernel.to_string().starts_with("conv2d/"));
            kernels.sort_by_key(KernelKey::to_string);
            Ok(kernels)
        };
        let kernels = collect_for_size(9)?;
        assert!(!kernels.is_empty() && kernels == collect_for_size(500)?);
        Ok(kernels)
    }

    #[test]
    fn configurations_fit_each_architecture_for_any_image_size() {
        let window = Window2d { padding: [[1; 2]; 2], ..Window2d::new([3, 3]) };
        let layers: [(_, usize, &[usize]); 8] = [
            (Window2d { dilation: [4, 1], ..window }, 80, &[128]),
            (Window2d { stride: [2, 2], ..window }, 64, &[32, 16]),
            (Window2d::new([1, 1]), 512, &[72]),
            (Window2d { stride: [2, 2], transposed: true, ..window }, 3, &[40]),
            (Window2d::new([2, 2]), 16, &[8, 1]),
            (window, 64, &[3, 2]),
            (window, 1, &[1; 24]),
            (window, 3, &[2, 3]),
        ];
        assert_configurations_fit(8, |gpu| {
            let mut kernels = Vec::new();
            let dtypes = DType::FLOATS.iter().chain(&[DType::I8, DType::F8E4M3]);
            for &dtype in dtypes.filter(|&&dtype| super::check_gemm_dtype("input", dtype, gpu).is_ok()) {
                for layer in layers {
                    kernels.extend(collect_kernels(gpu.compute_capability, dtype, layer).unwrap());
                }
            }
            kernels
        });
    }

    #[test]
    fn turing_rejects_bf16() {
        let error = collect_kernels(75, DType::BF16, (Window2d::new([1, 1]), 16, &[16])).err().unwrap();
        assert!(error.to_string().contains("sm_75 has no bfloat16 tensor cores"), "{error}");
    }
}
