//! Dynamo's real decoder reads the resident cache's events, and then sees what the cache holds.

use std::collections::HashMap;

use dynamo_kv_router::{
    protocols::*,
    zmq_wire::{ZmqEventNormalizer, decode_event_batch},
};

use crate::engine::{Engine, Media, Scope, Settings};

const BLOCK_TOKENS: usize = 4;
const RANK: u32 = 3;

/// A router's view: each block's id, its parent's, and the hash of its tokens.
#[derive(Default)]
struct Router {
    blocks: HashMap<u64, (Option<u64>, u64)>,
    /// Of stored, removed and cleared.
    counts: [usize; 3],
}

impl Router {
    fn read(&mut self, normalizer: &mut ZmqEventNormalizer, payload: &[u8]) {
        let batch = decode_event_batch(payload).expect("a batch");
        assert_eq!(batch.data_parallel_rank, Some(RANK as i32));
        for event in batch.events {
            let event = normalizer.normalize(event, 0, WorkerWithDpRank::new(1, RANK)).expect("a kept event");
            match event.event.data {
                KvCacheEventData::Stored(stored) => {
                    let mut parent = stored.parent_hash.map(|parent| parent.0);
                    assert!(parent.is_none_or(|parent| self.blocks.contains_key(&parent)));
                    for block in stored.blocks {
                        let before = parent.replace(block.block_hash.0);
                        assert_eq!(
                            self.blocks.insert(block.block_hash.0, (before, block.tokens_hash.0)),
                            None
                        );
                    }
                    self.counts[0] += 1;
                }
                KvCacheEventData::Removed(removed) => {
                    assert!(removed.block_hashes.iter().all(|id| self.blocks.remove(&id.0).is_some()));
                    self.counts[1] += 1;
                }
                KvCacheEventData::Cleared => {
                    self.blocks.clear();
                    self.counts[2] += 1;
                }
            }
        }
    }

    fn overlap(&self, hashes: &[LocalBlockHash]) -> usize {
        let child = |parent: &mut Option<u64>, hash: &LocalBlockHash| {
            let (&id, _) = self.blocks.iter().find(|(_, block)| **block == (*parent, hash.0))?;
            Some(parent.replace(id))
        };
        hashes.iter().scan(None, child).count()
    }
}

#[test]
fn dynamo_follows_the_resident_cache() {
    let settings =
        Settings { block_tokens: BLOCK_TOKENS, pages: 60, has_events: true, ..Settings::default() };
    let (mut engine, mut router, mut hits) = (Engine::new(settings), Router::default(), 0);
    let (mut normalizer, mut random) =
        (ZmqEventNormalizer::new(BLOCK_TOKENS as u32), fastrand::Rng::with_seed(5));
    for _ in 0..3000 {
        let blocks = (0..random.usize(3..7)).map(|_| random.choice([7, 70_000]).unwrap());
        let tokens: Vec<u32> = blocks.flat_map(|token| [token; BLOCK_TOKENS]).chain([0]).collect();
        // The adapter's name is in no key, so each goes with a salt of its own.
        let (salt, lora) = random.choice([("", c""), ("red", c""), ("blue", c"adapter")]).unwrap();
        // An image over blocks 1 and 2.
        let image = random.choice([None, Some(1), Some(0xee)]).unwrap();
        let media = Vec::from_iter(image.map(|byte| Media { digest: [byte; 32], position: 6, n_tokens: 4 }));
        let info = image.map(|byte| BlockExtraInfo {
            mm_objects: vec![BlockMmObjectInfo {
                mm_hash: u64::from_be_bytes([byte; 8]),
                offsets: Vec::new(),
            }],
        });
        let options = BlockHashOptions {
            block_mm_infos: Some(&[None, info.clone(), info]),
            lora_name: lora.to_str().ok(),
            cache_namespace: Some(salt),
            is_eagle: None,
        };
        let expected = router.overlap(&compute_block_hash_for_seq(&tokens, BLOCK_TOKENS as u32, options));
        let found = engine.serve(engine.sequence(&tokens, &Scope::new(salt.as_bytes(), lora, &media)));
        assert_eq!(found, expected);
        hits += found;
        if let batch @ [_, ..] = &engine.batch(RANK)[..] {
            router.read(&mut normalizer, batch);
        }
    }
    assert_eq!(router.blocks.len(), settings.pages);
    assert!(hits > 1000 && router.counts[1] > 1000 && router.counts[2] == 1, "{hits} {:?}", router.counts);
}
