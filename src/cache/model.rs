//! A model's spaces, and what each needs in order to resume.

use std::ops::Range;

use crate::{
    Result,
    error::error,
    key::{Digest, Space, SpaceKind},
};

const DEFAULT_INTERVAL_TOKENS: usize = 2048;

/// What a cache and all its sequences share.
#[derive(Debug)]
pub(super) struct Model {
    pub identity: Digest,
    pub block_tokens: usize,
    pub spaces: Vec<Space>,
}

fn least_common_multiple(a: usize, b: usize) -> usize {
    let (mut divisor, mut rest) = (a, b);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (a / divisor).saturating_mul(b)
}

impl Model {
    pub fn space(&self, space: u32) -> Result<&Space> {
        let missing = || error!(Invalid, "space is {space}, and the cache has {}", self.spaces.len());
        self.spaces.get(space as usize).ok_or_else(missing)
    }

    /// The spaces that hold state of tokens, by number.
    pub fn stateful(&self) -> impl Iterator<Item = (usize, &Space)> + Clone {
        self.spaces.iter().enumerate().filter(|(_, space)| space.kind != SpaceKind::Encoder)
    }

    /// The first token whose state a space needs in order to go on from `n_tokens`.
    pub fn first_needed(&self, space: usize, n_tokens: usize) -> usize {
        match self.spaces[space] {
            Space { kind: SpaceKind::Window, window_tokens, .. } => {
                n_tokens.saturating_sub(window_tokens as usize - 1)
            }
            _ => 0,
        }
    }

    /// The blocks whose objects a space needs in order to go on from the end of `blocks`.
    pub fn needed(&self, space: usize, blocks: usize) -> Range<usize> {
        match self.spaces[space].kind.has_checkpoints() {
            true => blocks.saturating_sub(1)..blocks,
            false => self.first_needed(space, blocks * self.block_tokens) / self.block_tokens..blocks,
        }
    }

    /// Where all the spaces' intervals meet, since a checkpoint of only some of them resumes nothing.
    pub fn checkpoint_interval(&self) -> Option<usize> {
        let spaces = self.spaces.iter().filter(|space| space.kind.has_checkpoints());
        let stated =
            spaces.clone().map(|space| space.checkpoint_interval as usize).filter(|&tokens| tokens > 0);
        let default = DEFAULT_INTERVAL_TOKENS.next_multiple_of(self.block_tokens);
        (spaces.count() > 0).then(|| stated.reduce(least_common_multiple).unwrap_or(default))
    }
}
