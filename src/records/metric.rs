//! Every metric, by the part that counts it. A part's metrics lie side by side in one array of cells.

use std::time::Duration;

/// Bucket `i` of a histogram ends at `FIRST_BOUND_NANOS << i`. One more takes the rest.
pub(super) const BOUNDS: usize = 26;
pub(super) const FIRST_BOUND_NANOS: u64 = 250;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Counter,
    Gauge,
    Histogram,
}

#[derive(Clone, Copy, Debug)]
pub struct Metric {
    pub name: &'static str,
    pub help: &'static str,
    pub kind: Kind,
    /// The label that tells its series apart, and that label's values.
    pub(super) label: Option<(&'static str, &'static [&'static str])>,
    /// From this series on, a count means that the run changed something or met a fault.
    pub(super) first_notable: usize,
}

const fn counter(name: &'static str, help: &'static str) -> Metric {
    Metric { name, help, kind: Kind::Counter, label: None, first_notable: usize::MAX }
}

const fn gauge(name: &'static str, help: &'static str) -> Metric {
    Metric { kind: Kind::Gauge, ..counter(name, help) }
}

const fn histogram(name: &'static str, help: &'static str) -> Metric {
    Metric { kind: Kind::Histogram, ..counter(name, help) }
}

impl Metric {
    const fn by(self, label: &'static str, values: &'static [&'static str]) -> Self {
        Self { label: Some((label, values)), ..self }
    }

    const fn notable(self) -> Self {
        self.notable_from(0)
    }

    const fn notable_from(self, first_notable: usize) -> Self {
        Self { first_notable, ..self }
    }

    pub(super) const fn series(&self) -> usize {
        if let Some((_, values)) = self.label { values.len() } else { 1 }
    }

    /// A histogram has its buckets, and then the sum in nanoseconds.
    pub(super) const fn cells_per_series(&self) -> usize {
        if let Kind::Histogram = self.kind { BOUNDS + 2 } else { 1 }
    }
}

/// Where a series lies among its part's cells.
#[derive(Clone, Copy)]
pub struct Cell {
    pub(super) index: usize,
    width: usize,
}

pub(super) const fn cells_before(metrics: &[Metric], end: usize) -> usize {
    match end.checked_sub(1) {
        Some(last) => cells_before(metrics, last) + metrics[last].series() * metrics[last].cells_per_series(),
        None => 0,
    }
}

impl Cell {
    /// The series for one value of the metric's label.
    #[inline]
    pub const fn at(self, series: usize) -> Self {
        Self { index: self.index + series * self.width, ..self }
    }
}

pub(super) fn bucket(time: Duration) -> usize {
    let units = time.as_nanos().min(1 << 62) as u64;
    (units.div_ceil(FIRST_BOUND_NANOS).next_power_of_two().ilog2() as usize).min(BOUNDS)
}

/// The metrics of one kind of handle.
pub struct Part {
    /// The label that tells such handles apart, if any does.
    pub(super) label: Option<&'static str>,
    pub(super) metrics: &'static [Metric],
}

macro_rules! parts {
    ($($part:ident by $label:expr => { $($cell:ident = $metric:expr;)* })*) => {
        pub(super) static PARTS: &[&Part] = &[$(&$part::PART),*];
        $(pub mod $part {
            use super::*;

            #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
            enum Place { $($cell),* }
            const METRICS: &[Metric] = &[$($metric),*];
            pub static PART: Part = Part { label: $label, metrics: METRICS };
            $(pub const $cell: Cell = Cell {
                index: cells_before(METRICS, Place::$cell as usize),
                width: METRICS[Place::$cell as usize].cells_per_series(),
            };)*
        })*
    };
}

/// As `store::Outcome`.
const OUTCOMES: &[&str] = &["done", "missing", "wrong_size", "damaged", "no_room", "write_limit", "failed"];
/// As `op::Lane`.
const LANES: &[&str] = &["read", "write"];
/// As `record::Removal`.
const REMOVALS: &[&str] = &["room", "asked", "rejected"];
/// As `record::Miss`.
const MISSES: &[&str] =
    &["missing", "no_checkpoint", "tainted", "not_cacheable", "deadline", "tier_down", "damaged"];
const FIRST_FAULTY_MISS: usize = 4;

pub const RECORDS_WRITTEN: &str = "kvloft_records_written_total";

parts! {
    cache by Some("identity") => {
        REQUESTS = counter("kvloft_cache_requests_total", "Acquires.");
        HITS = counter("kvloft_cache_hits_total", "Acquires that reused something.");
        REUSED = counter("kvloft_cache_reused_tokens_total", "Tokens that acquires matched.")
            .by("source", &["resident", "store"]);
        MISSED = counter("kvloft_cache_misses_total", "Acquires that fell short of their last whole block.")
            .by("reason", MISSES).notable_from(FIRST_FAULTY_MISS);
        LOST = counter("kvloft_cache_missed_tokens_total", "Tokens of whole blocks that acquires did not get.")
            .by("reason", MISSES);
        ACQUIRE_TIME = histogram("kvloft_cache_acquire_seconds", "Acquires of a cache with a store.");
        RETURNED = counter("kvloft_cache_returned_blocks_total", "Published blocks that had lately been evicted.");
        PUBLISHED = counter("kvloft_cache_published_blocks_total", "Blocks that became resident.").notable();
        REFUSED = counter("kvloft_cache_refused_blocks_total", "Blocks that could not become resident.").notable();
        EVICTED = counter("kvloft_cache_evicted_blocks_total", "Resident blocks that were evicted.")
            .by("cause", REMOVALS.split_at(2).0).notable();
        PURGED = counter("kvloft_cache_purged_blocks_total", "Resident blocks that were purged.").notable();
        REFUSED_LEASES = counter("kvloft_cache_refused_leases_total", "Acquires past the budget of leases.").notable();
        EXPIRED_LEASES = counter("kvloft_cache_expired_leases_total", "Leases that expired unused.").notable();
        FAILED_OFFLOADS = counter("kvloft_cache_failed_offloads_total", "Offloads that gave up.").notable();
    }
    store by None => {
        LOOKUPS = counter("kvloft_store_lookups_total", "Items of exists batches.").by("outcome", OUTCOMES);
        GETS = counter("kvloft_store_gets_total", "Items of get batches, and borrows.").by("outcome", OUTCOMES);
        PUTS = counter("kvloft_store_puts_total", "Items of put batches, and reserves.").by("outcome", OUTCOMES);
    }
    tier by Some("tier") => {
        READ = counter("kvloft_tier_read_objects_total", "Objects that were read and verified.");
        READ_BYTES = counter("kvloft_tier_read_bytes_total", "Their bytes.");
        WRITTEN = counter("kvloft_tier_written_objects_total", "Objects that were stored.").notable();
        WRITTEN_BYTES = counter("kvloft_tier_written_bytes_total", "Their bytes.");
        RETURNED = counter("kvloft_tier_returned_objects_total", "Objects of blocks that were written again soon after their eviction.");
        MOVED = counter("kvloft_tier_moved_objects_total", "Objects that came from another tier.");
        EVICTED = counter("kvloft_tier_evicted_objects_total", "Objects that this process evicted.")
            .by("cause", REMOVALS).notable();
        EVICTED_BYTES = counter("kvloft_tier_evicted_bytes_total", "Their bytes.");
        PURGED = counter("kvloft_tier_purged_objects_total", "Objects that were purged.").notable();
        REFUSED = counter("kvloft_tier_refused_objects_total", "Objects that were not taken.")
            .by("cause", &["no_room", "write_limit"]).notable();
        DAMAGED = counter("kvloft_tier_damaged_total", "Objects and table entries that failed their check.")
            .notable();
        FAILURES = counter("kvloft_tier_failures_total", "Calls that failed.")
            .by("cause", &["error", "timeout"]).notable();
        DOWN = gauge("kvloft_tier_down", "Connections whose breaker is open.");
        TRIPS = counter("kvloft_tier_breaker_trips_total", "How often a breaker opened.").notable();
        QUEUED_WRITES = gauge("kvloft_tier_queued_writes", "Writes behind that are still to come.");
        DROPPED_WRITES = counter("kvloft_tier_dropped_writes_total", "Writes behind that were given up.").notable();
        TIME = histogram("kvloft_tier_batch_seconds", "Gets and puts; in memory, only from 64 KiB.").by("action", &["get", "put"]);
    }
    queue by None => {
        SUBMITTED = counter("kvloft_queue_submitted_total", "Operations that were accepted.").by("lane", LANES);
        REFUSED = counter("kvloft_queue_refused_total", "Operations that found the queue full.")
            .by("lane", LANES).notable();
        FINISHED = counter("kvloft_queue_finished_total", "Operations that are done.")
            .by("result", &["ok", "cancelled", "timeout", "error"]).notable_from(2);
        IN_FLIGHT = gauge("kvloft_queue_operations", "Operations that have not retired.").by("lane", LANES);
        BYTES = gauge("kvloft_queue_bytes", "Their bytes.").by("lane", LANES);
        TIME = histogram("kvloft_queue_operation_seconds", "From submitted to done.").by("lane", LANES);
    }
    index by None => {
        QUERIES = counter("kvloft_index_queries_total", "Queries.");
        HITS = counter("kvloft_index_hits_total", "Queries that found a worker.");
        QUERY_TIME = histogram("kvloft_index_query_seconds", "One in 256 of each thread's queries.");
        WRITES = counter("kvloft_index_writes_total", "Inserts, removals and events that were applied.");
        REJECTED = counter("kvloft_index_rejected_total", "Inserts and events that were rejected.").notable();
        BAD_BATCHES = counter("kvloft_index_unapplied_batches_total", "Batches of events that were not applied.")
            .by("cause", &["repeated", "gap", "unreadable"]).notable_from(1);
    }
    recorder by None => {
        WRITTEN = counter(RECORDS_WRITTEN, "Records that reached the file.");
        DROPPED = counter("kvloft_records_dropped_total", "Records that were lost.");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_includes_its_bound() {
        let buckets =
            [0, 250, 251, 500, 501, 1_000_000, u64::MAX].map(|nanos| bucket(Duration::from_nanos(nanos)));
        assert_eq!(buckets, [0, 0, 1, 1, 2, 12, BOUNDS]);
    }
}
