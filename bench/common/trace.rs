//! Requests in the form of Mooncake's traces: a length, and an id for each 512 tokens.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

pub const CHUNK_TOKENS: usize = 512;

#[derive(Clone, serde::Deserialize)]
pub struct Request {
    pub input_length: usize,
    pub hash_ids: Vec<u64>,
}

impl Request {
    /// The same id always gives the same tokens.
    pub fn write_tokens(&self, tokens: &mut Vec<u32>) {
        tokens.clear();
        for &id in &self.hash_ids {
            let mut random = fastrand::Rng::with_seed(id);
            tokens.extend((0..CHUNK_TOKENS).map(|_| ((u64::from(random.u32(..)) * 150_000) >> 32) as u32));
        }
        tokens.truncate(self.input_length);
    }

    /// With this many more chunks in front, the same for every request.
    pub fn behind_shared_prefix(&self, chunks: usize) -> Self {
        let shared = (0..chunks as u64).map(|chunk| u64::MAX - chunk);
        Self {
            input_length: self.input_length + chunks * CHUNK_TOKENS,
            hash_ids: shared.chain(self.hash_ids.iter().copied()).collect(),
        }
    }
}

pub fn read(path: &Path) -> Result<Vec<Request>> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?;
    let requests = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter();
    let requests: Vec<Request> = requests.collect::<Result<_, _>>().with_context(|| format!("{path:?}"))?;
    let has_blocks = |request: &Request| request.input_length >= 64 && !request.hash_ids.is_empty();
    ensure!(requests.iter().any(has_blocks), "{path:?} has no request of 64 tokens or more");
    Ok(requests)
}

/// Conversations behind one system prompt, with about the length and reuse of Mooncake's.
pub fn generate(count: usize) -> Vec<Request> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut requests: Vec<Request> = Vec::new();
    let mut next_id = 1..;
    for number in 0..count {
        let goes_on = number > 0 && random.f64() < 0.36;
        let (mut hash_ids, known, mean_new) = if goes_on {
            let earlier = &requests[random.usize(number.saturating_sub(700)..number)];
            (earlier.hash_ids[..earlier.input_length / CHUNK_TOKENS].to_vec(), earlier.input_length, 1200.0)
        } else {
            (vec![0], CHUNK_TOKENS, 10_800.0)
        };
        let input_length = known + 1 + (-mean_new * (1.0 - random.f64()).ln()) as usize;
        hash_ids.extend(next_id.by_ref().take(input_length.div_ceil(CHUNK_TOKENS) - hash_ids.len()));
        requests.push(Request { input_length, hash_ids });
    }
    requests
}
