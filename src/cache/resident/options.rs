//! What an engine says of its pages.

use std::{fmt, sync::Arc};

use crate::{
    Result,
    error::{ensure, error},
    memory::Pool,
    policy::Policy,
};

const MAX_PAGES: u32 = 1 << 28;

/// When resident blocks go to the store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Offload {
    /// Only when the engine saves them.
    #[default]
    None,
    /// Behind each publish.
    WriteThrough,
    /// Before an eviction hands their pages back.
    WriteBack,
}

/// The pages of one space. A checkpoint takes one.
#[derive(Clone)]
pub struct PageSet {
    /// Page numbers lie below this.
    pub n_pages: u32,
    /// What a page is charged.
    pub page_bytes: u64,
    /// Needed to offload and to fetch. No page that one of its views or transfers holds is evicted.
    pub pool: Option<Arc<Pool>>,
}

impl PageSet {
    /// For an engine that shows kvloft no memory.
    pub fn new(n_pages: u32, page_bytes: u64) -> Self {
        Self { n_pages, page_bytes, pool: None }
    }

    pub fn of_pool(pool: Arc<Pool>) -> Self {
        Self { n_pages: pool.n_pages(), page_bytes: pool.page_bytes(), pool: Some(pool) }
    }

    /// Gives the bytes of all the pages.
    pub(super) fn check(&self) -> Result<u64> {
        let &Self { n_pages, page_bytes, ref pool } = self;
        ensure!(n_pages <= MAX_PAGES, Limit, "there are {n_pages} pages; the limit is {MAX_PAGES}");
        let is_the_pools = |pool: &Arc<Pool>| (pool.n_pages(), pool.page_bytes()) == (n_pages, page_bytes);
        ensure!(pool.iter().all(is_the_pools), Invalid, "n_pages or page_bytes is not the pool's");
        let bytes = page_bytes.checked_mul(n_pages.into()).filter(|bytes| (1..1 << 58).contains(bytes));
        bytes.ok_or_else(|| error!(Invalid, "no pool has {n_pages} pages of {page_bytes} bytes"))
    }

    /// Says whether a page is being copied. No copy begins or ends until it is dropped.
    pub(super) fn busy(&self) -> impl Fn(u32) -> bool {
        let held = self.pool.as_ref().map(|pool| pool.held());
        move |page| held.as_ref().is_some_and(|held| held(page))
    }
}

#[derive(Clone)]
pub struct ResidentOptions {
    /// One for each space. An encoder space's is not used.
    pub pages: Vec<PageSet>,
    pub offload: Offload,
    /// A publish displaces other blocks to keep the first paged space within this. The default is all its
    /// pages.
    pub max_bytes: Option<u64>,
    /// How many variants of the same tokens are kept.
    pub max_variants: u32,
    pub policy: Policy,
    /// Keep events until they are taken.
    pub events: bool,
}

impl ResidentOptions {
    /// For one space, whose pages count as one byte each.
    pub fn new(n_pages: u32) -> Self {
        Self::of(vec![PageSet::new(n_pages, 1)])
    }

    pub fn of(pages: Vec<PageSet>) -> Self {
        let (offload, policy) = Default::default();
        Self { pages, offload, max_bytes: None, max_variants: 2, policy, events: false }
    }
}

impl fmt::Debug for ResidentOptions {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for PageSet { n_pages, page_bytes, .. } in &self.pages {
            write!(out, "{n_pages} pages of {page_bytes} bytes, ")?;
        }
        write!(out, "{}", self.policy)
    }
}
