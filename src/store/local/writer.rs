//! Changes to the table, made under the writers' lock.
//!
//! A writer may die between any two stores. Each change therefore takes effect with one store to an
//! entry's state, and the next writer derives the rest again.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::{
    cell::{Corrupt, Sound, require},
    entry::{Entry, Id, NO_ID, Phase, Record, State},
    format::PAGE_BYTES,
    kin::Kin,
    ledger::Ledger,
    names::Found,
    pages::{Extents, pages_for},
    slot::Slot,
    table::Table,
};
use crate::{policy::Ranker, records::action::Action, store::observe::TierObserver};

/// Evicting walks a whole group, so its size is bounded.
pub const MAX_GROUP: usize = 1024;

pub struct Writer<'a> {
    pub table: &'a Table,
    pub slot: &'a Slot,
    pub ranker: Ranker<'a>,
    pub observer: &'a TierObserver,
    pub ledger: Ledger,
    /// How many entries this writer dropped as damaged.
    pub damaged: u64,
}

pub enum Reserved {
    /// The entry is pinned for the caller.
    Room {
        id: Id,
        state: State,
        extents: Extents,
    },
    NoRoom,
    WriteLimit,
    GroupFull,
}

impl<'a> Writer<'a> {
    /// An entry that must be in use.
    pub fn read(&self, id: Id) -> Sound<Found> {
        let entry = self.table.entry(id)?;
        let state = entry.state();
        require(!state.is(Phase::Free))?;
        Ok(Found { id, state, record: entry.record(self.table.format.seed, state).ok_or(Corrupt)? })
    }

    /// The ids in a group, in any phase.
    pub fn members(&self, group: u64) -> Sound<SmallVec<[Id; 8]>> {
        let mut members = SmallVec::new();
        let mut id = self.table.kin(Kin::FirstOf(group))?.wrapping_sub(1);
        while id != NO_ID {
            require(members.len() < MAX_GROUP)?;
            members.push(id);
            id = self.table.entry(id)?.next.load(Relaxed);
        }
        Ok(members)
    }

    pub fn join_group(&self, group: u64, id: Id) -> Sound<()> {
        if group == 0 {
            return Ok(());
        }
        self.table.entry(id)?.next.store(self.table.kin(Kin::FirstOf(group))?.wrapping_sub(1), Relaxed);
        self.table.set_kin(Kin::FirstOf(group), id + 1)
    }

    fn leave_group(&mut self, group: u64, id: Id) -> Sound<()> {
        if group == 0 {
            return Ok(());
        }
        let members = self.members(group)?;
        let next = self.table.entry(id)?.next.load(Relaxed);
        match members.iter().position(|&member| member == id).ok_or(Corrupt)? {
            0 => self.table.set_kin(Kin::FirstOf(group), next.wrapping_add(1))?,
            position => self.table.entry(members[position - 1])?.next.store(next, Relaxed),
        }
        // This member may be what kept the others out of the queue.
        let is_live = |&id: &Id| self.table.entries()[id as usize].state().is(Phase::Live);
        members.into_iter().find(is_live).map_or(Ok(()), |other| self.enqueue_found(&self.read(other)?))
    }

    /// Counts one child more or less under a name.
    pub fn count_child(&mut self, parent: u64, change: i32) -> Sound<()> {
        if parent == 0 {
            return Ok(());
        }
        let children = self.table.kin(Kin::ChildrenOf(parent))?.checked_add_signed(change).ok_or(Corrupt)?;
        self.table.set_kin(Kin::ChildrenOf(parent), children)?;
        let Some(found) = self.table.find_hash(parent)? else { return Ok(()) };
        self.table.entry(found.id)?.children.store(children, Relaxed);
        let may_now_go = change < 0 && (children == 0 || found.record.family().group != 0);
        if may_now_go { self.enqueue_found(&found) } else { Ok(()) }
    }

    pub fn has_free_entry(&self) -> Sound<bool> {
        Ok(self.ledger.first_free != NO_ID || self.table.high_water()? < self.table.format.entries)
    }

    fn take_entry(&mut self) -> Sound<(Id, &'a Entry)> {
        let table = self.table;
        if self.ledger.first_free == NO_ID {
            let id = table.high_water()?;
            let entry = table.entry(id)?;
            // A power loss may have left an old entry beyond the mark.
            entry.set_free();
            table.set_high_water(id + 1);
            return Ok((id, entry));
        }
        let (id, entry) = (self.ledger.first_free, table.entry(self.ledger.first_free)?);
        require(entry.state() == State::FREE && id < table.high_water()?)?;
        self.ledger.first_free = entry.next.load(Relaxed);
        Ok((id, entry))
    }

    pub fn give_entry(&mut self, id: Id, entry: &Entry) {
        if entry.state() != State::FREE {
            entry.set_free();
        }
        entry.next.store(std::mem::replace(&mut self.ledger.first_free, id), Relaxed);
    }

    /// Finds an entry and pages for `record`, and fills in its placement.
    pub fn reserve(&mut self, record: &mut Record, daily_writes: Option<u64>) -> Sound<Reserved> {
        let (family, wear) = (record.family(), &self.table.header().wear);
        let bytes = u64::from(pages_for(record.size())) * PAGE_BYTES;
        if daily_writes.is_some_and(|limit| wear.in_last_day(self.ledger.clock).saturating_add(bytes) > limit)
        {
            return Ok(Reserved::WriteLimit);
        }
        if family.group != 0 && self.members(family.group)?.len() == MAX_GROUP {
            return Ok(Reserved::GroupFull);
        }
        // Counting the child first keeps its ancestors from being evicted for it.
        self.count_child(family.parent, 1)?;
        let Some(extents) = self.make_room(pages_for(record.size()), family)? else {
            return self.count_child(family.parent, -1).map(|()| Reserved::NoRoom);
        };
        let (id, entry) = self.take_entry()?;
        self.ledger.objects += 1;
        self.join_group(family.group, id)?;
        let state = State::reserved(self.ledger.tick());
        wear.add(self.ledger.clock, bytes);
        record.set_placement(self.table.link_extents(&extents));
        entry.write_record(record, self.table.format.seed, state);
        entry.pins.clear();
        self.slot.pin(id, entry);
        entry.set_state(state);
        Ok(Reserved::Room { id, state, extents })
    }

    /// Makes a reserved entry live. False if it was purged meanwhile. If another writer stored the
    /// name first, that object stays and this entry dies.
    pub fn commit(&mut self, reserved: &Found) -> Sound<bool> {
        let (table, Found { id, state, record }) = (self.table, reserved);
        let entry = table.entry(*id)?;
        let hash = table.hash(record.name());
        self.observer.acted(|| Action::Commit { time: self.ledger.clock, pin: *id });
        if entry.state() != *state {
            // A rebuild may interrupt a commit, which is then tried again.
            return Ok(entry.state() == state.with(Phase::Live));
        }
        if table.find_by(hash, |name| name == record.name())?.is_some() {
            entry.kill(*state);
            return Ok(true);
        }
        entry.write_record(record, table.format.seed, *state);
        let now = self.ledger.tick();
        let level = self.ranker.admit(hash, now);
        entry.start_usage(level, now);
        entry.children.store(table.kin(Kin::ChildrenOf(hash))?, Relaxed);
        table.index(hash, *id)?;
        let is_live = entry.go_live(*state);
        if is_live {
            self.observer.stored(record.name(), record.size(), Ranker::has_returned(level));
        }
        self.enqueue_found(reserved).map(|()| is_live)
    }

    /// Frees a dead entry, unless it is pinned; then its last pin's release does.
    pub fn release(&mut self, dead: &Found) -> Sound<bool> {
        let entry = self.table.entry(dead.id)?;
        if !entry.pins.is_empty() {
            return Ok(false);
        }
        let extents = self.table.extents(&dead.record)?;
        // One that never went live is not in the index.
        let _ = self.table.unindex(self.table.hash(dead.record.name()), dead.id);
        entry.set_free();
        let family = dead.record.family();
        self.leave_group(family.group, dead.id)?;
        self.give_entry(dead.id, entry);
        self.ledger.objects = self.ledger.objects.saturating_sub(1);
        self.dequeue(dead.id)?;
        self.free_pages(&extents)?;
        self.count_child(family.parent, -1).map(|()| true)
    }

    /// Kills an entry, and frees it unless it is pinned.
    pub fn remove(&mut self, found: &Found) -> Sound<bool> {
        self.table.entry(found.id)?.kill(found.state);
        self.release(found)
    }

    /// Frees an entry if it is dead, or reserved by nobody.
    pub fn collect(&mut self, id: Id) -> Sound<()> {
        let entry = self.table.entry(id)?;
        let state = entry.state();
        if (state.is(Phase::Dead) || state.is(Phase::Reserved)) && entry.pins.is_empty() {
            self.remove(&self.read(id)?)?;
        }
        Ok(())
    }
}
