//! The resident blocks: a tree for each tenant, and one table over all their keys.
//!
//! A block is resident only with all those before it. So a pin on a tail protects its chain, and a match
//! is a binary search.

use std::sync::atomic::AtomicU64;

use bytemuck::allocation::try_zeroed_vec;

use super::{
    classes::{ClassId, Classes, PURGED, ROOTS},
    journal::Journal,
    owned::Owned,
    plan::Plan,
    slots::{Entries, Slots},
};
use crate::{
    Error, Result,
    error::error,
    key::{Digest, Key, Tenant},
    policy::{Policy, Ranker, Tuner, Usage},
    sys::{self, prefetch::prefetch},
};

pub type Id = u32;
/// No node has this number, so a table of zeros is empty.
pub const NONE: Id = 0;
/// Enough that most keys have a bucket to themselves.
const BUCKETS_PER_BLOCK: usize = 4;

pub const IS_TAINTED: u8 = 1;
/// The tree's `steps` has a digest for it.
pub const HAS_STEPS: u8 = 2;
pub const HAS_ENTRY: u8 = 4;

/// A block, or a tenant's root, whose key is the tenant's digest.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct Node {
    pub key: Key,
    pub last_use: u64,
    pub page: u32,
    pub parent: Id,
    pub first_child: Id,
    /// Also links the free nodes.
    pub next_sibling: Id,
    previous_sibling: Id,
    next_in_bucket: Id,
    pub children: u32,
    /// Its own holds, and one for each pinned child.
    pub pins: u32,
    /// The same count for leases alone.
    pub leases: u32,
    pub class: ClassId,
    pub level: u8,
    pub flags: u8,
}

impl Node {
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub fn is_root(&self) -> bool {
        self.parent == NONE
    }

    /// Exactly these are listed in their class.
    pub fn is_evictable(&self) -> bool {
        self.children == 0 && self.pins == 0 && !self.is_root()
    }

    pub fn usage(&self, priority: i8) -> Usage {
        Usage { last_use: self.last_use, level: self.level, priority }
    }
}

/// The first and the second 64 bits of a key.
pub fn halves(key: Key) -> [u64; 2] {
    bytemuck::cast(key.0)
}

pub struct Learning {
    policy: Policy,
    tuner: Tuner,
    history: Vec<AtomicU64>,
}

impl Learning {
    pub fn ranker(&self) -> Ranker<'_> {
        Ranker { policy: self.policy, tuner: &self.tuner, history: &self.history }
    }
}

pub struct Tree {
    pub nodes: Vec<Node>,
    first_free: Id,
    free_nodes: usize,
    /// Chained through the nodes, so that it never rehashes and a removal leaves no tombstone.
    buckets: Vec<Id>,
    seed: u64,
    pub classes: Classes,
    pub learning: Learning,
    pub owned: Owned,
    pub block_tokens: usize,
    /// By node. It stays empty until an engine reports its steps.
    pub steps: Vec<Digest>,
    /// Until a block has had another origin than the default, a key has one node at most.
    pub has_variants: bool,
    pub slots: Vec<Slots>,
    pub entries: Entries,
    /// The hidden root of blocks that were cut out of their trees.
    graveyard: Id,
    pub journal: Option<Journal>,
    pub plan: Plan,
    /// The policy's time: a count of the blocks that were stored and used.
    pub now: u64,
    /// Purged ones included.
    pub blocks: usize,
    pub pinned: usize,
    pub leased: usize,
    /// New blocks that the policy remembered evicting, until the observer has counted them.
    pub returned: usize,
    /// Set while it changes, so that a panic leaves it unusable and not wrong.
    pub is_torn: bool,
}

impl Tree {
    /// Takes the room for `capacity` blocks at once, so that no publish waits for the table to grow.
    pub fn new(owned: Owned, capacity: usize, policy: Policy, block_tokens: usize) -> Result<Self> {
        let no_memory = || error!(NoSpace, "there is no memory to keep track of {capacity} blocks");
        let (mut nodes, mut history) = (Vec::new(), Vec::new());
        nodes.try_reserve_exact(capacity + capacity / 64 + 64).map_err(|_| no_memory())?;
        nodes.push(Node::default());
        history.try_reserve_exact(policy.history_words(capacity)).map_err(|_| no_memory())?;
        history.resize_with(policy.history_words(capacity), AtomicU64::default);
        Ok(Self {
            nodes,
            first_free: NONE,
            free_nodes: 0,
            buckets: try_zeroed_vec(BUCKETS_PER_BLOCK * capacity).map_err(|()| no_memory())?,
            seed: sys::host::random().map_err(|cause| Error::io("get a random seed", cause))?,
            classes: Classes::new(),
            learning: Learning { policy, tuner: Tuner::default(), history },
            owned,
            block_tokens,
            steps: Vec::new(),
            has_variants: false,
            slots: Vec::new(),
            entries: Entries::default(),
            graveyard: NONE,
            journal: None,
            plan: Plan::default(),
            now: 0,
            blocks: 0,
            pinned: 0,
            leased: 0,
            returned: 0,
            is_torn: false,
        })
    }

    /// No two requests share a time, so that their order is kept.
    pub fn tick(&mut self, blocks: usize) {
        self.now += blocks.max(1) as u64;
    }

    pub fn node(&self, id: Id) -> &Node {
        &self.nodes[id as usize]
    }

    pub fn node_mut(&mut self, id: Id) -> &mut Node {
        &mut self.nodes[id as usize]
    }

    /// Of these slots, or with none of the blocks themselves.
    pub fn owned_in(&mut self, index: Option<usize>) -> &mut Owned {
        index.map_or(&mut self.owned, |index| &mut self.slots[index].owned)
    }

    /// A node and those before it, up to and with its root.
    pub fn lineage(&self, id: Id) -> impl Iterator<Item = Id> {
        std::iter::successors(Some(id), |&id| Some(self.node(id).parent).filter(|&parent| parent != NONE))
    }

    pub fn tenant(&self, id: Id) -> Tenant {
        Tenant(self.node(self.lineage(id).last().unwrap_or(id)).key.0)
    }

    /// A node and all that follow it, each before its children.
    pub fn subtree(&self, top: Id) -> Vec<Id> {
        let (mut ids, mut done) = (vec![top], 0);
        while let Some(&id) = ids.get(done) {
            let mut child = self.node(id).first_child;
            while child != NONE {
                ids.push(child);
                child = self.node(child).next_sibling;
            }
            done += 1;
        }
        ids
    }

    /// The seed keeps a tenant from choosing prompts that crowd one bucket.
    fn bucket(&self, key: Key) -> usize {
        let hash = halves(key)[0].wrapping_mul(self.seed | 1);
        ((u128::from(hash) * self.buckets.len() as u128) >> 64) as usize
    }

    /// For a key that is about to be added or removed.
    #[inline(always)]
    pub fn prefetch_places(&self, key: Key) {
        prefetch(self.buckets.as_ptr().wrapping_add(self.bucket(key)));
        prefetch(self.learning.ranker().history_of(halves(key)[1]));
    }

    /// An old block lies at the end of its bucket, so hiding it reads the newer ones.
    #[inline(always)]
    pub fn prefetch_first_in_bucket(&self, key: Key) {
        prefetch(self.nodes.as_ptr().wrapping_add(self.buckets[self.bucket(key)] as usize));
    }

    /// A chain mostly takes a run of nodes that another has left, so its next ones can be guessed.
    #[inline(always)]
    pub fn prefetch_beyond(&self, id: Id, parent: Id) {
        let ahead = if parent > id { 3 } else { -3 };
        prefetch(self.nodes.as_ptr().wrapping_offset(parent as isize + ahead));
    }

    fn bucket_from(&self, first: Id) -> impl Iterator<Item = Id> {
        let ids = std::iter::successors(Some(first), |&id| Some(self.node(id).next_in_bucket));
        ids.take_while(|&id| id != NONE)
    }

    pub fn roots(&self) -> Vec<Id> {
        let ids = self.buckets.iter().flat_map(|&first| self.bucket_from(first));
        ids.filter(|&id| self.node(id).is_root()).collect()
    }

    pub fn variants(&self, key: Key) -> impl Iterator<Item = Id> {
        self.bucket_from(self.buckets[self.bucket(key)]).filter(move |&id| self.node(id).key == key)
    }

    /// Any of the key's variants.
    pub fn find(&self, key: Key) -> Option<Id> {
        self.variants(key).next()
    }

    /// How many leading blocks are resident, if the first `known` are, and the last of them.
    pub fn longest(&self, digests: &[Digest], known: usize) -> (usize, Option<Id>) {
        let find = |digest: &Digest| self.find(digest.into());
        let blocks = match digests.get(known).and_then(find) {
            Some(_) => known + 1 + digests[known + 1..].partition_point(|digest| find(digest).is_some()),
            None => known.min(digests.len()),
        };
        (blocks, digests[..blocks].last().and_then(find))
    }

    /// A root lasts while it has pins or children, so the caller must pin it.
    pub fn root(&mut self, tenant: Tenant) -> Id {
        self.find(Key(tenant.0)).unwrap_or_else(|| self.add_root(Key(tenant.0), ROOTS))
    }

    fn add_root(&mut self, key: Key, class: ClassId) -> Id {
        let id = self.add_chain(NONE, class, [(key, NONE, 0)].into_iter());
        self.node_mut(id).pins = 0;
        id
    }

    #[cold]
    fn add_free_nodes(&mut self, count: usize) {
        // Only roots can pass the room that was taken, so doubling would be waste.
        if self.nodes.len() + count > self.nodes.capacity() {
            self.nodes.reserve_exact(count + self.nodes.len() / 8);
        }
        let first = self.nodes.len();
        self.nodes.resize(first + count, Node::default());
        (first..first + count).rev().for_each(|id| self.recycle(id as Id));
    }

    /// Makes a node its parent's first child, and gives the sibling that it must point to.
    #[inline(always)]
    fn link(&mut self, id: Id, parent: Id) -> Id {
        if parent == NONE {
            return NONE;
        }
        self.node_mut(parent).children += 1;
        let next_sibling = std::mem::replace(&mut self.node_mut(parent).first_child, id);
        if next_sibling != NONE {
            self.node_mut(next_sibling).previous_sibling = id;
        }
        next_sibling
    }

    /// Takes a node out of its parent's list, and leaves the count of children.
    #[inline(always)]
    pub fn unlink(&mut self, id: Id) {
        let Node { parent, next_sibling, previous_sibling, .. } = *self.node(id);
        if previous_sibling != NONE {
            self.node_mut(previous_sibling).next_sibling = next_sibling;
        } else if parent != NONE {
            self.node_mut(parent).first_child = next_sibling;
        }
        if next_sibling != NONE {
            self.node_mut(next_sibling).previous_sibling = previous_sibling;
        }
    }

    /// Hides an unpinned block and all behind it, and cuts them off, so that their parent can be a tail.
    pub fn bury(&mut self, top: Id) {
        self.purge(top);
        if self.graveyard == NONE {
            self.graveyard = self.add_root(Key::default(), PURGED);
            self.hide(self.graveyard);
            self.node_mut(self.graveyard).pins = 1;
        }
        let (above, parent) = (self.node(top).parent, self.graveyard);
        self.unlink(top);
        let next_sibling = self.link(top, parent);
        *self.node_mut(top) = Node { parent, next_sibling, previous_sibling: NONE, ..*self.node(top) };
        self.node_mut(above).children -= 1;
        self.settle(above);
    }

    /// Adds nodes behind `parent`, each with its key, page and level. Gives the last, which is pinned once.
    #[inline(never)]
    pub fn add_chain(
        &mut self,
        mut parent: Id,
        class: ClassId,
        blocks: impl ExactSizeIterator<Item = (Key, u32, u8)>,
    ) -> Id {
        if blocks.len() == 0 {
            return parent;
        }
        if blocks.len() > self.free_nodes {
            self.add_free_nodes(blocks.len() - self.free_nodes);
        }
        self.free_nodes -= blocks.len();
        let (mut id, last_use) = (self.first_free, self.now);
        let first = (id, self.link(id, parent));
        for (key, page, level) in blocks {
            let (bucket, first_child) = (self.bucket(key), self.node(id).next_sibling);
            let next_in_bucket = std::mem::replace(&mut self.buckets[bucket], id);
            let links = Node { parent, first_child, next_in_bucket, children: 1, pins: 1, ..Node::default() };
            *self.node_mut(id) = Node { key, last_use, page, class, level, ..links };
            (parent, id) = (id, first_child);
        }
        self.first_free = id;
        self.node_mut(first.0).next_sibling = first.1;
        *self.node_mut(parent) = Node { first_child: NONE, children: 0, ..*self.node(parent) };
        parent
    }

    /// After this no match finds the node, which must not be hidden already.
    #[inline(always)]
    pub fn hide(&mut self, id: Id) {
        let (bucket, next) = (self.bucket(self.node(id).key), self.node(id).next_in_bucket);
        let first = self.buckets[bucket];
        if first == id {
            self.buckets[bucket] = next;
            return;
        }
        let before = self.bucket_from(first).find(|&other| self.node(other).next_in_bucket == id);
        self.node_mut(before.expect("a node that is not hidden is in its bucket")).next_in_bucket = next;
    }

    /// Frees a node that is hidden, unlinked and not listed.
    #[inline(always)]
    pub fn recycle(&mut self, id: Id) {
        self.node_mut(id).next_sibling = std::mem::replace(&mut self.first_free, id);
        self.free_nodes += 1;
        // It looks pinned, so that settling it does nothing.
        self.node_mut(id).pins = 1;
    }

    /// Lists a block that has become evictable, and frees a root that has become useless.
    pub fn settle(&mut self, id: Id) {
        let node = &self.nodes[id as usize];
        if node.is_evictable() {
            self.classes.list(id, node);
        } else if node.children == 0 && node.pins == 0 {
            if node.class != PURGED {
                self.hide(id);
            }
            self.recycle(id);
        }
    }
}
