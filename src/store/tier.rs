//! What every back end does.

use std::ops::Range;

use super::{Item, Outcome};
use crate::{
    Result,
    error::error,
    key::{Name, NameBuf, Selector},
    op::Control,
};

/// The items of a batch that a tier is asked about.
pub type Items<'b, 'a> = [&'b mut Item<'a>];

/// A batch sets the outcome of each item that it settles, and returns the first failure.
pub trait Tier: Send + Sync {
    /// Fills in sizes and metadata.
    fn exists(&self, items: &mut Items<'_, '_>, control: &Control) -> Result<()>;
    fn get(&self, items: &mut Items<'_, '_>, control: &Control) -> Result<()>;
    fn put(&self, items: &mut Items<'_, '_>, control: &Control) -> Result<()>;
    fn purge(&self, selector: &Selector<'_>, control: &Control) -> Result<u64>;
    /// Removes one object, whoever is using it.
    fn remove(&self, name: Name<'_>, control: &Control) -> Result<()>;

    /// As `exists`, for a caller that needs only the outcomes.
    fn contains(&self, items: &mut Items<'_, '_>, control: &Control) -> Result<()> {
        self.exists(items, control)
    }

    /// Whoever next reads it meets the same damage if this fails, and tries again.
    fn drop_damaged(&self, name: Name<'_>, control: &Control) -> Outcome {
        tracing::warn!("dropped the damaged object \"{name}\"");
        let _ = self.remove(name, control);
        Outcome::Damaged
    }

    /// Every name, for a remote tier.
    fn names(&self, _: &Control) -> Result<Vec<NameBuf>> {
        Err(error!(Unsupported, "it cannot list its objects"))
    }

    /// Whether the tier answers. It connects if it must.
    fn probe(&self, _: &Control) -> Result<()> {
        Ok(())
    }

    /// Host memory that operations may lend until they retire.
    fn register(&self, _: Range<usize>) {}

    fn unregister(&self, _: &Range<usize>, _: &Control) -> Result<()> {
        Ok(())
    }

    /// Lets go of what would be slow to drop.
    fn close(&self, _: &Control) {}
}

/// Cuts items into runs within both limits. An item past the limit on bytes is a run of its own.
pub fn chunks<'c, 'b, 'a>(
    items: &'c mut Items<'b, 'a>,
    most_items: usize,
    most_bytes: u64,
    bytes: impl Fn(&Item<'a>) -> u64,
) -> impl Iterator<Item = &'c mut Items<'b, 'a>> {
    let (mut count, mut total) = (0, 0u64);
    items.chunk_by_mut(move |last, next| {
        (count, total) = (count + 1, total.saturating_add(bytes(last)));
        let fits = count < most_items && total.saturating_add(bytes(next)) <= most_bytes;
        if !fits {
            (count, total) = (0, 0);
        }
        fits
    })
}
