//! The queue of submitted operations. It is bounded, and reads never wait behind writes.

use std::{
    collections::BTreeMap,
    os::fd::RawFd,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::{Control, FOREVER, Workers, observe::Observer};
use crate::{
    Error, Result,
    error::error,
    sys::{
        event::Event,
        sync::{Condvar, Mutex},
    },
};

/// How often operations that wait for a thread are checked for a passed deadline or a cancel.
const SWEEP_EVERY: Duration = Duration::from_millis(2);
/// A longer queue is checked less often, so that checking takes a fixed share of a core.
const OPERATIONS_PER_SWEEP: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Read,
    Write,
}

impl Lane {
    /// Reads get more, so that a few which wait on a slow tier leave threads for hits in a fast one.
    const fn threads(self) -> usize {
        match self {
            Self::Read => 16,
            Self::Write => 4,
        }
    }
}

/// What may be in flight in each lane.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub operations: usize,
    /// A larger operation is let in when its lane is empty.
    pub bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { operations: 4096, bytes: 64 << 30 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    Done,
    Retired,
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

type Work = Box<dyn FnOnce(&Control) -> Result<()> + Send>;

#[derive(Default)]
struct Status {
    result: Option<Result<()>>,
    /// `result` is not shown before this is set, so that work which retires at once is never seen unretired.
    is_done: bool,
    is_retired: bool,
}

/// Work that runs on one of kvloft's threads.
pub struct Operation {
    control: Control,
    bytes_total: u64,
    /// Taken by the thread that runs it.
    work: Mutex<Option<(Work, Arc<Loan>)>>,
    status: Mutex<Status>,
    changed: Condvar,
}

impl Operation {
    pub fn cancel(&self) {
        self.control.cancel();
    }

    pub fn wait(&self, until: Until, timeout: Duration) -> Progress {
        let mut status = self.status.lock();
        let is_early =
            |status: &mut Status| !if until == Until::Done { status.is_done } else { status.is_retired };
        self.changed.wait_while_for(&mut status, is_early, timeout.min(FOREVER));
        Progress {
            result: status.result.clone().filter(|_| status.is_done),
            retired: status.is_retired,
            bytes_moved: self.control.bytes_moved.load(Relaxed),
            bytes_total: self.bytes_total,
        }
    }

    /// Work is run even when its time is up, so that it can mark what it did not do.
    fn run(&self) {
        let Some((work, loan)) = self.work.lock().take() else { return };
        let result = catch_unwind(AssertUnwindSafe(|| work(&self.control)));
        let result = result.unwrap_or_else(|panic| Err(Error::from_panic(&*panic)));
        loan.shared.observer.finished(loan.lane, &result, self.control.elapsed());
        self.status.lock().result = Some(result);
        let shared = loan.shared.clone();
        if Arc::into_inner(loan).is_none() {
            self.announce(false, &shared);
        }
    }

    fn announce(&self, is_retired: bool, shared: &Shared) {
        let mut status = self.status.lock();
        status.is_done = true;
        status.is_retired |= is_retired;
        drop(status);
        self.changed.notify_all();
        shared.changed.notify_all();
        shared.event.get().map(Event::signal);
    }
}

/// The caller's memory is in use while this lives.
pub struct Loan {
    shared: Arc<Shared>,
    lane: Lane,
    ticket: u64,
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        let lane = &mut state.lanes[self.lane as usize];
        if let Some(operation) = lane.operations.remove(&self.ticket) {
            lane.bytes -= u128::from(operation.bytes_total);
            self.shared.observer.retired(self.lane, operation.bytes_total);
            operation.announce(true, &self.shared);
        }
    }
}

#[derive(Default)]
struct InFlight {
    operations: BTreeMap<u64, Arc<Operation>>,
    bytes: u128,
}

#[derive(Default)]
struct State {
    lanes: [InFlight; 2],
    next_ticket: u64,
    is_sweeping: bool,
}

impl State {
    fn is_backed_up(&self) -> bool {
        [Lane::Read, Lane::Write]
            .iter()
            .any(|&lane| self.lanes[lane as usize].operations.len() > lane.threads())
    }
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    event: OnceLock<Event>,
    observer: Observer,
}

impl Shared {
    /// Ends the operations that must stop before any thread is free for them.
    fn sweep(&self) {
        let mut pause = SWEEP_EVERY;
        loop {
            std::thread::sleep(pause);
            let mut state = self.state.lock();
            state.is_sweeping = state.is_backed_up();
            if !state.is_sweeping {
                return;
            }
            let all: Vec<_> = state.lanes.iter().flat_map(|lane| lane.operations.values().cloned()).collect();
            drop(state);
            pause = SWEEP_EVERY * all.len().div_ceil(OPERATIONS_PER_SWEEP) as u32;
            all.iter()
                .filter(|operation| operation.control.check().is_err())
                .for_each(|operation| operation.run());
        }
    }
}

pub struct Queue {
    limits: Limits,
    shared: Arc<Shared>,
    workers: [Workers; 2],
    sweeper: Workers,
}

impl Queue {
    pub fn new(limits: Limits) -> Self {
        let workers = [
            Workers::new("kvloft-read", Lane::Read.threads()),
            Workers::new("kvloft-write", Lane::Write.threads()),
        ];
        Self { limits, shared: Arc::default(), workers, sweeper: Workers::new("kvloft-sweep", 1) }
    }

    /// Does no IO. If it fails, the work is dropped without having run.
    pub fn submit(
        &self,
        lane: Lane,
        mut control: Control,
        bytes_total: u64,
        work: impl FnOnce(&Control) -> Result<()> + Send + 'static,
    ) -> Result<Arc<Operation>> {
        let mut state = self.shared.state.lock();
        let InFlight { operations, bytes } = &state.lanes[lane as usize];
        let (count, fits) = (operations.len(), bytes + u128::from(bytes_total) <= self.limits.bytes.into());
        if count >= self.limits.operations || !(fits || count == 0) {
            let cause =
                error!(Busy, "the queue is full: {count} operations with {bytes} bytes are in flight");
            return Err(self.shared.observer.refused(lane, cause));
        }
        // With a thread in place, nothing below can fail.
        let (ticket, workers) = (state.next_ticket, &self.workers[lane as usize]);
        workers.start()?;
        let loan = Arc::new(Loan { shared: self.shared.clone(), lane, ticket });
        control.loan = Arc::downgrade(&loan);
        let work = Mutex::new(Some((Box::new(work) as Work, loan)));
        let operation = Arc::new(Operation {
            control,
            bytes_total,
            work,
            status: Mutex::default(),
            changed: Condvar::new(),
        });
        state.next_ticket += 1;
        self.shared.observer.submitted(lane, bytes_total);
        state.lanes[lane as usize].operations.insert(ticket, operation.clone());
        state.lanes[lane as usize].bytes += u128::from(bytes_total);
        if !state.is_sweeping && state.is_backed_up() {
            let shared = self.shared.clone();
            state.is_sweeping = self.sweeper.spawn(move || shared.sweep()).is_ok();
        }
        drop(state);
        let queued = operation.clone();
        workers.spawn(move || queued.run()).map(|()| operation)
    }

    /// Waits for a lane's operations that were submitted before this call.
    pub fn wait_for(&self, lane: Lane, until: Until, control: &Control) -> Result<()> {
        let mut state = self.shared.state.lock();
        let end = state.next_ticket;
        let is_late = |operation: &Operation| until == Until::Retired || !operation.status.lock().is_done;
        loop {
            // Every operation that ends wakes this, so they are counted only for the error.
            let mut late = state.lanes[lane as usize].operations.range(..end).filter(|(_, it)| is_late(it));
            if late.next().is_none() {
                return Ok(());
            }
            let wait = control.next_wait().map_err(|error| {
                let count = 1 + late.count();
                error.within(format_args!("{count} operations have not retired, and still use their memory"))
            })?;
            self.shared.changed.wait_for(&mut state, wait);
        }
    }

    /// A descriptor that becomes readable when an operation is done, and again if it retires later.
    pub fn event_descriptor(&self) -> Result<RawFd> {
        let event = Event::new().map_err(|cause| Error::io("make an eventfd", cause))?;
        Ok(self.shared.event.get_or_init(|| event).descriptor())
    }
}
