//! The index against plain models. `events/` has four workers' streams, encoded by the event classes of
//! vLLM and SGLang; the tool's tests replay them.

mod exact;
mod filter;
mod hashes;
mod model;
mod selection;
mod threads;
mod wire;

use kvloft::{
    event::{Tier, Worker},
    index::{Index, Overlap},
    key::routing::Prompt,
};

const WORKER: Worker = Worker { id: 1, rank: 0 };

fn overlaps(index: &Index, prompt: Prompt<'_>) -> Vec<Overlap> {
    let mut rows = Vec::new();
    index.overlaps(prompt, &mut rows).unwrap();
    rows
}

/// Stores a whole prompt on a worker's device.
fn store(index: &Index, worker: Worker, ids: &[u64], hashes: &[u64]) {
    index.insert(worker, Tier::Device, None, ids, Prompt::Hashes(hashes)).unwrap();
}
