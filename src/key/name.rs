//! Object names, and how a purge picks them.

use std::fmt;

use super::{IdentityDigest, Key, SpaceKind, Tenant, encode::hex};
use crate::{Result, error::ensure};

const CACHE_PREFIX: &str = "kv1";

/// 1 to 255 bytes, with no NUL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name<'a>(&'a [u8]);

impl<'a> Name<'a> {
    pub const MAX_BYTES: usize = 255;

    pub fn new<T: AsRef<[u8]> + ?Sized>(name: &'a T) -> Result<Self> {
        let name = name.as_ref();
        ensure!(!name.is_empty(), Invalid, "a name is empty");
        ensure!(name.len() <= Self::MAX_BYTES, Limit, "a name has {} bytes; the limit is 255", name.len());
        ensure!(!name.contains(&0), Invalid, "a name holds a NUL");
        Ok(Self(name))
    }

    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    /// One of the cache's names, from the second half of its key on.
    pub(crate) fn from_key_tail(name: &[u8]) -> Option<&[u8]> {
        name.strip_prefix(CACHE_PREFIX.as_bytes())?.strip_prefix(b"/")?.get(2 * 33 + 16..)
    }

    /// The block, if it is one of the cache's names.
    pub(crate) fn block_key(self) -> Option<Key> {
        let mut parts = self.0.split(|&byte| byte == b'/');
        let digits = parts.next().filter(|&first| first == CACHE_PREFIX.as_bytes()).and(parts.nth(2))?;
        Some(Key(u128::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?.to_be_bytes()))
    }
}

/// A name that owns its bytes.
#[derive(Clone, Debug)]
pub struct NameBuf(Vec<u8>);

impl NameBuf {
    pub fn as_name(&self) -> Name<'_> {
        Name(&self.0)
    }
}

impl From<Name<'_>> for NameBuf {
    fn from(name: Name<'_>) -> Self {
        Self(name.0.into())
    }
}

/// Safe for a terminal or a log: one line, with no control characters.
impl fmt::Display for Name<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            for text in chunk.valid().split_inclusive(['"', '\'']) {
                let (text, quote) = text.split_at(text.trim_end_matches(['"', '\'']).len());
                write!(out, "{}{quote}", text.escape_debug())?;
            }
            write!(out, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

/// Whether state has passed through a lossy encoding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Variant {
    #[default]
    Clean,
    Tainted,
}

impl Variant {
    fn as_str(self) -> &'static str {
        if self == Self::Clean { "clean" } else { "tainted" }
    }
}

impl SpaceKind {
    fn as_str(self) -> &'static str {
        if self.is_paged() { "block" } else { "checkpoint" }
    }
}

/// What the names of all of a block's objects begin with.
#[derive(Clone, Copy)]
pub struct BlockName {
    pub tenant: Tenant,
    pub identity: IdentityDigest,
    pub key: Key,
}

impl BlockName {
    fn and(self, numbers: &[u32], words: &[&str]) -> NameBuf {
        let mut name = Vec::with_capacity(128);
        name.extend(CACHE_PREFIX.as_bytes());
        let mut add = |part: &[u8]| {
            name.push(b'/');
            name.extend_from_slice(part);
        };
        [self.tenant.0, self.identity.0, self.key.0].iter().for_each(|digest| add(&hex(digest)));
        numbers.iter().for_each(|&number| add(itoa::Buffer::new().format(number).as_bytes()));
        words.iter().for_each(|word| add(word.as_bytes()));
        NameBuf(name)
    }

    pub fn object(self, space: u32, shard: u32, kind: SpaceKind, variant: Variant) -> NameBuf {
        self.and(&[space, shard], &[kind.as_str(), variant.as_str()])
    }

    pub fn group(self, kind: SpaceKind, variant: Variant) -> NameBuf {
        self.and(&[], &[kind.as_str(), variant.as_str()])
    }
}

/// The names that meet every condition given. With none, all names.
#[derive(Clone, Copy, Debug, Default)]
pub struct Selector<'a> {
    pub prefix: &'a [u8],
    pub tenant: Option<Tenant>,
    pub identity: Option<IdentityDigest>,
}

impl Selector<'_> {
    /// What the names begin with, where `None` is any byte. The digests have fixed widths, so this can
    /// say every condition. `None` if no name can meet them all.
    pub fn pattern(&self) -> Option<Vec<Option<u8>>> {
        let mut pattern: Vec<_> = self.prefix.iter().copied().map(Some).collect();
        let digests = [self.tenant.map(|tenant| tenant.0), self.identity.map(|identity| identity.0)];
        let mut required = Vec::new();
        for (index, digest) in
            digests.iter().enumerate().filter_map(|(index, digest)| Some((index, (*digest)?)))
        {
            required.push((0, CACHE_PREFIX.as_bytes().to_vec()));
            required.push((CACHE_PREFIX.len() + index * 33, [&b"/"[..], &hex(&digest), b"/"].concat()));
        }
        for (start, text) in required {
            pattern.resize(pattern.len().max(start + text.len()), None);
            for (slot, byte) in pattern[start..].iter_mut().zip(text) {
                if *slot.get_or_insert(byte) != byte {
                    return None;
                }
            }
        }
        (pattern.len() <= Name::MAX_BYTES && !pattern.contains(&Some(0))).then_some(pattern)
    }

    pub fn matcher(&self) -> impl Fn(&[u8]) -> bool + use<> {
        let pattern = self.pattern();
        move |name| {
            pattern.as_ref().is_some_and(|pattern| {
                pattern.len() <= name.len()
                    && pattern
                        .iter()
                        .zip(name)
                        .all(|(wanted, byte)| wanted.is_none_or(|wanted| wanted == *byte))
            })
        }
    }
}
