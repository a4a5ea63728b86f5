//! Snapshot, restore, demote and promote.

use std::{ffi::c_void, slice, sync::Arc};

use super::{
    args::{Growable, Reply, array, check_bytes, clear_handle, request},
    cache::kvloft_cache,
    digest::kvloft_digest,
    handle,
    op::{Launch, kvloft_op},
    pool::kvloft_pool,
    sequence::kvloft_sequence,
    status::{boundary, kvloft_status},
    transfer::event,
    view::page_numbers,
};
use crate::{
    Result,
    cache::{Envelope, Motion, Portion},
    error::{ensure, error},
    key::Origin,
    memory::{Encoding, Packing, Pool, State},
    op::Lane,
};

/// ---- Encodings: `kvloft_export_request.encoding`
///
/// The state's own bytes.
pub const KVLOFT_ENCODING_LOSSLESS: u32 = 0;
/// 8 bits an element, and a peak for each 32. It taints the state. Only for planes of F16, BF16 or F32.
pub const KVLOFT_ENCODING_Q8: u32 = 1;
/// As Q8, with 4 bits an element.
pub const KVLOFT_ENCODING_Q4: u32 = 2;

/// ---- Actions of a `kvloft_export_request`
///
/// Leaves the state as it is.
pub const KVLOFT_EXPORT_SNAPSHOT: u32 = 0;
/// Frees the range when it is done: the sequence lacks it until a promote, and the engine may reuse those of
/// its pages that were not published.
pub const KVLOFT_EXPORT_DEMOTE: u32 = 1;

/// One space of a sequence, where the engine keeps its state, and where the export goes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_export_request {
    pub struct_size: u32,
    pub timeout_ms: u32,
    pub sequence: *const kvloft_sequence,
    /// A `KVLOFT_EXPORT_*`.
    pub action: u32,
    /// A `KVLOFT_ENCODING_*`.
    pub encoding: u32,
    pub space: u32,
    /// The tensor-parallel rank.
    pub shard: u32,
    /// The range, in tokens. If both are 0, it is all that the space needs in order to go on.
    pub first_token: usize,
    pub end_token: usize,
    /// For a paged space, a page for each block that the range touches, in order. Sizing reads only their
    /// count.
    pub pool: *const kvloft_pool,
    pub pages: *const u32,
    pub n_pages: usize,
    /// In place of a pool: the state as opaque bytes. Sizing reads only their size.
    pub state: *const c_void,
    pub state_size: usize,
    /// From `kvloft_export_size`, which ignores this field and those below.
    pub generation: u64,
    pub buffer: *mut c_void,
    pub buffer_size: usize,
    /// As for a save: an event after the engine's last write to the pages, or NULL if that has finished.
    pub after_event: *mut c_void,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_export_request {}

/// What an export holds, or would hold.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_export_info {
    pub struct_size: u32,
    /// A `KVLOFT_ENCODING_*`.
    pub encoding: u32,
    /// Of the whole export.
    pub size: u64,
    /// Of the space, when it was sized. An export does not record it, so `kvloft_export_describe` gives 0.
    pub generation: u64,
    pub space: u32,
    pub shard: u32,
    pub first_token: usize,
    pub end_token: usize,
    /// What an import writes: so many bytes, in so many pages. Opaque bytes count as one page.
    pub state_size: u64,
    pub n_pages: usize,
    /// Of the state up to `end_token`. A lossless export has the one that the sequence had at that length.
    pub provenance: kvloft_digest,
    /// 1 if importing it taints the sequence.
    pub tainted: u32,
    /// The space's `KVLOFT_SPACE_*`.
    pub kind: u32,
}

// SAFETY: integers only, with no padding.
unsafe impl Growable for kvloft_export_info {}

fn info(envelope: &Envelope, generation: u64) -> kvloft_export_info {
    let Envelope { stamp, packing, .. } = envelope;
    let origin = Origin { steps: stamp.steps, is_tainted: stamp.is_tainted };
    kvloft_export_info {
        struct_size: 0,
        encoding: packing.encoding as u32,
        size: envelope.export_bytes(),
        generation,
        space: envelope.space,
        shard: envelope.shard,
        first_token: envelope.range.start,
        end_token: envelope.range.end,
        state_size: packing.state_bytes(),
        n_pages: packing.parts as usize,
        provenance: kvloft_digest { bytes: origin.provenance(&stamp.tokens) },
        tainted: stamp.is_tainted.into(),
        kind: envelope.kind,
    }
}

fn portion(space: u32, shard: u32, first_token: usize, end_token: usize) -> Portion {
    Portion { space, shard, range: Some(first_token..end_token).filter(|range| *range != (0..0)) }
}

/// `None` if the state is opaque bytes. Safety: the header's pointer rules.
unsafe fn pool<'a>(
    pool: *const kvloft_pool,
    n_pages: usize,
    state_size: usize,
) -> Result<Option<&'a Arc<Pool>>> {
    if pool.is_null() && n_pages == 0 {
        return Ok(None);
    }
    ensure!(state_size == 0, Invalid, "the request has both pages and opaque state");
    // SAFETY: by this function's contract.
    Ok(Some(&unsafe { handle::shared(pool) }?.pool))
}

/// Safety: the bytes are writable, and lent for `'a`.
unsafe fn writable<'a>(data: *mut c_void, size: usize, name: &str) -> Result<&'a mut [u8]> {
    check_bytes(data.cast(), size, name)?;
    // SAFETY: not NULL and of a possible size; the caller vouches for the rest.
    Ok(if size == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(data.cast(), size) } })
}

impl kvloft_export_request {
    fn checked(&self) -> Result<(Motion, Portion, Encoding)> {
        let motion = match self.action {
            KVLOFT_EXPORT_SNAPSHOT => Motion::Snapshot,
            KVLOFT_EXPORT_DEMOTE => Motion::Demote,
            other => return Err(error!(Invalid, "action is {other}, which is no KVLOFT_EXPORT_*")),
        };
        let encoding = match self.encoding {
            KVLOFT_ENCODING_LOSSLESS => Encoding::Lossless,
            KVLOFT_ENCODING_Q8 => Encoding::Q8,
            KVLOFT_ENCODING_Q4 => Encoding::Q4,
            other => return Err(error!(Invalid, "encoding is {other}, which is no KVLOFT_ENCODING_*")),
        };
        Ok((motion, portion(self.space, self.shard, self.first_token, self.end_token), encoding))
    }
}

/// Gives the size of a snapshot or a demote, and the generation to hand to `kvloft_export`. It changes
/// nothing.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_export_size(
    cache: *const kvloft_cache,
    request: *const kvloft_export_request,
    out_info: *mut kvloft_export_info,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let reply = Reply::new(out_info, "out_info")?;
        let (cache, given) = (handle::shared(cache)?, self::request(request, "request")?);
        let (_, portion, encoding) = given.checked()?;
        let packing = match pool(given.pool, given.n_pages, given.state_size)? {
            Some(pool) => Packing::of_pages(pool, given.n_pages, encoding)?,
            None => Packing::of_opaque(given.state_size, encoding)?,
        };
        let sizing = cache.size_export(handle::shared(given.sequence)?, &portion, packing)?;
        reply.write(info(&sizing.envelope, sizing.generation));
        Ok(())
    })
}

/// Snapshots or demotes one space of a sequence into the caller's buffer. If the space has changed since it
/// was sized, that is `KVLOFT_ERROR_STALE`. Another operation on the space, or a step in progress, is
/// `KVLOFT_ERROR_BUSY`. A refusal writes nothing. One that fails or is cancelled leaves the sequence as it
/// was, and unspecified bytes in the buffer. The operation counts the bytes of the export.
///
/// Threads: any. Holds the pages for reading, keeps the sequence busy, and borrows the state, the buffer and
/// the event, until it returns or until `*out_op` has retired. Keeps no other pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_export(
    cache: *const kvloft_cache,
    request: *const kvloft_export_request,
    out_op: *mut *mut kvloft_op,
) -> kvloft_status {
    // SAFETY: the header's pointer rules; the loans end with the work.
    boundary(|| unsafe {
        clear_handle(out_op);
        let (cache, given) = (handle::shared(cache)?, self::request(request, "request")?);
        let ((motion, portion, encoding), sequence) = (given.checked()?, handle::shared(given.sequence)?);
        let state = match pool(given.pool, given.n_pages, given.state_size)? {
            Some(pool) => State::Pages(pool.read(page_numbers(given.pages, given.n_pages, "pages")?)?),
            None => State::Opaque(array(given.state.cast(), given.state_size, "state")?),
        };
        let buffer = writable(given.buffer, given.buffer_size, "buffer")?;
        let mut export =
            cache.begin_export(motion, (sequence, &portion), (encoding, given.generation), state, buffer)?;
        export.after = event(given.after_event);
        Launch {
            runner: &**cache,
            lane: Lane::Write,
            timeout_ms: given.timeout_ms,
            bytes_total: export.bytes(),
            out_op,
        }
        .run(cache, move |cache, control| cache.export(export, control))
    })
}

/// Reads and checks an export's envelope, which is its first `KVLOFT_ENVELOPE_BYTES`. The rest need not
/// follow.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_export_describe(
    buffer: *const c_void,
    buffer_size: usize,
    out_info: *mut kvloft_export_info,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let reply = Reply::new(out_info, "out_info")?;
        reply.write(info(&Envelope::read(array(buffer.cast(), buffer_size, "buffer")?)?, 0));
        Ok(())
    })
}

/// How much of an export `kvloft_export_describe` reads.
pub const KVLOFT_ENVELOPE_BYTES: usize = 256;
const _: () = assert!(KVLOFT_ENVELOPE_BYTES == Envelope::BYTES);

/// ---- Actions of a `kvloft_import_request`
///
/// Replaces all that the space has.
pub const KVLOFT_IMPORT_RESTORE: u32 = 0;
/// Brings back a range that was demoted.
pub const KVLOFT_IMPORT_PROMOTE: u32 = 1;

/// One space of a sequence, an export of it, and where the engine wants its state.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_import_request {
    pub struct_size: u32,
    pub timeout_ms: u32,
    pub sequence: *const kvloft_sequence,
    /// A `KVLOFT_IMPORT_*`.
    pub action: u32,
    /// Must be 0.
    pub flags: u32,
    pub space: u32,
    pub shard: u32,
    /// The range, in tokens, which must be the export's. If both are 0, it is taken from the export.
    pub first_token: usize,
    pub end_token: usize,
    /// As many pages as were exported, of any pool that lists the same elements in the same order.
    pub pool: *const kvloft_pool,
    pub pages: *const u32,
    pub n_pages: usize,
    /// In place of a pool, for a lossless export: room for exactly its state.
    pub state: *mut c_void,
    pub state_size: usize,
    /// The export. Bytes after its end are ignored.
    pub buffer: *const c_void,
    pub buffer_size: usize,
    /// As for a load: an event after the engine's last use of the pages, or NULL if that has finished.
    pub after_event: *mut c_void,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_import_request {}

/// Restores or promotes one space of a sequence from an export. Another sequence's export is
/// `KVLOFT_ERROR_MISMATCH`, and a changed one `KVLOFT_ERROR_DAMAGED`. All of it is verified before anything
/// is written, so an import that is refused, damaged, late or cancelled changes neither the sequence nor the
/// destination. Once it writes, no cancel or timeout stops it; if the pool's device or file then fails, the
/// sequence is left without that state. The operation counts the bytes written to the destination.
///
/// Threads: any. Holds the pages for writing, keeps the sequence busy, and borrows the state, the buffer and
/// the event, until it returns or until `*out_op` has retired. Keeps no other pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_import(
    cache: *const kvloft_cache,
    request: *const kvloft_import_request,
    out_op: *mut *mut kvloft_op,
) -> kvloft_status {
    // SAFETY: the header's pointer rules; the loans end with the work.
    boundary(|| unsafe {
        clear_handle(out_op);
        let (cache, given) = (handle::shared(cache)?, self::request(request, "request")?);
        ensure!(given.flags == 0, Unsupported, "request sets a flag that this version lacks");
        let motion = match given.action {
            KVLOFT_IMPORT_RESTORE => Motion::Restore,
            KVLOFT_IMPORT_PROMOTE => Motion::Promote,
            other => return Err(error!(Invalid, "action is {other}, which is no KVLOFT_IMPORT_*")),
        };
        let state = match pool(given.pool, given.n_pages, given.state_size)? {
            Some(pool) => State::Pages(pool.write(page_numbers(given.pages, given.n_pages, "pages")?)?),
            None => State::Opaque(writable(given.state, given.state_size, "state")?),
        };
        let portion = portion(given.space, given.shard, given.first_token, given.end_token);
        let export = array(given.buffer.cast(), given.buffer_size, "buffer")?;
        let mut import =
            cache.begin_import(motion, (handle::shared(given.sequence)?, &portion), export, state)?;
        import.after = event(given.after_event);
        Launch {
            runner: &**cache,
            lane: Lane::Read,
            timeout_ms: given.timeout_ms,
            bytes_total: import.bytes(),
            out_op,
        }
        .run(cache, move |cache, control| cache.import(import, control))
    })
}
