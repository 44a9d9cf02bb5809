//! The types of the interface. Fields that a caller sets are plain integers, so that any value is safe to read.

use std::ffi::{CStr, c_char, c_void};

use sparsevox::{
    DType, Device, Error, Layout, Network, Result, TensorView, TensorViewMut,
    net::{Form, Frame, InputInfo, NodeKind, OutputInfo, Target},
};

/// The `device` that selects the CPU. GPUs are numbered from 0.
pub const SPARSEVOX_CPU: i32 = -1;

/// The result code of a call. After a failure, `sparsevox_last_error` returns the message.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum SparsevoxResult {
    /// The call succeeded.
    SparsevoxOk = 0,
    /// An argument is invalid.
    SparsevoxBadArgument = 1,
    /// The file could not be read, or is corrupt, inconsistent or from a newer release.
    SparsevoxBadFile = 2,
    /// A buffer has too few rows. Each buffer's `rows` is set to the required capacity.
    SparsevoxBufferTooSmall = 3,
    /// An allocation failed.
    SparsevoxOutOfMemory = 4,
    /// The driver, a supported GPU or NVRTC is missing.
    SparsevoxUnavailable = 5,
    /// The driver or the library failed.
    SparsevoxFailed = 6,
}

/// The element type of a tensor.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum SparsevoxDtype {
    /// `float`.
    SparsevoxFloat32 = 0,
    /// IEEE half precision.
    SparsevoxFloat16 = 1,
    /// bfloat16.
    SparsevoxBfloat16 = 2,
    /// `double`.
    SparsevoxFloat64 = 3,
    /// `int32_t`.
    SparsevoxInt32 = 4,
    /// `int64_t`.
    SparsevoxInt64 = 5,
    /// One byte that is 0 or 1.
    SparsevoxBool = 6,
}

const DTYPES: [(SparsevoxDtype, DType); 7] = [
    (SparsevoxDtype::SparsevoxFloat32, DType::F32),
    (SparsevoxDtype::SparsevoxFloat16, DType::F16),
    (SparsevoxDtype::SparsevoxBfloat16, DType::BF16),
    (SparsevoxDtype::SparsevoxFloat64, DType::F64),
    (SparsevoxDtype::SparsevoxInt32, DType::I32),
    (SparsevoxDtype::SparsevoxInt64, DType::I64),
    (SparsevoxDtype::SparsevoxBool, DType::Bool),
];

/// The layout of an input or an output. All are row-major.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum SparsevoxKind {
    /// `[rows, channels]` features, with int32 `[rows, 1 + dims]` coordinates: a batch index and a position.
    SparsevoxSparse = 0,
    /// An input of `[rows, channels]` points, x first, for a model with a voxelizer. Also a bound input with a row for
    /// each point.
    SparsevoxPoints = 1,
    /// A dense output of `[batch, channels, *shape]`.
    SparsevoxChannelsFirst = 2,
    /// A dense input or output of `[batch, *shape, channels]`.
    SparsevoxChannelsLast = 3,
    /// An output of features without coordinates, or a bound input with a row for each of the frame's.
    SparsevoxFeatures = 4,
    /// A dense output that the model reshapes or permutes. `sparsevox_get_output_shape` returns its shape.
    SparsevoxReshaped = 5,
    /// A float32 output of `[batch, shape[0], channels]` detections: a box, its score and its label, which is -1 in
    /// the unused rows at the end.
    SparsevoxBoxes = 6,
}

/// The value that `sparsevox_enqueue` writes to `status[0]`. The outputs are valid only with `SPARSEVOX_DONE`.
#[repr(C)]
pub enum SparsevoxStatus {
    /// The outputs are valid.
    SparsevoxDone = 0,
    /// The frame has more sites than were reserved, or has duplicate sites while the reserved frame had none.
    SparsevoxOutgrown = 1,
    /// A coordinate or a row index is out of range, or `*rows` is negative or exceeds the frame's `rows`.
    SparsevoxInvalid = 2,
}

/// A model's input, or one of its outputs.
#[repr(C)]
pub struct SparsevoxPort {
    /// The name, which is valid until the engine is freed.
    pub name: *const c_char,
    /// An input that is `SPARSEVOX_POINTS` also accepts frames of `SPARSEVOX_SPARSE`.
    pub kind: SparsevoxKind,
    /// The dtype of an output's elements. For the input, the dtype that the model computes in.
    pub dtype: SparsevoxDtype,
    /// The channel count of its features, or of its points.
    pub channels: usize,
    /// The number of spatial axes.
    pub dims: usize,
    /// The size of its grid on each axis, x last, and then ones.
    pub shape: [usize; 4],
    /// The bytes of features in one grid if it is dense, and otherwise in one row.
    pub bytes: usize,
}

impl SparsevoxPort {
    pub(crate) fn for_input(network: &Network) -> Self {
        let kind =
            if network.voxelizer().is_some() { SparsevoxKind::SparsevoxPoints } else { SparsevoxKind::SparsevoxSparse };
        let channels = network.get_point_column_count();
        Self::new(c"input", kind, network.dtype(), channels, network.shape(), channels)
    }

    pub(crate) fn for_bound_input(name: &CStr, info: &InputInfo) -> Self {
        let kind = match info.kind {
            NodeKind::Site => SparsevoxKind::SparsevoxFeatures,
            NodeKind::Point => SparsevoxKind::SparsevoxPoints,
            _ => SparsevoxKind::SparsevoxChannelsLast,
        };
        Self::new(
            name,
            kind,
            info.dtype,
            info.channels,
            &info.shape,
            info.shape.iter().product::<usize>() * info.channels,
        )
    }

    pub(crate) fn for_output(name: &CStr, info: &OutputInfo, shape: &[usize]) -> Self {
        let kind = match info.form {
            _ if info.has_boxes => SparsevoxKind::SparsevoxBoxes,
            _ if info.form.is_dense() && !info.views.is_empty() => SparsevoxKind::SparsevoxReshaped,
            Form::Sparse => SparsevoxKind::SparsevoxSparse,
            Form::ChannelsFirst => SparsevoxKind::SparsevoxChannelsFirst,
            Form::ChannelsLast => SparsevoxKind::SparsevoxChannelsLast,
            Form::Features | Form::Vector => SparsevoxKind::SparsevoxFeatures,
        };
        Self::new(name, kind, info.dtype, info.channels, shape, info.get_item_length())
    }

    fn new(
        name: &CStr,
        kind: SparsevoxKind,
        dtype: DType,
        channels: usize,
        grid: &[usize],
        item_length: usize,
    ) -> Self {
        let (shape, bytes) =
            (std::array::from_fn(|axis| *grid.get(axis).unwrap_or(&1)), item_length.saturating_mul(dtype.size()));
        let dtype = DTYPES.into_iter().find(|entry| entry.1 == dtype).expect("the list has every dtype of a node").0;
        Self { name: name.as_ptr(), kind, dtype, channels, dims: grid.len(), shape, bytes }
    }
}

/// The shape of a row-major output.
#[repr(C)]
pub struct SparsevoxShape {
    /// The number of axes.
    pub rank: usize,
    /// The size of each axis, and then ones.
    pub sizes: [usize; 8],
}

/// One input, in the memory of the engine's device.
#[repr(C)]
pub struct SparsevoxFrame {
    /// `SPARSEVOX_SPARSE` or `SPARSEVOX_POINTS`.
    pub kind: i32,
    /// A `SparsevoxDtype`: any for features, and float32 or float64 for points.
    pub dtype: i32,
    /// The features or the points.
    pub features: *const c_void,
    /// Unused for points.
    pub coords: *const i32,
    /// The number of voxels or points.
    pub rows: usize,
    /// The number of grids. Unused for points, which form one grid.
    pub batch: usize,
}

impl SparsevoxFrame {
    /// # Safety
    /// `features` and `coords` must be valid for `rows` rows on `device`, for as long as the result is used.
    pub(crate) unsafe fn view(&self, device: Device, network: &Network) -> Result<Frame<'_>> {
        let entry = DTYPES.into_iter().find(|entry| entry.0 as i32 == self.dtype);
        let dtype = entry.ok_or_else(|| Error::argument("frame.dtype", "a SparsevoxDtype", self.dtype))?.1;
        // SAFETY: the caller guarantees that each pointer is valid for `self.rows` rows on `device`.
        let view_matrix = |pointer: *const u8, dtype, width| unsafe {
            TensorView::from_raw(pointer, dtype, Layout::contiguous(&[self.rows, width])?, device)
        };
        let view_features = |channels| view_matrix(self.features.cast(), dtype, channels);
        match self.kind {
            kind if kind == SparsevoxKind::SparsevoxPoints as i32 => {
                view_features(network.get_point_column_count()).map(Frame::Points)
            }
            kind if kind == SparsevoxKind::SparsevoxSparse as i32 => {
                let coords = view_matrix(self.coords.cast(), DType::I32, 1 + network.shape().len())?.typed()?;
                Ok(Frame::Voxels { features: view_features(network.channels())?, coords, batch: self.batch })
            }
            kind => Err(Error::argument("frame.kind", "SPARSEVOX_SPARSE or SPARSEVOX_POINTS", kind)),
        }
    }
}

/// A caller's memory for one output, on the engine's device. On a GPU it must be aligned to 16 bytes.
#[repr(C)]
pub struct SparsevoxBuffer {
    /// Memory of `capacity` times the output's `bytes`.
    pub features: *mut c_void,
    /// For a sparse output, null or memory for `capacity` rows of coordinates. Unused rows are set to -1.
    pub coords: *mut i32,
    /// In grids if the output is dense, and otherwise in rows.
    pub capacity: usize,
    /// Set by a call: the capacity that was used, or that is required.
    pub rows: usize,
}

impl SparsevoxBuffer {
    /// # Safety
    /// `features` and `coords` must be valid for `capacity` items on `device`, and unaliased while the result is used.
    pub(crate) unsafe fn to_target<'a>(&self, device: Device, info: &OutputInfo) -> Result<Target<'a>> {
        // SAFETY: the caller guarantees that each pointer is unaliased, and valid for `self.capacity` items.
        let view = |pointer: *mut u8, dtype, shape: &[usize]| unsafe {
            TensorViewMut::from_raw(pointer, dtype, Layout::contiguous(shape)?, device)
        };
        let has_coords = info.form == Form::Sparse && !self.coords.is_null();
        let coords =
            has_coords.then(|| view(self.coords.cast(), DType::I32, &[self.capacity, 1 + info.shape.len()])?.typed());
        let shape = if info.views.is_empty() || !info.form.is_dense() {
            info.features_shape(self.capacity, self.capacity)
        } else {
            vec![self.capacity, info.get_item_length()]
        };
        Ok(Target { features: view(self.features.cast(), info.dtype, &shape)?, coords: coords.transpose()? })
    }
}
