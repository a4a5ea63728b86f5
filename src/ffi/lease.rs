//! Matches, and the leases that pin them.

use std::time::Duration;

use super::{
    args::{Growable, Reply, clear_handle, new_handle, request},
    cache::kvloft_cache,
    digest::kvloft_digest,
    handle,
    object::kvloft_borrow,
    op::{Launch, kvloft_op, timeout},
    resident::unless_zero,
    sequence::kvloft_sequence,
    status::{boundary, kvloft_status},
    view::page_numbers,
};
use crate::{
    Result,
    cache::{Accept, Address, Cache, Lease, Match, Parts, Query, Sequence, Stop},
    error::error,
    op::{Control, Lane},
};

/// A pinned match. It is never 0 and never reused, so a stale one is a harmless `KVLOFT_ERROR_STALE`. One
/// that lies unused for its time to live expires, which unpins its blocks and leaves them cached.
pub type kvloft_lease = u64;

/// ---- Which state a request takes: `kvloft_match_request.accept`
///
/// A deterministic request: only state that has passed through no lossy encoding.
pub const KVLOFT_ACCEPT_CLEAN: u32 = 0;
/// Tainted state too, where no clean state goes as far. An acquire that takes some taints its sequence.
pub const KVLOFT_ACCEPT_BEST_EFFORT: u32 = 1;
/// Only clean state with the provenance that the sequence would get itself, if it prefilled the rest of its
/// tokens in steps of `step_tokens`. The match ends where a step does.
pub const KVLOFT_ACCEPT_EXACT: u32 = 2;

/// What to look for, in `kvloft_cache_match` and `kvloft_cache_acquire`. Only `sequence` is required.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_match_request {
    pub struct_size: u32,
    /// When it passes, the match is as long as what has been found.
    pub timeout_ms: u32,
    pub sequence: *const kvloft_sequence,
    /// The shard that an acquire pins. A block counts only when all its shards are there.
    pub shard: u32,
    /// A `KVLOFT_ACCEPT_*`.
    pub accept: u32,
    /// The caller has the paged spaces of these leading tokens already, so the match goes on from there. It
    /// is for a rank, whose leader has the resident pages.
    pub known_tokens: usize,
    /// Unless 0, the match is no longer than this. A rank passes its leader's length.
    pub max_tokens: usize,
    /// The lease's time to live. The default is the cache's.
    pub ttl_ms: u32,
    /// With `media`, an encoder space.
    pub space: u32,
    /// For `KVLOFT_ACCEPT_EXACT`.
    pub step_tokens: usize,
    /// Unless NULL, it looks for this medium's encoder output in place of tokens. A hit is
    /// `KVLOFT_STOP_COMPLETE`, and its lease has one part.
    pub media: *const kvloft_digest,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_match_request {}

/// ---- Why a match is no longer: `kvloft_match_result.stop`
///
/// The match has every whole block before the last token, or up to `max_tokens`.
pub const KVLOFT_STOP_COMPLETE: u32 = 1;
/// The next block is in no tier.
pub const KVLOFT_STOP_MISSING: u32 = 2;
/// The timeout passed before the search ended.
pub const KVLOFT_STOP_DEADLINE: u32 = 3;
/// A tier of a stack could not be asked. If nothing else could serve, the call fails instead.
pub const KVLOFT_STOP_TIER_DOWN: u32 = 4;
/// The paged spaces go further, but another space has no state there.
pub const KVLOFT_STOP_NO_CHECKPOINT: u32 = 5;
/// What comes next is there, but tainted.
pub const KVLOFT_STOP_TAINTED: u32 = 6;
/// A space has `KVLOFT_SPACE_NOT_CACHEABLE`.
pub const KVLOFT_STOP_NOT_CACHEABLE: u32 = 7;

/// The most tiers in a store's URL.
pub const KVLOFT_MAX_TIERS: usize = 8;

/// The longest prefix that can be resumed, and the lease that pins it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_match_result {
    pub struct_size: u32,
    /// Why it is no longer: a `KVLOFT_STOP_*`.
    pub stop: u32,
    /// Whole blocks, and at least one token short of the sequence, since state holds no logits.
    pub n_tokens: usize,
    /// From an acquire that found something, and otherwise 0.
    pub lease: kvloft_lease,
    /// The lease's parts in the store, by space and then by block: all that is needed and not resident.
    pub n_parts: usize,
    /// The leading tokens whose paged KV is resident or known.
    pub resident_tokens: usize,
    /// How far the paged spaces alone would have gone, which is where to capture next.
    pub paged_tokens: usize,
    /// For each tier, fastest first, how far the match goes with that tier and the faster ones.
    pub tier_tokens: [usize; KVLOFT_MAX_TIERS],
}

// SAFETY: integers only, with no padding.
unsafe impl Growable for kvloft_match_result {}

fn match_result(
    cache: &Cache,
    found: &Match,
    lease: Option<Lease>,
    ttl: Option<Duration>,
) -> Result<kvloft_match_result> {
    let lease = lease.filter(|lease| !lease.is_empty());
    Ok(kvloft_match_result {
        struct_size: 0,
        stop: match found.stop {
            Stop::Complete => KVLOFT_STOP_COMPLETE,
            Stop::Missing => KVLOFT_STOP_MISSING,
            Stop::Deadline => KVLOFT_STOP_DEADLINE,
            Stop::TierDown => KVLOFT_STOP_TIER_DOWN,
            Stop::NoCheckpoint => KVLOFT_STOP_NO_CHECKPOINT,
            Stop::Tainted => KVLOFT_STOP_TAINTED,
            Stop::NotCacheable => KVLOFT_STOP_NOT_CACHEABLE,
        },
        n_tokens: found.n_tokens,
        n_parts: lease.as_ref().map_or(0, |lease| lease.parts()),
        lease: lease.map_or(Ok(0), |lease| cache.leases().insert(lease, ttl))?,
        resident_tokens: found.resident_tokens,
        paged_tokens: found.paged_tokens,
        tier_tokens: found.tier_tokens,
    })
}

/// Safety: the header's pointer rules.
unsafe fn search(
    cache: *const kvloft_cache,
    request: *const kvloft_match_request,
    out_result: *mut kvloft_match_result,
    out_op: *mut *mut kvloft_op,
    pins: bool,
) -> kvloft_status {
    // SAFETY: by this function's contract; the loan of the result ends with the work.
    boundary(|| unsafe {
        clear_handle(out_op);
        let reply = Reply::new(out_result, "out_result")?;
        let (cache, given) = (handle::shared(cache)?, self::request(request, "request")?);
        let sequence = handle::shared(given.sequence)?;
        let accept = match given.accept {
            KVLOFT_ACCEPT_CLEAN => Accept::Clean,
            KVLOFT_ACCEPT_BEST_EFFORT => Accept::BestEffort,
            KVLOFT_ACCEPT_EXACT => Accept::Exact { step_tokens: given.step_tokens },
            other => return Err(error!(Invalid, "accept is {other}, which is no KVLOFT_ACCEPT_*")),
        };
        let (shard, known_tokens, ttl) = (given.shard, given.known_tokens, timeout(given.ttl_ms));
        let query = Query { shard, known_tokens, max_tokens: unless_zero(given.max_tokens), accept };
        let (address, media) =
            (Address { space: given.space, shard }, given.media.as_ref().map(|media| media.bytes));
        let work = move |cache: &Cache, sequence: &Sequence, control: &Control| {
            let leased = |(found, lease)| (found, Some(lease));
            let (found, lease) = match media {
                Some(media) => leased(cache.find_media(sequence, (address, &media), pins, control)?),
                None if pins => leased(cache.acquire(sequence, query, control)?),
                None => (cache.find(sequence, query, control)?, None),
            };
            match_result(cache, &found, lease, ttl).map(|result| reply.write(result))
        };
        if out_op.is_null() {
            return match cache.untimed() {
                Some(control) => work(cache, sequence, control),
                None => work(cache, sequence, &cache.control(timeout(given.timeout_ms))),
            };
        }
        cache.check_query(sequence, query)?;
        let (sequence, timeout_ms) = (sequence.alias(), given.timeout_ms);
        Launch { runner: &**cache, lane: Lane::Read, timeout_ms, bytes_total: 0, out_op }
            .run(cache, move |cache, control| work(cache, &sequence, control))
    })
}

/// The longest prefix that can be resumed. It is advice: it pins nothing and reads no payload.
///
/// Threads: any. Borrows `out_result` until it returns, or until `*out_op` has retired.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_cache_match(
    cache: *const kvloft_cache,
    request: *const kvloft_match_request,
    out_result: *mut kvloft_match_result,
    out_op: *mut *mut kvloft_op,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    unsafe { search(cache, request, out_result, out_op, false) }
}

/// Matches, and pins what it found in every space under a lease. Remote blocks are pulled into the first
/// local tier, or into memory that leases share. If that would pass the leases' budget, it is
/// `KVLOFT_ERROR_BUSY` and nothing is pinned.
///
/// Threads: any. Borrows `out_result` until it returns, or until `*out_op` has retired. End the lease with
/// `kvloft_lease_release`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_cache_acquire(
    cache: *const kvloft_cache,
    request: *const kvloft_match_request,
    out_result: *mut kvloft_match_result,
    out_op: *mut *mut kvloft_op,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    unsafe { search(cache, request, out_result, out_op, true) }
}

/// A sequence whose state `kvloft_cache_adopt` is to lease.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_adopt_request {
    pub struct_size: u32,
    /// The lease's time to live. The default is the cache's.
    pub ttl_ms: u32,
    /// Every space must be valid to the same length, with nothing demoted.
    pub sequence: *const kvloft_sequence,
    /// For a cache with resident pages: those that hold the state and are not published, and the space of
    /// each. There may be none.
    pub pages: *const u32,
    pub page_spaces: *const u32,
    pub n_pages: usize,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_adopt_request {}

/// Leases the whole state of a sequence, such as one that was restored, with its partial last block. A
/// sequence that begins with the same tokens and consumes the lease goes on from there, with its provenance
/// and taint, and the pages are the engine's again. If the lease expires or is released, evictions return
/// them.
///
/// Threads: any. Keeps no pointer, so the sequence may be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_cache_adopt(
    cache: *const kvloft_cache,
    request: *const kvloft_adopt_request,
    out_result: *mut kvloft_match_result,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let reply = Reply::new(out_result, "out_result")?;
        let (cache, given) = (handle::shared(cache)?, self::request(request, "request")?);
        let spaces = page_numbers(given.page_spaces, given.n_pages, "page_spaces")?.iter().copied();
        let pages: Vec<_> =
            spaces.zip(page_numbers(given.pages, given.n_pages, "pages")?.iter().copied()).collect();
        let (found, lease) = cache.adopt(handle::shared(given.sequence)?, &pages)?;
        match_result(cache, &found, Some(lease), timeout(given.ttl_ms)).map(|result| reply.write(result))
    })
}

/// A lease's parts in one space.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_parts {
    pub struct_size: u32,
    pub n_parts: u32,
    pub first_part: usize,
    /// The first part's block. The others follow it.
    pub first_block: usize,
}

// SAFETY: integers only, with no padding.
unsafe impl Growable for kvloft_parts {}

/// Says which of a lease's parts are one space's. A lease of 0 has none.
///
/// Threads: any. The lease stays the caller's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_lease_parts(
    cache: *const kvloft_cache,
    lease: kvloft_lease,
    space: u32,
    out_parts: *mut kvloft_parts,
) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let (reply, cache) = unsafe { (Reply::new(out_parts, "out_parts")?, handle::shared(cache)?) };
        let Parts { parts, first_block } =
            if lease == 0 { Parts::default() } else { cache.leases().get(lease)?.parts_of(space)? };
        reply.write(kvloft_parts {
            struct_size: 0,
            n_parts: parts.len() as u32,
            first_part: parts.start,
            first_block,
        });
        Ok(())
    })
}

/// Verifies a part and lends it, while another thread verifies the next. `*out_borrow` is NULL if the part
/// is damaged: resume before it.
///
/// Threads: any. The borrow may outlive the lease; end it with `kvloft_borrow_release`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_lease_borrow(
    cache: *const kvloft_cache,
    lease: kvloft_lease,
    part: usize,
    timeout_ms: u32,
    out_borrow: *mut *mut kvloft_borrow,
) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let (out, cache) = unsafe { (new_handle(out_borrow, "out_borrow")?, handle::shared(cache)?) };
        let control = cache.control(timeout(timeout_ms));
        if let Some(borrow) = cache.leases().get(lease)?.borrow(part, &control)? {
            *out = handle::create(borrow);
        }
        Ok(())
    })
}

/// Says that the engine refused a part's bytes. They are removed, so that the block can be published again.
///
/// Threads: any. The lease stays the caller's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_lease_reject(
    cache: *const kvloft_cache,
    lease: kvloft_lease,
    part: usize,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe { handle::shared(cache) }?.leases().get(lease)?.reject(part))
}

/// Starts the lease's time to live again, as any use of it does. A `ttl_ms` of 0 is the one that it had.
///
/// Threads: any. The lease stays the caller's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_lease_renew(
    cache: *const kvloft_cache,
    lease: kvloft_lease,
    ttl_ms: u32,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe { handle::shared(cache) }?.leases().renew(lease, timeout(ttl_ms)).map(drop))
}

/// Says that a sequence which begins with the same tokens goes on from the lease. Every space is then valid
/// to its length, with its provenance and taint. The sequence holds the lease's resident pages, fetched ones
/// included, with no time limit. After a fetch that fell short, the length is that of the resident pages, and
/// for a hybrid model it is `KVLOFT_ERROR_STALE`. A lease of 0 is no error.
///
/// Threads: any. Ends `lease` if it succeeds. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_lease_consume(
    cache: *const kvloft_cache,
    lease: kvloft_lease,
    sequence: *const kvloft_sequence,
) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let (cache, sequence) = unsafe { (handle::shared(cache)?, handle::shared(sequence)?) };
        if lease == 0 { Ok(()) } else { cache.leases().consume(lease, sequence) }
    })
}

/// Ends a lease, and unpins what no borrow holds. A lease of 0 is no error.
///
/// Threads: any. Ends `lease`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_lease_release(
    cache: *const kvloft_cache,
    lease: kvloft_lease,
) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let cache = unsafe { handle::shared(cache) }?;
        if lease == 0 { Ok(()) } else { cache.leases().remove(lease) }
    })
}
