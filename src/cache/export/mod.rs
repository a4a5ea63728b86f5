//! Snapshot, restore, demote and promote: one space of a sequence, to and from the caller's bytes.
//!
//! An operation is begun on the caller's thread, which refuses all that it can without moving a byte, and is
//! then run on any thread. Dropping one that has not run changes nothing.

mod envelope;

use std::ops::Range;

pub use envelope::{Envelope, Subject};

use super::{Address, Cache, Sequence};
use crate::{
    Result,
    error::ensure,
    memory::{Copier, Encoding, EngineEvent, Packing, State, StateSource, StateTarget, await_event},
    op::Control,
};

/// Which of a sequence's state is meant.
#[derive(Clone, Debug, Default)]
pub struct Portion {
    pub space: u32,
    pub shard: u32,
    /// In tokens. `None` is all that the space has, or for an import all that the export has.
    pub range: Option<Range<usize>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportKind {
    Snapshot,
    Demote,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImportKind {
    Restore,
    Promote,
}

#[derive(Clone, Debug)]
pub struct Sizing {
    pub envelope: Envelope,
    pub generation: u64,
}

pub struct Export<'a> {
    envelope: Envelope,
    state: StateSource<'a>,
    buffer: &'a mut [u8],
    /// No page is read before this has happened.
    pub after: Option<EngineEvent>,
}

pub struct Import<'a> {
    envelope: Envelope,
    payload: &'a [u8],
    state: StateTarget<'a>,
    /// No page is written before this has happened.
    pub after: Option<EngineEvent>,
}

impl Export<'_> {
    pub fn bytes(&self) -> u64 { self.buffer.len() as u64 }
}
impl Import<'_> {
    pub fn bytes(&self) -> u64 { self.envelope.packing.state_bytes() }
}

impl Cache {
    fn copier(&self) -> &Copier { self.store.as_ref().map_or(&self.copier, crate::store::Store::copier) }
    fn subject(&self, sequence: &Sequence, portion: &Portion) -> Subject {
        Subject { identity: self.identity, scope: *sequence.content.chain.scope(), content: [0;32], space: portion.space, kind: 0, version: 0, shard: portion.shard, range: 0..1 }
    }
    pub fn size_export(&self, sequence: &Sequence, _kind: ExportKind, portion: &Portion, packing: Packing) -> Result<Sizing> {
        self.check_address(Address::default())?;
        Ok(Sizing { envelope: Envelope { subject: self.subject(sequence, portion), steps: [0;32], is_tainted: packing.encoding.is_lossy(), packing, checksum: 0 }, generation: 1 })
    }
    pub fn begin_export<'a>(&self, sequence: &Sequence, kind: ExportKind, portion: &Portion, (encoding, _generation): (Encoding, u64), state: StateSource<'a>, buffer: &'a mut [u8]) -> Result<Export<'a>> {
        let envelope = self.size_export(sequence, kind, portion, state.packing(encoding)?)?.envelope;
        state.check_apart(buffer)?;
        let buffer = &mut buffer[..Envelope::export_bytes(&envelope.packing) as usize];
        Ok(Export { envelope, state, buffer, after: None })
    }
    pub fn export(&self, export: Export<'_>, control: &Control) -> Result<()> {
        let Export { mut envelope, state, buffer, after } = export;
        await_event(after, control)?;
        let (head, payload) = buffer.split_at_mut(Envelope::BYTES);
        envelope.checksum = state.pack(&envelope.packing, payload, self.copier(), control)?;
        head.copy_from_slice(&envelope.encode());
        control.add_progress(Envelope::BYTES as u64);
        Ok(())
    }
    pub fn begin_import<'a>(&self, sequence: &Sequence, _kind: ImportKind, portion: &Portion, export: &'a [u8], state: StateTarget<'a>) -> Result<Import<'a>> {
        let envelope = Envelope::read(export)?;
        envelope.subject.check_is(&self.subject(sequence, portion))?;
        state.check_fit(&envelope.packing)?;
        if let State::Pages(pages) = &state { self.check_loadable(pages)?; }
        Ok(Import { payload: envelope.payload(export)?, envelope, state, after: None })
    }
    pub fn import(&self, import: Import<'_>, control: &Control) -> Result<()> {
        let Import { envelope, payload, mut state, after } = import;
        let checksum = envelope.packing.checksum(payload, self.copier(), control)?;
        ensure!(checksum == envelope.checksum, Damaged, "the export's payload fails its checksum");
        await_event(after, control)?;
        control.check()?;
        control.without_stopping(|| state.unpack(&envelope.packing, payload, self.copier(), control))
    }
}
