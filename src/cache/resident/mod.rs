//! An engine's own pages: which of them hold which blocks, who has them pinned, and which go first.

mod classes;
mod evict;
mod hold;
mod journal;
mod plan;
mod publish;
mod tree;

use std::{fmt, sync::Arc};

pub use classes::Marks;
use classes::PURGED;
pub use evict::{Commit, Evict, EvictOutcome, Evicted};
pub(super) use hold::Hold;
use journal::Journal;
use parking_lot::{Mutex, RwLock};
pub(super) use plan::Departed;
pub use publish::Placed;
use smallvec::SmallVec;
use tree::Tree;

use crate::{
    Result,
    error::{ensure, error},
    event::Change,
    key::IdentityDigest,
    memory::Pool,
    policy::Policy,
};

const MAX_PAGES: u32 = 1 << 28;

pub type PageList = SmallVec<[u32; 64]>;

/// When resident blocks go to the store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Offload {
    /// Only when the engine saves them.
    #[default]
    None,
    /// Behind each publish.
    WriteThrough,
    /// Before an eviction hands their pages back.
    WriteBack,
}

#[derive(Clone)]
pub struct ResidentOptions {
    /// Page numbers lie below this.
    pub n_pages: u32,
    /// What a block is charged.
    pub page_bytes: u64,
    /// Needed to offload and to fetch. No page that one of its views or transfers holds is evicted.
    pub pool: Option<Arc<Pool>>,
    pub offload: Offload,
    /// A publish displaces other blocks to stay within this. The default is all the pages.
    pub max_bytes: Option<u64>,
    /// What leases may pin together. The default is half of `max_bytes`, or one lease of any size.
    pub max_leased_bytes: Option<u64>,
    pub policy: Policy,
    /// Keep events until they are taken.
    pub events: bool,
}

impl ResidentOptions {
    /// For an engine that shows kvloft no memory. A page counts as one byte.
    pub fn new(n_pages: u32) -> Self {
        Self {
            n_pages,
            page_bytes: 1,
            pool: None,
            offload: Offload::None,
            max_bytes: None,
            max_leased_bytes: None,
            policy: Policy::default(),
            events: false,
        }
    }

    pub fn of_pool(pool: Arc<Pool>) -> Self {
        Self { page_bytes: pool.page_bytes(), pool: Some(pool.clone()), ..Self::new(pool.n_pages()) }
    }
}

impl fmt::Debug for ResidentOptions {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} pages of {} bytes, {}", self.n_pages, self.page_bytes, self.policy)
    }
}

/// A block that several sequences or leases share counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ResidentStats {
    /// Of all the pages that are the cache's.
    pub bytes: u64,
    /// Of those, what sequences, leases and transfers hold.
    pub pinned_bytes: u64,
    pub leased_bytes: u64,
    /// Of those, what a purge took and no eviction has yet handed back.
    pub purged_bytes: u64,
}

pub(super) struct Resident {
    tree: Mutex<Tree>,
    pub options: ResidentOptions,
    identity: IdentityDigest,
    /// In blocks.
    capacity: usize,
    /// Offloads share it until the store knows of them, and a purge takes it, so that they cannot undo one.
    pub offloading: RwLock<()>,
}

impl Resident {
    pub fn new(options: ResidentOptions, identity: IdentityDigest) -> Result<Self> {
        let ResidentOptions { n_pages, page_bytes, max_bytes, .. } = options;
        ensure!(n_pages <= MAX_PAGES, Limit, "there are {n_pages} pages; the limit is {MAX_PAGES}");
        let bytes = page_bytes.checked_mul(n_pages.into()).filter(|&bytes| bytes > 0);
        let bytes =
            bytes.ok_or_else(|| error!(Invalid, "no pool has {n_pages} pages of {page_bytes} bytes"))?;
        let is_the_pools = |pool: &Arc<Pool>| (pool.n_pages(), pool.page_bytes()) == (n_pages, page_bytes);
        ensure!(options.pool.iter().all(is_the_pools), Invalid, "n_pages or page_bytes is not the pool's");
        let capacity = (max_bytes.unwrap_or(bytes).min(bytes) / page_bytes) as usize;
        ensure!(capacity > 0, Invalid, "the budget is less than one page of {page_bytes} bytes");
        let tree = Tree::new(n_pages, capacity, options.policy, options.events.then(Journal::new))?;
        Ok(Self { tree: Mutex::new(tree), options, identity, capacity, offloading: RwLock::default() })
    }

    #[inline]
    fn with<T>(&self, body: impl FnOnce(&mut Tree) -> Result<T>) -> Result<T> {
        let mut tree = self.tree.lock();
        ensure!(!tree.is_torn, Internal, "an earlier fault left the resident cache unusable");
        tree.is_torn = true;
        let result = body(&mut tree);
        tree.is_torn = false;
        result
    }

    fn bytes(&self, blocks: usize) -> u64 {
        blocks as u64 * self.options.page_bytes
    }

    /// Plans an eviction that passes over the pages which are being copied.
    fn plan(&self, tree: &mut Tree, choice: plan::Choice) -> usize {
        match &self.options.pool {
            Some(pool) => tree.plan(choice, pool.held()),
            None => tree.plan(choice, |_| false),
        }
    }

    /// Carries out a plan, and gives the blocks that must be written back.
    fn make_room(&self, tree: &mut Tree, freed: &mut PageList) -> Vec<Departed> {
        let departed = if self.options.offload == Offload::WriteBack { tree.departing() } else { Vec::new() };
        tree.carry_out(true, freed);
        departed
    }

    /// Refuses pages that are the cache's, which a load would overwrite.
    pub fn check_free(&self, pages: &[u32]) -> Result<()> {
        self.with(|tree| pages.iter().try_for_each(|&page| tree.owned.check_free(page)))
    }

    pub fn take_events(&self) -> Result<Vec<Change>> {
        let taken = self.with(|tree| Ok(tree.journal.as_mut().map(Journal::take)))?;
        taken.ok_or_else(|| error!(Invalid, "the cache was opened without events"))
    }

    pub fn stats(&self) -> Result<ResidentStats> {
        self.with(|tree| {
            Ok(ResidentStats {
                bytes: self.bytes(tree.blocks),
                pinned_bytes: self.bytes(tree.pinned),
                leased_bytes: self.bytes(tree.leased),
                purged_bytes: self.bytes(tree.classes.get(PURGED).blocks),
            })
        })
    }
}
