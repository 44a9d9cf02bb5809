//! Validation of a LAZ chunk in point format 6 or later, which stores each field in a separate layer.
//!
//! The laz crate allocates each layer's declared size before it reads the layer. Its recursive GPS time decoder is
//! private to the point decoder, and cannot be replaced. So the sizes are checked first, and [`GpsTimeDecoder`] decodes
//! the GPS time layer, for which it needs the flags in the XY layer.

use std::io;

use laz::{
    LazItem, LazItemType, decoders::ArithmeticDecoder, decompressors::IntegerDecompressor, models::ArithmeticModel,
};

use super::gps_time::{GpsTimeDecoder, make_integer_decompressor, make_model};

const XY_LAYER: usize = 0;
const GPS_TIME_LAYER: usize = 8;

/// Returns the number of layers in a chunk of points with these `items`, or 0 if they are not layered.
pub(super) fn count_layers(items: &[LazItem]) -> usize {
    let count_item_layers = |item: &LazItem| match item.item_type() {
        LazItemType::Point14 => 9,
        LazItemType::RGB14 | LazItemType::WavePacket14 => 1,
        LazItemType::RGBNIR14 => 2,
        LazItemType::Byte14(size) => size.into(),
        _ => 0,
    };
    items.iter().map(count_item_layers).sum()
}

/// Validates the chunk of `point_count` points at the start of `data`, and returns its size in bytes.
pub(super) fn validate_chunk(
    data: &[u8],
    record_size: usize,
    layer_count: usize,
    point_count: usize,
) -> io::Result<usize> {
    let mut remainder = data;
    let mut read_bytes = |size: usize| remainder.split_off(..size).ok_or(io::ErrorKind::UnexpectedEof);
    let first_record = read_bytes(record_size)?;
    let mut counts =
        read_bytes(4 * (1 + layer_count))?.as_chunks().0.iter().map(|&count| u32::from_le_bytes(count) as usize);
    let stored_count = counts.next().unwrap_or_default();
    let layers = counts.map(read_bytes).collect::<Result<Vec<_>, _>>()?;
    if stored_count != point_count {
        return Err(io::Error::other(format!("expected {point_count} points, got {stored_count}")));
    }
    if !layers[GPS_TIME_LAYER].is_empty() {
        validate_gps_time_layer(first_record, point_count, layers[XY_LAYER], layers[GPS_TIME_LAYER])?;
    }
    Ok(data.len() - remainder.len())
}

/// Decodes the symbols of both layers for the points after `first_record`, and discards the values.
fn validate_gps_time_layer(
    first_record: &[u8],
    point_count: usize,
    xy_layer: &[u8],
    time_layer: &[u8],
) -> io::Result<()> {
    const CHANNEL_CHANGED: u32 = 1 << 6;
    let [mut xy_decoder, mut time_decoder] = [xy_layer, time_layer].map(ArithmeticDecoder::new);
    xy_decoder.read_init_bytes().and(time_decoder.read_init_bytes())?;
    let (mut channels, mut index) = ([const { None }; 4], usize::from((first_record[15] >> 4) & 3));
    let mut channel =
        channels[index].insert(Channel::new((first_record[14] & 15).into(), (first_record[14] >> 4).into()));
    for _ in 1..point_count {
        let Channel { return_number, return_count, has_time_changed, .. } = *channel;
        let context = usize::from(return_number == 1)
            + 2 * usize::from(return_number >= return_count)
            + 4 * usize::from(has_time_changed);
        let flags = xy_decoder.decode_symbol(&mut channel.flags_models[context])?;
        if flags & CHANNEL_CHANGED != 0 {
            index = (index + 1 + xy_decoder.decode_symbol(&mut channel.channel_delta_model)? as usize) % 4;
            channel = channels[index].get_or_insert_with(|| Channel::new(return_number, return_count));
        }
        channel.decode_returns_and_xy(&mut xy_decoder, flags)?;
        if channel.has_time_changed {
            channel.gps_time.decode_next(&mut time_decoder)?;
        }
    }
    Ok(())
}

/// The last point and the probability models of one of the four scanner channels.
struct Channel {
    return_number: u32,
    return_count: u32,
    has_time_changed: bool,
    flags_models: [ArithmeticModel; 8],
    channel_delta_model: ArithmeticModel,
    return_count_models: [ArithmeticModel; 16],
    return_number_models: [ArithmeticModel; 16],
    return_number_delta_model: ArithmeticModel,
    x: IntegerDecompressor,
    y: IntegerDecompressor,
    gps_time: GpsTimeDecoder,
}

impl Channel {
    fn new(return_number: u32, return_count: u32) -> Self {
        Self {
            return_number,
            return_count,
            has_time_changed: false,
            flags_models: [128; 8].map(make_model),
            channel_delta_model: make_model(3),
            return_count_models: [16; 16].map(make_model),
            return_number_models: [16; 16].map(make_model),
            return_number_delta_model: make_model(13),
            x: make_integer_decompressor(2),
            y: make_integer_decompressor(22),
            gps_time: GpsTimeDecoder::new_layered(),
        }
    }

    fn decode_returns_and_xy(&mut self, decoder: &mut ArithmeticDecoder<&[u8]>, flags: u32) -> io::Result<()> {
        const RETURN_COUNT_CHANGED: u32 = 1 << 2;
        const TIME_CHANGED: u32 = 1 << 4;
        self.has_time_changed = flags & TIME_CHANGED != 0;
        if flags & RETURN_COUNT_CHANGED != 0 {
            self.return_count = decoder.decode_symbol(&mut self.return_count_models[self.return_count as usize])?;
        }
        let previous = self.return_number;
        self.return_number = match flags & 3 {
            3 if self.has_time_changed => decoder.decode_symbol(&mut self.return_number_models[previous as usize])?,
            3 => (previous + 2 + decoder.decode_symbol(&mut self.return_number_delta_model)?) % 16,
            delta_code => (previous + [0, 1, 15][delta_code as usize]) % 16,
        };
        // A prediction changes the decoded value, but not the symbols that are consumed.
        let context = u32::from(self.return_count == 1);
        self.x.decompress(decoder, 0, context)?;
        self.y.decompress(decoder, 0, context + (self.x.k() & !1).min(20)).map(drop)
    }
}
