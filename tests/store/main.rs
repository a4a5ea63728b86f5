//! The store through the Rust core: against a model, under eviction, and with damaged files.

mod damage;
mod eviction;
mod model;
mod policy;

use std::path::{Path, PathBuf};

use kvloft::{
    key::{Name, Selector},
    store::{Batch, Item, Outcome, Stats, Store, StoreOptions},
};
use tempfile::TempDir;

/// A fresh directory in memory, and one on disk.
fn directories() -> [TempDir; 2] {
    ["/dev/shm", env!("CARGO_TARGET_TMPDIR")].map(|parent| TempDir::new_in(parent).unwrap())
}

fn bytes_for(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// What a put says beside its bytes.
#[derive(Clone, Default)]
struct Kin {
    parent: Option<String>,
    group: Option<String>,
    priority: i8,
}

/// A store whose calls must not fail.
struct Tested {
    store: Store,
    path: PathBuf,
}

impl Tested {
    fn try_open(path: &Path, options: &str) -> kvloft::Result<Self> {
        let store = Store::connect(format!("{}?{options}", path.display()), StoreOptions::default())?;
        Ok(Self { store, path: path.to_owned() })
    }

    fn open(path: &Path, options: &str) -> Self {
        Self::try_open(path, options).unwrap()
    }

    fn run(&self, batch: Batch, item: Item<'_>) -> Outcome {
        let mut items = [item];
        self.store.run(batch, &mut items, &self.store.control(None)).unwrap();
        items[0].outcome
    }

    fn put_with(&self, name: &str, bytes: &[u8], kin: &Kin) -> Outcome {
        let item = Item {
            parent: kin.parent.as_ref().map(|name| Name::new(name).unwrap()),
            group: kin.group.as_ref().map(|name| Name::new(name).unwrap()),
            priority: kin.priority,
            ..Item::with_bytes(Name::new(name).unwrap(), bytes)
        };
        self.run(Batch::Put, item)
    }

    fn put(&self, name: &str, bytes: &[u8]) -> Outcome {
        self.put_with(name, bytes, &Kin::default())
    }

    /// A hit must be `expected`.
    fn get(&self, name: &str, expected: &[u8]) -> Outcome {
        let mut bytes = vec![0; expected.len()];
        let outcome = self.run(Batch::Get, Item::with_bytes(Name::new(name).unwrap(), &mut bytes[..]));
        assert!(outcome != Outcome::Done || bytes == expected, "wrong bytes for {name}");
        outcome
    }

    fn has(&self, name: &str) -> bool {
        self.run(Batch::Exists, Item::new(Name::new(name).unwrap())) == Outcome::Done
    }

    fn purge(&self, prefix: &str) -> u64 {
        let selector = Selector { prefix: prefix.as_bytes(), ..Selector::default() };
        self.store.purge(&selector, &self.store.control(None)).unwrap()
    }

    fn stats(&self) -> Stats {
        self.store.stats(0, &self.store.control(None)).unwrap().contents.unwrap()
    }

    /// How many faults a verify finds, with those that this handle has mended by itself.
    fn faults(&self) -> u64 {
        let report = self.store.verify(0, &self.store.control(None)).unwrap();
        report.table_faults + report.damaged_names.len() as u64
    }

    fn assert_all_room_can_be_used(&self) {
        let bytes = bytes_for(0, self.store.capacity().unwrap() as usize);
        assert_eq!(self.put("all the room", &bytes), Outcome::Done);
        assert_eq!(self.get("all the room", &bytes), Outcome::Done);
    }
}
