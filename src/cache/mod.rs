//! The prefix cache: which leading blocks of a sequence can be resumed, and from which bytes.

mod lease;
mod sequence;
mod transfer;

use std::sync::Arc;

pub use lease::Lease;
use lease::Leases;
pub use sequence::Sequence;
pub use transfer::{Load, Save, Saved};

use crate::{
    ErrorKind, Result,
    error::ensure,
    key::{self, Digest, Identity, IdentityDigest, Key, Name, Scope, Space, SpaceKind, Tenant, Variant},
    memory::Segments,
    op::Control,
    store::{Eviction, Item, Outcome, Pinned, Reservation, Store},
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

/// Why a match is no longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It has every whole block before the last token.
    Complete,
    Missing,
    Deadline,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    pub n_tokens: usize,
    pub stop: Stop,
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

    fn name(&self, tenant: Tenant, key: Key, address: Address) -> String {
        let block = key::block_name(tenant, self.identity(), key);
        key::object_name(&block, address.space, address.shard, self.kind(address), address.variant)
    }

    /// Whether every shard of a block is there. `take` looks for each, and may pin it.
    fn has_block(
        &self,
        sequence: &Sequence,
        block: usize,
        take: &mut impl FnMut(u32, Item<'_>) -> bool,
    ) -> Result<bool> {
        for shard in 0..self.options.shards {
            let name =
                self.name(sequence.tenant, sequence.keys[block], Address { shard, ..Address::default() });
            if !take(shard, Item::new(Name::new(&name)?)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Finds the longest clean prefix. At the deadline it gives what it has.
    fn search(
        &self,
        sequence: &Sequence,
        control: &Control,
        mut take: impl FnMut(u32, Item<'_>) -> bool,
    ) -> Result<Match> {
        self.check_sequence(sequence)?;
        // The engine needs one token to compute, because stored state holds no logits.
        let usable = sequence.n_tokens.saturating_sub(1) / self.block_tokens();
        let is_chain = self.kind(Address::default()) == SpaceKind::Blocks;
        let (mut blocks, mut stop) = (0, Stop::Missing);
        for step in 0..usable {
            match control.check() {
                Err(error) if error.kind() == ErrorKind::Timeout => {
                    stop = Stop::Deadline;
                    break;
                }
                other => other?,
            };
            // A chain ends at its first gap; of checkpoints, the last one is all that is needed.
            let block = if is_chain { step } else { usable - 1 - step };
            let is_there = self.has_block(sequence, block, &mut take)?;
            if is_there {
                blocks = block + 1;
            }
            if is_there != is_chain {
                break;
            }
        }
        Ok(Match {
            n_tokens: blocks * self.block_tokens(),
            stop: if blocks == usable { Stop::Complete } else { stop },
        })
    }

    /// Advice only: it pins nothing and reads no payload.
    pub fn find(&self, sequence: &Sequence, control: &Control) -> Result<Match> {
        self.search(sequence, control, |_, mut item| self.store.contains(&mut item))
    }

    /// Matches, and pins one shard of what it found. The other shards stay with it, as they are one group.
    pub fn acquire(&self, sequence: &Sequence, shard: u32, control: &Control) -> Result<(Match, Lease)> {
        self.check_address(Address { shard, ..Address::default() })?;
        let mut pins: Vec<Arc<Pinned>> = Vec::new();
        let found = self.search(sequence, control, |other, mut item| match other == shard {
            true => self.store.pin(&mut item).map(|pinned| pins.push(pinned)).is_some(),
            false => self.store.contains(&mut item),
        })?;
        // A block that lacked another shard has left a pin too.
        match self.kind(Address::default()) {
            SpaceKind::Blocks => pins.truncate(found.n_tokens / self.block_tokens()),
            SpaceKind::Checkpoints => pins = pins.pop().filter(|_| found.n_tokens > 0).into_iter().collect(),
        }
        Ok((found, Lease::new(self.store.clone(), pins)))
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
        let key = sequence.key(block)?;
        let name = self.name(sequence.tenant, key, address);
        let parent = block.checked_sub(1).filter(|_| self.kind(address) == SpaceKind::Blocks);
        let parent = parent.map(|parent| self.name(sequence.tenant, sequence.keys[parent], address));
        let group = (self.options.shards > 1).then(|| {
            format!("{}/{}", key::block_name(sequence.tenant, self.identity(), key), address.variant.as_str())
        });
        let mut item = Item {
            parent: parent.as_ref().map(Name::new).transpose()?,
            group: group.as_ref().map(Name::new).transpose()?,
            priority,
            ..Item::new(Name::new(&name)?)
        };
        let was_there = match contents {
            Contents::Bytes(bytes) => {
                let was_there = self.store.contains(&mut item);
                item.bytes = bytes;
                self.store.run(crate::store::Batch::Put, std::slice::from_mut(&mut item), control)?;
                was_there
            }
            Contents::Reserve(size) => {
                item.size = size;
                if let Some(reservation) = self.store.reserve(&mut item, control)? {
                    return Ok(Published::Reserved(Box::new(reservation)));
                }
                true
            }
        };
        Ok(match item.outcome {
            Outcome::Done if was_there => Published::Duplicate,
            Outcome::Done => Published::Stored,
            _ => Published::NoRoom,
        })
    }

    /// Removes an object, and with it the block's other shards, unless one is pinned.
    pub fn evict(&self, tenant: Tenant, key: Key, address: Address, control: &Control) -> Result<Eviction> {
        self.check_address(address)?;
        self.store.evict(Name::new(&self.name(tenant, key, address))?, control)
    }
}
