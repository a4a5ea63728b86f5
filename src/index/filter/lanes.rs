//! The buckets of a replica's lanes, side by side. A probe of all lanes for one key reads one row, where
//! separate tables would cost a cache miss for each lane.

use super::address::{Bucket, Home, slots_with};
use crate::{Error, Result, index::prefetch::prefetch, sys::words::Words};

pub const LANES: usize = 16;

#[derive(Clone, Copy, Default)]
struct Lane {
    column: usize,
    /// 0 if it is offline.
    bucket_count: usize,
}

#[derive(Default)]
pub(super) struct Lanes {
    /// As many rows as the largest lane has buckets.
    words: Words,
    width: usize,
    lanes: [Lane; LANES],
    online: u32,
}

impl Lanes {
    /// A bit for each lane.
    pub(super) fn online(&self) -> u32 {
        self.online
    }

    /// A copy in which `lane` holds these buckets.
    pub(super) fn with_snapshot(&self, lane: usize, buckets: &[[u8; 8]]) -> Result<Self> {
        let mut next = Self { lanes: self.lanes, online: self.online | 1 << lane, ..Self::default() };
        next.lanes[lane].bucket_count = buckets.len();
        for lane in each_lane(next.online) {
            next.lanes[lane].column = next.width;
            next.width += 1;
        }
        let rows = next.lanes.iter().map(|lane| lane.bucket_count).max().unwrap_or(0);
        next.words =
            Words::zeroed(rows * next.width).map_err(|cause| Error::io("allocate the replica", cause))?;
        for row in 0..rows {
            for kept in each_lane(self.online & !(1 << lane)).filter(|&kept| row < self.bucket_count(kept)) {
                next.set(kept, row, self.words[self.place(kept, row)]);
            }
            if let Some(&bucket) = buckets.get(row) {
                next.set(lane, row, Bucket::from_le_bytes(bucket));
            }
        }
        Ok(next)
    }

    /// Its memory goes with the next snapshot, or with the last lane.
    pub(super) fn take_offline(&mut self, lane: usize) {
        self.lanes[lane].bucket_count = 0;
        self.online &= !(1 << lane);
        if self.online == 0 {
            self.words = Words::default();
        }
    }

    #[inline]
    fn place(&self, lane: usize, bucket: usize) -> usize {
        bucket * self.width + self.lanes[lane].column
    }

    pub(super) fn bucket_count(&self, lane: usize) -> usize {
        self.lanes[lane].bucket_count
    }

    #[inline]
    pub(super) fn prefetch(&self, lane: usize, bucket: usize) {
        prefetch(self.words.as_ptr().wrapping_add(self.place(lane, bucket)));
    }

    #[inline]
    pub(super) fn set(&mut self, lane: usize, bucket: usize, value: Bucket) {
        let place = self.place(lane, bucket);
        self.words[place] = value;
    }

    /// How many of these keys the lane has before the first that it lacks.
    #[inline]
    pub(super) fn leading_hits(&self, lane: usize, homes: &[Home], seed: u64) -> usize {
        let bucket_count = self.bucket_count(lane);
        let has =
            |bucket, home: &Home| slots_with(self.words[self.place(lane, bucket)], home.fingerprint) != 0;
        // Most keys lie in their first bucket, so the second, another cache miss, is read only for the rest.
        let is_held = |home: &&Home| {
            has(home.bucket(bucket_count), home) || has(home.address(seed).buckets(bucket_count)[1], home)
        };
        homes.iter().take_while(is_held).count()
    }
}

#[inline]
pub(super) fn each_lane(mut bits: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lane
    })
}
