//! Turns requests into queries and events, by routing them over workers with LRU caches. Each worker's plain
//! set of blocks gives the right answer to every query.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::{abi::Prompt, trace::Request};

#[derive(Clone, Copy, Default)]
pub struct Settings {
    pub workers: usize,
    pub block_tokens: usize,
    pub capacity_tokens: usize,
    pub one_block_events: bool,
    /// Each request loses one block, removals are shuffled, and only what is missing is stored again.
    pub holes: bool,
}

/// A removal has no hashes.
#[derive(Clone)]
pub struct Event {
    pub worker: usize,
    pub parent: Option<u64>,
    pub ids: Vec<u64>,
    pub hashes: Vec<u64>,
}

impl Event {
    pub fn is_store(&self) -> bool {
        !self.hashes.is_empty()
    }
}

/// One request: a query, and then the events of serving it.
pub struct Step {
    pub request: Request,
    pub hashes: Vec<u64>,
    pub ids: Vec<u64>,
    pub expected: Vec<u32>,
    pub events: Vec<Event>,
}

pub struct Workload {
    pub settings: Settings,
    pub steps: Vec<Step>,
    pub resident_blocks: usize,
    pub written_blocks: usize,
}

#[derive(Default)]
struct Cache {
    last_use: FxHashMap<u64, usize>,
    /// Oldest first, and a chain's tail before its head. An entry counts only if it is the id's last use.
    uses: VecDeque<(u64, usize)>,
    load: f64,
}

impl Cache {
    fn serve(&mut self, worker: usize, now: usize, ids: &[u64], hashes: &[u64]) -> Vec<Event> {
        let is_new: Vec<bool> = ids.iter().map(|&id| self.last_use.insert(id, now).is_none()).collect();
        self.uses.extend(ids.iter().rev().map(|&id| (id, now)));
        let (mut events, mut start) = (Vec::new(), 0_usize);
        for stretch in is_new.chunk_by(|left, right| left == right) {
            let blocks = start..start + stretch.len();
            if stretch[0] {
                let parent = start.checked_sub(1).map(|before| ids[before]);
                events.push(Event {
                    worker,
                    parent,
                    ids: ids[blocks.clone()].to_vec(),
                    hashes: hashes[blocks].to_vec(),
                });
            }
            start += stretch.len();
        }
        events
    }

    fn evict_down_to(&mut self, capacity: usize) -> Vec<u64> {
        let mut evicted = Vec::new();
        while self.last_use.len() > capacity
            && let Some((id, time)) = self.uses.pop_front()
        {
            if self.last_use.get(&id) == Some(&time) {
                self.last_use.remove(&id);
                evicted.push(id);
            }
        }
        evicted
    }
}

pub fn split(event: Event) -> Vec<Event> {
    let one = |at: usize| Event {
        worker: event.worker,
        parent: at.checked_sub(1).map(|before| event.ids[before]).or(event.parent),
        ids: vec![event.ids[at]],
        hashes: event.hashes.get(at).copied().into_iter().collect(),
    };
    (0..event.ids.len()).map(one).collect()
}

impl Workload {
    pub fn new(requests: &[Request], settings: Settings) -> Self {
        let mut caches: Vec<Cache> = (0..settings.workers).map(|_| Cache::default()).collect();
        let (mut steps, mut tokens, mut random) = (Vec::new(), Vec::new(), fastrand::Rng::with_seed(2));
        let decay = 1.0 - 0.25 / settings.workers as f64;
        for (now, request) in requests.iter().enumerate() {
            request.write_tokens(&mut tokens);
            // An engine's id is a digest of the whole prefix, as a chain hash is.
            let (hashes, ids) = Prompt::of_tokens(&tokens).routing_hashes(settings.block_tokens);
            let held =
                |cache: &Cache| ids.iter().take_while(|id| cache.last_use.contains_key(id)).count() as u32;
            let expected: Vec<u32> = caches.iter().map(held).collect();
            let missing = |worker: usize| (ids.len() - expected[worker] as usize) as f64;
            let cost = |worker: &usize| missing(*worker) + 0.5 * caches[*worker].load;
            let worker = (0..settings.workers).min_by(|a, b| cost(a).total_cmp(&cost(b))).expect("a worker");
            caches.iter_mut().for_each(|cache| cache.load *= decay);

            let cache = &mut caches[worker];
            cache.load += missing(worker);
            let mut events = cache.serve(worker, now, &ids, &hashes);
            let mut removed = cache.evict_down_to(settings.capacity_tokens / settings.block_tokens);
            if settings.holes {
                removed.extend(random.choice(&ids).filter(|id| cache.last_use.remove(id).is_some()));
                random.shuffle(&mut removed);
            }
            if !removed.is_empty() {
                events.push(Event { worker, parent: None, ids: removed, hashes: Vec::new() });
            }
            if settings.one_block_events {
                events = events.into_iter().flat_map(split).collect();
            }
            steps.push(Step { request: request.clone(), hashes, ids, expected, events });
        }
        let resident_blocks = caches.iter().map(|cache| cache.last_use.len()).sum();
        let written_blocks = steps.iter().flat_map(|step| &step.events).map(|event| event.ids.len()).sum();
        Self { settings, steps, resident_blocks, written_blocks }
    }

    pub fn events(&self) -> impl Iterator<Item = &Event> {
        self.steps.iter().flat_map(|step| &step.events)
    }

    /// A filter's lane covers this many workers.
    pub fn workers_per_lane(&self) -> usize {
        self.settings.workers.div_ceil(16)
    }

    /// What a lane's workers can hold, with room for a store that comes before its evictions.
    pub fn lane_blocks(&self) -> usize {
        self.workers_per_lane() * self.settings.capacity_tokens / self.settings.block_tokens * 5 / 4
    }
}
