//! kvloft's resident prefix cache beside kvbm-logical. `docs/resident.md` has the method.

// Each benchmark uses a part of what they share.
#[allow(dead_code)]
#[macro_use]
#[path = "../../common/mod.rs"]
mod common;
#[allow(dead_code)]
#[path = "../../common/cache.rs"]
mod engine;

mod kvbm;

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use common::{Arguments, heap_bytes, report::Report, trace::Request};
use engine::{Engine, Scope, Sequence, Settings};
use kvbm::Backend;
use sha2::{Digest, Sha256};

const SIZES: [usize; 3] = [2000, 6000, 20_000];
const AHEAD: usize = 64;
const MEMORY_LIMIT: f64 = 160.0;

#[derive(Clone, Copy)]
struct Pass {
    time: Duration,
    hits: usize,
    heap_bytes: usize,
}

/// An id is a block of two tokens. One more token at the end lets every block match.
fn engine(pages: usize, is_lru: bool) -> Engine {
    Engine::new(Settings { block_tokens: 2, pages, is_lru, has_events: false })
}

fn sequence(engine: &Engine, ids: &[u64]) -> Sequence {
    let tokens: Vec<u32> = ids.iter().flat_map(|&id| [id as u32, (id >> 32) as u32]).chain([0]).collect();
    engine.sequence(&tokens, &Scope::none()).with_keys()
}

/// Gives the time that `serve` took, and its hits. Keys are made off the clock, a few requests ahead, as an
/// engine makes them when a request arrives.
fn timed<Subject, Keys>(
    subject: &mut Subject,
    requests: &[&[u64]],
    keys: impl Fn(&Subject, &[u64]) -> Keys,
    serve: impl Fn(&mut Subject, Keys) -> usize,
) -> (Duration, usize) {
    requests.chunks(AHEAD).fold((Duration::ZERO, 0), |(time, hits), requests| {
        let ready: Vec<_> = requests.iter().map(|ids| keys(subject, ids)).collect();
        let start = Instant::now();
        let more: usize = ready.into_iter().map(|keys| serve(subject, keys)).sum();
        (time + start.elapsed(), hits + more)
    })
}

fn replay(requests: &[&[u64]], blocks: usize, is_lru: bool) -> Pass {
    let (before, mut engine) = (heap_bytes(), engine(blocks, is_lru));
    let (time, hits) = timed(&mut engine, requests, sequence, Engine::serve);
    Pass { time, hits, heap_bytes: heap_bytes() - before }
}

fn nanoseconds(time: Duration, blocks: usize) -> f64 {
    time.as_nanos() as f64 / blocks as f64
}

struct Bench {
    arguments: Arguments,
    report: Report,
}

impl Bench {
    fn passes(&self, case: &str) -> Option<usize> {
        case.contains(&self.arguments.only).then_some(if self.arguments.quick { 3 } else { 7 })
    }

    fn trace_case(&mut self, requests: &[Request], blocks: usize) {
        let case = &format!("{blocks} blocks");
        let Some(passes) = self.passes(case) else { return };
        let ids = requests.iter().map(|request| &request.hash_ids[..request.hash_ids.len().min(blocks)]);
        let ids: Vec<_> = ids.filter(|ids| !ids.is_empty()).collect();
        // The subjects take turns, so that a slow spell of the machine falls on all of them.
        let (mut ours, mut ours_lru, mut peers) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..passes {
            ours.push(replay(&ids, blocks, false));
            ours_lru.push(replay(&ids, blocks, true));
            peers.extend(Backend::ALL.map(|backend| kvbm::replay(&ids, blocks, backend)));
        }
        assert_eq!(ours_lru[0].hits, peers[0].hits, "under LRU, both must hit the same blocks");
        // A first pass also fills the allocator's caches, which count as used.
        let best = |passes: Vec<Pass>| {
            let least = |a: Pass, b: Pass| Pass {
                time: a.time.min(b.time),
                heap_bytes: a.heap_bytes.min(b.heap_bytes),
                ..a
            };
            passes.into_iter().reduce(least).expect("a pass")
        };
        let [ours, ours_lru, peer] = [ours, ours_lru, peers].map(best);
        let references = ids.iter().map(|ids| ids.len()).sum();
        let time = |pass: Pass| nanoseconds(pass.time, references);
        self.report.row(case, "time", "kvbm-logical", [ours, peer].map(time));
        self.report.row(case, "time-lru", "report:kvbm-logical", [ours_lru, peer].map(time));
        let memory = [ours, peer].map(|pass| pass.heap_bytes as f64 / blocks as f64);
        self.report.row(case, "memory", "report:kvbm-logical", memory);
    }

    fn keys_case(&mut self) {
        const TOKENS: usize = 128 << 10;
        const BLOCK_TOKENS: usize = 16;
        let case = "keys of 128k tokens";
        let Some(passes) = self.passes(case) else { return };
        let mut random = fastrand::Rng::with_seed(1);
        let tokens: Vec<u32> = (0..TOKENS).map(|_| random.u32(..150_000)).collect();
        let bytes: Vec<u8> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
        let engine = Engine::new(Settings { block_tokens: BLOCK_TOKENS, pages: 1, ..Settings::default() });
        let ours = || drop(engine.sequence(&tokens, &Scope::none()).with_keys());
        let peer = || {
            let link = |parent: &mut [u8; 32], block| {
                *parent = Sha256::new().chain_update(*parent).chain_update(block).finalize().into();
                Some(*parent)
            };
            black_box(Vec::from_iter(bytes.chunks(4 * BLOCK_TOKENS).scan([0; 32], link)));
        };
        let mut best = [f64::MAX; 2];
        for _ in 0..10 * passes {
            for (best, subject) in best.iter_mut().zip([&ours as &dyn Fn(), &peer]) {
                let start = Instant::now();
                subject();
                *best = best.min(nanoseconds(start.elapsed(), TOKENS / BLOCK_TOKENS));
            }
        }
        self.report.row(case, "time", "sha256-chain", best);
    }

    /// The same work in a small and in a large cache: chains of 32 blocks, and requests that each share the
    /// first half of a random one.
    fn scale_case(&mut self) {
        const CHAIN: u64 = 32;
        const REQUESTS: usize = 20_000;
        let case = "10 million against 10 thousand";
        let Some(passes) = self.passes(case) else { return };
        let [large, small] = [10_000_000, 10_000].map(|blocks| {
            let before = heap_bytes();
            let (mut engine, chains) = (engine(blocks, false), blocks as u64 / CHAIN);
            for chain in 0..chains {
                engine.serve(sequence(&engine, &[chain; CHAIN as usize]));
            }
            let (mut random, mut best) = (fastrand::Rng::with_seed(1), Duration::MAX);
            for _ in 0..passes {
                let halves = (0..REQUESTS).flat_map(|_| [random.u64(..chains), random.u64(chains..)]);
                let ids: Vec<u64> = halves.flat_map(|id| [id; CHAIN as usize / 2]).collect();
                let requests = Vec::from_iter(ids.chunks(CHAIN as usize));
                best = best.min(timed(&mut engine, &requests, sequence, Engine::serve).0);
            }
            (nanoseconds(best, REQUESTS * CHAIN as usize), (heap_bytes() - before) as f64 / blocks as f64)
        });
        self.report.row(case, "time", "report:small-cache", [large.0, small.0]);
        self.report.row("10 million blocks", "memory", "report:limit", [large.1, MEMORY_LIMIT]);
    }

    /// Every block is a tail here, which costs the most.
    fn lone_blocks_case(&mut self) {
        const BLOCKS: usize = 80_000;
        let case = "prompts of one block";
        let Some(_) = self.passes(case) else { return };
        let ids: Vec<u64> = (0..2 * BLOCKS as u64).collect();
        let memory = replay(&Vec::from_iter(ids.chunks(1)), BLOCKS, false).heap_bytes as f64 / BLOCKS as f64;
        self.report.row(case, "memory", "report:limit", [memory, MEMORY_LIMIT]);
    }
}

fn main() -> anyhow::Result<()> {
    let (arguments, requests) = Arguments::read("scripts/bench cache")?;
    let mut bench = Bench { report: Report::new(arguments.json), arguments };
    SIZES.into_iter().for_each(|blocks| bench.trace_case(&requests, blocks));
    bench.keys_case();
    bench.scale_case();
    bench.lone_blocks_case();
    bench.report.finish();
    Ok(())
}
