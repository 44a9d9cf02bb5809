//! NumPy files.

use sparsevox::{
    Result, TensorView,
    points::{read_points, write_npy},
};

use crate::support::{
    assertions::assert_error_contains,
    point_files::{assert_cloud, encode_floats, make_npy, read_bytes},
};

trials! {
    cpu_only: npy_reads_every_layout, npy_rejects_nested_headers;
}

fn npy_reads_every_layout() -> Result<()> {
    let expected = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
    let (rows, columns) = (encode_floats(&[1., 2., 3., 4., 5., 6.]), encode_floats(&[1., 4., 2., 5., 3., 6.]));
    for file in [
        make_npy("'<f4'", "False", "(2, 3)", &rows),
        make_npy("'<f4'", "False", "(1, 2, 3)", &rows),
        make_npy("'<f4'", "True", "(2, 3)", &columns),
        make_npy("'>i2'", "False", "(2, 3)", &[0, 1, 0, 2, 0, 3, 0, 4, 0, 5, 0, 6]),
        make_npy("[('z', '|u1'), ('', '|V1'), ('x', '|i1'), ('y', '|u1')]", "False", "(2,)", &[3, 9, 1, 2, 6, 9, 4, 5]),
    ] {
        assert_cloud(read_bytes("a.npy", file)?, "x y z", &expected);
    }
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("a.npy");
    write_npy(&path, TensorView::new(&[1.0, 4.0, 2.0, 5.0, 3.0, 6.0], &[3, 2])?.permute(&[1, 0])?)?;
    assert_eq!(read_points(&path, None)?.points.as_slice::<f64>()?, expected);
    assert_error_contains(read_bytes("a.npy", make_npy("'<f4'", "False", "(6,)", &rows)), &["[N, C]", "[6]"]);
    assert_error_contains(read_bytes("a.npy", make_npy("'|O'", "False", "(2, 3)", &rows)), &["numeric", "O"]);
    assert_error_contains(
        read_bytes("a.npy", make_npy("'<f4'", "False", "(999999999999, 3)", &rows)),
        &["999999999999", "after 2"],
    );
    assert_error_contains(read_bytes("a.npy", make_npy("'<f4'", "False", "(1, 3)", &rows)), &["12 more bytes"]);
    assert_error_contains(
        read_bytes("a.npy", make_npy("<f4", "False", "(2, 3)", &rows)),
        &["expected a header", "got \"{'descr': <f4"],
    );
    assert_error_contains(read_bytes("a.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff{"), &["a.npy", "header"]);
    Ok(())
}

fn npy_rejects_nested_headers() -> Result<()> {
    for opening in ["{", "[", "(", "['\\'', "] {
        assert_error_contains(
            read_bytes("a.npy", make_npy(&opening.repeat(90), "False", "(1,)", &[])),
            &["a.npy", "nested too deeply"],
        );
    }
    let descr = r"[('x', '|u1'), ('y', '|u1'), ('z', '|u1'), ('\'{((((((', '|u1', (1,))]";
    assert_cloud(
        read_bytes("a.npy", make_npy(descr, "False", "(1,)", &[1, 2, 3, 4]))?,
        "x y z '{((((((",
        &[1., 2., 3., 4.],
    );
    Ok(())
}
