//! The store handle.

use std::ffi::{c_char, c_void};

use super::{
    args::{Growable, Reply, array, new_handle, options, output, request, text},
    handle::{self, Handle},
    item::{Items, kvloft_item},
    op::{Launch, kvloft_op, timeout},
    status::{boundary, kvloft_status},
};
use crate::{
    error::ensure,
    key::{IdentityDigest, Selector, Tenant},
    store::{Batch, Store, StoreOptions},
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
    /// For calls that pass a timeout of 0. The default is 10 s.
    pub timeout_ms: u32,
    /// The default is 5 minutes, because making a store in memory touches all of it.
    pub connect_timeout_ms: u32,
    /// How many threads share a large copy, the caller's included. The default is the cores, at most 4.
    pub copy_threads: u32,
}

// SAFETY: integers only, with no padding.
unsafe impl Growable for kvloft_store_options {}

/// Opens the store at `url`, and makes it if it is not there. A URL is a directory with options, such as
/// "/dev/shm/kv?size=8GiB"; "" is the user's cache directory. `options` may be NULL.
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
            connect_timeout: timeout(given.connect_timeout_ms).unwrap_or(defaults.connect_timeout),
            copy_threads: if given.copy_threads == 0 {
                defaults.copy_threads
            } else {
                given.copy_threads as usize
            },
            ..defaults
        };
        *out_store = handle::create(Store::connect(url, options)?);
        Ok(())
    })
}

/// Waits for the store's operations to retire, and frees the handle. `KVLOFT_ERROR_TIMEOUT` says that some
/// still use their memory. Caches, borrows, reservations and operations stay valid, and keep the store open.
///
/// Threads: any, as the handle's only user. Takes `store`, whatever the status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_store_close(store: *mut kvloft_store, timeout_ms: u32) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let store = unsafe { handle::take(store) }?;
        store.map_or(Ok(()), |store| store.drain(&store.control(timeout(timeout_ms))))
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
        Launch { store, timeout_ms, bytes_total: loan.bytes(), out_op }.run(store, move |store, control| {
            let result = store.run(batch, &mut loan.items, control);
            loan.give_back();
            result
        })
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

/// Reads and verifies objects, each into memory of exactly its size. Unless an item is done, its memory
/// is untouched or zeroed. The status is an error only if some item's outcome is `KVLOFT_ITEM_FAILED`.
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

/// Removes objects for good, and says how many; `out_count` may be NULL. What is borrowed stays readable
/// for its borrower. The bytes are not overwritten until their room is used again.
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
        let (store, request) = (handle::shared(store)?, self::request(request, "request")?);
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
        let count = store.purge(&selector, &store.control(timeout(request.timeout_ms)))?;
        out_count.map(|out_count| out_count.write(count));
        Ok(())
    })
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_stats {
    pub struct_size: u32,
    /// 1 on tmpfs, 0 on a disk.
    pub in_memory: u32,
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
}

// SAFETY: integers only, with no padding.
unsafe impl Growable for kvloft_stats {}

/// Counts what the store holds. It reads the whole table, and no payload.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_store_stats(
    store: *const kvloft_store,
    timeout_ms: u32,
    out_stats: *mut kvloft_stats,
) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let (store, reply) = unsafe { (handle::shared(store)?, Reply::new(out_stats, "out_stats")?) };
        let stats = store.stats(&store.control(timeout(timeout_ms)))?;
        reply.write(kvloft_stats {
            struct_size: 0,
            in_memory: stats.in_memory.into(),
            budget_bytes: stats.budget_bytes,
            table_bytes: stats.table_bytes,
            capacity_bytes: stats.capacity_bytes,
            free_bytes: stats.free_bytes,
            object_bytes: stats.object_bytes,
            pinned_bytes: stats.pinned_bytes,
            objects: stats.objects,
            max_objects: stats.max_objects,
            handles: stats.handles,
        });
        Ok(())
    })
}
