//! `records`: lists, explains and prunes what the flight recorder wrote.

mod causes;
mod identities;
mod returns;
mod timeline;
mod why;

use std::{
    io::Write,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use kvloft::records::{self, Filter, Records, Session, Sessions};
use serde_json::{Value, json};
pub use timeline::Timeline;

use crate::{
    Verdict,
    progress::{Measure, watch},
};

#[derive(Args)]
struct Report {
    /// The file that KVLOFT_RECORDS named
    file: PathBuf,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// List the sessions, oldest first
    Sessions(ListSessions),
    /// List the records, by session and in order
    Show(Show),
    /// Keep only the newest sessions
    Prune(Prune),
    /// Rank the causes of misses, by tokens lost
    Why(why::Why),
}

impl Command {
    pub fn run(self, out: &mut impl Write) -> Result<Verdict> {
        match self {
            Self::Sessions(sessions) => sessions.run(out),
            Self::Show(show) => show.run(out),
            Self::Prune(prune) => prune.run(out),
            Self::Why(why) => why.run(out),
        }
        .map(|()| Verdict::Done)
    }
}

pub fn tell_of_skipped(rows: u64) {
    if rows > 0 {
        eprintln!("kvloft: skipped {rows} rows that do not decode");
    }
}

/// Text from a file, made safe for a terminal.
fn plain(text: &str) -> String {
    let escaped = |c: char| if "\"'\\".contains(c) { c.to_string() } else { c.escape_debug().to_string() };
    text.chars().map(escaped).collect()
}

fn start(session: &Session) -> String {
    /// The end of the year 9999, which is the last that the format has.
    const LATEST: Duration = Duration::from_secs(253_402_300_799);
    let time = SystemTime::UNIX_EPOCH + Duration::from_micros(session.start_us).min(LATEST);
    humantime::format_rfc3339_micros(time).to_string()
}

#[derive(Args)]
pub struct ListSessions {
    #[command(flatten)]
    report: Report,
}

impl ListSessions {
    fn run(self, out: &mut impl Write) -> Result<()> {
        let mut sessions = Sessions::of(&self.report.file);
        for session in &mut sessions {
            let session = session?;
            let (Session { id, start_us, version, label, pid, system, level }, start) =
                (&session, start(&session));
            if self.report.json {
                let line = json!({
                    "id": id, "start": start, "start_us": start_us, "version": version, "label": label, "pid": pid,
                    "system": system, "level": level,
                });
                writeln!(out, "{line}")?;
            } else {
                let line =
                    format!("{id}  {start}  {level:5}  pid {pid:<7}  kvloft {version}  {system}  {label}");
                writeln!(out, "{}", plain(line.trim_end()))?;
            }
        }
        tell_of_skipped(sessions.skipped());
        Ok(())
    }
}

#[derive(Args)]
pub struct Show {
    #[command(flatten)]
    report: Report,
    /// Only these kinds, such as damage or request
    #[arg(long, value_name = "K[,K…]", value_delimiter = ',')]
    kind: Vec<String>,
    /// Only this session, by the id that `sessions` gives
    #[arg(long, value_name = "S")]
    session: Option<u64>,
}

impl Show {
    fn run(self, out: &mut impl Write) -> Result<()> {
        let (Report { file, json }, session) = (&self.report, self.session);
        let kinds: Vec<_> = self.kind.iter().map(|kind| kind.trim()).collect();
        let (mut records, mut is_empty) = (Records::of(file, Filter { session, kinds: &kinds })?, true);
        for found in &mut records {
            let (row, record) = found?;
            let fields = serde_json::to_value(record)?[row.kind].take();
            is_empty = false;
            if *json {
                let mut line = json!({ "session": row.session, "sequence": row.sequence, "time_ns": row.time_ns, "kind": row.kind });
                if let (Value::Object(line), Value::Object(fields)) = (&mut line, fields) {
                    line.extend(fields);
                }
                serde_json::to_writer(&mut *out, &line).map_err(std::io::Error::from)?;
            } else {
                let seconds = row.time_ns as f64 / 1e9;
                write!(out, "{} {:>7} {seconds:12.6}  {:8}", row.session, row.sequence, row.kind)?;
                for (name, value) in
                    fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null())
                {
                    write!(out, " {name}={}", plain(&value.to_string()))?;
                }
            }
            writeln!(out)?;
        }
        if let Some(id) = session.filter(|_| is_empty) {
            let is_known = Sessions::of(file).flatten().any(|session| session.id == id);
            ensure!(is_known, "{file:?} has no session {id}");
        }
        tell_of_skipped(records.skipped());
        Ok(())
    }
}

#[derive(Args)]
pub struct Prune {
    #[command(flatten)]
    report: Report,
    /// How many sessions stay
    #[arg(long, value_name = "N")]
    keep: u64,
}

impl Prune {
    fn run(self, out: &mut impl Write) -> Result<()> {
        let count = watch("pruning", Measure::Time, |_| records::prune(&self.report.file, self.keep))?;
        match self.report.json {
            true => writeln!(out, "{}", json!({ "pruned": count })),
            false => writeln!(out, "pruned sessions: {count}"),
        }?;
        Ok(())
    }
}
