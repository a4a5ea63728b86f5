//! Learns each level's bonus, and applies it while the guard allows.

use std::{
    array,
    sync::atomic::{AtomicI64, AtomicU32, AtomicU64, Ordering::Relaxed},
};

use super::{
    LEVELS, Usage, add,
    forecast::{AGES, Forecast, PerLevel, REACH, step_of},
    guard::Guard,
    shadow::{Shadow, resolution},
};

/// What one use counts for, so that small counts can fade smoothly.
const WEIGHT: u32 = 16;
/// Counts fade over this many turnovers. A turnover is as many evictions as the cache has entries.
const MEMORY_TURNOVERS: f64 = 16.0;
const TUNINGS_PER_TURNOVER: u64 = 4;
const MIN_EVICTIONS_PER_TUNING: u64 = 512;
const MIN_EVICTIONS_PER_REVIEW: u64 = 8;
/// A smaller forecast gain in hit rate is taken for noise.
const MIN_GAIN: f64 = 0.0005;
/// The aims may ask for this many times the stake that the credit covers, since it grows while they pay.
const STAKE_AHEAD: f64 = 1.5;
/// An entry that stayed away for this many of LRU's lifetimes has not shown that it is worth keeping.
const LATE_LIFETIMES: u64 = 4;

/// What the policy has learnt of the traffic. Zeros rank as LRU does.
///
/// Fields are loaded and stored, never changed atomically: that costs a single thread nothing.
#[repr(C)]
pub struct Tuner {
    bonuses: [AtomicU64; LEVELS],
    /// The bonuses that the forecast asks for.
    aims: [AtomicU64; LEVELS],
    /// The age at which LRU would evict, or 0 before the first tuning.
    lru_lifetime: AtomicU64,
    /// When the first use was counted.
    since: AtomicU64,
    evictions: AtomicU64,
    /// That count at the last tuning, and at the next review.
    tuned_at: AtomicU64,
    review_at: AtomicU64,
    last_eviction: AtomicU64,
    /// The sum of the evicted entries' ages less their bonuses, since the last tuning.
    eviction_ages: AtomicI64,
    /// The lowest rank evicted since the last review, less the highest bonus: no entry is older.
    oldest: AtomicU64,
    guard: Guard,
    shadow: Shadow,
    /// By the level that each left its entry at.
    uses: [AtomicU32; LEVELS],
    /// By age and by the level before, whether the entry was still there or only remembered.
    reuses: [[AtomicU32; LEVELS]; AGES],
}

impl Default for Tuner {
    fn default() -> Self {
        Self {
            bonuses: Default::default(),
            aims: Default::default(),
            lru_lifetime: 0.into(),
            since: 0.into(),
            evictions: 0.into(),
            tuned_at: 0.into(),
            review_at: 0.into(),
            last_eviction: 0.into(),
            eviction_ages: 0.into(),
            oldest: 0.into(),
            guard: Guard::default(),
            shadow: Shadow::default(),
            uses: Default::default(),
            reuses: array::from_fn(|_| Default::default()),
        }
    }
}

#[inline]
fn count(counter: &AtomicU32, times: u32) -> u32 {
    let before = counter.load(Relaxed);
    counter.store(before.saturating_add(WEIGHT.saturating_mul(times)), Relaxed);
    before
}

fn read(counters: &[AtomicU32; LEVELS]) -> PerLevel {
    counters.each_ref().map(|counter| counter.load(Relaxed).into())
}

impl Tuner {
    #[inline]
    pub(super) fn bonus(&self, level: usize) -> u64 {
        self.bonuses[level].load(Relaxed)
    }

    #[inline]
    pub(super) fn is_late(&self, age: u64) -> bool {
        (1..age / LATE_LIFETIMES).contains(&self.lru_lifetime.load(Relaxed))
    }

    #[inline]
    pub(super) fn count_admission(&self, now: u64) {
        self.shadow.advance(now);
    }

    #[inline(always)]
    pub(super) fn count_uses(&self, level: usize, now: u64, uses: u32) {
        self.shadow.count_uses(now, uses as i32);
        self.guard.count_uses(uses.into());
        match count(&self.uses[level], uses) {
            0 if self.since.load(Relaxed) == 0 => self.since.store(now, Relaxed),
            0xf000_0000.. => self.fade(0.5),
            _ => {}
        }
    }

    #[inline]
    pub(super) fn count_reuse(&self, usage: Usage, now: u64, is_hit: bool) {
        count(&self.reuses[step_of(usage.age(now) as i64 as f64)][usage.level()], 1);
        self.shadow.count_reuse(usage.last_use, is_hit);
        if is_hit == (usage.last_use < self.shadow.horizon()) {
            self.guard.count_difference(is_hit);
        }
    }

    /// True if a bonus fell.
    #[inline]
    pub(super) fn count_eviction(&self, usage: Usage, now: u64, entries: usize) -> bool {
        let bonus = self.bonus(usage.level());
        add(&self.eviction_ages, usage.age(now).wrapping_sub(bonus) as i64);
        self.evictions.store(self.evictions.load(Relaxed).wrapping_add(1), Relaxed);
        // Entries that go at one time were chosen together, and only the first surely by the present bonuses.
        let has_fallen = self.last_eviction.load(Relaxed) != now && self.start_batch(usage, now, entries);
        self.shadow.count_evictions(usage.last_use, 1);
        has_fallen
    }

    /// Further entries like the one that was counted last.
    #[inline]
    pub(super) fn count_more_evictions(&self, usage: Usage, now: u64, count: i32) {
        let age = usage.age(now).wrapping_sub(self.bonus(usage.level())) as i64;
        add(&self.eviction_ages, age.wrapping_mul(count.into()));
        self.evictions.store(self.evictions.load(Relaxed).wrapping_add(count as u64), Relaxed);
        self.shadow.count_evictions(usage.last_use, count);
    }

    fn start_batch(&self, first: Usage, now: u64, entries: usize) -> bool {
        self.last_eviction.store(now, Relaxed);
        let rank = first.last_use.saturating_add(self.bonus(first.level()));
        let oldest = rank.saturating_sub(self.bonus(LEVELS - 1)).min(self.oldest.load(Relaxed));
        self.oldest.store(oldest, Relaxed);
        let entries = entries.clamp(1, u32::MAX as usize) as u64;
        let wait = self.review_at.load(Relaxed).wrapping_sub(self.evictions.load(Relaxed));
        !(1..=resolution(entries)).contains(&wait) && self.review(now, entries)
    }

    /// Sets the bonuses to their aims, or to nothing if too much is at stake. True if one fell.
    #[cold]
    fn review(&self, now: u64, entries: u64) -> bool {
        let evictions = self.evictions.load(Relaxed);
        let since = |mark: &AtomicU64| evictions.wrapping_sub(mark.load(Relaxed));
        let stake = self.shadow.review(self.oldest.load(Relaxed), now);
        self.oldest.store(u64::MAX, Relaxed);
        let credit = self.guard.credit(entries as i64);
        if self.guard.has_traffic_changed(entries as i64) {
            self.start_again();
        } else if since(&self.tuned_at) >= (entries / TUNINGS_PER_TURNOVER).max(MIN_EVICTIONS_PER_TUNING) {
            self.tune(now, since(&self.tuned_at) as f64, entries as f64, credit.max(0) as f64);
        }

        let spare = (credit - stake).max(0) as u64;
        let mut wait = resolution(entries);
        if credit > 0 && self.aims[LEVELS - 1].load(Relaxed) > 0 {
            // An eviction adds one key to the stake at most. And the horizon lags by the wait, which would
            // hide what a small stake wins.
            let limit = (credit as u64 / 16).min(if spare > 0 { spare } else { u64::MAX });
            wait = wait.min(limit.max(MIN_EVICTIONS_PER_REVIEW));
        }
        self.review_at.store(evictions.wrapping_add(wait), Relaxed);

        let mut has_fallen = false;
        for (bonus, aim) in self.bonuses.iter().zip(&self.aims) {
            let aim = if spare > 0 { aim.load(Relaxed) } else { 0 };
            has_fallen |= aim < bonus.load(Relaxed);
            bonus.store(aim, Relaxed);
        }
        self.guard.set_scoring(stake > 0 || self.bonus(LEVELS - 1) != 0);
        has_fallen
    }

    fn start_again(&self) {
        self.fade(0.0);
        self.eviction_ages.store(0, Relaxed);
        self.aim_at([0; LEVELS]);
    }

    /// Ends a tuning.
    fn aim_at(&self, aims: [u64; LEVELS]) {
        self.aims.iter().zip(aims).for_each(|(field, aim)| field.store(aim, Relaxed));
        self.tuned_at.store(self.evictions.load(Relaxed), Relaxed);
    }

    #[cold]
    fn fade(&self, kept: f64) {
        let kept = (kept.min(1.0) * 65536.0) as u64;
        for counter in self.uses.iter().chain(self.reuses.as_flattened()) {
            counter.store(((u64::from(counter.load(Relaxed)) * kept) >> 16) as u32, Relaxed);
        }
    }

    fn tune(&self, now: u64, evictions: f64, entries: f64, credit: f64) {
        let base = self.eviction_ages.swap(0, Relaxed) as f64 / evictions;
        let lifetimes: PerLevel = array::from_fn(|level| base + self.bonus(level) as f64);
        let before = self.lru_lifetime.load(Relaxed) as f64;
        let watched = now.wrapping_sub(self.since.load(Relaxed)).max(1) as f64;
        let horizon = lifetimes[LEVELS - 1].max(before) * REACH;
        let forecast = Forecast::new(read(&self.uses), |step| read(&self.reuses[step]), watched, horizon);

        // A geometric mean, so that one idle night does not swamp it.
        let latest = forecast.lru_lifetime(lifetimes);
        let lru = if before > 0.0 { before * (latest / before).sqrt().sqrt() } else { latest };
        self.lru_lifetime.store(lru as u64, Relaxed);

        // The room that new entries give up is the stake. A little of it is best spent on few levels.
        let given_up = STAKE_AHEAD * credit / entries;
        let best = forecast.best_lifetimes(lru, lru * (1.0 - given_up).max(1.0 / REACH));
        let pays = forecast.gain(best, lru) >= MIN_GAIN;
        self.fade((-evictions / (entries * MEMORY_TURNOVERS)).exp());
        self.aim_at(if pays { best.map(|lifetime| (lifetime - best[0]) as u64) } else { [0; LEVELS] });
    }
}
