//! The records of all sessions, merged by the time of day.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use kvloft::records::{Filter, Record, Records, Session, Sessions};

use crate::progress::{Measure, watch};

pub struct Event<'a> {
    pub session: &'a Session,
    /// Since 1970.
    pub time_us: u64,
    pub record: Record,
}

pub struct Timeline {
    file: PathBuf,
    pub sessions: Vec<Session>,
    pub skipped: u64,
    /// Records that were dropped, or that the byte limit took.
    pub missing: u64,
}

struct Cursor {
    records: Records,
    next_sequence: u64,
}

impl Timeline {
    pub fn of(file: &Path) -> Result<Self> {
        let mut listing = Sessions::of(file);
        let sessions = listing.by_ref().collect::<Result<_, _>>()?;
        Ok(Self { file: file.into(), sessions, skipped: listing.skipped(), missing: 0 })
    }

    pub fn check_has(&self, session: Option<u64>) -> Result<()> {
        let Some(id) = session else { return Ok(()) };
        ensure!(self.sessions.iter().any(|session| session.id == id), "{:?} has no session {id}", self.file);
        Ok(())
    }

    /// Gives `take` every record, and then tells of those that the file lacks.
    pub fn read(&mut self, mut take: impl FnMut(Event<'_>) -> Result<()>) -> Result<()> {
        watch("reading records", Measure::Count(None), |progress| {
            self.merge(|event| take(event).map(|()| progress.inc(1)))
        })?;
        super::tell_of_skipped(self.skipped);
        if self.missing > self.skipped {
            let count = self.missing - self.skipped;
            eprintln!(
                "kvloft: the file lacks {count} records, which were dropped or went for its byte limit"
            );
        }
        Ok(())
    }

    /// A session is opened only when its time has come, so memory follows how many ran at once.
    fn merge(&mut self, mut take: impl FnMut(Event<'_>) -> Result<()>) -> Result<()> {
        let starts =
            self.sessions.iter().enumerate().map(|(place, session)| ((session.start_us, place), None));
        let mut heads: BTreeMap<_, Option<Box<(Cursor, Record)>>> = starts.collect();
        while let Some(((time_us, place), head)) = heads.pop_first() {
            let session = &self.sessions[place];
            let mut cursor = match head {
                Some(head) => {
                    take(Event { session, time_us, record: head.1 })?;
                    head.0
                }
                None => {
                    let filter = Filter { session: Some(session.id), ..Filter::default() };
                    Cursor { records: Records::of(&self.file, filter)?, next_sequence: 0 }
                }
            };
            let Some((row, record)) = cursor.records.next().transpose()? else {
                self.skipped += cursor.records.skipped();
                continue;
            };
            self.missing = self.missing.saturating_add(row.sequence.saturating_sub(cursor.next_sequence));
            cursor.next_sequence = row.sequence + 1;
            heads.insert((session.start_us + row.time_ns / 1000, place), Some(Box::new((cursor, record))));
        }
        Ok(())
    }
}
