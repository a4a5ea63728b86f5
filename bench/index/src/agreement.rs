//! kvloft gives what the real dynamo-kv-router gives. `tests/index-peers/run` runs these.

use std::ffi::CString;

use dynamo_kv_router::{
    indexer::cuckoo::{CkfConfig, DcCkfState},
    protocols::*,
};

use crate::{
    abi::{self, Filter, Index, Prompt},
    dynamo, ours,
    replay::{Queries, Writer},
    smg, trace,
    workload::{Settings, Workload},
};

#[test]
fn routing_hashes_are_dynamos() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..3000 {
        let block_tokens = random.choice([1, 2, 4, 15, 16, 32, 59, 60, 61, 64, 256, 512]).unwrap();
        let tokens: Vec<u32> = (0..random.usize(..block_tokens * 12)).map(|_| random.u32(..)).collect();
        let (lora, salt) =
            (random.choice([c"", c"adapter", c"red"]).unwrap(), random.choice([c"", c"red"]).unwrap());
        let (mut media, mut infos) = (Vec::new(), Vec::new());
        for block in 0..random.u64(..14) {
            let hashes: Vec<u64> = (0..random.usize(..4)).map(|_| random.u64(..)).collect();
            media.extend(hashes.iter().map(|&hash| [block, hash]));
            let objects =
                hashes.into_iter().map(|mm_hash| BlockMmObjectInfo { mm_hash, offsets: Vec::new() });
            infos.push(Some(BlockExtraInfo { mm_objects: objects.collect() }));
        }
        let mut prompt = Prompt::of_tokens(&tokens);
        (prompt.lora, prompt.salt, prompt.flags) = (lora.as_ptr(), salt.as_ptr(), random.u32(..2));
        (prompt.media, prompt.n_media) = (media.as_ptr(), media.len());
        let options = BlockHashOptions {
            block_mm_infos: Some(&infos),
            lora_name: lora.to_str().ok(),
            cache_namespace: salt.to_str().ok(),
            is_eagle: Some(prompt.flags == 1),
        };
        let theirs = compute_block_hash_for_seq(&tokens, block_tokens as u32, options);
        let expected = (theirs.iter().map(|hash| hash.0).collect(), compute_seq_hash_for_block(&theirs));
        assert_eq!(prompt.routing_hashes(block_tokens), expected);
    }
}

#[test]
fn media_hashes_are_dynamos() {
    for identifier in ["cat.png".to_owned(), "0123456789abcDEF".repeat(4), "g".repeat(64), "a".repeat(63)] {
        let ours = abi::media_hash(&CString::new(identifier.as_str()).unwrap());
        assert_eq!(Some(ours), hash_mm_identifier(&identifier));
    }
}

fn small_workload(workers: usize, holes: bool) -> Workload {
    let settings =
        Settings { workers, block_tokens: 64, capacity_tokens: 1 << 17, holes, ..Settings::default() };
    Workload::new(&trace::generate(600), settings)
}

/// Equal tables show that sizes, addresses, slot order, kicks and owner counts all agree.
#[test]
fn a_filter_is_dynamos_bucket_for_bucket() {
    const HEADER_BYTES: usize = 40;
    let workload = small_workload(3, true);
    // Between 75% and 90% of the slots fill, so that many inserts kick.
    let blocks = 6500;
    let mut theirs = DcCkfState::new(CkfConfig::new(blocks)).unwrap();
    let filter = Filter::open(blocks);
    let index = Index::open(64, Some(&filter));
    let mut fullest = 0;
    for event in workload.events() {
        // One block at a time, since neither promises an order within an event.
        for mut event in crate::workload::split(event.clone()) {
            assert_eq!(theirs.apply_event(dynamo::router_event(&event)).first_error(), None);
            (&index).write(&mut event);
        }
        let expected = theirs.barrier_snapshot().unwrap().1;
        fullest =
            fullest.max(theirs.stats().aggregation().occupied_slot_count() * 100 / (4 * expected.len()));
        let mut buckets = Vec::new();
        filter.publish(Filter::SNAPSHOT, |message| {
            let body = &message[HEADER_BYTES..message.len() - 8];
            buckets.extend(body.as_chunks().0.iter().map(|&bucket| u64::from_le_bytes(bucket)));
        });
        assert!(buckets == *expected, "the tables differ");
    }
    assert!(fullest >= 75, "the table was only {fullest}% full");
}

/// A replay checks every answer.
#[test]
fn every_subject_of_the_benchmark_answers_as_the_plain_sets_do() {
    let workload = &*Box::leak(Box::new(small_workload(16, false)));
    let with_holes = &small_workload(16, true);
    for times in [
        ours::index(workload, Queries::Tokens),
        ours::index(with_holes, Queries::Hashes),
        ours::filter(workload),
        smg::index(with_holes, Queries::Hashes),
        dynamo::tree(workload),
        dynamo::filter(workload),
    ] {
        assert_eq!(times.queries.len(), workload.steps.len());
    }
}
