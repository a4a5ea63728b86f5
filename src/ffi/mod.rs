//! The C ABI: check arguments, call the core, map the error.
//!
//! cbindgen copies the doc comments into `kvloft.h`, so they address C readers. The pointer rules at
//! the top of that header (`cbindgen.toml`) are the safety contract of every export.

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod args;
mod handle;

// The header lists the modules in this order, and blank lines keep rustfmt from sorting them.
mod status;

mod library;

mod op;

mod item;

mod store;

mod region;

mod object;

mod digest;

mod cache;

mod sequence;

mod lease;

mod publish;

mod evict;

mod pool;

mod view;

mod nixl;

mod transfer;

mod export;

mod resident;

mod routing;

mod filter;

mod replica;

mod index;

mod selection;

mod metrics;

mod records;
