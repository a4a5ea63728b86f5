//! What a store and its tiers tell the counters and the recorder.

use std::{sync::Arc, time::Instant};

use xxhash_rust::xxh3::xxh3_64;

use super::{Batch, Item, Medium, Metadata, Outcome, Store, level::Level, tier::Items};
use crate::{
    Error, ErrorKind, Result,
    key::Name,
    op::Control,
    records::{
        Record, Source,
        action::{Action, Object},
        is_full,
        metric::{store, tier},
        note, note_action,
        record::{DirectoryConfig, Id, Removal, TierConfig},
    },
};

/// Reading the clock twice would add a tenth to a small batch in memory.
const LEAST_TIMED_BYTES: u64 = 64 << 10;

fn id(name: &[u8]) -> Id {
    Name::new(name).ok().and_then(Name::block_key).map_or_else(|| Id(xxh3_64(name)), |key| Id(key.tail()))
}

/// Half of a block's key stands for the rest, and for the tenant and the identity, so a replay's names have
/// the ids of the real ones.
pub(super) fn object_id(name: &[u8]) -> Id {
    Id(xxh3_64(Name::from_key_tail(name).unwrap_or(name)))
}

/// `hash` is the tier's, of a name.
pub(super) fn object_of(item: &Item<'_>, hash: impl Fn(&[u8]) -> u64) -> Object {
    let [hash, parent, group] = [Some(item.name), item.parent, item.group]
        .map(|name| Id(name.map_or(0, |name| hash(name.as_bytes()))));
    Object {
        id: object_id(item.name.as_bytes()),
        hash,
        parent,
        group,
        bytes: item.size,
        priority: item.priority,
    }
}

fn text(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into()
}

pub(super) struct StoreObserver(Source);

impl StoreObserver {
    pub fn new() -> Self {
        Self(Source::new(&store::PART, ""))
    }

    pub fn ran(&self, batch: Batch, items: &[Item<'_>]) {
        let (tally, cell) = (self.0.tally(), [store::LOOKUPS, store::GETS, store::PUTS][batch as usize]);
        items.iter().for_each(|item| _ = tally.add(cell.at(item.outcome as usize), 1));
    }
}

pub struct TierObserver {
    source: Source,
    label: String,
}

impl TierObserver {
    pub fn new(label: String) -> Arc<Self> {
        Arc::new(Self { source: Source::new(&tier::PART, &label), label })
    }

    pub fn opened(&self, medium: Medium, directory: Option<DirectoryConfig>) {
        self.source.describe(Record::Tier(Box::new(TierConfig {
            handle: self.source.handle,
            tier: self.label.clone(),
            medium: format!("{medium:?}").to_lowercase(),
            directory,
        })));
    }

    #[inline]
    pub fn acted(&self, action: impl FnOnce() -> Action) {
        note_action(self.source.handle, action);
    }

    /// Only a block's metadata is kept, since any other is the caller's and may hold anything.
    pub fn reserved(&self, item: &Item<'_>, hash: impl Fn(&[u8]) -> u64, time: u64, pin: Option<u32>) {
        if is_full() {
            let object = object_of(item, hash);
            if let (bytes, Metadata::MAX_BYTES) = item.metadata.padded()
                && item.name.block_key().is_some()
            {
                self.acted(|| Action::Describe { hash: object.hash, steps: bytemuck::cast(bytes) });
            }
            self.acted(|| Action::Reserve { time, object, pin });
        }
    }

    #[inline]
    pub fn read(&self, bytes: u64) {
        self.source.tally().add(tier::READ, 1).add(tier::READ_BYTES, bytes);
    }

    /// `has_returned` says that the policy remembered evicting it.
    pub fn stored(&self, name: &[u8], bytes: u64, has_returned: bool) {
        let tally = self.source.tally().add(tier::WRITTEN, 1).add(tier::WRITTEN_BYTES, bytes);
        tally.add(tier::RETURNED, (has_returned && Name::from_key_tail(name).is_some()).into());
        if is_full() {
            note(|| Record::Put { handle: self.source.handle, id: id(name), bytes });
        }
    }

    pub fn moved(&self, from: &Self, item: &Item<'_>) {
        self.source.tally().add(tier::MOVED, 1);
        if is_full() {
            let (handle, from) = (self.source.handle, from.source.handle);
            note(|| Record::Move { handle, from, id: id(item.name.as_bytes()), bytes: item.size });
        }
    }

    pub fn evicted(&self, name: &[u8], bytes: u64, cause: Removal) {
        self.source.tally().add(tier::EVICTED.at(cause as usize), 1).add(tier::EVICTED_BYTES, bytes);
        if is_full() {
            note(|| Record::Remove { handle: self.source.handle, id: id(name), bytes, cause });
        }
    }

    /// The selector is left out, since a prefix is the caller's text and may hold anything.
    pub fn purged(&self, count: u64) {
        note(|| Record::Purge { handle: self.source.handle, count });
        self.source.tally().add(tier::PURGED, count);
    }

    #[cold]
    pub fn refused(&self, name: &[u8], outcome: Outcome) -> Outcome {
        let (series, cause) =
            if outcome == Outcome::WriteLimit { (1, "write limit") } else { (0, "no room") };
        note(|| Record::Refusal {
            handle: self.source.handle,
            cause: cause.into(),
            object: Some(text(name)),
        });
        self.source.tally().add(tier::REFUSED.at(series), 1);
        outcome
    }

    /// An object, or with no name, entries of a directory's table.
    #[cold]
    pub fn damaged(&self, name: Option<&[u8]>, count: u64) {
        note(|| Record::Damage {
            handle: self.source.handle,
            object: name.map(text),
            id: name.map(id),
            count,
        });
        self.source.tally().add(tier::DAMAGED, count);
    }

    /// A server that refuses its password is a fault, though the caller is told of bad input.
    pub fn not_opened(&self, error: &Error) {
        // No `tier` record will say which it is.
        note(|| Record::Fault { handle: self.source.handle, cause: format!("tier {}: {error}", self.label) });
        self.source.tally().add(tier::FAILURES.at(0), 1);
    }

    /// A caller's own cancel or bad input is no fault of the tier.
    #[cold]
    pub fn failed(&self, error: &Error) {
        use ErrorKind::{Cancelled, Invalid, Limit, Timeout, Unsupported};
        if !matches!(error.kind(), Cancelled | Invalid | Limit | Unsupported) {
            note(|| Record::Fault { handle: self.source.handle, cause: error.to_string() });
            self.source.tally().add(tier::FAILURES.at((error.kind() == Timeout).into()), 1);
        }
    }

    pub fn breaker_opened(&self, cause: &Error) {
        note(|| Record::Breaker { handle: self.source.handle, open: true, cause: Some(cause.to_string()) });
        self.source.tally().add(tier::TRIPS, 1).add(tier::DOWN, 1);
    }

    pub fn breaker_closed(&self) {
        note(|| Record::Breaker { handle: self.source.handle, open: false, cause: None });
        self.forget_breaker();
    }

    /// The connection ends with its breaker open.
    pub fn forget_breaker(&self) {
        self.source.tally().subtract(tier::DOWN, 1);
    }

    pub fn writes_behind(&self, queued: usize, finished: usize, dropped: usize) {
        let tally = self.source.tally().add(tier::DROPPED_WRITES, dropped as u64);
        tally.add(tier::QUEUED_WRITES, queued as u64).subtract(tier::QUEUED_WRITES, finished as u64);
    }
}

impl Store {
    pub(crate) fn tier_handles(&self) -> Vec<u32> {
        self.0.stack.levels.iter().map(|level| level.observer.source.handle).collect()
    }
}

/// A directory tells of each object itself, since it alone knows a duplicate or a pinned read. A server's
/// objects are known by their outcomes.
impl Level {
    fn timed(self: &Arc<Self>, batch: Batch, items: &mut Items<'_, '_>, control: &Control) -> Result<()> {
        let is_put = batch == Batch::Put;
        self.run(items, |tier, items| {
            let bytes = || items.iter().fold(0u64, |sum, item| sum.saturating_add(item.bytes.len()));
            let start = (self.medium != Medium::Memory || bytes() >= LEAST_TIMED_BYTES).then(Instant::now);
            let result = if is_put { tier.put(items, control) } else { tier.get(items, control) };
            start.map(|start| {
                self.observer.source.tally().time(tier::TIME.at(is_put.into()), start.elapsed())
            });
            for item in items.iter().filter(|_| self.local.is_none()) {
                let hash = |name: &[u8]| object_id(name).0;
                match item.outcome {
                    Outcome::Done if is_put => {
                        self.observer.stored(item.name.as_bytes(), item.size, false);
                        self.observer.reserved(item, hash, 0, None);
                    }
                    Outcome::Done => {
                        self.observer.read(item.size);
                        self.observer.acted(|| Action::Use {
                            time: 0,
                            object: object_of(item, hash),
                            pin: None,
                        });
                    }
                    Outcome::NoRoom => _ = self.observer.refused(item.name.as_bytes(), item.outcome),
                    _ => {}
                }
            }
            result
        })
    }

    pub(super) fn get(self: &Arc<Self>, items: &mut Items<'_, '_>, control: &Control) -> Result<()> {
        self.timed(Batch::Get, items, control)
    }

    pub(super) fn put(self: &Arc<Self>, items: &mut Items<'_, '_>, control: &Control) -> Result<()> {
        self.timed(Batch::Put, items, control)
    }

    /// Puts objects that were read from another level.
    pub(super) fn copy_from(
        self: &Arc<Self>,
        source: &Self,
        items: &mut Items<'_, '_>,
        control: &Control,
    ) -> Result<()> {
        let result = self.put(items, control);
        let copied = items.iter().filter(|item| item.outcome == Outcome::Done);
        copied.for_each(|item| self.observer.moved(&source.observer, item));
        result
    }

    /// Tells of the damage that any batch on a server met.
    pub(super) fn note_damage(&self, items: &Items<'_, '_>) {
        let damaged = items.iter().filter(|item| item.outcome == Outcome::Damaged);
        damaged.for_each(|item| self.observer.damaged(Some(item.name.as_bytes()), 1));
    }
}
