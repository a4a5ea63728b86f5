//! How far a load has come, layer by layer, and waits on the engine's events.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::{EngineEvent, EngineStream, Pool};
use crate::{
    Result,
    error::ensure,
    op::Control,
    sys::{
        cuda::Event,
        sync::{Condvar, Mutex},
    },
};

/// The driver has no wait with a deadline.
const EVENT_POLL: Duration = Duration::from_micros(50);

/// Waits on the host, so that no device work of kvloft's ever stands behind the engine's: a transfer
/// that is cancelled or out of time then retires at once.
pub fn await_event(event: Option<EngineEvent>, control: &Control) -> Result<()> {
    let Some(event) = event else { return Ok(()) };
    let waiting = |error: crate::Error| error.within("waiting for the engine's event");
    while !event.has_happened().map_err(waiting)? {
        thread::sleep(control.check().map_err(waiting)?.min(EVENT_POLL));
    }
    Ok(())
}

/// The first `layers` layers are in place once these have happened.
struct Mark {
    layers: u32,
    events: Arc<[Event]>,
}

/// The signals of one load. They are provisional: a block is good only when the load has said so.
pub struct Layers {
    count: u32,
    marks: Mutex<Vec<Mark>>,
    raised: Condvar,
}

/// The load's end of the signals. Dropping it raises them all, so that nobody waits on a failed load.
pub struct Signals(Arc<Layers>);

impl Layers {
    pub fn new(pool: &Pool) -> (Arc<Self>, Signals) {
        let layers =
            Arc::new(Self { count: pool.n_layers(), marks: Mutex::default(), raised: Condvar::new() });
        (layers.clone(), Signals(layers))
    }

    /// A layer's events, once its copies are enqueued.
    fn enqueued(&self, layer: u32, timeout: Duration) -> Result<Option<Arc<[Event]>>> {
        ensure!(layer < self.count, Invalid, "layer is {layer}, and the pool has {}", self.count);
        let first =
            |marks: &[Mark]| marks.iter().find(|mark| mark.layers > layer).map(|mark| mark.events.clone());
        let mut marks = self.marks.lock();
        self.raised.wait_while_for(&mut marks, |marks| first(marks).is_none(), timeout);
        Ok(first(&marks))
    }

    /// Whether the load has finished with this layer and those before it, in every page.
    pub fn wait(&self, layer: u32, timeout: Duration) -> Result<bool> {
        let start = Instant::now();
        let Some(events) = self.enqueued(layer, timeout)? else { return Ok(false) };
        for event in &*events {
            while !event.has_happened()? {
                if start.elapsed() >= timeout {
                    return Ok(false);
                }
                thread::sleep(EVENT_POLL);
            }
        }
        Ok(true)
    }

    /// Makes a stream wait for a layer. False, with nothing done, if its copies are not yet enqueued.
    pub fn hold_back(&self, stream: EngineStream, layer: u32, timeout: Duration) -> Result<bool> {
        let Some(events) = self.enqueued(layer, timeout)? else { return Ok(false) };
        events.iter().try_for_each(|event| event.hold_back(stream)).map(|()| true)
    }
}

impl Signals {
    pub(super) fn raise(&self, layers: u32, events: Vec<Event>) {
        self.0.marks.lock().push(Mark { layers, events: events.into() });
        self.0.raised.notify_all();
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        self.raise(self.0.count, Vec::new());
    }
}
