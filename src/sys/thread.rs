//! Threads, and waiting on a word that other processes share.

use std::{
    io,
    mem::MaybeUninit,
    ptr,
    sync::atomic::AtomicU32,
    thread::{Builder, JoinHandle},
    time::Duration,
};

use rustix::thread::futex;

/// Starts a thread that takes none of the host's signals.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read. The new thread inherits the mask; ours is put back.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let thread = Builder::new().name(name.to_owned()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        thread
    }
}

/// Sleeps while `word` is `expected`, and may return early.
pub fn wait_on(word: &AtomicU32, expected: u32, timeout: Duration) {
    let timeout = futex::Timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos().into() };
    let _ = futex::wait(word, futex::Flags::empty(), expected, Some(&timeout));
}

pub fn wake_one(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), 1);
}
