//! PLY files.

use sparsevox::{DType, Result};

use crate::support::{
    assertions::assert_error_contains,
    point_files::{VERTEX, assert_cloud, encode_floats, get_values, make_ply, read_bytes},
};

trials! {
    cpu_only: ply_reads_every_encoding, ply_accepts_any_name_and_type, ply_keeps_duplicate_properties,
        ply_reads_pcl_layouts, ply_rejects_invalid_files;
}

fn ply_reads_every_encoding() -> Result<()> {
    let faces = "element face 1; property list uchar uchar vertex_indices";
    let doubles: Vec<u8> = [1f64, 2.0, 3.0].iter().flat_map(|value| value.to_be_bytes()).collect();
    let windows = String::from_utf8(make_ply("ascii", VERTEX, b"1 2 3\n\n\n")).unwrap().replace('\n', "\r\n");
    let mut latin = make_ply("ascii", &format!("comment caf?; {VERTEX}"), b"  1.\t+2e0 3");
    latin.iter_mut().filter(|byte| **byte == b'?').for_each(|byte| *byte = 0xe9);
    let binary = encode_floats(&[1.0, 2.0, 3.0]);
    for file in [
        format!("\u{feff}{windows}").into_bytes(),
        latin,
        make_ply("ascii", &format!("{VERTEX}; {faces}"), b"1 2 3\n3 0 0 0\n"),
        make_ply("ascii", &format!("{faces}; {VERTEX}; property list uchar int near"), b"1 0\n1 2 3 2 7 7\n"),
        make_ply("binary_big_endian", &VERTEX.replace("float", "double"), &doubles),
        make_ply("binary_little_endian", &format!("{faces}; {VERTEX}"), &[&[2, 10, 10], &binary[..]].concat()),
    ] {
        assert_cloud(read_bytes("a.PLY", file)?, "x y z", &[1.0, 2.0, 3.0]);
    }
    let mixed = "element vertex 2; property uchar red; property float Z; property float X; property float Y";
    let cloud = read_bytes("a.ply", make_ply("ascii", mixed, b"255.0 3 1 2\n0 nan 0 0\n"))?;
    assert_eq!((cloud.fields.join(" "), cloud.points.dtype()), ("x y z red".into(), DType::F32));
    assert!(get_values(&cloud)[..4] == [1.0, 2.0, 3.0, 255.0] && get_values(&cloud)[6].is_nan());
    Ok(())
}

fn ply_accepts_any_name_and_type() -> Result<()> {
    let names = ["scalar_Planarity_(0.05)", "semantic.label", "3d_label", "强度", "scalar_Scalar field"];
    let types = ["float", "int64", "uint64", "float16", "uint8"];
    let properties: String =
        types.iter().zip(names).map(|(type_name, name)| format!("; property {type_name} {name}")).collect();
    let header = format!("{VERTEX}{properties}");
    let integers = [(-5i64).to_le_bytes(), (1u64 << 40).to_le_bytes()].concat();
    let body = [&encode_floats(&[1., 2., 3., 4.])[..], &integers, &[0x00, 0x3e, 7]].concat();
    for file in [
        make_ply("ascii", &header, b"1 2 3 4 -5 1099511627776 1.5 7"),
        make_ply("binary_little_endian", &header, &body),
    ] {
        let expected = [1., 2., 3., 4., -5., 1099511627776., 1.5, 7.];
        assert_cloud(read_bytes("a.ply", file)?, &format!("x y z {}", names.join(" ")), &expected);
    }
    Ok(())
}

fn ply_keeps_duplicate_properties() -> Result<()> {
    let header = VERTEX.replace('1', "2") + "; property float label; property float label";
    let body = encode_floats(&[1., 2., 3., 4., 5., 6., 7., 8., 9., 10.]);
    for file in [make_ply("ascii", &header, b"1 2 3 4 5\r6 7 8 9 10"), make_ply("binary_little_endian", &header, &body)]
    {
        assert_cloud(read_bytes("a.ply", file)?, "x y z label label", &[1., 2., 3., 4., 5., 6., 7., 8., 9., 10.]);
    }
    assert_error_contains(
        read_bytes("a.ply", make_ply("ascii", &format!("{VERTEX}; property float y"), b"1 2 3 4")),
        &["y twice"],
    );
    Ok(())
}

fn ply_reads_pcl_layouts() -> Result<()> {
    let make_header = |properties: &str| {
        format!("comment PCL generated; {VERTEX}; {properties}; element face 0; element camera 1; property float focal")
    };
    let read_binary = |properties: &str, integers: &[u32]| {
        let integers: Vec<u8> = integers.iter().flat_map(|integer| integer.to_le_bytes()).collect();
        let body = [encode_floats(&[1., 2., 3.]), integers, encode_floats(&[0.])].concat();
        read_bytes("a.ply", make_ply("binary_little_endian", &make_header(properties), &body))
    };
    let (padding, color) =
        ("property list uint uchar _", "property uchar red; property uchar green; property uchar blue");
    let padded = format!("{padding}; property float intensity; {padding}");
    let file = make_ply("ascii", &make_header(&padded), b"1 2 3 4 0 0 128 63 7 2 0 0\n0\n");
    assert_cloud(read_bytes("a.ply", file)?, "x y z intensity", &[1., 2., 3., 7.]);
    assert_cloud(read_binary(padding, &[4])?, "x y z", &[1., 2., 3.]);
    assert_error_contains(read_binary(&padded, &[4, 0, 4]), &["PCL", "from intensity on"]);
    for cloud in [
        read_bytes("a.ply", make_ply("ascii", &make_header(color), b"1 2 3 255 1 2\n0\n"))?,
        read_bytes("a.ply", make_ply("ascii", &make_header(color), b"1 2 3 4294902018\n0\n"))?,
        read_binary(color, &[0xffff_0102])?,
        read_binary(&format!("{color}; {padding}"), &[0xffff_0102, 12])?,
    ] {
        assert_cloud(cloud, "x y z red green blue", &[1., 2., 3., 255., 1., 2.]);
    }
    Ok(())
}

fn ply_rejects_invalid_files() -> Result<()> {
    let mesh = format!("{VERTEX}; element face 1; property list uchar int vertex_indices");
    let oversized = VERTEX.replace('1', "4000000000000");
    for (file, message) in [
        (make_ply("ascii", &oversized, b"1 2 3\n"), "4000000000000 rows, but the file ends after 1"),
        (make_ply("binary_little_endian", &oversized, &[0; 30]), "4000000000000 rows, but the file ends after 2"),
        (make_ply("ascii", VERTEX, b"1 2"), "row 1 of 1 has no value for z"),
        (make_ply("ascii", VERTEX, b"1 2,5 3"), "\"2,5\" for y, expected float32"),
        (make_ply("ascii", VERTEX, b"1 2 3 4"), "more values"),
        (make_ply("ascii", &VERTEX.replace('z', "w"), b"1 2 3"), "x, y and z"),
        (make_ply("ascii", "element face 0", b""), "vertex"),
        (make_ply("ascii", VERTEX, b"1 2 3\n4 5 6\n"), "more rows than the 1"),
        (make_ply("ascii", &mesh, b"1 2 3\n4 5 6\n3 0 0 0\n"), "element face: row 1 of 1"),
        (make_ply("ascii", &mesh, b"1 2 3\n"), "element face: the header declares 1 rows"),
        (make_ply("binary_little_endian", VERTEX, &[0; 24]), "12 more bytes"),
        (make_ply("binary_little_endian", &mesh, &[0; 25]), "12 more bytes"),
        (make_ply("ascii", &format!("{VERTEX}; {VERTEX}"), b""), "one element named vertex"),
        (make_ply("ascii", &VERTEX.replace("float", "real"), b""), "\"property real x\": expected a numeric type"),
        (make_ply("ascii", "element vertex -1", b""), "\"element vertex -1\": expected a non-negative"),
        (make_ply("binary", VERTEX, b""), "expected ascii, binary_little_endian"),
        (b"ply\nformat ascii 1.0\n".to_vec(), "end_header"),
    ] {
        assert_error_contains(read_bytes("a.ply", file), &["a.ply", message]);
    }
    Ok(())
}
