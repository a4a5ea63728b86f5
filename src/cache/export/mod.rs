//! Snapshot, restore, demote and promote: one space of a sequence, to and from the caller's bytes.
//!
//! An operation is begun on the caller's thread, which refuses all that it can without reading the payload,
//! and is then run on any thread. Dropping one that has not run changes nothing.

mod envelope;

use std::ops::Range;

pub use envelope::Envelope;

use super::{Address, Cache, Motion, Sequence, Transit};
use crate::{
    Error, ErrorKind, Result,
    error::ensure,
    key::SpaceKind,
    memory::{Copier, Encoding, EngineEvent, Packing, State, StateSource, StateTarget, await_event},
    op::Control,
    store::Store,
};

/// Which of a sequence's state is meant.
#[derive(Clone, Debug, Default)]
pub struct Portion {
    pub space: u32,
    pub shard: u32,
    /// In tokens. `None` is all that the space needs in order to go on, or for an import what the export has.
    pub range: Option<Range<usize>>,
}

/// What an export would be, for as long as its space stays at this generation.
#[derive(Clone, Debug)]
pub struct Sizing {
    pub envelope: Envelope,
    pub generation: u64,
}

/// A snapshot or a demote that has begun.
pub struct Export<'a> {
    motion: Motion,
    envelope: Envelope,
    state: StateSource<'a>,
    buffer: &'a mut [u8],
    transit: Transit,
    /// No page is read before this has happened.
    pub after: Option<EngineEvent>,
}

/// A restore or a promote that has begun.
pub struct Import<'a> {
    motion: Motion,
    envelope: Envelope,
    payload: &'a [u8],
    state: StateTarget<'a>,
    transit: Transit,
    /// No page is written before this has happened.
    pub after: Option<EngineEvent>,
}

impl Export<'_> {
    /// How many it will write.
    pub fn bytes(&self) -> u64 {
        self.envelope.export_bytes()
    }
}

impl Import<'_> {
    /// How many it will write.
    pub fn bytes(&self) -> u64 {
        self.envelope.packing.state_bytes()
    }
}

impl Portion {
    /// Of a window, the engine may have let go of the blocks before it.
    fn exported(&self, sequence: &Sequence) -> Result<Range<usize>> {
        let (model, end) = (&sequence.content.model, sequence.status(self.space)?.valid_tokens);
        let start = model.first_needed(self.space as usize, end).min(end.saturating_sub(1));
        Ok(self.range.clone().unwrap_or(start - start % model.block_tokens..end))
    }
}

fn check_pages(sequence: &Sequence, space: u32, range: &Range<usize>, packing: &Packing) -> Result<()> {
    let (blocks, pages) = (range.len().div_ceil(sequence.block_tokens()), packing.parts);
    ensure!(
        packing.is_opaque || !sequence.space(space)?.kind.is_paged() || pages == blocks as u64,
        Invalid,
        "tokens {range:?} lie in {blocks} blocks, and there are {pages} pages"
    );
    Ok(())
}

/// The envelope, but for its checksum, of an export that the sequence allows.
fn envelope(
    sequence: &Sequence,
    portion: &Portion,
    range: Range<usize>,
    packing: Packing,
) -> Result<Envelope> {
    let (&Portion { space, shard, .. }, encoding) = (portion, packing.encoding);
    let declared = sequence.space(space)?;
    ensure!(
        !encoding.is_lossy() || declared.kind != SpaceKind::Recurrent,
        Unsupported,
        "space {space} is recurrent, so it cannot be {encoding}"
    );
    check_pages(sequence, space, &range, &packing)?;
    let mut stamp = sequence.stamp(range.end);
    stamp.is_tainted |= encoding.is_lossy();
    let (kind, version) = (declared.kind as u32, declared.version);
    Ok(Envelope { stamp, space, kind, version, shard, range, packing, checksum: 0 })
}

/// Names the first way in which an export is not of this portion of this sequence.
fn check_belongs(envelope: &Envelope, sequence: &Sequence, portion: &Portion) -> Result<()> {
    let Envelope { stamp, space, shard, range, .. } = envelope;
    let (own, declared) =
        (sequence.stamp(range.end.min(sequence.n_tokens())), sequence.space(portion.space)?);
    ensure!(stamp.identity == own.identity, Mismatch, "the export was made under another identity");
    ensure!(stamp.scope == own.scope, Mismatch, "the export has another scope: its salt or adapters differ");
    ensure!(
        (*space, envelope.kind, envelope.version) == (portion.space, declared.kind as u32, declared.version),
        Mismatch,
        "the export is of space {space}, and the request names space {}",
        portion.space
    );
    let wanted = portion.shard;
    ensure!(
        *shard == wanted,
        Mismatch,
        "the export is of shard {shard}, and the request names shard {wanted}"
    );
    let wanted = portion.range.as_ref().unwrap_or(range);
    ensure!(range == wanted, Mismatch, "the export's range is {range:?}, and the request names {wanted:?}");
    ensure!(
        stamp.tokens == own.tokens,
        Mismatch,
        "the export is of other tokens or media than the sequence's first {}",
        range.end
    );
    Ok(())
}

impl Cache {
    fn copier(&self) -> &Copier {
        self.store.as_ref().map_or(&self.copier, Store::copier)
    }

    fn check_portion(&self, sequence: &Sequence, &Portion { space, shard, .. }: &Portion) -> Result<()> {
        self.check_sequence(sequence)?;
        self.check_address(Address { space, shard })
    }

    pub fn size_export(&self, sequence: &Sequence, portion: &Portion, packing: Packing) -> Result<Sizing> {
        self.check_portion(sequence, portion)?;
        // Read first, so that a step on another thread can only make the sizing stale.
        let (status, range) = (sequence.status(portion.space)?, portion.exported(sequence)?);
        let advice = |error: Error| match status.valid_tokens {
            0 if error.kind() == ErrorKind::Invalid => error.within("the sequence has not advanced"),
            _ => error,
        };
        sequence.size_up(portion.space, &range).map_err(advice)?;
        Ok(Sizing { envelope: envelope(sequence, portion, range, packing)?, generation: status.generation })
    }

    /// Begins a snapshot or a demote. The generation is the one that sizing gave.
    pub fn begin_export<'a>(
        &self,
        motion: Motion,
        (sequence, portion): (&Sequence, &Portion),
        (encoding, generation): (Encoding, u64),
        state: StateSource<'a>,
        buffer: &'a mut [u8],
    ) -> Result<Export<'a>> {
        ensure!(matches!(motion, Motion::Snapshot | Motion::Demote), Invalid, "{motion:?} is no export");
        self.check_portion(sequence, portion)?;
        let (packing, range) = (state.packing(encoding)?, portion.exported(sequence)?);
        let transit = sequence.begin(
            motion,
            Address { space: portion.space, shard: portion.shard },
            range.clone(),
            Some(generation),
        )?;
        let envelope = envelope(sequence, portion, range, packing)?;
        let (room, size) = (buffer.len() as u64, envelope.export_bytes());
        ensure!(room >= size, Invalid, "the buffer has {room} bytes, and the export needs {size}");
        let buffer = &mut buffer[..size as usize];
        state.check_apart(buffer).map(|()| Export { motion, envelope, state, buffer, transit, after: None })
    }

    pub fn export(&self, export: Export<'_>, control: &Control) -> Result<()> {
        let Export { motion, mut envelope, state, buffer, transit, after } = export;
        await_event(after, control)?;
        let (head, payload) = buffer.split_at_mut(Envelope::BYTES);
        envelope.checksum = state.pack(&envelope.packing, payload, self.copier(), control)?;
        // Last, so that an export which stopped halfway has no envelope.
        head.copy_from_slice(&envelope.encode());
        control.add_progress(Envelope::BYTES as u64);
        drop(state);
        let encoding = envelope.packing.encoding;
        if motion == Motion::Demote {
            return transit.demoted(encoding as u32, envelope.checksum);
        }
        transit.snapshot_taken(encoding.is_lossy());
        Ok(())
    }

    /// Begins a restore or a promote.
    pub fn begin_import<'a>(
        &self,
        motion: Motion,
        (sequence, portion): (&Sequence, &Portion),
        export: &'a [u8],
        state: StateTarget<'a>,
    ) -> Result<Import<'a>> {
        ensure!(matches!(motion, Motion::Restore | Motion::Promote), Invalid, "{motion:?} is no import");
        self.check_portion(sequence, portion)?;
        let envelope = Envelope::read(export)?;
        let payload = envelope.payload(export)?;
        check_belongs(&envelope, sequence, portion)?;
        let own = state.packing(envelope.packing.encoding)?;
        check_pages(sequence, portion.space, &envelope.range, &own)?;
        envelope.packing.check_fits(&own)?;
        state.check_apart(payload)?;
        if let State::Pages(pages) = &state {
            self.check_loadable(pages)?;
        }
        let transit = sequence.begin(
            motion,
            Address { space: portion.space, shard: portion.shard },
            envelope.range.clone(),
            None,
        )?;
        if motion == Motion::Promote {
            let demotion = transit.demotion()?;
            ensure!(
                (demotion.encoding, demotion.checksum)
                    == (envelope.packing.encoding as u32, envelope.checksum),
                Mismatch,
                "the export is not the one that the range was demoted to"
            );
        }
        Ok(Import { motion, envelope, payload, state, transit, after: None })
    }

    /// Verifies all of the payload, and only then writes it. Nothing stops the write but a fault of the pool's
    /// device or file.
    pub fn import(&self, import: Import<'_>, control: &Control) -> Result<()> {
        let Import { motion, envelope, payload, mut state, transit, after } = import;
        let (packing, copier) = (&envelope.packing, self.copier());
        let is_intact = packing.checksum(payload, copier, control)? == envelope.checksum;
        ensure!(is_intact, Damaged, "the export's payload fails its checksum");
        await_event(after, control)?;
        control.check()?;
        let written = control.without_stopping(|| state.unpack(packing, payload, copier, control));
        drop(state);
        let lossy_encoding = packing.encoding.is_lossy().then_some(packing.encoding as u32);
        match (motion, &written) {
            (Motion::Restore, Ok(())) => transit.restored(&envelope.stamp, lossy_encoding),
            (Motion::Restore, Err(_)) => transit.overwritten(),
            (_, Ok(())) => transit.promoted(lossy_encoding.is_some())?,
            (_, Err(_)) => {}
        }
        written
    }
}
