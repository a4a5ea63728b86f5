//! Spaces, variants, offload and exports together, with seeded random requests against a plain account of the
//! pages.

mod engine;
mod exports;
mod orders;
mod request;

use std::{collections::BTreeSet, sync::Barrier, time::Duration};

use engine::{BLOCK_TOKENS, Engine, PAGE_BYTES, PAGES, Page, Path};
use fastrand::Rng;
use kvloft::{
    cache::{Commit, Evict, Offload, Query, ResidentStats},
    event::Change,
    key::{
        Key, Selector,
        SpaceKind::{self, Paged, Recurrent, Ring, Window},
        Tenant,
    },
    op::Control,
};
use request::{MOST_BLOCKS, Request, random_path};

const MODELS: [&[SpaceKind]; 7] = [
    &[Paged],
    &[Paged, Window, Recurrent],
    &[Paged, Paged, Ring],
    &[Paged, Window],
    &[Window, Ring],
    &[Recurrent],
    &[Window],
];

fn control() -> Control {
    Control::new(Duration::from_secs(60))
}

/// Evicts or purges at random.
fn disturb(engine: &Engine, rng: &mut Rng) {
    let (cache, space, path) = (&engine.cache, rng.usize(..engine.kinds.len()), random_path(rng));
    let request = Evict {
        space: space as u32,
        max_bytes: rng.u64(..9) * PAGE_BYTES,
        max_pages: rng.usize(..9),
        protected_bytes: rng.u64(..2) * 8 * PAGE_BYTES,
        commit: [Commit::Always, Commit::IfMet, Commit::Never][rng.usize(..3)],
        ..Evict::bytes(rng.u64(..4) * PAGE_BYTES)
    };
    let tenant = Tenant::of(&path[..1]).unwrap();
    let evicted = match rng.u8(..60) {
        0 => {
            let selector = Selector { tenant: Some(tenant), ..Selector::default() };
            let purged = cache.store().and_then(|store| store.purge(&selector, &control()));
            return purged.or_else(|_| cache.purge(&selector, &control())).map(drop).unwrap();
        }
        1..4 => {
            cache.evict((tenant, engine.sequence(&path).key(path.len() - 2).unwrap()), &request, &control())
        }
        4..30 => cache.evict_pages(&request, None),
        _ => return,
    };
    let pages = evicted.unwrap().pages;
    assert!(pages.len() <= request.max_pages && pages.len() as u64 * PAGE_BYTES <= request.max_bytes);
    engine.free(space, &pages);
}

/// Gives how many blocks were reused, how many parts came from the store, and how many exports came back.
fn work(engine: &Engine, has_variants: bool, requests: usize, rng: &mut Rng) -> (usize, usize, usize) {
    let (mut earlier, mut sums) = (None, (0, 0, 0));
    for _ in 0..requests {
        let mut request = Request::serve(engine, has_variants, rng);
        let is_back = has_variants && rng.u8(..3) == 0 && exports::round_trip(&mut request, rng);
        sums = (sums.0 + request.reused.0, sums.1 + request.reused.1, sums.2 + usize::from(is_back));
        disturb(engine, rng);
        earlier.replace(request).map(|request| request.held());
    }
    sums
}

/// Takes back all that waits to be handed back, and gives what the other pages hold.
fn settled(engine: &Engine) -> Vec<Page> {
    engine.cache.store().iter().for_each(|store| store.flush(&control()).unwrap());
    assert_eq!(engine.cache.usage().unwrap().bytes, engine.used().len() as u64 * PAGE_BYTES);
    (0..engine.kinds.len()).for_each(|space| engine.evict(space, 0));
    let pages = engine.used();
    let bytes = pages.len() as u64 * PAGE_BYTES;
    assert_eq!(engine.cache.usage().unwrap(), ResidentStats { bytes, ..ResidentStats::default() });
    pages
}

fn assert_all_comes_back(engine: &Engine) {
    (0..engine.kinds.len()).for_each(|space| engine.evict(space, PAGES as usize));
    assert_eq!(settled(engine), []);
}

fn all_paths() -> impl Iterator<Item = Path> {
    (0..2 << MOST_BLOCKS).map(|bits: u32| (0..=MOST_BLOCKS).map(|bit| (bits >> bit & 1) as u8).collect())
}

#[test]
fn a_match_is_the_greatest_length_that_the_pages_allow_and_no_page_is_useless() {
    for (seed, kinds) in (0..).zip(MODELS) {
        let (engine, mut rng) = (Engine::new(kinds, Offload::None), Rng::with_seed(seed));
        for _ in 0..40 {
            work(&engine, false, 12, &mut rng);
            let pages: BTreeSet<_> =
                settled(&engine).into_iter().map(|page| (page.space, page.path)).collect();
            let mut useful = BTreeSet::new();
            for path in all_paths() {
                let needs = |blocks: usize| {
                    let of = |space| engine.needed(space, blocks).map(move |block| (space, block));
                    let places = (0..kinds.len()).flat_map(of);
                    Vec::from_iter(places.map(|(space, block)| (space, path[..block + 2].to_vec())))
                        .into_iter()
                };
                let lengths =
                    (0..=MOST_BLOCKS).filter(|&blocks| needs(blocks).all(|page| pages.contains(&page)));
                let lengths: Vec<_> = lengths.collect();
                useful.extend(lengths.iter().flat_map(|&blocks| needs(blocks)));
                let found = engine.cache.find(&engine.sequence(&path), Query::default(), &control()).unwrap();
                let blocks = found.n_tokens / BLOCK_TOKENS;
                // The windows of two entries can cover a length between them whose own entry was evicted.
                let is_exact = !kinds.contains(&Window) || kinds.iter().any(|kind| kind.has_checkpoints());
                assert!(
                    lengths.contains(&blocks) && (!is_exact || lengths.last() == Some(&blocks)),
                    "{kinds:?}"
                );
            }
            // Blocks that were published without a checkpoint are kept, since they say where prompts branch.
            assert!(pages.difference(&useful).all(|(space, _)| kinds[*space] == Paged), "{kinds:?}");
        }
        assert_all_comes_back(&engine);
    }
}

#[test]
fn an_eviction_leaves_no_block_that_it_made_useless() {
    for seed in 0..60 {
        let (kinds, mut rng) = (MODELS[1 + seed % 2], Rng::with_seed(seed as u64));
        let engine = Engine::new(kinds, Offload::None);
        // So few requests that none is refused, so each ends in an entry.
        (0..6).for_each(|_| drop(Request::serve(&engine, false, &mut rng)));
        for _ in 0..8 {
            engine.evict(rng.usize(..kinds.len()), 1);
            let pages = settled(&engine);
            let leads_to_an_entry =
                |page: &Page| pages.iter().any(|it| it.space == 2 && it.path.starts_with(&page.path));
            assert!(pages.iter().all(leads_to_an_entry), "{pages:?}");
        }
    }
}

#[test]
fn events_announce_a_key_once_however_many_variants_it_has() {
    for (seed, kinds) in (0..).zip(&MODELS[..4]) {
        let (engine, mut rng, mut ids) =
            (Engine::new(kinds, Offload::None), Rng::with_seed(seed), BTreeSet::new());
        for _ in 0..40 {
            work(&engine, true, 12, &mut rng);
            let blocks: Vec<_> = settled(&engine).into_iter().filter(|page| page.space == 0).collect();
            for change in engine.cache.take_events().unwrap() {
                match change {
                    Change::Stored(added) => assert!(added.ids.iter().all(|&id| ids.insert(id))),
                    Change::Removed(gone) => assert!(gone.iter().all(|id| ids.remove(id))),
                    Change::Cleared => ids.clear(),
                }
            }
            let id = |Key(key): Key| u64::from_le_bytes(*key.first_chunk().unwrap());
            let key = |page: &Page| engine.sequence(&page.path).key(page.path.len() - 2).unwrap();
            assert_eq!(ids, blocks.iter().map(key).map(id).collect());
            assert!(
                blocks.iter().all(|page| blocks.iter().filter(|other| other.path == page.path).count() <= 2)
            );
        }
    }
}

#[test]
fn threads_that_fetch_and_offload_get_right_state_and_lose_no_page() {
    let offloads = [Offload::None, Offload::WriteThrough, Offload::WriteBack];
    for (index, kinds) in MODELS.into_iter().enumerate() {
        for (offload, has_variants) in
            offloads.into_iter().flat_map(|offload| [(offload, false), (offload, true)])
        {
            let (engine, start) = (&Engine::new(kinds, offload), &Barrier::new(3));
            let sums: Vec<_> = std::thread::scope(|scope| {
                let thread = |seed| {
                    scope.spawn(move || {
                        start.wait();
                        work(engine, has_variants, 250, &mut Rng::with_seed(3 * index as u64 + seed))
                    })
                };
                [0, 1, 2].map(thread).into_iter().map(|thread| thread.join().unwrap()).collect()
            });
            assert!(sums.iter().any(|sums| sums.0 > 0), "{kinds:?} with {offload:?} reused nothing");
            assert_eq!(
                sums.iter().any(|sums| sums.1 > 0),
                offload != Offload::None,
                "{kinds:?} with {offload:?}"
            );
            assert_eq!(sums.iter().any(|sums| sums.2 > 0), has_variants);
            settled(engine);
            assert_all_comes_back(engine);
        }
    }
}
