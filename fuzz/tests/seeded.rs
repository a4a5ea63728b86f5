//! Each target on changed copies of its samples. `KVLOFT_ROUNDS` makes it longer.

use std::panic::catch_unwind;

use fastrand::Rng;
use kvloft_fuzz::TARGETS;

fn change(input: &mut Vec<u8>, donor: &[u8], rng: &mut Rng) {
    let at = rng.usize(..=input.len());
    let end = input.len().min(at + rng.usize(1..=8));
    match rng.u8(..8) {
        0 => input.truncate(at),
        1 => drop(input.drain(at..end)),
        2 => input[at..end].fill(rng.choice([0, 0x7f, 0xff]).unwrap()),
        3 | 4 => {
            let (piece, to) = (&donor[rng.usize(..donor.len())..], if rng.bool() { at } else { end });
            input.splice(
                at..to,
                piece.iter().copied().take(if rng.bool() { to - at } else { rng.usize(..40) }),
            );
        }
        kind => input[at..end].iter_mut().take(1).for_each(|byte| {
            *byte = if kind == 5 { rng.u8(..) } else { byte.wrapping_add_signed(rng.i8(-2..=2)) }
        }),
    }
}

#[test]
fn no_input_shows_a_fault() {
    let rounds = std::env::var("KVLOFT_ROUNDS").map_or(5000, |rounds| rounds.parse().unwrap());
    for target in TARGETS {
        let (samples, mut taken) = ((target.samples)(), 0);
        assert!(samples.iter().all(|sample| (target.run)(sample)), "{} refuses a sample", target.name);
        for seed in 0..rounds {
            let mut rng = Rng::with_seed(seed);
            let mut input = rng.choice(&samples).unwrap().clone();
            for _ in 0..1 << rng.u8(..3) {
                change(&mut input, rng.choice(&samples).unwrap(), &mut rng);
            }
            let outcome = catch_unwind(|| (target.run)(&input));
            taken +=
                u64::from(outcome.unwrap_or_else(|_| panic!("{}: {}", target.name, input.escape_ascii())));
        }
        println!("{}: {taken} of {rounds} inputs were taken", target.name);
        assert!((rounds / 100..rounds).contains(&taken));
    }
}
