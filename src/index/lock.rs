//! A lock for data that many threads read while one at a time changes it.
//!
//! The data has two parts. The private part is the writers' alone, so most of a write goes on beside
//! the readers. They wait only while the shared part is edited. Each reader announces itself on a cache
//! line of its own, so readers do not slow each other down.

use std::{
    cell::UnsafeCell,
    ops::Deref,
    sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst},
};

use super::sync::{AtomicUsize, Mutex, thread_number, wait_until};
use crate::{Error, ErrorKind, Result};

const READER_LINES: usize = 16;

const OPEN: usize = 0;
const EDITING: usize = 1;
const BROKEN: usize = 2;

/// A writer panicked, so the data may be half changed.
#[cold]
fn broken() -> Error {
    Error::new(ErrorKind::Internal, "an earlier internal fault left this handle unusable; close it")
}

#[derive(Default)]
#[repr(align(128))]
struct Line<T>(T);

#[derive(Default)]
struct Gate {
    state: AtomicUsize,
    /// Readers that an edit turned away. They go in before the next edit, so writers cannot starve them.
    waiting: AtomicUsize,
}

pub(super) struct SplitLock<Private, Shared> {
    private: Line<Mutex<Private>>,
    shared: UnsafeCell<Shared>,
    gate: Line<Gate>,
    readers: [Line<AtomicUsize>; READER_LINES],
}

// SAFETY: `shared` is lent mutably only by `Editor::edit`, which shuts out every other borrow.
unsafe impl<Private: Send, Shared: Send + Sync> Sync for SplitLock<Private, Shared> {}

impl<Private, Shared> SplitLock<Private, Shared> {
    pub(super) fn new(private: Private, shared: Shared) -> Self {
        Self {
            private: Line(Mutex::new(private)),
            shared: UnsafeCell::new(shared),
            gate: Line::default(),
            readers: Default::default(),
        }
    }

    #[inline]
    pub(super) fn read(&self) -> Result<Reading<'_, Shared>> {
        let line = &self.readers[thread_number() % READER_LINES].0;
        if self.try_enter(line) != OPEN {
            self.wait_to_enter(line)?;
        }
        // SAFETY: this reader is counted and saw the gate open, so no edit runs until it leaves.
        Ok(Reading { shared: unsafe { &*self.shared.get() }.into(), line })
    }

    /// A reader counts itself and then looks at the gate; an editor shuts the gate and then looks at the
    /// counts. All four steps are `SeqCst`, so at least one of the two sees the other.
    #[inline]
    fn try_enter(&self, line: &AtomicUsize) -> usize {
        line.fetch_add(1, SeqCst);
        let state = self.gate.0.state.load(SeqCst);
        if state != OPEN {
            line.fetch_sub(1, Release);
        }
        state
    }

    #[cold]
    fn wait_to_enter(&self, line: &AtomicUsize) -> Result<()> {
        let gate = &self.gate.0;
        gate.waiting.fetch_add(1, Relaxed);
        let mut state = EDITING;
        while state == EDITING {
            wait_until(|| gate.state.load(Relaxed) != EDITING);
            state = self.try_enter(line);
        }
        gate.waiting.fetch_sub(1, Relaxed);
        if state == OPEN { Ok(()) } else { Err(broken()) }
    }

    /// Runs `body` as the only writer. Readers go on, except during its calls of [`Editor::edit`].
    #[inline]
    pub(super) fn write<T>(&self, body: impl FnOnce(&mut Private, Editor<'_, Shared>) -> T) -> Result<T> {
        let mut private = self.private.0.lock();
        if self.gate.0.state.load(Relaxed) == BROKEN {
            return Err(broken());
        }
        let on_panic = BreakOnDrop(&self.gate.0);
        let editor = Editor { shared: &self.shared, gate: &self.gate.0, readers: &self.readers };
        let result = body(&mut private, editor);
        std::mem::forget(on_panic);
        Ok(result)
    }
}

struct BreakOnDrop<'a>(&'a Gate);

impl Drop for BreakOnDrop<'_> {
    fn drop(&mut self) {
        self.0.state.store(BROKEN, Release);
    }
}

pub(super) struct Reading<'a, Shared> {
    /// Not a reference, which would have to stay valid until `drop` has returned.
    shared: std::ptr::NonNull<Shared>,
    line: &'a AtomicUsize,
}

impl<Shared> Deref for Reading<'_, Shared> {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        // SAFETY: this reader is counted until it is dropped.
        unsafe { self.shared.as_ref() }
    }
}

impl<Shared> Drop for Reading<'_, Shared> {
    fn drop(&mut self) {
        self.line.fetch_sub(1, Release);
    }
}

/// The one writer's access to the shared part.
pub(super) struct Editor<'a, Shared> {
    shared: &'a UnsafeCell<Shared>,
    gate: &'a Gate,
    readers: &'a [Line<AtomicUsize>; READER_LINES],
}

impl<Shared> Editor<'_, Shared> {
    #[inline]
    pub(super) fn edit<T>(&mut self, change: impl FnOnce(&mut Shared) -> T) -> T {
        wait_until(|| self.gate.waiting.load(Acquire) == 0);
        self.gate.state.store(EDITING, SeqCst);
        wait_until(|| self.readers.iter().fold(0, |any, line| any | line.0.load(SeqCst)) == 0);
        // SAFETY: the readers have left and none can enter; this is the only editor, and it is borrowed.
        let result = change(unsafe { &mut *self.shared.get() });
        self.gate.state.store(OPEN, Release);
        result
    }
}

impl<Shared> Deref for Editor<'_, Shared> {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        // SAFETY: only this editor changes the data, and it cannot while it is borrowed.
        unsafe { &*self.shared.get() }
    }
}
