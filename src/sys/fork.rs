//! What must not pass to a forked child: handles, the descriptors whose locks say "alive", the process's own
//! state, and a library's work half done.

use std::{
    cell::UnsafeCell,
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd, IntoRawFd, RawFd},
    sync::{
        Once,
        atomic::{
            AtomicBool, AtomicPtr, AtomicU32,
            Ordering::{AcqRel, Acquire, Relaxed, Release},
        },
    },
    time::{Duration, Instant},
};

/// How long a fork waits for `between_forks`.
const FORK_PATIENCE: Duration = Duration::from_secs(1);

static FORKS: AtomicU32 = AtomicU32::new(0);

/// A pthread mutex, because it is locked in one fork handler and unlocked in another.
struct Registry {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    descriptors: UnsafeCell<Vec<RawFd>>,
}

// SAFETY: `descriptors` is touched only while `mutex` is held.
unsafe impl Sync for Registry {}

static REGISTRY: Registry = Registry {
    mutex: UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER),
    descriptors: UnsafeCell::new(Vec::new()),
};

fn lock() {
    // SAFETY: the mutex is initialised and never moves.
    unsafe { libc::pthread_mutex_lock(REGISTRY.mutex.get()) };
}

fn unlock() {
    // SAFETY: every caller follows its own `lock`.
    unsafe { libc::pthread_mutex_unlock(REGISTRY.mutex.get()) };
}

/// Held by `between_forks`, and by a fork.
static TURN: AtomicBool = AtomicBool::new(false);
/// Whether the fork in progress has the turn. The registry's mutex guards it.
static FORK_HAS_TURN: AtomicBool = AtomicBool::new(false);
/// This process was forked in the middle of `between_forks`.
static IS_TORN: AtomicBool = AtomicBool::new(false);

fn take_turn(patience: Duration) -> bool {
    let start = Instant::now();
    while TURN.swap(true, Acquire) {
        if start.elapsed() >= patience {
            return false;
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    true
}

/// Runs `body` while no other thread runs one or forks, for a library whose state a child could not use.
#[cfg(feature = "records")]
pub fn between_forks<T>(patience: Duration, body: impl FnOnce() -> T) -> crate::Result<T> {
    use crate::error::ensure;
    struct Turn;
    impl Drop for Turn {
        fn drop(&mut self) {
            TURN.store(false, Release);
        }
    }
    Process::current();
    ensure!(
        !IS_TORN.load(Relaxed),
        Stale,
        "this process was forked while its parent was stuck in such a file"
    );
    // A fork that waits holds the registry, so it is not overtaken.
    with_descriptors(|_| ());
    ensure!(take_turn(patience), Busy, "another thread is using such a file");
    let _turn = Turn;
    Ok(body())
}

extern "C" fn before_fork() {
    lock();
    FORK_HAS_TURN.store(!IS_TORN.load(Relaxed) && take_turn(FORK_PATIENCE), Relaxed);
}

extern "C" fn in_parent() {
    TURN.fetch_and(!FORK_HAS_TURN.load(Relaxed), Release);
    unlock();
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    IS_TORN.store(!FORK_HAS_TURN.load(Relaxed), Relaxed);
    TURN.store(false, Release);
    // SAFETY: the prepare handler holds the mutex. The owners of these descriptors see `FORKS` change,
    // and never use or close them again.
    unsafe {
        for descriptor in (*REGISTRY.descriptors.get()).drain(..) {
            libc::close(descriptor);
        }
    }
    unlock();
}

fn with_descriptors<T>(change: impl FnOnce(&mut Vec<RawFd>) -> T) -> T {
    lock();
    // SAFETY: the mutex is held.
    let result = change(unsafe { &mut *REGISTRY.descriptors.get() });
    unlock();
    result
}

/// The process in which something was made. Comparing it costs no system call.
#[derive(Clone, Copy, Debug)]
pub struct Process(u32);

impl Process {
    pub fn current() -> Self {
        static WATCH: Once = Once::new();
        WATCH.call_once(|| {
            // SAFETY: the handlers are async-signal-safe in the child, and the library is never unloaded.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        Self(FORKS.load(Relaxed))
    }

    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

/// A static of which a forked child gets a new one, since another thread may have held the old one's locks.
pub struct PerProcess<T>(AtomicPtr<(Process, T)>);

impl<T: Send + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// `make` gets the parent's value, if there is one. Threads that race may each call it.
    #[inline]
    pub fn get(&'static self, make: impl FnOnce(Option<&T>) -> T) -> &'static T {
        let known = self.0.load(Acquire);
        // SAFETY: it is NULL, or a box that is never freed.
        match unsafe { known.as_ref() } {
            Some((process, value)) if process.is_current() => value,
            parent => self.replace(known, make(parent.map(|(_, value)| value))),
        }
    }

    #[cold]
    fn replace(&'static self, known: *mut (Process, T), value: T) -> &'static T {
        let new = Box::into_raw(Box::new((Process::current(), value)));
        let winner = self.0.compare_exchange(known, new, AcqRel, Acquire).map_or_else(|other| other, |_| new);
        // SAFETY: both are boxes that are never freed.
        unsafe { &(*winner).1 }
    }
}

/// A descriptor that is closed in a forked child, so that its locks end with the process that took them.
#[derive(Debug)]
pub struct UninheritedFile {
    descriptor: RawFd,
    process: Process,
}

impl UninheritedFile {
    pub fn open(open: impl FnOnce() -> io::Result<File>) -> io::Result<Self> {
        let process = Process::current();
        with_descriptors(|descriptors| {
            let descriptor = open()?.into_raw_fd();
            descriptors.push(descriptor);
            Ok(Self { descriptor, process })
        })
    }
}

impl AsFd for UninheritedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        assert!(self.process.is_current(), "a store was used after fork");
        // SAFETY: in the process that opened it, the descriptor stays open until drop.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }
}

impl Drop for UninheritedFile {
    fn drop(&mut self) {
        if self.process.is_current() {
            with_descriptors(|descriptors| {
                descriptors.retain(|&other| other != self.descriptor);
                // SAFETY: this value owns the descriptor.
                unsafe { libc::close(self.descriptor) };
            });
        }
    }
}
