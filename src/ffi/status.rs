//! Status codes, the last error, and the one panic guard.

use std::{
    cell::RefCell,
    ffi::{CString, c_char},
    panic::{AssertUnwindSafe, catch_unwind, set_hook},
    sync::Once,
};

use crate::{Error, ErrorKind, Result};

/// `KVLOFT_OK` or a `KVLOFT_ERROR_*` code. `kvloft_last_error` names the cause. A miss is not an error.
pub type kvloft_status = i32;

/// ---- Status codes
pub const KVLOFT_OK: kvloft_status = 0;
/// An argument, URL or input is malformed. Nothing was changed.
pub const KVLOFT_ERROR_INVALID: kvloft_status = 1;
/// Input is past a stated limit.
pub const KVLOFT_ERROR_LIMIT: kvloft_status = 2;
/// This version cannot do what was asked.
pub const KVLOFT_ERROR_UNSUPPORTED: kvloft_status = 3;
/// Something is in use. Trying again later may work.
pub const KVLOFT_ERROR_BUSY: kvloft_status = 4;
/// The deadline passed.
pub const KVLOFT_ERROR_TIMEOUT: kvloft_status = 5;
/// The caller cancelled the operation.
pub const KVLOFT_ERROR_CANCELLED: kvloft_status = 6;
/// The operating system refused or failed.
pub const KVLOFT_ERROR_IO: kvloft_status = 7;
/// The file system or memory is full.
pub const KVLOFT_ERROR_NO_SPACE: kvloft_status = 8;
/// Stored bytes failed their check.
pub const KVLOFT_ERROR_DAMAGED: kvloft_status = 9;
/// Stored data has another format version, or other settings than were asked for. It was left untouched.
pub const KVLOFT_ERROR_MISMATCH: kvloft_status = 10;
/// The id was released already, or the handle was inherited through fork.
pub const KVLOFT_ERROR_STALE: kvloft_status = 11;
/// A fault in kvloft itself.
pub const KVLOFT_ERROR_INTERNAL: kvloft_status = 12;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The message of the calling thread's last failed call, or "". Never NULL.
///
/// Threads: any. The text is kvloft's, and lasts until the same thread's next failed call.
#[unsafe(no_mangle)]
pub extern "C" fn kvloft_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub(super) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

#[cold]
pub(super) fn report(error: &Error) -> kvloft_status {
    // A call from a thread-local destructor may find the slot gone. It still gets its code.
    let _ = LAST_ERROR.try_with(|message| message.replace(c_string(&error.to_string())));
    match error.kind() {
        ErrorKind::Invalid => KVLOFT_ERROR_INVALID,
        ErrorKind::Limit => KVLOFT_ERROR_LIMIT,
        ErrorKind::Unsupported => KVLOFT_ERROR_UNSUPPORTED,
        ErrorKind::Busy => KVLOFT_ERROR_BUSY,
        ErrorKind::Timeout => KVLOFT_ERROR_TIMEOUT,
        ErrorKind::Cancelled => KVLOFT_ERROR_CANCELLED,
        ErrorKind::Io => KVLOFT_ERROR_IO,
        ErrorKind::NoSpace => KVLOFT_ERROR_NO_SPACE,
        ErrorKind::Damaged => KVLOFT_ERROR_DAMAGED,
        ErrorKind::Mismatch => KVLOFT_ERROR_MISMATCH,
        ErrorKind::Stale => KVLOFT_ERROR_STALE,
        ErrorKind::Internal => KVLOFT_ERROR_INTERNAL,
    }
}

/// Runs the body of an export. No panic gets past it, and none is printed.
#[inline]
pub(super) fn boundary(body: impl FnOnce() -> Result<()>) -> kvloft_status {
    static QUIET: Once = Once::new();
    // Both libraries carry their own copy of std, so this hook is not the host's.
    let guarded = || {
        QUIET.call_once(|| set_hook(Box::new(|panic| tracing::error!("{panic}"))));
        body()
    };
    match catch_unwind(AssertUnwindSafe(guarded)).unwrap_or_else(|panic| Err(Error::from_panic(&*panic))) {
        Ok(()) => KVLOFT_OK,
        Err(error) => report(&error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_with_its_message() {
        // The other tests still need theirs printed.
        let hook = std::panic::take_hook();
        let status = boundary(|| panic!("planned"));
        set_hook(hook);
        assert_eq!(status, KVLOFT_ERROR_INTERNAL);
        assert!(LAST_ERROR.with_borrow(|message| message.to_string_lossy().contains("planned")));
    }
}
