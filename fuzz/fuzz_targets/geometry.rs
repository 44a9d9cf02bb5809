//! Any geometry on a few sites of any grid is rejected, or produces a map whose inverse has the same pair count.

#![no_main]

use libfuzzer_sys::{arbitrary::Unstructured, fuzz_target};
use sparsevox::{BackwardMap, Context, Geometry, KernelMap, Result, Sites, TensorView};

/// Returns a small number, or one near a power of two.
fn read_size(data: &mut Unstructured) -> usize {
    match data.arbitrary::<u8>().unwrap_or(1) {
        byte @ ..192 => usize::from(byte % 8),
        byte => (1usize << (byte - 192)).wrapping_add_signed(data.int_in_range(-2..=1).unwrap_or(0)),
    }
}

fn check_geometry(data: &mut Unstructured) -> Result<()> {
    let (cpu, dims, kind, batch) = (Context::CPU, read_size(data).min(5), read_size(data), read_size(data));
    let [shape, kernel, stride, padding, dilation, output_padding] =
        [(); 6].map(|()| Vec::from_iter((0..dims).map(|_| read_size(data))));
    let geometry = match kind % 3 {
        0 => Geometry::submanifold(&kernel),
        1 => Geometry::strided(&kernel, &stride, &padding),
        _ => Geometry::transposed(&kernel, &stride, &padding),
    }?;
    let geometry = geometry.with_dilation(&dilation)?.with_output_padding(&output_padding)?;
    let row_count = read_size(data).min(4);
    let coords: Vec<i32> = (0..row_count * (1 + dims)).map(|_| read_size(data) as i32).collect();
    let input = Sites::new(cpu, TensorView::new(&coords, &[row_count, 1 + dims])?, batch, &shape)?;
    let output = input.convolved(cpu, &geometry)?;
    // Skip large tables: they have an entry per tap and row, so their memory use is expected.
    if output.len() * geometry.taps() > 1 << 18 {
        return Ok(());
    }
    let count_pairs =
        |from, to, geometry| BackwardMap::new(cpu, &KernelMap::new(cpu, from, to, &geometry).unwrap()).unwrap().pairs();
    let pair_count = count_pairs(&input, &output, geometry);
    assert!(pair_count >= output.len(), "{geometry} on {input:?} has an output site with no input");
    if !input.has_duplicates() {
        assert_eq!(pair_count, count_pairs(&output, &input, geometry.inverse()), "{geometry} on {input:?}");
    }
    Ok(())
}

fuzz_target!(|bytes: &[u8]| drop(check_geometry(&mut Unstructured::new(bytes))));
