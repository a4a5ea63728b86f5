//! What each operation does to a sequence, and what it leaves alone.

use std::time::{Duration, Instant};

use kvloft::{
    ErrorKind::{Busy, Invalid, Mismatch, Stale, Timeout, Unsupported},
    cache::{CacheOptions, Envelope, Marks, Motion::*, Portion, ResidentOptions, Save, Step},
    key::SpaceKind::*,
    memory::{Element, Encoding::*, Packing},
    op::Control,
};

use crate::{Engine, PAGES, control, pool, portion, refused};

const ALL: &Portion = &Portion { space: 0, shard: 0, range: None };

#[test]
fn a_stale_sizing_or_a_short_buffer_writes_nothing() {
    let engine = Engine::new(&[Paged]);
    let mut sequence = engine.computed(1, 8);
    let of = portion(0, 0..4);
    let (generation, mut buffer) = engine.generation_and_buffer((&sequence, &of), &[0], Lossless).unwrap();
    let short = engine.begin_export(Demote, (&sequence, &of), &[0], (Lossless, generation), &mut buffer[1..]);
    refused(short, Invalid, "the buffer has 383 bytes, and the export needs 384");
    for length in [7, 0] {
        sequence.trim(length).unwrap();
        let stale = engine.begin_export(Demote, (&sequence, &of), &[0], (Lossless, generation), &mut buffer);
        refused(stale, Stale, "was sized at generation");
    }
    assert!(buffer.iter().all(|&byte| byte == 0));
    refused(engine.export(Snapshot, (&sequence, ALL), &[0], Lossless), Invalid, "has not advanced");
}

#[test]
fn one_operation_runs_on_a_space_and_the_sequence_waits() {
    let engine = Engine::new(&[Paged, Recurrent]);
    let mut sequence = engine.computed(1, 4);
    let export = engine.export(Snapshot, (&sequence, ALL), &[0], Lossless).unwrap();
    let before = sequence.status(0).unwrap();
    let running = engine.begin_import(Restore, (&sequence, ALL), &[1], &export).unwrap();
    refused(engine.export(Snapshot, (&sequence, ALL), &[0], Lossless), Busy, "an operation is running");
    refused(engine.begin_import(Restore, (&sequence, ALL), &[2], &export), Busy, "an operation is running");
    refused(sequence.advance(&Step::prefill(4..4)), Busy, "an operation is running");
    refused(sequence.begin_step(), Busy, "an operation is running");
    refused(sequence.trim(0), Busy, "an operation is running");
    refused(sequence.fork(), Busy, "an operation is running");
    let save = engine.cache.save(&sequence, Save::default(), &engine.pool.read(&[0]).unwrap(), &control());
    refused(save.prefix.result, Busy, "an operation is running");
    engine.export(Snapshot, (&sequence, &portion(1, 0..4)), &[0], Lossless).unwrap();
    drop(running);
    assert_eq!(sequence.status(0).unwrap(), before);

    sequence.begin_step().unwrap();
    refused(engine.export(Snapshot, (&sequence, ALL), &[0], Lossless), Busy, "a step in progress");
    refused(engine.import(Restore, (&sequence, ALL), &[1], &export), Busy, "a step in progress");
    sequence.advance(&Step::prefill(4..4)).unwrap();
    engine.import(Restore, (&sequence, ALL), &[1], &export).unwrap();
}

/// The deadline falls before, within and after each of an import's two passes.
#[test]
fn an_import_that_runs_out_of_time_is_all_or_nothing() {
    let engine = Engine::with("test", CacheOptions::default(), 1 << 20);
    let export = engine.export(Snapshot, (&engine.computed(1, 8), ALL), &[0, 1], Lossless).unwrap();
    let (start, new) = (Instant::now(), engine.bytes(&[0, 1]));
    engine
        .cache
        .import(
            engine.begin_import(Restore, (&engine.fresh(1, 8), ALL), &[2, 3], &export).unwrap(),
            &control(),
        )
        .unwrap();
    let (usual, mut outcomes) = (start.elapsed(), [0; 2]);
    for timeout in (0..40).map(|step| usual * step / 100).chain([Duration::MAX]) {
        engine.scribble(&[2, 3], 1);
        let (sequence, old) = (engine.fresh(1, 8), engine.bytes(&[2, 3]));
        let import = engine.begin_import(Restore, (&sequence, ALL), &[2, 3], &export).unwrap();
        let result = engine.cache.import(import, &Control::new(timeout));
        let is_done = result.inspect_err(|error| assert_eq!(error.kind(), Timeout)).is_ok();
        assert!(engine.bytes(&[2, 3]) == *if is_done { &new } else { &old });
        assert_eq!(sequence.status(0).unwrap().valid_tokens, if is_done { 8 } else { 0 });
        outcomes[usize::from(is_done)] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 0));
}

#[test]
fn a_demote_that_fails_frees_nothing() {
    let engine = Engine::new(&[Paged]);
    let sequence = engine.computed(1, 4);
    let (generation, mut buffer) = engine.generation_and_buffer((&sequence, ALL), &[0], Q8).unwrap();
    let before = sequence.status(0).unwrap();
    let export = engine.begin_export(Demote, (&sequence, ALL), &[0], (Q8, generation), &mut buffer).unwrap();
    refused(engine.cache.export(export, &Control::new(Duration::ZERO)), Timeout, "");
    assert!(sequence.status(0).unwrap() == before && Envelope::read(&buffer).is_err());
}

#[test]
fn a_promote_names_a_demoted_range_exactly() {
    let engine = Engine::new(&[Paged]);
    let mut sequence = engine.computed(1, 15);
    let clean = sequence.status(0).unwrap().provenance;
    let [first, middle, last] = [0..4, 4..12, 12..15].map(|range| portion(0, range));
    let snapshot =
        |of, pages: &[u32], encoding| engine.export(Snapshot, (&sequence, of), pages, encoding).unwrap();
    let half = portion(0, 4..8);
    let [of_first, of_half] = [snapshot(&first, &[0], Lossless), snapshot(&half, &[1], Lossless)];
    let [lossy, other_bytes] = [snapshot(&middle, &[1, 2], Q8), snapshot(&middle, &[5, 6], Lossless)];
    let demoted = engine.export(Demote, (&sequence, &middle), &[1, 2], Lossless).unwrap();
    let tail = engine.export(Demote, (&sequence, &last), &[3], Q4).unwrap();
    assert_eq!(sequence.status(0).unwrap().demoted_tokens, 11);

    refused(
        engine.export(Demote, (&sequence, &half), &[1], Lossless),
        Invalid,
        "4 to 12 of space 0 are demoted",
    );
    refused(engine.export(Snapshot, (&sequence, ALL), &[0, 1, 2, 3], Lossless), Invalid, "are demoted");
    refused(sequence.advance(&Step::prefill(12..15)), Invalid, "are demoted");
    refused(engine.import(Promote, (&sequence, &first), &[8], &of_first), Invalid, "not a demoted range");
    refused(engine.import(Promote, (&sequence, &half), &[8], &of_half), Invalid, "not a demoted range");
    refused(engine.import(Promote, (&sequence, &last), &[8, 9], &demoted), Mismatch, "range is 4..12");
    for other in [lossy, other_bytes] {
        refused(engine.import(Promote, (&sequence, &middle), &[8, 9], &other), Mismatch, "was demoted to");
    }
    engine.import(Promote, (&sequence, &middle), &[8, 9], &demoted).unwrap();
    assert_eq!(engine.bytes(&[8, 9]), engine.bytes(&[1, 2]));
    assert_eq!(sequence.status(0).unwrap().provenance, clean);
    refused(engine.import(Promote, (&sequence, &middle), &[8, 9], &demoted), Invalid, "not a demoted range");

    // A trim takes the demoted range with it, even if the same tokens come back.
    sequence.trim(12).unwrap();
    sequence.append(&[13, 14, 15], &[]).unwrap();
    sequence.advance(&Step::prefill(12..15)).unwrap();
    assert_eq!(sequence.status(0).unwrap().demoted_tokens, 0);
    refused(engine.import(Promote, (&sequence, &last), &[8], &tail), Invalid, "not a demoted range");
}

#[test]
fn taint_survives_every_export_and_a_trim_rolls_it_back() {
    let engine = Engine::new(&[Paged]);
    let (mut sequence, last) = (engine.computed(1, 8), portion(0, 4..8));
    let clean = sequence.status(0).unwrap();
    let restored = |export: &[u8]| {
        let fresh = engine.fresh(1, 8);
        engine.import(Restore, (&fresh, ALL), &[4, 5], export).and_then(|()| fresh.status(0)).unwrap()
    };
    let snapshot = |encoding| engine.export(Snapshot, (&sequence, ALL), &[0, 1], encoding).unwrap();
    assert!(restored(&snapshot(Q8)).is_tainted && !restored(&snapshot(Lossless)).is_tainted);
    assert_eq!(
        (restored(&snapshot(Lossless)).provenance, sequence.status(0).unwrap()),
        (clean.provenance, clean)
    );

    let export = engine.export(Demote, (&sequence, &last), &[1], Q4).unwrap();
    engine.import(Promote, (&sequence, &last), &[1], &export).unwrap();
    let (tainted, again) = (sequence.status(0).unwrap(), restored(&snapshot(Lossless)));
    assert!(
        tainted.is_tainted && tainted.provenance != clean.provenance && tainted.generation > clean.generation
    );
    assert!(again.is_tainted && again.provenance == tainted.provenance);

    let mut untouched = engine.computed(1, 8);
    sequence.trim(4).and_then(|()| untouched.trim(4)).unwrap();
    let trimmed = sequence.status(0).unwrap();
    assert!(!trimmed.is_tainted && trimmed.provenance == untouched.status(0).unwrap().provenance);
}

#[test]
fn each_kind_of_space_has_its_own_rules() {
    let engine = Engine::new(&[Window, Ring, Recurrent, Encoder]);
    let (sequence, all) = (engine.computed(1, 14), |space| Portion { space, ..Portion::default() });
    let export =
        |space, pages: &[u32], encoding| engine.export(Snapshot, (&sequence, &all(space)), pages, encoding);
    refused(export(2, &[0], Q8), Unsupported, "space 2 is recurrent");
    refused(export(3, &[0], Lossless), Unsupported, "encoder outputs");
    refused(export(4, &[0], Lossless), Invalid, "space is 4");
    refused(export(0, &[0], Lossless), Invalid, "tokens 8..14 lie in 2 blocks");
    refused(
        engine.export(Snapshot, (&sequence, &portion(2, 0..12)), &[0], Lossless),
        Invalid,
        "not captured at 12",
    );
    refused(Packing::of_opaque(64, Q4), Unsupported, "opaque bytes");
    refused(Packing::of_pages(&pool(Element::Bytes, 64), 1, Q8), Unsupported, "plane 0 is untyped");

    let fresh = engine.fresh(1, 20);
    for (space, pages, encoding) in [(0, &[0, 1][..], Lossless), (2, &[2], Lossless), (1, &[3, 4, 5], Q8)] {
        refused(fresh.advance(&Step::prefill(14..20)), Invalid, "is valid only up to 0");
        assert!(!fresh.status(0).unwrap().is_tainted);
        engine
            .import(Restore, (&fresh, &all(space)), pages, &export(space, pages, encoding).unwrap())
            .unwrap();
    }
    fresh.advance(&Step::prefill(14..20)).unwrap();
    assert!(fresh.status(0).unwrap().is_tainted && fresh.status(2).unwrap().last_boundary == 14);
}

#[test]
fn a_cache_without_a_store_demotes_resident_pages() {
    let options = CacheOptions { resident: Some(ResidentOptions::new(PAGES)), ..CacheOptions::default() };
    let engine = Engine::with("test", options, 1 << 20);
    let (sequence, last) = (engine.computed(1, 12), portion(0, 4..12));
    engine
        .cache
        .publish_pages(&sequence, (0, 0), &mut [0, 1, 2], Marks { classes: 1, priority: 0 }, None)
        .unwrap();
    let export = engine.export(Demote, (&sequence, &last), &[1, 2], Lossless).unwrap();
    assert_eq!(sequence.pages(0).unwrap()[..], [0]);
    engine.import(Promote, (&sequence, &last), &[5, 6], &export).unwrap();
    assert!(engine.bytes(&[5, 6]) == engine.bytes(&[1, 2]));
}

#[test]
fn threads_move_different_spaces_of_one_sequence() {
    let engine = Engine::new(&[Paged, Ring, Recurrent]);
    let sequence = engine.computed(1, 4);
    let (clean, start) = (sequence.status(0).unwrap(), std::sync::Barrier::new(3));
    let cycle = |space: u32| {
        let (of, mut pages, bytes) = (portion(space, 0..4), [[space], [space + 8]], engine.bytes(&[space]));
        start.wait();
        for _ in 0..200 {
            let export = engine.export(Demote, (&sequence, &of), &pages[0], Lossless).unwrap();
            engine.scribble(&pages[0], 1);
            let import = engine.begin_import(Promote, (&sequence, &of), &pages[1], &export).unwrap();
            engine.cache.import(import, &control()).unwrap();
            pages.reverse();
        }
        assert_eq!(engine.bytes(&pages[0]), bytes);
    };
    std::thread::scope(|scope| (0..3).for_each(|space| drop(scope.spawn(move || cycle(space)))));
    let after = sequence.status(0).unwrap();
    assert_eq!((after.generation, after.provenance), (clean.generation + 400, clean.provenance));
}

#[test]
fn a_demote_leaves_the_other_spaces_pages_pinned() {
    let resident = Some(ResidentOptions::of(vec![kvloft::cache::PageSet::new(PAGES, 1); 2]));
    let spaces = [Paged, Recurrent].map(kvloft::key::Space::of).into();
    let engine = Engine::with("test", CacheOptions { resident, spaces, ..CacheOptions::default() }, 128);
    let sequence = engine.computed(1, 8);
    engine.cache.publish_pages(&sequence, (0, 0), &mut [0, 1], Marks::default(), None).unwrap();
    engine.cache.publish_pages(&sequence, (1, 1), &mut [7], Marks::default(), None).unwrap();
    engine.export(Demote, (&sequence, &portion(0, 4..8)), &[1], Lossless).unwrap();
    assert_eq!(sequence.pages(1).unwrap().last(), Some(&7));
}
