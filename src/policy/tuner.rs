//! Learns each level's bonus.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{LEVELS, NEW};

/// What the policy has learnt of the traffic. Zeros rank as LRU does.
#[repr(C)]
#[derive(Default)]
pub struct Tuner {
    /// The mean age at which entries that were never reused are evicted.
    lifetime: AtomicU64,
    starts: [AtomicU64; LEVELS],
    reuses: [AtomicU64; LEVELS],
}

impl Tuner {
    pub(super) fn count_start(&self, level: usize) {
        self.starts[level].store(self.starts[level].load(Relaxed).wrapping_add(1), Relaxed);
    }

    pub(super) fn count_reuse(&self, level: usize, _age: u64) {
        self.reuses[level].store(self.reuses[level].load(Relaxed).wrapping_add(1), Relaxed);
    }

    pub(super) fn count_eviction(&self, level: usize, age: u64, _now: u64, _entries: usize) {
        if level == NEW.into() {
            let mean = self.lifetime.load(Relaxed);
            self.lifetime.store(mean - mean / 64 + age / 64, Relaxed);
        }
    }

    pub(super) fn bonus(&self, level: usize) -> u64 {
        (self.lifetime.load(Relaxed) / 2).saturating_mul(level.saturating_sub(NEW.into()) as u64)
    }
}
