//! What the queue tells the counters and the recorder.

use std::time::Duration;

use super::Lane;
use crate::{
    Error, ErrorKind, Result,
    records::{Record, Source, metric::queue, note},
};

pub struct Observer(Source);

impl Default for Observer {
    fn default() -> Self {
        Self(Source::new(&queue::PART, ""))
    }
}

impl Observer {
    pub fn submitted(&self, lane: Lane, bytes: u64) {
        let (tally, lane) = (self.0.tally(), lane as usize);
        tally
            .add(queue::SUBMITTED.at(lane), 1)
            .add(queue::IN_FLIGHT.at(lane), 1)
            .add(queue::BYTES.at(lane), bytes);
    }

    #[cold]
    pub fn refused(&self, lane: Lane, cause: Error) -> Error {
        note(|| Record::Refusal { handle: self.0.handle, cause: cause.to_string(), object: None });
        self.0.tally().add(queue::REFUSED.at(lane as usize), 1);
        cause
    }

    pub fn finished(&self, lane: Lane, result: &Result<()>, time: Duration) {
        let series = match result.as_ref().map_err(Error::kind) {
            Ok(()) => 0,
            Err(ErrorKind::Cancelled) => 1,
            Err(ErrorKind::Timeout) => 2,
            Err(_) => 3,
        };
        self.0.tally().add(queue::FINISHED.at(series), 1).time(queue::TIME.at(lane as usize), time);
    }

    pub fn retired(&self, lane: Lane, bytes: u64) {
        let (tally, lane) = (self.0.tally(), lane as usize);
        tally.subtract(queue::IN_FLIGHT.at(lane), 1).subtract(queue::BYTES.at(lane), bytes);
    }
}
