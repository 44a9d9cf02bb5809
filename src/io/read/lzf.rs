//! LZF decompression, for `binary_compressed` PCD files.

/// The longest back-reference encodes 264 bytes in 3.
pub(super) const MAX_RATIO: usize = 88;

/// Decompresses `input` into the empty `output`, which has capacity for `size` bytes and is not reallocated. Returns
/// `None` unless `input` is valid and decompresses to exactly `size` bytes.
pub(super) fn decompress(mut input: &[u8], output: &mut Vec<u8>, size: usize) -> Option<()> {
    let read_byte = |input: &mut &[u8]| input.split_off_first().map(|&byte| usize::from(byte));
    while let Some(control) = read_byte(&mut input) {
        let (length_code, low_bits, remaining) = (control >> 5, control & 31, size - output.len());
        if length_code == 0 {
            output.extend(input.split_off(..=low_bits).filter(|literal| literal.len() <= remaining)?);
            continue;
        }
        let length = 2 + length_code + if length_code == 7 { read_byte(&mut input)? } else { 0 };
        let distance = 1 + (low_bits << 8) + read_byte(&mut input)?;
        let start = output.len().checked_sub(distance).filter(|_| length <= remaining)?;
        // The source and the destination overlap if `length` exceeds `distance`.
        let end = output.len() + length;
        while output.len() < end {
            output.extend_from_within(start..output.len().min(start + end - output.len()));
        }
    }
    (output.len() == size).then_some(())
}
