//! Flipped, zeroed, cut and missing files.

use std::{fs, os::unix::fs::FileExt};

use fastrand::Rng;
use kvloft::ErrorKind;

use super::*;

const OPTIONS: &str = "size=1M&objects=48";

fn object(id: u64) -> (String, Vec<u8>, Kin) {
    let kin = Kin {
        parent: (!id.is_multiple_of(4)).then(|| format!("o{}", id - 1)),
        group: (id % 10 < 2).then(|| format!("g{}", id / 10)),
        priority: 0,
    };
    (format!("o{id}"), bytes_for(id, 1 + (id as usize * 7919) % 50_000), kin)
}

fn put_objects(tested: &Tested, ids: std::ops::Range<u64>) {
    for (name, bytes, kin) in ids.map(object) {
        assert_eq!(tested.put_with(&name, &bytes, &kin), Outcome::Done, "{name}");
        assert_eq!(tested.get(&name, &bytes), Outcome::Done, "{name}");
    }
}

fn count_hits(tested: &Tested) -> usize {
    (0..80).map(object).filter(|(name, bytes, _)| tested.get(name, bytes) == Outcome::Done).count()
}

/// A file that is mapped is never cut, since that is a SIGBUS.
fn spoil(path: &Path, is_mapped: bool, rng: &mut Rng) {
    let file = fs::File::options().read(true).write(true).open(path).unwrap();
    let len = file.metadata().unwrap().len();
    let at = rng.u64(..if rng.clone().u8(..4) == 0 { 256 } else { len });
    let span = rng.u64(1..=(len - at).min(1 << rng.clone().u8(..16))) as usize;
    match rng.u8(..if is_mapped { 4 } else { 7 }) {
        0 => (0..1 << rng.u8(..7)).for_each(|_| {
            let (at, mut byte) = (rng.u64(..len), [0]);
            file.read_exact_at(&mut byte, at).unwrap();
            file.write_all_at(&[byte[0] ^ 1 << rng.u8(..8)], at).unwrap();
        }),
        1 => file.write_all_at(&vec![0; span], at).unwrap(),
        2 => file.write_all_at(&vec![0xff; span], at).unwrap(),
        3 => file.write_all_at(&bytes_for(at, span), at).unwrap(),
        4 => file.set_len(at).unwrap(),
        5 => file.write_all_at(&vec![0; len as usize], 0).unwrap(),
        _ => fs::remove_file(path).unwrap(),
    }
}

#[test]
fn damage_costs_entries_and_nothing_else() {
    let rounds = std::env::var("KVLOFT_ROUNDS").map_or(400, |rounds| rounds.parse().unwrap());
    let (mut hits_before, mut hits_after) = (0, 0);
    for seed in 0..rounds {
        let directory = directories().into_iter().nth(usize::from(seed % 8 == 0)).unwrap();
        let (mut rng, tested) = (Rng::with_seed(seed), Tested::open(directory.path(), OPTIONS));
        put_objects(&tested, 0..80);
        assert_eq!(tested.purge("o79"), 1);
        hits_before += count_hits(&tested);

        let still_open = rng.bool().then_some(tested);
        let file = if rng.u8(..4) == 0 { "kvloft.arena" } else { "kvloft.table" };
        spoil(&directory.path().join(file), still_open.is_some(), &mut rng);
        let tested = still_open.unwrap_or_else(|| Tested::open(directory.path(), ""));
        println!("seed {seed}");
        if rng.bool() {
            put_objects(&tested, 100..104);
        }
        hits_after += count_hits(&tested);
        assert!(!tested.has("o79"));
        put_objects(&tested, 40..160);
        tested.assert_all_room_can_be_used();
    }
    assert!((hits_before / 2..hits_before).contains(&hits_after), "{hits_after} of {hits_before}");
}

#[test]
fn a_flipped_payload_is_named_and_dropped_alone() {
    for directory in directories() {
        let tested = Tested::open(directory.path(), OPTIONS);
        put_objects(&tested, 1..4);
        let arena = fs::File::options().write(true).open(directory.path().join("kvloft.arena")).unwrap();
        arena.write_all_at(b"xx", 100).unwrap();
        let report = tested.store.verify(0, &tested.store.control(None)).unwrap();
        assert_eq!((report.damaged_names, report.good_objects), (vec![b"o1".to_vec()], 2));
        assert_eq!(tested.faults(), 0);
        put_objects(&tested, 1..4);
    }
}

#[test]
fn another_version_or_a_damaged_header_is_refused_and_left_untouched() {
    let [directory, _] = directories();
    put_objects(&Tested::open(directory.path(), OPTIONS), 0..4);
    let snapshot = || {
        ["format", "table", "arena"]
            .map(|file| fs::read(directory.path().join(format!("kvloft.{file}"))).unwrap())
    };
    let [good, ..] = snapshot();
    for at in 0..good.len() {
        let mut header = good.clone();
        header[at] ^= 3;
        fs::write(directory.path().join("kvloft.format"), header).unwrap();
        let before = snapshot();
        let error = Tested::try_open(directory.path(), "").err().unwrap();
        assert_eq!(
            error.kind(),
            if (8..16).contains(&at) { ErrorKind::Mismatch } else { ErrorKind::Damaged }
        );
        assert!(at != 8 || error.to_string().contains("format version 2"), "{error}");
        assert!(snapshot() == before);
    }
}

#[test]
fn a_purge_reaches_an_entry_that_a_power_loss_left_beyond_the_mark() {
    const HEADER: usize = 4096;
    const ENTRIES: std::ops::Range<usize> = HEADER..HEADER + 48 * 512;
    let directory = directories().into_iter().next().unwrap();
    let table = |tested: &Tested| fs::read(tested.path.join("kvloft.table")).unwrap();
    let live = Tested::open(&directory.path().join("live"), OPTIONS);
    let empty = table(&live);
    put_objects(&live, 0..1);
    let filled = table(&live);
    let crashed = |name: &str, table: Vec<u8>| {
        let path = directory.path().join(name);
        fs::create_dir(&path).unwrap();
        for file in ["kvloft.format", "kvloft.arena"] {
            fs::copy(live.path.join(file), path.join(file)).unwrap();
        }
        fs::write(path.join("kvloft.table"), table).unwrap();
        Tested::open(&path, OPTIONS)
    };

    // The entry reached the disk, and the header did not.
    let first = crashed("first", [&empty[..HEADER], &filled[HEADER..]].concat());
    first.purge("");
    // The name is put again, and now all but the entry reaches the disk.
    let mut torn = filled.clone();
    torn[ENTRIES].copy_from_slice(&table(&first)[ENTRIES]);
    assert!(!crashed("second", torn).has("o0") && crashed("whole", filled).has("o0"));
}
