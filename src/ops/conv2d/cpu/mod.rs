//! Dense 2D convolution on the CPU.

mod depthwise;
mod implicit_gemm;
mod panels;
mod pixels;
mod tiles;
mod winograd;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use implicit_gemm::ImplicitGemmTask;
use panels::pack_panels;
use pixels::{OutputWriter, Pixels};
use winograd::WinogradTask;

use super::{
    Problem,
    weight::{LayerShape, Upload},
};
use crate::{
    base::{Result, host_memory::try_filled},
    copy::make_contiguous_aligned,
    cpu::{CpuContext, Rayon, simd::dispatch},
    launch::Context,
    ops::{
        conv::cpu::microkernel::dispatch_microkernel,
        cpu::{Accumulator, convert_tensor_to_accumulator, get_rows_per_task},
    },
    tensor::{Access, Tensor, TensorView, TensorViewMut},
};

#[derive(Clone, Debug)]
enum Algorithm {
    Depthwise,
    ImplicitGemm,
    /// The transformed panels. An input with an infinity uses the implicit GEMM, since the transforms would give NaN.
    Winograd(Tensor),
}

/// A weight in the accumulator dtype, and in the layout of the depthwise algorithm or of the implicit GEMM.
#[derive(Clone, Debug)]
pub(super) struct CpuWeight {
    algorithm: Algorithm,
    values: Tensor,
    /// Whether all values are finite, so that a zero input contributes nothing.
    is_finite: bool,
}

impl CpuWeight {
    /// `weight` is contiguous, with shape `[out, taps, in / groups]`.
    pub fn new<A: Accumulator>(weight: TensorView, shape: &LayerShape, upload: Upload) -> Result<Self> {
        let accumulators = convert_tensor_to_accumulator::<A>(&Rayon, weight)?;
        let (weight, is_finite) =
            (accumulators.view(), accumulators.as_slice::<A>()?.iter().all(|value| value.is_finite()));
        let (algorithm, values) = if shape.is_depthwise() {
            (Algorithm::Depthwise, weight.permute(&[1, 0, 2])?.copy_to(Context::CPU)?)
        } else if is_finite && winograd::is_profitable(shape) {
            let transformed = pack_panels::<A>(winograd::transform_weight::<A>(weight)?.erased(), shape)?;
            (Algorithm::Winograd(upload(transformed)?), pack_panels::<A>(weight, shape)?)
        } else {
            (Algorithm::ImplicitGemm, pack_panels::<A>(weight, shape)?)
        };
        Ok(Self { algorithm, values: upload(values)?, is_finite })
    }
}

/// The operands of the algorithms that call the microkernel. `input` has the dtype `A`.
#[derive(Clone, Copy)]
struct GemmOperands<'a, A> {
    threads: &'a dyn CpuContext,
    shape: &'a LayerShape,
    input: &'a Pixels<'a>,
    /// Whether each input pixel can contribute to the output.
    is_active: &'a [bool],
    panels: &'a [A],
    writer: &'a OutputWriter<'a, A>,
}

/// Clears the flag of each pixel whose channels are all zero.
fn deactivate_zero_pixels<A: Accumulator>(threads: &dyn CpuContext, input: &Pixels, is_active: &mut [bool]) {
    let pixels_per_task = get_rows_per_task(input.shape[3]);
    threads.for_each(is_active.chunks_mut(pixels_per_task).enumerate(), |(), (task, flags)| {
        dispatch!(for (flag, pixel) in flags.iter_mut().zip(task * pixels_per_task..) {
            // The fold has no branch, so it is vectorized.
            let has_nonzero = |chunk: &[A]| chunk.iter().fold(false, |found, value| found | !value.is_zero());
            *flag = input.get_pixel(pixel).chunks(32).any(has_nonzero);
        })
    });
}

fn has_infinity<A: Accumulator>(threads: &dyn CpuContext, input: &Pixels, is_active: &[bool]) -> bool {
    let (pixels_per_task, is_found) = (get_rows_per_task(input.shape[3]), AtomicBool::new(false));
    threads.for_each(is_active.chunks(pixels_per_task).enumerate(), |(), (task, flags)| {
        dispatch!(for (&flag, pixel) in flags.iter().zip(task * pixels_per_task..) {
            if flag && input.get_pixel(pixel).iter().fold(false, |found, value: &A| found | value.is_infinite()) {
                is_found.store(true, Relaxed);
            }
        })
    });
    is_found.into_inner()
}

pub(super) fn forward<A: Accumulator>(
    threads: &dyn CpuContext,
    problem: &Problem,
    weight: &CpuWeight,
    mut output: TensorViewMut,
) -> Result<()> {
    let (contiguous, converted);
    let mut input = problem.input;
    if input.dtype() != A::DTYPE {
        contiguous = make_contiguous_aligned(Context::Cpu(threads), input)?;
        converted = convert_tensor_to_accumulator::<A>(threads, contiguous.view())?;
        input = converted.view();
    }
    let (input, writer) = (&Pixels::new(input, Access::Read)?, &OutputWriter::<A>::new(problem, &mut output)?);
    let (shape, values) = (problem.shape, weight.values.as_slice::<A>()?);
    if let Algorithm::Depthwise = weight.algorithm {
        return depthwise::forward(threads, shape, input, values, writer);
    }
    let mut is_active = try_filled(true, input.pixel_count())?;
    if weight.is_finite {
        deactivate_zero_pixels::<A>(threads, input, &mut is_active);
    }
    let operands = GemmOperands { threads, shape, input, is_active: &is_active, panels: values, writer };
    match &weight.algorithm {
        Algorithm::Winograd(panels) if !has_infinity::<A>(threads, input, &is_active) => {
            let operands = GemmOperands { panels: panels.as_slice()?, ..operands };
            dispatch_microkernel(shape.max_group_width(), WinogradTask(operands))
        }
        _ => dispatch_microkernel(shape.max_group_width(), ImplicitGemmTask(operands)),
    }
}
