//! A directory for a replay: the real table, allocator and policy, with no arena and the recorded clock.
//!
//! Only recorded actions change it. A cache looks objects up and pins them, and leaves no trace in the policy.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Local, Pinned,
    arena::Arena,
    format::{Format, MAX_BUDGET, MAX_ENTRIES, PAGE_BYTES},
    slot::Slot,
    table::{Chore, Table},
};
use crate::{
    Error, ErrorKind, Result,
    error::{ensure, error},
    key::Name,
    memory::Copier,
    op::Control,
    policy::Policy,
    records::{
        action::{Action, Object},
        record::Id,
    },
    store::{
        Item, Medium, Metadata,
        level::Level,
        observe::{TierObserver, object_id, object_of},
        tier::Tier,
    },
    sys::{file::nameless, fork::UninheritedFile, sync::Mutex},
};

/// From each object's id to what the recorded tier hashed its name to.
pub type Aliases = FxHashMap<Id, Id>;

/// A session, and its handle of the tier.
type User = (u64, u32);

/// How much a directory holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub pages: u64,
    pub entries: u64,
}

impl Shape {
    pub const PAGE_BYTES: u64 = PAGE_BYTES;

    /// As a URL's `size` and `objects` make it.
    pub fn of(budget: u64, objects: Option<u64>) -> Result<Self> {
        let format = Format::plan(budget, objects, PAGE_BYTES, 0)?;
        Ok(Self { pages: format.pages.into(), entries: format.entries.into() })
    }
}

/// What stands in for a table's seed and clock.
pub struct Stage {
    aliases: Arc<Aliases>,
    now: AtomicU64,
    is_acting: AtomicBool,
}

/// An object is stored under its hash.
fn name_of(hash: Id) -> String {
    format!("{:016x}", hash.0)
}

impl Stage {
    #[cold]
    pub fn hash(&self, name: &[u8]) -> u64 {
        let own = str::from_utf8(name).ok().and_then(|digits| u64::from_str_radix(digits, 16).ok());
        own.unwrap_or_else(|| {
            let id = object_id(name);
            self.aliases.get(&id).unwrap_or(&id).0
        })
    }

    pub fn now(&self) -> u64 {
        self.now.load(Relaxed)
    }

    pub fn is_acting(&self) -> bool {
        self.is_acting.load(Relaxed)
    }
}

pub struct Hollow {
    local: Arc<Local>,
    control: Control,
    /// Where nothing is ever evicted, each object takes one page.
    ignores_sizes: bool,
    /// By the recorded entry.
    pins: FxHashMap<(User, u32), Vec<Arc<Pinned>>>,
    /// What the recorded tier had for a reader and this one has not, with the pin that it got.
    missed: Vec<(Object, Option<(User, u32)>)>,
    doomed: FxHashSet<u64>,
    metadata: FxHashMap<Id, Metadata>,
}

impl Hollow {
    /// With no shape, it has room for all its `objects`.
    pub fn new(shape: Option<Shape>, objects: u64, policy: Policy, aliases: Arc<Aliases>) -> Result<Self> {
        // Objects that are dead and pinned, or not yet committed, take room too.
        let ample = 2 * objects + 1024;
        let Shape { pages, entries } = shape.unwrap_or(Shape { pages: ample, entries: ample });
        ensure!(
            (1..=MAX_BUDGET / PAGE_BYTES).contains(&pages) && (1..=MAX_ENTRIES).contains(&entries),
            Limit,
            "no directory has {pages} pages and {entries} objects"
        );
        let format = Format { budget: 0, entries: entries as u32, pages: pages as u32, seed: 0 };
        let table = Table::staged(format, Stage { aliases, now: 0.into(), is_acting: false.into() })?;
        let failed = |cause| Error::io("make a directory to replay in", cause);
        let locks = UninheritedFile::open(nameless).map_err(failed)?;
        let slot = Slot::claim(locks, &table.header().open_slots).map_err(failed)?;
        let local = Arc::new(Local {
            table,
            table_file: nameless().map_err(failed)?,
            arena: Arena::open(nameless().map_err(failed)?, 0, false, Arc::new(Copier::new(1)))?,
            slot: slot.ok_or_else(|| error!(Internal, "a new table has no free slot"))?.0,
            turns: Mutex::new(()),
            table_faults: 0.into(),
            daily_writes: None,
            policy,
            observer: TierObserver::new("replay".into()),
        });
        let (control, (pins, missed, doomed, metadata)) = (Control::new(Duration::MAX), Default::default());
        // With no ledger yet, the first write builds everything.
        local.write(&control, |_| Ok(()))?;
        Ok(Self { local, control, ignores_sizes: shape.is_none(), pins, missed, doomed, metadata })
    }

    pub(in crate::store) fn level(&self) -> Arc<Level> {
        let (local, observer) = (self.local.clone(), self.local.observer.clone());
        Level::new("replay".into(), Medium::Disk, Box::new(local.clone()), Some(local), observer)
    }

    /// Runs `body` at a recorded time, or for 0 just after the last.
    fn at(&mut self, time: u64, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        ensure!(time < 1 << 56, Invalid, "a directory's time is {time}, which no clock gives");
        let local = self.local.clone();
        let Some(stage) = &local.table.stage else { return Ok(()) };
        stage.now.store(if time == 0 { stage.now() + 1 } else { time }, Relaxed);
        stage.is_acting.store(true, Relaxed);
        let result = body(self);
        stage.is_acting.store(false, Relaxed);
        result
    }

    /// `None` if it is there already, or finds no room.
    fn reserve(&self, object: &Object) -> Result<Option<Pinned>> {
        let [name, parent, group] = [object.hash, object.parent, object.group].map(name_of);
        let named = |hash: Id, name| (hash.0 != 0).then(|| Name::new(name)).transpose();
        let item = Item {
            parent: named(object.parent, &parent)?,
            group: named(object.group, &group)?,
            priority: object.priority,
            metadata: self.metadata.get(&object.hash).copied().unwrap_or_default(),
            size: if self.ignores_sizes { 1 } else { object.bytes.max(1) },
            ..Item::new(Name::new(&name)?)
        };
        match self.local.begin(&item, self.local.table.format.pages, &self.control) {
            // Its group is full, since less has been evicted.
            Err(error) if error.kind() == ErrorKind::Limit => Ok(None),
            begun => begun.map(std::result::Result::ok),
        }
    }

    fn store(&self, object: &Object) -> Result<Option<Pinned>> {
        let Some(mut pinned) = self.reserve(object)? else { return Ok(None) };
        pinned.commit(0, &self.control).map(|_| Some(pinned))
    }

    fn keep(&mut self, pin: Option<(User, u32)>, pinned: Option<impl Into<Arc<Pinned>>>) {
        if let Some((pin, pinned)) = pin.zip(pinned) {
            self.pins.entry(pin).or_default().push(pinned.into());
        }
    }

    /// Stores what was missed, as the engine would after computing it. Call it once a request has been counted.
    pub fn refill(&mut self) -> Result<()> {
        std::mem::take(&mut self.missed).into_iter().try_for_each(|(object, pin)| {
            self.at(0, |this| this.store(&object).map(|pinned| this.keep(pin, pinned)))
        })
    }

    /// A put that the recorded cache did not make at this time.
    pub fn put(&mut self, item: &Item<'_>) -> Result<()> {
        let object = object_of(item, |name| self.local.table.hash(name));
        self.metadata.insert(object.hash, item.metadata);
        self.at(0, |this| this.store(&object).map(drop))
    }

    pub fn act(&mut self, user: User, action: &Action) -> Result<()> {
        if !matches!(action, Action::Use { .. }) {
            self.refill()?;
        }
        let local = self.local.clone();
        match *action {
            Action::Use { time, object, pin } => self.at(time, |this| {
                let (name, pin) = (name_of(object.hash), pin.map(|pin| (user, pin)));
                let pinned = local.pin(&mut Item::new(Name::new(&name)?));
                this.missed.extend(pinned.is_none().then_some((object, pin)));
                this.keep(pin, pinned);
                Ok(())
            })?,
            Action::Describe { hash, steps } => {
                self.metadata.insert(hash, Metadata::new(bytemuck::bytes_of(&steps))?);
            }
            Action::Reserve { time, object, pin } => self.at(time, |this| {
                let pinned = if pin.is_some() { this.reserve(&object) } else { this.store(&object) }?;
                this.keep(pin.map(|pin| (user, pin)), pinned);
                Ok(())
            })?,
            Action::Commit { time, pin } => self.at(time, |this| {
                let reserved =
                    this.pins.get_mut(&(user, pin)).and_then(|pins| Arc::get_mut(pins.first_mut()?));
                reserved.map_or(Ok(()), |reserved| reserved.commit(0, &this.control).map(drop))
            })?,
            Action::Unpin { pin } => drop(self.pins.get_mut(&(user, pin)).and_then(Vec::pop)),
            Action::Evict { hash } => drop(local.evict(Name::new(&name_of(hash))?, &self.control)?),
            Action::Drop { hash } => local.remove(Name::new(&name_of(hash))?, &self.control)?,
            Action::Doom { hash } => drop(self.doomed.insert(hash.0)),
            Action::Purge { takes_all } => {
                let doomed = std::mem::take(&mut self.doomed);
                local.kill_matching(
                    |name| takes_all || doomed.contains(&local.table.hash(name)),
                    &self.control,
                )?;
            }
            Action::Rebuild if local.table.high_water() != Ok(0) => {
                local.table.add_chore(Chore::Rebuild);
                local.write(&self.control, |_| Ok(()))?;
            }
            _ => {}
        }
        Ok(())
    }

    /// A process's pins end with it.
    pub fn end_session(&mut self, session: u64) {
        self.pins.retain(|((its, _), _), _| *its != session);
    }
}
