//! The cache handle, and a model's spaces.

use std::{
    ffi::{c_char, c_void},
    sync::Arc,
};

use super::{
    args::{Growable, Strided, array, new_handle, output, request, text},
    handle::{self, Handle},
    op::timeout,
    pool::kvloft_pool,
    resident::{kvloft_resident_options, resident_options, unless_zero},
    status::{boundary, kvloft_status},
    store::kvloft_store,
};
use crate::{
    Result,
    cache::{Cache, CacheOptions},
    error::{ensure, error},
    key::{Identity, Space, SpaceKind},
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

/// ---- Kinds of space, and a flag, for `kvloft_space`
///
/// Paged KV: a page for each block. A length is resumed from all the pages before it.
pub const KVLOFT_SPACE_PAGED: u32 = 0;
/// A checkpoint holds the whole state at a block's end. It is never encoded lossily.
pub const KVLOFT_SPACE_RECURRENT: u32 = 1;
/// A sliding window with a page for each block. A length is resumed from the pages of its window.
pub const KVLOFT_SPACE_WINDOW: u32 = 2;
/// A sliding window that is captured whole, in checkpoints.
pub const KVLOFT_SPACE_RING: u32 = 3;
/// Outputs for media, keyed by their digests and kept in the store. It takes no part in a match of tokens.
pub const KVLOFT_SPACE_ENCODER: u32 = 4;

/// No prefix of the space can be resumed. The model then starts warm only from `kvloft_cache_adopt`.
pub const KVLOFT_SPACE_NOT_CACHEABLE: u32 = 1;

/// One kind of state in a model. A length can be resumed only if every space can resume it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_space {
    /// `KVLOFT_SPACE_PAGED`, `_RECURRENT`, `_WINDOW`, `_RING` or `_ENCODER`.
    pub kind: u32,
    /// Raise this when the meaning of the space's bytes changes.
    pub version: u32,
    /// For a ring or recurrent space: tokens, in whole blocks. The default is 2,048, rounded up.
    pub checkpoint_interval: u32,
    /// For a paged window: how many tokens it attends to, the newest included.
    pub window_tokens: u32,
    /// `KVLOFT_SPACE_NOT_CACHEABLE`.
    pub flags: u32,
    /// The space's resident pages, of which a checkpoint takes one. If all three are 0, they are as in the
    /// resident options.
    pub n_pages: u32,
    pub page_bytes: u64,
    pub pool: *const kvloft_pool,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_space {}

/// It needs a store, resident pages or both. Caches share state only if `block_tokens`, `shards` and the
/// kinds and versions of their spaces are equal.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_cache_options {
    pub struct_size: u32,
    /// The default is 256.
    pub block_tokens: u32,
    /// It may be NULL for a cache with resident pages.
    pub store: *const kvloft_store,
    /// The default is one paged space.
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
    /// What leases may pin together, resident and stored. The default is half of the resident pages, or else
    /// of the store's first directory, or else 4 GiB; but one lease of any size.
    pub max_leased_bytes: u64,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_cache_options {}

impl kvloft_space {
    fn checked(self) -> Result<Space> {
        let kind = match self.kind {
            KVLOFT_SPACE_PAGED => SpaceKind::Paged,
            KVLOFT_SPACE_RECURRENT => SpaceKind::Recurrent,
            KVLOFT_SPACE_WINDOW => SpaceKind::Window,
            KVLOFT_SPACE_RING => SpaceKind::Ring,
            KVLOFT_SPACE_ENCODER => SpaceKind::Encoder,
            other => return Err(error!(Invalid, "a space's kind is {other}, which is no KVLOFT_SPACE_*")),
        };
        let Self { version, checkpoint_interval, window_tokens, flags, .. } = self;
        ensure!(
            flags <= KVLOFT_SPACE_NOT_CACHEABLE,
            Unsupported,
            "a space sets a flag that this version lacks"
        );
        Ok(Space { kind, version, checkpoint_interval, window_tokens, is_uncacheable: flags != 0 })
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
        Space::check_count(given.n_spaces)?;
        let spaces = Strided::new(given.spaces, given.n_spaces, given.space_stride as usize, "spaces")?;
        let mut spaces = spaces.values().collect::<Result<Vec<_>>>()?;
        spaces.resize(spaces.len().max(1), std::mem::zeroed());
        options.spaces = spaces.iter().map(|space| space.checked()).collect::<Result<_>>()?;
        options.max_leased_bytes = unless_zero(given.max_leased_bytes);
        ensure!(given.flags == 0, Unsupported, "options sets a flag that this version lacks");
        options.lease_ttl = timeout(given.lease_ttl_ms).unwrap_or(options.lease_ttl);
        options.resident =
            (!given.resident.is_null()).then(|| resident_options(given.resident, &spaces)).transpose()?;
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
