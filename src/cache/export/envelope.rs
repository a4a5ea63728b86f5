//! What an export says about itself. `docs/formats.md` gives the layout.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Result,
    cache::Stamp,
    error::{ensure, error},
    memory::{Encoding, Packing},
};

const MAGIC: [u8; 8] = *b"KVSTATE\n";
const VERSION: u32 = 1;
const SEAL_AT: usize = Envelope::BYTES - 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// It is tainted for a lossy export, and for any export of tainted state.
    pub stamp: Stamp,
    pub space: u32,
    pub kind: u32,
    pub version: u32,
    pub shard: u32,
    /// In tokens.
    pub range: Range<usize>,
    pub packing: Packing,
    /// Of the payload.
    pub(super) checksum: u64,
}

/// Reads fields in order.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn bytes<const N: usize>(&mut self) -> [u8; N] {
        let (field, rest) = self.0.split_first_chunk().expect("an envelope holds all of its fields");
        self.0 = rest;
        *field
    }

    fn u32(&mut self) -> u32 {
        u32::from_le_bytes(self.bytes())
    }

    fn u64(&mut self) -> u64 {
        u64::from_le_bytes(self.bytes())
    }
}

impl Envelope {
    /// Whole cache lines, so that the payload is aligned as well as its buffer.
    pub const BYTES: usize = 256;

    /// With the payload.
    pub fn export_bytes(&self) -> u64 {
        self.packing.payload_bytes().saturating_add(Self::BYTES as u64)
    }

    pub(super) fn encode(&self) -> [u8; Self::BYTES] {
        let Self { stamp, space, kind, version, shard, range, packing, checksum } = self;
        let Stamp { identity, scope, tokens, steps, is_tainted } = stamp;
        let Packing { encoding, is_opaque, parts, plain_bytes, coded_bytes, types } = packing;
        let fields: [&[u8]; _] = [
            &MAGIC,
            &[VERSION, *encoding as u32].map(u32::to_le_bytes).concat(),
            &[*identity, *scope, *tokens, *steps].concat(),
            &[*space, *kind, *version, *shard].map(u32::to_le_bytes).concat(),
            &[range.start as u64, range.end as u64].map(u64::to_le_bytes).concat(),
            &[*is_tainted, *is_opaque].map(|flag| u32::from(flag).to_le_bytes()).concat(),
            &[*parts, *plain_bytes, *coded_bytes, *types, *checksum].map(u64::to_le_bytes).concat(),
        ];
        let (fields, mut bytes) = (fields.concat(), [0; Self::BYTES]);
        bytes[..fields.len()].copy_from_slice(&fields);
        let seal = xxh3_64(&bytes[..SEAL_AT]);
        bytes[SEAL_AT..].copy_from_slice(&seal.to_le_bytes());
        bytes
    }

    /// Reads and checks the start of an export. The payload need not follow.
    pub fn read(export: &[u8]) -> Result<Self> {
        let (size, least) = (export.len(), Self::BYTES);
        let start = &export[..size.min(MAGIC.len())];
        ensure!(MAGIC.starts_with(start), Damaged, "the bytes do not begin as a kvloft export does");
        let bytes = export.first_chunk::<{ Self::BYTES }>().ok_or_else(|| {
            error!(Damaged, "the export is cut short: it has {size} bytes, and its envelope takes {least}")
        })?;
        let mut fields = Fields(&bytes[MAGIC.len()..]);
        let format = fields.u32();
        ensure!(
            format == VERSION,
            Mismatch,
            "the export has format version {format}, and this reads {VERSION}"
        );
        let is_sealed = bytes[SEAL_AT..] == xxh3_64(&bytes[..SEAL_AT]).to_le_bytes();
        ensure!(is_sealed, Damaged, "the export's envelope fails its checksum");

        let malformed = || error!(Damaged, "the export's envelope has fields that no export has");
        let encoding = Encoding::from_number(fields.u32()).ok_or_else(malformed)?;
        let [identity, scope, tokens, steps] = [(); _].map(|()| fields.bytes());
        let [space, kind, version, shard] = [(); _].map(|()| fields.u32());
        let [start, end] = [(); _].map(|()| fields.u64() as usize);
        let [is_tainted, is_opaque] = [(); _].map(|()| fields.u32() != 0);
        let [parts, plain_bytes, coded_bytes, types, checksum] = [(); _].map(|()| fields.u64());
        let stamp = Stamp { identity, scope, tokens, steps, is_tainted: is_tainted || encoding.is_lossy() };
        let packing = Packing { encoding, is_opaque, parts, plain_bytes, coded_bytes, types };
        let envelope = Self { stamp, space, kind, version, shard, range: start..end, packing, checksum };
        let is_possible = start < end && parts > 0 && coded_bytes > 0 && envelope.encode() == *bytes;
        is_possible.then_some(envelope).ok_or_else(malformed)
    }

    /// The bytes after the envelope. More may follow them, as when the buffer had room to spare.
    pub(super) fn payload<'a>(&self, export: &'a [u8]) -> Result<&'a [u8]> {
        let (size, whole) = (export.len(), self.export_bytes());
        let short = || error!(Damaged, "the export is cut short: it has {size} of its {whole} bytes");
        export.get(Self::BYTES..whole as usize).ok_or_else(short)
    }
}
