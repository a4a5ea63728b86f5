//! The cache handle: opening it, publishing and evicting.

use std::{
    ffi::{c_char, c_void},
    ptr,
    sync::Arc,
};

use super::{
    args::{Growable, Reply, Strided, array, clear_handle, new_handle, output, request, text},
    handle::{self, Handle},
    item::{HeldRegions, kvloft_segment, priority},
    object::kvloft_reservation,
    op::{Launch, kvloft_op, timeout},
    sequence::{kvloft_key, kvloft_sequence},
    status::{boundary, kvloft_status},
    store::kvloft_store,
};
use crate::{
    Result,
    cache::{Address, Cache, CacheOptions, Contents, Publish, Published},
    error::{ensure, error},
    key::{Identity, Key, Space, SpaceKind, Tenant, Variant},
    op::Lane,
    store::Eviction,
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
    /// Required.
    pub store: *const kvloft_store,
    /// The default is one space of blocks.
    pub spaces: *const kvloft_space,
    pub n_spaces: usize,
    /// `sizeof(kvloft_space)`.
    pub space_stride: u32,
    /// How many parts a tensor-parallel engine stores each block in. The default is 1.
    pub shards: u32,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_cache_options {}

impl kvloft_space {
    fn checked(self) -> Result<Space> {
        let kind = match self.kind {
            KVLOFT_SPACE_BLOCKS => SpaceKind::Blocks,
            KVLOFT_SPACE_CHECKPOINTS => SpaceKind::Checkpoints,
            other => return Err(error!(Invalid, "a space's kind is {other}, which is no KVLOFT_SPACE_*")),
        };
        Ok(Space { kind, version: self.version })
    }
}

/// Opens a cache. The identity, in any order, must name all that decides the state's bytes: a digest of the
/// weights, the engine's build, KV types, RoPE, pipeline stage. It is the only guard against a wrong model.
///
/// Threads: any. Keeps the store open, and no pointer. End `*out_cache` with `kvloft_cache_close`.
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
        *out = handle::create(Arc::new(Cache::open(handle::shared(given.store)?.clone(), &fields, options)?));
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

/// One block or checkpoint to publish.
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
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_publish_request {}

pub const KVLOFT_PUBLISH_STORED: u32 = 1;
/// The block was there already, and the first writer's bytes stay.
pub const KVLOFT_PUBLISH_DUPLICATE: u32 = 2;
/// There is no room for it, or the disk has taken its bytes for the day.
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
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_publish_result {}

/// Stores one block or checkpoint, unless it is there. Publish a chain's head first.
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
        let (store, sequence) = (cache.store(), handle::shared(given.sequence)?.clone());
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
            store,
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
            reply.write(kvloft_publish_result { struct_size: 0, outcome, reservation });
            Ok(())
        })
    })
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_evict_request {
    pub struct_size: u32,
    pub timeout_ms: u32,
    /// From `kvloft_sequence_key`.
    pub key: *const kvloft_key,
    pub space: u32,
    pub shard: u32,
    /// A `KVLOFT_VARIANT_*`.
    pub variant: u32,
    /// Must be 0.
    pub flags: u32,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_evict_request {}

pub const KVLOFT_EVICT_DONE: u32 = 1;
pub const KVLOFT_EVICT_MISSING: u32 = 2;
/// A lease, borrow or reservation holds it, so nothing was evicted.
pub const KVLOFT_EVICT_PINNED: u32 = 3;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_evict_result {
    pub struct_size: u32,
    /// A `KVLOFT_EVICT_*`, or 0 if the call failed.
    pub outcome: u32,
    pub objects: u64,
    pub bytes: u64,
}

// SAFETY: integers only, with no padding.
unsafe impl Growable for kvloft_evict_result {}

/// Removes an object, and with it the block's other shards.
///
/// Threads: any. Keeps no pointer.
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
        ensure!(given.flags == 0, Unsupported, "the request sets a flag that this version lacks");
        let key = given.key.as_ref().ok_or_else(|| error!(Invalid, "key is NULL"))?;
        let address = address(given.space, given.shard, given.variant)?;
        let control = cache.store().control(timeout(given.timeout_ms));
        let (outcome, objects, bytes) =
            match cache.evict(Tenant(key.tenant), Key(key.block), address, &control)? {
                Eviction::Evicted { objects, bytes } => (KVLOFT_EVICT_DONE, objects, bytes),
                Eviction::Missing => (KVLOFT_EVICT_MISSING, 0, 0),
                Eviction::Pinned => (KVLOFT_EVICT_PINNED, 0, 0),
            };
        reply.write(kvloft_evict_result { struct_size: 0, outcome, objects, bytes });
        Ok(())
    })
}
