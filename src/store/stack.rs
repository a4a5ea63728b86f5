//! Tiers, fastest first: reads fall through and promote, and writes go behind.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst, fence},
    },
    time::Duration,
};

use smallvec::SmallVec;

use super::{Eviction, Item, Outcome, StoreOptions, level::Level, tier::Items, url::TierUrl};
use crate::{Result, error::ensure, key::Name, memory::Copier, op::Control, records::record::Removal};

/// How long a read waits for a directory's lock to leave a copy there, beside the time to copy.
const PATIENCE: Duration = Duration::from_millis(20);

pub fn patience(bytes: u64) -> Duration {
    PATIENCE + Duration::from_micros(bytes >> 7)
}

pub type Refs<'b, 'a> = SmallVec<[&'b mut Item<'a>; 4]>;

pub struct Stack {
    pub levels: Vec<Arc<Level>>,
    pub copier: Arc<Copier>,
    pub timeout: Duration,
    pub pulls: super::hold::Pulls,
    /// Rises as each purge, reject or eviction ends. What was read before then is not promoted.
    removals: AtomicU64,
}

/// A moment before a read. It changes with this handle's removals, and any handle's purge of a directory.
#[derive(Clone, Copy, PartialEq)]
pub struct Epoch(u64);

impl Outcome {
    /// Whether no slower tier need be asked.
    pub(super) fn settles(self) -> bool {
        matches!(self, Self::Done | Self::WrongSize)
    }

    /// Of two tiers that did not settle an item, the answer that tells more. A failure is never a miss.
    fn or_worse(self, other: Self) -> Self {
        let order = [Self::Failed, Self::Damaged, Self::WriteLimit];
        order.into_iter().find(|&worse| self == worse || other == worse).unwrap_or(other)
    }
}

impl Stack {
    pub fn new(levels: Vec<Arc<Level>>, options: &StoreOptions) -> Self {
        Self {
            levels,
            copier: Arc::new(Copier::new(options.copy_threads)),
            timeout: options.timeout,
            pulls: super::hold::Pulls::new(),
            removals: AtomicU64::new(0),
        }
    }

    pub fn connect(urls: &[TierUrl], options: &StoreOptions) -> Result<Arc<Self>> {
        let mut stack = Self::new(Vec::new(), options);
        let connected = urls.iter().enumerate().try_for_each(|(index, url)| {
            let level = Level::connect(url, options, &stack.copier, index + 1 == urls.len())?;
            let is_new = urls[..index].iter().all(|other| other != url);
            stack.levels.push(level);
            ensure!(is_new, Invalid, "the store URL names tier {} twice", stack.levels[index].label);
            Ok(())
        });
        let any_up =
            || stack.levels.iter().map(|level| level.check_up()).reduce(Result::or).unwrap_or(Ok(()));
        connected.and_then(|()| any_up()).inspect_err(|_| stack.close(&Control::new(options.timeout)))?;
        Ok(Arc::new(stack))
    }

    pub fn epoch(&self) -> Epoch {
        let purges = self.levels.iter().flat_map(|level| &level.local).map(|local| local.purges());
        Epoch(purges.fold(self.removals.load(SeqCst), u64::wrapping_add))
    }

    /// Offers the items to each level in turn, until each is settled. It is an error only if some item is
    /// left as failed.
    pub fn fall_through<'a>(
        &self,
        items: &mut [Item<'a>],
        mut visit: impl FnMut(usize, &Arc<Level>, &mut Items<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        let mut open: Refs<'_, 'a> = items.iter_mut().collect();
        let mut result = visit(0, &self.levels[0], &mut open);
        for (index, level) in self.levels.iter().enumerate().skip(1) {
            open.retain(|item| !item.outcome.settles());
            if open.is_empty() {
                return Ok(());
            }
            let before: SmallVec<[Outcome; 16]> = open.iter().map(|item| item.outcome).collect();
            result = result.and(visit(index, level, &mut open));
            for (item, before) in open.iter_mut().zip(before).filter(|(item, _)| !item.outcome.settles()) {
                item.outcome = before.or_worse(item.outcome);
            }
        }
        if open.iter().any(|item| item.outcome == Outcome::Failed) { result } else { Ok(()) }
    }

    pub fn exists(&self, items: &mut [Item<'_>], control: &Control) -> Result<()> {
        self.fall_through(items, |_, level, items| {
            level.run(items, |tier, items| tier.exists(items, control))
        })
    }

    /// As `fall_through`, over the levels that pass `is_source` alone.
    pub fn fall_through_some<'a>(
        &self,
        items: &mut [Item<'a>],
        is_source: impl Fn(usize, &Arc<Level>) -> bool,
        mut visit: impl FnMut(usize, &Arc<Level>, &mut Items<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        self.fall_through(items, |index, level, items| {
            if is_source(index, level) {
                return visit(index, level, items);
            }
            items.iter_mut().for_each(|item| item.outcome = Outcome::Missing);
            Ok(())
        })
    }

    pub fn get(self: &Arc<Self>, items: &mut [Item<'_>], control: &Control) -> Result<()> {
        let epoch = self.epoch();
        self.fall_through(items, |index, level, items| {
            let result = level.get(items, control);
            if self.levels.len() > 1 {
                let mut hits: Refs<'_, '_> = items
                    .iter_mut()
                    .map(|item| &mut **item)
                    .filter(|item| item.outcome == Outcome::Done)
                    .collect();
                hits.iter().for_each(|item| self.refresh_below(index, item.name));
                self.promote(index, &mut hits, epoch, control);
            }
            result
        })
    }

    pub fn refresh_below(&self, index: usize, name: Name<'_>) {
        self.levels[index + 1..].iter().flat_map(|level| &level.local).for_each(|local| local.refresh(name));
    }

    /// Copies what was read from a level to the faster ones: at once to a first that is local, and behind
    /// to the rest. It only saves time, so a failure is passed over.
    pub fn promote(
        self: &Arc<Self>,
        source: usize,
        hits: &mut Items<'_, '_>,
        epoch: Epoch,
        control: &Control,
    ) {
        let first = &self.levels[0];
        if source > 0
            && !hits.is_empty()
            && first.local.as_ref().is_some_and(|local| local.can_write(&control.step(PATIENCE)))
            && let Some(_copying) = first.copying.try_read()
            && self.epoch() == epoch
        {
            let bytes: u64 = hits.iter().map(|item| item.size).sum();
            let control = control.step(patience(bytes));
            let _ = first.copy_from(&self.levels[source], hits, &control);
            // Another handle's purge sees the copies, or this sees that it has begun.
            fence(SeqCst);
            if self.epoch() != epoch {
                hits.iter().for_each(|item| _ = first.tier.remove(item.name, &control));
            }
            hits.iter_mut().for_each(|item| item.outcome = Outcome::Done);
        }
        let rest = usize::from(first.local.is_some()).min(source)..source;
        hits.iter().for_each(|item| self.write_behind(item, source, rest.clone()));
    }

    /// Marks as done the items that a slower directory has, so that the first writer still wins after a
    /// faster tier has evicted its bytes. Asking a server would stall the put.
    pub fn not_stored_below<'b, 'a>(&self, index: usize, items: &'b mut Items<'_, 'a>) -> Refs<'b, 'a> {
        let below = || self.levels[index + 1..].iter().flat_map(|level| &level.local);
        let is_new = |item: &Item<'_>| below().all(|local| local.look_up(&mut Item::new(item.name)).is_err());
        items.iter_mut().for_each(|item| item.outcome = Outcome::Done);
        items.iter_mut().map(|item| &mut **item).filter(|item| is_new(item)).collect()
    }

    /// Each object goes to the fastest tier that takes it, and from there to the slower ones.
    pub fn put(self: &Arc<Self>, items: &mut [Item<'_>], control: &Control) -> Result<()> {
        items.iter_mut().for_each(|item| item.size = item.bytes.len());
        self.fall_through(items, |index, level, items| {
            let result = level.put(&mut self.not_stored_below(index, items), control);
            let stored = items.iter().filter(|item| item.outcome == Outcome::Done);
            stored.for_each(|item| self.write_behind(item, index, index + 1..self.levels.len()));
            result
        })
    }

    /// Runs `remove` while nothing is copied between tiers, and keeps what was read before from being promoted.
    pub fn without_copies<T>(&self, control: &Control, remove: impl FnOnce() -> Result<T>) -> Result<T> {
        let stop = |level: &'_ Arc<Level>| {
            control.retry(|wait| level.copying.try_write_arc_for(wait)).map_err(|error| level.named(error))
        };
        let _stopped = self.levels.iter().rev().map(stop).collect::<Result<SmallVec<[_; 4]>>>()?;
        let result = remove();
        self.removals.fetch_add(1, SeqCst);
        result
    }

    /// Removes an object from every tier that can be reached, whoever is using it.
    pub fn remove(&self, name: Name<'_>, control: &Control) -> Result<()> {
        let remove = |level: &Arc<Level>| {
            level.run(&mut [&mut Item::new(name)], |tier, _| tier.remove(name, control))?;
            if level.local.is_none() {
                level.observer.evicted(name.as_bytes(), 0, Removal::Rejected);
            }
            Ok(())
        };
        let remove_all = || self.levels.iter().rev().map(remove).fold(Ok(()), Result::and);
        // A copy that is stuck on one tier must not keep the object in the others.
        self.without_copies(control, remove_all).or_else(|_| remove_all())
    }

    /// It stops at the first tier in which the object is pinned.
    pub fn evict(&self, name: Name<'_>, control: &Control) -> Result<Eviction> {
        self.without_copies(control, || self.evict_in_turn(name, control))
    }

    fn evict_in_turn(&self, name: Name<'_>, control: &Control) -> Result<Eviction> {
        let mut first = Eviction::Missing;
        for level in &self.levels {
            let (mut item, mut eviction) = (Item::new(name), Eviction::Missing);
            level.run(&mut [&mut item], |tier, items| {
                if let Some(local) = &level.local {
                    return local.evict(name, control).map(|outcome| eviction = outcome);
                }
                tier.exists(items, control)?;
                if items[0].outcome == Outcome::Done {
                    eviction = Eviction::Evicted { objects: 1, bytes: items[0].size };
                    level.observer.evicted(name.as_bytes(), items[0].size, Removal::Asked);
                }
                tier.remove(name, control)
            })?;
            match eviction {
                Eviction::Pinned => return Ok(eviction),
                _ if first == Eviction::Missing => first = eviction,
                _ => {}
            }
        }
        Ok(first)
    }

    pub fn close(&self, control: &Control) {
        self.levels.iter().for_each(|level| level.close(control));
    }
}
