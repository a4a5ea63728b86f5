//! A pool whose threads start only when there is work for them.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::Control;
use crate::{
    Error, Result,
    error::error,
    sys,
    sys::sync::{Condvar, Mutex, MutexGuard},
};

/// Waking a thread takes as long as copying a megabyte, so one stays up this long for the next job.
const LINGER: Duration = Duration::from_micros(50);

#[derive(Default)]
struct State {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: Vec<JoinHandle<()>>,
    busy: usize,
    closing: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    wake: Condvar,
    /// `jobs.len()`, for reading without the lock.
    queued: AtomicUsize,
}

pub struct Workers {
    name: &'static str,
    max_threads: usize,
    shared: Arc<Shared>,
}

impl Workers {
    pub fn new(name: &'static str, max_threads: usize) -> Self {
        Self { name, max_threads, shared: Arc::default() }
    }

    pub fn max_threads(&self) -> usize {
        self.max_threads
    }

    /// Starts a thread if one more job would find none free. It fails only if there is then none at all.
    fn grow(&self, state: &mut State) -> Result<()> {
        if state.threads.len() < self.max_threads.min(state.busy + state.jobs.len() + 1) {
            let shared = self.shared.clone();
            match sys::thread::spawn(self.name, move || shared.work()) {
                Ok(thread) => state.threads.push(thread),
                Err(error) if state.threads.is_empty() => return Err(Error::io("start a thread", error)),
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// After this, `spawn` cannot fail.
    pub fn start(&self) -> Result<()> {
        let mut state = self.shared.state.lock();
        if state.threads.is_empty() { self.grow(&mut state) } else { Ok(()) }
    }

    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut state = self.shared.state.lock();
        self.grow(&mut state)?;
        state.jobs.push_back(Box::new(job));
        self.shared.queued.store(state.jobs.len(), Relaxed);
        drop(state);
        self.shared.wake.notify_one();
        Ok(())
    }

    /// For a call that may block for longer than its caller can wait. It is skipped if the caller has given
    /// up before it starts, and otherwise runs to its end.
    pub fn call<T: Send + 'static>(&self, call: impl FnOnce() -> T + Send + 'static) -> Result<Pending<T>> {
        let (answer, wanted) = (mpsc::sync_channel(1), Arc::new(()));
        let is_wanted = Arc::downgrade(&wanted);
        self.spawn(move || {
            if is_wanted.strong_count() > 0 {
                let _ = answer.0.send(call());
            }
        })?;
        Ok(Pending { answer: answer.1, _wanted: wanted })
    }

    /// For work that is only a help: drops the job if the threads are far behind, or there are none.
    pub fn offer(&self, job: impl FnOnce() + Send + 'static) {
        if self.shared.queued.load(Relaxed) < 4 * self.max_threads {
            let _ = self.spawn(job);
        }
    }
}

/// The answer to a call, which may not have come yet.
pub struct Pending<T> {
    answer: mpsc::Receiver<T>,
    _wanted: Arc<()>,
}

impl<T> Pending<T> {
    pub fn wait(self, control: &Control) -> Result<T> {
        self.wait_for_bytes(0, control)
    }

    /// The time to move this many bytes over a slow link is no silence.
    pub fn wait_for_bytes(self, bytes: u64, control: &Control) -> Result<T> {
        control.retry_within(Duration::from_secs(bytes >> 23), |wait| {
            match self.answer.recv_timeout(wait) {
                Ok(answer) => Some(Ok(answer)),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => Some(Err(error!(Internal, "a worker thread failed"))),
            }
        })?
    }
}

impl Shared {
    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(job) = state.jobs.pop_front() {
                self.queued.store(state.jobs.len(), Relaxed);
                state.busy += 1;
                MutexGuard::unlocked(&mut state, || drop(catch_unwind(AssertUnwindSafe(job))));
                state.busy -= 1;
                if state.jobs.is_empty() {
                    MutexGuard::unlocked(&mut state, || self.linger());
                }
            } else if state.closing {
                return;
            } else {
                self.wake.wait(&mut state);
            }
        }
    }

    fn linger(&self) {
        let start = Instant::now();
        while self.queued.load(Relaxed) == 0 && start.elapsed() < LINGER {
            thread::yield_now();
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        state.closing = true;
        let (threads, is_idle) =
            (std::mem::take(&mut state.threads), state.busy == 0 && state.jobs.is_empty());
        drop(state);
        self.shared.wake.notify_all();
        // A busy thread may be stuck on a dead peer, or be this one. It ends by itself.
        if is_idle {
            threads.into_iter().for_each(|thread| drop(thread.join()));
        }
    }
}
