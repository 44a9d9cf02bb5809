//! Layers on lattices, against the sets of signed coordinates that define them.

use std::collections::BTreeSet;

use fastrand::Rng;
use sparsevox::{Context, Geometry, KernelOffsets, Lattice, Result, Sites, indice_pairs};

use crate::support::{
    assertions::assert_error_contains,
    sites::{download_coords, make_sites},
    tensors::download,
};

trials! {
    cpu_and_gpu: layers_connect_signed_coordinates;
    cpu_only: invalid_lattices_are_rejected, geometries_round_trip_through_json;
}

fn index_coordinates(context: Context, coordinates: &[i64], lattice: &Lattice) -> Result<Sites> {
    let to_site = |coordinate| vec![0, (coordinate / lattice.spacing()[0] as i64 - lattice.origin()[0]) as usize];
    make_sites(context, &Vec::from_iter(coordinates.iter().map(to_site)), 1, &lattice.shape())
}

fn download_coordinates(context: Context, sites: &Sites, lattice: &Lattice) -> Result<Vec<i64>> {
    let to_coordinate = |site: &Vec<usize>| (site[1] as i64 + lattice.origin()[0]) * lattice.spacing()[0] as i64;
    Ok(download_coords(context, sites)?.iter().map(to_coordinate).collect())
}

/// Returns the tap, the input row and the output row of each pair.
fn list_pairs(context: Context, input: &Sites, output: &Sites, geometry: &Geometry) -> Result<BTreeSet<[usize; 3]>> {
    let pairs = indice_pairs(context, input, output, geometry)?.0;
    let (row_count, values) = (pairs.shape()[2], download::<i32>(context, pairs.erased())?);
    let (input_rows, output_rows) = values.split_at(values.len() / 2);
    let valid_pairs = input_rows.iter().zip(output_rows).enumerate().filter(|(_, (input_row, _))| **input_row >= 0);
    Ok(valid_pairs.map(|(index, (&input, &output))| [index / row_count, input as usize, output as usize]).collect())
}

#[expect(clippy::single_range_in_vec_init, reason = "the limits have one range for each axis")]
fn layers_connect_signed_coordinates(context: Context) -> Result<()> {
    let rng = &mut Rng::with_seed(0);
    // The stride, and the taps for a spacing of 2.
    for (stride, size, first, step) in [(2, 2, 0, 2), (3, 3, -4, 4), (2, 4, -2, 2), (2, 3, -1, 1)] {
        let (kernel, spacing, center) = ([KernelOffsets { size, first, step }], 2 * stride, rng.i32(-99..99) << 20 | 1);
        let offsets = Vec::from_iter((0..size).map(|tap| first + (tap * step) as i64));
        let cells = BTreeSet::from_iter((0..30).map(|_| center + rng.i32(-40..40)));
        let fine = Vec::from_iter(cells.iter().map(|&cell| 2 * i64::from(cell)));
        let lattice = Lattice::enclose(&[center - 40], &[center + 40], &[2], 1)?;
        let limits = [i64::from(center).div_euclid(stride) - 5..=i64::MAX];

        let rounded = BTreeSet::from_iter(fine.iter().map(|coordinate| coordinate.div_euclid(spacing) * spacing));
        let reached = fine.iter().flat_map(|coordinate| offsets.iter().map(move |offset| coordinate - offset));
        let reached =
            reached.filter(|coordinate| coordinate % spacing == 0 && limits[0].contains(&(coordinate / spacing)));
        let layers = [
            (lattice.downsample(&[spacing as usize], &kernel)?, rounded),
            (lattice.expand(&[spacing as usize], &kernel, &limits)?, reached.collect()),
        ];
        for (layer, coarse) in layers {
            let (coarse, input) = (Vec::from_iter(coarse), index_coordinates(context, &fine, &layer.fine)?);
            let output = input.convolved(context, &layer.geometry)?;
            assert_eq!(download_coordinates(context, &output, &layer.coarse)?, coarse);
            let mut expected = BTreeSet::new();
            for (row, coordinate) in coarse.iter().enumerate() {
                let find_pair = |(tap, offset)| Some([tap, fine.binary_search(&(coordinate + offset)).ok()?, row]);
                expected.extend(offsets.iter().enumerate().filter_map(find_pair));
            }
            assert_eq!(list_pairs(context, &input, &output, &layer.geometry)?, expected);

            let connection = lattice.connect(&layer.coarse, &kernel)?;
            let target = index_coordinates(context, &fine, &connection.fine)?;
            let transposed = expected.iter().map(|&[tap, fine_row, coarse_row]| [tap, coarse_row, fine_row]).collect();
            assert_eq!(list_pairs(context, &output, &target, &connection.geometry.inverse())?, transposed);

            let generative = layer.coarse.upsample(&[2], &kernel, &[i64::MIN..=i64::MAX])?;
            let generated =
                download_coordinates(context, &output.convolved(context, &generative.geometry)?, &generative.fine)?;
            let sums = coarse.iter().flat_map(|coordinate| offsets.iter().map(move |offset| coordinate + offset));
            assert_eq!(generated, Vec::from_iter(BTreeSet::from_iter(sums)));
        }
    }
    Ok(())
}

fn invalid_lattices_are_rejected() -> Result<()> {
    let (lattice, taps) = (Lattice::new(&[-4], &[8], &[2])?, KernelOffsets { size: 3, first: -1, step: 1 });
    assert_eq!(lattice.union(&Lattice::new(&[5], &[1], &[3])?)?, Lattice::new(&[-8], &[26], &[1])?);
    assert_error_contains(Lattice::new(&[i64::MIN], &[8], &[1]), &["origin"]);
    assert_error_contains(Lattice::enclose(&[i32::MIN], &[i32::MAX], &[1], 64), &["coordinates", "2^30"]);
    assert_error_contains(Lattice::enclose(&[1], &[0], &[1], 1), &["max", "[0] for [1]"]);
    assert_error_contains(lattice.downsample(&[0], &[taps]), &["spacing", "[0]"]);
    assert_error_contains(lattice.downsample(&[4], &[taps; 2]), &["kernel", "1 axes"]);
    assert_error_contains(lattice.downsample(&[4], &[KernelOffsets { first: 1, ..taps }]), &["kernel", "first: 1"]);
    assert_error_contains(Geometry::floor(&[1; 3], &[32; 3], &[0; 3]), &["stride", "4096"]);
    assert_error_contains(Geometry::submanifold(&[3])?.with_output_grid(&[4], &[0]), &["geometry", "strided"]);
    let geometry = Geometry::strided(&[3], &[4], &[0])?.with_output_grid(&[1 << 29], &[0])?;
    assert_error_contains(geometry.output_shape(&[8]), &["shape", "stride"]);
    Ok(())
}

fn geometries_round_trip_through_json() -> Result<()> {
    let explicit = Geometry::transposed(&[3, 2], &[2, 2], &[0, 0])?.with_output_grid(&[5, 6], &[-3, 1])?;
    for geometry in [Geometry::floor(&[3], &[2], &[1])?.inverse(), explicit] {
        let json = serde_json::to_string(&geometry).unwrap();
        assert_eq!(serde_json::from_str::<Geometry>(&json).unwrap(), geometry);
    }
    Ok(())
}
