//! A pinned match. While the engine imports one part, a helper thread verifies the next.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{
    Result,
    error::error,
    op::Control,
    store::{Borrow, Pinned, Store},
};

/// On a disk each part that is read ahead takes a buffer, so this also bounds a lease's memory.
const READ_AHEAD: usize = 2;

/// A part's turn at being read ahead.
enum Ahead {
    Unasked,
    Asked,
    Ready(Borrow),
    /// The engine has asked for it, so there is nothing left to do.
    Over,
}

struct Part {
    pinned: Arc<Pinned>,
    ahead: Arc<Mutex<Ahead>>,
}

/// The parts of a match: its blocks in order, or its one checkpoint.
pub struct Lease {
    parts: Vec<Part>,
    store: Store,
}

impl Lease {
    pub(super) fn new(store: Store, pins: Vec<Arc<Pinned>>) -> Self {
        let part = |pinned| Part { pinned, ahead: Arc::new(Mutex::new(Ahead::Unasked)) };
        Self { parts: pins.into_iter().map(part).collect(), store }
    }

    pub fn parts(&self) -> usize {
        self.parts.len()
    }

    fn part(&self, index: usize) -> Result<&Part> {
        self.parts
            .get(index)
            .ok_or_else(|| error!(Invalid, "part is {index}, and the lease has {}", self.parts()))
    }

    pub(super) fn pinned(&self, index: usize) -> Result<&Arc<Pinned>> {
        self.part(index).map(|part| &part.pinned)
    }

    /// A part's verified bytes. `None` if it is damaged: the engine resumes before it.
    pub fn borrow(&self, index: usize, control: &Control) -> Result<Option<Borrow>> {
        let part = self.part(index)?;
        for next in self.parts[index + 1..].iter().take(READ_AHEAD) {
            self.read_ahead(next);
        }
        let ahead =
            std::mem::replace(&mut *control.retry(|wait| part.ahead.try_lock_for(wait))?, Ahead::Over);
        match ahead {
            Ahead::Ready(borrow) => Ok(Some(borrow)),
            _ => part.pinned.open(control),
        }
    }

    fn read_ahead(&self, part: &Part) {
        match part.ahead.try_lock().as_deref_mut() {
            Some(ahead @ Ahead::Unasked) => *ahead = Ahead::Asked,
            _ => return,
        }
        // The job holds no pin of its own, so releasing the lease never waits for the queue.
        let (pinned, ahead, control) =
            (Arc::downgrade(&part.pinned), part.ahead.clone(), self.store.control(None));
        self.store.copier().offer(move || {
            let mut ahead = ahead.lock();
            // A failure is left for the engine's own call to meet and report.
            if matches!(*ahead, Ahead::Asked)
                && let Some(Ok(Some(borrow))) = pinned.upgrade().map(|pinned| pinned.open(&control))
            {
                *ahead = Ahead::Ready(borrow);
            }
        });
    }

    /// The engine refused this part's bytes: removes them, so that the block can be published again.
    pub fn reject(&self, index: usize) -> Result<()> {
        self.part(index)?.pinned.reject(&self.store.control(None))
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        *self.ahead.lock() = Ahead::Over;
    }
}

/// Leases by number, for callers whose handles may be stale.
#[derive(Default)]
pub struct Leases(Mutex<FxHashMap<u64, Arc<Lease>>>);

fn stale(id: u64) -> crate::Error {
    error!(Stale, "lease {id} was released already, or is not this cache's")
}

impl Leases {
    pub fn insert(&self, lease: Lease) -> u64 {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        self.0.lock().insert(id, Arc::new(lease));
        id
    }

    pub fn get(&self, id: u64) -> Result<Arc<Lease>> {
        self.0.lock().get(&id).cloned().ok_or_else(|| stale(id))
    }

    pub fn remove(&self, id: u64) -> Result<()> {
        let lease = self.0.lock().remove(&id);
        lease.map(drop).ok_or_else(|| stale(id))
    }
}
