//! Pools, and holds on their pages.

use std::{
    marker::PhantomData,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use rustc_hash::FxHashMap;

use super::{Plane, layout::Layout, region::Backing, stage::Staging};
use crate::{
    Result,
    error::{ensure, error},
    sys::sync::Mutex,
};

/// The count of a page that is held for writing.
const WRITER: u64 = u64::MAX;

/// Regions with a layout. Any thread may use a pool.
pub struct Pool {
    /// For planes on a device or in a file.
    pub(super) staging: Option<Staging>,
    pub(super) layout: Layout,
    planes: Vec<Plane>,
    n_pages: u32,
    /// How many hold each page that is held at all.
    holders: Mutex<FxHashMap<u32, u64>>,
}

impl Pool {
    pub const MAX_HELD_PAGES: usize = 1 << 24;

    pub fn new(planes: Vec<Plane>, n_pages: u32) -> Result<Arc<Self>> {
        let layout = Layout::new(&planes, n_pages)?;
        let remote = layout.regions.iter().filter(|region| region.is_remote()).count();
        ensure!(
            remote == 0 || remote == layout.regions.len(),
            Invalid,
            "the pool mixes remote and local regions"
        );
        let is_staged = remote == 0 && !layout.regions.iter().all(|region| region.is_on_host());
        let staging = is_staged.then(|| Staging::new(&layout)).transpose()?;
        for region in &layout.regions {
            if let Backing::Owned { is_taken, .. } = &region.backing {
                ensure!(
                    !is_taken.swap(true, Relaxed),
                    Invalid,
                    "an allocated region can serve only one pool"
                );
            }
        }
        Ok(Arc::new(Self { staging, layout, planes, n_pages, holders: Mutex::default() }))
    }

    pub fn planes(&self) -> &[Plane] {
        &self.planes
    }

    pub fn n_pages(&self) -> u32 {
        self.n_pages
    }

    pub fn n_layers(&self) -> u32 {
        self.layout.layer_ends.len() as u32
    }

    /// The size of a stored block.
    pub fn page_bytes(&self) -> u64 {
        self.layout.page_bytes()
    }

    pub(super) fn check_local(&self) -> Result<()> {
        ensure!(
            !self.layout.regions[0].is_remote(),
            Invalid,
            "the pool is remote, so only NIXL can move its pages"
        );
        Ok(())
    }

    /// Says whether a view or a transfer holds a page. No hold begins or ends until it is dropped.
    pub(crate) fn held(&self) -> impl Fn(u32) -> bool {
        let holders = self.holders.lock();
        move |page| holders.contains_key(&page)
    }

    /// Holds all of the pages or none, beside other readers. A page that has a writer is busy.
    pub fn read(self: &Arc<Self>, pages: &[u32]) -> Result<Pages<ReadOnly>> {
        self.hold(pages, false)
    }

    /// Holds all of the pages or none, alone. A page that anyone holds is busy.
    pub fn write(self: &Arc<Self>, pages: &[u32]) -> Result<Pages<Writable>> {
        self.hold(pages, true)
    }

    fn hold<Access>(self: &Arc<Self>, pages: &[u32], writes: bool) -> Result<Pages<Access>> {
        let (count, most) = (pages.len(), Self::MAX_HELD_PAGES);
        ensure!(count <= most, Limit, "there are {count} pages; the limit is {most}");
        if let Some(page) = pages.iter().find(|&&page| page >= self.n_pages) {
            return Err(error!(Invalid, "page {page} is outside a pool of {} pages", self.n_pages));
        }
        // If this is dropped early, it lets go of what it has, after the lock is released.
        let mut held = Pages { pool: self.clone(), numbers: Vec::with_capacity(count), access: PhantomData };
        let mut holders = self.holders.lock();
        for &page in pages {
            let others = holders.get(&page).copied().unwrap_or(0);
            if others == WRITER || (writes && others > 0) {
                ensure!(!held.numbers.contains(&page), Invalid, "page {page} is listed twice for writing");
                let use_of_it = if others == WRITER { "written" } else { "read" };
                return Err(error!(
                    Busy,
                    "page {page} is busy: a view or a transfer holds it to be {use_of_it}"
                ));
            }
            holders.insert(page, if writes { WRITER } else { others + 1 });
            held.numbers.push(page);
        }
        drop(holders);
        Ok(held)
    }
}

pub enum ReadOnly {}
pub enum Writable {}

/// Pages that are held until this is dropped. Views and transfers borrow it.
pub struct Pages<Access> {
    pub(super) pool: Arc<Pool>,
    pub(super) numbers: Vec<u32>,
    access: PhantomData<Access>,
}

impl<Access> Pages<Access> {
    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub fn numbers(&self) -> &[u32] {
        &self.numbers
    }

    pub fn bytes(&self) -> u64 {
        self.numbers.len() as u64 * self.pool.page_bytes()
    }
}

impl<Access> Drop for Pages<Access> {
    fn drop(&mut self) {
        let mut holders = self.pool.holders.lock();
        for page in &self.numbers {
            match holders.get_mut(page) {
                Some(count) if *count > 1 && *count != WRITER => *count -= 1,
                _ => drop(holders.remove(page)),
            }
        }
    }
}
