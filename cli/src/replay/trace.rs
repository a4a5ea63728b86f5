//! A trace in Mooncake's format.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::json_lines;

pub const MAX_REQUEST_BLOCKS: usize = 4_000_000;
pub const MAX_TRACE_BLOCKS: usize = 250_000_000;

#[derive(serde::Deserialize)]
#[serde(expecting = "an object with \"hash_ids\"")]
struct Line {
    timestamp: Option<f64>,
    hash_ids: Vec<serde_json::Number>,
}

pub struct Trace {
    /// Each request's block ids, in order of arrival.
    pub requests: Vec<Vec<u64>>,
    /// How many ids they list together.
    pub blocks: usize,
}

/// Hashes are written with a sign too.
fn id(number: &serde_json::Number) -> Result<u64> {
    let id = number.as_u64().or(number.as_i64().map(i64::cast_unsigned));
    id.ok_or_else(|| anyhow::anyhow!("the id {number} is not an integer of 64 bits"))
}

impl Trace {
    pub fn read(path: &Path) -> Result<Self> {
        let (mut requests, mut blocks, mut time) = (Vec::new(), 0, 0.0);
        json_lines::read(path, |Line { timestamp, hash_ids }| {
            (time, blocks) = (timestamp.unwrap_or(time), blocks + hash_ids.len());
            ensure!(
                hash_ids.len() <= MAX_REQUEST_BLOCKS,
                "a request may list {MAX_REQUEST_BLOCKS} ids at most"
            );
            ensure!(blocks <= MAX_TRACE_BLOCKS, "a trace may list {MAX_TRACE_BLOCKS} ids at most");
            requests.push((time, hash_ids.iter().map(id).collect::<Result<_>>()?));
            Ok(())
        })?;
        ensure!(blocks > 0, "{path:?} lists no blocks");
        requests.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(Self { requests: requests.into_iter().map(|(_, ids)| ids).collect(), blocks })
    }
}
