//! Named bytes outside the engine.

mod digest;
mod item;
mod local;
mod url;

use std::{sync::Arc, time::Duration};

pub use digest::{digest_file, digest_loaded_binary};
pub use item::{Item, Metadata, Outcome};
pub(crate) use local::Pinned;
pub use local::{Borrow, Eviction, Listing, Reservation, Stats, Verification};

use self::local::Local;
use crate::{
    Result,
    error::ensure,
    key::{Name, Selector},
    memory::{Copier, Regions},
    op::{Control, Operation, Runner},
};

/// What every back end does. A batch sets each item's outcome, and returns the first failure.
trait Tier {
    fn exists(&self, items: &mut [Item<'_>], control: &Control) -> Result<()>;
    fn get(&self, items: &mut [Item<'_>], control: &Control) -> Result<()>;
    fn put(&self, items: &mut [Item<'_>], control: &Control) -> Result<()>;
    fn purge(&self, selector: &Selector<'_>, control: &Control) -> Result<u64>;
}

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
    /// Long, because making a store in memory touches all of it.
    pub connect_timeout: Duration,
    /// How many threads share a large copy, the caller's included.
    pub copy_threads: usize,
    /// Make no store in a directory that has none, unless the URL gives its size.
    pub must_exist: bool,
}

impl StoreOptions {
    pub const MAX_COPY_THREADS: usize = 64;
}

impl Default for StoreOptions {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(10),
            connect_timeout: Duration::from_secs(300),
            copy_threads: std::thread::available_parallelism().map_or(1, |cores| cores.get().min(4)),
            must_exist: false,
        }
    }
}

struct Shared {
    runner: Runner,
    local: Arc<Local>,
    regions: Regions,
    timeout: Duration,
}

/// A connection to a store. Clones share it, and any thread may use it.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

impl Store {
    pub fn connect(url: impl AsRef<[u8]>, options: StoreOptions) -> Result<Self> {
        let (threads, most) = (options.copy_threads, StoreOptions::MAX_COPY_THREADS);
        ensure!((1..=most).contains(&threads), Limit, "copy_threads is {threads}; it must be 1 to {most}");
        let url = url::parse(url.as_ref())?;
        let may_create = !options.must_exist || url.size.is_some() || url.is_default;
        let local =
            Local::open(&url, may_create, Copier::new(threads), &Control::new(options.connect_timeout))
                .map_err(|error| error.within(format_args!("store {:?}", url.path)))?;
        Ok(Self(Arc::new(Shared {
            runner: Runner::new(),
            local,
            regions: Regions::default(),
            timeout: options.timeout,
        })))
    }

    /// Starts a call's clock. `None` is the store's own timeout.
    pub fn control(&self, timeout: Option<Duration>) -> Control {
        Control::new(timeout.unwrap_or(self.0.timeout))
    }

    /// Runs a batch on this thread. It is an error only if some item's outcome is `Failed`.
    pub fn run(&self, batch: Batch, items: &mut [Item<'_>], control: &Control) -> Result<()> {
        batch.check(items)?;
        items.iter_mut().for_each(|item| item.outcome = Outcome::Failed);
        match batch {
            Batch::Exists => self.0.local.exists(items, control),
            Batch::Get => self.0.local.get(items, control),
            Batch::Put => self.0.local.put(items, control),
        }
    }

    /// Runs work on one of the store's threads.
    pub fn submit(
        &self,
        control: Control,
        bytes_total: u64,
        work: impl FnOnce(&Control) -> Result<()> + Send + 'static,
    ) -> Result<Arc<Operation>> {
        self.0.runner.submit(control, bytes_total, work)
    }

    /// Waits for all submitted work to retire.
    pub fn drain(&self, control: &Control) -> Result<()> {
        self.0.runner.drain(control)
    }

    /// Room for `item.size` bytes, to fill and commit. `None` if the name is there or there is no room.
    pub fn reserve(&self, item: &mut Item<'_>, control: &Control) -> Result<Option<Reservation>> {
        item.check_storable(item.size)?;
        item.outcome = Outcome::Failed;
        self.0.local.reserve(item, control)
    }

    /// An object's verified bytes. `None` if it is missing or damaged.
    pub fn borrow(&self, item: &mut Item<'_>, control: &Control) -> Result<Option<Borrow>> {
        let Some(pinned) = self.pin(item) else { return Ok(None) };
        item.outcome = Outcome::Failed;
        let borrow = pinned.open(control)?;
        item.outcome = if borrow.is_some() { Outcome::Done } else { Outcome::Damaged };
        Ok(borrow)
    }

    /// Whether a name is there, for a caller that watches its own deadline.
    pub(crate) fn contains(&self, item: &mut Item<'_>) -> bool {
        self.0.local.look_up(item).is_ok()
    }

    /// Holds an object in place without reading it.
    pub(crate) fn pin(&self, item: &mut Item<'_>) -> Option<Arc<Pinned>> {
        self.0.local.pin(item)
    }

    /// Removes objects for good, pinned or not, and says how many.
    pub fn purge(&self, selector: &Selector<'_>, control: &Control) -> Result<u64> {
        self.0.local.purge(selector, control)
    }

    /// Removes an object and the rest of its group, unless one of them is pinned.
    pub fn evict(&self, name: Name<'_>, control: &Control) -> Result<Eviction> {
        self.0.local.evict(name, control)
    }

    /// Every object, in no order. It reads no payload.
    pub fn list(&self) -> impl Iterator<Item = Listing> {
        self.0.local.list()
    }

    /// The size of the largest object.
    pub fn capacity(&self) -> u64 {
        self.0.local.capacity()
    }

    pub fn stats(&self, control: &Control) -> Result<Stats> {
        self.0.local.stats(control)
    }

    /// Checks the table and every object, and drops what is damaged.
    pub fn verify(&self, control: &Control) -> Result<Verification> {
        self.0.local.verify(control)
    }

    pub(crate) fn regions(&self) -> &Regions {
        &self.0.regions
    }

    pub(crate) fn copier(&self) -> &Copier {
        self.0.local.copier()
    }
}
