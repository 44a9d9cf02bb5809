//! Helpers of the GPU ops.

use crate::{
    copy::get_common_alignment,
    launch::{KernelParams, KernelSpec},
    tensor::TensorView,
};

/// Returns the spec of a kernel that includes `cuda/common/vectorized.cuh`, and the vectors per row of a packed
/// `matrix`.
pub(super) fn make_vectorized_spec<P: KernelParams>(matrix: TensorView) -> (KernelSpec<P>, usize) {
    let (dtype, channel_count) = (matrix.dtype(), matrix.shape()[1]);
    let vector_size = get_common_alignment([channel_count * dtype.size()]) / dtype.size();
    (KernelSpec::new().with_dtype(dtype).with("VECTOR_SIZE", vector_size), channel_count / vector_size)
}

/// Whether `cuda/common/registers.cuh` can move `vector_size` channels of `matrix` at a time. The result does not
/// depend on the row count, which must not select a kernel.
pub(super) fn is_vector_aligned(matrix: TensorView, vector_size: usize) -> bool {
    let (strides, element_size) = (matrix.layout().strides(), matrix.dtype().size());
    let row_bytes = strides[0].unsigned_abs().wrapping_mul(element_size);
    strides[1] == 1 && get_common_alignment([matrix.as_ptr().addr(), row_bytes]) >= (vector_size * element_size).min(16)
}
