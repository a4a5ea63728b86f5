//! Which block each of a worker's ids names, on one tier.

use std::{collections::HashMap, ops::Range};

use super::{
    holding::Holding,
    id_table::{IdTable, LOOKAHEAD},
    slab::{Slab, map_bytes},
    tree::{Place, RUN_BLOCKS},
};

/// A holding's number and an offset in it share 32 bits.
pub(super) const MAX_HOLDINGS: usize = (1 << 32) / RUN_BLOCKS;

fn pack(holding: u32, offset: usize) -> u32 {
    holding * RUN_BLOCKS as u32 + offset as u32
}

fn unpack(location: u32) -> (u32, usize) {
    (location / RUN_BLOCKS as u32, location as usize % RUN_BLOCKS)
}

/// Blocks of one run that a ledger began or ceased to hold.
pub(super) struct Change {
    pub(super) run: u32,
    pub(super) blocks: Range<usize>,
    pub(super) held: bool,
}

#[derive(Default)]
pub(super) struct Ledger {
    table: IdTable,
    holdings: Slab<Holding>,
    /// For the ids that are stored more than once: how many copies there are beyond the first.
    pub(super) spare_copies: HashMap<u64, u32>,
    blocks: usize,
    holding_bytes: usize,
    /// The block that changed last. Where events come a block at a time, the next names it or a neighbour.
    recent: (u32, usize),
}

impl Ledger {
    pub(super) fn new(seed: u64) -> Self {
        Self { table: IdTable::new(seed), ..Self::default() }
    }

    pub(super) fn blocks(&self) -> usize {
        self.blocks
    }

    pub(super) fn holdings(&self) -> &Slab<Holding> {
        &self.holdings
    }

    #[inline]
    fn locate(&self, id: u64) -> Option<(u32, usize)> {
        let is_right = |location| {
            let (holding, offset) = unpack(location);
            self.holdings[holding].names(offset, id)
        };
        self.table.find(id, is_right).map(unpack)
    }

    /// As `locate`, but it looks around the last change before it goes to the table.
    #[inline]
    fn locate_nearby(&self, id: u64) -> Option<(u32, usize)> {
        let (number, recent) = self.recent;
        let holding = self.holdings.get(number)?;
        let offset = [recent, recent.wrapping_sub(1), recent + 1]
            .into_iter()
            .find(|&offset| holding.names(offset, id));
        offset.map(|offset| (number, offset)).or_else(|| self.locate(id))
    }

    /// The point just after the block with this id.
    #[inline]
    pub(super) fn place_after(&self, id: u64) -> Option<Place> {
        let (holding, offset) = self.locate_nearby(id)?;
        Some(Place { run: self.holdings[holding].run, offset: offset as u32 + 1 })
    }

    pub(super) fn open_holding(&mut self, run: u32) -> u32 {
        self.holdings.insert(Holding::new(run))
    }

    /// Must come before `claim`, with the number of ids that it will get.
    #[inline]
    pub(super) fn reserve(&mut self, more: usize) {
        if !self.has_room_for(more) {
            self.rebuild(more);
        }
    }

    /// Gives an empty ledger the smallest table for this many blocks and holdings.
    pub(super) fn reserve_tightly(&mut self, blocks: usize, holdings: usize) {
        if self.blocks == 0 {
            self.table.reset(IdTable::tight(blocks), self.largest_location(holdings + RUN_BLOCKS));
        }
    }

    /// Asks for the table's memory that `claim` will read first.
    #[inline]
    pub(super) fn prefetch(&self, ids: &[u64]) {
        ids.iter().take(LOOKAHEAD).for_each(|&id| self.table.prefetch(id));
    }

    /// At worst, each of `more` ids opens a holding.
    fn largest_location(&self, more: usize) -> u32 {
        ((self.holdings.places() + more + 1).min(MAX_HOLDINGS) * RUN_BLOCKS - 1) as u32
    }

    #[inline]
    fn has_room_for(&self, more: usize) -> bool {
        self.table.has_room_for(more, self.largest_location(more))
    }

    fn rebuild(&mut self, more: usize) {
        self.table.reset(self.blocks + more, self.largest_location(more.max(RUN_BLOCKS)));
        for (number, holding) in self.holdings.iter() {
            for offset in holding.stretches().flatten() {
                if let Some(&later) = holding.ids.get(offset + LOOKAHEAD) {
                    self.table.prefetch(later);
                }
                self.table.insert(holding.ids[offset], pack(number, offset));
            }
        }
    }

    /// Gives the first `count` of `ids` to the blocks from `start` on. An id that named another block
    /// moves. Stops where the holding has another id for the block, and returns how many were placed.
    #[inline]
    pub(super) fn claim(
        &mut self,
        (number, start): (u32, usize),
        (ids, count): (&[u64], usize),
        count_copies: bool,
        changes: &mut Vec<Change>,
    ) -> usize {
        let (end, holding) = (start + count, &mut self.holdings[number]);
        self.holding_bytes -= holding.bytes();
        holding.cover(end);
        self.holding_bytes += holding.bytes();
        let (run, mut offset, mut vacant_end) = (holding.run, start, start);
        while offset < end {
            let rest = &ids[offset - start..];
            if vacant_end <= offset {
                vacant_end = self.holdings[number].end_of(false, offset, end);
            }
            let mut new = self.table.insert_while_new(rest, vacant_end - offset, pack(number, offset));
            if new == 0 {
                let id = rest[0];
                let known = self.holdings[number].names(offset, id).then_some((number, offset));
                match known.or_else(|| self.locate(id)) {
                    Some((other, at)) if at == offset && self.holdings[other].run == run => {
                        if count_copies {
                            let spare = self.spare_copies.entry(id).or_default();
                            *spare = spare.saturating_add(1);
                        }
                        offset += 1;
                        continue;
                    }
                    _ if vacant_end == offset => break,
                    Some((other, at)) => {
                        self.spare_copies.remove(&id);
                        self.mark(other, at..at + 1, false, changes);
                    }
                    None => {}
                }
                self.table.insert_over_dead(id, pack(number, offset), |location| {
                    let (holding, offset) = unpack(location);
                    self.holdings[holding].id_at(offset)
                });
                new = 1;
            }
            self.holdings[number].ids[offset..offset + new].copy_from_slice(&rest[..new]);
            self.mark(number, offset..offset + new, true, changes);
            offset += new;
        }
        offset - start
    }

    #[inline]
    fn mark(&mut self, number: u32, blocks: Range<usize>, held: bool, changes: &mut Vec<Change>) {
        let holding = &mut self.holdings[number];
        holding.mark(blocks.clone(), held);
        self.recent = (number, blocks.end - 1);
        self.blocks = if held { self.blocks + blocks.len() } else { self.blocks - blocks.len() };
        match changes.last_mut() {
            Some(last) if (last.run, last.held, last.blocks.end) == (holding.run, held, blocks.start) => {
                last.blocks.end = blocks.end;
            }
            _ => changes.push(Change { run: holding.run, blocks, held }),
        }
    }

    /// Removes one copy of each id, and returns how many were unknown.
    #[inline]
    pub(super) fn release(&mut self, mut ids: &[u64], changes: &mut Vec<Change>) -> usize {
        let mut unknown = 0;
        while let [id, later @ ..] = ids {
            let mut done = 1;
            if !self.take_spare_copy(*id) {
                if let Some((number, offset)) = self.locate_nearby(*id) {
                    let blocks = self.neighbours_among(later, number, offset);
                    done = blocks.len();
                    self.mark(number, blocks, false, changes);
                } else {
                    unknown += 1;
                }
            }
            if let Some(&id) = later.get(LOOKAHEAD / 2).filter(|_| done == 1) {
                self.table.prefetch(id);
            }
            ids = &ids[done..];
        }
        unknown
    }

    #[inline]
    fn take_spare_copy(&mut self, id: u64) -> bool {
        let Some(spare) = self.spare_copies.get_mut(&id) else { return false };
        *spare -= 1;
        if *spare == 0 {
            self.spare_copies.remove(&id);
        }
        true
    }

    /// Engines evict a chain in order, from either end. Gives the block at `offset` and the neighbours
    /// that the first of `ids` name, which then need no lookup.
    #[inline]
    fn neighbours_among(&self, ids: &[u64], number: u32, offset: usize) -> Range<usize> {
        let holding = &self.holdings[number];
        let is_last_copy = |(held, id): &(&u64, &u64)| held == id && !self.spare_copies.contains_key(id);
        let before = holding.ids[..offset].iter().rev().zip(ids).take_while(is_last_copy).count();
        if before > 0 {
            return holding.start_of_held(offset, offset - before)..offset + 1;
        }
        let after = holding.ids[offset + 1..].iter().zip(ids).take_while(is_last_copy).count();
        offset..holding.end_of(true, offset + 1, offset + 1 + after)
    }

    pub(super) fn release_all(&mut self, changes: &mut Vec<Change>) {
        self.spare_copies.clear();
        let held = |(number, holding): (u32, &Holding)| {
            holding.stretches().map(|blocks| (number, blocks)).collect::<Vec<_>>()
        };
        for (number, blocks) in self.holdings.iter().flat_map(held).collect::<Vec<_>>() {
            self.mark(number, blocks, false, changes);
        }
    }

    /// Fits a holding to its last block and returns its length. An empty one is closed.
    #[inline]
    pub(super) fn trim(&mut self, number: u32) -> usize {
        let holding = &mut self.holdings[number];
        self.holding_bytes -= holding.bytes();
        holding.trim();
        let len = holding.ids.len();
        if len == 0 {
            self.holdings.remove(number);
        } else {
            self.holding_bytes += holding.bytes();
        }
        len
    }

    /// Gives back the memory of tables that have emptied.
    #[inline]
    pub(super) fn shrink(&mut self) {
        if self.holdings.len() == 0 {
            (self.holdings, self.recent) = Default::default();
            self.rebuild(0);
        } else if self.table.is_too_large_for(self.blocks) {
            self.rebuild(0);
        }
        if self.spare_copies.capacity() > 8 * self.spare_copies.len() + 64 {
            self.spare_copies.shrink_to_fit();
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.table.bytes() + self.holdings.bytes() + self.holding_bytes + map_bytes(&self.spare_copies)
    }

    /// What the tables could grow by for `more` ids.
    #[inline]
    pub(super) fn growth_bytes(&self, more: usize, count_copies: bool) -> usize {
        let mut bytes = self.holdings.growth_bytes();
        if !self.has_room_for(more) {
            bytes += IdTable::bytes_for(self.blocks + more).saturating_sub(self.table.bytes());
        }
        if count_copies && self.spare_copies.len() + more > self.spare_copies.capacity() {
            bytes += 2 * map_bytes(&self.spare_copies) + 40 * more;
        }
        bytes
    }
}
