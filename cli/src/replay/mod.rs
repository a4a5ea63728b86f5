//! `replay`: runs a trace or a recording through the resident cache, to see what hit rate a size gives.

mod player;
mod recording;
mod trace;

use std::{collections::BTreeSet, io::Write, iter, path::PathBuf};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use indicatif::{HumanCount, ProgressBar};
use kvloft::{
    cache::{Cache, CacheOptions, Marks, Policy, Query, ResidentOptions},
    key::Identity,
};
use recording::Recording;
use serde_json::json;
use trace::Trace;

use crate::Verdict;

/// A block's tokens are the two halves of its id.
const BLOCK_TOKENS: usize = 2;
const CURVE_COLUMNS: usize = 50;
const DEFAULT_SIZES: usize = 10;

#[derive(Args)]
pub struct Replay {
    /// In Mooncake's format: one JSON object a line, with "timestamp" and "hash_ids". Or a records file of
    /// the full level
    trace: PathBuf,
    /// Only this session of a records file
    #[arg(long, value_name = "S")]
    session: Option<u64>,
    /// The sizes to try [default: ten, doubling up to one that holds the whole trace, and the recorded one]
    #[arg(long, value_name = "N[,N…]", value_delimiter = ',', value_parser = size)]
    blocks: Vec<usize>,
    /// adaptive or lru [default: the recorded one, or adaptive]
    #[arg(long)]
    policy: Option<Policy>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

fn size(text: &str) -> Result<usize> {
    // "2,000" would be read as two sizes.
    let size = text.trim().parse().ok().filter(|_| !text.trim().starts_with(['0', '+']));
    size.ok_or_else(|| {
        anyhow!("a size is a whole number from 1, written without separators, as in 2000,6000")
    })
}

/// A cache of `size` blocks, and its free pages. A request brings its own, and gets the displaced ones back.
fn open_cache(size: usize, longest_request: usize, policy: Policy) -> Result<(Cache, Vec<u32>)> {
    let n_pages = u32::try_from(size.saturating_add(longest_request)).unwrap_or(u32::MAX);
    let resident = ResidentOptions { max_bytes: Some(size as u64), policy, ..ResidentOptions::new(n_pages) };
    let options = CacheOptions {
        block_tokens: BLOCK_TOKENS as u32,
        resident: Some(resident),
        ..CacheOptions::default()
    };
    let cache = Cache::open(None, Identity::default().add(b"model", b"replay")?, options)?;
    Ok((cache, Vec::from_iter(0..n_pages)))
}

/// How many of the trace's blocks an engine with a cache of this size would find resident.
fn count_hits(trace: &Trace, size: usize, policy: Policy, progress: &ProgressBar) -> Result<usize> {
    let longest = trace.requests.iter().map(Vec::len).max().unwrap_or(0);
    let ((cache, mut free), mut hits) = (open_cache(size.min(trace.blocks), longest, policy)?, 0);
    for ids in &trace.requests {
        let sequence = cache.sequence_of_ids(ids)?;
        let (found, lease) = cache.acquire(&sequence, Query::default(), &cache.control(None))?;
        lease.lend_to(&sequence)?;
        let resident = found.n_tokens / BLOCK_TOKENS;
        let mut pages = free.split_off(free.len() - (ids.len() - resident));
        let placed = cache.publish_pages(&sequence, (0, resident), &mut pages, Marks::default(), None)?;
        free.extend(placed.freed.iter().chain(&pages[placed.duplicates + placed.stored..]));
        hits += resident;
        progress.inc(1);
    }
    Ok(hits)
}

enum Input {
    Trace(Trace),
    Recording(Recording),
}

impl Input {
    fn requests(&self) -> usize {
        match self {
            Self::Trace(trace) => trace.requests.len(),
            Self::Recording(recording) => recording.requests,
        }
    }

    fn blocks(&self) -> usize {
        match self {
            Self::Trace(trace) => trace.blocks,
            Self::Recording(recording) => recording.blocks,
        }
    }

    fn recording(&self) -> Option<&Recording> {
        if let Self::Recording(recording) = self { Some(recording) } else { None }
    }

    fn hits(&self, size: usize, policy: Policy, progress: &ProgressBar) -> Result<usize> {
        match self {
            Self::Trace(trace) => count_hits(trace, size, policy, progress),
            Self::Recording(Recording { scripts, .. }) => {
                scripts.iter().map(|script| player::count_hits(script, size, policy, progress)).sum()
            }
        }
    }

    fn percent(&self, hits: usize) -> f64 {
        (1e5 * hits as f64 / self.blocks() as f64).round() / 1e3
    }
}

impl Replay {
    fn read(&self) -> Result<Input> {
        if Recording::is_one(&self.trace) {
            return Recording::read(&self.trace, self.session).map(Input::Recording);
        }
        ensure!(self.session.is_none(), "--session is for a records file, and {:?} is none", self.trace);
        Trace::read(&self.trace).map(Input::Trace)
    }

    pub fn run(self, out: &mut impl Write) -> Result<Verdict> {
        let input = self.read()?;
        let scripts = || input.recording().into_iter().flat_map(|recording| &recording.scripts);
        let policy =
            self.policy.or(scripts().filter_map(|script| script.policy).next_back()).unwrap_or_default();
        let needs_ceiling = !self.json || self.blocks.is_empty();
        let sizes = if self.blocks.is_empty() { DEFAULT_SIZES } else { self.blocks.len() };
        let steps = (sizes + usize::from(needs_ceiling)) * input.requests();
        let progress = if self.json { ProgressBar::hidden() } else { ProgressBar::new(steps as u64) };

        let ceiling = if needs_ceiling { input.hits(usize::MAX, Policy::Lru, &progress)? } else { 0 };
        let distinct = input.blocks() - ceiling;
        let mut sizes = self.blocks.clone();
        if sizes.is_empty() {
            let halves = iter::successors(Some(distinct.next_power_of_two()), |size| Some(size / 2));
            let halves = halves.take(DEFAULT_SIZES).filter(|&size| size > 0);
            sizes = halves
                .chain(scripts().filter_map(|script| script.size))
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect();
        }
        if needs_ceiling {
            sizes.sort_unstable();
        }
        let rows = sizes.into_iter().map(|size| Ok((size, input.hits(size, policy, &progress)?)));
        let rows: Vec<_> = rows.collect::<Result<_>>()?;
        progress.finish_and_clear();

        if self.json {
            for (blocks, hits) in rows {
                let mut line =
                    json!({ "blocks": blocks, "policy": policy.name(), "hit_percent": input.percent(hits) });
                if let Some(recording) = input.recording() {
                    (line["hits"], line["live_hits"]) = (hits.into(), recording.live_hits.into());
                }
                writeln!(out, "{line}")?;
            }
        } else {
            draw_curve(&input, policy, &rows, ceiling, out)?;
        }
        Ok(Verdict::Done)
    }
}

/// A bar for each size and its hits, on a scale that ends at the ceiling.
fn draw_curve(
    input: &Input,
    policy: Policy,
    rows: &[(usize, usize)],
    ceiling: usize,
    out: &mut impl Write,
) -> Result<()> {
    let count = |number: usize| HumanCount(number as u64).to_string();
    let [requests, blocks, distinct] =
        [input.requests(), input.blocks(), input.blocks() - ceiling].map(count);
    writeln!(out, "{requests} requests for {blocks} blocks, {distinct} distinct; policy {policy}\n")?;
    writeln!(out, "{:>13}  {:>7}", "blocks", "hits")?;
    let rows = rows.iter().map(|&(size, hits)| (count(size), hits)).chain([("ceiling".into(), ceiling)]);
    let live = input.recording().map(|recording| recording.live_hits);
    // A store that was warm at the start may have given more than any replay can.
    let scale = ceiling.max(live.unwrap_or(0));
    for (label, hits) in rows.chain(live.map(|hits| ("live".into(), hits))) {
        let bar = "█".repeat((hits * CURVE_COLUMNS + scale / 2) / scale.max(1));
        writeln!(out, "{label:>13}  {:6.2}%  {bar:·<CURVE_COLUMNS$}", input.percent(hits))?;
    }
    Ok(())
}
