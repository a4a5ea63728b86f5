//! A toy engine with a pool for each space. Every page says what it holds and how that was computed.

use std::{
    collections::BTreeSet,
    ops::Range,
    sync::{Arc, Mutex},
};

use kvloft::{
    cache::{Cache, CacheOptions, Evict, Marks, Offload, PageSet, Placed, ResidentOptions, Sequence},
    key::{Identity, Scope, Space, SpaceKind},
    memory::{Element, Extent, Plane, Pool, Region},
    store::{Store, StoreOptions},
};
use tempfile::TempDir;

pub const BLOCK_TOKENS: usize = 2;
pub const PAGE_BYTES: u64 = 64;
pub const PAGES: u32 = 48;
pub const WINDOW_BLOCKS: usize = 2;

/// A tenant's number, and then a letter for each block.
pub type Path = Vec<u8>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Page {
    pub space: usize,
    /// Up to the page's own block.
    pub path: Path,
    pub is_lossy: bool,
    /// The blocks of each step that led to it, with a 0 where a sequence was seeded.
    pub steps: Vec<u8>,
}

pub struct Engine {
    pub cache: Cache,
    pub kinds: Vec<SpaceKind>,
    pub pools: Vec<Arc<Pool>>,
    free: Mutex<Vec<BTreeSet<u32>>>,
    _directory: TempDir,
}

impl Engine {
    /// With no offload it has no store either.
    pub fn new(kinds: &[SpaceKind], offload: Offload) -> Self {
        let pool = |_| {
            let region = Region::allocate(PAGES as usize * PAGE_BYTES as usize).unwrap();
            Pool::new(
                vec![Plane { element: Element::F16, ..Plane::new(&region, 0, PAGE_BYTES, PAGE_BYTES, 0) }],
                PAGES,
            )
            .unwrap()
        };
        let space = |&kind| {
            let window = if kind == SpaceKind::Window { WINDOW_BLOCKS * BLOCK_TOKENS + 1 } else { 0 };
            Space { window_tokens: window as u32, ..Space::of(kind) }
        };
        let (pools, directory): (Vec<_>, _) =
            (kinds.iter().map(pool).collect(), TempDir::new_in("/dev/shm").unwrap());
        // It must hold more than the pools, or all that is written through would be resident too.
        let url = format!("{}?size=2MiB&objects=400", directory.path().display());
        let store = (offload != Offload::None).then(|| Store::connect(url, StoreOptions::default()).unwrap());
        let resident = ResidentOptions {
            offload,
            events: true,
            max_bytes: kinds.contains(&SpaceKind::Paged).then_some(40 * PAGE_BYTES),
            ..ResidentOptions::of(pools.iter().cloned().map(PageSet::of_pool).collect())
        };
        let options = CacheOptions {
            block_tokens: BLOCK_TOKENS as u32,
            spaces: kinds.iter().map(space).collect(),
            resident: Some(resident),
            ..CacheOptions::default()
        };
        let cache =
            Cache::open(store, Identity::default().add(b"weights", b"test").unwrap(), options).unwrap();
        let free = Mutex::new(vec![BTreeSet::from_iter(0..PAGES); kinds.len()]);
        Self { cache, kinds: kinds.into(), pools, free, _directory: directory }
    }

    /// It has one more token, so that all its blocks can match.
    pub fn sequence(&self, path: &[u8]) -> Sequence {
        let tokens: Vec<_> =
            path[1..].iter().flat_map(|&letter| [letter.into(); BLOCK_TOKENS]).chain([9]).collect();
        self.cache.sequence(&tokens, &Scope { salt: &path[..1], ..Scope::default() }).unwrap()
    }

    /// The blocks whose pages a space needs in order to go on from the end of `blocks`.
    pub fn needed(&self, space: usize, blocks: usize) -> Range<usize> {
        let count = match self.kinds[space] {
            SpaceKind::Paged => blocks,
            SpaceKind::Window => WINDOW_BLOCKS,
            _ => 1,
        };
        blocks.saturating_sub(count)..blocks
    }

    /// It fails if anything still reads the page.
    fn overwrite(&self, space: usize, number: u32, bytes: &[u8]) {
        let mut page = self.pools[space].write(&[number]).unwrap();
        let mut view = page.view_mut(Extent::Block).unwrap();
        let place = view.slices_mut().unwrap().next().unwrap();
        place.fill(0xff);
        place[..bytes.len()].copy_from_slice(bytes);
    }

    pub fn write(&self, number: u32, page: &Page) {
        let head = [page.space as u8, page.is_lossy.into(), page.path.len() as u8];
        self.overwrite(page.space, number, &[&head[..], &page.path, &page.steps].concat());
    }

    pub fn read(&self, space: usize, number: u32) -> Page {
        let page = self.pools[space].read(&[number]).unwrap();
        let bytes = page.view(Extent::Block).unwrap().slices().unwrap().next().unwrap();
        let (path, steps) = bytes[3..].split_at(bytes[2].into());
        let steps = steps.iter().copied().take_while(|&byte| byte != 0xff).collect();
        Page { space: bytes[0].into(), is_lossy: bytes[1] != 0, path: path.into(), steps }
    }

    pub fn free(&self, space: usize, pages: &[u32]) {
        for &page in pages {
            self.overwrite(space, page, &[]);
            assert!(self.free.lock().unwrap()[space].insert(page), "page {page} was handed out twice");
        }
    }

    pub fn evict(&self, space: usize, pages: usize) {
        let request = Evict { space: space as u32, ..Evict::bytes(pages as u64 * PAGE_BYTES) };
        self.free(space, &self.cache.evict_pages(&request, None).unwrap().pages);
    }

    pub fn allocate(&self, space: usize, count: usize) -> Option<Vec<u32>> {
        let lacking = count.saturating_sub(self.free.lock().unwrap()[space].len());
        if lacking > 0 {
            self.evict(space, lacking);
        }
        // Pages that are still being written through cannot be evicted yet.
        if let Some(store) =
            self.cache.store().ok().filter(|_| self.free.lock().unwrap()[space].len() < count)
        {
            store.flush(&crate::control()).unwrap();
            self.evict(space, lacking);
        }
        let free = &mut self.free.lock().unwrap()[space];
        (free.len() >= count).then(|| std::iter::from_fn(|| free.pop_first()).take(count).collect())
    }

    /// Frees what a publish or a fetch left to the engine, and says whether it took every page.
    pub fn settle(&self, space: usize, offered: &[u32], placed: &Placed) -> bool {
        let refused = &offered[placed.duplicates + placed.stored..];
        self.free(space, &placed.freed);
        self.free(space, refused);
        // The budget may be full of pages that wait to be written through.
        if let Some(store) = self.cache.store().ok().filter(|_| !refused.is_empty()) {
            store.flush(&crate::control()).unwrap();
        }
        refused.is_empty()
    }

    /// Computes some blocks of a space, and publishes them.
    pub fn publish(&self, sequence: &Sequence, model: &Page, blocks: Range<usize>) -> bool {
        let Some(mut pages) = self.allocate(model.space, blocks.len()) else { return false };
        for (block, &number) in blocks.clone().zip(&pages) {
            self.write(number, &Page { path: model.path[..block + 2].into(), ..model.clone() });
        }
        let place = (model.space as u32, blocks.start);
        let placed = self.cache.publish_pages(sequence, place, &mut pages, Marks::default(), None).unwrap();
        self.settle(model.space, &pages, &placed)
    }

    /// What the pages hold that are not free.
    pub fn used(&self) -> Vec<Page> {
        let free = self.free.lock().unwrap();
        let used = |(space, free): (usize, &BTreeSet<u32>)| {
            (0..PAGES)
                .filter(|page| !free.contains(page))
                .map(|page| self.read(space, page))
                .collect::<Vec<_>>()
        };
        free.iter().enumerate().flat_map(used).collect()
    }
}
