//! Objects that a caller holds across calls: pinned to be read, or reserved to be written.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use super::{Batch, Borrow, Item, Label, Outcome, Purgeable, Store, hold::Held, local, stack::Epoch};
use crate::{Result, key::Selector, memory::Source, op::Control, sys::map::Buffer};

/// An object whose bytes stay within reach until this is dropped.
pub struct Pinned {
    store: Store,
    label: Label,
    held: Held,
    epoch: Epoch,
}

impl Pinned {
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Verifies the object, and promotes it. A damaged copy is dropped for the next tier's; `None` if no
    /// tier has a good one.
    pub fn open(&self, control: &Control) -> Result<Option<Borrow>> {
        if let Some(borrow) = self.open_this_copy(control)? {
            return Ok(Some(borrow));
        }
        for _ in 1..self.store.tiers() {
            let Some(other) = self.next_copy(control) else { break };
            if let Some(borrow) = other.open_this_copy(control)? {
                return Ok(Some(borrow));
            }
        }
        Ok(None)
    }

    /// The fastest copy that is left, once this one has been dropped as damaged. The caller has acted on the
    /// metadata, so a copy with other metadata is none.
    pub fn next_copy(&self, control: &Control) -> Option<Self> {
        let copy = self.store.pin(&mut [self.label.item()], control).0.pop().flatten();
        copy.filter(|copy| copy.label.metadata == self.label.metadata)
    }

    fn open_this_copy(&self, control: &Control) -> Result<Option<Borrow>> {
        let borrow = self.held.open(control)?;
        if let (Some(borrow), Held::Local { level: level @ 1.., pinned }) = (&borrow, &self.held)
            && pinned.is_live()
        {
            self.store.0.stack.promote(
                *level,
                &mut [&mut borrow.as_source(self.label.item())],
                self.epoch,
                control,
            );
        }
        Ok(borrow)
    }

    /// The bytes, unverified: whoever reads them passes their checksum to `judge`.
    pub fn source(&self) -> Source<'_> {
        self.held.source()
    }

    /// Whether what was read is the object. A good one is promoted behind, and a damaged one dropped.
    pub fn judge(&self, checksum: Result<u64>) -> Result<bool> {
        let is_good = self.held.judge(checksum)?;
        if is_good && let Held::Local { level: level @ 1.., .. } = self.held {
            self.store.0.stack.write_behind(
                &Item { size: self.source().len(), ..self.label.item() },
                level,
                0..level,
            );
        }
        Ok(is_good)
    }

    /// Removes the object from every tier. Those who hold it keep their bytes.
    pub fn reject(&self, control: &Control) -> Result<()> {
        match &self.held {
            // It has been removed already, and the name may now hold good bytes.
            Held::Local { pinned, .. } if !pinned.is_live() => Ok(()),
            _ => self.store.0.stack.remove(self.label.name.as_name(), control),
        }
    }
}

/// A reservation in private memory, as a purge sees it.
struct Claim {
    label: Label,
    is_purged: AtomicBool,
}

impl Purgeable for Claim {
    fn purge(&self, selector: &Selector<'_>, _: &Control) -> Result<u64> {
        self.is_purged.fetch_or(selector.matcher()(self.label.name.as_name().as_bytes()), Relaxed);
        Ok(0)
    }
}

enum Room {
    Local { level: usize, room: Box<local::Reservation> },
    Private(Buffer),
}

/// Room for an object that nobody sees until it is committed. Dropping it gives the room back.
pub struct Reservation {
    store: Store,
    claim: Arc<Claim>,
    room: Room,
}

impl Reservation {
    /// These start out as whatever was there before, so all of them must be written.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.room {
            Room::Local { room, .. } => room.bytes_mut(),
            Room::Private(buffer) => buffer,
        }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// `Done`, or `Missing` if a purge took the name meanwhile. A server may also have no room.
    pub fn commit(mut self, control: &Control) -> Result<Outcome> {
        let size = self.bytes_mut().len() as u64;
        let (stack, mut item) = (&self.store.0.stack, Item { size, ..self.claim.label.item() });
        match self.room {
            Room::Local { level, room } => {
                let outcome = room.commit(control).map_err(|error| stack.levels[level].named(error))?;
                stack.write_behind(&item, level, level + 1..stack.levels.len());
                Ok(outcome)
            }
            Room::Private(_) if self.claim.is_purged.load(Relaxed) => Ok(Outcome::Missing),
            Room::Private(ref buffer) => {
                item.bytes = buffer[..].into();
                self.store.run(Batch::Put, std::slice::from_mut(&mut item), control).map(|()| item.outcome)
            }
        }
    }
}

impl Store {
    /// Holds objects without verifying those that are local, and sets the items' outcomes. Remote ones are
    /// pulled in order, into the first local tier if there is one.
    pub(crate) fn pin(&self, items: &mut [Item<'_>], control: &Control) -> (Vec<Option<Pinned>>, Result<()>) {
        let stack = &self.0.stack;
        let (epoch, home) = (stack.epoch(), stack.levels.iter().position(|level| level.local.is_some()));
        let (held, result) = stack.hold(items, |_, _| true, home, control);
        let pins = items.iter().zip(held).map(|(item, held)| {
            if let Some(Held::Local { level, .. }) = held {
                stack.refresh_below(level, item.name);
            }
            held.map(|held| Pinned { store: self.clone(), label: Label::of(item), held, epoch })
        });
        (pins.collect(), result)
    }

    /// An object's verified bytes. `None` if it is missing or damaged.
    pub fn borrow(&self, item: &mut Item<'_>, control: &Control) -> Result<Option<Borrow>> {
        let result = self.pin_and_open(item, control);
        self.0.observer.ran(Batch::Get, std::slice::from_ref(item));
        result
    }

    fn pin_and_open(&self, item: &mut Item<'_>, control: &Control) -> Result<Option<Borrow>> {
        let (mut pins, result) = self.pin(std::slice::from_mut(item), control);
        let Some(pinned) = pins.pop().flatten() else { return result.map(|()| None) };
        item.outcome = Outcome::Failed;
        let borrow = pinned.open(control)?;
        item.outcome = if borrow.is_some() { Outcome::Done } else { Outcome::Damaged };
        Ok(borrow)
    }

    /// Room for `item.size` bytes in the fastest tier that has some, to fill and commit. `None` if the name
    /// is there, or no tier can take it.
    pub fn reserve(&self, item: &mut Item<'_>, control: &Control) -> Result<Option<Reservation>> {
        item.check_storable(item.size)?;
        let (stack, size, mut room) = (&self.0.stack, item.size, None);
        let claim = Arc::new(Claim { label: Label::of(item), is_purged: AtomicBool::new(false) });
        let result = stack.fall_through(std::slice::from_mut(item), |index, level, items| {
            level.run(&mut stack.not_stored_below(index, items), |tier, items| {
                if let Some(local) = &level.local {
                    room = local
                        .reserve(items[0], control)?
                        .map(|room| Room::Local { level: index, room: Box::new(room) });
                    return Ok(());
                }
                let mut asked = Item::new(items[0].name);
                tier.contains(&mut [&mut asked], control)?;
                if asked.outcome != Outcome::Done {
                    room = Buffer::new(size).ok().map(Room::Private);
                }
                items[0].outcome = if room.is_some() || asked.outcome == Outcome::Done {
                    Outcome::Done
                } else {
                    Outcome::NoRoom
                };
                Ok(())
            })?;
            if room.is_none() && items[0].outcome == Outcome::Done {
                stack.write_behind(items[0], index, index + 1..stack.levels.len());
            }
            Ok(())
        });
        // A reservation in private memory is counted when its commit puts it.
        if !matches!(room, Some(Room::Private(_))) {
            self.0.observer.ran(Batch::Put, std::slice::from_ref(item));
        }
        result?;
        if let Some(Room::Private(_)) = room {
            self.purge_too(Arc::<Claim>::downgrade(&claim));
        }
        Ok(room.map(|room| Reservation { store: self.clone(), claim, room }))
    }
}
