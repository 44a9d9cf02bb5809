//! Argument checks.

use sparsevox::{
    DType, Device, Host, Result, Tensor, TensorView,
    tensor::check::{arg, optional},
};

use crate::support::{assertions::assert_error_contains, tensors::make_arange};

trials! {
    cpu_only: errors_report_argument_expected_and_actual;
}

fn errors_report_argument_expected_and_actual() -> Result<()> {
    let (tensor, other) = (make_arange(&[2, 3])?, Tensor::zeros(&Host, DType::F16, &[])?);
    let view = tensor.erased();
    for x in [arg("x", view), optional("x", Some(view))] {
        x.on(Device::Cpu)?.dtype(DType::I32)?.like(view)?.shape(&[2, 3])?.shape(&[None, Some(3)])?.contiguous()?;
        assert_error_contains(x.on(Device::Cuda(1)), &["x: expected device cuda:1, got cpu"]);
        assert_error_contains(x.like(other.erased()), &["x: expected dtype float16, got int32"]);
        assert_error_contains(x.dtype_in(&[DType::I8, DType::U8]), &["x: expected dtype int8 or uint8, got int32"]);
        assert_error_contains(x.shape(&[2]), &["x: expected shape [2], got [2, 3]"]);
        assert_error_contains(x.shape(&[Some(3), None]), &["x: expected shape [3, _], got [2, 3]"]);
    }
    let message = "x: expected a contiguous layout, got [3, 2] with strides [1, 3]";
    assert_error_contains(arg("x", view.permute(&[1, 0])?).contiguous(), &[message]);
    optional("x", None::<TensorView>).on(Device::Cuda(1))?.dtype(DType::I8)?.shape(&[9])?.contiguous()?;
    Ok(())
}
