//! Voxelizing on the GPU: a stable sort makes the points of each voxel consecutive, and a scan assigns voxel ids.

use super::{Features, VoxelizeConfig, Voxels};
use crate::{
    base::{DType, Result},
    launch::{
        DevicePtr, FastDivmod, KernelParams, KernelSpec, LaunchContext, ReadbackBuffer, ScanGrid, define_kernel,
        sort_by_key,
    },
    runtime::constants::{MAX_DIMS, VOXELIZE_NO_FEATURES},
    tensor::TensorView,
};

/// `VoxelizeParams` in `cuda/voxelize/params.cuh`. It describes `points` if they are a contiguous
/// `[point_count, column_count]` tensor of the kernel's dtype, with at least `NUM_DIMS` columns.
#[repr(C)]
#[derive(Clone, Copy)]
struct VoxelizeParams {
    range_min: [f64; MAX_DIMS],
    voxel_size: [f64; MAX_DIMS],
    grid_size: [u32; MAX_DIMS],
    point_count: u32,
    padding: u32,
    column_count: usize,
    invalid_key: usize,
}

define_kernel! {
    path = "voxelize/write_sort_keys.cu";
    test_constants = "DTYPE=1 NUM_DIMS=3";
    struct WriteSortKeysParams {
        points: DevicePtr,
        params: VoxelizeParams,
        key_shift: usize,
        pairs: DevicePtr<[u32; 2]>,
    }
    /// # Safety
    /// `params` must describe `points`, and `pairs` must have an element for each point. Unless `key_shift` is 0, their
    /// values must be point indices.
    unsafe fn launch_write_sort_keys;
}

define_kernel! {
    path = "voxelize/hash_insert.cu";
    test_constants = "DTYPE=1 NUM_DIMS=3";
    struct HashInsertParams {
        points: DevicePtr,
        params: VoxelizeParams,
        hash_table: DevicePtr<u32>,
        slot_count: usize,
        pairs: DevicePtr<[u32; 2]>,
    }
    /// # Safety
    /// `params` must describe `points`, and `pairs` must have an element for each point. `hash_table` must be zeroed,
    /// with `slot_count` slots, which must exceed the number of points.
    unsafe fn launch_hash_insert;
}

define_kernel! {
    path = "voxelize/hash_lookup.cu";
    test_constants = "";
    struct HashLookupParams {
        hash_table: DevicePtr<u32>,
        point_count: usize,
        pairs: DevicePtr<[u32; 2]>,
    }
    /// # Safety
    /// `hash_table` and `pairs` must be the results of [`launch_hash_insert`] for `point_count` points.
    unsafe fn launch_hash_lookup;
}

define_kernel! {
    path = "voxelize/assign_voxel_ids.cu";
    test_constants = "DTYPE=1 NUM_DIMS=3";
    struct AssignVoxelIdsParams {
        points: DevicePtr,
        params: VoxelizeParams,
        pairs: DevicePtr<[u32; 2]>,
        invalid_sort_key: usize,
        max_voxels: usize,
        scan_state: DevicePtr<u64>,
        segment_offsets: DevicePtr<u32>,
        point_voxel_ids: DevicePtr<i32>,
        readback: DevicePtr<u32>,
    }
    /// # Safety
    /// `params` must describe `points`, and the grid and the zeroed `scan_state` must be those of their [`ScanGrid`].
    /// `pairs` must have each point index once. `point_voxel_ids` must have an element for each point,
    /// `segment_offsets` one more, and `readback` two.
    unsafe fn launch_assign_voxel_ids;
}

define_kernel! {
    path = "voxelize/write_voxels.cu";
    test_constants = "DTYPE=1 NUM_DIMS=3 FEATURE_MODE=0";
    struct WriteVoxelsParams {
        points: DevicePtr,
        params: VoxelizeParams,
        pairs: DevicePtr<[u32; 2]>,
        segment_offsets: DevicePtr<u32>,
        voxel_count: usize,
        slots_per_voxel: FastDivmod,
        columns_per_slot: FastDivmod,
        max_points: usize,
        batch_column_count: usize,
        batch_index: usize,
        features: DevicePtr,
        coords: DevicePtr<i32>,
        point_counts: DevicePtr<i32>,
        segment_counts: DevicePtr<u32>,
        max_voxels: usize,
    }
    /// # Safety
    /// `points` to `segment_offsets` must be those of a preceding [`launch_assign_voxel_ids`]. Either `segment_counts`
    /// is its readback, or it found at least `voxel_count` segments. The three outputs must have `voxel_count` rows, in
    /// the shapes that the kernel's file comment states.
    unsafe fn launch_write_voxels;
}

fn make_spec<P: KernelParams>(dtype: DType, dims: usize) -> KernelSpec<P> {
    KernelSpec::new().with_dtype(dtype).with("NUM_DIMS", dims)
}

fn make_write_voxels_spec(dtype: DType, dims: usize, features: Option<Features>) -> KernelSpec<WriteVoxelsParams> {
    make_spec(dtype, dims).with("FEATURE_MODE", features.map_or(VOXELIZE_NO_FEATURES, |features| features as usize))
}

/// `points` is contiguous, and `check_points` has accepted it.
pub(super) fn voxelize(launcher: &LaunchContext, points: TensorView, config: &VoxelizeConfig) -> Result<Voxels> {
    let (grid, dtype, [point_count, column_count]) = (config.grid, points.dtype(), points.shape_array());
    let allocate_outputs = |voxel_count| {
        config.allocate_outputs(|dtype, shape| launcher.allocate_uninit(dtype, shape), points, voxel_count)
    };
    let point_voxels = launcher.allocate_uninit(DType::I32, &[point_count])?;
    if point_count == 0 {
        let [features, coords, counts] = allocate_outputs(0)?;
        return Ok(Voxels { features, coords, counts, point_voxels, dropped: 0 });
    }
    let params = VoxelizeParams {
        range_min: grid.minimum,
        voxel_size: grid.voxel_size,
        grid_size: grid.cell_counts,
        point_count: point_count as u32,
        padding: 0,
        column_count,
        invalid_key: grid.cell_counts.iter().map(|&size| size as usize).product(),
    };

    // One zeroed buffer holds the scan's state and then the hash table, with two slots per element.
    let (scan, slot_count) = (ScanGrid::new(point_count), if config.sort_by_coords { 0 } else { 2 * point_count });
    let scratch = launcher.allocate_zeros(DType::I64, &[scan.state_len() + slot_count / 2])?;

    // Sort the points by their cell key, or by the first point of their cell.
    let invalid_sort_key = if config.sort_by_coords { params.invalid_key } else { point_count };
    let key_bits = invalid_sort_key.bit_width() as usize;
    let mut pairs = launcher.allocate_uninit(DType::I32, &[point_count, 2])?;
    if config.sort_by_coords {
        for key_shift in (0..key_bits).step_by(32) {
            // SAFETY: `params` describes `points`, each point has a pair, and the first iteration writes their indices.
            unsafe {
                launch_write_sort_keys(
                    launcher,
                    launcher.configure_1d(&make_spec(dtype, grid.dims), point_count)?,
                    |tracker| WriteSortKeysParams {
                        points: tracker.track(&points),
                        params,
                        key_shift,
                        pairs: tracker.track(&pairs),
                    },
                )
            }?;
            pairs = sort_by_key(launcher, pairs, 0..(key_bits - key_shift).min(32))?;
        }
    } else {
        let hash_table = scratch.erased().slice(0, scan.state_len()..scratch.shape()[0])?;
        // SAFETY: `params` describes `points`, each point has a pair, and the zeroed table has two slots per point.
        unsafe {
            launch_hash_insert(
                launcher,
                launcher.configure_1d(&make_spec(dtype, grid.dims), point_count)?,
                |tracker| HashInsertParams {
                    points: tracker.track(&points),
                    params,
                    hash_table: tracker.track(&hash_table),
                    slot_count,
                    pairs: tracker.track(&pairs),
                },
            )?;
            launch_hash_lookup(launcher, launcher.configure_1d(&KernelSpec::new(), point_count)?, |tracker| {
                HashLookupParams { hash_table: tracker.track(&hash_table), point_count, pairs: tracker.track(&pairs) }
            })?;
        }
        pairs = sort_by_key(launcher, pairs, 0..key_bits)?;
    }

    // Assign the voxel ids. With a capacity, their count stays on the GPU.
    let capacity = config.row_count.capacity();
    let segment_offsets = launcher.allocate_uninit(DType::I32, &[point_count + 1])?;
    let segment_counts = capacity.map(|_| launcher.allocate_zeros(DType::I32, &[2])).transpose()?;
    let readback = capacity.is_none().then(|| launcher.allocate_readback()).transpose()?;
    let launch_config = launcher.get_or_load_function(&make_spec(dtype, grid.dims))?.with_grid(scan.size());
    // SAFETY: the sorted pairs have each point once, `scratch` begins with the zeroed state of `scan`, the outputs are
    // allocated above, and either `readback` or `segment_counts` exists.
    unsafe {
        launch_assign_voxel_ids(launcher, launch_config, |tracker| AssignVoxelIdsParams {
            points: tracker.track(&points),
            params,
            pairs: tracker.track(&pairs),
            invalid_sort_key,
            max_voxels: config.max_voxels,
            scan_state: tracker.track(&scratch),
            segment_offsets: tracker.track(&segment_offsets),
            point_voxel_ids: tracker.track(&point_voxels),
            readback: readback.as_ref().map_or_else(|| tracker.track(&segment_counts), ReadbackBuffer::pointer),
        })
    }?;
    let [segment_count, dropped, ..] = readback.map_or(Ok([0; 4]), ReadbackBuffer::read)?.map(|value| value as usize);
    let voxel_count = capacity.unwrap_or(config.max_voxels.min(segment_count - usize::from(dropped > 0)));

    // Write the voxels.
    let [features, coords, counts] = allocate_outputs(voxel_count)?;
    let (slots_per_voxel, columns_per_slot) = match *features.shape() {
        [_, slots_per_voxel, columns_per_slot] => (slots_per_voxel, columns_per_slot),
        _ => (1, features.shape()[1].max(1)),
    };
    let spec = make_write_voxels_spec(dtype, grid.dims, config.features);
    // SAFETY: the inputs are those of the preceding launch. Without `segment_counts`, `voxel_count` is at most the
    // number of segments that it found. `allocate_outputs` allocates the shapes that the kernel writes.
    unsafe {
        launch_write_voxels(
            launcher,
            launcher.configure_1d(&spec, voxel_count * slots_per_voxel * columns_per_slot)?,
            |tracker| WriteVoxelsParams {
                points: tracker.track(&points),
                params,
                pairs: tracker.track(&pairs),
                segment_offsets: tracker.track(&segment_offsets),
                voxel_count,
                slots_per_voxel: FastDivmod::new(slots_per_voxel),
                columns_per_slot: FastDivmod::new(columns_per_slot),
                max_points: config.max_points,
                batch_column_count: config.batch_index.is_some().into(),
                batch_index: config.batch_index.unwrap_or(0) as usize,
                features: tracker.track(&features),
                coords: tracker.track(&coords),
                point_counts: tracker.track(&counts),
                segment_counts: tracker.track(&segment_counts),
                max_voxels: config.max_voxels,
            },
        )
    }?;
    Ok(Voxels { features, coords, counts, point_voxels, dropped })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::{TEST_ARCHITECTURES, assert_compiles};

    #[test]
    fn kernels_compile() {
        let modes = [None, Some(Features::Mean), Some(Features::ZeroPadded), Some(Features::MeanPadded)];
        for (features, (dtype, dims)) in modes.into_iter().zip([DType::F32, DType::F64].into_iter().cycle().zip(1..)) {
            let kernels = [
                make_spec::<WriteSortKeysParams>(dtype, dims).key,
                make_spec::<HashInsertParams>(dtype, dims).key,
                make_spec::<AssignVoxelIdsParams>(dtype, dims).key,
                make_write_voxels_spec(dtype, dims, features).key,
            ];
            assert_compiles(&kernels, TEST_ARCHITECTURES);
        }
    }
}
