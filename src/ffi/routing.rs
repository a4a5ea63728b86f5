//! Prompts and their routing hashes, and what the index and the filter share at the boundary.

use std::{
    ffi::{c_char, c_void},
    slice,
};

use super::{
    args::{self, Growable},
    status::{boundary, kvloft_status},
};
use crate::{
    Result,
    error::{ensure, error},
    key::routing::{self, BlockMedia, Prompt, SeedTerm, Tokens},
};

/// Says that an image or another object touches a block.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_block_media {
    /// Counted from the first block of the tokens.
    pub block: u64,
    /// From `kvloft_routing_media_hash`.
    pub hash: u64,
}

/// ---- A flag of `kvloft_prompt`
///
/// The engine speculates with EAGLE: each block also covers the first token of the next.
pub const KVLOFT_PROMPT_EAGLE: u32 = 1;

/// A prompt, or part of one: either tokens or the routing hashes of its blocks.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_prompt {
    pub struct_size: u32,
    /// `KVLOFT_PROMPT_*`.
    pub flags: u32,
    pub tokens: *const u32,
    pub n_tokens: usize,
    /// Ready hashes, in place of all the other fields.
    pub hashes: *const u64,
    pub n_hashes: usize,
    /// The adapter's name, or NULL.
    pub lora: *const c_char,
    /// The cache salt, or NULL.
    pub salt: *const c_char,
    /// In block order.
    pub media: *const kvloft_block_media,
    pub n_media: usize,
}

// SAFETY: integers and pointers without padding, and zeros are an empty prompt.
unsafe impl Growable for kvloft_prompt {}

/// Safety: `from` is NULL or a prompt whose pointers are valid for `'a`.
#[inline(always)]
pub(super) unsafe fn prompt<'a>(from: *const kvloft_prompt) -> Result<Prompt<'a>> {
    // SAFETY: by this function's contract. The two media structs have one layout.
    unsafe {
        let from = args::request(from, "prompt")?;
        if from.n_hashes > 0 {
            let alone = from.n_tokens == 0 && from.n_media == 0 && from.flags == 0;
            ensure!(
                alone && from.lora.is_null() && from.salt.is_null(),
                Invalid,
                "the prompt has ready hashes, so it cannot also have tokens, lora, salt, media or flags"
            );
            return Ok(Prompt::Hashes(args::array(from.hashes, from.n_hashes, "hashes")?));
        }
        ensure!(from.flags <= KVLOFT_PROMPT_EAGLE, Unsupported, "the prompt has unknown flags");
        Ok(Prompt::Tokens(Tokens {
            tokens: args::array(from.tokens, from.n_tokens, "tokens")?,
            lora: SeedTerm::lora(args::optional_text(from.lora).unwrap_or_default()),
            salt: SeedTerm::salt(args::optional_text(from.salt).unwrap_or_default()),
            media: args::array(from.media.cast::<BlockMedia>(), from.n_media, "media")?,
            eagle: from.flags == KVLOFT_PROMPT_EAGLE,
        }))
    }
}

/// Safety: `data` is NULL or has room for `count` values, for `'a` and for no other user.
#[inline]
pub(super) unsafe fn room<'a, T>(data: *mut T, count: usize, name: &str) -> Result<&'a mut [T]> {
    // SAFETY: `array` checks the pointer and the size; the caller vouches for the rest.
    unsafe {
        let is_empty = args::array(data.cast::<std::mem::MaybeUninit<T>>(), count, name)?.is_empty();
        Ok(if is_empty { &mut [] } else { slice::from_raw_parts_mut(data, count) })
    }
}

/// Takes a whole message, whose bytes last for the call. It runs on the calling thread and must not throw.
pub type kvloft_bytes_fn = Option<unsafe extern "C" fn(user: *mut c_void, bytes: *const u8, size: usize)>;

/// Gives `sink` what `make` makes, if anything. Safety: `sink` may be called with `user`.
pub(super) unsafe fn deliver(
    sink: kvloft_bytes_fn,
    user: *mut c_void,
    make: impl FnOnce() -> Result<Option<Vec<u8>>>,
) -> Result<()> {
    let sink = sink.ok_or_else(|| error!(Invalid, "sink is NULL"))?;
    if let Some(bytes) = make()? {
        // SAFETY: by this function's contract, and the bytes outlive the call.
        unsafe { sink(user, bytes.as_ptr(), bytes.len()) };
    }
    Ok(())
}

/// Writes the routing hash of each whole block to `out_hashes`, and its chain hash to `out_chain`. Either
/// may be NULL. `*out_count` is the number of blocks; more than `capacity` is `KVLOFT_ERROR_LIMIT`.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_routing_hashes(
    prompt: *const kvloft_prompt,
    block_tokens: u32,
    out_hashes: *mut u64,
    out_chain: *mut u64,
    capacity: usize,
    out_count: *mut usize,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let out_count = args::output(out_count, "out_count")?;
        let prompt = self::prompt(prompt)?;
        let count = *out_count.write(prompt.blocks(block_tokens as usize)?);
        ensure!(count <= capacity, Limit, "the prompt has {count} blocks, and capacity is {capacity}");
        let hashes = match prompt {
            Prompt::Tokens(tokens) => tokens.hashes(block_tokens as usize)?,
            Prompt::Hashes(hashes) => hashes.to_vec(),
        };
        if !out_hashes.is_null() {
            room(out_hashes, count, "out_hashes")?.copy_from_slice(&hashes);
        }
        if !out_chain.is_null() {
            let links = room(out_chain, count, "out_chain")?.iter_mut();
            links.zip(routing::chain_after(None, &hashes)).for_each(|(to, link)| *to = link);
        }
        Ok(())
    })
}

/// The hash of an engine's identifier for an image or another object, as its events give it.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_routing_media_hash(
    identifier: *const c_char,
    out_hash: *mut u64,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let identifier = args::text(identifier, "identifier")?;
        ensure!(!identifier.is_empty(), Invalid, "identifier is empty");
        args::output(out_hash, "out_hash")?.write(routing::media_hash(identifier));
        Ok(())
    })
}
