//! Saves a pool's pages as blocks, and loads a lease's blocks into pages.

use std::sync::Arc;

use super::{
    Address, Cache, Contents, Lease, PartId, Published, Sequence, progress::Progress, put, resident::Hold,
};
use crate::{
    Result,
    error::{ensure, error},
    memory::{EngineEvent, Mover, Pages, Prefix, Signals, Writable, await_event},
    op::{Control, Turn},
    store::{Label, Outcome, Pinned, Store},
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

impl Saved {
    fn failed(error: crate::Error) -> Self {
        Self { prefix: Prefix { blocks: 0, result: Err(error) }, written: 0 }
    }
}

/// Blocks to load, which stay pinned when their lease is released.
pub struct Load {
    blocks: Vec<Arc<Pinned>>,
    turn: Option<Arc<Turn<PartId>>>,
    /// The match's length and the first part's block, which say what damage would cost.
    place: (usize, usize),
    /// No page is written before this has happened.
    pub after: Option<EngineEvent>,
    /// With these, the load goes layer by layer.
    pub signals: Option<Signals>,
}

impl Load {
    /// One of the lease's parts for each page, from `first_part` on.
    pub(super) fn new(lease: &Lease, first_part: usize, pages: &Pages<Writable>) -> Result<Self> {
        let block = |index: usize| {
            let part = first_part.saturating_add(index);
            let pinned = lease.pinned(part)?;
            let is_alike = lease.place_of(part)?.0 == lease.place_of(first_part)?.0;
            ensure!(is_alike, Invalid, "part {part} is of another space than part {first_part}");
            let (stored, page) = (pinned.source().len(), pages.pool().page_bytes());
            ensure!(
                stored == page,
                Mismatch,
                "part {part} has {stored} bytes, and a page of the pool {page}"
            );
            Ok(pinned.clone())
        };
        let blocks = (0..pages.numbers().len()).map(block).collect::<Result<_>>()?;
        let place = (lease.n_tokens, lease.place_of(first_part).map_or(0, |(_, block)| block));
        Ok(Self { blocks, turn: None, place, after: None, signals: None })
    }
}

/// Stores the pages' blocks that are missing, in order.
pub(super) fn save_blocks<Access>(
    store: &Store,
    labels: &[Label],
    pages: &Pages<Access>,
    after: Option<EngineEvent>,
    control: &Control,
) -> Saved {
    let mut items: Vec<_> = labels.iter().map(Label::item).collect();
    store.skip_stored(&mut items, control);
    let missing: Vec<_> = (0..items.len()).filter(|&index| items[index].outcome != Outcome::Done).collect();
    let (mut published, mut written) = (0, Vec::new());
    let result = await_event(after.filter(|_| !missing.is_empty()), control).and_then(|()| {
        pages.lend(&missing, control, |indices, batch| {
            for (&index, bytes) in indices.iter().zip(batch) {
                match put(store, &labels[index], Contents::Bytes(bytes), control)? {
                    Published::Stored => written.push(index),
                    Published::Duplicate => {}
                    _ => return Ok(false),
                }
                published += 1;
            }
            Ok(true)
        })
    });
    let end = missing.get(published).copied().unwrap_or(labels.len());
    // Making room for a block may have evicted a later one that was there at the start.
    let first_put = missing.first().copied().unwrap_or(end);
    let skipped: Vec<_> = (first_put..end).filter(|&index| items[index].outcome == Outcome::Done).collect();
    let mut again: Vec<_> = skipped.iter().map(|&index| labels[index].item()).collect();
    let _ = store.locate(&mut again, false, control);
    let lost = skipped.into_iter().zip(again).find(|(_, item)| item.outcome != Outcome::Done);
    let blocks = lost.map_or(end, |(index, _)| index);
    Saved { prefix: Prefix { blocks, result }, written: written.partition_point(|&index| index < blocks) }
}

impl Cache {
    /// Gives a stand-in, which keeps the keys and those blocks' provenance as they are now, and the resident
    /// pages from being evicted.
    pub(crate) fn prepare_save(&self, sequence: &Sequence, save: &Save, n_pages: usize) -> Result<Sequence> {
        self.check_address(save.address)?;
        let (space, blocks) =
            (save.address.space, self.check_blocks(sequence, save.address.space, save.first_block, n_pages)?);
        self.store()?;
        let mut progress = sequence.progress.lock();
        progress.check_publish(&self.model, space as usize, &blocks)?;
        progress.note_publish(&self.model, space as usize, blocks.clone());
        let mut excerpt = Progress::new(&self.model);
        excerpt.hold = progress.hold.as_ref().map(Hold::share).transpose()?;
        excerpt.tag = progress.tag.fork();
        excerpt.provenance =
            progress.provenance.excerpt(blocks.start * self.block_tokens()..blocks.end * self.block_tokens());
        Ok(Sequence { content: sequence.content.clone(), progress: Arc::new(excerpt.into()) })
    }

    /// Stores the pages' blocks that are missing, heads first.
    pub fn save<Access>(
        &self,
        sequence: &Sequence,
        save: Save,
        pages: &Pages<Access>,
        control: &Control,
    ) -> Saved {
        match self.prepare_save(sequence, &save, pages.numbers().len()) {
            Ok(stand_in) => self.save_prepared(&stand_in, save, pages, control),
            Err(error) => Saved::failed(error),
        }
    }

    /// The rest of a save, for the stand-in that `prepare_save` gave.
    pub(crate) fn save_prepared<Access>(
        &self,
        stand_in: &Sequence,
        Save { first_block, address, priority, after }: Save,
        pages: &Pages<Access>,
        control: &Control,
    ) -> Saved {
        let blocks = first_block..first_block + pages.numbers().len();
        self.model.observer.saving(&stand_in.content, (address.space, blocks.clone()), priority);
        let labels =
            self.labels((&stand_in.content, &stand_in.progress.lock().provenance), blocks, address, priority);
        self.store().map_or_else(Saved::failed, |store| save_blocks(store, &labels, pages, after, control))
    }

    /// One of the lease's parts for each page, from `first_part` on. A resident cache lets one request load a
    /// missing prefix: until that has published it or has ended, the others' loads are busy.
    pub fn prepare_load(&self, lease: &Lease, first_part: usize, pages: &Pages<Writable>) -> Result<Load> {
        let mut load = Load::new(lease, first_part, pages)?;
        let Some(resident) = self.resident.as_ref().filter(|_| !load.blocks.is_empty()) else {
            return Ok(load);
        };
        self.check_loadable(pages)?;
        let (space, block) = lease.place_of(first_part)?;
        if first_part == 0
            && let Ok(part) = lease.resident()
        {
            let mut loading = lease.loading.lock();
            if loading.is_none() {
                let busy = || {
                    error!(
                        Busy,
                        "another request is loading block {block}; acquire again once it has published"
                    )
                };
                let turn = self.loads.try_take((lease.content.chain.key(block), space)).ok_or_else(busy)?;
                let is_resident = self.model.spine == Some(space as usize)
                    && resident.has_block(&lease.content, &lease.provenance, &part.hold, block)?;
                ensure!(
                    !is_resident,
                    Stale,
                    "block {block} has become resident since the acquire; acquire again"
                );
                *loading = Some(Arc::new(turn));
            }
            load.turn.clone_from(&loading);
        }
        Ok(load)
    }

    /// Reads and verifies blocks into the pages that the load was made for. A damaged copy is dropped
    /// for the next tier's; with none, the prefix ends there, with no error.
    pub fn load(&self, load: Load, pages: &mut Pages<Writable>, control: &Control) -> Prefix {
        self.load_from(0, load, pages, control)
    }

    /// As `load`, but the first `skipped` pages are left alone and are not counted.
    pub(super) fn load_from(
        &self,
        skipped: usize,
        load: Load,
        pages: &mut Pages<Writable>,
        control: &Control,
    ) -> Prefix {
        let (mut blocks, signals) = (load.blocks[skipped..].to_vec(), load.signals.as_ref());
        let store = match await_event(load.after, control).and_then(|()| self.store()) {
            Ok(store) => store,
            Err(error) => return Prefix { blocks: 0, result: Err(error) },
        };
        let (mut good, mut copies_tried) = (0, 1);
        loop {
            let rest = &blocks[good..];
            let sources: Vec<_> = rest.iter().map(|block| block.source()).collect();
            let mover = Mover { copier: store.copier(), control, signals };
            let prefix = pages.fill(skipped + good, &sources, mover, |block, sum| rest[block].judge(sum));
            good += prefix.blocks;
            copies_tried = if prefix.blocks == 0 { copies_tried + 1 } else { 2 };
            // After a signal the engine has computed on the damaged bytes, so the prefix must end there.
            let may_retry = prefix.result.is_ok() && signals.is_none() && copies_tried <= store.tiers();
            let other = blocks.get(good).filter(|_| may_retry).and_then(|damaged| damaged.next_copy(control));
            match other.filter(|other| other.source().len() == pages.pool().page_bytes()) {
                Some(other) => blocks[good] = Arc::new(other),
                None => {
                    if prefix.result.is_ok() && good < blocks.len() {
                        self.model.lost_to_damage(load.place.0, load.place.1 + skipped + good);
                    }
                    return Prefix { blocks: good, ..prefix };
                }
            }
        }
    }
}
