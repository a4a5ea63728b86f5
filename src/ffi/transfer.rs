//! Saves, loads and copies of pages, and a load's signals.

use std::{ffi::c_void, sync::Arc, time::Duration};

use super::{
    args::{Growable, Reply, clear_handle, output, request},
    cache::kvloft_cache,
    handle::{self, Handle},
    item::priority,
    lease::kvloft_lease,
    op::{Launch, kvloft_op},
    pool::kvloft_pool,
    sequence::kvloft_sequence,
    status::{boundary, kvloft_status},
    view::page_numbers,
};
use crate::{
    cache::{Address, Save, Saved},
    error::ensure,
    memory::{EngineEvent, EngineStream, Layers, await_event},
    op::Lane,
};

/// Safety: the event is NULL, or stays live until the work has retired.
pub(super) unsafe fn event(event: *mut c_void) -> Option<EngineEvent> {
    // SAFETY: by this function's contract.
    (!event.is_null()).then(|| unsafe { EngineEvent::new(event) })
}

/// Pages whose blocks `kvloft_cache_save` is to store.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_save_request {
    pub struct_size: u32,
    pub timeout_ms: u32,
    pub pool: *const kvloft_pool,
    /// `pages[i]` holds block `first_block + i` of the sequence.
    pub pages: *const u32,
    pub n_pages: usize,
    pub sequence: *const kvloft_sequence,
    pub first_block: usize,
    pub space: u32,
    /// The tensor-parallel rank. MLA ranks hold the same bytes, so they open the cache with one shard.
    pub shard: u32,
    /// Must be 0.
    pub flags: u32,
    /// -128 to 127. Lower priorities are evicted first.
    pub priority: i32,
    /// A `CUevent` or `cudaEvent_t` that was recorded after the last write to the pages, or NULL if that
    /// write has finished. Do not record it again or destroy it until the work has retired.
    pub after_event: *mut c_void,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_save_request {}

/// How much of a save or a load succeeded. It is filled in whatever the status.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_transfer_result {
    pub struct_size: u32,
    /// The leading pages whose blocks are in the store, or have been loaded and verified.
    pub n_good: u32,
    /// How many of those were copied. A save skips the blocks that are there already.
    pub n_copied: u32,
}

// SAFETY: integers only, with no padding.
unsafe impl Growable for kvloft_transfer_result {}

/// Stores the pages' blocks that are missing, heads first, and stops with no error when there is no room.
/// A page that is held for writing is `KVLOFT_ERROR_BUSY`.
///
/// Threads: any. Holds the pages for reading, and borrows `out_result` and the event, until it returns or
/// until `*out_op` has retired. Keeps no other pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_cache_save(
    cache: *const kvloft_cache,
    request: *const kvloft_save_request,
    out_result: *mut kvloft_transfer_result,
    out_op: *mut *mut kvloft_op,
) -> kvloft_status {
    // SAFETY: the header's pointer rules; the loans end with the work.
    boundary(|| unsafe {
        clear_handle(out_op);
        let reply = Reply::new(out_result, "out_result")?;
        let (cache, given) = (handle::shared(cache)?, self::request(request, "request")?);
        let (pool, sequence) = (&handle::shared(given.pool)?.pool, handle::shared(given.sequence)?);
        ensure!(given.flags == 0, Unsupported, "the request sets a flag that this version lacks");
        let save = Save {
            first_block: given.first_block,
            address: Address { space: given.space, shard: given.shard },
            priority: priority(given.priority)?,
            after: event(given.after_event),
        };
        let numbers = page_numbers(given.pages, given.n_pages, "pages")?;
        let (store, pages) = (cache.store()?, pool.read(numbers)?);
        let sequence = cache.prepare_save(sequence, &save, numbers.len())?;
        let launch = Launch {
            runner: store,
            lane: Lane::Write,
            timeout_ms: given.timeout_ms,
            bytes_total: pages.bytes(),
            out_op,
        };
        launch.run(cache, move |cache, control| {
            let Saved { prefix, written } = cache.save_prepared(&sequence, save, &pages, control);
            let (n_good, n_copied) = (prefix.blocks as u32, written as u32);
            reply.write(kvloft_transfer_result { struct_size: 0, n_good, n_copied });
            prefix.result
        })
    })
}

/// The signals of a load that goes layer by layer, so that compute can overlap it.
///
/// SIGNALS ARE PROVISIONAL. A block is verified only after its last layer, and a load that fails signals
/// every layer. No token may be sampled, and nothing computed from the pages may be saved, until the
/// operation is done and `n_good` has been read. Recompute from the first page past that count.
pub struct kvloft_layers;

impl Handle for kvloft_layers {
    type Value = Arc<Layers>;
    const NAME: &'static str = "layers";
}

/// Pages that `kvloft_cache_load` is to fill from a lease.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_load_request {
    pub struct_size: u32,
    pub timeout_ms: u32,
    pub pool: *const kvloft_pool,
    /// `pages[i]` gets part `first_part + i` of the lease.
    pub pages: *const u32,
    pub n_pages: usize,
    pub lease: kvloft_lease,
    /// Skips the blocks that the engine has already, and the spaces before the pool's.
    pub first_part: usize,
    /// As for a save: an event after the engine's last use of the pages, or NULL if that has finished.
    pub after_event: *mut c_void,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_load_request {}

/// Reads and verifies blocks into pages. Any failure is a shorter prefix: only the first `n_good` pages may
/// be used, and the others hold unspecified bytes. A damaged copy is dropped, and is no error. A page that
/// anything holds is `KVLOFT_ERROR_BUSY`. With `out_layers`, which may be NULL, it goes layer by layer.
///
/// A cache with resident pages lets one request load a missing prefix. Until that request has published it
/// or has ended, another's load is `KVLOFT_ERROR_BUSY`, and after the publish `KVLOFT_ERROR_STALE`: acquire
/// again, and the blocks are resident.
///
/// Threads: any. Holds the pages for writing, and borrows `out_result` and the event, until it returns or
/// until `*out_op` has retired. The lease may be released at once. End `*out_layers` with
/// `kvloft_layers_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_cache_load(
    cache: *const kvloft_cache,
    request: *const kvloft_load_request,
    out_result: *mut kvloft_transfer_result,
    out_layers: *mut *mut kvloft_layers,
    out_op: *mut *mut kvloft_op,
) -> kvloft_status {
    // SAFETY: the header's pointer rules; the loans end with the work.
    boundary(|| unsafe {
        clear_handle(out_op);
        clear_handle(out_layers);
        let reply = Reply::new(out_result, "out_result")?;
        let (cache, given) = (handle::shared(cache)?, self::request(request, "request")?);
        let (pool, lease) = (&handle::shared(given.pool)?.pool, cache.leases().get(given.lease)?);
        let mut pages = pool.write(page_numbers(given.pages, given.n_pages, "pages")?)?;
        let mut load = cache.prepare_load(&lease, given.first_part, &pages)?;
        let (layers, signals) = (!out_layers.is_null()).then(|| Layers::new(pool)).unzip();
        (load.after, load.signals) = (event(given.after_event), signals);
        let (store, bytes_total) = (cache.store()?, pages.bytes());
        Launch { runner: store, lane: Lane::Read, timeout_ms: given.timeout_ms, bytes_total, out_op }.run(
            cache,
            move |cache, control| {
                let prefix = cache.load(load, &mut pages, control);
                let n_good = prefix.blocks as u32;
                reply.write(kvloft_transfer_result { struct_size: 0, n_good, n_copied: n_good });
                prefix.result
            },
        )?;
        if let Some(layers) = layers {
            out_layers.write_unaligned(handle::create(layers));
        }
        Ok(())
    })
}

/// Sets `*out_ready` to 1 once a layer, and those before it, has arrived in every page, or to 0 when
/// `wait_ms` has passed. A wait of 0 polls. The signal is provisional: see `kvloft_layers`.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_layers_wait(
    layers: *const kvloft_layers,
    layer: u32,
    wait_ms: u32,
    out_ready: *mut u32,
) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let (layers, out_ready) =
            unsafe { (handle::shared(layers)?, output(out_ready, "out_ready")?.write(0)) };
        *out_ready = layers.wait(layer, Duration::from_millis(wait_ms.into()))?.into();
        Ok(())
    })
}

/// Makes later work in `stream`, a `CUstream` or `cudaStream_t`, wait on the device for a layer and those
/// before it. That is possible once the layer's copies are enqueued. Until then `*out_ready` is 0 and the
/// stream is untouched, so ask again. With a `wait_ms` of 0 the host never blocks. The signal is
/// provisional: see `kvloft_layers`.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_layers_wait_stream(
    layers: *const kvloft_layers,
    layer: u32,
    stream: *mut c_void,
    wait_ms: u32,
    out_ready: *mut u32,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let (layers, out_ready) = (handle::shared(layers)?, output(out_ready, "out_ready")?.write(0));
        let wait = Duration::from_millis(wait_ms.into());
        *out_ready = layers.hold_back(EngineStream::new(stream), layer, wait)?.into();
        Ok(())
    })
}

/// Frees the signals. The load goes on, and streams that wait for it still do. Call this before the CUDA
/// context ends.
///
/// Threads: any, as the handle's only user. Takes `layers`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_layers_free(layers: *mut kvloft_layers) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe { handle::take(layers) }.map(drop))
}

/// `from_pages[i]` is copied to `to_pages[i]`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_copy_request {
    pub struct_size: u32,
    pub timeout_ms: u32,
    pub from: *const kvloft_pool,
    pub from_pages: *const u32,
    /// It may be `from`. Its pages must be of the same size, and must not lie over the source's.
    pub to: *const kvloft_pool,
    pub to_pages: *const u32,
    pub n_pages: usize,
    /// As for a save, after the engine's last use of all the pages.
    pub after_event: *mut c_void,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_copy_request {}

/// Copies pages between any two layouts and memory types. If it fails, the destination pages hold
/// unspecified bytes.
///
/// Threads: any. Holds the sources for reading and the destinations for writing, and borrows the event,
/// until it returns or until `*out_op` has retired. Keeps no other pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_pool_copy(
    request: *const kvloft_copy_request,
    out_op: *mut *mut kvloft_op,
) -> kvloft_status {
    // SAFETY: the header's pointer rules; the loans end with the work.
    boundary(|| unsafe {
        clear_handle(out_op);
        let given = self::request(request, "request")?;
        ensure!(!given.from.is_null() && !given.to.is_null(), Invalid, "from or to is NULL");
        let (source, target) = (handle::shared(given.from)?, handle::shared(given.to)?);
        let from = source.pool.read(page_numbers(given.from_pages, given.n_pages, "from_pages")?)?;
        let mut to = target.pool.write(page_numbers(given.to_pages, given.n_pages, "to_pages")?)?;
        to.check_copy(&from)?;
        let (store, after) = (&target.store, event(given.after_event));
        let launch = Launch {
            runner: store,
            lane: Lane::Read,
            timeout_ms: given.timeout_ms,
            bytes_total: to.bytes(),
            out_op,
        };
        launch.run(store, move |store, control| {
            await_event(after, control)?;
            to.copy_from(&from, store.copier(), control)
        })
    })
}
