//! What must not pass to a forked child: handles, and the descriptors whose locks say "alive".

use std::{
    cell::UnsafeCell,
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd, IntoRawFd, RawFd},
    sync::{
        Once,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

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

extern "C" fn lock() {
    // SAFETY: the mutex is initialised and never moves.
    unsafe { libc::pthread_mutex_lock(REGISTRY.mutex.get()) };
}

extern "C" fn unlock() {
    // SAFETY: every caller follows its own `lock`.
    unsafe { libc::pthread_mutex_unlock(REGISTRY.mutex.get()) };
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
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
            unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(in_child)) };
        });
        Self(FORKS.load(Relaxed))
    }

    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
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
