//! Leases by number, for callers whose handles may be stale, and their expiry.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use rustc_hash::FxHashMap;

use super::{Lease, Sequence};
use crate::{
    Error, Result,
    error::{ensure, error},
    sys,
    sys::sync::{Condvar, Mutex, MutexGuard},
};

const MAX_LEASES: usize = 1 << 20;
const MAX_TTL: Duration = Duration::from_secs(100 * 86_400);
/// Leases that expire within this of each other share one pass over the table.
const SWEEP_PAUSE: Duration = Duration::from_millis(10);

struct Entry {
    lease: Arc<Lease>,
    ttl: Duration,
    deadline: Instant,
    is_being_consumed: bool,
}

#[derive(Default)]
struct Table {
    entries: FxHashMap<u64, Entry>,
    expired: u64,
    /// No lease expires before this.
    next_sweep: Option<Instant>,
    /// A thread, because an idle engine makes no call, and its pins bind other processes too.
    sweeper: Option<JoinHandle<()>>,
    is_closed: bool,
}

#[derive(Default)]
struct Shared {
    table: Mutex<Table>,
    wake: Condvar,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LeaseStats {
    pub live: usize,
    pub expired: u64,
}

pub struct Leases {
    shared: Arc<Shared>,
    ttl: Duration,
}

fn stale(id: u64) -> Error {
    error!(Stale, "lease {id} has expired, was released already, or is not this cache's")
}

impl Shared {
    fn sweep_until_closed(&self) {
        let mut table = self.table.lock();
        while !table.is_closed {
            let now = Instant::now();
            match table.next_sweep {
                None => self.wake.wait(&mut table),
                Some(time) if time > now => self.wake.wait_until(&mut table, time),
                Some(_) => {
                    let expired = table.sweep(now);
                    expired
                        .first()
                        .inspect(|(_, one)| one.lease.content.model.observer.expired(expired.len()));
                    MutexGuard::unlocked(&mut table, || drop(expired));
                }
            }
        }
    }

    fn sweep_by(&self, table: &mut Table, deadline: Instant) {
        if table.next_sweep.is_none_or(|time| deadline < time) {
            table.next_sweep = Some(deadline);
            self.wake.notify_one();
        }
    }
}

impl Table {
    fn sweep(&mut self, now: Instant) -> Vec<(u64, Entry)> {
        let has_expired = |_: &u64, entry: &mut Entry| {
            if Arc::strong_count(&entry.lease) > 1 || entry.lease.is_being_loaded() {
                entry.deadline = now + entry.ttl;
            }
            entry.deadline <= now
        };
        let expired: Vec<_> = self.entries.extract_if(has_expired).collect();
        self.expired += expired.len() as u64;
        let soonest = self.entries.values().map(|entry| entry.deadline).min();
        self.next_sweep = soonest.map(|deadline| deadline.max(now + SWEEP_PAUSE));
        expired
    }
}

impl Leases {
    pub(super) fn new(ttl: Duration) -> Self {
        Self { shared: Arc::default(), ttl }
    }

    /// Keeps a lease until it is removed, or has lain unused for `ttl`. `None` is the cache's own.
    pub fn insert(&self, lease: Lease, ttl: Option<Duration>) -> Result<u64> {
        let lease = Arc::new(lease);
        self.enter(lease.clone(), ttl).inspect_err(|_| lease.give_back_adopted())
    }

    fn enter(&self, lease: Arc<Lease>, ttl: Option<Duration>) -> Result<u64> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let (id, ttl) = (NEXT_ID.fetch_add(1, Relaxed), ttl.unwrap_or(self.ttl).min(MAX_TTL));
        let deadline = Instant::now() + ttl;
        let mut table = self.shared.table.lock();
        ensure!(table.entries.len() < MAX_LEASES, Busy, "{MAX_LEASES} leases are live, which is the limit");
        if table.sweeper.is_none() {
            let shared = self.shared.clone();
            let sweeper = sys::thread::spawn("kvloft-leases", move || shared.sweep_until_closed());
            table.sweeper = Some(sweeper.map_err(|cause| Error::io("start a thread", cause))?);
        }
        self.shared.sweep_by(&mut table, deadline);
        table.entries.insert(id, Entry { lease, ttl, deadline, is_being_consumed: false });
        Ok(id)
    }

    /// Starts the lease's time to live again. `None` is the one that it had.
    pub fn renew(&self, id: u64, ttl: Option<Duration>) -> Result<Arc<Lease>> {
        let mut table = self.shared.table.lock();
        let entry = table.entries.get_mut(&id).ok_or_else(|| stale(id))?;
        entry.ttl = ttl.unwrap_or(entry.ttl).min(MAX_TTL);
        entry.deadline = Instant::now() + entry.ttl;
        let (lease, deadline) = (entry.lease.clone(), entry.deadline);
        self.shared.sweep_by(&mut table, deadline);
        Ok(lease)
    }

    /// Any use renews a lease.
    pub fn get(&self, id: u64) -> Result<Arc<Lease>> {
        self.renew(id, None)
    }

    /// Ends the lease, and its sequence holds its resident pages. If that fails, the lease stays.
    pub fn consume(&self, id: u64, sequence: &Sequence) -> Result<()> {
        let mut table = self.shared.table.lock();
        let entry =
            table.entries.get_mut(&id).filter(|entry| !entry.is_being_consumed).ok_or_else(|| stale(id))?;
        entry.is_being_consumed = true;
        let lease = entry.lease.clone();
        let result = MutexGuard::unlocked(&mut table, || lease.lend_to(sequence));
        match result {
            Ok(()) => drop(table.entries.remove(&id)),
            Err(_) => {
                table.entries.get_mut(&id).into_iter().for_each(|entry| entry.is_being_consumed = false)
            }
        }
        drop(table);
        result
    }

    pub fn remove(&self, id: u64) -> Result<()> {
        let entry = self.shared.table.lock().entries.remove(&id);
        entry.map(drop).ok_or_else(|| stale(id))
    }

    pub fn stats(&self) -> LeaseStats {
        let table = self.shared.table.lock();
        LeaseStats { live: table.entries.len(), expired: table.expired }
    }
}

impl Drop for Leases {
    fn drop(&mut self) {
        let mut table = self.shared.table.lock();
        table.is_closed = true;
        let sweeper = table.sweeper.take();
        drop(table);
        self.shared.wake.notify_one();
        sweeper.map(JoinHandle::join);
    }
}
