//! Matching a sequence against the store, through every tier.

use std::{ops::Range, sync::Arc};

use super::{Address, Cache, Lease, Sequence};
use crate::{
    ErrorKind, Result,
    key::SpaceKind,
    op::Control,
    store::{Item, Label, Outcome},
};

/// How many names to ask about at once. A round trip costs as much as hundreds of names.
const LOCAL_WINDOW: usize = 16;
const REMOTE_WINDOW: usize = 512;

/// Why a match is no longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It has every whole block before the last token.
    Complete,
    Missing,
    Deadline,
    /// A tier that may have more could not be asked.
    TierDown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    pub n_tokens: usize,
    pub stop: Stop,
}

impl Cache {
    fn is_chain(&self) -> bool {
        self.kind(Address::default()) == SpaceKind::Blocks
    }

    /// The engine needs one token to compute, because stored state holds no logits.
    fn usable_blocks(&self, sequence: &Sequence) -> usize {
        sequence.n_tokens.saturating_sub(1) / self.block_tokens()
    }

    fn found(&self, sequence: &Sequence, blocks: usize, stop: Stop) -> Match {
        let stop = if blocks == self.usable_blocks(sequence) { Stop::Complete } else { stop };
        Match { n_tokens: blocks * self.block_tokens(), stop }
    }

    /// Why an item was not found. A failure only shortens a match, unless no other tier could have served.
    fn stop_at(&self, item: &Item<'_>, result: &Result<()>) -> Result<Stop> {
        match result.as_ref().err().filter(|_| item.outcome == Outcome::Failed) {
            None => Ok(Stop::Missing),
            Some(error) if error.kind() == ErrorKind::Timeout => Ok(Stop::Deadline),
            Some(error) if error.kind() != ErrorKind::Cancelled && self.store.tiers() > 1 => {
                Ok(Stop::TierDown)
            }
            Some(error) => Err(error.clone()),
        }
    }

    /// For each block, `None` if every shard is there, and otherwise why not.
    fn gaps(
        &self,
        sequence: &Sequence,
        blocks: Range<usize>,
        control: &Control,
    ) -> Result<Vec<Option<Stop>>> {
        let shards = self.options.shards;
        let addresses = blocks
            .flat_map(|block| (0..shards).map(move |shard| (block, Address { shard, ..Address::default() })));
        let names: Vec<_> = addresses
            .map(|(block, address)| self.name(sequence.tenant, sequence.keys[block], address))
            .collect();
        let mut items: Vec<_> = names.iter().map(|name| Item::new(name.as_name())).collect();
        let result = control.check().and_then(|_| self.store.contains(&mut items, control));
        let gap = |shards: &[Item<'_>]| {
            shards
                .iter()
                .find(|item| item.outcome != Outcome::Done)
                .map(|item| self.stop_at(item, &result))
                .transpose()
        };
        items.chunks(shards as usize).map(gap).collect()
    }

    /// The longest clean prefix of at most `most` blocks. At the deadline it gives what it has.
    fn search(&self, sequence: &Sequence, most: usize, control: &Control) -> Result<(usize, Stop)> {
        self.check_sequence(sequence)?;
        let names = if self.store.has_remote_tier() { REMOTE_WINDOW } else { LOCAL_WINDOW };
        let window = names.div_ceil(self.options.shards as usize);
        let mut windows = (0..most).step_by(window).map(|start| start..most.min(start + window));
        if self.is_chain() {
            for blocks in windows {
                let mut gaps = blocks.clone().zip(self.gaps(sequence, blocks, control)?);
                if let Some(first_gap) = gaps.find_map(|(block, gap)| Some((block, gap?))) {
                    return Ok(first_gap);
                }
            }
            return Ok((most, Stop::Missing));
        }
        // Of checkpoints, the last one is all that is needed.
        let mut stop = Stop::Missing;
        while let Some(blocks) = windows.next_back().filter(|_| stop != Stop::Deadline) {
            for (block, gap) in blocks.clone().zip(self.gaps(sequence, blocks, control)?).rev() {
                match gap {
                    None => return Ok((block + 1, stop)),
                    Some(Stop::Missing) => {}
                    Some(other) => stop = other,
                }
            }
        }
        Ok((0, stop))
    }

    /// Advice only: it pins nothing and reads no payload.
    pub fn find(&self, sequence: &Sequence, control: &Control) -> Result<Match> {
        let (blocks, stop) = self.search(sequence, self.usable_blocks(sequence), control)?;
        Ok(self.found(sequence, blocks, stop))
    }

    /// Matches, and pins one shard of what it found, pulling it from a server if it must.
    pub fn acquire(&self, sequence: &Sequence, shard: u32, control: &Control) -> Result<(Match, Lease)> {
        let address = Address { shard, ..Address::default() };
        self.check_address(address)?;
        let mut most = self.usable_blocks(sequence);
        loop {
            let (blocks, mut stop) = self.search(sequence, most, control)?;
            let first = if self.is_chain() { 0 } else { blocks.saturating_sub(1) };
            let labels: Vec<_> = (first..blocks).map(|block| self.label(sequence, block, address)).collect();
            let mut items: Vec<_> = labels.iter().map(Label::item).collect();
            let (pins, result) = self.store.pin(&mut items, control);
            let pins: Vec<_> = pins.into_iter().map_while(|pinned| pinned.map(Arc::new)).collect();
            if let Some(lost) = items.get(pins.len()) {
                stop = self.stop_at(lost, &result)?;
                if !self.is_chain() && stop != Stop::Deadline {
                    most = first;
                    continue;
                }
            }
            let blocks = if pins.is_empty() { 0 } else { first + pins.len() };
            return Ok((self.found(sequence, blocks, stop), Lease::new(self.store.clone(), pins)));
        }
    }
}
