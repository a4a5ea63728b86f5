//! The index handle.

use std::ffi::{c_char, c_void};

use super::{
    args::{self, Growable, Reply},
    filter::kvloft_filter,
    handle::{self, Handle},
    routing::{self, deliver, kvloft_bytes_fn, kvloft_prompt, room},
    status::{boundary, kvloft_status},
};
use crate::{
    Result,
    error::{ensure, error},
    event::{Tier, Worker},
    index::{Index, Options, Outcome, Overlap, Position},
};

/// Knows which worker holds how much of a prompt. Writes take turns, and queries go on beside them.
pub struct kvloft_index;

impl Handle for kvloft_index {
    type Value = Index;
    const NAME: &'static str = "index";
}

/// One engine process, or one data-parallel rank of it. Any numbers will do.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_worker {
    pub id: u64,
    pub rank: u32,
}

impl From<kvloft_worker> for Worker {
    fn from(kvloft_worker { id, rank }: kvloft_worker) -> Self {
        Self { id, rank }
    }
}

/// ---- Where a worker keeps a block: the `tier` of the index's calls. Each has its own block ids.
pub const KVLOFT_INDEX_DEVICE: u32 = 0;
pub const KVLOFT_INDEX_HOST: u32 = 1;
pub const KVLOFT_INDEX_DISK: u32 = 2;
/// For `kvloft_index_clear`.
pub const KVLOFT_INDEX_ALL_TIERS: u32 = 0xFFFF_FFFF;
/// For `kvloft_index_remove_worker`.
pub const KVLOFT_INDEX_ALL_RANKS: u32 = 0xFFFF_FFFF;

#[inline]
fn tier(tier: u32) -> Result<Tier> {
    match tier {
        KVLOFT_INDEX_DEVICE => Ok(Tier::Device),
        KVLOFT_INDEX_HOST => Ok(Tier::Host),
        KVLOFT_INDEX_DISK => Ok(Tier::Disk),
        _ => Err(error!(Invalid, "the tier is {tier}, which is not device, host or disk")),
    }
}

/// ---- A flag of `kvloft_index_options`
///
/// An id that is stored twice must be removed twice. Without this, a worker's blocks are a set.
pub const KVLOFT_INDEX_COUNT_COPIES: u32 = 1;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_index_options {
    pub struct_size: u32,
    /// The engines' block size. Required.
    pub block_tokens: u32,
    /// An insert that could take the index past this is refused. 0 means 4 GiB.
    pub max_bytes: u64,
    /// NULL, or a filter to keep up to date with the workers' device blocks. It may be closed first.
    pub filter: *const kvloft_filter,
    /// NULL, or bytes from `kvloft_index_dump` to start with.
    pub dump: *const u8,
    pub dump_size: usize,
    /// `KVLOFT_INDEX_COUNT_COPIES` or 0.
    pub flags: u32,
    pub reserved: u32,
}

// SAFETY: integers and pointers without padding, and zeros are the defaults.
unsafe impl Growable for kvloft_index_options {}

/// Opens an index, empty or from a dump.
///
/// Threads: any. Keeps no pointer. End `*out_index` with `kvloft_index_close`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_index_open(
    options: *const kvloft_index_options,
    out_index: *mut *mut kvloft_index,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let out_index = args::new_handle(out_index, "out_index")?;
        let given = args::request(options, "options")?;
        let is_known = given.flags <= KVLOFT_INDEX_COUNT_COPIES && given.reserved == 0;
        ensure!(is_known, Unsupported, "options has unknown flags");
        let mut options = Options::new(given.block_tokens as usize);
        options.count_copies = given.flags == KVLOFT_INDEX_COUNT_COPIES;
        if given.max_bytes > 0 {
            options.max_bytes = given.max_bytes as usize;
        }
        if !given.filter.is_null() {
            options.filter = Some(handle::shared(given.filter)?.clone());
        }
        *out_index = handle::create(if given.dump.is_null() && given.dump_size == 0 {
            Index::new(options)?
        } else {
            Index::load(options, args::array(given.dump, given.dump_size, "dump")?)?
        });
        Ok(())
    })
}

/// Frees an index, and takes its blocks out of its filter.
///
/// Threads: any, as the handle's only user. Takes `index`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_index_close(index: *mut kvloft_index) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe { handle::take(index).map(drop) })
}

/// Records that a worker holds a chain of blocks, with one id for each. `parent` points to the id of the
/// block before them, on any tier, or is NULL if they start a prompt. An id that named another block moves.
/// Tokens with no salt take their parent's.
///
/// An unknown parent, a block that is its own parent, and blocks that do not fit the ids are
/// `KVLOFT_ERROR_INVALID`. Reaching `max_bytes` is `KVLOFT_ERROR_NO_SPACE`. Neither changes any block.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_index_insert(
    index: *const kvloft_index,
    worker: kvloft_worker,
    tier: u32,
    parent: *const u64,
    ids: *const u64,
    n_ids: usize,
    blocks: *const kvloft_prompt,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let parent = args::array(parent, usize::from(!parent.is_null()), "parent")?.first().copied();
        let ids = args::array(ids, n_ids, "ids")?;
        handle::shared(index)?.insert(worker.into(), self::tier(tier)?, parent, ids, routing::prompt(blocks)?)
    })
}

/// Records that a worker no longer holds these blocks on a tier. Their descendants stay, and count again
/// once the hole is filled. Unknown ids are counted, and are no error.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_index_remove(
    index: *const kvloft_index,
    worker: kvloft_worker,
    tier: u32,
    ids: *const u64,
    n_ids: usize,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        handle::shared(index)?.remove(worker.into(), self::tier(tier)?, args::array(ids, n_ids, "ids")?)
    })
}

/// Forgets a worker's blocks on one tier, or on `KVLOFT_INDEX_ALL_TIERS`. Its sequence number stays.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_index_clear(
    index: *const kvloft_index,
    worker: kvloft_worker,
    tier: u32,
) -> kvloft_status {
    boundary(|| {
        let tiers: &[Tier] = if tier == KVLOFT_INDEX_ALL_TIERS { &Tier::ALL } else { &[self::tier(tier)?] };
        // SAFETY: the header's pointer rules.
        unsafe { handle::shared(index) }?.clear(worker.into(), tiers)
    })
}

/// Forgets a worker's blocks and its sequence number. Its rank may be `KVLOFT_INDEX_ALL_RANKS`.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_index_remove_worker(
    index: *const kvloft_index,
    worker: kvloft_worker,
) -> kvloft_status {
    let rank = (worker.rank != KVLOFT_INDEX_ALL_RANKS).then_some(worker.rank);
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe { handle::shared(index) }?.remove_worker(worker.id, rank))
}

/// ---- Modes of `kvloft_index_apply`
///
/// `sequence` is the publisher's number for the batch, counted from 0.
pub const KVLOFT_BATCH_NUMBERED: u32 = 0;
/// The transport loses nothing and has no numbers; `sequence` is ignored.
pub const KVLOFT_BATCH_UNNUMBERED: u32 = 1;
/// What the worker held is forgotten, and its stream goes on from `sequence`.
pub const KVLOFT_BATCH_RESTART: u32 = 2;

/// ---- What became of a batch of events: `kvloft_batch_report.outcome`
pub const KVLOFT_OUTCOME_APPLIED: u32 = 0;
/// The batch's number was passed already, so nothing changed.
pub const KVLOFT_OUTCOME_REPEATED: u32 = 1;
/// Batches are missing, so nothing changed. Replay them from `next_sequence`, or else give this one again
/// with `KVLOFT_BATCH_RESTART`.
pub const KVLOFT_OUTCOME_GAP: u32 = 2;

/// What `kvloft_index_apply` made of a batch.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_batch_report {
    pub struct_size: u32,
    /// `KVLOFT_OUTCOME_*`.
    pub outcome: u32,
    /// The number of the batch that this worker should send next.
    pub next_sequence: u64,
    /// The batch's own rank if it names one, or else the caller's.
    pub rank: u32,
    pub applied_events: u32,
    /// Of an unknown kind, or about other cache groups or shared storage.
    pub skipped_events: u32,
    pub rejected_events: u32,
    /// Names the first rejected event and its fault; otherwise "".
    pub first_rejection: [c_char; 160],
}

// SAFETY: integers without padding.
unsafe impl Growable for kvloft_batch_report {}

/// Takes one msgpack batch of KV events, as vLLM or SGLang published it. `mode` is a `KVLOFT_BATCH_*`.
/// A bad event costs only itself. A batch that cannot be read at all is `KVLOFT_ERROR_INVALID`.
///
/// Threads: any, but one worker's batches must come in order. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_index_apply(
    index: *const kvloft_index,
    worker: kvloft_worker,
    mode: u32,
    sequence: u64,
    payload: *const u8,
    size: usize,
    out_report: *mut kvloft_batch_report,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let reply = Reply::new(out_report, "out_report")?;
        let position = match mode {
            KVLOFT_BATCH_NUMBERED => Position::Numbered(sequence),
            KVLOFT_BATCH_UNNUMBERED => Position::Unnumbered,
            KVLOFT_BATCH_RESTART => Position::Restart(sequence),
            _ => return Err(error!(Invalid, "mode is {mode}, which is no KVLOFT_BATCH_* mode")),
        };
        let report =
            handle::shared(index)?.apply(worker.into(), position, args::array(payload, size, "payload")?)?;
        let cause = report.first_rejection.map(|error| error.to_string()).unwrap_or_default();
        let mut first_rejection = [0; 160];
        first_rejection[..159].iter_mut().zip(cause.bytes()).for_each(|(to, byte)| *to = byte as c_char);
        reply.write(kvloft_batch_report {
            struct_size: 0,
            outcome: match report.outcome {
                Outcome::Applied => KVLOFT_OUTCOME_APPLIED,
                Outcome::Repeated => KVLOFT_OUTCOME_REPEATED,
                Outcome::Gap => KVLOFT_OUTCOME_GAP,
            },
            next_sequence: report.next_sequence,
            rank: report.worker.rank,
            applied_events: report.applied as u32,
            skipped_events: report.skipped as u32,
            rejected_events: report.rejected as u32,
            first_rejection,
        });
        Ok(())
    })
}

/// How many leading blocks of a prompt one worker holds. Each count includes the one before it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_overlap {
    pub worker_id: u64,
    pub rank: u32,
    /// On its device.
    pub device_blocks: u32,
    /// On its device or in host memory.
    pub host_blocks: u32,
    /// On any of its tiers.
    pub disk_blocks: u32,
}

const _: () = assert!(size_of::<kvloft_overlap>() == size_of::<Overlap>());

/// Lists the workers that hold a prompt's first block, in order of id and rank. `*out_count` is their
/// number; more than `capacity` is `KVLOFT_ERROR_LIMIT`. Hashes only as far as the match goes, and
/// allocates nothing.
///
/// Threads: any; queries do not block each other. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_index_query(
    index: *const kvloft_index,
    prompt: *const kvloft_prompt,
    out_overlaps: *mut kvloft_overlap,
    capacity: usize,
    out_count: *mut usize,
) -> kvloft_status {
    // SAFETY: the header's pointer rules. The two overlap structs have one layout.
    boundary(|| unsafe {
        let out_count = args::output(out_count, "out_count")?.write(0);
        let rows = room(out_overlaps.cast::<Overlap>(), capacity, "out_overlaps")?;
        *out_count = handle::shared(index)?.query(routing::prompt(prompt)?, rows)?;
        ensure!(
            *out_count <= capacity,
            Limit,
            "{out_count} workers hold the prompt, and capacity is {capacity}"
        );
        Ok(())
    })
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_index_stats {
    pub struct_size: u32,
    /// These five are one worker's, if one was named.
    pub workers: u32,
    pub device_blocks: u64,
    pub host_blocks: u64,
    pub disk_blocks: u64,
    /// 0 unless a worker was named.
    pub next_sequence: u64,
    /// The memory that counts towards `max_bytes`.
    pub bytes: u64,
    /// Device blocks that the filter has no room for at present.
    pub filter_omitted_blocks: u64,
    /// Rejected events and inserts, by cause, since the index was opened.
    pub malformed_events: u64,
    pub own_parent_events: u64,
    pub unknown_parent_events: u64,
    pub misfit_events: u64,
    pub over_limit_events: u64,
    pub skipped_events: u64,
    /// Ids that were removed and not held.
    pub unknown_removals: u64,
    pub unreadable_batches: u64,
    pub repeated_batches: u64,
    pub gaps: u64,
}

// SAFETY: integers without padding.
unsafe impl Growable for kvloft_index_stats {}

/// Sizes and counters. `worker` is NULL for all workers together.
///
/// Threads: any; it takes its turn with the writes. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_index_get_stats(
    index: *const kvloft_index,
    worker: *const kvloft_worker,
    out_stats: *mut kvloft_index_stats,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let reply = Reply::new(out_stats, "out_stats")?;
        let worker = args::array(worker, usize::from(!worker.is_null()), "worker")?.first();
        let stats = handle::shared(index)?.stats(worker.map(|&worker| worker.into()))?;
        let [device_blocks, host_blocks, disk_blocks] = stats.blocks.map(|blocks| blocks as u64);
        let counters = stats.counters;
        let [malformed_events, own_parent_events, unknown_parent_events, misfit_events, over_limit_events] =
            counters.rejected;
        reply.write(kvloft_index_stats {
            struct_size: 0,
            workers: stats.workers as u32,
            device_blocks,
            host_blocks,
            disk_blocks,
            next_sequence: stats.next_sequence,
            bytes: stats.bytes as u64,
            filter_omitted_blocks: stats.filter_omitted_blocks as u64,
            malformed_events,
            own_parent_events,
            unknown_parent_events,
            misfit_events,
            over_limit_events,
            skipped_events: counters.skipped_events,
            unknown_removals: counters.unknown_removals,
            unreadable_batches: counters.unreadable_batches,
            repeated_batches: counters.repeated_batches,
            gaps: counters.gaps,
        });
        Ok(())
    })
}

/// Gives `sink` every worker's blocks and sequence number, as of one moment between two writes.
/// `kvloft_index_open` loads them.
///
/// Threads: any; writes wait while it is made, and queries go on. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_index_dump(
    index: *const kvloft_index,
    sink: kvloft_bytes_fn,
    user: *mut c_void,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe { deliver(sink, user, || handle::shared(index)?.dump().map(Some)) })
}
