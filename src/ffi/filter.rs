//! The filter handle.

use std::{ffi::c_void, sync::Arc};

use super::{
    args::{self, Growable},
    handle::{self, Handle},
    routing::{deliver, kvloft_bytes_fn},
    status::{boundary, kvloft_status},
};
use crate::{
    error::error,
    index::filter::{DEFAULT_SEED, Filter, Kind, Options, Stopped},
};

/// A cuckoo filter of chain hashes, which tells other sites what a pool holds. An index can fill it.
pub struct kvloft_filter;

impl Handle for kvloft_filter {
    type Value = Arc<Filter>;
    const NAME: &'static str = "filter";
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_filter_options {
    pub struct_size: u32,
    /// How many fingerprints an insert may move before it gives up: at most 4096, and 0 means 500.
    pub max_kicks: u32,
    /// How many distinct blocks it must have room for. Required; it never grows.
    pub blocks: u64,
    /// Its replicas need the same. 0 means Dynamo's.
    pub seed: u64,
}

// SAFETY: integers without padding, and zeros are the defaults.
unsafe impl Growable for kvloft_filter_options {}

pub(super) fn seed_or_default(seed: u64) -> u64 {
    if seed == 0 { DEFAULT_SEED } else { seed }
}

/// Opens an empty filter.
///
/// Threads: any. Keeps no pointer. End `*out_filter` with `kvloft_filter_close`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_filter_open(
    options: *const kvloft_filter_options,
    out_filter: *mut *mut kvloft_filter,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let out_filter = args::new_handle(out_filter, "out_filter")?;
        let given = args::request(options, "options")?;
        let mut options =
            Options { seed: seed_or_default(given.seed), ..Options::new(given.blocks as usize) };
        if given.max_kicks > 0 {
            options.max_kicks = given.max_kicks as usize;
        }
        *out_filter = handle::create(Arc::new(Filter::new(options)?));
        Ok(())
    })
}

/// Ends the handle. The table is freed once no index fills it.
///
/// Threads: any, as the handle's only user. Takes `filter`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_filter_close(filter: *mut kvloft_filter) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe { handle::take(filter).map(drop) })
}

/// Safety: the header's pointer rules.
unsafe fn change(
    filter: *const kvloft_filter,
    (keys, n_keys): (*const u64, usize),
    out_done: *mut usize,
    apply: fn(&Filter, &[u64]) -> Result<(), Stopped>,
) -> kvloft_status {
    // SAFETY: by this function's contract.
    boundary(|| unsafe {
        let mut unwanted = 0;
        let done =
            if out_done.is_null() { &mut unwanted } else { args::output(out_done, "out_done")?.write(0) };
        let result = apply(handle::shared(filter)?, args::array(keys, n_keys, "keys")?);
        *done = result.as_ref().map_or_else(|stopped| stopped.done, |()| n_keys);
        result.map_err(|stopped| stopped.error)
    })
}

/// Adds an owner to each chain hash; only a key's first owner changes the table. It stops at a key that
/// finds no room, which changes nothing, with `KVLOFT_ERROR_NO_SPACE`. `out_done`, unless NULL, gets the
/// number of keys before that one.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_filter_insert(
    filter: *const kvloft_filter,
    keys: *const u64,
    n_keys: usize,
    out_done: *mut usize,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    unsafe { change(filter, (keys, n_keys), out_done, Filter::insert) }
}

/// Takes an owner from each chain hash; only a key's last owner changes the table. It stops at a key that is
/// absent, with `KVLOFT_ERROR_INVALID`. `out_done`, unless NULL, gets the number of keys before that one.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_filter_remove(
    filter: *const kvloft_filter,
    keys: *const u64,
    n_keys: usize,
    out_done: *mut usize,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    unsafe { change(filter, (keys, n_keys), out_done, Filter::remove) }
}

/// ---- Kinds of message, for `kvloft_filter_publish`
///
/// The buckets that changed since the last delta. Every replica needs every delta.
pub const KVLOFT_FILTER_DELTA: u32 = 0;
/// The whole table, for a replica that is new or has lost a delta. The others need not get it.
pub const KVLOFT_FILTER_SNAPSHOT: u32 = 1;
/// Only the number of the last delta, so that a replica notices if that one was lost.
pub const KVLOFT_FILTER_HEARTBEAT: u32 = 2;

/// Gives `sink` a checksummed message of this kind (a `KVLOFT_FILTER_*`) to carry to the replicas. For a
/// delta with no change, `sink` is not called.
///
/// Threads: any, but messages must reach a replica in the order they were made. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_filter_publish(
    filter: *const kvloft_filter,
    kind: u32,
    sink: kvloft_bytes_fn,
    user: *mut c_void,
) -> kvloft_status {
    boundary(|| {
        let kind = match kind {
            KVLOFT_FILTER_DELTA => Kind::Delta,
            KVLOFT_FILTER_SNAPSHOT => Kind::Snapshot,
            KVLOFT_FILTER_HEARTBEAT => Kind::Heartbeat,
            _ => return Err(error!(Invalid, "kind is {kind}, which is no KVLOFT_FILTER_* kind")),
        };
        // SAFETY: the header's pointer rules.
        unsafe { deliver(sink, user, || handle::shared(filter)?.publish(kind)) }
    })
}
