//! Makes room: tails before heads, groups whole, and never what is pinned or an ancestor of the newcomer.

use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashSet;
use smallvec::{SmallVec, smallvec};

use super::{
    cell::{Sound, require},
    entry::{Family, Id, Phase},
    kin::Kin,
    names::Found,
    pages::{Extents, Reach, pages_for},
    writer::Writer,
};
use crate::records::record::Removal;

const WIDE: Reach = Reach { holes: 64, pages: 1 << 18 };
const AT_CURSOR: Reach = Reach { holes: 1, pages: 1 };
/// An object is split only when this share of the arena would stay free. Holes then get the time to
/// merge; taking every sliver would cut objects ever finer.
const SLACK_SHARE: u32 = 32;
/// Above this share of the arena, a put first makes sure that evicting will be enough.
const CAUTION_SHARE: u32 = 64;

/// What `evict` did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eviction {
    Evicted { objects: u64, bytes: u64 },
    Missing,
    Pinned,
}

/// What is evicted as one: a group, or an entry that has none. The dead are left out.
type Unit = SmallVec<[Found; 1]>;

/// Entries that may not be evicted, and their pages.
#[derive(Default)]
struct Held {
    ids: FxHashSet<Id>,
    pages: u32,
}

impl Writer<'_> {
    /// Takes `need` pages and leaves an entry free, or finds that it cannot.
    pub fn make_room(&mut self, need: u32, newcomer: Family) -> Sound<Option<Extents>> {
        if let Some(extents) = self.try_place(need, WIDE)? {
            return Ok(Some(extents));
        }
        let pages = self.table.format.pages;
        if self.reap_if_due()?
            && let Some(extents) = self.try_place(need, WIDE)?
        {
            return Ok(Some(extents));
        }
        // The rest of a chain that did not fit cannot see its ancestors, and would evict them.
        if self.table.was_refused(newcomer.parent) && self.table.find_hash(newcomer.parent)?.is_none() {
            return Ok(None);
        }
        if need > pages / CAUTION_SHARE && need > self.ledger.free_pages {
            self.reap_all()?;
            if self.held(newcomer)?.pages.saturating_add(need) > pages {
                return Ok(None);
            }
        }

        let mut busy = Vec::new();
        let mut placed = None;
        while placed.is_none()
            && let Some((rank, id)) = self.pop_lowest()?
        {
            if let Some(page) = self.try_evict(id, rank, newcomer, &mut busy)? {
                self.aim_at(page, need)?;
                placed = self.try_place(need, AT_CURSOR)?;
            }
        }
        for id in busy {
            if self.table.entry(id)?.state().is(Phase::Live) {
                self.enqueue_found(&self.read(id)?)?;
            }
        }
        if placed.is_some() { Ok(placed) } else { self.last_resort(need, newcomer) }
    }

    fn try_place(&mut self, need: u32, reach: Reach) -> Sound<Option<Extents>> {
        if self.ledger.free_pages < need || !self.has_free_entry()? {
            return Ok(None);
        }
        let has_slack = self.ledger.free_pages - need >= self.table.format.pages / SLACK_SHARE;
        match self.take_run(need, reach)? {
            None if has_slack => self.take_holes(need).map(Some),
            run => Ok(run),
        }
    }

    fn unit(&self, member: Found) -> Sound<Unit> {
        let group = member.record.family().group;
        if group == 0 {
            return Ok(smallvec![member]);
        }
        let mut unit = self.members(group)?.into_iter().map(|id| self.read(id)).collect::<Sound<Unit>>()?;
        require(unit.iter().all(|other| other.record.family().group == group))?;
        require(unit.iter().any(|other| other.id == member.id))?;
        unit.retain(|other| other.id == member.id || !other.state.is(Phase::Dead));
        Ok(unit)
    }

    fn is_pinned(&self, unit: &[Found]) -> bool {
        unit.iter().any(|member| !self.table.entries()[member.id as usize].pins.is_empty())
    }

    fn has_children_outside(&self, unit: &[Found]) -> Sound<bool> {
        for member in unit {
            let hash = self.table.hash(member.record.name());
            let children = self.table.kin(Kin::ChildrenOf(hash))? as usize;
            if children > 0
                && children > unit.iter().filter(|other| other.record.family().parent == hash).count()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn tell_of_eviction(&self, found: &Found, cause: Removal) {
        if found.state.is(Phase::Live) {
            self.observer.evicted(found.record.name(), found.record.size(), cause);
        }
    }

    fn remove_unit(&mut self, unit: &[Found], cause: Removal) -> Sound<()> {
        for member in unit {
            let is_findable = self.table.is_indexed(self.table.hash(member.record.name()), member.id);
            require(is_findable || !member.state.is(Phase::Live))?;
            self.table.entry(member.id)?.kill(member.state);
            self.tell_of_eviction(member, cause);
        }
        unit.iter().try_for_each(|member| self.release(member).map(drop))
    }

    /// Deals with the entry that left the top of the queue. If it went, gives one of its pages.
    fn try_evict(
        &mut self,
        id: Id,
        queued_rank: u64,
        newcomer: Family,
        busy: &mut Vec<Id>,
    ) -> Sound<Option<u32>> {
        let top = self.read(id)?;
        let (page, group) = (top.record.placement().0.start, top.record.family().group);
        if top.state.is(Phase::Dead) {
            return Ok(self.release(&top)?.then_some(page));
        }
        let unit = self.unit(top)?;
        // This member now stands for its group, or each of the others would read all of it again.
        unit.iter().filter(|member| member.id != id).try_for_each(|member| self.dequeue(member.id))?;
        if self.has_children_outside(&unit)? {
            // It is queued again when a child goes.
            return Ok(None);
        }
        if self.is_pinned(&unit) || (group != 0 && group == newcomer.group) {
            self.table.entry(id)?.last_use.store(self.ledger.tick(), Relaxed);
            busy.push(id);
            return Ok(None);
        }
        let entries = self.table.entries();
        let rank =
            unit.iter().map(|member| self.rank(&entries[member.id as usize], member.record.priority())).max();
        match rank {
            Some(rank) if rank > queued_rank => self.enqueue(id, rank).map(|()| None),
            _ => {
                unit.iter().try_for_each(|member| self.note_eviction(member))?;
                self.remove_unit(&unit, Removal::Room)?;
                self.lower_stale_ranks().map(|()| Some(page))
            }
        }
    }

    /// The pinned entries and the newcomer's family, with their groups and all their ancestors.
    fn held(&self, newcomer: Family) -> Sound<Held> {
        let pinned = self
            .table
            .used_entries()
            .filter(|(_, entry)| !entry.state().is(Phase::Free) && !entry.pins.is_empty());
        let mut unvisited: Vec<Id> = pinned.map(|(id, _)| id).collect();
        let (mut held, mut groups, mut family) = (Held::default(), FxHashSet::from_iter([0]), newcomer);
        loop {
            unvisited.extend(self.table.find_hash(family.parent)?.map(|parent| parent.id));
            if groups.insert(family.group) {
                unvisited.extend(self.members(family.group)?);
            }
            let Some(id) = std::iter::from_fn(|| unvisited.pop()).find(|&id| held.ids.insert(id)) else {
                return Ok(held);
            };
            let record = self.read(id)?.record;
            held.pages = held.pages.saturating_add(pages_for(record.size()));
            family = record.family();
        }
    }

    /// The queue is spent. What is left is held, or was held by the dead, or names its own descendant
    /// as a parent.
    fn last_resort(&mut self, need: u32, newcomer: Family) -> Sound<Option<Extents>> {
        self.reap_all()?;
        let held = self.held(newcomer)?;
        let format = self.table.format;
        if held.pages.saturating_add(need) > format.pages || held.ids.len() >= format.entries as usize {
            return Ok(None);
        }
        // Pins that came since the count keep their entries, and then there may be no room after all.
        let mut complete = true;
        for (id, entry) in self.table.used_entries().filter(|(id, _)| !held.ids.contains(id)) {
            if self.ledger.free_pages >= need && self.has_free_entry()? {
                break;
            }
            if !entry.state().is(Phase::Free) {
                let found = self.read(id)?;
                self.tell_of_eviction(&found, Removal::Room);
                complete &= self.remove(&found)?;
            }
        }
        if self.ledger.free_pages >= need && self.has_free_entry()? {
            return self.take_holes(need).map(Some);
        }
        require(!complete).map(|()| None)
    }

    pub fn evict(&mut self, name: &[u8]) -> Sound<Eviction> {
        let Some(found) = self.table.find(name)? else { return Ok(Eviction::Missing) };
        let unit = self.unit(found)?;
        if self.is_pinned(&unit) {
            self.reap_all()?;
            // Reaping may have freed members, so the unit is read again.
            let unit = self.table.find(name)?.map(|found| self.unit(found)).transpose()?;
            return if unit.is_some_and(|unit| self.is_pinned(&unit)) {
                Ok(Eviction::Pinned)
            } else {
                self.evict(name)
            };
        }
        let bytes = unit.iter().map(|member| member.record.size()).sum();
        self.remove_unit(&unit, Removal::Asked)
            .map(|()| Eviction::Evicted { objects: unit.len() as u64, bytes })
    }
}
