//! Mooncake's error codes, from its `types.h`.

use crate::{Error, error::error};

pub const NO_SPACE: i64 = -200;
/// For a get, the buffer is too small.
pub const INVALID: i64 = -600;
/// Another writer's put is still in progress.
pub const NOT_READY: i64 = -703;
pub const NOT_FOUND: i64 = -704;
pub const ALREADY_THERE: i64 = -705;
const LEASE_EXPIRED: i64 = -707;
const TRANSFER_FAILED: i64 = -800;
const RPC_FAILED: i64 = -900;
const RPC_TIMEOUT: i64 = -901;

/// Whether a code arises only before a transfer starts or after it has ended.
pub fn is_retired(code: i64) -> bool {
    let known =
        [NO_SPACE, INVALID, NOT_READY, NOT_FOUND, ALREADY_THERE, LEASE_EXPIRED, RPC_FAILED, RPC_TIMEOUT];
    code >= 0 || known.contains(&code)
}

pub fn failure(code: i64) -> Error {
    let meaning = match code {
        LEASE_EXPIRED => "the lease ran out during the read",
        TRANSFER_FAILED => "the transfer failed; a segment's owner may be dead or frozen",
        RPC_FAILED => "the master cannot be reached",
        RPC_TIMEOUT => "the master did not answer",
        _ => "see its log",
    };
    error!(Io, "Mooncake gave {code}: {meaning}")
}
