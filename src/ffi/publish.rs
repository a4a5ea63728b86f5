//! Publishing bytes to the store, and pages to the resident cache.

use std::{ffi::c_void, ptr};

use super::{
    args::{Growable, Listing, Reply, clear_handle, request},
    cache::kvloft_cache,
    digest::kvloft_digest,
    handle,
    item::{HeldRegions, kvloft_segment, priority},
    object::kvloft_reservation,
    op::{Launch, kvloft_op, timeout},
    sequence::kvloft_sequence,
    status::{boundary, kvloft_status},
    view::page_numbers,
};
use crate::{
    Result,
    cache::{Address, Cache, Contents, Marks, Placed, Publish, Published, Subject, put},
    error::ensure,
    op::Lane,
};

pub(super) fn marks(classes: u64, given_priority: i32) -> Result<Marks> {
    Ok(Marks { classes: classes.max(1), priority: priority(given_priority)? })
}

/// What to publish in one space: a block, checkpoint or encoder output as bytes for the store, or a run of
/// blocks as resident pages.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_publish_request {
    pub struct_size: u32,
    pub timeout_ms: u32,
    /// The sequence and the block give the key, the provenance and the taint. A checkpoint lies at the end
    /// of its block.
    pub sequence: *const kvloft_sequence,
    pub block: usize,
    pub space: u32,
    pub shard: u32,
    /// Must be 0.
    pub flags: u32,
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
    /// In place of a block, for an encoder space: the digest of the medium whose output the bytes are.
    pub media: *const kvloft_digest,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_publish_request {}

/// ---- What became of a publish: `kvloft_publish_result.outcome`
pub const KVLOFT_PUBLISH_STORED: u32 = 1;
/// The block was there already, and the first writer's bytes stay.
pub const KVLOFT_PUBLISH_DUPLICATE: u32 = 2;
/// There is no room for it, or the disk has taken its bytes for the day. Pages are also refused when the
/// block before them is not resident or was purged, when the quota of variants has no place for them, and in
/// any further space when the sequence does not hold their blocks in the first paged one.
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
    /// Of pages, the last ones were refused and stay the engine's. In a paged space the duplicates come
    /// first. The outcome is refused if any was, and else stored if any was.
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
    let is_plain = given.shard == 0 && given.media.is_null();
    ensure!(is_plain, Unsupported, "resident pages stand for every shard, and hold no encoder outputs");
    let (count, marks) = (given.n_pages, marks(given.classes, given.priority)?);
    // SAFETY: by this function's contract. The pages are copied first, since a result may lie over them.
    unsafe {
        let mut pages = page_numbers(given.pages, count, "pages")?.to_vec();
        let out_freed = Listing::new(given.out_freed, count, "out_freed")?;
        ensure!(given.out_pages != given.out_freed || count == 0, Invalid, "out_pages is out_freed");
        let out_pages =
            Listing::new(given.out_pages, if given.out_pages.is_null() { 0 } else { count }, "out_pages")?;
        let sequence = handle::shared(given.sequence)?;
        let placed = cache.publish_pages(
            sequence,
            (given.space, given.block),
            &mut pages,
            marks,
            timeout(given.timeout_ms),
        )?;
        out_pages.fill(pages.iter().copied());
        Ok(publish_result(&placed, count, out_freed))
    }
}

/// Stores one block, checkpoint or encoder output, unless it is there. Publish a chain's head first.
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
        ensure!(given.flags == 0, Unsupported, "the request sets a flag that this version lacks");
        if given.n_pages != 0 || !given.out_freed.is_null() {
            ensure!(out_op.is_null(), Invalid, "pages are published in the call, so out_op must be NULL");
            return publish_pages(cache, &given).map(|result| reply.write(result));
        }
        let (store, sequence) = (cache.store()?, handle::shared(given.sequence)?);
        let mut regions = HeldRegions::default();
        let bytes =
            regions.lend(store, (given.data.cast_mut(), given.size), (given.segments, given.n_segments))?;
        ensure!(bytes.is_empty() || given.reserve_size == 0, Invalid, "both bytes and reserve_size are set");
        let contents =
            if bytes.is_empty() { Contents::Reserve(given.reserve_size) } else { Contents::Bytes(bytes) };
        let publish = Publish {
            subject: given
                .media
                .as_ref()
                .map_or(Subject::Block(given.block), |media| Subject::Media(media.bytes)),
            address: Address { space: given.space, shard: given.shard },
            priority: priority(given.priority)?,
            contents,
        };
        let label = cache.prepare_publish(sequence, &publish)?;
        let launch = Launch {
            runner: store,
            lane: Lane::Write,
            timeout_ms: given.timeout_ms,
            bytes_total: publish.contents.size(),
            out_op,
        };
        launch.run(store, move |store, control| {
            let (outcome, reservation) = match put(store, &label, publish.contents, control)? {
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
