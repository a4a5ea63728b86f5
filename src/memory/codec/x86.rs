//! Q8 and Q4 with AVX2. A group that single precision cannot take as it is goes to the portable code.

use std::{arch::x86_64::*, ops::Range};

use super::group::{self, ELEMENTS, F16, F32, Float, sizes, top_code};

/// The hardware's own prefetch stops at each page.
const PREFETCH_BYTES: usize = 2048;
/// Within this many powers of two from 1, no scale or step overflows or is subnormal.
const ORDINARY_EXPONENT: i32 = 64;
/// As many groups as a vector has peaks for.
const BATCH: usize = 8;

pub fn is_supported() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

const fn is_f16<F: Float>() -> bool {
    F::FRACTION_BITS == F16::FRACTION_BITS
}

/// With zero, the bits of the peaks that are not marked, infinite, huge or tiny.
const fn ordinary_peaks<F: Float>() -> Range<u32> {
    if is_f16::<F>() {
        return 0..F::INFINITY;
    }
    let (least, most) = ((F::BIAS - ORDINARY_EXPONENT) as u32, (F::BIAS + ORDINARY_EXPONENT) as u32);
    least << F::FRACTION_BITS..most << F::FRACTION_BITS
}

#[inline]
fn part<T: bytemuck::Pod>(bytes: &[u8], index: usize) -> T {
    bytemuck::pod_read_unaligned(&bytes[index * size_of::<T>()..][..size_of::<T>()])
}

#[inline]
fn set_part<T: bytemuck::Pod>(bytes: &mut [u8], index: usize, value: T) {
    bytes[index * size_of::<T>()..][..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
}

/// The peaks of up to eight groups, and what to multiply their elements by, which has its sign set unless the
/// group is ordinary. One at a time, the wait for each peak and its division would take longer than all the rest.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn survey<F: Float>(groups: &[u8], top_code: i32) -> ([u32; BATCH], [f32; BATCH]) {
    let (all, size) = (|bits: u32| _mm256_set1_epi32(bits as i32), ELEMENTS * F::BYTES);
    // Magnitudes compare as integers, with NaN and infinity on top.
    let max = |a, b| if F::BYTES == 2 { _mm256_max_epu16(a, b) } else { _mm256_max_epu32(a, b) };
    let one = |index: usize| {
        let Some(group) = groups.get(index * size..(index + 1) * size) else { return all(0) };
        let mask = all(if F::BYTES == 2 { 0x7fff_7fff } else { 0x7fff_ffff });
        let pair =
            |at| max(_mm256_and_si256(part(group, at), mask), _mm256_and_si256(part(group, at + 1), mask));
        if F::BYTES == 2 { pair(0) } else { max(pair(0), pair(2)) }
    };
    let two = |a, b| max(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    let four = |a, b| max(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
    let low = four(two(one(0), one(1)), two(one(2), one(3)));
    let high = four(two(one(4), one(5)), two(one(6), one(7)));
    let mut peaks =
        max(_mm256_permute2x128_si256::<0x20>(low, high), _mm256_permute2x128_si256::<0x31>(low, high));
    if F::BYTES == 2 {
        peaks = _mm256_srli_epi32::<16>(max(peaks, _mm256_slli_epi32::<16>(peaks)));
    }
    let values = match F::BYTES {
        4 => _mm256_castsi256_ps(peaks),
        _ if !is_f16::<F>() => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(peaks)),
        _ => _mm256_cvtph_ps(_mm_packus_epi32(
            _mm256_castsi256_si128(peaks),
            _mm256_extracti128_si256::<1>(peaks),
        )),
    };
    let Range { start, end } = ordinary_peaks::<F>();
    let is_odd =
        _mm256_or_si256(_mm256_cmpgt_epi32(all(start), peaks), _mm256_cmpgt_epi32(peaks, all(end - 1)));
    // A group of zeros may have any finite scale.
    let divisors = _mm256_max_epi32(_mm256_castps_si256(values), all(ordinary_peaks::<F32>().start));
    let scales = _mm256_div_ps(_mm256_set1_ps(top_code as f32), _mm256_castsi256_ps(divisors));
    let is_odd = _mm256_andnot_si256(_mm256_cmpeq_epi32(peaks, all(0)), is_odd);
    (bytemuck::cast(peaks), bytemuck::cast(_mm256_or_si256(_mm256_castps_si256(scales), is_odd)))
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
    let eight =
        |index| code(if F::BYTES == 2 { _mm256_cvtph_ps(part(group, index)) } else { part(group, index) });
    let codes =
        _mm256_packs_epi16(_mm256_packs_epi32(eight(0), eight(1)), _mm256_packs_epi32(eight(2), eight(3)));
    _mm256_permutevar8x32_epi32(codes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
}

#[target_feature(enable = "avx2,f16c")]
pub fn encode<F: Float, const CODE_BITS: usize>(from: &[u8], to: &mut [u8]) {
    let (plain, coded) = sizes::<F, CODE_BITS>();
    let mut next = survey::<F>(from, top_code(CODE_BITS));
    for (index, (batch, to)) in from.chunks(BATCH * plain).zip(to.chunks_mut(BATCH * coded)).enumerate() {
        let (peaks, scales) = next;
        next = survey::<F>(&from[index * BATCH * plain + batch.len()..], top_code(CODE_BITS));
        for ((from, to), (peak, scale)) in
            batch.chunks_exact(plain).zip(to.chunks_exact_mut(coded)).zip(peaks.iter().zip(&scales))
        {
            for line in 0..plain / 64 {
                _mm_prefetch::<_MM_HINT_T0>(from.as_ptr().wrapping_add(PREFETCH_BYTES + line * 64).cast());
            }
            if (scale.to_bits() as i32) < 0 {
                group::encode::<F, CODE_BITS>(from, to);
                continue;
            }
            let codes = quantise::<F>(from, *scale);
            F::write(*peak, to);
            if CODE_BITS == 8 {
                set_part(&mut to[F::BYTES..], 0, codes);
            } else {
                let nibbles = _mm256_and_si256(codes, _mm256_set1_epi8(15));
                let high = _mm_slli_epi16::<4>(_mm256_extracti128_si256::<1>(nibbles));
                set_part(&mut to[F::BYTES..], 0, _mm_or_si128(_mm256_castsi256_si128(nibbles), high));
            }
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
        let peak = F::read(from);
        if peak != 0 && !ordinary_peaks::<F>().contains(&peak) {
            group::decode::<F, CODE_BITS>(from, to);
            continue;
        }
        let peak = match is_f16::<F>() {
            true => _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(peak as i32))),
            false => f32::from_bits(peak << (32 - 8 * F::BYTES)),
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
            (0..4).for_each(|index| {
                set_part(to, index, _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(eight(index)))
            });
        } else {
            for index in 0..2 {
                let packed = _mm256_packus_epi32(to_bf16(eight(2 * index)), to_bf16(eight(2 * index + 1)));
                set_part(to, index, _mm256_permute4x64_epi64::<0b11_01_10_00>(packed));
            }
        }
    }
}
