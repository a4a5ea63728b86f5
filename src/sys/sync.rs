//! Locks whose whole state is their own futex word.
//!
//! parking_lot queues sleeping threads in one table for the process. A forked child inherits that table with
//! its parent's threads in it, and then hangs on locks of its own. std's locks take no timeout.

use std::{
    sync::atomic::{
        AtomicU32,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
    },
    time::{Duration, Instant},
};

use lock_api::{GuardSend, RawMutex as _, RawRwLock as _};
use rustix::thread::futex;

pub type Mutex<T> = lock_api::Mutex<RawMutex, T>;
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, RawMutex, T>;
pub type RwLock<T> = lock_api::RwLock<RawRwLock, T>;
pub type RwLockReadGuard<'a, T> = lock_api::RwLockReadGuard<'a, RawRwLock, T>;
pub type RwLockWriteGuard<'a, T> = lock_api::RwLockWriteGuard<'a, RawRwLock, T>;

/// `None` is never.
type Deadline = Option<Instant>;

const SPINS: u32 = 100;
const ALL: u32 = i32::MAX as u32;

fn after(timeout: Duration) -> Deadline {
    Instant::now().checked_add(timeout)
}

/// Sleeps while `word` is `expected`, and may return early. False if the deadline had passed already.
fn sleep(word: &AtomicU32, expected: u32, deadline: Deadline) -> bool {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    if left == Some(Duration::ZERO) {
        return false;
    }
    let timeout = left.and_then(|left| futex::Timespec::try_from(left).ok());
    let _ = futex::wait(word, futex::Flags::PRIVATE, expected, timeout.as_ref());
    true
}

#[cold]
fn wake(word: &AtomicU32, threads: u32) {
    let _ = futex::wake(word, futex::Flags::PRIVATE, threads);
}

/// Most holders are done sooner than a thread could sleep and wake. Gives the word as it was last seen.
fn spin_while(word: &AtomicU32, is_held: impl Fn(u32) -> bool) -> u32 {
    for _ in 0..SPINS {
        if !is_held(word.load(Relaxed)) {
            break;
        }
        std::hint::spin_loop();
    }
    word.load(Relaxed)
}

pub struct RawMutex(AtomicU32);

impl RawMutex {
    const FREE: u32 = 0;
    const HELD: u32 = 1;
    const HELD_WITH_SLEEPERS: u32 = 2;

    #[cold]
    fn contend(&self, deadline: Deadline) -> bool {
        let spin = || spin_while(&self.0, |state| state == Self::HELD);
        if spin() == Self::FREE && self.try_lock() {
            return true;
        }
        // Whoever was woken marks the word before it gives up, so the next sleeper is woken in turn.
        while self.0.swap(Self::HELD_WITH_SLEEPERS, Acquire) != Self::FREE {
            if !sleep(&self.0, Self::HELD_WITH_SLEEPERS, deadline) {
                return false;
            }
            spin();
        }
        true
    }
}

// SAFETY: only the thread that takes the word from `FREE` holds the lock, until it is put back.
unsafe impl lock_api::RawMutex for RawMutex {
    const INIT: Self = Self(AtomicU32::new(Self::FREE));
    type GuardMarker = GuardSend;

    #[inline]
    fn try_lock(&self) -> bool {
        self.0.compare_exchange(Self::FREE, Self::HELD, Acquire, Relaxed).is_ok()
    }

    #[inline]
    fn lock(&self) {
        let _ = self.try_lock() || self.contend(None);
    }

    #[inline]
    unsafe fn unlock(&self) {
        if self.0.swap(Self::FREE, Release) == Self::HELD_WITH_SLEEPERS {
            wake(&self.0, 1);
        }
    }
}

// SAFETY: as above.
unsafe impl lock_api::RawMutexTimed for RawMutex {
    type Duration = Duration;
    type Instant = Instant;

    #[inline]
    fn try_lock_for(&self, timeout: Duration) -> bool {
        self.try_lock() || self.contend(after(timeout))
    }

    fn try_lock_until(&self, deadline: Instant) -> bool {
        self.try_lock() || self.contend(Some(deadline))
    }
}

/// A count of readers, and two flags. A writer that waits for readers keeps new ones out.
pub struct RawRwLock(AtomicU32);

impl RawRwLock {
    const WRITER: u32 = 1 << 31;
    /// Set only while `WRITER` is.
    const SLEEPERS: u32 = 1 << 30;
    const READERS: u32 = Self::SLEEPERS - 1;

    /// Adds a reader or the writer's flag, unless there is a writer.
    #[inline]
    fn try_enter(&self, share: u32) -> bool {
        self.0
            .fetch_update(Acquire, Relaxed, |state| (state & Self::WRITER == 0).then(|| state + share))
            .is_ok()
    }

    /// Waits a while for `bits` to clear. False if the deadline has passed.
    #[cold]
    fn await_clear(&self, bits: u32, deadline: Deadline) -> bool {
        let seen = spin_while(&self.0, |state| state & bits != 0);
        let marked = seen | Self::SLEEPERS;
        seen & bits == 0
            || self.0.compare_exchange(seen, marked, Relaxed, Relaxed).is_err()
            || sleep(&self.0, marked, deadline)
    }

    #[inline]
    fn enter(&self, share: u32, deadline: Deadline) -> bool {
        while !self.try_enter(share) {
            if !self.await_clear(Self::WRITER, deadline) {
                return false;
            }
        }
        true
    }

    fn enter_alone(&self, deadline: Deadline) -> bool {
        if !self.enter(Self::WRITER, deadline) {
            return false;
        }
        while self.0.load(Acquire) & Self::READERS != 0 {
            if !self.await_clear(Self::READERS, deadline) {
                self.lower_flags();
                return false;
            }
        }
        true
    }

    fn lower_flags(&self) {
        if self.0.fetch_and(Self::READERS, Release) & Self::SLEEPERS != 0 {
            wake(&self.0, ALL);
        }
    }
}

// SAFETY: nobody enters while `WRITER` is set, and its setter holds the lock only once the readers have left.
unsafe impl lock_api::RawRwLock for RawRwLock {
    const INIT: Self = Self(AtomicU32::new(0));
    type GuardMarker = GuardSend;

    #[inline]
    fn try_lock_shared(&self) -> bool {
        self.try_enter(1)
    }

    #[inline]
    fn lock_shared(&self) {
        self.enter(1, None);
    }

    #[inline]
    unsafe fn unlock_shared(&self) {
        if self.0.fetch_sub(1, Release) == Self::WRITER | Self::SLEEPERS | 1 {
            wake(&self.0, ALL);
        }
    }

    fn try_lock_exclusive(&self) -> bool {
        self.0.compare_exchange(0, Self::WRITER, Acquire, Relaxed).is_ok()
    }

    fn lock_exclusive(&self) {
        self.enter_alone(None);
    }

    unsafe fn unlock_exclusive(&self) {
        self.lower_flags();
    }
}

// SAFETY: as above.
unsafe impl lock_api::RawRwLockTimed for RawRwLock {
    type Duration = Duration;
    type Instant = Instant;

    fn try_lock_shared_for(&self, timeout: Duration) -> bool {
        self.try_lock_shared() || self.enter(1, after(timeout))
    }

    fn try_lock_shared_until(&self, deadline: Instant) -> bool {
        self.enter(1, Some(deadline))
    }

    fn try_lock_exclusive_for(&self, timeout: Duration) -> bool {
        self.enter_alone(after(timeout))
    }

    fn try_lock_exclusive_until(&self, deadline: Instant) -> bool {
        self.enter_alone(Some(deadline))
    }
}

/// A wait may end with no notice. A notice that nobody waits for costs no system call.
#[derive(Default)]
pub struct Condvar {
    notices: AtomicU32,
    waiters: AtomicU32,
}

impl Condvar {
    pub fn new() -> Self {
        Self::default()
    }

    fn notify(&self, threads: u32) {
        if self.waiters.load(SeqCst) > 0 {
            self.notices.fetch_add(1, SeqCst);
            wake(&self.notices, threads);
        }
    }

    pub fn notify_one(&self) {
        self.notify(1);
    }

    pub fn notify_all(&self) {
        self.notify(ALL);
    }

    /// False if the deadline had passed already.
    fn pause<T>(&self, guard: &mut MutexGuard<'_, T>, deadline: Deadline) -> bool {
        let seen = self.notices.load(SeqCst);
        self.waiters.fetch_add(1, SeqCst);
        MutexGuard::unlocked(guard, || {
            let was_in_time = sleep(&self.notices, seen, deadline);
            self.waiters.fetch_sub(1, SeqCst);
            was_in_time
        })
    }

    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        self.pause(guard, None);
    }

    pub fn wait_until<T>(&self, guard: &mut MutexGuard<'_, T>, deadline: Instant) {
        self.pause(guard, Some(deadline));
    }

    pub fn wait_for<T>(&self, guard: &mut MutexGuard<'_, T>, timeout: Duration) {
        self.pause(guard, after(timeout));
    }

    pub fn wait_while_for<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        mut is_early: impl FnMut(&mut T) -> bool,
        timeout: Duration,
    ) {
        if !timeout.is_zero() && is_early(guard) {
            let deadline = after(timeout);
            while self.pause(guard, deadline) && is_early(guard) {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    const MOMENT: Duration = Duration::from_micros(20);

    /// Four threads take `turns` steps each. A lost wake would hang it.
    fn race(turns: u32, step: impl Fn(u32, &mut fastrand::Rng) + Sync) {
        thread::scope(|scope| {
            for (number, step) in (0..4).zip([&step; 4]) {
                let mut rng = fastrand::Rng::with_seed(number.into());
                scope.spawn(move || (0..turns).for_each(|_| step(number, &mut rng)));
            }
        });
    }

    fn linger(rng: &mut fastrand::Rng) {
        if rng.u8(..16) == 0 {
            thread::sleep(MOMENT);
        }
    }

    #[test]
    fn a_mutex_excludes_while_some_waiters_give_up() {
        let (mutex, entered) = (Mutex::new(0), AtomicU32::new(0));
        race(5000, |_, rng| {
            if let Some(mut count) = if rng.bool() { Some(mutex.lock()) } else { mutex.try_lock_for(MOMENT) }
            {
                let before = entered.fetch_add(1, Relaxed);
                linger(rng);
                assert_eq!(std::mem::replace(&mut *count, before + 1), before);
            }
        });
        assert!((10_000 - 500..20_000).contains(&mutex.into_inner()));
    }

    #[test]
    fn readers_never_see_a_writer_at_work() {
        let lock = RwLock::new(false);
        race(5000, |_, rng| match rng.u8(..8) {
            kind @ 0..2 => {
                if let Some(mut is_torn) =
                    if kind == 0 { Some(lock.write()) } else { lock.try_write_for(MOMENT) }
                {
                    assert!(!std::mem::replace(std::hint::black_box(&mut *is_torn), true));
                    linger(rng);
                    *is_torn = false;
                }
            }
            kind => {
                if let Some(is_torn) = if kind < 5 { Some(lock.read()) } else { lock.try_read_for(MOMENT) } {
                    linger(rng);
                    assert!(!std::hint::black_box(*is_torn));
                }
            }
        });
        let reader = lock.read();
        assert!(lock.try_write_for(MOMENT).is_none() && lock.try_read().is_some());
        drop(reader);
        assert!(lock.try_write().is_some());
    }

    #[test]
    fn no_notice_is_lost() {
        let (turn, changed) = (Mutex::new(0), Condvar::new());
        race(500, |number, _| {
            let mut turn = turn.lock();
            changed.wait_while_for(&mut turn, |turn| *turn % 4 != number, Duration::MAX);
            assert_eq!(*turn % 4, number);
            *turn += 1;
            drop(turn);
            changed.notify_all();
        });
        let start = Instant::now();
        changed.wait_while_for(&mut turn.lock(), |_| true, MOMENT);
        assert!(start.elapsed() >= MOMENT);
    }
}
