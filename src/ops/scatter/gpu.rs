//! Reducing rows by an index on the GPU. If each target has few source rows, they are inserted into buckets and reduced
//! in ascending order. Otherwise they are sorted by target, and each segment is reduced as a tree of fixed shape.

use crate::{
    base::{DType, Result},
    launch::{
        ArgumentTracker, DevicePtr, FastDivmod, KernelSpec, LaunchContext, define_kernel, define_parameters,
        sort_by_key,
    },
    ops::{
        Reduce,
        gather::{
            IndexValidation,
            index_check::{IndexCheck, write_sort_keys},
        },
        gpu::make_vectorized_spec,
    },
    runtime::constants::{BUCKET_INLINE_CAPACITY, BUCKET_ROWS_PER_THREAD, TREE_ARITY_BITS},
    tensor::{Tensor, TensorView, TensorViewMut},
};

const MAX_BUCKET_CAPACITY: usize = 48;

define_kernel! {
    path = "scatter/bucket_insert.cu";
    test_constants = "INDEX_BYTES=8";
    struct BucketInsertParams {
        indices: DevicePtr,
        source_row_count: usize,
        headers: DevicePtr<u32>,
        overflow_entries: DevicePtr<u32>,
        target_row_count: usize,
        capacity: usize,
        readback: DevicePtr<u32>,
    }
    /// # Safety
    /// `indices` must have `source_row_count` elements, `headers` must have `target_row_count + 1` zeroed headers,
    /// `overflow_entries` must have `capacity - BUCKET_INLINE_CAPACITY` per target row, and `readback` must have two.
    unsafe fn launch_bucket_insert;
}

define_kernel! {
    path = "scatter/bucket_reduce.cu";
    test_constants = "DTYPE=2 VECTOR_SIZE=8 REDUCTION=2 LANES_PER_ROW=4 VECTORS_PER_THREAD=1";
    struct BucketReduceParams {
        source: DevicePtr,
        headers: DevicePtr<u32>,
        overflow_entries: DevicePtr<u32>,
        target_row_count: u32,
        output: DevicePtr,
    }
    /// # Safety
    /// The buckets must be the result of [`launch_bucket_insert`] for the rows of `source`. `source` and `output` must
    /// be packed, with the kernel's dtype and channels, and `output` must have `target_row_count` rows.
    unsafe fn launch_bucket_reduce;
}

define_kernel! {
    path = "scatter/find_segment_offsets.cu";
    test_constants = "";
    struct FindSegmentOffsetsParams {
        pairs: DevicePtr<[u32; 2]>,
        pair_count: usize,
        target_row_count: usize,
        segment_ranges: DevicePtr<[u32; 2]>,
    }
    /// # Safety
    /// `pairs` must have `pair_count` elements, and `segment_ranges` must have `target_row_count`.
    unsafe fn launch_find_segment_offsets;
}

define_parameters! {
    /// `ReductionTree` in `cuda/scatter/segments.cuh`. It is valid if `source` is packed, with `source_row_count` rows
    /// of `vectors_per_row` vectors, `pairs` is null or has each source row once, and `partials` has a row for each
    /// node.
    struct TreeParams {
        source: DevicePtr,
        pairs: DevicePtr<[u32; 2]>,
        partials: DevicePtr,
        source_row_count: usize,
        vectors_per_row: FastDivmod,
    }
}

define_kernel! {
    path = "scatter/reduce_tree_level.cu";
    test_constants = "DTYPE=2 VECTOR_SIZE=8 REDUCTION=2";
    struct ReduceTreeLevelParams {
        ..tree: TreeParams,
        level: usize,
    }
    /// # Safety
    /// `tree` must be valid, and `level` must be at least 1 and one of its levels.
    unsafe fn launch_reduce_tree_level;
}

define_kernel! {
    path = "scatter/segment_reduce.cu";
    test_constants = "DTYPE=2 VECTOR_SIZE=8 REDUCTION=2";
    struct SegmentReduceParams {
        ..tree: TreeParams,
        level_count: usize,
        segment_ranges: DevicePtr<[u32; 2]>,
        output: DevicePtr,
        target_row_count: usize,
    }
    /// # Safety
    /// `tree` must be valid, with `level_count` computed levels. `segment_ranges` must be null or have a range within
    /// the source rows for each of the `target_row_count` rows of `output`, which must be packed like the source.
    unsafe fn launch_segment_reduce;
}

define_kernel! {
    path = "scatter/gradient.cu";
    test_constants = "DTYPE=2 VECTOR_SIZE=1 INDEX_BYTES=8 REDUCTION=2 COUNT_PASS=0";
    struct ScatterGradientParams {
        source: DevicePtr,
        indices: DevicePtr,
        source_row_count: usize,
        channel_count: FastDivmod,
        maxima: DevicePtr,
        gradient: DevicePtr,
        target_row_count: usize,
        counters: DevicePtr<u32>,
        output: DevicePtr,
    }
    /// # Safety
    /// All matrices must be packed, with `channel_count` channels. `indices` and `output` must have `source_row_count`
    /// rows, and `gradient` and `counters` must have `target_row_count`. For a mean, `counters` has one column. For a
    /// maximum, `source` must have the shape of `output`, and `maxima` and `counters` that of `gradient`.
    unsafe fn launch_scatter_gradient;
}

/// Adds the reduction of the rows of `source` to `target`. Both are packed. Without `indices`, `target` has one row.
pub(super) fn reduce_into(
    launcher: &LaunchContext,
    source: TensorView,
    indices: Option<TensorView>,
    reduction: Reduce,
    target: TensorViewMut,
    validation: IndexValidation,
) -> Result<()> {
    // Buckets report an overflow through the same readback as the check.
    if let Some(indices) = indices
        && validation == IndexValidation::Check
        && source.shape()[0] <= MAX_BUCKET_CAPACITY / 3 * target.shape()[0]
        && reduce_with_buckets(launcher, source, indices, reduction, &target)?
    {
        return Ok(());
    }
    reduce_with_sort(launcher, source, indices, reduction, &target, validation)
}

/// Returns false, and leaves `target` unchanged, if a bucket overflows.
fn reduce_with_buckets(
    launcher: &LaunchContext,
    source: TensorView,
    indices: TensorView,
    reduction: Reduce,
    target: &TensorViewMut,
) -> Result<bool> {
    let (source_row_count, target_row_count) = (indices.shape()[0], target.shape()[0]);
    let capacity = (12 + 3 * source_row_count / target_row_count.max(1)).min(MAX_BUCKET_CAPACITY);
    let headers = launcher.allocate_zeros(DType::I32, &[target_row_count + 1, 1 + BUCKET_INLINE_CAPACITY])?;
    let overflow_entries =
        launcher.allocate_uninit(DType::I32, &[capacity - BUCKET_INLINE_CAPACITY, target_row_count])?;
    let config =
        launcher.configure_1d(&KernelSpec::new().with("INDEX_BYTES", indices.dtype().size()), source_row_count)?;
    // SAFETY: `indices` is packed, the buckets are allocated above, and `start_with` passes a valid `readback`.
    let check = IndexCheck::start_with(launcher, indices, target_row_count, |readback| unsafe {
        launch_bucket_insert(launcher, config, |tracker| BucketInsertParams {
            indices: tracker.track(&indices),
            source_row_count,
            headers: tracker.track(&headers),
            overflow_entries: tracker.track(&overflow_entries),
            target_row_count,
            capacity,
            readback,
        })
    })?;

    // Two vectors per thread keep more loads in flight, but 16-bit vectors would need too many accumulator registers.
    let (spec, vectors_per_row) = make_vectorized_spec(source);
    let vectors_per_thread = if vectors_per_row.is_multiple_of(2) && source.dtype().size() > 2 { 2 } else { 1 };
    let lanes_per_row = vectors_per_row / vectors_per_thread;
    let spec = spec.with("VECTORS_PER_THREAD", vectors_per_thread).with("LANES_PER_ROW", lanes_per_row);
    let thread_count = (target_row_count * lanes_per_row).div_ceil(BUCKET_ROWS_PER_THREAD);
    let config = launcher.configure_1d(&spec.with("REDUCTION", reduction as usize), thread_count)?;
    // SAFETY: `source` has a row for each index, and `target` is packed, with its dtype and channels.
    unsafe {
        launch_bucket_reduce(launcher, config, |tracker| BucketReduceParams {
            source: tracker.track(&source),
            headers: tracker.track(&headers),
            overflow_entries: tracker.track(&overflow_entries),
            target_row_count: target_row_count as u32,
            output: tracker.track(target),
        })
    }?;
    Ok(!check.finish(launcher)?)
}

/// The buffers of a segmented reduction.
struct ReductionTree<'a> {
    source: TensorView<'a>,
    pairs: Option<Tensor>,
    partials: Tensor,
    vectors_per_row: usize,
}

impl ReductionTree<'_> {
    fn make_params<'a>(&'a self, tracker: &mut ArgumentTracker<'a>) -> TreeParams {
        TreeParams {
            source: tracker.track(&self.source),
            pairs: tracker.track(&self.pairs),
            partials: tracker.track(&self.partials),
            source_row_count: self.source.shape()[0],
            vectors_per_row: FastDivmod::new(self.vectors_per_row),
        }
    }
}

fn reduce_with_sort(
    launcher: &LaunchContext,
    source: TensorView,
    indices: Option<TensorView>,
    reduction: Reduce,
    target: &TensorViewMut,
    validation: IndexValidation,
) -> Result<()> {
    let (source_row_count, target_row_count) = (source.shape()[0], target.shape()[0]);
    let (mut pairs, mut segment_ranges, mut check) = (None, None, None);
    if let Some(indices) = indices {
        let unsorted_pairs = launcher.allocate_uninit(DType::I32, &[source_row_count, 2])?;
        segment_ranges = Some(launcher.allocate_zeros(DType::I32, &[target_row_count, 2])?);
        // SAFETY: `unsorted_pairs` has a pair for each index, and both calls below pass a valid `readback`.
        let write_keys =
            |readback| unsafe { write_sort_keys(launcher, indices, target_row_count, Some(&unsorted_pairs), readback) };
        match validation {
            IndexValidation::Check => {
                check = Some(IndexCheck::start_with(launcher, indices, target_row_count, write_keys)?)
            }
            IndexValidation::Skip => write_keys(DevicePtr::NULL)?,
        }
        pairs = Some(sort_by_key(launcher, unsorted_pairs, 0..target_row_count.bit_width() as usize)?);
        // SAFETY: both buffers are allocated above with the required lengths.
        unsafe {
            launch_find_segment_offsets(
                launcher,
                launcher.configure_1d(&KernelSpec::new(), source_row_count)?,
                |tracker| FindSegmentOffsetsParams {
                    pairs: tracker.track(&pairs),
                    pair_count: source_row_count,
                    target_row_count,
                    segment_ranges: tracker.track(&segment_ranges),
                },
            )
        }?;
    }

    let level_count = source_row_count.max(1).ilog2() as usize / TREE_ARITY_BITS;
    let get_node_count = |level: usize| source_row_count >> (TREE_ARITY_BITS * level);
    let partials_shape = [(1..=level_count).map(get_node_count).sum(), source.shape()[1]];
    let partials = launcher.allocate_uninit(source.dtype().accumulator(), &partials_shape)?;
    let (level_spec, vectors_per_row) = make_vectorized_spec(source);
    let level_spec = level_spec.with("REDUCTION", reduction as usize);
    let tree = ReductionTree { source, pairs, partials, vectors_per_row };
    for level in 1..=level_count {
        let config = launcher.configure_1d(&level_spec, get_node_count(level) * vectors_per_row)?;
        // SAFETY: `source` is packed, the sorted pairs have each of its rows once, and each node has a partial.
        unsafe {
            launch_reduce_tree_level(launcher, config, |tracker| ReduceTreeLevelParams {
                tree: tree.make_params(tracker),
                level,
            })
        }?;
    }
    check.map(|check| check.finish(launcher)).transpose()?;

    let spec = make_vectorized_spec(source).0.with("REDUCTION", reduction as usize);
    // SAFETY: all levels of the tree are computed, each segment range is within the pairs, and `target` is packed, with
    // the dtype and the channels of `source`.
    unsafe {
        launch_segment_reduce(launcher, launcher.configure_1d(&spec, target_row_count * vectors_per_row)?, |tracker| {
            SegmentReduceParams {
                tree: tree.make_params(tracker),
                level_count,
                segment_ranges: tracker.track(&segment_ranges),
                output: tracker.track(target),
                target_row_count,
            }
        })
    }
}

/// Returns the gradient of a mean, or of a maximum if `forward` has its source and its result.
pub(super) fn compute_scatter_gradient(
    launcher: &LaunchContext,
    gradient: TensorView,
    indices: TensorView,
    forward: Option<[TensorView; 2]>,
    validation: IndexValidation,
) -> Result<Tensor> {
    let (source_row_count, [target_row_count, channel_count]) = (indices.shape()[0], gradient.shape_array());
    let start_check = || IndexCheck::start(launcher, indices, target_row_count);
    let check = (validation == IndexValidation::Check).then(start_check).transpose()?;
    let (reduction, counters_per_row) =
        if forward.is_some() { (Reduce::Max, channel_count) } else { (Reduce::Mean, 1) };
    let counters = launcher.allocate_zeros(DType::I32, &[target_row_count, counters_per_row])?;
    let output = launcher.allocate_uninit(gradient.dtype(), &[source_row_count, channel_count])?;
    let [source, maxima] = forward.map_or([None; 2], |views| views.map(Some));
    for is_count_pass in [true, false] {
        let spec = KernelSpec::new()
            .with_dtype(gradient.dtype())
            .with("VECTOR_SIZE", 1)
            .with("INDEX_BYTES", indices.dtype().size())
            .with("REDUCTION", reduction as usize)
            .with("COUNT_PASS", is_count_pass.into());
        // SAFETY: `scatter_gradient` has packed the inputs and checked their shapes, and the others are allocated
        // above.
        unsafe {
            launch_scatter_gradient(
                launcher,
                launcher.configure_1d(&spec, source_row_count * channel_count)?,
                |tracker| ScatterGradientParams {
                    source: tracker.track(&source),
                    indices: tracker.track(&indices),
                    source_row_count,
                    channel_count: FastDivmod::new(channel_count),
                    maxima: tracker.track(&maxima),
                    gradient: tracker.track(&gradient),
                    target_row_count,
                    counters: tracker.track(&counters),
                    output: tracker.track(&output),
                },
            )
        }?;
    }
    check.map(|check| check.finish(launcher)).transpose()?;
    Ok(output)
}
