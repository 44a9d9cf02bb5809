//! The (input pixel, output pixel) pairs of each tap of a window, which the sparse weight gradient reads.

use crate::{
    base::{DType, Result, host_memory::reserve_total, require},
    launch::{Context, DevicePtr, FastDivmod, KernelSpec, LaunchContext, define_kernel},
    ops::{Window2d, padding::read_row_count},
    tensor::{Tensor, TensorView},
};

define_kernel! {
    path = "conv2d/list_pairs.cu";
    test_constants = "";
    struct ListPairsParams {
        axes: [WindowAxis; 2],
        position_count: usize,
        valid_position_count: DevicePtr<u32>,
        is_transposed: u64,
        pairs: DevicePtr<i32>,
        tap_offsets: DevicePtr<u32>,
    }
    /// # Safety
    /// The grid must have a row of blocks for each tap. `pairs` must have two elements for each tap and position, and
    /// `tap_offsets` one more than taps. `valid_position_count` must be null or valid.
    unsafe fn launch_list_pairs;
}

/// `WindowAxis` in the kernel. The window has `position_count` positions in an image of `size` pixels.
#[repr(C)]
#[derive(Clone, Copy)]
struct WindowAxis {
    position_count: FastDivmod,
    size: u32,
    kernel: u32,
    stride: u32,
    dilation: u32,
    padding: u32,
}

/// Returns the tensors of a [`PairLists`](crate::map::PairLists). `sizes` are those of the input and of the output of
/// `window`. A checked `row_count` requires a pointwise window.
pub(super) fn list_pairs(
    context: Context,
    window: &Window2d,
    batch_size: usize,
    sizes: [[usize; 2]; 2],
    row_count: Option<TensorView>,
) -> Result<(Tensor, Tensor)> {
    let [image_size, position_counts] = if window.transposed { [sizes[1], sizes[0]] } else { sizes };
    let (tap_count, position_count) =
        (window.kernel[0] * window.kernel[1], batch_size * position_counts[0] * position_counts[1]);
    let capacity = tap_count * position_count;
    require!(capacity <= i32::MAX as usize, "input", "fewer than 2^31 products of a pixel and a tap", "{capacity}");
    let Context::Gpu(gpu) = context else {
        return list_pairs_on_cpu(window, [image_size, position_counts], read_row_count(row_count, position_count)?);
    };
    let launcher = LaunchContext::new(gpu)?;
    let pairs = launcher.allocate_uninit(DType::I32, &[2, capacity])?;
    let tap_offsets = launcher.allocate_uninit(DType::I32, &[tap_count + 1])?;
    let axes = [0, 1].map(|axis| WindowAxis {
        position_count: FastDivmod::new(position_counts[axis]),
        size: image_size[axis] as u32,
        kernel: window.kernel[axis] as u32,
        stride: window.stride[axis] as u32,
        dilation: window.dilation[axis] as u32,
        padding: window.padding[axis][0] as u32,
    });
    let function = launcher.get_or_load_function(&KernelSpec::new())?;
    let config = function.with_grid([function.get_block_count(position_count.max(1)), tap_count]);
    // SAFETY: both results are allocated above for the grid, and `row_count` is checked.
    unsafe {
        launch_list_pairs(&launcher, config, |tracker| ListPairsParams {
            axes,
            position_count,
            valid_position_count: tracker.track(&row_count),
            is_transposed: window.transposed.into(),
            pairs: tracker.track(&pairs),
            tap_offsets: tracker.track(&tap_offsets),
        })
    }?;
    Ok((pairs, tap_offsets))
}

/// Unlike the kernel, it omits the pairs that read the padding.
fn list_pairs_on_cpu(
    window: &Window2d,
    [image_size, [height, width]]: [[usize; 2]; 2],
    position_count: usize,
) -> Result<(Tensor, Tensor)> {
    let (tap_count, [mut pixels, mut positions]) = (window.kernel[0] * window.kernel[1], [Vec::new(), Vec::new()]);
    reserve_total(&mut pixels, 2 * tap_count * position_count)?;
    reserve_total(&mut positions, tap_count * position_count)?;
    let mut tap_offsets = vec![0];
    for tap in 0..tap_count {
        let offsets = [tap / window.kernel[1], tap % window.kernel[1]];
        for position in 0..position_count {
            let (sample, coords) = (position / (height * width), [position / width % height, position % width]);
            let [y, x] = [0, 1].map(|axis| {
                (coords[axis] * window.stride[axis] + offsets[axis] * window.dilation[axis])
                    .wrapping_sub(window.padding[axis][0])
            });
            if y < image_size[0] && x < image_size[1] {
                pixels.push(((sample * image_size[0] + y) * image_size[1] + x) as i32);
                positions.push(position as i32);
            }
        }
        tap_offsets.push(pixels.len() as i32);
    }
    let (pair_count, mut pairs) = (pixels.len(), pixels);
    pairs.extend(positions);
    if window.transposed {
        pairs.rotate_left(pair_count);
    }
    Ok((Tensor::from_vec(pairs, &[2, pair_count])?, Tensor::from_vec(tap_offsets, &[tap_count + 1])?))
}
