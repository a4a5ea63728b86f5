//! Routing hashes, equal to Dynamo's bit for bit. They steer requests and never decide which bytes are served.

use smallvec::SmallVec;
use xxhash_rust::{
    const_xxh3::const_custom_default_secret,
    xxh3::{xxh3_64, xxh3_64_with_secret, xxh3_64_with_seed},
};

use crate::{Result, error::ensure};

const _: () = assert!(cfg!(target_endian = "little"), "tokens are hashed as they lie in memory");

const SEED: u64 = 1337;
/// XXH3 turns its seed into a secret for inputs longer than this.
const XXH3_SHORT_BYTES: usize = 240;
/// How many blocks are hashed ahead of a match.
const WINDOW_BLOCKS: usize = 8;
const MAX_BLOCK_TOKENS: usize = 1 << 20;

pub(crate) fn check_block_tokens(block_tokens: usize) -> Result<()> {
    ensure!(block_tokens > 0, Invalid, "block_tokens is 0");
    ensure!(
        block_tokens <= MAX_BLOCK_TOKENS,
        Limit,
        "block_tokens is {block_tokens}; the limit is {MAX_BLOCK_TOKENS}"
    );
    Ok(())
}

/// What an adapter's name or a salt adds to the seed. An empty text adds nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SeedTerm(pub(crate) u64);

impl SeedTerm {
    pub fn lora(name: &[u8]) -> Self {
        Self::of(name, 0)
    }

    pub fn salt(salt: &[u8]) -> Self {
        Self::of(salt, 1)
    }

    fn of(text: &[u8], domain: u64) -> Self {
        Self(if text.is_empty() { 0 } else { xxh3_64_with_seed(text, domain) })
    }

    pub(crate) fn or(self, inherited: Self) -> Self {
        if self.0 == 0 { inherited } else { self }
    }
}

/// An image, clip or other object that touches a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct BlockMedia {
    pub block: u64,
    pub hash: u64,
}

/// The hash of an engine's media identifier: a SHA-256 in hex is cut short, and any other is hashed.
pub fn media_hash(identifier: &[u8]) -> u64 {
    let is_digest = identifier.len() == 64 && identifier.iter().all(u8::is_ascii_hexdigit);
    let leading = || u64::from_str_radix(str::from_utf8(&identifier[..16]).ok()?, 16).ok();
    is_digest.then(leading).flatten().unwrap_or_else(|| xxh3_64(identifier))
}

/// Folds a block's hash into the chain hash of the blocks before it.
#[inline]
pub fn chain(parent: Option<u64>, hash: u64) -> u64 {
    parent.map_or(hash, |parent| xxh3_64_with_seed(bytemuck::bytes_of(&[parent, hash]), SEED))
}

/// The chain hashes of blocks that follow `parent`.
#[inline]
pub fn chain_after(mut parent: Option<u64>, hashes: &[u64]) -> impl Iterator<Item = u64> {
    hashes.iter().map(move |&hash| *parent.insert(chain(parent, hash)))
}

/// Tokens, and everything else that enters their hashes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tokens<'a> {
    pub tokens: &'a [u32],
    pub lora: SeedTerm,
    pub salt: SeedTerm,
    /// In block order.
    pub media: &'a [BlockMedia],
    /// Each block also covers the first token of the next.
    pub eagle: bool,
}

impl<'a> Tokens<'a> {
    pub fn plain(tokens: &'a [u32]) -> Self {
        Self { tokens, ..Self::default() }
    }

    /// The hashes of all whole blocks.
    pub fn hashes(self, block_tokens: usize) -> Result<Vec<u64>> {
        let hasher = BlockHasher::new(self, block_tokens)?;
        let mut hashes = vec![0; hasher.blocks()];
        hasher.fill(0, &mut hashes);
        Ok(hashes)
    }
}

/// A prompt as tokens, or as the hashes of its blocks.
#[derive(Clone, Copy, Debug)]
pub enum Prompt<'a> {
    Tokens(Tokens<'a>),
    Hashes(&'a [u64]),
}

impl Prompt<'_> {
    /// Counts its whole blocks without hashing them.
    pub fn blocks(self, block_tokens: usize) -> Result<usize> {
        match self {
            Self::Tokens(tokens) => BlockHasher::new(tokens, block_tokens).map(|hasher| hasher.blocks()),
            Self::Hashes(hashes) => Ok(hashes.len()),
        }
    }
}

pub(crate) struct BlockHasher<'a> {
    source: Tokens<'a>,
    block_tokens: usize,
    seed: u64,
    /// Derived once for long blocks, where XXH3 would derive it for each.
    secret: Option<[u8; 192]>,
}

impl<'a> BlockHasher<'a> {
    pub(crate) fn new(source: Tokens<'a>, block_tokens: usize) -> Result<Self> {
        check_block_tokens(block_tokens)?;
        ensure!(source.media.is_sorted_by_key(|media| media.block), Invalid, "media is not in block order");
        let seed = SEED.wrapping_add(source.lora.0).wrapping_add(source.salt.0);
        let secret = (block_tokens * 4 > XXH3_SHORT_BYTES).then(|| const_custom_default_secret(seed));
        Ok(Self { source, block_tokens, seed, secret })
    }

    pub(crate) fn blocks(&self) -> usize {
        self.source.tokens.len().saturating_sub(self.source.eagle.into()) / self.block_tokens
    }

    /// Hashes the blocks from `first` on, as many as `hashes` has room for.
    pub(crate) fn fill(&self, first: usize, hashes: &mut [u64]) {
        let width = self.block_tokens + usize::from(self.source.eagle);
        let bytes = |block: usize, width: usize| -> &[u8] {
            bytemuck::cast_slice(&self.source.tokens[block * self.block_tokens..][..width])
        };
        let places = hashes.iter_mut().zip(first..);
        match (&self.secret, width) {
            (Some(secret), _) => {
                places.for_each(|(to, at)| *to = xxh3_64_with_secret(bytes(at, width), secret))
            }
            // The engines' default size. A constant length lets the compiler unroll XXH3.
            (_, 16) => places.for_each(|(to, at)| *to = xxh3_64_with_seed(bytes(at, 16), self.seed)),
            _ => places.for_each(|(to, at)| *to = xxh3_64_with_seed(bytes(at, width), self.seed)),
        }
        let later =
            &self.source.media[self.source.media.partition_point(|media| media.block < first as u64)..];
        for objects in later.chunk_by(|left, right| left.block == right.block) {
            let block = objects[0].block as usize;
            let Some(hash) = hashes.get_mut(block - first) else { break };
            *hash = self.hash_with_media(bytes(block, width), objects);
        }
    }

    fn hash_with_media(&self, tokens: &[u8], objects: &[BlockMedia]) -> u64 {
        let mut sorted: SmallVec<[u64; 64]> = objects.iter().map(|object| object.hash).collect();
        sorted.sort_unstable();
        let mut hasher = xxhash_rust::xxh3::Xxh3::with_seed(self.seed);
        hasher.update(tokens);
        hasher.update(bytemuck::cast_slice(&sorted));
        hasher.digest()
    }
}

/// A prompt's hashes, read front to back.
pub(crate) trait HashSource {
    /// Some of the hashes from `block` on; none past the end. `block` never goes back.
    fn at(&mut self, block: usize) -> &[u64];
}

impl HashSource for &[u64] {
    #[inline]
    fn at(&mut self, block: usize) -> &[u64] {
        &self[block..]
    }
}

/// Hashes tokens only as far as they are read.
pub(crate) struct LazyHashes<'a> {
    hasher: BlockHasher<'a>,
    blocks: usize,
    ready: std::ops::Range<usize>,
    window: [u64; WINDOW_BLOCKS],
}

impl<'a> LazyHashes<'a> {
    pub(crate) fn new(tokens: Tokens<'a>, block_tokens: usize) -> Result<Self> {
        let hasher = BlockHasher::new(tokens, block_tokens)?;
        Ok(Self { blocks: hasher.blocks(), hasher, ready: 0..0, window: [0; WINDOW_BLOCKS] })
    }
}

impl HashSource for LazyHashes<'_> {
    #[inline]
    fn at(&mut self, block: usize) -> &[u64] {
        if block >= self.ready.end {
            self.ready = block..self.blocks.min(block + WINDOW_BLOCKS);
            self.hasher.fill(block, &mut self.window[..self.ready.len()]);
        }
        &self.window[block - self.ready.start..self.ready.len()]
    }
}
