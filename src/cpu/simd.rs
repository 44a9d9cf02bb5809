//! Host code compiled for each instruction set, and dispatched at run time.

use std::sync::LazyLock;

use pulp::{Arch, Simd, WithSimd};

/// The widest instruction set that the CPU supports, unless `SPARSEVOX_SIMD` selects a narrower one.
static ARCH: LazyLock<Arch> = LazyLock::new(|| match std::env::var("SPARSEVOX_SIMD").as_deref() {
    Ok("portable") => Arch::Scalar,
    #[cfg(target_arch = "x86_64")]
    Ok("avx2") => pulp::x86::V3::try_new().map_or(Arch::Scalar, Arch::V3),
    _ => Arch::new(),
});

/// Runs `work` with the instruction set `ARCH`. Portable vectors are arrays, which the compiler auto-vectorizes.
pub(crate) fn with_simd<W: WithSimd>(work: W) -> W::Output {
    match *ARCH {
        #[cfg(target_arch = "x86_64")]
        Arch::V4(simd) => Simd::vectorize(simd, work),
        #[cfg(target_arch = "x86_64")]
        Arch::V3(simd) => Simd::vectorize(simd, work),
        #[cfg(target_arch = "aarch64")]
        Arch::Neon(simd) => Simd::vectorize(simd, work),
        _ => work.with_simd(pulp::Scalar128b),
    }
}

/// Returns whether `S` is AVX2 or AVX-512, which includes it.
pub(crate) const fn has_avx2<S: Simd>() -> bool {
    cfg!(target_arch = "x86_64") && size_of::<S::f32s>() >= 32
}

/// Returns whether `S` is AVX2, with its 16 registers.
pub(crate) const fn is_avx2<S: Simd>() -> bool {
    has_avx2::<S>() && size_of::<S::f32s>() == 32
}

/// Makes a closure implement only `FnOnce`. An `Fn` or `FnMut` is called through a shim that is not inlined, and so is
/// compiled without the target features, which turns every intrinsic into a call.
#[inline(always)]
pub(crate) fn as_fn_once<R, F: FnOnce() -> R>(body: F) -> F {
    body
}

/// Evaluates an expression with the target features of `ARCH`, or with those of a `Simd` value. They apply only to
/// inlined code.
macro_rules! dispatch {
    ($body:expr) => {
        $crate::cpu::simd::with_simd($crate::cpu::simd::as_fn_once(
            #[inline(always)]
            || $body,
        ))
    };
    ($simd:expr, $body:expr) => {
        pulp::Simd::vectorize(
            $simd,
            $crate::cpu::simd::as_fn_once(
                #[inline(always)]
                || $body,
            ),
        )
    };
}
pub(crate) use dispatch;

/// The size of a cache line in bytes.
pub(crate) const CACHE_LINE_BYTES: usize = 64;

/// Prefetches the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    cfg_select! {
        target_arch = "x86_64" => {
            // SAFETY: a prefetch never faults, and SSE is part of the x86-64 baseline.
            unsafe { std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast()) };
        }
        target_arch = "aarch64" => {
            // SAFETY: a prefetch never faults, and modifies no register or memory.
            unsafe {
                std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
            }
        }
        _ => {
            let _ = address;
        }
    }
}

/// Like [`prefetch`], with a hint on x86-64 that the line should not enter the L1 cache.
#[inline(always)]
pub(crate) fn prefetch_to_l2<T>(address: *const T) {
    cfg_select! {
        target_arch = "x86_64" => {
            // SAFETY: a prefetch never faults, and SSE is part of the x86-64 baseline.
            unsafe { std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast()) };
        }
        _ => prefetch(address),
    }
}

/// Prefetches `len` elements from `start`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch_range<T>(start: *const T, len: usize) {
    (0..(len * size_of::<T>()).div_ceil(CACHE_LINE_BYTES))
        .for_each(|line| prefetch(start.wrapping_byte_add(line * CACHE_LINE_BYTES)));
}

/// Returns `pointer`, which the compiler must then compute once instead of in each access. On Intel processors, an
/// indexed memory operand of a multiply-add takes a second issue slot.
#[inline(always)]
pub(crate) fn keep_in_register<T>(pointer: *const T) -> *const T {
    cfg_select! {
        target_arch = "x86_64" => {
            let mut pointer = pointer;
            // SAFETY: the block has no instruction.
            unsafe {
                std::arch::asm!("/* {} */", inout(reg) pointer, options(pure, readonly, nostack, preserves_flags));
            }
            pointer
        }
        _ => pointer,
    }
}

/// Packs up to 64 flags into a bitmask. Iterating over its set bits avoids an unpredictable branch for each flag.
#[inline(always)]
pub(crate) fn pack_bitmask(flags: impl Iterator<Item = bool>) -> u64 {
    let mut mask = 0;
    for (index, flag) in flags.enumerate() {
        mask |= u64::from(flag) << index;
    }
    mask
}

/// Iterates over the indices of the set bits of `mask`, in ascending order.
#[inline(always)]
pub(crate) fn iter_set_bits(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let index = mask.lowest_one().map(|index| index as usize % 64);
        mask &= mask.wrapping_sub(1);
        index
    })
}
