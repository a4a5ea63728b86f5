//! Stands in for the engine of one recorded cache: it has the free pages, the sequences and the leases.

use std::{ops::Range, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;

use super::{
    Hits, Recorded, Setting, Size,
    pools::{Pages, pools, size_of, spine_of},
};
use crate::{
    ErrorKind, Result,
    cache::{
        Accept, Address, Cache, CacheOptions, Commit, Evict, Lease, Marks, PageSet, Placed, Query,
        ResidentOptions, Sequence, resident::Publisher,
    },
    error::ensure,
    key::{Identity, Key, Origin, Provenance, Scope, Selector, Space, SpaceKind, Tenant},
    op::Control,
    records::{
        Record,
        action::{Action, Demand},
        record::{CacheConfig, Id, Origins, Publish, Request},
    },
    store::{Hollow, Item, Store},
};

/// A recorded sequence or lease. A lease's sequence holds what was fetched for it.
struct Holder {
    lease: Option<Lease>,
    sequence: Sequence,
}

pub struct Engine<'a> {
    holders: FxHashMap<u32, Holder>,
    cache: Cache,
    config: &'a CacheConfig,
    control: Control,
    tiers: Vec<usize>,
    pages: Vec<Pages>,
    /// Of each block that was last published with another than the default.
    origins: FxHashMap<u64, Origin>,
    /// The recorded write-backs are those of other evictions, so the store gets each block as it is published.
    writes_through: bool,
}

fn provenance_of(origins: &Origins) -> Provenance {
    let mut provenance = Provenance::default();
    for &(start, steps) in &origins.steps {
        provenance.inherit(start as usize, &Origin { steps: bytemuck::cast(steps), is_tainted: false });
    }
    origins.tainted_from.into_iter().for_each(|first| provenance.taint(first as usize));
    provenance
}

fn tenant_of(number: u32) -> Tenant {
    Tenant(bytemuck::cast([number; 4]))
}

/// At another size a call may not fit what the cache has, and the engine would have done without it.
fn unless_refused<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::Mismatch | ErrorKind::Stale) => Ok(None),
        other => other.map(Some),
    }
}

impl<'a> Engine<'a> {
    pub fn new(
        recorded: &'a Recorded,
        setting: Setting,
        store: Option<Store>,
        tiers: Vec<usize>,
    ) -> Result<Self> {
        let config = &recorded.config;
        let size = match setting.size {
            Size::Blocks(blocks) => blocks,
            Size::Unlimited => u64::MAX,
            Size::Recorded | Size::Bytes(_) => size_of(config),
        };
        let (rooms, pages): (Vec<_>, Vec<_>) = pools(recorded, size).into_iter().unzip();
        let mut options = CacheOptions {
            block_tokens: config.block_tokens,
            spaces: Vec::from_iter(config.layout.iter().map(|space| Space {
                window_tokens: space.window_tokens,
                is_uncacheable: space.uncacheable,
                ..Space::of(space.kind)
            })),
            shards: config.shards,
            max_leased_bytes: Some(u64::MAX),
            ..CacheOptions::default()
        };
        let mut writes_through = false;
        if let Some(resident) = &config.resident {
            let was = resident.policy.parse()?;
            let policy = setting.policy.unwrap_or(was);
            writes_through = resident.writes_back && (size, policy) != (size_of(config), was);
            let sets = pages.iter().map(|pages| PageSet::new(pages.fresh.end, pages.page_bytes));
            options.resident = Some(ResidentOptions {
                max_bytes: spine_of(config).map(|spine| rooms[spine].saturating_mul(pages[spine].page_bytes)),
                max_variants: resident.max_variants,
                policy,
                ..ResidentOptions::of(sets.collect())
            });
        }
        let cache = Cache::open(store, Identity::default().add(b"model", b"replay")?, options)?;
        let (control, (holders, origins)) = (Control::new(Duration::MAX), Default::default());
        Ok(Self { holders, cache, config, control, tiers, pages, origins, writes_through })
    }

    pub fn play(&mut self, record: &Record, hollows: &mut [Hollow]) -> Result<Hits> {
        match record {
            Record::Request(request) => return self.acquire(request, hollows),
            Record::Publish(publish) if publish.resident => self.publish(publish, hollows)?,
            Record::Actions { actions, .. } => actions.iter().try_for_each(|action| self.act(action))?,
            _ => {}
        }
        Ok(Hits::default())
    }

    fn sequence(&self, tenant: u32) -> Result<Sequence> {
        let mut sequence = self.cache.sequence(&[], &Scope::default())?;
        Arc::make_mut(&mut sequence.content).tenant = tenant_of(tenant);
        Ok(sequence)
    }

    /// The holder is the caller's until it is put back.
    fn take_holder(&mut self, number: u32, tenant: u32) -> Result<Holder> {
        let known = self.holders.remove(&number);
        known.map_or_else(|| Ok(Holder { lease: None, sequence: self.sequence(tenant)? }), Ok)
    }

    fn acquire(&mut self, request: &Request, hollows: &mut [Hollow]) -> Result<Hits> {
        let (size, mut sequence) = (self.cache.block_tokens(), self.sequence(request.tenant)?);
        let (mut n_tokens, given) = (request.blocks.len() * size + 1, request.given(self.config) as usize);
        let mut accept = if request.best_effort { Accept::BestEffort } else { Accept::Clean };
        if let Some(exact) = &request.exact {
            (n_tokens, accept) =
                (exact.n_tokens as usize, Accept::Exact { step_tokens: exact.step_tokens as usize });
            let mut progress = sequence.progress.lock();
            progress.provenance = provenance_of(&exact.origins);
            progress.spaces[0].valid.end = exact.taken_tokens as usize;
        }
        let keys = bytemuck::cast_slice(&request.blocks);
        Arc::make_mut(&mut sequence.content).chain.set_key_tails(n_tokens, 0, keys)?;
        let max_tokens = Some(request.wanted as usize * size);
        let query = Query { shard: request.shard, known_tokens: given * size, max_tokens, accept };
        let (found, lease) = self.cache.acquire(&sequence, query, &self.control)?;
        self.tiers.iter().try_for_each(|&tier| hollows[tier].refill())?;
        if request.holder != 0 {
            let lacks_entry =
                request.known == request.matched && found.n_tokens / size < request.known as usize;
            if lacks_entry || found.resident_tokens / size < request.known as usize {
                unless_refused(lease.lend_to(&sequence))?;
                self.recompute(&sequence, request, hollows)?;
            }
            self.holders.insert(request.holder, Holder { lease: Some(lease), sequence });
        }
        let [all, resident] = [found.n_tokens, found.resident_tokens]
            .map(|tokens| (tokens / size).saturating_sub(given) as u64);
        Ok(Hits { all, resident })
    }

    /// Publishes what was resident live, since the recorded engine had no need to.
    fn recompute(&mut self, sequence: &Sequence, request: &Request, hollows: &mut [Hollow]) -> Result<()> {
        let (model, end) =
            (self.cache.model.clone(), sequence.content.chain.blocks().min(request.known as usize));
        let mut provenance = Provenance::default();
        for (block, key) in request.blocks.iter().enumerate().take(end).filter(|_| !self.origins.is_empty()) {
            let origin = self.origins.get(&key.0).copied().unwrap_or_default();
            let is_tainted = origin.is_tainted && request.best_effort;
            provenance.inherit(block * model.block_tokens, &Origin { is_tainted, ..origin });
        }
        let held = {
            let mut progress = sequence.progress.lock();
            progress.provenance = provenance;
            progress.held_blocks().min(end)
        };
        let others = model.stateful().map(|(space, _)| space).filter(|&space| Some(space) != model.spine);
        for space in model.spine.into_iter().chain(others.filter(|_| request.known == request.matched)) {
            let is_paged = model.spaces[space].kind == SpaceKind::Paged;
            let blocks = if is_paged { held..end } else { model.needed(space, end) };
            self.place(sequence, (space, blocks), Marks::default(), false, hollows)?;
        }
        Ok(())
    }

    fn publish(&mut self, publish: &Publish, hollows: &mut [Hollow]) -> Result<()> {
        let (space, size) = (publish.space as usize, self.cache.block_tokens());
        let (start, keys) = (publish.start as usize, bytemuck::cast_slice::<Id, u64>(&publish.blocks));
        let blocks = publish.first as usize..start + keys.len();
        let is_sound =
            start <= blocks.start && blocks.start < blocks.end && blocks.end <= publish.length as usize;
        ensure!(is_sound, Invalid, "a recorded publish lists other blocks than it names");
        self.cache.resident()?.page_set(space)?;

        let mut holder = self.take_holder(publish.holder, publish.tenant)?;
        let Sequence { content, progress: shared } = &mut holder.sequence;
        let (chain, mut progress) = (&mut Arc::make_mut(content).chain, shared.lock());
        // It began before the recording did.
        if start > chain.blocks() || (start > 0 && chain.key(start - 1) == Key::default()) {
            return Ok(());
        }
        // Here it may hold more than it did live, and so blocks that it has since replaced.
        let mut known = (start..chain.blocks()).zip(keys);
        let fork = known.find(|&(block, &key)| chain.key(block).tail() != key).map(|(block, _)| block);
        progress.keep_blocks(fork.unwrap_or(publish.length as usize))?;
        chain.set_key_tails(publish.length as usize * size, start, keys)?;
        progress.provenance = publish.origins.as_deref().map(provenance_of).unwrap_or_default();
        if publish.origins.is_some() {
            // What it had beyond these blocks kept it from being plain.
            progress.provenance.taint(usize::MAX);
            let origins = (start + 1..).map(|blocks| progress.provenance.origin(blocks * size));
            self.origins.extend(keys.iter().copied().zip(origins));
        }
        if let Some(lease) = holder.lease.as_ref().filter(|_| progress.hold.is_none()) {
            progress.hold = Some(lease.resident()?.hold.share()?);
        }
        let lags = progress.held_blocks() < start && self.cache.model.spine == Some(space);
        let blocks = if lags { progress.held_blocks() } else { blocks.start }..blocks.end;
        drop(progress);
        let marks = Marks { classes: publish.classes, priority: publish.priority };
        self.place(&holder.sequence, (space, blocks), marks, publish.fetched, hollows)?;
        self.holders.insert(publish.holder, holder);
        Ok(())
    }

    /// Publishes free pages, as many as the pool can give.
    fn place(
        &mut self,
        sequence: &Sequence,
        (space, blocks): (usize, Range<usize>),
        marks: Marks,
        is_fetch: bool,
        hollows: &mut [Hollow],
    ) -> Result<()> {
        if let short @ 1.. = blocks.len().saturating_sub(self.pages[space].free()) {
            let bytes = (short as u64).saturating_mul(self.pages[space].page_bytes);
            self.evict(None, &Evict { space: space as u32, ..Evict::bytes(bytes) })?;
        }
        let (mut pages, first) = (self.pages[space].take(blocks.len()), blocks.start);
        let placed = match is_fetch && !pages.is_empty() {
            true => self.fetch(sequence, space, (first, &mut pages), marks),
            false => self.cache.publish_pages(sequence, (space as u32, first), &mut pages, marks, None),
        }?;
        let accepted = placed.duplicates + placed.stored;
        self.pages[space].returned.extend(placed.freed.iter().chain(&pages[accepted..]));
        if self.writes_through {
            let (progress, address) = (sequence.progress.lock(), Address { space: space as u32, shard: 0 });
            let state = (&*sequence.content, &progress.provenance);
            for label in self.cache.labels(state, first..first + accepted, address, marks.priority) {
                let item = Item { size: self.pages[space].page_bytes, ..label.item() };
                self.tiers.iter().try_for_each(|&tier| hollows[tier].put(&item))?;
            }
        }
        Ok(())
    }

    /// What a fetch does to the tree, before and after its load.
    fn fetch(
        &self,
        sequence: &Sequence,
        space: usize,
        (first, pages): (usize, &mut [u32]),
        marks: Marks,
    ) -> Result<Placed> {
        let (resident, content) = (self.cache.resident()?, &*sequence.content);
        let progress = &mut *sequence.progress.lock();
        if let Some(held) = &mut progress.hold {
            resident.catch_up((content, &progress.provenance, held), space, first..first + pages.len())?;
        }
        let mut who = Publisher::new(content, &progress.provenance, &mut progress.hold);
        resident.publish(&mut who, space, (first, pages), marks)
    }

    fn evict(&mut self, key: Option<Id>, request: &Evict) -> Result<()> {
        let evicted = match key {
            Some(key) => self.cache.resident()?.evict_key(Key(bytemuck::cast([key; 2])), request),
            None => self.cache.evict_pages(request, None),
        }?;
        self.pages[request.space as usize].returned.extend(evicted.pages);
        Ok(())
    }

    /// An engine that evicts for itself ends with as many pages free as it did.
    fn demand(&mut self, demand: &Demand) -> Result<()> {
        let &Demand { space, key, classes, protected_bytes, .. } = demand;
        self.cache.resident()?.page_set(space as usize)?;
        let pages = &self.pages[space as usize];
        let excess =
            if key.is_some() { 0 } else { pages.in_cache() as i128 - i128::from(demand.pages) - pages.gain };
        let plus = |number: u64, pages: i128, each: u64| {
            pages.saturating_mul(each.into()).saturating_add(number.into()).clamp(0, u64::MAX.into()) as u64
        };
        let request = Evict {
            space,
            target_bytes: plus(demand.target_bytes, excess, pages.page_bytes),
            max_bytes: plus(demand.max_bytes, excess.max(0), pages.page_bytes),
            max_pages: plus(demand.max_pages.into(), excess.max(0), 1) as usize,
            classes,
            protected_bytes,
            commit: if demand.if_met { Commit::IfMet } else { Commit::Always },
        };
        self.evict(key, &request)
    }

    fn lend(&mut self, from: u32, to: u32) -> Result<()> {
        let mut taker = self.take_holder(to, 0)?;
        if let Some(Holder { lease, sequence }) = self.holders.get(&from) {
            // Its own keys matter only as far as it holds their blocks.
            if taker.sequence.progress.lock().held_blocks() <= sequence.content.chain.blocks() {
                taker.sequence.content = sequence.content.clone();
            }
            let lent = lease.as_ref().map_or(Ok(()), |lease| lease.lend_to(&taker.sequence));
            let (own, mut taken) = (sequence.progress.lock(), taker.sequence.progress.lock());
            let lent = lent.and_then(|()| own.hold.iter().try_for_each(|hold| hold.lend_to(&mut taken.hold)));
            unless_refused(lent)?;
        }
        self.holders.insert(to, taker);
        Ok(())
    }

    fn act(&mut self, action: &Action) -> Result<()> {
        match *action {
            Action::Lend { holder, to } => self.lend(holder, to)?,
            Action::Fork { holder, to } => {
                let fork = self.holders.get(&holder).map(|holder| holder.sequence.fork()).transpose()?;
                self.holders.extend(fork.map(|sequence| (to, Holder { lease: None, sequence })));
            }
            Action::Trim { holder, blocks } => {
                let mut holder = self.holders.get(&holder).into_iter();
                holder.try_for_each(|holder| holder.sequence.progress.lock().keep_blocks(blocks as usize))?;
            }
            Action::Release { holder } => drop(self.holders.remove(&holder)),
            Action::Demand(ref demand) => self.demand(demand)?,
            Action::PurgeTenant { tenant } => {
                let selector = Selector { tenant: Some(tenant_of(tenant)), ..Selector::default() };
                self.cache.purge(&selector, &self.control)?;
            }
            _ => {}
        }
        Ok(())
    }
}
