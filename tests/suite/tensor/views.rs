//! Borrowed views and their transformations.

use fastrand::Rng;
use ndarray::{ArrayD, Axis};
use sparsevox::{DType, Device, Element, Host, Layout, Result, Tensor, TensorView, TensorViewMut};

use crate::support::{
    assertions::assert_error_contains,
    tensors::{for_each_element, make_arange},
};

trials! {
    cpu_only: typed_view_rejects_other_dtypes, view_rejects_out_of_bounds_layouts,
        mutable_view_rejects_overlapping_layouts, transformations_match_ndarray, invalid_transformations_are_rejected;
}

fn typed_view_rejects_other_dtypes() -> Result<()> {
    fn accepts_dtype<T: Element>(tensor: &mut Tensor) -> Result<bool> {
        let message = format!("expected dtype {}, got {}", T::DTYPE, tensor.dtype());
        if T::DTYPE != tensor.dtype() {
            assert_error_contains(tensor.view::<T>(), &[&message]);
            assert_error_contains(tensor.view_mut::<T>(), &[&message]);
        }
        Ok(tensor.view::<T>().is_ok() && tensor.view_mut::<T>().is_ok())
    }
    for (position, &dtype) in DType::ALL.iter().enumerate() {
        let mut tensor = Tensor::zeros(&Host, dtype, &[2])?;
        assert_eq!(for_each_element!(accepts_dtype(&mut tensor)), std::array::from_fn(|index| index == position));
    }
    Ok(())
}

fn view_rejects_out_of_bounds_layouts() -> Result<()> {
    let data = [0, 1, 2, 3, 4, 5];
    let reversed = Layout::strided(&[3], &[-2])?;
    assert_eq!(TensorView::with_layout(&data, reversed, 5)?.to_vec()?, [5, 3, 1]);
    for offset in [3, 6, usize::MAX] {
        assert_error_contains(TensorView::with_layout(&data, reversed, offset), &["layout", "buffer of 6"]);
    }
    assert_error_contains(TensorView::new(&data, &[2, 2]), &["shape", "6 elements", "[2, 2]"]);
    assert_error_contains(TensorView::with_layout(&data, reversed, 5)?.as_slice(), &["contiguous", "[-2]"]);
    for pointer in [std::ptr::null(), data.as_ptr().cast::<u8>().wrapping_add(1)] {
        // SAFETY: the call rejects the pointer, so it is never dereferenced.
        let view = unsafe { TensorView::from_raw(pointer, DType::I32, Layout::contiguous(&[1])?, Device::Cpu) };
        assert_error_contains(view, &["pointer", "aligned for int32"]);
    }
    Ok(())
}

fn mutable_view_rejects_overlapping_layouts() -> Result<()> {
    let mut data = [0; 8];
    for strides in [[0, 1], [1, 1], [2, 1], [1, -1]] {
        let layout = Layout::strided(&[2, 3], &strides)?;
        assert!(TensorView::with_layout(&data, layout, 2).is_ok());
        assert_error_contains(TensorViewMut::with_layout(&mut data, layout, 2), &["layout", "overlap"]);
    }
    TensorViewMut::with_layout(&mut data, Layout::strided(&[2, 3], &[-4, 1])?, 4)?.into_ndarray()?.fill(1);
    assert_eq!(data, [1, 1, 1, 0, 1, 1, 1, 0]);
    Ok(())
}

/// Returns a random shape with the same element count as `shape`.
fn make_random_reshape(rng: &mut Rng, shape: &[usize]) -> Vec<usize> {
    let mut remaining: usize = shape.iter().product();
    let mut factors = Vec::new();
    for factor in [rng.usize(1..5), rng.usize(1..5), rng.usize(1..5)] {
        if remaining.is_multiple_of(factor) {
            factors.push(factor);
            remaining /= factor;
        }
    }
    factors.insert(rng.usize(0..=factors.len()), remaining);
    factors
}

fn transformations_match_ndarray() -> Result<()> {
    let mut rng = Rng::with_seed(1);
    let mut strided_reshape_count = 0;
    for _ in 0..2000 {
        let shape: Vec<usize> = (0..rng.usize(1..5)).map(|_| rng.usize(1..7)).collect();
        let base = make_arange(&shape)?;
        let mut view = base.view::<i32>()?;
        let array = ArrayD::from_shape_vec(shape, view.to_vec()?).unwrap();
        let mut expected = array.view();
        for _ in 0..rng.usize(0..4) {
            let axis = rng.usize(..expected.ndim());
            match rng.usize(..3) {
                0 => {
                    let start = rng.usize(..=view.shape()[axis] / 2);
                    let range = start..rng.usize(start..=view.shape()[axis]);
                    view = view.slice(axis, range.clone())?;
                    expected.slice_axis_inplace(Axis(axis), range.into());
                }
                1 => {
                    view = view.flip(axis)?;
                    expected.invert_axis(Axis(axis));
                }
                _ => {
                    let mut axes: Vec<usize> = (0..expected.ndim()).collect();
                    rng.shuffle(&mut axes);
                    (view, expected) = (view.permute(&axes)?, expected.permuted_axes(axes));
                }
            }
        }
        assert_eq!(view.to_ndarray()?, expected);
        assert_eq!(view.layout().is_contiguous(), expected.is_standard_layout());

        let shape = make_random_reshape(&mut rng, view.shape());
        let reshaped = expected.to_shape(&shape[..]).unwrap();
        match view.reshape(&shape) {
            Ok(actual) => {
                assert_eq!(actual.to_ndarray()?, reshaped);
                strided_reshape_count += usize::from(!view.layout().is_contiguous());
            }
            Err(error) => assert!(!reshaped.is_view(), "{error}"),
        }
    }
    assert!(strided_reshape_count > 100);
    Ok(())
}

fn invalid_transformations_are_rejected() -> Result<()> {
    let tensor = make_arange(&[2, 1, 3])?;
    let view = tensor.erased();
    assert_eq!(view.squeeze(1)?.shape(), [2, 3]);
    assert_error_contains(view.reshape(&[7]), &["shape", "6 elements", "[7]"]);
    assert_error_contains(view.permute(&[2, 1, 0])?.reshape(&[6]), &["shape", "in place"]);
    assert_error_contains(view.squeeze(0), &["axis", "size 1"]);
    assert_error_contains(view.flip(3), &["axis", "[2, 1, 3]", "3"]);
    assert_error_contains(view.slice(2, 1..4), &["range", "0..3", "1..4"]);
    assert_error_contains(view.slice(2, std::ops::Range { start: 2, end: 1 }), &["range", "2..1"]);
    assert_error_contains(view.permute(&[0, 1, 1]), &["axes", "[0, 1, 1]"]);
    assert_error_contains(view.permute(&[0, 1]), &["axes", "0..3"]);
    Ok(())
}
