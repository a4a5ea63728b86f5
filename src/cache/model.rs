//! A model's spaces, and what each needs in order to resume.

use std::ops::Range;

use super::observe::Observer;
use crate::{
    Result,
    error::{ensure, error},
    key::{Digest, Identity, Space, SpaceKind},
};

const MAX_SPACES: usize = 16;
const DEFAULT_INTERVAL_TOKENS: usize = 2048;

/// What a cache and all its sequences share.
#[derive(Debug)]
pub(super) struct Model {
    pub identity: Digest,
    pub block_tokens: usize,
    pub spaces: Vec<Space>,
    /// The first paged space, whose pages the resident blocks have.
    pub spine: Option<usize>,
    pub observer: Observer,
}

fn least_common_multiple(a: usize, b: usize) -> usize {
    let (mut divisor, mut rest) = (a, b);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (a / divisor).saturating_mul(b)
}

impl Space {
    pub(crate) fn check_count(count: usize) -> Result<()> {
        ensure!(count <= MAX_SPACES, Limit, "the model has {count} spaces; the limit is {MAX_SPACES}");
        Ok(())
    }

    fn check(&self, block_tokens: u32) -> Result<()> {
        let &Self { kind, checkpoint_interval: interval, window_tokens: window, .. } = self;
        ensure!(interval == 0 || kind.has_checkpoints(), Invalid, "its kind has no checkpoint interval");
        ensure!(
            interval.is_multiple_of(block_tokens),
            Invalid,
            "its checkpoint interval, {interval}, is no multiple of a block's {block_tokens} tokens"
        );
        let fits = if kind == SpaceKind::Window { window >= 2 } else { window == 0 };
        ensure!(
            fits,
            Invalid,
            "window_tokens is {window}; a paged window has 2 or more, and any other kind 0"
        );
        Ok(())
    }
}

impl Model {
    pub fn new(identity: &Identity, block_tokens: u32, shards: u32, spaces: &[Space]) -> Result<Self> {
        Space::check_count(spaces.len())?;
        for (index, space) in spaces.iter().enumerate() {
            space.check(block_tokens).map_err(|error| error.within(format_args!("space {index}")))?;
        }
        let identity = identity.digest(block_tokens, shards, spaces)?;
        let observer = Observer::new((&identity).into());
        let spine = spaces.iter().position(|space| space.kind == SpaceKind::Paged);
        let model =
            Self { identity, block_tokens: block_tokens as usize, spaces: spaces.into(), spine, observer };
        ensure!(model.stateful().count() > 0, Invalid, "the model has no space for the state of tokens");
        Ok(model)
    }

    pub fn is_cacheable(&self) -> bool {
        self.stateful().all(|(_, space)| !space.is_uncacheable)
    }

    /// Whether a run of blocks of one space is not all that a length needs.
    pub fn is_hybrid(&self) -> bool {
        self.stateful().enumerate().any(|(nth, (_, space))| nth > 0 || space.kind != SpaceKind::Paged)
    }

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
