//! Reads one page of sessions or of records.

use std::path::Path;

use rusqlite::Connection;

use super::{Access, PATIENCE, transact};
use crate::{
    Result,
    error::ensure,
    records::{
        Row, Session,
        reader::{Position, known_kind},
    },
};

const PAGE_ROWS: usize = 4096;
const PAGE_BYTES: usize = 1 << 20;

/// `read` starts from a copy of the position, since it may be run again. It leaves `is_done` set unless it
/// stops early.
fn page<T>(
    path: &Path,
    position: &mut Position,
    read: impl Fn(&Connection, &mut Position) -> Result<Vec<T>>,
) -> Result<Vec<T>> {
    let done = Position { is_done: true, ..*position };
    let page = transact(path, Access::Read, PATIENCE, |db| {
        let mut position = done;
        read(db, &mut position).map(|items| Some((items, position)))
    });
    let items;
    (items, *position) = page?.unwrap_or((Vec::new(), done));
    Ok(items)
}

/// A damaged index could otherwise send a scan round in circles.
fn advance(position: &mut Position, to: (i64, i64)) -> Result<()> {
    ensure!(to > position.after, Damaged, "it is damaged: its rows are out of order");
    position.after = to;
    Ok(())
}

fn unsigned(row: &rusqlite::Row<'_>, column: usize) -> Option<u64> {
    row.get::<_, i64>(column).ok()?.try_into().ok()
}

fn session(row: &rusqlite::Row<'_>) -> Option<Session> {
    let text = |column| row.get(column).ok();
    Some(Session {
        id: unsigned(row, 0)?,
        start_us: unsigned(row, 1)?,
        version: text(2)?,
        label: text(3)?,
        pid: row.get(4).ok()?,
        system: text(5)?,
        level: text(6)?,
    })
}

pub fn sessions(path: &Path, position: &mut Position) -> Result<Vec<Session>> {
    page(path, position, |db, position| {
        let mut query = db.prepare(
            "SELECT id, start_us, version, label, pid, system, level FROM sessions WHERE id > ? ORDER BY id",
        )?;
        let (mut rows, mut sessions) = (query.query([position.after.0])?, Vec::new());
        for _ in 0..PAGE_ROWS {
            let Some(row) = rows.next()? else { return Ok(sessions) };
            advance(position, (row.get(0)?, 0))?;
            session(row).map_or_else(|| position.skipped += 1, |session| sessions.push(session));
        }
        position.is_done = false;
        Ok(sessions)
    })
}

fn record(row: &rusqlite::Row<'_>, kind: Option<&'static str>) -> Option<Row> {
    let (session, sequence, time_ns) = (unsigned(row, 0)?, unsigned(row, 1)?, unsigned(row, 2)?);
    Some(Row { session, sequence, time_ns, kind: kind?, body: row.get(4).ok()? })
}

/// Rows of other kinds count towards the page too, so that a search for a rare kind lets go of the lock.
pub fn rows(path: &Path, kinds: &[&str], position: &mut Position) -> Result<Vec<Row>> {
    page(path, position, |db, position| {
        let last_row = match position.last_row {
            Some(row) => row,
            None => db.query_row("SELECT coalesce(max(row), 0) FROM records", [], |row| row.get(0))?,
        };
        position.last_row = Some(last_row);
        // One comparison of both columns would seek by the session alone, and start each page from its head.
        let mut query = db.prepare(
            "SELECT session, sequence, time_ns, kind, body FROM records
                WHERE session = ?1 AND sequence > ?2 AND row <= ?4
            UNION ALL SELECT session, sequence, time_ns, kind, body FROM records
                WHERE session > ?1 AND session <= ?3 AND row <= ?4
            ORDER BY session, sequence",
        )?;
        let mut rows = query.query([position.after.0, position.after.1, position.last_session, last_row])?;
        let (mut page, mut bytes) = (Vec::new(), 0);
        for _ in 0..PAGE_ROWS {
            let Some(row) = rows.next()? else { return Ok(page) };
            advance(position, (row.get(0)?, row.get(1)?))?;
            let kind = row.get_ref(3)?.as_str().ok().and_then(known_kind);
            if kinds.is_empty() || kind.is_none_or(|kind| kinds.contains(&kind)) {
                let record = record(row, kind);
                position.skipped += u64::from(record.is_none());
                bytes += record.as_ref().map_or(0, |record| record.body.len());
                page.extend(record);
            }
            if bytes >= PAGE_BYTES {
                break;
            }
        }
        position.is_done = false;
        Ok(page)
    })
}
