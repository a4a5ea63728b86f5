//! The prefix cache: which leading blocks of a sequence can be resumed, and from which bytes.

mod lease;
mod leases;
mod model;
mod pages;
mod progress;
mod resident;
mod search;
mod sequence;
mod transfer;
mod transit;

use std::{ops::Range, sync::Arc, time::Duration};

pub use lease::Lease;
pub use leases::{LeaseStats, Leases};
use model::Model;
pub use pages::Fetch;
use pages::Fetches;
pub use progress::{Demoted, SpaceStatus, Step};
use resident::Resident;
pub use resident::{
    Commit, Evict, EvictOutcome, Evicted, Marks, Offload, PageList, Placed, ResidentOptions, ResidentStats,
};
pub use search::{Match, Query, Stop};
pub use sequence::Sequence;
pub use transfer::{Load, Save, Saved};
pub use transit::{Motion, Stamp, Transit};

pub use crate::policy::Policy;
use crate::{
    Result,
    error::{ensure, error},
    key::{BlockName, Identity, IdentityDigest, Key, NameBuf, Scope, Space, SpaceKind, Tenant, Variant},
    memory::Segments,
    op::{Control, Limits, Queue},
    store::{Batch, Label, Metadata, Outcome, Reservation, Store, StoreOptions},
};

const MAX_BLOCK_TOKENS: u32 = 1 << 20;
const MAX_SHARDS: u32 = 256;

#[derive(Clone, Debug)]
pub struct CacheOptions {
    pub block_tokens: u32,
    pub spaces: Vec<Space>,
    /// How many parts a tensor-parallel engine stores each block in.
    pub shards: u32,
    /// How long an unused lease lasts.
    pub lease_ttl: Duration,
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
        let is_chain = self.spaces.iter().all(|space| space.kind == SpaceKind::Paged);
        ensure!(is_chain, Unsupported, "only a space of blocks can have resident pages");
        if resident.offload != Offload::None {
            ensure!(has_store && resident.pool.is_some(), Invalid, "offload needs a store and a pool");
            self.check_unsharded("offload")?;
        }
        Ok(())
    }

    pub(crate) fn check_space_count(count: usize) -> Result<()> {
        ensure!(count == 1, Unsupported, "the model has {count} spaces, and this version takes one");
        Ok(())
    }
}

impl Default for CacheOptions {
    fn default() -> Self {
        let (spaces, lease_ttl) = (vec![Space::default()], Duration::from_secs(30));
        Self { block_tokens: 256, spaces, shards: 1, lease_ttl, resident: None }
    }
}

/// Which of a block's objects is meant.
#[derive(Clone, Copy, Debug, Default)]
pub struct Address {
    pub space: u32,
    pub shard: u32,
    pub variant: Variant,
}

impl Address {
    fn is_clean(self) -> bool {
        self.variant == Variant::Clean
    }
}

/// What to publish for a block.
pub struct Publish<'a> {
    /// Blocks count from 0. A checkpoint lies at the end of its block.
    pub block: usize,
    pub address: Address,
    pub priority: i8,
    pub contents: Contents<'a>,
}

pub enum Contents<'a> {
    Bytes(Segments<'a>),
    /// This many bytes, which the caller writes into a reservation.
    Reserve(u64),
}

impl Contents<'_> {
    pub fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Reserve(size) => *size,
        }
    }
}

pub enum Published {
    Stored,
    /// The store has this block already, and the first writer's bytes stay.
    Duplicate,
    NoRoom,
    Reserved(Box<Reservation>),
}

/// Any thread may use a cache.
pub struct Cache {
    leases: Leases,
    store: Option<Store>,
    resident: Option<Arc<Resident>>,
    model: Arc<Model>,
    options: CacheOptions,
    fetches: Fetches,
    /// Runs submitted work where there is no store to do so.
    queue: Queue,
}

impl Cache {
    pub fn open(store: impl Into<Option<Store>>, identity: &Identity, options: CacheOptions) -> Result<Self> {
        let (store, &CacheOptions { block_tokens, shards, ref spaces, .. }) = (store.into(), &options);
        ensure!(
            (1..=MAX_BLOCK_TOKENS).contains(&block_tokens),
            Limit,
            "block_tokens is {block_tokens}; it must be 1 to {MAX_BLOCK_TOKENS}"
        );
        ensure!(
            (1..=MAX_SHARDS).contains(&shards),
            Limit,
            "there are {shards} shards; there must be 1 to {MAX_SHARDS}"
        );
        CacheOptions::check_space_count(spaces.len())?;
        let identity = identity.digest(block_tokens, shards, spaces)?;
        options.check_resident(store.is_some())?;
        let resident = options.resident.clone().map(|options| Resident::new(options, (&identity).into()));
        let resident = resident.transpose()?.map(Arc::new);
        if let (Some(store), Some(resident)) = (&store, &resident) {
            store.purge_too(Arc::<Resident>::downgrade(resident));
        }
        let (leases, queue) = (Leases::new(options.lease_ttl), Queue::new(Limits::default()));
        let model = Arc::new(Model { identity, block_tokens: block_tokens as usize, spaces: spaces.clone() });
        Ok(Self { leases, store, resident, model, options, fetches: Fetches::default(), queue })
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

    fn check_blocks(&self, sequence: &Sequence, first: usize, count: usize) -> Result<()> {
        self.check_sequence(sequence)?;
        let last = count.checked_sub(1).map(|last| first.saturating_add(last));
        last.map_or(Ok(()), |last| sequence.content.chain.check_block(last))
    }

    pub(crate) fn check_address(&self, Address { space, shard, .. }: Address) -> Result<()> {
        let (spaces, shards) = (self.options.spaces.len(), self.options.shards);
        ensure!((space as usize) < spaces, Invalid, "space is {space}, and the cache has {spaces}");
        ensure!(shard < shards, Invalid, "shard is {shard}, and the cache has {shards}");
        Ok(())
    }

    fn name(&self, tenant: Tenant, key: Key, address: Address) -> NameBuf {
        let Address { space, shard, variant } = address;
        BlockName { tenant, identity: self.identity(), key }.object(space, shard, self.kind(address), variant)
    }

    /// A block's name, and its place among the others.
    fn label_of(&self, tenant: Tenant, key: Key, parent: Option<Key>, address: Address) -> Label {
        let parent = parent.filter(|_| self.kind(address) == SpaceKind::Paged);
        let group = BlockName { tenant, identity: self.identity(), key };
        Label {
            name: self.name(tenant, key, address),
            parent: parent.map(|parent| self.name(tenant, parent, address)),
            group: (self.options.shards > 1).then(|| group.group(address.variant)),
            priority: 0,
            metadata: Metadata::default(),
        }
    }

    /// The blocks must be whole ones.
    fn labels(
        &self,
        sequence: &Sequence,
        blocks: Range<usize>,
        address: Address,
        priority: i8,
    ) -> Vec<Label> {
        let digests = sequence.content.chain.digests(if blocks.is_empty() { 0 } else { blocks.end });
        let label = |block: usize| {
            let (key, parent) = (Key::from(&digests[block]), digests[..block].last().map(Key::from));
            Label { priority, ..self.label_of(sequence.tenant(), key, parent, address) }
        };
        blocks.map(label).collect()
    }

    pub(crate) fn check_publish(&self, sequence: &Sequence, request: &Publish<'_>) -> Result<()> {
        self.check_address(request.address)?;
        ensure!(request.contents.size() > 0, Invalid, "there are no bytes to publish");
        self.check_blocks(sequence, request.block, 1)?;
        self.store().map(drop)
    }

    /// Stores one block or checkpoint. Publish a chain head first.
    pub fn publish(&self, sequence: &Sequence, request: Publish<'_>, control: &Control) -> Result<Published> {
        self.check_publish(sequence, &request)?;
        let Publish { block, address, priority, contents } = request;
        put(self.store()?, &self.labels(sequence, block..block + 1, address, priority)[0], contents, control)
    }
}

fn put(store: &Store, label: &Label, contents: Contents<'_>, control: &Control) -> Result<Published> {
    let mut items = [label.item()];
    let stored = match contents {
        Contents::Bytes(bytes) => {
            store.skip_stored(&mut items, control);
            if items[0].outcome == Outcome::Done {
                return Ok(Published::Duplicate);
            }
            items[0].bytes = bytes;
            store.run(Batch::Put, &mut items, control).map(|()| Published::Stored)?
        }
        Contents::Reserve(size) => {
            items[0].size = size;
            let room = store.reserve(&mut items[0], control)?;
            room.map_or(Published::Duplicate, |room| Published::Reserved(Box::new(room)))
        }
    };
    Ok(if items[0].outcome == Outcome::Done { stored } else { Published::NoRoom })
}
