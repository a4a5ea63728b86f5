//! The KV-cache layer for C++ LLM inference engines.
//!
//! This crate is the core behind the C ABI in `include/kvloft/kvloft.h`.

#[cfg(panic = "abort")]
compile_error!("kvloft must unwind, so that a panic becomes a status code and not a dead host");

pub mod cache;
mod error;
pub mod event;
#[allow(unsafe_code)]
mod ffi;
pub mod index;
pub mod key;
pub mod memory;
pub mod op;
pub mod policy;
pub mod records;
pub mod store;
#[allow(unsafe_code)]
mod sys;

pub use error::{Error, ErrorKind, Result};
