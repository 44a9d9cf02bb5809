//! The LAS format, versions 1.0 to 1.5.

mod compressed;
mod gps_time;
mod layers;

use super::{PointCloud, ReadResult, make_surplus_error, make_truncation_error, memory};
use crate::{base::Result, tensor::Tensor};

/// The layout of a point record: its size without extra bytes, and the byte offsets of its optional fields.
#[derive(Clone, Copy)]
struct PointFormat {
    size: usize,
    gps_time: Option<usize>,
    color: Option<usize>,
    nir: Option<usize>,
}

const POINT_FORMATS: [PointFormat; 11] = [
    PointFormat { size: 20, gps_time: None, color: None, nir: None },
    PointFormat { size: 28, gps_time: Some(20), color: None, nir: None },
    PointFormat { size: 26, gps_time: None, color: Some(20), nir: None },
    PointFormat { size: 34, gps_time: Some(20), color: Some(28), nir: None },
    PointFormat { size: 57, gps_time: Some(20), color: None, nir: None },
    PointFormat { size: 63, gps_time: Some(20), color: Some(28), nir: None },
    PointFormat { size: 30, gps_time: Some(22), color: None, nir: None },
    PointFormat { size: 36, gps_time: Some(22), color: Some(30), nir: None },
    PointFormat { size: 38, gps_time: Some(22), color: Some(30), nir: Some(36) },
    PointFormat { size: 59, gps_time: Some(22), color: None, nir: None },
    PointFormat { size: 67, gps_time: Some(22), color: Some(30), nir: Some(36) },
];

/// The first point format with 4-bit return numbers, 8-bit classes and layered compression.
const FIRST_EXTENDED_FORMAT: u8 = 6;

/// The parts of the public header block that locate and scale the points.
struct Header {
    size: usize,
    vlr_count: u32,
    points_start: usize,
    /// The offset of the first extended VLR or waveform record, or else the file size.
    points_end: usize,
    format_id: u8,
    format: PointFormat,
    is_compressed: bool,
    record_size: usize,
    row_count: usize,
    scales: [f64; 3],
    offsets: [f64; 3],
}

/// Returns the `N` bytes at `offset`, which the caller has checked against the length of `bytes`.
fn get_array<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    *bytes[offset..].first_chunk().expect("the offset is in bounds")
}

impl Header {
    fn parse(bytes: &[u8]) -> ReadResult<Self> {
        /// The header size of each minor version. Version 1.5 appends fields that are not needed here.
        const MIN_SIZES: [usize; 6] = [227, 227, 227, 235, 375, 375];
        let file_size = bytes.len();
        if !bytes.starts_with(b"LASF") {
            return Err("the file does not start with the LAS signature \"LASF\"".into());
        }
        let minor_version = match bytes.get(24..26) {
            Some(&[1, minor @ ..=5]) => usize::from(minor),
            Some(&[major, minor]) => return Err(format!("expected LAS 1.0 to 1.5, got {major}.{minor}").into()),
            _ => 0,
        };
        if file_size < MIN_SIZES[minor_version] {
            return Err(format!("the file ends after {file_size} bytes, within its header").into());
        }
        let read_u16 = |offset| usize::from(u16::from_le_bytes(get_array(bytes, offset)));
        let read_u32 = |offset| u32::from_le_bytes(get_array(bytes, offset));
        let read_u64_since = |first_minor_version, offset| match minor_version >= first_minor_version {
            true => u64::from_le_bytes(get_array(bytes, offset)) as usize,
            false => 0,
        };
        let read_vector = |offset: usize| [0, 8, 16].map(|axis| f64::from_le_bytes(get_array(bytes, offset + axis)));

        let (size, points_start, format_id, record_size) =
            (read_u16(94), read_u32(96) as usize, bytes[104] & 0x3f, read_u16(105));
        let format = POINT_FORMATS.get(usize::from(format_id));
        let format = *format.ok_or_else(|| format!("expected a point format from 0 to 10, got {format_id}"))?;
        if record_size < format.size {
            let expected = format!("at least {} bytes per point in format {format_id}", format.size);
            return Err(format!("expected {expected}, got {record_size}").into());
        }
        if points_start < size.max(MIN_SIZES[0]) {
            return Err(format!("the offset to the points, {points_start}, is within the header").into());
        }
        if points_start > file_size {
            return Err(format!("the file ends after {file_size} bytes, before its points at {points_start}").into());
        }
        let row_count = match (read_u32(107) as usize, read_u64_since(4, 247)) {
            (count, 0) | (0, count) => count,
            (legacy_count, count) if legacy_count == count || u32::try_from(count).is_err() => count,
            (legacy_count, count) => {
                return Err(format!("the header declares both {legacy_count} rows and {count} rows").into());
            }
        };
        let trailer_offsets = [read_u64_since(3, 227), read_u64_since(4, 235)];
        let points_end =
            trailer_offsets.into_iter().filter(|&offset| offset >= points_start).fold(file_size, usize::min);
        Ok(Self {
            size,
            vlr_count: read_u32(100),
            points_start,
            points_end,
            format_id,
            format,
            is_compressed: bytes[104] != format_id,
            record_size,
            row_count,
            scales: read_vector(131),
            offsets: read_vector(155),
        })
    }
}

/// Converts point records to rows of float64 values.
struct CloudBuilder<'a> {
    header: &'a Header,
    fields: Vec<String>,
    values: Vec<f64>,
}

impl<'a> CloudBuilder<'a> {
    fn new(header: &'a Header) -> Self {
        let mut fields = vec!["x", "y", "z", "intensity", "return_number", "number_of_returns", "classification"];
        fields.extend(header.format.gps_time.map(|_| "gps_time"));
        fields.extend(header.format.color.iter().flat_map(|_| ["red", "green", "blue"]));
        fields.extend(header.format.nir.map(|_| "nir"));
        Self { header, fields: fields.into_iter().map(String::from).collect(), values: Vec::new() }
    }

    fn append_records(&mut self, records: &[u8]) -> Result<()> {
        let &Header { format_id, format, record_size, row_count, scales, offsets, .. } = self.header;
        let (values, column_count) = (&mut self.values, self.fields.len());
        memory::reserve(values, records.len() / record_size * column_count, row_count.saturating_mul(column_count))?;
        for record in records.chunks_exact(record_size) {
            let read_u16 = |offset| f64::from(u16::from_le_bytes(get_array(record, offset)));
            let read_i32 = |offset| f64::from(i32::from_le_bytes(get_array(record, offset)));
            values.extend([0, 1, 2].map(|axis| scales[axis] * read_i32(4 * axis) + offsets[axis]));
            values.push(read_u16(12));
            let returns_and_class = match format_id {
                ..FIRST_EXTENDED_FORMAT => [record[14] & 7, (record[14] >> 3) & 7, record[15] & 31],
                _ => [record[14] & 15, record[14] >> 4, record[16]],
            };
            values.extend(returns_and_class.map(f64::from));
            values.extend(format.gps_time.map(|offset| f64::from_le_bytes(get_array(record, offset))));
            values.extend(format.color.into_iter().flat_map(|offset| [offset, offset + 2, offset + 4].map(read_u16)));
            values.extend(format.nir.map(read_u16));
        }
        Ok(())
    }

    fn into_cloud(self) -> Result<PointCloud> {
        let points = Tensor::from_vec(self.values, &[self.header.row_count, self.fields.len()])?;
        Ok(PointCloud { points, fields: self.fields })
    }
}

pub(super) fn read_las(bytes: &[u8]) -> ReadResult<PointCloud> {
    let header = Header::parse(bytes)?;
    let mut builder = CloudBuilder::new(&header);
    if header.is_compressed {
        compressed::decompress_records(bytes, &header, |records| builder.append_records(records))?;
    } else {
        builder.append_records(get_records(bytes, &header)?)?;
    }
    Ok(builder.into_cloud()?)
}

/// Returns the point records of an uncompressed file.
fn get_records<'a>(bytes: &'a [u8], header: &Header) -> ReadResult<&'a [u8]> {
    let &Header { points_start, points_end, record_size, row_count, .. } = header;
    let (body, size) = (&bytes[points_start..], row_count.saturating_mul(record_size));
    let records = body.get(..size).ok_or_else(|| make_truncation_error(body.len() / record_size, row_count))?;
    let surplus = bytes.get(points_start + size..points_end).unwrap_or_default();
    if surplus.len() >= record_size && surplus.iter().any(|&byte| byte != 0) {
        return Err(make_surplus_error(surplus.len(), row_count));
    }
    Ok(records)
}
