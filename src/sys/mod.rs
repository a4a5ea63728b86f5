//! Every system call that the standard library does not make for us. Linux only.

pub mod directory;
pub mod file;
pub mod fork;
pub mod host;
pub mod map;
pub mod thread;
pub mod words;
