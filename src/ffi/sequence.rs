//! The sequence handle, and its scope.

use std::ffi::{c_char, c_void};

use super::{
    args::{Growable, Listing, Reply, array, new_handle, optional_text, options, output, request},
    cache::kvloft_cache,
    digest::kvloft_digest,
    handle::{self, Handle},
    status::{boundary, kvloft_status},
};
use crate::{
    Result,
    cache::{Sequence, Step},
    error::{ensure, error},
    key::{Adapter, Compute, Media, Scope},
};

/// A request's tokens and their keys, and the resident pages that it holds.
pub struct kvloft_sequence;

impl Handle for kvloft_sequence {
    type Value = Sequence;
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
    /// What routers call the adapters, in UTF-8, or NULL. It enters events, and never a key.
    pub adapter_name: *const c_char,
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

const _: () = assert!(KVLOFT_NO_PAGE == crate::cache::NO_PAGE);

/// Safety: the header's pointer rules.
unsafe fn media(media: *const kvloft_media, count: usize) -> Result<Vec<Media>> {
    Scope::check_parts(count, "media")?;
    // SAFETY: by this function's contract.
    let media = unsafe { array(media, count, "media") }?.iter();
    Ok(media
        .map(|one| Media { position: one.position, n_tokens: one.n_tokens, digest: one.digest.bytes })
        .collect())
}

/// Makes a sequence of `tokens`. `scope` may be NULL. Keys are derived when they are first needed.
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
        Scope::check_parts(given.n_adapters, "adapters")?;
        let adapters = array(given.adapters, given.n_adapters, "adapters")?.iter();
        let scope = Scope {
            salt: array(given.salt.cast(), given.salt_size, "salt")?,
            adapters: adapters.map(|one| Adapter { digest: one.digest.bytes, scale: one.scale }).collect(),
            media: media(given.media, given.n_media)?,
            adapter_name: str::from_utf8(optional_text(given.adapter_name).unwrap_or_default())
                .map_err(|_| error!(Invalid, "adapter_name is not UTF-8"))?,
        };
        *out = handle::create(cache.sequence(array(tokens, n_tokens, "tokens")?, &scope)?);
        Ok(())
    })
}

/// The key of a whole block. Blocks count from 0.
///
/// Threads: any. Keeps no pointer.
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

/// A chunk of prefill, or decoded tokens.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_append_request {
    pub struct_size: u32,
    /// Must be 0.
    pub flags: u32,
    pub tokens: *const u32,
    pub n_tokens: usize,
    /// They lie within the new tokens. Positions count from the sequence's start.
    pub media: *const kvloft_media,
    pub n_media: usize,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_append_request {}

/// Adds tokens at the end. Operations in flight keep the tokens that they began with.
///
/// Threads: any, as the handle's only user. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_sequence_append(
    sequence: *mut kvloft_sequence,
    request: *const kvloft_append_request,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let (sequence, given) = (handle::exclusive(sequence)?, self::request(request, "request")?);
        ensure!(given.flags == 0, Unsupported, "the request sets a flag that this version lacks");
        sequence.append(array(given.tokens, given.n_tokens, "tokens")?, &media(given.media, given.n_media)?)
    })
}

/// ---- Kinds of step, and two flags, for `kvloft_step`
///
/// The engine is about to compute on the sequence. Until the next advance, a snapshot, restore, demote or
/// promote is `KVLOFT_ERROR_BUSY`.
pub const KVLOFT_STEP_BEGIN: u32 = 1;
pub const KVLOFT_STEP_PREFILL: u32 = 2;
pub const KVLOFT_STEP_DECODE: u32 = 3;

/// The engine keeps a copy of the ring and recurrent state at the step's end, so it can return there.
pub const KVLOFT_STEP_CAPTURED: u32 = 1;
/// The engine itself made the state lossy, from the step's first token on.
pub const KVLOFT_STEP_TAINTED: u32 = 2;

/// One batch of a sequence's tokens.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_step {
    pub struct_size: u32,
    /// `KVLOFT_STEP_BEGIN`, `_PREFILL` or `_DECODE`.
    pub kind: u32,
    /// Every space must be valid up to here. State past it is dropped, by the rules of a trim.
    pub first_token: usize,
    /// With 0, nothing was computed.
    pub n_tokens: usize,
    /// `KVLOFT_STEP_CAPTURED` and `KVLOFT_STEP_TAINTED`.
    pub flags: u64,
}

// SAFETY: integers only, with no padding.
unsafe impl Growable for kvloft_step {}

/// Notes a step that the engine has computed, which lengthens every space and enters the provenance. An
/// engine need not call this. Once it has, a publish of state that no step made is refused.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_sequence_advance(
    sequence: *const kvloft_sequence,
    step: *const kvloft_step,
) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let (sequence, given) = unsafe { (handle::shared(sequence)?, request(step, "step")?) };
        let has = |flag: u32| given.flags & u64::from(flag) != 0;
        let known = KVLOFT_STEP_CAPTURED | KVLOFT_STEP_TAINTED;
        ensure!(given.flags <= known.into(), Unsupported, "the step sets a flag that this version lacks");
        let compute = match given.kind {
            KVLOFT_STEP_BEGIN => return sequence.begin_step(),
            KVLOFT_STEP_PREFILL => Compute::Prefill,
            KVLOFT_STEP_DECODE => Compute::Decode,
            other => return Err(error!(Invalid, "the step's kind is {other}, which is no KVLOFT_STEP_*")),
        };
        sequence.advance(&Step {
            compute,
            tokens: given.first_token..given.first_token.saturating_add(given.n_tokens),
            is_captured: has(KVLOFT_STEP_CAPTURED),
            is_lossy: has(KVLOFT_STEP_TAINTED),
        })
    })
}

/// How far one space of a sequence has come.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_space_state {
    pub struct_size: u32,
    /// 1 if the valid state has passed through a lossy encoding, or was computed from such state.
    pub tainted: u32,
    /// It rises with every change to the space.
    pub generation: u64,
    pub valid_tokens: usize,
    /// Of those, how many are demoted.
    pub demoted_tokens: usize,
    /// The greatest length at which a ring or recurrent space was captured, or 0.
    pub last_boundary: usize,
    /// The next length at which to end a step and publish a checkpoint, or 0 for none: at the spaces'
    /// interval, at the last block boundary before the last token, or where an acquire saw prompts branch.
    pub next_checkpoint: usize,
    /// Of the valid tokens and the steps that computed them.
    pub provenance: kvloft_digest,
}

// SAFETY: integers only, with no padding.
unsafe impl Growable for kvloft_space_state {}

/// Says how far a space is valid, and where its next checkpoint belongs.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_sequence_state(
    sequence: *const kvloft_sequence,
    space: u32,
    out_state: *mut kvloft_space_state,
) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let (reply, sequence) = unsafe { (Reply::new(out_state, "out_state")?, handle::shared(sequence)?) };
        let status = sequence.status(space)?;
        reply.write(kvloft_space_state {
            struct_size: 0,
            tainted: status.is_tainted.into(),
            generation: status.generation,
            valid_tokens: status.valid_tokens,
            demoted_tokens: status.demoted_tokens,
            last_boundary: status.last_boundary,
            next_checkpoint: status.next_checkpoint.unwrap_or(0),
            provenance: kvloft_digest { bytes: status.provenance },
        });
        Ok(())
    })
}

/// Makes a sequence with the same tokens and state, which holds the same resident pages. Pages that were not
/// published are the engine's to copy.
///
/// Threads: any. Keeps no pointer. End `*out_fork` with `kvloft_sequence_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_sequence_fork(
    sequence: *const kvloft_sequence,
    out_fork: *mut *mut kvloft_sequence,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let out = new_handle(out_fork, "out_fork")?;
        *out = handle::create(handle::shared(sequence)?.fork()?);
        Ok(())
    })
}

/// Keeps the first `n_tokens`, and lets go of the resident pages of blocks that are no longer whole. To go
/// on from the middle of a resident block, copy its page first. A ring or recurrent space goes back only to
/// a length at which it was captured, a window only as far as its pages are held, and no trim cuts a demoted
/// range in two.
///
/// Threads: any, as the handle's only user. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_sequence_trim(
    sequence: *mut kvloft_sequence,
    n_tokens: usize,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe { handle::exclusive(sequence) }?.trim(n_tokens))
}

/// In a list of pages, a block that has none.
pub const KVLOFT_NO_PAGE: u32 = 0xffff_ffff;

/// Lists a space's resident pages for the sequence's leading blocks. A window has them only for its last
/// blocks, and a checkpoint is the page of the block that it ends. `*out_count` is the number of blocks, and
/// the first `capacity` are written. They are the cache's: read them, and neither write nor free them.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_sequence_pages(
    sequence: *const kvloft_sequence,
    space: u32,
    out_pages: *mut u32,
    capacity: usize,
    out_count: *mut usize,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let out_count = output(out_count, "out_count")?.write(0);
        let pages = handle::shared(sequence)?.pages(space)?;
        *out_count = Listing::new(out_pages, capacity, "out_pages")?.fill(pages.iter().copied());
        Ok(())
    })
}

/// Frees a sequence, and unpins its resident pages, which stay cached. Its leases and transfers stay valid.
/// While a snapshot, restore, demote or promote runs on it, it is `KVLOFT_ERROR_BUSY` and stays valid.
///
/// Threads: any, as the handle's only user. Takes `sequence` if it succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_sequence_free(sequence: *mut kvloft_sequence) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        if let Ok(sequence) = handle::shared(sequence) {
            sequence.check_idle()?;
        }
        handle::take(sequence).map(drop)
    })
}
