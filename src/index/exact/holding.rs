//! The ids that one worker has given to the blocks of one run, on one tier.

use std::ops::Range;

use smallvec::SmallVec;

use super::slab::{reserve_for, shorten, spilled_bytes};

#[derive(Default)]
pub(super) struct Holding {
    pub(super) run: u32,
    /// By offset in the run. An id means nothing where the block is not held.
    pub(super) ids: Vec<u64>,
    /// A bit for each block that is held.
    held: SmallVec<[u64; 2]>,
}

impl Holding {
    pub(super) fn new(run: u32) -> Self {
        Self { run, ..Self::default() }
    }

    /// The bits of 64 blocks.
    #[inline]
    pub(super) fn word(&self, index: usize) -> u64 {
        self.held.get(index).copied().unwrap_or(0)
    }

    #[inline]
    pub(super) fn holds(&self, offset: usize) -> bool {
        self.word(offset / 64) >> (offset % 64) & 1 == 1
    }

    pub(super) fn id_at(&self, offset: usize) -> Option<u64> {
        self.holds(offset).then(|| self.ids[offset])
    }

    #[inline]
    pub(super) fn names(&self, offset: usize, id: u64) -> bool {
        self.ids.get(offset) == Some(&id) && self.holds(offset)
    }

    /// Where the stretch of held blocks, or of missing ones, that begins at `offset` ends; at most `limit`.
    #[inline]
    pub(super) fn end_of(&self, held: bool, mut offset: usize, limit: usize) -> usize {
        while offset < limit {
            let word = self.word(offset / 64);
            let others = (if held { !word } else { word }) >> (offset % 64);
            if others != 0 {
                return limit.min(offset + others.trailing_zeros() as usize);
            }
            offset = (offset / 64 + 1) * 64;
        }
        limit
    }

    /// Where the stretch of held blocks that ends at `offset` begins; at least `limit`.
    #[inline]
    pub(super) fn start_of_held(&self, mut offset: usize, limit: usize) -> usize {
        while offset > limit {
            let last = offset - 1;
            let missing = !self.word(last / 64) << (63 - last % 64);
            if missing != 0 {
                return limit.max(offset - missing.leading_zeros() as usize);
            }
            offset = last / 64 * 64;
        }
        limit
    }

    pub(super) fn stretches(&self) -> impl Iterator<Item = Range<usize>> {
        let mut end = 0;
        std::iter::from_fn(move || {
            let start = self.end_of(false, end, self.ids.len());
            end = self.end_of(true, start, self.ids.len());
            (start < end).then_some(start..end)
        })
    }

    /// Makes room for the first `len` blocks of the run.
    #[inline]
    pub(super) fn cover(&mut self, len: usize) {
        if len > self.ids.len() {
            reserve_for(&mut self.ids, len);
            self.ids.resize(len, 0);
            self.held.resize(len.div_ceil(64), 0);
        }
    }

    #[inline]
    pub(super) fn mark(&mut self, Range { mut start, end }: Range<usize>, held: bool) {
        while start < end {
            let count = (end - start).min(64 - start % 64);
            let (word, bits) = (&mut self.held[start / 64], u64::MAX >> (64 - count) << (start % 64));
            *word = if held { *word | bits } else { *word & !bits };
            start += count;
        }
    }

    /// Drops what lies past the last block held.
    pub(super) fn trim(&mut self) {
        let words = self.held.iter().rposition(|&word| word != 0).map_or(0, |last| last + 1);
        self.held.truncate(words);
        if let Some(last) = self.held.last() {
            shorten(&mut self.ids, words * 64 - last.leading_zeros() as usize);
        } else {
            self.ids.clear();
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.ids.capacity() * size_of::<u64>() + spilled_bytes(&self.held)
    }
}
