//! Strided maps as kernel parameters.

use crate::{
    base::Result,
    copy::CowTensor,
    launch::{AsKernelArg, DevicePtr, KernelArg, LaunchContext},
    tensor::TensorView,
};

/// `MapView` of `cuda/detection/map_view.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct MapView {
    data: DevicePtr,
    sample_stride: isize,
    /// The strides of the rows, the columns and the channels.
    inner_strides: [i32; 3],
    dtype: u32,
}

impl MapView {
    pub const ABSENT: Self = Self { data: DevicePtr::NULL, sample_stride: 0, inner_strides: [0; 3], dtype: 0 };
}

/// The input maps of an op. There can be more than an `ArgumentTracker` holds, so [`Maps::read_in`] tracks them.
pub(super) struct Maps<'a>(Vec<CowTensor<'a>>);

impl<'a> Maps<'a> {
    /// `maps` must have four axes and float dtypes. A map is copied only if an inner stride exceeds 32 bits.
    pub fn new(launcher: &LaunchContext, maps: &[TensorView<'a>]) -> Result<Self> {
        let borrow_or_copy = |&map: &TensorView<'a>| {
            let fits = |axis: usize| map.shape()[axis] <= 1 || i32::try_from(map.layout().strides()[axis]).is_ok();
            match (1..4).all(fits) {
                true => Ok(CowTensor::Borrowed(map)),
                false => map.copy_to(launcher.context()).map(CowTensor::Copied),
            }
        };
        maps.iter().map(borrow_or_copy).collect::<Result<_>>().map(Self)
    }

    pub fn get_view(&self, index: usize) -> MapView {
        let map = self.0[index].view();
        let strides = map.layout().strides();
        MapView {
            data: DevicePtr::untracked(map.as_ptr().cast()),
            sample_stride: strides[0],
            inner_strides: [1, 2, 3].map(|axis| strides[axis] as i32),
            dtype: map.dtype() as u32,
        }
    }

    /// Calls `launch`, which launches one kernel that reads the maps, and orders that with their other accesses.
    pub fn read_in(&self, launcher: &LaunchContext, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        let views: Vec<TensorView> = self.0.iter().map(CowTensor::view).collect();
        let arguments: Vec<KernelArg> = views.iter().map(AsKernelArg::as_kernel_arg).collect();
        launcher.enqueue_with_dependencies(&arguments, launch)
    }
}
