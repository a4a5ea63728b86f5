//! Digests for identities and scopes.

use std::{
    ffi::{c_char, c_void},
    time::Duration,
};

use super::{
    args::{array, output, text},
    handle,
    op::timeout,
    status::{boundary, kvloft_status},
    store::kvloft_store,
};
use crate::{
    Result,
    key::Digest,
    op::Control,
    store::{Store, digest_file, digest_loaded_binary},
    sys::host::path_from_bytes,
};

/// A BLAKE3 hash.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_digest {
    pub bytes: [u8; 32],
}

/// The digest of some bytes, such as an image or a control vector.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_digest_bytes(
    data: *const c_void,
    size: usize,
    out_digest: *mut kvloft_digest,
) -> kvloft_status {
    boundary(|| {
        // SAFETY: the header's pointer rules.
        let (bytes, out) = unsafe { (array(data.cast(), size, "data")?, output(out_digest, "out_digest")?) };
        out.write(kvloft_digest { bytes: blake3::hash(bytes).into() });
        Ok(())
    })
}

/// Safety: the header's pointer rules.
unsafe fn remembered(
    store: *const kvloft_store,
    timeout_ms: u32,
    out_digest: *mut kvloft_digest,
    digest: impl FnOnce(Option<&Store>, &Control) -> Result<Digest>,
) -> kvloft_status {
    // SAFETY: by this function's contract.
    boundary(|| unsafe {
        let store = (!store.is_null()).then(|| handle::shared(store)).transpose()?;
        let out = output(out_digest, "out_digest")?;
        let control = Control::new(timeout(timeout_ms).unwrap_or(Duration::from_secs(3600)));
        out.write(kvloft_digest { bytes: digest(store, &control)? });
        Ok(())
    })
}

/// The digest of a file's contents. A `store`, which may be NULL, remembers it until the file changes, so
/// that a restart does not read the file again. A timeout of 0 is an hour here.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_digest_file(
    store: *const kvloft_store,
    path: *const c_char,
    timeout_ms: u32,
    out_digest: *mut kvloft_digest,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    unsafe {
        remembered(store, timeout_ms, out_digest, |store, control| {
            digest_file(store, path_from_bytes(text(path, "path")?), control)
        })
    }
}

/// As `kvloft_digest_file`, for the program or shared library that is loaded at `address`. One whose file
/// was replaced after it was loaded is `KVLOFT_ERROR_MISMATCH`.
///
/// Threads: any. Keeps no pointer, and does not read through `address`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_digest_loaded_binary(
    store: *const kvloft_store,
    address: *const c_void,
    timeout_ms: u32,
    out_digest: *mut kvloft_digest,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    unsafe {
        remembered(store, timeout_ms, out_digest, |store, control| {
            digest_loaded_binary(store, address.addr(), control)
        })
    }
}
