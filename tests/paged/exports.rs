//! Exports of one layout, imported into another, in every encoding.

use fastrand::Rng;
use kvloft::{
    cache::{Envelope, Motion, Portion, Sequence, Step},
    memory::{Element, Encoding, Extent, Packing, State},
};

use crate::{
    Fixture, control,
    engine::{Engine, Geometry},
    layouts::{KEYS_AND_VALUES, small_geometry},
};

const ENCODINGS: [Encoding; 3] = [Encoding::Lossless, Encoding::Q8, Encoding::Q4];

fn export(fixture: &Fixture, engine: &Engine, pages: &[u32], encoding: Encoding) -> (Sequence, Vec<u8>) {
    let (cache, sequence, portion) = (&fixture.cache, fixture.sequence(1, pages.len()), Portion::default());
    sequence.advance(&Step::prefill(0..pages.len())).unwrap();
    let packing = Packing::of_pages(&engine.pool, pages.len(), encoding).unwrap();
    let sizing = cache.size_export(&sequence, &portion, packing).unwrap();
    let (mut bytes, state) =
        (vec![0; sizing.envelope.export_bytes() as usize], State::Pages(engine.pool.read(pages).unwrap()));
    let export = cache.begin_export(
        Motion::Demote,
        (&sequence, &portion),
        (encoding, sizing.generation),
        state,
        &mut bytes,
    );
    cache.export(export.unwrap(), &control()).unwrap();
    (sequence, bytes)
}

fn import(fixture: &Fixture, sequence: &Sequence, bytes: &[u8], engine: &Engine, pages: &[u32]) {
    let state = State::Pages(engine.pool.write(pages).unwrap());
    let import = fixture.cache.begin_import(Motion::Promote, (sequence, &Portion::default()), bytes, state);
    fixture.cache.import(import.unwrap(), &control()).unwrap();
}

/// The payload and what comes back from it, as a pool gives them whose every page is one group.
fn by_groups(fixture: &Fixture, geometry: Geometry, blocks: &[u8], encoding: Encoding) -> [Vec<u8>; 2] {
    let (group_bytes, mut rest, mut groups) = (32 * geometry.element.size() as usize, blocks, Vec::new());
    while !rest.is_empty() {
        for size in geometry.plane_bytes() {
            groups.extend(rest.split_off(..size).unwrap().chunks(group_bytes));
        }
    }
    let counts = [1, 1, groups.len() as u64, 1, 1, 1, 32];
    let engine =
        Engine::new("BD", Geometry { counts, widening: [0; 2], ..geometry }, 0.0, &mut Rng::with_seed(0));
    let pages: Vec<_> = (0..groups.len() as u32).collect();
    for (&page, group) in pages.iter().zip(&groups) {
        let mut held = engine.pool.write(&[page]).unwrap();
        let mut view = held.view_mut(Extent::Block).unwrap();
        let slice = view.slices_mut().unwrap().next().unwrap();
        slice.fill(0);
        slice[..group.len()].copy_from_slice(group);
    }
    let (sequence, bytes) = export(fixture, &engine, &pages, encoding);
    import(fixture, &sequence, &bytes, &engine, &pages);
    let padded = engine.blocks(&pages);
    let back = padded.chunks(group_bytes).zip(groups).flat_map(|(padded, group)| &padded[..group.len()]);
    [bytes[Envelope::BYTES..].to_vec(), back.copied().collect()]
}

fn check(
    fixture: &Fixture,
    geometry: Geometry,
    [from, to]: [&str; 2],
    encoding: Encoding,
    in_files: f64,
    rng: &mut Rng,
) {
    let case = format!("{encoding} from {from} to {to} with {geometry:?}");
    let [source, target] = [from, to].map(|order| Engine::new(order, geometry, in_files, rng));
    let count = rng.usize(2..=geometry.pages() as usize);
    let (sources, targets) = (source.shuffled_pages(count, rng), target.shuffled_pages(count, rng));
    let blocks = source.blocks(&sources);
    let [payload, back] = match encoding {
        Encoding::Lossless => [blocks.clone(), blocks],
        _ => by_groups(fixture, geometry, &blocks, encoding),
    };
    let (expected, (sequence, bytes)) =
        (target.image_with(&targets, &back), export(fixture, &source, &sources, encoding));
    assert!(bytes[Envelope::BYTES..] == payload, "the payload, {case}");
    import(fixture, &sequence, &bytes, &target, &targets);
    assert!(target.image() == expected, "the import, {case}");
}

#[test]
fn an_export_does_not_depend_on_the_layout() {
    let (fixture, rng) = (Fixture::new(true, "1MiB", 1), &mut Rng::with_seed(7));
    for round in 0..300 {
        let geometry = small_geometry(rng);
        let orders = [(); 2].map(|()| rng.choice(KEYS_AND_VALUES).unwrap().1);
        let encoding =
            if geometry.element == Element::Bytes { Encoding::Lossless } else { ENCODINGS[round % 3] };
        check(&fixture, geometry, orders, encoding, [0.0, 0.5][round % 2], rng);
    }
}

/// Both forms of a page have several stripes, which cut groups in two, and planes that end within a group.
#[test]
fn threads_share_large_pages() {
    let (fixture, rng) = (Fixture::new(true, "1MiB", 1), &mut Rng::with_seed(8));
    for (index, encoding) in ENCODINGS.into_iter().enumerate() {
        let element = [Element::F32, Element::F16, Element::Bf16][index];
        let geometry = Geometry { counts: [2, 2, 2, 3, 1, 5, 4801], element, widening: [7, 0] };
        check(&fixture, geometry, ["LK|BNGHD", "LK|GHBND"], encoding, 0.0, rng);
        check(&fixture, geometry, ["LK|NBGHD", "LK|BNGHD"], encoding, 0.5, rng);
    }
}
