//! The replica handle.

use super::{
    args::{self, Growable, Reply},
    filter::seed_or_default,
    handle::{self, Handle},
    routing::{self, kvloft_prompt},
    status::{boundary, kvloft_status},
};
use crate::index::filter::{LaneMatches, Replica};

/// Copies of other sites' filters, one in each lane.
pub struct kvloft_replica;

impl Handle for kvloft_replica {
    type Value = Replica;
    const NAME: &'static str = "replica";
}

/// How many filters one replica holds.
pub const KVLOFT_REPLICA_LANES: usize = 16;

/// Opens a replica with every lane offline. `seed` is the filters', and 0 means Dynamo's.
///
/// Threads: any. Keeps no pointer. End `*out_replica` with `kvloft_replica_close`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_replica_open(
    block_tokens: u32,
    seed: u64,
    out_replica: *mut *mut kvloft_replica,
) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let out_replica = unsafe { args::new_handle(out_replica, "out_replica") }?;
        *out_replica = handle::create(Replica::new(block_tokens as usize, seed_or_default(seed))?);
        Ok(())
    })
}

/// Frees a replica.
///
/// Threads: any, as the handle's only user. Takes `replica`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_replica_close(replica: *mut kvloft_replica) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe { handle::take(replica).map(drop) })
}

/// Gives a lane a message from `kvloft_filter_publish`. One that it has seen is ignored. A gap
/// (`KVLOFT_ERROR_STALE`) or a bad message takes this lane offline until it gets a snapshot. So does a NULL
/// message of size 0, without an error.
///
/// Threads: any; a query never sees half a message. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_replica_apply(
    replica: *const kvloft_replica,
    lane: u32,
    message: *const u8,
    size: usize,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let replica = handle::shared(replica)?;
        if message.is_null() && size == 0 {
            return replica.retire(lane as usize);
        }
        replica.apply(lane as usize, args::array(message, size, "message")?)
    })
}

/// How much of a prompt each of a replica's lanes has.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_lane_matches {
    pub struct_size: u32,
    /// A bit for each lane that is online.
    pub online: u32,
    /// Leading blocks that each lane has; 0 where it is offline.
    pub blocks: [u32; KVLOFT_REPLICA_LANES],
}

// SAFETY: integers without padding.
unsafe impl Growable for kvloft_lane_matches {}

/// The longest prefix in each lane. About one answer in 10,000 is a block too long. Allocates nothing.
///
/// Threads: any; queries do not block each other. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_replica_query(
    replica: *const kvloft_replica,
    prompt: *const kvloft_prompt,
    out_matches: *mut kvloft_lane_matches,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let reply = Reply::new(out_matches, "out_matches")?;
        let LaneMatches { online, blocks } = handle::shared(replica)?.query(routing::prompt(prompt)?)?;
        reply.write(kvloft_lane_matches { struct_size: 0, online, blocks });
        Ok(())
    })
}
