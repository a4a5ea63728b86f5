//! One tier in its place in a stack, behind a breaker.
//!
//! While the breaker is open, calls fail at once and a thread of its own looks for the tier's return, so
//! that no caller pays for a probe.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{
    Outcome, StoreOptions,
    behind::Backlog,
    local::Local,
    mooncake::Mooncake,
    observe::TierObserver,
    tier::{Items, Tier},
    url::TierUrl,
};
use crate::{
    Error, ErrorKind, Result,
    error::error,
    memory::Copier,
    op::{Control, Workers},
    sys::sync::{Mutex, RwLock},
};

const FAILURES_TO_OPEN: u32 = 3;
/// A server that has settled nothing for this long, in one call or several, is frozen.
const STALL: Duration = Duration::from_millis(250);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// Making a store in memory touches all of it.
const MAKE_DIRECTORY_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    Memory,
    Disk,
    Mooncake,
    Valkey,
}

pub struct Level {
    /// Names the tier in errors. It holds no password.
    pub label: String,
    pub medium: Medium,
    pub tier: Box<dyn Tier>,
    pub local: Option<Arc<Local>>,
    pub backlog: Backlog,
    pub observer: Arc<TierObserver>,
    /// Copies into this tier share it, and a removal takes it, so that they cannot undo one.
    pub copying: Arc<RwLock<()>>,
    failures: AtomicU32,
    /// How long calls have waited in vain since one last got an answer.
    stalled_micros: AtomicU64,
    is_down: AtomicBool,
    last_failure: Mutex<Option<Error>>,
    is_closed: AtomicBool,
    prober: Workers,
}

impl Level {
    /// A server that cannot be reached gives a level that is down. Any other fault is an error.
    pub fn connect(
        url: &TierUrl,
        options: &StoreOptions,
        copier: &Arc<Copier>,
        is_last: bool,
    ) -> Result<Arc<Self>> {
        let label = match url {
            TierUrl::Local(url) => format!("{:?}", url.path),
            TierUrl::Mooncake(url) => format!("mooncake://{}", url.master),
            TierUrl::Valkey(url) => format!("redis://{}", url.server),
        };
        let observer = TierObserver::new(match url {
            TierUrl::Local(url) => url.path.to_string_lossy().into(),
            _ => label.clone(),
        });
        let named = |error: Error| error.within(format_args!("tier {label}"));
        let control = |default| Control::new(options.connect_timeout.unwrap_or(default));
        let (tier, medium, local): (Box<dyn Tier>, _, _) = match url {
            TierUrl::Local(url) => {
                let may_create = !options.must_exist || url.size.is_some() || url.is_default;
                let control = control(MAKE_DIRECTORY_TIMEOUT);
                let local = Local::open(url, may_create, copier.clone(), observer.clone(), &control);
                let local = local.inspect_err(|error| observer.failed(error)).map_err(named)?;
                (
                    Box::new(local.clone()),
                    if local.is_in_memory() { Medium::Memory } else { Medium::Disk },
                    Some(local),
                )
            }
            TierUrl::Mooncake(url) => {
                // After an unretired read, no slower tier could safely fill the same memory.
                let mooncake = Mooncake::new(url, copier.clone(), is_last, &control(StoreOptions::TIMEOUT));
                (
                    Box::new(mooncake.inspect_err(|error| observer.not_opened(error)).map_err(named)?),
                    Medium::Mooncake,
                    None,
                )
            }
            #[cfg(feature = "valkey")]
            TierUrl::Valkey(url) => {
                (Box::new(super::valkey::Valkey::new(url, copier.clone())), Medium::Valkey, None)
            }
            #[cfg(not(feature = "valkey"))]
            TierUrl::Valkey(_) => return Err(named(error!(Unsupported, "this build has KVLOFT_VALKEY off"))),
        };
        let outage = match tier.probe(&control(StoreOptions::TIMEOUT)) {
            Err(error) if !matches!(error.kind(), ErrorKind::Io | ErrorKind::Timeout) => {
                observer.not_opened(&error);
                return Err(named(error));
            }
            outcome => outcome.err(),
        };
        observer.opened(medium, local.as_ref().map(|local| local.describe()));
        let level = Self::new(label, medium, tier, local, observer);
        outage.inspect(|cause| level.trip(cause));
        Ok(level)
    }

    pub fn new(
        label: String,
        medium: Medium,
        tier: Box<dyn Tier>,
        local: Option<Arc<Local>>,
        observer: Arc<TierObserver>,
    ) -> Arc<Self> {
        Arc::new(Self {
            label,
            medium,
            tier,
            local,
            backlog: Backlog::new(observer.clone()),
            observer,
            copying: Arc::default(),
            failures: AtomicU32::new(0),
            stalled_micros: AtomicU64::new(0),
            is_down: AtomicBool::new(false),
            last_failure: Mutex::new(None),
            is_closed: AtomicBool::new(false),
            prober: Workers::new("kvloft-probe", 1),
        })
    }

    pub fn named(&self, error: Error) -> Error {
        error.within(format_args!("tier {}", self.label))
    }

    pub fn check_up(&self) -> Result<()> {
        match self.is_down.load(Relaxed).then(|| self.last_failure.lock().clone()).flatten() {
            Some(cause) => Err(error!(Io, "tier {} is down: {cause}", self.label)),
            None => Ok(()),
        }
    }

    /// For work that may take hours, and is worth a try on a tier that is down. It must answer first.
    pub fn check_reachable(&self, control: &Control) -> Result<()> {
        self.check_up().or_else(|_| self.tier.probe(control).map_err(|error| self.named(error)))
    }

    /// Runs a batch on the tier, unless it is down.
    pub fn run(
        self: &Arc<Self>,
        items: &mut Items<'_, '_>,
        batch: impl FnOnce(&dyn Tier, &mut Items<'_, '_>) -> Result<()>,
    ) -> Result<()> {
        items.iter_mut().for_each(|item| item.outcome = Outcome::Failed);
        if items.is_empty() {
            return Ok(());
        }
        self.check_up()?;
        let start = self.local.is_none().then(Instant::now);
        let result = batch(&*self.tier, items);
        if self.local.is_none() {
            self.note_damage(items);
        }
        let Err(error) = result else {
            self.forget_failures();
            return Ok(());
        };
        self.observer.failed(&error);
        let has_failed = match error.kind() {
            ErrorKind::Io => self.failures.fetch_add(1, Relaxed) + 1 >= FAILURES_TO_OPEN,
            ErrorKind::Timeout if items.iter().all(|item| item.outcome == Outcome::Failed) => {
                let waited = start.map_or(0, |start| start.elapsed().as_micros() as u64);
                Duration::from_micros(self.stalled_micros.fetch_add(waited, Relaxed) + waited) >= STALL
            }
            ErrorKind::Timeout => {
                self.forget_failures();
                false
            }
            _ => false,
        };
        if has_failed {
            self.trip(&error);
        }
        Err(self.named(error))
    }

    fn forget_failures(&self) {
        if self.failures.load(Relaxed) != 0 || self.stalled_micros.load(Relaxed) != 0 {
            self.failures.store(0, Relaxed);
            self.stalled_micros.store(0, Relaxed);
        }
    }

    fn trip(self: &Arc<Self>, cause: &Error) {
        *self.last_failure.lock() = Some(cause.clone());
        if self.is_down.swap(true, Relaxed) {
            return;
        }
        tracing::warn!("tier {} is down: {cause}", self.label);
        self.observer.breaker_opened(cause);
        let level = Arc::downgrade(self);
        let probing = self.prober.spawn(move || {
            for pause in std::iter::successors(Some(FIRST_PAUSE), |&pause| Some(LONGEST_PAUSE.min(pause * 2)))
            {
                std::thread::sleep(pause);
                if level.upgrade().is_none_or(|level| level.is_closed.load(Relaxed) || level.try_to_recover())
                {
                    return;
                }
            }
        });
        // With nobody to close it again, the breaker must not stay open.
        if probing.is_err() {
            self.observer.breaker_closed();
            self.is_down.store(false, Relaxed);
        }
    }

    fn try_to_recover(&self) -> bool {
        if let Err(cause) = self.tier.probe(&Control::new(PROBE_TIMEOUT)) {
            *self.last_failure.lock() = Some(cause);
            return false;
        }
        tracing::info!("tier {} is up again", self.label);
        self.observer.breaker_closed();
        self.forget_failures();
        self.is_down.store(false, Relaxed);
        true
    }

    pub fn close(&self, control: &Control) {
        self.is_closed.store(true, Relaxed);
        self.backlog.abandon();
        self.tier.close(control);
    }
}

impl Drop for Level {
    fn drop(&mut self) {
        if *self.is_down.get_mut() {
            self.observer.forget_breaker();
        }
    }
}
