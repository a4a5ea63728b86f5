//! One object's entry in the table: a state word, a sealed record, its use and its pins.

use std::sync::atomic::{
    AtomicU32, AtomicU64,
    Ordering::{Acquire, Relaxed, Release, SeqCst},
    fence,
};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{pages::Extent, slot::SlotSet};
use crate::{
    policy::{Ranker, Usage},
    store::Metadata,
};

pub type Id = u32;
/// The end of a list of entries.
pub const NO_ID: Id = Id::MAX;

/// An entry goes from free to reserved to live to dead, and may skip live.
/// No bit flip turns one of these into another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Free = 0,
    /// Its pages are being filled by the handle that pins it.
    Reserved = 0x35,
    Live = 0x5a,
    /// Nobody can find it. It is freed once nobody pins it.
    Dead = 0xc3,
}

/// A phase, and a generation that is new each time the entry is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State(u64);

impl State {
    pub const FREE: Self = Self(0);

    pub fn reserved(generation: u64) -> Self {
        Self(generation << 8 | Phase::Reserved as u64)
    }

    pub fn is(self, phase: Phase) -> bool {
        self.0 as u8 == phase as u8
    }

    pub fn generation(self) -> u64 {
        self.0 >> 8
    }

    pub fn with(self, phase: Phase) -> Self {
        Self(self.0 & !0xff | phase as u64)
    }
}

const RECORD_WORDS: usize = 43;
const SIZE: usize = 0;
const CHECKSUM: usize = 1;
const PARENT: usize = 2;
const GROUP: usize = 3;
const FIRST_EXTENT: usize = 4;
const LINKS_HASH: usize = 5;
/// A byte each: the name's length, the metadata's length and the priority.
const LENGTHS: usize = 6;
const METADATA: usize = 7;
const NAME: usize = 11;

/// What does not change while an entry is live, as it is stored.
#[derive(Clone)]
pub struct Record([[u8; 8]; RECORD_WORDS]);

/// An object's place among the others: the hashes of its parent's and its group's names, or 0.
#[derive(Clone, Copy)]
pub struct Family {
    pub parent: u64,
    pub group: u64,
}

impl Record {
    pub fn new(name: &[u8], metadata: &Metadata, priority: i8, size: u64, family: Family) -> Self {
        let mut record = Self([[0; 8]; RECORD_WORDS]);
        let metadata = metadata.as_bytes();
        record.0[SIZE] = size.to_le_bytes();
        record.0[PARENT] = family.parent.to_le_bytes();
        record.0[GROUP] = family.group.to_le_bytes();
        record.0[LENGTHS][..3].copy_from_slice(&[name.len() as u8, metadata.len() as u8, priority as u8]);
        record.0[METADATA..].as_flattened_mut()[..metadata.len()].copy_from_slice(metadata);
        record.0[NAME..].as_flattened_mut()[..name.len()].copy_from_slice(name);
        record
    }

    fn word(&self, index: usize) -> u64 {
        u64::from_le_bytes(self.0[index])
    }

    fn used_words(&self) -> usize {
        NAME + usize::from(self.0[LENGTHS][0]).div_ceil(8)
    }

    fn seal(&self, seed: u64, state: State) -> u64 {
        xxh3_64_with_seed(self.0[..self.used_words()].as_flattened(), seed ^ state.generation())
    }

    pub fn name(&self) -> &[u8] {
        &self.0[NAME..].as_flattened()[..self.0[LENGTHS][0].into()]
    }

    pub fn metadata(&self) -> Metadata {
        Metadata::new(&self.0[METADATA..].as_flattened()[..self.0[LENGTHS][1].into()]).unwrap_or_default()
    }

    pub fn priority(&self) -> i8 {
        self.0[LENGTHS][2] as i8
    }

    pub fn size(&self) -> u64 {
        self.word(SIZE)
    }

    pub fn family(&self) -> Family {
        Family { parent: self.word(PARENT), group: self.word(GROUP) }
    }

    /// Of the payload. The seal ties it to the name and the metadata.
    pub fn checksum(&self) -> u64 {
        self.word(CHECKSUM)
    }

    pub fn set_checksum(&mut self, checksum: u64) {
        self.0[CHECKSUM] = checksum.to_le_bytes();
    }

    /// The first extent, and a hash of the others.
    pub fn placement(&self) -> (Extent, u64) {
        (Extent::unpack(self.word(FIRST_EXTENT)), self.word(LINKS_HASH))
    }

    pub fn set_placement(&mut self, (first, links_hash): (Extent, u64)) {
        self.0[FIRST_EXTENT] = first.pack().to_le_bytes();
        self.0[LINKS_HASH] = links_hash.to_le_bytes();
    }
}

#[repr(C)]
pub struct Entry {
    state: AtomicU64,
    seal: AtomicU64,
    /// In the policy's ticks.
    pub last_use: AtomicU64,
    pub uses: AtomicU32,
    pub children: AtomicU32,
    /// The next free entry, or the next member of the group.
    pub next: AtomicU32,
    level: AtomicU32,
    record: [AtomicU64; RECORD_WORDS],
    pub pins: SlotSet,
}

impl Entry {
    /// A pinner sets its pin and then reads the state; a remover sets the state and then reads the
    /// pins. Both are sequentially consistent, so at least one sees the other.
    pub fn state(&self) -> State {
        State(self.state.load(SeqCst))
    }

    /// Whether everything read since `state` was seen came from that generation.
    pub fn still_holds(&self, state: State) -> bool {
        fence(Acquire);
        self.state().generation() == state.generation()
    }

    /// `None` if the record is damaged, or the entry was reused since `state` was seen.
    pub fn record(&self, seed: u64, state: State) -> Option<Record> {
        let record = self.unchecked_record();
        (self.seal.load(Relaxed) == record.seal(seed, state)).then_some(record)
    }

    /// A commit writes the record again, and until it has, the seal fails though the name is right.
    pub fn unchecked_record(&self) -> Record {
        let mut record = Record([[0; 8]; RECORD_WORDS]);
        record.0[LENGTHS] = self.record[LENGTHS].load(Relaxed).to_le_bytes();
        let used = record.used_words();
        for (word, stored) in record.0[..used].iter_mut().zip(&self.record) {
            *word = stored.load(Relaxed).to_le_bytes();
        }
        record
    }

    pub fn write_record(&self, record: &Record, seed: u64, state: State) {
        for (word, stored) in record.0[..record.used_words()].iter().zip(&self.record) {
            stored.store(u64::from_le_bytes(*word), Relaxed);
        }
        self.seal.store(record.seal(seed, state), Relaxed);
    }

    pub fn set_state(&self, state: State) {
        self.state.store(state.0, Release);
    }

    /// False if the entry was killed first.
    pub fn go_live(&self, reserved: State) -> bool {
        self.state.compare_exchange(reserved.0, reserved.with(Phase::Live).0, SeqCst, SeqCst).is_ok()
    }

    /// Makes this generation dead, with or without the lock. False if it was dead or gone already.
    pub fn kill(&self, state: State) -> bool {
        let dead = state.with(Phase::Dead);
        let change = |now| (State(now).generation() == state.generation() && now != dead.0).then_some(dead.0);
        self.state.fetch_update(SeqCst, SeqCst, change).is_ok()
    }

    /// Breaks the seal too, so that damage to the state cannot bring the object back.
    pub fn set_free(&self) {
        self.set_state(State::FREE);
        // Whoever then sees the old pages or record change also sees that the entry is gone.
        fence(Release);
        self.seal.store(0, Relaxed);
    }

    pub fn usage(&self, priority: i8) -> Usage {
        Usage { last_use: self.last_use.load(Relaxed), level: self.level.load(Relaxed) as u8, priority }
    }

    pub fn start_usage(&self, level: u8, now: u64) {
        self.level.store(level.into(), Relaxed);
        self.last_use.store(now, Relaxed);
        self.uses.store(0, Relaxed);
    }

    /// Racing readers may lose a count, which only the policy would notice.
    pub fn touch(&self, ranker: Ranker<'_>, now: u64) {
        self.level.store(ranker.reuse(self.usage(0), now).into(), Relaxed);
        self.last_use.store(now, Relaxed);
        self.uses.store(self.uses.load(Relaxed).saturating_add(1), Relaxed);
    }
}
