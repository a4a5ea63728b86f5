//! A cuckoo filter of chain hashes, which tells other sites what a pool holds in about 4 bytes a block.

mod address;
mod feed;
mod lanes;
mod message;
mod replica;
mod table;

pub use address::DEFAULT_SEED;
pub(super) use feed::Feed;
pub use lanes::LANES;
pub use message::Kind;
use message::{CHANGE_BYTES, Header};
pub use replica::{LaneMatches, Replica};
use table::Table;

use super::{lock::SplitLock, random_seed};
use crate::{Error, ErrorKind, Result, error::ensure};

const MAX_BLOCKS: usize = 1 << 28;
const MAX_KICKS: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// How many distinct blocks it must have room for. It never grows.
    pub blocks: usize,
    /// How many fingerprints an insert may move before it gives up.
    pub max_kicks: usize,
    pub seed: u64,
}

impl Options {
    pub fn new(blocks: usize) -> Self {
        Self { blocks, max_kicks: 500, seed: DEFAULT_SEED }
    }
}

/// A batch that stopped at one key. Those before it were done; it and the later ones were not.
#[derive(Debug)]
pub struct Stopped {
    pub done: usize,
    pub error: Error,
}

struct Producer {
    table: Table,
    header: Header,
    /// A snapshot showed the open window, so the next delta must include buckets that changed back.
    window_was_shown: bool,
}

/// The producing side. Any number of threads may use it; they take turns.
pub struct Filter {
    producer: SplitLock<Producer, ()>,
    capacity: usize,
}

impl Filter {
    pub fn new(Options { blocks, max_kicks, seed }: Options) -> Result<Self> {
        ensure!(blocks > 0, Invalid, "the filter's blocks is 0");
        ensure!(blocks <= MAX_BLOCKS, Limit, "the filter's blocks is {blocks}; the limit is {MAX_BLOCKS}");
        ensure!(max_kicks <= MAX_KICKS, Limit, "max_kicks is {max_kicks}; the limit is {MAX_KICKS}");
        let bucket_count = address::buckets_for(blocks);
        let header =
            Header { bucket_count: bucket_count as u32, seed, incarnation: random_seed()?, sequence: 0 };
        let producer =
            Producer { table: Table::new(bucket_count, seed, max_kicks)?, header, window_was_shown: false };
        Ok(Self { producer: SplitLock::new(producer, ()), capacity: bucket_count * 16 / 5 })
    }

    fn change<T>(&self, body: impl FnOnce(&mut Producer) -> T) -> Result<T> {
        self.producer.write(|producer, _| body(producer))
    }

    fn each(
        &self,
        keys: &[u64],
        visit: impl FnMut(&mut Table, u64, address::Address) -> bool,
        (kind, cause): (ErrorKind, &str),
    ) -> std::result::Result<(), Stopped> {
        let done = self.change(|producer| producer.table.each(keys, visit));
        let done = done.map_err(|error| Stopped { done: 0, error })?;
        if done == keys.len() {
            return Ok(());
        }
        Err(Stopped { done, error: Error::new(kind, format_args!("key {done}: {cause}")) })
    }

    /// Adds an owner to each chain hash. Only the first owner changes the table.
    pub fn insert(&self, keys: &[u64]) -> std::result::Result<(), Stopped> {
        let failure = (ErrorKind::NoSpace, "the filter's capacity is exhausted");
        self.each(keys, |table, key, address| table.insert(key, address, true), failure)
    }

    /// Takes an owner from each chain hash. Only the last owner changes the table.
    pub fn remove(&self, keys: &[u64]) -> std::result::Result<(), Stopped> {
        self.each(keys, Table::remove, (ErrorKind::Invalid, "it is not in the filter"))
    }

    /// A message for the replicas. Only a delta with no change gives `None`.
    pub fn publish(&self, kind: Kind) -> Result<Option<Vec<u8>>> {
        self.change(|producer| match kind {
            Kind::Delta => producer.delta(),
            Kind::Snapshot => producer.snapshot().map(Some),
            Kind::Heartbeat => Ok(Some(producer.header.encode(kind, 0)?.finish())),
        })?
    }
}

impl Producer {
    /// It leaves the window open, so a snapshot for one replica costs the others nothing.
    fn snapshot(&mut self) -> Result<Vec<u8>> {
        let mut out = self.header.encode(Kind::Snapshot, self.table.buckets().len() * 8)?;
        self.window_was_shown = self.table.window_len() > 0;
        self.table.buckets().for_each(|bucket| out.put(bucket));
        Ok(out.finish())
    }

    fn delta(&mut self) -> Result<Option<Vec<u8>>> {
        let next = Header { sequence: self.header.sequence + 1, ..self.header };
        let mut out = next.encode(Kind::Delta, self.table.window_len() * CHANGE_BYTES)?;
        let (was_shown, mut is_empty) = (std::mem::take(&mut self.window_was_shown), true);
        for (number, before, now) in self.table.close_window() {
            if was_shown || before != now {
                out.put([number, now as u32, (now >> 32) as u32]);
                is_empty = false;
            }
        }
        Ok((!is_empty).then(|| {
            self.header = next;
            out.finish()
        }))
    }
}
