//! Memory that the caller has registered.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use crate::{
    Error, Result,
    error::{ensure, error},
};

/// A region counts as in use while a reference to it is held.
#[derive(Debug)]
pub struct Region {
    addresses: Range<usize>,
}

impl Region {
    /// The address of `size` bytes at `offset`.
    pub fn locate(&self, offset: u64, size: u64) -> Result<usize> {
        let len = self.addresses.len() as u64;
        let inside = offset.checked_add(size).is_some_and(|end| end <= len);
        ensure!(inside, Invalid, "{size} bytes at offset {offset} lie outside a region of {len} bytes");
        Ok(self.addresses.start + offset as usize)
    }
}

#[derive(Default)]
pub struct Regions(RwLock<FxHashMap<u64, Arc<Region>>>);

fn unknown(id: u64) -> Error {
    error!(Stale, "region {id} is not registered with this store")
}

impl Regions {
    /// Ids are never reused, so a stale one cannot name another region.
    pub fn register(&self, addresses: Range<usize>) -> Result<u64> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        ensure!(!addresses.is_empty(), Invalid, "a region's size is 0");
        let id = NEXT_ID.fetch_add(1, Relaxed);
        self.0.write().insert(id, Arc::new(Region { addresses }));
        Ok(id)
    }

    pub fn unregister(&self, id: u64) -> Result<()> {
        let mut regions = self.0.write();
        let region = regions.get_mut(&id).ok_or_else(|| unknown(id))?;
        ensure!(
            Arc::get_mut(region).is_some(),
            Busy,
            "region {id} is in use by an operation that has not retired"
        );
        regions.remove(&id);
        Ok(())
    }

    pub fn get(&self, id: u64) -> Result<Arc<Region>> {
        self.0.read().get(&id).cloned().ok_or_else(|| unknown(id))
    }
}
