//! The recorder's calls in `kvloft.h`, in safe wrappers that panic on an error.

use std::{
    ffi::{CStr, CString, c_char, c_void},
    ptr::null,
};

use tempfile::TempDir;

const PATIENCE_MS: u32 = 60_000;

#[derive(Clone, Copy)]
pub enum Level {
    Basic = 0,
    Full = 1,
}

#[repr(C)]
struct Options {
    struct_size: u32,
    level: u32,
    label: *const c_char,
    max_bytes: u64,
}

type Each = extern "C" fn(count: &mut usize, record: *const c_void) -> i32;

#[link(name = "kvloft")]
unsafe extern "C" {
    fn kvloft_records_start(path: *const c_char, options: &Options) -> i32;
    fn kvloft_records_flush(timeout_ms: u32) -> i32;
    fn kvloft_records_stop(timeout_ms: u32) -> i32;
    fn kvloft_records_mark(name: *const c_char, detail: *const c_char, duration_ns: u64) -> i32;
    fn kvloft_records_read(
        path: *const c_char,
        kind: *const c_char,
        session: u64,
        each: Each,
        count: &mut usize,
        skipped: &mut u64,
    ) -> i32;
    fn kvloft_records_prune(path: *const c_char, keep: u64, pruned: &mut u64) -> i32;
}

pub fn flush() {
    call!(kvloft_records_flush(PATIENCE_MS));
}

pub fn stop() {
    call!(kvloft_records_stop(PATIENCE_MS));
}

pub fn mark() {
    call!(kvloft_records_mark(c"mark".as_ptr(), null(), 0));
}

/// A records file in a directory of its own.
pub struct File {
    path: CString,
    _directory: TempDir,
}

impl File {
    pub fn new() -> Self {
        let directory = TempDir::new().expect("a temporary directory");
        let path = directory.path().join("records").into_os_string().into_encoded_bytes();
        Self { path: CString::new(path).expect("a path has no NUL"), _directory: directory }
    }

    /// A limit of 0 is the default.
    pub fn start(&self, level: Level, max_bytes: u64) {
        let (struct_size, level) = (size_of::<Options>() as u32, level as u32);
        call!(kvloft_records_start(
            self.path.as_ptr(),
            &Options { struct_size, level, label: null(), max_bytes }
        ));
    }

    pub fn count(&self, kind: &CStr) -> usize {
        extern "C" fn each(count: &mut usize, _: *const c_void) -> i32 {
            *count += 1;
            0
        }
        let mut count = 0;
        call!(kvloft_records_read(self.path.as_ptr(), kind.as_ptr(), 0, each, &mut count, &mut 0));
        count
    }

    pub fn prune(&self, keep: u64) -> u64 {
        let mut pruned = 0;
        call!(kvloft_records_prune(self.path.as_ptr(), keep, &mut pruned));
        pruned
    }
}
