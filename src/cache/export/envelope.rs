//! What an export says about itself. `docs/formats.md` gives the layout.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Result,
    error::{ensure, error},
    key::Digest,
    memory::{Encoding, Packing},
};

const MAGIC: [u8; 8] = *b"KVSTATE\n";
const VERSION: u32 = 1;
const SEAL_AT: usize = Envelope::BYTES - 8;

/// Whose state an export holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    pub identity: Digest,
    pub scope: Digest,
    /// Of the tokens and media up to the range's end.
    pub content: Digest,
    pub space: u32,
    pub kind: u32,
    pub version: u32,
    pub shard: u32,
    /// In tokens.
    pub range: Range<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub subject: Subject,
    /// The digest of the steps that computed the state.
    pub steps: Digest,
    /// Set for a lossy export, and for any export of tainted state.
    pub is_tainted: bool,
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
    pub fn export_bytes(packing: &Packing) -> u64 {
        packing.payload_bytes().saturating_add(Self::BYTES as u64)
    }

    pub(super) fn encode(&self) -> [u8; Self::BYTES] {
        let Self { subject, steps, is_tainted, packing, checksum } = self;
        let Subject { identity, scope, content, space, kind, version, shard, range } = subject;
        let Packing { encoding, parts, plain_bytes, coded_bytes, types } = packing;
        let fields: [&[u8]; _] = [
            &MAGIC,
            &[VERSION, *encoding as u32].map(u32::to_le_bytes).concat(),
            &[*identity, *scope, *content, *steps].concat(),
            &[*space, *kind, *version, *shard].map(u32::to_le_bytes).concat(),
            &[range.start as u64, range.end as u64, (*is_tainted).into()].map(u64::to_le_bytes).concat(),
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
        ensure!(format == VERSION, Mismatch, "the export has format version {format}, and this reads {VERSION}");
        let is_sealed = bytes[SEAL_AT..] == xxh3_64(&bytes[..SEAL_AT]).to_le_bytes();
        ensure!(is_sealed, Damaged, "the export's envelope fails its checksum");

        let malformed = || error!(Damaged, "the export's envelope has fields that no export has");
        let encoding = Encoding::from_number(fields.u32()).ok_or_else(malformed)?;
        let [identity, scope, content, steps] = [(); _].map(|()| fields.bytes());
        let [space, kind, version, shard] = [(); _].map(|()| fields.u32());
        let [start, end, taint, parts, plain_bytes, coded_bytes, types, checksum] = [(); _].map(|()| fields.u64());
        let range = start as usize..end as usize;
        let envelope = Self {
            subject: Subject { identity, scope, content, space, kind, version, shard, range },
            steps,
            is_tainted: taint != 0 || encoding.is_lossy(),
            packing: Packing { encoding, parts, plain_bytes, coded_bytes, types },
            checksum,
        };
        let is_possible = start <= end && parts > 0 && coded_bytes > 0 && envelope.encode() == *bytes;
        is_possible.then_some(envelope).ok_or_else(malformed)
    }

    /// The bytes after the envelope. More may follow them, as when the buffer had room to spare.
    pub(super) fn payload<'a>(&self, export: &'a [u8]) -> Result<&'a [u8]> {
        let (size, whole) = (export.len(), Self::export_bytes(&self.packing));
        let short = || error!(Damaged, "the export is cut short: it has {size} of its {whole} bytes");
        export.get(Self::BYTES..whole as usize).ok_or_else(short)
    }
}

impl Subject {
    /// Names the first way in which this is not what was `wanted`.
    pub(super) fn check_is(&self, wanted: &Self) -> Result<()> {
        let Self { space, shard, ref range, .. } = *self;
        ensure!(self.identity == wanted.identity, Mismatch, "the export was made under another identity");
        ensure!(self.scope == wanted.scope, Mismatch, "the export has another scope: its salt or adapters differ");
        ensure!(
            (space, self.kind, self.version) == (wanted.space, wanted.kind, wanted.version),
            Mismatch,
            "the export is of space {space}, and the request names space {}",
            wanted.space
        );
        ensure!(shard == wanted.shard, Mismatch, "the export is of shard {shard}, and the request names shard {}", wanted.shard);
        ensure!(*range == wanted.range, Mismatch, "the export's range is {range:?}, and the request's {:?}", wanted.range);
        ensure!(self.content == wanted.content, Mismatch, "the export is of other tokens or media than the sequence's");
        Ok(())
    }
}
