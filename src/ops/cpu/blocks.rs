//! Reading and writing rectangular blocks of strided host matrices in their register type.

use std::{marker::PhantomData, mem::MaybeUninit, ops::Range};

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::{from_accumulator_uninit, to_accumulator};
use crate::{
    base::{
        DType, Result,
        host_memory::{as_uninit, init_with},
    },
    cpu::simd::dispatch,
    tensor::{Access, TensorView, TensorViewMut},
};

/// Evaluates `$body` with `$type` as the register type of `$dtype`, which is the type that its values are computed in:
/// f32 for the 16-bit floats, an i32 of 0 or 1 for bool, and otherwise the dtype itself.
macro_rules! dispatch_register {
    ($dtype:expr, |$type:ident| $body:expr) => {
        match $dtype {
            $crate::base::DType::F64 => {
                type $type = f64;
                $body
            }
            $crate::base::DType::I64 => {
                type $type = i64;
                $body
            }
            $crate::base::DType::I32 | $crate::base::DType::Bool => {
                type $type = i32;
                $body
            }
            _ => {
                type $type = f32;
                $body
            }
        }
    };
}
pub(in crate::ops) use dispatch_register;

/// Calls a function whose one type parameter is the unsigned integer of the size of a dtype.
macro_rules! dispatch_element_size {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype.size() {
            1 => Self::$function::<u8>($($argument),*),
            2 => Self::$function::<u16>($($argument),*),
            4 => Self::$function::<u32>($($argument),*),
            _ => Self::$function::<u64>($($argument),*),
        }
    };
}

/// Returns the size in bytes of the register type of `dtype`.
pub(in crate::ops) fn get_register_size(dtype: DType) -> usize {
    dtype.size().max(4)
}

/// A non-empty rectangle of a matrix. A buffer holds its elements in row-major order.
#[derive(Clone)]
pub(in crate::ops) struct Block {
    pub rows: Range<usize>,
    pub channels: Range<usize>,
}

impl Block {
    pub fn element_count(&self) -> usize {
        self.rows.len() * self.channels.len()
    }
}

/// The addresses of the elements of a host matrix.
#[derive(Clone, Copy)]
struct StridedMatrix {
    data: *mut u8,
    dtype: DType,
    shape: [usize; 2],
    strides: [isize; 2],
}

// SAFETY: it is only an address. `BlockReader` and `BlockWriter` borrow the memory, and justify each access.
unsafe impl Sync for StridedMatrix {}

impl StridedMatrix {
    fn new(view: TensorView, access: Access) -> Result<Self> {
        view.synchronize_for_host(access)?;
        let strides = [0, 1].map(|axis| view.layout().strides()[axis]);
        Ok(Self { data: view.as_ptr().cast_mut(), dtype: view.dtype(), shape: view.shape_array(), strides })
    }

    /// Returns the address of an element, which is valid if the indices are in bounds.
    #[inline(always)]
    fn get_pointer(&self, row: usize, channel: usize, element_size: usize) -> *mut u8 {
        let offset = row as isize * self.strides[0] + channel as isize * self.strides[1];
        self.data.wrapping_offset(offset * element_size as isize)
    }

    fn assert_contains(&self, Block { rows, channels }: &Block) {
        assert!(!rows.is_empty() && !channels.is_empty() && rows.end <= self.shape[0] && channels.end <= self.shape[1]);
    }

    /// Returns the bytes of `block` if its elements are consecutive in memory.
    fn get_packed_bytes(&self, block: &Block) -> Option<*mut [u8]> {
        self.assert_contains(block);
        let (Block { rows, channels }, size) = (block, self.dtype.size());
        let is_packed = (channels.len() == 1 || self.strides[1] == 1)
            && (rows.len() == 1 || self.strides[0] == channels.len() as isize);
        let start = self.get_pointer(rows.start, channels.start, size);
        is_packed.then(|| std::ptr::slice_from_raw_parts_mut(start, block.element_count() * size))
    }
}

/// The shortest row that is copied by `memcpy`, in elements.
const MIN_MEMCPY_LEN: usize = 4;

/// Reads blocks of a host matrix.
pub(in crate::ops) struct BlockReader<'a> {
    matrix: StridedMatrix,
    channel_indices: Option<&'a [i32]>,
}

impl<'a> BlockReader<'a> {
    /// Each axis of `view` that has size 1 is broadcast. With `channel_indices`, channel `c` of a block is channel
    /// `channel_indices[c]` of `view`, clamped to the valid range.
    pub fn new(view: TensorView<'a>, channel_indices: Option<&'a [i32]>) -> Result<Self> {
        let mut matrix = StridedMatrix::new(view, Access::Read)?;
        for axis in (0..2).filter(|&axis| view.shape()[axis] == 1) {
            (matrix.shape[axis], matrix.strides[axis]) = (isize::MAX as usize, 0);
        }
        Ok(Self { matrix, channel_indices })
    }

    fn get_packed_bytes(&self, block: &Block) -> Option<&'a [u8]> {
        let bytes = self.channel_indices.is_none().then(|| self.matrix.get_packed_bytes(block))??;
        // SAFETY: the bytes are elements of a view that is borrowed for `'a`, and that no stream is writing.
        Some(unsafe { &*bytes })
    }

    /// Returns the bytes of `block` if they are packed and already have the register type.
    pub fn borrow_block(&self, block: &Block) -> Option<&'a [u8]> {
        self.get_packed_bytes(block).filter(|_| self.matrix.dtype.size() >= 4)
    }

    /// Converts `block` to the register type. `staging` must have an element for each element of the block.
    pub fn read_block(&self, block: &Block, destination: &mut [u8], staging: &mut [u64]) {
        let dtype = self.matrix.dtype;
        let source = match self.get_packed_bytes(block) {
            Some(bytes) => bytes,
            None if dtype.size() >= 4 => return dispatch_element_size!(dtype, gather_block(self, block, destination)),
            None => {
                let staging = &mut cast_slice_mut(staging)[..block.element_count() * dtype.size()];
                dispatch_element_size!(dtype, gather_block(self, block, staging));
                staging
            }
        };
        dispatch!(match dtype {
            DType::F16 | DType::BF16 => to_accumulator::<f32>(dtype, source, cast_slice_mut(destination)),
            DType::Bool => {
                let pairs = cast_slice_mut::<u8, i32>(destination).iter_mut().zip(source);
                pairs.for_each(|(destination, &source)| *destination = i32::from(source != 0));
            }
            _ => destination.copy_from_slice(source),
        })
    }

    /// `T` must have the size of an element.
    fn gather_block<T: Pod>(&self, block: &Block, destination: &mut [u8]) {
        let (matrix, channels) = (self.matrix, &block.channels);
        let indices = self.channel_indices.map(|indices| &indices[channels.clone()]);
        matrix.assert_contains(&Block { channels: indices.map_or(channels.clone(), |_| 0..1), ..block.clone() });
        let destination_rows = cast_slice_mut::<u8, T>(destination).chunks_exact_mut(channels.len());
        dispatch!(for (row, values) in block.rows.clone().zip(destination_rows) {
            let get_pointer = |channel| matrix.get_pointer(row, channel, size_of::<T>()).cast::<T>();
            // SAFETY: the row and the channels are in bounds by the assertion above, and an index is clamped. The view
            // is borrowed, aligned for its dtype, and not written by any stream.
            unsafe {
                match (indices, matrix.strides[1]) {
                    (Some(indices), _) => values.iter_mut().zip(indices).for_each(|(value, &index)| {
                        *value = *get_pointer((index.max(0) as usize).min(matrix.shape[1] - 1));
                    }),
                    (None, 0) => values.fill(*get_pointer(0)),
                    (None, 1) if values.len() >= MIN_MEMCPY_LEN => {
                        get_pointer(channels.start).copy_to_nonoverlapping(values.as_mut_ptr(), values.len());
                    }
                    _ => values.iter_mut().zip(channels.clone()).for_each(|(value, c)| *value = *get_pointer(c)),
                }
            }
        })
    }
}

/// Converts `values` from the register type to `dtype`, and initializes all of `destination`.
pub(in crate::ops) fn from_register_uninit(dtype: DType, values: &[u8], destination: &mut [MaybeUninit<u8>]) {
    dispatch!(match dtype {
        DType::F16 | DType::BF16 => from_accumulator_uninit::<f32>(dtype, cast_slice(values), destination),
        DType::Bool => {
            let values = &cast_slice::<u8, i32>(values)[..destination.len()];
            init_with(destination, |index| u8::from(values[index] != 0));
        }
        _ => _ = destination.write_copy_of_slice(values),
    })
}

/// Writes blocks of a host matrix, which may be uninitialized, from several threads.
pub(in crate::ops) struct BlockWriter<'a> {
    matrix: StridedMatrix,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> BlockWriter<'a> {
    pub fn new(view: TensorViewMut<'a>) -> Result<Self> {
        Ok(Self { matrix: StridedMatrix::new(view.view(), Access::Write)?, borrow: PhantomData })
    }

    /// Converts `values` from the register type and writes them to `block`. `staging` must have an element for each
    /// element of the block.
    ///
    /// # Safety
    /// No other thread may write an element of `block` concurrently.
    pub unsafe fn write_block(&self, block: &Block, values: &[u8], staging: &mut [u64]) {
        let dtype = self.matrix.dtype;
        if let Some(bytes) = self.matrix.get_packed_bytes(block) {
            // SAFETY: the view is borrowed exclusively, and the caller guarantees that this thread alone writes
            // `block`.
            return from_register_uninit(dtype, values, unsafe { &mut *(bytes as *mut [MaybeUninit<u8>]) });
        }
        let mut source = values;
        if dtype.size() < 4 {
            let staging = &mut cast_slice_mut(staging)[..block.element_count() * dtype.size()];
            // SAFETY: `from_register_uninit` writes only initialized values.
            from_register_uninit(dtype, values, unsafe { as_uninit(staging) });
            source = staging;
        }
        // SAFETY: `get_packed_bytes` has asserted that `block` is in bounds, and the caller guarantees the rest.
        unsafe { dispatch_element_size!(dtype, scatter_block(self, block, source)) }
    }

    /// # Safety
    /// `T` must have the size of an element, `block` must be in bounds, and no other thread may write it concurrently.
    unsafe fn scatter_block<T: Pod>(&self, Block { rows, channels }: &Block, source: &[u8]) {
        for (row, values) in rows.clone().zip(cast_slice::<u8, T>(source).chunks_exact(channels.len())) {
            let get_pointer = |channel| self.matrix.get_pointer(row, channel, size_of::<T>()).cast::<T>();
            // SAFETY: the view is borrowed exclusively and aligned for its dtype, and the caller guarantees the rest.
            unsafe {
                if self.matrix.strides[1] == 1 && values.len() >= MIN_MEMCPY_LEN {
                    get_pointer(channels.start).copy_from_nonoverlapping(values.as_ptr(), values.len());
                } else {
                    channels.clone().zip(values).for_each(|(channel, &value)| get_pointer(channel).write(value));
                }
            }
        }
    }
}
