//! Which worker holds how much of a prefix, and which one should get a request.

mod envelope;
mod exact;
pub mod filter;
#[allow(unsafe_code)]
mod lock;
mod observe;
mod random;
mod select;
mod stream;
mod sync;

use std::sync::Arc;

use exact::{State, Tree, Writer};
use filter::Filter;
use lock::SplitLock;
use observe::Observer;
pub use select::{Candidate, Choice, Selection};
pub use stream::{Outcome, Position, Report};

use crate::{
    Error, Result,
    event::{self, Tier, Worker},
    key::routing::{LazyHashes, Prompt, check_block_tokens},
    sys::{self, prefetch},
};

const DEFAULT_MAX_BYTES: usize = 4 << 30;
const MAX_WORKERS: usize = 65_536;

#[derive(Clone)]
pub struct Options {
    pub block_tokens: usize,
    /// An insert that could take the index past this is refused.
    pub max_bytes: usize,
    /// An id that is stored twice must be removed twice. Otherwise a worker's blocks are a set.
    pub count_copies: bool,
    /// Kept up to date with the blocks that any worker holds on its device.
    pub filter: Option<Arc<Filter>>,
}

impl Options {
    pub fn new(block_tokens: usize) -> Self {
        Self { block_tokens, max_bytes: DEFAULT_MAX_BYTES, count_copies: false, filter: None }
    }
}

/// How many leading blocks of a prompt one worker holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Overlap {
    pub worker_id: u64,
    pub rank: u32,
    /// By [`Tier`]: with that tier and the faster ones together.
    pub blocks: [u32; 3],
}

impl Overlap {
    pub fn new(worker: Worker, blocks: [u32; 3]) -> Self {
        Self { worker_id: worker.id, rank: worker.rank, blocks }
    }

    pub fn worker(&self) -> Worker {
        Worker { id: self.worker_id, rank: self.rank }
    }
}

/// What has gone wrong since the index was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Events and inserts, by [`event::Fault`].
    pub rejected: [u64; 5],
    pub skipped_events: u64,
    pub unknown_removals: u64,
    pub unreadable_batches: u64,
    pub repeated_batches: u64,
    pub gaps: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub workers: usize,
    /// Ids held, by [`Tier`].
    pub blocks: [usize; 3],
    /// Only for one worker: the number of the batch that it should send next.
    pub next_sequence: u64,
    pub bytes: usize,
    /// Device blocks that the filter has no room for.
    pub filter_omitted_blocks: usize,
    pub counters: Counters,
}

fn random_seed() -> Result<u64> {
    sys::host::random().map_err(|cause| Error::io("get a random seed", cause))
}

/// Any number of threads may use it at once. Writes take turns, and queries go on beside them.
pub struct Index {
    lock: SplitLock<State, Tree>,
    block_tokens: usize,
    feeds_filter: bool,
    observer: Observer,
}

impl Index {
    pub fn new(options: Options) -> Result<Self> {
        let (block_tokens, feeds_filter) = (options.block_tokens, options.filter.is_some());
        check_block_tokens(block_tokens)?;
        let observer = Observer::new(&options);
        let (state, tree) = State::new(options, random_seed()?);
        Ok(Self { lock: SplitLock::new(state, tree), block_tokens, feeds_filter, observer })
    }

    /// Opens an index with the contents of a [`dump`](Self::dump).
    pub fn load(options: Options, dump: &[u8]) -> Result<Self> {
        let index = Self::new(options)?;
        index.write(|writer| exact::load(writer, dump))??;
        Ok(index)
    }

    /// Every worker's blocks and sequence number, as of one moment between two writes.
    pub fn dump(&self) -> Result<Vec<u8>> {
        self.write(|writer| exact::dump(writer))?
    }

    #[inline]
    fn write<T>(&self, body: impl FnOnce(&mut Writer<'_>) -> T) -> Result<T> {
        self.lock.write(|state, tree| body(&mut Writer { state, tree }))
    }

    /// Records a chain of blocks that follows `parent`, or starts a prompt. Tokens without a salt take
    /// their parent's.
    pub fn insert(
        &self,
        worker: Worker,
        tier: Tier,
        parent: Option<u64>,
        ids: &[u64],
        blocks: Prompt<'_>,
    ) -> Result<()> {
        self.write(|writer| {
            let member = writer.join(worker)?;
            writer.insert(member, tier, parent, ids, blocks).map_err(|rejection| {
                writer.state.counters.rejected[rejection.fault as usize] += 1;
                self.observer.rejected(worker, rejection.fault);
                rejection.error
            })
        })?
        .inspect(|()| self.observer.wrote())
    }

    /// Unknown ids are counted, and do not stop the rest.
    pub fn remove(&self, worker: Worker, tier: Tier, ids: &[u64]) -> Result<()> {
        self.observer.wrote();
        self.write(|writer| match writer.member(worker) {
            Some(member) => writer.remove(member, tier, ids),
            None => writer.state.counters.unknown_removals += ids.len() as u64,
        })
    }

    /// Forgets a worker's blocks on these tiers, and keeps its sequence number.
    pub fn clear(&self, worker: Worker, tiers: &[Tier]) -> Result<()> {
        self.write(|writer| writer.member(worker).into_iter().for_each(|member| writer.clear(member, tiers)))
    }

    /// Forgets all about one rank of a worker, or about all its ranks.
    pub fn remove_worker(&self, id: u64, rank: Option<u32>) -> Result<()> {
        let [first, last] = [0, u32::MAX].map(|end| Worker { id, rank: rank.unwrap_or(end) });
        self.write(|writer| writer.leave_all(first..=last))
    }

    /// Takes one msgpack batch from vLLM or SGLang. A rank in the batch replaces the worker's.
    pub fn apply(&self, worker: Worker, position: Position, payload: &[u8]) -> Result<Report> {
        let batch = match event::decode(payload) {
            Ok(batch) => batch,
            Err(error) => {
                self.observer.unreadable(worker);
                return self.write(|writer| writer.state.counters.unreadable_batches += 1).and(Err(error));
            }
        };
        let worker = Worker { rank: batch.rank.unwrap_or(worker.rank), ..worker };
        let report = self.write(|writer| writer.apply(worker, position, &batch))??;
        self.observer.applied(&report);
        if let Some(error) = &report.first_rejection {
            tracing::warn!("{worker}: {} events rejected; the first is {error}", report.rejected);
        } else if report.outcome == Outcome::Gap {
            tracing::warn!("{worker}: batches are missing, from number {}", report.next_sequence);
        }
        Ok(report)
    }

    /// Writes a row for each worker that holds the prompt's first block, in worker order, and returns how
    /// many there are. If that is more than `rows` has room for, nothing is written. Allocates nothing.
    #[inline]
    pub fn query(&self, prompt: Prompt<'_>, rows: &mut [Overlap]) -> Result<usize> {
        self.observer.query(|| match prompt {
            Prompt::Hashes(mut hashes) => Ok(self.lock.read()?.query(&mut hashes, rows)),
            Prompt::Tokens(tokens) => {
                let mut hashes = LazyHashes::new(tokens, self.block_tokens)?;
                Ok(self.lock.read()?.query(&mut hashes, rows))
            }
        })
    }

    /// As [`query`](Self::query), into a list that grows as needed.
    pub fn overlaps(&self, prompt: Prompt<'_>, rows: &mut Vec<Overlap>) -> Result<()> {
        loop {
            rows.resize(rows.capacity(), Overlap::default());
            let (room, count) = (rows.len(), self.query(prompt, rows)?);
            rows.resize(count, Overlap::default());
            if count <= room {
                return Ok(());
            }
        }
    }

    /// Queries and chooses in one step.
    pub fn route(
        &self,
        prompt: Prompt<'_>,
        candidates: &[Candidate],
        selection: &Selection,
    ) -> Result<Choice> {
        let mut rows = Vec::with_capacity(candidates.len());
        self.overlaps(prompt, &mut rows)?;
        let prompt_tokens = match prompt {
            Prompt::Tokens(tokens) => tokens.tokens.len(),
            Prompt::Hashes(hashes) => hashes.len().saturating_mul(self.block_tokens),
        };
        selection.choose(candidates, &rows, prompt_tokens, self.block_tokens)
    }

    /// `workers`, `blocks` and `next_sequence` are one worker's if it is given; the rest is the index's.
    pub fn stats(&self, worker: Option<Worker>) -> Result<Stats> {
        self.write(|writer| writer.stats(worker))
    }
}

impl Drop for Index {
    /// The filter may outlive the index, and must not keep its blocks.
    fn drop(&mut self) {
        if self.feeds_filter {
            let _ = self.write(|writer| writer.leave_all(..));
        }
    }
}
