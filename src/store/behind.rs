//! Writes that go behind. Each tier has its own backlog and thread, so a frozen one holds up no other.
//!
//! A backlog holds names, and the bytes are read from the tier that has them when their turn comes. What
//! has been evicted or purged by then is dropped.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{
        Arc,
        atomic::{Ordering::SeqCst, fence},
    },
};

use super::{
    Item, Label, Outcome,
    hold::Held,
    level::Level,
    observe::TierObserver,
    stack::{Refs, Stack},
};
use crate::{
    Result,
    op::{Control, Workers},
    sys::sync::{Condvar, Mutex},
};

/// Past this, newcomers are dropped. They are the tails of their chains.
const MAX_WAITING: usize = 1 << 16;
const BATCH_ITEMS: usize = 128;
/// A batch pins its objects, or holds copies of them.
const BATCH_BYTES: u64 = 32 << 20;

struct Write {
    label: Label,
    size: u64,
    /// The level that took or gave the object.
    source: usize,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Write>,
    accepted: u64,
    finished: u64,
    dropped: u64,
    is_draining: bool,
}

pub struct Backlog {
    state: Mutex<State>,
    changed: Condvar,
    writer: Workers,
    observer: Arc<TierObserver>,
}

impl Backlog {
    pub fn new(observer: Arc<TierObserver>) -> Self {
        let writer = Workers::new("kvloft-behind", 1);
        Self { state: Mutex::default(), changed: Condvar::new(), writer, observer }
    }

    /// How many writes are still to come, and how many were dropped.
    pub fn counts(&self) -> (u64, u64) {
        let state = self.state.lock();
        (state.accepted - state.finished, state.dropped)
    }

    /// Waits for the writes that were accepted before this call.
    pub fn flush(&self, control: &Control) -> Result<()> {
        let mut state = self.state.lock();
        let end = state.accepted;
        while state.finished < end {
            let late = format_args!("{} writes have not finished", end - state.finished);
            self.changed.wait_for(&mut state, control.next_wait().map_err(|error| error.within(late))?);
        }
        Ok(())
    }

    pub fn abandon(&self) {
        let count = std::mem::take(&mut self.state.lock().waiting).len();
        self.finish(count, 0);
    }

    fn finish(&self, count: usize, stored: usize) {
        self.observer.writes_behind(0, count, count - stored);
        let mut state = self.state.lock();
        state.finished += count as u64;
        state.dropped += (count - stored) as u64;
        self.changed.notify_all();
    }

    /// The oldest writes, or none when the thread should stop.
    fn next_batch(&self, most_bytes: u64) -> Vec<Write> {
        let mut state = self.state.lock();
        let (source, mut bytes) = (state.waiting.front().map(|write| write.source), 0);
        let fitting = state.waiting.iter().take(BATCH_ITEMS).take_while(|write| {
            bytes += write.size;
            Some(write.source) == source && (bytes <= most_bytes || bytes == write.size)
        });
        let count = fitting.count();
        state.is_draining = count > 0;
        state.waiting.drain(..count).collect()
    }
}

impl Stack {
    /// Has an object that lies in `source` copied to other levels.
    pub fn write_behind(self: &Arc<Self>, item: &Item<'_>, source: usize, targets: Range<usize>) {
        for target in targets {
            let backlog = &self.levels[target].backlog;
            let mut state = backlog.state.lock();
            if !state.is_draining {
                let stack = self.clone();
                state.is_draining = backlog.writer.spawn(move || stack.drain(target)).is_ok();
            }
            if state.is_draining && state.waiting.len() < MAX_WAITING {
                state.waiting.push_back(Write { label: Label::of(item), size: item.size, source });
                state.accepted += 1;
                backlog.observer.writes_behind(1, 0, 0);
            } else {
                state.dropped += 1;
                backlog.observer.writes_behind(0, 0, 1);
            }
        }
    }

    fn drain(self: &Arc<Self>, target: usize) {
        let level = &self.levels[target];
        let locals = self.levels.iter().flat_map(|level| &level.local);
        let most_bytes = locals.map(|local| local.capacity() / 8).fold(BATCH_BYTES, u64::min);
        while let batch @ [_, ..] = &level.backlog.next_batch(most_bytes)[..] {
            let mut items: Vec<_> = batch.iter().map(|write| write.label.item()).collect();
            // The time to write it to a slow disk or link comes on top.
            let bytes: u64 = batch.iter().map(|write| write.size).sum();
            let control = Control::new(self.timeout + std::time::Duration::from_secs(bytes >> 25));
            let copy =
                std::panic::AssertUnwindSafe(|| self.copy_to(level, &mut items, batch[0].source, &control));
            level.backlog.finish(batch.len(), std::panic::catch_unwind(copy).unwrap_or(0));
        }
    }

    /// Gives how many of the objects the level has afterwards.
    fn copy_to(
        self: &Arc<Self>,
        level: &Arc<Level>,
        items: &mut Vec<Item<'_>>,
        source: usize,
        control: &Control,
    ) -> usize {
        let _copying = level.copying.read();
        let note = |result: Result<()>| {
            result.unwrap_or_else(|error| tracing::debug!("a write behind failed: {error}"))
        };
        let count_done =
            |items: &[Item<'_>]| items.iter().filter(|item| item.outcome == Outcome::Done).count();
        note(level.run(&mut items.iter_mut().collect::<Refs<'_, '_>>(), |tier, items| {
            tier.contains(items, control)
        }));
        let there_before = count_done(items);
        items.retain(|item| matches!(item.outcome, Outcome::Missing | Outcome::Damaged));

        let is_source = |index, other: &Arc<Level>| {
            !Arc::ptr_eq(other, level) && (other.local.is_some() || index == source)
        };
        let epoch = self.epoch();
        let (held, result) = self.hold(items, is_source, None, control);
        note(result);
        let borrows: Vec<_> = held.iter().map(|held| held.as_ref()?.open(control).ok()?).collect();
        let found = items.drain(..).zip(&borrows).zip(&held);
        let (mut copies, origins): (Vec<_>, Vec<_>) = found
            .filter_map(|((item, borrow), held)| Some((borrow.as_ref()?.as_source(item), held.as_ref()?)))
            .unzip();
        note(level.copy_from(
            &self.levels[source],
            &mut copies.iter_mut().collect::<Refs<'_, '_>>(),
            control,
        ));
        // Another handle may have purged the source meanwhile, and this tier before it.
        let control = &Control::new(self.timeout);
        fence(SeqCst);
        // A server cannot say why an object has gone, but a purge of the stack shows in its directories.
        let may_be_purged = level.local.is_none() || self.epoch() != epoch;
        let mut sources: Vec<_> = copies.iter().map(|copy| Item::new(copy.name)).collect();
        if may_be_purged && origins.iter().any(|held| matches!(held, Held::Private(_))) {
            note(self.fall_through_some(
                &mut sources,
                |index, _| index == source,
                |_, other, items| other.run(items, |tier, items| tier.contains(items, control)),
            ));
        }
        for ((copy, origin), source) in copies.iter_mut().zip(origins).zip(sources) {
            let has_gone = match origin {
                Held::Local { pinned, .. } => !pinned.is_live(),
                Held::Private(_) => may_be_purged && source.outcome == Outcome::Missing,
            };
            if has_gone {
                copy.outcome = Outcome::Missing;
                // A reader may have promoted the copy by now.
                self.levels.iter().rev().for_each(|any| note(any.tier.remove(copy.name, control)));
            }
        }
        there_before + count_done(&copies)
    }
}
