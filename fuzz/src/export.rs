//! Exports: the envelope, and the payload that it describes.

use std::{sync::Arc, time::Duration};

use kvloft::{
    cache::{Cache, CacheOptions, Envelope, Motion, Portion, ResidentOptions, Sequence, Step},
    key::{Identity, Scope},
    memory::{Element, Encoding, Packing, Plane, Pool, Region, State},
    op::Control,
};

use crate::{Target, sealed};

const SEAL: std::ops::Range<usize> = Envelope::BYTES - 8..Envelope::BYTES;
const PAGES: [u32; 2] = [0, 1];

fn engine() -> (Cache, Sequence, Arc<Pool>) {
    let mut identity = Identity::default();
    identity.add(b"weights", b"fuzz").unwrap();
    let options =
        CacheOptions { block_tokens: 4, resident: Some(ResidentOptions::new(2)), ..CacheOptions::default() };
    let cache = Cache::open(None, &identity, options).unwrap();
    let sequence = cache.sequence(&[1, 2, 3, 4, 5, 6, 7, 8], &Scope::default()).unwrap();
    let plane =
        Plane { element: Element::F16, ..Plane::new(&Region::allocate(256).unwrap(), 0, 128, 128, 0) };
    (cache, sequence, Pool::new(vec![plane], 2).unwrap())
}

fn control() -> Control {
    Control::new(Duration::from_secs(60))
}

/// An export that is refused leaves its sequence as it was.
pub const ENVELOPE: Target = Target {
    name: "envelope",
    run: |input| {
        let export = match input.get(SEAL.end..) {
            Some(payload) => [&sealed(&input[..SEAL.start]), payload].concat(),
            None => input.to_vec(),
        };
        let (cache, sequence, pool) = engine();
        let (before, pages) = (sequence.status(0).unwrap(), State::Pages(pool.write(&PAGES).unwrap()));
        let import = cache.begin_import(Motion::Restore, (&sequence, &Portion::default()), &export, pages);
        let is_taken = import.and_then(|import| cache.import(import, &control())).is_ok();
        assert!(is_taken || sequence.status(0).unwrap() == before);
        assert!(!is_taken || Envelope::read(&export).unwrap().export_bytes() <= export.len() as u64);
        is_taken
    },
    samples: || {
        let (cache, sequence, pool) = engine();
        sequence.advance(&Step::prefill(0..8)).unwrap();
        let export = |encoding| {
            let (all, packing) =
                (Portion::default(), Packing::of_pages(&pool, PAGES.len(), encoding).unwrap());
            let sizing = cache.size_export(&sequence, &all, packing).unwrap();
            let mut bytes = vec![0; sizing.envelope.export_bytes() as usize];
            let (how, pages) = ((encoding, sizing.generation), State::Pages(pool.read(&PAGES).unwrap()));
            let export =
                cache.begin_export(Motion::Snapshot, (&sequence, &all), how, pages, &mut bytes).unwrap();
            cache.export(export, &control()).unwrap();
            bytes
        };
        [Encoding::Lossless, Encoding::Q8, Encoding::Q4].map(export).into()
    },
};
