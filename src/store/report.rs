//! Reports on one tier of a store: what it holds, how it is, and whether it is whole.

use std::sync::Arc;

use super::{Item, Listing, Medium, Outcome, Stats, Store, Verification, level::Level, stack::Refs};
use crate::{Result, error::error, key::NameBuf, op::Control};

#[derive(Clone, Debug)]
pub struct TierStats {
    pub label: String,
    pub medium: Medium,
    pub is_down: bool,
    /// This handle's writes behind to the tier: those still to come, and those that it gave up.
    pub queued_writes: u64,
    pub dropped_writes: u64,
    /// For a directory.
    pub contents: Option<Stats>,
}

impl Store {
    fn level(&self, tier: usize) -> Result<&Arc<Level>> {
        let levels = &self.0.stack.levels;
        levels.get(tier).ok_or_else(|| error!(Invalid, "tier is {tier}, and the store has {}", levels.len()))
    }

    fn remote_names(&self, level: &Level, control: &Control) -> Result<Vec<NameBuf>> {
        level.check_reachable(&control.step(self.0.stack.timeout))?;
        level.tier.names(control).map_err(|error| level.named(error))
    }

    pub fn stats(&self, tier: usize, control: &Control) -> Result<TierStats> {
        let level = self.level(tier)?;
        let (queued_writes, dropped_writes) = level.backlog.counts();
        Ok(TierStats {
            label: level.label.clone(),
            medium: level.medium,
            is_down: level.check_up().is_err(),
            queued_writes,
            dropped_writes,
            contents: level.local.as_ref().map(|local| local.stats(control)).transpose()?,
        })
    }

    /// Every object, in no order. It reads no payload.
    pub fn list(&self, tier: usize, control: &Control) -> Result<Vec<Listing>> {
        let level = self.level(tier)?;
        if let Some(local) = &level.local {
            return Ok(local.list().collect());
        }
        let names = self.remote_names(level, control)?;
        let mut items: Vec<_> = names.iter().map(|name| Item::new(name.as_name())).collect();
        level.run(&mut items.iter_mut().collect::<Refs<'_, '_>>(), |tier, items| {
            tier.exists(items, control)
        })?;
        let listing = |item: &Item<'_>| Listing {
            name: item.name.as_bytes().to_vec(),
            size: item.size,
            metadata: item.metadata,
            ..Listing::default()
        };
        Ok(items.iter().filter(|item| item.outcome == Outcome::Done).map(listing).collect())
    }

    /// Checks every object, and a directory's table, and drops what is damaged.
    pub fn verify(&self, tier: usize, control: &Control) -> Result<Verification> {
        let level = self.level(tier)?;
        if let Some(local) = &level.local {
            return local.verify(self.0.stack.timeout, control);
        }
        let mut report = Verification::default();
        for name in self.remote_names(level, control)? {
            let mut items = [Item::new(name.as_name())];
            self.0.stack.hold(&mut items, |index, _| index == tier, None, control).1?;
            match items[0].outcome {
                Outcome::Done => {
                    report.good_objects += 1;
                    report.good_bytes += items[0].size;
                }
                Outcome::Damaged => report.damaged_names.push(name.as_name().as_bytes().to_vec()),
                _ => {}
            }
        }
        Ok(report)
    }
}
