//! What is recorded. The names of kinds and fields are the stored format.
//!
//! A `handle` is the number that the session's `cache`, `tier` or `index` record gives it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};

/// The last 8 bytes of a block's key, little-endian. For an object that is no block, the XXH3 of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(transparent)]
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
    /// A length needs more than the blocks of one paged space.
    pub hybrid: bool,
    pub has_store: bool,
    /// The budget of resident blocks. With none, it is 0.
    pub resident_blocks: u64,
    pub policy: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TierConfig {
    pub handle: u32,
    pub tier: String,
    pub medium: String,
    pub capacity_bytes: Option<u64>,
    pub policy: Option<String>,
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

/// An acquire. Its counts are in blocks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub handle: u32,
    pub block_tokens: u32,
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
    /// The first block's place in its sequence, and the block before it.
    pub first: u32,
    pub parent: Option<Id>,
    /// How many whole blocks the sequence had, and how many resident ones it held before.
    pub length: u32,
    pub held: u32,
    /// Whether they went to resident pages, and not to the store.
    pub resident: bool,
    /// How many of the leading ones are resident now. A store says what it took by `put` records.
    pub accepted: u32,
    pub priority: i8,
    pub classes: u64,
    pub blocks: Vec<Id>,
}

/// Resident blocks that went, tails first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evict {
    pub handle: u32,
    pub cause: Removal,
    /// A publish pushed them out, and no call to evict.
    pub displaced: bool,
    /// How many blocks stayed, and how many of those were pinned.
    pub left: u32,
    pub pinned: u32,
    /// Those that it could choose from.
    pub classes: u64,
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
        match self {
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
