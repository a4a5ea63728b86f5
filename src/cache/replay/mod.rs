//! Makes a full recording's calls again, on the real cache and directory code, at any size and policy.
//!
//! A tier repeats its recorded actions, and a cache its recorded calls. Only an acquire joins the two, so
//! whatever other threads and processes wrote is there when it was there live.

mod engine;
mod pools;
mod tiers;

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use self::{engine::Engine, tiers::Tiers};
use super::Policy;
use crate::{
    Result,
    error::ensure,
    records::{
        Record,
        record::{CacheConfig, Miss, Request, TierConfig},
    },
    store::{Hollow, Store},
};

/// A session, and one of its handles.
type Handle = (u64, u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Size {
    #[default]
    Recorded,
    /// Of each cache's resident pages. Where none has any, of a tier, in blocks of the mean size.
    Blocks(u64),
    /// A tier's budget.
    Bytes(u64),
    /// Nothing is evicted for room.
    Unlimited,
}

/// What differs from the recording.
#[derive(Clone, Copy, Debug, Default)]
pub struct Setting {
    pub size: Size,
    /// The place in each store of the tier that the size is for.
    pub tier: usize,
    pub policy: Option<Policy>,
}

/// In blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hits {
    pub all: u64,
    /// Of those, what needed no store.
    pub resident: u64,
}

/// What can make a replay at the recorded size differ from the live count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    UsedDirectory,
    Server,
    WritesBehind,
    CutShort,
}

struct Recorded {
    config: CacheConfig,
    /// How many blocks it published or matched, which is more than it can ever hold.
    most_blocks: u64,
    longest: u64,
}

pub struct Recording {
    /// In the order of time, each with its session.
    records: Vec<(u64, Record)>,
    /// Where each session's last record is.
    ends: BTreeMap<u64, usize>,
    caches: BTreeMap<Handle, Recorded>,
    tiers: Tiers,
    pub requests: u64,
    /// How many blocks the requests wanted, and how many the recorded caches found.
    pub blocks: u64,
    pub live_hits: u64,
    pub doubts: BTreeSet<Doubt>,
}

impl Request {
    /// The blocks that the caller had already, which are neither wanted nor hits.
    fn given(&self, config: &CacheConfig) -> u32 {
        if config.resident.is_some() { 0 } else { self.known }
    }
}

impl Recording {
    /// Whether a replay has a use for it.
    pub fn needs(record: &Record) -> bool {
        use Record::{Actions, Cache, Publish, Request, Tier};
        matches!(record, Cache(_) | Tier(_) | Request(_) | Publish(_) | Actions { .. })
    }

    /// The records are in the order of time, each with its session.
    pub fn new(records: Vec<(u64, Record)>) -> Self {
        let (mut caches, mut tiers) = (BTreeMap::new(), Vec::<(Handle, &TierConfig)>::new());
        // After the byte limit has taken a configuration, it comes again later than the records that need it.
        for (session, record) in &records {
            match record {
                Record::Cache(config) => {
                    let recorded = Recorded { config: (**config).clone(), most_blocks: 1, longest: 0 };
                    caches.insert((*session, config.handle), recorded);
                }
                Record::Tier(config) => tiers.push(((*session, config.handle), config)),
                _ => {}
            }
        }
        let mut doubts = BTreeSet::new();
        let tiers = Tiers::new(&tiers, &records, &mut doubts);
        caches.retain(|&(session, _), cache| tiers.of_cache(session, &cache.config).is_some());
        let ends = records.iter().enumerate().map(|(place, &(session, _))| (session, place)).collect();
        let mut recording =
            Self { records: Vec::new(), ends, caches, tiers, requests: 0, blocks: 0, live_hits: 0, doubts };
        records.iter().for_each(|(session, record)| recording.count(*session, record));
        Self { records, ..recording }
    }

    fn count(&mut self, session: u64, record: &Record) {
        let (handle, blocks) = match record {
            Record::Request(request) => (request.handle, request.blocks.len() as u64),
            Record::Publish(publish) => (publish.handle, publish.blocks.len() as u64),
            _ => return,
        };
        let Some(Recorded { config, most_blocks, longest }) = self.caches.get_mut(&(session, handle)) else {
            return;
        };
        (*most_blocks, *longest) = (*most_blocks + blocks, blocks.max(*longest));
        let writes_through = config.resident.as_ref().is_some_and(|resident| resident.writes_through);
        self.doubts.extend((writes_through || config.tiers.len() > 1).then_some(Doubt::WritesBehind));
        if let Record::Request(request) = record {
            self.requests += 1;
            self.blocks += u64::from(request.wanted.saturating_sub(request.given(config)));
            self.live_hits += u64::from(request.matched.saturating_sub(request.given(config)));
            let was_cut_short = matches!(request.miss, Some(Miss::Deadline | Miss::TierDown));
            self.doubts.extend(was_cut_short.then_some(Doubt::CutShort));
        }
    }

    fn last_resident(&self) -> Option<&CacheConfig> {
        self.caches.values().map(|cache| &cache.config).rfind(|config| config.resident.is_some())
    }

    /// Whether some cache has both resident pages and a store.
    pub fn is_layered(&self) -> bool {
        self.caches.values().any(|cache| cache.config.resident.is_some() && !cache.config.tiers.is_empty())
    }

    /// The tiers that have this place in some cache's store.
    fn tiers_at(&self, place: usize) -> impl DoubleEndedIterator<Item = usize> {
        self.caches.iter().filter_map(move |(&(session, _), cache)| {
            self.tiers.of_cache(session, &cache.config)?.get(place).copied()
        })
    }

    /// The size that was recorded: of the last resident cache, or else of a tier, if that is a directory.
    pub fn size(&self, tier: usize) -> Option<Size> {
        let resident = self.last_resident().map(|config| Size::Blocks(pools::size_of(config)));
        resident.or_else(|| self.budget(tier).map(Size::Bytes))
    }

    fn budget(&self, tier: usize) -> Option<u64> {
        self.tiers.budget(self.tiers_at(tier).next_back()?)
    }

    /// The policy of what `size` gives the size of.
    pub fn policy(&self, tier: usize) -> Policy {
        let resident = self.last_resident().and_then(|config| config.resident.as_ref()?.policy.parse().ok());
        resident.or_else(|| Some(self.tiers.policy(self.tiers_at(tier).next_back()?))).unwrap_or_default()
    }

    /// How many blocks of the mean size a tier holds with this budget.
    pub fn blocks_in(&self, tier: usize, budget: u64) -> Result<u64> {
        self.tiers_at(tier).next_back().map_or(Ok(0), |tier| self.tiers.blocks_in(tier, budget))
    }

    fn hollows(&self, setting: Setting) -> Result<Vec<Hollow>> {
        let resized: BTreeSet<_> = match setting.size {
            Size::Recorded => BTreeSet::new(),
            Size::Blocks(_) if self.last_resident().is_some() => BTreeSet::new(),
            Size::Unlimited => (0..self.tiers.len()).collect(),
            Size::Blocks(_) | Size::Bytes(_) => {
                let resized: BTreeSet<_> = self.tiers_at(setting.tier).collect();
                ensure!(
                    !resized.is_empty(),
                    Invalid,
                    "no recorded cache has a store with a tier {}",
                    setting.tier
                );
                resized
            }
        };
        let size = |tier| if resized.contains(&tier) { setting.size } else { Size::Recorded };
        (0..self.tiers.len()).map(|tier| self.tiers.hollow(tier, size(tier), setting.policy)).collect()
    }

    /// How many blocks the requests find. It calls `on_request` after each.
    pub fn hits(&self, setting: Setting, mut on_request: impl FnMut()) -> Result<Hits> {
        let (mut hollows, mut engines, mut hits) = (self.hollows(setting)?, BTreeMap::new(), Hits::default());
        for (place, &(session, ref record)) in self.records.iter().enumerate() {
            let handle = match record {
                Record::Request(request) => request.handle,
                Record::Publish(publish) => publish.handle,
                &Record::Actions { handle, .. } => handle,
                _ => 0,
            };
            if let Some(recorded) = self.caches.get(&(session, handle)) {
                let engine = match engines.entry((session, handle)) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => {
                        let tiers = self.tiers.of_cache(session, &recorded.config).unwrap_or_default();
                        let own = tiers.iter().map(|&tier| &hollows[tier]);
                        let store = (!tiers.is_empty()).then(|| Store::of_hollows(own));
                        new.insert(Engine::new(recorded, setting, store, tiers)?)
                    }
                };
                let more = engine.play(record, &mut hollows)?;
                hits = Hits { all: hits.all + more.all, resident: hits.resident + more.resident };
                matches!(record, Record::Request(_)).then(&mut on_request);
            } else if let (Some(tier), Record::Actions { actions, .. }) =
                (self.tiers.of((session, handle)), record)
            {
                actions.iter().try_for_each(|action| hollows[tier].act((session, handle), action))?;
            }
            if self.ends[&session] == place {
                engines.retain(|&(its, _), _| its != session);
                hollows.iter_mut().for_each(|hollow| hollow.end_session(session));
            }
        }
        Ok(hits)
    }
}
