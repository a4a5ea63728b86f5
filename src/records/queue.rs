//! Records on their way to the writer. The lock is held only to copy one in, or to swap two buffers.

use std::{mem::discriminant, time::Instant};

use super::{Record, action::Action, record::Id};
use crate::sys::prefetch::prefetch;

pub const MAX_BYTES: usize = 16 << 20;
/// So that a record of them fits in the smallest file.
const ACTIONS_PER_RECORD: usize = 256;

struct Entry {
    sequence: u64,
    time: Instant,
    record: Record,
    /// How many blocks or actions it has.
    count: usize,
}

/// The records' blocks lie in one list and their actions in another, so that adding a record allocates nothing.
#[derive(Default)]
pub struct Buffer {
    entries: Vec<Entry>,
    blocks: Vec<Id>,
    actions: Vec<Action>,
    bytes: usize,
}

impl Buffer {
    /// With room for the most that it may hold, so that no push moves it. Only what is used takes memory.
    pub fn new() -> Self {
        let entries = Vec::with_capacity(MAX_BYTES / size_of::<Entry>() + 1);
        let blocks = Vec::with_capacity(MAX_BYTES / size_of::<Id>());
        Self { entries, blocks, actions: Vec::with_capacity(MAX_BYTES / size_of::<Action>()), bytes: 0 }
    }

    /// Empties it, and gives each record with its sequence number and time.
    pub fn drain(&mut self, mut take: impl FnMut(u64, Instant, &Record)) {
        let (mut blocks, mut actions) = (&self.blocks[..], &self.actions[..]);
        for Entry { sequence, time, mut record, count } in self.entries.drain(..) {
            if let Record::Actions { actions: own, .. } = &mut record {
                own.extend(actions.split_off(..count).unwrap_or_default());
            } else if let Some(own) = record.blocks_mut() {
                own.extend(blocks.split_off(..count).unwrap_or_default());
            }
            take(sequence, time, &record);
        }
        self.blocks.clear();
        self.actions.clear();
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

    /// Drops a record if its bytes do not fit. Otherwise says whether they bring the queue to a quarter of
    /// its limit.
    #[inline]
    fn charge(&mut self, bytes: usize) -> Option<bool> {
        let bytes = self.buffer.bytes + bytes;
        if bytes > MAX_BYTES {
            self.next_sequence += 1;
            self.dropped += 1;
            return None;
        }
        Some(std::mem::replace(&mut self.buffer.bytes, bytes) < MAX_BYTES / 4 && bytes >= MAX_BYTES / 4)
    }

    #[inline]
    fn add(&mut self, record: Record, time: Instant, count: usize) {
        self.buffer.entries.push(Entry { sequence: self.next_sequence, time, record, count });
        self.next_sequence += 1;
        prefetch_end(&self.buffer.entries, 3);
    }

    /// True when the writer should hurry.
    #[inline]
    pub fn push(&mut self, record: Record, blocks: impl ExactSizeIterator<Item = Id>) -> bool {
        let bytes = size_of::<Entry>() + record.heap_bytes() + blocks.len() * size_of::<Id>();
        let Some(is_urgent) = self.charge(bytes) else { return false };
        self.add(record, Instant::now(), blocks.len());
        self.buffer.blocks.extend(blocks);
        prefetch_end(&self.buffer.blocks, 6);
        is_urgent
    }

    /// As `push`, but it joins the last record where it can, and then reads no clock.
    #[inline]
    pub fn push_action(&mut self, handle: u32, action: Action) -> bool {
        let (buffer, needs_stamp) = (&self.buffer, action.needs_stamp());
        let last = buffer.entries.last();
        let joins = last.is_some_and(|last| {
            matches!(last.record, Record::Actions { handle: its, .. } if its == handle)
                && last.count < ACTIONS_PER_RECORD
                && (!needs_stamp || buffer.actions.last().map(discriminant) == Some(discriminant(&action)))
        });
        let time = last.map(|last| last.time).filter(|_| !needs_stamp);
        let bytes = size_of::<Action>() + if joins { 0 } else { size_of::<Entry>() };
        let Some(is_urgent) = self.charge(bytes) else { return false };
        match self.buffer.entries.last_mut().filter(|_| joins) {
            Some(last) => last.count += 1,
            None => {
                let record = Record::Actions { handle, actions: Vec::new() };
                self.add(record, time.unwrap_or_else(Instant::now), 1);
            }
        }
        self.buffer.actions.push(action);
        prefetch_end(&self.buffer.actions, 3);
        is_urgent
    }
}

/// The writer's core read these lines last, and the next unlock would wait for them.
#[inline]
fn prefetch_end<T>(list: &[T], lines: usize) {
    let end = list.as_ptr_range().end.cast::<u8>();
    (1..=lines).for_each(|line| prefetch(end.wrapping_add(64 * line)));
}
