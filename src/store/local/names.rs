//! The hash index from names to entries. Nothing in it ever moves, so readers need no lock.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};

use super::{
    cell::{Corrupt, Sound},
    entry::{Id, Phase, Record, State},
    table::Table,
};

/// At half load a probe this long does not happen, so it bounds the cost of damage.
const MAX_PROBES: usize = 64;

#[repr(C)]
pub struct Bucket {
    /// Half of a name's hash and its id plus one, or 0.
    slots: [AtomicU64; 7],
    /// How many names found this bucket full and lie further on.
    overflow: AtomicU64,
}

fn slot_value(hash: u64, id: Id) -> u64 {
    hash & !0xffff_ffff | u64::from(id + 1)
}

fn id_in(slot: u64) -> Id {
    (slot as Id).wrapping_sub(1)
}

/// A live entry, as it was when it was read.
pub struct Found {
    pub id: Id,
    pub state: State,
    pub record: Record,
}

impl Table {
    fn probe(&self, hash: u64) -> impl Iterator<Item = usize> + use<> {
        let count = self.buckets().len();
        let home = (((hash & 0xffff_ffff) * count as u64) >> 32) as usize;
        (home..count).chain(0..home).take(MAX_PROBES)
    }

    /// Calls `visit` with each id that may have this hash, until it gives something.
    fn search<T>(&self, hash: u64, mut visit: impl FnMut(Id) -> Option<T>) -> Option<T> {
        for bucket in self.probe(hash).map(|index| &self.buckets()[index]) {
            for slot in bucket.slots.iter().map(|slot| slot.load(Acquire)) {
                if slot >> 32 == hash >> 32
                    && let Some(found) = visit(id_in(slot))
                {
                    return Some(found);
                }
            }
            if bucket.overflow.load(Acquire) == 0 {
                break;
            }
        }
        None
    }

    /// The live entry whose name has this hash and passes `is_wanted`.
    pub fn find_by(&self, hash: u64, is_wanted: impl Fn(&[u8]) -> bool) -> Sound<Option<Found>> {
        let found = self.search(hash, |id| {
            let entry = self.entry(id).ok()?;
            let state = Some(entry.state()).filter(|state| state.is(Phase::Live))?;
            match entry.record(self.format.seed, state) {
                Some(record) => is_wanted(record.name()).then_some(Ok(Found { id, state, record })),
                None => entry.still_holds(state).then_some(Err(Corrupt)),
            }
        });
        found.transpose()
    }

    pub fn find(&self, name: &[u8]) -> Sound<Option<Found>> {
        match self.stage {
            None => self.find_by(self.hash(name), |other| other == name),
            Some(_) => self.find_hash(self.hash(name)),
        }
    }

    pub fn find_hash(&self, hash: u64) -> Sound<Option<Found>> {
        if hash == 0 { Ok(None) } else { self.find_by(hash, |name| self.hash(name) == hash) }
    }

    pub fn is_indexed(&self, hash: u64, id: Id) -> bool {
        self.search(hash, |other| (other == id).then_some(())).is_some()
    }

    /// Replaces the first slot that holds `from`, and counts that in the buckets before it.
    fn replace_slot(&self, hash: u64, from: u64, to: u64, count: fn(u64) -> u64) -> Sound<()> {
        let buckets = self.buckets();
        for (distance, bucket) in self.probe(hash).map(|index| &buckets[index]).enumerate() {
            if let Some(slot) = bucket.slots.iter().find(|slot| slot.load(Relaxed) == from) {
                for passed in self.probe(hash).take(distance).map(|index| &buckets[index].overflow) {
                    passed.store(count(passed.load(Relaxed)), Release);
                }
                slot.store(to, Release);
                return Ok(());
            }
            if from != 0 && bucket.overflow.load(Relaxed) == 0 {
                break;
            }
        }
        Err(Corrupt)
    }

    pub fn index(&self, hash: u64, id: Id) -> Sound<()> {
        self.replace_slot(hash, 0, slot_value(hash, id), |count| count.saturating_add(1))
    }

    /// `Corrupt` if the entry is not in the index.
    pub fn unindex(&self, hash: u64, id: Id) -> Sound<()> {
        self.replace_slot(hash, slot_value(hash, id), 0, |count| count.saturating_sub(1))
    }

    /// Drops each slot that `hash_of` does not confirm, and recounts the overflows. Readers go on
    /// finding every good name meanwhile.
    pub fn reindex(&self, hash_of: impl Fn(Id) -> Option<u64>) {
        let mut overflows = vec![0u32; self.buckets().len()];
        for (index, bucket) in self.buckets().iter().enumerate() {
            for slot in bucket.slots.iter().filter(|slot| slot.load(Relaxed) != 0) {
                let id = id_in(slot.load(Relaxed));
                let hash = hash_of(id).filter(|&hash| slot.load(Relaxed) == slot_value(hash, id));
                match hash.and_then(|hash| Some((hash, self.probe(hash).position(|other| other == index)?))) {
                    Some((hash, distance)) => {
                        self.probe(hash).take(distance).for_each(|passed| overflows[passed] += 1)
                    }
                    None => slot.store(0, Release),
                }
            }
        }
        for (bucket, overflow) in self.buckets().iter().zip(overflows) {
            if bucket.overflow.load(Relaxed) != overflow.into() {
                bucket.overflow.store(overflow.into(), Release);
            }
        }
    }

    /// How many slots name no entry that is in use. A writer's death leaves none.
    pub fn dangling_slots(&self) -> usize {
        let slots = self.buckets().iter().flat_map(|bucket| &bucket.slots).map(|slot| slot.load(Relaxed));
        slots
            .filter(|&slot| {
                slot != 0 && self.entry(id_in(slot)).map_or(true, |entry| entry.state().is(Phase::Free))
            })
            .count()
    }
}
