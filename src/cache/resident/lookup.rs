//! Finding a sequence's resident blocks, and leasing them.

use std::{ops::Range, sync::Arc};

use super::{
    Hold, Resident,
    slots::Claim,
    tree::{Id, Tree},
    variants::Reach,
};
use crate::{
    Result,
    cache::{budget::Budget, query::Wanted, sequence::Content},
    key::{Digest, Provenance, SpaceKind},
};

/// How many keys a match derives at first. It doubles them while they are all resident.
const FIRST_KEYS: usize = 4;

/// In blocks.
#[derive(Clone, Copy, Default)]
pub struct Lengths {
    pub resumable: usize,
    /// With the first paged space alone.
    pub paged: usize,
    /// The block after those is there, but only tainted.
    pub is_next_tainted: bool,
}

impl From<Reach> for Lengths {
    fn from(Reach { resumable, paged, is_next_tainted }: Reach) -> Self {
        Self { resumable: resumable.0, paged: paged.0, is_next_tainted }
    }
}

pub struct Leased {
    pub lengths: Lengths,
    pub hold: Hold,
    /// A plain pin on all the paged blocks, where a store may have the rest of a later entry.
    pub further: Option<Hold>,
    /// The bytes that no other lease had.
    pub new_bytes: u64,
    pub provenance: Provenance,
}

impl Resident {
    /// Calls `then` with the reach among the first `most` blocks. Keys are derived outside the tree's lock,
    /// and at most twice as far as the match goes.
    #[inline]
    fn search<T>(
        &self,
        content: &Content,
        (most, wanted): (usize, &Wanted),
        mut then: impl FnMut(&mut Tree, Reach) -> Result<T>,
    ) -> Result<T> {
        let mut keys = FIRST_KEYS;
        loop {
            let digests = content.chain.digests(keys.min(most));
            let digests: &[Digest] = &digests[..digests.len().min(most)];
            let step = self.with(|tree| {
                let goes_on =
                    digests.len() < most && digests.last().and_then(|last| tree.find(last.into())).is_some();
                let reach = (!goes_on).then(|| tree.reach(digests, content.tenant, wanted));
                reach.map(|reach| then(tree, reach)).transpose()
            });
            if let Some(value) = step? {
                return Ok(value);
            }
            keys = 2 * digests.len();
        }
    }

    pub fn find(&self, content: &Content, most: usize, wanted: &Wanted) -> Result<Lengths> {
        self.search(content, (most, wanted), |_, reach| Ok(reach.into()))
    }

    /// Checks the budget for a lease on a chain and some slots, and gives the bytes that it adds.
    fn charge(
        &self,
        tree: &Tree,
        tail: Option<Id>,
        claims: &[Claim],
        budget: &Budget,
        own: u64,
    ) -> Result<u64> {
        let bytes = |claim: &Claim| self.options.pages[tree.slots[claim.index as usize].space].page_bytes;
        let slots: u64 = claims.iter().filter(|&&claim| !tree.is_leased(claim)).map(bytes).sum();
        let more = self.block_bytes(tail.map_or(0, |tail| tree.unleased(tail))) + slots;
        budget.check(self.leased_bytes_in(tree) + budget.stored_bytes(), more, own).map(|()| more)
    }

    /// Pins all that can be resumed among the first `most` blocks, or nothing if that passes the budget.
    #[inline(always)]
    pub fn lease(
        self: &Arc<Self>,
        content: &Content,
        (most, wanted): (usize, &Wanted),
        budget: &Budget,
        has_store: bool,
    ) -> Result<Leased> {
        self.search(content, (most, wanted), |tree, reach| {
            let (blocks, tail) = reach.resumable;
            let entry = tail.filter(|_| tree.is_hybrid());
            let claims = entry.map_or_else(Vec::new, |id| tree.claims_of(id, blocks));
            let new_bytes = self.charge(tree, tail, &claims, budget, 0)?;
            let tail = tail.unwrap_or_else(|| tree.root(content.tenant));
            tree.pin(tail);
            tree.count_lease(tail, 1);
            tree.tick(blocks);
            tree.reuse(tail, blocks);
            claims.iter().for_each(|&claim| tree.pin_slot(claim, true));
            entry.into_iter().for_each(|id| tree.refresh_entry(id, blocks));
            let (mut hold, mut provenance) = (Hold::new(self, tail, blocks), Provenance::default());
            (hold.claims, hold.is_lease) = (claims, true);
            tree.bequeath(tail, blocks, &mut provenance);
            let further = reach.paged.1.filter(|_| has_store && reach.paged.0 > blocks).map(|tail| {
                tree.pin(tail);
                Hold::new(self, tail, reach.paged.0)
            });
            Ok(Leased { lengths: reach.into(), hold, further, new_bytes, provenance })
        })
    }

    /// Moves a lease on to as many of its further blocks as a longer match begins with.
    pub fn lease_further(&self, leased: &mut Leased, blocks: usize, budget: &Budget) -> Result<()> {
        let Some(mut hold) = leased.further.take() else { return Ok(()) };
        hold.shorten(blocks)?;
        self.with(|tree| {
            leased.new_bytes += self.charge(tree, Some(hold.tail), &[], budget, leased.new_bytes)?;
            tree.count_lease(hold.tail, 1);
            tree.reuse(hold.tail, hold.blocks.saturating_sub(leased.hold.blocks));
            (hold.is_lease, leased.provenance) = (true, Provenance::default());
            tree.bequeath(hold.tail, hold.blocks, &mut leased.provenance);
            Ok(())
        })?;
        leased.hold = hold;
        Ok(())
    }

    /// Whether a publish of this block would be a duplicate.
    pub fn has_block(
        &self,
        content: &Content,
        provenance: &Provenance,
        held: &Hold,
        block: usize,
    ) -> Result<bool> {
        let digests = &content.chain.digests(block + 1)[..=block];
        self.with(|tree| {
            let found = tree.follow(digests, content.tenant, Hold::found(Some(held)), provenance);
            Ok(!held.is_purged(tree) && found.0 > block)
        })
    }

    /// Lengthens a hold over those of a space's `blocks` that have become resident, and says how many leading
    /// ones it now has.
    pub fn catch_up(
        &self,
        (content, provenance, held): (&Content, &Provenance, &mut Hold),
        space: usize,
        blocks: Range<usize>,
    ) -> Result<usize> {
        let (index, digests) = (self.slots_of(space)?, &content.chain.digests(blocks.end)[..blocks.end]);
        self.with(|tree| {
            if !held.is_purged(tree)
                && let (found, Some(tail)) =
                    tree.follow(digests, content.tenant, Hold::found(Some(held)), provenance)
                && found > held.blocks
            {
                tree.pin(tail);
                tree.tick(found - held.blocks);
                tree.reuse(tail, found - std::mem::replace(&mut held.blocks, found));
                tree.unpin(std::mem::replace(&mut held.tail, tail));
            }
            let count = held.blocks.saturating_sub(blocks.start);
            let Some(index) = index else { return Ok(count.min(blocks.len())) };
            let (ids, slots) = (tree.last_of(held.tail, count), &tree.slots[index]);
            let present = ids.into_iter().zip(blocks).take_while(|&(id, _)| slots.has(id));
            let claims: Vec<_> =
                present.map(|(id, block)| Claim { index: index as u32, id, block: block as u32 }).collect();
            let count = claims.len();
            if slots.kind != SpaceKind::Paged {
                held.claim(tree, claims);
            }
            Ok(count)
        })
    }
}
