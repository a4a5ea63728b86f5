//! Reads a records file a page at a time, so that a slow reader holds neither much memory nor the lock.

use std::{
    path::{Path, PathBuf},
    vec,
};

use serde::Serialize;

use super::{Record, file};
use crate::{Result, error::error};

/// One process's run.
#[derive(Clone, Debug, Serialize)]
pub struct Session {
    /// A later session has a higher one.
    pub id: u64,
    /// Since 1970.
    pub start_us: u64,
    pub version: String,
    pub label: String,
    pub pid: u32,
    pub system: String,
    pub level: String,
}

/// A record as it is stored.
#[derive(Clone, Debug)]
pub struct Row {
    pub session: u64,
    pub sequence: u64,
    /// Since the session's start, by the monotonic clock.
    pub time_ns: u64,
    pub kind: &'static str,
    /// CBOR.
    pub body: Vec<u8>,
}

impl Row {
    pub(super) fn is_configuration(&self) -> bool {
        ["cache", "tier", "index"].contains(&self.kind)
    }
}

/// Where a scan has got to.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "records"), allow(dead_code))]
pub(super) struct Position {
    /// The last session and sequence number that it passed.
    pub after: (i64, i64),
    pub last_session: i64,
    /// Rows that are written after the scan began are left out, so that it ends.
    pub last_row: Option<i64>,
    pub is_done: bool,
    pub skipped: u64,
}

impl Position {
    fn new(session: Option<u64>) -> Self {
        let only = session.map(u64::cast_signed);
        let (after, last_session) = ((only.unwrap_or(i64::MIN), i64::MIN), only.unwrap_or(i64::MAX));
        Self { after, last_session, last_row: None, is_done: false, skipped: 0 }
    }

    /// The next item, from a new page if need be. An error ends the scan.
    fn next<T>(
        &mut self,
        page: &mut vec::IntoIter<T>,
        mut read: impl FnMut(&mut Self) -> Result<Vec<T>>,
    ) -> Option<Result<T>> {
        while page.len() == 0 && !self.is_done {
            match read(self) {
                Ok(items) => *page = items.into_iter(),
                Err(error) => {
                    self.is_done = true;
                    return Some(Err(error));
                }
            }
        }
        page.next().map(Ok)
    }
}

/// A file's sessions, oldest first.
pub struct Sessions {
    path: PathBuf,
    position: Position,
    page: vec::IntoIter<Session>,
}

impl Sessions {
    pub fn of(path: &Path) -> Self {
        Self { path: path.into(), position: Position::new(None), page: Default::default() }
    }

    /// How many rows so far did not decode.
    pub fn skipped(&self) -> u64 {
        self.position.skipped
    }
}

impl Iterator for Sessions {
    type Item = Result<Session>;

    fn next(&mut self) -> Option<Self::Item> {
        self.position.next(&mut self.page, |position| file::sessions(&self.path, position))
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Filter<'a> {
    pub session: Option<u64>,
    /// With none, every kind.
    pub kinds: &'a [&'a str],
}

/// A file's records in stamp order: by session, and then by sequence number.
pub struct Records {
    path: PathBuf,
    kinds: Vec<&'static str>,
    position: Position,
    page: vec::IntoIter<Row>,
}

pub(super) fn known_kind(kind: &str) -> Option<&'static str> {
    Record::KINDS.iter().copied().find(|&known| known == kind)
}

impl Records {
    pub fn of(path: &Path, filter: Filter<'_>) -> Result<Self> {
        let unknown =
            |kind| error!(Invalid, "{kind:?} is no kind of record; they are {}", Record::KINDS.join(", "));
        let kinds = filter.kinds.iter().map(|&kind| known_kind(kind).ok_or_else(|| unknown(kind)));
        let (kinds, position) = (kinds.collect::<Result<_>>()?, Position::new(filter.session));
        Ok(Self { path: path.into(), kinds, position, page: Default::default() })
    }

    /// How many rows so far did not decode.
    pub fn skipped(&self) -> u64 {
        self.position.skipped
    }
}

impl Iterator for Records {
    type Item = Result<(Row, Record)>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let read = |position: &mut Position| file::rows(&self.path, &self.kinds, position);
            let row = match self.position.next(&mut self.page, read)? {
                Ok(row) => row,
                Err(error) => return Some(Err(error)),
            };
            match file::decode(&row.body).filter(|record| record.kind() == row.kind) {
                Some(record) => return Some(Ok((row, record))),
                None => self.position.skipped += 1,
            }
        }
    }
}
