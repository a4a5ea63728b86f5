//! The resident cache against plain models, with seeded random operations.

mod model;
mod threads;

use std::time::Duration;

use fastrand::Rng;
use kvloft::{
    ErrorKind,
    cache::{Cache, CacheOptions, Evict, Marks, PageSet, Query, ResidentOptions, Sequence},
    key::{Identity, Scope},
    op::Control,
};

const BLOCK_TOKENS: usize = 2;
const PAGE_BYTES: u64 = 10;
const SALTS: [&str; 3] = ["", "red", "blue"];

fn control() -> Control {
    Control::new(Duration::from_secs(60))
}

fn open(block_tokens: usize, resident: ResidentOptions) -> Cache {
    open_with_budget(block_tokens, resident, None)
}

fn open_with_budget(block_tokens: usize, resident: ResidentOptions, max_leased_bytes: Option<u64>) -> Cache {
    let mut identity = Identity::default();
    identity.add(b"weights", b"test").unwrap();
    let resident = Some(ResidentOptions {
        pages: vec![PageSet::new(resident.pages[0].n_pages, PAGE_BYTES)],
        ..resident
    });
    let options = CacheOptions {
        block_tokens: block_tokens as u32,
        resident,
        max_leased_bytes,
        ..CacheOptions::default()
    };
    Cache::open(None, &identity, options).unwrap()
}

/// A tenant's number, and then a letter for each block.
type Path = Vec<u8>;

fn random_path(rng: &mut Rng) -> Path {
    [rng.u8(..3)].into_iter().chain((0..rng.usize(1..7)).map(|_| rng.u8(..2))).collect()
}

fn tokens(letters: &[u8]) -> Vec<u32> {
    letters.iter().flat_map(|&letter| [letter.into(); BLOCK_TOKENS]).collect()
}

fn salt(path: &[u8]) -> &'static [u8] {
    SALTS[usize::from(path[0])].as_bytes()
}

/// It has one more token, so that all its blocks can match.
fn sequence(cache: &Cache, path: &[u8]) -> Sequence {
    let tokens = [tokens(&path[1..]), vec![0]].concat();
    cache.sequence(&tokens, &Scope { salt: salt(path), ..Scope::default() }).unwrap()
}

#[test]
fn events_that_are_not_taken_hold_publishes_back() {
    let cache = open(1 << 20, ResidentOptions { events: true, ..ResidentOptions::new(1) });
    let sequence = cache.sequence(&vec![1; 1 << 20], &Scope::default()).unwrap();
    let publish = || cache.publish_pages(&sequence.fork().unwrap(), (0, 0), &mut [0], Marks::default(), None);
    for _ in 0..8 {
        assert_eq!(publish().unwrap().stored, 1);
        assert_eq!(cache.evict_pages(&Evict::bytes(1), None).unwrap().blocks, 1);
    }
    assert_eq!(publish().unwrap_err().kind(), ErrorKind::Busy);
    assert_eq!(cache.take_events().unwrap().len(), 17);
    assert_eq!(publish().unwrap().stored, 1);
}

#[test]
fn by_default_leases_pin_half_of_the_cache_or_one_prompt() {
    let cache = open(BLOCK_TOKENS, ResidentOptions::new(8));
    let paths: [&[u8]; 3] = [&[0, 0, 0, 0, 0, 0], &[1, 0], &[2, 0, 0]];
    for (path, mut pages) in paths.into_iter().zip([vec![0, 1, 2, 3, 4], vec![5], vec![6, 7]]) {
        cache.publish_pages(&sequence(&cache, path), (0, 0), &mut pages, Marks::default(), None).unwrap();
    }
    let acquire = |path| cache.acquire(&sequence(&cache, path), Query::default(), &control());
    let long = acquire(paths[0]).unwrap();
    assert!(acquire(paths[0]).is_ok() && acquire(paths[1]).is_err());
    drop(long);
    let _short = [paths[1], paths[2]].map(|path| acquire(path).unwrap());
    assert_eq!(acquire(paths[0]).err().map(|error| error.kind()), Some(ErrorKind::Busy));
}
