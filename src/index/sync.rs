//! What `lock.rs` is built from. The model test swaps this file for shuttle's types.

pub(super) use std::sync::atomic::AtomicUsize;
use std::{cell::Cell, sync::atomic::Ordering, time::Duration};

pub(super) use crate::sys::sync::Mutex;

/// A small number that differs between threads.
#[inline]
pub(super) fn thread_number() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(1);
    thread_local!(static NUMBER: Cell<usize> = const { Cell::new(0) });
    NUMBER.with(|number| {
        if number.get() == 0 {
            number.set(THREADS.fetch_add(1, Ordering::Relaxed));
        }
        number.get()
    })
}

/// Waits for another thread's short critical section, and gives up the core if that thread has lost its own.
#[inline]
pub(super) fn wait_until(done: impl Fn() -> bool) {
    let mut round = 0_u32;
    while !done() {
        match round {
            0..1024 => std::hint::spin_loop(),
            1024..1088 => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_micros(50)),
        }
        round = round.saturating_add(1);
    }
}
