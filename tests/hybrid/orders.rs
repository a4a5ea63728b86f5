//! Calls in orders that are odd, but legal.

use std::sync::Arc;

use kvloft::{
    ErrorKind,
    cache::{Accept, Address, Cache, CacheOptions, Lease, Marks, Offload, Query, Save, Sequence, Step},
    key::{
        Compute, Identity, Scope, Selector,
        SpaceKind::{Paged, Recurrent, Window},
    },
    store::{Store, StoreOptions},
};
use tempfile::TempDir;

use crate::{
    assert_all_comes_back, control,
    engine::{Engine, PAGES, Page},
};

const PATH: &[u8] = &[0, 1, 1, 1];

fn page(space: usize) -> Page {
    Page { space, path: PATH.into(), is_lossy: false, steps: Vec::new() }
}

fn lease(engine: &Engine, sequence: &Sequence, accept: Accept) -> Lease {
    engine.cache.acquire(sequence, Query { accept, ..Query::default() }, &control()).unwrap().1
}

fn is_tainted(sequence: &Sequence) -> bool {
    sequence.status(0).unwrap().is_tainted
}

/// A sequence that takes one step for each block, lossy from the second on if asked, and checkpoints some.
fn computed(engine: &Engine, is_lossy: bool, checkpoints: &[usize]) -> Sequence {
    let sequence = engine.sequence(PATH);
    for block in 0..3 {
        let step = Step { is_lossy: is_lossy && block > 0, ..Step::prefill(2 * block..2 * block + 2) };
        sequence.advance(&step).unwrap();
        for (space, kind) in engine.kinds.iter().enumerate() {
            if kind.is_paged() || checkpoints.contains(&block) {
                assert!(engine.publish(&sequence, &page(space), block..block + 1));
            }
        }
    }
    sequence
}

#[test]
fn a_shorter_clean_lease_does_not_clean_the_pages_that_a_sequence_holds() {
    let engine = Engine::new(&[Paged, Recurrent], Offload::None);
    let earlier = engine.sequence(PATH);
    assert!(engine.publish(&earlier, &page(0), 0..1) && engine.publish(&earlier, &page(1), 0..1));
    earlier.advance(&Step { is_lossy: true, ..Step::prefill(2..4) }).unwrap();
    assert!(engine.publish(&earlier, &page(0), 1..2) && engine.publish(&earlier, &page(1), 1..2));

    let sequence = engine.sequence(PATH);
    drop(lease(&engine, &sequence, Accept::BestEffort));
    assert!(engine.publish(&sequence, &page(0), 0..2));
    lease(&engine, &sequence, Accept::Clean).lend_to(&sequence).unwrap();
    assert!(engine.publish(&sequence, &page(0), 2..3));
    assert!(is_tainted(&sequence), "its third block was computed from the tainted second");
}

#[test]
fn a_lossy_step_of_no_tokens_taints_what_follows() {
    let engine = Engine::new(&[Paged], Offload::None);
    let sequence = engine.sequence(PATH);
    sequence.advance(&Step::prefill(0..2)).unwrap();
    sequence.advance(&Step { is_lossy: true, ..Step::prefill(2..2) }).unwrap();
    sequence.advance(&Step::prefill(2..4)).unwrap();
    assert!(is_tainted(&sequence));
}

#[test]
fn a_clean_stored_checkpoint_is_not_joined_to_a_tainted_resident_block() {
    let engine = Engine::new(&[Recurrent], Offload::WriteThrough);
    drop(computed(&engine, false, &[1]));
    engine.cache.store().unwrap().flush(&control()).unwrap();
    assert_all_comes_back(&engine);
    drop(computed(&engine, true, &[2]));

    let sequence = engine.sequence(&PATH[..3]);
    let lease = lease(&engine, &sequence, Accept::BestEffort);
    assert_eq!(lease.parts(), 1);
    lease.lend_to(&sequence).unwrap();
    // Only the first resident block is clean.
    assert!(!is_tainted(&sequence) && sequence.pages(0).unwrap().len() == 1);
}

#[test]
fn a_rank_that_accepts_tainted_state_takes_its_leaders_pages_for_tainted() {
    let directory = TempDir::new_in("/dev/shm").unwrap();
    let url = format!("{}?size=1MiB", directory.path().display());
    let store = Store::connect(url, StoreOptions::default()).unwrap();
    let options = CacheOptions { block_tokens: 2, shards: 2, ..CacheOptions::default() };
    let cache = Cache::open(store, Identity::default().add(b"weights", b"test").unwrap(), options).unwrap();
    for accept in [Accept::Clean, Accept::BestEffort] {
        let sequence = cache.sequence(&[1; 7], &Scope::default()).unwrap();
        let query = Query { shard: 1, known_tokens: 4, max_tokens: Some(4), accept };
        cache.acquire(&sequence, query, &control()).unwrap().1.lend_to(&sequence).unwrap();
        assert_eq!(is_tainted(&sequence), accept == Accept::BestEffort);
    }
}

#[test]
fn going_back_into_a_mix_of_variants_does_not_make_it_exact() {
    let engine = Engine::new(&[Paged], Offload::WriteThrough);
    let flush = || engine.cache.store().unwrap().flush(&control()).unwrap();
    let decoded = engine.sequence(PATH);
    decoded.advance(&Step { compute: Compute::Decode, ..Step::prefill(0..2) }).unwrap();
    assert!(engine.publish(&decoded, &page(0), 0..1));
    drop(decoded);
    flush();
    let exact = computed(&engine, false, &[]).status(0).unwrap().provenance;
    flush();
    assert_all_comes_back(&engine);

    // The store has the decoded first block, and the prefilled others.
    let sequence = engine.sequence(PATH);
    lease(&engine, &sequence, Accept::Clean).lend_to(&sequence).unwrap();
    sequence.advance(&Step::prefill(4..6)).unwrap();
    assert_ne!(sequence.status(0).unwrap().provenance, exact);
}

#[test]
fn what_an_engine_computes_unreported_after_a_trim_is_not_exact() {
    let (engine, exact) = (Engine::new(&[Paged], Offload::None), Accept::Exact { step_tokens: 2 });
    drop(computed(&engine, false, &[]));
    let mut sequence = engine.sequence(PATH);
    lease(&engine, &sequence, exact).lend_to(&sequence).unwrap();
    sequence.trim(1).unwrap();
    sequence.append(&[5, 9], &[]).unwrap();
    assert!(engine.publish(&sequence, &page(0), 0..1));
    let other = engine.cache.sequence(&[1, 5, 9], &Scope { salt: &PATH[..1], ..Scope::default() }).unwrap();
    let found = |accept| engine.cache.find(&other, Query { accept, ..Query::default() }, &control()).unwrap();
    assert_eq!((found(Accept::Clean).n_tokens, found(exact).n_tokens), (2, 0));
}

#[test]
fn a_second_paged_space_gets_back_what_was_purged_while_it_was_held() {
    let engine = Engine::new(&[Paged, Paged], Offload::None);
    let sequence = computed(&engine, false, &[]);
    engine.cache.purge(&Selector::default(), &control()).unwrap();
    drop(sequence);
    assert!(engine.allocate(1, PAGES as usize).is_some());
}

#[test]
fn a_fetch_that_falls_short_makes_no_length_valid_that_has_no_pages() {
    for kinds in [&[Paged][..], &[Paged, Recurrent]] {
        let engine = Engine::new(kinds, Offload::WriteThrough);
        drop(computed(&engine, false, &[2]));
        engine.cache.store().unwrap().flush(&control()).unwrap();
        assert_all_comes_back(&engine);

        let sequence = engine.sequence(PATH);
        let lease = Arc::new(lease(&engine, &sequence, Accept::Clean));
        let fetch = engine.cache.prepare_fetch(lease.clone(), (0, &[0, 1]), Marks::default(), None).unwrap();
        assert_eq!(engine.cache.fetch(fetch, &control()).0.stored, 2);
        let consumed = lease.lend_to(&sequence).map_err(|error| error.kind());
        let expected = if kinds.len() == 1 { (Ok(()), 4) } else { (Err(ErrorKind::Stale), 0) };
        assert_eq!((consumed, sequence.status(0).unwrap().valid_tokens), expected);
    }
}

#[test]
fn a_fetched_window_page_of_another_variant_does_not_pass_for_exact() {
    let engine = Engine::new(&[Paged, Window], Offload::WriteThrough);
    let (cache, decoded) = (&engine.cache, engine.sequence(PATH));
    decoded.advance(&Step { compute: Compute::Decode, ..Step::prefill(0..4) }).unwrap();
    engine.write(0, &Page { steps: vec![7], ..page(1) });
    let save = Save { first_block: 1, address: Address { space: 1, shard: 0 }, ..Save::default() };
    assert_eq!(cache.save(&decoded, save, &engine.pools[1].read(&[0]).unwrap(), &control()).written, 1);
    drop(computed(&engine, false, &[]));
    cache.store().unwrap().flush(&control()).unwrap();
    assert_all_comes_back(&engine);

    let lease = Arc::new(lease(&engine, &engine.sequence(PATH), Accept::Clean));
    for (space, count) in [(0, 3), (1, 2)] {
        let pages = engine.allocate(space as usize, count).unwrap();
        let fetch = cache.prepare_fetch(lease.clone(), (space, &pages), Marks::default(), None).unwrap();
        assert_eq!(cache.fetch(fetch, &control()).0.stored, count);
    }
    let exact = computed(&engine, false, &[]);
    assert_eq!(engine.read(1, exact.pages(1).unwrap()[1]).steps, []);
}
