//! A counter-based random number generator, which `cuda/elementwise/random.cuh` mirrors. It is SplitMix64, whose state
//! starts at a hash of the key.

/// 2^64 divided by the golden ratio.
pub(super) const COUNTER_INCREMENT: u64 = 0x9e37_79b9_7f4a_7c15;

#[inline(always)]
fn mix_bits(bits: u64) -> u64 {
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// Returns a multiple of 2^-24 in `[0, 1)`.
#[inline(always)]
pub(super) fn generate_uniform(key: i64, row: usize, channel: usize) -> f32 {
    let counter = ((row as u64) << 32) + channel as u64 + 1;
    (mix_bits(mix_bits(key as u64).wrapping_add(counter.wrapping_mul(COUNTER_INCREMENT))) >> 40) as f32
        / (1 << 24) as f32
}
