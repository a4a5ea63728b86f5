//! What the benchmarks in Rust share: arguments, traces, the report, and calls of the C ABI.

pub mod report;
pub mod trace;

use std::{ffi::c_char, path::PathBuf};

use clap::{CommandFactory, FromArgMatches, Parser};

/// As many as Mooncake's conversation trace has.
const GENERATED_REQUESTS: usize = 12_031;

#[derive(Parser)]
pub struct Arguments {
    /// Fewer passes
    #[arg(long)]
    pub quick: bool,
    /// One JSON object a row
    #[arg(long)]
    pub json: bool,
    /// A trace in Mooncake's form [default: similar traffic, generated]
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Only the cases whose names hold this text
    #[arg(long, value_name = "TEXT", default_value = "")]
    pub only: String,
}

impl Arguments {
    /// The command line, and the requests of its trace.
    pub fn read(command: &'static str) -> anyhow::Result<(Self, Vec<trace::Request>)> {
        let arguments = Self::from_arg_matches(&Self::command().bin_name(command).get_matches())?;
        let requests = match &arguments.trace {
            Some(path) => trace::read(path)?,
            None => trace::generate(GENERATED_REQUESTS),
        };
        Ok((arguments, requests))
    }
}

pub fn heap_bytes() -> usize {
    // SAFETY: it takes no arguments.
    let info = unsafe { libc::mallinfo2() };
    info.uordblks + info.hblkhd
}

#[link(name = "kvloft")]
unsafe extern "C" {
    pub fn kvloft_last_error() -> *const c_char;
}

/// Makes a call of the C ABI, and panics if it fails.
macro_rules! call {
    ($call:expr) => {
        // SAFETY: each handle is live, and each pointer comes with its slice's length.
        unsafe { assert!($call == 0, "{:?}", std::ffi::CStr::from_ptr(crate::common::kvloft_last_error())) }
    };
}
