//! The producer's cuckoo table. Beside each fingerprint lie its whole key and its count of owners, so two
//! keys with one fingerprint never stand in for each other.

use super::address::{Address, Bucket, first_slot, slots_with, with_slot};
use crate::{
    Result,
    error::error,
    index::{
        prefetch::prefetch,
        random::{GOLDEN_GAMMA, SplitMix},
    },
};

/// How many keys a batch addresses and prefetches before it touches the first.
const BATCH_KEYS: usize = 32;

/// Everything about one bucket, in one cache line.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(align(64))]
struct Line {
    bucket: Bucket,
    keys: [u64; 4],
    owners: [u32; 4],
    in_window: bool,
}

#[derive(Clone, Copy)]
struct Entry {
    fingerprint: u16,
    key: u64,
    owners: u32,
}

impl Line {
    #[inline]
    fn exchange(&mut self, slot: usize, entry: Entry) -> Entry {
        let fingerprint = (self.bucket >> (16 * slot)) as u16;
        let old = Entry { fingerprint, key: self.keys[slot], owners: self.owners[slot] };
        self.bucket = with_slot(self.bucket, slot, entry.fingerprint);
        (self.keys[slot], self.owners[slot]) = (entry.key, entry.owners);
        old
    }
}

pub(super) struct Table {
    lines: Vec<Line>,
    /// The buckets touched since the last delta, and what each held before.
    window: Vec<(u32, Bucket)>,
    /// The slots that the current insert has kicked, and what their buckets held before.
    kicks: Vec<(u32, u8, Bucket)>,
    max_kicks: usize,
    random: SplitMix,
    seed: u64,
    keys: usize,
}

impl Table {
    /// Allocates all that it will ever need.
    pub(super) fn new(bucket_count: usize, seed: u64, max_kicks: usize) -> Result<Self> {
        let (mut lines, mut window) = (Vec::new(), Vec::new());
        (lines.try_reserve_exact(bucket_count).and_then(|()| window.try_reserve_exact(bucket_count)))
            .map_err(|_| error!(NoSpace, "cannot allocate a filter of {bucket_count} buckets"))?;
        lines.resize(bucket_count, Line::default());
        let random = SplitMix(SplitMix(seed ^ GOLDEN_GAMMA).next());
        Ok(Self { lines, window, kicks: Vec::with_capacity(max_kicks), max_kicks, random, seed, keys: 0 })
    }

    pub(super) fn keys(&self) -> usize {
        self.keys
    }

    pub(super) fn buckets(&self) -> impl ExactSizeIterator<Item = Bucket> {
        self.lines.iter().map(|line| line.bucket)
    }

    /// Calls `visit` for each key until it says no, with the buckets on their way from memory. Returns how
    /// many it agreed to.
    #[inline]
    pub(super) fn each(
        &mut self,
        keys: &[u64],
        mut visit: impl FnMut(&mut Self, u64, Address) -> bool,
    ) -> usize {
        let mut addresses = [Address::default(); BATCH_KEYS];
        for (batch, keys) in keys.chunks(BATCH_KEYS).enumerate() {
            for (address, &key) in addresses.iter_mut().zip(keys) {
                *address = Address::of(key, self.seed);
                for bucket in address.buckets(self.lines.len()) {
                    prefetch(self.lines.as_ptr().wrapping_add(bucket));
                }
            }
            if let Some(at) =
                keys.iter().zip(&addresses).position(|(&key, &address)| !visit(self, key, address))
            {
                return batch * BATCH_KEYS + at;
            }
        }
        keys.len()
    }

    #[inline]
    fn find(&self, key: u64, address: Address) -> Option<(usize, usize)> {
        let [first, second] = address.buckets(self.lines.len());
        let slots_of = |bucket: usize| slots_with(self.lines[bucket].bucket, address.home.fingerprint);
        // Both buckets in one word, so that there is no branch on which of them has the key.
        let mut matches = slots_of(first) >> 1 | slots_of(second);
        while matches != 0 {
            let bucket = std::hint::select_unpredictable(matches.trailing_zeros() % 2 == 0, first, second);
            let slot = first_slot(matches);
            if self.lines[bucket].keys[slot] == key {
                return Some((bucket, slot));
            }
            matches &= matches - 1;
        }
        None
    }

    #[inline]
    fn touch(&mut self, bucket: usize, before: Bucket) {
        if !std::mem::replace(&mut self.lines[bucket].in_window, true) {
            self.window.push((bucket as u32, before));
        }
    }

    #[inline]
    fn write(&mut self, bucket: usize, slot: usize, entry: Entry) -> Entry {
        self.touch(bucket, self.lines[bucket].bucket);
        self.lines[bucket].exchange(slot, entry)
    }

    #[inline]
    fn empty_slots(&self, bucket: usize) -> u64 {
        slots_with(self.lines[bucket].bucket, 0)
    }

    /// Adds an owner, and the key with its first. On `false` there was no room, and nothing has changed.
    #[inline]
    pub(super) fn insert(&mut self, key: u64, address: Address, may_kick: bool) -> bool {
        if let Some((bucket, slot)) = self.find(key, address) {
            let owners = &mut self.lines[bucket].owners[slot];
            *owners = owners.saturating_add(1);
            return true;
        }
        let entry = Entry { fingerprint: address.home.fingerprint, key, owners: 1 };
        let [first, second] = address.buckets(self.lines.len());
        let bucket = std::hint::select_unpredictable(self.empty_slots(first) != 0, first, second);
        match self.empty_slots(bucket) {
            0 if may_kick && self.kick_in(entry, [first, second]) => {}
            0 => return false,
            empty => _ = self.write(bucket, first_slot(empty), entry),
        }
        self.keys += 1;
        true
    }

    fn kick_in(&mut self, mut entry: Entry, buckets: [usize; 2]) -> bool {
        let mut bucket = buckets[self.random.next() as usize & 1];
        self.kicks.clear();
        while self.kicks.len() < self.max_kicks {
            let slot = self.random.next() as usize & 3;
            self.kicks.push((bucket as u32, slot as u8, self.lines[bucket].bucket));
            entry = self.lines[bucket].exchange(slot, entry);
            let [first, second] = Address::of(entry.key, self.seed).buckets(self.lines.len());
            bucket ^= first ^ second;
            let empty = self.empty_slots(bucket);
            if empty != 0 {
                for kick in 0..self.kicks.len() {
                    self.touch(self.kicks[kick].0 as usize, self.kicks[kick].2);
                }
                self.write(bucket, first_slot(empty), entry);
                return true;
            }
        }
        for &(bucket, slot, _) in self.kicks.iter().rev() {
            entry = self.lines[bucket as usize].exchange(slot.into(), entry);
        }
        false
    }

    /// Takes an owner away, and the key with its last. On `false` the key is absent.
    #[inline]
    pub(super) fn remove(&mut self, key: u64, address: Address) -> bool {
        let Some((bucket, slot)) = self.find(key, address) else { return false };
        self.lines[bucket].owners[slot] -= 1;
        if self.lines[bucket].owners[slot] == 0 {
            // Format 1 empties the first slot that has the fingerprint. If that is another key's, it has
            // the same two buckets, and moves to this key's slot.
            let [first, second] = address.buckets(self.lines.len());
            let slots_of = |bucket: usize| slots_with(self.lines[bucket].bucket, address.home.fingerprint);
            let emptied = std::hint::select_unpredictable(slots_of(first) != 0, first, second);
            let emptied_slot = first_slot(slots_of(emptied));
            let other = self.write(emptied, emptied_slot, Entry { fingerprint: 0, key: 0, owners: 0 });
            if other.key != key {
                self.lines[bucket].exchange(slot, other);
            }
            self.keys -= 1;
        }
        true
    }

    pub(super) fn window_len(&self) -> usize {
        self.window.len()
    }

    /// Ends the window, and gives each touched bucket's number, its value before and its value now.
    pub(super) fn close_window(&mut self) -> impl Iterator<Item = (u32, Bucket, Bucket)> {
        self.window.drain(..).map(|(number, before)| {
            let line = &mut self.lines[number as usize];
            line.in_window = false;
            (number, before, line.bucket)
        })
    }
}
