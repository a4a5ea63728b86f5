//! A pinned match. While the engine imports one part, a helper thread verifies the next.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Sequence, resident::Hold, sequence::Content};
use crate::{
    Result,
    error::error,
    op::Control,
    store::{Borrow, Pinned},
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

/// The resident blocks that a match begins with. There may be none.
pub(super) struct ResidentPart {
    pub content: Arc<Content>,
    pub hold: Hold,
    /// The same blocks, and those that a fetch has added.
    pub fetched: Mutex<Option<Hold>>,
}

/// A match's resident blocks, and its parts in the store: the blocks after those, or its one checkpoint.
pub struct Lease {
    resident: Option<ResidentPart>,
    parts: Vec<Part>,
}

impl Lease {
    pub(super) fn new(sequence: &Sequence, hold: Option<Hold>, pins: Vec<Arc<Pinned>>) -> Self {
        let part = |pinned| Part { pinned, ahead: Arc::new(Mutex::new(Ahead::Unasked)) };
        let resident =
            |hold| ResidentPart { content: sequence.content.clone(), hold, fetched: Mutex::default() };
        Self { resident: hold.map(resident), parts: pins.into_iter().map(part).collect() }
    }

    pub(super) fn resident(&self) -> Result<&ResidentPart> {
        self.resident.as_ref().ok_or_else(|| error!(Invalid, "the cache was opened without resident pages"))
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty() && self.resident.as_ref().is_none_or(|part| part.hold.blocks == 0)
    }

    /// Whether a load is reading one of its parts.
    pub(super) fn is_being_loaded(&self) -> bool {
        self.parts.iter().any(|part| Arc::strong_count(&part.pinned) > 1)
    }

    /// The sequence holds the lease's resident pages from now on, fetched ones included.
    pub fn lend_to(&self, sequence: &Sequence) -> Result<()> {
        let Some(part) = &self.resident else { return Ok(()) };
        let fetched = part.fetched.try_lock().ok_or_else(|| error!(Busy, "the lease is being fetched"))?;
        let (hold, held) = (fetched.as_ref().unwrap_or(&part.hold), &mut sequence.progress.lock().hold);
        // With no blocks to hold, the tenant's root tells of a purge before loaded parts are published.
        let has_only_parts = hold.blocks == 0 && !self.parts.is_empty();
        if has_only_parts && held.is_none() && part.content.tenant == sequence.tenant() {
            *held = Some(hold.share()?);
        }
        hold.lend_to(&sequence.content.chain, held)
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
        let (store, pinned) = (part.pinned.store(), Arc::downgrade(&part.pinned));
        let (ahead, control) = (part.ahead.clone(), store.control(None));
        store.copier().offer(move || {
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
        let pinned = self.pinned(index)?;
        pinned.reject(&pinned.store().control(None))
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        *self.ahead.lock() = Ahead::Over;
    }
}
