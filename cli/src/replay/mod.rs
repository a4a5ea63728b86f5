//! `replay`: runs a trace or a recording through the real cache, to see what hit rate a size gives.

mod recording;
mod trace;

use std::{collections::BTreeSet, io::Write, iter, path::PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use clap::Args;
use indicatif::{HumanCount, ProgressBar};
use kvloft::{
    cache::{
        Cache, CacheOptions, Marks, Policy, Query, ResidentOptions,
        replay::{Hits, Recording, Setting, Size},
    },
    key::Identity,
};
use serde_json::json;
use trace::Trace;

use crate::{
    Verdict,
    progress::{Measure, watch},
};

/// A block's tokens are the two halves of its id.
const BLOCK_TOKENS: usize = 2;
const CURVE_COLUMNS: usize = 50;
const DEFAULT_SIZES: usize = 10;
/// A directory is tried from an eighth of its size to 16 times it, within what a URL may ask for.
const DEFAULT_EIGHTHS: [u64; 8] = [1, 2, 4, 8, 16, 32, 64, 128];

#[derive(Args)]
pub struct Replay {
    /// In Mooncake's format: one JSON object a line, with "timestamp" and "hash_ids". Or a records file of
    /// the full level
    trace: PathBuf,
    /// Only this session of a records file
    #[arg(long, value_name = "S")]
    session: Option<u64>,
    /// The sizes to try: of the resident pages, or with none of the store [default: about ten, doubling, and
    /// the recorded one]
    #[arg(long, value_name = "N[,N…]", value_delimiter = ',', value_parser = size)]
    blocks: Vec<u64>,
    /// The sizes to try for a recorded store, as in its URL: 8GiB,500GiB
    #[arg(long, value_name = "SIZE[,SIZE…]", value_delimiter = ',', conflicts_with = "blocks")]
    bytes: Vec<ByteSize>,
    /// The tier of a recorded store that the sizes are for, from 0
    #[arg(long, value_name = "T", default_value_t = 0)]
    tier: usize,
    /// adaptive or lru [default: the recorded one, or adaptive]
    #[arg(long)]
    policy: Option<Policy>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

fn size(text: &str) -> Result<u64> {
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
fn count_hits(trace: &Trace, size: usize, policy: Policy, progress: &ProgressBar) -> Result<Hits> {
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
        hits += resident as u64;
        progress.inc(1);
    }
    Ok(Hits { all: hits, resident: hits })
}

enum Input {
    Trace(Trace),
    /// With whether the file has all its records.
    Recording(Recording, bool),
}

struct Row {
    blocks: u64,
    /// Of a tier.
    bytes: Option<u64>,
    hits: Hits,
}

impl Input {
    fn requests(&self) -> u64 {
        match self {
            Self::Trace(trace) => trace.requests.len() as u64,
            Self::Recording(recording, _) => recording.requests,
        }
    }

    fn blocks(&self) -> u64 {
        match self {
            Self::Trace(trace) => trace.blocks as u64,
            Self::Recording(recording, _) => recording.blocks,
        }
    }

    fn recording(&self) -> Option<&Recording> {
        if let Self::Recording(recording, _) = self { Some(recording) } else { None }
    }

    fn hits(&self, setting: Setting, progress: &ProgressBar) -> Result<Hits> {
        let policy = setting.policy.unwrap_or_default();
        match (self, setting.size) {
            (Self::Recording(recording, _), _) => Ok(recording.hits(setting, || progress.inc(1))?),
            (Self::Trace(trace), Size::Blocks(blocks)) => {
                count_hits(trace, blocks as usize, policy, progress)
            }
            (Self::Trace(trace), Size::Unlimited) => count_hits(trace, usize::MAX, policy, progress),
            (Self::Trace(_), _) => bail!("a trace does not say how large a block is; give --blocks"),
        }
    }

    fn row(&self, setting: Setting, progress: &ProgressBar) -> Result<Row> {
        let hits = self.hits(setting, progress)?;
        Ok(match (self.recording(), setting.size) {
            (Some(recording), Size::Bytes(bytes)) => {
                Row { blocks: recording.blocks_in(setting.tier, bytes)?, bytes: Some(bytes), hits }
            }
            (_, Size::Blocks(blocks)) => Row { blocks, bytes: None, hits },
            _ => Row { blocks: u64::MAX, bytes: None, hits },
        })
    }

    fn percent(&self, hits: u64) -> f64 {
        (1e5 * hits as f64 / self.blocks() as f64).round() / 1e3
    }

    /// `ceiling` is the hits of a cache that never evicts.
    fn default_sizes(&self, tier: usize, ceiling: u64) -> Vec<Size> {
        let recorded = self.recording().and_then(|recording| Some((recording, recording.size(tier)?)));
        if let Some((recording, Size::Bytes(budget))) = recorded {
            let budgets = DEFAULT_EIGHTHS.iter().map(|eighths| budget.saturating_mul(*eighths) / 8);
            return budgets
                .filter(|&bytes| recording.blocks_in(tier, bytes).is_ok())
                .map(Size::Bytes)
                .collect();
        }
        let distinct = self.blocks().saturating_sub(ceiling);
        let halves = iter::successors(Some(distinct.next_power_of_two()), |size| Some(size / 2));
        let halves = halves.take(DEFAULT_SIZES).filter(|&size| size > 0).map(Size::Blocks);
        halves.chain(recorded.map(|(_, size)| size)).collect::<BTreeSet<_>>().into_iter().collect()
    }
}

impl Replay {
    fn read(&self) -> Result<Input> {
        if recording::is_one(&self.trace) {
            let (recording, is_whole) = recording::read(&self.trace, self.session)?;
            return Ok(Input::Recording(recording, is_whole));
        }
        let is_plain = self.session.is_none() && self.tier == 0;
        ensure!(is_plain, "--session and --tier are for a records file, and {:?} is none", self.trace);
        watch("reading", Measure::Time, |_| Trace::read(&self.trace)).map(Input::Trace)
    }

    pub fn run(self, out: &mut impl Write) -> Result<Verdict> {
        let (input, tier) = (self.read()?, self.tier);
        let blocks = self.blocks.iter().copied().map(Size::Blocks);
        let mut sizes: Vec<_> = blocks.chain(self.bytes.iter().map(|size| Size::Bytes(size.0))).collect();
        let mut ceiling = 0;
        if !self.json || sizes.is_empty() {
            let unlimited = Setting { size: Size::Unlimited, tier, policy: Some(Policy::Lru) };
            let measure = Measure::Count(Some(input.requests()));
            ceiling = watch("finding the ceiling", measure, |progress| input.hits(unlimited, progress))?.all;
            sizes.sort_unstable();
        }
        if sizes.is_empty() {
            sizes = input.default_sizes(tier, ceiling);
        }
        let passes = sizes.len() as u64 + u64::from(input.recording().is_some());
        let (rows, as_recorded) =
            watch("replaying", Measure::Count(Some(passes * input.requests())), |progress| {
                let row = |&size| input.row(Setting { size, tier, policy: self.policy }, progress);
                let rows = sizes.iter().map(row).collect::<Result<Vec<_>>>()?;
                let as_recorded = input.recording().map(|_| input.hits(Setting::default(), progress));
                anyhow::Ok((rows, as_recorded.transpose()?))
            })?;
        if let (Input::Recording(recording, is_whole), Some(hits)) = (&input, as_recorded) {
            recording::tell_if_inexact(recording, *is_whole, hits.all);
        }

        let policy =
            self.policy.or(input.recording().map(|recording| recording.policy(tier))).unwrap_or_default();
        if !self.json {
            return draw_curve(&input, policy, &rows, ceiling, out).map(|()| Verdict::Done);
        }
        for Row { blocks, bytes, hits } in rows {
            let mut line =
                json!({ "blocks": blocks, "policy": policy.name(), "hit_percent": input.percent(hits.all) });
            if let Some(bytes) = bytes {
                line["bytes"] = bytes.into();
            }
            if let Some(recording) = input.recording() {
                (line["hits"], line["live_hits"]) = (hits.all.into(), recording.live_hits.into());
                line["resident_hits"] = hits.resident.into();
            }
            writeln!(out, "{line}")?;
        }
        Ok(Verdict::Done)
    }
}

/// A bar for each size and its hits, on a scale that ends at the ceiling.
fn draw_curve(input: &Input, policy: Policy, rows: &[Row], ceiling: u64, out: &mut impl Write) -> Result<()> {
    let count = |number: u64| HumanCount(number).to_string();
    let [requests, blocks, distinct] =
        [input.requests(), input.blocks(), input.blocks().saturating_sub(ceiling)].map(count);
    writeln!(out, "{requests} requests for {blocks} blocks, {distinct} distinct; policy {policy}\n")?;
    let unit = if rows.iter().any(|row| row.bytes.is_some()) { "size" } else { "blocks" };
    writeln!(out, "{unit:>13}  {:>7}", "hits")?;
    let label = |row: &Row| row.bytes.map_or_else(|| count(row.blocks), |bytes| ByteSize(bytes).to_string());
    let is_layered = input.recording().is_some_and(Recording::is_layered);
    let line = |row: &Row| (label(row), row.hits.all, is_layered.then_some(row.hits.resident));
    let live = input.recording().map(|recording| ("live".into(), recording.live_hits, None));
    let lines = Vec::from_iter(rows.iter().map(line).chain([("ceiling".into(), ceiling, None)]).chain(live));
    // A store that was warm at the start may have given more than any replay can.
    let scale = lines.iter().map(|line| line.1).fold(1, u64::max);
    for (label, hits, resident) in lines {
        let bar = "█".repeat(((hits * CURVE_COLUMNS as u64 + scale / 2) / scale) as usize);
        let share =
            resident.map(|hits| format!("  {:.2}% resident", input.percent(hits))).unwrap_or_default();
        writeln!(out, "{label:>13}  {:6.2}%  {bar:·<CURVE_COLUMNS$}{share}", input.percent(hits))?;
    }
    Ok(())
}
