//! A full-level recording, as the calls that each cache got.

use std::{
    collections::btree_map::{BTreeMap, Entry},
    fs::File,
    io::Read,
    path::Path,
};

use anyhow::{Result, ensure};
use kvloft::{
    cache::{Marks, Policy},
    records::{
        Filter, Record, Records,
        record::{Evict, Id, Publish, Removal, Request},
    },
};
use rustc_hash::FxHashMap;

use super::trace::{MAX_REQUEST_BLOCKS, MAX_TRACE_BLOCKS};
use crate::records::Timeline;

/// Sequences are numbered as they begin.
pub enum Call {
    /// The sequence was published with no acquire.
    Begin {
        sequence: usize,
    },
    /// `live` is how many blocks the recorded cache matched.
    Acquire {
        sequence: usize,
        keys: Vec<u64>,
        wanted: usize,
        live: usize,
    },
    /// With `lets_go`, the engine had not kept what it matched.
    Publish {
        sequence: usize,
        first: usize,
        keys: Vec<u64>,
        length: usize,
        marks: Marks,
        lets_go: bool,
    },
    /// The engine evicted until this many blocks were left.
    MakeRoom {
        left: usize,
        classes: u64,
        has_pins: bool,
    },
    /// A purge took every block.
    Clear,
    Remove {
        keys: Vec<u64>,
    },
}

pub struct Sequence {
    /// As of the calls that have been read.
    keys: Vec<u64>,
    matched: usize,
    pub last_call: usize,
}

/// One cache with resident pages, or all those that have only a store.
#[derive(Default)]
pub struct Script {
    pub calls: Vec<Call>,
    pub sequences: Vec<Sequence>,
    /// The resident budget in blocks, if it is known.
    pub size: Option<usize>,
    pub policy: Option<Policy>,
    /// Its evictions freed other spaces too, so they say nothing of how many blocks fit.
    is_hybrid: bool,
    /// How many blocks it published or matched, which is more than it can ever hold.
    pub most_blocks: usize,
    pub longest: usize,
    /// The sequence that missed a block and has yet to publish it, and the one that ends with a block.
    awaited: FxHashMap<u64, usize>,
    ends: FxHashMap<u64, usize>,
}

fn keys(ids: Vec<Id>) -> Vec<u64> {
    ids.into_iter().map(|id| id.0).collect()
}

impl Script {
    fn begin(&mut self, keys: &[u64], matched: usize) -> usize {
        let sequence = self.sequences.len();
        self.awaited.extend(keys[matched..].iter().map(|&key| (key, sequence)));
        self.ends.extend(keys.last().map(|&key| (key, sequence)));
        self.sequences.push(Sequence { keys: keys.into(), matched, last_call: self.calls.len() });
        (self.most_blocks, self.longest) = (self.most_blocks + keys.len(), self.longest.max(keys.len()));
        sequence
    }

    /// Gives how many blocks were wanted, and how many were found.
    fn acquire(&mut self, request: Request) -> (usize, usize) {
        let live = if self.size.is_some() { request.known } else { request.matched };
        let keys = keys(request.blocks);
        let wanted = keys.len().min(request.wanted as usize);
        let (live, sequence) = (wanted.min(live as usize), self.begin(&keys, wanted.min(live as usize)));
        self.calls.push(Call::Acquire { sequence, keys, wanted, live });
        (wanted, live)
    }

    /// A publish names no sequence, so its blocks must tell whose it is.
    fn publisher(&mut self, first: usize, parent: Option<u64>, key: u64) -> Option<usize> {
        let has = |sequence: usize, at: usize, key| self.sequences[sequence].keys.get(at) == Some(&key);
        let latest = self.sequences.len().checked_sub(1);
        let mut candidates = latest.into_iter().chain(self.awaited.get(&key).copied());
        if let Some(sequence) = candidates.find(|&sequence| has(sequence, first, key)) {
            return Some(sequence);
        }
        if let Some((parent, at)) = parent.zip(first.checked_sub(1)) {
            let ending = self.ends.get(&parent).copied();
            let is_its_end = |&sequence: &usize| self.sequences[sequence].keys.len() == first;
            let mut candidates = latest.filter(is_its_end).into_iter().chain(ending).chain(latest);
            return candidates.find(|&sequence| has(sequence, at, parent));
        }
        let sequence = (first == 0).then(|| self.begin(&[], 0))?;
        self.calls.push(Call::Begin { sequence });
        Some(sequence)
    }

    fn publish(&mut self, publish: Publish) {
        let Publish { first, parent, length, held, resident, priority, classes, blocks, .. } = publish;
        let (first, keys) = (first as usize, keys(blocks));
        let (Some(&head), Some(&tail)) = (keys.first(), keys.last()) else { return };
        let Some(sequence) = self.publisher(first, parent.map(|id| id.0), head) else { return };
        keys.iter().for_each(|key| _ = self.awaited.remove(key));
        self.ends.insert(tail, sequence);
        let known = &mut self.sequences[sequence];
        overlay(&mut known.keys, first, &keys);
        known.last_call = self.calls.len();
        let lets_go = resident && held == 0 && std::mem::take(&mut known.matched) > 0;
        let length =
            (length as usize).clamp(first + keys.len(), (first + keys.len()).max(MAX_REQUEST_BLOCKS));
        (self.most_blocks, self.longest) =
            (self.most_blocks + keys.len(), self.longest.max(first + keys.len()));
        let marks = Marks { classes: if classes == 0 { 1 } else { classes }, priority };
        self.calls.push(Call::Publish { sequence, first, keys, length, marks, lets_go });
    }

    fn evict(&mut self, Evict { cause, displaced, left, pinned, classes, blocks, .. }: Evict) {
        match cause {
            Removal::Room if displaced || self.is_hybrid || self.size.is_none() => {}
            Removal::Room => {
                self.calls.push(Call::MakeRoom { left: left as usize, classes, has_pins: pinned > 0 })
            }
            Removal::Purged if left == 0 => self.calls.push(Call::Clear),
            _ => self.calls.push(Call::Remove { keys: keys(blocks) }),
        }
    }
}

/// Puts keys in their places from `first` on. Gives the place from which they replace others, if they do.
pub fn overlay(chain: &mut Vec<u64>, first: usize, keys: &[u64]) -> Option<usize> {
    let same = chain[first..].iter().zip(keys).take_while(|(known, key)| known == key).count();
    let fork = (same < keys.len() && first + same < chain.len()).then_some(first + same);
    if same < keys.len() {
        chain.splice(first + same.., keys[same..].iter().copied());
    }
    fork
}

#[derive(Default)]
pub struct Recording {
    pub scripts: Vec<Script>,
    pub requests: usize,
    /// How many blocks the requests wanted, and how many the recorded caches found.
    pub blocks: usize,
    pub live_hits: usize,
}

impl Recording {
    /// A pipe is a trace, and must not be read here.
    pub fn is_one(path: &Path) -> bool {
        let mut start = [0; 16];
        path.is_file()
            && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && start == *b"SQLite format 3\0"
    }

    pub fn read(path: &Path, only: Option<u64>) -> Result<Self> {
        let mut timeline = Timeline::of(path)?;
        timeline.check_has(only)?;
        timeline.sessions.retain(|session| only.is_none_or(|id| id == session.id));
        // Caches without resident pages share the first script, as they share their store.
        let mut recording = Self { scripts: vec![Script::default()], ..Self::default() };
        let mut resident = BTreeMap::new();
        // After the byte limit has taken a cache's configuration, it comes again later than its requests.
        for found in Records::of(path, Filter { session: only, kinds: &["cache"] })? {
            let (row, Record::Cache(cache)) = found? else { continue };
            if cache.resident_blocks > 0
                && let Entry::Vacant(place) = resident.entry((row.session, cache.handle))
            {
                place.insert(recording.scripts.len());
                let (size, policy) =
                    (Some(cache.resident_blocks as usize), cache.policy.and_then(|it| it.parse().ok()));
                recording.scripts.push(Script { size, policy, is_hybrid: cache.hybrid, ..Script::default() });
            }
        }
        timeline.read(|event| {
            let (session, scripts) = (event.session.id, &mut recording.scripts);
            let script = |handle| resident.get(&(session, handle)).copied().unwrap_or(0);
            match event.record {
                Record::Request(request) => {
                    let (wanted, live) = scripts[script(request.handle)].acquire(request);
                    recording.requests += 1;
                    recording.blocks += wanted;
                    recording.live_hits += live;
                }
                Record::Publish(publish) if publish.resident || script(publish.handle) == 0 => {
                    scripts[script(publish.handle)].publish(publish);
                }
                Record::Evict(evict) => scripts[script(evict.handle)].evict(evict),
                _ => {}
            }
            ensure!(
                recording.blocks <= MAX_TRACE_BLOCKS,
                "a recording may list {MAX_TRACE_BLOCKS} blocks at most"
            );
            Ok(())
        })?;
        ensure!(
            recording.blocks > 0,
            "{path:?} has no request for a whole block; record with KVLOFT_RECORDS_LEVEL=full"
        );
        recording.scripts.retain(|script| script.most_blocks > 0);
        Ok(recording)
    }
}
