//! What a snapshot, restore, demote or promote may do to a sequence, and what it changes when it is done.
//!
//! `Sequence::begin` checks the operation and makes the space busy. The bytes then move, and one of the
//! `Transit`'s last calls applies the change. Dropping it instead changes nothing.

use std::{ops::Range, sync::Arc};

use super::{
    Address, Demoted, Sequence,
    progress::{Progress, SpaceProgress},
    sequence::Content,
};
use crate::{
    Result,
    error::{ensure, error},
    key::{Digest, Origin, Provenance, Space, SpaceKind},
    sys::sync::Mutex,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Motion {
    Snapshot,
    Restore,
    Demote,
    Promote,
}

/// Whose state some tokens have, as an envelope names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub identity: Digest,
    pub scope: Digest,
    /// Of the tokens and media up to the range's end.
    pub tokens: Digest,
    /// The provenance's digest of the steps that computed them.
    pub steps: Digest,
    pub is_tainted: bool,
}

/// An operation's claim on one space of a sequence.
pub struct Transit {
    content: Arc<Content>,
    progress: Arc<Mutex<Progress>>,
    space: usize,
    tokens: Range<usize>,
}

/// A paged range is whole pages, but for the last of a space. Any other is the state at its end.
fn check_shape(content: &Content, space: usize, tokens: &Range<usize>) -> Result<()> {
    let (&Range { start, end }, model, length) = (tokens, &content.model, content.chain.tokens().len());
    let kind = model.spaces[space].kind;
    ensure!(
        kind != SpaceKind::Encoder,
        Unsupported,
        "space {space} holds encoder outputs, which have no export"
    );
    ensure!(start < end && end <= length, Invalid, "tokens {start} to {end} are no range of {length} tokens");
    ensure!(kind.is_paged() || start == 0, Invalid, "space {space} is captured whole, from token 0");
    ensure!(start.is_multiple_of(model.block_tokens), Invalid, "token {start} does not begin a block");
    Ok(())
}

fn check_export(content: &Content, progress: &Progress, space: usize, tokens: &Range<usize>) -> Result<()> {
    let (&Range { start, end }, state) = (tokens, &progress.spaces[space]);
    let Range { start: first, end: valid } = state.valid;
    ensure!(
        first <= start && end <= valid,
        Invalid,
        "space {space} has state for tokens {first} to {valid}, and not for {start} to {end}"
    );
    if content.model.spaces[space].kind.is_paged() {
        let ends_a_page = end == valid || end.is_multiple_of(content.model.block_tokens);
        ensure!(ends_a_page, Invalid, "token {end} ends neither a block nor the space");
    } else {
        ensure!(state.has_state_at(end), Invalid, "space {space} was not captured at {end} tokens");
    }
    state.check_not_demoted(space, tokens)
}

fn demoted_at(state: &SpaceProgress, tokens: &Range<usize>) -> Result<usize> {
    let missing = || error!(Invalid, "tokens {} to {} are not a demoted range", tokens.start, tokens.end);
    state.demoted.iter().position(|demoted| demoted.tokens == *tokens).ok_or_else(missing)
}

impl Sequence {
    pub fn space(&self, space: u32) -> Result<Space> {
        self.content.model.space(space).copied()
    }

    pub fn block_tokens(&self) -> usize {
        self.content.model.block_tokens
    }

    /// Of its first `n_tokens`: for an export to write, and for an import to compare the first three digests with.
    pub fn stamp(&self, n_tokens: usize) -> Stamp {
        let Origin { steps, is_tainted } = self.progress.lock().provenance.origin(n_tokens);
        let (identity, chain) = (self.content.model.identity, &self.content.chain);
        Stamp { identity, scope: *chain.scope(), tokens: chain.digest_at(n_tokens), steps, is_tainted }
    }

    /// Checks that a range can be exported now, and gives the space's generation.
    pub fn size_up(&self, space: u32, tokens: &Range<usize>) -> Result<u64> {
        self.space(space)?;
        let (space, progress) = (space as usize, self.progress.lock());
        check_shape(&self.content, space, tokens)?;
        check_export(&self.content, &progress, space, tokens).map(|()| progress.spaces[space].generation)
    }

    /// An export passes the generation that its sizing gave.
    pub fn begin(
        &self,
        motion: Motion,
        Address { space, shard }: Address,
        tokens: Range<usize>,
        generation: Option<u64>,
    ) -> Result<Transit> {
        let kind = self.space(space)?.kind;
        let (space, content, mut progress) = (space as usize, &self.content, self.progress.lock());
        let state = &progress.spaces[space];
        ensure!(!progress.is_stepping, Busy, "the engine has a step in progress on the sequence");
        ensure!(!state.is_in_transit, Busy, "an operation is running on space {space} of the sequence");
        let own = progress.shard.unwrap_or(shard);
        ensure!(
            own == shard,
            Mismatch,
            "the sequence has shard {own}'s state; each shard needs a sequence of its own"
        );
        if let Some(sized) = generation.filter(|&sized| sized != state.generation) {
            let now = state.generation;
            return Err(error!(Stale, "space {space} was sized at generation {sized}, and is now at {now}"));
        }
        check_shape(content, space, &tokens)?;
        match motion {
            Motion::Snapshot => check_export(content, &progress, space, &tokens)?,
            Motion::Demote => {
                check_export(content, &progress, space, &tokens)?;
                let is_current = kind.is_paged() || tokens.end == state.valid.end;
                ensure!(is_current, Invalid, "only the current state of space {space} can be demoted");
            }
            Motion::Promote => drop(demoted_at(state, &tokens)?),
            Motion::Restore => {
                let needed = content.model.first_needed(space, tokens.end);
                ensure!(
                    tokens.start <= needed,
                    Invalid,
                    "a restore of space {space} needs token {needed} on"
                );
                let holds_pages = progress.hold.as_ref().is_some_and(|hold| hold.blocks > 0);
                ensure!(!holds_pages, Invalid, "the sequence holds resident pages; restore into a new one");
            }
        }
        progress.spaces[space].is_in_transit = true;
        progress.shard = Some(shard);
        Ok(Transit { content: content.clone(), progress: self.progress.clone(), space, tokens })
    }
}

impl Transit {
    /// What the demote of a promote's range recorded.
    pub fn demotion(&self) -> Result<Demoted> {
        let state = &self.progress.lock().spaces[self.space];
        demoted_at(state, &self.tokens).map(|index| state.demoted[index].clone())
    }

    fn has_checkpoints(&self) -> bool {
        self.content.model.spaces[self.space].kind.has_checkpoints()
    }

    /// A lossless snapshot of a ring or recurrent space is a boundary to go back to.
    pub fn snapshot_taken(self, is_lossy: bool) {
        if self.has_checkpoints() && !is_lossy {
            self.progress.lock().spaces[self.space].capture(self.tokens.end);
        }
    }

    /// The sequence lets go of the resident blocks at its end that no space needs any more.
    pub fn demoted(self, encoding: u32, checksum: u64) -> Result<()> {
        let (model, mut progress) = (&self.content.model, self.progress.lock());
        let state = &mut progress.spaces[self.space];
        let place = state.demoted.partition_point(|other| other.tokens.start < self.tokens.start);
        state.demoted.insert(place, Demoted { tokens: self.tokens.clone(), encoding, checksum });
        state.generation += 1;
        let held = progress.hold.as_ref().map_or(0, |hold| hold.blocks * model.block_tokens);
        let needed = model.stateful().map(|(index, _)| {
            let state = &progress.spaces[index];
            let ranges = state.demoted.iter().rev().map(|demoted| &demoted.tokens);
            let end =
                ranges.fold(held, |end, range| if range.end >= end { end.min(range.start) } else { end });
            if end <= state.valid.start { 0 } else { end }
        });
        let blocks = needed.fold(0, usize::max) / model.block_tokens;
        progress.keep_blocks(blocks)
    }

    pub fn promoted(self, is_lossy: bool) -> Result<()> {
        let mut progress = self.progress.lock();
        let state = &mut progress.spaces[self.space];
        let Demoted { encoding, .. } = state.demoted.remove(demoted_at(state, &self.tokens)?);
        state.generation += 1;
        if is_lossy {
            let at = progress.longest();
            progress.provenance.promote(self.tokens.clone(), encoding, at);
        }
        Ok(())
    }

    /// A restore failed halfway through its write, so the space has neither its old state nor the new.
    pub fn overwritten(self) {
        self.progress.lock().spaces[self.space].replace(0..0, false);
    }

    /// `stamp` is the envelope's, and `lossy_encoding` its encoding unless that is lossless.
    pub fn restored(self, stamp: &Stamp, lossy_encoding: Option<u32>) {
        let mut progress = self.progress.lock();
        progress.spaces[self.space].replace(0..0, false);
        let (others, end) = (progress.longest(), self.tokens.end);
        progress.spaces[self.space].replace(self.tokens.clone(), self.has_checkpoints());
        let (origin, provenance) =
            (Origin { steps: stamp.steps, is_tainted: false }, &mut progress.provenance);
        if others == 0 {
            *provenance = Provenance::default();
            // The envelope has the steps of the last block alone, and the others must not pass for having them.
            let last = (end - 1) / self.content.model.block_tokens * self.content.model.block_tokens;
            if last > 0 && origin != Origin::default() {
                provenance.join(1, &origin.steps);
            }
            provenance.inherit(last, &origin);
        } else if provenance.origin(end).steps != origin.steps {
            provenance.join(1, &origin.steps);
        }
        // The envelope does not say where its taint began.
        if stamp.is_tainted {
            provenance.taint(0);
        }
        if let Some(encoding) = lossy_encoding {
            provenance.promote(self.tokens.clone(), encoding, end);
        }
        let length = progress.longest();
        progress.provenance.seed(length);
    }
}

impl Drop for Transit {
    fn drop(&mut self) {
        self.progress.lock().spaces[self.space].is_in_transit = false;
    }
}
