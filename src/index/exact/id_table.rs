//! Finds where a block id may lie. It stores no ids: the caller checks each candidate.
//!
//! Nothing is ever deleted. An entry whose block is gone fails that check, and the next rebuild drops it.

use wide::u8x16;

use crate::index::{prefetch::prefetch, random::GOLDEN_GAMMA};

const SLOTS: usize = 12;
/// Entries a bucket, on average, after a rebuild and when the next one is due.
const FRESH_FILL: usize = 4;
const MAX_FILL: usize = 9;

/// One cache line. A free slot's tag is 0, and the last tag byte counts the entries.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Bucket {
    tags: [u8; 16],
    values: [u32; SLOTS],
}

impl Bucket {
    #[inline]
    fn len(&self) -> usize {
        self.tags[15].into()
    }

    /// A bit for each entry with this tag.
    #[inline]
    fn matches(&self, tag: u8) -> u32 {
        u8x16::new(self.tags).simd_eq(u8x16::splat(tag)).to_bitmask() & ((1 << SLOTS) - 1)
    }

    #[inline]
    fn push(&mut self, tag: u8, value: u32) {
        let len = self.len();
        (self.values[len], self.tags[len]) = (value, tag);
        self.tags[15] = len as u8 + 1;
    }
}

#[derive(Default)]
pub(super) struct IdTable {
    buckets: Vec<Bucket>,
    entries: usize,
    seed: u64,
    /// The bits that values need. The others hold more of the id's hash, so that a candidate is rarely
    /// wrong: checking one costs the caller two cache misses.
    value_mask: u32,
}

#[derive(Clone, Copy)]
struct Address {
    bucket: usize,
    tag: u8,
    /// What goes in the bits outside `value_mask`.
    check: u32,
}

impl IdTable {
    pub(super) fn new(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    #[inline]
    fn address(&self, id: u64) -> Address {
        // Ids may be consecutive numbers, which one multiplication leaves in a pattern.
        let product = u128::from(id ^ self.seed) * u128::from(GOLDEN_GAMMA);
        let hash = (product as u64 ^ (product >> 64) as u64).wrapping_mul(GOLDEN_GAMMA);
        let bucket = (((hash >> 32) * self.buckets.len() as u64) >> 32) as usize;
        Address { bucket, tag: ((hash >> 4) as u8).max(1), check: hash as u32 & !self.value_mask }
    }

    fn after(&self, bucket: usize) -> usize {
        if bucket + 1 == self.buckets.len() { 0 } else { bucket + 1 }
    }

    #[inline]
    pub(super) fn prefetch(&self, id: u64) {
        prefetch(self.buckets.as_ptr().wrapping_add(self.address(id).bucket));
    }

    /// Gives the bucket and slot of the first candidate that `is_right`, or else the first bucket with room.
    #[inline]
    fn probe(&self, address: Address, is_right: impl Fn(u32) -> bool) -> Result<(usize, usize), usize> {
        let mut at = address.bucket;
        while let Some(bucket) = self.buckets.get(at) {
            let mut matches = bucket.matches(address.tag);
            while matches != 0 {
                let slot = matches.trailing_zeros() as usize;
                let value = bucket.values[slot] ^ address.check;
                if value <= self.value_mask && is_right(value) {
                    return Ok((at, slot));
                }
                matches &= matches - 1;
            }
            if bucket.len() < SLOTS {
                break;
            }
            at = self.after(at);
        }
        Err(at)
    }

    #[inline]
    pub(super) fn find(&self, id: u64, is_right: impl Fn(u32) -> bool) -> Option<u32> {
        let (bucket, slot) = self.probe(self.address(id), is_right).ok()?;
        Some(self.buckets[bucket].values[slot] & self.value_mask)
    }

    /// This and the other inserts need room, as `has_room_for` tells.
    #[inline]
    pub(super) fn insert(&mut self, id: u64, value: u32) {
        let Address { mut bucket, tag, check } = self.address(id);
        while self.buckets[bucket].len() >= SLOTS {
            bucket = self.after(bucket);
        }
        self.buckets[bucket].push(tag, check | value);
        self.entries += 1;
    }

    /// As `insert`, but takes over a dead entry that looks like this id's. Otherwise an id that keeps
    /// coming back would leave an ever longer trail. `id_at` gives the id that lies at a value now.
    pub(super) fn insert_over_dead(&mut self, id: u64, value: u32, id_at: impl Fn(u32) -> Option<u64>) {
        let address = self.address(id);
        match self.probe(address, |old| id_at(old).is_none_or(|other| self.address(other).tag != address.tag))
        {
            Ok((bucket, slot)) => self.buckets[bucket].values[slot] = address.check | value,
            Err(_) => self.insert(id, value),
        }
    }

    /// Inserts ids with consecutive values, and stops at the first that has a candidate. Returns how many
    /// went in. `ids` may go on past `count`, to be prefetched.
    #[inline]
    pub(super) fn insert_while_new(&mut self, ids: &[u64], count: usize, first_value: u32) -> usize {
        let mut done = 0;
        for &id in &ids[..count] {
            if let Some(&later) = ids.get(done + LOOKAHEAD) {
                self.prefetch(later);
            }
            let address = self.address(id);
            let Err(bucket) = self.probe(address, |_| true) else { break };
            self.buckets[bucket].push(address.tag, address.check | (first_value + done as u32));
            done += 1;
        }
        self.entries += done;
        done
    }

    pub(super) fn has_room_for(&self, more: usize, largest_value: u32) -> bool {
        self.entries + more <= self.buckets.len() * MAX_FILL && largest_value <= self.value_mask
    }

    pub(super) fn is_too_large_for(&self, ids: usize) -> bool {
        self.buckets.len() > 4 * buckets_for(ids) + 16
    }

    /// Empties the table and sizes it for this many ids, with values up to at least twice the largest.
    pub(super) fn reset(&mut self, ids: usize, largest_value: u32) {
        self.value_mask = u32::MAX >> (largest_value | 1).leading_zeros().saturating_sub(1);
        let buckets = buckets_for(ids);
        if self.buckets.len().abs_diff(buckets) <= buckets / 16 {
            self.buckets.iter_mut().for_each(|bucket| bucket.tags = [0; 16]);
        } else {
            // Freed first, so that both tables never exist at once.
            self.buckets = Vec::new();
            self.buckets = vec![Bucket::default(); buckets];
        }
        self.entries = 0;
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(self.buckets.as_slice())
    }

    /// The number to size a table for, so that it has room for `ids` and no more.
    pub(super) fn tight(ids: usize) -> usize {
        ids.div_ceil(MAX_FILL) * FRESH_FILL
    }

    pub(super) fn bytes_for(ids: usize) -> usize {
        buckets_for(ids) * size_of::<Bucket>()
    }
}

/// How many ids ahead a batch asks for buckets.
pub(super) const LOOKAHEAD: usize = 16;

fn buckets_for(ids: usize) -> usize {
    ids.div_ceil(FRESH_FILL)
}
