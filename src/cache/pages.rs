//! Publishing and evicting resident pages, with the offload that goes with them.

use std::{sync::Arc, time::Duration};

use super::{
    Address, Cache, Evict, EvictOutcome, Evicted, Marks, Offload, Placed, Sequence,
    observe::Offer,
    resident::{Commit, Departed, Publisher, Resident},
    transfer::save_blocks,
};
use crate::{
    Result,
    error::{ensure, error},
    event::Change,
    key::{Key, Selector, SpaceKind, Tenant, Variant},
    memory::{Pages, Pool, Writable},
    op::{Control, Lane},
    store::{Eviction, Label, Purgeable},
    sys::sync::{RwLockReadGuard, RwLockWriteGuard},
};

const NOT_WRITTEN_THROUGH: &str = "published blocks were not written through";

/// Keeps purges out from before blocks leave the tree's sight until the store has them.
#[expect(dead_code, reason = "the guards are only held")]
pub(super) enum Offloading<'a> {
    Unneeded,
    Shared(RwLockReadGuard<'a, ()>),
    /// What a hybrid cache evicts waits for any call to hand it back, so no other may run during a write-back.
    Alone(RwLockWriteGuard<'a, ()>),
}

impl Cache {
    pub(super) fn resident(&self) -> Result<&Arc<Resident>> {
        self.resident.as_ref().ok_or_else(|| error!(Invalid, "the cache was opened without resident pages"))
    }

    pub(super) fn pool(&self, space: usize) -> Result<&Arc<Pool>> {
        let missing = || error!(Invalid, "the cache has no pool for space {space}");
        self.resident()?.page_set(space)?.pool.as_ref().ok_or_else(missing)
    }

    pub(super) fn offloading(&self, timeout: Option<Duration>) -> Result<Offloading<'_>> {
        let (lock, offload) =
            self.resident().map(|resident| (&resident.offloading, resident.options.offload))?;
        match offload {
            Offload::None => Ok(Offloading::Unneeded),
            Offload::WriteBack if self.model.is_hybrid() => {
                self.control(timeout).retry(|wait| lock.try_write_for(wait)).map(Offloading::Alone)
            }
            _ => self.control(timeout).retry(|wait| lock.try_read_for(wait)).map(Offloading::Shared),
        }
    }

    /// A failure costs only the stored copies, so the pages are handed back all the same.
    pub(super) fn write_back(&self, departed: &[Departed], timeout: Option<Duration>) {
        if departed.is_empty() {
            return;
        }
        let control = self.control(timeout);
        let save = |space: usize| {
            let (store, spine, address) =
                (self.store()?, self.model.spine, Address { space: space as u32, shard: 0 });
            let label = |block: &Departed| Label {
                priority: block.priority,
                ..self.label_to_put(block.tenant, (block.key, block.origin), block.parent, address)
            };
            let blocks = departed.iter().filter(|block| block.space.or(spine) == Some(space));
            let blocks = blocks.map(|block| (label(block), block.page));
            let (labels, pages): (Vec<_>, Vec<_>) =
                blocks.filter(|(label, _)| !store.is_being_purged(label.name.as_name())).unzip();
            save_blocks(store, &labels, &self.pool(space)?.read(&pages)?, None, &control).prefix.result
        };
        let saved = self.model.stateful().try_for_each(|(space, _)| save(space));
        saved.unwrap_or_else(|error| {
            self.model.observer.offload_failed("evicted blocks were not written back", &error)
        });
    }

    /// The pool's hold keeps the pages from being evicted until they are copied.
    fn write_through(&self, space: usize, labels: Vec<Label>, pages: &[u32]) -> Result<()> {
        let (store, pages) = (self.store()?, self.pool(space)?.read(pages)?);
        if labels.iter().any(|label| store.is_being_purged(label.name.as_name())) {
            return Ok(());
        }
        let (owner, model) = (store.clone(), self.model.clone());
        let submitted = store.submit(Lane::Write, store.control(None), pages.bytes(), move |control| {
            let result = save_blocks(&owner, &labels, &pages, None, control).prefix.result;
            result.inspect_err(|error| model.observer.offload_failed(NOT_WRITTEN_THROUGH, error))
        });
        submitted.map(drop)
    }

    /// Makes pages of a space resident: `pages[i]` holds block `first_block + i`, or the checkpoint at its end,
    /// and nothing may write to it any more. A duplicate's number is replaced by the resident page's. The
    /// sequence then holds all that was not refused. `timeout` bounds the write-back of what is displaced.
    #[inline(always)]
    pub fn publish_pages(
        &self,
        sequence: &Sequence,
        (space, first_block): (u32, usize),
        pages: &mut [u32],
        marks: Marks,
        timeout: Option<Duration>,
    ) -> Result<Placed> {
        let (resident, index) = (self.resident()?, space as usize);
        let blocks = self.check_blocks(sequence, space, first_block, pages.len())?;
        ensure!(marks.classes != 0, Invalid, "the class mask is empty");
        if pages.is_empty() {
            return Ok(Placed::default());
        }
        // A page that a load or a view is still writing holds no block yet.
        resident.options.pages[index].pool.iter().try_for_each(|pool| pool.read(pages).map(drop))?;
        let (_offloading, mut progress) = (self.offloading(timeout)?, sequence.progress.lock());
        let progress = &mut *progress;
        progress.check_publish(&self.model, index, &blocks)?;
        let offer = Offer { space, held: progress.held_blocks(), blocks, marks };
        let mut who = Publisher::new(&sequence.content, &progress.provenance, &mut progress.hold);
        let placed = resident.publish(&mut who, index, (first_block, pages), marks);
        let Publisher { departed, released, .. } = who;
        self.write_back(&departed, timeout);
        released.into_iter().for_each(|(space, block)| progress.note_release(&self.model, space, block));
        let placed = placed?;
        self.model.observer.published(&sequence.content, progress, offer, &placed);
        let end = placed.duplicates + placed.stored;
        progress.note_publish(&self.model, index, first_block..first_block + end);
        progress.loading = None;
        if resident.options.offload == Offload::WriteThrough && placed.stored > 0 {
            let start = if self.model.spaces[index].kind == SpaceKind::Paged { placed.duplicates } else { 0 };
            let (blocks, address) = (first_block + start..first_block + end, Address { space, shard: 0 });
            let labels =
                self.labels((&sequence.content, &progress.provenance), blocks, address, marks.priority);
            self.write_through(index, labels, &pages[start..end])
                .unwrap_or_else(|error| self.model.observer.offload_failed(NOT_WRITTEN_THROUGH, &error));
        }
        Ok(placed)
    }

    /// Frees pages of one space, lowest rank first. `timeout` bounds the write-back.
    #[inline(always)]
    pub fn evict_pages(&self, request: &Evict, timeout: Option<Duration>) -> Result<Evicted> {
        let _offloading = self.offloading(timeout)?;
        let (evicted, departed) = self.resident()?.evict(request)?;
        self.write_back(&departed, timeout);
        Ok(evicted)
    }

    /// Removes all of a block's objects from the store.
    fn evict_stored(&self, (tenant, key): (Tenant, Key), control: &Control) -> Result<Evicted> {
        let (store, mut sum) = (self.store()?, Evicted::default());
        let shards =
            |(space, _)| (0..self.options.shards).map(move |shard| Address { space: space as u32, shard });
        for variant in [Variant::Clean, Variant::Tainted] {
            for address in self.model.stateful().flat_map(shards) {
                match store.evict(self.name(tenant, key, address, variant).as_name(), control)? {
                    Eviction::Evicted { objects, bytes } => {
                        (sum.outcome, sum.blocks, sum.bytes) =
                            (EvictOutcome::Done, sum.blocks + objects as usize, sum.bytes + bytes);
                    }
                    Eviction::Missing => {}
                    Eviction::Pinned => return Ok(Evicted { outcome: EvictOutcome::Pinned, ..sum }),
                }
            }
        }
        Ok(sum)
    }

    /// Removes a block with all its variants, spaces and shards: from the resident pages with all that follow
    /// it, and then from the store. The counts are the resident pages' if it was resident. Of the request, only
    /// the space, the maxima and `commit` count.
    pub fn evict(&self, block: (Tenant, Key), request: &Evict, control: &Control) -> Result<Evicted> {
        self.model.space(request.space)?;
        let evicted = match &self.resident {
            Some(resident) => {
                let _offloading = self.offloading(Some(control.check()?))?;
                resident.evict_key(block.1, request)?
            }
            None => Evicted::default(),
        };
        match evicted.outcome {
            _ if self.store.is_none() || request.commit == Commit::Never => Ok(evicted),
            EvictOutcome::Missing => self.evict_stored(block, control),
            EvictOutcome::Done => {
                // The pages must reach the engine whatever the store says.
                if let Err(error) = self.evict_stored(block, control) {
                    tracing::warn!("an evicted block stays in the store: {error}");
                }
                Ok(evicted)
            }
            EvictOutcome::Short | EvictOutcome::Pinned => Ok(evicted),
        }
    }

    /// Hides resident blocks from every match, and says how many. The store is left as it is.
    pub fn purge(&self, selector: &Selector<'_>, control: &Control) -> Result<u64> {
        self.resident()?.purge(selector, control)
    }

    /// Refuses to load over resident blocks.
    pub(crate) fn check_loadable(&self, pages: &Pages<Writable>) -> Result<()> {
        let Some(resident) = &self.resident else { return Ok(()) };
        let is_its = |space: &usize| self.pool(*space).is_ok_and(|pool| Arc::ptr_eq(pool, pages.pool()));
        let spaces = self.model.stateful().map(|(space, _)| space);
        spaces.filter(is_its).try_for_each(|space| resident.check_free(space, pages.numbers()))
    }

    /// The changes since the last call, in order.
    pub fn take_events(&self) -> Result<Vec<Change>> {
        self.resident()?.take_events()
    }
}
