//! `replay`: runs a trace through the resident cache, to see what hit rate a size gives.

mod trace;

use std::{io::Write, iter, path::PathBuf};

use anyhow::{Result, anyhow};
use clap::Args;
use indicatif::{HumanCount, ProgressBar};
use kvloft::{
    cache::{Cache, CacheOptions, Marks, Policy, Query, ResidentOptions},
    key::Identity,
};
use serde_json::json;
use trace::Trace;

use crate::Verdict;

/// A block's tokens are the two halves of its id.
const BLOCK_TOKENS: usize = 2;
const CURVE_COLUMNS: usize = 50;
const DEFAULT_SIZES: usize = 10;

#[derive(Args)]
pub struct Replay {
    /// In Mooncake's format: one JSON object a line, with "timestamp" and "hash_ids"
    trace: PathBuf,
    /// The sizes to try [default: ten, doubling up to one that holds the whole trace]
    #[arg(long, value_name = "N[,N…]", value_delimiter = ',', value_parser = size)]
    blocks: Vec<usize>,
    /// adaptive or lru
    #[arg(long, default_value_t)]
    policy: Policy,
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

/// How many of the trace's blocks an engine with a cache of this size would find resident.
fn count_hits(trace: &Trace, size: usize, policy: Policy, progress: &ProgressBar) -> Result<usize> {
    let size = size.min(trace.blocks);
    // A request brings its own pages, and gets the displaced ones back.
    let n_pages = (size + trace.requests.iter().map(Vec::len).max().unwrap_or(0)) as u32;
    let resident = ResidentOptions { max_bytes: Some(size as u64), policy, ..ResidentOptions::new(n_pages) };
    let options = CacheOptions {
        block_tokens: BLOCK_TOKENS as u32,
        resident: Some(resident),
        ..CacheOptions::default()
    };
    let cache = Cache::open(None, Identity::default().add(b"model", b"replay")?, options)?;

    let (mut free, mut hits) = (Vec::from_iter(0..n_pages), 0);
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

fn percent(hits: usize, trace: &Trace) -> f64 {
    (1e5 * hits as f64 / trace.blocks as f64).round() / 1e3
}

impl Replay {
    pub fn run(self, out: &mut impl Write) -> Result<Verdict> {
        let trace = Trace::read(&self.trace)?;
        let needs_ceiling = !self.json || self.blocks.is_empty();
        let sizes = if self.blocks.is_empty() { DEFAULT_SIZES } else { self.blocks.len() };
        let steps = (sizes + usize::from(needs_ceiling)) * trace.requests.len();
        let progress = if self.json { ProgressBar::hidden() } else { ProgressBar::new(steps as u64) };

        let ceiling =
            if needs_ceiling { count_hits(&trace, trace.blocks, Policy::Lru, &progress)? } else { 0 };
        let distinct = trace.blocks - ceiling;
        let mut sizes = self.blocks.clone();
        if sizes.is_empty() {
            let halves = iter::successors(Some(distinct.next_power_of_two()), |size| Some(size / 2));
            sizes = halves.take(DEFAULT_SIZES).filter(|&size| size > 0).collect();
        }
        if needs_ceiling {
            sizes.sort_unstable();
        }
        let rows =
            sizes.into_iter().map(|size| Ok((size, count_hits(&trace, size, self.policy, &progress)?)));
        let rows: Vec<_> = rows.collect::<Result<_>>()?;
        progress.finish_and_clear();

        if self.json {
            for (blocks, hits) in rows {
                let (policy, hit_percent) = (self.policy.name(), percent(hits, &trace));
                writeln!(
                    out,
                    "{}",
                    json!({ "blocks": blocks, "policy": policy, "hit_percent": hit_percent })
                )?;
            }
        } else {
            self.draw_curve(&trace, &rows, ceiling, out)?;
        }
        Ok(Verdict::Done)
    }

    /// A bar for each size and its hits, on a scale that ends at the ceiling.
    fn draw_curve(
        &self,
        trace: &Trace,
        rows: &[(usize, usize)],
        ceiling: usize,
        out: &mut impl Write,
    ) -> Result<()> {
        let count = |number: usize| HumanCount(number as u64).to_string();
        let [requests, blocks, distinct] =
            [trace.requests.len(), trace.blocks, trace.blocks - ceiling].map(count);
        writeln!(
            out,
            "{requests} requests for {blocks} blocks, {distinct} distinct; policy {}\n",
            self.policy
        )?;
        writeln!(out, "{:>13}  {:>7}", "blocks", "hits")?;
        let rows = rows.iter().map(|&(size, hits)| (count(size), hits));
        for (label, hits) in rows.chain([("ceiling".into(), ceiling)]) {
            let bar = "█".repeat((hits * CURVE_COLUMNS + ceiling / 2) / ceiling.max(1));
            writeln!(out, "{label:>13}  {:6.2}%  {bar:·<CURVE_COLUMNS$}", percent(hits, trace))?;
        }
        Ok(())
    }
}
