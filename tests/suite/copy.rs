//! Copies and clears between random layouts, against ndarray.

use std::{fmt::Debug, ops::Range};

use fastrand::Rng;
use ndarray::{ArrayD, ArrayViewMutD, Axis};
use sparsevox::{
    Allocator, Context, DType, Element, Host, Layout, Result, Tensor, TensorView, TensorViewMut,
    gpu::{OwnedGpu, Pinned},
    tensor::{clear, copy},
};

use crate::support::{
    assertions::assert_error_contains,
    tensors::{download, make_arange},
};

trials! {
    cpu_only: host_copies_match_ndarray, broadcast_source_is_copied;
    gpu_only: copies_in_every_direction_match_ndarray, offsets_may_exceed_32_bits;
    cpu_and_gpu: large_copies_match_ndarray, clear_writes_only_the_view, mismatched_dtype_or_shape_is_rejected;
}

trait TestElement: Element + Default + PartialEq + Debug + bytemuck::Pod {}
impl<T: Element + Default + PartialEq + Debug + bytemuck::Pod> TestElement for T {}

/// A permuted, sliced and flipped view of a larger contiguous tensor.
#[derive(Debug)]
struct ViewSpec {
    base_shape: Vec<usize>,
    axes: Vec<usize>,
    ranges: Vec<Range<usize>>,
    flipped: Vec<usize>,
}

impl ViewSpec {
    /// `axes[i]` is the position of axis `i` in memory order. `margins[i]` elements of padding precede and follow it.
    fn new(shape: &[usize], axes: &[usize], margins: &[usize], flipped: &[usize]) -> Self {
        let mut base_shape = vec![0; shape.len()];
        (0..shape.len()).for_each(|i| base_shape[axes[i]] = shape[i] + 2 * margins[i]);
        let ranges = shape.iter().zip(margins).map(|(size, &margin)| margin..margin + size).collect();
        Self { base_shape, axes: axes.into(), ranges, flipped: flipped.into() }
    }

    fn random(rng: &mut Rng, shape: &[usize]) -> Self {
        let mut axes: Vec<usize> = (0..shape.len()).collect();
        let shuffled = rng.usize(..=shape.len());
        rng.shuffle(&mut axes[..shuffled]);
        let margins: Vec<usize> = shape.iter().map(|_| rng.usize(..6).saturating_sub(3)).collect();
        let flipped: Vec<usize> = (0..shape.len()).filter(|_| rng.usize(..6) == 0).collect();
        Self::new(shape, &axes, &margins, &flipped)
    }

    fn view_tensor<'a>(&self, base: &'a mut Tensor) -> Result<TensorViewMut<'a>> {
        let mut view = base.erased_mut()?.permute(&self.axes)?;
        for (axis, range) in self.ranges.iter().enumerate() {
            view = view.slice(axis, range.clone())?;
        }
        self.flipped.iter().try_fold(view, |view, &axis| view.flip(axis))
    }

    fn view_array<'a, T>(&self, base: &'a mut ArrayD<T>) -> ArrayViewMutD<'a, T> {
        let mut view = base.view_mut().permuted_axes(&self.axes[..]);
        view.slice_each_axis_inplace(|axis| self.ranges[axis.axis.0].clone().into());
        self.flipped.iter().for_each(|&axis| view.invert_axis(Axis(axis)));
        view
    }

    /// Returns the same random elements as an ndarray and as a tensor from `allocator`.
    fn make_buffers<T: TestElement>(
        &self,
        rng: &mut Rng,
        context: Context,
        allocator: &dyn Allocator,
    ) -> Result<(ArrayD<T>, Tensor)> {
        let mut array = ArrayD::<T>::default(&self.base_shape[..]);
        rng.fill(bytemuck::cast_slice_mut(array.as_slice_mut().unwrap()));
        let mut tensor = Tensor::zeros(allocator, T::DTYPE, &self.base_shape)?;
        copy(context, array.view().try_into()?, tensor.view_mut::<T>()?)?;
        Ok((array, tensor))
    }
}

/// Returns a shape that is usually small, and sometimes has two axes long enough for the tiled transpose.
fn make_random_shape(rng: &mut Rng) -> Vec<usize> {
    let mut shape: Vec<usize> = match rng.usize(..8) {
        0 => (0..8).map(|_| rng.usize(1..3)).collect(),
        1 => vec![rng.usize(1..5), 128 * rng.usize(1..6)],
        2 | 3 => [rng.usize(14..140), rng.usize(14..140), rng.usize(1..4)][..rng.usize(2..4)].into(),
        _ => (0..rng.usize(..5)).map(|_| [1, 2, 3, 4, 5, 8, 16][rng.usize(..7)] * rng.usize(..30).min(1)).collect(),
    };
    if shape.len() == 3 {
        rng.shuffle(&mut shape);
    }
    shape
}

/// Compares the complete buffers, to detect writes outside the target view.
fn check_copy<T: TestElement>(
    rng: &mut Rng,
    context: Context,
    allocators: [&dyn Allocator; 2],
    [source_spec, target_spec]: &[ViewSpec; 2],
) -> Result<()> {
    let (mut source_array, mut source) = source_spec.make_buffers::<T>(rng, context, allocators[0])?;
    let (mut expected, mut target) = target_spec.make_buffers::<T>(rng, context, allocators[1])?;
    target_spec.view_array(&mut expected).assign(&source_spec.view_array(&mut source_array));
    copy(context, source_spec.view_tensor(&mut source)?.view(), target_spec.view_tensor(&mut target)?)?;
    let is_equal = download::<T>(context, target.erased())? == expected.as_slice().unwrap();
    assert!(is_equal, "{source_spec:?} of {source} to {target_spec:?} of {target}");
    Ok(())
}

fn check_random_copies(context: Context, allocators: [&dyn Allocator; 2], seed: u64, case_count: usize) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    for case in 0..case_count {
        let shape = make_random_shape(rng);
        let specs = [ViewSpec::random(rng, &shape), ViewSpec::random(rng, &shape)];
        [check_copy::<u8>, check_copy::<i16>, check_copy::<i32>, check_copy::<i64>][case % 4](
            rng, context, allocators, &specs,
        )?;
    }
    Ok(())
}

fn host_copies_match_ndarray() -> Result<()> {
    check_random_copies(Context::CPU, [&Host, &Host], 1, 2000)
}

fn copies_in_every_direction_match_ndarray(gpu: &OwnedGpu) -> Result<()> {
    let context = Context::from(gpu);
    let allocators: [&dyn Allocator; 3] = [&Host, &Pinned::new(0)?, &context];
    for (seed, pair) in allocators.into_iter().flat_map(|source| allocators.map(|target| [source, target])).enumerate()
    {
        check_random_copies(context, pair, seed as u64, 40)?;
        // These rows are long enough for a 2D memcpy.
        let rows = [ViewSpec::new(&[5, 300], &[0, 1], &[1, 3], &[]), ViewSpec::new(&[5, 300], &[0, 1], &[0, 8], &[])];
        check_copy::<i32>(&mut Rng::with_seed(0), context, pair, &rows)?;
    }
    check_random_copies(context, [&context, &context], 9, 400)
}

/// The shapes require several tasks on the CPU, and many blocks on the GPU.
fn large_copies_match_ndarray(context: Context) -> Result<()> {
    let rng = &mut Rng::with_seed(2);
    let make_contiguous = |shape: &[usize]| ViewSpec::new(shape, &[0, 1, 2], &[0; 3], &[]);
    for (shape, axes, margins) in [
        ([3, 300, 401], [0, 1, 2], [0, 0, 0]),
        ([3, 300, 401], [0, 2, 1], [0, 1, 0]),
        ([301, 3, 400], [2, 1, 0], [0, 0, 0]),
        ([1, 3, 100_001], [0, 2, 1], [0, 0, 0]),
        ([200, 201, 12], [1, 0, 2], [0, 0, 4]),
    ] {
        let make_strided = || ViewSpec::new(&shape, &axes, &margins, &[]);
        check_copy::<i32>(rng, context, [&context, &context], &[make_strided(), make_contiguous(&shape)])?;
        check_copy::<i16>(rng, context, [&context, &context], &[make_contiguous(&shape), make_strided()])?;
    }
    Ok(())
}

fn offsets_may_exceed_32_bits(gpu: &OwnedGpu) -> Result<()> {
    let context = Context::from(gpu);
    let mut base = Tensor::zeros(&context, DType::U8, &[3, (1 << 30) + 1])?;
    copy(context, TensorView::new(&[1u8, 2, 3], &[3, 1])?, base.view_mut()?.slice(1, 5..6)?)?;
    assert_eq!(download::<u8>(context, base.erased().slice(0, 2..3)?.slice(1, 4..7)?)?, [0, 3, 0]);
    assert_eq!(download::<u8>(context, base.erased().slice(1, 5..6)?.flip(0)?)?, [3, 2, 1]);
    Ok(())
}

fn broadcast_source_is_copied() -> Result<()> {
    for (strides, expected) in
        [([0, 1], [1, 2, 3, 1, 2, 3]), ([1, 0], [1, 1, 1, 2, 2, 2]), ([1, 1], [1, 2, 3, 2, 3, 4])]
    {
        let source = TensorView::with_layout(&[1, 2, 3, 4], Layout::strided(&[2, 3], &strides)?, 0)?;
        assert_eq!(source.copy_to(Context::CPU)?.as_slice::<i32>()?, expected);
    }
    Ok(())
}

fn clear_writes_only_the_view(context: Context) -> Result<()> {
    let rng = &mut Rng::with_seed(3);
    for case in 0..120 {
        let shape = make_random_shape(rng);
        let spec = ViewSpec::random(rng, &shape);
        let allocator: &dyn Allocator = if case % 3 == 0 { &Host } else { &context };
        let (mut expected, mut tensor) = spec.make_buffers::<i16>(rng, context, allocator)?;
        spec.view_array(&mut expected).fill(0);
        clear(context, spec.view_tensor(&mut tensor)?)?;
        assert!(download::<i16>(context, tensor.erased())? == expected.as_slice().unwrap(), "{spec:?} of {tensor}");
    }
    Ok(())
}

fn mismatched_dtype_or_shape_is_rejected(context: Context) -> Result<()> {
    let source = make_arange(&[2, 3])?;
    let copy_into = |dtype, shape| copy(context, source.erased(), Tensor::zeros(&context, dtype, shape)?.erased_mut()?);
    assert_error_contains(copy_into(DType::F32, &[2, 3]), &["target: expected dtype int32, got float32"]);
    assert_error_contains(copy_into(DType::I32, &[3, 2]), &["target: expected shape [2, 3], got [3, 2]"]);
    copy_into(DType::I32, &[2, 3])
}
