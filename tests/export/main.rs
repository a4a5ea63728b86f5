//! Snapshot, restore, demote and promote: what they refuse, and what they do to a sequence.

mod envelope;
mod operations;

use std::{ops::Range, sync::Arc, time::Duration};

use kvloft::{
    Error, ErrorKind, Result,
    cache::{Cache, CacheOptions, Export, Import, Motion, Portion, Sequence, Step},
    key::{Identity, Scope, Space, SpaceKind},
    memory::{Element, Encoding, Extent, Packing, Plane, Pool, Region, State},
    op::Control,
    store::{Store, StoreOptions},
};
use tempfile::TempDir;

const BLOCK: usize = 4;
const PAGES: u32 = 16;

fn control() -> Control {
    Control::new(Duration::from_secs(60))
}

#[track_caller]
fn refused<T>(result: Result<T>, kind: ErrorKind, cause: &str) {
    let error: Error = result.map(drop).expect_err(cause);
    assert!(error.kind() == kind && error.to_string().contains(cause), "{:?}: {error}", error.kind());
}

fn pool(element: Element, page_bytes: u64) -> Arc<Pool> {
    let region = Region::allocate(PAGES as usize * page_bytes as usize).unwrap();
    Pool::new(vec![Plane { element, ..Plane::new(&region, 0, page_bytes, page_bytes, 0) }], PAGES).unwrap()
}

fn tokens(first: u32, count: usize) -> Vec<u32> {
    (first..).take(count).collect()
}

fn portion(space: u32, range: Range<usize>) -> Portion {
    Portion { space, shard: 0, range: Some(range) }
}

/// A cache, and one pool of f16 that all of its spaces use.
struct Engine {
    cache: Cache,
    pool: Arc<Pool>,
    _directory: TempDir,
}

impl Engine {
    fn new(kinds: &[SpaceKind]) -> Self {
        let space =
            |&kind| Space { window_tokens: if kind == SpaceKind::Window { 6 } else { 0 }, ..Space::of(kind) };
        Self::with(
            "test",
            CacheOptions { spaces: kinds.iter().map(space).collect(), ..CacheOptions::default() },
            128,
        )
    }

    fn with(weights: &str, options: CacheOptions, page_bytes: u64) -> Self {
        let (directory, mut identity) = (TempDir::new_in("/dev/shm").unwrap(), Identity::default());
        identity.add(b"weights", weights.as_bytes()).unwrap();
        let url = format!("{}?size=1MiB", directory.path().display());
        let store = options.resident.is_none().then(|| Store::connect(url, StoreOptions::default()).unwrap());
        let cache =
            Cache::open(store, &identity, CacheOptions { block_tokens: BLOCK as u32, ..options }).unwrap();
        let engine = Self { cache, pool: pool(Element::F16, page_bytes), _directory: directory };
        engine.scribble(&tokens(0, PAGES as usize), 0);
        engine
    }

    fn fresh(&self, first_token: u32, count: usize) -> Sequence {
        self.cache.sequence(&tokens(first_token, count), &Scope::default()).unwrap()
    }

    fn computed(&self, first_token: u32, count: usize) -> Sequence {
        let sequence = self.fresh(first_token, count);
        sequence.advance(&Step::prefill(0..count)).unwrap();
        sequence
    }

    fn scribble(&self, pages: &[u32], seed: u64) {
        let (mut held, mut rng) = (self.pool.write(pages).unwrap(), fastrand::Rng::with_seed(seed));
        held.view_mut(Extent::Block).unwrap().slices_mut().unwrap().for_each(|slice| rng.fill(slice));
    }

    fn bytes(&self, pages: &[u32]) -> Vec<u8> {
        self.pool
            .read(pages)
            .unwrap()
            .view(Extent::Block)
            .unwrap()
            .slices()
            .unwrap()
            .collect::<Vec<_>>()
            .concat()
    }

    fn generation_and_buffer(
        &self,
        of: (&Sequence, &Portion),
        pages: &[u32],
        encoding: Encoding,
    ) -> Result<(u64, Vec<u8>)> {
        let sizing =
            self.cache.size_export(of.0, of.1, Packing::of_pages(&self.pool, pages.len(), encoding)?)?;
        Ok((sizing.generation, vec![0; sizing.envelope.export_bytes() as usize]))
    }

    fn begin_export<'a>(
        &self,
        motion: Motion,
        of: (&Sequence, &Portion),
        pages: &[u32],
        (encoding, generation): (Encoding, u64),
        buffer: &'a mut [u8],
    ) -> Result<Export<'a>> {
        self.cache.begin_export(
            motion,
            of,
            (encoding, generation),
            State::Pages(self.pool.read(pages)?),
            buffer,
        )
    }

    fn export(
        &self,
        motion: Motion,
        of: (&Sequence, &Portion),
        pages: &[u32],
        encoding: Encoding,
    ) -> Result<Vec<u8>> {
        let (generation, mut buffer) = self.generation_and_buffer(of, pages, encoding)?;
        self.cache
            .export(self.begin_export(motion, of, pages, (encoding, generation), &mut buffer)?, &control())?;
        Ok(buffer)
    }

    fn begin_import<'a>(
        &self,
        motion: Motion,
        of: (&Sequence, &Portion),
        pages: &[u32],
        export: &'a [u8],
    ) -> Result<Import<'a>> {
        self.cache.begin_import(motion, of, export, State::Pages(self.pool.write(pages)?))
    }

    /// One that fails must change neither the sequence nor the pool.
    fn import(&self, motion: Motion, of: (&Sequence, &Portion), pages: &[u32], export: &[u8]) -> Result<()> {
        let everything = || (of.0.status(of.1.space).ok(), self.bytes(&tokens(0, PAGES as usize)));
        let before = everything();
        let result =
            self.begin_import(motion, of, pages, export).and_then(|it| self.cache.import(it, &control()));
        result.inspect_err(|error| assert!(everything() == before, "{error}, and something changed"))
    }
}
