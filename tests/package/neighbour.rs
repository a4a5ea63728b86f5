//! Another Rust static library in the host, as a tokenizer would be. It has a panic hook of its own.

use std::{
    panic,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

static PANICS: AtomicU32 = AtomicU32::new(0);

#[unsafe(no_mangle)]
pub extern "C" fn neighbour_start() {
    panic::set_hook(Box::new(|_| _ = PANICS.fetch_add(1, Relaxed)));
}

/// Panics, catches that, and gives how many panics its hook has seen.
#[unsafe(no_mangle)]
pub extern "C" fn neighbour_panic() -> u32 {
    assert!(panic::catch_unwind(|| panic!("planned")).is_err());
    PANICS.load(Relaxed)
}
