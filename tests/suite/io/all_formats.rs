//! Tests that span the file formats: feature gates, corrupt files and public sample files.

use std::path::PathBuf;

use sparsevox::{Result, points::read_points};

use crate::support::{
    assertions::assert_error_contains,
    point_files::{VERTEX, XYZ, compress_literal, encode_floats, get_values, make_npy, make_pcd, make_ply, read_bytes},
};

trials! {
    cpu_only: las_requires_its_feature, corrupt_files_return_errors;
    with_test_data: public_files_match_reference_readers;
}

fn las_requires_its_feature() -> Result<()> {
    assert_error_contains(read_bytes("a.las", ""), &[if cfg!(feature = "las") { "LASF" } else { "--features las" }]);
    Ok(())
}

fn corrupt_files_return_errors() -> Result<()> {
    let body = encode_floats(&[1., 2., 3., 4., 5., 6.]);
    let files = [
        ("a.npy", make_npy("'<f4'", "False", "(2, 3)", &body)),
        ("a.ply", make_ply("binary_little_endian", &VERTEX.replace('1', "2"), &body)),
        ("a.pcd", make_pcd(XYZ, 2, "binary", &body)),
        ("a.pcd", make_pcd(XYZ, 2, "binary_compressed", &compress_literal(&body))),
        #[cfg(feature = "las")]
        ("a.las", crate::io::las::make_file(0, 0, false, 2)),
        #[cfg(feature = "las")]
        ("a.laz", crate::io::las::make_file(0, 0, true, 2)),
    ];
    let mut rng = fastrand::Rng::with_seed(3);
    for (name, file) in files {
        for length in 0..file.len() - 8 {
            assert_error_contains(read_bytes(name, &file[..length]), &[name]);
            let mut corrupted = file.clone();
            corrupted[length] = rng.u8(..);
            match read_bytes(name, corrupted) {
                Ok(cloud) => assert!(cloud.points.shape()[1] == cloud.fields.len() && cloud.fields[2] == "z"),
                error => assert_error_contains(error, &[name]),
            }
        }
    }
    Ok(())
}

/// Counts and extents are as pypcd4, plyfile and laspy read them.
fn public_files_match_reference_readers(data_directory: PathBuf) -> Result<()> {
    let (shelf, unit) = ([-6.5, 7.0, -1.2, 1.2, -1.2, 1.2], [0.0, 1.0, 0.0, 1.0, 0.0, 1.0]);
    let survey = [635619.8, 638982.6, 848899.7, 853535.4, 406.6, 586.4];
    let files: [(&str, usize, &[f64], f64); 16] = [
        ("happly_platonic_shelf.ply", 50, &shelf, 0.06),
        ("happly_platonic_shelf_ascii.ply", 50, &shelf, 0.06),
        ("laspy_simple.las", 1065, &survey, 0.06),
        ("laspy_simple.laz", 1065, &survey, 0.06),
        ("nuscenes_LIDAR_TOP.pcd.bin", 34688, &[], 0.0),
        ("pandaset_0001.pcd", 77295, &[], 0.0),
        ("pcl_bun0.pcd", 397, &[-0.093938, 0.059562, 0.03742, 0.1845, -0.055026, 0.057803], 1e-6),
        ("pcl_bunny.pcd", 397, &[], 0.0),
        ("pcl_colored_cloud.pcd", 1000, &[-0.887101, 0.4888, -0.650735, -0.37549, 0.882, 1.532], 1e-6),
        ("pyntcloud_diamond.ply", 6, &unit, 0.0),
        ("pyntcloud_voxelgrid.ply", 6, &unit, 0.0),
        ("pypcd4_ascii_multi_count.pcd", 8, &unit, 0.0),
        ("pypcd4_ascii_with_empty_points.pcd", 0, &[], 0.0),
        ("pypcd4_ascii_with_underscore.pcd", 213, &[-0.95526, 0.99185, -0.31546, 0.35641, 0.0, 0.0], 1e-6),
        ("pypcd4_binary_compressed_organized.pcd", 8, &unit, 0.0),
        ("trimesh_metadata.ply", 4, &[-4.0, 4.0, -4.0, 4.0, 0.0, 0.0], 0.0),
    ];
    let has_reader = |name: &str| cfg!(feature = "las") || !name.contains(".la");
    for (name, finite_count, extent, tolerance) in files.into_iter().filter(|file| has_reader(file.0)) {
        let cloud = read_points(data_directory.join("formats").join(name), None)?;
        let values = get_values(&cloud);
        let rows = || values.chunks(cloud.fields.len()).filter(|row| row[..3].iter().all(|value| value.is_finite()));
        assert_eq!(rows().count(), finite_count, "{name}");
        assert_eq!(cloud.points.shape()[0], if name.starts_with("pandaset") { 118784 } else { finite_count }, "{name}");
        for (index, expected) in extent.iter().enumerate() {
            let actual = rows().map(|row| row[index / 2]).reduce([f64::min, f64::max][index % 2]).unwrap();
            assert!((actual - expected).abs() <= tolerance, "{name}: expected {expected}, got {actual}");
        }
    }
    Ok(())
}
