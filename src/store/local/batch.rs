//! A directory as a tier: batches, an item at a time.

use std::sync::Arc;

use super::{Local, pages::pages_for};
use crate::{
    Result,
    key::{Name, Selector},
    op::Control,
    records::record::Removal,
    store::{
        Item, Outcome,
        tier::{Items, Tier},
    },
};

impl Local {
    fn get_one(&self, item: &mut Item<'_>, control: &Control) -> Result<Outcome> {
        let found = match self.look_up(item) {
            Ok(found) if item.size == item.bytes.len() => found,
            Ok(_) => return Ok(Outcome::WrongSize),
            Err(outcome) => return Ok(outcome),
        };
        self.touch(&found, false);
        let outcome = self.read_unpinned(&found, |place| self.arena.read(place, &mut item.bytes, control));
        item.checksum = Some(found.record.checksum());
        if !matches!(outcome, Ok(Outcome::Done)) {
            // The pages may have held another tenant's bytes by then.
            item.bytes.zero();
        }
        outcome
    }

    fn put_one(self: &Arc<Self>, item: &mut Item<'_>, most_pages: u32, control: &Control) -> Result<Outcome> {
        let mut pinned = match self.begin(item, most_pages, control)? {
            Ok(pinned) => pinned,
            Err(outcome) => return Ok(outcome),
        };
        let checksum = self.arena.write(&item.bytes, pinned.place(), control)?;
        item.check_unchanged(checksum)?;
        // A purge that overtook the put counts as having come just after it.
        pinned.commit(checksum, control).map(|_| Outcome::Done)
    }
}

/// One item's failure does not stop the others, but the deadline does.
fn each_item(
    items: &mut Items<'_, '_>,
    control: &Control,
    mut work: impl FnMut(&mut Item<'_>) -> Result<Outcome>,
) -> Result<()> {
    let mut result = Ok(());
    for (index, item) in items.iter_mut().enumerate() {
        match control.check_at(index).and_then(|()| work(item)) {
            Ok(outcome) => item.outcome = outcome,
            Err(error) => {
                result = result.and(Err(error.within(format_args!("\"{}\"", item.name))));
                if control.check().is_err() {
                    break;
                }
            }
        }
    }
    result
}

impl Tier for Arc<Local> {
    fn exists(&self, items: &mut Items<'_, '_>, control: &Control) -> Result<()> {
        each_item(items, control, |item| {
            Ok(self.look_up(item).map_or_else(|outcome| outcome, |_| Outcome::Done))
        })
    }

    fn get(&self, items: &mut Items<'_, '_>, control: &Control) -> Result<()> {
        each_item(items, control, |item| self.get_one(item, control))
    }

    fn put(&self, items: &mut Items<'_, '_>, control: &Control) -> Result<()> {
        let mut most_pages = self.table.format.pages;
        each_item(items, control, |item| {
            let outcome = self.put_one(item, most_pages, control)?;
            // Finding that pins leave no room reads the whole table, and a family only holds more.
            if outcome == Outcome::NoRoom && item.parent.is_none() && item.group.is_none() {
                most_pages = most_pages.min(pages_for(item.size).saturating_sub(1));
            }
            Ok(outcome)
        })
    }

    fn purge(&self, selector: &Selector<'_>, control: &Control) -> Result<u64> {
        self.purge_and_tell(selector, control)
    }

    fn remove(&self, name: Name<'_>, _: &Control) -> Result<()> {
        if let Ok(found) = self.look_up(&mut Item::new(name)) {
            self.drop_found(&found);
            self.observer.evicted(name.as_bytes(), found.record.size(), Removal::Rejected);
        }
        Ok(())
    }
}
