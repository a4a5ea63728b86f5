//! The index's memory, as a counting allocator sees it.

#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    collections::VecDeque,
};

use kvloft::{
    ErrorKind,
    event::{Tier, Worker},
    index::{
        Index, Options, Overlap,
        filter::{self, DEFAULT_SEED, Filter, Kind, Replica},
    },
    key::routing::{BlockMedia, Prompt, SeedTerm, Tokens},
};

thread_local! {
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size() as isize);
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, data: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size() as isize);
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(data, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn worker(number: u64) -> Worker {
    Worker { id: number % 8, rank: 0 }
}

/// Eight shared blocks, and then up to `most` of its own. They serve as ids too.
fn request(number: u64, most: u64) -> Vec<u64> {
    let own = 1 + number.wrapping_mul(0x9E37_79B9) % most;
    (0..8).chain((0..own).map(|block| (number + 1) << 20 | block)).collect()
}

fn insert(index: &Index, number: u64, most: u64) -> kvloft::Result<()> {
    let blocks = request(number, most);
    index.insert(worker(number), Tier::Device, None, &blocks, Prompt::Hashes(&blocks))
}

#[test]
fn memory_is_flat_in_a_soak_and_falls_with_the_blocks() {
    let (mut resident, mut peaks) = (VecDeque::with_capacity(1024), [0; 10]);
    let before = LIVE_BYTES.get();
    let index = Index::new(Options::new(16)).unwrap();
    let evict = |number| index.remove(worker(number), Tier::Device, &request(number, 400)[8..]).unwrap();
    for number in 0..30_000 {
        insert(&index, number, 400).unwrap();
        resident.push_back(number);
        if resident.len() > 500 {
            evict(resident.pop_front().unwrap());
        }
        let peak = &mut peaks[number as usize / 3000];
        *peak = (LIVE_BYTES.get() - before).max(*peak);
    }
    assert!(peaks.iter().all(|&peak| peak < peaks[0] * 21 / 20), "{peaks:?}");
    let (stats, live) = (index.stats(None).unwrap(), (LIVE_BYTES.get() - before) as usize);
    assert!(live < 40 * stats.blocks[0] && stats.bytes.abs_diff(live) < live / 100, "{live} {stats:?}");
    resident.drain(25..).for_each(evict);
    assert!(LIVE_BYTES.get() - before < peaks[0] / 6);
}

#[test]
fn the_cap_holds_and_room_comes_back() {
    for (most, count_copies) in [(1, false), (30, true), (6000, false)] {
        let (before, max_bytes) = (LIVE_BYTES.get(), 4 << 20);
        let index = Index::new(Options { max_bytes, count_copies, ..Options::new(16) }).unwrap();
        let mut refused = (0..).filter_map(|number| Some((number, insert(&index, number, most).err()?)));
        let (number, error) = refused.nth(100).unwrap();
        assert!(error.kind() == ErrorKind::NoSpace && error.to_string().contains("max_bytes is 4194304"));
        let live = (LIVE_BYTES.get() - before) as usize;
        assert!((max_bytes * 3 / 4..=max_bytes).contains(&live), "{live} with {most} blocks a request");
        (0..4).for_each(|id| index.remove_worker(id, None).unwrap());
        insert(&index, number, most).unwrap();
    }
}

#[test]
fn the_dump_of_a_full_index_loads_under_the_same_cap() {
    for (most, max_bytes) in
        [1, 30, 300, 6000].into_iter().flat_map(|most| (2..6).map(move |n| (most, n << 20)))
    {
        let options = Options { max_bytes, ..Options::new(16) };
        let index = Index::new(options.clone()).unwrap();
        (0..).find(|&number| insert(&index, number, most).is_err());
        let dump = index.dump().unwrap();
        let (before, after) =
            (index.stats(None).unwrap(), Index::load(options, &dump).unwrap().stats(None).unwrap());
        assert!(after.blocks == before.blocks && after.bytes <= max_bytes);
        let smaller = Index::load(Options { max_bytes: max_bytes / 3, ..Options::new(16) }, &dump);
        assert_eq!(smaller.err().map(|error| error.kind()), Some(ErrorKind::NoSpace));
    }
}

#[test]
fn queries_and_filter_inserts_allocate_nothing() {
    let (tokens, media): (Vec<u32>, _) = ((0..4096).collect(), [BlockMedia { block: 1, hash: 5 }]);
    let tokens = Tokens { salt: SeedTerm::salt(b"tenant"), media: &media, ..Tokens::plain(&tokens) };
    let hashes = tokens.hashes(16).unwrap();
    let (index, replica) = (Index::new(Options::new(16)).unwrap(), Replica::new(16, DEFAULT_SEED).unwrap());
    index.insert(worker(0), Tier::Device, None, &hashes, Prompt::Tokens(tokens)).unwrap();
    let filter = Filter::new(filter::Options::new(200)).unwrap();

    let before = ALLOCATIONS.get();
    assert!(filter.insert(&hashes).unwrap_err().done > 200);
    assert!(ALLOCATIONS.get() - before <= 4, "more than the error's message");
    replica.apply(0, &filter.publish(Kind::Snapshot).unwrap().unwrap()).unwrap();

    let (before, mut rows) = (ALLOCATIONS.get(), [Overlap::default()]);
    for prompt in [Prompt::Tokens(tokens), Prompt::Hashes(&hashes)] {
        assert_eq!((index.query(prompt, &mut rows).unwrap(), rows[0].blocks[0]), (1, 256));
        assert_eq!(replica.query(prompt).unwrap().blocks[0], 1);
    }
    assert_eq!(ALLOCATIONS.get(), before);
}
