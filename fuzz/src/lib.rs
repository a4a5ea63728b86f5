//! A fuzz target for each parser, and one for sequences of C calls. `cargo test` runs them briefly from fixed
//! seeds, and `scripts/fuzz` under libFuzzer.

#[allow(unsafe_code)]
mod calls;
mod export;
#[path = "../../cli/src/json_lines.rs"]
mod json_lines;
mod routing;
mod table;
mod text;
#[path = "../../cli/src/replay/trace.rs"]
mod trace;
mod valkey;

use xxhash_rust::xxh3::xxh3_64;

pub struct Target {
    pub name: &'static str,
    /// Panics if the input shows a fault. True if the parser took the input.
    pub run: fn(&[u8]) -> bool,
    /// Good inputs to start from.
    pub samples: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: &[Target] = &[
    text::URL,
    text::TRACE,
    table::TABLE,
    routing::EVENTS,
    routing::DUMP,
    routing::FILTER,
    export::ENVELOPE,
    valkey::REPLIES,
    calls::CALLS,
];

/// `body` and its checksum, without which no input would get past the first check.
fn sealed(body: &[u8]) -> Vec<u8> {
    [body, &xxh3_64(body).to_le_bytes()].concat()
}

fn unsealed(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.len() - 8);
    bytes
}
