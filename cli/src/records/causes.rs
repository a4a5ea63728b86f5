//! Follows what became of each block, to say why a request did not find it.

use std::collections::BTreeMap;

use kvloft::records::{
    Record,
    record::{Id, Miss, Removal, Request},
};
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    NeverSeen,
    Evicted,
    NeverSeenOrEvicted,
    NoCheckpoint,
    Tainted,
    NotCacheable,
    Deadline,
    TierDown,
    Damaged,
    Rejected,
    Purged,
    NotStored,
    Gone,
}

impl Cause {
    pub fn of(miss: Miss) -> Self {
        match miss {
            Miss::Missing => Self::NeverSeenOrEvicted,
            Miss::NoCheckpoint => Self::NoCheckpoint,
            Miss::Tainted => Self::Tainted,
            Miss::NotCacheable => Self::NotCacheable,
            Miss::Deadline => Self::Deadline,
            Miss::TierDown => Self::TierDown,
            Miss::Damaged => Self::Damaged,
        }
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::NeverSeen => "nothing in this file had asked for them or stored them",
            Self::Evicted => "they were stored, and went for room or on request",
            Self::NeverSeenOrEvicted => {
                "the policy did not remember them; KVLOFT_RECORDS_LEVEL=full tells more"
            }
            Self::NoCheckpoint => "the prefix was there, but no checkpoint as far",
            Self::Tainted => "only lossy state was there, and the request takes none",
            Self::NotCacheable => "the model has a space that cannot be resumed",
            Self::Deadline => "the search ran out of time",
            Self::TierDown => "a tier could not be asked",
            Self::Damaged => "they failed their check",
            Self::Rejected => "the engine could not use their bytes",
            Self::Purged => "a purge came after they were stored",
            Self::NotStored => "asked for before, but refused or not yet published",
            Self::Gone => "stored, but in another process's pages or store, or a server dropped them",
        }
    }
}

#[derive(Default)]
pub struct Losses {
    pub tokens: u64,
    pub requests: u64,
    /// For each request, how long before it the first of these blocks went.
    pub ages_us: Vec<u64>,
}

pub type Ranking = BTreeMap<Cause, Losses>;

/// What a miss of each block would now be put down to, and since when.
#[derive(Default)]
pub struct Blocks {
    fates: FxHashMap<Id, (Cause, u64)>,
    last_purge_us: u64,
}

fn cause_of(removal: Removal) -> Cause {
    match removal {
        Removal::Room | Removal::Asked => Cause::Evicted,
        Removal::Rejected => Cause::Rejected,
        Removal::Purged => Cause::Purged,
    }
}

impl Blocks {
    fn set(&mut self, ids: &[Id], cause: Cause, time_us: u64) {
        self.fates.extend(ids.iter().map(|&id| (id, (cause, time_us))));
    }

    pub fn follow(&mut self, record: &Record, time_us: u64) {
        match record {
            Record::Request(Request { blocks, matched, .. }) => {
                let (found, rest) = blocks.split_at(blocks.len().min(*matched as usize));
                self.set(found, Cause::Gone, time_us);
                rest.iter().for_each(|&id| _ = self.fates.entry(id).or_insert((Cause::NotStored, time_us)));
            }
            Record::Publish(publish) if publish.resident => {
                self.set(
                    &publish.blocks[..publish.blocks.len().min(publish.accepted as usize)],
                    Cause::Gone,
                    time_us,
                );
            }
            Record::Put { id, .. } => self.set(&[*id], Cause::Gone, time_us),
            Record::Evict(evict) => self.set(&evict.blocks, cause_of(evict.cause), time_us),
            Record::Remove { id, cause, .. } => self.set(&[*id], cause_of(*cause), time_us),
            Record::Damage { id: Some(id), .. } => self.set(&[*id], Cause::Damaged, time_us),
            Record::Purge { count: 1.., .. } => self.last_purge_us = time_us,
            _ => {}
        }
    }

    fn fate(&self, id: Id) -> (Cause, u64) {
        match self.fates.get(&id) {
            Some(&(Cause::Gone, stored_us)) if stored_us < self.last_purge_us => {
                (Cause::Purged, self.last_purge_us)
            }
            fate => fate.copied().unwrap_or((Cause::NeverSeen, 0)),
        }
    }

    /// Adds the blocks that a request missed to the ranking.
    pub fn explain(&self, request: &Request, time_us: u64, ranking: &mut Ranking) {
        let Some(miss) = request.miss else { return };
        let (matched, end) = (request.matched as usize, request.blocks.len().min(request.wanted as usize));
        let mut fates: Vec<_> =
            request.blocks[matched.min(end)..end].iter().map(|&id| self.fate(id)).collect();
        let has_left =
            |cause| matches!(cause, Cause::Evicted | Cause::Damaged | Cause::Rejected | Cause::Purged);
        match miss {
            Miss::Missing | Miss::NoCheckpoint => {
                // A checkpoint that has left takes all the blocks before it along.
                let paged = (request.paged as usize).saturating_sub(matched).min(fates.len());
                let left = fates[..paged].iter().rposition(|fate| has_left(fate.0));
                let (along, rest) = fates[..paged].split_at_mut(left.map_or(0, |at| at + 1));
                along.last().copied().into_iter().for_each(|fate| along.fill(fate));
                // A model with no paged space cannot itself tell a new prefix from one without a checkpoint.
                let known =
                    rest.iter_mut().filter(|fate| miss == Miss::NoCheckpoint || fate.0 != Cause::NeverSeen);
                known.for_each(|fate| fate.0 = Cause::NoCheckpoint);
            }
            Miss::Tainted => {
                fates.first_mut().into_iter().for_each(|fate| fate.0 = Cause::Tainted);
                fates
                    .iter_mut()
                    .filter(|fate| fate.0 == Cause::Gone)
                    .for_each(|fate| fate.0 = Cause::Tainted);
            }
            _ => fates.fill((Cause::of(miss), 0)),
        }
        // A block that is still there is lost to whatever took the one before it.
        for at in 1..fates.len() {
            if fates[at].0 == Cause::Gone && has_left(fates[at - 1].0) {
                fates[at] = fates[at - 1];
            }
        }
        fates.sort_by_key(|fate| fate.0);
        for same in fates.chunk_by(|a, b| a.0 == b.0) {
            let ((cause, since_us), tokens) = (same[0], same.len() as u64 * u64::from(request.block_tokens));
            let losses = ranking.entry(cause).or_default();
            losses.tokens = losses.tokens.saturating_add(tokens);
            losses.requests += 1;
            losses.ages_us.extend((cause == Cause::Evicted).then_some(time_us.saturating_sub(since_us)));
        }
    }
}
