//! Stored, removed, cleared: what an engine says about its KV cache, and the wire form of vLLM and SGLang.

mod emit;
mod extra_keys;
mod msgpack;
mod wire;

use std::fmt::Display;

pub use emit::{Added, Change, Route, encode};
pub use wire::{block_id, decode, first_batch_len};

use crate::{
    Error, ErrorKind, Result,
    error::ensure,
    key::routing::{BlockMedia, SeedTerm},
};

const MAX_STORED_BLOCKS: usize = 1 << 20;

#[inline]
pub(crate) fn check_stored_blocks(count: usize) -> Result<()> {
    ensure!(count <= MAX_STORED_BLOCKS, Limit, "it has {count} blocks; the limit is {MAX_STORED_BLOCKS}");
    Ok(())
}

/// One engine process, or one data-parallel rank of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Worker {
    pub id: u64,
    pub rank: u32,
}

impl Display for Worker {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "worker {} rank {}", self.id, self.rank)
    }
}

/// Where a worker keeps a block, fastest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    Device,
    Host,
    Disk,
}

impl Tier {
    pub const ALL: [Self; 3] = [Self::Device, Self::Host, Self::Disk];
}

/// One of a hybrid model's KV-cache groups, as far as an event tells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Group {
    pub number: Option<u8>,
    /// Whether it keeps every block of a prefix, as full attention does.
    pub keeps_prefix: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    pub tier: Tier,
    pub group: Group,
    pub parent: Option<u64>,
    pub ids: Vec<u64>,
    pub tokens: Vec<u32>,
    pub eagle: bool,
    pub lora: SeedTerm,
    pub salt: SeedTerm,
    pub media: Vec<BlockMedia>,
}

#[derive(Clone, Debug)]
pub enum Event {
    Stored(Stored),
    Removed {
        tier: Tier,
        group: Group,
        ids: Vec<u64>,
    },
    Cleared,
    /// Well formed, but of an unknown kind or about blocks that lie elsewhere.
    Skipped,
    Bad(Rejection),
}

#[derive(Clone, Debug)]
pub struct Batch {
    pub rank: Option<u32>,
    pub events: Vec<Event>,
}

/// Why an event was rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Malformed,
    OwnParent,
    UnknownParent,
    /// The tokens or hashes do not fit the ids.
    Misfit,
    /// The memory cap or another limit.
    Limit,
}

#[derive(Clone, Debug)]
pub struct Rejection {
    pub fault: Fault,
    pub error: Error,
}

impl Fault {
    #[cold]
    pub(crate) fn because(self, cause: impl Display) -> Rejection {
        let kind = if self == Self::Limit { ErrorKind::Limit } else { ErrorKind::Invalid };
        Rejection { fault: self, error: Error::new(kind, cause) }
    }
}

impl From<Error> for Rejection {
    #[cold]
    fn from(error: Error) -> Self {
        Self {
            fault: if error.kind() == ErrorKind::Invalid { Fault::Malformed } else { Fault::Limit },
            error,
        }
    }
}
