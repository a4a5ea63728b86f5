//! Matches, and the leases that pin them.

use super::{
    args::{Growable, Reply, clear_handle, new_handle, request},
    cache::kvloft_cache,
    handle,
    object::kvloft_borrow,
    op::{Launch, kvloft_op, timeout},
    resident::unless_zero,
    sequence::kvloft_sequence,
    status::{boundary, kvloft_status},
};
use crate::{
    cache::{Cache, Query, Sequence, Stop},
    error::ensure,
    op::{Control, Lane},
};

/// A pinned match. It is never 0 and never reused, so a stale one is a harmless `KVLOFT_ERROR_STALE`. One
/// that lies unused for its time to live expires, which unpins its blocks and leaves them cached.
pub type kvloft_lease = u64;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_match_request {
    pub struct_size: u32,
    /// When it passes, the match is as long as what has been found.
    pub timeout_ms: u32,
    pub sequence: *const kvloft_sequence,
    /// The shard that an acquire pins. A block counts only when all its shards are there.
    pub shard: u32,
    /// Must be 0.
    pub flags: u32,
    /// The caller has these leading tokens already, so the match goes on from there. It is for a rank, whose
    /// leader has the resident pages.
    pub known_tokens: usize,
    /// Unless 0, the match is no longer than this. A rank passes its leader's length.
    pub max_tokens: usize,
    /// The lease's time to live. The default is the cache's.
    pub ttl_ms: u32,
    /// Must be 0.
    pub reserved: u32,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_match_request {}

/// The match has every whole block before the last token, or up to `max_tokens`.
pub const KVLOFT_STOP_COMPLETE: u32 = 1;
pub const KVLOFT_STOP_MISSING: u32 = 2;
pub const KVLOFT_STOP_DEADLINE: u32 = 3;
/// A tier of a stack could not be asked. If nothing else could serve, the call fails instead.
pub const KVLOFT_STOP_TIER_DOWN: u32 = 4;

pub const KVLOFT_MAX_TIERS: usize = 8;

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
    /// The lease's parts in the store: the blocks after the resident ones, or its one checkpoint.
    pub n_parts: usize,
    /// The leading tokens that are resident or known.
    pub resident_tokens: usize,
    /// For each tier, fastest first, how far those go together with that tier and the faster ones.
    pub tier_tokens: [usize; KVLOFT_MAX_TIERS],
}

// SAFETY: integers only, with no padding.
unsafe impl Growable for kvloft_match_result {}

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
        ensure!(
            given.flags | given.reserved == 0,
            Unsupported,
            "the request sets a flag that this version lacks"
        );
        let (shard, known_tokens, ttl) = (given.shard, given.known_tokens, timeout(given.ttl_ms));
        let query = Query { shard, known_tokens, max_tokens: unless_zero(given.max_tokens) };
        let work = move |cache: &Cache, sequence: &Sequence, control: &Control| {
            let (found, lease) = match pins {
                true => cache.acquire(sequence, query, control).map(|(found, lease)| (found, Some(lease)))?,
                false => (cache.find(sequence, query, control)?, None),
            };
            let lease = lease.filter(|lease| !lease.is_empty());
            reply.write(kvloft_match_result {
                struct_size: 0,
                stop: match found.stop {
                    Stop::Complete => KVLOFT_STOP_COMPLETE,
                    Stop::Missing => KVLOFT_STOP_MISSING,
                    Stop::Deadline => KVLOFT_STOP_DEADLINE,
                    Stop::TierDown => KVLOFT_STOP_TIER_DOWN,
                },
                n_tokens: found.n_tokens,
                n_parts: lease.as_ref().map_or(0, |lease| lease.parts()),
                lease: lease.map_or(Ok(0), |lease| cache.leases().insert(lease, ttl))?,
                resident_tokens: found.resident_tokens,
                tier_tokens: found.tier_tokens,
            });
            Ok(())
        };
        if out_op.is_null() {
            return work(cache, sequence, &cache.control(timeout(given.timeout_ms)));
        }
        cache.check_query(sequence, query)?;
        let (sequence, timeout_ms) = (sequence.keys_only(), given.timeout_ms);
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

/// Matches, and pins what it found under a lease. Remote blocks are pulled into the first local tier, or
/// into the lease's own memory. If the resident blocks would pass the leases' budget, it is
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

/// Moves the lease's resident pages, fetched ones included, to a sequence that begins with the same blocks.
/// It holds them, with no time limit, until it is trimmed or freed. A lease of 0 is no error.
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

/// Unpins what no borrow holds. A lease of 0 is no error.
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
