//! The thread that takes the queue's records to the file, a batch at a time.

use std::{
    collections::{HashMap, VecDeque},
    env::consts::{ARCH, OS},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::{Condvar, Mutex};

use super::{
    Level, Options, Record, Row, Sample, Session,
    file::{self, Appender},
    meter::Meter,
    metric::{Kind, RECORDS_WRITTEN, recorder},
    queue::{Buffer, MAX_BYTES},
    record::Count,
    recorder::with_queue,
    samples,
    source::configurations,
};
use crate::{Error, ErrorKind, Result, error::error, sys};

const TICK: Duration = Duration::from_millis(250);
/// The counters are recorded after a quarter of the session's age, within these bounds.
const COUNTERS_EVERY: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];
/// What a row takes beside its body, in memory or in the file.
const ROW_BYTES: usize = 80;

#[derive(Default)]
struct State {
    flushes_asked: u64,
    flushes_done: u64,
    is_hurried: bool,
    is_closed: bool,
    failure: Option<Error>,
}

/// What a session's writer shares with the threads that wait for it.
pub struct Link {
    pub options: Options,
    state: Mutex<State>,
    changed: Condvar,
}

impl Link {
    pub fn new(options: Options) -> Arc<Self> {
        Arc::new(Self { options, state: Mutex::default(), changed: Condvar::new() })
    }

    pub fn spawn_writer(self: &Arc<Self>) -> Result<()> {
        let writer = Writer::new(self.clone());
        let thread = sys::thread::spawn("kvloft-records", move || writer.run());
        thread.map(drop).map_err(|cause| Error::io("start a thread", cause))
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let value = change(&mut self.state.lock());
        self.changed.notify_all();
        value
    }

    #[cold]
    pub fn hurry(&self) {
        self.change(|state| state.is_hurried = true);
    }

    pub fn close(&self) {
        self.change(|state| state.is_closed = true);
    }

    pub fn flush(&self, timeout: Duration) -> Result<()> {
        let mut state = self.state.lock();
        state.flushes_asked += 1;
        let turn = state.flushes_asked;
        self.changed.notify_all();
        self.changed.wait_while_for(
            &mut state,
            |state| state.flushes_done < turn && !state.is_closed,
            timeout,
        );
        match &state.failure {
            failure if state.flushes_done >= turn => failure.clone().map_or(Ok(()), Err),
            Some(cause) => Err(error!(Timeout, "records are still waiting after {timeout:?}: {cause}")),
            None => Err(error!(Timeout, "records are still waiting after {timeout:?}")),
        }
    }
}

type Series = (&'static str, Vec<(&'static str, String)>);

struct Writer {
    link: Arc<Link>,
    meter: Arc<Meter>,
    file: Appender,
    start: Instant,
    /// The process's counts when the session began.
    before: HashMap<Series, (u64, f64)>,
    counts: Vec<Count>,
    counts_due: Instant,
    spare: Buffer,
    /// Rows wait here while the file is locked, and until the session is known to be worth keeping.
    rows: VecDeque<Row>,
    row_bytes: usize,
    is_kept: bool,
    has_made_file: bool,
    lost_configurations: bool,
}

impl Writer {
    fn new(link: Arc<Link>) -> Self {
        let (options, start) = (&link.options, Instant::now());
        let session = Session {
            id: 0,
            start_us: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64,
            version: env!("CARGO_PKG_VERSION").into(),
            label: options.label.clone(),
            pid: std::process::id(),
            system: format!("{OS} {ARCH} {}", sys::host::kernel_and_name()),
            level: options.level.name().into(),
        };
        let totals =
            |sample: Sample| ((sample.metric.name, sample.labels), (sample.value, sample.sum_seconds));
        Self {
            meter: Meter::of(&recorder::PART, ""),
            file: Appender::new(options, session),
            start,
            before: samples()
                .into_iter()
                .filter(|sample| sample.metric.kind != Kind::Gauge)
                .map(totals)
                .collect(),
            counts: Vec::new(),
            counts_due: start,
            spare: Buffer::new(),
            rows: VecDeque::new(),
            row_bytes: 0,
            is_kept: options.level == Level::Full,
            has_made_file: false,
            lost_configurations: false,
            link,
        }
    }

    fn run(mut self) {
        let link = self.link.clone();
        loop {
            let mut state = link.state.lock();
            let is_idle = |state: &mut State| {
                !(state.is_closed || state.is_hurried || state.flushes_done < state.flushes_asked)
            };
            link.changed.wait_while_for(&mut state, is_idle, TICK);
            if state.is_closed {
                return self.drop_rows(if self.is_kept { self.rows.len() } else { 0 });
            }
            state.is_hurried = false;
            let (turn, is_flush) = (state.flushes_asked, state.flushes_done < state.flushes_asked);
            let was_well = state.failure.as_ref().is_none_or(|error| error.kind() == ErrorKind::Busy);
            drop(state);

            let failure = self.round(is_flush).err();
            let is_locked = failure.as_ref().is_some_and(|error| error.kind() == ErrorKind::Busy);
            if let Some(error) = failure.as_ref().filter(|_| was_well && !is_locked) {
                tracing::warn!("records are being lost: {error}");
            }
            link.change(|state| {
                state.flushes_done = if is_locked { state.flushes_done } else { turn };
                state.failure = failure;
            });
        }
    }

    fn round(&mut self, is_flush: bool) -> Result<()> {
        self.take_queue();
        if is_flush || !self.is_kept || self.counts_due <= Instant::now() {
            self.count();
        }
        let result = self.write();
        if result.as_ref().is_err_and(|error| error.kind() != ErrorKind::Busy) && self.is_kept {
            self.drop_rows(self.rows.len());
        }
        result
    }

    fn write(&mut self) -> Result<()> {
        if !self.is_kept && !self.has_made_file {
            self.file.make()?;
            self.has_made_file = true;
        }
        self.write_rows()?;
        if self.is_kept && std::mem::take(&mut self.lost_configurations) {
            let open: Vec<_> = configurations().lock().values().cloned().collect();
            open.into_iter().for_each(|record| self.push(record));
            self.write_rows()?;
        }
        Ok(())
    }

    fn write_rows(&mut self) -> Result<()> {
        while self.is_kept && !(self.rows.is_empty() && self.file.has_session()) {
            let (most, mut bytes) = (self.file.batch_bytes(), 0);
            let fitting = self.rows.iter().take_while(|row| {
                bytes += ROW_BYTES + row.body.len();
                bytes <= most
            });
            let count = fitting.count();
            if count == 0 && !self.rows.is_empty() {
                self.drop_rows(1);
                continue;
            }
            self.lost_configurations |= self.file.append(&self.rows.make_contiguous()[..count])?;
            self.meter.tally().add(recorder::WRITTEN, count as u64);
            self.remove_rows(count);
        }
        Ok(())
    }

    /// Stamps a record of the writer's own, in its turn among the others.
    fn push(&mut self, record: Record) {
        self.take_queue_after(Some(record));
    }

    fn take_queue(&mut self) {
        self.take_queue_after(None);
    }

    fn take_queue_after(&mut self, own: Option<Record>) {
        let dropped = with_queue(&self.link, |queue| {
            own.map(|record| queue.push(record, std::iter::empty()));
            std::mem::swap(&mut queue.buffer, &mut self.spare);
            std::mem::take(&mut queue.dropped)
        });
        self.meter.tally().add(recorder::DROPPED, dropped.unwrap_or(0));
        self.spare.drain(|sequence, time, record| {
            let (time_ns, body) = ((time - self.start).as_nanos() as u64, file::encode(record));
            self.row_bytes += ROW_BYTES + body.len();
            self.rows.push_back(Row { session: 0, sequence, time_ns, kind: record.kind(), body });
        });
        while self.row_bytes > 2 * MAX_BYTES {
            self.drop_rows(1);
        }
    }

    fn remove_rows(&mut self, count: usize) {
        self.row_bytes -= self.rows.drain(..count).map(|row| ROW_BYTES + row.body.len()).sum::<usize>();
    }

    fn drop_rows(&mut self, count: usize) {
        self.lost_configurations |= self.rows.iter().take(count).any(Row::is_configuration);
        self.meter.tally().add(recorder::DROPPED, count as u64);
        self.remove_rows(count);
    }

    /// Records the counters if they have changed. They also tell whether the session is worth keeping, so
    /// the engine's threads need not.
    fn count(&mut self) {
        let mut counts = Vec::new();
        // Recording the count of records would change it, and so never end.
        for sample in
            samples().into_iter().filter(|sample| sample.value > 0 && sample.metric.name != RECORDS_WRITTEN)
        {
            let series = (sample.metric.name, sample.labels);
            let (value, sum_seconds) = self.before.get(&series).copied().unwrap_or_default();
            if sample.value > value {
                self.is_kept |= sample.is_notable;
                counts.push(Count {
                    name: series.0.into(),
                    labels: series.1.into_iter().map(|(name, text)| (name.into(), text)).collect(),
                    value: sample.value - value,
                    sum_seconds: (sample.metric.kind == Kind::Histogram)
                        .then_some(sample.sum_seconds - sum_seconds),
                });
            }
        }
        if self.is_kept && counts != self.counts {
            self.counts_due =
                Instant::now() + (self.start.elapsed() / 4).clamp(COUNTERS_EVERY[0], COUNTERS_EVERY[1]);
            self.counts = counts.clone();
            self.push(Record::Counters { counts });
        }
    }
}
