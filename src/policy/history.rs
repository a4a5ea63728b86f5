//! The keys that were evicted lately, a word each: 16 bits of the key, its level and its last use.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{LEVELS, Usage};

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
fn age(word: u64, now: u64) -> u64 {
    now.wrapping_sub(word) & TIME_MASK
}

#[inline]
fn level(word: u64) -> usize {
    ((word >> TIME_BITS) as usize & 7).min(LEVELS - 1)
}

impl History<'_> {
    #[inline]
    fn bucket(&self, key: u64) -> Option<&[AtomicU64; WAYS]> {
        let buckets = self.0.as_chunks().0;
        buckets.get(((u128::from(key) * buckets.len() as u128) >> 64) as usize)
    }

    #[inline]
    pub fn place_of(&self, key: u64) -> *const AtomicU64 {
        self.bucket(key).map_or(std::ptr::null(), |bucket| bucket.as_ptr())
    }

    /// Pushes out the key that came into its bucket first. Keys are evicted by rank, so that ranks lowest.
    #[inline(always)]
    pub fn insert(&self, key: u64, usage: Usage) {
        let Some(bucket) = self.bucket(key) else { return };
        let word = mark(key) << MARK_SHIFT | (usage.level() as u64) << TIME_BITS | usage.last_use & TIME_MASK;
        let [first, second, third, _] = bucket.each_ref().map(|way| way.load(Relaxed));
        bucket.iter().zip([word, first, second, third]).for_each(|(way, word)| way.store(word, Relaxed));
    }

    /// Forgets a key, and gives its usage when it was evicted.
    #[inline(always)]
    pub fn take(&self, key: u64, now: u64) -> Option<Usage> {
        let bucket = self.bucket(key)?;
        let words = bucket.iter().map(|way| way.load(Relaxed));
        let (way, word) = words.enumerate().find(|(_, word)| word >> MARK_SHIFT == mark(key))?;
        for way in way..WAYS {
            bucket[way].store(bucket.get(way + 1).map_or(0, |next| next.load(Relaxed)), Relaxed);
        }
        Some(Usage { last_use: now.saturating_sub(age(word, now)), level: level(word) as u8, priority: 0 })
    }
}
