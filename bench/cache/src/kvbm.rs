//! The same work in kvbm-logical.

use kvbm_logical::{BlockManager, BlockRegistry, SequenceHash, manager::FrequencyTrackingCapacity};

use crate::{Pass, common::heap_bytes, timed};

const BLOCK_TOKENS: usize = 16;

#[derive(Clone)]
struct Device;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Lru,
    MultiLru,
    Lineage,
    HashMap,
}

impl Backend {
    pub const ALL: [Self; 4] = [Self::Lru, Self::MultiLru, Self::Lineage, Self::HashMap];

    fn manager(self, blocks: usize) -> BlockManager<Device> {
        let builder = BlockManager::builder().block_count(blocks).block_size(BLOCK_TOKENS);
        // Only this back end needs the frequencies, so the others are spared their cost.
        let registry = match self {
            Self::MultiLru => BlockRegistry::builder()
                .frequency_tracker(FrequencyTrackingCapacity::Small.create_tracker())
                .build(),
            _ => BlockRegistry::new(),
        };
        let builder = match self {
            Self::Lru => builder.with_lru_backend(),
            Self::MultiLru => builder.with_multi_lru_backend(),
            Self::Lineage => builder.with_lineage_backend(),
            Self::HashMap => builder.with_hashmap_backend(),
        };
        builder.registry(registry).build().expect("a block manager")
    }
}

fn hashes(ids: &[u64]) -> Vec<SequenceHash> {
    let mut last: Option<SequenceHash> = None;
    let next = |&id: &u64| {
        let hash = fastrand::Rng::with_seed(id).u64(..);
        *last.insert(last.map_or_else(|| SequenceHash::root(hash), |last| last.extend(hash)))
    };
    ids.iter().map(next).collect()
}

fn serve(manager: &mut BlockManager<Device>, hashes: Vec<SequenceHash>) -> usize {
    let matched = manager.match_blocks(&hashes);
    let (hits, missing) = (matched.len(), &hashes[matched.len()..]);
    let pages = manager.allocate_blocks(missing.len()).expect("room for a request");
    let staged = pages.into_iter().zip(missing).map(|(page, &hash)| page.stage(hash, BLOCK_TOKENS).ok());
    let stored = manager.register_blocks(staged.collect::<Option<_>>().expect("blocks of its size"));
    // Tails first, so that they are evicted first.
    matched.into_iter().chain(stored).rev().for_each(drop);
    hits
}

pub fn replay(requests: &[&[u64]], blocks: usize, backend: Backend) -> Pass {
    let (before, mut manager) = (heap_bytes(), backend.manager(blocks));
    let (time, hits) = timed(&mut manager, requests, |_, ids| hashes(ids), serve);
    Pass { time, hits, heap_bytes: heap_bytes() - before }
}
