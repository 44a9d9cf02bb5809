//! Raw `.bin` files.

use sparsevox::{Result, points::read_points};

use crate::support::{
    assertions::assert_error_contains,
    point_files::{assert_cloud, encode_floats, read_bytes, read_bytes_with_columns},
};

trials! {
    cpu_only: bin_requires_column_count;
}

fn bin_requires_column_count() -> Result<()> {
    assert_eq!(read_bytes_with_columns("a.BIN", &[0; 80], Some(4))?.points.shape(), [5, 4]);
    assert_eq!(read_bytes_with_columns("a.bin", &[0; 80], Some(5))?.points.shape(), [4, 5]);
    assert_eq!(read_bytes_with_columns("a.bin", &[], Some(5))?.points.shape(), [0, 5]);
    assert_cloud(
        read_bytes("a.PCD.bin", encode_floats(&[1.0, 2.0, 3.0, 4.0, 5.0]))?,
        "x y z intensity ring",
        &[1., 2., 3., 4., 5.],
    );
    assert_error_contains(read_bytes("a.bin", [0; 80]), &["a.bin", "columns"]);
    assert_error_contains(read_bytes_with_columns("a.bin", &[0; 84], Some(4)), &["a.bin", "84 bytes", "4 float32"]);
    assert_error_contains(read_bytes("a.pcd.bin", [0; 84]), &["a.pcd.bin", "84 bytes", "5 float32"]);
    assert_error_contains(read_bytes_with_columns("a.bin", &[0; 80], Some(2)), &["columns", "2"]);
    assert_error_contains(read_bytes("a.obj", ""), &["a.obj", ".ply"]);
    assert_error_contains(read_points("absent.ply", None), &["absent.ply"]);
    Ok(())
}
