//! Finds where a block id may lie. It stores no ids: the caller checks each candidate.
//!
//! Nothing is ever deleted. An entry whose block is gone fails that check, and the next rebuild drops it.

use wide::u8x16;

use crate::index::{prefetch::prefetch, random::GOLDEN_GAMMA};

const SLOTS: usize = 12;
/// Entries a bucket, on average, after a rebuild and when the next one is due.
const FRESH_FILL: usize = 4;
const MAX_FILL: usize = 9;

/// One cache line. The last tag byte counts the entries.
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
        u8x16::new(self.tags).simd_eq(u8x16::splat(tag)).to_bitmask() & ((1 << self.len()) - 1)
    }

    #[inline]
    fn try_push(&mut self, tag: u8, value: u32) -> bool {
        let len = self.len();
        if len < SLOTS {
            (self.tags[len], self.values[len]) = (tag, value);
            self.tags[15] += 1;
        }
        len < SLOTS
    }
}

#[derive(Default)]
pub(super) struct IdTable {
    buckets: Vec<Bucket>,
    entries: usize,
    seed: u64,
}

impl IdTable {
    pub(super) fn new(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    /// An id's first bucket and its tag.
    #[inline]
    fn address(&self, id: u64) -> (usize, u8) {
        // Ids may be consecutive numbers, which one fold leaves in a pattern.
        let fold = |value: u64| {
            let product = u128::from(value) * u128::from(GOLDEN_GAMMA);
            product as u64 ^ (product >> 64) as u64
        };
        let hash = fold(id ^ self.seed).wrapping_mul(GOLDEN_GAMMA);
        ((((hash >> 32) * self.buckets.len() as u64) >> 32) as usize, (hash >> 24) as u8)
    }

    fn after(&self, bucket: usize) -> usize {
        if bucket + 1 == self.buckets.len() { 0 } else { bucket + 1 }
    }

    #[inline]
    pub(super) fn prefetch(&self, id: u64) {
        prefetch(self.buckets.as_ptr().wrapping_add(self.address(id).0));
    }

    #[inline]
    pub(super) fn find(&self, id: u64, is_right: impl Fn(u32) -> bool) -> Option<u32> {
        self.find_slot(id, is_right).map(|(bucket, slot)| self.buckets[bucket].values[slot])
    }

    #[inline]
    fn find_slot(&self, id: u64, is_right: impl Fn(u32) -> bool) -> Option<(usize, usize)> {
        let (mut at, tag) = self.address(id);
        loop {
            let bucket = self.buckets.get(at)?;
            let mut matches = bucket.matches(tag);
            while matches != 0 {
                let slot = matches.trailing_zeros() as usize;
                if is_right(bucket.values[slot]) {
                    return Some((at, slot));
                }
                matches &= matches - 1;
            }
            if bucket.len() < SLOTS {
                return None;
            }
            at = self.after(at);
        }
    }

    /// Needs room, as `has_room_for` tells.
    #[inline]
    pub(super) fn insert(&mut self, id: u64, value: u32) {
        let (mut at, tag) = self.address(id);
        while !self.buckets[at].try_push(tag, value) {
            at = self.after(at);
        }
        self.entries += 1;
    }

    /// As `insert`, but takes over a dead entry with the same tag if there is one. Otherwise an id that
    /// keeps coming back would leave an ever longer trail. `id_at` gives the id that lies at a value now.
    pub(super) fn insert_over_dead(&mut self, id: u64, value: u32, id_at: impl Fn(u32) -> Option<u64>) {
        let tag = self.address(id).1;
        match self.find_slot(id, |old| id_at(old).is_none_or(|other| self.address(other).1 != tag)) {
            Some((bucket, slot)) => self.buckets[bucket].values[slot] = value,
            None => self.insert(id, value),
        }
    }

    /// Inserts ids with consecutive values, and stops at the first that one look cannot show to be new.
    /// Returns how many went in. `ids` may go on past `count`, to be prefetched.
    #[inline]
    pub(super) fn insert_while_new(&mut self, ids: &[u64], count: usize, first_value: u32) -> usize {
        let mut done = 0;
        for &id in &ids[..count] {
            if let Some(&later) = ids.get(done + LOOKAHEAD) {
                self.prefetch(later);
            }
            let (at, tag) = self.address(id);
            let bucket = &mut self.buckets[at];
            if bucket.matches(tag) != 0 || !bucket.try_push(tag, first_value + done as u32) {
                break;
            }
            done += 1;
        }
        self.entries += done;
        done
    }

    pub(super) fn has_room_for(&self, more: usize) -> bool {
        self.entries + more <= self.buckets.len() * MAX_FILL
    }

    pub(super) fn is_too_large_for(&self, ids: usize) -> bool {
        self.buckets.len() > 4 * buckets_for(ids) + 16
    }

    /// Empties the table and sizes it for this many ids.
    pub(super) fn reset(&mut self, ids: usize) {
        let buckets = buckets_for(ids);
        if self.buckets.len().abs_diff(buckets) <= buckets / 16 {
            self.buckets.iter_mut().for_each(|bucket| bucket.tags[15] = 0);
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

    pub(super) fn bytes_for(ids: usize) -> usize {
        buckets_for(ids) * size_of::<Bucket>()
    }
}

/// How many ids ahead a batch asks for buckets.
pub(super) const LOOKAHEAD: usize = 16;

fn buckets_for(ids: usize) -> usize {
    ids.div_ceil(FRESH_FILL)
}
