//! Seeded traffic of several kinds. A request is its blocks' ids, and an id stands for a whole prefix.

use std::ops::Range;

use fastrand::Rng;

pub type Requests = Vec<Vec<u64>>;

pub struct Traffic {
    pub rng: Rng,
    next_id: u64,
}

impl Traffic {
    pub fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), next_id: 0 }
    }

    pub fn fresh(&mut self, lengths: Range<u64>) -> Vec<u64> {
        let start = self.next_id;
        self.next_id += self.rng.u64(lengths);
        (start..self.next_id).collect()
    }

    /// One session starts in each unit of time, behind a shared prompt. After each turn it goes on with
    /// the chance that `goes_on` gives for the turns so far, a little longer and about `pause` later.
    pub fn sessions(&mut self, count: usize, pause: f64, goes_on: impl Fn(usize) -> f64) -> Requests {
        let (prompt, mut turns) = (self.fresh(2..3), Vec::new());
        for start in 0..count {
            let (mut time, mut ids) = (start as f64, [prompt.clone(), self.fresh(4..30)].concat());
            for turn in 1.. {
                turns.push((time, ids.clone()));
                if self.rng.f64() >= goes_on(turn) {
                    break;
                }
                time += pause * (2.0 * self.rng.f64() - 1.0).exp();
                ids.extend(self.fresh(1..4));
            }
        }
        turns.sort_by(|a, b| a.0.total_cmp(&b.0));
        turns.into_iter().map(|(_, ids)| ids).collect()
    }

    /// Questions about a few popular documents, among as many prompts that never come again.
    pub fn documents(&mut self, count: usize, documents: usize) -> Requests {
        let documents = Vec::from_iter((0..documents).map(|_| self.fresh(10..30)));
        let request = |_| match self.rng.bool() {
            true => [self.rng.choice(&documents).unwrap().clone(), self.fresh(1..2)].concat(),
            false => self.fresh(10..30),
        };
        (0..count).map(request).collect()
    }
}
