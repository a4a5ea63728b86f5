//! What a cache tells the counters and the recorder. It counts once a call, never once a block.

use std::{
    fmt::{self, Write},
    ops::Range,
    sync::Arc,
};

use super::{Cache, CacheOptions, Marks, Match, Model, Placed, Sequence, Stop, sequence::Content};
use crate::{
    Error, ErrorKind,
    key::{Digest, Identity, IdentityDigest, Key},
    op::Control,
    records::{
        Record, Source, is_full,
        metric::cache,
        note, note_blocks,
        record::{CacheConfig, Evict, Id, Miss, Publish, Removal, Request},
    },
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

/// What is left after an eviction.
pub(super) struct Remainder {
    pub blocks: usize,
    pub pinned: usize,
}

/// Why resident blocks go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Leaving {
    /// The engine asked for room among these classes.
    ForRoom(u64),
    Displaced,
    Asked,
    Purged,
}

pub(super) struct Observer(Source);

impl fmt::Debug for Observer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "handle {}", self.0.handle)
    }
}

impl Observer {
    pub fn new(digest: IdentityDigest) -> Self {
        Self(Source::new(&cache::PART, &digest.to_string()))
    }

    /// `blocks` is what the query left to find.
    #[inline]
    fn acquired(&self, content: &Content, blocks: Range<usize>, found: &Match) {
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
                known: (resident / size) as u32,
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

    fn note_publish(&self, content: &Content, digests: &[Digest], first: usize, publish: Publish) {
        let (parent, length) = (digests[..first].last().map(id), content.chain.blocks() as u32);
        let publish = Publish { handle: self.0.handle, first: first as u32, parent, length, ..publish };
        note_blocks(Record::Publish(publish), digests[first..].iter().map(id));
    }

    /// The pages were for the blocks of `digests` from `first` on, and the sequence held `held` before.
    #[inline]
    pub fn placed(
        &self,
        content: &Content,
        digests: &[Digest],
        (first, held): (usize, usize),
        marks: Marks,
        placed: &Placed,
    ) {
        let accepted = placed.duplicates + placed.stored;
        let refused = digests.len() - first - accepted;
        self.0.tally().add(cache::PUBLISHED, placed.stored as u64).add(cache::REFUSED, refused as u64);
        if is_full() {
            let (held, accepted, Marks { classes, priority }) = (held as u32, accepted as u32, marks);
            let publish = Publish { held, resident: true, accepted, priority, classes, ..Publish::default() };
            self.note_publish(content, digests, first, publish);
        }
        if refused > 0 {
            self.refuse(format_args!("{refused} blocks found no room, or no resident parent"));
        }
    }

    /// The store's tiers count these, and tell of what they take or refuse.
    pub fn saving(&self, content: &Content, blocks: Range<usize>, priority: i8) {
        if is_full() && !blocks.is_empty() {
            let (digests, publish) =
                (content.chain.digests(blocks.end), Publish { priority, ..Publish::default() });
            self.note_publish(content, &digests[..blocks.end], blocks.start, publish);
        }
    }

    /// The keys come tails first, and are read only at the full level.
    #[inline]
    pub fn leaving(&self, why: Leaving, mut keys: impl ExactSizeIterator<Item = Key>, left: Remainder) {
        let cause = match why {
            Leaving::ForRoom(_) | Leaving::Displaced => Removal::Room,
            Leaving::Asked => Removal::Asked,
            Leaving::Purged => Removal::Purged,
        };
        if cause != Removal::Purged {
            self.0.tally().add(cache::EVICTED.at(cause as usize), keys.len() as u64);
        }
        while is_full() && keys.len() > 0 {
            let classes = if let Leaving::ForRoom(classes) = why { classes } else { u64::MAX };
            let (displaced, pinned, left) =
                (why == Leaving::Displaced, left.pinned as u32, left.blocks as u32);
            let evict =
                Evict { handle: self.0.handle, cause, displaced, left, pinned, classes, blocks: Vec::new() };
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
        blocks: Range<usize>,
        found: Result<&Match, &Error>,
        control: &Control,
    ) {
        let (observer, content) = (&self.model.observer, &*sequence.content);
        let failed = |stop| Match::of(blocks.start * self.block_tokens(), stop);
        match found.map_err(|error| (error.kind(), error)) {
            Ok(found) => observer.acquired(content, blocks, found),
            Err((ErrorKind::Busy, error)) => observer.refused_lease(error),
            // Where nothing else could have served, a tier that is down fails the call.
            Err((ErrorKind::Io, _)) => observer.acquired(content, blocks.clone(), &failed(Stop::TierDown)),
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
            hybrid: self.model.is_hybrid(),
            has_store: self.store.is_some(),
            resident_blocks: self.resident.as_ref().map_or(0, |resident| resident.capacity as u64),
            policy: resident.as_ref().map(|options| options.policy.name().into()),
        })));
    }
}

impl Sequence {
    /// For a replay: gives the blocks the keys that a recording has, so that the policy meets the same hashes.
    /// Such keys name no tokens, so nothing may be stored under them. What the sequence holds must stay a prefix.
    pub fn set_recorded_keys(&mut self, tails: &[u64]) {
        Arc::make_mut(&mut self.content).chain.set_key_tails(tails);
    }
}
