//! Reading and writing the pixels of host images that are channel slices of wider tensors.
//!
//! The other channels may belong to another view, so no reference may span more than one pixel.

use std::{marker::PhantomData, mem::MaybeUninit};

use crate::{
    base::{DType, Result},
    ops::{
        Activation,
        conv::cpu::fold_epilogue,
        conv2d::{Problem, get_pixel_pitch},
        cpu::{Accumulator, from_accumulator_uninit, to_accumulator},
    },
    tensor::{Access, TensorView, TensorViewMut},
};

/// Images with a pixel pitch, whose pixels are indexed in row-major order.
#[derive(Clone, Copy)]
pub(super) struct Pixels<'a> {
    data: *const u8,
    dtype: DType,
    /// The batch size, height, width and channel count.
    pub shape: [usize; 4],
    pub pitch: usize,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: the safe methods only read memory that is borrowed for `'a`.
unsafe impl Sync for Pixels<'_> {}

impl<'a> Pixels<'a> {
    pub fn new(images: TensorView<'a>, access: Access) -> Result<Self> {
        images.synchronize_for_host(access)?;
        let pitch = get_pixel_pitch(images).expect("the images of a problem have a pixel pitch");
        Ok(Self {
            data: images.as_ptr(),
            dtype: images.dtype(),
            shape: images.shape_array(),
            pitch,
            borrow: PhantomData,
        })
    }

    #[inline(always)]
    pub fn pixel_count(&self) -> usize {
        self.shape[0] * self.shape[1] * self.shape[2]
    }

    /// Returns the address of `len` channels of `pixel`. Panics if they are out of bounds.
    #[inline(always)]
    pub fn get_pointer(&self, pixel: usize, first_channel: usize, len: usize) -> *const u8 {
        assert!(pixel < self.pixel_count() && first_channel + len <= self.shape[3]);
        self.data.wrapping_add((pixel * self.pitch + first_channel) * self.dtype.size())
    }

    #[inline(always)]
    fn get_bytes(&self, pixel: usize, first_channel: usize, len: usize) -> &'a [u8] {
        // SAFETY: `get_pointer` has checked that the channels belong to the view, which is borrowed for `'a`.
        unsafe { std::slice::from_raw_parts(self.get_pointer(pixel, first_channel, len), len * self.dtype.size()) }
    }

    /// Returns all channels of `pixel`. Panics unless the images have the dtype of `A`.
    #[inline(always)]
    pub fn get_pixel<A: Accumulator>(&self, pixel: usize) -> &'a [A] {
        assert!(self.dtype == A::DTYPE);
        bytemuck::cast_slice(self.get_bytes(pixel, 0, self.shape[3]))
    }

    /// Returns the index of a pixel, or `None` if its coordinates are out of bounds.
    #[inline(always)]
    pub fn find_pixel(&self, sample: usize, [y, x]: [isize; 2]) -> Option<usize> {
        let ([_, height, width, _], y, x) = (self.shape, y as usize, x as usize);
        (y < height && x < width).then(|| (sample * height + y) * width + x)
    }
}

/// Applies the epilogue to accumulators, and stores them to the output.
pub(super) struct OutputWriter<'a, A> {
    output: Pixels<'a>,
    residual: Option<Pixels<'a>>,
    scales: Vec<A>,
    offsets: Vec<A>,
    activation: Activation,
}

impl<'a, A: Accumulator> OutputWriter<'a, A> {
    pub fn new(problem: &Problem<'a>, output: &'a mut TensorViewMut) -> Result<Self> {
        let [scales, offsets] = fold_epilogue(problem.vectors, problem.epsilon, problem.shape.c_out())?;
        let residual = problem.residual.map(|residual| Pixels::new(residual, Access::Read)).transpose()?;
        let output = Pixels::new(output.view(), Access::Write)?;
        Ok(Self { output, residual, scales, offsets, activation: problem.activation })
    }

    /// The batch size, height, width and channel count of the output.
    pub fn shape(&self) -> [usize; 4] {
        self.output.shape
    }

    /// Stores the channels of `pixel` from `first_channel`, and overwrites `values`.
    ///
    /// # Safety
    /// No other thread may write these channels of `pixel` concurrently.
    #[inline(always)]
    pub unsafe fn write(&self, pixel: usize, first_channel: usize, values: &mut [A]) {
        const CHUNK_LEN: usize = 64;
        let coefficients = self.scales[first_channel..].iter().zip(&self.offsets[first_channel..]);
        values.iter_mut().zip(coefficients).for_each(|(value, (&scale, &offset))| *value = *value * scale + offset);
        if let Some(residual) = &self.residual {
            for (chunk, channel) in values.chunks_mut(CHUNK_LEN).zip((first_channel..).step_by(CHUNK_LEN)) {
                let converted = &mut [A::zero(); CHUNK_LEN][..chunk.len()];
                to_accumulator(residual.dtype, residual.get_bytes(pixel, channel, chunk.len()), converted);
                chunk.iter_mut().zip(converted).for_each(|(value, addend)| *value += *addend);
            }
        }
        self.activation.apply(values);
        let (pointer, dtype) = (self.output.get_pointer(pixel, first_channel, values.len()), self.output.dtype);
        // SAFETY: `get_pointer` has checked that the channels belong to the output, which is borrowed exclusively for
        // `'a`. The caller guarantees that no other thread writes them.
        let bytes = unsafe {
            std::slice::from_raw_parts_mut(pointer.cast::<MaybeUninit<u8>>().cast_mut(), values.len() * dtype.size())
        };
        from_accumulator_uninit(dtype, values, bytes);
    }
}
