//! What a directory tells the recorder, so that a hollow one can do the same.

use xxhash_rust::xxh3::xxh3_64;

use super::{Local, names::Found, writer::Reserved};
use crate::{
    Result,
    key::Selector,
    op::Control,
    records::{
        action::{Action, Object},
        record::{DirectoryConfig, Id},
    },
    store::{Item, observe::object_id},
};

impl Local {
    pub fn describe(&self) -> DirectoryConfig {
        let format = &self.table.format;
        DirectoryConfig {
            id: Id(xxh3_64(&format.encode())),
            budget_bytes: format.budget,
            capacity_bytes: format.arena_bytes(),
            max_objects: format.entries,
            policy: self.policy.name().into(),
            was_new: self.table.high_water() == Ok(0),
        }
    }

    /// It describes the object in full, since it may have been stored before the recording began.
    #[inline]
    pub(super) fn tell_of_use(&self, Found { id, record, .. }: &Found, time: u64, is_pinned: bool) {
        self.observer.acted(|| {
            let object = Object {
                id: object_id(record.name()),
                hash: Id(self.table.hash(record.name())),
                parent: Id(record.family().parent),
                group: Id(record.family().group),
                bytes: record.size(),
                priority: record.priority(),
            };
            Action::Use { time, object, pin: is_pinned.then_some(*id) }
        });
    }

    pub(super) fn tell_of_reserve(&self, item: &Item<'_>, time: u64, reserved: Reserved) -> Reserved {
        let hash = |name: &[u8]| self.table.hash(name);
        match reserved {
            Reserved::Room { id, .. } => self.observer.reserved(item, hash, time, Some(id)),
            Reserved::NoRoom => self.observer.reserved(item, hash, time, None),
            Reserved::WriteLimit | Reserved::GroupFull => {}
        }
        reserved
    }

    /// The selector may hold anything, so the objects are listed instead.
    pub(super) fn purge_and_tell(&self, selector: &Selector<'_>, control: &Control) -> Result<u64> {
        let (matches, takes_all) = (selector.matcher(), selector.pattern().is_some_and(|it| it.is_empty()));
        let is_doomed = |name: &[u8]| {
            let is_doomed = matches(name);
            if is_doomed && !takes_all {
                self.observer.acted(|| Action::Doom { hash: Id(self.table.hash(name)) });
            }
            is_doomed
        };
        let count = self.kill_matching(is_doomed, control);
        self.observer.acted(|| Action::Purge { takes_all });
        count
    }
}
