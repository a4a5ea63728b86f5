//! The local tier: a directory with a budget, which any number of processes share with no daemon.
//!
//! Readers take no lock. Writers lock to change the table, and copy outside the lock.

#[allow(unsafe_code)]
mod arena;
mod batch;
mod cell;
mod entry;
mod evict;
mod files;
mod format;
mod hollow;
mod kin;
mod ledger;
mod lock;
mod names;
mod object;
mod observe;
mod pages;
mod queue;
mod rank;
mod repair;
mod slot;
mod spares;
mod survey;
#[allow(unsafe_code)]
mod table;
mod wear;
mod writer;

use std::{
    fs::File,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

pub use evict::Eviction;
pub use hollow::{Aliases, Hollow, Shape};
pub use object::{Borrow, Pinned, Reservation};
pub use survey::{Listing, Stats, Verification};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::{
    arena::{Arena, Place},
    cell::{Corrupt, Sound},
    entry::{Family, Id, Phase, Record},
    ledger::Ledger,
    lock::Lock,
    names::Found,
    pages::pages_for,
    slot::{MAX_SLOTS, Slot},
    table::{Chore, Table},
    writer::{MAX_GROUP, Reserved, Writer},
};
use super::{Item, Outcome, observe::TierObserver, url::LocalUrl};
use crate::{
    Error, ErrorKind, Result,
    error::error,
    key::Name,
    memory::Copier,
    op::Control,
    policy::{Policy, Ranker},
    records::{action::Action, record::Id as Hash},
    sys,
    sys::sync::Mutex,
};

/// How long a reader waits for the lock to clean up, before it leaves that to a writer.
const TIDY_TIMEOUT: Duration = Duration::from_millis(2);

pub struct Local {
    table: Table,
    table_file: File,
    arena: Arena,
    slot: Slot,
    turns: Mutex<()>,
    table_faults: AtomicU64,
    /// The most bytes that all handles together may write in a day.
    daily_writes: Option<u64>,
    pub policy: Policy,
    observer: Arc<TierObserver>,
}

impl Local {
    pub fn open(
        url: &LocalUrl,
        may_create: bool,
        copier: Arc<Copier>,
        observer: Arc<TierObserver>,
        control: &Control,
    ) -> Result<Arc<Self>> {
        let files = files::open(url, may_create, control)?;
        let table = Table::map(&files.table, files.format)?;
        let arena = Arena::open(files.arena, files.format.arena_bytes(), files.in_memory, copier)?;
        let file_id =
            sys::file::identity(&files.table).map_err(|cause| Error::io("examine the table", cause))?;
        let (slot, has_stale_pins) = Slot::claim(files.locks, &table.header().open_slots)
            .map_err(|cause| Error::io("lock a slot", cause))?
            .ok_or_else(|| error!(Limit, "it has {MAX_SLOTS} open handles, which is the limit"))?;
        if files.mended {
            observer.damaged(None, 1);
        }
        let table_faults = AtomicU64::new(files.mended.into());
        let daily_writes =
            url.daily_writes.or((!files.in_memory).then(|| wear::default_limit(files.format.budget)));
        let (turns, policy) = (Mutex::new(()), url.policy);
        let local = Self {
            table,
            table_file: files.table,
            arena,
            slot,
            turns,
            table_faults,
            daily_writes,
            policy,
            observer,
        };

        // After a reboot, or in a copy of a store, the table's pages may be of different ages.
        let (stored, incarnation) =
            (&local.table.header().incarnation, xxh3_64_with_seed(&sys::host::boot_id(), file_id));
        let is_suspect = || stored.load(Relaxed) != incarnation;
        if files.mended || is_suspect() {
            local.write(control, |writer| {
                if files.mended || is_suspect() {
                    // The mark may be older than entries beyond it, which no purge would then see.
                    if !files.is_new {
                        local.table.set_high_water(files.format.entries);
                    }
                    writer.rebuild()?;
                    stored.store(incarnation, Relaxed);
                }
                Ok(())
            })?;
        } else {
            local.tidy(|writer| if has_stale_pins { writer.reap_all() } else { writer.reap().map(drop) });
        }
        Ok(Arc::new(local))
    }

    pub fn is_in_memory(&self) -> bool {
        self.arena.is_in_memory()
    }

    pub fn capacity(&self) -> u64 {
        self.table.format.arena_bytes()
    }

    fn ranker(&self) -> Ranker<'_> {
        Ranker { policy: self.policy, tuner: &self.table.tuners()[0], history: self.table.history() }
    }

    /// Runs a change under the writers' lock. If it meets damage, rebuilds and runs it once more.
    fn write<T>(&self, control: &Control, mut change: impl FnMut(&mut Writer<'_>) -> Sound<T>) -> Result<T> {
        let lock = Lock::acquire(&self.table, &self.slot, &self.turns, control)?;
        let shared = &self.table.header().ledger;
        let mut ledger = shared.load().unwrap_or_else(|| {
            self.table.add_chore(Chore::Rebuild);
            Ledger::BLANK
        });
        match &self.table.stage {
            None => ledger.catch_up(),
            Some(stage) => ledger.clock = stage.now().max(ledger.clock + 1),
        }
        let (table, slot, observer) = (&self.table, &self.slot, &*self.observer);
        let mut writer = Writer { table, slot, ranker: self.ranker(), observer, ledger, damaged: 0 };
        let result = (writer.do_chores().and_then(|()| change(&mut writer)))
            .or_else(|Corrupt| writer.rebuild().and_then(|()| change(&mut writer)));
        if result.is_err() {
            self.table.add_chore(Chore::Rebuild);
        }
        shared.store(&writer.ledger);
        drop(lock);
        if writer.damaged > 0 {
            self.table_faults.fetch_add(writer.damaged, Relaxed);
            self.observer.damaged(None, writer.damaged);
            tracing::warn!("dropped {} damaged entries from the store's table", writer.damaged);
        }
        result.map_err(|Corrupt| error!(Damaged, "something keeps overwriting the store's table"))
    }

    /// Whether the writers' lock can be had in time.
    pub fn can_write(&self, control: &Control) -> bool {
        Lock::acquire(&self.table, &self.slot, &self.turns, control).is_ok()
    }

    /// Cleans up if the lock can be had at once. False if it could not.
    fn tidy(&self, change: impl FnMut(&mut Writer<'_>) -> Sound<()>) -> bool {
        self.write(&Control::new(TIDY_TIMEOUT), change).is_ok()
    }

    /// Frees an entry if it is dead and unpinned, now or at the next write.
    fn collect(&self, id: Id) {
        let entry = &self.table.entries()[id as usize];
        if entry.state().is(Phase::Dead) && entry.pins.is_empty() && !self.tidy(|writer| writer.collect(id)) {
            self.table.add_chore(Chore::Sweep);
        }
    }

    fn unpin(&self, id: Id) {
        self.slot.unpin(id, &self.table.entries()[id as usize]);
        self.collect(id);
    }

    fn damaged_table(&self) -> Outcome {
        self.table.add_chore(Chore::Rebuild);
        self.tidy(|_| Ok(()));
        Outcome::Damaged
    }

    /// Finds an item's object and fills in what is known of it, or says why there is none.
    pub fn look_up(&self, item: &mut Item<'_>) -> std::result::Result<Found, Outcome> {
        item.size = 0;
        let found = self.table.find(item.name.as_bytes()).map_err(|Corrupt| self.damaged_table())?;
        let found = found.ok_or(Outcome::Missing)?;
        (item.size, item.metadata) = (found.record.size(), found.record.metadata());
        Ok(found)
    }

    fn touch(&self, found: &Found, is_pinned: bool) {
        let now = match &self.table.stage {
            None => self.table.header().ledger.now(),
            Some(stage) if stage.is_acting() => stage.now(),
            Some(_) => return,
        };
        self.table.entries()[found.id as usize].touch(self.ranker(), now);
        self.tell_of_use(found, now, is_pinned);
    }

    /// Counts a hit in a faster tier as a use here too.
    pub fn refresh(&self, name: Name<'_>) {
        if let Ok(Some(found)) = self.table.find(name.as_bytes()) {
            self.touch(&found, false);
        }
    }

    fn drop_found(&self, found: &Found) {
        self.observer.acted(|| Action::Drop { hash: Hash(self.table.hash(found.record.name())) });
        self.table.entries()[found.id as usize].kill(found.state);
        self.collect(found.id);
    }

    /// Decides what a read of a payload came to, and drops the object if it is damaged.
    fn judge_read(&self, found: &Found, checksum: Result<u64>) -> Result<Outcome> {
        let entry = &self.table.entries()[found.id as usize];
        match checksum {
            Err(error) if error.kind() != ErrorKind::Damaged => Err(error),
            _ if !entry.still_holds(found.state) => Ok(Outcome::Missing),
            Ok(checksum) if checksum == found.record.checksum() => {
                self.observer.read(found.record.size());
                Ok(Outcome::Done)
            }
            _ => {
                self.drop_found(found);
                self.observer.damaged(Some(found.record.name()), 1);
                tracing::warn!("dropped the damaged object \"{}\"", Name::new(found.record.name())?);
                Ok(Outcome::Damaged)
            }
        }
    }

    /// Reads with no pin, so an eviction meanwhile is a miss.
    fn read_unpinned(&self, found: &Found, read: impl FnOnce(Place<'_>) -> Result<u64>) -> Result<Outcome> {
        match self.table.extents(&found.record) {
            Ok(extents) => {
                self.judge_read(found, read(Place { extents: &extents, size: found.record.size() }))
            }
            Err(Corrupt) if self.table.entries()[found.id as usize].still_holds(found.state) => {
                Ok(self.damaged_table())
            }
            Err(Corrupt) => Ok(Outcome::Missing),
        }
    }

    /// Sets the item's outcome.
    pub fn pin(self: &Arc<Self>, item: &mut Item<'_>) -> Option<Arc<Pinned>> {
        let pinned = self.look_up(item).and_then(|found| {
            let entry = &self.table.entries()[found.id as usize];
            self.slot.pin(found.id, entry);
            let extents = (entry.state() == found.state).then(|| self.table.extents(&found.record));
            let Some(Ok(extents)) = extents else {
                self.unpin(found.id);
                return Err(if extents.is_some() { self.damaged_table() } else { Outcome::Missing });
            };
            self.touch(&found, true);
            Ok(Arc::new(Pinned::adopt(self, found, extents)))
        });
        item.outcome = pinned.as_ref().map_or_else(|&outcome| outcome, |_| Outcome::Done);
        pinned.ok()
    }

    /// Room for the item, or its outcome if there is nothing to write.
    fn begin(
        self: &Arc<Self>,
        item: &Item<'_>,
        most_pages: u32,
        control: &Control,
    ) -> Result<std::result::Result<Pinned, Outcome>> {
        let name = item.name.as_bytes();
        // Damage that this meets is mended by the commit, which looks again.
        if let Ok(Some(found)) = self.table.find(name) {
            self.touch(&found, false);
            return Ok(Err(Outcome::Done));
        }
        control.check()?;
        let hash = |name: Option<Name<'_>>| name.map_or(0, |name| self.table.hash(name.as_bytes()));
        let family = Family { parent: hash(item.parent), group: hash(item.group) };
        let mut record = Record::new(name, &item.metadata, item.priority, item.size, family);
        let reserved = match pages_for(item.size) <= most_pages {
            true => self.write(control, |writer| {
                let time = writer.ledger.clock;
                let reserved = writer.reserve(&mut record, self.daily_writes)?;
                Ok(self.tell_of_reserve(item, time, reserved))
            })?,
            false => self.tell_of_reserve(item, 0, Reserved::NoRoom),
        };
        match reserved {
            Reserved::Room { id, state, extents } => {
                Ok(Ok(Pinned::adopt(self, Found { id, state, record }, extents)))
            }
            Reserved::NoRoom => {
                self.table.note_refusal(self.table.hash(name));
                Ok(Err(self.observer.refused(name, Outcome::NoRoom)))
            }
            Reserved::WriteLimit => Ok(Err(self.observer.refused(name, Outcome::WriteLimit))),
            Reserved::GroupFull => {
                Err(error!(Limit, "its group has {MAX_GROUP} objects, which is the limit"))
            }
        }
    }

    pub fn reserve(self: &Arc<Self>, item: &mut Item<'_>, control: &Control) -> Result<Option<Reservation>> {
        let (reservation, outcome) = match self.begin(item, self.table.format.pages, control)? {
            Ok(pinned) => (Some(Reservation::new(pinned)?), Outcome::Done),
            Err(outcome) => (None, outcome),
        };
        item.outcome = outcome;
        Ok(reservation)
    }

    pub fn evict(&self, name: Name<'_>, control: &Control) -> Result<Eviction> {
        self.write(control, |writer| {
            self.observer.acted(|| Action::Evict { hash: Hash(self.table.hash(name.as_bytes())) });
            writer.evict(name.as_bytes())
        })
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        // Every pin holds a reference to this handle, so none is left.
        self.table.header().open_slots.remove(self.slot.number);
    }
}
