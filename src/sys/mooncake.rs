//! Mooncake's C API, `store_c.h`, loaded at run time. Any call may block for a minute or more.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    ops::Range,
    path::Path,
    ptr,
};

use libloading::Library;

use crate::{Result, error::error};

type Handle = *mut c_void;
type Text = *const c_char;

#[derive(Clone, Copy)]
pub struct Api {
    create: unsafe extern "C" fn() -> Handle,
    destroy: unsafe extern "C" fn(Handle),
    setup: unsafe extern "C" fn(Handle, Text, Text, u64, u64, Text, Text, Text) -> c_int,
    setup_with_tenant:
        Option<unsafe extern "C" fn(Handle, Text, Text, u64, u64, Text, Text, Text, Text) -> c_int>,
    register: unsafe extern "C" fn(Handle, *mut c_void, usize) -> c_int,
    unregister: unsafe extern "C" fn(Handle, *mut c_void) -> c_int,
    exists: unsafe extern "C" fn(Handle, *const Text, usize, *mut c_int) -> c_int,
    get: unsafe extern "C" fn(Handle, *const Text, *const usize, *const usize, usize, *mut i64) -> c_int,
    put: unsafe extern "C" fn(
        Handle,
        *const Text,
        *const usize,
        *const usize,
        usize,
        *const c_void,
        *mut c_int,
    ) -> c_int,
    remove: unsafe extern "C" fn(Handle, Text, c_int) -> c_int,
    remove_by_regex: unsafe extern "C" fn(Handle, Text, c_int) -> i64,
}

impl Api {
    /// The library is never unloaded, since its threads outlive its clients.
    pub fn load(path: &Path) -> Result<Self> {
        fn symbol<T: Copy>(library: &Library, path: &Path, name: &str) -> Result<T> {
            // SAFETY: each field's type is its symbol's declaration in `store_c.h`.
            let found = unsafe { library.get::<T>(format!("mooncake_store_{name}")) };
            found
                .map(|symbol| *symbol)
                .map_err(|_| error!(Invalid, "the library {path:?} has no mooncake_store_{name}"))
        }
        // SAFETY: the user named this library, and so trusts its initialisers.
        let library = unsafe { Library::new(path) }.map_err(|cause| {
            let cause = std::error::Error::source(&cause).unwrap_or(&cause);
            error!(Invalid, "cannot load the library {path:?}: {cause}")
        })?;
        let library = &*Box::leak(Box::new(library));
        Ok(Self {
            create: symbol(library, path, "create")?,
            destroy: symbol(library, path, "destroy")?,
            setup: symbol(library, path, "setup")?,
            setup_with_tenant: symbol(library, path, "setup_with_tenant").ok(),
            register: symbol(library, path, "register_buffer")?,
            unregister: symbol(library, path, "unregister_buffer")?,
            exists: symbol(library, path, "batch_is_exist")?,
            get: symbol(library, path, "batch_get_into")?,
            put: symbol(library, path, "batch_put_from")?,
            remove: symbol(library, path, "remove")?,
            remove_by_regex: symbol(library, path, "remove_by_regex")?,
        })
    }

    pub fn has_tenants(&self) -> bool {
        self.setup_with_tenant.is_some()
    }
}

pub const SETUP_HINT: &str = "check the options host, metadata, protocol and device, and Mooncake's log";

pub struct Setup<'a> {
    pub host: &'a CStr,
    pub metadata: &'a CStr,
    pub segment_bytes: u64,
    pub buffer_bytes: u64,
    pub protocol: &'a CStr,
    pub device: &'a CStr,
    pub master: &'a CStr,
    pub tenant: Option<&'a CStr>,
}

/// A key, and the addresses that its value moves to or from.
pub struct Transfer {
    pub key: CString,
    pub memory: Range<usize>,
}

/// What a call gives for every key when it fails as a whole.
const CALL_FAILED: i8 = -1;

/// Dropping it may take seconds.
pub struct Client {
    api: Api,
    handle: Handle,
}

// SAFETY: a Mooncake client takes calls from many threads at once.
unsafe impl Send for Client {}
// SAFETY: as above.
unsafe impl Sync for Client {}

impl Client {
    /// It blocks signals in the calling thread, so call it on one of kvloft's own.
    pub fn connect(api: Api, setup: &Setup<'_>) -> Result<Self> {
        let Setup { segment_bytes, buffer_bytes, .. } = *setup;
        let [host, metadata, protocol, device, master] =
            [setup.host, setup.metadata, setup.protocol, setup.device, setup.master].map(CStr::as_ptr);
        // SAFETY: the calls match the header, take a NULL handle, and keep none of the strings.
        let (client, code) = unsafe {
            let handle = (api.create)();
            let code = match setup.tenant.zip(api.setup_with_tenant) {
                Some((tenant, setup)) => setup(
                    handle,
                    host,
                    metadata,
                    segment_bytes,
                    buffer_bytes,
                    protocol,
                    device,
                    master,
                    tenant.as_ptr(),
                ),
                None => {
                    (api.setup)(handle, host, metadata, segment_bytes, buffer_bytes, protocol, device, master)
                }
            };
            (Self { api, handle }, code)
        };
        if code == 0 { Ok(client) } else { Err(error!(Io, "Mooncake's setup gave {code}; {SETUP_HINT}")) }
    }

    /// Safety: the memory stays mapped until it is unregistered or the client is dropped.
    pub unsafe fn register(&self, memory: &Range<usize>) -> i64 {
        // SAFETY: by this function's contract.
        unsafe {
            (self.api.register)(self.handle, ptr::with_exposed_provenance_mut(memory.start), memory.len())
        }
        .into()
    }

    pub fn unregister(&self, start: usize) {
        // SAFETY: the address is only looked up.
        unsafe { (self.api.unregister)(self.handle, ptr::with_exposed_provenance_mut(start)) };
    }

    /// For each key 1, 0 or an error code.
    pub fn exists<'a>(&self, keys: impl Iterator<Item = &'a CString>) -> Vec<i64> {
        let keys: Vec<_> = keys.map(|key| key.as_ptr()).collect();
        // SAFETY: both arrays have this length.
        codes(keys.len(), |out| unsafe { (self.api.exists)(self.handle, keys.as_ptr(), keys.len(), out) })
    }

    /// For each key its size or an error code. A repeated key is filled only once.
    ///
    /// Safety: the memory is writable. After some codes it stays in use until the client is dropped.
    pub unsafe fn get(&self, transfers: &[&Transfer]) -> Vec<i64> {
        let (keys, starts, sizes) = columns(transfers);
        // SAFETY: the arrays have one length; otherwise by this function's contract.
        codes(keys.len(), |out| unsafe {
            (self.api.get)(self.handle, keys.as_ptr(), starts.as_ptr(), sizes.as_ptr(), keys.len(), out)
        })
    }

    /// For each key 0 or an error code.
    ///
    /// Safety: the memory is readable. After some codes it stays in use until the client is dropped.
    pub unsafe fn put(&self, transfers: &[&Transfer]) -> Vec<i64> {
        let (keys, starts, sizes) = columns(transfers);
        // SAFETY: as in `get`. NULL is the default replication.
        codes(keys.len(), |out| unsafe {
            (self.api.put)(
                self.handle,
                keys.as_ptr(),
                starts.as_ptr(),
                sizes.as_ptr(),
                keys.len(),
                ptr::null(),
                out,
            )
        })
    }

    /// By force, since a plain removal skips what anyone has looked at in the last seconds.
    pub fn remove(&self, key: &CStr) -> i64 {
        // SAFETY: the call matches the header.
        unsafe { (self.api.remove)(self.handle, key.as_ptr(), 1) }.into()
    }

    /// By force. Gives a count or an error code.
    pub fn remove_matching(&self, regex: &CStr) -> i64 {
        // SAFETY: the call matches the header.
        unsafe { (self.api.remove_by_regex)(self.handle, regex.as_ptr(), 1) }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's own, and no call is running on it.
        unsafe { (self.api.destroy)(self.handle) };
    }
}

fn columns(transfers: &[&Transfer]) -> (Vec<Text>, Vec<usize>, Vec<usize>) {
    transfers.iter().map(|it| (it.key.as_ptr(), it.memory.start, it.memory.len())).collect()
}

fn codes<T: Copy + From<i8> + Into<i64>>(count: usize, call: impl FnOnce(*mut T) -> c_int) -> Vec<i64> {
    let mut codes = vec![T::from(CALL_FAILED); count];
    if count > 0 && call(codes.as_mut_ptr()) != 0 {
        codes.fill(CALL_FAILED.into());
    }
    codes.into_iter().map(Into::into).collect()
}
