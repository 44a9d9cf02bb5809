//! Sets of sites: validation, output sites, union and lookup.

use std::collections::BTreeSet;

use fastrand::Rng;
use sparsevox::{BackwardMap, Context, Geometry, KernelMap, Result, Sites, compute_bounds, indice_pairs};

use crate::support::{
    assertions::assert_error_contains,
    conv_reference::{Layer, LayerKind},
    sites::{download_coords, make_1d_sites, make_random_coords, make_sites},
    tensors::{download, upload},
};

trials! {
    cpu_and_gpu: huge_grids_are_supported, strided_output_includes_every_site, union_and_row_lookup_match_expected_rows,
        invalid_coordinates_are_rejected, require_distinct_reports_duplicate_rows,
        neighbors_are_found_across_index_nodes, bounds_are_those_of_each_column;
}

fn huge_grids_are_supported(context: Context) -> Result<()> {
    let get_output_coords = |site: &[usize], batch, shape: &[usize], geometry: Geometry| {
        download_coords(context, &make_sites(context, &[site.to_vec()], batch, shape)?.convolved(context, &geometry)?)
    };
    // Input and output grids on either side of 2^31 cells.
    for size in [612, 662, 1224, 1324] {
        let doubled =
            get_output_coords(&[0, 285, 280, 256], 1, &[size; 3], Geometry::transposed(&[2; 3], &[2; 3], &[0; 3])?)?;
        assert_eq!(doubled, (0..8).map(|i| vec![0, 570 + i / 4, 560 + i / 2 % 2, 512 + i % 2]).collect::<Vec<_>>());
    }
    let halved =
        get_output_coords(&[31, 65535, 65535], 32, &[65536; 2], Geometry::strided(&[2; 2], &[2; 2], &[0; 2])?)?;
    assert_eq!(halved, [[31, 32767, 32767]]);

    // The same sites at the end of a grid of 2^59 cells have the same pairs, and an index of about the same size.
    let near = make_random_coords(&mut Rng::with_seed(0), 1, &[6, 7, 8], 150, true);
    let far: Vec<_> = near
        .iter()
        .map(|site| vec![3, site[1] + (1 << 19) - 6, site[2] + (1 << 19) - 7, site[3] + (1 << 19) - 8])
        .collect();
    let (near, far) = (make_sites(context, &near, 1, &[6, 7, 8])?, make_sites(context, &far, 4, &[1 << 19; 3])?);
    let download_pairs = |sites| {
        download::<i32>(context, indice_pairs(context, sites, sites, &Geometry::submanifold(&[3; 3])?)?.0.erased())
    };
    assert_eq!(download_pairs(&far)?, download_pairs(&near)?);
    assert!(far.to_parts().tensors.iter().all(|tensor| tensor.layout().len() < 1 << 21));
    Ok(())
}

fn neighbors_are_found_across_index_nodes(context: Context) -> Result<()> {
    let mut rng = Rng::with_seed(0);
    // The GPU's indices have 1, 2, 3 and 6 levels. A node of each level starts at a multiple of a power of 32.
    for (batch, size) in [(3, 1 << 20), (16, 1 << 24), (1000, 1 << 24), (1 << 24, 1 << 24)] {
        let mut keys = BTreeSet::new();
        for exponent in (1..=6).cycle().take(120) {
            let boundary = rng.usize(..=batch * size) >> (5 * exponent) << (5 * exponent);
            let nearby_keys = (0..4).map(|_| (boundary + rng.usize(..12)).wrapping_sub(6));
            keys.extend(nearby_keys.filter(|&key| key < batch * size));
        }
        let mut coords: Vec<_> = keys.iter().map(|key| vec![key / size, key % size]).collect();
        rng.shuffle(&mut coords);
        let sites = make_sites(context, &coords, batch, &[size])?;
        for tap_count in [3, 9] {
            let (pairs, _) = indice_pairs(context, &sites, &sites, &Geometry::submanifold(&[tap_count])?)?;
            let (pitch, pairs) = (pairs.shape()[2], download::<i32>(context, pairs.erased())?);
            for (tap, input_rows) in pairs.chunks(pitch).take(tap_count).enumerate() {
                let find_neighbor = |site: &Vec<usize>| {
                    coords.iter().position(|other| other[0] == site[0] && other[1] + tap_count / 2 == site[1] + tap)
                };
                let mut expected: Vec<_> = coords.iter().filter_map(find_neighbor).map(|row| row as i32).collect();
                expected.resize(pitch, -1);
                assert_eq!(input_rows, expected, "tap {tap} of {tap_count} in {batch} grids of {size}");
            }
        }
    }
    Ok(())
}

fn strided_output_includes_every_site(context: Context) -> Result<()> {
    let coords = (0..1000).map(|i| vec![i % 2, 1 + i / 100 * 400, 1 + i / 10 % 10 * 400, 31 + i % 10 * 320]).collect();
    let (_, output, map) = Layer::cubic(LayerKind::Strided, [3, 2, 1], [4000; 3], coords).build(context)?;
    assert_eq!((output.len(), BackwardMap::new(context, &map)?.pairs()), (8000, 8000));
    assert!(download_coords(context, &output)?.is_sorted_by(|a, b| a < b));
    Ok(())
}

fn union_and_row_lookup_match_expected_rows(context: Context) -> Result<()> {
    let make_sites_at = |positions: &[usize], size| make_1d_sites(context, positions, size);
    let (a, b, empty) = (make_sites_at(&[7, 2, 7], 9)?, make_sites_at(&[4, 2], 9)?, make_sites_at(&[], 9)?);
    let union = Sites::union(context, &[&a, &empty, &b])?;
    assert_eq!(download_coords(context, &union)?, [[0, 2], [0, 4], [0, 7]]);
    assert_eq!((a.has_duplicates(), b.has_duplicates()), (true, false));
    assert_eq!(download::<i32>(context, union.rows_of(context, &a)?.erased())?, [2, 0, 2]);
    assert_eq!(download::<i32>(context, a.rows_of(context, &union)?.erased())?, [1, -1, 0]);
    assert_eq!(download::<i32>(context, empty.rows_of(context, &b)?.erased())?, [-1, -1]);
    assert_error_contains(Sites::union(context, &[&a, &make_sites_at(&[1], 8)?]), &["sets", "[9]", "[8]"]);
    Ok(())
}

fn invalid_coordinates_are_rejected(context: Context) -> Result<()> {
    let build_sites = |site: [i32; 4]| {
        Sites::new(context, upload(context, &[[0; 4], site].concat(), &[2, 4])?.view()?, 1, &[4, 4, 4])
    };
    assert_error_contains(build_sites([0, 0, 0, 4]), &["coords", "axis 2", "below 4", "row 1"]);
    assert_error_contains(build_sites([0, -1, 0, 0]), &["coords", "axis 0", "-1 in row 1"]);
    assert_error_contains(build_sites([1, 0, 0, 0]), &["coords", "batch index", "below 1", "row 1"]);
    assert_error_contains(build_sites([i32::MIN; 4]), &["coords", "row 1"]);
    let valid = build_sites([0, 3, 3, 3])?;
    assert_error_contains(Sites::new(context, valid.coords().view()?, 1, &[4, 4]), &["coords", "[_, 3]", "[2, 4]"]);
    assert_error_contains(Sites::new(context, valid.coords().view()?, 9, &[1 << 19; 3]), &["shape", "2^59"]);
    let stride_2 = Geometry::strided(&[2; 3], &[2; 3], &[0; 3])?;
    assert_error_contains(KernelMap::new(context, &valid, &valid, &stride_2), &["output", "[2, 2, 2]", "[4, 4, 4]"]);
    assert_eq!(valid.convolved(context, &stride_2)?.len(), 2);
    Ok(())
}

fn require_distinct_reports_duplicate_rows(context: Context) -> Result<()> {
    assert_error_contains(
        make_1d_sites(context, &[3, 7, 2, 7], 9)?.require_distinct(context),
        &["coords", "[0, 7]", "rows 1 and 3"],
    );
    make_1d_sites(context, &[3, 7, 2], 9)?.require_distinct(context)
}

fn bounds_are_those_of_each_column(context: Context) -> Result<()> {
    let mut rng = Rng::with_seed(0);
    for (row_count, column_count) in [(0, 4), (1, 2), (255, 3), (1025, 5), (300_000, 4)] {
        let values = Vec::from_iter((0..row_count * column_count).map(|_| rng.i32(..)));
        let get_column = |column| values.iter().copied().skip(column).step_by(column_count);
        let expected = [i32::min, i32::max].map(|select| {
            Vec::from_iter((0..column_count).map(|column| get_column(column).reduce(select).unwrap_or(0)))
        });
        let coords = upload(context, &values, &[row_count, column_count])?;
        assert_eq!(compute_bounds(context, coords.view()?)?, expected);
    }
    assert_error_contains(
        compute_bounds(context, upload(context, &[0; 6], &[1, 6])?.view()?),
        &["coords", "6 columns"],
    );
    Ok(())
}
