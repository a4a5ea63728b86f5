//! The kvloft tool.

mod inspect;
mod json_lines;
mod progress;
mod records;
mod replay;
mod route;
mod transfer;

use std::{
    ffi::OsString,
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::Result;
use clap::{Args, CommandFactory, Parser};
use kvloft::{
    op::Control,
    store::{Store, StoreOptions},
};
use progress::{Measure, watch};

/// How long the last records may wait for their file.
const RECORDS_PATIENCE: Duration = Duration::from_secs(2);
/// A server that is silent for this long in the middle of a command is frozen.
const SILENCE: Duration = Duration::from_secs(20);

/// Works with kvloft stores. Exits with 0 when done, 1 for a miss or damage found, and 2 for an error.
#[derive(Parser)]
#[command(name = "kvloft", version)]
enum Command {
    /// Store a file under a name. A name that is there already keeps its bytes
    Put(transfer::Put),
    /// Write an object to stdout, once all of it is verified
    Get(transfer::Get),
    /// List the objects
    Ls(inspect::Ls),
    /// Show how full a store is
    Stats(inspect::Stats),
    /// Check every object, and drop what is damaged
    Verify(inspect::Verify),
    /// Remove the objects that meet every condition given; with none, all objects
    Purge(inspect::Purge),
    /// Say which worker holds how much of each query, from the workers' KV events
    Route(route::Route),
    /// Read what the flight recorder wrote. KVLOFT_RECORDS=FILE turns it on, for this tool too
    #[command(subcommand)]
    Records(records::Command),
    /// Run a trace or a recording through the cache, and show the hit rate at each size
    Replay(replay::Replay),
    /// Write a shell's script for completing these commands to stdout
    Completions { shell: clap_complete::Shell },
}

/// How a command that ran to its end came out.
enum Verdict {
    Done,
    MissOrDamage,
}

#[derive(Args)]
struct Target {
    /// Tiers joined by ";": directories such as "/dev/shm/kv?size=8GiB", mooncake://… or redis://…
    url: OsString,
    /// Give up after this many seconds [default: 5 for a lock or to connect, 20 for a server that falls
    /// silent, and as long as the bytes take]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.trim().trim_end_matches('s').parse()?)?)
}

impl Target {
    fn connect(&self, may_create: bool) -> Result<Store> {
        let defaults = StoreOptions::default();
        let options = StoreOptions {
            timeout: self.timeout.unwrap_or(defaults.timeout),
            connect_timeout: self.timeout,
            must_exist: !may_create,
            ..defaults
        };
        Ok(watch("opening", Measure::Time, |_| Store::connect(self.url.as_encoded_bytes(), options))?)
    }

    /// The usual timeout, and time to write `bytes` to a slow disk.
    fn control_for(&self, bytes: u64) -> Control {
        self.control(StoreOptions::default().timeout + Duration::from_secs(bytes >> 23))
    }

    /// For work whose length follows the store's size.
    fn patient(&self) -> Control {
        self.control(Duration::MAX)
    }

    fn control(&self, default: Duration) -> Control {
        self.timeout.map_or_else(|| Control::new(default).with_silence(SILENCE), Control::new)
    }
}

fn write_completions(shell: clap_complete::Shell, out: &mut impl Write) -> Result<Verdict> {
    // It would panic if `out` failed.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "kvloft", &mut script);
    out.write_all(&script)?;
    Ok(Verdict::Done)
}

fn tell_of_lost_records(error: kvloft::Error) {
    eprintln!("kvloft: warning: this run was not recorded: {error}");
}

fn run(command: Command, out: &mut impl Write) -> Result<Verdict> {
    match command {
        // A replay's caches are not real, and must not enter the file that it reads.
        Command::Records(_) | Command::Replay(_) => kvloft::records::stop(Duration::ZERO)?,
        _ => kvloft::records::start_from_environment().unwrap_or_else(tell_of_lost_records),
    }
    let verdict = match command {
        Command::Put(put) => put.run(),
        Command::Get(get) => get.run(out),
        Command::Ls(ls) => ls.run(out),
        Command::Stats(stats) => stats.run(out),
        Command::Verify(verify) => verify.run(out),
        Command::Purge(purge) => purge.run(out),
        Command::Route(route) => route.run(out),
        Command::Records(records) => records.run(out),
        Command::Replay(replay) => replay.run(out),
        Command::Completions { shell } => write_completions(shell, out),
    }?;
    out.flush()?;
    Ok(verdict)
}

fn main() -> ExitCode {
    let result = run(Command::parse(), &mut io::BufWriter::new(io::stdout().lock()));
    kvloft::records::stop(RECORDS_PATIENCE).unwrap_or_else(tell_of_lost_records);
    match result {
        Ok(Verdict::Done) => ExitCode::SUCCESS,
        Ok(Verdict::MissOrDamage) => ExitCode::from(1),
        // The reader has all that it wants, as with `kvloft ls | head`.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("kvloft: {error:#}");
            ExitCode::from(2)
        }
    }
}
