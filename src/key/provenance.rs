//! How a sequence's state was computed, and from where on it is lossy.

use std::ops::Range;

use super::{
    Digest, Variant,
    encode::{Fields, Tag},
};

/// The digest of no steps, which is all that an engine has that reports none.
const UNSTATED: Digest = [0; 32];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compute {
    Prefill,
    Decode,
}

/// What tells apart two variants of the same tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// A chained digest of the steps.
    pub steps: Digest,
    pub is_tainted: bool,
}

impl Origin {
    /// From an object's name and metadata.
    pub fn stored(metadata: &[u8], is_tainted: bool) -> Self {
        Self { steps: metadata.try_into().unwrap_or(UNSTATED), is_tainted }
    }

    pub fn variant(&self) -> Variant {
        if self.is_tainted { Variant::Tainted } else { Variant::Clean }
    }

    pub fn metadata(&self) -> &[u8] {
        if self.steps == UNSTATED { &[] } else { &self.steps }
    }

    /// The provenance of the tokens that `content` is the digest of.
    pub fn provenance(&self, content: &Digest) -> Digest {
        let mut fields = Fields::default();
        fields.bytes(Tag::Steps, &self.steps).number(Tag::Taint, self.is_tainted.into()).chain(content)
    }
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Computed(Compute, usize),
    /// State that another sequence computed, by these steps.
    Inherited(Digest),
    /// State from elsewhere that is used together with what came before.
    Joined(Digest),
    /// The sequence went on from inherited state, of which this is a digest.
    Seeded(Digest),
    Promoted {
        end: usize,
        encoding: u32,
        at: usize,
    },
}

#[derive(Clone, Copy, Debug)]
struct Link {
    /// It bears on every length above this.
    start: usize,
    step: Step,
    digest: Digest,
}

impl Link {
    fn chained_to(&self, parent: &Digest) -> Digest {
        let mut fields = Fields::default();
        fields.number(Tag::Position, self.start as u64);
        match self.step {
            Step::Inherited(steps) => return steps,
            Step::Computed(Compute::Prefill, length) => fields.number(Tag::Prefill, length as u64),
            Step::Computed(Compute::Decode, length) => fields.number(Tag::Decode, length as u64),
            Step::Joined(steps) => fields.bytes(Tag::Steps, &steps),
            Step::Seeded(source) => fields.bytes(Tag::Seed, &source),
            Step::Promoted { end, encoding, at } => {
                fields.number(Tag::Promote, encoding.into()).number(Tag::Length, end as u64);
                fields.number(Tag::Position, at as u64)
            }
        }
        .chain(parent)
    }
}

/// The steps of one sequence. It allocates nothing for an engine that reports none.
#[derive(Clone, Debug, Default)]
pub struct Provenance {
    /// By their starts.
    links: Vec<Link>,
    /// The first token whose state is lossy.
    tainted_from: Option<usize>,
}

impl Provenance {
    /// Whether every length has the default origin.
    pub fn is_plain(&self) -> bool {
        self.links.is_empty() && self.tainted_from.is_none()
    }

    pub fn tainted_from(&self) -> Option<usize> {
        self.tainted_from
    }

    /// Whether its last step is another sequence's, with no seed behind it.
    pub fn ends_inherited(&self) -> bool {
        self.links.last().is_some_and(|link| matches!(link.step, Step::Inherited(_) | Step::Joined(_)))
    }

    fn links_below(&self, n_tokens: usize) -> usize {
        self.links.partition_point(|link| link.start < n_tokens)
    }

    /// Of the state of the first `n_tokens`. A step counts at its whole length wherever it is cut, since
    /// that is the batch in which its tokens were computed.
    pub fn origin(&self, n_tokens: usize) -> Origin {
        Origin {
            steps: self.links[..self.links_below(n_tokens)].last().map_or(UNSTATED, |link| link.digest),
            is_tainted: self.tainted_from.is_some_and(|first| first < n_tokens),
        }
    }

    /// One that gives the same origins for the lengths in a range, at the cost of the steps in it alone.
    pub fn excerpt(&self, lengths: Range<usize>) -> Self {
        let links = self.links_below(lengths.start).saturating_sub(1)..self.links_below(lengths.end);
        Self { links: self.links[links].into(), ..*self }
    }

    /// Later steps are chained again, since their state is now served behind the changed one.
    fn insert(&mut self, start: usize, step: Step) {
        let place = self.links_below(start + 1);
        let mut parent = self.links[..place].last().map_or(UNSTATED, |link| link.digest);
        self.links.insert(place, Link { start, step, digest: UNSTATED });
        for (index, link) in self.links[place..].iter_mut().enumerate() {
            if let (1.., Step::Inherited(steps)) = (index, link.step) {
                link.step = Step::Joined(steps);
            }
            link.digest = link.chained_to(&parent);
            parent = link.digest;
        }
    }

    pub fn compute(&mut self, compute: Compute, tokens: Range<usize>) {
        self.insert(tokens.start, Step::Computed(compute, tokens.len()));
    }

    pub fn taint(&mut self, first_token: usize) {
        self.tainted_from = Some(self.tainted_from.map_or(first_token, |first| first.min(first_token)));
    }

    /// A range came back from a lossy encoding while the sequence had `at` valid tokens.
    pub fn promote(&mut self, tokens: Range<usize>, encoding: u32, at: usize) {
        self.insert(tokens.start, Step::Promoted { end: tokens.end, encoding, at });
        self.taint(tokens.start);
    }

    /// The state from `start` on came from elsewhere. No later step may be there yet.
    pub fn inherit(&mut self, start: usize, origin: &Origin) {
        if self.origin(start + 1).steps != origin.steps {
            self.insert(start, Step::Inherited(origin.steps));
        }
        if origin.is_tainted {
            self.taint(start);
        }
    }

    /// Another space's state at this length, which came by other steps, is used with this one's.
    pub fn join(&mut self, n_tokens: usize, steps: &Digest) {
        self.insert(n_tokens - 1, Step::Joined(*steps));
    }

    /// The sequence goes on from the `n_tokens` that it has inherited.
    pub fn seed(&mut self, n_tokens: usize) {
        self.links.truncate(self.links_below(n_tokens));
        if !self.links.is_empty() {
            let mut fields = Fields::default();
            self.links.iter().for_each(|link| _ = fields.bytes(Tag::Steps, &link.digest));
            self.insert(n_tokens, Step::Seeded(fields.chain(&UNSTATED)));
        }
    }

    /// A seed at this very length stays, as it lies between that state and any step after it.
    pub fn trim(&mut self, n_tokens: usize) {
        let kept = self.links_below(n_tokens);
        let is_seed = |link: &Link| link.start == n_tokens && matches!(link.step, Step::Seeded(_));
        self.links.truncate(kept + usize::from(n_tokens > 0 && self.links.get(kept).is_some_and(is_seed)));
        self.tainted_from.take_if(|first| *first >= n_tokens);
    }
}
