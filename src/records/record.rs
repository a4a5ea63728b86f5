//! What is recorded. The names of kinds and fields are the stored format.
//!
//! A `handle` is the number that the session's `cache`, `tier` or `index` record gives it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};

use super::action::{Action, Steps};
use crate::key::SpaceKind;

/// The last 8 bytes of a block's key, little-endian. For an object that is no block, the XXH3 of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, bytemuck::Pod, bytemuck::Zeroable)]
#[serde(transparent)]
#[repr(transparent)]
pub struct Id(pub u64);

impl Serialize for Id {
    /// In JSON it is hex, as in an object's name: many readers would round a number of 64 bits.
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match out.is_human_readable() {
            true => out.collect_str(&format_args!("{:016x}", self.0.swap_bytes())),
            false => out.serialize_u64(self.0),
        }
    }
}

/// Why a request got no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Miss {
    Missing,
    NoCheckpoint,
    Tainted,
    NotCacheable,
    Deadline,
    TierDown,
    Damaged,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Removal {
    /// The policy chose it.
    Room,
    /// The caller named it.
    Asked,
    /// The engine could not use its bytes.
    Rejected,
    /// Only for resident blocks. A tier gives just the count.
    Purged,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CacheConfig {
    pub handle: u32,
    pub identity: String,
    /// The identity's fields. A value that is not short text or a number is shown by its digest.
    pub fields: BTreeMap<String, String>,
    pub block_tokens: u32,
    pub shards: u32,
    pub spaces: String,
    pub layout: Vec<SpaceConfig>,
    /// The handles of its store's tiers.
    pub tiers: Vec<u32>,
    pub resident: Option<ResidentConfig>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SpaceConfig {
    pub kind: SpaceKind,
    pub window_tokens: u32,
    pub uncacheable: bool,
    /// Both are 0 with no resident pages.
    pub n_pages: u32,
    pub page_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResidentConfig {
    /// The budget of the first paged space.
    pub blocks: u64,
    pub policy: String,
    pub max_variants: u32,
    pub writes_through: bool,
    pub writes_back: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TierConfig {
    pub handle: u32,
    pub tier: String,
    pub medium: String,
    pub directory: Option<DirectoryConfig>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DirectoryConfig {
    /// The same for every process that opens it, until it is made anew.
    pub id: Id,
    pub budget_bytes: u64,
    pub capacity_bytes: u64,
    pub max_objects: u32,
    pub policy: String,
    /// It had never held an object when it was opened.
    pub was_new: bool,
}

/// What one series has counted in this session. A gauge gives its present value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Count {
    pub name: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    pub value: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sum_seconds: Option<f64>,
}

/// How a sequence's state was computed, where the engine reports its steps or the state is lossy.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origins {
    /// Each holds from that token on.
    pub steps: Vec<(u32, Steps)>,
    pub tainted_from: Option<u32>,
}

/// What a request for exact state had computed, and how it would go on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exact {
    pub n_tokens: u32,
    pub taken_tokens: u32,
    pub step_tokens: u64,
    pub origins: Origins,
}

/// An acquire. Its counts are in blocks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub handle: u32,
    pub block_tokens: u32,
    /// Its lease, where that may hold resident pages.
    pub holder: u32,
    /// Tells this cache's tenants apart, and means nothing elsewhere.
    pub tenant: u32,
    pub shard: u32,
    pub best_effort: bool,
    pub exact: Option<Box<Exact>>,
    /// These were resident, or the caller had them already.
    pub known: u32,
    pub matched: u32,
    /// How far it would have matched but for a missing checkpoint.
    pub paged: u32,
    /// How far it could have matched.
    pub wanted: u32,
    pub miss: Option<Miss>,
    /// Every whole block.
    pub blocks: Vec<Id>,
}

/// Blocks that the engine offered to the cache.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Publish {
    pub handle: u32,
    /// Its sequence, or with `fetched` its lease.
    pub holder: u32,
    pub fetched: bool,
    pub tenant: u32,
    pub space: u32,
    /// The places in the sequence of the first block listed, and of the first offered. The holder did not
    /// hold those between.
    pub start: u32,
    pub first: u32,
    /// How many whole blocks the sequence had.
    pub length: u32,
    /// Whether they went to resident pages, and not to the store.
    pub resident: bool,
    /// How many of the leading ones are resident now. A store says what it took by `put` records.
    pub accepted: u32,
    pub priority: i8,
    pub classes: u64,
    pub origins: Option<Box<Origins>>,
    pub blocks: Vec<Id>,
}

/// Resident blocks that went, tails first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evict {
    pub handle: u32,
    pub cause: Removal,
    /// A publish pushed them out, and no call to evict.
    pub displaced: bool,
    pub blocks: Vec<Id>,
}

macro_rules! records {
    ($($(#[$doc:meta])* $kind:literal $name:ident $fields:tt,)*) => {
        #[derive(Clone, Debug, Serialize, Deserialize)]
        pub enum Record {
            $($(#[$doc])* #[serde(rename = $kind)] $name $fields,)*
        }

        impl Record {
            pub const KINDS: &[&str] = &[$($kind),*];

            pub fn kind(&self) -> &'static str {
                match self {
                    $(Self::$name { .. } => $kind,)*
                }
            }
        }
    };
}

records! {
    "cache" Cache(Box<CacheConfig>),
    "tier" Tier(Box<TierConfig>),
    "index" Index { handle: u32, block_tokens: u64, max_bytes: u64 },
    /// Those that are not zero.
    "counters" Counters { counts: Vec<Count> },
    "refusal" Refusal { handle: u32, cause: String, object: Option<String> },
    "expiry" Expiry { handle: u32, leases: u64 },
    /// An object, or with none, entries of a directory's table.
    "damage" Damage { handle: u32, object: Option<String>, id: Option<Id>, count: u64 },
    /// Tokens that an acquire had matched, and that damage then took.
    "loss" Loss { handle: u32, tokens: u64 },
    "fault" Fault { handle: u32, cause: String },
    "breaker" Breaker { handle: u32, open: bool, cause: Option<String> },
    "purge" Purge { handle: u32, count: u64 },
    "mark" Mark { name: String, text: String },
    /// It is stamped at its end.
    "span" Span { name: String, text: String, duration_ns: u64 },
    "request" Request(Request),
    "publish" Publish(Publish),
    "evict" Evict(Evict),
    /// A tier stored an object.
    "put" Put { handle: u32, id: Id, bytes: u64 },
    /// A tier evicted an object.
    "remove" Remove { handle: u32, id: Id, bytes: u64, cause: Removal },
    /// An object was copied between two tiers.
    "move" Move { handle: u32, from: u32, id: Id, bytes: u64 },
    /// What a replay needs beside the requests and publishes. It is stamped at its first.
    "actions" Actions { handle: u32, actions: Vec<Action> },
}

impl Record {
    pub(super) fn blocks_mut(&mut self) -> Option<&mut Vec<Id>> {
        match self {
            Self::Request(Request { blocks, .. })
            | Self::Publish(Publish { blocks, .. })
            | Self::Evict(Evict { blocks, .. }) => Some(blocks),
            _ => None,
        }
    }

    /// About how much memory it holds, beside its blocks.
    #[inline]
    pub(super) fn heap_bytes(&self) -> usize {
        let optional = |text: &Option<String>| text.as_ref().map_or(0, String::len);
        let of_origins = |origins: &Origins| size_of::<Exact>() + size_of_val(&origins.steps[..]);
        match self {
            Self::Request(request) => request.exact.as_ref().map_or(0, |exact| of_origins(&exact.origins)),
            Self::Publish(publish) => publish.origins.as_deref().map_or(0, of_origins),
            Self::Mark { name, text } | Self::Span { name, text, .. } => name.len() + text.len(),
            Self::Refusal { cause, object, .. } => cause.len() + optional(object),
            Self::Damage { object: text, .. } | Self::Breaker { cause: text, .. } => optional(text),
            Self::Fault { cause, .. } => cause.len(),
            Self::Tier(config) => size_of::<TierConfig>() + config.tier.len(),
            Self::Cache(config) => {
                config.fields.iter().map(|(name, text)| 64 + name.len() + text.len()).sum()
            }
            _ => 0,
        }
    }
}
