//! What Q8 and Q4 mean: the portable code for a group of elements, which the vector code must match.
//!
//! A group is its peak, the greatest finite magnitude, and a signed code for each element. The arithmetic is
//! single precision with no limit on the exponent, so nothing overflows, and a thread that flushes
//! subnormals to zero gets the same bytes.

use std::array::from_fn;

pub const ELEMENTS: usize = 32;

/// An IEEE 754 binary format.
pub trait Float {
    const BYTES: usize;
    const FRACTION_BITS: u32;

    const SIGN: u32 = 1 << (Self::BYTES * 8 - 1);
    const INFINITY: u32 = Self::SIGN - (1 << Self::FRACTION_BITS);
    const NAN: u32 = Self::INFINITY | 1 << (Self::FRACTION_BITS - 1);
    const BIAS: i32 = (Self::INFINITY >> (Self::FRACTION_BITS + 1)) as i32;

    fn read(bytes: &[u8]) -> u32 {
        let mut word = [0; 4];
        word[..Self::BYTES].copy_from_slice(&bytes[..Self::BYTES]);
        u32::from_le_bytes(word)
    }

    fn write(bits: u32, bytes: &mut [u8]) {
        bytes[..Self::BYTES].copy_from_slice(&bits.to_le_bytes()[..Self::BYTES]);
    }

    /// The exact value of a finite number.
    fn widen(bits: u32) -> f64 {
        let magnitude = bits & (Self::SIGN - 1);
        let exponent = (magnitude >> Self::FRACTION_BITS).max(1);
        let units = f64::from((magnitude - ((exponent - 1) << Self::FRACTION_BITS)) as i32);
        let value = units * two_to_the(exponent as i32 - Self::BIAS - Self::FRACTION_BITS as i32);
        if bits & Self::SIGN == 0 { value } else { -value }
    }

    /// The nearest finite number, with ties to even.
    fn narrow(value: f64) -> u32 {
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).max(1 - Self::BIAS);
        let units = nearest(value.abs() * two_to_the(Self::FRACTION_BITS as i32 - exponent)) as u32;
        let magnitude = (((exponent + Self::BIAS - 1) as u32) << Self::FRACTION_BITS) + units;
        magnitude.min(Self::INFINITY - 1) | if value < 0.0 { Self::SIGN } else { 0 }
    }
}

pub enum F16 {}
pub enum Bf16 {}
pub enum F32 {}

impl Float for F16 {
    const BYTES: usize = 2;
    const FRACTION_BITS: u32 = 10;
}

impl Float for Bf16 {
    const BYTES: usize = 2;
    const FRACTION_BITS: u32 = 7;
}

impl Float for F32 {
    const BYTES: usize = 4;
    const FRACTION_BITS: u32 = 23;
}

fn two_to_the(power: i32) -> f64 {
    f64::from_bits(((power + 1023) as u64) << 52)
}

/// With ties to even. The sum has no bits for a fraction, so the addition itself rounds.
fn nearest(value: f64) -> i32 {
    (value + 1.5 * two_to_the(52)).to_bits() as i32
}

/// Rounds to 24 significant bits, with ties to even.
fn single(value: f64) -> f64 {
    let bits = value.to_bits();
    f64::from_bits((bits + (1 << 28) - 1 + (bits >> 29 & 1)) >> 29 << 29)
}

/// The code of the peak. A group that holds a NaN or an infinity gives it to infinity, and uses the next.
pub const fn top_code(code_bits: usize) -> i32 {
    (1 << (code_bits - 1)) - 1
}

pub const fn coded_bytes(element_bytes: usize, code_bits: usize) -> usize {
    element_bytes + ELEMENTS * code_bits / 8
}

/// A group's bytes, plain and coded.
pub const fn sizes<F: Float, const CODE_BITS: usize>() -> (usize, usize) {
    (ELEMENTS * F::BYTES, coded_bytes(F::BYTES, CODE_BITS))
}

/// Encodes whole groups.
#[inline(never)]
pub fn encode<F: Float, const CODE_BITS: usize>(from: &[u8], to: &mut [u8]) {
    let ((plain, coded), top) = (sizes::<F, CODE_BITS>(), top_code(CODE_BITS));
    for (from, to) in from.chunks_exact(plain).zip(to.chunks_exact_mut(coded)) {
        let elements: [u32; ELEMENTS] = from_fn(|index| F::read(&from[index * F::BYTES..]));
        let magnitudes = elements.map(|bits| bits & (F::SIGN - 1));
        let is_marked = magnitudes.iter().fold(0, |most, &it| it.max(most)) >= F::INFINITY;
        let peak = magnitudes.iter().fold(0, |most, &it| if it < F::INFINITY { it.max(most) } else { most });
        let scale = single(f64::from(top - i32::from(is_marked)) / F::widen(peak.max(1)));
        let mut codes = elements.map(|bits| nearest(single(F::widen(bits) * scale)) as u8);
        if is_marked {
            for ((code, bits), magnitude) in codes.iter_mut().zip(elements).zip(magnitudes) {
                if magnitude > F::INFINITY {
                    *code = (-top - 1) as u8;
                } else if magnitude == F::INFINITY {
                    *code = if bits == magnitude { top } else { -top } as u8;
                }
            }
        }
        F::write(if is_marked { peak | F::SIGN } else { peak }, to);
        for (index, byte) in to[F::BYTES..].iter_mut().enumerate() {
            *byte = if CODE_BITS == 8 { codes[index] } else { codes[index] & 15 | codes[index + 16] << 4 };
        }
    }
}

/// Decodes whole groups.
#[inline(never)]
pub fn decode<F: Float, const CODE_BITS: usize>(from: &[u8], to: &mut [u8]) {
    let ((plain, coded), top) = (sizes::<F, CODE_BITS>(), top_code(CODE_BITS));
    for (from, to) in from.chunks_exact(coded).zip(to.chunks_exact_mut(plain)) {
        let (peak, bytes) = (F::read(from), &from[F::BYTES..]);
        let codes: [i32; ELEMENTS] = from_fn(|index| match (CODE_BITS, index) {
            (8, _) => i32::from(bytes[index] as i8),
            (_, ..16) => i32::from((bytes[index] << 4) as i8 >> 4),
            _ => i32::from(bytes[index - 16] as i8 >> 4),
        });
        let is_marked = peak & F::SIGN != 0;
        let step = single(F::widen(peak & !F::SIGN) / f64::from(top - i32::from(is_marked)));
        let mut elements = codes.map(|code| F::narrow(single(f64::from(code) * step)));
        if is_marked {
            for (bits, code) in elements.iter_mut().zip(codes).filter(|(_, code)| code.abs() >= top) {
                *bits = match code {
                    _ if code == top => F::INFINITY,
                    _ if code == -top => F::INFINITY | F::SIGN,
                    _ => F::NAN,
                };
            }
        }
        elements.iter().zip(to.chunks_exact_mut(F::BYTES)).for_each(|(&bits, to)| F::write(bits, to));
    }
}
