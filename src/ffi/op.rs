//! The operation handle, and the choice between blocking and submitting.

use std::{sync::Arc, time::Duration};

use super::{
    args::{Growable, Reply, output},
    handle::{self, Handle},
    status::{boundary, kvloft_status, report},
};
use crate::{
    Result,
    cache::Cache,
    error::ensure,
    op::{Control, Lane, Operation, Queue, Until},
    store::Store,
};

/// Work in flight. A call that takes `out_op` blocks when that is NULL, and otherwise submits the work:
/// it then borrows everything that it was given until the operation has retired. A submit does no IO,
/// and is all or nothing: a full queue is `KVLOFT_ERROR_BUSY`.
pub struct kvloft_op;

impl Handle for kvloft_op {
    type Value = Arc<Operation>;
    const NAME: &'static str = "op";
}

/// How far an operation has come. Its results are final once it is done, and its memory is free once it has
/// retired.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_op_state {
    pub struct_size: u32,
    /// What the blocking call would have returned, once `done` is 1. `kvloft_last_error` names the cause.
    pub status: kvloft_status,
    /// 1 once the status and the results are final.
    pub done: u32,
    /// 1 once kvloft no longer uses the caller's memory, whatever the status.
    pub retired: u32,
    pub bytes_moved: u64,
    pub bytes_total: u64,
}

// SAFETY: integers only, with no padding.
unsafe impl Growable for kvloft_op_state {}

/// `None` for 0, which asks for the default.
pub(super) fn timeout(timeout_ms: u32) -> Option<Duration> {
    (timeout_ms != 0).then(|| Duration::from_millis(timeout_ms.into()))
}

/// What has a default timeout, and threads for submitted work.
pub(super) trait Runner {
    fn control(&self, timeout: Option<Duration>) -> Control;
    fn queue(&self) -> &Queue;
}

impl Runner for Store {
    fn control(&self, timeout: Option<Duration>) -> Control {
        self.control(timeout)
    }

    fn queue(&self) -> &Queue {
        self.queue()
    }
}

impl Runner for Cache {
    fn control(&self, timeout: Option<Duration>) -> Control {
        self.control(timeout)
    }

    fn queue(&self) -> &Queue {
        self.queue()
    }
}

/// How a caller wants work done.
pub(super) struct Launch<'a> {
    pub runner: &'a dyn Runner,
    pub lane: Lane,
    pub timeout_ms: u32,
    pub bytes_total: u64,
    pub out_op: *mut *mut kvloft_op,
}

impl Launch<'_> {
    /// `owner` is cloned only if the work outlives the call.
    ///
    /// Safety: `out_op` is NULL or writable.
    pub(super) unsafe fn run<T: Clone + Send + 'static>(
        self,
        owner: &T,
        work: impl FnOnce(&T, &Control) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let control = self.runner.control(timeout(self.timeout_ms));
        if self.out_op.is_null() {
            return work(owner, &control);
        }
        // SAFETY: by this function's contract.
        let (out_op, owner) = (unsafe { output(self.out_op, "out_op") }?, owner.clone());
        let operation = self
            .runner
            .queue()
            .submit(self.lane, control, self.bytes_total, move |control| work(&owner, control))?;
        out_op.write(handle::create(operation));
        Ok(())
    }
}

/// Safety: the header's pointer rules.
unsafe fn wait(
    op: *const kvloft_op,
    until: Until,
    wait_ms: u32,
    out_state: *mut kvloft_op_state,
) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let (operation, reply) = unsafe { (handle::shared(op)?, Reply::new(out_state, "out_state")?) };
        let progress = operation.wait(until, Duration::from_millis(wait_ms.into()));
        reply.write(kvloft_op_state {
            struct_size: 0,
            status: progress.result.as_ref().and_then(|result| result.as_ref().err()).map_or(0, report),
            done: progress.result.is_some().into(),
            retired: progress.retired.into(),
            bytes_moved: progress.bytes_moved,
            bytes_total: progress.bytes_total,
        });
        Ok(())
    })
}

/// Waits until the operation has retired or `wait_ms` has passed, and fills in `out_state`. A wait of 0
/// polls. It fails only for a bad argument: the work's own status is in the state.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_op_wait(
    op: *const kvloft_op,
    wait_ms: u32,
    out_state: *mut kvloft_op_state,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    unsafe { wait(op, Until::Retired, wait_ms, out_state) }
}

/// As `kvloft_op_wait`, but only until the operation is done, which its timeout bounds. A batch that works
/// in place on Mooncake may retire a minute later, and only the memory of its items is in use till then.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_op_wait_done(
    op: *const kvloft_op,
    wait_ms: u32,
    out_state: *mut kvloft_op_state,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    unsafe { wait(op, Until::Done, wait_ms, out_state) }
}

/// Asks the operation to stop, and returns at once. Its memory is in use until it has retired.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_op_cancel(op: *const kvloft_op) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe { handle::shared(op) }.map(|operation| operation.cancel()))
}

/// Frees an operation that has retired. One that has not is `KVLOFT_ERROR_BUSY` and stays valid, so that
/// the caller never loses track of its memory.
///
/// Threads: any, as the handle's only user. Takes `op` if it succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_op_free(op: *mut kvloft_op) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let may_go = op.is_null() || handle::shared(op)?.wait(Until::Retired, Duration::ZERO).retired;
        ensure!(may_go, Busy, "the operation has not retired; cancel it and wait");
        handle::take(op).map(drop)
    })
}
