//! `ChainIndex` of the crate kv-index.

use kv_index::{
    ChainBlockMap, ChainIndex, ContentHash, SequenceHash, StoredBlock, compute_request_content_hashes,
};

use crate::{
    concurrent::{self, Contended},
    replay::{Queries, Reader, Replay, Times, Writer},
    workload::{Event, Workload},
};

struct ChainReader<'a> {
    index: &'a ChainIndex,
    block_tokens: usize,
    rows: Vec<(u32, u32)>,
}

impl ChainReader<'_> {
    fn score<T>(&mut self, hashes: &[T], hash_of: impl Fn(&T) -> u64) {
        self.rows.clear();
        self.index.score_into(hashes, hash_of, false, |worker, score| self.rows.push((worker, score)));
    }
}

impl Reader for ChainReader<'_> {
    fn query(&mut self, hashes: &[u64]) {
        self.score(hashes, |&hash| hash);
    }

    fn query_tokens(&mut self, tokens: &[u32]) {
        self.score(&compute_request_content_hashes(tokens, self.block_tokens), |hash| hash.0);
    }

    fn scores(&mut self, scores: &mut [u32]) {
        self.rows.iter().for_each(|&(worker, score)| scores[worker as usize] = score);
    }
}

struct ChainWriter<'a> {
    index: &'a ChainIndex,
    maps: Vec<ChainBlockMap>,
}

enum Change {
    Stored(Option<SequenceHash>, Vec<StoredBlock>),
    Removed(Vec<SequenceHash>),
}

impl Writer for ChainWriter<'_> {
    type Input = (usize, Change);

    fn prepare(&self, event: &Event) -> Self::Input {
        let ids = event.ids.iter().map(|&id| SequenceHash(id));
        if !event.is_store() {
            return (event.worker, Change::Removed(ids.collect()));
        }
        let block = |(seq_hash, &hash)| StoredBlock { seq_hash, content_hash: ContentHash(hash) };
        (
            event.worker,
            Change::Stored(event.parent.map(SequenceHash), ids.zip(&event.hashes).map(block).collect()),
        )
    }

    fn write(&mut self, (worker, change): &mut Self::Input) {
        let (worker, map) = (*worker as u32, &mut self.maps[*worker]);
        match change {
            Change::Stored(parent, blocks) => {
                self.index.apply_stored(worker, blocks, *parent, map).expect("stored")
            }
            Change::Removed(ids) => self.index.apply_removed(worker, ids, map),
        }
    }
}

fn with_index<T>(workload: &Workload, body: impl FnOnce(ChainReader, ChainWriter) -> T) -> T {
    let (workers, block_tokens) = (workload.settings.workers, workload.settings.block_tokens);
    let index = &ChainIndex::with_max_workers(workers);
    for worker in 0..workers {
        assert_eq!(index.intern_worker(&worker.to_string()).ok(), Some(worker as u32));
    }
    let maps = (0..workers).map(|_| ChainBlockMap::new()).collect();
    body(ChainReader { index, block_tokens, rows: Vec::with_capacity(workers) }, ChainWriter { index, maps })
}

pub fn index(workload: &Workload, queries: Queries) -> Times {
    let replay = Replay::new(workload, queries);
    with_index(workload, |mut reader, mut writer| {
        let mut times = replay.run(&mut reader, &mut writer);
        // It allocates in large chunks. What it has not reached yet is not held against it.
        let stats = writer.index.stats();
        let unused = stats.arena_chunk_bytes - stats.arena_bytes + stats.slab_bytes - stats.header_bytes;
        times.heap_bytes = times.heap_bytes.saturating_sub(unused);
        times
    })
}

pub fn contended(workload: &Workload) -> Contended {
    with_index(workload, |reader, writer| concurrent::run(workload, reader, writer))
}
