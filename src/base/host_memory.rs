//! Host memory helpers: vectors whose allocation can fail, and slices that are not initialized yet.

use std::mem::MaybeUninit;

use bytemuck::Pod;

use super::{Device, Error, Result};

/// Ensures that `vector` can grow to `len` elements without allocating.
#[inline]
pub(crate) fn reserve_total<T>(vector: &mut Vec<T>, len: usize) -> Result<()> {
    let out_of_memory = |_| Error::OutOfMemory { bytes: len.saturating_mul(size_of::<T>()), device: Device::Cpu };
    vector.try_reserve(len.saturating_sub(vector.len())).map_err(out_of_memory)
}

/// `Vec::resize`, with [`Error::OutOfMemory`] instead of an abort.
#[inline]
pub(crate) fn try_resize<T: Clone>(vector: &mut Vec<T>, len: usize, value: T) -> Result<()> {
    reserve_total(vector, len).map(|()| vector.resize(len, value))
}

/// `Vec::push`, with [`Error::OutOfMemory`] instead of an abort.
#[inline]
pub(crate) fn try_push<T>(vector: &mut Vec<T>, value: T) -> Result<()> {
    reserve_total(vector, vector.len() + 1).map(|()| vector.push(value))
}

/// `vec![value; len]`, with [`Error::OutOfMemory`] instead of an abort.
pub(crate) fn try_filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    try_collect(std::iter::repeat_n(value, len))
}

/// `slice::repeat`, with [`Error::OutOfMemory`] instead of an abort.
pub(crate) fn try_repeat<T: Copy>(values: &[T], count: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    reserve_total(&mut vector, values.len().saturating_mul(count))?;
    (0..count).for_each(|_| vector.extend_from_slice(values));
    Ok(vector)
}

/// `Iterator::collect`, with [`Error::OutOfMemory`] instead of an abort. It allocates once, for the upper bound of
/// the size hint, which `values` must have.
pub(crate) fn try_collect<T>(values: impl Iterator<Item = T>) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    reserve_total(&mut vector, values.size_hint().1.expect("the iterator has an upper bound"))?;
    vector.extend(values);
    Ok(vector)
}

/// Initializes every element of `output` to `value`.
#[inline(always)]
pub(crate) fn init_filled<T: Copy>(output: &mut [MaybeUninit<T>], value: T) -> &mut [T] {
    output.fill(MaybeUninit::new(value));
    // SAFETY: `fill` has initialized every element.
    unsafe { output.assume_init_mut() }
}

/// Initializes each element of `output` to `value_at(index)`.
#[inline(always)]
pub(crate) fn init_with<T>(output: &mut [MaybeUninit<T>], mut value_at: impl FnMut(usize) -> T) -> &mut [T] {
    #[expect(clippy::needless_range_loop, reason = "a range lets the compiler remove the bounds checks of `value_at`")]
    for index in 0..output.len() {
        output[index].write(value_at(index));
    }
    // SAFETY: the loop has initialized every element.
    unsafe { output.assume_init_mut() }
}

/// Passes initialized elements to code that takes an uninitialized output.
///
/// # Safety
/// The caller must not write an uninitialized value through the result.
#[inline(always)]
pub(crate) unsafe fn as_uninit<T: Copy>(values: &mut [T]) -> &mut [MaybeUninit<T>] {
    // SAFETY: `MaybeUninit<T>` has the layout of `T`, and by the precondition `values` stays initialized.
    unsafe { &mut *(std::ptr::from_mut(values) as *mut [MaybeUninit<T>]) }
}

/// `bytemuck::cast_slice_mut` for uninitialized elements. Panics if the alignment or size is invalid for `B`.
#[inline(always)]
pub(crate) fn cast_uninit<A: Pod, B: Pod>(output: &mut [MaybeUninit<A>]) -> &mut [MaybeUninit<B>] {
    let (bytes, start) = (size_of_val(output), output.as_mut_ptr().cast::<MaybeUninit<B>>());
    assert!(
        start.is_aligned() && bytes.is_multiple_of(size_of::<B>()),
        "cannot cast {bytes} bytes at {start:p} to the target type"
    );
    // SAFETY: the result covers the same bytes, is aligned by the assertion, and `MaybeUninit` accepts any contents.
    unsafe { std::slice::from_raw_parts_mut(start, bytes / size_of::<B>()) }
}
