//! The cost function, against figures worked out by hand.

use kvloft::{
    event::Worker,
    index::{Candidate, Overlap, Selection},
};

fn idle(id: u64) -> Candidate {
    Candidate { worker: Worker { id, rank: 0 }, ..Candidate::default() }
}

#[test]
fn each_term_of_the_cost_counts() {
    let busy = Candidate { prefill_tokens: 160, decode_blocks: 7, requests: 3, ..idle(0) };
    let candidates = [busy, Candidate { decode_blocks: 1000, ..idle(1) }];
    let overlaps = [Overlap::new(busy.worker, [4, 8, 16])];
    let cost = |selection: Selection| selection.choose(&candidates, &overlaps, 320, 16).unwrap().cost;
    let default = Selection::default();
    // 30 blocks to prefill, and a credit of 4 + 0.75 * 4 + 0.25 * 8.
    assert_eq!(cost(default), 30.0 - 9.0 + 7.0);
    assert_eq!(cost(Selection { prefill_weight: 2.0, request_weight: 0.5, ..default }), 42.0 + 7.0 + 1.5);
    assert_eq!(cost(Selection { shared_credit: 0.5, shared_blocks: 10, ..default }), 30.0 - 12.0 + 7.0);
    // 10 blocks above the least loaded, for a request of 20, halve the device credit.
    assert_eq!(cost(Selection { credit_decay: 2.0, ..default }), 30.0 - 7.0 + 7.0);
    assert_eq!(cost(Selection { device_credit: 100.0, ..default }), 7.0);
    let bad = Selection { host_credit: f64::NAN, ..default }.choose(&candidates, &overlaps, 320, 16);
    assert!(bad.unwrap_err().to_string().starts_with("host_credit is NaN"));
}

#[test]
fn ties_and_samples_follow_the_seed() {
    let candidates = [10, 0, 0, 5].map(|decode_blocks| Candidate { decode_blocks, ..idle(0) });
    for (temperature, weights) in [(0.0, [0.0, 1.0, 1.0, 0.0]), (0.5, [-2.0, 0.0, 0.0, -1.0].map(f64::exp))] {
        let choose =
            |seed| Selection { seed, temperature, ..Selection::default() }.choose(&candidates, &[], 16, 16);
        let mut counts = [0.0; 4];
        for seed in 0..20_000 {
            assert_eq!(choose(seed).unwrap(), choose(seed).unwrap());
            counts[choose(seed).unwrap().candidate] += 1.0;
        }
        for (count, weight) in counts.into_iter().zip(weights) {
            let expected = 20_000.0 * weight / weights.iter().sum::<f64>();
            assert!((count - expected).abs() <= 4.0 * expected.sqrt(), "{counts:?} at {temperature}");
        }
    }
}
