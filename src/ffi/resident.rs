//! A cache's resident pages: their options, fetch, purge, counts and events.

use std::{ffi::c_void, ptr};

use super::{
    args::{Growable, Listing, Reply, clear_handle, request},
    cache::{kvloft_cache, kvloft_space},
    handle,
    lease::kvloft_lease,
    op::{Launch, kvloft_op},
    pool::kvloft_pool,
    publish::{kvloft_publish_result, marks, publish_result},
    routing::{kvloft_bytes_fn, kvloft_prompt},
    status::{boundary, kvloft_status},
    store::{kvloft_purge_request, purge},
    transfer::event,
    view::page_numbers,
};
use crate::{
    Result,
    cache::{Offload, PageSet, ResidentOptions},
    error::{ensure, error},
    event::{Change, encode},
    op::Lane,
    policy::Policy,
};

/// ---- Offload, policy and a flag, for `kvloft_resident_options`
///
/// Blocks reach the store only when the engine saves them.
pub const KVLOFT_OFFLOAD_NONE: u32 = 0;
/// Each publish is saved behind the call. `kvloft_store_flush` waits for that.
pub const KVLOFT_OFFLOAD_WRITE_THROUGH: u32 = 1;
/// An eviction saves the blocks before it returns their pages.
pub const KVLOFT_OFFLOAD_WRITE_BACK: u32 = 2;

/// What has been reused stays longer, as far as that is seen to pay.
pub const KVLOFT_POLICY_ADAPTIVE: u32 = 0;
pub const KVLOFT_POLICY_LRU: u32 = 1;

/// Keep events until `kvloft_cache_take_events`. With 32 MiB of them waiting, a publish is
/// `KVLOFT_ERROR_BUSY`.
pub const KVLOFT_RESIDENT_EVENTS: u32 = 1;

/// Makes a cache keep track of the engine's own pages. The engine allocates them, a publish gives them to
/// the cache, and an eviction gives them back.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_resident_options {
    pub struct_size: u32,
    /// `KVLOFT_RESIDENT_*`.
    pub flags: u32,
    /// Needed to offload and to fetch. No page that one of its views or transfers holds is evicted.
    pub pool: *const kvloft_pool,
    /// Page numbers lie below this. The default is the pool's count.
    pub n_pages: u32,
    /// A `KVLOFT_OFFLOAD_*`.
    pub offload: u32,
    /// What a block is charged. The default is the pool's size of a page, or 1.
    pub page_bytes: u64,
    /// A publish displaces other blocks to keep the first paged space within this. The default is all its
    /// pages.
    pub max_bytes: u64,
    /// A `KVLOFT_POLICY_*`.
    pub policy: u32,
    /// How many variants of the same tokens are kept, up to 16. The default is 2.
    pub max_variants: u32,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_resident_options {}

pub(super) fn unless_zero<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

/// Safety: the header's pointer rules.
unsafe fn page_set(pool: *const kvloft_pool, n_pages: u32, page_bytes: u64) -> Result<PageSet> {
    let base = match pool.is_null() {
        true => PageSet::new(0, 1),
        // SAFETY: by this function's contract.
        false => PageSet::of_pool(unsafe { handle::shared(pool) }?.pool.clone()),
    };
    Ok(PageSet {
        n_pages: unless_zero(n_pages).unwrap_or(base.n_pages),
        page_bytes: unless_zero(page_bytes).unwrap_or(base.page_bytes),
        ..base
    })
}

/// Safety: the header's pointer rules.
pub(super) unsafe fn resident_options(
    from: *const kvloft_resident_options,
    spaces: &[kvloft_space],
) -> Result<ResidentOptions> {
    // SAFETY: by this function's contract.
    let given = unsafe { request(from, "resident") }?;
    ensure!(
        given.flags <= KVLOFT_RESIDENT_EVENTS,
        Unsupported,
        "resident sets a flag that this version lacks"
    );
    // SAFETY: by this function's contract.
    let pages = spaces.iter().map(|&kvloft_space { pool, n_pages, page_bytes, .. }| unsafe {
        match (pool.is_null(), n_pages, page_bytes) {
            (true, 0, 0) => page_set(given.pool, given.n_pages, given.page_bytes),
            _ => page_set(pool, n_pages, page_bytes),
        }
    });
    let base = ResidentOptions::of(pages.collect::<Result<_>>()?);
    Ok(ResidentOptions {
        max_variants: unless_zero(given.max_variants).unwrap_or(base.max_variants),
        offload: match given.offload {
            KVLOFT_OFFLOAD_NONE => Offload::None,
            KVLOFT_OFFLOAD_WRITE_THROUGH => Offload::WriteThrough,
            KVLOFT_OFFLOAD_WRITE_BACK => Offload::WriteBack,
            other => return Err(error!(Invalid, "offload is {other}, which is no KVLOFT_OFFLOAD_*")),
        },
        max_bytes: unless_zero(given.max_bytes),
        policy: match given.policy {
            KVLOFT_POLICY_ADAPTIVE => Policy::Adaptive,
            KVLOFT_POLICY_LRU => Policy::Lru,
            other => return Err(error!(Invalid, "policy is {other}, which is no KVLOFT_POLICY_*")),
        },
        events: given.flags == KVLOFT_RESIDENT_EVENTS,
        ..base
    })
}

/// Free pages that `kvloft_cache_fetch` is to fill from a lease, and keep.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_fetch_request {
    pub struct_size: u32,
    pub timeout_ms: u32,
    pub lease: kvloft_lease,
    /// Free pages of the space's pool, one for each of the lease's leading parts in that space.
    pub pages: *const u32,
    pub n_pages: usize,
    /// Room for `n_pages`: gets the pages that the engine must free, as for a publish.
    pub out_freed: *mut u32,
    /// As for a publish.
    pub classes: u64,
    pub priority: i32,
    /// Fetch the first paged space before the others.
    pub space: u32,
    /// As for a load.
    pub after_event: *mut c_void,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_fetch_request {}

/// Loads a lease's parts into pages, verifies and publishes them, and adds them to the lease. A block that
/// another request is loading is waited for and not loaded again: it comes out as a duplicate. The result is
/// filled in whatever the status, and pages that were not loaded count as refused.
///
/// Threads: any. Holds the pages for writing, and borrows `out_freed`, `out_result` and the event, until it
/// returns or until `*out_op` has retired. The cache owns the pages that it stores.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_cache_fetch(
    cache: *const kvloft_cache,
    request: *const kvloft_fetch_request,
    out_result: *mut kvloft_publish_result,
    out_op: *mut *mut kvloft_op,
) -> kvloft_status {
    // SAFETY: the header's pointer rules; the loans end with the work.
    boundary(|| unsafe {
        clear_handle(out_op);
        let mut reply = Reply::new(out_result, "out_result")?;
        let (cache, given) = (handle::shared(cache)?, self::request(request, "request")?);
        reply.draft(kvloft_publish_result { n_refused: given.n_pages, ..std::mem::zeroed() });
        let (lease, marks) = (cache.leases().get(given.lease)?, marks(given.classes, given.priority)?);
        let pages = page_numbers(given.pages, given.n_pages, "pages")?;
        let fetch = cache.prepare_fetch(lease, (given.space, pages), marks, event(given.after_event))?;
        let (count, out_freed) = (given.n_pages, Listing::new(given.out_freed, given.n_pages, "out_freed")?);
        let (timeout_ms, bytes_total) = (given.timeout_ms, fetch.bytes());
        Launch { runner: &**cache, lane: Lane::Read, timeout_ms, bytes_total, out_op }.run(
            cache,
            move |cache, control| {
                let (placed, result) = cache.fetch(fetch, control);
                reply.write(publish_result(&placed, count, out_freed));
                result
            },
        )
    })
}

/// Takes resident blocks by salt, by identity, or all of them with a prefix of "", and leaves the store as
/// it is. `kvloft_store_purge` does this too, for every cache that was opened on its handle. No match finds
/// the blocks again, whoever holds them keeps them, and the next evictions return their pages first.
/// `out_count` may be NULL.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_cache_purge(
    cache: *const kvloft_cache,
    request: *const kvloft_purge_request,
    out_count: *mut u64,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let cache = handle::shared(cache)?;
        purge(request, out_count, |selector, timeout| cache.purge(selector, &cache.control(timeout)))
    })
}

/// What a cache holds, over all spaces. A page that several sequences or leases share counts once.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_cache_usage {
    pub struct_size: u32,
    pub live_leases: u32,
    pub expired_leases: u64,
    /// Of all the pages that are the cache's.
    pub resident_bytes: u64,
    /// Of those, what sequences and leases hold.
    pub pinned_bytes: u64,
    /// What counts against the leases' budget: their resident pages, and their parts in the store.
    pub leased_bytes: u64,
    /// Of the resident bytes, what no match finds any more, and no eviction has yet returned.
    pub purged_bytes: u64,
}

// SAFETY: integers only, with no padding.
unsafe impl Growable for kvloft_cache_usage {}

/// What the cache holds now.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_cache_stats(
    cache: *const kvloft_cache,
    out_usage: *mut kvloft_cache_usage,
) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let (reply, cache) = unsafe { (Reply::new(out_usage, "out_usage")?, handle::shared(cache)?) };
        let (leases, resident) = (cache.leases().stats(), cache.usage()?);
        reply.write(kvloft_cache_usage {
            struct_size: 0,
            live_leases: leases.live as u32,
            expired_leases: leases.expired,
            resident_bytes: resident.bytes,
            pinned_bytes: resident.pinned_bytes,
            leased_bytes: resident.leased_bytes,
            purged_bytes: resident.purged_bytes,
        });
        Ok(())
    })
}

/// ---- Kinds of `kvloft_event`
///
/// For `kvloft_index_insert`.
pub const KVLOFT_EVENT_STORED: u32 = 1;
/// For `kvloft_index_remove`.
pub const KVLOFT_EVENT_REMOVED: u32 = 2;
/// For `kvloft_index_clear`. A cache's first event is this one.
pub const KVLOFT_EVENT_CLEARED: u32 = 3;

/// A change to the resident blocks, in the form that the index takes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_event {
    pub struct_size: u32,
    /// A `KVLOFT_EVENT_*`.
    pub kind: u32,
    /// NULL where stored blocks start a prompt.
    pub parent: *const u64,
    pub ids: *const u64,
    pub n_ids: usize,
    /// The routing hashes of stored blocks.
    pub blocks: *const kvloft_prompt,
}

/// Takes an event, which lasts for the call. It runs on the calling thread and must not throw.
pub type kvloft_event_fn = Option<unsafe extern "C" fn(user: *mut c_void, event: *const kvloft_event)>;

/// Takes the events since the last call. `on_event` gets each in order. `on_batch` gets them all as one batch
/// in vLLM's msgpack from the data-parallel `rank`, which holds tokens and salts. One of the two may be
/// NULL, and neither is called if nothing has happened.
///
/// Threads: any, but one at a time if the order is to be kept. The callbacks may use the cache. Keeps no
/// pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_cache_take_events(
    cache: *const kvloft_cache,
    rank: u32,
    on_event: kvloft_event_fn,
    on_batch: kvloft_bytes_fn,
    user: *mut c_void,
) -> kvloft_status {
    // SAFETY: the header's pointer rules; all that the callbacks get outlives their calls.
    boundary(|| unsafe {
        ensure!(on_event.is_some() || on_batch.is_some(), Invalid, "on_event and on_batch are both NULL");
        let changes = handle::shared(cache)?.take_events()?;
        if let Some(on_event) = on_event {
            changes.iter().try_for_each(|change| describe(change, |event| on_event(user, event)))?;
        }
        if let Some(on_batch) = on_batch.filter(|_| !changes.is_empty()) {
            let batch = encode(&changes, rank);
            on_batch(user, batch.as_ptr(), batch.len());
        }
        Ok(())
    })
}

fn describe(change: &Change, take: impl FnOnce(&kvloft_event)) -> Result<()> {
    let (kind, parent, ids, hashes) = match change {
        Change::Stored(added) => (KVLOFT_EVENT_STORED, added.parent.as_ref(), &*added.ids, added.hashes()?),
        Change::Removed(ids) => (KVLOFT_EVENT_REMOVED, None, &**ids, Vec::new()),
        Change::Cleared => (KVLOFT_EVENT_CLEARED, None, &[][..], Vec::new()),
    };
    let blocks = kvloft_prompt {
        struct_size: size_of::<kvloft_prompt>() as u32,
        hashes: hashes.as_ptr(),
        n_hashes: hashes.len(),
        // SAFETY: zeros are an empty prompt.
        ..unsafe { std::mem::zeroed() }
    };
    take(&kvloft_event {
        struct_size: size_of::<kvloft_event>() as u32,
        kind,
        parent: parent.map_or(ptr::null(), ptr::from_ref),
        ids: ids.as_ptr(),
        n_ids: ids.len(),
        blocks: &raw const blocks,
    });
    Ok(())
}
