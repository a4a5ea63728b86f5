//! Whose bytes these are.

use std::{collections::BTreeMap, fmt, str::FromStr};

use super::{
    Digest, Space,
    encode::{Fields, Tag, hex, shorten},
};
use crate::{
    Error, Result,
    error::{ensure, error},
};

const MAX_BYTES: usize = 1 << 20;

/// Named fields. Their order does not matter.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    fields: BTreeMap<Vec<u8>, Vec<u8>>,
    bytes: usize,
}

impl Identity {
    pub fn add(&mut self, name: &[u8], value: &[u8]) -> Result<&mut Self> {
        let bytes = self.bytes + name.len() + value.len();
        ensure!(bytes <= MAX_BYTES, Limit, "the identity has more than {MAX_BYTES} bytes; pass a digest");
        ensure!(!name.is_empty(), Invalid, "an identity field has no name");
        ensure!(
            !self.fields.contains_key(name),
            Invalid,
            "the identity names \"{}\" twice",
            name.escape_ascii()
        );
        self.fields.insert(name.to_vec(), value.to_vec());
        self.bytes = bytes;
        Ok(self)
    }

    pub(crate) fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.fields.iter().map(|(name, value)| (&name[..], &value[..]))
    }

    pub(crate) fn digest(&self, block_tokens: u32, shards: u32, spaces: &[Space]) -> Result<Digest> {
        ensure!(!self.fields.is_empty(), Invalid, "the identity is empty; it must name the weights at least");
        let mut fields = Fields::default();
        for (name, value) in &self.fields {
            fields.bytes(Tag::FieldName, name).bytes(Tag::FieldValue, value);
        }
        fields.number(Tag::BlockTokens, block_tokens.into()).number(Tag::Shards, shards.into());
        for space in spaces {
            fields.number(Tag::SpaceKind, space.kind as u64).number(Tag::SpaceVersion, space.version.into());
        }
        Ok(fields.derive("kvloft identity 1"))
    }
}

/// An identity as object names spell it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdentityDigest(pub [u8; 16]);

impl From<&Digest> for IdentityDigest {
    fn from(digest: &Digest) -> Self {
        Self(shorten(digest))
    }
}

impl fmt::Display for IdentityDigest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        hex(&self.0).escape_ascii().fmt(out)
    }
}

impl FromStr for IdentityDigest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits = Some(text.trim()).filter(|digits| digits.len() == 32 && !digits.starts_with('+'));
        let number = digits.and_then(|digits| u128::from_str_radix(digits, 16).ok());
        number.map(|number| Self(number.to_be_bytes())).ok_or_else(|| {
            error!(
                Invalid,
                "{text:?} is not an identity: give the 32 hex digits of an object name's third part"
            )
        })
    }
}
