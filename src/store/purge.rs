//! Purges: of every tier, and of what could store the objects again.

use std::sync::{Arc, Weak};

use super::{Store, stack::Stack};
use crate::{
    Result,
    key::{Name, Selector},
    op::{Control, Lane, Until},
    sys::sync::Mutex,
};

/// What a purge still finds after this many passes was put while it ran.
const MAX_PASSES: usize = 3;

type Matcher = dyn Fn(&[u8]) -> bool + Send + Sync;

/// State outside the store that a purge must reach too.
pub(crate) trait Purgeable: Send + Sync {
    /// After this, nothing that it took may start on its way to the store.
    fn purge(&self, selector: &Selector<'_>, control: &Control) -> Result<u64>;
}

struct WeakList<T: ?Sized>(Mutex<Vec<Weak<T>>>);

impl<T: ?Sized> Default for WeakList<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: ?Sized> WeakList<T> {
    /// The dead go only when the list is full, so a push takes constant time on average.
    fn push(&self, member: Weak<T>) {
        let mut members = self.0.lock();
        if members.len() == members.capacity() {
            members.retain(|known| known.strong_count() > 0);
            let live = members.len();
            members.reserve(live);
        }
        members.push(member);
    }

    fn live(&self) -> Vec<Arc<T>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

#[derive(Default)]
pub(super) struct Purges {
    others: WeakList<dyn Purgeable>,
    /// What the purges in progress take.
    running: WeakList<Matcher>,
}

impl Store {
    pub(crate) fn purge_too(&self, other: Weak<dyn Purgeable>) {
        self.0.purges.others.push(other);
    }

    /// An offload of such a name could put back what was read just before the purge came to it.
    pub(crate) fn is_being_purged(&self, name: Name<'_>) -> bool {
        self.0.purges.running.live().iter().any(|matches| matches(name.as_bytes()))
    }

    /// Removes objects for good, pinned or not, and says how many. It also takes the resident pages of the
    /// caches that were opened on this connection.
    pub fn purge(&self, selector: &Selector<'_>, control: &Control) -> Result<u64> {
        let matcher: Arc<Matcher> = Arc::new(selector.matcher());
        self.0.purges.running.push(Arc::downgrade(&matcher));
        let others = self.0.purges.others.live();
        let purge_others = || others.iter().try_for_each(|other| other.purge(selector, control).map(drop));
        purge_others()?;
        self.0.queue.wait_for(Lane::Write, Until::Done, control)?;
        let count = self.0.stack.purge(selector, control)?;
        // They may have fetched from the store while it was being purged.
        purge_others().map(|()| count)
    }
}

impl Stack {
    /// Gives the most that any one tier held.
    ///
    /// Other handles go on copying between the tiers. Each takes back a copy whose source has gone by the
    /// time that it ends. One that ended sooner may lie in a tier that was purged before its source, so
    /// the purge is repeated.
    fn purge(&self, selector: &Selector<'_>, control: &Control) -> Result<u64> {
        self.levels.iter().rev().try_for_each(|level| level.check_reachable(&control.step(self.timeout)))?;
        self.without_copies(control, || {
            let mut most = 0;
            for pass in 0..MAX_PASSES {
                let mut may_have_spread = false;
                // Slowest first, or a read could bring an object back up.
                for (purged_before, level) in self.levels.iter().rev().enumerate() {
                    let count = level.tier.purge(selector, control);
                    let count = count
                        .inspect_err(|error| level.observer.failed(error))
                        .map_err(|error| level.named(error))?;
                    if pass == 0 || count > 0 {
                        level.observer.purged(count);
                    }
                    most = most.max(count);
                    may_have_spread |= purged_before > 0 && count > 0;
                }
                if !may_have_spread {
                    break;
                }
            }
            Ok(most)
        })
    }
}
