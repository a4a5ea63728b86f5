//! A pinned match. While the engine imports one part, a helper thread verifies the next.

use std::{
    borrow::Cow,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

use super::{
    Cache, Match, Sequence, Stop,
    budget::{Charge, PartId},
    resident::{Adopted, Hold},
    sequence::Content,
    survey::StoredPart,
    tag::Tag,
};
use crate::{
    Result,
    error::{ensure, error},
    key::Provenance,
    op::{Control, Turn},
    store::{Borrow, Pinned},
    sys::sync::Mutex,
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
    space: u32,
    block: usize,
    pinned: Arc<Pinned>,
    ahead: Arc<Mutex<Ahead>>,
}

/// The resident blocks that a match begins with. There may be none.
pub(super) struct ResidentPart {
    pub hold: Hold,
    /// The same blocks, and those that a fetch has added.
    pub fetched: Mutex<Option<Hold>>,
    /// A bit for each space that a fetch was asked for, until all its parts are resident.
    pub unfetched: AtomicU32,
}

/// A match's resident pages, and its parts in the store, by space and then by block.
pub struct Lease {
    pub(super) tag: Tag,
    pub(super) content: Arc<Content>,
    pub(super) n_tokens: usize,
    /// What a sequence gets that goes on from here.
    pub(super) provenance: Provenance,
    resident: Option<ResidentPart>,
    parts: Vec<Part>,
    pub(super) charge: Option<Charge>,
    /// Keeps other requests from loading the same parts, until they are published.
    pub(super) loading: Mutex<Option<Arc<Turn<PartId>>>>,
    adopted: Mutex<Option<Adopted>>,
}

/// A lease's parts in one space.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parts {
    pub parts: Range<usize>,
    /// The first part's. The others follow it.
    pub first_block: usize,
}

impl Cache {
    /// Leases all the state that a sequence has, to a length that need not end a block. The lease keeps
    /// `pages`, each with its space: they are the engine's again when it is consumed, and are handed back by
    /// evictions if it ends otherwise.
    pub fn adopt(&self, sequence: &Sequence, pages: &[(u32, u32)]) -> Result<(Match, Lease)> {
        self.check_sequence(sequence)?;
        let (mut lease, progress) = (Lease::new(sequence), sequence.progress.lock());
        let n_tokens = progress.whole_length(&self.model)?;
        let hold = progress.hold.as_ref().map(Hold::share).transpose()?;
        lease.tag = progress.tag.fork();
        let mut provenance = progress.provenance.clone();
        provenance.seed(n_tokens);
        lease.fill(n_tokens, provenance, hold, Vec::new());
        if !pages.is_empty() {
            *lease.adopted.get_mut() = Some(self.resident()?.adopt(pages)?);
        }
        let resident_tokens =
            lease.resident.as_ref().map_or(0, |part| part.hold.blocks * self.block_tokens());
        Ok((Match { resident_tokens, ..Match::of(n_tokens, Stop::Complete) }, lease))
    }
}

impl Lease {
    #[inline(always)]
    pub(super) fn new(sequence: &Sequence) -> Self {
        let (n_tokens, provenance, resident, parts, charge, loading, adopted) = Default::default();
        Self {
            tag: Tag::default(),
            content: sequence.content.clone(),
            n_tokens,
            provenance,
            resident,
            parts,
            charge,
            loading,
            adopted,
        }
    }

    #[inline(always)]
    pub(super) fn fill(
        &mut self,
        n_tokens: usize,
        provenance: Provenance,
        hold: Option<Hold>,
        parts: Vec<StoredPart>,
    ) {
        let part = |StoredPart { space, block, pinned, .. }| Part {
            space,
            block,
            pinned,
            ahead: Arc::new(Mutex::new(Ahead::Unasked)),
        };
        (self.n_tokens, self.provenance) = (n_tokens, provenance);
        self.resident =
            hold.map(|hold| ResidentPart { hold, fetched: Mutex::default(), unfetched: 0.into() });
        self.parts = parts.into_iter().map(part).collect();
    }

    pub(super) fn resident(&self) -> Result<&ResidentPart> {
        self.resident.as_ref().ok_or_else(|| error!(Invalid, "the cache was opened without resident pages"))
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty() && self.n_tokens == 0
    }

    /// Whether a load is reading one of its parts.
    pub(super) fn is_being_loaded(&self) -> bool {
        self.parts.iter().any(|part| Arc::strong_count(&part.pinned) > 1)
    }

    /// The sequence takes on the lease's state, and holds its resident pages, fetched ones included.
    pub fn lend_to(&self, sequence: &Sequence) -> Result<()> {
        let (own, other, mut length) = (&self.content, &sequence.content, self.n_tokens);
        let is_alike =
            || length <= sequence.n_tokens() && own.chain.digest_at(length) == other.chain.digest_at(length);
        ensure!(
            Arc::ptr_eq(own, other) || is_alike(),
            Invalid,
            "the lease holds blocks that are not the sequence's"
        );
        let mut progress = sequence.progress.lock();
        progress.check_idle()?;
        let mut provenance = Cow::Borrowed(&self.provenance);
        if let Some(part) = &self.resident {
            let fetched =
                part.fetched.try_lock().ok_or_else(|| error!(Busy, "the lease is being fetched"))?;
            let hold = fetched.as_ref().unwrap_or(&part.hold);
            if part.unfetched.load(SeqCst) != 0 {
                ensure!(!own.model.is_hybrid(), Stale, "a fetch fell short, so the lease resumes nothing");
                length = hold.blocks * own.model.block_tokens;
                provenance.to_mut().seed(length);
            }
            // With no blocks to hold, the tenant's root tells of a purge before loaded parts are published.
            if hold.blocks == 0 && !self.parts.is_empty() && progress.hold.is_none() {
                progress.hold = Some(hold.share()?);
            }
            hold.lend_to(&mut progress.hold)?;
            self.tag.lend_to(&mut progress.tag);
        }
        progress.seed(&own.model, length, &provenance);
        if !self.parts.is_empty() {
            progress.loading = self.loading.lock().take();
        }
        self.give_back_adopted();
        Ok(())
    }

    pub(super) fn give_back_adopted(&self) {
        self.adopted.lock().take().into_iter().for_each(Adopted::give_back);
    }

    pub fn parts(&self) -> usize {
        self.parts.len()
    }

    pub fn parts_of(&self, space: u32) -> Result<Parts> {
        self.content.model.space(space)?;
        let [start, end] =
            [space, space + 1].map(|space| self.parts.partition_point(|part| part.space < space));
        Ok(Parts {
            parts: start..end,
            first_block: self.parts[start..end].first().map_or(0, |part| part.block),
        })
    }

    /// The space and the block of a part.
    pub(super) fn place_of(&self, index: usize) -> Result<(u32, usize)> {
        self.part(index).map(|part| (part.space, part.block))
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
        let borrow = match ahead {
            Ahead::Ready(borrow) => Some(borrow),
            _ => part.pinned.open(control)?,
        };
        if borrow.is_none() {
            self.content.model.lost_to_damage(self.n_tokens, part.block);
        }
        Ok(borrow)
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
