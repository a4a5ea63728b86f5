//! Saves a pool's pages as blocks, and loads a lease's blocks into pages.

use std::sync::Arc;

use super::{Address, Cache, Contents, Lease, Publish, Published, Sequence};
use crate::{
    Result,
    error::ensure,
    memory::{EngineEvent, Mover, Pages, Prefix, Signals, Writable, await_event},
    op::Control,
    store::{Label, Outcome, Pinned},
};

/// Which blocks some pages hold.
#[derive(Clone, Copy, Debug, Default)]
pub struct Save {
    /// The first page's block. The others follow it.
    pub first_block: usize,
    pub address: Address,
    pub priority: i8,
    /// No page is read before this has happened.
    pub after: Option<EngineEvent>,
}

#[must_use]
#[derive(Debug)]
pub struct Saved {
    /// The leading blocks that the store has now. With no error, it had no room for the next.
    pub prefix: Prefix,
    /// How many of those this save wrote.
    pub written: usize,
}

/// Blocks to load, which stay pinned when their lease is released.
pub struct Load {
    blocks: Vec<Arc<Pinned>>,
    /// No page is written before this has happened.
    pub after: Option<EngineEvent>,
    /// With these, the load goes layer by layer.
    pub signals: Option<Signals>,
}

impl Load {
    /// One of the lease's parts for each page, from `first_part` on.
    pub fn new(lease: &Lease, first_part: usize, pages: &Pages<Writable>) -> Result<Self> {
        let block = |index: usize| {
            let part = first_part.saturating_add(index);
            let pinned = lease.pinned(part)?;
            let (stored, page) = (pinned.source().len(), pages.pool().page_bytes());
            ensure!(
                stored == page,
                Mismatch,
                "part {part} has {stored} bytes, and a page of the pool {page}"
            );
            Ok(pinned.clone())
        };
        let blocks = (0..pages.numbers().len()).map(block).collect::<Result<_>>()?;
        Ok(Self { blocks, after: None, signals: None })
    }
}

impl Cache {
    pub(crate) fn check_save(&self, sequence: &Sequence, save: &Save, n_pages: usize) -> Result<()> {
        self.check_sequence(sequence)?;
        self.check_address(save.address)?;
        n_pages
            .checked_sub(1)
            .map_or(Ok(()), |last| sequence.key(save.first_block.saturating_add(last)).map(drop))
    }

    /// Stores the pages' blocks that are missing, heads first.
    pub fn save<Access>(
        &self,
        sequence: &Sequence,
        save: Save,
        pages: &Pages<Access>,
        control: &Control,
    ) -> Saved {
        let (count, mut blocks, mut written) = (pages.numbers().len(), 0, 0);
        let mut run = || {
            self.check_save(sequence, &save, count)?;
            let missing = self.missing(sequence, &save, count, control);
            // The prefix always ends at the first block that is still missing.
            let prefix = |written: usize| missing.get(written).copied().unwrap_or(count);
            blocks = prefix(0);
            await_event(save.after.filter(|_| !missing.is_empty()), control)?;
            let mut published = 0;
            pages.lend(&missing, control, |indices, batch| {
                for (index, bytes) in indices.iter().zip(batch) {
                    let Save { first_block, address, priority, .. } = save;
                    let request = Publish {
                        block: first_block + index,
                        address,
                        priority,
                        contents: Contents::Bytes(bytes),
                    };
                    match self.publish(sequence, request, control)? {
                        Published::Stored => written += 1,
                        Published::Duplicate => {}
                        _ => return Ok(false),
                    }
                    published += 1;
                    blocks = prefix(published);
                }
                Ok(true)
            })
        };
        let result = run();
        Saved { prefix: Prefix { blocks, result }, written }
    }

    /// The indices of the pages whose blocks the store lacks.
    fn missing(&self, sequence: &Sequence, save: &Save, count: usize, control: &Control) -> Vec<usize> {
        let label = |index| Label {
            priority: save.priority,
            ..self.label(sequence, save.first_block + index, save.address)
        };
        let labels: Vec<_> = (0..count).map(label).collect();
        let mut items: Vec<_> = labels.iter().map(Label::item).collect();
        self.store.skip_stored(&mut items, control);
        (0..count).filter(|&index| items[index].outcome != Outcome::Done).collect()
    }

    /// Reads and verifies blocks into the pages that the load was made for. A damaged block ends the
    /// prefix with no error, and is dropped from the store.
    pub fn load(&self, load: Load, pages: &mut Pages<Writable>, control: &Control) -> Prefix {
        let Load { blocks, after, signals } = load;
        if let Err(error) = await_event(after, control) {
            return Prefix { blocks: 0, result: Err(error) };
        }
        let sources: Vec<_> = blocks.iter().map(|block| block.source()).collect();
        let mover = Mover { copier: self.store.copier(), control, signals: signals.as_ref() };
        pages.fill(0, &sources, mover, |block, checksum| blocks[block].judge(checksum))
    }
}
