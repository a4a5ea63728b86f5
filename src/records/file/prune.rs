//! Removes old sessions, in short transactions between which the writers go on.

use std::{path::Path, time::Duration};

use rusqlite::{Connection, OptionalExtension};

use super::{Access, PATIENCE, transact};
use crate::Result;

const ROWS_AT_ONCE: usize = 20_000;
/// Longer than a writer sleeps between its tries for the lock.
const PAUSE: Duration = Duration::from_millis(6);

/// Removes records whose session is gone, from the session `from` on. Gives where to go on, if it must.
fn remove_orphans(db: &Connection, mut from: i64) -> Result<Option<i64>> {
    let mut next = db.prepare("SELECT min(session) FROM records WHERE session >= ?")?;
    let mut remove =
        db.prepare("DELETE FROM records WHERE row IN (SELECT row FROM records WHERE session = ? LIMIT ?)")?;
    let mut is_kept = db.prepare("SELECT 1 FROM sessions WHERE id = ?")?;
    let mut budget = ROWS_AT_ONCE;
    while let Some(session) = next.query_row([from], |row| row.get::<_, Option<i64>>(0))? {
        let removed =
            if is_kept.exists([session])? { 0 } else { remove.execute([session, budget as i64])? };
        budget = budget.saturating_sub(removed.max(1));
        match session.max(from).checked_add(1) {
            _ if budget == 0 => return Ok(Some(session)),
            Some(after) => from = after,
            None => break,
        }
    }
    Ok(None)
}

/// Keeps the newest `keep` sessions, and says how many went. It also takes the records that running
/// processes have written under sessions that an earlier prune took.
pub fn prune(path: &Path, keep: u64) -> Result<u64> {
    let pruned = transact(path, Access::Change, PATIENCE, |db| {
        let (newest, kept) =
            ("SELECT id FROM sessions ORDER BY id DESC LIMIT 1 OFFSET ?", keep.min(i64::MAX as u64));
        let newest: Option<i64> = db.query_row(newest, [kept.cast_signed()], |row| row.get(0)).optional()?;
        Ok(db.execute("DELETE FROM sessions WHERE id <= ?", [newest])?)
    })?;
    let mut from = i64::MIN;
    while let Some(next) = transact(path, Access::Change, PATIENCE, |db| remove_orphans(db, from))? {
        from = next;
        std::thread::sleep(PAUSE);
    }
    Ok(pruned as u64)
}
