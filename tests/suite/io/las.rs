//! LAS and LAZ files in every point format, valid and corrupt.

use std::io::Cursor;

use fastrand::Rng;
use laz::{LasZipCompressor, LazVlr, LazVlrBuilder};
use sparsevox::Result;

use crate::support::{assertions::assert_error_contains, point_files::read_bytes};

trials! {
    cpu_only: every_format_matches_the_las_crate, every_class_is_preserved, version_1_5_is_read, pointwise_laz_is_read,
        fixed_and_variable_chunks_are_read, wrong_point_counts_are_rejected, oversized_records_are_rejected,
        oversized_layers_are_rejected, endless_sequence_switches_are_rejected, truncated_gps_time_layer_is_rejected,
        empty_file_has_a_validated_chunk_table, corrupt_bytes_do_not_abort;
}

const HEADER_SIZE: usize = 375;
/// The offset of the LASzip VLR's payload. It is the only VLR.
const VLR_PAYLOAD: usize = HEADER_SIZE + 54;

/// Returns a LAS 1.4 file whose scanner channels, returns and GPS times use every code of the compressed formats.
pub fn make_file(format_id: u8, extra_bytes: u16, is_compressed: bool, point_count: usize) -> Vec<u8> {
    let mut header = las::Builder::from((1, 4));
    let format = las::point::Format { extra_bytes, is_compressed, ..las::point::Format::new(format_id).unwrap() };
    (header.point_format, header.transforms.x.offset) = (format, 5_400_000.0);
    let mut writer = las::Writer::new(Cursor::new(Vec::new()), header.into_header().unwrap()).unwrap();
    let (mut rng, mut point) = (Rng::with_seed(0), las::Point::default());
    let (mut times, mut sequence) = ([1, 2, 3, 4, 5].map(|sequence: u64| (0x40 + sequence) << 52), 0);
    let (channel_count, max_return) = if format.is_extended { (4, 15) } else { (1, 7) };
    for _ in 0..point_count {
        if rng.u8(..8) == 0 {
            (point.scanner_channel, sequence) = (rng.u8(..channel_count), rng.usize(..5));
        }
        if rng.bool() {
            point.return_number = rng.u8(..=max_return);
            point.number_of_returns = rng.choice([1, 2, max_return]).unwrap();
        }
        let delta = rng.choice([0, 0, 1, 90, 100, 100, 700, 9000, 80000, -300, -5000]).unwrap();
        times[sequence] = times[sequence].wrapping_add_signed(delta);
        (point.x, point.y, point.z) = (5_400_000.0 + rng.f64().powi(9) * 1e4, rng.f64(), -rng.f64());
        (point.intensity, point.gps_time) = (rng.u16(..), format.has_gps_time.then(|| f64::from_bits(times[sequence])));
        point.color = format.has_color.then(|| las::Color::new(rng.u16(..), 2, 3));
        point.nir = format.has_nir.then(|| rng.u16(1..));
        point.waveform = format.has_waveform.then(Default::default);
        point.extra_bytes = vec![rng.u8(..); extra_bytes.into()];
        writer.write_point(point.clone()).unwrap();
    }
    writer.into_inner().unwrap().into_inner()
}

fn read_u32(file: &[u8], offset: usize) -> usize {
    u32::from_le_bytes(file[offset..][..4].try_into().unwrap()) as usize
}

fn write_u32(file: &mut [u8], offset: usize, value: usize) {
    file[offset..][..4].copy_from_slice(&(value as u32).to_le_bytes());
}

fn get_points_start(file: &[u8]) -> usize {
    read_u32(file, 96)
}

fn set_point_count(file: &mut [u8], point_count: usize) {
    write_u32(file, 107, 0);
    write_u32(file, 247, point_count);
}

/// Returns the offset of a layer's size in the first chunk of a file in format 6.
fn get_layer_size_offset(file: &[u8], layer: usize) -> usize {
    get_points_start(file) + 8 + 30 + 4 + 4 * layer
}

/// Compresses the uncompressed `file`, which has no extra bytes. Variable chunks get 1 point, 299 and the remainder.
fn compress_file(file: &[u8], chunk_size: Option<u32>) -> Vec<u8> {
    let (format_id, record_size, records) = (file[104], usize::from(file[105]), &file[get_points_start(file)..]);
    let builder = LazVlrBuilder::default().with_point_format(format_id, 0).unwrap();
    let vlr: LazVlr = match chunk_size {
        Some(chunk_size) => builder.with_fixed_chunk_size(chunk_size).build(),
        None => builder.with_variable_chunk_size().build(),
    };
    let mut output = Cursor::new(make_file(format_id, 0, true, 0)[..VLR_PAYLOAD].to_vec());
    set_point_count(output.get_mut(), records.len() / record_size);
    output.set_position(VLR_PAYLOAD as u64);
    vlr.write_to(&mut output).unwrap();
    let mut compressor = LasZipCompressor::new(output, vlr).unwrap();
    let (first, second) = (record_size, 300 * record_size);
    match chunk_size {
        Some(_) => compressor.compress_many(records),
        None => compressor.compress_chunks([&records[..first], &records[first..second], &records[second..]]),
    }
    .and_then(|()| compressor.done())
    .unwrap();
    compressor.into_inner().into_inner()
}

#[track_caller]
fn assert_same_points(actual: &[u8], expected: &[u8]) -> Result<()> {
    let (actual, expected) = (read_bytes("a.laz", actual)?, read_bytes("a.las", expected)?);
    assert!(actual.fields == expected.fields && actual.points.as_slice::<f64>()? == expected.points.as_slice::<f64>()?);
    Ok(())
}

fn every_format_matches_the_las_crate() -> Result<()> {
    let small_cases = (0..=10).map(|format_id| (format_id, u16::from(format_id % 3), 900));
    for (format_id, extra_bytes, point_count) in
        small_cases.chain([(1, 0, 60_000), (6, 0, 60_000), (1, 0, 1), (6, 0, 1)])
    {
        let file = make_file(format_id, extra_bytes, false, point_count);
        let mut expected = Vec::new();
        for point in las::Reader::new(Cursor::new(file.clone())).unwrap().read_points(60_000).unwrap().points() {
            let point = point.unwrap();
            expected.extend([point.x, point.y, point.z, point.intensity.into()]);
            expected.extend([point.return_number, point.number_of_returns, point.classification.into()].map(f64::from));
            expected.extend(point.gps_time);
            expected.extend(point.color.iter().flat_map(|color| [color.red, color.green, color.blue].map(f64::from)));
            expected.extend(point.nir.map(f64::from));
        }
        assert!(read_bytes("a.LAS", &file)?.points.as_slice::<f64>()? == expected, "format {format_id}");
        assert_same_points(&make_file(format_id, extra_bytes, true, point_count), &file)?;
    }
    let fields = read_bytes("a.las", make_file(8, 0, false, 0))?.fields.join(" ");
    assert_eq!(fields, "x y z intensity return_number number_of_returns classification gps_time red green blue nir");
    Ok(())
}

fn every_class_is_preserved() -> Result<()> {
    for format_id in 0..=10 {
        let mut file = make_file(format_id, 0, false, 256);
        let (points_start, record_size) = (get_points_start(&file), usize::from(file[105]));
        // Before format 6, the byte's upper three bits are flags.
        let (offset, mask) = if format_id < 6 { (15, 31) } else { (16, 255) };
        file[points_start..].chunks_mut(record_size).zip(0..=255).for_each(|(record, byte)| record[offset] = byte);
        for file in [compress_file(&file, Some(200)), file] {
            let cloud = read_bytes("a.las", file)?;
            let classes = cloud.points.as_slice::<f64>()?.chunks(cloud.fields.len()).map(|row| row[6]);
            assert!(classes.eq((0..=255).map(|byte| f64::from(byte & mask))), "format {format_id}");
        }
    }
    Ok(())
}

fn version_1_5_is_read() -> Result<()> {
    const ADDED_SIZE: usize = 18;
    for is_compressed in [false, true] {
        let mut file = make_file(7, 0, is_compressed, 10);
        let points_start = get_points_start(&file);
        if is_compressed {
            let table_start = read_u32(&file, points_start);
            write_u32(&mut file, points_start, table_start + ADDED_SIZE);
        }
        file[25] = 5;
        file[94..96].copy_from_slice(&((HEADER_SIZE + ADDED_SIZE) as u16).to_le_bytes());
        write_u32(&mut file, 96, points_start + ADDED_SIZE);
        file.splice(HEADER_SIZE..HEADER_SIZE, [0; ADDED_SIZE]);
        assert_same_points(&file, &make_file(7, 0, false, 10))?;
    }
    Ok(())
}

fn pointwise_laz_is_read() -> Result<()> {
    let expected = make_file(3, 0, false, 900);
    // A pointwise file is a single chunk, with neither a chunk table nor its offset.
    let mut file = compress_file(&expected, Some(1000));
    let points_start = get_points_start(&file);
    file.truncate(read_u32(&file, points_start));
    file.drain(points_start..points_start + 8);
    file[VLR_PAYLOAD] = 1;
    for chunk_size in [0, 100, u32::MAX as usize] {
        write_u32(&mut file, VLR_PAYLOAD + 12, chunk_size);
        assert_same_points(&file, &expected)?;
    }
    assert_error_contains(read_bytes("a.laz", &file[..file.len() - 15]), &["a.laz", "truncated"]);
    Ok(())
}

fn fixed_and_variable_chunks_are_read() -> Result<()> {
    for format_id in [1, 6] {
        let file = make_file(format_id, 0, false, 1000);
        for chunk_size in [Some(333), Some(500), None] {
            assert_same_points(&compress_file(&file, chunk_size), &file)?;
        }
    }
    Ok(())
}

fn wrong_point_counts_are_rejected() -> Result<()> {
    for format_id in [1, 6] {
        let file = make_file(format_id, 0, false, 1000);
        for mut file in [compress_file(&file, Some(333)), compress_file(&file, None), file] {
            assert_error_contains(read_bytes("a.laz", &file[..file.len() - 40]), &["a.laz", "ends after"]);
            for point_count in [0, 666, 1001, u32::MAX as usize] {
                set_point_count(&mut file, point_count);
                assert_error_contains(read_bytes("a.laz", &file), &["a.laz", &format!("declares {point_count} rows")]);
            }
        }
    }
    Ok(())
}

fn oversized_records_are_rejected() -> Result<()> {
    let mut file = make_file(0, 0, true, 2);
    file[105..107].copy_from_slice(&50_000u16.to_le_bytes());
    assert_error_contains(read_bytes("a.laz", &file), &["a.laz", "50000 bytes", "20 in the LASzip VLR"]);
    // The size of the only item.
    file[VLR_PAYLOAD + 36..][..2].copy_from_slice(&50_000u16.to_le_bytes());
    assert_error_contains(read_bytes("a.laz", &file), &["a.laz", "the maximum is 1024"]);
    Ok(())
}

fn oversized_layers_are_rejected() -> Result<()> {
    let valid = make_file(6, 0, true, 100);
    for layer in 0..9 {
        let mut file = valid.clone();
        write_u32(&mut file, get_layer_size_offset(&valid, layer), u32::MAX as usize);
        assert_error_contains(read_bytes("a.laz", &file), &["a.laz", "chunk at row 0 is truncated"]);
    }
    Ok(())
}

fn endless_sequence_switches_are_rejected() -> Result<()> {
    let mut file = make_file(6, 0, true, 2000);
    let sizes: Vec<usize> = (0..9).map(|layer| read_u32(&file, get_layer_size_offset(&file, layer))).collect();
    let layer_start = get_layer_size_offset(&file, 9) + sizes[..8].iter().sum::<usize>();
    file[layer_start..][..sizes[8]].fill(0xff);
    assert_error_contains(read_bytes("a.laz", &file), &["a.laz", "GPS times are corrupt"]);

    let mut file = make_file(1, 0, true, 2000);
    // The first point is uncompressed, and the chunk table is last.
    let (start, end) = (get_points_start(&file) + 8 + 28, file.len() - 32);
    file[start..end].fill(0xff);
    assert_error_contains(read_bytes("a.laz", &file), &["a.laz", "GPS times are corrupt"]);
    Ok(())
}

/// The validator consumes exactly the layer's bytes only if it decodes the same symbols as the decompressor.
fn truncated_gps_time_layer_is_rejected() -> Result<()> {
    let mut file = make_file(6, 0, true, 30_000);
    let offset = get_layer_size_offset(&file, 8);
    let size = read_u32(&file, offset);
    write_u32(&mut file, offset, size - 1);
    assert_error_contains(read_bytes("a.laz", &file), &["a.laz", "chunk at row 0 is truncated"]);
    Ok(())
}

fn empty_file_has_a_validated_chunk_table() -> Result<()> {
    for format_id in 0..=10 {
        assert_eq!(read_bytes("a.laz", make_file(format_id, 0, true, 0))?.points.shape()[0], 0);
    }
    let mut file = make_file(6, 0, true, 0);
    let table_start = read_u32(&file, get_points_start(&file));
    write_u32(&mut file, table_start + 4, 1 << 30);
    assert_error_contains(read_bytes("a.laz", &file), &["a.laz", "chunk table"]);
    Ok(())
}

fn corrupt_bytes_do_not_abort() -> Result<()> {
    let (valid, mut rng) = (make_file(8, 1, true, 8), Rng::with_seed(0));
    for offset in HEADER_SIZE..valid.len() {
        let mut file = valid.clone();
        file[offset] = if rng.bool() { 0xff } else { rng.u8(..) };
        match read_bytes("a.laz", file) {
            Ok(cloud) => assert_eq!(cloud.points.shape(), [8, 12]),
            error => assert_error_contains(error, &["a.laz"]),
        }
    }
    Ok(())
}
