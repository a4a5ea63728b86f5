//! The tiers of a recording, each once however many processes opened it, and their shapes at other sizes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rustc_hash::FxHashSet;

use super::{Doubt, Handle, Size};
use crate::{
    Result,
    policy::Policy,
    records::{
        Record,
        action::Action,
        record::{CacheConfig, DirectoryConfig, TierConfig},
    },
    store::{Aliases, Hollow, Shape},
};

struct Tier {
    /// A server has none, and is replayed as if it never evicted.
    directory: Option<DirectoryConfig>,
    aliases: Arc<Aliases>,
    /// What all its objects would take together.
    total: Shape,
    /// How many blocks those are of.
    blocks: u64,
}

pub struct Tiers {
    all: Vec<Tier>,
    by_handle: BTreeMap<Handle, usize>,
}

impl Tier {
    fn recorded(&self) -> Option<Shape> {
        let directory = self.directory.as_ref()?;
        Some(Shape {
            pages: directory.capacity_bytes / Shape::PAGE_BYTES,
            entries: directory.max_objects.into(),
        })
    }

    fn blocks_in(&self, shape: Shape) -> u64 {
        let fitting = |room: u64, total: u64| room.saturating_mul(self.blocks) / total.max(1);
        fitting(shape.pages, self.total.pages).min(fitting(shape.entries, self.total.entries))
    }

    /// The recorded shape, with the room of some blocks added or taken away.
    fn for_blocks(&self, blocks: u64) -> Shape {
        let recorded = self.recorded().unwrap_or(Shape { pages: 0, entries: 0 });
        let room = |blocks: u64, total: u64| blocks.saturating_mul(total).div_ceil(self.blocks);
        let resize = |had: u64, total| {
            had.saturating_sub(room(self.blocks_in(recorded), total))
                .saturating_add(room(blocks, total))
                .max(1)
        };
        Shape {
            pages: resize(recorded.pages, self.total.pages),
            entries: resize(recorded.entries, self.total.entries),
        }
    }

    /// A directory whose URL gave `objects` keeps them in proportion.
    fn for_budget(&self, budget: u64) -> Result<Shape> {
        let chosen =
            self.directory.as_ref().filter(|it| Shape::of(it.budget_bytes, None).ok() != self.recorded());
        let in_proportion = |it: &DirectoryConfig| {
            (u128::from(it.max_objects) * u128::from(budget)).div_ceil(it.budget_bytes.max(1).into()) as u64
        };
        Shape::of(budget, chosen.map(in_proportion))
    }
}

impl Tiers {
    pub fn new(
        configs: &[(Handle, &TierConfig)],
        records: &[(u64, Record)],
        doubts: &mut BTreeSet<Doubt>,
    ) -> Self {
        let (mut tiers, mut known) = (Self { all: Vec::new(), by_handle: BTreeMap::new() }, BTreeMap::new());
        for &(handle, TierConfig { tier, directory, .. }) in configs {
            let place = known.entry(directory.as_ref().map(|it| it.id.0).ok_or(tier)).or_insert_with(|| {
                let doubt = |it: &DirectoryConfig| (!it.was_new).then_some(Doubt::UsedDirectory);
                doubts.extend(directory.as_ref().map_or(Some(Doubt::Server), doubt));
                let (aliases, total) = (Arc::default(), Shape { pages: 0, entries: 0 });
                tiers.all.push(Tier { directory: directory.clone(), aliases, total, blocks: 1 });
                tiers.all.len() - 1
            });
            tiers.by_handle.insert(handle, *place);
        }
        tiers.survey(records);
        tiers
    }

    /// Finds each tier's objects, and the blocks of the caches that use it.
    fn survey(&mut self, records: &[(u64, Record)]) {
        let stores = records.iter().filter_map(|(session, record)| match record {
            Record::Cache(config) => Some(((*session, config.handle), self.of_cache(*session, config)?)),
            _ => None,
        });
        let (stores, mut blocks) = (BTreeMap::from_iter(stores), vec![FxHashSet::default(); self.len()]);
        for &(session, ref record) in records {
            let (handle, keys) = match record {
                Record::Request(it) => (it.handle, &it.blocks[..it.blocks.len().min(it.matched as usize)]),
                Record::Publish(it) => (it.handle, &it.blocks[..]),
                Record::Actions { handle, actions } => {
                    self.of((session, *handle)).into_iter().for_each(|tier| self.add_objects(tier, actions));
                    continue;
                }
                _ => continue,
            };
            stores.get(&(session, handle)).into_iter().flatten().for_each(|&tier| blocks[tier].extend(keys));
        }
        let counts = blocks.iter().map(|keys: &FxHashSet<&_>| keys.len().max(1) as u64);
        self.all.iter_mut().zip(counts).for_each(|(tier, count)| tier.blocks = count);
    }

    fn add_objects(&mut self, tier: usize, actions: &[Action]) {
        let Tier { aliases, total, .. } = &mut self.all[tier];
        let aliases = Arc::make_mut(aliases);
        for action in actions {
            if let Action::Use { object, .. } | Action::Reserve { object, .. } = action
                && aliases.insert(object.id, object.hash).is_none()
            {
                total.pages = total.pages.saturating_add(object.bytes.div_ceil(Shape::PAGE_BYTES));
                total.entries += 1;
            }
        }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn of(&self, handle: Handle) -> Option<usize> {
        self.by_handle.get(&handle).copied()
    }

    /// Fastest first. `None` if the recording has lost one's configuration.
    pub fn of_cache(&self, session: u64, config: &CacheConfig) -> Option<Vec<usize>> {
        config.tiers.iter().map(|&handle| self.of((session, handle))).collect()
    }

    pub fn budget(&self, tier: usize) -> Option<u64> {
        self.all[tier].directory.as_ref().map(|directory| directory.budget_bytes)
    }

    pub fn policy(&self, tier: usize) -> Policy {
        self.all[tier].directory.as_ref().and_then(|it| it.policy.parse().ok()).unwrap_or_default()
    }

    pub fn blocks_in(&self, tier: usize, budget: u64) -> Result<u64> {
        self.all[tier].for_budget(budget).map(|shape| self.all[tier].blocks_in(shape))
    }

    pub fn hollow(&self, place: usize, size: Size, policy: Option<Policy>) -> Result<Hollow> {
        let tier = &self.all[place];
        let shape = match size {
            Size::Recorded => tier.recorded(),
            Size::Blocks(blocks) => Some(tier.for_blocks(blocks)),
            Size::Bytes(budget) => Some(tier.for_budget(budget)?),
            Size::Unlimited => None,
        };
        // One that is never half full evicts nothing, and a small table does the same.
        let may_evict =
            |shape: &Shape| shape.pages / 2 < tier.total.pages || shape.entries / 2 < tier.total.entries;
        Hollow::new(shape.filter(may_evict), policy.unwrap_or(self.policy(place)), tier.aliases.clone())
    }
}
