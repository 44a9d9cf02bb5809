//! LAZ: the compressed point records of a LAS file, decoded chunk by chunk with the laz crate.

use std::io::{self, Cursor};

use laz::{
    DecompressionSelection, LazItem, LazItemRecordBuilder, LazItemType, LazVlr,
    laszip::ChunkTable,
    record::{LayeredPointRecordDecompressor, RecordDecompressor, SequentialPointRecordDecompressor},
};

use super::{
    FIRST_EXTENDED_FORMAT, Header, ReadResult, get_array, gps_time::GpsTimeDecoder, layers, make_surplus_error, memory,
};
use crate::base::Result;

/// The maximum size in bytes of a point record. The decoder allocates probability models for each byte.
const MAX_RECORD_SIZE: usize = 1024;

/// An upper bound on the size of the probability models, for each byte of a record.
const MODEL_SIZE_PER_BYTE: usize = 96 << 10;

/// The number of points that are decoded at a time, so that memory follows the data and not the declared count.
const BATCH_SIZE: usize = 1 << 13;

/// The values of the compressor field in the LASzip VLR.
const POINTWISE: u16 = 1;
const POINTWISE_CHUNKED: u16 = 2;
const LAYERED_CHUNKED: u16 = 3;

type Decompressor<'a> = Box<dyn RecordDecompressor<Cursor<&'a [u8]>> + 'a>;

/// Passes the decompressed point records of the file `bytes` to `consume`, in batches.
pub(super) fn decompress_records(
    bytes: &[u8],
    header: &Header,
    mut consume: impl FnMut(&[u8]) -> Result<()>,
) -> ReadResult<()> {
    let &Header { row_count, record_size, .. } = header;
    let (compressor, vlr) = parse_vlr(bytes, header)?;
    let (mut data, chunk_table) = match compressor {
        POINTWISE => (&bytes[header.points_start..], None),
        _ => locate_chunks(bytes, header, &vlr)?,
    };
    let mut chunk_entries = chunk_table.as_ref().map(|table| table.as_ref().iter());
    let (model_size, layer_count) = (MODEL_SIZE_PER_BYTE * record_size, layers::count_layers(vlr.items()));
    let mut batch = memory::allocate(BATCH_SIZE.min(row_count) * record_size)?;
    let mut decoded_count = 0;
    while decoded_count < row_count {
        let context = format!("the header declares {row_count} rows, but the chunk at row {decoded_count}");
        let make_error = |error: io::Error| match error.kind() {
            io::ErrorKind::UnexpectedEof => format!("{context} is truncated or corrupt"),
            _ => format!("{context} is invalid: {error}"),
        };
        let chunk_size = match &mut chunk_entries {
            Some(entries) => entries.next().ok_or_else(|| format!("{context} is not in the chunk table"))?.point_count,
            None if compressor == POINTWISE => row_count as u64,
            None => vlr.chunk_size().into(),
        };
        let point_count = (chunk_size as usize).min(row_count - decoded_count);
        if point_count == 0 {
            return Err(format!("{context} is empty").into());
        }
        memory::check_available(model_size)?;
        if compressor == LAYERED_CHUNKED {
            // The decompressor copies the layers.
            let size = layers::validate_chunk(data, record_size, layer_count, point_count).map_err(make_error)?;
            memory::check_available(model_size + size)?;
        }
        let mut decompressor = make_decompressor(data, compressor, vlr.items())?;
        for start in (0..point_count).step_by(BATCH_SIZE) {
            batch.resize(BATCH_SIZE.min(point_count - start) * record_size, 0);
            decompressor.decompress_many(&mut batch).map_err(make_error)?;
            consume(&batch)?;
            // The decompressor allocates models lazily, and `consume` has allocated.
            memory::check_available(model_size)?;
        }
        data = &data[decompressor.get().position() as usize..];
        decoded_count += point_count;
    }
    // A writer may end the data with an empty chunk.
    let max_empty_chunk_size = record_size + 16 * (layer_count + 1);
    if compressor != POINTWISE && data.len() > max_empty_chunk_size {
        return Err(make_surplus_error(data.len(), row_count));
    }
    Ok(())
}

/// Returns the compressor and the contents of the LASzip VLR, after checking them against the point format.
fn parse_vlr(bytes: &[u8], header: &Header) -> ReadResult<(u16, LazVlr)> {
    let &Header { format_id, record_size, .. } = header;
    let payload = find_vlr(bytes, header).ok_or("the points are compressed, but the file has no LASzip VLR")?;
    let vlr = LazVlr::from_buffer(payload).map_err(|_| "the LASzip VLR is corrupt")?;
    let compressor = u16::from_le_bytes(get_array(payload, 0));
    let items_size: usize = vlr.items().iter().map(|item| usize::from(item.size())).sum();
    if items_size != record_size {
        return Err(format!("a point has {record_size} bytes in the header, but {items_size} in the LASzip VLR").into());
    }
    if record_size > MAX_RECORD_SIZE {
        return Err(format!("a compressed point has {record_size} bytes, and the maximum is {MAX_RECORD_SIZE}").into());
    }
    let get_layout = |item: &LazItem| (item.item_type(), item.size());
    let extra_size = (record_size - header.format.size) as u16;
    let has_expected_items = LazItemRecordBuilder::default_for_point_format_id(format_id, extra_size)
        .is_ok_and(|expected| expected.iter().map(get_layout).eq(vlr.items().iter().map(get_layout)));
    match (format_id, compressor) {
        (..FIRST_EXTENDED_FORMAT, POINTWISE | POINTWISE_CHUNKED) | (FIRST_EXTENDED_FORMAT.., LAYERED_CHUNKED)
            if has_expected_items =>
        {
            Ok((compressor, vlr))
        }
        _ => {
            Err(format!("the LASzip VLR, with compressor {compressor}, does not match point format {format_id}").into())
        }
    }
}

/// Returns the payload of the LASzip VLR.
fn find_vlr<'a>(bytes: &'a [u8], header: &Header) -> Option<&'a [u8]> {
    const VLR_HEADER_SIZE: usize = 54;
    let mut vlrs = &bytes[header.size..header.points_start];
    for _ in 0..header.vlr_count {
        let vlr_header = vlrs.split_off(..VLR_HEADER_SIZE)?;
        let [record_id, size] = [18, 20].map(|offset| u16::from_le_bytes(get_array(vlr_header, offset)));
        let payload = vlrs.split_off(..size.into())?;
        if vlr_header[2..].starts_with(LazVlr::USER_ID.as_bytes()) && record_id == LazVlr::RECORD_ID {
            return Some(payload);
        }
    }
    None
}

/// Returns the bytes of all chunks and, if their sizes vary, the chunk table.
fn locate_chunks<'a>(bytes: &'a [u8], header: &Header, vlr: &LazVlr) -> ReadResult<(&'a [u8], Option<ChunkTable>)> {
    let (file_size, chunks_start) = (bytes.len(), header.points_start + ChunkTable::OFFSET_SIZE);
    let read_u64 = |offset: usize| Some(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?) as usize);
    // The table's offset precedes the chunks or, if the writer could not seek, ends the file.
    let table_start = read_u64(header.points_start).and_then(|offset| {
        if (offset as isize) < chunks_start as isize { read_u64(file_size - 8) } else { Some(offset) }
    });
    // The table starts with a 32-bit version and a 32-bit chunk count.
    let (chunks, chunk_count) =
        match table_start.and_then(|start| Some((bytes.get(chunks_start..start)?, read_u64(start)? >> 32))) {
            Some((chunks, chunk_count)) if chunk_count <= file_size => (chunks, chunk_count),
            None if header.row_count == 0 => return Ok((&[], None)),
            _ => return Err(format!("the file ends after {file_size} bytes, before the end of its chunk table").into()),
        };
    if !vlr.uses_variable_size_chunks() {
        return Ok((chunks, None));
    }
    memory::check_available(chunk_count * size_of::<laz::laszip::ChunkTableEntry>())?;
    let mut table_bytes = Cursor::new(&bytes[chunks_start + chunks.len()..]);
    let table = ChunkTable::read(&mut table_bytes, true).map_err(|_| "the chunk table is truncated or corrupt")?;
    let (row_count, table_row_count) =
        (header.row_count, table.as_ref().iter().map(|entry| entry.point_count).fold(0, u64::saturating_add));
    if table_row_count != row_count as u64 {
        return Err(format!("the header declares {row_count} rows, but the chunk table has {table_row_count}").into());
    }
    Ok((chunks, Some(table)))
}

/// Returns a decompressor for the chunk at the start of `data`.
fn make_decompressor<'a>(data: &'a [u8], compressor: u16, items: &[LazItem]) -> ReadResult<Decompressor<'a>> {
    let add_item = |decompressor: &mut dyn RecordDecompressor<Cursor<&'a [u8]>>, item: &LazItem| {
        let make_error = |_| format!("the LASzip VLR has an item of the unsupported version {}", item.version());
        decompressor.set_fields_from(&vec![*item]).map_err(make_error)
    };
    if compressor == LAYERED_CHUNKED {
        let mut decompressor = LayeredPointRecordDecompressor::new(Cursor::new(data));
        items.iter().try_for_each(|item| add_item(&mut decompressor, item))?;
        decompressor.set_selection(DecompressionSelection::all());
        return Ok(Box::new(decompressor));
    }
    let mut decompressor = SequentialPointRecordDecompressor::new(Cursor::new(data));
    for item in items {
        match (item.item_type(), item.version()) {
            (LazItemType::GpsTime, 2) => decompressor.add_field_decompressor(GpsTimeDecoder::new_pointwise()),
            _ => add_item(&mut decompressor, item)?,
        }
    }
    Ok(Box::new(decompressor))
}
