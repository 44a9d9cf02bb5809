//! Host allocation failures and uninitialized outputs, for every CPU op.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    assert_matches,
    cell::Cell,
};

use half::f16;
use sparsevox::{
    Allocation, BackwardMap, Context, CpuContext, DType, Device, Error, Geometry, KernelMap, Parts, Result, Sites,
    Tensor, TensorView, indice_pairs,
    ops::{self, Epilogue, Normalization, Reduce},
    points::{self, Features, Grid, Options},
    tensor::bytes_for,
};

trials! {
    cpu_only: large_allocation_failures_return_out_of_memory, results_do_not_depend_on_initial_memory,
        allocator_errors_keep_their_cause;
}

/// Smaller allocations never fail. A buffer with four bytes for each row of the inputs below is larger.
const LARGE_BYTES: usize = 16 << 10;

thread_local! {
    /// The number of large allocations of this thread that succeed before one fails.
    static FAILURE_COUNTDOWN: Cell<Option<usize>> = const { Cell::new(None) };
}

struct FailingAllocator;

#[global_allocator]
static ALLOCATOR: FailingAllocator = FailingAllocator;

fn should_fail(bytes: usize) -> bool {
    bytes >= LARGE_BYTES && FAILURE_COUNTDOWN.replace(FAILURE_COUNTDOWN.get().and_then(|n| n.checked_sub(1))) == Some(0)
}

// SAFETY: each method returns null or forwards its arguments, and so its precondition, to `System`.
unsafe impl GlobalAlloc for FailingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller guarantees that `layout` has a nonzero size.
        if should_fail(layout.size()) { std::ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller guarantees that `layout` has a nonzero size.
        if should_fail(layout.size()) { std::ptr::null_mut() } else { unsafe { System.alloc_zeroed(layout) } }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the caller guarantees that `pointer` was allocated by `System` with `layout`, and that
        // `bytes` is a valid nonzero size.
        if should_fail(bytes) { std::ptr::null_mut() } else { unsafe { System.realloc(pointer, layout, bytes) } }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller guarantees that `pointer` was allocated by `System` with `layout`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// A context that calls no worker, so that tasks run on the calling thread. Each byte of its memory starts as `.0`.
struct PrefilledContext(u8);

impl CpuContext for PrefilledContext {
    fn threads(&self) -> usize {
        2
    }

    fn run(&self, _: usize, _: &(dyn Fn() + Sync)) {}

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        let (bytes, mut block) = (bytes_for(dtype, shape)?, Vec::<u128>::new());
        block.try_reserve(bytes.div_ceil(16)).map_err(|_| Error::OutOfMemory { bytes, device: Device::Cpu })?;
        block.resize(bytes.div_ceil(16), u128::from_ne_bytes([self.0; 16]));
        // SAFETY: the vector holds at least `bytes` bytes, and the allocation alone owns it.
        Ok(unsafe { Allocation::new(block.as_mut_ptr().cast(), bytes, Device::Cpu, block) })
    }
}

type Op<'a> = &'a dyn Fn(Context) -> Result<Vec<Tensor>>;

fn make_f16_tensor(shape: &[usize]) -> Result<Tensor> {
    let values = (0..shape.iter().product()).map(|index: usize| f16::from_f32((index % 13) as f32 / 8.0));
    Tensor::from_vec(values.collect(), shape)
}

/// Calls `check` with the name of each CPU op and a closure that runs it, on inputs with many rows or many channels.
fn for_each_op(check: impl Fn(&str, Op) -> Result<()>) -> Result<()> {
    const ROW_COUNT: usize = 5000;
    const SHAPE: [usize; 2] = [1 << 12; 2];
    let cpu = Context::CPU;
    // Half of the rows are duplicates, so the backward map has overflow rows.
    let coords = (0..ROW_COUNT as i32).flat_map(|row| [0, row % 2500 / 50 * 80, row % 50]).collect();
    let coords = Tensor::from_vec(coords, &[ROW_COUNT, 3])?;
    let sites = Sites::new(cpu, coords.view()?, 1, &SHAPE)?;
    let distinct = Sites::union(cpu, &[&sites])?;
    let (submanifold, strided) = (Geometry::submanifold(&[3, 3])?, Geometry::strided(&[3, 3], &[1, 1], &[1, 1])?);
    let map = KernelMap::new(cpu, &sites, &sites, &submanifold)?;
    let backward = BackwardMap::new(cpu, &map)?;
    let get_tensors = |parts: Parts| parts.tensors;
    check("sites", &|context| Ok(get_tensors(Sites::new(context, coords.view()?, 1, &SHAPE)?.to_parts())))?;
    check("convolved", &|context| Ok(get_tensors(sites.convolved(context, &strided)?.to_parts())))?;
    for sites in [&sites, &distinct] {
        check("map", &|context| Ok(get_tensors(KernelMap::new(context, sites, sites, &submanifold)?.to_parts())))?;
    }
    check("backward", &|context| Ok(get_tensors(BackwardMap::new(context, &map)?.to_parts())))?;
    check("pairs", &|context| {
        indice_pairs(context, &sites, &sites, &submanifold).map(|pair| <[_; 2]>::from(pair).into())
    })?;

    let (x, weight, mask) = (make_f16_tensor(&[ROW_COUNT, 11])?, make_f16_tensor(&[11, 9, 11])?, vec![true; ROW_COUNT]);
    let (x, weight, mask) = (x.erased(), weight.erased(), TensorView::new(&mask, &[ROW_COUNT])?);
    let epilogue = Epilogue { residual: Some(x), ..Epilogue::default() };
    for groups in [1, 11] {
        let weight = weight.slice(2, 0..11 / groups)?;
        check("conv", &|context| Ok(vec![ops::grouped_conv(context, x, weight, &map, groups, &epilogue)?]))?;
        check("weight gradient", &|context| {
            Ok(vec![ops::grouped_conv_weight_gradient(context, x, x, &backward, groups, DType::F16)?])
        })?;
    }
    check("input gradient", &|context| Ok(vec![ops::conv_input_gradient(context, x, weight, &backward)?]))?;
    check("pool", &|context| Ok(vec![ops::pool(context, x, &map, Reduce::Max)?]))?;
    check("pool gradient", &|context| Ok(vec![ops::pool_gradient(context, x, x, x, &map, &backward, Reduce::Max)?]))?;
    check("prune", &|context| Ok(vec![ops::prune(context, (x, &sites), mask)?.0]))?;

    for [row_count, width] in [[ROW_COUNT, 11], [3, 9001]] {
        let (x, index) = (make_f16_tensor(&[row_count, width])?, Vec::from_iter(0..row_count as i32));
        let (x, index) = (x.erased(), TensorView::new(&index, &[row_count])?);
        check("gather", &|context| Ok(vec![ops::gather(context, x, index)?]))?;
        check("scatter", &|context| Ok(vec![ops::scatter(context, x, index, row_count, Reduce::Mean)?]))?;
        check("scatter gradient", &|context| Ok(vec![ops::scatter_gradient(context, x, x, index, x, Reduce::Max)?]))?;
        check("sum rows", &|context| Ok(vec![ops::sum_rows(context, x)?]))?;
        check("batch norm", &|context| {
            let (output, saved) = ops::batch_norm(context, x, &Normalization::default(), None)?;
            let gradients = ops::batch_norm_gradient(context, x, x, saved.erased(), true, DType::F16)?;
            Ok([output, saved].into_iter().chain(gradients).collect())
        })?;
        check("dense", &|context| {
            let coords = ops::occupied(context, x.reshape(&[1, row_count, width])?)?;
            let sites = Sites::new(context, coords.view()?, 1, &[row_count])?;
            let dense = ops::to_dense(context, x, &sites, false)?;
            Ok(vec![ops::sample_dense(context, dense.erased(), &sites)?, dense, coords])
        })?;
    }

    let cloud =
        Tensor::from_vec((0..3 * ROW_COUNT).map(|index| (index * 7919 % 1009) as f32).collect(), &[ROW_COUNT, 3])?;
    let (cloud, grid) = (cloud.erased(), Grid::new(&[1.0; 2], &[0.0, 0.0, 900.0, 900.0])?);
    let get_tensors = |voxels: points::Voxels| vec![voxels.features, voxels.coords, voxels.counts, voxels.point_voxels];
    for features in [Features::Mean, Features::ZeroPadded, Features::MeanPadded] {
        let options = Options { max_points: Some(8), max_voxels: Some(700), features, batch_index: Some(1) };
        check("voxelize", &|context| points::voxelize(context, cloud, &grid, &options).map(get_tensors))?;
    }
    check("dynamic", &|context| points::voxelize_dynamic(context, cloud, &grid, Reduce::Max, None).map(get_tensors))
}

/// Fails each large allocation of each op in turn. An infallible one would abort the process.
fn large_allocation_failures_return_out_of_memory() -> Result<()> {
    let failure_count = Cell::new(0);
    for_each_op(|name, op| {
        for success_count in 0.. {
            FAILURE_COUNTDOWN.set(Some(success_count));
            let result = op(Context::Cpu(&PrefilledContext(0)));
            if FAILURE_COUNTDOWN.take().is_some() {
                return result.map(drop);
            }
            assert_matches!(result, Err(Error::OutOfMemory { device: Device::Cpu, .. }), "{name}");
            failure_count.update(|count| count + 1);
        }
        Ok(())
    })?;
    assert!(failure_count.get() > 100, "only {} allocations failed", failure_count.get());
    Ok(())
}

fn results_do_not_depend_on_initial_memory() -> Result<()> {
    let get_bytes = |tensor: &Tensor| {
        assert!(tensor.layout().is_contiguous());
        let len = tensor.layout().len() * tensor.dtype().size();
        // SAFETY: the tensor is contiguous host memory, and `PrefilledContext` has initialized it.
        unsafe { std::slice::from_raw_parts(tensor.as_ptr(), len) }.to_vec()
    };
    for_each_op(|name, op| {
        let (zeroed, filled) = (op(Context::Cpu(&PrefilledContext(0)))?, op(Context::Cpu(&PrefilledContext(0x7b)))?);
        assert!(zeroed.iter().map(get_bytes).eq(filled.iter().map(get_bytes)), "{name} left memory unwritten");
        Ok(())
    })
}

fn allocator_errors_keep_their_cause() -> Result<()> {
    struct DisconnectedContext;

    impl CpuContext for DisconnectedContext {
        fn threads(&self) -> usize {
            1
        }

        fn run(&self, _: usize, _: &(dyn Fn() + Sync)) {}

        fn allocate(&self, _: DType, _: &[usize]) -> Result<Allocation> {
            Err(Error::Framework("disconnected".into()))
        }
    }

    for_each_op(|name, op| {
        assert_eq!(op(Context::Cpu(&DisconnectedContext)).unwrap_err().to_string(), "disconnected", "{name}");
        Ok(())
    })
}
