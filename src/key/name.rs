//! Object names, and how a purge picks them.

use std::fmt;

use super::{IdentityDigest, Key, SpaceKind, Tenant, encode::hex};
use crate::{Result, error::ensure};

const CACHE_PREFIX: &str = "kv1";

/// 1 to 255 bytes, with no NUL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    pub(crate) fn as_str(self) -> &'static str {
        if self == Self::Clean { "clean" } else { "tainted" }
    }
}

/// What the names of all of a block's objects begin with.
pub fn block_name(tenant: Tenant, identity: IdentityDigest, key: Key) -> String {
    format!("{CACHE_PREFIX}/{}/{identity}/{}", hex(&tenant.0), hex(&key.0))
}

pub fn object_name(block_name: &str, space: u32, shard: u32, kind: SpaceKind, variant: Variant) -> String {
    let kind = if kind == SpaceKind::Blocks { "block" } else { "checkpoint" };
    format!("{block_name}/{space}/{shard}/{kind}/{}", variant.as_str())
}

/// The names that meet every condition given. With none, all names.
#[derive(Clone, Copy, Debug, Default)]
pub struct Selector<'a> {
    pub prefix: &'a [u8],
    pub tenant: Option<Tenant>,
    pub identity: Option<IdentityDigest>,
}

impl Selector<'_> {
    pub fn matcher(&self) -> impl Fn(&[u8]) -> bool {
        let (tenant, identity) =
            (self.tenant.map(|tenant| hex(&tenant.0)), self.identity.map(|digest| hex(&digest.0)));
        let cache = (tenant.is_some() || identity.is_some()).then(|| CACHE_PREFIX.to_owned());
        let wanted = [cache, tenant, identity];
        move |name| {
            let mut parts = name.split(|&byte| byte == b'/');
            name.starts_with(self.prefix)
                && wanted.iter().all(|wanted| {
                    let part = parts.next();
                    wanted.as_ref().is_none_or(|wanted| part == Some(wanted.as_bytes()))
                })
        }
    }
}
