//! A sequence's tokens, and the digests of its blocks, which are derived only as far as they are asked for.

use std::ops::Range;

use super::{
    Digest, Key, Media, Scope,
    encode::{Fields, Tag},
};
use crate::{
    Error, Result,
    error::ensure,
    sys::sync::{Mutex, MutexGuard},
};

const MAX_TOKENS: usize = 1 << 26;

#[derive(Debug)]
pub struct Chain {
    scope: Digest,
    block_tokens: usize,
    tokens: Vec<u32>,
    /// In order.
    media: Vec<Media>,
    /// No medium has more tokens.
    longest_medium: u64,
    digests: Mutex<Vec<Digest>>,
}

impl Clone for Chain {
    fn clone(&self) -> Self {
        let digests = Mutex::new(self.digests.lock().clone());
        Self { tokens: self.tokens.clone(), media: self.media.clone(), digests, ..*self }
    }
}

impl Chain {
    pub fn new(identity: &Digest, tokens: &[u32], scope: &Scope<'_>, block_tokens: usize) -> Result<Self> {
        let (digest, digests) = (scope.digest(identity)?, Mutex::default());
        let mut chain = Self {
            scope: digest,
            block_tokens,
            tokens: Vec::new(),
            media: Vec::new(),
            longest_medium: 0,
            digests,
        };
        chain.append(tokens, &scope.media).map(|()| chain)
    }

    /// The media must lie within the new tokens, so that no earlier key changes.
    pub fn append(&mut self, tokens: &[u32], media: &[Media]) -> Result<()> {
        let (start, end) = (self.tokens.len() as u64, (self.tokens.len() + tokens.len()) as u64);
        ensure!(end <= MAX_TOKENS as u64, Limit, "the sequence has {end} tokens; the limit is {MAX_TOKENS}");
        Scope::check_parts(self.media.len() + media.len(), "media")?;
        for &Media { position, n_tokens, .. } in media {
            ensure!(
                n_tokens > 0 && position >= start && position.saturating_add(n_tokens) <= end,
                Invalid,
                "media of {n_tokens} tokens at {position} does not lie within tokens {start} to {end}"
            );
        }
        let room = self.tokens.try_reserve(tokens.len());
        room.map_err(|cause| Error::io(format_args!("hold {end} tokens"), cause))?;
        let known = self.media.len();
        self.media.extend(media);
        self.longest_medium = media.iter().map(|item| item.n_tokens).fold(self.longest_medium, u64::max);
        self.media[known..].sort_unstable();
        self.tokens.extend(tokens);
        Ok(())
    }

    pub fn trim(&mut self, n_tokens: usize) {
        self.tokens.truncate(n_tokens);
        self.media.truncate(self.media.partition_point(|media| media.position < n_tokens as u64));
        self.digests.get_mut().truncate(n_tokens / self.block_tokens);
    }

    /// For a replay: takes this length, and these keys from the block `first` on. The tokens are zeros and stand
    /// for nothing, as does a key that was never set.
    pub fn set_key_tails(&mut self, n_tokens: usize, first: usize, tails: &[u64]) -> Result<()> {
        ensure!(n_tokens <= MAX_TOKENS, Limit, "a sequence has {n_tokens} tokens; the limit is {MAX_TOKENS}");
        self.tokens.resize(n_tokens, 0);
        let digests = self.digests.get_mut();
        digests.resize(n_tokens / self.block_tokens, Digest::default());
        let places = digests.iter_mut().skip(first).zip(tails);
        places.for_each(|(digest, &tail)| *digest = bytemuck::cast([tail; 4]));
        Ok(())
    }

    pub fn scope(&self) -> &Digest {
        &self.scope
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// All the media that touch these tokens, and some that end before them.
    pub fn media_near(&self, tokens: Range<u64>) -> &[Media] {
        let [first, end] = [tokens.start.saturating_sub(self.longest_medium), tokens.end]
            .map(|at| self.media.partition_point(|item| item.position < at));
        &self.media[first..end]
    }

    pub fn block_tokens(&self) -> usize {
        self.block_tokens
    }

    /// Whole blocks.
    pub fn blocks(&self) -> usize {
        self.tokens.len() / self.block_tokens
    }

    pub fn check_block(&self, block: usize) -> Result<()> {
        let blocks = self.blocks();
        ensure!(block < blocks, Invalid, "block is {block}, and the sequence has {blocks} whole blocks");
        Ok(())
    }

    /// The block must be a whole one.
    pub fn key(&self, block: usize) -> Key {
        Key::from(&self.digests(block + 1)[block])
    }

    /// All the digests that are known, and those of the first `blocks` whole blocks at least.
    #[inline]
    pub fn digests(&self, blocks: usize) -> MutexGuard<'_, Vec<Digest>> {
        let mut digests = self.digests.lock();
        if digests.len() < blocks {
            self.derive(&mut digests, blocks);
        }
        digests
    }

    /// A digest of the identity, the scope and the first `n_tokens`, which need not be whole blocks.
    pub fn digest_at(&self, n_tokens: usize) -> Digest {
        let (blocks, mut fields) = (n_tokens / self.block_tokens, Fields::default());
        let parent = *self.digests(blocks)[..blocks].last().unwrap_or(&self.scope);
        self.describe(blocks * self.block_tokens..n_tokens, &mut fields);
        fields.number(Tag::Length, n_tokens as u64).chain(&parent)
    }

    /// The key of a medium's encoder output, wherever it stands in a prompt.
    pub fn media_key(&self, media: &Digest) -> Key {
        Key::from(&Fields::default().bytes(Tag::Media, media).chain(&self.scope))
    }

    /// Some tokens, and the media that start among them.
    #[inline]
    fn describe(&self, tokens: Range<usize>, fields: &mut Fields) {
        let [first, end] =
            [tokens.start, tokens.end].map(|at| self.media.partition_point(|item| item.position < at as u64));
        fields.tokens(&self.tokens[tokens]);
        for item in &self.media[first..end] {
            fields.bytes(Tag::Media, &item.digest);
            fields.number(Tag::MediaPosition, item.position).number(Tag::MediaLength, item.n_tokens);
        }
    }

    fn derive(&self, digests: &mut Vec<Digest>, blocks: usize) {
        let (size, first, mut fields) = (self.block_tokens, digests.len(), Fields::default());
        let mut chain = *digests.last().unwrap_or(&self.scope);
        digests.extend((first..blocks).map(|block| {
            self.describe(block * size..(block + 1) * size, &mut fields);
            chain = fields.chain(&chain);
            chain
        }));
    }
}
