//! Publishing, fetching and evicting resident pages, with the offload that goes with them.

use std::{sync::Arc, time::Duration};

use parking_lot::{Condvar, Mutex, RwLockReadGuard};
use rustc_hash::FxHashSet;

use super::{
    Address, Cache, Evict, EvictOutcome, Evicted, Lease, Load, Marks, Offload, Placed, ResidentStats,
    Sequence,
    resident::{Commit, Departed, Resident},
    transfer::save_blocks,
};
use crate::{
    Result,
    error::{ensure, error},
    event::Change,
    key::{Key, Selector, Tenant},
    memory::{EngineEvent, Pages, Pool, Writable},
    op::{Control, Lane},
    store::{Eviction, Label, Purgeable},
};

/// The first keys of the chains that are being fetched.
#[derive(Default)]
pub(super) struct Fetches {
    keys: Mutex<FxHashSet<Key>>,
    ended: Condvar,
}

struct Turn<'a>(&'a Fetches, Key);

impl Fetches {
    fn turn(&self, key: Key, control: &Control) -> Result<Turn<'_>> {
        let mut keys = self.keys.lock();
        while !keys.insert(key) {
            self.ended.wait_for(&mut keys, control.next_wait()?);
        }
        Ok(Turn(self, key))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.keys.lock().remove(&self.1);
        self.0.ended.notify_all();
    }
}

/// A lease's stored blocks, on their way to being resident.
pub struct Fetch {
    lease: Arc<Lease>,
    pages: Pages<Writable>,
    load: Load,
    marks: Marks,
}

impl Fetch {
    pub fn bytes(&self) -> u64 {
        self.pages.bytes()
    }
}

impl Cache {
    pub(super) fn resident(&self) -> Result<&Arc<Resident>> {
        self.resident.as_ref().ok_or_else(|| error!(Invalid, "the cache was opened without resident pages"))
    }

    fn pool(&self) -> Result<&Arc<Pool>> {
        self.resident()?.options.pool.as_ref().ok_or_else(|| error!(Invalid, "the cache has no pool"))
    }

    /// Keeps purges out from before blocks leave the tree's sight until the store has them.
    fn offloading(&self) -> Option<RwLockReadGuard<'_, ()>> {
        let resident = self.resident.as_ref().filter(|resident| resident.options.offload != Offload::None);
        resident.map(|resident| resident.offloading.read())
    }

    /// A failure costs only the stored copies, so the pages are handed back all the same.
    fn write_back(&self, departed: &[Departed], timeout: Option<Duration>) {
        let label = |block: &Departed| Label {
            priority: block.priority,
            ..self.label_of(block.tenant, block.key, block.parent, Address::default())
        };
        let save = || {
            let (store, blocks) = (self.store()?, departed.iter().map(|block| (label(block), block.page)));
            let (labels, pages): (Vec<_>, Vec<_>) =
                blocks.filter(|(label, _)| !store.is_being_purged(label.name.as_name())).unzip();
            let pages = self.pool()?.read(&pages)?;
            save_blocks(store, &labels, &pages, None, &store.control(timeout)).prefix.result
        };
        if !departed.is_empty() {
            save().unwrap_or_else(|error| tracing::warn!("evicted blocks were not written back: {error}"));
        }
    }

    /// The pool's hold keeps the pages from being evicted until they are copied.
    fn write_through(&self, sequence: &Sequence, first: usize, pages: &[u32], priority: i8) -> Result<()> {
        let (store, pages) = (self.store()?, self.pool()?.read(pages)?);
        let blocks = first..first + pages.numbers().len();
        let (labels, owner) = (self.labels(sequence, blocks, Address::default(), priority), store.clone());
        if labels.iter().any(|label| store.is_being_purged(label.name.as_name())) {
            return Ok(());
        }
        let submitted = store.submit(Lane::Write, store.control(None), pages.bytes(), move |control| {
            let result = save_blocks(&owner, &labels, &pages, None, control).prefix.result;
            result.inspect_err(|error| tracing::warn!("published blocks were not written through: {error}"))
        });
        submitted.map(drop)
    }

    /// Makes pages resident: `pages[i]` holds block `first_block + i`, and nothing may write to it any more.
    /// A duplicate's number is replaced by the resident page's. The sequence then holds all that was not
    /// refused. `timeout` bounds the write-back of what is displaced.
    pub fn publish_pages(
        &self,
        sequence: &Sequence,
        first_block: usize,
        pages: &mut [u32],
        marks: Marks,
        timeout: Option<Duration>,
    ) -> Result<Placed> {
        let resident = self.resident()?;
        self.check_blocks(sequence, first_block, pages.len())?;
        ensure!(marks.classes != 0, Invalid, "the class mask is empty");
        if pages.is_empty() {
            return Ok(Placed::default());
        }
        // A page that a load or a view is still writing holds no block yet.
        resident.options.pool.iter().try_for_each(|pool| pool.read(pages).map(drop))?;
        let (_offloading, mut progress) = (self.offloading(), sequence.progress.lock());
        let (placed, departed) =
            resident.publish((&sequence.content, &mut progress.hold), (first_block, pages), marks)?;
        self.write_back(&departed, timeout);
        if resident.options.offload == Offload::WriteThrough && placed.stored > 0 {
            let stored = &pages[placed.duplicates..][..placed.stored];
            self.write_through(sequence, first_block + placed.duplicates, stored, marks.priority)
                .unwrap_or_else(|error| tracing::warn!("published blocks were not written through: {error}"));
        }
        Ok(placed)
    }

    /// Frees pages, lowest rank first. `timeout` bounds the write-back.
    pub fn evict_pages(&self, request: &Evict, timeout: Option<Duration>) -> Result<Evicted> {
        let _offloading = self.offloading();
        let (evicted, departed) = self.resident()?.evict(request)?;
        self.write_back(&departed, timeout);
        Ok(evicted)
    }

    /// Removes a block: from the resident pages with all that follow it, and then from the store with its
    /// other shards. The counts are the resident pages' if it was resident. Of the request, only the maxima
    /// and `commit` count.
    pub fn evict(
        &self,
        (tenant, key): (Tenant, Key),
        address: Address,
        request: &Evict,
        control: &Control,
    ) -> Result<Evicted> {
        self.check_address(address)?;
        let mut evicted = match self.resident.as_ref().filter(|_| address.is_clean()) {
            Some(resident) => resident.evict_key(key, request)?,
            None => Evicted::default(),
        };
        let is_gone = matches!(evicted.outcome, EvictOutcome::Done | EvictOutcome::Missing);
        let Some(store) = self.store.as_ref().filter(|_| is_gone && request.commit != Commit::Never) else {
            return Ok(evicted);
        };
        let stored = store.evict(self.name(tenant, key, address).as_name(), control);
        if evicted.outcome == EvictOutcome::Done {
            // The pages must reach the engine whatever the store says.
            if let Err(error) = stored {
                tracing::warn!("an evicted block stays in the store: {error}");
            }
            return Ok(evicted);
        }
        (evicted.outcome, evicted.blocks, evicted.bytes) = match stored? {
            Eviction::Evicted { objects, bytes } => (EvictOutcome::Done, objects as usize, bytes),
            Eviction::Missing => (EvictOutcome::Missing, 0, 0),
            Eviction::Pinned => (EvictOutcome::Pinned, 0, 0),
        };
        Ok(evicted)
    }

    /// Hides resident blocks from every match, and says how many. The store is left as it is.
    pub fn purge(&self, selector: &Selector<'_>, control: &Control) -> Result<u64> {
        self.resident()?.purge(selector, control)
    }

    /// Refuses to load over resident blocks.
    pub(crate) fn check_loadable(&self, pages: &Pages<Writable>) -> Result<()> {
        let is_ours = |pool: &Arc<Pool>| Arc::ptr_eq(pool, pages.pool());
        let resident = self.resident.as_ref().filter(|resident| resident.options.pool.iter().any(is_ours));
        resident.map_or(Ok(()), |resident| resident.check_free(pages.numbers()))
    }

    /// Holds free pages of the cache's pool for the lease's leading parts. No page is written before `after`.
    pub fn prepare_fetch(
        &self,
        lease: Arc<Lease>,
        pages: &[u32],
        marks: Marks,
        after: Option<EngineEvent>,
    ) -> Result<Fetch> {
        self.options.check_unsharded("fetch")?;
        ensure!(marks.classes != 0, Invalid, "the class mask is empty");
        lease.resident()?.hold.check_is_of(self.resident()?)?;
        let pages = self.pool()?.write(pages)?;
        self.check_loadable(&pages)?;
        let mut load = Load::new(&lease, 0, &pages)?;
        load.after = after;
        Ok(Fetch { lease, pages, load, marks })
    }

    /// Loads and publishes the blocks, and adds them to the lease. Blocks that another fetch is loading are
    /// waited for, and come out as duplicates. A failure leaves the later pages refused.
    pub fn fetch(&self, fetch: Fetch, control: &Control) -> (Placed, Result<()>) {
        let mut placed = Placed::default();
        let result = self.run_fetch(fetch, &mut placed, control);
        (placed, result)
    }

    fn run_fetch(&self, fetch: Fetch, placed: &mut Placed, control: &Control) -> Result<()> {
        let Fetch { lease, mut pages, load, marks } = fetch;
        let (resident, part) = (self.resident()?, lease.resident()?);
        let (chain, first) = (&part.content.chain, part.hold.blocks);
        let end = first + pages.numbers().len();
        let mut fetched = control.retry(|wait| part.fetched.try_lock_for(wait))?;
        let held = match fetched.take() {
            Some(held) => fetched.insert(held),
            None => fetched.insert(part.hold.share()?),
        };
        let mut turn: Option<Turn<'_>> = None;
        while let Some(key) = resident.catch_up(chain, end, held)?
            && turn.as_ref().is_none_or(|turn| turn.1 != key)
        {
            drop(turn.take());
            turn = Some(self.fetches.turn(key, control)?);
        }
        let present = held.blocks.min(end) - first;
        let loaded = self.load_from(present, load, &mut pages, control);
        let mut numbers = pages.numbers()[..present + loaded.blocks].to_vec();
        drop(pages);
        let _offloading = self.offloading();
        let departed;
        (*placed, departed) =
            resident.publish((&part.content, &mut fetched), (first, &mut numbers), marks)?;
        drop(turn);
        self.write_back(&departed, control.check().ok());
        loaded.result
    }

    /// The changes since the last call, in order.
    pub fn take_events(&self) -> Result<Vec<Change>> {
        self.resident()?.take_events()
    }

    /// All zeros for a cache without resident pages.
    pub fn resident_stats(&self) -> Result<ResidentStats> {
        self.resident.as_ref().map_or(Ok(ResidentStats::default()), |resident| resident.stats())
    }
}
