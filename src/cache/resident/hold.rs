//! Finding a sequence's resident blocks, and pinning them.

use std::sync::Arc;

use super::{
    PageList, Resident,
    classes::PURGED,
    tree::{Id, Tree},
};
use crate::{
    Result,
    cache::sequence::Content,
    error::ensure,
    key::{Chain, Digest, Key},
};

/// How many keys a match derives at first. It doubles them while they are all resident.
const FIRST_KEYS: usize = 4;

/// A pin on the leading blocks of a chain, until it is dropped.
pub struct Hold {
    resident: Arc<Resident>,
    /// The last block, or with none the tenant's root, which tells of a purge.
    pub(super) tail: Id,
    pub blocks: usize,
    is_lease: bool,
}

impl Hold {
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

    /// Another pin on the same blocks, which is no lease.
    pub fn share(&self) -> Result<Self> {
        self.resident.with(|tree| {
            tree.pin(self.tail);
            Ok(Self { resident: self.resident.clone(), is_lease: false, ..*self })
        })
    }

    pub fn shorten(&mut self, blocks: usize) -> Result<()> {
        let Some(excess) = self.blocks.checked_sub(blocks) else { return Ok(()) };
        self.resident.with(|tree| {
            let tail = tree.lineage(self.tail).nth(excess).unwrap_or(self.tail);
            tree.pin(tail);
            tree.unpin(std::mem::replace(&mut self.tail, tail));
            self.blocks = blocks;
            Ok(())
        })
    }

    pub fn pages(&self) -> Result<PageList> {
        let mut pages = PageList::from_elem(0, self.blocks);
        self.resident.with(|tree| {
            let places = pages.iter_mut().rev().zip(tree.lineage(self.tail));
            places.for_each(|(page, id)| *page = tree.node(id).page);
            Ok(())
        })?;
        Ok(pages)
    }

    /// Gives a sequence a pin on these blocks, unless it holds more already.
    pub fn lend_to(&self, chain: &Chain, held: &mut Option<Self>) -> Result<()> {
        let Some(last) = self.blocks.checked_sub(1) else { return Ok(()) };
        held.iter().try_for_each(|held| held.check_is_of(&self.resident))?;
        let key = (last < chain.blocks()).then(|| chain.key(last));
        self.resident.with(|tree| {
            let is_its = key == Some(tree.node(self.tail).key);
            ensure!(is_its, Invalid, "the lease holds blocks that are not the sequence's");
            if let Some(held) = held {
                let (long, short) = if held.blocks > self.blocks { (&*held, self) } else { (self, &*held) };
                let is_one_chain =
                    tree.lineage(long.tail).nth(long.blocks - short.blocks) == Some(short.tail);
                ensure!(is_one_chain, Stale, "a purge came between the sequence's pages and the lease's");
            }
            tree.pin(self.tail);
            self.resident.hand_over(tree, self.tail, self.blocks, held);
            Ok(())
        })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // A torn tree hands out no page again, so its pins do not matter.
        let _ = self.resident.with(|tree| {
            if self.is_lease {
                tree.count_lease(self.tail, -1);
            }
            tree.unpin(self.tail);
            Ok(())
        });
    }
}

impl Resident {
    /// Calls `then` with the number of resident blocks among the first `most`, and the last of them. Keys are
    /// derived outside the tree's lock, and at most twice as far as the match goes.
    #[inline]
    fn search<T>(
        &self,
        chain: &Chain,
        most: usize,
        mut then: impl FnMut(&mut Tree, usize, Option<Id>) -> Result<T>,
    ) -> Result<T> {
        let mut wanted = FIRST_KEYS;
        loop {
            let digests = chain.digests(wanted.min(most));
            let digests: &[Digest] = &digests[..digests.len().min(most)];
            let step = self.with(|tree| match tree.longest(digests, 0) {
                (blocks, _) if blocks == digests.len() && blocks < most => Ok(None),
                (blocks, tail) => then(tree, blocks, tail).map(Some),
            });
            if let Some(value) = step? {
                return Ok(value);
            }
            wanted = 2 * digests.len();
        }
    }

    pub fn find(&self, chain: &Chain, most: usize) -> Result<usize> {
        self.search(chain, most, |_, blocks, _| Ok(blocks))
    }

    /// Pins all the resident blocks among the first `most` for a lease, or none if they pass the budget.
    pub fn lease(self: &Arc<Self>, content: &Content, most: usize) -> Result<Hold> {
        self.search(&content.chain, most, |tree, blocks, tail| {
            let more = tail.map_or(0, |tail| tree.unleased(tail));
            let budget = match self.options.max_leased_bytes {
                Some(budget) => budget,
                None if tree.leased == 0 => u64::MAX,
                None => self.bytes(self.capacity) / 2,
            };
            ensure!(
                more == 0 || self.bytes(tree.leased + more) <= budget,
                Busy,
                "leases pin {} bytes, and {} more would pass their budget of {budget}",
                self.bytes(tree.leased),
                self.bytes(more)
            );
            let tail = tail.unwrap_or_else(|| tree.root(content.tenant));
            tree.pin(tail);
            tree.count_lease(tail, 1);
            tree.tick(blocks);
            tree.reuse(tail, blocks);
            Ok(Hold { resident: self.clone(), tail, blocks, is_lease: true })
        })
    }

    /// Lengthens a hold over the blocks that have become resident, up to `most`. Gives the first key that
    /// is still missing.
    pub fn catch_up(&self, chain: &Chain, most: usize, held: &mut Hold) -> Result<Option<Key>> {
        let digests = &chain.digests(most)[..most];
        self.with(|tree| {
            if !held.is_purged(tree)
                && let (blocks, Some(tail)) = tree.longest(digests, held.blocks)
                && blocks > held.blocks
            {
                tree.pin(tail);
                tree.tick(blocks - held.blocks);
                tree.reuse(tail, blocks - std::mem::replace(&mut held.blocks, blocks));
                tree.unpin(std::mem::replace(&mut held.tail, tail));
            }
            Ok(digests.get(held.blocks).map(Key::from))
        })
    }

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
            None if blocks > 0 => {
                *held = Some(Hold { resident: self.clone(), tail, blocks, is_lease: false })
            }
            _ => tree.unpin(tail),
        }
    }
}
