//! A handle as the counters and the recorder know it.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::{
    Record,
    meter::{Meter, Tally},
    metric::Part,
    note, start_from_environment,
};
use crate::sys::fork::PerProcess;

/// The configurations of the open handles, for a session that starts later or has lost its oldest records.
pub(super) fn configurations() -> &'static Mutex<BTreeMap<u32, Record>> {
    static OPEN: PerProcess<Mutex<BTreeMap<u32, Record>>> = PerProcess::new();
    OPEN.get(|_| Mutex::default())
}

pub struct Source {
    pub handle: u32,
    meter: Arc<Meter>,
}

impl Source {
    pub fn new(part: &'static Part, label: &str) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        start_from_environment().unwrap_or_else(|error| tracing::warn!("nothing is recorded: {error}"));
        Self { handle: NEXT.fetch_add(1, Relaxed), meter: Meter::of(part, label) }
    }

    pub fn describe(&self, configuration: Record) {
        configurations().lock().insert(self.handle, configuration.clone());
        note(|| configuration);
    }

    #[inline]
    pub fn tally(&self) -> Tally<'_> {
        self.meter.tally()
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        configurations().lock().remove(&self.handle);
    }
}
