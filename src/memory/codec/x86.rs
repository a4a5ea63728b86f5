//! Q8 and Q4 with AVX2. A group that single precision cannot take as it is goes to the portable code.

use std::arch::x86_64::*;

use super::group::{self, F16, Float, sizes, top_code};

/// The hardware's own prefetch stops at each page.
const PREFETCH_BYTES: usize = 2048;
/// Within this many powers of two from 1, no scale or step overflows or is subnormal.
const ORDINARY_EXPONENT: i32 = 64;

pub fn is_supported() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

const fn is_f16<F: Float>() -> bool {
    F::FRACTION_BITS == F16::FRACTION_BITS
}

/// A peak's value, unless it is marked, not finite, huge or tiny.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn ordinary<F: Float>(peak: u32) -> Option<f32> {
    if is_f16::<F>() {
        return (peak < F::INFINITY).then(|| _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(peak as i32))));
    }
    let is_ordinary = peak == 0 || ((peak >> F::FRACTION_BITS) as i32 - F::BIAS).abs() <= ORDINARY_EXPONENT;
    is_ordinary.then(|| f32::from_bits(peak << (32 - 8 * F::BYTES)))
}

#[inline]
fn part<T: bytemuck::Pod>(bytes: &[u8], index: usize) -> T {
    bytemuck::pod_read_unaligned(&bytes[index * size_of::<T>()..][..size_of::<T>()])
}

#[inline]
fn set_part<T: bytemuck::Pod>(bytes: &mut [u8], index: usize, value: T) {
    bytes[index * size_of::<T>()..][..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
}

/// Magnitudes compare as integers, with NaN and infinity on top.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn greatest_magnitude<F: Float>(group: &[u8]) -> u32 {
    if F::BYTES == 2 {
        // There is an instruction for the least of eight, so the bits are inverted.
        let inverted = |index| _mm256_andnot_si256(part(group, index), _mm256_set1_epi16(0x7fff));
        let least = _mm256_min_epu16(inverted(0), inverted(1));
        let least = _mm_min_epu16(_mm256_castsi256_si128(least), _mm256_extracti128_si256::<1>(least));
        return !_mm_cvtsi128_si32(_mm_minpos_epu16(least)) as u32 & 0x7fff;
    }
    let magnitude = |index| _mm256_and_si256(part(group, index), _mm256_set1_epi32(i32::MAX));
    let pair = |index| _mm256_max_epu32(magnitude(index), magnitude(index + 1));
    let most = _mm256_max_epu32(pair(0), pair(2));
    let most = _mm_max_epu32(_mm256_castsi256_si128(most), _mm256_extracti128_si256::<1>(most));
    let most = _mm_max_epu32(most, _mm_shuffle_epi32::<0b1110>(most));
    _mm_cvtsi128_si32(_mm_max_epu32(most, _mm_shuffle_epi32::<1>(most))) as u32
}

/// A group's codes, a byte each.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn quantise<F: Float>(group: &[u8], scale: f32) -> __m256i {
    let code = |values| _mm256_cvtps_epi32(_mm256_mul_ps(values, _mm256_set1_ps(scale)));
    if F::BYTES == 2 && !is_f16::<F>() {
        // Unpacking and packing both work within halves of a vector, and so undo each other's order.
        let sixteen = |index| {
            let (zero, elements) = (_mm256_setzero_si256(), part(group, index));
            let (low, high) = (_mm256_unpacklo_epi16(zero, elements), _mm256_unpackhi_epi16(zero, elements));
            _mm256_packs_epi32(code(_mm256_castsi256_ps(low)), code(_mm256_castsi256_ps(high)))
        };
        return _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi16(sixteen(0), sixteen(1)));
    }
    let eight = |index| code(if F::BYTES == 2 { _mm256_cvtph_ps(part(group, index)) } else { part(group, index) });
    let codes = _mm256_packs_epi16(_mm256_packs_epi32(eight(0), eight(1)), _mm256_packs_epi32(eight(2), eight(3)));
    _mm256_permutevar8x32_epi32(codes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
}

#[target_feature(enable = "avx2,f16c")]
pub fn encode<F: Float, const CODE_BITS: usize>(from: &[u8], to: &mut [u8]) {
    let (plain, coded) = sizes::<F, CODE_BITS>();
    for (from, to) in from.chunks_exact(plain).zip(to.chunks_exact_mut(coded)) {
        for line in 0..plain / 64 {
            _mm_prefetch::<_MM_HINT_T0>(from.as_ptr().wrapping_add(PREFETCH_BYTES + line * 64).cast());
        }
        let peak = greatest_magnitude::<F>(from);
        let Some(value) = ordinary::<F>(peak) else {
            group::encode::<F, CODE_BITS>(from, to);
            continue;
        };
        let codes = quantise::<F>(from, if peak == 0 { 0.0 } else { top_code(CODE_BITS) as f32 / value });
        F::write(peak, to);
        if CODE_BITS == 8 {
            set_part(&mut to[F::BYTES..], 0, codes);
        } else {
            let nibbles = _mm256_and_si256(codes, _mm256_set1_epi8(15));
            let high = _mm_slli_epi16::<4>(_mm256_extracti128_si256::<1>(nibbles));
            set_part(&mut to[F::BYTES..], 0, _mm_or_si128(_mm256_castsi256_si128(nibbles), high));
        }
    }
}

/// Rounds to the upper 16 bits, with ties to even, and leaves them in the lower.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn to_bf16(values: __m256) -> __m256i {
    let bits = _mm256_castps_si256(values);
    let is_odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
    _mm256_srli_epi32::<16>(_mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), is_odd))
}

#[target_feature(enable = "avx2,f16c")]
pub fn decode<F: Float, const CODE_BITS: usize>(from: &[u8], to: &mut [u8]) {
    let (plain, coded) = sizes::<F, CODE_BITS>();
    for (from, to) in from.chunks_exact(coded).zip(to.chunks_exact_mut(plain)) {
        _mm_prefetch::<_MM_HINT_T0>(from.as_ptr().wrapping_add(PREFETCH_BYTES).cast());
        let Some(peak) = ordinary::<F>(F::read(from)) else {
            group::decode::<F, CODE_BITS>(from, to);
            continue;
        };
        let (codes, step) = (&from[F::BYTES..], _mm256_set1_ps(peak / top_code(CODE_BITS) as f32));
        let bytes = |index| _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(part(codes, index)));
        let eight = |index: usize| {
            let codes = match (CODE_BITS, index) {
                (8, _) => bytes(index),
                (_, ..2) => _mm256_srai_epi32::<28>(_mm256_slli_epi32::<28>(bytes(index))),
                _ => _mm256_srai_epi32::<4>(bytes(index - 2)),
            };
            _mm256_mul_ps(_mm256_cvtepi32_ps(codes), step)
        };
        if F::BYTES == 4 {
            (0..4).for_each(|index| set_part(to, index, eight(index)));
        } else if is_f16::<F>() {
            (0..4).for_each(|index| set_part(to, index, _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(eight(index))));
        } else {
            for index in 0..2 {
                let packed = _mm256_packus_epi32(to_bf16(eight(2 * index)), to_bf16(eight(2 * index + 1)));
                set_part(to, index, _mm256_permute4x64_epi64::<0b11_01_10_00>(packed));
            }
        }
    }
}
