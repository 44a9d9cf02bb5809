//! Views of a matrix within a larger tensor, for ops that accept any strides.

use fastrand::Rng;
use ndarray::Array2;
use sparsevox::{Context, DType, Result, Tensor, TensorView, TensorViewMut, tensor::copy};

use super::expression_reference::{Value, upload_values};

#[derive(Clone, Copy, Debug)]
pub enum MatrixLayout {
    Contiguous,
    /// The channels from this index of a wider matrix.
    ChannelSlice(usize),
    Transposed,
    /// Both axes have negative strides.
    Flipped,
}

impl MatrixLayout {
    pub const ALL: [Self; 5] =
        [Self::Contiguous, Self::ChannelSlice(8), Self::ChannelSlice(3), Self::Transposed, Self::Flipped];

    pub fn choose_random(rng: &mut Rng) -> Self {
        rng.choice(Self::ALL).unwrap()
    }
}

/// A matrix in a tensor whose other elements are 1.
pub struct StridedMatrix {
    pub storage: Tensor,
    layout: MatrixLayout,
}

/// The number of channels of the storage that are outside a channel slice.
const SLICE_PADDING: usize = 16;

macro_rules! select_matrix {
    ($layout:expr, $view:expr) => {{
        let view = $view;
        let channel_count = view.shape()[1];
        match $layout {
            MatrixLayout::Contiguous => Ok(view),
            MatrixLayout::ChannelSlice(start) => view.slice(1, start..start + channel_count - SLICE_PADDING),
            MatrixLayout::Transposed => view.permute(&[1, 0]),
            MatrixLayout::Flipped => view.flip(0)?.flip(1),
        }
    }};
}

impl StridedMatrix {
    pub fn new(context: Context, dtype: DType, values: &Array2<Value>, layout: MatrixLayout) -> Result<Self> {
        let storage_shape = match layout {
            MatrixLayout::ChannelSlice(_) => (values.nrows(), values.ncols() + SLICE_PADDING),
            MatrixLayout::Transposed => (values.ncols(), values.nrows()),
            _ => values.dim(),
        };
        let storage = upload_values(Context::CPU, dtype, &Array2::from_elem(storage_shape, true.into()))?;
        let mut host = Self { storage, layout };
        copy(Context::CPU, upload_values(Context::CPU, dtype, values)?.erased(), host.get_view_mut()?)?;
        Ok(Self { storage: host.storage.erased().copy_to(context)?, layout })
    }

    pub fn get_view(&self) -> Result<TensorView<'_>> {
        select_matrix!(self.layout, self.storage.erased())
    }

    pub fn get_view_mut(&mut self) -> Result<TensorViewMut<'_>> {
        select_matrix!(self.layout, self.storage.erased_mut()?)
    }
}
