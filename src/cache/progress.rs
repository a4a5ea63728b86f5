//! How far each space of a sequence is valid, and how it got there.

use std::{ops::Range, sync::Arc};

use smallvec::SmallVec;

use super::{Match, Model, budget::PartId, resident::Hold, sequence::Content, tag::Tag};
use crate::{
    Result,
    error::{ensure, error},
    key::{Compute, Digest, Provenance},
    op::Turn,
};

/// One batch of a sequence's tokens, which the engine has computed.
#[derive(Clone, Debug)]
pub struct Step {
    pub compute: Compute,
    /// State past their start is dropped first.
    pub tokens: Range<usize>,
    /// The engine keeps a copy of the ring and recurrent state at their end.
    pub is_captured: bool,
    pub is_lossy: bool,
}

impl Step {
    pub fn prefill(tokens: Range<usize>) -> Self {
        Self { compute: Compute::Prefill, tokens, is_captured: false, is_lossy: false }
    }
}

/// State that lives only in an export.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Demoted {
    pub tokens: Range<usize>,
    /// The envelope's number for it.
    pub encoding: u32,
    /// The export's, so that no other can take its place.
    pub checksum: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpaceStatus {
    pub valid_tokens: usize,
    pub demoted_tokens: usize,
    pub generation: u64,
    pub last_boundary: usize,
    pub next_checkpoint: Option<usize>,
    pub is_tainted: bool,
    pub provenance: Digest,
}

#[derive(Clone, Default)]
pub(super) struct SpaceProgress {
    /// The tokens that have state. Only a window's start can be above 0.
    pub valid: Range<usize>,
    pub generation: u64,
    /// The lengths at which it was captured, in order.
    pub boundaries: Vec<usize>,
    /// In order.
    pub demoted: Vec<Demoted>,
    pub is_in_transit: bool,
}

impl SpaceProgress {
    pub fn capture(&mut self, n_tokens: usize) {
        if let Err(place) = self.boundaries.binary_search(&n_tokens) {
            self.boundaries.insert(place, n_tokens);
        }
    }

    /// Whether the engine can have the whole state of a ring or recurrent space at this length.
    pub fn has_state_at(&self, n_tokens: usize) -> bool {
        n_tokens == self.valid.end || self.boundaries.binary_search(&n_tokens).is_ok()
    }

    pub fn check_not_demoted(&self, space: usize, tokens: &Range<usize>) -> Result<()> {
        let overlaps = |range: &&Range<usize>| range.start < tokens.end && tokens.start < range.end;
        match self.demoted.iter().map(|demoted| &demoted.tokens).find(overlaps) {
            Some(Range { start, end }) => Err(error!(
                Invalid,
                "tokens {start} to {end} of space {space} are demoted; promote them first"
            )),
            None => Ok(()),
        }
    }

    /// Makes it a space with only this state.
    pub fn replace(&mut self, valid: Range<usize>, is_boundary: bool) {
        let boundaries = Vec::from_iter(is_boundary.then_some(valid.end));
        *self = Self { valid, generation: self.generation + 1, boundaries, demoted: Vec::new(), ..*self };
    }
}

#[derive(Default)]
pub(super) struct Progress {
    pub tag: Tag,
    pub hold: Option<Hold>,
    /// Taken over from a lease whose parts are loaded, and not yet published.
    pub loading: Option<Arc<Turn<PartId>>>,
    pub spaces: SmallVec<[SpaceProgress; 1]>,
    pub provenance: Provenance,
    /// How far the paged spaces alone went in the last acquire.
    pub branch: usize,
    /// Lengths, demoted ranges and taint are one shard's: the first that an operation moved.
    pub shard: Option<u32>,
    pub is_stepping: bool,
    /// The engine reports its steps, so state that none of them made does not exist.
    pub is_tracked: bool,
}

impl Progress {
    pub fn new(model: &Model) -> Self {
        Self { spaces: model.spaces.iter().map(|_| SpaceProgress::default()).collect(), ..Self::default() }
    }

    pub fn check_idle(&self) -> Result<()> {
        match self.spaces.iter().position(|space| space.is_in_transit) {
            Some(space) => Err(error!(Busy, "an operation is running on space {space} of the sequence")),
            None => Ok(()),
        }
    }

    pub fn fork(&self) -> Result<Self> {
        self.check_idle()?;
        Ok(Self {
            hold: self.hold.as_ref().map(Hold::share).transpose()?,
            tag: self.tag.fork(),
            spaces: self.spaces.clone(),
            provenance: self.provenance.clone(),
            loading: None,
            is_stepping: false,
            ..*self
        })
    }

    /// The most tokens that any space has state for.
    pub fn longest(&self) -> usize {
        self.spaces.iter().map(|space| space.valid.end).fold(0, usize::max)
    }

    pub fn begin_step(&mut self) -> Result<()> {
        self.check_idle().map(|()| self.is_stepping = true)
    }

    fn check_rewind(&self, model: &Model, n_tokens: usize) -> Result<()> {
        self.check_idle()?;
        let longer =
            self.spaces.iter().enumerate().filter(|(_, space)| (1..space.valid.end).contains(&n_tokens));
        for (index, space) in longer {
            let earlier = space.boundaries.iter().copied().rfind(|&at| at < n_tokens).unwrap_or(0);
            ensure!(
                !model.spaces[index].kind.has_checkpoints() || space.has_state_at(n_tokens),
                Invalid,
                "space {index} was not captured at {n_tokens} tokens; it can go back to {earlier}"
            );
            ensure!(
                model.first_needed(index, n_tokens) >= space.valid.start,
                Invalid,
                "the window of space {index} at {n_tokens} tokens is gone; its state starts at token {}",
                space.valid.start
            );
            if model.spaces[index].kind.is_paged() {
                space.check_not_demoted(index, &(n_tokens..n_tokens))?;
            }
        }
        Ok(())
    }

    /// Drops all state past `n_tokens`, or changes nothing.
    pub fn rewind(&mut self, model: &Model, n_tokens: usize) -> Result<()> {
        self.check_rewind(model, n_tokens)?;
        self.keep_blocks(n_tokens / model.block_tokens)?;
        let is_cut = n_tokens < self.longest();
        for space in self.spaces.iter_mut().filter(|space| space.valid.end > n_tokens) {
            space.valid = space.valid.start.min(n_tokens)..n_tokens;
            space.boundaries.truncate(space.boundaries.partition_point(|&at| at <= n_tokens));
            space.demoted.retain(|demoted| demoted.tokens.end <= n_tokens);
            space.generation += 1;
        }
        self.provenance.trim(n_tokens);
        // Inherited blocks may be a mix of variants, and unreported steps are not the ones that were cut.
        if is_cut && (self.provenance.ends_inherited() || !self.is_tracked) {
            self.provenance.seed(n_tokens);
        }
        Ok(())
    }

    pub fn held_blocks(&self) -> usize {
        self.hold.as_ref().map_or(0, |hold| hold.blocks)
    }

    /// Lets go of the resident pages past this many blocks.
    pub fn keep_blocks(&mut self, blocks: usize) -> Result<()> {
        if blocks < self.held_blocks() {
            self.tag.trim(blocks);
        }
        self.hold.take_if(|hold| blocks == 0 && hold.blocks > 0);
        self.hold.iter_mut().try_for_each(|hold| hold.shorten(blocks))
    }

    pub fn advance(&mut self, model: &Model, step: &Step) -> Result<()> {
        let Range { start, end } = step.tokens;
        for (index, _) in model.stateful() {
            let (space, valid) = (&self.spaces[index], self.spaces[index].valid.end);
            ensure!(
                valid >= start,
                Invalid,
                "the step starts at token {start}, and space {index} is valid only up to {valid}"
            );
            if start < end && (model.spaces[index].kind.is_paged() || start == valid) {
                space.check_not_demoted(index, &(model.first_needed(index, start)..start))?;
            }
        }
        self.rewind(model, start)?;
        (self.is_stepping, self.is_tracked) = (false, true);
        if start < end {
            self.provenance.compute(step.compute, start..end);
        }
        if step.is_lossy {
            // The next step would drop a taint that begins where it does.
            self.provenance.taint(start.min(end.saturating_sub(1)));
        }
        for (index, declared) in model.stateful() {
            let space = &mut self.spaces[index];
            space.generation += u64::from(start < end || step.is_lossy);
            space.valid.end = end;
            if step.is_captured && declared.kind.has_checkpoints() {
                space.capture(end);
            }
        }
        Ok(())
    }

    /// The length of a sequence whose spaces all have their state, and agree.
    pub fn whole_length(&self, model: &Model) -> Result<usize> {
        self.check_idle()?;
        let length = self.longest();
        ensure!(length > 0 && !self.is_stepping, Invalid, "the sequence has no state, or is in a step");
        for (index, _) in model.stateful() {
            let (space, valid) = (&self.spaces[index], self.spaces[index].valid.end);
            ensure!(
                valid == length,
                Invalid,
                "space {index} is valid up to {valid}, and another up to {length}"
            );
            space.check_not_demoted(index, &(model.first_needed(index, length)..length))?;
        }
        Ok(length)
    }

    /// An engine may use a lease's bytes and never consume it, so its taint counts from the acquire on.
    pub fn note_acquire(&mut self, found: &Match, provenance: &Provenance) {
        self.branch = if found.paged_tokens > found.n_tokens { found.paged_tokens } else { 0 };
        provenance.tainted_from().into_iter().for_each(|first| self.provenance.taint(first));
    }

    /// Takes on a lease's state, unless it has more of its own.
    pub fn seed(&mut self, model: &Model, n_tokens: usize, provenance: &Provenance) {
        if model.stateful().all(|(index, _)| self.spaces[index].valid.end >= n_tokens) {
            return provenance.tainted_from().into_iter().for_each(|first| self.provenance.taint(first));
        }
        // The pages that it holds already stay in use.
        let kept = self.provenance.tainted_from().filter(|&first| first < self.longest());
        self.provenance.clone_from(provenance);
        kept.into_iter().for_each(|first| self.provenance.taint(first));
        for (index, space) in model.stateful() {
            let start = model.first_needed(index, n_tokens) / model.block_tokens * model.block_tokens;
            self.spaces[index].replace(start..n_tokens, space.kind.has_checkpoints());
        }
    }

    /// Refuses to publish state that the sequence does not have.
    pub fn check_publish(&self, model: &Model, index: usize, blocks: &Range<usize>) -> Result<()> {
        self.check_idle()?;
        let (space, size) = (&self.spaces[index], model.block_tokens);
        let (end, valid) = (blocks.end * size, space.valid.end);
        if model.spaces[index].kind.is_paged() {
            ensure!(
                !self.is_tracked || end <= valid,
                Invalid,
                "the blocks end at token {end}, and space {index} is valid only up to {valid}"
            );
            let (start, first) = (blocks.start * size, space.valid.start);
            ensure!(
                !self.is_tracked || blocks.is_empty() || start >= first,
                Invalid,
                "the blocks start at token {start}, and the window of space {index} only at {first}"
            );
            return space.check_not_demoted(index, &(start..end));
        }
        if let Some(at) = blocks.clone().map(|block| (block + 1) * size).find(|&at| !space.has_state_at(at)) {
            ensure!(
                !self.is_tracked,
                Invalid,
                "space {index} is at {valid} tokens, and was not captured at {at}"
            );
        }
        if end == valid { space.check_not_demoted(index, &(0..end)) } else { Ok(()) }
    }

    /// What is published exists, and a checkpoint is a boundary.
    pub fn note_publish(&mut self, model: &Model, index: usize, blocks: Range<usize>) {
        let (space, end) = (&mut self.spaces[index], blocks.end * model.block_tokens);
        if !blocks.is_empty() && end > space.valid.end {
            space.valid.end = end;
            space.generation += 1;
        }
        if model.spaces[index].kind.has_checkpoints() {
            blocks.for_each(|block| space.capture((block + 1) * model.block_tokens));
        }
    }

    /// It has let go of a window's page or of a checkpoint, so it cannot go back to where that is needed.
    pub fn note_release(&mut self, model: &Model, index: usize, block: usize) {
        let (space, end) = (&mut self.spaces[index], (block + 1) * model.block_tokens);
        match model.spaces[index].kind.has_checkpoints() {
            true => space.boundaries.retain(|&at| at != end),
            false => space.valid.start = space.valid.start.max(end).min(space.valid.end),
        }
    }

    fn next_checkpoint(&self, content: &Content, after: usize) -> Option<usize> {
        let (interval, size) = (content.model.checkpoint_interval()?, content.model.block_tokens);
        let last = content.chain.tokens().len().saturating_sub(1) / size * size;
        let places = [(after / interval + 1).saturating_mul(interval), last, self.branch];
        places.into_iter().filter(|&at| at > after).min()
    }

    pub fn status(&self, content: &Content, index: usize) -> SpaceStatus {
        let (space, valid_tokens) = (&self.spaces[index], self.spaces[index].valid.end);
        let origin = self.provenance.origin(valid_tokens);
        SpaceStatus {
            valid_tokens,
            demoted_tokens: space.demoted.iter().map(|demoted| demoted.tokens.len()).sum(),
            generation: space.generation,
            last_boundary: space.boundaries.last().copied().unwrap_or(0),
            next_checkpoint: self.next_checkpoint(content, valid_tokens),
            is_tainted: origin.is_tainted,
            provenance: origin.provenance(&content.chain.digest_at(valid_tokens)),
        }
    }
}
