//! Learns each level's bonus, and goes back to LRU when the bonuses lose hits.

use std::{
    array,
    sync::atomic::{AtomicI64, AtomicU32, AtomicU64, Ordering::Relaxed},
};

use super::{
    LEVELS,
    forecast::{AGES, Forecast, PerLevel, REACH, step_of},
};

/// What one use counts for, so that small counts can fade smoothly.
const WEIGHT: u32 = 16;
/// Counts fade over this many turnovers. A turnover is as many evictions as the cache has entries.
const MEMORY_TURNOVERS: f64 = 16.0;
const TUNINGS_PER_TURNOVER: usize = 4;
const MIN_EVICTIONS_PER_TUNING: usize = 256;
/// A smaller forecast gain in hit rate is taken for noise.
const MIN_GAIN: f64 = 0.002;
/// The traffic has changed when the bonuses lose one hit for this many entries, more or less at once.
const ENTRIES_PER_LOSS: usize = 16;
const MIN_LOSSES: usize = 64;
/// The turnovers of LRU that follow a try that won nothing. They double with each such try in a row.
const PAUSE_TURNOVERS: i64 = 8;
const MAX_DOUBLINGS: i64 = 5;
/// An entry that stayed away for this many of LRU's lifetimes has not shown that it is worth keeping.
const LATE_LIFETIMES: u64 = 6;

/// What the policy has learnt of the traffic. Zeros rank as LRU does.
///
/// Fields are loaded and stored, never changed atomically: that costs a single thread nothing.
#[repr(C)]
pub struct Tuner {
    bonuses: [AtomicU64; LEVELS],
    /// The age at which LRU would evict, or 0 before the first tuning.
    lru_lifetime: AtomicU64,
    /// When the first use was counted.
    since: AtomicU64,
    /// The evictions since the last tuning, and the sum of their ages less their bonuses.
    evictions: AtomicI64,
    eviction_ages: AtomicI64,
    /// Hits that LRU would have missed, less misses that it would have hit.
    lead: AtomicI64,
    /// The same, but capped, so that old gains do not hide new losses.
    recent_lead: AtomicI64,
    failed_tries: AtomicI64,
    /// How many tunings are still to give no bonuses.
    pause: AtomicI64,
    /// By the level that each left its entry at.
    uses: [AtomicU32; LEVELS],
    /// By age and by the level before, whether the entry was still there or only remembered.
    reuses: [[AtomicU32; LEVELS]; AGES],
}

impl Default for Tuner {
    fn default() -> Self {
        Self {
            bonuses: Default::default(),
            lru_lifetime: 0.into(),
            since: 0.into(),
            evictions: 0.into(),
            eviction_ages: 0.into(),
            lead: 0.into(),
            recent_lead: 0.into(),
            failed_tries: 0.into(),
            pause: 0.into(),
            uses: Default::default(),
            reuses: array::from_fn(|_| Default::default()),
        }
    }
}

#[inline]
fn add(sum: &AtomicI64, amount: i64) -> i64 {
    let new = sum.load(Relaxed).saturating_add(amount);
    sum.store(new, Relaxed);
    new
}

#[inline]
fn count(counter: &AtomicU32) -> u32 {
    let before = counter.load(Relaxed);
    counter.store(before.saturating_add(WEIGHT), Relaxed);
    before
}

fn pause_after(failed_tries: i64) -> i64 {
    (PAUSE_TURNOVERS * TUNINGS_PER_TURNOVER as i64) << failed_tries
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
    pub(super) fn count_use(&self, level: usize, now: u64) {
        match count(&self.uses[level]) {
            0 if self.since.load(Relaxed) == 0 => self.since.store(now, Relaxed),
            0xf000_0000.. => self.fade(0.5),
            _ => {}
        }
    }

    #[inline]
    pub(super) fn count_reuse(&self, level: usize, age: u64, is_hit: bool) {
        count(&self.reuses[step_of(age as i64 as f64)][level]);
        // LRU's lifetime is an estimate, so a hit just past it is not claimed.
        let lru = self.lru_lifetime.load(Relaxed);
        let differs = if is_hit { age - age / 8 > lru } else { age < lru };
        if differs && self.bonus(LEVELS - 1) != 0 {
            let change = if is_hit { 1 } else { -1 };
            add(&self.lead, change);
            add(&self.recent_lead, change);
        }
    }

    /// True if a bonus fell.
    #[inline]
    pub(super) fn count_eviction(&self, level: usize, age: u64, now: u64, entries: usize) -> bool {
        let tolerance = (entries / ENTRIES_PER_LOSS).max(MIN_LOSSES) as i64;
        match self.recent_lead.load(Relaxed) {
            lead if lead > tolerance => self.recent_lead.store(tolerance, Relaxed),
            lead if lead < -tolerance => return self.start_again(),
            _ => {}
        }
        add(&self.eviction_ages, age.wrapping_sub(self.bonus(level)) as i64);
        let period = (entries / TUNINGS_PER_TURNOVER).max(MIN_EVICTIONS_PER_TUNING) as i64;
        !(0..period).contains(&add(&self.evictions, 1)) && self.tune(now, entries.max(1) as f64)
    }

    #[cold]
    fn start_again(&self) -> bool {
        let failed_before = self.failed_tries.load(Relaxed).clamp(0, MAX_DOUBLINGS);
        let has_failed = self.lead.load(Relaxed) <= 0;
        self.failed_tries.store(if has_failed { failed_before + 1 } else { 0 }, Relaxed);
        self.pause.store(if has_failed { pause_after(failed_before) } else { 0 }, Relaxed);
        self.fade(0.0);
        for sum in [&self.evictions, &self.eviction_ages, &self.lead, &self.recent_lead] {
            sum.store(0, Relaxed);
        }
        self.aim_at([0; LEVELS])
    }

    /// A bonus falls at once, and rises by halves. True if one fell.
    fn aim_at(&self, aims: [u64; LEVELS]) -> bool {
        let mut has_fallen = false;
        for (bonus, aim) in self.bonuses.iter().zip(aims) {
            let before = bonus.load(Relaxed);
            bonus.store(aim.min(aim.midpoint(before)), Relaxed);
            has_fallen |= aim < before;
        }
        has_fallen
    }

    #[cold]
    fn fade(&self, kept: f64) {
        let kept = (kept.min(1.0) * 65536.0) as u64;
        for counter in self.uses.iter().chain(self.reuses.as_flattened()) {
            counter.store(((u64::from(counter.load(Relaxed)) * kept) >> 16) as u32, Relaxed);
        }
    }

    #[cold]
    fn tune(&self, now: u64, entries: f64) -> bool {
        let evictions = self.evictions.swap(0, Relaxed).max(1) as f64;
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

        // New entries give up their room only as far as that has been paying.
        let trust = (32.0 * self.lead.load(Relaxed).max(0) as f64 / entries).exp2();
        let best = forecast.best_lifetimes(lru, lru / (1.5 * trust).min(REACH));
        let pause = self.pause.load(Relaxed).clamp(0, pause_after(MAX_DOUBLINGS));
        self.pause.store(pause - 1, Relaxed);
        let pays = pause == 0 && forecast.gain(best, lru) >= MIN_GAIN;
        self.fade((-evictions / (entries * MEMORY_TURNOVERS)).exp());
        self.aim_at(if pays { best.map(|lifetime| (lifetime - best[0]) as u64) } else { [0; LEVELS] })
    }
}
