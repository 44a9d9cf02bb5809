//! An iterative decoder of LAZ GPS times.
//!
//! The laz crate's decoder recurses for each symbol that switches to another time sequence, without a limit, so corrupt
//! data overflows the stack and aborts the process.

use std::io::{self, Read};

use laz::{
    decoders::ArithmeticDecoder,
    decompressors::{IntegerDecompressor, IntegerDecompressorBuilder},
    models::{ArithmeticModel, ArithmeticModelBuilder},
    record::FieldDecompressor,
};

pub(super) fn make_model(symbol_count: u32) -> ArithmeticModel {
    ArithmeticModelBuilder::new(symbol_count).build()
}

pub(super) fn make_integer_decompressor(context_count: u32) -> IntegerDecompressor {
    IntegerDecompressorBuilder::new().bits(32).contexts(context_count).build_initialized()
}

/// One of four interleaved sequences of times. A time is the bits of a float64.
#[derive(Clone, Copy, Default)]
struct Sequence {
    time: i64,
    delta: i32,
    /// The number of differences that were far from `delta`, since the last that was near it.
    outlier_count: u32,
}

pub(super) struct GpsTimeDecoder {
    /// Whether the models have a symbol for an unchanged time. Layered chunks store that in another layer.
    has_unchanged_symbol: bool,
    zero_delta_model: ArithmeticModel,
    multiplier_model: ArithmeticModel,
    differences: IntegerDecompressor,
    sequences: [Sequence; 4],
    current_index: usize,
    newest_index: usize,
}

impl GpsTimeDecoder {
    /// Returns a decoder of version 2 of the GPS time item.
    pub fn new_pointwise() -> Self {
        Self::new(true)
    }

    /// Returns a decoder of one scanner channel in the GPS time layer.
    pub fn new_layered() -> Self {
        Self::new(false)
    }

    fn new(has_unchanged_symbol: bool) -> Self {
        Self {
            has_unchanged_symbol,
            zero_delta_model: make_model(5 + u32::from(has_unchanged_symbol)),
            multiplier_model: make_model(515 + u32::from(has_unchanged_symbol)),
            differences: make_integer_decompressor(9),
            sequences: Default::default(),
            current_index: 0,
            newest_index: 0,
        }
    }

    /// Decodes the next time.
    pub fn decode_next<R: Read>(&mut self, decoder: &mut ArithmeticDecoder<R>) -> io::Result<i64> {
        // Encoders switch sequences at most once for each time.
        const MAX_SWITCH_COUNT: usize = 64;
        for _ in 0..MAX_SWITCH_COUNT {
            let Sequence { time, delta, outlier_count } = &mut self.sequences[self.current_index];
            let (model, unchanged_symbol, restart_symbol) = match delta {
                0 => (&mut self.zero_delta_model, 0, 1 + u32::from(self.has_unchanged_symbol)),
                _ => (&mut self.multiplier_model, 511, 511 + u32::from(self.has_unchanged_symbol)),
            };
            let symbol = decoder.decode_symbol(model)?;
            if self.has_unchanged_symbol && symbol == unchanged_symbol {
                return Ok(*time);
            }
            if symbol > restart_symbol {
                self.current_index = (self.current_index + (symbol - restart_symbol) as usize) % 4;
                continue;
            }
            if symbol == restart_symbol {
                let high_bits = self.differences.decompress(decoder, (*time >> 32) as i32, 8)?;
                let time = (i64::from(high_bits) << 32) | i64::from(decoder.read_int()?);
                self.newest_index = (self.newest_index + 1) % 4;
                self.current_index = self.newest_index;
                self.sequences[self.current_index] = Sequence { time, ..Sequence::default() };
                return Ok(time);
            }
            // The symbol selects the multiple of `delta` that predicts the difference.
            let (context, multiplier, is_outlier) = match symbol as i32 {
                _ if *delta == 0 => (0, 0, false),
                0 => (7, 0, true),
                1 => (1, 1, false),
                multiplier @ 2..10 => (2, multiplier, false),
                multiplier @ 10..500 => (3, multiplier, false),
                500 => (4, 500, true),
                symbol @ 501..510 => (5, 500 - symbol, false),
                _ => (6, -10, true),
            };
            let difference = self.differences.decompress(decoder, delta.wrapping_mul(multiplier), context)?;
            *outlier_count = if context == 1 { 0 } else { *outlier_count + u32::from(is_outlier) };
            if context == 0 || *outlier_count > 3 {
                (*delta, *outlier_count) = (difference, 0);
            }
            *time = time.wrapping_add(difference.into());
            return Ok(*time);
        }
        Err(io::Error::other("the compressed GPS times are corrupt"))
    }
}

impl<R: Read> FieldDecompressor<R> for GpsTimeDecoder {
    fn size_of_field(&self) -> usize {
        size_of::<i64>()
    }

    fn decompress_first(&mut self, source: &mut R, output: &mut [u8]) -> io::Result<()> {
        source.read_exact(output)?;
        self.sequences[0].time = i64::from_le_bytes(super::get_array(output, 0));
        Ok(())
    }

    fn decompress_with(&mut self, decoder: &mut ArithmeticDecoder<R>, output: &mut [u8]) -> io::Result<()> {
        output.copy_from_slice(&self.decode_next(decoder)?.to_le_bytes());
        Ok(())
    }
}
