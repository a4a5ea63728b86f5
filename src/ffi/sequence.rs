//! The sequence handle, and its scope.

use std::{ffi::c_void, sync::Arc};

use super::{
    args::{Growable, array, new_handle, options, output},
    cache::kvloft_cache,
    digest::kvloft_digest,
    handle::{self, Handle},
    status::{boundary, kvloft_status},
};
use crate::{
    cache::Sequence,
    error::ensure,
    key::{Adapter, Media, Scope},
};

/// A request's tokens and their keys.
pub struct kvloft_sequence;

impl Handle for kvloft_sequence {
    type Value = Arc<Sequence>;
    const NAME: &'static str = "sequence";
}

/// Anything that changes the weights for a request, such as a LoRA adapter or a control vector.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_adapter {
    /// Of its contents, never of its name.
    pub digest: kvloft_digest,
    pub scale: f32,
}

/// An image or sound, and the placeholder tokens that stand for it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_media {
    pub digest: kvloft_digest,
    pub position: u64,
    pub n_tokens: u64,
}

/// What one request adds to the identity. Requests share state only where their scopes are equal.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_scope {
    pub struct_size: u32,
    /// Must be 0.
    pub flags: u32,
    /// The tenant's secret or id. Empty is the same as none.
    pub salt: *const c_void,
    pub salt_size: usize,
    /// In the order in which the engine applies them.
    pub adapters: *const kvloft_adapter,
    pub n_adapters: usize,
    /// In any order. Each changes the keys from the first block that it touches.
    pub media: *const kvloft_media,
    pub n_media: usize,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_scope {}

/// Names a block under one identity.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_key {
    /// A digest of the salt.
    pub tenant: [u8; 16],
    /// A digest of the identity, the scope and every token up to the block's end.
    pub block: [u8; 16],
}

const MAX_SCOPE_PARTS: usize = 1 << 16;

/// Makes a sequence of `tokens`. `scope` may be NULL.
///
/// Threads: any. Keeps no pointer. End `*out_sequence` with `kvloft_sequence_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_sequence_new(
    cache: *const kvloft_cache,
    tokens: *const u32,
    n_tokens: usize,
    scope: *const kvloft_scope,
    out_sequence: *mut *mut kvloft_sequence,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let out = new_handle(out_sequence, "out_sequence")?;
        let (cache, given) = (handle::shared(cache)?, options(scope, "scope")?);
        ensure!(given.flags == 0, Unsupported, "the scope sets a flag that this version lacks");
        ensure!(
            given.n_adapters.max(given.n_media) <= MAX_SCOPE_PARTS,
            Limit,
            "the scope has more than {MAX_SCOPE_PARTS} adapters or media"
        );
        let adapters = array(given.adapters, given.n_adapters, "adapters")?.iter();
        let media = array(given.media, given.n_media, "media")?.iter();
        let scope = Scope {
            salt: array(given.salt.cast(), given.salt_size, "salt")?,
            adapters: adapters.map(|one| Adapter { digest: one.digest.bytes, scale: one.scale }).collect(),
            media: media
                .map(|one| Media { position: one.position, n_tokens: one.n_tokens, digest: one.digest.bytes })
                .collect(),
        };
        *out = handle::create(Arc::new(cache.sequence(array(tokens, n_tokens, "tokens")?, &scope)?));
        Ok(())
    })
}

/// The key of a whole block. Blocks count from 0.
///
/// Threads: any, several at once. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_sequence_key(
    sequence: *const kvloft_sequence,
    block: usize,
    out_key: *mut kvloft_key,
) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let (sequence, out) = unsafe { (handle::shared(sequence)?, output(out_key, "out_key")?) };
        out.write(kvloft_key { tenant: sequence.tenant().0, block: sequence.key(block)?.0 });
        Ok(())
    })
}

/// Frees a sequence. Its leases and operations stay valid.
///
/// Threads: any, as the handle's only user. Takes `sequence`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_sequence_free(sequence: *mut kvloft_sequence) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe { handle::take(sequence) }.map(drop))
}
