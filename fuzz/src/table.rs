//! A store's table. An input is a list of edits to the table of a store that is in use.

use std::{fs::File, os::unix::fs::FileExt, path::Path};

use kvloft::{
    key::{Name, Selector},
    store::{Batch, Item, Outcome, Store, StoreOptions},
};

use crate::Target;

const OBJECTS: u8 = 40;

fn connect(directory: &Path) -> Store {
    let url = format!("{}?size=256K&objects=32", directory.display());
    Store::connect(url, StoreOptions { copy_threads: 1, ..StoreOptions::default() }).unwrap()
}

fn run(store: &Store, batch: Batch, item: Item<'_>) -> Outcome {
    let mut items = [item];
    store.run(batch, &mut items, &store.control(None)).unwrap();
    items[0].outcome
}

fn name(id: &[u8]) -> Name<'_> {
    Name::new(id).unwrap()
}

fn bytes_of(id: u8) -> Vec<u8> {
    vec![id; 1 + usize::from(id) * 7919 % 12_000]
}

fn put(store: &Store, id: u8) -> Outcome {
    let (own, parent, group, bytes) = ([id], [id - 1], [b'g', id / 2], bytes_of(id));
    let (parent, group) = ((id % 4 > 1).then(|| name(&parent)), (id % 10 > 7).then(|| name(&group)));
    run(store, Batch::Put, Item { parent, group, ..Item::with_bytes(name(&own), &bytes[..]) })
}

fn is_hit(store: &Store, id: u8) -> bool {
    let mut bytes = vec![0; bytes_of(id).len()];
    let outcome = run(store, Batch::Get, Item::with_bytes(name(&[id]), &mut bytes[..]));
    assert!(outcome != Outcome::WrongSize && (outcome != Outcome::Done || bytes == bytes_of(id)));
    outcome == Outcome::Done
}

/// An edit sets, flips or fills bytes, or copies others over them as a misplaced write would.
fn edit(table: &mut [u8], [kind, low, high, a, b]: [u8; 5]) {
    let size = table.len();
    let place = |bytes, unit: usize| usize::from(u16::from_le_bytes(bytes)) % size / unit * unit;
    let (at, unit) = (place([low, high], 1), [4, 8, 16, 512][usize::from(kind / 4 % 4)]);
    match kind % 4 {
        0 => table[at] = a,
        1 => table[at] ^= 1 << (a % 8),
        2 => table[place([low, high], unit)..][..unit].fill(a),
        _ => table.copy_within(place([a, b], unit)..place([a, b], unit) + unit, place([low, high], unit)),
    }
}

/// The first byte says whether the store stays open, and whether a write meets the damage before a read.
pub const TABLE: Target = Target {
    name: "table",
    run: |input| {
        let Some((&flags, edits)) = input.split_first() else { return false };
        let directory = tempfile::TempDir::new_in("/dev/shm").unwrap();
        let store = connect(directory.path());
        (1..=OBJECTS).for_each(|id| assert_eq!(put(&store, id), Outcome::Done));
        let purged = Selector { prefix: &[OBJECTS], ..Selector::default() };
        assert_eq!(store.purge(&purged, &store.control(None)).unwrap(), 1);
        let still_open = (flags & 1 == 1).then_some(store);

        let path = directory.path().join("kvloft.table");
        let mut table = std::fs::read(&path).unwrap();
        edits.as_chunks().0.iter().for_each(|&change| edit(&mut table, change));
        File::options().write(true).open(path).unwrap().write_all_at(&table, 0).unwrap();

        let store = still_open.unwrap_or_else(|| connect(directory.path()));
        if flags & 2 != 0 {
            assert_eq!(put(&store, 100), Outcome::Done);
        }
        let hits = (1..OBJECTS).filter(|&id| is_hit(&store, id)).count();
        assert!(!is_hit(&store, OBJECTS), "a purged object came back");
        (20..60)
            .for_each(|id| assert!(put(&store, id) == Outcome::Done && is_hit(&store, id), "object {id}"));
        let all = vec![1; store.capacity().unwrap() as usize];
        assert_eq!(run(&store, Batch::Put, Item::with_bytes(name(b"all"), &all[..])), Outcome::Done);
        hits > 20
    },
    samples: || {
        (0..4).map(|flags| [flags].into_iter().chain((0..20).map(|at| at * 11 + flags)).collect()).collect()
    },
};
