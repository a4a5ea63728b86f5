//! The prefix cache: which leading blocks of a sequence can be resumed, and from which bytes.

mod lease;
mod search;
mod sequence;
mod transfer;

pub use lease::Lease;
use lease::Leases;
pub use search::{Match, Stop};
pub use sequence::Sequence;
pub use transfer::{Load, Save, Saved};

use crate::{
    Result,
    error::ensure,
    key::{
        BlockName, Digest, Identity, IdentityDigest, Key, NameBuf, Scope, Space, SpaceKind, Tenant, Variant,
    },
    memory::Segments,
    op::Control,
    store::{Batch, Eviction, Label, Metadata, Outcome, Reservation, Store},
};

const MAX_BLOCK_TOKENS: u32 = 1 << 20;
const MAX_SHARDS: u32 = 256;

#[derive(Clone, Debug)]
pub struct CacheOptions {
    pub block_tokens: u32,
    pub spaces: Vec<Space>,
    /// How many parts a tensor-parallel engine stores each block in.
    pub shards: u32,
}

impl CacheOptions {
    pub(crate) fn check_space_count(count: usize) -> Result<()> {
        ensure!(count == 1, Unsupported, "the model has {count} spaces, and this version takes one");
        Ok(())
    }
}

impl Default for CacheOptions {
    fn default() -> Self {
        Self { block_tokens: 256, spaces: vec![Space::default()], shards: 1 }
    }
}

/// Which of a block's objects is meant.
#[derive(Clone, Copy, Debug, Default)]
pub struct Address {
    pub space: u32,
    pub shard: u32,
    pub variant: Variant,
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
    store: Store,
    identity: Digest,
    options: CacheOptions,
    leases: Leases,
}

impl Cache {
    pub fn open(store: Store, identity: &Identity, options: CacheOptions) -> Result<Self> {
        let CacheOptions { block_tokens, shards, ref spaces } = options;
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
        Ok(Self { store, identity, options, leases: Leases::default() })
    }

    pub(crate) fn leases(&self) -> &Leases {
        &self.leases
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn identity(&self) -> IdentityDigest {
        (&self.identity).into()
    }

    fn block_tokens(&self) -> usize {
        self.options.block_tokens as usize
    }

    fn kind(&self, address: Address) -> SpaceKind {
        self.options.spaces[address.space as usize].kind
    }

    pub fn sequence(&self, tokens: &[u32], scope: &Scope<'_>) -> Result<Sequence> {
        Sequence::new(self.identity, tokens, scope, self.block_tokens())
    }

    pub(crate) fn check_sequence(&self, sequence: &Sequence) -> Result<()> {
        ensure!(
            sequence.identity == self.identity,
            Invalid,
            "the sequence was made by a cache with another identity"
        );
        Ok(())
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
    fn label(&self, sequence: &Sequence, block: usize, address: Address) -> Label {
        let (tenant, key) = (sequence.tenant, sequence.keys[block]);
        let parent = block.checked_sub(1).filter(|_| self.kind(address) == SpaceKind::Blocks);
        let group = BlockName { tenant, identity: self.identity(), key };
        Label {
            name: self.name(tenant, key, address),
            parent: parent.map(|parent| self.name(tenant, sequence.keys[parent], address)),
            group: (self.options.shards > 1).then(|| group.group(address.variant)),
            priority: 0,
            metadata: Metadata::default(),
        }
    }

    pub(crate) fn check_publish(&self, sequence: &Sequence, request: &Publish<'_>) -> Result<()> {
        self.check_sequence(sequence)?;
        self.check_address(request.address)?;
        ensure!(request.contents.size() > 0, Invalid, "there are no bytes to publish");
        sequence.key(request.block).map(drop)
    }

    /// Stores one block or checkpoint. Publish a chain head first.
    pub fn publish(&self, sequence: &Sequence, request: Publish<'_>, control: &Control) -> Result<Published> {
        self.check_publish(sequence, &request)?;
        let Publish { block, address, priority, contents } = request;
        let label = Label { priority, ..self.label(sequence, block, address) };
        let mut items = [label.item()];
        let stored = match contents {
            Contents::Bytes(bytes) => {
                self.store.skip_stored(&mut items, control);
                if items[0].outcome == Outcome::Done {
                    return Ok(Published::Duplicate);
                }
                items[0].bytes = bytes;
                self.store.run(Batch::Put, &mut items, control).map(|()| Published::Stored)?
            }
            Contents::Reserve(size) => {
                items[0].size = size;
                let room = self.store.reserve(&mut items[0], control)?;
                room.map_or(Published::Duplicate, |room| Published::Reserved(Box::new(room)))
            }
        };
        Ok(if items[0].outcome == Outcome::Done { stored } else { Published::NoRoom })
    }

    /// Removes an object, and with it the block's other shards, unless one is pinned.
    pub fn evict(&self, tenant: Tenant, key: Key, address: Address, control: &Control) -> Result<Eviction> {
        self.check_address(address)?;
        self.store.evict(self.name(tenant, key, address).as_name(), control)
    }
}
