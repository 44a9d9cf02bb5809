//! Encoding and reading of point-cloud files and images.

use std::{fs, io::BufReader, path::Path};

use sparsevox::{
    Result,
    points::{PointCloud, read_points},
};

pub fn read_bytes_with_columns(name: &str, bytes: &[u8], columns: Option<usize>) -> Result<PointCloud> {
    let directory = tempfile::Builder::new().prefix("点群 é").tempdir().unwrap();
    fs::write(directory.path().join(name), bytes).unwrap();
    read_points(directory.path().join(name), columns)
}

pub fn read_bytes(name: &str, bytes: impl AsRef<[u8]>) -> Result<PointCloud> {
    read_bytes_with_columns(name, bytes.as_ref(), None)
}

pub fn get_values(cloud: &PointCloud) -> Vec<f64> {
    match cloud.points.as_slice::<f32>() {
        Ok(floats) => floats.iter().map(|&value| value.into()).collect(),
        Err(_) => cloud.points.as_slice().unwrap().to_vec(),
    }
}

#[track_caller]
pub fn assert_cloud(cloud: PointCloud, fields: &str, expected: &[f64]) {
    assert_eq!((cloud.fields.join(" "), get_values(&cloud)), (fields.into(), expected.to_vec()));
}

pub fn encode_floats(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub fn make_npy(descr: &str, fortran: &str, shape: &str, body: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), body].concat()
}

pub fn make_ply(format: &str, elements: &str, body: &[u8]) -> Vec<u8> {
    [format!("ply\nformat {format} 1.0\n{}\nend_header\n", elements.replace("; ", "\n")).as_bytes(), body].concat()
}

pub const VERTEX: &str = "element vertex 1; property float x; property float y; property float z";

pub fn make_pcd([fields, sizes, types, counts]: [&str; 4], points: usize, data: &str, body: &[u8]) -> Vec<u8> {
    let layout = format!("FIELDS {fields}\r\nSIZE {sizes}\r\nTYPE {types}\r\nCOUNT {counts}\r\n");
    let header = format!("VERSION .7\r\n{layout}WIDTH {points}\r\nHEIGHT 1\r\nPOINTS {points}\r\nDATA {data}\r\n");
    [b"# caf\xe9\r\n", header.as_bytes(), body].concat()
}

pub const XYZ: [&str; 4] = ["x y z", "4 4 4", "F F F", "1 1 1"];

/// Encodes up to 32 bytes as one LZF literal, prefixed with the compressed and decompressed sizes.
pub fn compress_literal(bytes: &[u8]) -> Vec<u8> {
    let size = bytes.len() as u32;
    [&(size + 1).to_le_bytes()[..], &size.to_le_bytes(), &[size as u8 - 1], bytes].concat()
}

/// Returns the width, and each pixel's palette index.
pub fn load_png(path: &Path) -> (u32, Vec<u8>) {
    let mut reader = png::Decoder::new(BufReader::new(fs::File::open(path).unwrap())).read_info().unwrap();
    let mut pixels = vec![0; reader.output_buffer_size().unwrap()];
    (reader.next_frame(&mut pixels).unwrap().width, pixels)
}
