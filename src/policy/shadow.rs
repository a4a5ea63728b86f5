//! What LRU would hold in the same room, from a count of keys by the time of their last use.
//!
//! LRU holds the keys that were used last. Its *horizon* is therefore the time since which as many keys
//! were used as the cache has entries, and it would hit just those that were last used since then.

use std::{
    array,
    sync::atomic::{AtomicI32, AtomicU32, AtomicU64, Ordering::Relaxed},
};

const EPOCHS: usize = 64;
const LAST: usize = EPOCHS - 1;
/// Only the sum of the epochs before the horizon matters, so they may be this many times as large.
const OLD_EPOCH_SIZE: i64 = 8;

/// The keys in an epoch, and the evictions between reviews: a 32nd of the cache, which takes half of the
/// epochs. In a small cache it is up to an 8th, to spread the cost of going through them all.
#[inline]
pub fn resolution(entries: u64) -> u64 {
    (entries / 32).max((entries / 8).clamp(16, 128))
}

#[repr(C)]
#[derive(Default)]
struct Epoch {
    start: AtomicU64,
    /// The keys that were last used in it, and how many of those have been evicted.
    keys: AtomicI32,
    evicted: AtomicI32,
}

#[inline]
fn add(count: &AtomicI32, amount: i32) {
    count.store(count.load(Relaxed).wrapping_add(amount), Relaxed);
}

impl Epoch {
    #[inline]
    fn start(&self) -> u64 {
        self.start.load(Relaxed)
    }

    #[inline]
    fn keys(&self) -> i64 {
        self.keys.load(Relaxed).into()
    }

    fn held(&self) -> i64 {
        self.keys.load(Relaxed).wrapping_sub(self.evicted.load(Relaxed)).into()
    }

    fn set(&self, start: u64, keys: i32, evicted: i32) {
        self.start.store(start, Relaxed);
        self.keys.store(keys, Relaxed);
        self.evicted.store(evicted, Relaxed);
    }
}

#[repr(C)]
pub struct Shadow {
    /// Oldest first. The first takes the times that no longer matter, and is never read.
    epochs: [Epoch; EPOCHS],
    /// As the last review found them.
    oldest: AtomicU64,
    horizon: AtomicU64,
    /// How many keys fill the last epoch.
    epoch_keys: AtomicU32,
    /// The epoch that was looked up last, since a request's blocks mostly share one.
    hint: AtomicU32,
}

impl Default for Shadow {
    fn default() -> Self {
        Self {
            epochs: array::from_fn(|_| Epoch::default()),
            oldest: 0.into(),
            horizon: 0.into(),
            epoch_keys: 0.into(),
            hint: 0.into(),
        }
    }
}

impl Shadow {
    /// It lags until the next review, so LRU is given a little too much.
    #[inline]
    pub fn horizon(&self) -> u64 {
        self.horizon.load(Relaxed)
    }

    #[inline]
    pub fn count_uses(&self, now: u64, uses: i32) {
        add(&self.epochs[LAST - usize::from(now < self.epochs[LAST].start())].keys, uses);
    }

    /// Takes back the use before this one.
    #[inline]
    pub fn count_reuse(&self, last_use: u64, is_hit: bool) {
        let epoch = self.epoch_at(last_use);
        add(&epoch.keys, -1);
        add(&epoch.evicted, -i32::from(!is_hit));
    }

    #[inline]
    pub fn count_evictions(&self, last_use: u64, count: i32) {
        add(&self.epoch_at(last_use).evicted, count);
    }

    #[inline]
    fn epoch_at(&self, time: u64) -> &Epoch {
        let hint = self.hint.load(Relaxed) as usize % EPOCHS;
        if self.epochs[hint].start() <= time
            && self.epochs.get(hint + 1).is_none_or(|next| time < next.start())
        {
            return &self.epochs[hint];
        }
        let index = self.search(time);
        self.hint.store(index as u32, Relaxed);
        &self.epochs[index]
    }

    fn search(&self, time: u64) -> usize {
        self.epochs[1..].partition_point(|epoch| epoch.start() <= time)
    }

    /// Starts an epoch after `now` if the last one is full. It moves the others, so it is not for readers.
    #[inline]
    pub fn advance(&self, now: u64) {
        if self.epochs[LAST].keys().abs() > self.epoch_keys.load(Relaxed).into() {
            self.start_epoch(now.saturating_add(1));
        }
    }

    #[cold]
    fn start_epoch(&self, start: u64) {
        let is_first_over = self.epochs[2].start() <= self.oldest.load(Relaxed);
        let spare = if is_first_over { 1 } else { self.merge_smallest_pair() };
        for (epoch, next) in self.epochs[spare..].iter().zip(&self.epochs[spare + 1..]) {
            epoch.set(next.start(), next.keys.load(Relaxed), next.evicted.load(Relaxed));
        }
        self.epochs[LAST].set(start, 0, 0);
        self.size_epochs(self.epochs[1..].iter().map(Epoch::held).sum());
    }

    /// Gives the epoch that is left over.
    fn merge_smallest_pair(&self) -> usize {
        let horizon = self.horizon();
        let size = |&second: &usize| {
            let [first, second] = [&self.epochs[second - 1], &self.epochs[second]];
            match second.start() < horizon {
                true => (first.held() + second.held()).abs() / OLD_EPOCH_SIZE,
                false => (first.keys() + second.keys()).abs(),
            }
        };
        let second = (2..EPOCHS).min_by_key(size).unwrap_or(LAST);
        add(&self.epochs[second - 1].keys, self.epochs[second].keys.load(Relaxed));
        add(&self.epochs[second - 1].evicted, self.epochs[second].evicted.load(Relaxed));
        second
    }

    fn size_epochs(&self, held: i64) {
        self.epoch_keys.store(resolution(held.max(0) as u64) as u32, Relaxed);
    }

    /// Moves the horizon, and says how many of the keys that LRU would hold have been evicted.
    ///
    /// No entry that can be evicted was last used before `oldest`. The room is taken to be what was counted
    /// since then, so that pins, purges and lost counts leave no lasting error.
    pub fn review(&self, oldest: u64, now: u64) -> i64 {
        if !self.epochs.iter().map(Epoch::start).chain([now.saturating_add(1)]).is_sorted() {
            self.epochs[0].set(0, 0, 0);
            self.epochs[1..].iter().for_each(|epoch| epoch.set(now, 0, 0));
        }
        let epochs = &self.epochs[self.search(oldest).max(1)..];
        let mut room = epochs.iter().map(Epoch::held).sum();
        self.size_epochs(room);
        let (mut horizon, mut missing) = (now, 0);
        for epoch in epochs.iter().rev() {
            let keys = epoch.keys();
            if room <= keys {
                let length = horizon.saturating_sub(epoch.start()) as f64;
                horizon = horizon.saturating_sub((length * room as f64 / keys.max(1) as f64) as u64);
                missing += (room - epoch.held()).max(0);
                break;
            }
            (horizon, missing, room) = (epoch.start(), missing + keys - epoch.held(), room - keys);
        }
        self.oldest.store(oldest, Relaxed);
        self.horizon.store(horizon, Relaxed);
        missing
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet, HashMap};

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_lru_beside_a_cache_that_favours_some_keys() {
        const ROOM: usize = 8192;
        let (shadow, mut rng) = (Shadow::default(), fastrand::Rng::with_seed(1));
        let rank = |key: u32, last_use: u64| (last_use + u64::from(key % 3) * 10_000, key, last_use);
        let (mut used_at, mut lru, mut held) = (HashMap::new(), BTreeMap::new(), BTreeSet::new());
        for now in 1..=100_000 {
            let key = rng.u32(..if now < 50_000 { 40_000 } else { 12_000 });
            if let Some(before) = used_at.insert(key, now) {
                shadow.count_reuse(before, held.remove(&rank(key, before)));
                lru.remove(&before);
            }
            shadow.advance(now);
            shadow.count_uses(now, 1);
            lru.insert(now, key);
            held.insert(rank(key, now));
            if lru.len() > ROOM {
                lru.pop_first();
            }
            if held.len() > ROOM {
                shadow.count_evictions(held.pop_first().unwrap().2, 1);
            }
            if now % 10_000 == 0 {
                let missing = shadow.review(held.iter().map(|rank| rank.2).min().unwrap(), now);
                let expected = lru.iter().filter(|&(&time, &key)| !held.contains(&rank(key, time))).count();
                assert!(
                    expected > 300 && expected.abs_diff(missing as usize) < ROOM / 32,
                    "{missing}, {expected}"
                );
                let since = used_at.values().filter(|&&time| time >= shadow.horizon()).count();
                assert!(since.abs_diff(ROOM) < ROOM / 100, "{since} keys since the horizon");
            }
        }
    }
}
