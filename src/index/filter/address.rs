//! Where a key lies in a filter, and what a bucket holds: format 1 of Dynamo's cuckoo filter.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::index::random::GOLDEN_GAMMA;

pub const DEFAULT_SEED: u64 = 0x5DEE_CE66_D1B5_4A33;

/// A power of two, at which `blocks` fill at most 80% of the slots.
pub(super) fn buckets_for(blocks: usize) -> usize {
    (blocks * 5).div_ceil(16).max(2).next_power_of_two()
}

/// A key's fingerprint and first bucket, for a table of any size.
#[derive(Clone, Copy, Default)]
pub(super) struct Home {
    pub(super) fingerprint: u16,
    first: u32,
}

impl Home {
    #[inline]
    pub(super) fn of(key: u64, seed: u64) -> Self {
        let mixed = xxh3_64_with_seed(&key.to_le_bytes(), seed);
        Self { fingerprint: (mixed as u16).max(1), first: (mixed >> 16) as u32 }
    }

    #[inline]
    pub(super) fn bucket(self, bucket_count: usize) -> usize {
        self.first as usize & (bucket_count - 1)
    }

    #[inline]
    pub(super) fn address(self, seed: u64) -> Address {
        let step = xxh3_64_with_seed(&self.fingerprint.to_le_bytes(), seed ^ GOLDEN_GAMMA);
        Address { home: self, step: step as u32 }
    }
}

/// With the way to its second bucket.
#[derive(Clone, Copy, Default)]
pub(super) struct Address {
    pub(super) home: Home,
    step: u32,
}

impl Address {
    #[inline]
    pub(super) fn of(key: u64, seed: u64) -> Self {
        Home::of(key, seed).address(seed)
    }

    #[inline]
    pub(super) fn buckets(self, bucket_count: usize) -> [usize; 2] {
        let first = self.home.bucket(bucket_count);
        [first, first ^ (self.step as usize & (bucket_count - 1)).max(1)]
    }
}

/// Four 16-bit fingerprints, slot 0 in the low bits. Zero is an empty slot.
pub(super) type Bucket = u64;

const SLOT_ONES: u64 = 0x0001_0001_0001_0001;
const SLOT_LOW_BITS: u64 = 0x7FFF * SLOT_ONES;

/// The top bit of each slot that holds this fingerprint.
#[inline]
pub(super) fn slots_with(bucket: Bucket, fingerprint: u16) -> u64 {
    let differences = bucket ^ (SLOT_ONES * u64::from(fingerprint));
    !(((differences & SLOT_LOW_BITS) + SLOT_LOW_BITS) | differences | SLOT_LOW_BITS)
}

#[inline]
pub(super) fn first_slot(slots: u64) -> usize {
    slots.trailing_zeros() as usize / 16
}

#[inline]
pub(super) fn with_slot(bucket: Bucket, slot: usize, fingerprint: u16) -> Bucket {
    bucket & !(0xFFFF << (16 * slot)) | u64::from(fingerprint) << (16 * slot)
}
