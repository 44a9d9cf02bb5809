//! The loop nest of a strided copy, with its axes sorted and coalesced.

use crate::tensor::{TensorView, TensorViewMut};

/// One loop of a copy. Strides are in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Axis {
    pub size: usize,
    pub source_stride: isize,
    pub target_stride: isize,
}

/// Nested loops, outermost first and with positive target strides, around a run of `run_bytes` bytes that is contiguous
/// in both tensors.
pub(super) struct CopyPlan {
    pub source_address: usize,
    pub target_address: usize,
    pub axes: Vec<Axis>,
    pub run_bytes: usize,
}

impl CopyPlan {
    /// The views must have the same shape and dtype, and at least one element.
    pub fn new(source: TensorView, target: &TensorViewMut) -> Self {
        let element_size = source.dtype().size();
        let source_address = source.as_ptr().expose_provenance();
        let target_address = target.as_ptr().expose_provenance();
        let mut plan = Self { source_address, target_address, axes: Vec::new(), run_bytes: element_size };
        for index in target.layout().sort_axes_by_stride().into_iter().filter(|&index| source.shape()[index] > 1) {
            let get_byte_stride = |strides: &[isize]| strides[index] * element_size as isize;
            let size = source.shape()[index];
            let mut axis = Axis {
                size,
                source_stride: get_byte_stride(source.layout().strides()),
                target_stride: get_byte_stride(target.layout().strides()),
            };
            if axis.target_stride < 0 {
                plan.source_address = plan.source_address.wrapping_add_signed(axis.source_stride * (size as isize - 1));
                plan.target_address = plan.target_address.wrapping_add_signed(axis.target_stride * (size as isize - 1));
                (axis.source_stride, axis.target_stride) = (-axis.source_stride, -axis.target_stride);
            }
            match plan.axes.last_mut() {
                Some(outer)
                    if (outer.source_stride, outer.target_stride)
                        == (axis.source_stride * size as isize, axis.target_stride * size as isize) =>
                {
                    *outer = Axis { size: outer.size * size, ..axis };
                }
                _ => plan.axes.push(axis),
            }
        }
        if let Some(inner) = plan
            .axes
            .pop_if(|inner| inner.source_stride == element_size as isize && inner.target_stride == inner.source_stride)
        {
            plan.run_bytes *= inner.size;
        }
        plan
    }

    /// Returns the outer axis with the smallest nonzero source stride, if that is smaller in magnitude than the source
    /// stride of the innermost axis. The copy transposes these two axes.
    pub fn find_transposed_axis(&self) -> Option<usize> {
        let (inner, outer) = self.axes.split_last()?;
        let non_broadcast_axes = outer.iter().enumerate().filter(|(_, axis)| axis.source_stride != 0);
        let (index, axis) = non_broadcast_axes.min_by_key(|(_, axis)| axis.source_stride.abs())?;
        (axis.source_stride.abs() < inner.source_stride.abs()).then_some(index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plan_coalesces_axes_into_1d_and_2d_copies() -> crate::base::Result<()> {
        let (source, mut target) = ([0f32; 60], [0f32; 60]);
        let source_view = TensorView::new(&source, &[3, 4, 5])?.erase();
        let mut target_view = TensorViewMut::new(&mut target, &[3, 4, 5])?.erase();

        let both_permuted = CopyPlan::new(
            source_view.permute(&[2, 0, 1])?.flip(1)?,
            &target_view.reborrow().permute(&[2, 0, 1])?.flip(1)?,
        );
        assert_eq!((both_permuted.axes, both_permuted.run_bytes), (vec![], 240));

        let columns = CopyPlan::new(source_view.slice(2, 1..3)?, &target_view.slice(2, 0..2)?);
        assert_eq!(
            (columns.axes, columns.run_bytes),
            (vec![Axis { size: 12, source_stride: 20, target_stride: 20 }], 8)
        );
        Ok(())
    }
}
