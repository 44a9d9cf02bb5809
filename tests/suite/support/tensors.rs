//! Creation of test tensors, and transfers between the host and a device.

use fastrand::Rng;
use half::{bf16, f16};
use ndarray::Dimension;
use sparsevox::{Context, DType, Element, Result, Tensor, TensorView};

/// Copies `values` to a new tensor on the context's device.
pub fn upload<T: Element>(context: Context, values: &[T], shape: &[usize]) -> Result<Tensor> {
    TensorView::new(values, shape)?.copy_to(context)
}

/// Returns the elements of a tensor on the context's device, in row-major order.
pub fn download<T: Element>(context: Context, tensor: TensorView) -> Result<Vec<T>> {
    tensor.to_host(context)?.view::<T>()?.to_vec()
}

/// Returns values from -1 to 1 that are exactly representable in `dtype`.
pub fn make_random_values<D: Dimension>(
    rng: &mut Rng,
    dtype: DType,
    shape: impl ndarray::ShapeBuilder<Dim = D>,
) -> ndarray::Array<f64, D> {
    ndarray::Array::from_shape_simple_fn(shape, || match (dtype, 2.0 * rng.f64() - 1.0) {
        (DType::F16, value) => f16::from_f64(value).into(),
        (DType::BF16, value) => bf16::from_f64(value).into(),
        (DType::F32, value) => (value as f32).into(),
        (_, value) => value,
    })
}

pub fn to_device<D: Dimension>(context: Context, dtype: DType, values: &ndarray::Array<f64, D>) -> Result<Tensor> {
    let (shape, values) = (values.shape(), values.iter().copied());
    match dtype {
        DType::F16 => upload(context, &values.map(f16::from_f64).collect::<Vec<_>>(), shape),
        DType::BF16 => upload(context, &values.map(bf16::from_f64).collect::<Vec<_>>(), shape),
        DType::F32 => upload(context, &values.map(|value| value as f32).collect::<Vec<_>>(), shape),
        _ => upload(context, &values.collect::<Vec<_>>(), shape),
    }
}

pub fn to_f64(context: Context, tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(match tensor.dtype() {
        DType::F16 => download::<f16>(context, tensor.erased())?.into_iter().map(f64::from).collect(),
        DType::BF16 => download::<bf16>(context, tensor.erased())?.into_iter().map(f64::from).collect(),
        DType::F32 => download::<f32>(context, tensor.erased())?.into_iter().map(f64::from).collect(),
        _ => download(context, tensor.erased())?,
    })
}

/// Returns a host `i32` tensor with the elements 0, 1, 2 and so on.
pub fn make_arange(shape: &[usize]) -> Result<Tensor> {
    Tensor::from_vec((0..shape.iter().product::<usize>() as i32).collect(), shape)
}

/// Returns the bytes of a tensor's elements, in row-major order.
pub fn download_bytes(context: Context, tensor: TensorView) -> Result<Vec<u8>> {
    let host = tensor.to_host(context)?;
    // SAFETY: `host` is contiguous host memory, which `to_host` has completely initialized.
    Ok(unsafe { std::slice::from_raw_parts(host.as_ptr(), host.layout().len() * host.dtype().size()) }.to_vec())
}

/// Calls a generic function once for each element type, and collects the results.
macro_rules! for_each_element {
    ($function:ident $arguments:tt) => {
        [
            $function::<f64> $arguments?,
            $function::<f32> $arguments?,
            $function::<half::f16> $arguments?,
            $function::<half::bf16> $arguments?,
            $function::<float8::F8E4M3> $arguments?,
            $function::<float8::F8E5M2> $arguments?,
            $function::<i64> $arguments?,
            $function::<i32> $arguments?,
            $function::<i16> $arguments?,
            $function::<i8> $arguments?,
            $function::<u8> $arguments?,
            $function::<bool> $arguments?,
        ]
    };
}
pub(crate) use for_each_element;
