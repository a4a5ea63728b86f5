//! Every system call that the standard library does not make for us. Linux only.

pub mod fork;
