//! Strides, spans and overflow checks of layouts.

use sparsevox::{Layout, Result};

use crate::support::assertions::assert_error_contains;

trials! {
    cpu_only: layout_rejects_overflow;
}

fn layout_rejects_overflow() -> Result<()> {
    assert_eq!(Layout::contiguous(&[2, 3, 4])?.strides(), [12, 4, 1]);
    assert_eq!(Layout::contiguous(&[])?.len(), 1);
    assert_eq!(Layout::strided(&[2, 3], &[-10, 2])?.span(), -10..5);
    assert!(Layout::strided(&[2, 1, 3], &[3, 99, 1])?.is_contiguous());
    assert_error_contains(Layout::contiguous(&[1; 9]), &["shape", "at most 8 axes"]);
    assert_error_contains(Layout::contiguous(&[1 << 32, 1 << 32]), &["shape", "4294967296"]);
    assert_error_contains(Layout::contiguous(&[0, usize::MAX]), &["shape", "elements"]);
    assert_error_contains(Layout::strided(&[3], &[isize::MIN]), &["strides", "span"]);
    assert_error_contains(Layout::strided(&[2, 2], &[isize::MAX, isize::MAX]), &["strides", "span"]);
    assert_error_contains(Layout::strided(&[2, 2], &[1]), &["strides", "[2, 2]", "[1]"]);
    assert_error_contains(Layout::from_i64(&[-1], &[1]), &["shape", "negative"]);
    Ok(())
}
