//! Work in flight: its deadline, cancellation, progress and result.

mod workers;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
pub(crate) use workers::Workers;

use crate::{Error, Result, error::ensure};

/// Longer than anyone waits, and short enough to add to any instant.
const FOREVER: Duration = Duration::from_secs(10 * 365 * 86_400);

/// What running work consults and reports to. Every call that can wait takes one.
#[derive(Debug)]
pub struct Control {
    timeout: Duration,
    deadline: Instant,
    cancelled: AtomicBool,
    bytes_moved: AtomicU64,
}

impl Control {
    pub fn new(timeout: Duration) -> Self {
        let deadline = Instant::now() + timeout.min(FOREVER);
        Self { timeout, deadline, cancelled: AtomicBool::new(false), bytes_moved: AtomicU64::new(0) }
    }

    /// The time left, or why the work must stop.
    pub(crate) fn check(&self) -> Result<Duration> {
        ensure!(!self.cancelled.load(Relaxed), Cancelled, "the operation was cancelled");
        let left = self.deadline.saturating_duration_since(Instant::now());
        ensure!(!left.is_zero(), Timeout, "the timeout of {:?} passed", self.timeout);
        Ok(left)
    }

    /// `check` for loops whose steps cost less than reading the clock.
    pub(crate) fn check_at(&self, step: usize) -> Result<()> {
        if step % 64 == 63 { self.check().map(drop) } else { Ok(()) }
    }

    pub(crate) fn add_progress(&self, bytes: u64) {
        self.bytes_moved.fetch_add(bytes, Relaxed);
    }
}

/// A snapshot of an operation.
#[derive(Clone, Debug)]
pub struct Progress {
    /// `None` until the work has finished.
    pub result: Option<Result<()>>,
    /// The caller's memory is free again.
    pub retired: bool,
    pub bytes_moved: u64,
    pub bytes_total: u64,
}

/// Work that runs on one of kvloft's threads.
pub struct Operation {
    control: Control,
    bytes_total: u64,
    result: Mutex<Option<Result<()>>>,
    finished: Condvar,
}

impl Operation {
    pub fn cancel(&self) {
        self.control.cancelled.store(true, Relaxed);
    }

    /// Waits until the operation has retired or the timeout has passed.
    pub fn wait(&self, timeout: Duration) -> Progress {
        let mut result = self.result.lock();
        self.finished.wait_while_for(&mut result, |result| result.is_none(), timeout.min(FOREVER));
        Progress {
            // Local work lets go of memory before it reports.
            retired: result.is_some(),
            result: result.clone(),
            bytes_moved: self.control.bytes_moved.load(Relaxed),
            bytes_total: self.bytes_total,
        }
    }
}

/// Runs operations, a bounded number at a time.
pub(crate) struct Runner {
    workers: Workers,
    in_flight: Arc<(Mutex<usize>, Condvar)>,
}

impl Runner {
    const THREADS: usize = 4;
    const MAX_IN_FLIGHT: usize = 4096;

    pub fn new() -> Self {
        Self { workers: Workers::new("kvloft-op", Self::THREADS), in_flight: Arc::default() }
    }

    /// `work` is run even when its time is up, so that it can mark what it did not do.
    pub fn submit(
        &self,
        control: Control,
        bytes_total: u64,
        work: impl FnOnce(&Control) -> Result<()> + Send + 'static,
    ) -> Result<Arc<Operation>> {
        let operation =
            Arc::new(Operation { control, bytes_total, result: Mutex::new(None), finished: Condvar::new() });
        let (running, in_flight) = (operation.clone(), self.in_flight.clone());
        let mut count = self.in_flight.0.lock();
        ensure!(*count < Self::MAX_IN_FLIGHT, Busy, "{count} operations are in flight already");
        self.workers.spawn(move || {
            let result = catch_unwind(AssertUnwindSafe(|| work(&running.control)));
            let mut count = in_flight.0.lock();
            *running.result.lock() = Some(result.unwrap_or_else(|panic| Err(Error::from_panic(&*panic))));
            running.finished.notify_all();
            *count -= 1;
            in_flight.1.notify_all();
        })?;
        *count += 1;
        Ok(operation)
    }

    /// Waits for every operation to retire.
    pub fn drain(&self, control: &Control) -> Result<()> {
        let mut count = self.in_flight.0.lock();
        self.in_flight.1.wait_while_until(&mut count, |count| *count > 0, control.deadline);
        ensure!(*count == 0, Timeout, "{count} operations have not retired, and still use their memory");
        Ok(())
    }
}
