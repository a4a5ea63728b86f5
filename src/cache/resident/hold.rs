//! Pins on resident pages.

use std::sync::Arc;

use super::{
    NO_PAGE, Resident,
    classes::PURGED,
    slots::Claim,
    tree::{Id, Tree},
    variants::Found,
};
use crate::{
    Result,
    error::{ensure, error},
    key::SpaceKind,
};

/// A pin on the leading blocks of a chain, and on some of their other spaces' pages, until it is dropped.
pub struct Hold {
    resident: Arc<Resident>,
    /// The last block, or with none the tenant's root, which tells of a purge.
    pub(super) tail: Id,
    pub blocks: usize,
    pub(super) claims: Vec<Claim>,
    pub(super) is_lease: bool,
}

impl Hold {
    /// Takes over a pin on `tail`.
    pub(super) fn new(resident: &Arc<Resident>, tail: Id, blocks: usize) -> Self {
        Self { resident: resident.clone(), tail, blocks, claims: Vec::new(), is_lease: false }
    }

    pub(super) fn found(held: Option<&Self>) -> Found {
        held.map_or((0, None), |held| (held.blocks, Some(held.tail)))
    }

    pub(super) fn is_purged(&self, tree: &Tree) -> bool {
        tree.node(self.tail).class == PURGED
    }

    pub(in crate::cache) fn check_is_of(&self, resident: &Arc<Resident>) -> Result<()> {
        ensure!(
            Arc::ptr_eq(&self.resident, resident),
            Invalid,
            "the sequence or lease holds another cache's pages"
        );
        Ok(())
    }

    pub(super) fn claim(&mut self, tree: &mut Tree, claims: impl IntoIterator<Item = Claim>) {
        let is_lease = self.is_lease;
        self.claims.extend(claims.into_iter().inspect(|&claim| tree.pin_slot(claim, is_lease)));
    }

    /// Lets go of some of the other spaces' pages.
    fn release(&mut self, tree: &mut Tree, mut goes: impl FnMut(&Tree, Claim) -> bool) {
        let is_lease = self.is_lease;
        self.claims.retain(|&claim| goes(tree, claim).then(|| tree.unpin_slot(claim, is_lease)).is_none());
    }

    /// Lets go of the window pages and checkpoints that a sequence has left behind at this block, and lists
    /// their spaces and blocks.
    pub(super) fn slide(&mut self, tree: &mut Tree, position: usize, released: &mut Vec<(usize, usize)>) {
        self.release(tree, |tree, claim| {
            let (slots, block) = (&tree.slots[claim.index as usize], claim.block as usize);
            (block + slots.lookback() < position).then(|| released.push((slots.space, block))).is_some()
        });
    }

    /// Another pin on the same pages, which is no lease.
    pub fn share(&self) -> Result<Self> {
        self.resident.with(|tree| {
            tree.pin(self.tail);
            let mut other = Self::new(&self.resident, self.tail, self.blocks);
            other.claim(tree, self.claims.iter().copied());
            Ok(other)
        })
    }

    /// It must not be a lease's.
    pub fn shorten(&mut self, blocks: usize) -> Result<()> {
        let Some(excess @ 1..) = self.blocks.checked_sub(blocks) else { return Ok(()) };
        self.resident.clone().with(|tree| {
            self.release(tree, |_, claim| claim.block as usize >= blocks);
            let tail = tree.lineage(self.tail).nth(excess).unwrap_or(self.tail);
            tree.pin(tail);
            tree.unpin(std::mem::replace(&mut self.tail, tail));
            self.blocks = blocks;
            Ok(())
        })
    }

    /// For each block, the page that it holds in a space, or `NO_PAGE`.
    #[inline(always)]
    pub fn pages(&self, space: usize) -> Result<Vec<u32>> {
        let (index, mut pages) = (self.resident.slots_of(space)?, vec![NO_PAGE; self.blocks]);
        self.resident.with(|tree| {
            let places = pages.iter_mut().rev().zip(tree.lineage(self.tail));
            match index.map(|index| (index as u32, &tree.slots[index])) {
                None => places.for_each(|(page, id)| *page = tree.node(id).page),
                Some((_, slots)) if slots.kind == SpaceKind::Paged => {
                    places.for_each(|(page, id)| *page = slots.get(id).page);
                }
                Some((index, slots)) => {
                    drop(places);
                    let claims = self.claims.iter().filter(|claim| claim.index == index);
                    claims.for_each(|claim| pages[claim.block as usize] = slots.get(claim.id).page);
                }
            }
            Ok(())
        })?;
        Ok(pages)
    }

    /// Gives a sequence of the same blocks a pin on these pages too.
    pub fn lend_to(&self, held: &mut Option<Self>) -> Result<()> {
        if self.blocks == 0 {
            return Ok(());
        }
        held.iter().try_for_each(|held| held.check_is_of(&self.resident))?;
        self.resident.with(|tree| {
            if let Some(held) = held {
                let (long, short) = if held.blocks > self.blocks { (&*held, self) } else { (self, &*held) };
                if tree.lineage(long.tail).nth(long.blocks - short.blocks) != Some(short.tail) {
                    let is_purged = held.is_purged(tree) || self.is_purged(tree);
                    ensure!(!is_purged, Stale, "a purge came between the sequence's pages and the lease's");
                    return Err(error!(Mismatch, "the sequence holds another variant of the lease's blocks"));
                }
            }
            tree.pin(self.tail);
            self.resident.hand_over(tree, self.tail, self.blocks, held);
            held.iter_mut().for_each(|held| held.claim(tree, self.claims.iter().copied()));
            Ok(())
        })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // A torn tree hands out no page again, so its pins do not matter.
        let _ = self.resident.with(|tree| {
            self.claims.iter().for_each(|&claim| tree.unpin_slot(claim, self.is_lease));
            if self.is_lease {
                tree.count_lease(self.tail, -1);
            }
            tree.unpin(self.tail);
            Ok(())
        });
    }
}

impl Resident {
    /// Makes a pin on `tail` the sequence's, if that is further than it holds, and else drops the pin.
    pub(super) fn hand_over(
        self: &Arc<Self>,
        tree: &mut Tree,
        tail: Id,
        blocks: usize,
        held: &mut Option<Hold>,
    ) {
        match held {
            Some(held) if blocks > held.blocks => {
                held.blocks = blocks;
                tree.unpin(std::mem::replace(&mut held.tail, tail));
            }
            None if blocks > 0 => *held = Some(Hold::new(self, tail, blocks)),
            _ => tree.unpin(tail),
        }
    }
}
