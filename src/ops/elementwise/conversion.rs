//! Copying many tensors to another layout and float dtype at once, such as all weights of a network.

use std::cmp::Reverse;

use arrayvec::ArrayVec;

use super::convert_dtype;
use crate::{
    base::{DType, Result, require},
    copy::{copy, make_contiguous_aligned},
    launch::{AsKernelArg, Context, DevicePtr, KernelSpec, LaunchContext, define_kernel},
    runtime::constants::{CONVERSION_TILE_SIZE, MAX_CONVERSION_RANK as RANK, MAX_CONVERSIONS},
    tensor::{MAX_RANK, TensorView, TensorViewMut, check::arg},
};

define_kernel! {
    path = "elementwise/convert_tensors.cu";
    test_constants = "SOURCE_DTYPE=1 DESTINATION_DTYPE=2";
    struct ConvertTensorsParams {
        conversions: [Conversion; MAX_CONVERSIONS],
        conversion_count: usize,
        base_addresses: DevicePtr<u64>,
    }
    /// # Safety
    /// The first `conversion_count` entries must be from [`Conversion::new`] for live tensors of the kernel's dtypes.
    /// Each must begin at the block after those of the previous one, and the grid must end with the last.
    /// `base_addresses` is as in [`convert_relative_tensors`].
    unsafe fn launch_convert_tensors;
}

/// `ConversionKind` in the kernel.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq)]
enum ConversionKind {
    /// Both tensors are one run of elements.
    Packed,
    /// Both tensors have their smallest stride on the last axis.
    Strided,
    /// The source has its smallest stride on the second-to-last axis.
    Transposed,
}

/// `Conversion` in the kernel. Strides are in elements.
#[repr(C)]
#[derive(Clone, Copy)]
struct Conversion {
    source: DevicePtr,
    destination: DevicePtr,
    first_block: u32,
    kind: ConversionKind,
    /// For the source and the destination, an index into the base addresses or -1.
    base_indices: [i32; 2],
    sizes: [i32; RANK],
    source_strides: [i32; RANK],
    destination_strides: [i32; RANK],
}

/// A source and its destination for [`convert_relative_tensors`].
pub(crate) struct RelativePair<'a> {
    pub source: TensorView<'a>,
    pub destination: TensorViewMut<'a>,
    /// For each of the two views, the index of the base address from which its pointer is a byte offset.
    pub base_indices: [Option<usize>; 2],
}

/// A size, and the strides of the source and of the destination.
type Axis = (usize, [isize; 2]);

/// Returns the axes of more than one element in descending order of the destination's strides, merged where possible.
fn coalesce_axes(views: [TensorView; 2]) -> ArrayVec<Axis, MAX_RANK> {
    let element_count = views[0].layout().len();
    if element_count > 1 && views.iter().all(|view| view.layout().is_contiguous()) {
        return ArrayVec::from_iter([(element_count, [1, 1])]);
    }
    let get_axis = |(index, &size): (usize, &usize)| (size, views.map(|view| view.layout().strides()[index]));
    let mut axes: Vec<_> = views[0].shape().iter().enumerate().map(get_axis).filter(|&(size, _)| size > 1).collect();
    axes.sort_by_key(|&(_, strides)| Reverse(strides[1].abs()));
    axes.dedup_by(|&mut (size, strides), outer| {
        let is_mergeable = outer.1 == strides.map(|stride| stride * size as isize);
        if is_mergeable {
            *outer = (outer.0 * size, strides);
        }
        is_mergeable
    });
    axes.into_iter().collect()
}

impl Conversion {
    /// `pair` must be nonempty, and have passed [`check_conversion`].
    fn new(pair: &RelativePair, first_block: usize) -> Self {
        let views = [pair.source, pair.destination.view()];
        let mut axes = coalesce_axes(views);
        let readable_axes = axes.iter().enumerate().filter(|(_, (_, strides))| strides[0] != 0);
        let kind = match readable_axes.min_by_key(|(_, (_, strides))| strides[0].abs()) {
            _ if matches!(axes[..], [(_, [1, 1])]) => ConversionKind::Packed,
            Some((index, _)) if index + 1 < axes.len() => {
                let last_index = axes.len() - 1;
                axes[index..last_index].rotate_left(1);
                ConversionKind::Transposed
            }
            _ => ConversionKind::Strided,
        };
        let get_axis = |index: usize| (index + axes.len()).checked_sub(RANK).map_or((1, [0; 2]), |index| axes[index]);
        let [source, destination] = views.map(|view| DevicePtr::untracked(view.as_ptr().cast()));
        Self {
            source,
            destination,
            first_block: first_block as u32,
            kind,
            base_indices: pair.base_indices.map(|index| index.map_or(-1, |index| index as i32)),
            sizes: std::array::from_fn(|index| get_axis(index).0 as i32),
            source_strides: std::array::from_fn(|index| get_axis(index).1[0] as i32),
            destination_strides: std::array::from_fn(|index| get_axis(index).1[1] as i32),
        }
    }

    fn count_blocks(&self) -> usize {
        let [outer_sizes @ .., height, width] = self.sizes.map(|size| size as usize);
        if self.kind == ConversionKind::Packed {
            return width.div_ceil(CONVERSION_TILE_SIZE.pow(2));
        }
        outer_sizes.iter().product::<usize>()
            * height.div_ceil(CONVERSION_TILE_SIZE)
            * width.div_ceil(CONVERSION_TILE_SIZE)
    }
}

/// Copies each source to its destination, which has the same shape. Both may have any strides and any float dtype.
///
/// On the GPU, one launch converts up to 42 tensors of the same two dtypes.
pub fn convert_tensors(context: Context, tensors: Vec<(TensorView, TensorViewMut)>) -> Result<()> {
    let pairs =
        tensors.into_iter().map(|(source, destination)| RelativePair { source, destination, base_indices: [None; 2] });
    // SAFETY: no view has a base index.
    unsafe { convert_relative_tensors(context, pairs.collect(), DevicePtr::NULL) }
}

/// As [`convert_tensors`], for a graph that accesses other tensors in each launch.
///
/// # Safety
/// If a view has a base index, `context` must be a GPU. When the kernel runs, `base_addresses` must have that element,
/// and the view must be valid and free of conflicting accesses once that address is added to its pointer.
pub(crate) unsafe fn convert_relative_tensors(
    context: Context,
    mut pairs: Vec<RelativePair>,
    base_addresses: DevicePtr<u64>,
) -> Result<()> {
    pairs.iter().try_for_each(|pair| check_conversion(context, pair.source, pair.destination.view()))?;
    pairs.retain(|pair| !pair.source.layout().is_empty());
    let Context::Gpu(gpu) = context else {
        return pairs.into_iter().try_for_each(|pair| convert_on_cpu(context, pair.source, pair.destination));
    };
    let launcher = LaunchContext::new(gpu)?;
    let get_dtypes = |pair: &RelativePair| [pair.source.dtype(), pair.destination.dtype()].map(|dtype| dtype as usize);
    pairs.sort_by_key(get_dtypes);
    for batch in pairs.chunk_by(|a, b| get_dtypes(a) == get_dtypes(b)).flat_map(|group| group.chunks(MAX_CONVERSIONS)) {
        let (mut entries, mut block_count) = (Vec::new(), 0);
        for pair in batch {
            let entry = Conversion::new(pair, block_count);
            block_count += entry.count_blocks();
            entries.push(entry);
        }
        let [source_dtype, destination_dtype] = get_dtypes(&batch[0]);
        let spec = KernelSpec::new().with("SOURCE_DTYPE", source_dtype).with("DESTINATION_DTYPE", destination_dtype);
        let config = launcher.get_or_load_function(&spec)?.with_grid([block_count, 1]);
        let conversions = std::array::from_fn(|index| entries[index.min(batch.len() - 1)]);
        let arguments: Vec<_> =
            batch.iter().flat_map(|pair| [pair.source.as_kernel_arg(), pair.destination.as_kernel_arg()]).collect();
        // SAFETY: the entries describe the checked tensors of `batch`, whose accesses `arguments` orders, and their
        // blocks are consecutive. The caller guarantees the base addresses.
        launcher.enqueue_with_dependencies(&arguments, || unsafe {
            launch_convert_tensors(&launcher, config, |_| ConvertTensorsParams {
                conversions,
                conversion_count: batch.len(),
                base_addresses,
            })
        })?;
    }
    Ok(())
}

fn check_conversion(context: Context, source: TensorView, destination: TensorView) -> Result<()> {
    for (name, view) in [("source", source), ("destination", destination)] {
        arg(name, view).on(context.device())?.dtype_in(DType::FLOATS)?.shape(source.shape())?;
        let extent = view.layout().len().max(view.layout().span().len());
        require!(extent <= i32::MAX as usize, "{name}", "fewer than 2^31 elements", "{extent}");
    }
    let rank = if source.layout().is_empty() { 0 } else { coalesce_axes([source, destination]).len() };
    require!(rank <= RANK, "source", "at most {RANK} axes that cannot be merged", "{}", source.layout());
    Ok(())
}

fn convert_on_cpu(context: Context, source: TensorView, destination: TensorViewMut) -> Result<()> {
    if source.dtype() == destination.dtype() {
        return copy(context, source, destination);
    }
    let (packed, row_count) = (make_contiguous_aligned(context, source)?, source.shape().first().copied().unwrap_or(1));
    let matrix = packed.view().reshape(&[row_count, source.layout().len() / row_count])?;
    copy(context, convert_dtype(context, matrix, destination.dtype())?.reshape(source.shape())?.erased(), destination)
}
