//! A handle's slot. Its pins are bits under the slot's number, and a byte lock shows that it lives.

use std::{
    collections::hash_map,
    io,
    sync::atomic::{
        AtomicU64,
        Ordering::{Relaxed, SeqCst},
    },
};

use rustc_hash::FxHashMap;

use super::entry::{Entry, Id};
use crate::sys::{self, file, fork::UninheritedFile, sync::Mutex};

pub const MAX_SLOTS: usize = 1024;
const WORDS: usize = MAX_SLOTS / 64;

/// A private copy of a set of slots.
pub type Slots = [u64; WORDS];

/// A set of slots in the table.
#[repr(C)]
pub struct SlotSet([AtomicU64; WORDS]);

impl SlotSet {
    pub fn insert(&self, slot: usize) {
        self.0[slot / 64].fetch_or(1 << (slot % 64), SeqCst);
    }

    pub fn remove(&self, slot: usize) {
        self.0[slot / 64].fetch_and(!(1 << (slot % 64)), SeqCst);
    }

    pub fn contains(&self, slot: usize) -> bool {
        self.0[slot / 64].load(SeqCst) >> (slot % 64) & 1 == 1
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|word| word.load(SeqCst) == 0)
    }

    pub fn add_to(&self, slots: &mut Slots) {
        slots.iter_mut().zip(&self.0).for_each(|(sum, word)| *sum |= word.load(SeqCst));
    }

    pub fn remove_all(&self, slots: &Slots) {
        for (word, bits) in self.0.iter().zip(slots).filter(|&(word, bits)| word.load(Relaxed) & bits != 0) {
            word.fetch_and(!bits, SeqCst);
        }
    }

    pub fn clear(&self) {
        self.remove_all(&[u64::MAX; WORDS]);
    }
}

pub fn members(slots: &Slots) -> impl Iterator<Item = usize> {
    (0..MAX_SLOTS).filter(|slot| slots[slot / 64] >> (slot % 64) & 1 == 1)
}

pub struct Slot {
    pub number: usize,
    /// Names this handle in the writers' lock. It is never 0, and its top bit is clear.
    pub token: u32,
    locks: UninheritedFile,
    /// One bit in an entry stands for all of this handle's pins on it.
    pin_counts: Mutex<FxHashMap<Id, u32>>,
}

fn token_byte(token: u32) -> u64 {
    MAX_SLOTS as u64 + u64::from(token)
}

impl Slot {
    /// `None` if every slot has a live handle.
    pub fn claim(locks: UninheritedFile, open_slots: &SlotSet) -> io::Result<Option<(Self, bool)>> {
        // A dead handle's slot still has its pins, so it is the last choice.
        let (used, unused): (Vec<_>, Vec<_>) =
            (0..MAX_SLOTS).partition(|&number| open_slots.contains(number));
        for number in unused.into_iter().chain(used) {
            if file::try_lock_byte(&locks, number as u64)? {
                let has_stale_pins = open_slots.contains(number);
                open_slots.insert(number);
                let token = loop {
                    let token = (sys::host::random()? as u32 >> 1).max(1);
                    if file::try_lock_byte(&locks, token_byte(token))? {
                        break token;
                    }
                };
                return Ok(Some((
                    Self { number, token, locks, pin_counts: Mutex::default() },
                    has_stale_pins,
                )));
            }
        }
        Ok(None)
    }

    /// Whether another live handle has this token. When in doubt, one has.
    pub fn is_token_held(&self, token: u32) -> bool {
        file::is_byte_locked(&self.locks, token_byte(token)).unwrap_or(true)
    }

    /// Runs `clean_up` on those of the suspects that are dead, while no new handle can claim them.
    pub fn with_dead<T>(&self, suspects: &Slots, clean_up: impl FnOnce(&Slots) -> T) -> T {
        let mut dead = Slots::default();
        for number in members(suspects).filter(|&number| number != self.number) {
            if file::try_lock_byte(&self.locks, number as u64).unwrap_or(false) {
                dead[number / 64] |= 1 << (number % 64);
            }
        }
        let result = clean_up(&dead);
        for number in members(&dead) {
            let _ = file::unlock_byte(&self.locks, number as u64);
        }
        result
    }

    pub fn pin(&self, id: Id, entry: &Entry) {
        let mut counts = self.pin_counts.lock();
        *counts.entry(id).or_default() += 1;
        entry.pins.insert(self.number);
    }

    pub fn unpin(&self, id: Id, entry: &Entry) {
        if let hash_map::Entry::Occupied(mut count) = self.pin_counts.lock().entry(id) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
                entry.pins.remove(self.number);
            }
        }
    }

    /// Clears this slot's bit if no pin of ours set it.
    pub fn drop_stray_pin(&self, id: Id, entry: &Entry) {
        if entry.pins.contains(self.number) {
            let counts = self.pin_counts.lock();
            if !counts.contains_key(&id) {
                entry.pins.remove(self.number);
            }
        }
    }
}
