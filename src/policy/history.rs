//! The keys that were evicted lately, a word each: 16 bits of the key, its level and its last use.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Tuner, Usage};

const WAYS: usize = 4;
const TIME_BITS: u32 = 45;
const TIME_MASK: u64 = (1 << TIME_BITS) - 1;
const MARK_SHIFT: u32 = 48;

pub struct History<'a>(pub &'a [AtomicU64]);

/// Never 0, which is an empty word's.
#[inline]
fn mark(key: u64) -> u64 {
    (key & 0xffff).max(1)
}

#[inline]
fn unpack(word: u64, now: u64) -> Usage {
    let last_use = now.saturating_sub(now.wrapping_sub(word) & TIME_MASK);
    Usage { last_use, level: (word >> TIME_BITS) as u8 & 7, priority: 0 }
}

impl History<'_> {
    #[inline]
    fn bucket(&self, key: u64) -> Option<&[AtomicU64; WAYS]> {
        let buckets = self.0.as_chunks().0;
        buckets.get(((u128::from(key) * buckets.len() as u128) >> 64) as usize)
    }

    /// Takes the place of the key in its bucket that ranks lowest.
    #[inline]
    pub fn insert(&self, key: u64, usage: Usage, now: u64, tuner: &Tuner) {
        let rank = |slot: &&AtomicU64| {
            let word = slot.load(Relaxed);
            let other = unpack(word, now);
            if word == 0 { 0 } else { other.last_use.wrapping_add(tuner.bonus(other.level())) }
        };
        if let Some(slot) = self.bucket(key).and_then(|bucket| bucket.iter().min_by_key(rank)) {
            let level = usage.level() as u64;
            slot.store(mark(key) << MARK_SHIFT | level << TIME_BITS | usage.last_use & TIME_MASK, Relaxed);
        }
    }

    /// Forgets a key, and gives its usage when it was evicted.
    #[inline]
    pub fn take(&self, key: u64, now: u64) -> Option<Usage> {
        let slot = self.bucket(key)?.iter().find(|slot| slot.load(Relaxed) >> MARK_SHIFT == mark(key))?;
        let word = slot.load(Relaxed);
        slot.store(0, Relaxed);
        Some(unpack(word, now))
    }
}
