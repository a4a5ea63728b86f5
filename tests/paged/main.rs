//! Pools, views and transfers, against a model that moves one element at a time.

#![allow(unsafe_code)]

mod engine;
mod exports;
mod layouts;
mod refusals;
mod transfers;

use std::time::Duration;

use kvloft::{
    cache::{Cache, CacheOptions, Load, Query, Sequence},
    key::{Identity, Scope},
    memory::{Layers, Pages, Prefix, Writable},
    op::Control,
    store::{Store, StoreOptions},
};
use tempfile::TempDir;

fn control() -> Control {
    Control::new(Duration::from_secs(60))
}

/// A cache with blocks of one token, over a store of its own.
struct Fixture {
    cache: Cache,
    directory: TempDir,
}

impl Fixture {
    fn new(in_memory: bool, size: &str, shards: u32) -> Self {
        let directory =
            TempDir::new_in(if in_memory { "/dev/shm" } else { env!("CARGO_TARGET_TMPDIR") }).unwrap();
        Self::at(format!("{}?size={size}", directory.path().display()), directory, shards)
    }

    fn at(url: String, directory: TempDir, shards: u32) -> Self {
        let options = StoreOptions { copy_threads: 3, ..StoreOptions::default() };
        let store = Store::connect(url, options).unwrap();
        let mut identity = Identity::default();
        identity.add(b"weights", b"test").unwrap();
        let options = CacheOptions { block_tokens: 1, shards, ..CacheOptions::default() };
        Self { cache: Cache::open(store, &identity, options).unwrap(), directory }
    }

    fn sequence(&self, token: u32, blocks: usize) -> Sequence {
        self.cache.sequence(&vec![token; blocks + 1], &Scope::default()).unwrap()
    }

    fn prepare_load(
        &self,
        sequence: &Sequence,
        shard: u32,
        pages: &Pages<Writable>,
        by_layers: bool,
    ) -> Load {
        let (_, lease) =
            self.cache.acquire(sequence, Query { shard, ..Query::default() }, &control()).unwrap();
        let mut load = self.cache.prepare_load(&lease, 0, pages).unwrap();
        load.signals = by_layers.then(|| Layers::new(pages.pool()).1);
        load
    }

    fn load(&self, sequence: &Sequence, shard: u32, mut pages: Pages<Writable>, by_layers: bool) -> usize {
        let load = self.prepare_load(sequence, shard, &pages, by_layers);
        let Prefix { blocks, result } = self.cache.load(load, &mut pages, &control());
        result.map(|()| blocks).unwrap()
    }
}
