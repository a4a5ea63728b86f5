//! Blocks with the same key and another origin: finding the one that a request may use, and their quota.

use smallvec::SmallVec;

use super::tree::{HAS_STEPS, IS_TAINTED, Id, Tree};
use crate::{
    cache::query::Wanted,
    key::{Digest, Key, Origin, Provenance, Tenant},
};

/// The leading blocks of a chain, and the last of them.
pub type Found = (usize, Option<Id>);

/// How far a request gets among the resident blocks.
#[derive(Clone, Copy, Default)]
pub struct Reach {
    pub resumable: Found,
    /// With the first paged space alone.
    pub paged: Found,
    /// The next block is there, but only tainted.
    pub is_next_tainted: bool,
}

impl Tree {
    pub fn origin(&self, id: Id) -> Origin {
        let node = self.node(id);
        let steps = if node.has(HAS_STEPS) { self.steps[id as usize] } else { Digest::default() };
        Origin { steps, is_tainted: node.has(IS_TAINTED) }
    }

    pub fn set_origin(&mut self, id: Id, origin: &Origin) {
        self.has_variants |= *origin != Origin::default();
        if origin.steps != Digest::default() {
            // All the room at once, so that no publish waits for a copy of the table.
            self.steps.reserve_exact(self.nodes.capacity().saturating_sub(self.steps.len()));
            self.steps.resize(self.nodes.len(), Digest::default());
            self.steps[id as usize] = origin.steps;
            self.node_mut(id).flags |= HAS_STEPS;
        }
        if origin.is_tainted {
            self.node_mut(id).flags |= IS_TAINTED;
        }
    }

    /// Each further block of a chain that has this provenance, behind `blocks` that end in `parent`.
    fn descent(
        &self,
        digests: &[Digest],
        (blocks, mut parent): Found,
        provenance: &Provenance,
    ) -> impl Iterator<Item = Found> {
        (blocks..digests.len()).map_while(move |block| {
            let origin = provenance.origin((block + 1) * self.block_tokens);
            let is_it = |&id: &Id| Some(self.node(id).parent) == parent && self.origin(id) == origin;
            parent = Some(self.variants(Key::from(&digests[block])).find(is_it)?);
            Some((block + 1, parent))
        })
    }

    /// How many of a sequence's own blocks are resident: those that it holds, and then its duplicates.
    #[inline]
    pub fn follow(&self, digests: &[Digest], tenant: Tenant, held: Found, provenance: &Provenance) -> Found {
        if !self.has_variants && provenance.is_plain() {
            return self.longest(digests, held.0);
        }
        let start = match held {
            (blocks @ 1.., Some(tail)) => {
                (blocks.min(digests.len()), self.lineage(tail).nth(blocks.saturating_sub(digests.len())))
            }
            _ => (0, self.find(Key(tenant.0))),
        };
        self.descent(digests, start, provenance).last().unwrap_or((start.0, start.1.filter(|_| start.0 > 0)))
    }

    #[inline]
    pub fn reach(&self, digests: &[Digest], tenant: Tenant, wanted: &Wanted) -> Reach {
        if self.has_variants || wanted.exact.is_some() {
            return self.reach_among_variants(digests, tenant, wanted);
        }
        let paged @ (mut blocks, mut tail) = self.longest(digests, 0);
        while let Some(id) = tail.filter(|&id| !self.can_resume(id)) {
            blocks -= 1;
            tail = Some(self.node(id).parent).filter(|_| blocks > 0);
        }
        Reach { resumable: (blocks, tail), paged, is_next_tainted: false }
    }

    fn reach_among_variants(&self, digests: &[Digest], tenant: Tenant, wanted: &Wanted) -> Reach {
        let mut reach = Reach::default();
        if let Some(exact) = &wanted.exact {
            let chain = self.descent(digests, (0, self.find(Key(tenant.0))), &exact.plan);
            for found in chain.take_while(|found| found.1.is_some_and(|id| !self.node(id).has(IS_TAINTED))) {
                reach.paged = found;
                if wanted.can_end_at(found.0 * self.block_tokens)
                    && found.1.is_some_and(|id| self.can_resume(id))
                {
                    reach.resumable = found;
                }
            }
            return reach;
        }
        // A clean block has only clean ones before it, so either kind of request finds an unbroken prefix.
        let best = |digest: &Digest, must_resume: bool| {
            let ids = self.variants(digest.into()).filter(|&id| !must_resume || self.can_resume(id));
            let id = ids.min_by_key(|&id| (self.node(id).has(IS_TAINTED), !self.node(id).last_use))?;
            (wanted.takes_tainted || !self.node(id).has(IS_TAINTED)).then_some(id)
        };
        let blocks = digests.partition_point(|digest| best(digest, false).is_some());
        let entry = |end: usize| best(&digests[end - 1], true).map(|id| (end, Some(id)));
        reach.paged = (blocks, digests[..blocks].last().and_then(|digest| best(digest, false)));
        reach.resumable = (1..=blocks).rev().find_map(entry).unwrap_or_default();
        reach.is_next_tainted = digests.get(blocks).is_some_and(|digest| self.find(digest.into()).is_some());
        reach
    }

    /// Gives a sequence the origins of a chain.
    pub fn bequeath(&self, tail: Id, blocks: usize, provenance: &mut Provenance) {
        if self.has_variants {
            for (block, id) in self.last_of(tail, blocks).into_iter().enumerate() {
                provenance.inherit(block * self.block_tokens, &self.origin(id));
            }
        }
    }

    /// Makes room among a key's variants for a newcomer, or says that it is refused. What rests on a variant
    /// goes with it.
    pub fn admit_variant(&mut self, key: Key, origin: &Origin, quota: usize) -> bool {
        let ids: SmallVec<[Id; 4]> = self.variants(key).collect();
        if ids.len() < quota {
            return true;
        }
        let may_go =
            |&id: &Id| self.node(id).pins == 0 && (self.node(id).has(IS_TAINTED) || !origin.is_tainted);
        let age = |&id: &Id| (!self.node(id).has(IS_TAINTED), self.node(id).last_use);
        ids.into_iter().filter(may_go).min_by_key(age).map(|victim| self.bury_with_heads(victim)).is_some()
    }
}
