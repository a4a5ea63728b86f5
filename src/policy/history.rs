//! The keys that were evicted lately, a word each: 16 bits of the key, its level and its last use.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Usage;

const WAYS: usize = 4;
const TIME_BITS: u32 = 45;
const TIME_MASK: u64 = (1 << TIME_BITS) - 1;
const MARK_SHIFT: u32 = 48;

pub struct History<'a>(pub &'a [AtomicU64]);

/// Never 0, which is an empty word's.
fn mark(key: u64) -> u64 {
    (key & 0xffff).max(1)
}

fn age(word: u64, now: u64) -> u64 {
    now.wrapping_sub(word) & TIME_MASK
}

impl History<'_> {
    #[inline]
    fn bucket(&self, key: u64) -> Option<&[AtomicU64; WAYS]> {
        let buckets = self.0.as_chunks().0;
        buckets.get(((u128::from(key) * buckets.len() as u128) >> 64) as usize)
    }

    /// Takes the place of the bucket's least recently used key.
    #[inline]
    pub fn insert(&self, key: u64, usage: Usage, now: u64) {
        let staleness = |slot: &&AtomicU64| match slot.load(Relaxed) {
            0 => u64::MAX,
            word => age(word, now),
        };
        if let Some(slot) = self.bucket(key).and_then(|bucket| bucket.iter().max_by_key(staleness)) {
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
        let level = (word >> TIME_BITS) as u8 & 7;
        Some(Usage { last_use: now.saturating_sub(age(word, now)), level, priority: 0 })
    }
}
