//! What a cache tells the counters and the recorder. It counts once a call, never once a block.

use std::{
    fmt::{self, Write},
    ops::Range,
};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    Accept, Cache, CacheOptions, Lease, Marks, Match, Model, Offload, Placed, Query, Sequence, Stop,
    progress::Progress, sequence::Content,
};
use crate::{
    Error, ErrorKind, Result,
    key::{Digest, Identity, IdentityDigest, Key, Provenance, Space, Tenant},
    op::Control,
    records::{
        Record, Source,
        action::Action,
        is_full,
        metric::cache,
        note, note_action, note_blocks,
        record::{
            CacheConfig, Evict, Exact, Id, Miss, Origins, Publish, Removal, Request, ResidentConfig,
            SpaceConfig,
        },
    },
    store::Store,
    sys,
};

const LONGEST_SHOWN_VALUE: usize = 64;
/// A larger eviction takes several records, so that each fits in the smallest file.
const BLOCKS_PER_EVICT: usize = 4096;

#[inline]
fn id(digest: &Digest) -> Id {
    Id(Key::from(digest).tail())
}

/// An identity's value for a reader: short text, a number as the C++ wrapper passes it, or else a digest.
fn shown(value: &[u8]) -> String {
    let is_plain = |text: &&str| text.len() <= LONGEST_SHOWN_VALUE && !text.contains(char::is_control);
    match (str::from_utf8(value).ok().filter(is_plain), <[u8; 8]>::try_from(value)) {
        (Some(text), _) => text.into(),
        (_, Ok(word)) if i64::from_le_bytes(word).unsigned_abs() < 1 << 52 => {
            i64::from_le_bytes(word).to_string()
        }
        (_, Ok(word)) if f64::from_le_bytes(word).is_normal() => format!("{:?}", f64::from_le_bytes(word)),
        _ => format!("#{}", &blake3::hash(value).to_hex()[..16]),
    }
}

/// The origins of some blocks, each from where it first differs.
fn origins(provenance: &Provenance, blocks: Range<usize>, block_tokens: usize) -> Origins {
    let mut steps = Vec::new();
    for start in blocks.map(|block| block * block_tokens) {
        let digest = bytemuck::cast(provenance.origin(start + block_tokens).steps);
        if steps.last().is_none_or(|&(_, last)| last != digest) {
            steps.push((start as u32, digest));
        }
    }
    Origins { steps, tainted_from: provenance.tainted_from().map(|first| first as u32) }
}

#[cold]
fn exact(sequence: &Sequence, step_tokens: usize) -> Box<Exact> {
    let (progress, size) = (sequence.progress.lock(), sequence.content.model.block_tokens);
    let (provenance, taken) = (&progress.provenance, progress.longest());
    let mut origins = origins(provenance, 0..taken / size, size);
    // The steps that it has yet to take are chained to this.
    origins.steps.push((taken as u32, bytemuck::cast(provenance.origin(taken + 1).steps)));
    let n_tokens = sequence.n_tokens() as u32;
    Box::new(Exact { n_tokens, taken_tokens: taken as u32, step_tokens: step_tokens as u64, origins })
}

/// Pages for some blocks of a space, from a sequence or a lease that held `held` blocks before.
pub(super) struct Offer {
    pub space: u32,
    pub held: usize,
    pub blocks: Range<usize>,
    pub marks: Marks,
}

/// Why resident blocks go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Leaving {
    /// The engine asked for room.
    ForRoom,
    Displaced,
    Asked,
    Purged,
}

/// The number is random, so that a tenant's stand-in says nothing of its salt.
pub(super) struct Observer(Source, u64);

impl fmt::Debug for Observer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "handle {}", self.0.handle)
    }
}

impl Observer {
    pub fn new(digest: IdentityDigest) -> Self {
        Self(Source::new(&cache::PART, &digest.to_string()), sys::host::random().unwrap_or_default())
    }

    #[inline]
    pub fn tenant(&self, tenant: Tenant) -> u32 {
        xxh3_64_with_seed(&tenant.0, self.1) as u32
    }

    #[inline]
    pub fn acted(&self, action: impl FnOnce() -> Action) {
        note_action(self.0.handle, action);
    }

    /// `blocks` is what the query left to find.
    #[inline]
    fn acquired(
        &self,
        sequence: &Sequence,
        (query, blocks): (Query, Range<usize>),
        found: &Match,
        holder: u32,
    ) {
        let content = &*sequence.content;
        let (chain, tally) = (&content.chain, self.0.tally());
        let (size, resident) = (chain.block_tokens(), found.resident_tokens);
        let miss = match found.stop {
            Stop::Complete => None,
            Stop::Missing => Some(Miss::Missing),
            Stop::NoCheckpoint => Some(Miss::NoCheckpoint),
            Stop::Tainted => Some(Miss::Tainted),
            Stop::NotCacheable => Some(Miss::NotCacheable),
            Stop::Deadline => Some(Miss::Deadline),
            Stop::TierDown => Some(Miss::TierDown),
        };
        let (known, wanted) = (blocks.start * size, blocks.end * size);
        tally.add(cache::REQUESTS, 1).add(cache::HITS, (found.n_tokens > known).into());
        tally.add(cache::REUSED.at(0), resident.saturating_sub(known) as u64);
        tally.add(cache::REUSED.at(1), found.n_tokens.saturating_sub(resident) as u64);
        if let Some(miss) = miss {
            // No checkpoint would have served beyond the paged spaces.
            let end = if miss == Miss::NoCheckpoint { found.paged_tokens.min(wanted) } else { wanted };
            tally.add(cache::MISSED.at(miss as usize), 1);
            tally.add(cache::LOST.at(miss as usize), end.saturating_sub(found.n_tokens) as u64);
            tally.add(cache::LOST.at(Miss::Missing as usize), (wanted - end) as u64);
        }
        if is_full() {
            let has_paged = content.model.spine.is_some();
            let request = Request {
                handle: self.0.handle,
                block_tokens: size as u32,
                holder,
                tenant: self.tenant(content.tenant),
                shard: query.shard,
                best_effort: query.accept == Accept::BestEffort,
                exact: match query.accept {
                    Accept::Exact { step_tokens } => Some(exact(sequence, step_tokens)),
                    _ => None,
                },
                known: (resident.max(known) / size) as u32,
                matched: (found.n_tokens / size) as u32,
                paged: if has_paged { found.paged_tokens / size } else { blocks.end } as u32,
                wanted: blocks.end as u32,
                miss,
                blocks: Vec::new(),
            };
            let whole = chain.blocks();
            note_blocks(Record::Request(request), chain.digests(whole)[..whole].iter().map(id));
        }
    }

    fn note_publish(&self, content: &Content, listed: Range<usize>, publish: Publish) {
        let (start, length) = (listed.start as u32, content.chain.blocks() as u32);
        let publish =
            Publish { handle: self.0.handle, tenant: self.tenant(content.tenant), start, length, ..publish };
        note_blocks(Record::Publish(publish), content.chain.digests(listed.end)[listed].iter().map(id));
    }

    fn note_offer(
        &self,
        content: &Content,
        provenance: &Provenance,
        offer: Offer,
        placed: &Placed,
        by: Publish,
    ) {
        let Offer { space, held, blocks, marks: Marks { classes, priority } } = offer;
        let (listed, size) = (blocks.start.min(held)..blocks.end, content.model.block_tokens);
        let accepted = match placed.duplicates + placed.stored {
            0 => 0,
            taken => (blocks.start - listed.start + taken) as u32,
        };
        let origins = (!provenance.is_plain()).then(|| Box::new(origins(provenance, listed.clone(), size)));
        let first = blocks.start as u32;
        let publish = Publish { space, first, resident: true, accepted, priority, classes, origins, ..by };
        self.note_publish(content, listed, publish);
    }

    #[inline]
    pub fn published(&self, content: &Content, progress: &mut Progress, offer: Offer, placed: &Placed) {
        if is_full() {
            let by = Publish { holder: progress.tag.issue(self.0.handle), ..Publish::default() };
            self.note_offer(content, &progress.provenance, offer, placed, by);
        }
    }

    pub fn fetched(&self, lease: &Lease, offer: Offer, placed: &Placed) {
        if is_full() {
            let by = Publish { holder: lease.tag.number(), fetched: true, ..Publish::default() };
            self.note_offer(&lease.content, &lease.provenance, offer, placed, by);
        }
    }

    /// Counts what became of some blocks of the first paged space.
    #[inline]
    pub fn placed(&self, offered: usize, placed: &Placed, returned: usize) {
        let refused = offered - placed.duplicates - placed.stored;
        let tally = self.0.tally().add(cache::PUBLISHED, placed.stored as u64);
        tally.add(cache::RETURNED, returned as u64).add(cache::REFUSED, refused as u64);
        if refused > 0 {
            self.refuse(format_args!("{refused} blocks found no room, or no resident parent"));
        }
    }

    /// The store's tiers count these, and tell of what they take or refuse.
    pub fn saving(&self, content: &Content, (space, blocks): (u32, Range<usize>), priority: i8) {
        if is_full() && !blocks.is_empty() {
            let publish = Publish { space, first: blocks.start as u32, priority, ..Publish::default() };
            self.note_publish(content, blocks, publish);
        }
    }

    /// The keys come tails first, and are read only at the full level.
    #[inline]
    pub fn leaving(&self, why: Leaving, mut keys: impl ExactSizeIterator<Item = Key>) {
        let cause = match why {
            Leaving::ForRoom | Leaving::Displaced => Removal::Room,
            Leaving::Asked => Removal::Asked,
            Leaving::Purged => Removal::Purged,
        };
        if cause != Removal::Purged {
            self.0.tally().add(cache::EVICTED.at(cause as usize), keys.len() as u64);
        }
        while is_full() && keys.len() > 0 {
            let displaced = why == Leaving::Displaced;
            let evict = Evict { handle: self.0.handle, cause, displaced, blocks: Vec::new() };
            let mut some = keys.by_ref().take(BLOCKS_PER_EVICT);
            note_blocks(Record::Evict(evict), some.by_ref().map(|key| Id(key.tail())));
            // A record that was dropped has left its keys unread.
            some.for_each(drop);
        }
    }

    pub fn purged(&self, count: u64) {
        note(|| Record::Purge { handle: self.0.handle, count });
        self.0.tally().add(cache::PURGED, count);
    }

    #[cold]
    fn refuse(&self, cause: fmt::Arguments<'_>) {
        note(|| Record::Refusal { handle: self.0.handle, cause: cause.to_string(), object: None });
    }

    #[cold]
    fn refused_lease(&self, cause: &Error) {
        self.refuse(format_args!("{cause}"));
        self.0.tally().add(cache::REFUSED_LEASES, 1);
    }

    pub fn expired(&self, leases: usize) {
        note(|| Record::Expiry { handle: self.0.handle, leases: leases as u64 });
        self.0.tally().add(cache::EXPIRED_LEASES, leases as u64);
    }

    #[cold]
    pub fn offload_failed(&self, what: &str, cause: &Error) {
        tracing::warn!("{what}: {cause}");
        note(|| Record::Fault { handle: self.0.handle, cause: format!("{what}: {cause}") });
        self.0.tally().add(cache::FAILED_OFFLOADS, 1);
    }
}

impl Model {
    /// A part of a match of `n_tokens` could not be read. A hybrid model then resumes from nothing.
    #[cold]
    pub(super) fn lost_to_damage(&self, n_tokens: usize, block: usize) {
        let kept = if self.is_hybrid() { 0 } else { block * self.block_tokens };
        let (series, tokens, source) =
            (Miss::Damaged as usize, n_tokens.saturating_sub(kept) as u64, &self.observer.0);
        if tokens > 0 {
            note(|| Record::Loss { handle: source.handle, tokens });
            source.tally().add(cache::MISSED.at(series), 1).add(cache::LOST.at(series), tokens);
        }
    }
}

impl Cache {
    /// `blocks` is what the query left to find.
    #[inline]
    pub(super) fn tell_of_acquire(
        &self,
        sequence: &Sequence,
        (query, blocks): (Query, Range<usize>),
        result: &mut Result<(Match, Lease)>,
        control: &Control,
    ) {
        let observer = &self.model.observer;
        match result.as_mut().map_err(|error| (error.kind(), error)) {
            Ok((found, lease)) => {
                let may_hold = is_full() && self.resident.is_some();
                let holder = if may_hold { lease.tag.issue(observer.0.handle) } else { 0 };
                observer.acquired(sequence, (query, blocks), found, holder);
            }
            Err((ErrorKind::Busy, error)) => observer.refused_lease(error),
            // Where nothing else could have served, a tier that is down fails the call.
            Err((ErrorKind::Io, _)) => {
                let failed = Match::of(blocks.start * self.block_tokens(), Stop::TierDown);
                observer.acquired(sequence, (query, blocks), &failed, 0);
            }
            Err(_) => {}
        }
        // Without a store there is nothing to wait for, and reading the clock would be a part of the time.
        if self.store.is_some() {
            observer.0.tally().time(cache::ACQUIRE_TIME, control.elapsed());
        }
    }

    pub(super) fn describe(&self, identity: &Identity) {
        let CacheOptions { block_tokens, shards, ref resident, .. } = self.options;
        let mut spaces = String::new();
        for space in &self.options.spaces {
            let _ = write!(
                spaces,
                "{}{:?} v{}",
                if spaces.is_empty() { "" } else { ", " },
                space.kind,
                space.version
            );
            if space.window_tokens > 0 {
                let _ = write!(spaces, " of {} tokens", space.window_tokens);
            }
        }
        let layout = |(index, space): (usize, &Space)| {
            let pages = resident.as_ref().map(|resident| &resident.pages[index]);
            let (n_pages, page_bytes) = pages.map_or((0, 0), |set| (set.n_pages, set.page_bytes));
            let &Space { kind, window_tokens, is_uncacheable: uncacheable, .. } = space;
            SpaceConfig { kind, window_tokens, uncacheable, n_pages, page_bytes }
        };
        let source = &self.model.observer.0;
        source.describe(Record::Cache(Box::new(CacheConfig {
            handle: source.handle,
            identity: self.identity().to_string(),
            fields: identity
                .fields()
                .map(|(name, value)| (name.escape_ascii().to_string(), shown(value)))
                .collect(),
            block_tokens,
            shards,
            spaces: spaces.to_lowercase(),
            layout: self.options.spaces.iter().enumerate().map(layout).collect(),
            tiers: self.store.as_ref().map(Store::tier_handles).unwrap_or_default(),
            resident: self.resident.as_ref().map(|resident| ResidentConfig {
                blocks: resident.capacity as u64,
                policy: resident.options.policy.name().into(),
                max_variants: resident.options.max_variants,
                writes_through: resident.options.offload == Offload::WriteThrough,
                writes_back: resident.options.offload == Offload::WriteBack,
            }),
        })));
    }
}
