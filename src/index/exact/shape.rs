//! What only writers need to know of the runs: their parents, forks and holdings.

use std::ops::Range;

use smallvec::SmallVec;

use super::{
    slab::{Slab, reserve_for, shorten, spilled_bytes},
    tree::{Edit, Place, RUN_BLOCKS, Tree, common_prefix},
};
use crate::{
    event::Tier,
    key::routing::{SeedTerm, chain_after},
};

/// Says that a worker has a holding in a run.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub(super) member: u32,
    pub(super) tier: Tier,
    pub(super) len: u16,
    pub(super) holding: u32,
}

#[derive(Default)]
pub(super) struct Shape {
    pub(super) parent: Place,
    /// The run's length, once the planned edits are applied.
    len: usize,
    /// vLLM names a salt only with a prompt's first block, so later blocks take it from here.
    pub(super) salt: SeedTerm,
    /// In order of member and tier. A worker that has several ids for one block has a claim for each.
    pub(super) claims: SmallVec<[Claim; 1]>,
    /// The offsets where children start, in order, and how many start at each.
    forks: SmallVec<[(u32, u32); 2]>,
    /// Each block's chain hash, if a filter needs them.
    pub(super) chain: Vec<u64>,
    counted_bytes: usize,
}

impl Shape {
    #[inline]
    pub(super) fn claims_of(&self, member: u32) -> Range<usize> {
        let start = self.claims.partition_point(|claim| claim.member < member);
        start..start + self.claims[start..].iter().take_while(|claim| claim.member == member).count()
    }

    fn fork_at(&self, offset: u32) -> Result<usize, usize> {
        self.forks.binary_search_by_key(&offset, |fork| fork.0)
    }

    /// How many of its blocks a holding or a child still needs.
    fn needed(&self) -> usize {
        let mut needed = self.forks.last().map_or(0, |fork| fork.0 as usize);
        for claim in &self.claims {
            if needed == self.len {
                break;
            }
            needed = needed.max(claim.len.into());
        }
        needed
    }
}

/// The shapes have the same numbers as the tree's runs: both are added and removed together.
pub(super) struct Shapes {
    pub(super) runs: Slab<Shape>,
    keeps_chains: bool,
    run_bytes: usize,
}

impl Shapes {
    pub(super) fn new(keeps_chains: bool) -> Self {
        let mut runs = Slab::default();
        runs.insert(Shape::default());
        Self { runs, keeps_chains, run_bytes: 0 }
    }

    /// Finds the blocks that follow `place`, or plans to add them. Gives the start and length of those that
    /// lie in one run.
    #[inline]
    pub(super) fn follow(
        &mut self,
        tree: &Tree,
        (place, salt): (Place, SeedTerm),
        hashes: &[u64],
        edits: &mut Vec<Edit>,
    ) -> (Place, usize) {
        let (offset, shape) = (place.offset as usize, &mut self.runs[place.run]);
        if offset < shape.len
            && let equal @ 1.. = common_prefix(&tree.hashes(place.run)[offset..], hashes)
        {
            return (place, equal);
        }
        // A run that ends at a fork stays so: most queries then match it whole, which is the faster case.
        if offset == shape.len && (1..RUN_BLOCKS).contains(&offset) && shape.fork_at(place.offset).is_err() {
            let more = &hashes[..hashes.len().min(RUN_BLOCKS - offset)];
            shape.len += more.len();
            edits.push(tree.plan_append(place.run, more));
            self.extend_chain(place.run, place, more);
            return (place, more.len());
        }
        if let Some(run) = tree.child(place, hashes[0]) {
            return (Place { run, offset: 0 }, common_prefix(tree.hashes(run), hashes));
        }
        let first = &hashes[..hashes.len().min(RUN_BLOCKS)];
        (Place { run: self.branch(tree, (place, salt), first, edits), offset: 0 }, first.len())
    }

    pub(super) fn branch(
        &mut self,
        tree: &Tree,
        (parent, salt): (Place, SeedTerm),
        hashes: &[u64],
        edits: &mut Vec<Edit>,
    ) -> u32 {
        let run = self.runs.insert(Shape { parent, len: hashes.len(), salt, ..Shape::default() });
        edits.push(Tree::plan_branch(parent, run, hashes));
        let shape = &mut self.runs[parent.run];
        match shape.fork_at(parent.offset) {
            Ok(at) => shape.forks[at].1 += 1,
            Err(at) => shape.forks.insert(at, (parent.offset, 1)),
        }
        self.recount(tree, parent.run);
        self.extend_chain(run, parent, hashes);
        run
    }

    fn extend_chain(&mut self, run: u32, after: Place, hashes: &[u64]) {
        if self.keeps_chains {
            let last = self.runs[after.run].chain[..after.offset as usize].last().copied();
            let links = &mut self.runs[run].chain;
            reserve_for(links, links.len() + hashes.len());
            links.extend(chain_after(last, hashes));
        }
    }

    /// Plans to drop the blocks of a run that nothing needs, then those of its ancestors. The runs that it
    /// goes on to are added to `changed`.
    #[inline]
    pub(super) fn prune(&mut self, tree: &Tree, mut run: u32, edits: &mut Vec<Edit>, changed: &mut Vec<u32>) {
        while self.runs[run].len > 0 {
            let shape = &mut self.runs[run];
            let needed = shape.needed();
            if needed > 0 {
                if needed < shape.len {
                    edits.push(tree.plan_shorten(run, needed));
                    shorten(&mut shape.chain, needed);
                    shape.len = needed;
                }
                return;
            }
            let Shape { parent, counted_bytes, .. } = self.runs.remove(run);
            self.run_bytes -= counted_bytes;
            edits.push(tree.plan_unlink(parent, run));
            let shape = &mut self.runs[parent.run];
            let at = shape.fork_at(parent.offset).expect("every run starts at a fork");
            shape.forks[at].1 -= 1;
            if shape.forks[at].1 > 0 {
                return;
            }
            shape.forks.remove(at);
            run = parent.run;
            changed.push(run);
        }
    }

    /// Must follow each change to a run, once its edits are applied.
    #[inline]
    pub(super) fn recount(&mut self, tree: &Tree, run: u32) {
        let shape = &mut self.runs[run];
        let own = spilled_bytes(&shape.claims) + spilled_bytes(&shape.forks) + shape.chain.capacity() * 8;
        self.run_bytes -= shape.counted_bytes;
        shape.counted_bytes = own + tree.run_bytes(run);
        self.run_bytes += shape.counted_bytes;
    }

    /// With the tree's.
    pub(super) fn bytes(&self, tree: &Tree) -> usize {
        self.runs.bytes() + self.run_bytes + tree.table_bytes()
    }
}
