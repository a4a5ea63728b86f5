//! One call's search of the store: the greatest length that every space can resume, and pins on its parts.

use std::{ops::Range, sync::Arc};

use rustc_hash::FxHashMap;

use super::{Address, Cache, Stop, query::Wanted, resident::Lengths, sequence::Content};
use crate::{
    ErrorKind, Result,
    key::{Key, Origin, SpaceKind, Variant},
    op::Control,
    store::{Item, Label, MAX_TIERS, Outcome, Pinned, Store},
};

/// How many names to ask about at once. A round trip costs as much as hundreds of names.
const LOCAL_BATCH: usize = 16;
/// Only the last checkpoint is needed, and mostly it is the first that is asked for.
const LOCAL_CHECKPOINT_BATCH: usize = 4;
const REMOTE_BATCH: usize = 512;

/// The slowest tier that a block's shards need and the worst of their variants, or why one is not there.
type Place = std::result::Result<Spot, Stop>;

#[derive(Clone, Copy, Default)]
struct Spot {
    tier: usize,
    is_tainted: bool,
    /// Of the shard that an acquire pins.
    own: Variant,
}

/// A match in blocks.
pub struct Found {
    pub by_tier: [usize; MAX_TIERS],
    /// With the paged spaces alone.
    pub paged: usize,
    pub stop: Stop,
}

impl Found {
    pub fn blocks(&self) -> usize {
        self.by_tier[MAX_TIERS - 1]
    }
}

pub struct StoredPart {
    pub space: u32,
    pub block: usize,
    pub key: Key,
    pub origin: Origin,
    pub pinned: Arc<Pinned>,
}

pub struct Survey<'a> {
    cache: &'a Cache,
    store: &'a Store,
    content: &'a Content,
    wanted: &'a Wanted,
    control: &'a Control,
    /// What the caller has without the store. For a rank, `paged` is of all the paged spaces.
    start: Lengths,
    most: usize,
    /// The answers so far, by space and by the number of their batch.
    places: FxHashMap<(usize, usize), Vec<Place>>,
    /// A failure that hid some object, which tells more than a miss.
    trouble: Option<Stop>,
}

/// Why an item was not found. A failure only shortens a match, unless nothing else could have served.
pub fn stop_at(item: &Item<'_>, result: &Result<()>, is_only_tier: bool) -> Result<Stop> {
    match result.as_ref().err().filter(|_| item.outcome == Outcome::Failed) {
        None => Ok(Stop::Missing),
        Some(error) if error.kind() == ErrorKind::Timeout => Ok(Stop::Deadline),
        Some(error) if error.kind() != ErrorKind::Cancelled && !is_only_tier => Ok(Stop::TierDown),
        Some(error) => Err(error.clone()),
    }
}

impl<'a> Survey<'a> {
    pub fn new(
        (cache, store, control): (&'a Cache, &'a Store, &'a Control),
        content: &'a Content,
        wanted: &'a Wanted,
        start: Lengths,
        most: usize,
    ) -> Self {
        Self {
            cache,
            store,
            content,
            wanted,
            control,
            start,
            most,
            places: FxHashMap::default(),
            trouble: None,
        }
    }

    fn is_only_tier(&self) -> bool {
        self.store.tiers() == 1 && self.cache.resident.is_none()
    }

    fn kind(&self, space: usize) -> SpaceKind {
        self.content.model.spaces[space].kind
    }

    fn spaces(&self, is_paged: bool) -> Vec<usize> {
        let all = self.content.model.stateful().map(|(space, _)| space);
        all.filter(|&space| (self.kind(space) == SpaceKind::Paged) == is_paged).collect()
    }

    /// In blocks.
    fn batch(&self, space: usize) -> usize {
        let local = if self.kind(space).is_paged() { LOCAL_BATCH } else { LOCAL_CHECKPOINT_BATCH };
        let names = if self.store.has_remote_tier() { REMOTE_BATCH } else { local };
        names.div_ceil(self.cache.options.shards as usize)
    }

    /// The first block of a space that the store may be asked for.
    fn first_block(&self, space: usize) -> usize {
        let is_own = self.cache.resident.is_none() || self.content.model.spine == Some(space);
        match self.kind(space) {
            SpaceKind::Paged if is_own => self.start.paged,
            SpaceKind::Paged if self.start.paged == self.start.resumable => self.start.resumable,
            _ => 0,
        }
    }

    /// Whether an object with this metadata may serve as a block.
    fn is_acceptable(&self, block: usize, item: &Item<'_>) -> bool {
        let own =
            |exact: &super::query::Exact| exact.plan.origin((block + 1) * self.content.model.block_tokens);
        self.wanted.exact.as_ref().is_none_or(|exact| own(exact).metadata() == item.metadata.as_bytes())
    }

    /// For each shard of each block, the tier that has this variant.
    fn ask(
        &self,
        space: usize,
        blocks: &[usize],
        variant: Variant,
    ) -> Result<Vec<std::result::Result<usize, Stop>>> {
        let (shards, space) = (self.cache.options.shards, space as u32);
        let name = |key, shard| self.cache.name(self.content.tenant, key, Address { space, shard }, variant);
        let keys = blocks.iter().map(|&block| self.content.chain.key(block));
        let names: Vec<_> = keys.flat_map(|key| (0..shards).map(move |shard| name(key, shard))).collect();
        let mut items: Vec<_> = names.iter().map(|name| Item::new(name.as_name())).collect();
        let (tiers, result) = self.store.locate(&mut items, self.wanted.exact.is_some(), self.control);
        let answer = |(index, (item, tier)): (usize, (&Item<'_>, usize))| match item.outcome {
            Outcome::Done if self.is_acceptable(blocks[index / shards as usize], item) => Ok(Ok(tier)),
            _ => stop_at(item, &result, self.is_only_tier()).map(Err),
        };
        items.iter().zip(tiers).enumerate().map(answer).collect()
    }

    /// Clean objects come first, and a tainted one only stands in for one that is missing.
    fn locate(&self, space: usize, blocks: Range<usize>) -> Result<Vec<Place>> {
        let (shards, blocks) = (self.cache.options.shards as usize, Vec::from_iter(blocks));
        let clean = self.ask(space, &blocks, Variant::Clean)?;
        let is_open = |shards: &[_]| self.wanted.takes_tainted && shards.contains(&Err(Stop::Missing));
        let open = blocks.iter().zip(clean.chunks(shards)).filter(|(_, shards)| is_open(shards));
        let open: Vec<_> = open.map(|(&block, _)| block).collect();
        let tainted = if open.is_empty() { Vec::new() } else { self.ask(space, &open, Variant::Tainted)? };
        let mut tainted = tainted.chunks(shards);
        let place = |clean: &[std::result::Result<usize, Stop>]| {
            let (others, mut spot) = (is_open(clean).then(|| tainted.next()).flatten(), Spot::default());
            for (shard, &answer) in clean.iter().enumerate() {
                let other = others.map(|others| others[shard]).filter(|_| answer == Err(Stop::Missing));
                spot.tier = spot.tier.max(other.unwrap_or(answer)?);
                spot.is_tainted |= other.is_some();
                if other.is_some() && shard == self.wanted.shard as usize {
                    spot.own = Variant::Tainted;
                }
            }
            Ok(spot)
        };
        Ok(clean.chunks(shards).map(place).collect())
    }

    /// Where the answer for a block is kept. It asks the store only if it may.
    fn entry(&mut self, space: usize, block: usize, may_ask: bool) -> Result<Option<&mut Place>> {
        let (first, batch) = (self.first_block(space), self.batch(space));
        let number = (block - first) / batch;
        if may_ask && !self.places.contains_key(&(space, number)) {
            let start = first + number * batch;
            let places = self.locate(space, start..self.most.min(start + batch))?;
            self.places.insert((space, number), places);
        }
        Ok(self.places.get_mut(&(space, number)).map(|places| &mut places[(block - first) % batch]))
    }

    /// Whether the tiers up to `slowest` have a block. Only a search of all tiers asks the store.
    fn place(&mut self, space: usize, block: usize, slowest: usize) -> Result<Place> {
        let may_ask = slowest + 1 == self.store.tiers();
        let place = self.entry(space, block, may_ask)?.map_or(Err(Stop::Missing), |place| *place);
        if let Err(stop @ (Stop::Deadline | Stop::TierDown)) = place {
            self.trouble = self.trouble.filter(|&known| known == Stop::Deadline).or(Some(stop));
        }
        Ok(place.and_then(|spot| if spot.tier <= slowest { Ok(spot) } else { Err(Stop::Missing) }))
    }

    /// How far the paged spaces go without a gap, and the space that has none there.
    fn paged_reach(&mut self, slowest: usize) -> Result<(usize, Option<usize>)> {
        let (mut end, mut short) = (self.most, None);
        for space in self.spaces(true) {
            let mut block = self.first_block(space);
            while block < end && self.place(space, block, slowest)?.is_ok() {
                block += 1;
            }
            if block < end {
                (end, short) = (block, Some(space));
            }
        }
        Ok((end, short))
    }

    /// Lowers a length until every space accepts it. That is not the least of their longest, since a
    /// checkpoint serves only its own length.
    fn resumable(&mut self, mut end: usize, slowest: usize) -> Result<usize> {
        let (sparse, model) = (self.spaces(false), &self.content.model);
        'lengths: while end > self.start.resumable {
            if !self.wanted.can_end_at(end * model.block_tokens) {
                end -= 1;
                continue;
            }
            for &space in &sparse {
                for block in model.needed(space, end).rev() {
                    if self.place(space, block, slowest)?.is_err() {
                        end = block;
                        continue 'lengths;
                    }
                }
            }
            break;
        }
        Ok(end.max(self.start.resumable))
    }

    /// Whether a request that takes only clean state was refused this block for its taint.
    fn is_only_tainted(&self, space: usize, block: usize) -> bool {
        let answers = (!self.wanted.takes_tainted).then(|| self.ask(space, &[block], Variant::Tainted));
        answers.and_then(Result::ok).is_some_and(|answers| answers.iter().any(|answer| answer.is_ok()))
    }

    /// At the deadline it gives what it has.
    pub fn longest(&mut self) -> Result<Found> {
        let mut by_tier = [0; MAX_TIERS];
        let last = self.store.tiers() - 1;
        let (reach, short) = self.paged_reach(last)?;
        by_tier[last..].fill(self.resumable(reach, last)?);
        for (tier, blocks) in by_tier.iter_mut().enumerate().take(last) {
            let reach = self.paged_reach(tier)?.0;
            *blocks = self.resumable(reach, tier)?;
        }
        let blocks = by_tier[last];
        let paged = if self.spaces(true).is_empty() { self.start.paged } else { reach }.max(blocks);
        let lacking = match self.spaces(false).first() {
            Some(&space) if blocks < reach => Some((space, reach - 1)),
            _ => short.map(|space| (space, reach)),
        };
        let stop = match (self.trouble, lacking) {
            (Some(trouble), _) => trouble,
            (_, Some((space, block))) if self.is_only_tainted(space, block) => Stop::Tainted,
            _ if blocks < paged && !self.spaces(false).is_empty() => Stop::NoCheckpoint,
            _ => Stop::Missing,
        };
        Ok(Found { by_tier, paged, stop })
    }

    /// The objects that a length needs from the store, by space and block.
    fn needs(&self, blocks: usize) -> Vec<(usize, usize)> {
        let model = &self.content.model;
        let of = |(space, _)| {
            let needed = model.needed(space, blocks);
            (needed.start.max(self.first_block(space))..needed.end).map(move |block| (space, block))
        };
        if blocks > self.start.resumable { model.stateful().flat_map(of).collect() } else { Vec::new() }
    }

    /// An object's family matters only if it may be copied to another tier.
    fn label(&mut self, space: usize, block: usize, variant: Variant) -> Result<Label> {
        let (tenant, chain) = (self.content.tenant, &self.content.chain);
        let address = Address { space: space as u32, shard: self.wanted.shard };
        if self.store.tiers() == 1 {
            return Ok(Label::named(self.cache.name(tenant, chain.key(block), address, variant)));
        }
        let previous = block.checked_sub(1).filter(|&block| block >= self.first_block(space));
        let previous = previous.map(|block| self.entry(space, block, false)).transpose()?.flatten();
        let its_variant = previous.and_then(|place| place.ok()).map_or(Variant::Clean, |spot| spot.own);
        let parent = block.checked_sub(1).map(|block| (chain.key(block), its_variant));
        Ok(self.cache.label_of(tenant, (chain.key(block), variant), parent, address))
    }

    /// Pins these objects, and strikes out those that it cannot. Says whether it got them all.
    fn pin_more(
        &mut self,
        wanted: &[(usize, usize)],
        held: &mut FxHashMap<(usize, usize), StoredPart>,
    ) -> Result<bool> {
        let (chain, last) = (&self.content.chain, self.store.tiers() - 1);
        let (mut labels, mut spots) = (Vec::with_capacity(wanted.len()), Vec::with_capacity(wanted.len()));
        held.reserve(wanted.len());
        for &(space, block) in wanted {
            let spot = self.place(space, block, last)?.unwrap_or_default();
            labels.push(self.label(space, block, spot.own)?);
            spots.push(spot);
        }
        let mut items: Vec<_> = labels.iter().map(Label::item).collect();
        let (pins, result) = self.store.pin(&mut items, self.control);
        let mut has_all = true;
        for (((&(space, block), spot), item), pinned) in wanted.iter().zip(spots).zip(&items).zip(pins) {
            if let Some(pinned) = pinned.filter(|_| self.is_acceptable(block, item)).map(Arc::new) {
                let origin = Origin::stored(item.metadata.as_bytes(), spot.is_tainted);
                held.insert(
                    (space, block),
                    StoredPart { space: space as u32, block, key: chain.key(block), origin, pinned },
                );
            } else {
                let stop = stop_at(item, &result, self.is_only_tier())?;
                self.entry(space, block, false)?.into_iter().for_each(|place| *place = Err(stop));
                has_all = false;
            }
        }
        Ok(has_all)
    }

    /// The longest match that it can pin in every space, and its parts by space and block.
    pub fn pin(&mut self) -> Result<(Found, Vec<StoredPart>)> {
        let mut held = FxHashMap::default();
        loop {
            let found = self.longest()?;
            let needs = self.needs(found.blocks());
            let lacking: Vec<_> = needs.iter().copied().filter(|part| !held.contains_key(part)).collect();
            if lacking.is_empty() || self.pin_more(&lacking, &mut held)? {
                return Ok((found, needs.iter().filter_map(|part| held.remove(part)).collect()));
            }
        }
    }
}
