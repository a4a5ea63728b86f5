//! What a match asks for, and what it answers.

use super::Sequence;
use crate::{
    key::{Compute, Provenance},
    store::MAX_TIERS,
};

/// Why a match is no longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It has every whole block before the last token, or as many as were asked for.
    Complete,
    Missing,
    Deadline,
    /// A tier that may have more could not be asked.
    TierDown,
    /// The paged spaces go further, but another space has no state there.
    NoCheckpoint,
    /// What comes next is there, but tainted.
    Tainted,
    /// A space of the model cannot be cached by prefix.
    NotCacheable,
}

/// Which state a request may resume from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Accept {
    /// Only what has passed through no lossy encoding.
    #[default]
    Clean,
    /// Tainted state too, where no clean state goes as far.
    BestEffort,
    /// Only clean state with the provenance that the sequence would get itself, if it prefilled the rest of
    /// its tokens in steps of this many.
    Exact { step_tokens: usize },
}

/// Which part of a sequence to match. A rank takes both bounds from its leader's match.
#[derive(Clone, Copy, Debug, Default)]
pub struct Query {
    /// The shard that an acquire pins.
    pub shard: u32,
    /// The caller has the paged spaces of these leading tokens already, so the store need not.
    pub known_tokens: usize,
    pub max_tokens: Option<usize>,
    pub accept: Accept,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    pub n_tokens: usize,
    pub stop: Stop,
    /// The leading tokens whose paged KV is resident, or that the caller said it has.
    pub resident_tokens: usize,
    /// How far the paged spaces alone would have gone, which is where to capture next.
    pub paged_tokens: usize,
    /// For each tier, how far the match goes with that tier and the faster ones.
    pub tier_tokens: [usize; MAX_TIERS],
}

impl Match {
    pub(super) fn of(n_tokens: usize, stop: Stop) -> Self {
        let tier_tokens = [n_tokens; MAX_TIERS];
        Self { n_tokens, stop, resident_tokens: n_tokens, paged_tokens: n_tokens, tier_tokens }
    }
}

/// The steps that a sequence has taken, and those that it would take.
pub(super) struct Exact {
    pub plan: Provenance,
    taken_tokens: usize,
    step_tokens: usize,
}

/// A query, as it bears on single objects.
pub(super) struct Wanted {
    pub shard: u32,
    pub takes_tainted: bool,
    pub exact: Option<Exact>,
}

impl Wanted {
    pub fn new(sequence: &Sequence, query: Query) -> Self {
        let Accept::Exact { step_tokens } = query.accept else {
            return Self {
                shard: query.shard,
                takes_tainted: query.accept == Accept::BestEffort,
                exact: None,
            };
        };
        let (progress, length) = (sequence.progress.lock(), sequence.n_tokens());
        let (mut plan, taken_tokens) = (progress.provenance.clone(), progress.longest());
        for start in (taken_tokens..length).step_by(step_tokens) {
            plan.compute(Compute::Prefill, start..length.min(start.saturating_add(step_tokens)));
        }
        Self {
            shard: query.shard,
            takes_tainted: false,
            exact: Some(Exact { plan, taken_tokens, step_tokens }),
        }
    }

    /// The rest of a step that is resumed in its middle would be computed in another batch.
    pub fn can_end_at(&self, n_tokens: usize) -> bool {
        let ends_a_step =
            |exact: &Exact| n_tokens.saturating_sub(exact.taken_tokens).is_multiple_of(exact.step_tokens);
        self.exact.as_ref().is_none_or(ends_a_step)
    }
}
