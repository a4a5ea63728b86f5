//! What a cache tells the counters and the recorder. It counts once a call, never once a block.

use std::{fmt::Write, ops::Range, sync::Arc};

use super::{Cache, CacheOptions, Marks, Match, Placed, Sequence, Stop, sequence::Content};
use crate::{
    Error,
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

impl Observer {
    pub fn new(digest: IdentityDigest) -> Self {
        Self(Source::new(&cache::PART, &digest.to_string()))
    }

    /// `blocks` is what the query left to find, and `started` the call's clock if it may take long.
    #[inline]
    pub fn acquired(
        &self,
        content: &Content,
        blocks: Range<usize>,
        found: &Match,
        started: Option<&Control>,
    ) {
        let (chain, tally) = (&content.chain, self.0.tally());
        let (size, resident) = (chain.block_tokens(), found.resident_tokens);
        let miss = match found.stop {
            Stop::Complete => None,
            Stop::Missing => Some(Miss::Missing),
            Stop::Deadline => Some(Miss::Deadline),
            Stop::TierDown => Some(Miss::TierDown),
        };
        let known = blocks.start * size;
        tally.add(cache::REQUESTS, 1).add(cache::HITS, (found.n_tokens > known).into());
        tally.add(cache::REUSED.at(0), resident.saturating_sub(known) as u64);
        tally.add(cache::REUSED.at(1), found.n_tokens.saturating_sub(resident) as u64);
        if let Some(miss) = miss {
            let lost = (blocks.end * size).saturating_sub(found.n_tokens) as u64;
            tally.add(cache::MISSED.at(miss as usize), 1).add(cache::LOST.at(miss as usize), lost);
        }
        started.map(|control| tally.time(cache::ACQUIRE_TIME, control.elapsed()));
        if is_full() {
            let request = Request {
                handle: self.0.handle,
                block_tokens: size as u32,
                known: (resident / size) as u32,
                matched: (found.n_tokens / size) as u32,
                paged: (found.n_tokens / size) as u32,
                wanted: blocks.end as u32,
                miss,
                blocks: Vec::new(),
            };
            note_blocks(
                Record::Request(request),
                chain.digests(chain.blocks())[..chain.blocks()].iter().map(id),
            );
        }
    }

    /// Tokens that an acquire had matched could not be read.
    #[cold]
    pub fn lost_to_damage(&self, tokens: usize) {
        let (series, tokens) = (Miss::Damaged as usize, tokens as u64);
        note(|| Record::Loss { handle: self.0.handle, tokens });
        self.0.tally().add(cache::MISSED.at(series), 1).add(cache::LOST.at(series), tokens);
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

    /// The store's tiers count these, and tell of what they refuse.
    pub fn saved(&self, content: &Content, blocks: Range<usize>, accepted: usize, priority: i8) {
        if is_full() && !blocks.is_empty() {
            let publish = Publish { accepted: accepted as u32, priority, ..Publish::default() };
            self.note_publish(
                content,
                &content.chain.digests(blocks.end)[..blocks.end],
                blocks.start,
                publish,
            );
        }
    }

    /// The keys come tails first, and are read only at the full level.
    #[inline]
    pub fn leaving(&self, why: Leaving, keys: impl ExactSizeIterator<Item = Key>, left: Remainder) {
        let (count, handle) = (keys.len() as u64, self.0.handle);
        let (cause, cell) = match why {
            Leaving::ForRoom(_) | Leaving::Displaced => (Removal::Room, cache::EVICTED.at(0)),
            Leaving::Asked => (Removal::Asked, cache::EVICTED.at(1)),
            Leaving::Purged => (Removal::Purged, cache::PURGED),
        };
        if is_full() && count > 0 {
            let classes = if let Leaving::ForRoom(classes) = why { classes } else { u64::MAX };
            let (displaced, pinned, left) =
                (why == Leaving::Displaced, left.pinned as u32, left.blocks as u32);
            let evict = Evict { handle, cause, displaced, left, pinned, classes, blocks: Vec::new() };
            note_blocks(Record::Evict(evict), keys.map(|key| Id(key.tail())));
        }
        if why == Leaving::Purged {
            note(|| Record::Purge { handle, count });
        }
        self.0.tally().add(cell, count);
    }

    #[cold]
    fn refuse(&self, cause: std::fmt::Arguments<'_>) {
        note(|| Record::Refusal { handle: self.0.handle, cause: cause.to_string(), object: None });
    }

    #[cold]
    pub fn refused_lease(&self, cause: &Error) {
        self.refuse(format_args!("{cause}"));
        self.0.tally().add(cache::REFUSED_LEASES, 1);
    }

    pub fn expired(&self, leases: usize) {
        if leases > 0 {
            note(|| Record::Expiry { handle: self.0.handle, leases: leases as u64 });
            self.0.tally().add(cache::EXPIRED_LEASES, leases as u64);
        }
    }

    #[cold]
    pub fn offload_failed(&self, what: &str, cause: &Error) {
        tracing::warn!("{what}: {cause}");
        note(|| Record::Fault { handle: self.0.handle, cause: format!("{what}: {cause}") });
        self.0.tally().add(cache::FAILED_OFFLOADS, 1);
    }
}

impl Cache {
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
        let source = &self.observer.0;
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
