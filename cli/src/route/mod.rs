//! `route`: builds an index from workers' event streams, and answers queries from it.

mod live;

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use kvloft::{
    event::{self, Worker},
    index::{Candidate, Index, Options, Overlap, Position, Report, Selection},
    key::routing::{Prompt, SeedTerm, Tokens},
};
use serde_json::json;

use crate::{Verdict, json_lines, seconds};

#[derive(Args)]
pub struct Route {
    /// The engines' block size
    #[arg(long, value_name = "N")]
    block_tokens: usize,
    /// One JSON object a line: "tokens", and optionally "lora" and "salt"
    #[arg(long, value_name = "FILE")]
    queries: PathBuf,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// A block that is stored twice must be removed twice
    #[arg(long)]
    count_copies: bool,
    /// Stop listening to an endpoint once it has been silent this long
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "2")]
    idle: Duration,
    /// Listen this long at most, and wait no longer for a connection or a replay
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "10")]
    timeout: Duration,
    /// One stream for each worker, numbered from 0: a file of msgpack batches end to end, or
    /// tcp://HOST:PORT, or tcp://HOST:PORT?replay=PORT to get lost and earlier batches too
    #[arg(required = true)]
    events: Vec<PathBuf>,
}

#[derive(serde::Deserialize)]
#[serde(expecting = "an object with \"tokens\"")]
struct Query {
    tokens: Vec<u32>,
    lora: Option<String>,
    salt: Option<String>,
}

impl Query {
    fn prompt(&self) -> Prompt<'_> {
        let [lora, salt] = [&self.lora, &self.salt].map(|text| text.as_deref().unwrap_or("").as_bytes());
        Prompt::Tokens(Tokens {
            lora: SeedTerm::lora(lora),
            salt: SeedTerm::salt(salt),
            ..Tokens::plain(&self.tokens)
        })
    }
}

/// One worker's way into the index. It sums up the rejected events, so that a long stream gives one line.
struct Intake<'a> {
    index: &'a Index,
    id: u64,
    rejected: usize,
    first_rejection: Option<kvloft::Error>,
}

impl<'a> Intake<'a> {
    fn new(index: &'a Index, id: u64) -> Self {
        Self { index, id, rejected: 0, first_rejection: None }
    }

    fn apply(&mut self, position: Position, number: u64, payload: &[u8]) -> kvloft::Result<Report> {
        let mut report = self.index.apply(Worker { id: self.id, rank: 0 }, position, payload)?;
        self.rejected += report.rejected;
        if self.first_rejection.is_none() {
            self.first_rejection =
                report.first_rejection.take().map(|error| error.within(format_args!("batch {number}")));
        }
        Ok(report)
    }

    fn warn(&self, text: impl std::fmt::Display) {
        eprintln!("kvloft: worker {}: {text}", self.id);
    }

    fn read_file(&mut self, path: &Path) -> Result<()> {
        let bytes = fs::read(path)?;
        let (mut start, mut number) = (0, 0);
        while start < bytes.len() {
            let place = || format!("batch {number}, at byte {start}");
            let len = event::first_batch_len(&bytes[start..]).with_context(place)?;
            self.apply(Position::Unnumbered, number, &bytes[start..start + len]).with_context(place)?;
            (start, number) = (start + len, number + 1);
        }
        Ok(())
    }
}

impl Route {
    pub fn run(self, out: &mut impl Write) -> Result<Verdict> {
        let index =
            Index::new(Options { count_copies: self.count_copies, ..Options::new(self.block_tokens) })?;
        let mut queries: Vec<Query> = Vec::new();
        json_lines::read(&self.queries, |query| {
            queries.push(query);
            Ok(())
        })?;
        self.take_events(&index)?;
        let workers = (0..self.events.len() as u64).map(|id| Worker { id, rank: 0 });
        let candidates: Vec<_> =
            workers.clone().map(|worker| Candidate { worker, ..Candidate::default() }).collect();
        let mut rows = Vec::new();
        for (number, query) in (0..).zip(&queries) {
            index.overlaps(query.prompt(), &mut rows)?;
            // A stream that carries several ranks counts as its best one.
            let mut overlaps: Vec<_> = workers.clone().map(|worker| Overlap::new(worker, [0; 3])).collect();
            for row in &rows {
                let best = &mut overlaps[row.worker_id as usize].blocks;
                *best = row.blocks.max(*best);
            }
            let selection = Selection { seed: number, ..Selection::default() };
            let worker =
                selection.choose(&candidates, &overlaps, query.tokens.len(), self.block_tokens)?.candidate;
            let overlap: Vec<u32> = overlaps.iter().map(|overlap| overlap.blocks[0]).collect();
            if self.json {
                writeln!(out, "{}", json!({ "overlap": overlap, "worker": worker }))?;
            } else {
                writeln!(out, "query {}: worker {worker}; device blocks by worker: {overlap:?}", number + 1)?;
            }
        }
        Ok(Verdict::Done)
    }

    fn take_events(&self, index: &Index) -> Result<()> {
        let mut intakes: Vec<_> = (0..self.events.len() as u64).map(|id| Intake::new(index, id)).collect();
        let mut endpoints = Vec::new();
        for (intake, source) in intakes.iter_mut().zip(&self.events) {
            match source.to_str().filter(|text| text.starts_with("tcp://")) {
                Some(endpoint) => endpoints.push((intake, endpoint)),
                None => intake.read_file(source).with_context(|| format!("cannot read {source:?}"))?,
            }
        }
        live::listen(endpoints, self.idle, self.timeout)?;
        for intake in &intakes {
            if let Some(error) = &intake.first_rejection {
                intake.warn(format_args!("{} events rejected; the first is {error}", intake.rejected));
            }
        }
        Ok(())
    }
}
