//! The one encoding of hashed fields, and the one spelling of digests in names.

use super::Digest;

/// Part of the stored format: never renumber.
#[derive(Clone, Copy)]
pub(super) enum Tag {
    FieldName = 1,
    FieldValue = 2,
    BlockTokens = 3,
    Shards = 4,
    SpaceKind = 5,
    SpaceVersion = 6,
    Identity = 7,
    Salt = 8,
    Adapter = 9,
    AdapterScale = 10,
    Tokens = 11,
    Media = 12,
    MediaPosition = 13,
    MediaLength = 14,
    Length = 15,
    Position = 16,
    Prefill = 17,
    Decode = 18,
    Seed = 19,
    Promote = 20,
    Steps = 21,
    Taint = 22,
}

/// Fields, each as a tag, a length and its bytes, so that no two lists encode alike.
#[derive(Default)]
pub(super) struct Fields(Vec<u8>);

impl Fields {
    fn header(&mut self, tag: Tag, len: usize) {
        self.0.push(tag as u8);
        self.0.extend((len as u64).to_le_bytes());
    }

    pub fn bytes(&mut self, tag: Tag, bytes: &[u8]) -> &mut Self {
        self.header(tag, bytes.len());
        self.0.extend(bytes);
        self
    }

    pub fn number(&mut self, tag: Tag, number: u64) -> &mut Self {
        self.bytes(tag, &number.to_le_bytes())
    }

    pub fn tokens(&mut self, tokens: &[u32]) -> &mut Self {
        self.header(Tag::Tokens, size_of_val(tokens));
        // The build is for little-endian machines only.
        self.0.extend_from_slice(bytemuck::cast_slice(tokens));
        self
    }

    pub fn derive(&self, context: &str) -> Digest {
        blake3::derive_key(context, &self.0)
    }

    /// Hashes the fields under `parent`, and empties the list for the next block.
    pub fn chain(&mut self, parent: &Digest) -> Digest {
        let digest = blake3::keyed_hash(parent, &self.0).into();
        self.0.clear();
        digest
    }
}

/// The first 128 bits, which stand for a digest in names.
pub(super) fn shorten(digest: &Digest) -> [u8; 16] {
    std::array::from_fn(|index| digest[index])
}

pub(super) fn hex(bytes: &[u8; 16]) -> [u8; 32] {
    std::array::from_fn(|at| b"0123456789abcdef"[usize::from(bytes[at / 2] >> (4 - at % 2 * 4) & 15)])
}
