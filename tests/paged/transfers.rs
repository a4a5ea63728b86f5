//! Saves and loads that stop short, shards, and signals.

use std::{fs::File, os::unix::fs::FileExt, thread, time::Duration};

use fastrand::Rng;
use kvloft::{
    ErrorKind,
    cache::{Address, Query, Save},
    memory::{Element, Layers},
    op::Control,
    records::{Sample, samples},
};

use crate::{
    Fixture, control,
    engine::{Engine, Geometry},
};

const PAGES: [u32; 6] = [4, 0, 5, 2, 1, 3];
const PAGE_BYTES: usize = 384 << 10;

fn engine(order: &str, in_files: f64, seed: u64) -> Engine {
    let geometry = Geometry { counts: [6, 2, 6, 16, 1, 4, 128], element: Element::F32, widening: [0; 2] };
    Engine::new(order, geometry, in_files, &mut Rng::with_seed(seed))
}

/// Gives the blocks that are in the store, and how many of them it wrote.
fn save(fixture: &Fixture, engine: &Engine, pages: &[u32], first_block: usize, shard: u32) -> (usize, usize) {
    let save = Save { first_block, address: Address { shard, ..Address::default() }, ..Save::default() };
    let saved =
        fixture.cache.save(&fixture.sequence(1, 6), save, &engine.pool.read(pages).unwrap(), &control());
    saved.prefix.result.map(|()| (saved.prefix.blocks, saved.written)).unwrap()
}

fn matched(fixture: &Fixture) -> usize {
    fixture.cache.find(&fixture.sequence(1, 6), Query::default(), &control()).unwrap().n_tokens
}

fn arena(fixture: &Fixture) -> (File, Vec<u8>) {
    let path = fixture.directory.path().join("kvloft.arena");
    (File::options().write(true).open(&path).unwrap(), std::fs::read(path).unwrap())
}

fn misses_for_damage() -> u64 {
    let is_meant = |it: &Sample| it.metric.name == "kvloft_cache_misses_total" && it.labels[1].1 == "damaged";
    samples().into_iter().filter(is_meant).map(|sample| sample.value).sum()
}

#[test]
fn a_damaged_block_ends_the_prefix_and_can_be_saved_again() {
    let source = engine("L|KBNGHD", 0.0, 1);
    let (blocks, mut rng) = (source.blocks(&PAGES), Rng::with_seed(6));
    for case in 0..8 {
        let (in_memory, by_layers, in_files) = (case & 1 == 0, case & 2 == 0, f64::from(case >> 2));
        let fixture = Fixture::new(in_memory, "4MiB", 1);
        assert_eq!(save(&fixture, &source, &PAGES, 0, 0), (6, 6));
        let ((file, bytes), at) = (arena(&fixture), rng.usize(..blocks.len() / 16) * 16);
        let place = bytes.chunks(16).position(|chunk| chunk == &blocks[at..at + 16]).unwrap() * 16;
        file.write_all_at(&[!blocks[at]], place as u64).unwrap();

        let (target, good) = (engine("BLKGHND", in_files, 2), at / PAGE_BYTES);
        let load = || fixture.load(&fixture.sequence(1, 6), 0, target.pool.write(&PAGES).unwrap(), by_layers);
        let before = misses_for_damage();
        assert_eq!(load(), good);
        assert!(misses_for_damage() > before);
        assert!(target.blocks(&PAGES[..good]) == blocks[..good * PAGE_BYTES]);
        assert_eq!(matched(&fixture), good);
        assert_eq!(save(&fixture, &source, &PAGES, 0, 0), (6, 1));
        assert_eq!(load(), 6);
        assert!(target.blocks(&PAGES) == blocks);
    }
}

#[test]
fn a_store_that_is_cut_short_gives_the_blocks_before_the_cut() {
    for (by_layers, in_files) in [(false, 0.0), (true, 0.0), (false, 1.0), (true, 1.0)] {
        let (fixture, source) = (Fixture::new(false, "4MiB", 1), engine("BLKNGHD", 0.0, 1));
        let blocks = source.blocks(&PAGES);
        save(&fixture, &source, &PAGES, 0, 0);
        let (file, bytes) = arena(&fixture);
        let starts =
            blocks.chunks(PAGE_BYTES).map(|block| bytes.chunks(16).position(|it| it == &block[..16]));
        let starts: Vec<_> = starts.map(|start| start.unwrap() * 16).collect();
        assert!(starts.is_sorted());
        let target = engine("L|BKNGHD", in_files, 2);
        let load =
            |pages| fixture.load(&fixture.sequence(1, 6), 0, target.pool.write(pages).unwrap(), by_layers);
        assert_eq!(load(&[3, 1, 2, 5, 0, 4]), 6);

        file.set_len((starts[4] + PAGE_BYTES / 2) as u64).unwrap();
        assert_eq!(load(&PAGES), 4);
        assert!(target.blocks(&PAGES[..4]) == blocks[..4 * PAGE_BYTES]);
        // The last block could not be read, and what the first load left in staging must not stand in for it.
        assert!(target.blocks(&PAGES[5..]) == blocks[..PAGE_BYTES]);
    }
}

#[test]
fn a_save_writes_only_what_is_missing_and_stops_where_room_ends() {
    for in_files in [0.0, 1.0] {
        let (fixture, source) = (Fixture::new(true, "4MiB", 1), engine("KLBNGHD", in_files, 1));
        assert_eq!(save(&fixture, &source, &PAGES[2..4], 2, 0), (2, 2));
        assert_eq!(matched(&fixture), 0);
        assert_eq!(save(&fixture, &source, &PAGES, 0, 0), (6, 4));
        assert_eq!(save(&fixture, &source, &PAGES, 0, 0), (6, 0));
        assert_eq!(save(&fixture, &source, &[], 0, 0), (0, 0));

        let small = Fixture::new(true, "2MiB", 1);
        let fit = small.cache.store().unwrap().capacity().unwrap() as usize / PAGE_BYTES;
        assert!((1..6).contains(&fit));
        assert_eq!(save(&small, &source, &PAGES, 0, 0), (fit, fit));
        assert_eq!(matched(&small), fit);

        // The head's put evicts the tail, which was there when the save began.
        let small = Fixture::new(true, "2MiB", 1);
        assert_eq!(save(&small, &source, &PAGES[1..], 1, 0).0, fit);
        assert_eq!((save(&small, &source, &PAGES, 0, 0).0, matched(&small)), (fit, fit));

        // A block that is written behind such a hole is not among the good ones.
        let four = Fixture::new(true, "1700KiB", 1);
        assert_eq!(
            [(1..2), (3..6)].map(|run| save(&four, &source, &PAGES[run.clone()], run.start, 0).1),
            [1, 3]
        );
        assert_eq!(save(&four, &source, &PAGES[..3], 0, 0), (1, 1));
    }
}

#[test]
fn a_load_takes_a_slower_tier_s_copy_of_a_damaged_block() {
    let directory = tempfile::TempDir::new_in("/dev/shm").unwrap();
    let url = format!("{0}?size=4M;{0}/slow?size=4M", directory.path().display());
    let (fixture, source) = (Fixture::at(url, directory, 1), engine("L|KBNGHD", 0.0, 1));
    assert_eq!(save(&fixture, &source, &PAGES, 0, 0), (6, 6));
    fixture.cache.store().unwrap().flush(&control()).unwrap();
    arena(&fixture).0.write_all_at(&vec![0; 3 * PAGE_BYTES], 100).unwrap();

    let target = engine("BLKGHND", 0.0, 2);
    assert_eq!(fixture.load(&fixture.sequence(1, 6), 0, target.pool.write(&PAGES).unwrap(), false), 6);
    assert!(target.blocks(&PAGES) == source.blocks(&PAGES));
    assert_eq!(save(&fixture, &source, &PAGES, 0, 0), (6, 0));
}

#[test]
fn shards_are_stored_apart_and_mla_ranks_share_one() {
    let ranks = [1, 2].map(|seed| engine("L|KBNGHD", 0.0, seed));
    let (fixture, target) = (Fixture::new(true, "8MiB", 2), engine("BLKNGHD", 0.0, 3));
    assert_eq!(save(&fixture, &ranks[0], &PAGES, 0, 0), (6, 6));
    assert_eq!(matched(&fixture), 0);
    assert_eq!(save(&fixture, &ranks[1], &PAGES, 0, 1), (6, 6));
    for (shard, rank) in (0..).zip(&ranks) {
        assert_eq!(
            fixture.load(&fixture.sequence(1, 6), shard, target.pool.write(&PAGES).unwrap(), false),
            6
        );
        assert!(target.blocks(&PAGES) == rank.blocks(&PAGES));
    }

    let shared = Fixture::new(true, "8MiB", 1);
    assert_eq!(save(&shared, &ranks[0], &PAGES, 0, 0), (6, 6));
    assert_eq!(save(&shared, &engine("L|KBNGHD", 0.0, 1), &PAGES, 0, 0), (6, 0));
    assert_eq!(
        shared.cache.store().unwrap().list(0, &shared.cache.store().unwrap().control(None)).unwrap().len(),
        6
    );
}

#[test]
fn a_signalled_layer_is_in_every_page() {
    let (fixture, source) = (Fixture::new(true, "4MiB", 1), engine("BLKNGHD", 0.0, 1));
    save(&fixture, &source, &PAGES, 0, 0);
    let layer_of = |blocks: &[u8], layer| -> Vec<u8> {
        blocks.chunks(PAGE_BYTES / 6).skip(layer).step_by(6).flatten().copied().collect()
    };
    // Short runs in a file make the load slow, and the test can read a file while it is written.
    let (blocks, target) = (source.blocks(&PAGES), engine("L|KBGHDN", 1.0, 2));
    let mut pages = target.pool.write(&PAGES).unwrap();
    let mut load = fixture.prepare_load(&fixture.sequence(1, 6), 0, &pages, false);
    let (layers, signals) = Layers::new(&target.pool);
    load.signals = Some(signals);
    assert!(!layers.wait(0, Duration::ZERO).unwrap());
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(fixture.cache.load(load, &mut pages, &control()).blocks, 6));
        for layer in 0..6 {
            assert!(layers.wait(layer as u32, Duration::from_secs(60)).unwrap());
            assert!(layer_of(&target.blocks(&PAGES), layer) == layer_of(&blocks, layer), "layer {layer}");
        }
    });
}

#[test]
fn a_load_that_is_out_of_time_gives_nothing_and_still_signals() {
    let (fixture, engine) = (Fixture::new(true, "4MiB", 1), engine("BLKNGHD", 0.0, 1));
    save(&fixture, &engine, &PAGES, 0, 0);
    let mut pages = engine.pool.write(&PAGES).unwrap();
    let mut load = fixture.prepare_load(&fixture.sequence(1, 6), 0, &pages, false);
    let (layers, signals) = Layers::new(&engine.pool);
    load.signals = Some(signals);
    let prefix = fixture.cache.load(load, &mut pages, &Control::new(Duration::ZERO));
    assert_eq!((prefix.blocks, prefix.result.unwrap_err().kind()), (0, ErrorKind::Timeout));
    assert!(layers.wait(5, Duration::ZERO).unwrap());
    assert_eq!(matched(&fixture), 6);
}
