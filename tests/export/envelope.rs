//! An export goes only where it belongs, and only as it was written.

use kvloft::{
    ErrorKind::{Damaged, Invalid, Mismatch},
    cache::{CacheOptions, Envelope, Motion::*, Portion, Step},
    key::{Adapter, Media, Scope, SpaceKind::*},
    memory::{Element, Encoding::*, State},
};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{Engine, control, pool, portion, refused, tokens};

const ALL: &Portion = &Portion { space: 0, shard: 0, range: None };

fn reseal(export: &mut [u8]) {
    let seal = xxh3_64(&export[..248]);
    export[248..256].copy_from_slice(&seal.to_le_bytes());
}

#[test]
fn another_sequences_export_is_refused_by_cause() {
    let engine = Engine::with("test", CacheOptions { shards: 2, ..CacheOptions::default() }, 128);
    let (one, other) = (engine.computed(1, 7), engine.computed(2, 7));
    // The two have the same range and the very same bytes.
    let export = engine.export(Demote, (&one, ALL), &[0, 1], Lossless).unwrap();
    engine.export(Demote, (&other, ALL), &[0, 1], Lossless).unwrap();
    refused(engine.import(Promote, (&other, ALL), &[2, 3], &export), Mismatch, "other tokens");

    let restore = |tokens: &[u32], scope: Scope<'_>| {
        engine.import(Restore, (&engine.cache.sequence(tokens, &scope).unwrap(), ALL), &[2, 3], &export)
    };
    let (own, none) = (tokens(1, 7), Scope::default);
    refused(restore(&[1, 2, 3, 4, 5, 6, 0], none()), Mismatch, "other tokens");
    refused(restore(&own[..6], none()), Mismatch, "other tokens");
    let media = vec![Media { digest: [1; 32], position: 6, n_tokens: 1 }];
    refused(restore(&own, Scope { media, ..none() }), Mismatch, "other tokens or media");
    refused(restore(&own, Scope { salt: b"alice", ..none() }), Mismatch, "another scope");
    let adapters = vec![Adapter { digest: [1; 32], scale: 1.0 }];
    refused(restore(&own, Scope { adapters, ..none() }), Mismatch, "another scope");
    let shard = Portion { shard: 1, ..Portion::default() };
    refused(engine.import(Promote, (&one, &shard), &[2, 3], &export), Mismatch, "of shard 0");
    let third = engine.computed(1, 7);
    engine.export(Snapshot, (&third, ALL), &[0, 1], Lossless).unwrap();
    refused(engine.export(Snapshot, (&third, &shard), &[0, 1], Lossless), Mismatch, "a sequence of its own");
    let stranger = Engine::with("other", CacheOptions { shards: 2, ..CacheOptions::default() }, 128);
    refused(
        stranger.import(Restore, (&stranger.fresh(1, 7), ALL), &[2, 3], &export),
        Mismatch,
        "another identity",
    );
    refused(stranger.import(Restore, (&one, ALL), &[2, 3], &export), Invalid, "another identity");

    restore(&tokens(1, 20), none()).unwrap();
    assert_eq!(engine.bytes(&[2, 3]), engine.bytes(&[0, 1]));
}

#[test]
fn another_spaces_export_is_refused() {
    let engine = Engine::new(&[Paged, Paged]);
    let export = engine.export(Snapshot, (&engine.computed(1, 4), ALL), &[0], Lossless).unwrap();
    refused(
        engine.import(Restore, (&engine.fresh(1, 4), &portion(1, 0..4)), &[1], &export),
        Mismatch,
        "of space 0",
    );
}

#[test]
fn every_changed_byte_and_every_cut_is_refused() {
    let engine = Engine::new(&[Paged]);
    for encoding in [Lossless, Q8, Q4] {
        let sequence = engine.computed(1, 8);
        let mut export = engine.export(Demote, (&sequence, ALL), &[0, 1], encoding).unwrap();
        for at in 0..export.len() {
            let (kind, cause) = match at {
                0..8 => (Damaged, "do not begin as a kvloft export"),
                8..12 => (Mismatch, "format version"),
                12..256 => (Damaged, "envelope fails its checksum"),
                _ => (Damaged, "payload fails its checksum"),
            };
            for (motion, flipped) in [(Promote, 1 << (at % 8)), (Restore, 0xff)] {
                export[at] ^= flipped;
                refused(engine.import(motion, (&sequence, ALL), &[2, 3], &export), kind, cause);
                export[at] ^= flipped;
            }
            refused(engine.import(Promote, (&sequence, ALL), &[2, 3], &export[..at]), Damaged, "cut short");
        }
        let mut swapped = export.clone();
        swapped[256..].rotate_left((export.len() - 256) / 2);
        refused(engine.import(Promote, (&sequence, ALL), &[2, 3], &swapped), Damaged, "payload fails");
        export.extend([9; 100]);
        engine.import(Promote, (&sequence, ALL), &[2, 3], &export).unwrap();
    }
}

#[test]
fn a_lossy_export_cannot_pass_for_a_clean_one() {
    let engine = Engine::new(&[Paged]);
    let export = engine.export(Snapshot, (&engine.computed(1, 4), ALL), &[0], Q8).unwrap();
    let restore = |export: &[u8]| engine.import(Restore, (&engine.fresh(1, 4), ALL), &[1], export);
    let (mut no_encoding, mut no_taint) = (export.clone(), export);
    (no_encoding[12], no_taint[176]) = (0, 0);
    for changed in [&mut no_encoding, &mut no_taint] {
        refused(restore(changed), Damaged, "envelope fails its checksum");
        reseal(changed);
    }
    refused(restore(&no_encoding), Mismatch, "other types or sizes");
    refused(restore(&no_taint), Damaged, "fields that no export has");
}

/// Even under a good seal, no value of a field makes an import write where it should not, or panic.
#[test]
fn extreme_fields_are_refused() {
    let engine = Engine::new(&[Paged]);
    let export = engine.export(Snapshot, (&engine.computed(1, 8), ALL), &[0, 1], Q4).unwrap();
    for at in (8..112).chain(144..248).step_by(8) {
        for value in [0, 3, 1 << 31, 1 << 63, u64::MAX] {
            let mut changed = export.clone();
            changed[at..at + 8].copy_from_slice(&value.to_le_bytes());
            reseal(&mut changed);
            let result = engine.import(Restore, (&engine.fresh(1, 8), ALL), &[2, 3], &changed);
            assert_eq!(result.is_ok(), changed == export, "{value} at {at}");
        }
    }
}

#[test]
fn an_export_goes_only_where_it_fits() {
    let (engine, mut opaque) = (Engine::new(&[Paged]), vec![0; 256]);
    let sequence = engine.computed(1, 8);
    let [lossless, lossy] =
        [Lossless, Q8].map(|it| engine.export(Snapshot, (&sequence, ALL), &[0, 1], it).unwrap());
    let restore = |export: &[u8], state: State<_, &mut [u8]>| {
        engine.cache.import(engine.cache.begin_import(Restore, (&sequence, ALL), export, state)?, &control())
    };
    let pages = |element, size| State::Pages(pool(element, size).write(&[0, 1]).unwrap());
    refused(restore(&lossless, pages(Element::F16, 64)), Mismatch, "holds 256 bytes of state");
    refused(restore(&lossy, pages(Element::Bf16, 128)), Mismatch, "other types");
    refused(restore(&lossless, State::Opaque(&mut opaque[1..])), Mismatch, "and the destination 255");
    refused(engine.import(Restore, (&sequence, ALL), &[2], &lossless), Invalid, "lie in 2 blocks");
    restore(&lossless, State::Opaque(&mut opaque)).unwrap();
    assert_eq!(opaque, engine.bytes(&[0, 1]));
}

/// Reads an export by the table in docs/formats.md.
#[test]
fn the_envelope_is_little_endian_and_as_documented() {
    let mut options = CacheOptions { shards: 3, ..CacheOptions::default() };
    options.spaces[0].version = 0x0102_0304;
    let engine = Engine::with("test", options, 200_000);
    let sequence = engine.fresh(1, 11);
    sequence.advance(&Step { is_lossy: true, ..Step::prefill(0..11) }).unwrap();
    let of = Portion { shard: 2, ..portion(0, 4..11) };
    let export = engine.export(Snapshot, (&sequence, &of), &[5, 3], Lossless).unwrap();

    let (payload, stamp) = (engine.bytes(&[5, 3]), sequence.stamp(11));
    let hashes = payload.chunks(200_000).zip(0..).flat_map(|(part, number)| {
        let stripe = |(stripe, index)| xxh3_64_with_seed(&crc_fast::crc64_nvme(stripe).to_le_bytes(), index);
        part.chunks(128 << 10)
            .zip(0..)
            .map(stripe)
            .map(move |hash| xxh3_64_with_seed(&hash.to_le_bytes(), number))
    });
    let mut expected = [
        &b"KVSTATE\n\x01\0\0\0\0\0\0\0"[..],
        &[stamp.identity, stamp.scope, stamp.tokens, stamp.steps].concat(),
        &[0, 0, 0, 0, 0, 0, 0, 0, 4, 3, 2, 1, 2, 0, 0, 0],
        &[4, 11, 1, 2, 200_000, 200_000, 0, hashes.fold(0, u64::wrapping_add)].map(u64::to_le_bytes).concat(),
        &[0; 32],
        &payload,
    ]
    .concat();
    reseal(&mut expected);
    assert_eq!(export[..Envelope::BYTES], expected[..256]);
    assert!(export == expected && stamp.identity[..16] == engine.cache.identity().0);
}
