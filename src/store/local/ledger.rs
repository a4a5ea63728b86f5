//! The writers' running totals, and the table's clock.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::SystemTime,
};

use xxhash_rust::xxh3::xxh3_64;

use super::entry::{Id, NO_ID};
use crate::policy::TICK_NANOS;

/// A writer works on its own copy, and stores it when it unlocks.
#[derive(Clone, Copy)]
pub struct Ledger {
    /// The latest time that a writer has seen, in ticks.
    pub clock: u64,
    /// How far the clock is ahead of the system's, which may have been set back.
    pub lead: u64,
    /// When dead handles were last looked for.
    pub last_reap: u64,
    pub free_pages: u32,
    /// The page from which to look for room.
    pub cursor: u32,
    pub first_free: Id,
    pub queued: u32,
    /// The entries that are not free.
    pub objects: u32,
    /// How many queued ranks are still to be checked for being too high.
    pub unchecked: u32,
}

fn system_ticks() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64 / TICK_NANOS
}

impl Ledger {
    pub const BLANK: Self = Self {
        clock: 0,
        lead: 0,
        last_reap: 0,
        free_pages: 0,
        cursor: 0,
        first_free: NO_ID,
        queued: 0,
        objects: 0,
        unchecked: 0,
    };

    /// Brings the clock up to the system's. A change does so once, so that one time lets a replay repeat it.
    pub fn catch_up(&mut self) {
        self.tick_at(system_ticks());
    }

    /// It never gives one time twice, so a time can serve as a generation.
    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn tick_at(&mut self, system: u64) -> u64 {
        self.lead = self.lead.max(self.clock.saturating_sub(system));
        self.clock = (system + self.lead).max(self.clock + 1);
        self.clock
    }
}

/// Six words and their checksum.
#[repr(C)]
pub struct SharedLedger([AtomicU64; 7]);

fn seal(words: [u64; 6]) -> u64 {
    xxh3_64(words.map(u64::to_le_bytes).as_flattened())
}

impl SharedLedger {
    /// `None` if it is damaged or half written.
    pub fn load(&self) -> Option<Ledger> {
        let [words @ .., stored_seal] = self.0.each_ref().map(|word| word.load(Relaxed));
        let [clock, lead, last_reap, pages, entries, policy] = words;
        let (free_pages, cursor) = ((pages >> 32) as u32, pages as u32);
        let (first_free, queued) = ((entries >> 32) as Id, entries as u32);
        (stored_seal == seal(words)).then_some(Ledger {
            clock,
            lead,
            last_reap,
            free_pages,
            cursor,
            first_free,
            queued,
            objects: (policy >> 32) as u32,
            unchecked: policy as u32,
        })
    }

    pub fn store(&self, ledger: &Ledger) {
        let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        let (pages, entries) =
            (pair(ledger.free_pages, ledger.cursor), pair(ledger.first_free, ledger.queued));
        let words = [
            ledger.clock,
            ledger.lead,
            ledger.last_reap,
            pages,
            entries,
            pair(ledger.objects, ledger.unchecked),
        ];
        for (stored, word) in self.0.iter().zip(words.into_iter().chain([seal(words)])) {
            stored.store(word, Relaxed);
        }
    }

    /// The time for a reader. It is unchecked, and eviction corrects a time that lies in the future.
    pub fn now(&self) -> u64 {
        system_ticks().saturating_add(self.0[1].load(Relaxed)).max(self.0[0].load(Relaxed).saturating_add(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_keeps_its_pace_when_the_system_clock_is_set_back() {
        let mut ledger = Ledger::BLANK;
        assert_eq!([1000, 1000, 10, 510].map(|system| ledger.tick_at(system)), [1000, 1001, 1002, 1501]);
    }
}
