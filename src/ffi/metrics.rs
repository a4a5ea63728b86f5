//! The process's counters, as values and as text.

use std::ffi::{c_char, c_void};

use super::{
    routing::kvloft_bytes_fn,
    status::{boundary, c_string, kvloft_status},
};
use crate::{
    error::error,
    records::{metric::Kind, prometheus_text, samples},
};

/// ---- Kinds of `kvloft_metric`
pub const KVLOFT_METRIC_COUNTER: u32 = 0;
pub const KVLOFT_METRIC_GAUGE: u32 = 1;
pub const KVLOFT_METRIC_HISTOGRAM: u32 = 2;

#[repr(C)]
pub struct kvloft_label {
    pub name: *const c_char,
    /// UTF-8, with nothing escaped.
    pub value: *const c_char,
}

#[repr(C)]
pub struct kvloft_bucket {
    pub bound_seconds: f64,
    /// Of all the times up to the bound.
    pub count: u64,
}

/// One series of a metric. `docs/operating.md` lists the metrics.
#[repr(C)]
pub struct kvloft_metric {
    pub struct_size: u32,
    /// A `KVLOFT_METRIC_*`.
    pub kind: u32,
    pub name: *const c_char,
    pub help: *const c_char,
    pub labels: *const kvloft_label,
    pub n_labels: usize,
    /// Of a histogram, how many times it took in.
    pub value: u64,
    /// The rest is a histogram's.
    pub sum_seconds: f64,
    pub buckets: *const kvloft_bucket,
    pub n_buckets: usize,
}

/// Takes a series, which lasts for the call. It runs on the calling thread and must not throw.
pub type kvloft_metric_fn = Option<unsafe extern "C" fn(user: *mut c_void, metric: *const kvloft_metric)>;

/// Gives `each` every series of this process's stores, tiers, queues, indexes and caches, with those of one
/// metric together. They are always counted, and outlive their handles. A forked child starts from zero.
///
/// Threads: any. It makes no other call wait. The callback may call kvloft. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_metrics_read(each: kvloft_metric_fn, user: *mut c_void) -> kvloft_status {
    boundary(|| {
        let each = each.ok_or_else(|| error!(Invalid, "each is NULL"))?;
        for sample in samples() {
            let (name, help) = (c_string(sample.metric.name), c_string(sample.metric.help));
            let texts: Vec<_> =
                sample.labels.iter().map(|(name, value)| (c_string(name), c_string(value))).collect();
            let labels: Vec<_> = texts
                .iter()
                .map(|(name, value)| kvloft_label { name: name.as_ptr(), value: value.as_ptr() })
                .collect();
            let buckets: Vec<_> = sample
                .buckets
                .iter()
                .map(|&(bound_seconds, count)| kvloft_bucket { bound_seconds, count })
                .collect();
            let metric = kvloft_metric {
                struct_size: size_of::<kvloft_metric>() as u32,
                kind: match sample.metric.kind {
                    Kind::Counter => KVLOFT_METRIC_COUNTER,
                    Kind::Gauge => KVLOFT_METRIC_GAUGE,
                    Kind::Histogram => KVLOFT_METRIC_HISTOGRAM,
                },
                name: name.as_ptr(),
                help: help.as_ptr(),
                labels: labels.as_ptr(),
                n_labels: labels.len(),
                value: sample.value,
                sum_seconds: sample.sum_seconds,
                buckets: buckets.as_ptr(),
                n_buckets: buckets.len(),
            };
            // SAFETY: the header's pointer rules; all that the callback gets outlives its call.
            unsafe { each(user, &metric) };
        }
        Ok(())
    })
}

/// Gives `sink` the same series in Prometheus's text format, version 0.0.4, in one call and with no NUL.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_metrics_text(sink: kvloft_bytes_fn, user: *mut c_void) -> kvloft_status {
    boundary(|| {
        let (sink, text) = (sink.ok_or_else(|| error!(Invalid, "sink is NULL"))?, prometheus_text());
        // SAFETY: the header's pointer rules; the text outlives the call.
        unsafe { sink(user, text.as_ptr(), text.len()) };
        Ok(())
    })
}
