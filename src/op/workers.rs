//! A pool whose threads start only when there is work for them.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{Error, Result, sys};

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

    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut state = self.shared.state.lock();
        if state.threads.len() < self.max_threads.min(state.busy + state.jobs.len() + 1) {
            let shared = self.shared.clone();
            match sys::thread::spawn(self.name, move || shared.work()) {
                Ok(thread) => state.threads.push(thread),
                Err(error) if state.threads.is_empty() => return Err(Error::io("start a thread", error)),
                Err(_) => {}
            }
        }
        state.jobs.push_back(Box::new(job));
        self.shared.queued.store(state.jobs.len(), Relaxed);
        drop(state);
        self.shared.wake.notify_one();
        Ok(())
    }

    /// For work that is only a help: drops the job if the threads are far behind, or there are none.
    pub fn offer(&self, job: impl FnOnce() + Send + 'static) {
        if self.shared.queued.load(Relaxed) < 4 * self.max_threads {
            let _ = self.spawn(job);
        }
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
        let threads = {
            let mut state = self.shared.state.lock();
            state.closing = true;
            std::mem::take(&mut state.threads)
        };
        self.shared.wake.notify_all();
        // A job may hold the last reference to the pool's owner, and a thread cannot join itself.
        for other in threads.into_iter().filter(|other| other.thread().id() != thread::current().id()) {
            let _ = other.join();
        }
    }
}
