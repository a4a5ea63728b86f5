//! The format header, and the sizes that follow from it.

use bytesize::ByteSize;
use xxhash_rust::xxh3::xxh3_64;

use crate::{Result, error::ensure};

pub const VERSION: u64 = 1;
const MAGIC: &[u8; 8] = b"KVLOFT\r\n";

/// The unit in which the arena is handed out.
pub const PAGE_BYTES: u64 = 4096;
pub const DEFAULT_BUDGET: u64 = 1 << 30;
const MIN_BUDGET: u64 = 256 << 10;
pub const MAX_BUDGET: u64 = 8 << 40;
const MIN_ENTRIES: u64 = 32;
pub const MAX_ENTRIES: u64 = 1 << 28;

/// What never changes in a store's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    pub budget: u64,
    pub entries: u32,
    pub pages: u32,
    /// Seeds every hash in the table, so that nobody can pick names that collide.
    pub seed: u64,
}

pub const PARTS: usize = Part::Links as usize + 1;

/// The table's parts, in file order.
#[derive(Clone, Copy)]
pub enum Part {
    Header,
    Entries,
    Buckets,
    Kin,
    Queue,
    Positions,
    Tuner,
    History,
    Bitmap,
    Links,
}

impl Format {
    pub const ENCODED_BYTES: usize = 56;

    /// Divides a budget between table and arena, where files take room in multiples of `unit`.
    pub fn plan(budget: u64, objects: Option<u64>, unit: u64, seed: u64) -> Result<Self> {
        let size = ByteSize(budget);
        ensure!(
            (MIN_BUDGET..=MAX_BUDGET).contains(&budget),
            Limit,
            "size is {size}; it must be 256 KiB to 8 TiB"
        );
        let most_pages = (budget / PAGE_BYTES) as u32;
        let table_bytes =
            |entries: u64| Self { budget, entries: entries as u32, pages: most_pages, seed }.table_bytes();
        let entries = objects.unwrap_or_else(|| {
            // 1.8% of the budget, but not far more entries than 64 KiB objects could use.
            let bytes_per_entry = (table_bytes(1 << 20) - table_bytes(0)).div_ceil(1 << 20);
            let affordable = (budget * 18 / 1000).saturating_sub(table_bytes(0)) / bytes_per_entry;
            affordable.clamp(MIN_ENTRIES, (budget >> 16) + (1 << 20))
        });
        // The format header, the directory and the file system's maps of our files count too.
        let overhead = unit + PAGE_BYTES + budget / 2048;
        let arena_units =
            |entries| budget.saturating_sub(overhead + table_bytes(entries).next_multiple_of(unit)) / unit;
        let fits = (1..=MAX_ENTRIES).contains(&entries)
            && table_bytes(entries) <= budget / 2
            && arena_units(entries) > 0;
        ensure!(
            fits,
            Limit,
            "objects is {entries}; it must be at least 1, and its table at most half of {size}"
        );
        let pages = (arena_units(entries) * unit / PAGE_BYTES) as u32;
        Ok(Self { budget, entries: entries as u32, pages, seed })
    }

    /// Each part's count of elements, and their size.
    fn parts(&self) -> [(u64, u64); PARTS] {
        let (entries, pages) = (u64::from(self.entries), u64::from(self.pages));
        [
            (1, 4096),
            (entries, 512),
            (entries * 2 / 7 + 1, 64),
            (entries * 3, 16),
            (entries, 16),
            (entries, 4),
            (1, 5504),
            (entries * 2, 8),
            (pages.div_ceil(64), 16),
            (pages, 8),
        ]
    }

    fn span(parts: &[(u64, u64)]) -> u64 {
        parts.iter().map(|(count, size)| (count * size).next_multiple_of(64)).sum()
    }

    /// A part's offset, count of elements and element size.
    pub fn locate(&self, part: Part) -> (usize, usize, usize) {
        let parts = self.parts();
        let (count, size) = parts[part as usize];
        (Self::span(&parts[..part as usize]) as usize, count as usize, size as usize)
    }

    pub fn table_bytes(&self) -> u64 {
        Self::span(&self.parts()).next_multiple_of(PAGE_BYTES)
    }

    pub fn arena_bytes(&self) -> u64 {
        u64::from(self.pages) * PAGE_BYTES
    }

    pub fn encode(&self) -> Vec<u8> {
        let fields = [VERSION, self.budget, self.entries.into(), self.pages.into(), self.seed];
        let mut bytes: Vec<u8> =
            MAGIC.iter().copied().chain(fields.iter().flat_map(|field| field.to_le_bytes())).collect();
        bytes.extend(xxh3_64(&bytes).to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let words = bytes.as_chunks::<8>().0;
        let word = |index: usize| words.get(index).copied().map_or(0, u64::from_le_bytes);
        let version = word(1);
        ensure!(
            words.first() != Some(MAGIC) || words.len() < 2 || version == VERSION,
            Mismatch,
            "it has format version {version}, and this kvloft reads version {VERSION}; it was left untouched"
        );
        let format = Self { budget: word(2), entries: word(3) as u32, pages: word(4) as u32, seed: word(5) };
        ensure!(
            format.encode() == bytes && format.entries > 0 && format.pages > 0,
            Damaged,
            "its format header is damaged; remove the directory to start an empty store"
        );
        Ok(format)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_budget_holds_its_files_and_enough_entries() {
        for budget in (18..=43).flat_map(|shift| [1 << shift, (1 << shift) - (1 << shift) / 3]).skip(2) {
            let format = Format::plan(budget, None, PAGE_BYTES, 1).unwrap();
            assert!(format.table_bytes() + format.arena_bytes() + 2 * PAGE_BYTES <= budget);
            assert!(u64::from(format.entries) >= budget >> 16, "{format:?}");
            assert!(budget < 2 << 20 || format.table_bytes() < budget / 50, "{format:?}");
            assert_eq!(Format::decode(&format.encode()).unwrap(), format);
        }
    }

    #[test]
    fn a_budget_holds_where_pages_are_larger() {
        for (unit, budget) in
            [16 << 10, 64 << 10].into_iter().flat_map(|unit| (4..400).map(move |at| (unit, at * 70_001)))
        {
            let format = Format::plan(budget, None, unit, 1).unwrap();
            let files = [Format::ENCODED_BYTES as u64, format.table_bytes(), format.arena_bytes()];
            assert!(
                format.pages > 0 && files.iter().map(|len| len.next_multiple_of(unit)).sum::<u64>() <= budget
            );
        }
        assert!(Format::plan(MIN_BUDGET, Some(150), 64 << 10, 1).is_err());
    }
}
