//! Every system call that the standard library does not make for us. Linux only.

pub mod cuda;
pub mod directory;
pub mod event;
pub mod file;
pub mod fork;
pub mod host;
pub mod map;
pub mod mooncake;
pub mod net;
pub mod prefetch;
pub mod sync;
pub mod thread;
pub mod words;
