//! Moves a sequence's state to and from an export's payload, which is a row of parts of one size.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    Copier, Encoding, Extent, Mover, Pages, Pool, ReadOnly, Segments, Source, Writable,
    codec::{Codec, Form},
    copy::{STRIPE_BYTES, STRIPES_AT_ONCE, sum_stripe},
};
use crate::{Result, error::ensure, op::Control};

/// Where the engine keeps state.
pub enum State<Access, Bytes> {
    /// Each page is a part.
    Pages(Pages<Access>),
    /// One part, which kvloft cannot look into.
    Opaque(Bytes),
}

pub type StateSource<'a> = State<ReadOnly, &'a [u8]>;
pub type StateTarget<'a> = State<Writable, &'a mut [u8]>;

/// How a payload is cut up and encoded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Packing {
    pub encoding: Encoding,
    pub is_opaque: bool,
    pub parts: u64,
    /// Of a part as the engine has it.
    pub plain_bytes: u64,
    pub coded_bytes: u64,
    /// Names the element types that a lossy encoding relied on. 0 for a lossless one.
    pub types: u64,
}

impl Packing {
    pub fn of_pages(pool: &Pool, n_pages: usize, encoding: Encoding) -> Result<Self> {
        ensure!(n_pages > 0, Invalid, "there are no pages");
        let most = Pool::MAX_HELD_PAGES;
        ensure!(n_pages <= most, Limit, "there are {n_pages} pages; the limit is {most}");
        pool.check_local()?;
        let (parts, plain_bytes) = (n_pages as u64, pool.page_bytes());
        let (coded_bytes, types) = Codec::new(pool.planes(), encoding)?
            .map_or((plain_bytes, 0), |codec| (codec.page_bytes(Form::Coded), codec.fingerprint()));
        Ok(Self { encoding, is_opaque: false, parts, plain_bytes, coded_bytes, types })
    }

    pub fn of_opaque(size: usize, encoding: Encoding) -> Result<Self> {
        ensure!(size > 0, Invalid, "the state has no bytes");
        ensure!(
            !encoding.is_lossy(),
            Unsupported,
            "opaque bytes cannot be {encoding}; only typed planes can"
        );
        Ok(Self {
            encoding,
            is_opaque: true,
            parts: 1,
            plain_bytes: size as u64,
            coded_bytes: size as u64,
            types: 0,
        })
    }

    pub fn state_bytes(&self) -> u64 {
        self.parts.saturating_mul(self.plain_bytes)
    }

    pub fn payload_bytes(&self) -> u64 {
        self.parts.saturating_mul(self.coded_bytes)
    }

    /// Says why this payload cannot go to state that would be packed as `own`.
    pub(crate) fn check_fits(&self, own: &Self) -> Result<()> {
        let (theirs, ours) = (self.state_bytes(), own.state_bytes());
        ensure!(
            theirs == ours,
            Mismatch,
            "the export holds {theirs} bytes of state, and the destination {ours}"
        );
        let (theirs, ours) = (self.plain_bytes, own.plain_bytes);
        ensure!(
            theirs == ours || own.is_opaque,
            Mismatch,
            "the export has parts of {theirs} bytes, and the pool pages of {ours}"
        );
        ensure!(
            (self.types, self.payload_bytes()) == (own.types, own.payload_bytes()),
            Mismatch,
            "the export was encoded from planes of other types or sizes than the destination's"
        );
        Ok(())
    }

    /// Adds up what `hash` gives for each stripe of some parts, tied to the part's number.
    fn sum(
        &self,
        parts: Range<u64>,
        copier: &Copier,
        hash: impl Fn(u64, u64) -> Result<u64> + Sync,
    ) -> Result<u64> {
        let (stripes, count) = (self.coded_bytes.div_ceil(STRIPE_BYTES), parts.end - parts.start);
        // From the end, so that an import's write starts with what its check left in the processor's cache.
        copier.sum(count * stripes, count * self.plain_bytes, |index| {
            let within = index % STRIPES_AT_ONCE;
            let task = (count * stripes - (index - within)).saturating_sub(STRIPES_AT_ONCE) + within;
            let (part, stripe) = (parts.start + task / stripes, task % stripes);
            Ok(xxh3_64_with_seed(&hash(part, stripe)?.to_le_bytes(), part))
        })
    }

    /// It moves nothing, and so reports no progress.
    pub(crate) fn checksum(&self, payload: &[u8], copier: &Copier, control: &Control) -> Result<u64> {
        self.sum(0..self.parts, copier, |part, stripe| {
            let bytes = &payload[(part * self.coded_bytes) as usize..][..self.coded_bytes as usize];
            control.check().map(|_| sum_stripe(&bytes.into(), stripe))
        })
    }
}

impl<Access, Bytes: AsRef<[u8]>> State<Access, Bytes> {
    pub fn packing(&self, encoding: Encoding) -> Result<Packing> {
        match self {
            Self::Pages(pages) => Packing::of_pages(pages.pool(), pages.numbers().len(), encoding),
            Self::Opaque(bytes) => Packing::of_opaque(bytes.as_ref().len(), encoding),
        }
    }

    /// Refuses a buffer that lies over the state.
    pub(crate) fn check_apart(&self, buffer: &[u8]) -> Result<()> {
        let addresses =
            |bytes: &[u8]| bytes.as_ptr().addr() as u64..(bytes.as_ptr().addr() + bytes.len()) as u64;
        let buffer = addresses(buffer);
        let overlaps = |other: &Range<u64>| other.start < buffer.end && buffer.start < other.end;
        let is_over = match self {
            Self::Opaque(bytes) => overlaps(&addresses(bytes.as_ref())),
            Self::Pages(pages) => {
                pages.pool.layout.regions.iter().any(|it| it.is_on_host() && overlaps(&it.addresses))
                    && pages.view(Extent::Block)?.ranges().any(|(it, run)| it.is_on_host() && overlaps(&run))
            }
        };
        ensure!(!is_over, Invalid, "the export's buffer overlaps the state");
        Ok(())
    }
}

impl StateSource<'_> {
    /// Fills the payload, and gives its checksum.
    pub(crate) fn pack(
        &self,
        packing: &Packing,
        payload: &mut [u8],
        copier: &Copier,
        control: &Control,
    ) -> Result<u64> {
        let (mut parts, mut first, mut checksum) =
            (payload.chunks_exact_mut(packing.coded_bytes as usize), 0, 0u64);
        let mut write = |sources: Vec<Source<'_>>| {
            let targets: Vec<_> = parts.by_ref().take(sources.len()).map(Segments::from).collect();
            let sum = packing.sum(first..first + sources.len() as u64, copier, |part, stripe| {
                let index = (part - first) as usize;
                // SAFETY: each stripe of each part belongs to one task.
                unsafe { sources[index].read_stripe(stripe, &targets[index], 0, control) }
            })?;
            (first, checksum) = (first + sources.len() as u64, checksum.wrapping_add(sum));
            Ok(true)
        };
        match self {
            Self::Opaque(bytes) => write(vec![Source::Memory((*bytes).into())]).map(drop)?,
            Self::Pages(pages) => {
                let codec = Codec::new(pages.pool().planes(), packing.encoding)?;
                let indices: Vec<_> = (0..pages.numbers().len()).collect();
                pages.lend(&indices, control, |_, blocks| {
                    let source = |block| match &codec {
                        Some(codec) => Source::Converted(block, codec, Form::Coded),
                        None => Source::Memory(block),
                    };
                    write(blocks.into_iter().map(source).collect())
                })?;
            }
        }
        Ok(checksum)
    }
}

impl StateTarget<'_> {
    /// Writes a payload that fits and has been verified.
    pub(crate) fn unpack(
        &mut self,
        packing: &Packing,
        payload: &[u8],
        copier: &Copier,
        control: &Control,
    ) -> Result<()> {
        match self {
            Self::Opaque(bytes) => {
                let (source, target) = (Source::Verified(payload), Segments::from(&mut **bytes));
                // SAFETY: each stripe belongs to one task.
                let write = |stripe| unsafe { source.read_stripe(stripe, &target, 0, control) };
                copier.sum(target.len().div_ceil(STRIPE_BYTES), target.len(), write).map(drop)
            }
            Self::Pages(pages) => {
                let codec = Codec::new(pages.pool().planes(), packing.encoding)?;
                let source = |part| match &codec {
                    Some(codec) => Source::Converted(Segments::from(part), codec, Form::Plain),
                    None => Source::Verified(part),
                };
                let parts = payload.chunks_exact(packing.coded_bytes as usize);
                let sources: Vec<_> = parts.map(source).collect();
                let mover = Mover { copier, control, signals: None };
                pages.fill(0, &sources, mover, |_, checksum| checksum.map(|_| true)).result
            }
        }
    }
}
