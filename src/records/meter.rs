//! The counters' cells. Each thread adds to cells of its own, with no locked instruction, and a reader sums
//! them. A gauge is the wrapping sum of its rises and falls.

use std::{
    cell::Cell as Local,
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    time::Duration,
};

use parking_lot::Mutex;

use super::metric::{BOUNDS, Cell, FIRST_BOUND_NANOS, Kind, Metric, PARTS, Part, bucket, cells_before};
use crate::sys::fork::PerProcess;

const SHARDS: usize = 256;
/// For the threads that found every other shard taken, or are ending.
const SHARED: usize = 0;
const UNCLAIMED: usize = usize::MAX;
/// Unused cells at both ends of a shard, so that it shares no cache line.
const PADDING: usize = 16;
/// Past this, a new meter takes the place of those whose handles have closed.
const KEPT_METERS: usize = 256;

static TAKEN: [AtomicU64; SHARDS / 64] = [const { AtomicU64::new(0) }; SHARDS / 64];

struct GiveBack;

impl Drop for GiveBack {
    fn drop(&mut self) {
        let shard = SHARD.replace(SHARED);
        TAKEN[shard / 64].fetch_and(!(1 << (shard % 64)), Release);
    }
}

thread_local! {
    static SHARD: Local<usize> = const { Local::new(UNCLAIMED) };
    static GIVE_BACK: GiveBack = const { GiveBack };
}

#[cold]
fn claim_shard() -> usize {
    let take =
        |&shard: &usize| TAKEN[shard / 64].fetch_or(1 << (shard % 64), Acquire) >> (shard % 64) & 1 == 0;
    let shard = GIVE_BACK.try_with(|_| (SHARED + 1..SHARDS).find(take)).ok().flatten().unwrap_or(SHARED);
    SHARD.set(shard);
    shard
}

/// The metrics of all the handles that have one part and label.
pub struct Meter {
    part: &'static Part,
    shards: [OnceLock<Box<[AtomicU64]>>; SHARDS],
}

/// By the part's place in `PARTS`, and the label's value.
type Meters = BTreeMap<(usize, String), Arc<Meter>>;

fn meters() -> &'static Mutex<Meters> {
    static METERS: PerProcess<Mutex<Meters>> = PerProcess::new();
    METERS.get(|_| Mutex::default())
}

/// The calling thread's cells of a meter.
#[derive(Clone, Copy)]
pub struct Tally<'a> {
    cells: &'a [AtomicU64],
    is_shared: bool,
    /// Another thread must not write these cells.
    _not_send: std::marker::PhantomData<*const ()>,
}

impl Tally<'_> {
    /// Gives what this thread's cell held before.
    #[inline]
    fn add_at(self, index: usize, amount: u64) -> u64 {
        let cell = &self.cells[PADDING + index];
        if self.is_shared {
            return cell.fetch_add(amount, Relaxed);
        }
        let before = cell.load(Relaxed);
        cell.store(before.wrapping_add(amount), Relaxed);
        before
    }

    #[inline]
    pub fn add(self, cell: Cell, amount: u64) -> Self {
        self.add_at(cell.index, amount);
        self
    }

    #[inline]
    pub fn subtract(self, gauge: Cell, amount: u64) -> Self {
        self.add(gauge, amount.wrapping_neg())
    }

    /// Adds one, and is true for one call in every `period`.
    #[inline]
    pub fn count_and_sample(self, cell: Cell, period: u64) -> bool {
        self.add_at(cell.index, 1).is_multiple_of(period)
    }

    #[inline]
    pub fn time(self, histogram: Cell, time: Duration) -> Self {
        self.add_at(histogram.index + bucket(time), 1);
        self.add_at(histogram.index + BOUNDS + 1, time.as_nanos() as u64);
        self
    }
}

impl Meter {
    pub fn of(part: &'static Part, label: &str) -> Arc<Self> {
        let place = PARTS.iter().position(|&known| std::ptr::eq(known, part)).unwrap_or_default();
        let (key, mut meters) = ((place, label.to_owned()), meters().lock());
        if !meters.contains_key(&key) && meters.len().is_multiple_of(KEPT_METERS) {
            meters.retain(|_, meter| meter.part.label.is_none() || Arc::strong_count(meter) > 1);
        }
        let new = || Arc::new(Self { part, shards: [const { OnceLock::new() }; SHARDS] });
        meters.entry(key).or_insert_with(new).clone()
    }

    fn cells(&self) -> usize {
        cells_before(self.part.metrics, self.part.metrics.len())
    }

    #[inline]
    pub fn tally(&self) -> Tally<'_> {
        let shard = match SHARD.get() {
            UNCLAIMED => claim_shard(),
            shard => shard,
        };
        let zeros = || (0..self.cells() + 2 * PADDING).map(|_| AtomicU64::new(0)).collect();
        let cells = self.shards[shard % SHARDS].get_or_init(zeros);
        Tally { cells, is_shared: shard == SHARED, _not_send: std::marker::PhantomData }
    }

    fn sums(&self) -> Vec<u64> {
        let mut sums = vec![0u64; self.cells()];
        for shard in self.shards.iter().filter_map(OnceLock::get) {
            let cells = sums.iter_mut().zip(&shard[PADDING..]);
            cells.for_each(|(sum, cell)| *sum = sum.wrapping_add(cell.load(Relaxed)));
        }
        sums
    }
}

/// One series of a metric, as of now.
#[derive(Clone, Debug)]
pub struct Sample {
    pub metric: &'static Metric,
    pub labels: Vec<(&'static str, String)>,
    /// Of a histogram, how many times it took in.
    pub value: u64,
    /// A histogram's bounds in seconds, each with the count of the times up to it.
    pub buckets: Vec<(f64, u64)>,
    pub sum_seconds: f64,
    pub(super) is_notable: bool,
}

impl Sample {
    fn new(
        metric: &'static Metric,
        series: usize,
        labels: Vec<(&'static str, String)>,
        cells: &[u64],
    ) -> Self {
        let is_notable = series >= metric.first_notable;
        let mut sample = Self { metric, labels, value: 0, buckets: Vec::new(), sum_seconds: 0.0, is_notable };
        match metric.kind {
            Kind::Counter => sample.value = cells[0],
            // The sum may have passed one thread's rise, and still meet another's fall.
            Kind::Gauge => sample.value = cells[0].cast_signed().max(0).cast_unsigned(),
            Kind::Histogram => {
                for (bound, count) in cells[..BOUNDS].iter().enumerate() {
                    sample.value += count;
                    sample.buckets.push(((FIRST_BOUND_NANOS << bound) as f64 / 1e9, sample.value));
                }
                sample.value += cells[BOUNDS];
                sample.sum_seconds = cells[BOUNDS + 1] as f64 / 1e9;
            }
        }
        sample
    }
}

/// Every series of this process, with those of one metric together. A series outlives its handles.
pub fn samples() -> Vec<Sample> {
    let meters = meters().lock().clone();
    let sums: Vec<_> = meters.iter().map(|((place, label), meter)| (*place, label, meter.sums())).collect();
    let mut samples = Vec::new();
    for handles in sums.chunk_by(|a, b| a.0 == b.0) {
        let Part { label, metrics } = PARTS[handles[0].0];
        for (place, metric) in metrics.iter().enumerate() {
            for (_, handle, cells) in handles {
                let all = cells[cells_before(metrics, place)..].chunks(metric.cells_per_series());
                samples.extend(all.take(metric.series()).enumerate().map(|(series, cells)| {
                    let own = metric.label.map(|(name, values)| (name, values[series].to_owned()));
                    let labels = label.map(|name| (name, (*handle).clone())).into_iter().chain(own);
                    Sample::new(metric, series, labels.collect(), cells)
                }));
            }
        }
    }
    samples
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::{super::metric::tier, *};

    #[test]
    fn no_count_is_lost_with_more_threads_than_shards() {
        const THREADS: usize = SHARDS + 40;
        let (meter, all_counting) = (Meter::of(&tier::PART, "many threads"), Barrier::new(THREADS));
        for _ in 0..2 {
            std::thread::scope(|scope| {
                for _ in 0..THREADS {
                    scope.spawn(|| {
                        meter.tally();
                        all_counting.wait();
                        (0..5000).for_each(|_| _ = meter.tally().add(tier::READ, 1));
                    });
                }
            });
        }
        assert_eq!(meter.sums()[tier::READ.index], 2 * 5000 * THREADS as u64);
    }
}
