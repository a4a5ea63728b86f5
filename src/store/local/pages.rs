//! The arena's pages: which are taken, and which hold an object.

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use smallvec::{SmallVec, smallvec};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    cell::{Corrupt, Sound, require},
    entry::Record,
    format::PAGE_BYTES,
    table::Table,
    writer::Writer,
};

/// A run of pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub start: u32,
    pub len: u32,
}

pub type Extents = SmallVec<[Extent; 2]>;

impl Extent {
    pub fn pack(self) -> u64 {
        u64::from(self.start) << 32 | u64::from(self.len)
    }

    pub fn unpack(word: u64) -> Self {
        Self { start: (word >> 32) as u32, len: word as u32 }
    }

    pub fn end(self) -> u32 {
        self.start + self.len
    }

    pub fn bytes(self) -> Range<u64> {
        u64::from(self.start) * PAGE_BYTES..u64::from(self.end()) * PAGE_BYTES
    }

    /// Each bitmap word that the extent touches, with its bits there.
    pub fn masks(self) -> impl Iterator<Item = (usize, u64)> {
        (self.start / 64..self.end().div_ceil(64)).map(move |word| {
            let (low, high) = (self.start.saturating_sub(word * 64), (self.end() - word * 64).min(64));
            (word as usize, u64::MAX >> (64 - (high - low)) << low)
        })
    }
}

/// Saturates, so an absurd size is merely too large.
pub fn pages_for(size: u64) -> u32 {
    size.div_ceil(PAGE_BYTES).try_into().unwrap_or(u32::MAX)
}

fn chain_hash(hash: u64, extent: Extent) -> u64 {
    xxh3_64_with_seed(&extent.pack().to_le_bytes(), hash)
}

impl Table {
    /// An object's extents. The link of each one's first page names the next.
    pub fn extents(&self, record: &Record) -> Sound<Extents> {
        let (mut extent, expected_hash) = record.placement();
        let (mut extents, mut hash, mut left) = (Extents::new(), 0, pages_for(record.size()));
        loop {
            require((1..=left).contains(&extent.len))?;
            require(extent.start.checked_add(extent.len).is_some_and(|end| end <= self.format.pages))?;
            extents.push(extent);
            left -= extent.len;
            if left == 0 {
                return require(hash == expected_hash).map(|()| extents);
            }
            extent = Extent::unpack(self.links()[extent.start as usize].load(Relaxed));
            hash = chain_hash(hash, extent);
        }
    }

    /// Links the extents, and gives what the record must hold to find them.
    pub fn link_extents(&self, extents: &[Extent]) -> (Extent, u64) {
        let hash = extents.windows(2).fold(0, |hash, pair| {
            self.links()[pair[0].start as usize].store(pair[1].pack(), Relaxed);
            chain_hash(hash, pair[1])
        });
        (extents[0], hash)
    }

    /// A set bit is a page that is taken.
    fn taken(&self, word: usize) -> Sound<u64> {
        let (bits, index) = self.bitmap().get(word).ok_or(Corrupt)?.get()?;
        require(index as usize == word).map(|()| bits)
    }

    pub fn set_taken(&self, word: usize, bits: u64) {
        if self.taken(word) != Ok(bits) {
            self.bitmap()[word].set(bits, word as u32);
        }
    }

    /// The first page in the range that is taken, or that is free; or else the range's end.
    fn next_page(&self, pages: Range<u32>, taken: bool) -> Sound<u32> {
        let mut page = pages.start;
        while page < pages.end {
            let bits = self.taken(page as usize / 64)?;
            let wanted = (if taken { bits } else { !bits }) >> (page % 64);
            if wanted != 0 {
                return Ok((page + wanted.trailing_zeros()).min(pages.end));
            }
            page = (page / 64 + 1) * 64;
        }
        Ok(pages.end)
    }

    /// The first free run that starts in the range, cut at `most` pages.
    fn next_hole(&self, pages: Range<u32>, most: u32) -> Sound<Option<Extent>> {
        let start = self.next_page(pages.clone(), false)?;
        if start >= pages.end {
            return Ok(None);
        }
        let end = self.next_page(start..start.saturating_add(most).min(self.format.pages), true)?;
        Ok(Some(Extent { start, len: end - start }))
    }
}

/// How far to look for one run that is long enough.
#[derive(Clone, Copy)]
pub struct Reach {
    pub holes: u32,
    pub pages: u32,
}

impl Writer<'_> {
    fn mark(&mut self, extent: Extent, taken: bool) -> Sound<()> {
        for (word, mask) in extent.masks() {
            let bits = self.table.taken(word)?;
            require(bits & mask == if taken { 0 } else { mask })?;
            self.table.bitmap()[word].set(bits ^ mask, word as u32);
        }
        let free = self.ledger.free_pages;
        self.ledger.free_pages =
            if taken { free.checked_sub(extent.len) } else { free.checked_add(extent.len) }.ok_or(Corrupt)?;
        Ok(())
    }

    pub fn free_pages(&mut self, extents: &[Extent]) -> Sound<()> {
        extents.iter().try_for_each(|&extent| self.mark(extent, false))
    }

    fn take(&mut self, extent: Extent) -> Sound<Extent> {
        self.ledger.cursor = extent.end();
        self.mark(extent, true).map(|()| extent)
    }

    /// `span` pages from the cursor on, around the arena's end.
    fn ahead(&self, span: u32) -> [Range<u32>; 2] {
        let (pages, cursor) = (self.table.format.pages, self.ledger.cursor);
        let before_end = span.min(pages - cursor);
        [cursor..cursor + before_end, 0..(span - before_end).min(cursor)]
    }

    /// Moves the cursor to the start of the hole around a free page, but at most `most` pages back.
    pub fn aim_at(&mut self, page: u32, most: u32) -> Sound<()> {
        let (mut start, floor) = (page, page.saturating_sub(most));
        while start > floor {
            let last = start - 1;
            let free = (self.table.taken(last as usize / 64)? << (63 - last % 64))
                .leading_zeros()
                .min(last % 64 + 1);
            start -= free;
            if free <= last % 64 {
                break;
            }
        }
        self.ledger.cursor = start.max(floor);
        Ok(())
    }

    /// Takes `need` pages in one run, if there is one within reach of the cursor.
    pub fn take_run(&mut self, need: u32, mut reach: Reach) -> Sound<Option<Extents>> {
        for mut pages in self.ahead(reach.pages) {
            while reach.holes > 0
                && let Some(hole) = self.table.next_hole(pages.clone(), need)?
            {
                if hole.len == need {
                    return Ok(Some(smallvec![self.take(hole)?]));
                }
                pages.start = hole.end();
                reach.holes -= 1;
            }
        }
        Ok(None)
    }

    /// Takes `need` pages from whatever holes come next. There must be that many free.
    pub fn take_holes(&mut self, mut need: u32) -> Sound<Extents> {
        let mut extents = Extents::new();
        for mut pages in self.ahead(self.table.format.pages) {
            while need > 0
                && let Some(hole) = self.table.next_hole(pages.clone(), need)?
            {
                extents.push(self.take(hole)?);
                pages.start = hole.end();
                need -= hole.len;
            }
        }
        require(need == 0).map(|()| extents)
    }
}
