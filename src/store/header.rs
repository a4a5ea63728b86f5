//! What describes an object on a remote tier. `docs/formats.md` gives the layout.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{Item, Metadata, Outcome};
use crate::{Result, key::Name};

/// What every key begins with. It carries the format's version, so other versions' objects are never seen.
pub const KEY_PREFIX: &str = "kvloft1/";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub size: u64,
    pub checksum: u64,
    pub metadata: Metadata,
}

impl Header {
    pub const BYTES: usize = 64;

    fn encode(&self, name: Name<'_>) -> [u8; Self::BYTES] {
        let (mut bytes, (metadata, metadata_len)) = ([0; Self::BYTES], self.metadata.padded());
        bytes[..8].copy_from_slice(&self.size.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.checksum.to_le_bytes());
        bytes[16..48].copy_from_slice(&metadata);
        bytes[48] = metadata_len as u8;
        let seal = xxh3_64_with_seed(&bytes[..56], xxh3_64(name.as_bytes()));
        bytes[56..].copy_from_slice(&seal.to_le_bytes());
        bytes
    }

    /// Reads the start of `bytes`. `None` if it is damaged, or another name's.
    pub fn decode(bytes: &[u8], name: Name<'_>) -> Option<Self> {
        let bytes = bytes.first_chunk::<{ Self::BYTES }>()?;
        let words = bytes.as_chunks::<8>().0;
        let header = Self {
            size: u64::from_le_bytes(words[0]),
            checksum: u64::from_le_bytes(words[1]),
            metadata: Metadata::new(bytes[16..48].get(..bytes[48].into())?).ok()?,
        };
        (header.encode(name) == *bytes && header.size > 0).then_some(header)
    }

    /// The header of an item whose bytes have this checksum.
    pub fn of_put(item: &Item<'_>, checksum: u64) -> Result<[u8; Self::BYTES]> {
        item.check_unchanged(checksum)?;
        Ok(Self { size: item.bytes.len(), checksum, metadata: item.metadata }.encode(item.name))
    }

    /// Fills in an item as found.
    pub fn describe(&self, item: &mut Item<'_>) -> Outcome {
        (item.size, item.metadata, item.checksum) = (self.size, self.metadata, Some(self.checksum));
        Outcome::Done
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seal_covers_every_byte_and_the_name() {
        let (name, metadata) = (Name::new("a").unwrap(), Metadata::new(b"meta").unwrap());
        let header = Header { size: 5, checksum: 6, metadata };
        assert_eq!(Header::decode(&header.encode(name), name), Some(header));
        assert_eq!(Header::decode(&header.encode(name), Name::new("b").unwrap()), None);
        for at in 0..Header::BYTES {
            let mut bytes = header.encode(name);
            bytes[at] ^= 1;
            assert_eq!(Header::decode(&bytes, name), None);
        }
    }
}
