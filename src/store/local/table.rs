//! Lays the table's structures over its shared mapping.
//!
//! Every field is an atomic integer, so any bytes are valid and other processes may write at any time.
//! Entries are the truth; the rest is derived from them, checked on use and rebuilt when it is wrong.

use std::{
    fs::File,
    slice,
    sync::atomic::{
        AtomicU32, AtomicU64,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
    },
};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    cell::{Cell, Corrupt, Sound, check},
    entry::{Entry, Id},
    format::{Format, PARTS, Part},
    hollow::Stage,
    ledger::SharedLedger,
    names::Bucket,
    slot::SlotSet,
    wear::Wear,
};
use crate::{
    Error, Result,
    policy::Tuner,
    sys::map::{Access, Mapping},
};

/// Work that is left for the next holder of the writers' lock.
#[derive(Clone, Copy)]
pub enum Chore {
    /// Free the dead entries.
    Sweep = 1,
    /// Derive everything from the entries again.
    Rebuild = 2,
}

#[repr(C)]
pub struct Header {
    pub lock: AtomicU32,
    pub chores: AtomicU32,
    pub ledger: SharedLedger,
    /// The boot and the file in which the table was last known to be whole.
    pub incarnation: AtomicU64,
    high_water: AtomicU64,
    /// Slots that were claimed and not given back.
    pub open_slots: SlotSet,
    pub wear: Wear,
    /// Hashes of names that lately found no room.
    pub refused: [AtomicU64; 435],
    /// Rises as each purge begins.
    pub purges: AtomicU64,
}

pub struct Table {
    pub format: Format,
    mapping: Mapping,
    /// Each part's offset and count of elements.
    parts: [(usize, usize); PARTS],
    /// Only in a replay.
    pub stage: Option<Stage>,
}

macro_rules! parts {
    ($($name:ident: $part:ident of $element:ty;)*) => {
        fn locate_parts(format: &Format) -> [(usize, usize); PARTS] {
            let mut parts = [(0, 0); PARTS];
            $(
                let (offset, count, size) = format.locate(Part::$part);
                // A lone element may leave some of its room unused.
                assert!(size == size_of::<$element>() || (count == 1 && size > size_of::<$element>()));
                parts[Part::$part as usize] = (offset, count);
            )*
            parts
        }
        $(
            pub fn $name(&self) -> &[$element] {
                let (offset, count) = self.parts[Part::$part as usize];
                // SAFETY: the mapping spans every part, each starts on a 64-byte boundary and has
                // elements of the size checked above, and the elements are made of atomics.
                unsafe { slice::from_raw_parts(self.mapping.start().add(offset).cast(), count) }
            }
        )*
    };
}

impl Table {
    parts! {
        headers: Header of Header;
        entries: Entries of Entry;
        buckets: Buckets of Bucket;
        kin_cells: Kin of Cell;
        queue_cells: Queue of Cell;
        positions: Positions of AtomicU32;
        tuners: Tuner of Tuner;
        history: History of AtomicU64;
        bitmap: Bitmap of Cell;
        links: Links of AtomicU64;
    }

    pub fn map(file: &File, format: Format) -> Result<Self> {
        let mapping = Mapping::whole(file, format.table_bytes(), Access::ReadWrite)
            .map_err(|cause| Error::io("map the table", cause))?;
        Ok(Self { format, mapping, parts: Self::locate_parts(&format), stage: None })
    }

    /// An empty table in private memory, of which only what is written takes room.
    pub fn staged(format: Format, stage: Stage) -> Result<Self> {
        let mapping = Mapping::sparse(format.table_bytes() as usize)
            .map_err(|cause| Error::io("make a table to replay in", cause))?;
        let table = Self { format, mapping, parts: Self::locate_parts(&format), stage: Some(stage) };
        table.set_high_water(0);
        Ok(table)
    }

    pub fn header(&self) -> &Header {
        &self.headers()[0]
    }

    /// The entry of an id that was read from the table.
    pub fn entry(&self, id: Id) -> Sound<&Entry> {
        self.entries().get(id as usize).ok_or(Corrupt)
    }

    /// The entries that have ever been used.
    pub fn used_entries(&self) -> impl DoubleEndedIterator<Item = (Id, &Entry)> {
        let entries = &self.entries()[..self.high_water().unwrap_or(self.format.entries) as usize];
        entries.iter().enumerate().map(|(id, entry)| (id as Id, entry))
    }

    /// Never 0, which stands for no name.
    pub fn hash(&self, name: &[u8]) -> u64 {
        match &self.stage {
            None => xxh3_64_with_seed(name, self.format.seed),
            Some(stage) => stage.hash(name),
        }
        .max(1)
    }

    /// One more than the highest id ever used.
    pub fn high_water(&self) -> Sound<Id> {
        let word = self.header().high_water.load(Acquire);
        let count = word as Id;
        ((word >> 32) as u32 == check(0, count) && count <= self.format.entries)
            .then_some(count)
            .ok_or(Corrupt)
    }

    pub fn set_high_water(&self, count: Id) {
        self.header().high_water.store(u64::from(check(0, count)) << 32 | u64::from(count), Release);
    }

    pub fn add_chore(&self, chore: Chore) {
        self.header().chores.fetch_or(chore as u32, SeqCst);
    }

    pub fn has_chores(&self) -> bool {
        self.header().chores.load(Relaxed) != 0
    }

    fn refusal(&self, hash: u64) -> &AtomicU64 {
        let refused = &self.header().refused;
        &refused[hash as usize % refused.len()]
    }

    pub fn note_refusal(&self, hash: u64) {
        self.refusal(hash).store(hash, Relaxed);
    }

    pub fn was_refused(&self, hash: u64) -> bool {
        hash != 0 && self.refusal(hash).load(Relaxed) == hash
    }
}
