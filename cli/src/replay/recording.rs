//! Reads a full-level recording for a replay, and says why one falls short of the live count.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Result, ensure};
use kvloft::{
    cache::replay::{Doubt, Recording},
    records::Record,
};

use super::trace::MAX_TRACE_BLOCKS;
use crate::records::Timeline;

/// A pipe is a trace, and must not be read here.
pub fn is_one(path: &Path) -> bool {
    let mut start = [0; 16];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == *b"SQLite format 3\0"
}

/// With the recording, whether the file has all its records.
pub fn read(path: &Path, only: Option<u64>) -> Result<(Recording, bool)> {
    let mut timeline = Timeline::of(path)?;
    timeline.check_has(only)?;
    timeline.sessions.retain(|session| only.is_none_or(|id| id == session.id));
    let (mut records, mut blocks) = (Vec::new(), 0);
    timeline.read(|event| {
        blocks += match &event.record {
            Record::Request(request) => request.blocks.len(),
            _ => 0,
        };
        ensure!(blocks <= MAX_TRACE_BLOCKS, "a recording may list {MAX_TRACE_BLOCKS} blocks at most");
        records.extend(Recording::needs(&event.record).then_some((event.session.id, event.record)));
        Ok(())
    })?;
    let recording = Recording::new(records);
    ensure!(
        recording.blocks > 0,
        "{path:?} has no request for a whole block; record with KVLOFT_RECORDS_LEVEL=full"
    );
    Ok((recording, timeline.missing == 0 && timeline.skipped == 0))
}

fn meaning(doubt: Doubt) -> &'static str {
    match doubt {
        Doubt::UsedDirectory => "a directory was not new when the recording began",
        Doubt::Server => "no record says what a server held or evicted",
        Doubt::WritesBehind => "writes behind raced with requests",
        Doubt::CutShort => "a deadline or a dead tier cut matches short",
    }
}

/// `hits` is what a replay at the recorded size and policy gave.
pub fn tell_if_inexact(recording: &Recording, is_whole: bool, hits: u64) {
    if hits != recording.live_hits {
        let lacking = (!is_whole).then_some("the file lacks records");
        let mut causes: Vec<_> =
            lacking.into_iter().chain(recording.doubts.iter().copied().map(meaning)).collect();
        if causes.is_empty() {
            causes.push("calls overlapped or failed, or the cache was in use outside the recording");
        }
        eprintln!(
            "kvloft: these are estimates: at the recorded size the replay has {hits} hits, and the engine had {}. \
             Likely cause: {}",
            recording.live_hits,
            causes.join("; ")
        );
    }
}
