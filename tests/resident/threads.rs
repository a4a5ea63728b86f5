//! Several threads serve requests at once, and a table says what each page really holds.

use std::{
    sync::{Barrier, Mutex},
    time::Duration,
};

use fastrand::Rng;
use kvloft::{
    ErrorKind,
    cache::{Cache, Evict, Marks, Query, ResidentOptions, ResidentStats, Sequence},
    key::{Selector, Tenant},
};

use crate::{BLOCK_TOKENS, PAGE_BYTES, Path, control, open, random_path, salt, sequence};

const PAGES: u32 = 64;
const CAPACITY: u64 = 48;
const THREADS: u64 = 4;

struct Engine {
    cache: Cache,
    /// `None` is a free page.
    contents: Mutex<Vec<Option<Path>>>,
}

impl Engine {
    fn free(&self, pages: &[u32]) {
        let mut contents = self.contents.lock().unwrap();
        for &page in pages {
            assert!(contents[page as usize].take().is_some(), "page {page} was handed out twice");
        }
    }

    fn evict(&self, blocks: usize) {
        self.free(&self.cache.evict_pages(&Evict::bytes(blocks as u64 * PAGE_BYTES), None).unwrap().pages);
    }

    /// Fills as many free pages as there are with the blocks from `first` on.
    fn prefill(&self, path: &[u8], first: usize) -> Vec<u32> {
        let mut contents = self.contents.lock().unwrap();
        let free = (0..).zip(contents.iter_mut()).filter(|(_, content)| content.is_none());
        let fill = |(end, (page, content)): (usize, (u32, &mut Option<Path>))| {
            *content = Some(path[..=end].to_vec());
            page
        };
        (first + 1..path.len()).zip(free).map(fill).collect()
    }

    fn check(&self, sequence: &Sequence, path: &[u8]) -> usize {
        let (pages, contents) = (sequence.pages(0).unwrap(), self.contents.lock().unwrap());
        for (block, &page) in pages.iter().enumerate() {
            assert_eq!(contents[page as usize].as_deref(), Some(&path[..block + 2]));
        }
        pages.len()
    }

    fn serve(&self, path: &[u8], rng: &mut Rng) -> Sequence {
        let (sequence, leases) = (sequence(&self.cache, path), self.cache.leases());
        // Some leases race their own expiry, and some are left to it.
        let ttl = Duration::from_micros(rng.choice([0, 5000]).unwrap());
        let leased = self.cache.acquire(&sequence, Query::default(), &control());
        let consumed = leased
            .and_then(|(_, lease)| leases.insert(lease, Some(ttl)))
            .and_then(|id| if rng.u8(..100) == 0 { Ok(()) } else { leases.consume(id, &sequence) });
        assert!(
            consumed.err().is_none_or(|error| matches!(error.kind(), ErrorKind::Stale | ErrorKind::Busy))
        );
        let hits = self.check(&sequence, path);
        self.evict(rng.usize(..3));
        let mut pages = self.prefill(path, hits);
        std::thread::yield_now();
        let placed =
            self.cache.publish_pages(&sequence, (0, hits), &mut pages, Marks::default(), None).unwrap();
        self.free(&placed.freed);
        self.free(&pages[placed.duplicates + placed.stored..]);
        assert_eq!(self.check(&sequence, path), hits + placed.duplicates + placed.stored);
        sequence
    }

    fn work(&self, rng: &mut Rng) {
        let mut earlier: Option<(Sequence, Path)> = None;
        for _ in 0..300 {
            let path = random_path(rng);
            let mut fork = self.serve(&path, rng).fork().unwrap();
            fork.trim(rng.usize(..=fork.n_tokens())).unwrap();
            if rng.u8(..100) == 0 {
                let selector = Selector { tenant: Tenant::of(salt(&path)).ok(), ..Selector::default() };
                self.cache.purge(&selector, &control()).unwrap();
            }
            earlier.replace((fork, path)).map(|(sequence, path)| self.check(&sequence, &path));
            let stats = self.cache.usage().unwrap();
            assert!(stats.leased_bytes <= stats.pinned_bytes && stats.pinned_bytes <= stats.bytes);
            assert!(stats.bytes <= CAPACITY * PAGE_BYTES);
        }
    }

    fn used_bytes(&self) -> u64 {
        self.contents.lock().unwrap().iter().flatten().count() as u64 * PAGE_BYTES
    }
}

#[test]
fn no_page_is_lost_or_handed_out_twice() {
    let options = ResidentOptions { max_bytes: Some(CAPACITY * PAGE_BYTES), ..ResidentOptions::new(PAGES) };
    let engine =
        &Engine { cache: open(BLOCK_TOKENS, options), contents: Mutex::new(vec![None; PAGES as usize]) };
    for round in 0..20 {
        let start = &Barrier::new(THREADS as usize);
        std::thread::scope(|scope| {
            for seed in round * THREADS..(round + 1) * THREADS {
                scope.spawn(move || {
                    start.wait();
                    engine.work(&mut Rng::with_seed(seed));
                });
            }
        });
        assert_eq!(engine.cache.usage().unwrap().bytes, engine.used_bytes());
    }
    for _ in (0..20_000).take_while(|_| engine.cache.usage().unwrap().pinned_bytes > 0) {
        std::thread::sleep(Duration::from_millis(1));
    }
    engine.evict(PAGES as usize);
    assert_eq!((engine.cache.usage().unwrap(), engine.used_bytes()), (ResidentStats::default(), 0));
    assert!(engine.cache.leases().stats().expired > 0);
}
