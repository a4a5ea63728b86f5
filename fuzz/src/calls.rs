//! Sequences of C calls. They are made in C++, against the real header: see `fuzz/calls`.

use std::{
    ffi::{CString, c_char},
    os::unix::ffi::OsStrExt,
    panic, ptr,
    sync::Once,
};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Target;

unsafe extern "C" {
    fn make_calls(input: *const u8, size: usize, directory: *const c_char) -> i32;
    fn kvloft_op_cancel(op: *const ()) -> i32;
}

/// The first C call silences panics. Here kvloft shares its std with the fuzzer, which must hear of them.
fn keep_the_panic_hook() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let hook = panic::take_hook();
        // SAFETY: NULL is refused.
        unsafe { kvloft_op_cancel(ptr::null()) };
        panic::set_hook(hook);
    });
}

/// Gives how many reads were hits.
fn hits(input: &[u8]) -> i32 {
    keep_the_panic_hook();
    let directory = tempfile::TempDir::new_in("/dev/shm").unwrap();
    let path = CString::new(directory.path().as_os_str().as_bytes()).unwrap();
    // SAFETY: it reads the input and the path, and keeps neither.
    let hits = unsafe { make_calls(input.as_ptr(), input.len(), path.as_ptr()) };
    assert!(hits >= 0, "a check failed");
    hits
}

/// An input counts as taken if it has a hit. A sample has many, since a race may cost it some.
pub const CALLS: Target = Target {
    name: "calls",
    run: |input| hits(input) > 0,
    samples: || {
        let noise = |seed| (0..120u8).flat_map(move |at| xxh3_64_with_seed(&[at], seed).to_le_bytes());
        (0..32).map(|seed| noise(seed).collect::<Vec<_>>()).filter(|input| hits(input) > 30).collect()
    },
};
