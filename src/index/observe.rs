//! What the index tells the counters and the recorder. A rejection's own words are left out of the records,
//! since they may quote an event.

use std::time::Instant;

use super::{Options, Outcome, Report};
use crate::{
    Result,
    event::{Fault, Worker},
    records::{Record, Source, metric::index, note},
};

/// Reading the clock twice would add a tenth to a short query.
const TIME_ONE_QUERY_IN: u64 = 256;

pub struct Observer(Source);

impl Observer {
    pub fn new(options: &Options) -> Self {
        let source = Source::new(&index::PART, "");
        let (block_tokens, max_bytes) = (options.block_tokens as u64, options.max_bytes as u64);
        source.describe(Record::Index { handle: source.handle, block_tokens, max_bytes });
        Self(source)
    }

    #[inline]
    pub fn query(&self, query: impl FnOnce() -> Result<usize>) -> Result<usize> {
        let tally = self.0.tally();
        let start = tally.count_and_sample(index::QUERIES, TIME_ONE_QUERY_IN).then(Instant::now);
        let workers = query()?;
        start.map(|start| tally.time(index::QUERY_TIME, start.elapsed()));
        tally.add(index::HITS, (workers > 0).into());
        Ok(workers)
    }

    #[inline]
    pub fn wrote(&self) {
        self.0.tally().add(index::WRITES, 1);
    }

    fn refuse(&self, cause: impl FnOnce() -> String) {
        note(|| Record::Refusal { handle: self.0.handle, cause: cause(), object: None });
    }

    #[cold]
    pub fn rejected(&self, worker: Worker, fault: Fault) {
        self.refuse(|| format!("{worker}: an insert was rejected: {fault:?}"));
        self.0.tally().add(index::REJECTED, 1);
    }

    #[cold]
    pub fn unreadable(&self, worker: Worker) {
        self.refuse(|| format!("{worker}: a batch is unreadable"));
        self.0.tally().add(index::BAD_BATCHES.at(2), 1);
    }

    pub fn applied(&self, report: &Report) {
        let Report { worker, rejected, next_sequence, .. } = *report;
        let is_gap = report.outcome == Outcome::Gap;
        if is_gap {
            self.refuse(|| format!("{worker}: batches are missing, from number {next_sequence}"));
        } else if rejected > 0 {
            self.refuse(|| format!("{worker}: {rejected} events were rejected"));
        }
        let tally =
            self.0.tally().add(index::WRITES, report.applied as u64).add(index::REJECTED, rejected as u64);
        tally.add(index::BAD_BATCHES.at(0), (report.outcome == Outcome::Repeated).into());
        tally.add(index::BAD_BATCHES.at(1), is_gap.into());
    }
}
