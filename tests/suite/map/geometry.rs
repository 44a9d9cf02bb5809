//! Validation of a layer's geometry.

use sparsevox::{Geometry, Result};

use crate::support::assertions::assert_error_contains;

trials! {
    cpu_only: invalid_geometry_is_rejected;
}

fn invalid_geometry_is_rejected() -> Result<()> {
    let geometry = Geometry::strided(&[3, 1, 1], &[2, 1, 1], &[0; 3])?;
    assert_error_contains(geometry.output_shape(&[2, 188, 188]), &["axis 0", "size 2", "[3, 1, 1]"]);
    assert_error_contains(geometry.output_shape(&[9, 9]), &["shape", "3 axes", "[9, 9]"]);
    assert_error_contains(geometry.with_dilation(&[1 << 19, 1, 1]), &["dilation", "524288"]);
    assert_error_contains(Geometry::strided(&[3, 3], &[2, 0], &[0, 0]), &["stride", "[2, 0]"]);
    assert_error_contains(Geometry::strided(&[3, 3], &[2, 2], &[1]), &["padding", "2 values", "[1]"]);
    assert_error_contains(Geometry::submanifold(&[3; 5]), &["kernel", "4 axes"]);
    assert_error_contains(Geometry::submanifold(&[usize::MAX, 2]), &["kernel", "4096 taps"]);
    Ok(())
}
