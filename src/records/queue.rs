//! Records on their way to the writer. The lock is held only to copy one in, or to swap two buffers.

use std::time::Instant;

use super::{Record, record::Id};
use crate::sys::prefetch::prefetch;

pub const MAX_BYTES: usize = 16 << 20;

struct Entry {
    sequence: u64,
    time: Instant,
    record: Record,
    blocks: usize,
}

/// The records' blocks lie in one list, so that adding a record allocates nothing.
#[derive(Default)]
pub struct Buffer {
    entries: Vec<Entry>,
    blocks: Vec<Id>,
    bytes: usize,
}

impl Buffer {
    /// With room for the most that it may hold, so that no push moves it. Only what is used takes memory.
    pub fn new() -> Self {
        let entries = Vec::with_capacity(MAX_BYTES / size_of::<Entry>() + 1);
        Self { entries, blocks: Vec::with_capacity(MAX_BYTES / size_of::<Id>()), bytes: 0 }
    }

    /// Empties it, and gives each record with its sequence number and time.
    pub fn drain(&mut self, mut take: impl FnMut(u64, Instant, &Record)) {
        let mut rest = &self.blocks[..];
        for Entry { sequence, time, mut record, blocks } in self.entries.drain(..) {
            let own = rest.split_off(..blocks).unwrap_or_default();
            record.blocks_mut().into_iter().for_each(|blocks| blocks.extend(own));
            take(sequence, time, &record);
        }
        self.blocks.clear();
        self.bytes = 0;
    }
}

#[derive(Default)]
pub struct Queue {
    pub buffer: Buffer,
    /// A dropped record uses up its number too, so that a reader sees the gap.
    next_sequence: u64,
    pub dropped: u64,
}

impl Queue {
    pub fn new() -> Self {
        Self { buffer: Buffer::new(), ..Self::default() }
    }

    /// True when this record brings the queue to a quarter of its limit.
    #[inline]
    pub fn push(&mut self, record: Record, blocks: impl ExactSizeIterator<Item = Id>) -> bool {
        let (buffer, sequence) = (&mut self.buffer, self.next_sequence);
        self.next_sequence += 1;
        let bytes = buffer.bytes + size_of::<Entry>() + record.heap_bytes() + blocks.len() * size_of::<Id>();
        if bytes > MAX_BYTES {
            self.dropped += 1;
            return false;
        }
        buffer.entries.push(Entry { sequence, time: Instant::now(), record, blocks: blocks.len() });
        buffer.blocks.extend(blocks);
        // The writer's core read these lines last, and the next unlock would wait for them.
        let ends =
            (buffer.entries.as_ptr_range().end.cast::<u8>(), buffer.blocks.as_ptr_range().end.cast::<u8>());
        (1..=2).for_each(|line| prefetch(ends.0.wrapping_add(64 * line)));
        (1..=6).for_each(|line| prefetch(ends.1.wrapping_add(64 * line)));
        std::mem::replace(&mut buffer.bytes, bytes) < MAX_BYTES / 4 && bytes >= MAX_BYTES / 4
    }
}
