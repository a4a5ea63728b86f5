//! kvloft, through its C ABI.

use crate::{
    abi::{Filter, Index, Overlap, Prompt, Replica},
    concurrent::{self, Contended},
    replay::{Queries, Reader, Replay, Times, Writer},
    workload::{Event, Workload},
};

struct IndexReader<'a> {
    index: &'a Index,
    rows: Vec<Overlap>,
    count: usize,
}

impl<'a> IndexReader<'a> {
    fn new(index: &'a Index, workload: &Workload) -> Self {
        Self { index, rows: vec![Overlap::default(); workload.settings.workers], count: 0 }
    }
}

impl Reader for IndexReader<'_> {
    fn query(&mut self, hashes: &[u64]) {
        self.count = self.index.query(&Prompt::of_hashes(hashes), &mut self.rows);
    }

    fn query_tokens(&mut self, tokens: &[u32]) {
        self.count = self.index.query(&Prompt::of_tokens(tokens), &mut self.rows);
    }

    fn scores(&mut self, scores: &mut [u32]) {
        self.rows[..self.count].iter().for_each(|row| scores[row.worker_id as usize] = row.blocks[0]);
    }
}

impl Writer for &Index {
    type Input = Event;

    fn prepare(&self, event: &Event) -> Event {
        event.clone()
    }

    fn write(&mut self, event: &mut Event) {
        if event.is_store() {
            self.insert(event.worker, event.parent, &event.ids, &event.hashes);
        } else {
            self.remove(event.worker, &event.ids);
        }
    }
}

pub fn index(workload: &Workload, queries: Queries) -> Times {
    let replay = Replay::new(workload, queries);
    let index = Index::open(workload.settings.block_tokens, None);
    replay.run(&mut IndexReader::new(&index, workload), &mut &index)
}

pub fn contended(workload: &Workload) -> Contended {
    let index = Index::open(workload.settings.block_tokens, None);
    concurrent::run(workload, IndexReader::new(&index, workload), &index)
}

struct LaneReader<'a>(&'a Replica, [u32; 16]);

impl Reader for LaneReader<'_> {
    fn query(&mut self, hashes: &[u64]) {
        self.1 = self.0.query(&Prompt::of_hashes(hashes));
    }

    fn scores(&mut self, scores: &mut [u32]) {
        scores[..16].copy_from_slice(&self.1);
    }
}

/// An event goes to its pool's index and filter, and the delta goes on to the replica.
struct Pools<'a> {
    lanes: Vec<(Index, Filter)>,
    workers_per_lane: usize,
    replica: &'a Replica,
}

impl Writer for Pools<'_> {
    type Input = Event;

    fn prepare(&self, event: &Event) -> Event {
        event.clone()
    }

    fn write(&mut self, event: &mut Event) {
        let lane = event.worker / self.workers_per_lane;
        let (index, filter) = &self.lanes[lane];
        { index }.write(event);
        filter.publish(Filter::DELTA, |message| self.replica.apply(lane, message));
    }
}

pub fn filter(workload: &Workload) -> Times {
    let replay = Replay::new(workload, Queries::Lanes);
    let replica = Replica::open(workload.settings.block_tokens);
    let open = |lane| {
        let filter = Filter::open(workload.lane_blocks());
        filter.publish(Filter::SNAPSHOT, |message| replica.apply(lane, message));
        (Index::open(workload.settings.block_tokens, Some(&filter)), filter)
    };
    let lanes = (0..16).map(open).collect();
    let mut pools = Pools { lanes, workers_per_lane: workload.workers_per_lane(), replica: &replica };
    replay.run(&mut LaneReader(&replica, [0; 16]), &mut pools)
}
