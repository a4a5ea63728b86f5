//! What a filter sends to its replicas. `docs/routing.md` gives the layout.

use crate::{
    Result,
    error::error,
    index::envelope::{Decoder, Encoder, Format},
};

const FORMAT: Format = Format { name: "filter message", magic: *b"KVLF", version: 1 };
/// A bucket's number and its new value.
pub(super) const CHANGE_BYTES: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The buckets that changed since the last delta.
    Delta,
    /// The whole table.
    Snapshot,
    /// Only the number of the last delta, so that a replica notices if it was lost.
    Heartbeat,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Header {
    pub(super) bucket_count: u32,
    pub(super) seed: u64,
    /// Differs for every filter that is opened, so a restarted producer's deltas fit no old snapshot.
    pub(super) incarnation: u64,
    pub(super) sequence: u64,
}

impl Header {
    pub(super) fn encode(self, kind: Kind, body_bytes: usize) -> Result<Encoder> {
        let mut out = Encoder::new(&FORMAT, body_bytes)?;
        out.put([kind as u32, self.bucket_count]);
        out.put([self.seed, self.incarnation, self.sequence]);
        Ok(out)
    }

    /// Also gives the body, which has the right length for the kind.
    pub(super) fn decode(message: &[u8]) -> Result<(Self, Kind, &[u8])> {
        let mut from = Decoder::new(&FORMAT, message)?;
        let [kind, bucket_count]: [u32; 2] = from.take()?;
        let [seed, incarnation, sequence]: [u64; 3] = from.take()?;
        from.require(bucket_count >= 2 && bucket_count.is_power_of_two(), "a bad size")?;
        let body = from.rest();
        let kind = match kind {
            0 if body.len().is_multiple_of(CHANGE_BYTES) => Kind::Delta,
            1 if body.len() == bucket_count as usize * 8 => Kind::Snapshot,
            2 if body.is_empty() => Kind::Heartbeat,
            _ => return Err(error!(Damaged, "the filter message has a bad kind or length")),
        };
        Ok((Self { bucket_count, seed, incarnation, sequence }, kind, body))
    }
}
