//! The C ABI: check arguments, call the core, map the error.
//!
//! cbindgen copies the doc comments into `kvloft.h`, so they address C readers. The pointer rules at
//! the top of that header (`cbindgen.toml`) are the safety contract of every export.

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod args;
mod handle;
mod library;
mod status;
