//! Event batches in vLLM's named form, read by kvloft and by Dynamo.

use std::{hint::black_box, time::Instant};

use dynamo_kv_router::{
    protocols::WorkerWithDpRank,
    zmq_wire::{ZmqEventNormalizer, decode_event_batch},
};

use crate::{abi::Index, workload::Workload};

const BATCHES: usize = 1000;

#[derive(serde::Serialize)]
#[serde(tag = "type")]
enum Wire<'a> {
    BlockStored {
        block_hashes: &'a [u64],
        parent_block_hash: Option<u64>,
        token_ids: &'a [u32],
        block_size: usize,
        lora_id: Option<u64>,
        medium: &'a str,
    },
    BlockRemoved {
        block_hashes: &'a [u64],
        medium: &'a str,
    },
}

pub struct Batches {
    /// The worker, its sequence number, the number of events and the payload.
    batches: Vec<(usize, u64, usize, Vec<u8>)>,
    block_tokens: usize,
    blocks: usize,
}

/// Nanoseconds a block: to decode, and to decode and hash. kvloft's second figure includes indexing.
pub type Costs = [f64; 2];

impl Batches {
    pub fn new(workload: &Workload) -> Self {
        let (block_size, mut tokens) = (workload.settings.block_tokens, Vec::new());
        let (mut batches, mut blocks, mut sent) = (Vec::new(), 0, vec![0; workload.settings.workers]);
        for step in workload.steps.iter().filter(|step| !step.events.is_empty()).take(BATCHES) {
            step.request.write_tokens(&mut tokens);
            let mut events = Vec::new();
            for event in &step.events {
                let (block_hashes, medium) = (event.ids.as_slice(), "GPU");
                blocks += block_hashes.len();
                events.push(
                    match step.ids.iter().position(|id| *id == event.ids[0]).filter(|_| event.is_store()) {
                        Some(first) => {
                            let token_ids = &tokens[first * block_size..][..block_hashes.len() * block_size];
                            let parent_block_hash = event.parent;
                            Wire::BlockStored {
                                block_hashes,
                                parent_block_hash,
                                token_ids,
                                block_size,
                                lora_id: None,
                                medium,
                            }
                        }
                        None => Wire::BlockRemoved { block_hashes, medium },
                    },
                );
            }
            let (worker, payload) = (step.events[0].worker, rmp_serde::to_vec_named(&(0.5, &events, 0)));
            batches.push((worker, sent[worker], events.len(), payload.expect("msgpack")));
            sent[worker] += 1;
        }
        Self { batches, block_tokens: block_size, blocks }
    }

    fn time(&self, mut read: impl FnMut(usize, u64, usize, &[u8])) -> f64 {
        let start = Instant::now();
        self.batches
            .iter()
            .for_each(|(worker, sequence, events, payload)| read(*worker, *sequence, *events, payload));
        start.elapsed().as_nanos() as f64 / self.blocks as f64
    }

    pub fn ours(&self) -> Costs {
        const REPEATED: u32 = 1;
        let index = Index::open(self.block_tokens, None);
        let whole = self.time(|worker, sequence, events, payload| {
            assert_eq!(index.apply(worker, sequence, payload).applied_events as usize, events);
        });
        // A batch that comes again is decoded, to learn its rank, and then dropped.
        let decoding = self.time(|worker, sequence, _, payload| {
            assert_eq!(index.apply(worker, sequence, payload).outcome, REPEATED);
        });
        [decoding, whole]
    }

    pub fn dynamo(&self) -> Costs {
        let decode = |payload: &[u8]| decode_event_batch(payload).expect("a batch").events;
        let decoding =
            self.time(|_, _, events, payload| assert_eq!(black_box(decode(payload)).len(), events));
        let mut normalizer = ZmqEventNormalizer::new(self.block_tokens as u32);
        let whole = self.time(|worker, sequence, _, payload| {
            for event in decode(payload) {
                black_box(
                    normalizer
                        .normalize(event, sequence, WorkerWithDpRank::new(worker as u64, 0))
                        .expect("kept"),
                );
            }
        });
        [decoding, whole]
    }
}
