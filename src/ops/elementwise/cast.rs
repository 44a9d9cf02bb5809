//! Rounding float32 weights to 16 bits, for mixed precision.

use super::convert_tensors;
use crate::{
    base::{DType, Result, require},
    copy::make_contiguous_aligned,
    launch::{Context, DevicePtr, KernelSpec, LaunchContext, define_kernel},
    ops::cpu::{MatrixView, fill_rows},
    runtime::constants::{CAST_TILE_SIZE, CAST_VECTOR_SIZE, MAX_CONVERSION_RANK},
    tensor::{Tensor, TensorView, check::arg},
};

define_kernel! {
    path = "elementwise/cast.cu";
    test_constants = "DTYPE=2";
    struct CastParams {
        source: DevicePtr<f32>,
        element_count: usize,
        output: DevicePtr,
    }
    /// # Safety
    /// `source` and `output` must be packed, with `element_count` elements of float32 and of the kernel's dtype.
    unsafe fn launch_cast;
}

define_kernel! {
    path = "elementwise/cast_transpose.cu";
    test_constants = "DTYPE=2";
    struct CastTransposeParams {
        source: DevicePtr<f32>,
        c_out: usize,
        tap_count: usize,
        c_in: usize,
        flip_taps: u64,
        output: DevicePtr,
    }
    /// # Safety
    /// `source` and `output` must have `c_out * tap_count * c_in` elements of float32 and of the kernel's dtype. The
    /// grid must have one block per tile of each tap.
    unsafe fn launch_cast_transpose;
}

/// Returns a contiguous copy of a float32 `weight` in f16 or bf16, rounded to nearest even.
///
/// ```
/// use sparsevox::{Context, DType, TensorView, ops};
/// let rounded = ops::round_weight(Context::CPU, TensorView::new(&[2049.0f32, 2051.0], &[2])?, DType::F16)?;
/// assert_eq!(rounded.as_slice::<half::f16>()?, [2048.0, 2052.0].map(half::f16::from_f32));
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn round_weight<T>(context: Context, weight: TensorView<T>, dtype: DType) -> Result<Tensor> {
    check_weight_cast(context, weight.erase(), dtype)?;
    let (layout, is_on_gpu) = (weight.layout(), matches!(context, Context::Gpu(_)));
    let is_convertible = weight.shape().len() <= MAX_CONVERSION_RANK && layout.len().max(layout.span().len()) < 1 << 31;
    if is_on_gpu && is_convertible && !layout.is_contiguous() {
        let mut rounded = context.allocate_uninit(dtype, weight.shape())?;
        convert_tensors(context, vec![(weight.erase(), rounded.erased_mut()?)])?;
        return Ok(rounded);
    }
    let (packed, element_count) = (make_contiguous_aligned(context, weight)?, weight.layout().len());
    match context {
        _ if element_count == 0 => context.allocate_uninit(dtype, weight.shape()),
        Context::Cpu(threads) => {
            let row_count = weight.shape().first().copied().unwrap_or(1);
            let shape = [row_count, element_count / row_count];
            let matrix = MatrixView::new(packed.view().reshape(&shape)?)?;
            let read_row = |(): &mut (), row, values: &mut [f32]| matrix.read(row, values);
            fill_rows(threads, dtype, shape, 1, read_row)?.reshape(weight.shape())
        }
        Context::Gpu(gpu) => {
            let (launcher, source) = (LaunchContext::new(gpu)?, packed.view());
            let rounded = launcher.allocate_uninit(dtype, weight.shape())?;
            let config = launcher
                .configure_1d(&KernelSpec::new().with_dtype(dtype), element_count.div_ceil(CAST_VECTOR_SIZE))?;
            // SAFETY: both tensors are packed and have `element_count` elements, and the dtype of `source` is checked
            // above.
            unsafe {
                launch_cast(&launcher, config, |tracker| CastParams {
                    source: tracker.track(&source),
                    element_count,
                    output: tracker.track(&rounded),
                })
            }?;
            Ok(rounded)
        }
    }
}

pub(in crate::ops) fn check_weight_cast(context: Context, weight: TensorView, dtype: DType) -> Result<()> {
    require!(matches!(dtype, DType::F16 | DType::BF16), "dtype", "float16 or bfloat16", "{dtype}");
    arg("weight", weight).on(context.device())?.dtype(DType::F32).map(drop)
}

/// Casts and transposes an `[out, taps, in]` weight to the `[in, taps, out]` weight of its input gradient.
///
/// # Safety
/// The weight must be packed, and have passed [`check_weight_cast`].
pub(in crate::ops) unsafe fn cast_and_transpose_weight(
    launcher: &LaunchContext,
    weight: TensorView,
    dtype: DType,
    flip_taps: bool,
) -> Result<Tensor> {
    let [c_out, tap_count, c_in] = weight.shape_array();
    let function = launcher.get_or_load_function(&KernelSpec::new().with_dtype(dtype))?;
    let output = launcher.allocate_uninit(dtype, &[c_in, tap_count, c_out])?;
    let grid = [tap_count * c_in.div_ceil(CAST_TILE_SIZE), c_out.div_ceil(CAST_TILE_SIZE)];
    // SAFETY: the caller guarantees that `weight` is packed float32, and `output` has as many elements.
    unsafe {
        launch_cast_transpose(launcher, function.with_grid(grid), |tracker| CastTransposeParams {
            source: tracker.track(&weight),
            c_out,
            tap_count,
            c_in,
            flip_taps: flip_taps.into(),
            output: tracker.track(&output),
        })
    }?;
    Ok(output)
}
