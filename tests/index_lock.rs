//! The index's lock, the only code by which its threads meet, under shuttle's schedules.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, atomic::Ordering::SeqCst},
};

use kvloft::{Error, ErrorKind, Result};
use lock::SplitLock;
use shuttle::thread;
use sync::AtomicUsize;

#[allow(unsafe_code)]
#[path = "../src/index/lock.rs"]
mod lock;

mod sync {
    pub use shuttle::sync::atomic::AtomicUsize;

    pub struct Mutex<T>(shuttle::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(shuttle::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> shuttle::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
        }
    }

    /// Some readers share a line, and some do not.
    pub fn thread_number() -> usize {
        usize::from(shuttle::thread::current().id()) / 2
    }

    pub fn wait_until(done: impl Fn() -> bool) {
        while !done() {
            shuttle::thread::yield_now();
        }
    }
}

/// The shared part is two counters that are equal between edits. Shuttle may switch threads at each access.
type Lock = SplitLock<usize, [AtomicUsize; 2]>;

fn open() -> Arc<Lock> {
    Arc::new(Lock::new(0, Default::default()))
}

fn spawn(lock: &Arc<Lock>, body: fn(&Lock)) -> thread::JoinHandle<()> {
    let lock = lock.clone();
    thread::spawn(move || body(&lock))
}

fn edit_twice(lock: &Lock) {
    let edit = |edits: &mut usize, mut shared: lock::Editor<'_, [AtomicUsize; 2]>| {
        for _ in 0..2 {
            assert_eq!(shared[0].load(SeqCst), *edits);
            *edits += 1;
            shared.edit(|counters| counters.iter().for_each(|counter| counter.store(*edits, SeqCst)));
        }
    };
    lock.write(edit).unwrap();
}

fn read(lock: &Lock) {
    let counters = lock.read().unwrap();
    let [first, second, again] = [0, 1, 0].map(|at| counters[at].load(SeqCst));
    assert!(first == second && first == again, "an edit ran beside a reader");
}

#[test]
fn no_edit_runs_beside_a_reader_or_another_writer() {
    let model = || {
        let lock = open();
        let threads = [edit_twice, read, read, read, edit_twice].map(|body| spawn(&lock, body));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(lock.read().unwrap()[1].load(SeqCst), 4);
    };
    shuttle::check_random_with_seed(model, 1, 5000);
}

/// Either wait would be a deadlock.
#[test]
fn a_reader_waits_for_no_reader_and_for_no_writer_outside_an_edit() {
    let model = || {
        let lock = open();
        let _reading = lock.read().unwrap();
        lock.write(|_, _| [read, read].map(|body| spawn(&lock, body)).map(|thread| thread.join().unwrap()))
            .unwrap();
    };
    shuttle::check_random_with_seed(model, 2, 200);
}

#[test]
fn a_panic_in_an_edit_fails_later_calls_and_blocks_none() {
    let model = || {
        let lock = open();
        let fail = || lock.write(|_, mut shared| shared.edit(|_| std::panic::resume_unwind(Box::new(()))));
        assert!(catch_unwind(AssertUnwindSafe(fail)).is_err());
        assert_eq!(lock.read().err().unwrap().kind(), ErrorKind::Internal);
        assert_eq!(lock.write(|_, _| ()).unwrap_err().kind(), ErrorKind::Internal);
    };
    shuttle::check_random_with_seed(model, 3, 1);
}
