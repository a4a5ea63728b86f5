//! The store handle.

use std::{
    ffi::{c_char, c_int, c_void},
    time::Duration,
};

use super::{
    args::{Growable, Reply, array, new_handle, options, output, request, text},
    handle::{self, Handle},
    item::{Items, kvloft_item},
    op::{Launch, kvloft_op, timeout},
    status::{boundary, kvloft_status},
};
use crate::{
    Result,
    error::ensure,
    key::{IdentityDigest, Selector, Tenant},
    op::{Lane, Limits},
    store::{Batch, Medium, Store, StoreOptions},
};

/// A connection to a store: named bytes outside the engine.
pub struct kvloft_store;

impl Handle for kvloft_store {
    type Value = Store;
    const NAME: &'static str = "store";
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_store_options {
    pub struct_size: u32,
    /// For calls that pass a timeout of 0. The default is 5 s.
    pub timeout_ms: u32,
    /// For each tier. By default a server gets 5 s, and a directory 5 minutes, since making one in memory
    /// touches all of it.
    pub connect_timeout_ms: u32,
    /// How many threads share a large copy, the caller's included. The default is the cores, at most 4.
    pub copy_threads: u32,
    /// How many submitted reads may be in flight, and as many writes. The default is 4,096.
    pub max_ops: u64,
    /// And with how many bytes. The default is 64 GiB. A larger operation is let in when it is alone.
    pub max_bytes: u64,
}

// SAFETY: integers only, with no padding.
unsafe impl Growable for kvloft_store_options {}

fn or_default<T: Default + PartialEq>(given: T, default: T) -> T {
    if given == T::default() { default } else { given }
}

/// Opens the store at `url`: tiers joined by ";", fastest first, each a directory, mooncake://HOST:PORT or
/// redis://HOST:PORT with options, such as "/dev/shm/kv?size=8GiB". "" is the user's cache directory.
/// A server that is down is an error only if every tier is. `options` may be NULL.
///
/// Threads: any. Keeps no pointer. End `*out_store` with `kvloft_store_close`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_store_connect(
    url: *const c_char,
    options: *const kvloft_store_options,
    out_store: *mut *mut kvloft_store,
) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let (out_store, url, given) = unsafe {
            (new_handle(out_store, "out_store")?, text(url, "url")?, self::options(options, "options")?)
        };
        let defaults = StoreOptions::default();
        let options = StoreOptions {
            timeout: timeout(given.timeout_ms).unwrap_or(defaults.timeout),
            connect_timeout: timeout(given.connect_timeout_ms),
            copy_threads: or_default(given.copy_threads as usize, defaults.copy_threads),
            limits: Limits {
                operations: or_default(given.max_ops as usize, defaults.limits.operations),
                bytes: or_default(given.max_bytes, defaults.limits.bytes),
            },
            ..defaults
        };
        *out_store = handle::create(Store::connect(url, options)?);
        Ok(())
    })
}

/// Waits for operations to retire and for writes behind, and frees the handle. At the timeout,
/// `KVLOFT_ERROR_BUSY` says that some operation still uses its memory, and `KVLOFT_ERROR_TIMEOUT` that none
/// does but writes were left. Caches, borrows, reservations and operations stay valid, and keep the store
/// open.
///
/// Threads: any, as the handle's only user. Takes `store`, whatever the status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_store_close(store: *mut kvloft_store, timeout_ms: u32) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let store = unsafe { handle::take(store) }?;
        store.map_or(Ok(()), |store| {
            let control = store.control(timeout(timeout_ms));
            store.close(&control)
        })
    })
}

/// Waits for the writes that were submitted, or went behind to slower tiers, before this call. Those that
/// were dropped are counted in each tier's stats.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_store_flush(store: *const kvloft_store, timeout_ms: u32) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let store = unsafe { handle::shared(store) }?;
        store.flush(&store.control(timeout(timeout_ms)))
    })
}

/// An eventfd for the engine's event loop. It becomes readable whenever one of the store's operations is
/// done or retires: read 8 bytes from it, then poll the operations. Ask for it before submitting.
///
/// Threads: any. The descriptor is the store's, and is closed with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_store_event_fd(
    store: *const kvloft_store,
    out_fd: *mut c_int,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        output(out_fd, "out_fd")?.write(handle::shared(store)?.event_descriptor()?);
        Ok(())
    })
}

/// Safety: the header's pointer rules.
unsafe fn run_batch(
    batch: Batch,
    store: *const kvloft_store,
    (items, n_items, stride): (*mut kvloft_item, usize, usize),
    timeout_ms: u32,
    out_op: *mut *mut kvloft_op,
) -> kvloft_status {
    // SAFETY: the caller lends the items until the work has retired, and the work ends the loan.
    boundary(|| unsafe {
        super::args::clear_handle(out_op);
        let store = handle::shared(store)?;
        let mut loan = Items::borrow(store, batch.into(), items, n_items, stride)?;
        batch.check(&loan.items)?;
        let lane = if batch == Batch::Put { Lane::Write } else { Lane::Read };
        Launch { runner: store, lane, timeout_ms, bytes_total: loan.bytes(), out_op }.run(
            store,
            move |store, control| {
                control.allow_late_retirement();
                let result = store.run(batch, &mut loan.items, control);
                loan.give_back();
                result
            },
        )
    })
}

/// Says which names are there, with their sizes and metadata. It reads no payload, and is no promise
/// that a later get will hit.
///
/// Threads: any. Borrows the items until it returns, or until `*out_op` has retired.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_store_batch_exists(
    store: *const kvloft_store,
    items: *mut kvloft_item,
    n_items: usize,
    stride: usize,
    timeout_ms: u32,
    out_op: *mut *mut kvloft_op,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    unsafe { run_batch(Batch::Exists, store, (items, n_items, stride), timeout_ms, out_op) }
}

/// Reads and verifies objects, each into memory of exactly its size. A miss leaves the memory untouched
/// or zeroed. The status is an error only if some item's outcome is `KVLOFT_ITEM_FAILED`, as for a name that
/// only a tier which is down could have.
///
/// Threads: any. Borrows the items and their memory until it returns, or until `*out_op` has retired.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_store_batch_get(
    store: *const kvloft_store,
    items: *mut kvloft_item,
    n_items: usize,
    stride: usize,
    timeout_ms: u32,
    out_op: *mut *mut kvloft_op,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    unsafe { run_batch(Batch::Get, store, (items, n_items, stride), timeout_ms, out_op) }
}

/// Stores objects in order, evicting to make room. A put never replaces: the first writer of a name wins.
/// A stack does not ask its servers first, so give a name the same bytes every time.
/// The status is an error only if some item's outcome is `KVLOFT_ITEM_FAILED`.
///
/// Threads: any. Borrows the items and their memory until it returns, or until `*out_op` has retired.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_store_batch_put(
    store: *const kvloft_store,
    items: *mut kvloft_item,
    n_items: usize,
    stride: usize,
    timeout_ms: u32,
    out_op: *mut *mut kvloft_op,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    unsafe { run_batch(Batch::Put, store, (items, n_items, stride), timeout_ms, out_op) }
}

/// What to purge: the objects that meet every condition that is set. At least one must be.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_purge_request {
    pub struct_size: u32,
    pub timeout_ms: u32,
    /// Names that begin with this text. "" is every name.
    pub prefix: *const c_char,
    /// A tenant's state, under every identity. Not NULL with a size of 0 is the state that has no salt.
    pub salt: *const c_void,
    pub salt_size: usize,
    /// The 16 bytes from `kvloft_cache_identity`: that identity's state, of every tenant.
    pub identity: *const u8,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_purge_request {}

/// Removes objects for good, slowest tier first, and gives the most that one tier held; `out_count` may be
/// NULL. It fails, naming the tier, if one cannot be reached. What is borrowed stays readable for its
/// borrower. The bytes are not overwritten until their room is used again. It also takes the resident
/// blocks of the caches that were opened on this handle, as `kvloft_cache_purge` does.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_store_purge(
    store: *const kvloft_store,
    request: *const kvloft_purge_request,
    out_count: *mut u64,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let store = handle::shared(store)?;
        purge(request, out_count, |selector, timeout| store.purge(selector, &store.control(timeout)))
    })
}

/// Safety: the header's pointer rules.
pub(super) unsafe fn purge(
    request: *const kvloft_purge_request,
    out_count: *mut u64,
    run: impl FnOnce(&Selector<'_>, Option<Duration>) -> Result<u64>,
) -> Result<()> {
    // SAFETY: by this function's contract.
    unsafe {
        let request = self::request(request, "request")?;
        let out_count = (!out_count.is_null()).then(|| output(out_count, "out_count")).transpose()?;
        let salt = array(request.salt.cast::<u8>(), request.salt_size, "salt")?;
        let prefix = super::args::optional_text(request.prefix);
        let selector = Selector {
            prefix: prefix.unwrap_or_default(),
            tenant: (!request.salt.is_null()).then(|| Tenant::of(salt)).transpose()?,
            identity: request.identity.cast::<[u8; 16]>().as_ref().copied().map(IdentityDigest),
        };
        let is_narrowed = prefix.is_some() || selector.tenant.is_some() || selector.identity.is_some();
        ensure!(
            is_narrowed,
            Invalid,
            "the request sets no prefix, salt or identity; a prefix of \"\" purges all"
        );
        let count = run(&selector, timeout(request.timeout_ms))?;
        out_count.map(|out_count| out_count.write(count));
        Ok(())
    }
}

/// ---- What a tier is: `kvloft_stats.medium`
///
/// A directory on tmpfs.
pub const KVLOFT_TIER_MEMORY: u32 = 1;
/// Any other directory.
pub const KVLOFT_TIER_DISK: u32 = 2;
pub const KVLOFT_TIER_MOONCAKE: u32 = 3;
pub const KVLOFT_TIER_VALKEY: u32 = 4;

/// One tier's figures. Those from `budget_bytes` on are 0 for a server.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_stats {
    pub struct_size: u32,
    /// How many tiers the store has.
    pub n_tiers: u32,
    /// A `KVLOFT_TIER_*`.
    pub medium: u32,
    /// 1 while its breaker is open. It closes by itself when the tier is back.
    pub is_down: u32,
    /// This handle's writes behind to the tier: those still to come, and those that it gave up.
    pub queued_writes: u64,
    pub dropped_writes: u64,
    pub budget_bytes: u64,
    pub table_bytes: u64,
    /// Room for objects, and so the size of the largest.
    pub capacity_bytes: u64,
    /// Room that no object, reservation or pin takes.
    pub free_bytes: u64,
    /// The sum of the objects' sizes.
    pub object_bytes: u64,
    pub pinned_bytes: u64,
    pub objects: u64,
    pub max_objects: u64,
    /// Open handles, in every process.
    pub handles: u64,
    /// By every process, in the last day.
    pub written_bytes: u64,
}

// SAFETY: integers only, with no padding.
unsafe impl Growable for kvloft_stats {}

/// Reports on a tier, counted from 0. For a directory it reads the whole table, and no payload.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_store_stats(
    store: *const kvloft_store,
    tier: u32,
    timeout_ms: u32,
    out_stats: *mut kvloft_stats,
) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let (store, reply) = unsafe { (handle::shared(store)?, Reply::new(out_stats, "out_stats")?) };
        let tier = store.stats(tier as usize, &store.control(timeout(timeout_ms)))?;
        let stats = tier.contents.unwrap_or_default();
        reply.write(kvloft_stats {
            struct_size: 0,
            n_tiers: store.tiers() as u32,
            medium: match tier.medium {
                Medium::Memory => KVLOFT_TIER_MEMORY,
                Medium::Disk => KVLOFT_TIER_DISK,
                Medium::Mooncake => KVLOFT_TIER_MOONCAKE,
                Medium::Valkey => KVLOFT_TIER_VALKEY,
            },
            is_down: tier.is_down.into(),
            queued_writes: tier.queued_writes,
            dropped_writes: tier.dropped_writes,
            budget_bytes: stats.budget_bytes,
            table_bytes: stats.table_bytes,
            capacity_bytes: stats.capacity_bytes,
            free_bytes: stats.free_bytes,
            object_bytes: stats.object_bytes,
            pinned_bytes: stats.pinned_bytes,
            objects: stats.objects,
            max_objects: stats.max_objects,
            handles: stats.handles,
            written_bytes: stats.written_bytes,
        });
        Ok(())
    })
}
