//! The cache handle: opening it, publishing and evicting.

use std::{
    ffi::{c_char, c_void},
    ptr,
    sync::Arc,
};

use super::{
    args::{Growable, Listing, Reply, Strided, array, clear_handle, new_handle, output, request, text},
    handle::{self, Handle},
    item::{HeldRegions, kvloft_segment, priority},
    object::kvloft_reservation,
    op::{Launch, kvloft_op, timeout},
    resident::{kvloft_resident_options, resident_options, unless_zero},
    sequence::{kvloft_key, kvloft_sequence},
    status::{boundary, kvloft_status},
    store::kvloft_store,
    view::page_numbers,
};
use crate::{
    Result,
    cache::{
        Address, Cache, CacheOptions, Commit, Contents, Evict, EvictOutcome, Marks, PageList, Placed,
        Publish, Published,
    },
    error::{ensure, error},
    key::{Identity, Key, Space, SpaceKind, Tenant, Variant},
    op::Lane,
};

/// A prefix cache for one identity.
pub struct kvloft_cache;

impl Handle for kvloft_cache {
    type Value = Arc<Cache>;
    const NAME: &'static str = "cache";
}

/// One field of an identity, such as "weights" and their digest.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_field {
    pub name: *const c_char,
    pub value: *const c_void,
    pub value_size: usize,
}

/// An object holds one block's tokens, and is useless without those before it.
pub const KVLOFT_SPACE_BLOCKS: u32 = 0;
/// An object holds the whole state up to a block's end.
pub const KVLOFT_SPACE_CHECKPOINTS: u32 = 1;

/// One kind of state in a model.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_space {
    /// A `KVLOFT_SPACE_*`.
    pub kind: u32,
    /// Raise this when the meaning of the space's bytes changes.
    pub version: u32,
}

// SAFETY: integers only, with no padding.
unsafe impl Growable for kvloft_space {}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_cache_options {
    pub struct_size: u32,
    /// The default is 256.
    pub block_tokens: u32,
    /// It may be NULL for a cache with resident pages.
    pub store: *const kvloft_store,
    /// The default is one space of blocks.
    pub spaces: *const kvloft_space,
    pub n_spaces: usize,
    /// `sizeof(kvloft_space)`.
    pub space_stride: u32,
    /// How many parts a tensor-parallel engine stores each block in. The default is 1.
    pub shards: u32,
    /// NULL for a cache that has only its store.
    pub resident: *const kvloft_resident_options,
    /// How long an unused lease lasts. The default is 30 seconds.
    pub lease_ttl_ms: u32,
    /// Must be 0.
    pub flags: u32,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_cache_options {}

impl kvloft_space {
    fn checked(self) -> Result<Space> {
        let kind = match self.kind {
            KVLOFT_SPACE_BLOCKS => SpaceKind::Paged,
            KVLOFT_SPACE_CHECKPOINTS => SpaceKind::Recurrent,
            other => return Err(error!(Invalid, "a space's kind is {other}, which is no KVLOFT_SPACE_*")),
        };
        Ok(Space { kind, version: self.version, ..Space::default() })
    }
}

/// Opens a cache. The identity, in any order, must name all that decides the state's bytes: a digest of the
/// weights, the engine's build, KV types, RoPE, pipeline stage. It is the only guard against a wrong model.
///
/// Threads: any. Keeps the store and the pool alive, and no pointer. End `*out_cache` with
/// `kvloft_cache_close`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_cache_open(
    identity: *const kvloft_field,
    n_fields: usize,
    options: *const kvloft_cache_options,
    out_cache: *mut *mut kvloft_cache,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let (out, given) = (new_handle(out_cache, "out_cache")?, request(options, "options")?);
        let mut fields = Identity::default();
        for field in array(identity, n_fields, "identity")? {
            let value = array(field.value.cast(), field.value_size, "an identity field's value")?;
            fields.add(text(field.name, "an identity field's name")?, value)?;
        }
        let mut options = CacheOptions::default();
        if given.block_tokens != 0 {
            options.block_tokens = given.block_tokens;
        }
        options.shards = given.shards.max(1);
        if given.n_spaces != 0 {
            CacheOptions::check_space_count(given.n_spaces)?;
            let spaces = Strided::new(given.spaces, given.n_spaces, given.space_stride as usize, "spaces")?;
            options.spaces = spaces.values().map(|space| space?.checked()).collect::<Result<_>>()?;
        }
        ensure!(given.flags == 0, Unsupported, "options sets a flag that this version lacks");
        options.lease_ttl = timeout(given.lease_ttl_ms).unwrap_or(options.lease_ttl);
        options.resident =
            (!given.resident.is_null()).then(|| resident_options(given.resident)).transpose()?;
        let store = (!given.store.is_null()).then(|| handle::shared(given.store)).transpose()?;
        *out = handle::create(Arc::new(Cache::open(store.cloned(), &fields, options)?));
        Ok(())
    })
}

/// Frees the handle, and releases the cache's leases once its operations have retired.
///
/// Threads: any, as the handle's only user. Takes `cache`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_cache_close(cache: *mut kvloft_cache) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe { handle::take(cache) }.map(drop))
}

/// Writes the identity's digest, 16 bytes, as object names spell it and `kvloft_store_purge` takes it.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_cache_identity(
    cache: *const kvloft_cache,
    out_identity: *mut u8,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        output(out_identity.cast::<[u8; 16]>(), "out_identity")?.write(handle::shared(cache)?.identity().0);
        Ok(())
    })
}

pub const KVLOFT_VARIANT_CLEAN: u32 = 0;
/// State that has passed through a lossy encoding. A match never gives it.
pub const KVLOFT_VARIANT_TAINTED: u32 = 1;

pub(super) fn address(space: u32, shard: u32, variant: u32) -> Result<Address> {
    let variant = match variant {
        KVLOFT_VARIANT_CLEAN => Variant::Clean,
        KVLOFT_VARIANT_TAINTED => Variant::Tainted,
        other => return Err(error!(Invalid, "variant is {other}, which is no KVLOFT_VARIANT_*")),
    };
    Ok(Address { space, shard, variant })
}

pub(super) fn marks(classes: u64, given_priority: i32) -> Result<Marks> {
    Ok(Marks { classes: classes.max(1), priority: priority(given_priority)? })
}

/// What to publish: one block or checkpoint as bytes for the store, or a run of blocks as resident pages.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_publish_request {
    pub struct_size: u32,
    pub timeout_ms: u32,
    /// The sequence and the block give the key. A checkpoint lies at the end of its block.
    pub sequence: *const kvloft_sequence,
    pub block: usize,
    pub space: u32,
    pub shard: u32,
    /// A `KVLOFT_VARIANT_*`.
    pub variant: u32,
    /// -128 to 127. Lower priorities are evicted first.
    pub priority: i32,
    pub data: *const c_void,
    pub size: u64,
    /// In place of `data` and `size`.
    pub segments: *const kvloft_segment,
    pub n_segments: usize,
    /// In place of any bytes: asks for a reservation of this size.
    pub reserve_size: u64,
    /// In place of any bytes: `pages[i]` holds block `block + i`, and every write to it has finished.
    pub pages: *const u32,
    pub n_pages: usize,
    /// The engine's own mask for the pages, by which an eviction can choose. The default is 1. A duplicate
    /// gains these classes, and at least this priority.
    pub classes: u64,
    /// Room for `n_pages`, and may be `pages`: gets the page to use for each block from now on, which for a
    /// duplicate is the resident one. It may be NULL.
    pub out_pages: *mut u32,
    /// Room for `n_pages`: gets the pages that the engine must free. Its own copies of the duplicates come
    /// first, and then the pages that were displaced.
    pub out_freed: *mut u32,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_publish_request {}

pub const KVLOFT_PUBLISH_STORED: u32 = 1;
/// The block was there already, and the first writer's bytes stay.
pub const KVLOFT_PUBLISH_DUPLICATE: u32 = 2;
/// There is no room for it, or the disk has taken its bytes for the day. Pages are also refused when the
/// block before them is not resident, or was purged.
pub const KVLOFT_PUBLISH_REFUSED: u32 = 3;
/// Write the bytes into the reservation, and commit it.
pub const KVLOFT_PUBLISH_RESERVED: u32 = 4;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_publish_result {
    pub struct_size: u32,
    /// A `KVLOFT_PUBLISH_*`, or 0 if the call failed.
    pub outcome: u32,
    /// The caller's to end, when the outcome is reserved.
    pub reservation: *mut kvloft_reservation,
    /// Of pages, the leading ones were duplicates, the next were stored, and the rest were refused and stay
    /// the engine's. The outcome is the last page's.
    pub n_duplicate: usize,
    pub n_stored: usize,
    pub n_refused: usize,
    /// How many pages `out_freed` has, and how many of them were displaced.
    pub n_freed: usize,
    pub n_displaced: usize,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_publish_result {}

pub(super) fn publish_result(
    placed: &Placed,
    n_pages: usize,
    out_freed: Listing<'_, u32>,
) -> kvloft_publish_result {
    let n_refused = n_pages - placed.duplicates - placed.stored;
    kvloft_publish_result {
        struct_size: 0,
        outcome: match (placed.stored, n_refused) {
            (_, 1..) => KVLOFT_PUBLISH_REFUSED,
            (1.., 0) => KVLOFT_PUBLISH_STORED,
            (0, 0) => KVLOFT_PUBLISH_DUPLICATE,
        },
        reservation: ptr::null_mut(),
        n_duplicate: placed.duplicates,
        n_stored: placed.stored,
        n_refused,
        n_freed: out_freed.fill(placed.freed.iter().copied()),
        n_displaced: placed.displaced,
    }
}

/// Safety: the header's pointer rules.
unsafe fn publish_pages(cache: &Cache, given: &kvloft_publish_request) -> Result<kvloft_publish_result> {
    let has_bytes = given.size | given.reserve_size != 0 || given.n_segments != 0;
    ensure!(!has_bytes, Invalid, "both pages and bytes are set");
    let is_plain = given.space | given.shard | given.variant == 0;
    ensure!(is_plain, Unsupported, "resident pages are clean, of space 0, and stand for every shard");
    let (count, marks) = (given.n_pages, marks(given.classes, given.priority)?);
    // SAFETY: by this function's contract. The pages are copied first, since a result may lie over them.
    unsafe {
        let mut pages = PageList::from_slice(page_numbers(given.pages, count, "pages")?);
        let out_freed = Listing::new(given.out_freed, count, "out_freed")?;
        ensure!(given.out_pages != given.out_freed || count == 0, Invalid, "out_pages is out_freed");
        let out_pages =
            Listing::new(given.out_pages, if given.out_pages.is_null() { 0 } else { count }, "out_pages")?;
        let sequence = handle::shared(given.sequence)?;
        let placed =
            cache.publish_pages(sequence, given.block, &mut pages, marks, timeout(given.timeout_ms))?;
        out_pages.fill(pages.iter().copied());
        Ok(publish_result(&placed, count, out_freed))
    }
}

/// Stores one block or checkpoint, unless it is there. Publish a chain's head first.
///
/// With `pages`, it makes blocks resident, and displaces others of no higher priority if the cache is at its
/// budget. The cache owns the pages that it stores, and the sequence holds every block that was not refused.
/// That is done in the call, so `out_op` must be NULL.
///
/// Threads: any. Borrows the bytes and `out_result` until it returns, or until `*out_op` has retired.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_cache_publish(
    cache: *const kvloft_cache,
    request: *const kvloft_publish_request,
    out_result: *mut kvloft_publish_result,
    out_op: *mut *mut kvloft_op,
) -> kvloft_status {
    // SAFETY: the header's pointer rules; the loans end with the work.
    boundary(|| unsafe {
        clear_handle(out_op);
        let reply = Reply::new(out_result, "out_result")?;
        let (cache, given) = (handle::shared(cache)?, self::request(request, "request")?);
        if given.n_pages != 0 || !given.out_freed.is_null() {
            ensure!(out_op.is_null(), Invalid, "pages are published in the call, so out_op must be NULL");
            return publish_pages(cache, &given).map(|result| reply.write(result));
        }
        let (store, sequence) = (cache.store()?, handle::shared(given.sequence)?.keys_only());
        let mut regions = HeldRegions::default();
        let bytes =
            regions.lend(store, (given.data.cast_mut(), given.size), (given.segments, given.n_segments))?;
        ensure!(bytes.is_empty() || given.reserve_size == 0, Invalid, "both bytes and reserve_size are set");
        let contents =
            if bytes.is_empty() { Contents::Reserve(given.reserve_size) } else { Contents::Bytes(bytes) };
        let publish = Publish {
            block: given.block,
            address: address(given.space, given.shard, given.variant)?,
            priority: priority(given.priority)?,
            contents,
        };
        cache.check_publish(&sequence, &publish)?;
        let launch = Launch {
            runner: store,
            lane: Lane::Write,
            timeout_ms: given.timeout_ms,
            bytes_total: publish.contents.size(),
            out_op,
        };
        launch.run(cache, move |cache, control| {
            let (outcome, reservation) = match cache.publish(&sequence, publish, control)? {
                Published::Stored => (KVLOFT_PUBLISH_STORED, ptr::null_mut()),
                Published::Duplicate => (KVLOFT_PUBLISH_DUPLICATE, ptr::null_mut()),
                Published::NoRoom => (KVLOFT_PUBLISH_REFUSED, ptr::null_mut()),
                Published::Reserved(room) => (KVLOFT_PUBLISH_RESERVED, handle::create(*room)),
            };
            drop(regions);
            reply.write(kvloft_publish_result { outcome, reservation, ..std::mem::zeroed() });
            Ok(())
        })
    })
}

/// Only say what would be freed, and change nothing.
pub const KVLOFT_EVICT_DRY_RUN: u32 = 1;
/// Change nothing unless the target can be met.
pub const KVLOFT_EVICT_ALL_OR_NOTHING: u32 = 2;

/// What to evict: a key, or else resident pages up to a target.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_evict_request {
    pub struct_size: u32,
    pub timeout_ms: u32,
    /// From `kvloft_sequence_key`, or NULL.
    pub key: *const kvloft_key,
    pub space: u32,
    pub shard: u32,
    /// A `KVLOFT_VARIANT_*`.
    pub variant: u32,
    /// `KVLOFT_EVICT_DRY_RUN` or `KVLOFT_EVICT_ALL_OR_NOTHING`. They concern resident pages, and a dry run
    /// does not ask the store.
    pub flags: u32,
    /// How much to free. It is rounded up to whole blocks.
    pub target_bytes: u64,
    /// Unless 0, no more than this is freed.
    pub max_bytes: u64,
    /// Unless 0, only blocks that have one of these classes are taken.
    pub classes: u64,
    /// This much of those classes stays resident.
    pub protected_bytes: u64,
    /// Gets the pages that are the engine's again. No more are freed than it has room for. A dry run may
    /// leave it NULL.
    pub out_pages: *mut u32,
    pub capacity: usize,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_evict_request {}

pub const KVLOFT_EVICT_DONE: u32 = 1;
pub const KVLOFT_EVICT_MISSING: u32 = 2;
/// A lease, sequence, transfer, borrow or reservation holds the key's block. It stays in that tier and
/// the slower ones.
pub const KVLOFT_EVICT_PINNED: u32 = 3;
/// The target cannot be met within the limits.
pub const KVLOFT_EVICT_SHORT: u32 = 4;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_evict_result {
    pub struct_size: u32,
    /// A `KVLOFT_EVICT_DONE`, `_MISSING`, `_PINNED` or `_SHORT`, or 0 if the call failed.
    pub outcome: u32,
    /// What was freed, or what could be if a flag held the eviction back.
    pub objects: u64,
    pub bytes: u64,
    /// How many pages `out_pages` has.
    pub n_pages: usize,
}

// SAFETY: integers only, with no padding.
unsafe impl Growable for kvloft_evict_result {}

/// Frees resident pages: purged ones first, whatever the target, and then by the policy, tails before heads.
/// It takes nothing that is pinned or being copied. With write-back, it saves them before it returns.
///
/// With a key, it removes that block: from the resident pages with all the blocks behind it, and then from
/// the store with its other shards. The counts are the resident pages' if it was resident.
///
/// Threads: any. Keeps no pointer. The pages in `out_pages` are the engine's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_cache_evict(
    cache: *const kvloft_cache,
    request: *const kvloft_evict_request,
    out_result: *mut kvloft_evict_result,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let reply = Reply::new(out_result, "out_result")?;
        let (cache, given) = (handle::shared(cache)?, self::request(request, "request")?);
        let commit = match given.flags {
            0 => Commit::Always,
            KVLOFT_EVICT_ALL_OR_NOTHING => Commit::IfMet,
            flags if flags & !KVLOFT_EVICT_ALL_OR_NOTHING == KVLOFT_EVICT_DRY_RUN => Commit::Never,
            _ => return Err(error!(Unsupported, "the request sets a flag that this version lacks")),
        };
        let is_unlisted = commit == Commit::Never && given.out_pages.is_null();
        let out_pages =
            Listing::new(given.out_pages, if is_unlisted { 0 } else { given.capacity }, "out_pages")?;
        let evict = Evict {
            target_bytes: given.target_bytes,
            max_bytes: unless_zero(given.max_bytes).unwrap_or(u64::MAX),
            max_pages: if is_unlisted { usize::MAX } else { given.capacity },
            classes: unless_zero(given.classes).unwrap_or(u64::MAX),
            protected_bytes: given.protected_bytes,
            commit,
        };
        let (address, timeout) =
            (address(given.space, given.shard, given.variant)?, timeout(given.timeout_ms));
        let evicted = match given.key.as_ref() {
            Some(key) => {
                cache.evict((Tenant(key.tenant), Key(key.block)), address, &evict, &cache.control(timeout))?
            }
            None => cache.evict_pages(&evict, timeout).map_err(|error| error.within("with no key"))?,
        };
        reply.write(kvloft_evict_result {
            struct_size: 0,
            outcome: match evicted.outcome {
                EvictOutcome::Done => KVLOFT_EVICT_DONE,
                EvictOutcome::Short => KVLOFT_EVICT_SHORT,
                EvictOutcome::Missing => KVLOFT_EVICT_MISSING,
                EvictOutcome::Pinned => KVLOFT_EVICT_PINNED,
            },
            objects: evicted.blocks as u64,
            bytes: evicted.bytes,
            n_pages: out_pages.fill(evicted.pages.iter().copied()),
        });
        Ok(())
    })
}
