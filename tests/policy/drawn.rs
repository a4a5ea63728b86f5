//! Traffic whose shape is drawn from a seed too, most of it hard on any policy but LRU.

use std::{f64::consts::TAU, ops::Range};

use fastrand::Rng;

use crate::traffic::{Requests, Traffic};

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    LockStep,
    UnevenLockStep,
    Loops,
    Chats,
    Agents,
    Documents,
    /// Several of the kinds above, one after another.
    Shifts,
    /// Popular documents, scans and prompts that are used twice, by turns.
    ScansAndPairs,
    /// Two kinds at once.
    Mixed,
    Waves,
}

use Kind::*;

pub const KINDS: [Kind; 10] =
    [LockStep, UnevenLockStep, Loops, Chats, Agents, Documents, Shifts, ScansAndPairs, Mixed, Waves];

/// 2,000 requests or a few more.
pub fn drawn(kind: Kind, seed: u64) -> Requests {
    let rng = &mut Rng::with_seed(seed * 100 + kind as u64);
    let count = rng.usize(2000..3000);
    Traffic::new(seed).of_kind(kind, rng, count)
}

/// Every order of magnitude is as likely.
fn spread(rng: &mut Rng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(rng.f64())
}

impl Traffic {
    fn of_kind(&mut self, kind: Kind, rng: &mut Rng, count: usize) -> Requests {
        let mut plain = |rng: &mut Rng, count| self.of_kind(KINDS[rng.usize(..Shifts as usize)], rng, count);
        match kind {
            LockStep => {
                let turns = rng.usize(2..30);
                self.lock_step(count, spread(rng, 8.0, 400.0) as usize, turns..turns + 1)
            }
            UnevenLockStep => {
                let turns = rng.usize(4..40);
                self.lock_step(count, spread(rng, 8.0, 400.0) as usize, rng.usize(1..turns)..turns)
            }
            Loops => {
                let width = spread(rng, 10.0, 600.0) as usize;
                self.loops(count, width..rng.usize(width + 1..3 * width), rng.usize(2..8))
            }
            Chats => {
                let (first, later) = (0.7 * rng.f64(), 0.85 * rng.f64());
                self.sessions(count, spread(rng, 5.0, 400.0), |turn| if turn == 1 { first } else { later })
            }
            Agents => {
                let turns = rng.usize(2..25);
                self.sessions(count / turns + 1, spread(rng, 1.0, 100.0), |turn| f64::from(turn < turns))
            }
            Documents => {
                let (phases, documents) = (rng.usize(1..8), spread(rng, 10.0, 500.0) as usize);
                (0..phases).flat_map(|_| self.documents(count / phases + 1, documents)).collect()
            }
            Shifts => {
                let phases = rng.usize(2..6);
                (0..phases).flat_map(|_| plain(rng, count / phases + 1)).collect()
            }
            ScansAndPairs => {
                let mut requests = Vec::new();
                while requests.len() < count {
                    let (length, width) = (rng.usize(100..count / 2), spread(rng, 10.0, 600.0) as usize);
                    requests.extend(match rng.usize(..3) {
                        0 => self.documents(length, width / 3),
                        1 => self.sessions(length / 2, 0.0, |_| 0.0),
                        _ => self.loops(2 * width, width..width + 1, 2),
                    });
                }
                requests
            }
            Mixed => {
                let [first, second] = [(); 2].map(|()| plain(rng, count / 2));
                first.into_iter().zip(second).flat_map(<[_; 2]>::from).collect()
            }
            Waves => {
                self.waves(count, spread(rng, 20.0, 300.0), spread(rng, 3.0, 40.0), spread(rng, 0.03, 0.5))
            }
        }
    }

    /// Agents in lock step whose number swings about `width`, once in `period` rounds. Before each turn an
    /// agent starts afresh with the chance `ends`.
    fn waves(&mut self, count: usize, width: f64, period: f64, ends: f64) -> Requests {
        let (mut agents, mut requests, mut phase) = (Requests::new(), Vec::new(), 0.0);
        while requests.len() < count {
            phase += TAU / period;
            agents.resize((width * (1.1 + phase.sin())) as usize + 1, Vec::new());
            for ids in &mut agents {
                if self.rng.f64() < ends {
                    ids.clear();
                }
                ids.extend(self.fresh(1..5));
                requests.push(ids.clone());
            }
        }
        requests
    }

    /// Batches of `width` agents that take their turns in lock step, each turn a little longer. The next
    /// batch starts when all have finished, so the working set grows and collapses.
    fn lock_step(&mut self, count: usize, width: usize, turns: Range<usize>) -> Requests {
        let (prompt, mut requests) = (self.fresh(2..3), Vec::new());
        while requests.len() < count {
            let agent = |_| (self.rng.usize(turns.clone()), [prompt.clone(), self.fresh(2..12)].concat());
            let mut agents = Vec::from_iter((0..width).map(agent));
            for turn in 0..turns.end {
                for (_, ids) in agents.iter_mut().filter(|(turns, _)| turn < *turns) {
                    requests.push(ids.clone());
                    ids.extend(self.fresh(1..4));
                }
            }
        }
        requests.truncate(count);
        requests
    }

    /// Sets of `width` prompts, each set gone through in order `rounds` times and then dropped.
    fn loops(&mut self, count: usize, width: Range<usize>, rounds: usize) -> Requests {
        let mut requests = Vec::new();
        while requests.len() < count {
            let prompts = Vec::from_iter((0..self.rng.usize(width.clone())).map(|_| self.fresh(4..30)));
            requests.extend(prompts.iter().cycle().take(rounds * prompts.len()).cloned());
        }
        requests.truncate(count);
        requests
    }
}
