//! PCD files.

use sparsevox::Result;

use crate::support::{
    assertions::assert_error_contains,
    point_files::{XYZ, assert_cloud, compress_literal, encode_floats, get_values, make_pcd, read_bytes},
};

trials! {
    cpu_only: pcd_reads_every_encoding, pcd_reads_pcl_padding_and_color, pcd_rejects_invalid_files;
}

fn pcd_reads_every_encoding() -> Result<()> {
    let padded = ["x y z _ intensity _", "4 4 4 1 4 1", "F F F U F U", "1 1 1 4 1 12"];
    let body = encode_floats(&[1., 2., 3., 9., 4., 9., 9., 9.]).repeat(2);
    assert_cloud(
        read_bytes("a.PCD", make_pcd(padded, 2, "binary", &body))?,
        "x y z intensity",
        &[1., 2., 3., 4.].repeat(2),
    );
    let file = make_pcd(XYZ, 2, "binary_compressed", &compress_literal(&encode_floats(&[1., 4., 2., 5., 3., 6.])));
    assert_cloud(read_bytes("a.pcd", file)?, "x y z", &[1., 2., 3., 4., 5., 6.]);
    // A literal of 4 bytes, and a back-reference that overlaps its own output.
    let body = [&[8, 0, 0, 0, 24, 0, 0, 0, 3][..], &encode_floats(&[7.]), &[0xe0, 11, 3]].concat();
    assert_cloud(read_bytes("a.pcd", make_pcd(XYZ, 2, "binary_compressed", &body))?, "x y z", &[7.; 6]);
    let mixed = ["ring none x y z h", "2 4 8 8 8 2", "U F F F F I", "1 0 1 1 1 2"];
    let cloud = read_bytes("a.pcd", make_pcd(mixed, 1, "ascii", b"# first\r\n65535 5400000.01 2 3 -7 8\r\n\r\n"))?;
    assert_cloud(cloud, "x y z ring h_0 h_1", &[5400000.01, 2., 3., 65535., -7., 8.]);
    let make_layout = |type_name| ["x y z rgb", "4 4 4 4", type_name, "1 1 1 1"];
    for file in [
        make_pcd(make_layout("F F F U"), 1, "ascii", b"1 2 3 4294902018"),
        make_pcd(make_layout("F F F F"), 1, "binary", &encode_floats(&[1., 2., 3., f32::from_bits(0xffff_0102)])),
    ] {
        assert_cloud(read_bytes("a.pcd", file)?, "x y z red green blue", &[1., 2., 3., 255., 1., 2.]);
    }
    for data in ["ascii", "binary", "binary_compressed"] {
        assert_eq!(read_bytes("a.pcd", make_pcd(XYZ, 0, data, b""))?.points.shape(), [0, 3]);
    }
    Ok(())
}

fn pcd_reads_pcl_padding_and_color() -> Result<()> {
    let (padded, row) = (["x y z _", "4 4 4 1", "F F F U", "1 1 1 4"], encode_floats(&[1., 2., 3.]));
    let mut one_extra_page = make_pcd(XYZ, 1, "binary", &row);
    one_extra_page.resize(4096 + row.len(), 0);
    for file in [
        one_extra_page,
        make_pcd(padded, 1, "ascii", b"1 2 3\n"),
        make_pcd(padded, 1, "ascii", b"1 2 3 0 0 nan -1\n"),
        make_pcd(padded, 1, "binary_compressed", &[compress_literal(&row), vec![0; 24]].concat()),
        make_pcd(padded, 1, "binary_compressed", &compress_literal(&encode_floats(&[1., 2., 3., 9.]))),
    ] {
        assert_cloud(read_bytes("a.pcd", file)?, "x y z", &[1., 2., 3.]);
    }
    let read_color = |types, token: &str| {
        read_bytes(
            "a.pcd",
            make_pcd(["x y z rgb", "4 4 4 4", types, "1 1 1 1"], 1, "ascii", format!("1 2 3 {token}").as_bytes()),
        )
    };
    for types in ["F F F F", "F F F U", "F F F I"] {
        for token in ["4294902018", "16711938", "-65278", &format!("{:e}", f32::from_bits(0x00ff_0102))] {
            assert_cloud(read_color(types, token)?, "x y z red green blue", &[1., 2., 3., 255., 1., 2.]);
        }
    }
    assert!(get_values(&read_color("F F F F", "-nan")?)[3..].iter().all(|value| value.is_nan()));
    Ok(())
}

fn pcd_rejects_invalid_files() -> Result<()> {
    let oversized = [&[2, 0, 0, 0], &3_600_000_000u32.to_le_bytes()[..], &[0, 0]].concat();
    for (file, message) in [
        (make_pcd(XYZ, usize::MAX, "binary", &[0; 25]), "ends after 2"),
        (make_pcd(XYZ, 2, "ascii", b"1 2 3\n"), "2 rows, but the file ends after 1"),
        (make_pcd(XYZ, 1, "ascii", b"1 2 3\n4 5 6\n"), "more rows"),
        (make_pcd(XYZ, 1, "binary", &[0; 24]), "12 more bytes"),
        (make_pcd(XYZ, 1, "binary", &[1; 16]), "4 more bytes"),
        (make_pcd(XYZ, 1, "binary_compressed", &compress_literal(&[0; 12]).repeat(2)), "21 more bytes"),
        (make_pcd(["x y z", "4 4", "F F F", "1 1 1"], 0, "ascii", b""), "SIZE has 2 values"),
        (make_pcd(["x y z", "4 4 3", "F F F", "1 1 1"], 0, "ascii", b""), "SIZE \"3\" is not a numeric type"),
        (b"FIELDS x\nSIZE 4\nTYPE F\nWIDTH 2\nHEIGHT 2\nPOINTS 1\nDATA ascii".to_vec(), "WIDTH times HEIGHT is 4"),
        (make_pcd(XYZ, 2, "binary_compressed", &compress_literal(&[0; 24])[..20]), "25 compressed bytes"),
        (make_pcd(XYZ, 3, "binary_compressed", &compress_literal(&[0; 24])), "3 rows of 12 bytes"),
        (make_pcd(XYZ, 300_000_000, "binary_compressed", &oversized), "decompressed size of 3600000000"),
        (make_pcd(XYZ, 1, "binary_compressed", &[2, 0, 0, 0, 12, 0, 0, 0, 0, 0]), "LZF"),
        (make_pcd(["x y z h", "4 4 4 4", "F F F F", "1 1 1 9999999999"], 0, "ascii", b""), "the maximum is 4096"),
    ] {
        assert_error_contains(read_bytes("a.pcd", file), &["a.pcd", message]);
    }
    Ok(())
}
