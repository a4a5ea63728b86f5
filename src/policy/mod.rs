//! What to evict, as functions over plain data.
//!
//! An entry has a *level*, which rises with its uses and is remembered for a while after its eviction.
//! The entry with the least `last use + its level's bonus` goes first, and the bonuses are learnt from
//! the traffic. Within one level and priority the order is that of last use, so a list for each will do:
//! evict the head with the lowest rank. Keeping a parent until its children are gone is the caller's job.
//!
//! Time is any count that never goes back; only ratios of ages matter. A count of the blocks stored and
//! used so far serves best, since it neither stands still under load nor runs on while idle.

mod forecast;
mod guard;
mod history;
mod shadow;
mod tuner;

use std::{
    fmt,
    str::FromStr,
    sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed},
};

use history::History;
pub use tuner::Tuner;

use crate::{Error, error::error};

/// The unit of the local tier's clock, in nanoseconds. Ticks since 1970 fit in 56 bits until the year 2116.
pub const TICK_NANOS: u64 = 64;

/// Every level is below this.
pub const LEVELS: usize = 6;
/// The level of a new entry that ended its chain, which the next request may not share.
const NEW_TAIL: u8 = 0;
const NEW: u8 = 1;

const TIME_BITS: u32 = 56;

#[inline]
fn add(sum: &AtomicI64, amount: i64) {
    sum.store(sum.load(Relaxed).wrapping_add(amount), Relaxed);
}

/// How to choose what to evict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Least recently used, but what has been reused stays longer, as far as that is seen to pay.
    #[default]
    Adaptive,
    /// Least recently used.
    Lru,
}

impl Policy {
    pub fn name(self) -> &'static str {
        match self {
            Self::Adaptive => "adaptive",
            Self::Lru => "lru",
        }
    }

    /// How many words of history suit a cache of this many entries.
    pub fn history_words(self, entries: usize) -> usize {
        match self {
            Self::Adaptive => entries.saturating_mul(4),
            Self::Lru => 0,
        }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let known = [Self::Adaptive, Self::Lru].into_iter().find(|policy| policy.name() == name);
        known.ok_or_else(|| error!(Invalid, "the policy must be adaptive or lru"))
    }
}

/// What is known of an entry's use.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub last_use: u64,
    /// As `admit` or `reuse` last gave it.
    pub level: u8,
    pub priority: i8,
}

impl Usage {
    /// The priority that went into a rank.
    pub fn priority_of(rank: u64) -> i8 {
        ((rank >> TIME_BITS) as i64 + i64::from(i8::MIN)) as i8
    }

    fn level(self) -> usize {
        usize::from(self.level).min(LEVELS - 1)
    }

    fn age(self, now: u64) -> u64 {
        now.saturating_sub(self.last_use)
    }
}

/// A policy and its state, borrowed for a call or a batch. The state starts as zeros, and any bytes are
/// valid. Calls may race, which loses counts and nothing else.
#[derive(Clone, Copy)]
pub struct Ranker<'a> {
    pub policy: Policy,
    pub tuner: &'a Tuner,
    /// Of any length. It may be swapped for a blank one of another length.
    pub history: &'a [AtomicU64],
}

impl Ranker<'_> {
    /// The level of an entry that is being stored. `key` is a well-mixed hash of its name.
    #[inline]
    pub fn admit(self, key: u64, now: u64) -> u8 {
        let mut level = [0];
        self.admit_chain([key].into_iter(), false, now, &mut level);
        level[0]
    }

    /// As `admit` for each key of a chain. `ends` says that its last is the last of its sequence for now.
    #[inline(always)]
    pub fn admit_chain(self, keys: impl Iterator<Item = u64>, ends: bool, now: u64, levels: &mut [u8]) {
        levels.fill(NEW);
        if self.policy == Policy::Lru {
            return;
        }
        self.tuner.count_admission(now);
        let (mut new, mut is_last_new) = (0, false);
        for (key, level) in keys.zip(&mut *levels) {
            let before = History(self.history).take(key, now);
            is_last_new = before.is_none();
            match before {
                Some(before) => *level = self.promote(before, now, false),
                None => new += 1,
            }
        }
        if let Some(level) = levels.last_mut().filter(|_| ends && is_last_new) {
            (*level, new) = (NEW_TAIL, new - 1);
            self.tuner.count_uses(NEW_TAIL.into(), now, 1);
        }
        self.tuner.count_uses(NEW.into(), now, new);
    }

    /// Whether `admit` gave this level because it remembered evicting the entry.
    #[inline]
    pub fn has_returned(level: u8) -> bool {
        level > NEW
    }

    /// What `admit` and `evict` will read for this key, for a caller to prefetch.
    #[inline]
    pub fn history_of(self, key: u64) -> *const AtomicU64 {
        History(self.history).place_of(key)
    }

    /// The level of an entry after a request used it. Call it once for each request, with the usage from
    /// before, and then set the last use. To refresh an entry within a request, only set the last use.
    #[inline]
    pub fn reuse(self, usage: Usage, now: u64) -> u8 {
        if self.policy == Policy::Lru { NEW } else { self.promote(usage, now, true) }
    }

    #[inline]
    fn promote(self, usage: Usage, now: u64, is_hit: bool) -> u8 {
        let age = usage.age(now);
        let level = (usage.level().max(NEW.into()) + usize::from(!self.tuner.is_late(age))).min(LEVELS - 1);
        self.tuner.count_reuse(usage, now, is_hit);
        self.tuner.count_uses(level, now, 1);
        level as u8
    }

    /// Notes an eviction for want of room, not a purge, from a cache that holds `entries`. True if it
    /// lowered the ranks of some level.
    #[inline]
    pub fn evict(self, key: u64, usage: Usage, now: u64, entries: usize) -> bool {
        if self.policy == Policy::Lru {
            return false;
        }
        History(self.history).insert(key, usage);
        self.tuner.count_eviction(usage, now, entries)
    }

    /// As `evict` for each key, for entries that were used alike and go at once.
    #[inline(always)]
    pub fn evict_alike(self, mut keys: impl Iterator<Item = u64>, usage: Usage, now: u64, entries: usize) {
        if let Some(first) = keys.next().filter(|_| self.policy != Policy::Lru) {
            self.evict(first, usage, now, entries);
            let others = keys.inspect(|&key| History(self.history).insert(key, usage)).count();
            self.tuner.count_more_evictions(usage, now, others as i32);
        }
    }

    /// The lowest rank goes first, and priority comes before all else. A use never lowers a rank, but
    /// `evict` may move the ranks of a whole level either way.
    #[inline]
    pub fn rank(self, usage: Usage) -> u64 {
        let bonus = if self.policy == Policy::Lru { 0 } else { self.tuner.bonus(usage.level()) };
        let class = (i64::from(usage.priority) - i64::from(i8::MIN)) as u64;
        class << TIME_BITS | usage.last_use.saturating_add(bonus).min((1 << TIME_BITS) - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blank(words: usize) -> Vec<AtomicU64> {
        (0..words).map(|_| AtomicU64::new(0)).collect()
    }

    #[test]
    fn an_evicted_key_comes_back_a_level_higher_until_it_is_forgotten() {
        let (tuner, history, mut rng) = (Tuner::default(), blank(64), fastrand::Rng::with_seed(1));
        let ranker = Ranker { policy: Policy::Adaptive, tuner: &tuner, history: &history };
        let (key, usage) = (rng.u64(..), Usage { last_use: 1, level: 3, priority: 0 });
        ranker.evict(key, usage, 2, 16);
        let mut levels = [0; 3];
        ranker.admit_chain([key; 3].into_iter(), true, 3, &mut levels);
        assert_eq!(levels, [4, NEW, NEW_TAIL]);
        ranker.evict(key, usage, 4, 16);
        (5..250).for_each(|now| _ = ranker.evict(rng.u64(..), Usage { last_use: now, ..usage }, now, 16));
        assert_eq!(ranker.admit(key, 250), NEW);
    }

    #[test]
    fn any_times_and_history_keep_the_order_of_ranks() {
        let mut rng = fastrand::Rng::with_seed(1);
        for words in 0..40 {
            let (tuner, history) = (Tuner::default(), blank(words));
            history.iter().for_each(|word| word.store(rng.u64(..), Relaxed));
            let ranker = Ranker { policy: Policy::Adaptive, tuner: &tuner, history: &history };
            for _ in 0..5000 {
                let mut times = [(); 2].map(|()| rng.u64(..) >> rng.usize(words..64));
                times.sort_unstable();
                let [last_use, now] = times;
                let usage = Usage { last_use, level: rng.u8(..8), priority: rng.i8(..) };
                let used = Usage { last_use: now, level: ranker.reuse(usage, now), ..usage };
                assert!(ranker.rank(used) >= ranker.rank(usage));
                assert_eq!(Usage::priority_of(ranker.rank(used)), usage.priority);
                assert!(usize::from(ranker.admit(rng.u64(..), now)) < LEVELS);
                ranker.evict(rng.u64(..), usage, now, rng.usize(..2000));
            }
        }
    }
}
