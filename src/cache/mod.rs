//! The prefix cache: which leading blocks of a sequence can be resumed, and from which bytes.

mod blobs;
mod budget;
mod export;
mod fetch;
mod lease;
mod leases;
mod model;
mod observe;
mod pages;
mod progress;
mod query;
pub mod replay;
mod resident;
mod search;
mod sequence;
mod survey;
mod tag;
mod transfer;
mod transit;

use std::{ops::Range, sync::Arc, time::Duration};

pub(crate) use blobs::put;
pub use blobs::{Contents, Publish, Published, Subject};
use budget::{Budget, PartId};
pub use export::{Envelope, Export, Import, Portion, Sizing};
pub use fetch::Fetch;
pub use lease::{Lease, Parts};
pub use leases::{LeaseStats, Leases};
use model::Model;
pub use progress::{Demoted, SpaceStatus, Step};
pub use query::{Accept, Match, Query, Stop};
use resident::Resident;
pub use resident::{
    Commit, Evict, EvictOutcome, Evicted, Marks, NO_PAGE, Offload, PageSet, Placed, ResidentOptions,
    ResidentStats,
};
use sequence::Content;
pub use sequence::Sequence;
pub use transfer::{Load, Save, Saved};
pub use transit::{Motion, Stamp, Transit};

pub use crate::policy::Policy;
use crate::{
    Result,
    error::{ensure, error},
    key::{
        BlockName, Identity, IdentityDigest, Key, NameBuf, Origin, Provenance, Scope, Space, SpaceKind,
        Tenant, Variant, routing::check_block_tokens,
    },
    memory::Copier,
    op::{Control, Limits, Queue, Turns},
    store::{Label, Metadata, Store, StoreOptions},
};

/// Where a store has no directory, leases hold their parts in private memory: by default, half of this.
const PULLED_BYTES: u64 = 8 << 30;
const MAX_SHARDS: u32 = 256;

#[derive(Clone, Debug)]
pub struct CacheOptions {
    pub block_tokens: u32,
    pub spaces: Vec<Space>,
    /// How many parts a tensor-parallel engine stores each block in.
    pub shards: u32,
    /// How long an unused lease lasts.
    pub lease_ttl: Duration,
    /// What leases may pin together. The default is half of the resident pages, or else of the store's first
    /// directory, or one lease of any size.
    pub max_leased_bytes: Option<u64>,
    /// With these, the cache also keeps track of the engine's own pages.
    pub resident: Option<ResidentOptions>,
}

impl CacheOptions {
    /// One process cannot move the other ranks' shards.
    fn check_unsharded(&self, what: &str) -> Result<()> {
        ensure!(
            self.shards == 1,
            Unsupported,
            "a cache with shards cannot {what}; each rank saves and loads its own"
        );
        Ok(())
    }

    fn check_resident(&self, has_store: bool) -> Result<()> {
        let Some(resident) = &self.resident else {
            ensure!(has_store, Invalid, "the cache has neither a store nor resident pages");
            return Ok(());
        };
        if resident.offload != Offload::None {
            let mut sets = self.spaces.iter().zip(&resident.pages);
            let has_pools = sets.all(|(space, set)| space.kind == SpaceKind::Encoder || set.pool.is_some());
            ensure!(has_store && has_pools, Invalid, "offload needs a store and a pool for each space");
            self.check_unsharded("offload")?;
        }
        Ok(())
    }
}

impl Default for CacheOptions {
    fn default() -> Self {
        let (spaces, lease_ttl) = (vec![Space::default()], Duration::from_secs(30));
        Self { block_tokens: 256, spaces, shards: 1, lease_ttl, max_leased_bytes: None, resident: None }
    }
}

/// Which of a block's objects is meant.
#[derive(Clone, Copy, Debug, Default)]
pub struct Address {
    pub space: u32,
    pub shard: u32,
}

/// Any thread may use a cache.
pub struct Cache {
    leases: Leases,
    store: Option<Store>,
    resident: Option<Arc<Resident>>,
    model: Arc<Model>,
    options: CacheOptions,
    budget: Arc<Budget>,
    /// The first parts of the runs that are being loaded.
    loads: Arc<Turns<PartId>>,
    /// Runs submitted work where there is no store to do so.
    queue: Queue,
    untimed: Control,
    /// Shares out copies where there is no store to do so.
    copier: Copier,
}

impl Cache {
    pub fn open(store: impl Into<Option<Store>>, identity: &Identity, options: CacheOptions) -> Result<Self> {
        let (store, &CacheOptions { block_tokens, shards, ref spaces, .. }) = (store.into(), &options);
        check_block_tokens(block_tokens as usize)?;
        ensure!(
            (1..=MAX_SHARDS).contains(&shards),
            Limit,
            "there are {shards} shards; there must be 1 to {MAX_SHARDS}"
        );
        let model = Arc::new(Model::new(identity, block_tokens, shards, spaces)?);
        options.check_resident(store.is_some())?;
        let resident = options.resident.clone().map(|options| Resident::new(options, model.clone()));
        let resident = resident.transpose()?.map(Arc::new);
        if let (Some(store), Some(resident)) = (&store, &resident) {
            store.purge_too(Arc::<Resident>::downgrade(resident));
        }
        let (leases, queue) = (Leases::new(options.lease_ttl), Queue::new(Limits::default()));
        let room = resident.as_ref().map(|resident| resident.leasable_bytes);
        let room = room.or_else(|| store.as_ref()?.first_capacity()).unwrap_or(PULLED_BYTES);
        let budget = Budget::new(options.max_leased_bytes, room);
        let copier = Copier::new(if store.is_some() { 1 } else { StoreOptions::default().copy_threads });
        let cache = Self {
            leases,
            store,
            resident,
            model,
            options,
            budget,
            loads: Turns::new(),
            untimed: Control::new(Duration::MAX),
            queue,
            copier,
        };
        cache.describe(identity);
        Ok(cache)
    }

    pub fn leases(&self) -> &Leases {
        &self.leases
    }

    pub fn store(&self) -> Result<&Store> {
        self.store.as_ref().ok_or_else(|| error!(Invalid, "the cache was opened without a store"))
    }

    pub(crate) fn queue(&self) -> &Queue {
        self.store.as_ref().map_or(&self.queue, Store::queue)
    }

    /// Starts a call's clock. `None` is the store's timeout, or its default.
    pub fn control(&self, timeout: Option<Duration>) -> Control {
        let own = || Control::new(timeout.unwrap_or(StoreOptions::TIMEOUT));
        self.store.as_ref().map_or_else(own, |store| store.control(timeout))
    }

    /// With no store a search waits for nothing, so it need not read the clock.
    pub(crate) fn untimed(&self) -> Option<&Control> {
        self.store.is_none().then_some(&self.untimed)
    }

    pub fn identity(&self) -> IdentityDigest {
        (&self.model.identity).into()
    }

    fn block_tokens(&self) -> usize {
        self.options.block_tokens as usize
    }

    fn kind(&self, address: Address) -> SpaceKind {
        self.options.spaces[address.space as usize].kind
    }

    pub fn sequence(&self, tokens: &[u32], scope: &Scope<'_>) -> Result<Sequence> {
        Sequence::new(self.model.clone(), tokens, scope)
    }

    /// A sequence with a block for each id of a trace, and one more token, so that all of them can match.
    pub fn sequence_of_ids(&self, ids: &[u64]) -> Result<Sequence> {
        ensure!(self.block_tokens() == 2, Invalid, "ids need a cache with blocks of 2 tokens");
        self.sequence(&[bytemuck::cast_slice(ids), &[0][..]].concat(), &Scope::default())
    }

    pub(crate) fn check_sequence(&self, sequence: &Sequence) -> Result<()> {
        ensure!(
            sequence.content.model.identity == self.model.identity,
            Invalid,
            "the sequence was made by a cache with another identity"
        );
        Ok(())
    }

    /// Refuses blocks that no match could use, or that are not whole.
    fn check_blocks(
        &self,
        sequence: &Sequence,
        space: u32,
        first: usize,
        count: usize,
    ) -> Result<Range<usize>> {
        self.check_sequence(sequence)?;
        let kind = self.model.space(space)?.kind;
        ensure!(
            kind != SpaceKind::Encoder,
            Invalid,
            "space {space} holds encoder outputs, which have no blocks"
        );
        ensure!(
            self.model.is_cacheable(),
            Unsupported,
            "the model has a space that cannot be cached by prefix"
        );
        let last = count.checked_sub(1).map(|last| first.saturating_add(last));
        last.map_or(Ok(0..0), |last| sequence.content.chain.check_block(last).map(|()| first..last + 1))
    }

    pub(crate) fn check_address(&self, Address { space, shard }: Address) -> Result<()> {
        let shards = self.options.shards;
        ensure!(shard < shards, Invalid, "shard is {shard}, and the cache has {shards}");
        self.model.space(space).map(drop)
    }

    fn name(&self, tenant: Tenant, key: Key, address: Address, variant: Variant) -> NameBuf {
        let Address { space, shard } = address;
        BlockName { tenant, identity: self.identity(), key }.object(space, shard, self.kind(address), variant)
    }

    /// A block's name, and its place among the others. A block's pages are evicted together, in every shard and
    /// space. So are its checkpoints, which can go alone, and must go first.
    fn label_of(
        &self,
        tenant: Tenant,
        (key, variant): (Key, Variant),
        parent: Option<(Key, Variant)>,
        address: Address,
    ) -> Label {
        let is_paged = self.kind(address).is_paged();
        let mut spaces =
            self.model.stateful().map(|(space, declared)| (space as u32, declared.kind.is_paged()));
        let is_alone =
            self.options.shards == 1 && spaces.clone().filter(|space| space.1 == is_paged).count() == 1;
        let parent = match is_paged {
            true => parent.map(|(parent, variant)| (parent, address, variant)),
            false => {
                spaces.find(|space| space.1).map(|(space, _)| (key, Address { space, ..address }, variant))
            }
        };
        let block = BlockName { tenant, identity: self.identity(), key };
        Label {
            parent: parent.map(|(key, address, variant)| self.name(tenant, key, address, variant)),
            group: (!is_alone).then(|| block.group(self.kind(address), variant)),
            ..Label::named(self.name(tenant, key, address, variant))
        }
    }

    /// An object's name says whether it is tainted, and its metadata by which steps it was computed.
    fn label_to_put(
        &self,
        tenant: Tenant,
        block: (Key, Origin),
        parent: Option<(Key, Origin)>,
        address: Address,
    ) -> Label {
        let named = |(key, origin): (Key, Origin)| (key, origin.variant());
        let metadata = Metadata::new(block.1.metadata()).unwrap_or_default();
        Label { metadata, ..self.label_of(tenant, named(block), parent.map(named), address) }
    }

    /// The blocks must be whole ones.
    fn labels(
        &self,
        (content, provenance): (&Content, &Provenance),
        blocks: Range<usize>,
        address: Address,
        priority: i8,
    ) -> Vec<Label> {
        let digests = content.chain.digests(if blocks.is_empty() { 0 } else { blocks.end });
        let at =
            |block: usize| (Key::from(&digests[block]), provenance.origin((block + 1) * self.block_tokens()));
        let label = |block: usize| {
            self.label_to_put(content.tenant, at(block), block.checked_sub(1).map(at), address)
        };
        blocks.map(|block| Label { priority, ..label(block) }).collect()
    }

    /// What the cache holds now. Leased bytes include the stored parts of leases.
    pub fn usage(&self) -> Result<ResidentStats> {
        let resident =
            self.resident.as_ref().map_or(Ok(ResidentStats::default()), |resident| resident.stats())?;
        Ok(ResidentStats { leased_bytes: resident.leased_bytes + self.budget.stored_bytes(), ..resident })
    }
}
