//! The GPU's neighbor tables: their entries, row permutations and tap masks.

use fastrand::Rng;
use sparsevox::{Context, Geometry, KernelMap, Result, gpu::OwnedGpu};

use crate::support::{
    sites::{make_random_coords, make_sites},
    tensors::download,
};

trials! {
    gpu_only: sorted_tables_match_the_cpu;
}

fn sorted_tables_match_the_cpu(gpu: &OwnedGpu) -> Result<()> {
    // The last axis is short, so that many runs are clipped. The rows are enough, and wide enough, to be sorted.
    let (shape, row_bytes) = ([40, 90, 7], 1024);
    let coords = make_random_coords(&mut Rng::with_seed(0), 2, &shape, 6000, true);
    let strided = Geometry::strided(&[3; 3], &[2; 3], &[1; 3])?;
    for geometry in [Geometry::submanifold(&[3; 3])?, Geometry::submanifold(&[3, 5, 5])?, strided] {
        let download_table = |context: Context| -> Result<Vec<Vec<i32>>> {
            let input = make_sites(context, &coords, 2, &shape)?;
            let map = KernelMap::tuned(context, &input, &input.convolved(context, &geometry)?, &geometry, row_bytes)?;
            map.to_parts().tensors.iter().map(|tensor| download(context, tensor.erased())).collect()
        };
        let (cpu_table, gpu_table) = (download_table(Context::CPU)?, download_table(gpu.into())?);
        let tap_count: usize = geometry.kernel().iter().product();
        let (row_count, word_count) = (cpu_table[0].len() / tap_count, tap_count.div_ceil(32));
        let mut rows = gpu_table[1][..row_count].to_vec();
        assert!(!rows.is_sorted(), "{geometry}");

        let mut expected_masks = vec![0; row_count.div_ceil(16) * word_count];
        for (tap, (entries, expected)) in gpu_table[0].chunks(row_count).zip(cpu_table[0].chunks(row_count)).enumerate()
        {
            for (slot, (&entry, &row)) in entries.iter().zip(&rows).enumerate() {
                assert_eq!(entry, expected[row as usize], "tap {tap} of row {row} in {geometry}");
                expected_masks[slot / 16 * word_count + tap / 32] |= i32::from(entry >= 0) << (tap % 32);
            }
        }
        assert!(gpu_table[2] == expected_masks, "{geometry}");
        rows.sort_unstable();
        assert!(rows.into_iter().eq(0..row_count as i32), "{geometry}");
    }
    Ok(())
}
