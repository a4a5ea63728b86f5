//! The small changes to a tier or to resident pages that a replay must make again.

use serde::{Deserialize, Serialize};

use super::record::Id;

/// A digest of the steps that computed some state.
pub type Steps = [Id; 4];

/// A stored object, without its name.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Object {
    /// The XXH3 of its name, which for a block begins at the second half of the key.
    pub id: Id,
    /// What its tier hashes its name, its parent's and its group's to. 0 is none.
    pub hash: Id,
    pub parent: Id,
    pub group: Id,
    pub bytes: u64,
    pub priority: i8,
}

/// A call to evict resident pages.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Demand {
    pub space: u32,
    /// How many pages of that space were the cache's before.
    pub pages: u32,
    pub key: Option<Id>,
    pub target_bytes: u64,
    pub max_bytes: u64,
    pub max_pages: u32,
    pub classes: u64,
    pub protected_bytes: u64,
    pub if_met: bool,
}

/// A `time` is a directory's own clock, or 0 for a server. A `pin` is the number of a directory's entry. A
/// `holder` is a sequence or a lease that may hold resident pages.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Use {
        time: u64,
        object: Object,
        pin: Option<u32>,
    },
    /// The metadata of the block that is reserved next.
    Describe {
        hash: Id,
        steps: Steps,
    },
    /// With no pin, no commit follows: a directory had no room, or a server has taken it.
    Reserve {
        time: u64,
        object: Object,
        pin: Option<u32>,
    },
    Commit {
        time: u64,
        pin: u32,
    },
    Unpin {
        pin: u32,
    },
    /// With its group, as the caller asked.
    Evict {
        hash: Id,
    },
    /// It was rejected or damaged.
    Drop {
        hash: Id,
    },
    /// The next `Purge` takes it.
    Doom {
        hash: Id,
    },
    Purge {
        takes_all: bool,
    },
    Rebuild,

    Lend {
        holder: u32,
        to: u32,
    },
    Fork {
        holder: u32,
        to: u32,
    },
    Trim {
        holder: u32,
        blocks: u32,
    },
    Release {
        holder: u32,
    },
    Demand(Demand),
    PurgeTenant {
        tenant: u32,
    },
}

impl Action {
    /// Whether its place among other processes' records matters, so that it needs a stamp of its own.
    #[inline]
    pub(super) fn needs_stamp(&self) -> bool {
        matches!(
            self,
            Self::Use { .. }
                | Self::Reserve { .. }
                | Self::Evict { .. }
                | Self::Drop { .. }
                | Self::Purge { .. }
                | Self::Rebuild
        )
    }
}
