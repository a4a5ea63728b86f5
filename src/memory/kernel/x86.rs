//! Kernels that load each vector once, store it, and fold it into the CRC by carry-less multiplication.
//!
//! Copying and then calling crc-fast is half as fast where that crate has only 128-bit code.

use std::arch::x86_64::*;

use super::{FOLD_BYTES, Kernel, LINE_BYTES, STORE, STREAM};

/// The hardware's own prefetch stops at each page, and falls behind the multiplications.
const PREFETCH_BYTES: usize = 2048;

/// x^`power` modulo the CRC-64/NVMe polynomial, with its bits reflected.
const fn x_to_the(mut power: usize) -> i64 {
    let mut value = 1u64 << 63;
    while power > 0 {
        value = value >> 1 ^ if value & 1 == 1 { 0x9a6c_9329_ac4b_c9b5 } else { 0 };
        power -= 1;
    }
    value as i64
}

/// For each 16 bytes, what moves their first and second halves `step` bytes on. A reflected product is
/// one place too high, hence the odd powers.
const fn multipliers<const WORDS: usize>(step: usize) -> [i64; WORDS] {
    let (mut words, mut at) = ([0; WORDS], 0);
    while at < WORDS {
        words[at] = x_to_the(step * 8 + if at % 2 == 0 { 64 } else { 0 } - 1);
        at += 1;
    }
    words
}

macro_rules! kernel {
    ($name:ident, $features:literal, $vector:ty, $lanes:literal, $stream:ident, $multiply:ident, $xor:ident) => {
        #[target_feature(enable = $features)]
        unsafe fn $name<const MODE: u8>(
            from: *const u8,
            to: *mut u8,
            len: usize,
            state: u64,
            folded: &mut [u8; FOLD_BYTES],
        ) -> usize {
            const WIDTH: usize = size_of::<$vector>();
            const STEP: usize = WIDTH * $lanes;
            // SAFETY: the caller passes whole steps, and a destination that is aligned for `STREAM`.
            unsafe {
                let take = |offset: usize| {
                    let vector = from.add(offset).cast::<$vector>().read_unaligned();
                    match MODE {
                        STORE => to.add(offset).cast::<$vector>().write_unaligned(vector),
                        STREAM => $stream(to.add(offset).cast(), vector),
                        _ => {}
                    }
                    vector
                };
                let prefetch = |offset: usize| _mm_prefetch::<_MM_HINT_T0>(from.add(offset).cast());
                (0..len.min(PREFETCH_BYTES + STEP)).step_by(LINE_BYTES).for_each(prefetch);

                let by: $vector = std::mem::transmute(const { multipliers::<{ WIDTH / 8 }>(STEP) });
                let mut state_words = [0; WIDTH / 8];
                state_words[0] = state;
                let state: $vector = std::mem::transmute(state_words);
                let mut sums: [$vector; $lanes] = std::array::from_fn(|lane| take(lane * WIDTH));
                sums[0] = $xor(sums[0], state);
                for offset in (STEP..len).step_by(STEP) {
                    if offset + PREFETCH_BYTES < len {
                        (0..STEP)
                            .step_by(LINE_BYTES)
                            .for_each(|line| prefetch(offset + PREFETCH_BYTES + line));
                    }
                    for (lane, sum) in sums.iter_mut().enumerate() {
                        let moved = $xor($multiply::<0x00>(*sum, by), $multiply::<0x11>(*sum, by));
                        *sum = $xor(moved, take(offset + lane * WIDTH));
                    }
                }
                // The CRC will add its state to the first bytes again, and twice is not at all.
                sums[0] = $xor(sums[0], state);
                folded.as_mut_ptr().cast::<[$vector; $lanes]>().write_unaligned(sums);
            }
            STEP
        }
    };
}

kernel!(
    fold_512,
    "avx512f,vpclmulqdq",
    __m512i,
    4,
    _mm512_stream_si512,
    _mm512_clmulepi64_epi128,
    _mm512_xor_si512
);
kernel!(
    fold_256,
    "avx2,vpclmulqdq",
    __m256i,
    4,
    _mm256_stream_si256,
    _mm256_clmulepi64_epi128,
    _mm256_xor_si256
);
kernel!(fold_128, "pclmulqdq", __m128i, 8, _mm_stream_si128, _mm_clmulepi64_si128, _mm_xor_si128);

pub fn kernels<const MODE: u8>() -> impl Iterator<Item = Kernel> {
    let is_wide = is_x86_feature_detected!("vpclmulqdq");
    let kernels: [(bool, Kernel); 3] = [
        (is_wide && is_x86_feature_detected!("avx512f"), fold_512::<MODE>),
        (is_wide && is_x86_feature_detected!("avx2"), fold_256::<MODE>),
        (is_x86_feature_detected!("pclmulqdq"), fold_128::<MODE>),
    ];
    kernels.into_iter().filter_map(|(is_supported, kernel)| is_supported.then_some(kernel))
}
