//! A hybrid model's further spaces: the pages that they have at some of the tree's blocks, and the entries
//! that those make up.
//!
//! An entry is a block at whose end every space can resume. A window's or a checkpoint's page lasts while
//! an entry needs it or a hold pins it, so no half of an entry outlives the other.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{
    NO_PAGE,
    owned::Owned,
    tree::{HAS_ENTRY, Id, Node, Tree},
};
use crate::key::SpaceKind;

#[derive(Clone, Copy)]
pub struct Slot {
    pub page: u32,
    pub entries: u32,
    pub pins: u32,
    leases: u32,
}

const EMPTY: Slot = Slot { page: NO_PAGE, entries: 0, pins: 0, leases: 0 };

/// One space's pages, by the number of their block's node.
pub struct Slots {
    pub space: usize,
    pub kind: SpaceKind,
    /// How many blocks, up to its own, an entry has pages of.
    pub span: usize,
    pub owned: Owned,
    by_node: Vec<Slot>,
    pub filled: usize,
    pub pinned: usize,
    pub leased: usize,
}

/// A hold's pin on one slot.
#[derive(Clone, Copy)]
pub struct Claim {
    /// Into the tree's list of `Slots`.
    pub index: u32,
    pub id: Id,
    pub block: u32,
}

/// The lowest goes first: priority, last use, length in blocks, and the node.
pub type Rank = (i8, u64, u32, Id);

#[derive(Default)]
pub struct Entries {
    ranks: FxHashMap<Id, Rank>,
    pub order: BTreeSet<Rank>,
}

/// A block and those before it, `span` at most.
fn reach(nodes: &[Node], id: Id, span: usize) -> impl Iterator<Item = Id> {
    let ids = std::iter::successors(Some(id), |&id| Some(nodes[id as usize].parent));
    ids.take_while(|&id| !nodes[id as usize].is_root()).take(span)
}

impl Slots {
    pub fn new(space: usize, kind: SpaceKind, span: usize, owned: Owned) -> Self {
        Self { space, kind, span, owned, by_node: Vec::new(), filled: 0, pinned: 0, leased: 0 }
    }

    pub fn get(&self, id: Id) -> Slot {
        self.by_node.get(id as usize).copied().unwrap_or(EMPTY)
    }

    pub fn has(&self, id: Id) -> bool {
        self.get(id).page != NO_PAGE
    }

    pub fn filled_nodes(&self) -> impl Iterator<Item = Id> {
        (0..self.by_node.len() as Id).filter(|&id| self.has(id))
    }

    /// The caller pins it, unless it is a paged space's, which lasts as long as its node.
    pub fn fill(&mut self, id: Id, page: u32) {
        self.by_node.resize(self.by_node.len().max(id as usize + 1), EMPTY);
        self.by_node[id as usize].page = page;
        self.filled += 1;
    }

    fn empty(&mut self, id: Id) {
        self.owned.loose.push(std::mem::replace(&mut self.by_node[id as usize], EMPTY).page);
        self.filled -= 1;
    }

    fn empty_if_unused(&mut self, id: Id) {
        let Slot { entries, pins, .. } = self.get(id);
        if entries == 0 && pins == 0 && self.kind != SpaceKind::Paged {
            self.empty(id);
        }
    }

    /// How many blocks before its position a sequence still reads.
    pub fn lookback(&self) -> usize {
        if self.kind == SpaceKind::Window { self.span } else { 0 }
    }
}

impl Tree {
    pub fn is_hybrid(&self) -> bool {
        !self.slots.is_empty()
    }

    /// The blocks at which an entry has pages of one space, last first.
    pub fn span_of(&self, index: usize, id: Id) -> impl Iterator<Item = Id> {
        reach(&self.nodes, id, self.slots[index].span)
    }

    /// Whether a model can go on from the end of this block.
    pub fn can_resume(&self, id: Id) -> bool {
        !self.is_hybrid() || self.node(id).has(HAS_ENTRY)
    }

    pub fn pin_slot(&mut self, Claim { index, id, .. }: Claim, is_lease: bool) {
        let slots = &mut self.slots[index as usize];
        let slot = &mut slots.by_node[id as usize];
        slots.pinned += usize::from(slot.pins == 0);
        slots.leased += usize::from(is_lease && slot.leases == 0);
        slot.pins += 1;
        slot.leases += u32::from(is_lease);
    }

    pub fn unpin_slot(&mut self, Claim { index, id, .. }: Claim, is_lease: bool) {
        let slots = &mut self.slots[index as usize];
        let slot = &mut slots.by_node[id as usize];
        slot.pins -= 1;
        slot.leases -= u32::from(is_lease);
        slots.pinned -= usize::from(slot.pins == 0);
        slots.leased -= usize::from(is_lease && slot.leases == 0);
        slots.empty_if_unused(id);
    }

    /// What a hold needs in order to go on from the entry at the end of `blocks`. None is pinned yet.
    pub fn claims_of(&self, id: Id, blocks: usize) -> Vec<Claim> {
        let mut claims = Vec::with_capacity(self.slots.iter().map(|slots| slots.span.min(blocks)).sum());
        for (index, _) in (0..).zip(&self.slots).filter(|(_, slots)| slots.kind != SpaceKind::Paged) {
            let places = self.span_of(index as usize, id).zip((0..blocks as u32).rev());
            claims.extend(places.map(|(id, block)| Claim { index, id, block }));
        }
        claims
    }

    pub fn is_leased(&self, Claim { index, id, .. }: Claim) -> bool {
        self.slots[index as usize].get(id).leases > 0
    }

    /// Notes a use of the entry at the end of `blocks`.
    pub fn refresh_entry(&mut self, id: Id, blocks: usize) {
        let rank =
            (self.classes.0[usize::from(self.node(id).class)].marks.priority, self.now, blocks as u32, id);
        if let Some(old) = self.entries.ranks.insert(id, rank) {
            self.entries.order.remove(&old);
        }
        self.entries.order.insert(rank);
    }

    /// Makes the end of `blocks` an entry, if every space has its pages there.
    pub fn complete_entry(&mut self, id: Id, blocks: usize) {
        let is_filled = |index: usize| self.span_of(index, id).all(|id| self.slots[index].has(id));
        let is_whole = self.slots.iter().all(|slots| slots.has(id)) && (0..self.slots.len()).all(is_filled);
        if is_whole && !self.node(id).has(HAS_ENTRY) {
            for slots in &mut self.slots {
                reach(&self.nodes, id, slots.span).for_each(|id| slots.by_node[id as usize].entries += 1);
            }
            self.node_mut(id).flags |= HAS_ENTRY;
            self.refresh_entry(id, blocks);
        }
    }

    pub fn drop_entry(&mut self, id: Id) {
        let Some(rank) = self.entries.ranks.remove(&id) else { return };
        self.entries.order.remove(&rank);
        self.node_mut(id).flags &= !HAS_ENTRY;
        for slots in &mut self.slots {
            for id in reach(&self.nodes, id, slots.span) {
                slots.by_node[id as usize].entries -= 1;
                slots.empty_if_unused(id);
            }
        }
    }

    /// Lets go of the further paged spaces' pages of a block that has no entry, and that nobody holds.
    #[cold]
    pub fn empty_paged_slots(&mut self, id: Id) {
        self.slots.iter_mut().filter(|slots| slots.has(id)).for_each(|slots| slots.empty(id));
    }

    /// The last `count` blocks of a chain, in order.
    pub fn last_of(&self, tail: Id, count: usize) -> SmallVec<[Id; 64]> {
        let mut ids: SmallVec<_> = reach(&self.nodes, tail, count).collect();
        ids.reverse();
        ids
    }
}
