//! An engine's own pages: which of them hold which blocks, who has them pinned, and which go first.

mod adopt;
mod classes;
mod condemn;
mod evict;
mod hold;
mod journal;
mod lookup;
mod observe;
mod options;
mod owned;
mod pins;
mod plan;
mod publish;
mod slots;
mod tree;
mod variants;

use std::sync::Arc;

pub(super) use adopt::Adopted;
pub use classes::Marks;
use classes::PURGED;
pub use evict::{Commit, Evict, EvictOutcome, Evicted};
pub(super) use hold::Hold;
use journal::Journal;
pub(super) use lookup::{Leased, Lengths};
pub use options::{Offload, PageSet, ResidentOptions};
use owned::Owned;
pub(super) use plan::Departed;
pub use publish::Placed;
pub(super) use publish::Publisher;
use slots::Slots;
use tree::Tree;

use super::Model;
use crate::{
    Result,
    error::{ensure, error},
    event::Change,
    key::SpaceKind,
    sys::sync::{Mutex, RwLock},
};

/// In a list of pages, a block that has none.
pub const NO_PAGE: u32 = u32::MAX;
const MAX_VARIANTS: u32 = 16;
/// Each entry counts itself on every page of its window.
const MAX_WINDOW_BLOCKS: usize = 1 << 13;
/// A model with no paged space still needs a node for each block that leads to a checkpoint.
const BARE_BLOCKS_PER_PAGE: usize = 1024;
const BARE_BLOCKS: std::ops::RangeInclusive<usize> = 1 << 16..=1 << 22;

/// Over all spaces. A page that several sequences or leases share counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ResidentStats {
    /// Of all the pages that are the cache's.
    pub bytes: u64,
    /// Of those, what sequences, leases and transfers hold.
    pub pinned_bytes: u64,
    pub leased_bytes: u64,
    /// Of those, what holds nothing that a match finds, and no eviction has yet handed back.
    pub purged_bytes: u64,
}

pub(super) struct Resident {
    tree: Mutex<Tree>,
    pub options: ResidentOptions,
    model: Arc<Model>,
    /// In blocks.
    pub capacity: usize,
    /// The most that the spaces which leases pin can hold.
    pub leasable_bytes: u64,
    /// Offloads share it until the store knows of them, and a purge takes it, so that they cannot undo one.
    pub offloading: RwLock<()>,
}

impl Resident {
    pub fn new(options: ResidentOptions, model: Arc<Model>) -> Result<Self> {
        let (sets, spaces) = (options.pages.len(), model.spaces.len());
        ensure!(sets == spaces, Invalid, "there are pages for {sets} spaces, and the model has {spaces}");
        let variants = options.max_variants;
        ensure!(
            (1..=MAX_VARIANTS).contains(&variants),
            Limit,
            "max_variants is {variants}; it must be 1 to {MAX_VARIANTS}"
        );
        let spine = model.spine;
        let (mut slots, mut leasable_bytes) = (Vec::new(), 0);
        for (index, space) in model.stateful().filter(|&(index, _)| Some(index) != spine) {
            let bytes =
                options.pages[index].check().map_err(|error| error.within(format!("space {index}")))?;
            let window = (space.window_tokens as usize).saturating_sub(1).div_ceil(model.block_tokens);
            ensure!(
                window <= MAX_WINDOW_BLOCKS,
                Limit,
                "the window of space {index} has {window} blocks; the limit is {MAX_WINDOW_BLOCKS}"
            );
            let span = if space.kind == SpaceKind::Window { window } else { 1 };
            slots.push(Slots::new(index, space.kind, span, Owned::new(options.pages[index].n_pages)?));
            leasable_bytes += if space.kind == SpaceKind::Paged { 0 } else { bytes };
        }
        let (n_pages, capacity) = match spine.map(|space| &options.pages[space]) {
            Some(set @ &PageSet { n_pages, page_bytes, .. }) => {
                let capacity = options.max_bytes.unwrap_or(u64::MAX).min(set.check()?) / page_bytes;
                ensure!(capacity > 0, Invalid, "the budget is less than one page of {page_bytes} bytes");
                leasable_bytes += capacity * page_bytes;
                (n_pages, capacity as usize)
            }
            None => {
                ensure!(options.max_bytes.is_none(), Invalid, "max_bytes needs a paged space");
                let pages = slots.iter().map(|slots| options.pages[slots.space].n_pages).fold(0, u32::max);
                (0, (pages as usize * BARE_BLOCKS_PER_PAGE).clamp(*BARE_BLOCKS.start(), *BARE_BLOCKS.end()))
            }
        };
        let mut tree = Tree::new(Owned::new(n_pages)?, capacity, options.policy, model.block_tokens)?;
        (tree.slots, tree.journal) = (slots, options.events.then(Journal::new));
        let (tree, offloading) = (Mutex::new(tree), RwLock::default());
        Ok(Self { tree, options, model, capacity, leasable_bytes, offloading })
    }

    #[inline(always)]
    fn with<T>(&self, body: impl FnOnce(&mut Tree) -> Result<T>) -> Result<T> {
        let mut tree = self.tree.lock();
        ensure!(!tree.is_torn, Internal, "an earlier fault left the resident cache unusable");
        tree.is_torn = true;
        let result = body(&mut tree);
        tree.is_torn = false;
        result
    }

    /// Which of the tree's slots a space has, or `None` for the blocks' own pages.
    fn slots_of(&self, space: usize) -> Result<Option<usize>> {
        if Some(space) == self.model.spine {
            return Ok(None);
        }
        self.model.space(space as u32)?;
        let mut others = self.model.stateful().filter(|&(index, _)| Some(index) != self.model.spine);
        let missing = || error!(Invalid, "space {space} holds encoder outputs, which are not resident");
        others.position(|(index, _)| index == space).map(Some).ok_or_else(missing)
    }

    pub fn page_set(&self, space: usize) -> Result<&PageSet> {
        self.slots_of(space).map(|_| &self.options.pages[space])
    }

    fn block_bytes(&self, blocks: usize) -> u64 {
        self.model.spine.map_or(0, |space| blocks as u64 * self.options.pages[space].page_bytes)
    }

    fn slot_bytes(&self, tree: &Tree, pages: impl Fn(&Slots) -> usize) -> u64 {
        tree.slots.iter().map(|slots| pages(slots) as u64 * self.options.pages[slots.space].page_bytes).sum()
    }

    fn leased_bytes_in(&self, tree: &Tree) -> u64 {
        self.block_bytes(tree.leased) + self.slot_bytes(tree, |slots| slots.leased)
    }

    /// Says whether a page of a space is being copied.
    fn busy(&self, space: Option<usize>) -> impl Fn(u32) -> bool {
        let is_busy = space.map(|space| self.options.pages[space].busy());
        move |page| is_busy.as_ref().is_some_and(|is_busy| is_busy(page))
    }

    /// Refuses pages that are the cache's, which a load would overwrite.
    pub fn check_free(&self, space: usize, pages: &[u32]) -> Result<()> {
        let index = self.slots_of(space)?;
        self.with(|tree| pages.iter().try_for_each(|&page| tree.owned_in(index).check_free(page)))
    }

    pub fn take_events(&self) -> Result<Vec<Change>> {
        let taken = self.with(|tree| Ok(tree.journal.as_mut().map(Journal::take)))?;
        taken.ok_or_else(|| error!(Invalid, "the cache was opened without events"))
    }

    pub fn stats(&self) -> Result<ResidentStats> {
        self.with(|tree| {
            let purged = tree.classes.get(PURGED).blocks;
            let sum =
                |blocks, pages: fn(&Slots) -> usize| self.block_bytes(blocks) + self.slot_bytes(tree, pages);
            let loose = sum(tree.owned.loose.len(), |slots| slots.owned.loose.len());
            let adopted = sum(tree.owned.adopted, |slots| slots.owned.adopted);
            Ok(ResidentStats {
                bytes: sum(tree.blocks, |slots| slots.filled) + loose + adopted,
                pinned_bytes: sum(tree.pinned, |slots| slots.pinned) + adopted,
                leased_bytes: self.leased_bytes_in(tree),
                purged_bytes: self.block_bytes(purged) + loose,
            })
        })
    }
}
