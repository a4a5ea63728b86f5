//! What one request adds to the identity, and the keys of its blocks.

use super::{
    Digest,
    encode::{Fields, Tag, shorten},
};
use crate::{Result, error::ensure};

const MAX_SALT_BYTES: usize = 1 << 16;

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub [u8; 16]);

impl Scope<'_> {
    /// The key of each whole block.
    pub(crate) fn keys(&self, identity: &Digest, tokens: &[u32], block_tokens: usize) -> Result<Vec<Key>> {
        let mut fields = Fields::default();
        fields.bytes(Tag::Identity, identity).bytes(Tag::Salt, self.salt);
        for adapter in &self.adapters {
            ensure!(adapter.scale.is_finite(), Invalid, "an adapter's scale is {}", adapter.scale);
            fields
                .bytes(Tag::Adapter, &adapter.digest)
                .bytes(Tag::AdapterScale, &adapter.scale.to_le_bytes());
        }
        let mut chain = fields.derive("kvloft scope 1");

        let len = tokens.len() as u64;
        for Media { position, n_tokens, .. } in &self.media {
            let inside = *n_tokens > 0 && position.checked_add(*n_tokens).is_some_and(|end| end <= len);
            ensure!(
                inside,
                Invalid,
                "media of {n_tokens} tokens at {position} does not lie within the {len} tokens"
            );
        }
        let mut media = self.media.clone();
        media.sort_unstable();
        let mut media = media.iter().peekable();

        let mut fields = Fields::default();
        let keys = tokens.chunks_exact(block_tokens).enumerate().map(|(index, block)| {
            fields.tokens(block);
            let end = ((index + 1) * block_tokens) as u64;
            while let Some(item) = media.next_if(|item| item.position < end) {
                fields.bytes(Tag::Media, &item.digest);
                fields.number(Tag::MediaPosition, item.position).number(Tag::MediaLength, item.n_tokens);
            }
            chain = fields.chain(&chain);
            Key(shorten(&chain))
        });
        Ok(keys.collect())
    }
}
