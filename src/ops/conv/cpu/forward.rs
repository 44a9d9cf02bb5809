//! The forward pass on the CPU. A task keeps a tile of output rows in cache, and adds one tap's pairs at a time.

use pulp::Simd;

use super::{
    microkernel::{MicrokernelTask, dispatch_microkernel, get_panel_width},
    tile_loop::{MIN_TILE_ROWS, Tile, compute_tiles},
    tile_pairs::MicrokernelArgs,
    weight_packer::WeightPacker,
    zero_skipping,
};
use crate::{
    base::{Result, host_memory::as_uninit},
    cpu::{
        CpuContext,
        simd::{dispatch, is_avx2},
    },
    ops::{
        conv::Problem,
        cpu::{Accumulator, RowScratch, convert_tensor_to_accumulator},
    },
    tensor::Tensor,
};

pub(in crate::ops::conv) fn forward<A: Accumulator>(threads: &dyn CpuContext, problem: &Problem) -> Result<Tensor> {
    let features = convert_tensor_to_accumulator::<A>(threads, problem.features)?;
    let task = ForwardTask { threads, problem, features: features.as_slice::<A>()? };
    dispatch_microkernel(problem.weight.shape()[0], task)
}

#[derive(Clone, Copy)]
pub(super) struct ForwardTask<'a, A> {
    pub threads: &'a dyn CpuContext,
    pub problem: &'a Problem<'a>,
    /// `problem.features` in the accumulator dtype.
    pub features: &'a [A],
}

impl<A: Accumulator> MicrokernelTask<A> for ForwardTask<'_, A> {
    type Output = Result<Tensor>;
    const ALLOWS_ODD_ROWS: bool = true;

    fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(self, simd: S) -> Result<Tensor> {
        let (Self { threads, problem, features }, width) = (self, get_panel_width::<A, S>(VECTORS));
        let ([c_out, _, c_in], packer) = (problem.weight.shape_array(), WeightPacker::new(problem.weight, width)?);
        let (pitch, has_several_tiles) = (c_out.next_multiple_of(width), problem.table.row_count() > MIN_TILE_ROWS);
        if const { is_avx2::<S>() }
            && has_several_tiles
            && let Some(output) = zero_skipping::try_forward(simd, self, pitch)?
        {
            return Ok(output);
        }
        // A single tile uses each panel once, so it packs each on demand, and the panel stays in cache.
        let mut packed =
            has_several_tiles.then(|| packer.pack_all_panels::<A>(threads, problem.table, &|_| ())).transpose()?;
        let packed = packed.as_mut().map(Tensor::as_uninit_slice::<A>).transpose()?;
        let packed = packed.as_deref();
        compute_tiles(simd, threads, problem, pitch, &|Tile { row_count, pairs, accumulators, buffer, scratch }| {
            if packed.is_none() {
                scratch.reserve_elements(c_in)?;
            }
            for tap in (0..pairs.tap_count()).filter(|&tap| pairs.has_pairs(tap)) {
                for column in (0..pitch).step_by(width) {
                    let panel = if let Some(packed) = packed {
                        &packed[(tap * pitch + column) * c_in..][..width * c_in]
                    } else {
                        // SAFETY: `WeightPacker::pack_panel` writes only initialized values.
                        let panel = unsafe { as_uninit(buffer.get_slice::<A>(width * c_in)?) };
                        packer.pack_panel(tap, column, panel, scratch);
                        panel
                    };
                    // SAFETY: `WeightPacker::pack_panel` has initialized the panel. `WeightPacker::pack_all_panels`
                    // calls it for every tap with a non-negative entry, and this tap has a listed pair.
                    let panel = unsafe { panel.assume_init_ref() };
                    let (features, accumulators) = (features.as_ptr(), accumulators[column..].as_mut_ptr());
                    let arguments = MicrokernelArgs { features, feature_pitch: c_in, c_in, panel, accumulators, pitch };
                    // SAFETY: the pairs index rows of `features` and of the tile, whose accumulators have the extra
                    // row `row_count`. `panel` has `c_in` rows.
                    dispatch!(simd, unsafe { arguments.run_tap::<S, ROWS, VECTORS>(simd, pairs, tap, row_count) });
                }
            }
            Ok(())
        })
    }
}
