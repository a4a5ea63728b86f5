//! Evicting resident pages, and blocks by their keys.

use super::{
    args::{Growable, Listing, Reply, request},
    cache::kvloft_cache,
    handle,
    op::timeout,
    resident::unless_zero,
    sequence::kvloft_key,
    status::{boundary, kvloft_status},
};
use crate::{
    cache::{Commit, Evict, EvictOutcome},
    error::error,
    key::{Key, Tenant},
};

/// ---- Flags of a `kvloft_evict_request`
///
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
    /// Whose resident pages are wanted, counted and returned.
    pub space: u32,
    /// `KVLOFT_EVICT_DRY_RUN` or `KVLOFT_EVICT_ALL_OR_NOTHING`. They concern resident pages, and a dry run
    /// does not ask the store.
    pub flags: u32,
    /// How much to free. It is rounded up to whole blocks, and with several spaces to whole entries.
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

/// ---- What became of an eviction: `kvloft_evict_result.outcome`
pub const KVLOFT_EVICT_DONE: u32 = 1;
/// The key's block was nowhere.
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
/// It takes nothing that is pinned or being copied. With write-back, it saves them before it returns. With
/// several spaces an entry goes whole, and the other spaces' next evictions return their pages of it.
///
/// With a key, it removes that block with all its variants, spaces and shards: from the resident pages with
/// all the blocks behind it, and then from the store.
/// The counts are the resident pages' if it was resident.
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
            space: given.space,
            target_bytes: given.target_bytes,
            max_bytes: unless_zero(given.max_bytes).unwrap_or(u64::MAX),
            max_pages: if is_unlisted { usize::MAX } else { given.capacity },
            classes: unless_zero(given.classes).unwrap_or(u64::MAX),
            protected_bytes: given.protected_bytes,
            commit,
        };
        let timeout = timeout(given.timeout_ms);
        let evicted = match given.key.as_ref() {
            Some(key) => {
                cache.evict((Tenant(key.tenant), Key(key.block)), &evict, &cache.control(timeout))?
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
