//! Copies to, from and within device memory.

use cudarc::driver::sys;

use super::{
    get_common_alignment,
    plan::{Axis, CopyPlan},
};
use crate::{
    base::{Device, Result},
    launch::{
        AsKernelArg, Context, DevicePtr, FastDivmod, KernelSpec, LaunchContext, define_kernel, define_parameters,
    },
    runtime::constants::{MAX_COPY_RANK, TRANSPOSE_TILE_SIZE},
    tensor::{MAX_RANK, TensorView, TensorViewMut},
};

const _: () = assert!(MAX_COPY_RANK == MAX_RANK + 1);

/// `CopyAxis` in `cuda/copy/axes.cuh`. Strides are in units.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct CopyAxis {
    size: FastDivmod,
    source_stride: i64,
    destination_stride: i64,
}

define_parameters! {
    /// The operands of both copy kernels. They are valid if every unit that `layout` addresses from the two byte
    /// offsets is within its buffer and aligned to `UNIT_BYTES`.
    struct CopyOperands {
        source: DevicePtr<u8>,
        source_byte_offset: isize,
        destination: DevicePtr<u8>,
        destination_byte_offset: isize,
        layout: [CopyAxis; MAX_COPY_RANK],
    }
}

define_kernel! {
    path = "copy/strided.cu";
    test_constants = "UNIT_BYTES=4 RANK=2 UNITS_PER_THREAD=8 USE_64BIT_INDEX=0";
    struct StridedParams {
        ..operands: CopyOperands,
        unit_count: usize,
    }
    /// # Safety
    /// `operands` must be valid, and `unit_count` must be the product of their sizes. Without `USE_64BIT_INDEX`, every
    /// offset must fit in an `i32` and no inner axis may have size 1.
    unsafe fn launch_strided;
}

define_kernel! {
    path = "copy/transpose.cu";
    test_constants = "UNIT_BYTES=4 RANK=2";
    struct TransposeParams {
        ..operands: CopyOperands,
        height: usize,
        width: usize,
    }
    /// # Safety
    /// `operands` must be valid for two innermost axes of `height` and `width` units, whose sizes in `layout` count
    /// tiles. The grid must have one block per tile.
    unsafe fn launch_transpose;
}

/// The minimum row size at which `cuMemcpy2DAsync` reaches the full bandwidth of the copy engines.
const MIN_PITCHED_ROW_BYTES: usize = 512;

pub(super) fn clear(launcher: &LaunchContext, target: TensorViewMut) -> Result<()> {
    let plan = CopyPlan::new(target.view(), &target);
    launcher.enqueue_with_dependencies(&[target.as_kernel_arg()], || {
        // SAFETY: `target` is dense, so it is one run of `run_bytes` bytes, and its access is ordered on this stream.
        unsafe { launcher.fill_bytes(plan.target_address as u64, 0, plan.run_bytes) }
    })
}

/// At least one of `source` and `target` must be on the device of `launcher`.
pub(super) fn copy(launcher: &LaunchContext, source: TensorView, target: TensorViewMut) -> Result<()> {
    let plan = CopyPlan::new(source, &target);
    let host_view = [source, target.view()].into_iter().find(|view| view.device() == Device::Cpu);
    let row_axis = match plan.axes[..] {
        [] => None,
        [row_axis] if supports_pitched_copy(row_axis, plan.run_bytes) && host_view.is_some() => Some(row_axis),
        _ if host_view.is_some() => return copy_via_staging_buffer(launcher, source, target),
        _ => return launch_copy_kernel(launcher, plan, source, target),
    };
    launcher.enqueue_with_dependencies(&[source.as_kernel_arg(), target.as_kernel_arg()], || {
        // SAFETY: the plan covers exactly the two views, whose accesses are ordered on this stream. Host memory that no
        // storage tracks stays borrowed until the synchronization below.
        unsafe { enqueue_memcpy(launcher, &plan, row_axis) }
    })?;
    if host_view.is_some_and(|view| !view.is_pinned()) { launcher.target.synchronize() } else { Ok(()) }
}

fn supports_pitched_copy(row_axis: Axis, run_bytes: usize) -> bool {
    let valid_pitches = run_bytes as isize..i32::MAX as isize;
    run_bytes >= MIN_PITCHED_ROW_BYTES
        && valid_pitches.contains(&row_axis.source_stride)
        && valid_pitches.contains(&row_axis.target_stride)
}

/// # Safety
/// The memory that `plan` addresses must stay valid until the stream has completed the copy.
unsafe fn enqueue_memcpy(launcher: &LaunchContext, plan: &CopyPlan, row_axis: Option<Axis>) -> Result<()> {
    let (source_address, target_address) = (plan.source_address as u64, plan.target_address as u64);
    let Some(row_axis) = row_axis else {
        // SAFETY: the caller guarantees that the plan's memory is valid until the copy has run.
        return unsafe { launcher.copy_bytes(source_address, target_address, plan.run_bytes) };
    };
    let stream = launcher.target.require_stream("copy pitched host memory")?;
    let memcpy_params = sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcHost: std::ptr::null(),
        srcDevice: source_address,
        srcArray: std::ptr::null_mut(),
        srcPitch: row_axis.source_stride as usize,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstHost: std::ptr::null_mut(),
        dstDevice: target_address,
        dstArray: std::ptr::null_mut(),
        dstPitch: row_axis.target_stride as usize,
        WidthInBytes: plan.run_bytes,
        Height: row_axis.size,
    };
    // SAFETY: the caller guarantees that the plan's memory is valid until the copy has run.
    Ok(unsafe { sys::cuMemcpy2DAsync_v2(&memcpy_params, stream.raw()) }.result()?)
}

/// Transfers one contiguous buffer between host and device, with a strided copy on each side that needs one.
fn copy_via_staging_buffer(launcher: &LaunchContext, source: TensorView, target: TensorViewMut) -> Result<()> {
    let context = launcher.context();
    let staging_buffer = match (source.device(), source.layout().is_contiguous()) {
        (Device::Cpu, false) => source.copy_to(Context::CPU),
        (Device::Cuda(_), true) => source.to_host(context),
        _ => source.copy_to(context),
    }?;
    super::copy(context, staging_buffer.erased(), target)
}

/// The kernel for a copy within a device, and the size in bytes of each of its loads and stores.
struct CopyKernelConfig {
    kernel: CopyKernel,
    unit_bytes: usize,
}

enum CopyKernel {
    Strided(KernelSpec<StridedParams>),
    /// Includes the unit counts of the two innermost axes, whose sizes in the plan count tiles.
    Transpose(KernelSpec<TransposeParams>, [usize; 2]),
}

const fn get_units_per_thread(unit_bytes: usize) -> usize {
    if unit_bytes < 8 { 8 } else { 4 }
}

/// Selects the kernel, and rewrites the axes of `plan` into the loops that it runs.
fn select_kernel(plan: &mut CopyPlan) -> CopyKernelConfig {
    const MIN_TRANSPOSE_SIZE: usize = 16;
    const SECTOR_BYTES: usize = 32;
    let strides = plan.axes.iter().flat_map(|axis| [axis.source_stride as usize, axis.target_stride as usize]);
    let unit_bytes = get_common_alignment(strides.chain([plan.source_address, plan.target_address, plan.run_bytes]));
    let inner = plan.axes.len() - 1;
    if let Some(index) = plan.find_transposed_axis().filter(|_| plan.run_bytes < SECTOR_BYTES) {
        plan.axes[index..inner].rotate_left(1);
        let inner_sizes = [plan.axes[inner - 1].size, plan.axes[inner].size];
        if plan.run_bytes == unit_bytes && unit_bytes <= 8 && inner_sizes[0].min(inner_sizes[1]) >= MIN_TRANSPOSE_SIZE {
            plan.axes[inner - 1..].iter_mut().for_each(|axis| axis.size = axis.size.div_ceil(TRANSPOSE_TILE_SIZE));
            let kernel = KernelSpec::new().with("UNIT_BYTES", unit_bytes).with("RANK", plan.axes.len());
            return CopyKernelConfig { kernel: CopyKernel::Transpose(kernel, inner_sizes), unit_bytes };
        }
        // With the shorter axis innermost, one block uses whole sectors of both tensors.
        if inner_sizes[0] < inner_sizes[1].min(MIN_TRANSPOSE_SIZE) {
            plan.axes.swap(inner - 1, inner);
        }
    }
    if plan.run_bytes > unit_bytes {
        plan.axes.push(Axis {
            size: plan.run_bytes / unit_bytes,
            source_stride: unit_bytes as isize,
            target_stride: unit_bytes as isize,
        });
    }
    // Target elements do not overlap, so this also bounds the unit count.
    let max_offset: usize = plan
        .axes
        .iter()
        .map(|axis| axis.source_stride.abs().max(axis.target_stride) as usize / unit_bytes * (axis.size - 1))
        .sum();
    let kernel = KernelSpec::new().with("UNIT_BYTES", unit_bytes).with("RANK", plan.axes.len());
    let kernel = kernel
        .with("UNITS_PER_THREAD", get_units_per_thread(unit_bytes))
        .with("USE_64BIT_INDEX", (max_offset >= i32::MAX as usize).into());
    CopyKernelConfig { kernel: CopyKernel::Strided(kernel), unit_bytes }
}

fn launch_copy_kernel(
    launcher: &LaunchContext,
    mut plan: CopyPlan,
    source: TensorView,
    target: TensorViewMut,
) -> Result<()> {
    let CopyKernelConfig { kernel, unit_bytes } = select_kernel(&mut plan);
    let mut layout = [CopyAxis::default(); MAX_COPY_RANK];
    for (copy_axis, axis) in layout.iter_mut().zip(&plan.axes) {
        let (source_stride, destination_stride) =
            (axis.source_stride as i64 / unit_bytes as i64, axis.target_stride as i64 / unit_bytes as i64);
        *copy_axis = CopyAxis { size: FastDivmod::new(axis.size), source_stride, destination_stride };
    }
    let item_count: usize = plan.axes.iter().map(|axis| axis.size).product();
    let source_byte_offset = plan.source_address.wrapping_sub(source.as_ptr().addr()).cast_signed();
    let destination_byte_offset = plan.target_address.wrapping_sub(target.as_ptr().addr()).cast_signed();
    let make_operands =
        |source, destination| CopyOperands { source, source_byte_offset, destination, destination_byte_offset, layout };
    match kernel {
        CopyKernel::Strided(spec) => {
            let config = launcher.configure_1d(&spec, item_count.div_ceil(get_units_per_thread(unit_bytes)))?;
            // SAFETY: the plan addresses exactly the elements of both views, has no axis of size 1, and determines both
            // `unit_bytes` and the index width.
            unsafe {
                launch_strided(launcher, config, |tracker| StridedParams {
                    operands: make_operands(tracker.track(&source), tracker.track(&target)),
                    unit_count: item_count,
                })
            }
        }
        CopyKernel::Transpose(spec, [height, width]) => {
            let config = launcher.get_or_load_function(&spec)?.with_grid([item_count, 1]);
            // SAFETY: the plan addresses exactly the elements of both views and determines `unit_bytes`, and its sizes
            // count `item_count` tiles.
            unsafe {
                launch_transpose(launcher, config, |tracker| TransposeParams {
                    operands: make_operands(tracker.track(&source), tracker.track(&target)),
                    height,
                    width,
                })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::{KernelKey, TEST_ARCHITECTURES, assert_compiles};

    /// Returns the kernel and its loop sizes. Each of `axes` is `(size, source stride, target stride)`, in runs.
    fn select_for_axes(run_bytes: usize, axes: &[(usize, isize, isize)]) -> (KernelKey, Vec<usize>) {
        let axes = axes.iter().map(|&(size, source_stride, target_stride)| Axis {
            size,
            source_stride: source_stride * run_bytes as isize,
            target_stride: target_stride * run_bytes as isize,
        });
        let mut plan = CopyPlan { source_address: 0, target_address: 0, axes: axes.collect(), run_bytes };
        let key = match select_kernel(&mut plan).kernel {
            CopyKernel::Strided(spec) => spec.key,
            CopyKernel::Transpose(spec, _) => spec.key,
        };
        (key, plan.axes.iter().map(|axis| axis.size).collect())
    }

    #[test]
    fn selected_copy_kernels_compile() {
        let max_rank_axes: Vec<_> = (0..8).rev().map(|axis| (2, 3isize.pow(axis + 1), 4isize.pow(axis + 1))).collect();
        let cases = [
            (select_for_axes(1, &[(70, 1, 130), (130, 70, 1)]), "transpose.cu UNIT_BYTES=1 RANK=2", vec![2, 3]),
            (
                select_for_axes(8, &[(70, 1, 90), (3, 70, 30), (30, 210, 1)]),
                "transpose.cu UNIT_BYTES=8 RANK=3",
                vec![3, 2, 1],
            ),
            (
                select_for_axes(4, &[(3, 1, 99), (99, 3, 1)]),
                "strided.cu UNIT_BYTES=4 RANK=2 UNITS_PER_THREAD=8 USE_64BIT_INDEX=0",
                vec![99, 3],
            ),
            (
                select_for_axes(2, &[(3, -1 << 30, 1)]),
                "strided.cu UNIT_BYTES=2 RANK=1 UNITS_PER_THREAD=8 USE_64BIT_INDEX=1",
                vec![3],
            ),
            (
                select_for_axes(32, &max_rank_axes),
                "strided.cu UNIT_BYTES=16 RANK=9 UNITS_PER_THREAD=4 USE_64BIT_INDEX=0",
                vec![2; 9],
            ),
            (
                select_for_axes(24, &[(2, 2, 9), (3, 9, 1 << 30)]),
                "strided.cu UNIT_BYTES=8 RANK=3 UNITS_PER_THREAD=4 USE_64BIT_INDEX=1",
                vec![3, 2, 3],
            ),
        ];
        for ((kernel, sizes), expected_name, expected_sizes) in cases {
            assert_eq!((kernel.to_string(), sizes), (format!("copy/{expected_name}"), expected_sizes));
            assert_compiles(&[kernel], TEST_ARCHITECTURES);
        }
    }
}
