//! Work in flight: its deadline, cancellation, progress and result.

mod observe;
mod queue;
mod turns;
mod workers;

use std::{
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

pub use queue::{Lane, Limits, Operation, Progress, Until};
pub(crate) use queue::{Loan, Queue};
pub(crate) use turns::{Turn, Turns};
pub(crate) use workers::{Pending, Workers};

use crate::{Result, error::ensure};

/// Longer than anyone waits, and short enough to add to any instant.
const FOREVER: Duration = Duration::from_secs(10 * 365 * 86_400);
/// A cancel wakes nobody, so whoever waits looks for one this often.
const CANCEL_CHECK: Duration = Duration::from_millis(20);

/// What running work consults and reports to. Every call that can wait takes one.
#[derive(Debug)]
pub struct Control {
    timeout: Duration,
    deadline: Instant,
    /// How long one wait for a peer may last, however far off the deadline is.
    silence: Duration,
    cancelled: AtomicBool,
    /// How many steps are running that must not stop halfway.
    unstoppable: AtomicU64,
    bytes_moved: AtomicU64,
    /// Set for submitted work. The operation retires when no strong reference is left.
    loan: Weak<Loan>,
    may_retire_late: OnceLock<()>,
}

impl Control {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            deadline: Instant::now() + timeout.min(FOREVER),
            silence: FOREVER,
            cancelled: AtomicBool::new(false),
            unstoppable: AtomicU64::new(0),
            bytes_moved: AtomicU64::new(0),
            loan: Weak::new(),
            may_retire_late: OnceLock::new(),
        }
    }

    /// For long work: it also stops once a peer has moved nothing for this long.
    pub fn with_silence(self, silence: Duration) -> Self {
        Self { silence, ..self }
    }

    pub fn bytes_moved(&self) -> u64 {
        self.bytes_moved.load(Relaxed)
    }

    /// Asks the work to stop, from any thread.
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    /// The time left, or why the work must stop.
    pub(crate) fn check(&self) -> Result<Duration> {
        if self.unstoppable.load(Relaxed) > 0 {
            return Ok(FOREVER);
        }
        ensure!(!self.cancelled.load(Relaxed), Cancelled, "the operation was cancelled");
        let left = self.deadline.saturating_duration_since(Instant::now());
        ensure!(!left.is_zero(), Timeout, "the timeout of {:?} passed", self.timeout);
        Ok(left)
    }

    /// The time since the call began.
    pub(crate) fn elapsed(&self) -> Duration {
        (self.deadline - self.timeout.min(FOREVER)).elapsed()
    }

    /// Runs work that neither a cancel nor the deadline stops.
    pub(crate) fn without_stopping<T>(&self, work: impl FnOnce() -> T) -> T {
        self.unstoppable.fetch_add(1, Relaxed);
        let result = work();
        self.unstoppable.fetch_sub(1, Relaxed);
        result
    }

    /// For a short step of the work, which gets no more than `limit`. A cancel does not reach it.
    pub(crate) fn step(&self, limit: Duration) -> Self {
        Self::new(self.check().unwrap_or_default().min(limit))
    }

    /// `check` for loops whose steps cost less than reading the clock.
    pub(crate) fn check_at(&self, step: usize) -> Result<()> {
        if step % 64 == 63 { self.check().map(drop) } else { Ok(()) }
    }

    /// How long to sleep before checking again.
    pub(crate) fn next_wait(&self) -> Result<Duration> {
        self.check().map(|left| left.min(CANCEL_CHECK))
    }

    /// As `next_wait`, in a wait that has lasted this long.
    pub(crate) fn next_wait_after(&self, waited: Duration) -> Result<Duration> {
        ensure!(waited < self.silence, Timeout, "there was no answer for {:?}", self.silence);
        self.next_wait()
    }

    /// Calls `attempt`, with how long it may wait, until it gives something or the work must stop.
    pub(crate) fn retry<T>(&self, attempt: impl FnMut(Duration) -> Option<T>) -> Result<T> {
        self.retry_within(Duration::ZERO, attempt)
    }

    /// As `retry`, where a wait of `expected` is no silence.
    pub(crate) fn retry_within<T>(
        &self,
        expected: Duration,
        mut attempt: impl FnMut(Duration) -> Option<T>,
    ) -> Result<T> {
        let (mut wait, mut waited) = (Duration::ZERO, Duration::ZERO);
        loop {
            if let Some(value) = attempt(wait) {
                return Ok(value);
            }
            waited += wait;
            wait = self.next_wait_after(waited.saturating_sub(expected))?;
        }
    }

    pub(crate) fn add_progress(&self, bytes: u64) {
        self.bytes_moved.fetch_add(bytes, Relaxed);
    }

    /// Says that the work's memory stays untouched until the operation retires, and not just until the
    /// work returns. It has no effect on work that was not submitted.
    pub(crate) fn allow_late_retirement(&self) {
        self.may_retire_late.get_or_init(|| ());
    }

    /// Keeps the operation from retiring, if it may retire late.
    pub(crate) fn extend_loan(&self) -> Option<Arc<Loan>> {
        self.may_retire_late.get().and_then(|()| self.loan.upgrade())
    }
}
