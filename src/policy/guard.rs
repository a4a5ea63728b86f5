//! Keeps score against LRU, and allows the bonuses only while their losses could be borne.
//!
//! The *stake* is the keys that LRU would hold and the cache has evicted. Each can cost one hit, and
//! without bonuses there are no more of them. The *credit* is the hits won less those lost, plus a small
//! share of all uses. While the stake stays below the credit, no traffic can cost more than that share.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use super::add;

/// This many uses earn as much credit as a hit: 0.42 points.
const USES_PER_HIT: i64 = 240;
/// Hits that are held back, since the stake is an estimate and one eviction takes many blocks.
const RESERVE: i64 = 16;
/// The credit is at most this many hits for each entry, so that a long past cannot pay for a long loss.
const CREDIT_PER_ENTRY: i64 = 2;
const MIN_CREDIT_CAP: i64 = 2048;
/// The traffic has changed when the bonuses lose one hit for this many entries, more or less at once.
const ENTRIES_PER_LOSS: i64 = 16;
const MIN_LOSSES: i64 = 64;

#[repr(C)]
#[derive(Default)]
pub struct Guard {
    /// In uses.
    credit: AtomicI64,
    /// Hits that LRU would have missed, less misses that it would have hit. It is capped, so that old gains
    /// do not hide new losses.
    recent_lead: AtomicI64,
    /// Not 0 while the cache may differ from LRU's. Otherwise a difference is the estimate's own.
    is_scoring: AtomicU64,
}

impl Guard {
    #[inline]
    pub fn count_uses(&self, uses: i64) {
        add(&self.credit, uses);
    }

    /// Notes a hit that LRU would have missed, or the opposite.
    #[inline]
    pub fn count_difference(&self, is_hit: bool) {
        if self.is_scoring.load(Relaxed) != 0 {
            let change = if is_hit { 1 } else { -1 };
            add(&self.credit, change * USES_PER_HIT);
            add(&self.recent_lead, change);
        }
    }

    pub fn set_scoring(&self, is_scoring: bool) {
        self.is_scoring.store(is_scoring.into(), Relaxed);
    }

    /// In hits.
    pub fn credit(&self, entries: i64) -> i64 {
        let cap = (entries * CREDIT_PER_ENTRY).max(MIN_CREDIT_CAP) * USES_PER_HIT;
        // No stake is as large as the cap, so such a debt is damage.
        let credit = Some(self.credit.load(Relaxed).min(cap)).filter(|&credit| credit > -cap).unwrap_or(0);
        self.credit.store(credit, Relaxed);
        credit / USES_PER_HIT - RESERVE
    }

    /// True once after a run of losses. The lead then starts again, and the credit does not.
    pub fn has_traffic_changed(&self, entries: i64) -> bool {
        let tolerance = (entries / ENTRIES_PER_LOSS).max(MIN_LOSSES);
        let recent_lead = self.recent_lead.load(Relaxed).min(tolerance);
        let has_changed = recent_lead < -tolerance;
        self.recent_lead.store(if has_changed { 0 } else { recent_lead }, Relaxed);
        has_changed
    }
}
