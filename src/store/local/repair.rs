//! Recovery from dead handles, dead writers, power loss and damage.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{
    cell::{Cell, Sound, require},
    entry::{Entry, Family, Id, NO_ID, Phase, State},
    kin::Kin,
    pages::Extent,
    slot::Slots,
    table::Chore,
    writer::Writer,
};
use crate::{policy::TICK_NANOS, records::action::Action};

/// Each look costs a system call for every open handle.
const REAP_EVERY_TICKS: u64 = 1_000_000_000 / TICK_NANOS;

/// What a rebuild needs of an entry that stays.
#[derive(Clone, Copy)]
struct Kept {
    hash: u64,
    family: Family,
    /// `None` unless it is live.
    rank: Option<u64>,
}

impl Writer<'_> {
    pub fn do_chores(&mut self) -> Sound<()> {
        if self.table.has_chores() {
            // If this writer dies now, taking over its lock sets the greater chore again.
            let chores = self.table.header().chores.swap(0, SeqCst);
            if chores != Chore::Sweep as u32 || self.sweep().is_err() {
                return self.rebuild();
            }
        }
        Ok(())
    }

    /// Frees what is dead or abandoned.
    fn sweep(&mut self) -> Sound<()> {
        self.table.used_entries().try_for_each(|(id, _)| self.collect(id))
    }

    /// Drops the pins and reservations of the suspects that are dead. False if none is.
    fn reap_among(&mut self, suspects: &Slots) -> bool {
        let table = self.table;
        self.slot.with_dead(suspects, |dead| {
            let any = *dead != Slots::default();
            if any {
                table.used_entries().for_each(|(_, entry)| entry.pins.remove_all(dead));
                table.header().open_slots.remove_all(dead);
            }
            any
        })
    }

    /// Cleans up after the handles that died without closing. False if there were none.
    pub fn reap(&mut self) -> Sound<bool> {
        self.ledger.last_reap = self.ledger.clock;
        let mut suspects = Slots::default();
        self.table.header().open_slots.add_to(&mut suspects);
        if self.reap_among(&suspects) { self.sweep().map(|()| true) } else { Ok(false) }
    }

    pub fn reap_if_due(&mut self) -> Sound<bool> {
        if self.ledger.clock - self.ledger.last_reap >= REAP_EVERY_TICKS { self.reap() } else { Ok(false) }
    }

    /// Drops every pin that no live handle owns, even one that damage made.
    fn drop_ownerless_pins(&mut self) {
        let mut suspects = Slots::default();
        self.table.header().open_slots.add_to(&mut suspects);
        for (id, entry) in self.table.used_entries() {
            self.slot.drop_stray_pin(id, entry);
            entry.pins.add_to(&mut suspects);
        }
        self.reap_among(&suspects);
    }

    /// As `reap`, but it trusts nothing and so always reads every entry.
    pub fn reap_all(&mut self) -> Sound<()> {
        self.drop_ownerless_pins();
        self.sweep()
    }

    /// Decides whether an entry stays, and if so marks its pages as taken.
    fn judge(&mut self, id: Id, entry: &Entry, taken: &mut [u64]) -> Sound<Option<Kept>> {
        let found = self.read(id)?;
        let hash = self.table.hash(found.record.name());
        let extents = self.table.extents(&found.record)?;
        let is_live = found.state.is(Phase::Live) && self.table.is_indexed(hash, id);
        if !is_live && (!found.state.is(Phase::Reserved) || entry.pins.is_empty()) {
            // The index decides what exists: an object that it lost may have been replaced since.
            let was_sound = found.state.is(Phase::Dead) || found.state.is(Phase::Reserved);
            self.damaged += u64::from(!was_sound);
            entry.kill(found.state);
            if entry.pins.is_empty() {
                return Ok(None);
            }
        }
        let masks = || extents.iter().flat_map(|extent| extent.masks());
        // After a power loss, an old entry and a newer one may both claim a page.
        require(masks().all(|(word, mask)| taken[word] & mask == 0))?;
        masks().for_each(|(word, mask)| taken[word] |= mask);
        let rank = is_live.then(|| self.rank(entry, found.record.priority()));
        Ok(Some(Kept { hash, family: found.record.family(), rank }))
    }

    /// Derives everything again from the entries. It reads no payload, and readers go on meanwhile.
    pub fn rebuild(&mut self) -> Sound<()> {
        let table = self.table;
        self.observer.acted(|| Action::Rebuild);
        let (damaged_before, dangling) = (self.damaged, table.dangling_slots() as u64);
        self.drop_ownerless_pins();
        table.header().open_slots.insert(self.slot.number);

        let mut taken = vec![0u64; table.bitmap().len()];
        let mut kept: Vec<Option<Kept>> = Vec::new();
        for (id, entry) in table.used_entries().filter(|(_, entry)| entry.state() != State::FREE) {
            let state = entry.state();
            let verdict = self.judge(id, entry, &mut taken).unwrap_or_else(|_| {
                // A writer that died in a commit leaves a half-written record, which is no damage.
                self.damaged += u64::from(!state.is(Phase::Reserved));
                None
            });
            kept.resize(id as usize, None);
            kept.push(verdict);
        }
        self.damaged = self.damaged.max(damaged_before + dangling);

        let stays = |id: Id| kept.get(id as usize).copied().flatten();
        table.reindex(|id| stays(id).filter(|entry| entry.rank.is_some()).map(|entry| entry.hash));
        self.ledger.first_free = NO_ID;
        for (id, entry) in table.entries()[..kept.len()].iter().enumerate().rev() {
            if kept[id].is_none() {
                self.give_entry(id as Id, entry);
            }
        }
        table.set_high_water(kept.len() as Id);
        self.ledger.objects = kept.iter().flatten().count() as u32;

        let pages = table.format.pages;
        self.ledger.free_pages = pages - taken.iter().map(|bits| bits.count_ones()).sum::<u32>();
        self.ledger.cursor = 0;
        if !pages.is_multiple_of(64) {
            Extent { start: pages, len: 64 - pages % 64 }
                .masks()
                .for_each(|(word, mask)| taken[word] |= mask);
        }
        taken.into_iter().enumerate().for_each(|(word, bits)| table.set_taken(word, bits));

        table.kin_cells().iter().for_each(Cell::clear);
        self.clear_queue();
        let survivors = || (0..kept.len() as Id).filter_map(|id| Some((id, stays(id)?)));
        for (id, Kept { family, rank, .. }) in survivors() {
            self.join_group(family.group, id)?;
            if family.parent != 0 {
                table.set_kin(
                    Kin::ChildrenOf(family.parent),
                    table.kin(Kin::ChildrenOf(family.parent))? + 1,
                )?;
            }
            rank.map_or(Ok(()), |rank| self.enqueue(id, rank))?;
        }
        for (id, entry) in survivors() {
            let (stored, children) = (&table.entry(id)?.children, table.kin(Kin::ChildrenOf(entry.hash))?);
            if stored.load(Relaxed) != children {
                stored.store(children, Relaxed);
            }
        }
        Ok(())
    }
}
