//! Real threads on one index, filter and replica. `tests/sanitizers/run` runs this under ThreadSanitizer.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use kvloft::{
    event::{Tier, Worker},
    index::{
        Index, Options,
        filter::{self, DEFAULT_SEED, Filter, Kind, Replica},
    },
    key::routing::Prompt,
};

use crate::{overlaps, store};

const SHARED_BLOCKS: u64 = 40;
const WRITERS: u64 = 3;
const ROUNDS: u64 = 1500;

/// The shared blocks, and one of a few endings.
fn prompt(ending: u64) -> Vec<u64> {
    (0..SHARED_BLOCKS).chain((0..30).map(|block| 100 * (1 + ending % 4) + block)).collect()
}

struct Site {
    index: Index,
    filter: Arc<Filter>,
    replica: Replica,
    writing: AtomicUsize,
}

impl Site {
    /// The worker holds the shared blocks throughout, with or without one whole ending.
    fn write(&self, id: u64) {
        let worker = Worker { id, rank: 0 };
        for round in 0..ROUNDS {
            let blocks = prompt(round + id);
            store(&self.index, worker, &blocks, &blocks);
            self.index.remove(worker, Tier::Device, &blocks[SHARED_BLOCKS as usize..]).unwrap();
        }
        self.writing.fetch_sub(1, Relaxed);
    }

    fn read(&self, round: u64) {
        let blocks = prompt(round);
        let rows = overlaps(&self.index, Prompt::Hashes(&blocks));
        assert!(
            rows.len() as u64 == WRITERS && rows.iter().all(|row| [[40; 3], [70; 3]].contains(&row.blocks)),
            "{rows:?}"
        );
        let lane = self.replica.query(Prompt::Hashes(&blocks)).unwrap().blocks[0];
        assert!(lane == 40 || lane == 70, "{lane}");
    }

    fn publish(&self, round: u64) {
        let kind = if round.is_multiple_of(10) { Kind::Snapshot } else { Kind::Delta };
        self.filter
            .publish(kind)
            .unwrap()
            .into_iter()
            .for_each(|message| self.replica.apply(0, &message).unwrap());
        if round.is_multiple_of(50) {
            let copy = Index::load(Options::new(16), &self.index.dump().unwrap()).unwrap();
            assert_eq!(overlaps(&copy, Prompt::Hashes(&prompt(0))).len() as u64, WRITERS);
        }
    }
}

#[test]
fn readers_see_whole_events_while_writers_run() {
    let filter = Arc::new(Filter::new(filter::Options::new(1000)).unwrap());
    let index = Index::new(Options { filter: Some(filter.clone()), ..Options::new(16) }).unwrap();
    let shared = &prompt(0)[..SHARED_BLOCKS as usize];
    (0..WRITERS).for_each(|id| store(&index, Worker { id, rank: 0 }, shared, shared));
    let (replica, writing) = (Replica::new(16, DEFAULT_SEED).unwrap(), AtomicUsize::new(WRITERS as usize));
    // Scoped threads end through code in std, which the sanitizer cannot see into.
    let site = &*Box::leak(Box::new(Site { index, filter, replica, writing }));
    site.publish(0);
    let repeat = |work: fn(&Site, u64)| {
        thread::spawn(move || {
            (1..)
                .take_while(|&round| round < 100 || site.writing.load(Relaxed) > 0)
                .for_each(|round| work(site, round))
        })
    };
    let mut threads = Vec::from([Site::read, Site::read, Site::publish].map(repeat));
    threads.extend((0..WRITERS).map(|id| thread::spawn(move || site.write(id))));
    threads.into_iter().rev().for_each(|thread| thread.join().unwrap());
    assert_eq!(site.index.stats(None).unwrap().blocks[0] as u64, WRITERS * SHARED_BLOCKS);
}
