//! What one request adds to the identity.

use super::{
    Digest,
    encode::{Fields, Tag, shorten},
};
use crate::{Result, error::ensure};

const MAX_SALT_BYTES: usize = 1 << 16;
const MAX_NAME_BYTES: usize = 1 << 12;
const MAX_PARTS: usize = 1 << 16;

/// Anything that changes the weights for a request, such as a LoRA adapter or a control vector.
#[derive(Clone, Copy, Debug)]
pub struct Adapter {
    pub digest: Digest,
    pub scale: f32,
}

/// An image or sound, and the placeholder tokens that stand for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Media {
    pub position: u64,
    pub n_tokens: u64,
    pub digest: Digest,
}

#[derive(Clone, Debug, Default)]
pub struct Scope<'a> {
    /// Requests share state only when their salts are equal. Empty is the same as none.
    pub salt: &'a [u8],
    /// In the order in which the engine applies them.
    pub adapters: Vec<Adapter>,
    pub media: Vec<Media>,
    /// What routers call the adapters. It enters events, and never a key.
    pub adapter_name: &'a str,
}

/// A salt as object names spell it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tenant(pub [u8; 16]);

impl Tenant {
    pub fn of(salt: &[u8]) -> Result<Self> {
        ensure!(salt.len() <= MAX_SALT_BYTES, Limit, "the salt has more than {MAX_SALT_BYTES} bytes");
        Ok(Self(shorten(&Fields::default().bytes(Tag::Salt, salt).derive("kvloft tenant 1"))))
    }
}

/// A digest of the identity, the scope and every token up to a block's end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Key(pub [u8; 16]);

impl Key {
    /// The last 8 bytes, which are all that the eviction policy and the records know of it.
    #[inline]
    pub(crate) fn tail(self) -> u64 {
        (u128::from_le_bytes(self.0) >> 64) as u64
    }
}

impl From<&Digest> for Key {
    #[inline]
    fn from(digest: &Digest) -> Self {
        Self(shorten(digest))
    }
}

impl Scope<'_> {
    /// `what` is adapters or media.
    pub(crate) fn check_parts(count: usize, what: &str) -> Result<()> {
        ensure!(count <= MAX_PARTS, Limit, "there are more than {MAX_PARTS} {what}");
        Ok(())
    }

    /// What the first block's digest is chained to.
    pub(super) fn digest(&self, identity: &Digest) -> Result<Digest> {
        let name = self.adapter_name.len();
        ensure!(name <= MAX_NAME_BYTES, Limit, "the adapter's name has more than {MAX_NAME_BYTES} bytes");
        let mut fields = Fields::default();
        fields.bytes(Tag::Identity, identity).bytes(Tag::Salt, self.salt);
        for adapter in &self.adapters {
            ensure!(adapter.scale.is_finite(), Invalid, "an adapter's scale is {}", adapter.scale);
            fields
                .bytes(Tag::Adapter, &adapter.digest)
                .bytes(Tag::AdapterScale, &adapter.scale.to_le_bytes());
        }
        Ok(fields.derive("kvloft scope 1"))
    }
}
