//! Conversion between views and ndarray.

use ndarray::{Array, ArrayD, s};
use sparsevox::{Layout, Result, TensorView, TensorViewMut};

use crate::support::assertions::assert_error_contains;

trials! {
    cpu_only: views_convert_without_a_copy, degenerate_layouts_convert;
}

fn views_convert_without_a_copy() -> Result<()> {
    let mut array = Array::from_shape_fn((4, 6), |(row, column)| (10 * row + column) as f32);
    let sliced = array.slice(s![..;-1, 1..;2]);
    let view = TensorView::try_from(sliced)?;
    assert_eq!((view.as_ptr(), view.layout().strides()), (sliced.as_ptr().cast(), sliced.strides()));
    assert_eq!((view.to_ndarray()?.as_ptr(), view.to_ndarray()?), (sliced.as_ptr(), sliced.into_dyn()));

    TensorViewMut::try_from(array.slice_mut(s![..;-1, 1..;2]))?.into_ndarray()?[[0, 1]] = -1.0;
    assert_eq!(array[[3, 3]], -1.0);
    assert_error_contains(TensorView::try_from(ArrayD::<u8>::zeros(vec![1; 9]).view()), &["at most 8 axes"]);
    Ok(())
}

fn degenerate_layouts_convert() -> Result<()> {
    let mut data = [1, 2];
    let unit_axis_layout = Layout::strided(&[1, 2], &[isize::MIN, 1])?;
    assert_eq!(TensorView::with_layout(&data, unit_axis_layout, 0)?.flip(0)?.to_vec()?, [1, 2]);
    assert_eq!(TensorViewMut::with_layout(&mut data, unit_axis_layout, 0)?.into_ndarray()?.sum(), 3);
    assert_eq!(TensorView::with_layout(&data, Layout::strided(&[2, 2], &[1, 0])?, 0)?.to_vec()?, [1, 1, 2, 2]);
    assert_eq!(TensorView::new(&data[1..], &[])?.to_vec()?, [2]);
    let empty = TensorViewMut::<i32>::new(&mut [], &[3, 0, 2])?.flip(0)?;
    assert!(empty.view().as_slice()?.is_empty());
    assert_eq!(empty.into_ndarray()?.shape(), [3, 0, 2]);
    Ok(())
}
