//! Matching a sequence: against the resident pages, and on from there through every tier of the store.

use std::{ops::Range, sync::Arc};

use super::{Address, Cache, Lease, Sequence};
use crate::{
    ErrorKind, Result,
    error::ensure,
    key::SpaceKind,
    op::Control,
    store::{Item, Label, MAX_TIERS, Outcome, Pinned, Store},
};

/// How many names to ask about at once. A round trip costs as much as hundreds of names.
const LOCAL_WINDOW: usize = 16;
const REMOTE_WINDOW: usize = 512;

/// Why a match is no longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It has every whole block before the last token, or as many as were asked for.
    Complete,
    Missing,
    Deadline,
    /// A tier that may have more could not be asked.
    TierDown,
}

/// Which part of a sequence to match. A rank takes both bounds from its leader's match.
#[derive(Clone, Copy, Debug, Default)]
pub struct Query {
    /// The shard that an acquire pins.
    pub shard: u32,
    /// The caller has these leading tokens already, so the store need not.
    pub known_tokens: usize,
    pub max_tokens: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    pub n_tokens: usize,
    pub stop: Stop,
    /// The leading tokens that are resident, or that the caller said it has.
    pub resident_tokens: usize,
    /// For each tier, how far those go together with that tier and the faster ones.
    pub tier_tokens: [usize; MAX_TIERS],
}

/// A match in blocks.
struct Found {
    by_tier: [usize; MAX_TIERS],
    stop: Stop,
}

impl Found {
    fn new(blocks: usize) -> Self {
        Self { by_tier: [blocks; MAX_TIERS], stop: Stop::Missing }
    }

    fn blocks(&self) -> usize {
        self.by_tier[MAX_TIERS - 1]
    }
}

/// Why an item was not found. A failure only shortens a match, unless nothing else could have served.
fn stop_at(item: &Item<'_>, result: &Result<()>, is_only_tier: bool) -> Result<Stop> {
    match result.as_ref().err().filter(|_| item.outcome == Outcome::Failed) {
        None => Ok(Stop::Missing),
        Some(error) if error.kind() == ErrorKind::Timeout => Ok(Stop::Deadline),
        Some(error) if error.kind() != ErrorKind::Cancelled && !is_only_tier => Ok(Stop::TierDown),
        Some(error) => Err(error.clone()),
    }
}

/// One call's search of the store.
struct Search<'a> {
    cache: &'a Cache,
    store: &'a Store,
    sequence: &'a Sequence,
    control: &'a Control,
}

impl Search<'_> {
    fn is_chain(&self) -> bool {
        self.cache.kind(Address::default()) == SpaceKind::Paged
    }

    fn is_only_tier(&self) -> bool {
        self.store.tiers() == 1 && self.cache.resident.is_none()
    }

    /// For each block, the slowest tier that its shards need, or why one of them is not there.
    fn locate(&self, blocks: Range<usize>) -> Result<Vec<std::result::Result<usize, Stop>>> {
        let (shards, tenant) = (self.cache.options.shards, self.sequence.tenant());
        let name = |key, shard| self.cache.name(tenant, key, Address { shard, ..Address::default() });
        let keys = blocks.map(|block| self.sequence.content.chain.key(block));
        let names: Vec<_> = keys.flat_map(|key| (0..shards).map(move |shard| name(key, shard))).collect();
        let mut items: Vec<_> = names.iter().map(|name| Item::new(name.as_name())).collect();
        let (tiers, result) = match self.control.check() {
            Ok(_) => self.store.locate(&mut items, self.control),
            Err(error) => (vec![0; items.len()], Err(error)),
        };
        let place = |(shards, tiers): (&[Item<'_>], &[usize])| match shards
            .iter()
            .find(|item| item.outcome != Outcome::Done)
        {
            Some(item) => stop_at(item, &result, self.is_only_tier()).map(Err),
            None => Ok(Ok(tiers.iter().copied().fold(0, usize::max))),
        };
        items.chunks(shards as usize).zip(tiers.chunks(shards as usize)).map(place).collect()
    }

    /// The longest clean prefix that ends within `range`. At the deadline it gives what it has.
    fn longest(&self, range: Range<usize>) -> Result<Found> {
        let names = if self.store.has_remote_tier() { REMOTE_WINDOW } else { LOCAL_WINDOW };
        let window = names.div_ceil(self.cache.options.shards as usize);
        let mut windows = range.clone().step_by(window).map(|start| start..range.end.min(start + window));
        let (mut found, mut slowest) = (Found::new(range.start), 0);
        if self.is_chain() {
            for blocks in windows {
                for (block, place) in blocks.clone().zip(self.locate(blocks)?) {
                    match place {
                        Ok(tier) => slowest = slowest.max(tier),
                        Err(stop) => return Ok(Found { stop, ..found }),
                    }
                    found.by_tier[slowest..].fill(block + 1);
                }
            }
            return Ok(found);
        }
        // Of checkpoints, the last one is all that is needed.
        while let Some(blocks) = windows.next_back().filter(|_| found.stop != Stop::Deadline) {
            for (block, place) in blocks.clone().zip(self.locate(blocks)?).rev() {
                match place {
                    Ok(tier) => {
                        found.by_tier[tier..].fill(block + 1);
                        return Ok(found);
                    }
                    Err(Stop::Missing) => {}
                    Err(other) => found.stop = other,
                }
            }
        }
        Ok(found)
    }

    fn pin(&self, mut range: Range<usize>, address: Address) -> Result<(Found, Vec<Arc<Pinned>>)> {
        loop {
            let mut found = self.longest(range.clone())?;
            let first = if self.is_chain() { range.start } else { found.blocks().max(range.start + 1) - 1 };
            let labels = self.cache.labels(self.sequence, first..found.blocks(), address, 0);
            let mut items: Vec<_> = labels.iter().map(Label::item).collect();
            let (pins, result) = self.store.pin(&mut items, self.control);
            let pins: Vec<_> = pins.into_iter().map_while(|pinned| pinned.map(Arc::new)).collect();
            if let Some(lost) = items.get(pins.len()) {
                found.stop = stop_at(lost, &result, self.is_only_tier())?;
                if !self.is_chain() && found.stop != Stop::Deadline {
                    range.end = first;
                    continue;
                }
            }
            let blocks = if pins.is_empty() { range.start } else { first + pins.len() };
            found.by_tier = found.by_tier.map(|reach| reach.min(blocks));
            return Ok((found, pins));
        }
    }
}

impl Cache {
    /// The blocks that a query leaves to be found. The engine needs one token to compute, because stored
    /// state holds no logits.
    pub(crate) fn check_query(&self, sequence: &Sequence, query: Query) -> Result<Range<usize>> {
        self.check_sequence(sequence)?;
        self.check_address(Address { shard: query.shard, ..Address::default() })?;
        let usable = sequence.n_tokens().saturating_sub(1).min(query.max_tokens.unwrap_or(usize::MAX));
        let (most, known) = (usable / self.block_tokens(), query.known_tokens);
        if known == 0 {
            return Ok(0..most);
        }
        ensure!(self.resident.is_none(), Invalid, "known_tokens is for a cache without resident pages");
        Ok((known / self.block_tokens()).min(most)..most)
    }

    fn search<'a>(&'a self, sequence: &'a Sequence, control: &'a Control) -> Option<Search<'a>> {
        self.store.as_ref().map(|store| Search { cache: self, store, sequence, control })
    }

    fn in_tokens(&self, range: Range<usize>, found: &Found) -> Match {
        Match {
            n_tokens: found.blocks() * self.block_tokens(),
            stop: if found.blocks() == range.end { Stop::Complete } else { found.stop },
            resident_tokens: range.start * self.block_tokens(),
            tier_tokens: found.by_tier.map(|blocks| blocks * self.block_tokens()),
        }
    }

    /// Advice only: it pins nothing, refreshes nothing and reads no payload.
    pub fn find(&self, sequence: &Sequence, query: Query, control: &Control) -> Result<Match> {
        let mut range = self.check_query(sequence, query)?;
        if let Some(resident) = &self.resident {
            range.start = resident.find(&sequence.content.chain, range.end)?;
        }
        let found = match self.search(sequence, control) {
            Some(search) => search.longest(range.clone())?,
            None => Found::new(range.start),
        };
        Ok(self.in_tokens(range, &found))
    }

    /// Matches, and pins what it found: the resident blocks, and one shard of the others, which it pulls
    /// from a server if it must. If it fails, nothing is pinned.
    pub fn acquire(&self, sequence: &Sequence, query: Query, control: &Control) -> Result<(Match, Lease)> {
        let mut range = self.check_query(sequence, query)?;
        let hold = self.resident.as_ref().map(|resident| resident.lease(&sequence.content, range.end));
        let hold = hold.transpose()?.inspect(|hold| range.start = hold.blocks);
        let (found, pins) = match self.search(sequence, control) {
            Some(search) => {
                search.pin(range.clone(), Address { shard: query.shard, ..Address::default() })?
            }
            None => (Found::new(range.start), Vec::new()),
        };
        Ok((self.in_tokens(range, &found), Lease::new(sequence, hold, pins)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cache::{CacheOptions, Marks, ResidentOptions},
        key::Identity,
    };

    #[test]
    fn keys_are_derived_only_as_far_as_a_match_goes() -> Result<()> {
        let options = CacheOptions {
            block_tokens: 2,
            resident: Some(ResidentOptions::new(20)),
            ..CacheOptions::default()
        };
        let cache = Cache::open(None, Identity::default().add(b"weights", b"test")?, options)?;
        let (earlier, sequence) = (cache.sequence_of_ids(&[7; 20])?, cache.sequence_of_ids(&[7; 1000])?);
        cache.publish_pages(&earlier, 0, &mut Vec::from_iter(0..20), Marks::default(), None)?;
        let derived = || sequence.content.chain.digests(0).len();
        assert_eq!(derived(), 0);
        assert_eq!(cache.find(&sequence, Query::default(), &cache.control(None))?.n_tokens, 40);
        assert!(derived() <= 40);
        Ok(())
    }
}
