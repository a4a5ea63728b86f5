//! The pages that a replayed engine has free, at the recorded size or another.

use std::ops::Range;

use super::Recorded;
use crate::{
    key::SpaceKind,
    records::record::{CacheConfig, SpaceConfig},
};

/// One space's pages.
pub struct Pages {
    /// They are handed out in order, so a large pool takes no memory.
    pub fresh: Range<u32>,
    pub returned: Vec<u32>,
    pub page_bytes: u64,
    /// How many more the cache may have than the recorded one.
    pub gain: i128,
}

impl Pages {
    pub fn free(&self) -> usize {
        self.fresh.len() + self.returned.len()
    }

    pub fn take(&mut self, count: usize) -> Vec<u32> {
        std::iter::from_fn(|| self.returned.pop().or_else(|| self.fresh.next())).take(count).collect()
    }

    pub fn in_cache(&self) -> usize {
        self.fresh.start as usize - self.returned.len()
    }
}

pub fn spine_of(config: &CacheConfig) -> Option<usize> {
    config.layout.iter().position(|space| space.kind == SpaceKind::Paged)
}

/// The budget of the first paged space, or else the largest pool.
pub fn size_of(config: &CacheConfig) -> u64 {
    match (spine_of(config), &config.resident) {
        (Some(_), Some(resident)) => resident.blocks,
        _ => config.layout.iter().map(|space| space.n_pages.into()).max().unwrap_or(0),
    }
    .max(1)
}

/// Every pool grows in proportion. With each comes the most of it that the cache may have.
pub fn pools(recorded: &Recorded, size: u64) -> Vec<(u64, Pages)> {
    let (config, was) = (&recorded.config, size_of(&recorded.config));
    let pool = |(index, space): (usize, &SpaceConfig)| {
        let is_spine = spine_of(config) == Some(index);
        let had = if is_spine { was } else { space.n_pages.into() };
        let has = (u128::from(had) * u128::from(size)).div_ceil(was.into()).min(u64::MAX.into()) as u64;
        // The policy learns by its size, so the recorded one is never cut down.
        let room = if size == was { had } else { has.min(recorded.most_blocks) };
        // A request brings pages of its own. With no paged space, the pools' sizes also size the tree.
        let spare =
            if is_spine || (size == was && spine_of(config).is_some()) { recorded.longest } else { 0 };
        let fresh = 0..room.saturating_add(spare).try_into().unwrap_or(u32::MAX);
        let gain = i128::from(has) - i128::from(had);
        (room, Pages { fresh, returned: Vec::new(), page_bytes: space.page_bytes, gain })
    };
    config.layout.iter().enumerate().map(pool).collect()
}
