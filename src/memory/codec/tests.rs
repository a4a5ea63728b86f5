use fastrand::Rng;

use super::{group::*, kernels};

/// Written apart from the codec's own conversions.
fn value<F: Float>(bits: u32) -> f64 {
    if F::FRACTION_BITS != 10 {
        return f32::from_bits(bits << (32 - 8 * F::BYTES)).into();
    }
    let (exponent, fraction) = ((bits >> 10 & 31) as i32, f64::from(bits & 1023) / 1024.0);
    let magnitude = match exponent {
        0 => fraction * 2f64.powi(-14),
        31 if fraction == 0.0 => f64::INFINITY,
        31 => f64::NAN,
        _ => (1.0 + fraction) * 2f64.powi(exponent - 15),
    };
    if bits >> 15 == 1 { -magnitude } else { magnitude }
}

/// Groups with every exponent as their peak's, and some with NaN, infinity, zeros and the extremes.
fn samples<F: Float>() -> Vec<u8> {
    let (mut rng, mut bytes) = (Rng::with_seed(F::FRACTION_BITS.into()), Vec::new());
    let (unit, most) = (1 << F::FRACTION_BITS, F::INFINITY - 1);
    let odd = [0, 1, unit - 1, unit, most, F::INFINITY, F::INFINITY + 1, F::NAN, F::SIGN - 1];
    let peaks = (0..1 << 15).map(|index| if F::BYTES == 2 { index } else { index << 16 | index });
    for peak in peaks.chain(0..300).chain([most; 50]).map(|peak| peak.min(most)) {
        let (spread, has_odd) = (unit * rng.u32(1..12), rng.u8(..8) == 0);
        let mut group = [0; ELEMENTS].map(|_| match has_odd && rng.u8(..8) == 0 {
            true => odd[rng.usize(..odd.len())],
            false => rng.u32(peak.saturating_sub(spread)..=peak),
        });
        group[rng.usize(..ELEMENTS)] = peak;
        for magnitude in group {
            bytes.extend(&(magnitude | if rng.bool() { F::SIGN } else { 0 }).to_le_bytes()[..F::BYTES]);
        }
    }
    bytes
        .extend([F::NAN, F::INFINITY, 0].iter().flat_map(|it| it.to_le_bytes()[..F::BYTES].repeat(ELEMENTS)));
    bytes
}

fn round_trip<F: Float, const BITS: usize>(
    [decode, encode]: [super::Kernel; 2],
    plain: &[u8],
) -> [Vec<u8>; 2] {
    let (plain_bytes, coded_bytes) = sizes::<F, BITS>();
    let (mut coded, mut back) = (vec![0; plain.len() / plain_bytes * coded_bytes], vec![0; plain.len()]);
    // SAFETY: the kernels are portable, or `kernels` checked the processor.
    unsafe {
        encode(plain, &mut coded);
        decode(&coded, &mut back);
    }
    [coded, back]
}

fn check<F: Float, const BITS: usize>() {
    let plain = samples::<F>();
    let portable = round_trip::<F, BITS>([decode::<F, BITS>, encode::<F, BITS>], &plain);
    assert!(portable == round_trip::<F, BITS>(kernels::<F, BITS>(), &plain), "the two paths differ");

    let values =
        |bytes: &[u8]| -> Vec<_> { bytes.chunks(F::BYTES).map(|it| value::<F>(F::read(it))).collect() };
    for (before, after) in values(&plain).chunks(ELEMENTS).zip(values(&portable[1]).chunks(ELEMENTS)) {
        let peak = before.iter().filter(|it| it.is_finite()).fold(0f64, |peak, it| peak.max(it.abs()));
        let steps = if BITS == 8 { 254.0 } else { 14.0 }
            - if before.iter().all(|it| it.is_finite()) { 0.0 } else { 2.0 };
        // The bound of docs/snapshots.md.
        let rounding = (peak * 0.5f64.powi(F::FRACTION_BITS as i32 + 1)).max(value::<F>(1) / 2.0);
        let bound = peak / steps + peak * 0.5f64.powi(22) + rounding;
        for (&before, &after) in before.iter().zip(after) {
            let is_kept = match before {
                _ if before.is_nan() => after.is_nan(),
                _ if before.is_infinite() || before == 0.0 => after == before,
                _ => (after - before).abs() <= bound,
            };
            assert!(is_kept, "{before:e} became {after:e}, with a peak of {peak:e}");
        }
    }
}

#[test]
fn f16_keeps_the_bound_on_both_paths() {
    check::<F16, 8>();
    check::<F16, 4>();
}

#[test]
fn bf16_keeps_the_bound_on_both_paths() {
    check::<Bf16, 8>();
    check::<Bf16, 4>();
}

#[test]
fn f32_keeps_the_bound_on_both_paths() {
    check::<F32, 8>();
    check::<F32, 4>();
}

#[test]
fn a_group_has_the_documented_bytes() {
    let mut elements = [0f32; ELEMENTS];
    (elements[0], elements[1], elements[16], elements[17]) = (-7.0, 2.5, 1.0, -3.0);
    let coded = |elements: [f32; ELEMENTS]| {
        let plain: Vec<_> = elements.iter().flat_map(|it| it.to_le_bytes()).collect();
        round_trip::<F32, 4>(kernels::<F32, 4>(), &plain)[0][..7].to_vec()
    };
    assert_eq!(coded(elements), [0, 0, 0xe0, 0x40, 0x19, 0xd2, 0]);
    (elements[0], elements[2], elements[18]) = (-6.0, f32::NAN, f32::NEG_INFINITY);
    assert_eq!(coded(elements), [0, 0, 0xc0, 0xc0, 0x1a, 0xd2, 0x98]);
}
