//! Named bytes outside the engine.

mod behind;
mod digest;
mod header;
mod hold;
mod item;
mod level;
mod local;
mod mooncake;
mod object;
mod observe;
mod purge;
mod report;
mod stack;
mod tier;
pub mod url;
#[cfg(feature = "valkey")]
mod valkey;

use std::{os::fd::RawFd, sync::Arc, time::Duration};

pub use digest::{digest_file, digest_loaded_binary};
pub use hold::Borrow;
pub(crate) use item::Label;
pub use item::{Item, Metadata, Outcome};
pub use level::Medium;
pub(crate) use local::{Aliases, Hollow, Shape};
pub use local::{Eviction, Listing, Stats, Verification};
pub(crate) use object::Pinned;
pub use object::Reservation;
pub(crate) use purge::Purgeable;
pub use report::TierStats;
pub use url::MAX_TIERS;

use self::{observe::StoreObserver, stack::Stack};
use crate::{
    Error, ErrorKind, Result,
    error::ensure,
    key::Name,
    memory::{Copier, Region, Regions},
    op::{Control, Lane, Limits, Operation, Queue, Until},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Batch {
    Exists,
    Get,
    Put,
}

impl Batch {
    pub const MAX_ITEMS: usize = 1 << 20;

    /// Refuses a malformed batch before any of it is done.
    pub(crate) fn check(self, items: &[Item<'_>]) -> Result<()> {
        items.iter().try_for_each(|item| match self {
            Self::Exists => Ok(()),
            Self::Get => {
                ensure!(item.bytes.is_writable(), Invalid, "the memory for \"{}\" is read-only", item.name);
                Ok(())
            }
            Self::Put => item.check_storable(item.bytes.len()),
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct StoreOptions {
    /// For calls that name none.
    pub timeout: Duration,
    /// For each tier. By default a server gets `TIMEOUT`, and a directory minutes to be made.
    pub connect_timeout: Option<Duration>,
    /// How many threads share a large copy, the caller's included.
    pub copy_threads: usize,
    pub limits: Limits,
    /// Make no store in a directory that has none, unless the URL gives its size.
    pub must_exist: bool,
}

impl StoreOptions {
    pub const TIMEOUT: Duration = Duration::from_secs(5);
    pub const MAX_COPY_THREADS: usize = 64;
}

impl Default for StoreOptions {
    fn default() -> Self {
        Self {
            timeout: Self::TIMEOUT,
            connect_timeout: None,
            copy_threads: std::thread::available_parallelism().map_or(1, |cores| cores.get().min(4)),
            limits: Limits::default(),
            must_exist: false,
        }
    }
}

struct Shared {
    queue: Queue,
    stack: Arc<Stack>,
    regions: Regions,
    purges: purge::Purges,
    /// How long the last reference waits for writes behind, and for the tiers to close.
    patience: Duration,
    observer: StoreObserver,
}

impl Shared {
    fn flush_behind(&self, control: &Control) -> Result<()> {
        let flush =
            |level: &Arc<level::Level>| level.backlog.flush(control).map_err(|error| level.named(error));
        self.stack.levels.iter().try_for_each(flush)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let control = Control::new(self.patience);
        self.flush_behind(&control).unwrap_or_else(|error| tracing::warn!("closing dropped writes: {error}"));
        self.stack.close(&control);
    }
}

/// A connection to a store. Clones share it, and any thread may use it.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

impl Store {
    /// It fails if a directory cannot be opened, a tier is set up wrongly, or every tier is down.
    pub fn connect(url: impl AsRef<[u8]>, options: StoreOptions) -> Result<Self> {
        let (threads, most) = (options.copy_threads, StoreOptions::MAX_COPY_THREADS);
        ensure!((1..=most).contains(&threads), Limit, "copy_threads is {threads}; it must be 1 to {most}");
        Ok(Self::on(Stack::connect(&url::parse(url.as_ref())?, &options)?, options))
    }

    /// For a replay, which only looks objects up and pins them.
    pub(crate) fn of_hollows<'a>(tiers: impl Iterator<Item = &'a Hollow>) -> Self {
        let options = StoreOptions { copy_threads: 1, timeout: Duration::MAX, ..StoreOptions::default() };
        Self::on(Arc::new(Stack::new(tiers.map(Hollow::level).collect(), &options)), options)
    }

    fn on(stack: Arc<Stack>, options: StoreOptions) -> Self {
        Self(Arc::new(Shared {
            queue: Queue::new(options.limits),
            stack,
            regions: Regions::default(),
            purges: purge::Purges::default(),
            patience: options.timeout,
            observer: StoreObserver::new(),
        }))
    }

    /// Waits for operations to retire and writes to finish. If this is the last clone, closes the tiers.
    pub fn close(self, control: &Control) -> Result<()> {
        let in_use = |error| Error::new(ErrorKind::Busy, error);
        let retire = |lane| self.0.queue.wait_for(lane, Until::Retired, control).map_err(in_use);
        let result = retire(Lane::Read).and(retire(Lane::Write)).and(self.0.flush_behind(control));
        if let Some(mut shared) = Arc::into_inner(self.0) {
            shared.patience = control.check().unwrap_or_default();
        }
        result
    }

    /// Starts a call's clock. `None` is the store's own timeout.
    pub fn control(&self, timeout: Option<Duration>) -> Control {
        Control::new(timeout.unwrap_or(self.0.stack.timeout))
    }

    pub fn tiers(&self) -> usize {
        self.0.stack.levels.len()
    }

    pub(crate) fn has_remote_tier(&self) -> bool {
        self.0.stack.levels.iter().any(|level| level.local.is_none())
    }

    /// The size of the largest object, unless a server decides that.
    pub fn capacity(&self) -> Option<u64> {
        self.0.stack.levels.iter().try_fold(0, |most, level| Some(level.local.as_ref()?.capacity().max(most)))
    }

    /// The size of the directory that pins and pulls take their room in.
    pub(crate) fn first_capacity(&self) -> Option<u64> {
        self.0.stack.levels.iter().find_map(|level| Some(level.local.as_ref()?.capacity()))
    }

    /// Runs a batch on this thread. It is an error only if some item's outcome is `Failed`.
    pub fn run(&self, batch: Batch, items: &mut [Item<'_>], control: &Control) -> Result<()> {
        batch.check(items)?;
        items.iter_mut().for_each(|item| item.checksum = None);
        let result = match batch {
            Batch::Exists => self.0.stack.exists(items, control),
            Batch::Get => self.0.stack.get(items, control),
            Batch::Put => self.0.stack.put(items, control),
        };
        self.0.observer.ran(batch, items);
        result
    }

    /// As a batch of `Exists`, but it gives the tier that has each item, and metadata only if asked to.
    pub(crate) fn locate(
        &self,
        items: &mut [Item<'_>],
        describes: bool,
        control: &Control,
    ) -> (Vec<usize>, Result<()>) {
        let (mut tiers, mut open) = (vec![0; items.len()], Vec::from_iter(0..items.len()));
        let result = self.0.stack.fall_through(items, |tier, level, items| {
            // A server that has used up the time must not hide what a directory has.
            let own = (level.local.is_some() && self.has_remote_tier()).then(|| self.control(None));
            let control = own.as_ref().unwrap_or(control);
            items.iter_mut().for_each(|item| item.outcome = Outcome::Failed);
            let result = control.check().and_then(|_| {
                level.run(items, |tier, items| match describes {
                    true => tier.exists(items, control),
                    false => tier.contains(items, control),
                })
            });
            open.iter().for_each(|&index| tiers[index] = tier);
            let mut asked = items.iter();
            open.retain(|_| asked.next().is_some_and(|item| !item.outcome.settles()));
            result
        });
        (tiers, result)
    }

    /// Marks as done the items that a put would find there already, and sees that the slower tiers get
    /// them too. A failure is left for the put to meet.
    pub(crate) fn skip_stored(&self, items: &mut [Item<'_>], control: &Control) {
        let (stack, mut items) = (&self.0.stack, items.iter_mut().collect::<stack::Refs<'_, '_>>());
        let _ = stack.levels[0]
            .run(&mut stack.not_stored_below(0, &mut items), |tier, items| tier.contains(items, control));
        let stored = items.iter().filter(|item| item.outcome == Outcome::Done);
        stored.for_each(|item| stack.write_behind(item, 0, 1..stack.levels.len()));
    }

    /// Runs work on one of the store's threads.
    pub fn submit(
        &self,
        lane: Lane,
        control: Control,
        bytes_total: u64,
        work: impl FnOnce(&Control) -> Result<()> + Send + 'static,
    ) -> Result<Arc<Operation>> {
        self.0.queue.submit(lane, control, bytes_total, work)
    }

    /// A descriptor that becomes readable whenever an operation is done or retires.
    pub fn event_descriptor(&self) -> Result<RawFd> {
        self.0.queue.event_descriptor()
    }

    /// Waits for the writes that were submitted or went behind before this call.
    pub fn flush(&self, control: &Control) -> Result<()> {
        self.0.queue.wait_for(Lane::Write, Until::Done, control)?;
        self.0.flush_behind(control)
    }

    /// Removes an object and the rest of its group, unless one of them is pinned.
    pub fn evict(&self, name: Name<'_>, control: &Control) -> Result<Eviction> {
        self.0.stack.evict(name, control)
    }

    /// The tiers may use registered host memory in place.
    pub fn register(&self, region: Arc<Region>) -> u64 {
        if let Some(addresses) = region.host_addresses() {
            self.0.stack.levels.iter().for_each(|level| level.tier.register(addresses.clone()));
        }
        self.0.regions.register(region)
    }

    pub fn unregister(&self, id: u64) -> Result<()> {
        self.0.regions.unregister(id, |region| {
            let (Some(addresses), control) = (region.host_addresses(), self.control(None)) else {
                return Ok(());
            };
            let unregister = |level: &Arc<level::Level>| {
                level.tier.unregister(&addresses, &control).map_err(|error| level.named(error))
            };
            self.0.stack.levels.iter().try_for_each(unregister)
        })
    }

    pub(crate) fn queue(&self) -> &Queue {
        &self.0.queue
    }

    pub(crate) fn regions(&self) -> &Regions {
        &self.0.regions
    }

    pub(crate) fn copier(&self) -> &Copier {
        &self.0.stack.copier
    }
}
