//! From the ages at which each level was reused, the lifetimes that would give the most hits.
//!
//! Keeping a level's entries up to some age wins the reuses below that age, and costs room: entries
//! multiplied by time. The room is best shared out when every level's last hit costs the same.

use std::array;

use super::{LEVELS, NEW};

/// Ages are counted in four steps to an octave, up to 2^44.
pub const AGES: usize = 176;
/// No lifetime is more than this many times LRU's, or less than that part of it.
pub const REACH: f64 = 16.0;

pub type PerLevel = [f64; LEVELS];

/// A float's exponent and first two bits are a logarithm of just this kind.
const STEP_SHIFT: u32 = f64::MANTISSA_DIGITS - 3;

#[inline]
pub fn step_of(age: f64) -> usize {
    (((age.max(1.0).to_bits() - 1f64.to_bits()) >> STEP_SHIFT) as usize).min(AGES - 1)
}

fn age_at(step: usize) -> f64 {
    f64::from_bits(1f64.to_bits() + ((step as u64) << STEP_SHIFT))
}

/// Each level's total of something, if its entries are kept up to each step of age.
struct Curves(Vec<PerLevel>);

impl Curves {
    fn total(&self, lifetimes: PerLevel) -> f64 {
        let at = |(level, age): (usize, f64)| {
            let step = step_of(age).min(self.0.len() - 2);
            let part = ((age - age_at(step)) / (age_at(step + 1) - age_at(step))).clamp(0.0, 1.0);
            self.0[step][level] + part * (self.0[step + 1][level] - self.0[step][level])
        };
        lifetimes.into_iter().enumerate().map(at).sum()
    }
}

pub struct Forecast {
    hits: Curves,
    room: Curves,
    uses: PerLevel,
}

impl Forecast {
    /// `uses` left an entry at each level, and `reuses(step)` of those were followed by another at that
    /// age. They have been counted for the time `watched`. Ages above `horizon` are left out.
    pub fn new(uses: PerLevel, reuses: impl Fn(usize) -> PerLevel, watched: f64, horizon: f64) -> Self {
        let steps = (step_of(horizon) + 2).min(AGES);
        let (mut hits, mut room) = (vec![[0.0; LEVELS]; steps], vec![[0.0; LEVELS]; steps]);
        for step in 1..steps {
            let (reuses, width) = (reuses(step - 1), age_at(step) - age_at(step - 1));
            // Only the uses that are this old can have shown such a reuse yet, and the higher levels
            // came into being later than the count did.
            let scale = 1.0 / (1.0 - 1.5 * age_at(step) / watched).max(0.25);
            for level in 0..LEVELS {
                // Some entries always wait in vain, so that no lifetime is free.
                let waiting = uses[level] - hits[step - 1][level];
                let reused = (reuses[level] * scale).min(waiting);
                let kept = (waiting - reused / 2.0).max(uses[level] / 50.0);
                hits[step][level] = hits[step - 1][level] + reused;
                room[step][level] = room[step - 1][level] + kept * width;
            }
        }
        Self { hits: Curves(hits), room: Curves(room), uses }
    }

    /// The one lifetime for all levels that takes as much room as these do.
    pub fn lru_lifetime(&self, lifetimes: PerLevel) -> f64 {
        let budget = self.room.total(lifetimes);
        let room_at = |step: usize| self.room.0[step].iter().sum::<f64>();
        let step = self.room.0.partition_point(|room| room.iter().sum::<f64>() <= budget);
        let step = step.clamp(1, self.room.0.len() - 1);
        let part = share(budget, room_at(step - 1), room_at(step));
        age_at(step - 1) + part * (age_at(step) - age_at(step - 1))
    }

    /// The best lifetimes in the room that LRU takes. They never fall from one level to the next, and
    /// only a tail's is below `shortest`, by half at most.
    pub fn best_lifetimes(&self, lru: f64, shortest: f64) -> PerLevel {
        let budget = self.room.total([lru; LEVELS]);
        let last = step_of(lru * REACH).min(self.room.0.len() - 1);
        let firsts = array::from_fn(|level| {
            step_of(if level < NEW.into() { (shortest / 2.0).max(lru / REACH) } else { shortest }).min(last)
        });
        let (mut cheap, mut dear) = (1e-4 / lru, 1e2 / lru);
        let (mut long, mut short) = ([age_at(last); LEVELS], firsts.map(age_at));
        for _ in 0..10 {
            let price = (cheap * dear).sqrt();
            let lifetimes = self.best_at_price(price, firsts, last);
            if self.room.total(lifetimes) > budget {
                (cheap, long) = (price, lifetimes);
            } else {
                (dear, short) = (price, lifetimes);
            }
        }
        let part = share(budget, self.room.total(short), self.room.total(long));
        array::from_fn(|level| short[level] + part * (long[level] - short[level]))
    }

    /// The rising lifetimes with the most hits less `price` for each unit of room.
    fn best_at_price(&self, price: f64, firsts: [usize; LEVELS], last: usize) -> PerLevel {
        // The worth of each level and those below it, and its best step, if none may pass the step in hand.
        let mut worth = [f64::MIN; LEVELS];
        let mut chosen = [[0u8; LEVELS]; AGES];
        let mut best = firsts.map(|step| step as u8);
        for (step, chosen) in chosen.iter_mut().enumerate().take(last + 1).skip(firsts[0]) {
            let (hits, room) = (&self.hits.0[step], &self.room.0[step]);
            let mut below = 0.0;
            for level in (0..LEVELS).take_while(|&level| step >= firsts[level]) {
                let here = below + hits[level] - price * room[level];
                if here > worth[level] {
                    (worth[level], best[level]) = (here, step as u8);
                }
                below = worth[level];
            }
            *chosen = best;
        }
        let (mut lifetimes, mut step) = ([0.0; LEVELS], last);
        for level in (0..LEVELS).rev() {
            step = chosen[step][level].into();
            lifetimes[level] = age_at(step);
        }
        lifetimes
    }

    /// The share of all uses that would hit with these lifetimes and not with LRU's.
    pub fn gain(&self, lifetimes: PerLevel, lru: f64) -> f64 {
        (self.hits.total(lifetimes) - self.hits.total([lru; LEVELS])) / self.uses.iter().sum::<f64>().max(1.0)
    }
}

/// How far `value` is on the way from `low` to `high`.
fn share(value: f64, low: f64, high: f64) -> f64 {
    if high > low { ((value - low) / (high - low)).clamp(0.0, 1.0) } else { 0.0 }
}
