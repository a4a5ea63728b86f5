//! Moves whole blocks out of and into held pages, wherever those lie.

use std::ops::Range;

use super::{
    Copier, Pages, Segments, Signals, Source, Writable,
    copy::STRIPE_BYTES,
    gather::Direction,
    stage::{Part, SLOTS, Turn},
};
use crate::{Result, error::ensure, op::Control, sys::sync::Mutex};

/// A load stops within this many bytes of a bad block.
const ROUND_BYTES: u64 = 32 << 20;

/// How far a transfer came, and why no further if that was a fault.
#[must_use]
#[derive(Debug)]
pub struct Prefix {
    pub blocks: usize,
    pub result: Result<()>,
}

/// What a transfer runs with.
#[derive(Clone, Copy)]
pub(crate) struct Mover<'a> {
    pub copier: &'a Copier,
    pub control: &'a Control,
    /// With these, a load goes layer by layer, and otherwise block by block.
    pub signals: Option<&'a Signals>,
}

impl<Access> Pages<Access> {
    /// Lends the blocks of the pages at `indices`, in order and a batch at a time, until `take` says false.
    pub(crate) fn lend(
        &self,
        indices: &[usize],
        control: &Control,
        mut take: impl FnMut(&[usize], Vec<Segments<'_>>) -> Result<bool>,
    ) -> Result<()> {
        self.pool.check_local()?;
        let (layout, size) = (&self.pool.layout, self.pool.page_bytes());
        let Some(staging) = self.pool.staging.as_ref().filter(|_| !indices.is_empty()) else {
            // SAFETY: a local pool with no staging is host memory, and its pages are held.
            let block = |&index: &usize| unsafe { Segments::of_page(layout, self.numbers[index], false) };
            return take(indices, indices.iter().map(block).collect()).map(drop);
        };
        let mut turn = staging.turn(layout, Direction::Gather, size, control)?;
        let batches: Vec<_> = indices.chunks(turn.cells()).collect();
        let start = |turn: &mut Turn<'_>, number: usize| {
            control.check()?;
            let batch = batches.get(number).copied().unwrap_or_default();
            let parts = batch.iter().map(|&index| Part { page: self.numbers[index], range: 0..size });
            // SAFETY: the pages are held for longer than the turn, and the lane gathers.
            unsafe { turn.start(number % SLOTS, parts) }
        };
        start(&mut turn, 0)?;
        for (number, batch) in batches.iter().enumerate() {
            let next = if number + 1 < batches.len() { start(&mut turn, number + 1) } else { Ok(()) };
            let cells = turn.open(number % SLOTS)?.take(batch.len());
            if !take(batch, cells.map(|cell| Segments::from(&cell[..size as usize])).collect())? {
                break;
            }
            next?;
        }
        Ok(())
    }
}

impl Pages<Writable> {
    /// Copies each of `from`'s pages to the page at the same index here, whatever the two layouts are.
    pub fn copy_from<Access>(
        &mut self,
        from: &Pages<Access>,
        copier: &Copier,
        control: &Control,
    ) -> Result<()> {
        self.check_copy(from)?;
        let indices: Vec<_> = (0..from.numbers.len()).collect();
        from.lend(&indices, control, |batch, blocks| {
            let sources: Vec<_> = blocks.into_iter().map(Source::Memory).collect();
            let (first, mover) =
                (batch.first().copied().unwrap_or(0), Mover { copier, control, signals: None });
            self.fill(first, &sources, mover, |_, checksum| checksum.map(|_| true)).result.map(|()| true)
        })
    }

    pub(crate) fn check_copy<Access>(&self, from: &Pages<Access>) -> Result<()> {
        let (sources, targets) = (from.numbers.len(), self.numbers.len());
        ensure!(sources == targets, Invalid, "there are {sources} pages to copy, and {targets} to copy to");
        let (source, target) = (from.pool.page_bytes(), self.pool.page_bytes());
        ensure!(
            source == target,
            Mismatch,
            "a source page has {source} bytes, and a destination page {target}"
        );
        Ok(())
    }

    /// Reads blocks of a page's size into the pages from index `first` on. `judge` gets each block's
    /// checksum in order, and says whether the block is good. Later pages hold unspecified bytes.
    pub(crate) fn fill(
        &mut self,
        first: usize,
        sources: &[Source<'_>],
        mover: Mover<'_>,
        judge: impl FnMut(usize, Result<u64>) -> Result<bool>,
    ) -> Prefix {
        let size = self.pool.page_bytes();
        assert!(
            first + sources.len() <= self.numbers.len() && sources.iter().all(|source| source.len() == size)
        );
        let checksums = sources.iter().map(|_| Mutex::new(Ok(0))).collect();
        let mut fill = Fill { pages: self, first, sources, mover, checksums, turn: None, slot: 0 };
        let prefix = fill.run(judge);
        // What a device was given counts only once it has arrived.
        let drained = fill.turn.as_mut().map_or(Ok(()), Turn::drain);
        prefix
            .and_then(|prefix| drained.map(|()| prefix))
            .unwrap_or_else(|error| Prefix { blocks: 0, result: Err(error) })
    }
}

/// One call of `fill`, which has the pages to itself.
struct Fill<'a> {
    pages: &'a Pages<Writable>,
    first: usize,
    sources: &'a [Source<'a>],
    mover: Mover<'a>,
    /// For each block, the sum of its stripes so far or its first failure.
    checksums: Vec<Mutex<Result<u64>>>,
    turn: Option<Turn<'a>>,
    slot: usize,
}

impl Fill<'_> {
    /// An error means that no page can be trusted.
    fn run(&mut self, mut judge: impl FnMut(usize, Result<u64>) -> Result<bool>) -> Result<Prefix> {
        let (pool, count) = (&*self.pages.pool, self.sources.len());
        let (size, layout) = (pool.page_bytes(), &pool.layout);
        pool.check_local()?;
        if let Some(staging) = &pool.staging {
            let turn =
                staging.turn(layout, Direction::Scatter, size.min(STRIPE_BYTES), self.mover.control)?;
            self.turn = Some(turn);
        }
        let per_round =
            if self.mover.signals.is_some() { count } else { (ROUND_BYTES / size) as usize }.max(1);
        for start in (0..count).step_by(per_round) {
            let blocks = start..count.min(start + per_round);
            match self.mover.signals {
                Some(signals) => self.move_layers(signals)?,
                None => self.move_stripes(blocks.clone(), 0..size.div_ceil(STRIPE_BYTES))?,
            }
            for block in blocks {
                let verdict = judge(block, self.checksums[block].get_mut().clone());
                if !matches!(verdict, Ok(true)) {
                    return Ok(Prefix { blocks: block, result: verdict.map(drop) });
                }
            }
        }
        Ok(Prefix { blocks: count, result: Ok(()) })
    }

    /// A stripe is the least that can be checked, so layers that share one are signalled together.
    fn move_layers(&mut self, signals: &Signals) -> Result<()> {
        let ends = &self.pages.pool.layout.layer_ends;
        let (mut layers, mut stripes) = (0, 0);
        while let Some(end) = ends.get(layers).map(|end| end.div_ceil(STRIPE_BYTES)) {
            let readable =
                self.checksums.iter_mut().map(Mutex::get_mut).take_while(|sum| sum.is_ok()).count();
            self.move_stripes(0..readable, stripes..end)?;
            (layers, stripes) = (ends.partition_point(|&layer_end| layer_end <= end * STRIPE_BYTES), end);
            signals.raise(layers as u32, self.turn.as_ref().map_or(Ok(Vec::new()), Turn::mark)?);
        }
        Ok(())
    }

    fn move_stripes(&mut self, blocks: Range<usize>, stripes: Range<u64>) -> Result<()> {
        let Self { pages, first, sources, mover, ref checksums, ref mut turn, ref mut slot } = *self;
        let (layout, size) = (&pages.pool.layout, pages.pool.page_bytes());
        let per_block = stripes.end - stripes.start;
        let task =
            |index: u64| (blocks.start + (index / per_block) as usize, stripes.start + index % per_block);
        let (tasks, task_bytes) = (blocks.len() as u64 * per_block, size.min(STRIPE_BYTES));
        // One block's failure must not stop those before it, so it is kept for the judge.
        let read = |(block, stripe): (usize, u64), to: &Segments<'_>, origin| {
            // SAFETY: each stripe of each page, and each cell, belongs to one task.
            let hash = unsafe { sources[block].read_stripe(stripe, to, origin, mover.control) };
            let mut checksum = checksums[block].lock();
            if let Ok(sum) = *checksum {
                *checksum = hash.map(|hash| sum.wrapping_add(hash));
            }
        };
        let Some(turn) = turn else {
            return mover.copier.for_each(tasks, task_bytes, |index| {
                // SAFETY: a local pool with no staging is host memory, and the page is held for writing.
                let page = unsafe { Segments::of_page(layout, pages.numbers[first + task(index).0], true) };
                read(task(index), &page, 0);
            });
        };
        for start in (0..tasks).step_by(turn.cells()) {
            let batch = start..tasks.min(start + turn.cells() as u64);
            let cells: Vec<_> =
                turn.open(*slot)?.zip(batch.clone()).map(|(cell, _)| Segments::from(cell)).collect();
            mover.copier.for_each(batch.end - start, task_bytes, |index| {
                let (block, stripe) = task(start + index);
                read((block, stripe), &cells[index as usize], stripe * STRIPE_BYTES);
            })?;
            drop(cells);
            // A cell that was not filled holds an earlier transfer's bytes, which must not reach a page.
            let is_read = |&index: &u64| checksums[task(index).0].lock().is_ok();
            let filled = batch.clone().take_while(is_read).count() as u64;
            let parts = (start..start + filled).map(task).map(|(block, stripe)| Part {
                page: pages.numbers[first + block],
                range: stripe * STRIPE_BYTES..size.min((stripe + 1) * STRIPE_BYTES),
            });
            // SAFETY: the pages are held for writing for longer than the turn.
            unsafe { turn.start(*slot, parts) }?;
            *slot = (*slot + 1) % SLOTS;
            if filled < batch.end - start {
                break;
            }
        }
        Ok(())
    }
}
