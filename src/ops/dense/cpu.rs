//! Dense conversion on the CPU.

use crate::{
    base::{
        DType, Result,
        host_memory::{init_filled, try_filled, try_push},
    },
    cpu::CpuContext,
    launch::Context,
    map::{Grid, Sites},
    ops::cpu::{Accumulator, MatrixView, get_rows_per_task},
    tensor::{Access, Tensor, TensorView, TensorViewMut},
};

/// Copies all channels of each site's first row (lowest row index), in the direction that `to_dense` selects.
///
/// # Safety
/// Both views must be synchronized for the host and have the shapes of `sites` with equal channels and dtypes. The
/// features must be contiguous, and the view that is written must be exclusive and free of overlap.
unsafe fn copy_sparse_dense(
    threads: &dyn CpuContext,
    features: TensorView,
    sites: &Sites,
    dense: TensorView,
    to_dense: bool,
) -> Result<()> {
    let (element_size, channel_count, coord_count) = (dense.dtype().size(), features.shape()[1], 1 + sites.dims());
    let (strides, shape) = (dense.layout().strides(), dense.shape());
    // `Sites::from_parts` may have a wrong duplicate flag, and two threads must never write the same cell.
    let first_rows = sites.rows_of(Context::Cpu(threads), sites)?;
    let (coords, first_rows) = (sites.coords().as_slice::<i32>()?, first_rows.as_slice::<i32>()?);
    let ([features, dense], rows_per_task) =
        ([features, dense].map(|view| view.as_ptr().expose_provenance()), get_rows_per_task(channel_count));
    threads.for_each(coords.chunks(rows_per_task * coord_count).enumerate(), |(), (task, coords)| {
        for (site, row) in coords.chunks_exact(coord_count).zip(task * rows_per_task..) {
            if first_rows[row] as usize != row
                || site.iter().zip(shape).any(|(&coordinate, &bound)| coordinate as usize >= bound)
            {
                continue;
            }
            let cell: isize = site.iter().zip(strides).map(|(&coordinate, stride)| coordinate as isize * stride).sum();
            // Contiguous channels are copied together.
            let (copy_count, bytes) = if strides[coord_count] == 1 {
                (channel_count.min(1), channel_count * element_size)
            } else {
                (channel_count, element_size)
            };
            for channel in 0..copy_count {
                let sparse = features + (row * channel_count + channel) * element_size;
                let dense =
                    dense.wrapping_add_signed((cell + channel as isize * strides[coord_count]) * element_size as isize);
                let [source, destination] = if to_dense { [sparse, dense] } else { [dense, sparse] }
                    .map(std::ptr::with_exposed_provenance_mut::<u8>);
                // SAFETY: both ranges are within their views, and each cell has one first row, so no other thread
                // writes this element. Constant sizes compile to one move.
                unsafe {
                    match bytes {
                        2 => destination.copy_from_nonoverlapping(source, 2),
                        4 => destination.copy_from_nonoverlapping(source, 4),
                        _ => destination.copy_from_nonoverlapping(source, bytes),
                    }
                }
            }
        }
    });
    Ok(())
}

pub(super) fn scatter_to_dense(
    threads: &dyn CpuContext,
    features: TensorView,
    sites: &Sites,
    dense: TensorViewMut,
) -> Result<()> {
    features.synchronize_for_host(Access::Read)?;
    // SAFETY: `write_dense` has checked the shapes and dtypes, packed `features` and cleared `dense`, which is an
    // exclusive view.
    unsafe { copy_sparse_dense(threads, features, sites, dense.view(), true) }
}

pub(super) fn gather_from_dense(
    threads: &dyn CpuContext,
    features: &mut Tensor,
    sites: &Sites,
    dense: TensorView,
) -> Result<()> {
    dense.synchronize_for_host(Access::Read)?;
    init_filled(features.as_uninit_bytes()?, 0);
    // SAFETY: `sample_dense` has checked the shape of `dense`, and allocated the contiguous `features` to match.
    unsafe { copy_sparse_dense(threads, features.erased(), sites, dense, false) }
}

pub(super) fn find_nonzero_cells<A: Accumulator>(
    threads: &dyn CpuContext,
    dense: TensorView,
    grid: Grid,
) -> Result<Tensor> {
    let (matrix, coord_count, cell_count) =
        (MatrixView::new(dense)?, dense.shape().len() - 1, grid.cell_count() as usize);
    let rows_per_task = get_rows_per_task(matrix.width);
    let mut nonzero_cells = try_filled(Vec::new(), cell_count.div_ceil(rows_per_task))?;
    threads.try_for_each(nonzero_cells.iter_mut().enumerate(), |scratch: &mut Vec<A>, (task, nonzero_cells)| {
        let cell_range = task * rows_per_task..cell_count.min((task + 1) * rows_per_task);
        matrix.reserve_scratch(1, scratch)?;
        let mut occupied =
            cell_range.filter(|&cell| matrix.get_row(cell, scratch).iter().any(|value| !value.is_zero()));
        occupied.try_for_each(|cell| try_push(nonzero_cells, cell))
    })?;
    let mut coords =
        Context::Cpu(threads).allocate_uninit(DType::I32, &[nonzero_cells.iter().map(Vec::len).sum(), coord_count])?;
    let sites = init_filled(coords.as_uninit_slice()?, 0).chunks_exact_mut(coord_count);
    sites.zip(nonzero_cells.iter().flatten()).for_each(|(site, &cell)| grid.decode(cell as u64, site));
    Ok(coords)
}
