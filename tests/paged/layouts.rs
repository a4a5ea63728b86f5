//! The layouts that engines use, and every way from one to another.

use fastrand::Rng;
use kvloft::{
    cache::{Query, Save},
    memory::{Copier, Element, Extent, Order, Pool, Region, Shape, nixl},
};

use crate::{
    Fixture, control,
    engine::{Engine, Geometry},
};

pub const KEYS_AND_VALUES: &[(&str, &str)] = &[
    ("vLLM LBHNC", "LBGHNKD"),
    ("vLLM LBNHC", "LBNGHKD"),
    ("vLLM LHBNC", "LGHBNKD"),
    ("vLLM BLHNC", "BLGHNKD"),
    ("vLLM BLNHC", "BLNGHKD"),
    ("vLLM BHLNC", "BGHLNKD"),
    ("older vLLM, parts first", "L|KBNGHD"),
    ("older vLLM, pages first", "L|BKNGHD"),
    ("older vLLM, parts first, HND", "L|KBGHND"),
    ("older vLLM, pages first, HND", "L|BKGHND"),
    ("SGLang layer_first", "KLBNGHD"),
    ("SGLang page_first", "KBNLGHD"),
    ("SGLang page_first_direct", "KBLNGHD"),
    ("SGLang page_head", "KBGHNLD"),
    ("SGLang page_unified", "BGLKNHD"),
    ("SGLang device, token-major", "BNLKGHD"),
    ("TensorRT-LLM", "BLKGHND"),
    ("TensorRT-LLM, recurrent", "LBKGHND"),
    ("KVBM operational", "BLKNGHD"),
    ("KVBM universal", "BGHLKND"),
    ("llama.cpp, and SGLang's earlier device pool", "LK|BNGHD"),
    ("llama.cpp without flash attention", "LK|BNGHD/GHDBN"),
];

const MLA: &[(&str, &str)] = &[
    ("older vLLM, and llama.cpp", "L|BND"),
    ("SGLang layer_first", "LBND"),
    ("SGLang page_first", "BNLD"),
    ("SGLang page_first_direct, and TensorRT-LLM", "BLND"),
];

const SPLIT_MLA: &[(&str, &str)] = &[
    ("SGLang layer_first", "K|LBND"),
    ("SGLang page_first", "K|BNLD"),
    ("SGLang page_first_direct", "K|BLND"),
];

pub fn small_geometry(rng: &mut Rng) -> Geometry {
    let counts =
        [rng.u64(1..4), 2, rng.u64(3..6), rng.u64(1..5), rng.u64(1..3), rng.u64(1..4), rng.u64(1..9)];
    let element = rng.choice([Element::Bytes, Element::F16, Element::Bf16, Element::F32]).unwrap();
    Geometry { counts, element, widening: [0; 2] }
}

/// Copies as NIXL would, from the paired lists alone.
fn copy_by_descriptors(from: &Engine, sources: &[u32], to: &Engine, targets: &[u32]) {
    let (from, mut to) = (from.pool.read(sources).unwrap(), to.pool.write(targets).unwrap());
    let regions = [from.pool(), to.pool()].map(|pool| nixl::regions(pool).collect::<Vec<_>>());
    for pair in
        nixl::pairs(&from.view(Extent::Block).unwrap(), &mut to.view_mut(Extent::Block).unwrap()).unwrap()
    {
        assert_eq!(pair[0].size, pair[1].size);
        for (one, regions) in pair.iter().zip(&regions) {
            let is_inside = |all: &nixl::Descriptor| {
                all.address <= one.address && one.address + one.size <= all.address + all.size
            };
            assert!(regions.iter().any(is_inside));
        }
        let [source, target] =
            pair.map(|one| std::ptr::with_exposed_provenance_mut::<u8>(one.address as usize));
        // SAFETY: both lie in the engines' host memory, and their pages are held.
        unsafe { target.copy_from(source, pair[0].size as usize) };
    }
}

/// Saves from one layout, and checks a load, a load by layers and two kinds of copy into another.
fn check_pair(
    fixture: &Fixture,
    geometry: Geometry,
    [from, to]: [(&str, &str); 2],
    in_files: f64,
    rng: &mut Rng,
) {
    let case = format!("from {from:?} to {to:?} with {geometry:?}");
    let source = Engine::new(from.1, geometry, in_files, rng);
    let count = rng.usize(1..=geometry.pages() as usize);
    let (sources, sequence) = (source.shuffled_pages(count, rng), fixture.sequence(rng.u32(..), count));
    let (blocks, held) = (source.blocks(&sources), source.pool.read(&sources).unwrap());
    let saved = fixture.cache.save(&sequence, Save::default(), &held, &control());
    assert_eq!(saved.prefix.result.map(|()| (saved.prefix.blocks, saved.written)).unwrap(), (count, count));

    let (_, lease) = fixture.cache.acquire(&sequence, Query::default(), &control()).unwrap();
    let stored = (0..count).map(|part| lease.borrow(part, &control()).unwrap().unwrap().bytes().to_vec());
    assert!(stored.collect::<Vec<_>>().concat() == blocks, "the stored form, {case}");

    for way in 0..if in_files == 0.0 { 4 } else { 3 } {
        let target = Engine::new(to.1, geometry, in_files, rng);
        let targets = target.shuffled_pages(count, rng);
        let (expected, hold) =
            (target.image_with(&targets, &blocks), || target.pool.write(&targets).unwrap());
        match way {
            0 | 1 => assert_eq!(fixture.load(&sequence, 0, hold(), way == 1), count),
            2 => hold().copy_from(&held, &Copier::new(2), &control()).unwrap(),
            _ => copy_by_descriptors(&source, &sources, &target, &targets),
        }
        assert!(target.image() == expected, "way {way}, {case}");
    }
}

fn check_every_pair(layouts: &[(&str, &str)], adjust: impl Fn(&mut Geometry)) {
    let (mut rng, fixtures) =
        (Rng::with_seed(1), [true, false].map(|in_memory| Fixture::new(in_memory, "16MiB", 1)));
    for pair in layouts.iter().flat_map(|&from| layouts.iter().map(move |&to| [from, to])) {
        for (fixture, in_files) in fixtures.iter().zip([0.0, 0.4]) {
            let mut geometry = small_geometry(&mut rng);
            adjust(&mut geometry);
            check_pair(fixture, geometry, pair, in_files, &mut rng);
        }
    }
}

#[test]
fn every_pair_of_layouts_with_keys_and_values_agrees_with_the_model() {
    check_every_pair(KEYS_AND_VALUES, |_| {});
}

#[test]
fn every_pair_of_mla_layouts_agrees_with_the_model() {
    let one_head = |geometry: &mut Geometry| geometry.counts[4..6].fill(1);
    check_every_pair(MLA, |geometry| {
        one_head(geometry);
        geometry.counts[1] = 1;
    });
    check_every_pair(SPLIT_MLA, |geometry| {
        one_head(geometry);
        geometry.widening = [0, 5];
    });
}

#[test]
fn widths_and_memory_types_may_vary_by_layer() {
    check_every_pair(&KEYS_AND_VALUES[20..], |geometry| {
        (geometry.counts[0], geometry.widening) = (3, [3, 1])
    });
}

#[test]
fn pages_of_many_stripes_agree_with_the_model() {
    let (mut rng, fixtures) =
        (Rng::with_seed(2), [true, false].map(|in_memory| Fixture::new(in_memory, "32MiB", 1)));
    for (index, &from) in KEYS_AND_VALUES.iter().enumerate() {
        let to = KEYS_AND_VALUES[(index * 7 + 3) % KEYS_AND_VALUES.len()];
        let counts = [3, 2, 3, 16, 2, 2, rng.choice([128, 256, 181]).unwrap()];
        let geometry = Geometry { counts, element: Element::F32, widening: [0; 2] };
        let in_files = if index % 5 == 2 { 0.5 } else { 0.0 };
        check_pair(&fixtures[index / 2 % 2], geometry, [from, to], in_files, &mut rng);
    }
}

#[test]
fn views_show_blocks_and_layers_in_stored_order() {
    let mut rng = Rng::with_seed(3);
    for (_, order) in KEYS_AND_VALUES {
        let engine = Engine::new(order, small_geometry(&mut rng), 0.0, &mut rng);
        let numbers = engine.shuffled_pages(2, &mut rng);
        let (blocks, mut pages) = (engine.blocks(&numbers), engine.pool.write(&numbers).unwrap());
        assert_eq!(pages.view(Extent::Block).unwrap().slices().unwrap().collect::<Vec<_>>().concat(), blocks);

        let (layers, layer) = (engine.pool.n_layers() as usize, rng.u32(..engine.pool.n_layers()));
        let mut changed = blocks.clone();
        changed
            .chunks_mut(blocks.len() / 2 / layers)
            .skip(layer as usize)
            .step_by(layers)
            .for_each(|it| it.fill(9));
        let expected = engine.image_with(&numbers, &changed);
        pages.view_mut(Extent::Layer(layer)).unwrap().slices_mut().unwrap().for_each(|slice| slice.fill(9));
        assert!(engine.image() == expected, "{order}");
    }
}

#[test]
fn shapes_place_each_part_and_merge_what_touches() {
    let shape = |order, n_parts, alignment| Shape {
        order,
        n_pages: 5,
        n_layers: 3,
        n_parts,
        part_bytes: 24,
        element: Element::Bf16,
        alignment,
    };
    // Page 2's spans, as (tensor, offset, size).
    let cases = [
        (shape(Order::Contiguous, 2, 1), vec![(0, 288, 144)]),
        (shape(Order::Contiguous, 1, 64), vec![(0, 256, 72)]),
        (shape(Order::LayerPagePart, 2, 64), (0..3).map(|layer| (layer, 128, 48)).collect()),
        (shape(Order::LayerPagePart, 1, 1), (0..3).map(|layer| (layer, 48, 24)).collect()),
        (
            shape(Order::LayerPartPage, 2, 1),
            (0..3).flat_map(|layer| [(layer, 48, 24), (layer, 168, 24)]).collect(),
        ),
        (shape(Order::LayerPartPage, 1, 32), (0..3).map(|layer| (layer, 64, 24)).collect()),
    ];
    for (shape, expected) in cases {
        let count = if shape.order == Order::Contiguous { 1 } else { 3 };
        let tensors: Vec<_> = (0..count).map(|_| (Region::allocate(1024).unwrap(), 0)).collect();
        let pool = Pool::new(shape.planes(&tensors).unwrap(), shape.n_pages).unwrap();
        let starts: Vec<_> = nixl::regions(&pool).map(|region| region.address).collect();
        let expected: Vec<_> =
            expected.iter().map(|&(tensor, at, size)| (starts[tensor] + at, size)).collect();
        let page = pool.read(&[2]).unwrap();
        let found = nixl::descriptors(&page.view(Extent::Block).unwrap()).map(|one| (one.address, one.size));
        assert_eq!(found.collect::<Vec<_>>(), expected, "{shape:?}");
    }
}
