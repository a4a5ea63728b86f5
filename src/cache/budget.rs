//! What a cache's leases may pin together. The resident tree counts its own pages, and this the stored parts.

use std::{
    collections::hash_map::Entry,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{Result, error::ensure, key::Key};

/// A block's key and a space.
pub type PartId = (Key, u32);

pub struct Budget {
    limit: u64,
    /// A default limit must not refuse a long prompt that has the cache to itself.
    spares_a_lone_lease: bool,
    /// For each part, how many leases have it, and its bytes.
    parts: Mutex<FxHashMap<PartId, (u32, u64)>>,
    stored_bytes: AtomicU64,
}

/// One lease's stored parts, which count until it is dropped.
pub struct Charge {
    budget: Arc<Budget>,
    ids: Vec<PartId>,
}

impl Budget {
    pub fn new(limit: Option<u64>, room: u64) -> Arc<Self> {
        let (parts, stored_bytes) = Default::default();
        Arc::new(Self {
            limit: limit.unwrap_or(room / 2),
            spares_a_lone_lease: limit.is_none(),
            parts,
            stored_bytes,
        })
    }

    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes.load(SeqCst)
    }

    /// Of the `leased` bytes, `own` are those of the lease that wants `more`.
    pub fn check(&self, leased: u64, more: u64, own: u64) -> Result<()> {
        let limit = self.limit;
        ensure!(
            more == 0 || leased + more <= limit || (self.spares_a_lone_lease && leased <= own),
            Busy,
            "leases pin {leased} bytes, and {more} more would pass their budget of {limit}"
        );
        Ok(())
    }

    /// Counts parts, and gives the bytes of those that no other lease had. The caller then checks the sum, so
    /// that of two who charge at once, one at least sees the other.
    pub fn charge(self: &Arc<Self>, parts: impl Iterator<Item = (PartId, u64)>) -> (Charge, u64) {
        let (mut known, mut more) = (self.parts.lock(), 0);
        let count = |(id, bytes)| {
            let (leases, _) = known.entry(id).or_insert((0, bytes));
            more += if *leases == 0 { bytes } else { 0 };
            *leases += 1;
            id
        };
        let ids = parts.map(count).collect();
        self.stored_bytes.fetch_add(more, SeqCst);
        (Charge { budget: self.clone(), ids }, more)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let (mut known, mut fewer) = (self.budget.parts.lock(), 0);
        for &id in &self.ids {
            match known.entry(id) {
                Entry::Occupied(part) if part.get().0 == 1 => fewer += part.remove().1,
                part => drop(part.and_modify(|(leases, _)| *leases -= 1)),
            }
        }
        self.budget.stored_bytes.fetch_sub(fewer, SeqCst);
    }
}
