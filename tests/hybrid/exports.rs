//! A served request is snapshotted and restored, or demoted and promoted, with cancels and damage on the way.
//! What comes back is published, so that later requests meet it as a variant.

use std::{ops::Range, time::Duration};

use fastrand::Rng;
use kvloft::{
    ErrorKind, Result,
    cache::{Marks, Motion, NO_PAGE, Portion, Sequence, SpaceStatus},
    key::SpaceKind,
    memory::{Encoding, Packing, State},
    op::Control,
};

use crate::{
    control, disturb,
    engine::{BLOCK_TOKENS, Engine, Page},
    request::Request,
};

/// An export, and what the model knows of it.
struct Parked {
    portion: Portion,
    first_block: usize,
    pages: Vec<Page>,
    is_lossy: bool,
    bytes: Vec<u8>,
}

fn statuses(engine: &Engine, sequence: &Sequence) -> Vec<SpaceStatus> {
    (0..engine.kinds.len() as u32).map(|space| sequence.status(space).unwrap()).collect()
}

/// Runs an operation that has begun so that it is cancelled, or late, or never runs.
fn interrupt(sequence: &Sequence, rng: &mut Rng, run: impl FnOnce(&Control) -> Result<()>) {
    assert_eq!(sequence.fork().err().map(|error| error.kind()), Some(ErrorKind::Busy));
    let cancelled = control();
    cancelled.cancel();
    match rng.u8(..3) {
        0 => assert_eq!(run(&cancelled).unwrap_err().kind(), ErrorKind::Cancelled),
        1 => assert_eq!(run(&Control::new(Duration::ZERO)).unwrap_err().kind(), ErrorKind::Timeout),
        _ => drop(run),
    }
}

/// `None` if the cache had refused one of the pages, so that the request lacks it.
fn export(
    request: &Request,
    motion: Motion,
    space: usize,
    blocks: Range<usize>,
    rng: &mut Rng,
) -> Option<Parked> {
    let (engine, sequence, kind) = (request.engine, &request.sequence, request.engine.kinds[space]);
    let (cache, pool, held) = (&engine.cache, &engine.pools[space], sequence.pages(space as u32).unwrap());
    let numbers = held.get(blocks.clone()).filter(|numbers| !numbers.contains(&NO_PAGE))?;
    let start = if kind.is_paged() { blocks.start * BLOCK_TOKENS } else { 0 };
    let portion = Portion { space: space as u32, shard: 0, range: Some(start..blocks.end * BLOCK_TOKENS) };
    let may_lose = kind != SpaceKind::Recurrent && rng.u8(..4) == 0;
    let encoding = if may_lose { [Encoding::Q8, Encoding::Q4][rng.usize(..2)] } else { Encoding::Lossless };

    let sizing = cache
        .size_export(sequence, &portion, Packing::of_pages(pool, numbers.len(), encoding).unwrap())
        .unwrap();
    let (mut bytes, before) = (vec![0; sizing.envelope.export_bytes() as usize], statuses(engine, sequence));
    let pages = numbers.iter().map(|&number| engine.read(space, number)).collect();
    loop {
        let state = State::Pages(pool.read(numbers).unwrap());
        let export = cache
            .begin_export(motion, (sequence, &portion), (encoding, sizing.generation), state, &mut bytes)
            .unwrap();
        if rng.u8(..4) > 0 {
            cache.export(export, &control()).unwrap();
            break;
        }
        interrupt(sequence, rng, |control| cache.export(export, control));
        assert_eq!(statuses(engine, sequence), before);
    }
    Some(Parked { portion, first_block: blocks.start, pages, is_lossy: encoding.is_lossy(), bytes })
}

/// Gives the pages that now hold the state, or `None` if there are too few.
fn import(
    engine: &Engine,
    motion: Motion,
    sequence: &Sequence,
    parked: &Parked,
    rng: &mut Rng,
) -> Option<Vec<u32>> {
    let (cache, space) = (&engine.cache, parked.portion.space as usize);
    let numbers = engine.allocate(space, parked.pages.len())?;
    let blank = Page { space, path: Vec::new(), is_lossy: false, steps: Vec::new() };
    numbers.iter().for_each(|&number| engine.write(number, &blank));
    let contents = || Vec::from_iter(numbers.iter().map(|&number| engine.read(space, number)));
    let begin = |bytes, sequence: &Sequence| {
        let state = State::Pages(engine.pools[space].write(&numbers).unwrap());
        cache.begin_import(motion, (sequence, &parked.portion), bytes, state)
    };
    let (before, mut damaged) = ((statuses(engine, sequence), contents()), parked.bytes.clone());
    damaged[rng.usize(..parked.bytes.len())] ^= rng.u8(1..);
    match rng.u8(..8) {
        0 => {
            let import = begin(&parked.bytes, sequence).unwrap();
            interrupt(sequence, rng, |control| cache.import(import, control));
        }
        1 => {
            let error =
                begin(&damaged, sequence).and_then(|import| cache.import(import, &control())).unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Mismatch), "{error}");
        }
        2 => {
            let mut path = parked.pages.last().unwrap().path.clone();
            *rng.choice(&mut path).unwrap() ^= 1;
            assert_eq!(
                begin(&parked.bytes, &engine.sequence(&path)).err().unwrap().kind(),
                ErrorKind::Mismatch
            );
        }
        _ => {}
    }
    assert_eq!((statuses(engine, sequence), contents()), before);

    cache.import(begin(&parked.bytes, sequence).unwrap(), &control()).unwrap();
    if parked.is_lossy {
        // The encoding has blurred what the pages say of themselves.
        let relabel =
            |(&number, page): (_, &Page)| engine.write(number, &Page { is_lossy: true, ..page.clone() });
        numbers.iter().zip(&parked.pages).for_each(relabel);
    } else {
        assert_eq!(contents(), parked.pages);
    }
    assert!(sequence.status(space as u32).unwrap().generation > before.0[space].generation);
    Some(numbers)
}

fn publish(engine: &Engine, sequence: &Sequence, parked: &Parked, mut pages: Vec<u32>) {
    let place = (parked.portion.space, parked.first_block);
    let placed = engine.cache.publish_pages(sequence, place, &mut pages, Marks::default(), None).unwrap();
    engine.settle(place.0 as usize, &pages, &placed);
}

fn move_to_a_new_sequence(request: &mut Request, rng: &mut Rng) -> Option<()> {
    let (engine, before) = (request.engine, request.sequence.status(0).unwrap());
    let snapshot =
        |space| export(request, Motion::Snapshot, space, engine.needed(space, request.blocks), rng);
    let mut all: Vec<_> = (0..engine.kinds.len()).map(snapshot).collect::<Option<_>>()?;
    request.sequence = engine.sequence(&request.path);
    disturb(engine, rng);

    rng.shuffle(&mut all);
    let restore = |parked| Some((parked, import(engine, Motion::Restore, &request.sequence, parked, rng)?));
    let mut restored: Vec<_> = all.iter().map_while(restore).collect();
    if restored.len() < all.len() {
        restored.iter().for_each(|(parked, pages)| engine.free(parked.portion.space as usize, pages));
        return None;
    }
    let is_lossy = all.iter().any(|parked| parked.is_lossy);
    for after in statuses(engine, &request.sequence) {
        assert_eq!(
            (after.valid_tokens, after.is_tainted),
            (before.valid_tokens, before.is_tainted || is_lossy)
        );
        assert_eq!(after.provenance == before.provenance, !is_lossy);
    }
    restored.sort_by_key(|(parked, _)| parked.portion.space);
    restored.into_iter().for_each(|(parked, pages)| publish(engine, &request.sequence, parked, pages));
    Some(())
}

fn demote_and_promote(request: &Request, rng: &mut Rng) -> Option<()> {
    let (engine, sequence, space) =
        (request.engine, &request.sequence, rng.usize(..request.engine.kinds.len()));
    let (needed, before) = (engine.needed(space, request.blocks), sequence.status(space as u32).unwrap());
    let first = rng.usize(needed.clone());
    let parked = export(request, Motion::Demote, space, first..rng.usize(first + 1..=needed.end), rng)?;
    let demoted = || sequence.status(space as u32).unwrap().demoted_tokens;
    assert_eq!(Some(demoted()), parked.portion.range.as_ref().map(Range::len));
    disturb(engine, rng);
    request.held();

    let pages = import(engine, Motion::Promote, sequence, &parked, rng)?;
    let after = sequence.status(space as u32).unwrap();
    assert_eq!((demoted(), after.is_tainted), (0, before.is_tainted || parked.is_lossy));
    assert_eq!(after.provenance == before.provenance, !parked.is_lossy);
    publish(engine, sequence, &parked, pages);
    Some(())
}

/// Says whether its state went out and came back.
pub fn round_trip(request: &mut Request, rng: &mut Rng) -> bool {
    let done =
        if rng.bool() { move_to_a_new_sequence(request, rng) } else { demote_and_promote(request, rng) };
    request.held();
    done.is_some()
}
