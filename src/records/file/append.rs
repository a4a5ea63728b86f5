//! Adds a session's rows to the file, and removes the oldest rows to keep within the byte limit.

use std::{
    collections::BTreeSet,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use rusqlite::{Connection, params};

use super::{Access, transact};
use crate::{
    Result,
    records::{Options, Row, Session},
};

/// The writer has its queue to empty, so it comes back later to a file that stays locked.
const PATIENCE: Duration = Duration::from_millis(50);
const MAX_BATCH_BYTES: u64 = 2 << 20;
/// A batch is at most this share of the limit. Two such shares are left for it, and two for the journal.
const SHARES: u64 = 16;
const TRIM_ROWS: u32 = 32;

/// Where a session lies in a file.
#[derive(Clone, Copy, Default)]
struct Place {
    /// Tells the file from another that took its name.
    token: i64,
    id: i64,
    /// The first row that describes a handle that may still be open, and the last of all.
    described_at: Option<i64>,
    last_row: i64,
}

pub struct Appender {
    path: PathBuf,
    max_bytes: u64,
    session: Session,
    place: Option<Place>,
}

fn number(db: &Connection, sql: &str) -> Result<i64> {
    Ok(db.query_row(sql, [], |row| row.get(0))?)
}

fn used_bytes(db: &Connection) -> Result<u64> {
    let pages = number(db, "PRAGMA page_count")? - number(db, "PRAGMA freelist_count")?;
    Ok((pages * number(db, "PRAGMA page_size")?).cast_unsigned())
}

impl Appender {
    pub fn new(options: &Options, session: Session) -> Self {
        Self { path: options.path.clone(), max_bytes: options.max_bytes, session, place: None }
    }

    pub fn has_session(&self) -> bool {
        self.place.is_some()
    }

    pub fn batch_bytes(&self) -> usize {
        (self.max_bytes / SHARES).min(MAX_BATCH_BYTES) as usize
    }

    /// Makes the file, with no session in it.
    pub fn make(&self) -> Result<()> {
        transact(&self.path, Access::Make, PATIENCE, |_| Ok(()))
    }

    /// True if the file no longer has the session's configuration.
    pub fn append(&mut self, rows: &[Row]) -> Result<bool> {
        loop {
            let step = transact(&self.path, Access::Make, PATIENCE, |db| {
                if self.trim(db)? { self.insert(db, rows).map(Some) } else { Ok(None) }
            });
            if let Some((place, lost_configuration)) = step? {
                self.place = Some(place);
                return Ok(lost_configuration);
            }
        }
    }

    /// Removes the rows that were written first, and the sessions that are left with none. False if there is
    /// more to remove than suits one transaction.
    fn trim(&self, db: &Connection) -> Result<bool> {
        let (batch, mut used) = (self.batch_bytes() as u64, used_bytes(db)?);
        let (most, enough) = (self.max_bytes - 4 * batch, used.saturating_sub(2 * batch));
        let mut oldest = db.prepare(
            "DELETE FROM records WHERE row IN (SELECT row FROM records ORDER BY row LIMIT ?) RETURNING row, session",
        )?;
        while used > most {
            if used < enough {
                return Ok(false);
            }
            let (mut trimmed, mut sessions) = (0, BTreeSet::new());
            for removed in
                oldest.query_map([TRIM_ROWS], |row| Ok((row.get::<_, i64>(0)?, row.get::<_, i64>(1)?)))?
            {
                let (row, session) = removed?;
                trimmed = trimmed.max(row);
                sessions.insert(session);
            }
            if sessions.is_empty() {
                let oldest = "DELETE FROM sessions WHERE id IN (SELECT id FROM sessions ORDER BY id LIMIT ?)";
                if db.execute(oldest, [TRIM_ROWS])? == 0 {
                    break;
                }
            }
            db.execute("UPDATE file SET trimmed = max(trimmed, ?)", [trimmed])?;
            for session in sessions {
                let empty = "DELETE FROM sessions WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM records WHERE session = ?1)";
                db.execute(empty, [session])?;
            }
            used = used_bytes(db)?;
        }
        Ok(true)
    }

    /// The start time, unless that is taken, or the clock has gone back since the newest session began.
    fn new_id(&self, db: &Connection) -> Result<i64> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64;
        let newest = number(db, "SELECT coalesce(max(id), 0) FROM sessions")?;
        let mut id =
            if newest > now { newest.saturating_add(1) } else { self.session.start_us.cast_signed() };
        let mut taken = db.prepare(
            "SELECT 1 FROM sessions WHERE id = ?1 UNION ALL SELECT 1 FROM records WHERE session = ?1",
        )?;
        while id < i64::MAX && taken.exists([id])? {
            id += 1;
        }
        Ok(id)
    }

    fn insert(&self, db: &Connection, rows: &[Row]) -> Result<(Place, bool)> {
        let (token, trimmed) =
            (number(db, "SELECT token FROM file")?, number(db, "SELECT trimmed FROM file")?);
        let is_new = self.place.is_none_or(|place| place.token != token);
        let (mut place, mut lost_configuration) = match self.place {
            Some(place) if !is_new => (place, false),
            earlier => (Place { token, id: self.new_id(db)?, ..Place::default() }, earlier.is_some()),
        };
        // A session that the byte limit took comes back with its next rows. One that was pruned does not.
        if is_new || (1..=trimmed).contains(&place.last_row) {
            let Session { start_us, version, label, pid, system, level, .. } = &self.session;
            let values = params![place.id, start_us.cast_signed(), version, label, pid, system, level];
            db.execute("INSERT OR IGNORE INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?)", values)?;
        }
        lost_configuration |= place.described_at.take_if(|row| *row <= trimmed).is_some();
        let mut insert = db.prepare("INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?)")?;
        for row in rows {
            let stamp = [row.sequence, row.time_ns].map(u64::cast_signed);
            place.last_row = insert.insert(params![place.id, stamp[0], stamp[1], row.kind, row.body])?;
            place.described_at = place.described_at.or(row.is_configuration().then_some(place.last_row));
        }
        Ok((place, lost_configuration))
    }
}
