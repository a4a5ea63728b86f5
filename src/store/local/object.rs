//! Objects that a caller holds: pinned, borrowed or reserved.

use std::sync::Arc;

use super::{
    Local,
    arena::{Place, Window},
    entry::{Entry, Phase},
    names::Found,
    pages::Extents,
};
use crate::{
    Result,
    error::ensure,
    memory::Source,
    op::Control,
    records::action::Action,
    store::{Metadata, Outcome},
    sys::map::Access,
};

/// An entry whose pages stay its own until this is dropped or the process dies.
pub struct Pinned {
    local: Arc<Local>,
    found: Found,
    extents: Extents,
}

impl Pinned {
    /// Takes over a pin that the slot has already.
    pub(super) fn adopt(local: &Arc<Local>, found: Found, extents: Extents) -> Self {
        Self { local: local.clone(), found, extents }
    }

    pub(super) fn entry(&self) -> &Entry {
        &self.local.table.entries()[self.found.id as usize]
    }

    pub(super) fn place(&self) -> Place<'_> {
        Place { extents: &self.extents, size: self.found.record.size() }
    }

    /// False only if damage to the table took the pin away.
    fn has_held(&self) -> bool {
        self.entry().still_holds(self.found.state) && self.entry().pins.contains(self.local.slot.number)
    }

    /// Verifies the object. `None` if it is damaged, and it is then dropped.
    pub fn open(self: Arc<Self>, control: &Control) -> Result<Option<Borrow>> {
        let arena = &self.local.arena;
        let mut window = arena.window(self.place(), Access::Read)?;
        let checksum = match window.is_copy {
            true => arena.read(self.place(), &mut window.bytes_mut().into(), control),
            false => arena.copier.checksum(&window.bytes().into(), control),
        };
        Ok(self.judge(checksum)?.then_some(Borrow { window, pinned: self }))
    }

    /// The bytes, unverified: whoever reads them passes their checksum to `judge`.
    pub fn source(&self) -> Source<'_> {
        self.local.arena.source(self.place())
    }

    /// Whether what was read is the object. A damaged object is dropped.
    pub fn judge(&self, checksum: Result<u64>) -> Result<bool> {
        Ok(self.local.judge_read(&self.found, checksum)? == Outcome::Done)
    }

    /// False once it has been purged, rejected or dropped as damaged.
    pub fn is_live(&self) -> bool {
        self.entry().state() == self.found.state
    }

    fn kill(&self) {
        self.entry().kill(self.found.state);
    }

    /// Makes a reserved entry live: `Done`, or `Missing` if a purge took it first.
    pub(super) fn commit(&mut self, checksum: u64, control: &Control) -> Result<Outcome> {
        ensure!(self.has_held(), Damaged, "the store's table was damaged while an object was being written");
        self.found.record.set_checksum(checksum);
        let is_stored = self.local.write(control, |writer| writer.commit(&self.found))?;
        Ok(if is_stored { Outcome::Done } else { Outcome::Missing })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.entry().state() == self.found.state && self.found.state.is(Phase::Reserved) {
            self.kill();
        }
        self.local.observer.acted(|| Action::Unpin { pin: self.found.id });
        self.local.unpin(self.found.id);
    }
}

/// An object's verified bytes.
pub struct Borrow {
    window: Window,
    pinned: Arc<Pinned>,
}

impl Borrow {
    pub fn bytes(&self) -> &[u8] {
        self.window.bytes()
    }

    pub fn metadata(&self) -> Metadata {
        self.pinned.found.record.metadata()
    }

    pub fn checksum(&self) -> u64 {
        self.pinned.found.record.checksum()
    }

    /// As dropping it, but says if damage to the table may have let the bytes change meanwhile.
    pub fn release(self) -> Result<()> {
        let was_safe = self.window.is_copy || self.pinned.has_held();
        ensure!(
            was_safe,
            Damaged,
            "the store's table was damaged during a borrow; do not trust what was read"
        );
        Ok(())
    }
}

/// Room for an object that nobody sees until it is committed. Dropping it gives the room back.
pub struct Reservation {
    window: Window,
    pinned: Pinned,
}

impl Reservation {
    pub(super) fn new(pinned: Pinned) -> Result<Self> {
        Ok(Self { window: pinned.local.arena.window(pinned.place(), Access::ReadWrite)?, pinned })
    }

    /// These start out as whatever was there before, so all of them must be written.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.window.bytes_mut()
    }

    /// `Done`, or `Missing` if a purge took the name meanwhile.
    pub fn commit(self, control: &Control) -> Result<Outcome> {
        let Self { window, mut pinned } = self;
        let (arena, bytes) = (&pinned.local.arena, window.bytes().into());
        let checksum = match window.is_copy {
            true => arena.write(&bytes, pinned.place(), control),
            false => arena.copier.checksum(&bytes, control),
        };
        pinned.commit(checksum?, control)
    }
}
