//! Opaque handles: a boxed value that knows which process made it.

use crate::{
    Result,
    error::{ensure, error},
    sys::fork::Process,
};

/// An opaque C type, and the core value that a pointer to it stands for.
pub(super) trait Handle: Sized {
    type Value;
    /// The handle's name in error messages.
    const NAME: &'static str;
}

struct Boxed<T> {
    process: Process,
    value: T,
}

pub(super) fn create<H: Handle>(value: H::Value) -> *mut H {
    Box::into_raw(Box::new(Boxed { process: Process::current(), value })).cast()
}

/// Safety: `handle` is NULL or came from `create` and is live.
unsafe fn checked<H: Handle>(handle: *const H) -> Result<*mut Boxed<H::Value>> {
    let boxed = handle.cast::<Boxed<H::Value>>().cast_mut();
    if boxed.is_null() {
        return Err(error!(Invalid, "{} is NULL", H::NAME));
    }
    // SAFETY: it is live, by this function's contract.
    let process = unsafe { (*boxed).process };
    ensure!(
        process.is_current(),
        Stale,
        "this {} was inherited through fork; open a new one in the child",
        H::NAME
    );
    Ok(boxed)
}

/// Safety: `handle` is NULL or stays live for `'a`.
pub(super) unsafe fn shared<'a, H: Handle>(handle: *const H) -> Result<&'a H::Value>
where
    H::Value: Sync,
{
    // SAFETY: by this function's contract.
    unsafe { Ok(&(*checked(handle)?).value) }
}

/// Safety: `handle` is NULL or stays live for `'a`, with no other user.
pub(super) unsafe fn exclusive<'a, H: Handle>(handle: *mut H) -> Result<&'a mut H::Value> {
    // SAFETY: by this function's contract.
    unsafe { Ok(&mut (*checked(handle)?).value) }
}

/// Ends a handle, and gives `None` for NULL. An inherited one is leaked: what it holds is the parent's.
///
/// Safety: `handle` is NULL or live, and is not used again.
pub(super) unsafe fn take<H: Handle>(handle: *mut H) -> Result<Option<H::Value>>
where
    H::Value: Send,
{
    if handle.is_null() {
        return Ok(None);
    }
    // SAFETY: `create` made the box, and the caller gives it up.
    unsafe { Ok(Some(Box::from_raw(checked(handle)?).value)) }
}
