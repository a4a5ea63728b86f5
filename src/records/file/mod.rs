//! The SQLite file. `docs/formats.md` has its tables.
//!
//! Each transaction has a connection of its own, and no fork happens during one. So a child inherits none
//! of SQLite's locks, and a file that is deleted or replaced is noticed. For the same reason the file has a
//! rollback journal, since a write-ahead log needs its connections to stay open.

mod append;
mod prune;
mod read;

use std::{
    fs,
    path::{self, Path},
    time::{Duration, Instant},
};

pub(super) use append::Appender;
pub use prune::prune;
pub(super) use read::{rows, sessions};
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::Record;
use crate::{
    Error, ErrorKind, Result,
    error::{ensure, error},
    sys,
};

/// "KVLR".
const APPLICATION_ID: i64 = 0x4b56_4c52;
const VERSION: i64 = 1;
const SCHEMA: &str = "
    CREATE TABLE file (token INTEGER NOT NULL, trimmed INTEGER NOT NULL) STRICT;
    CREATE TABLE sessions (
        id INTEGER PRIMARY KEY, start_us INTEGER NOT NULL, version TEXT NOT NULL, label TEXT NOT NULL,
        pid INTEGER NOT NULL, system TEXT NOT NULL, level TEXT NOT NULL) STRICT;
    CREATE TABLE records (
        row INTEGER PRIMARY KEY AUTOINCREMENT, session INTEGER NOT NULL, sequence INTEGER NOT NULL,
        time_ns INTEGER NOT NULL, kind TEXT NOT NULL, body BLOB NOT NULL) STRICT;
    CREATE INDEX stamps ON records (session, sequence);
    INSERT INTO file VALUES (random(), 0);";

/// SQLite's smallest page. It takes a file of one byte for an empty one, and would overwrite it.
const LEAST_FILE_BYTES: u64 = 512;
/// How long one attempt waits for a lock, while it keeps forks waiting.
const LOCK_WAIT: Duration = Duration::from_millis(10);
/// How long reading and pruning wait for a file that stays locked.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) fn check_built() -> Result<()> {
    Ok(())
}

pub(super) fn encode(record: &Record) -> Vec<u8> {
    let mut body = Vec::with_capacity(256);
    // Writing to a list cannot fail.
    let _ = ciborium::into_writer(record, &mut body);
    body
}

pub(super) fn decode(mut body: &[u8]) -> Option<Record> {
    ciborium::from_reader(&mut body).ok().filter(|_| body.is_empty())
}

impl From<rusqlite::Error> for Error {
    fn from(cause: rusqlite::Error) -> Self {
        match cause.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => error!(Busy, "it is locked"),
            Some(ErrorCode::NotADatabase) => foreign(),
            Some(ErrorCode::DiskFull | ErrorCode::OutOfMemory) => error!(NoSpace, "{cause}"),
            // The statements are right for a whole file, so it is the tables that are wrong.
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::Unknown | ErrorCode::ConstraintViolation) | None => {
                error!(Damaged, "it is damaged: {}", cause.to_string().escape_debug())
            }
            Some(_) => error!(Io, "{cause}"),
        }
    }
}

fn foreign() -> Error {
    error!(Mismatch, "it is not a records file, or its header is damaged")
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Read,
    Change,
    /// Makes the file and its tables if need be.
    Make,
}

/// Whether the file has its tables. One that is not ours, or not of this version, is refused.
fn is_made(db: &Connection) -> Result<bool> {
    let number = |sql| db.query_row(sql, [], |row| row.get::<_, i64>(0));
    match (number("PRAGMA application_id")?, number("PRAGMA user_version")?) {
        (APPLICATION_ID, VERSION) => Ok(true),
        (APPLICATION_ID, other) => {
            Err(error!(Mismatch, "it has format version {other}, and this kvloft has version {VERSION}"))
        }
        (0, 0) if number("SELECT count(*) FROM sqlite_schema")? == 0 => Ok(false),
        _ => Err(foreign()),
    }
}

fn attempt<T: Default>(
    path: &Path,
    access: Access,
    body: impl FnOnce(&Connection) -> Result<T>,
) -> Result<T> {
    if access == Access::Make {
        sys::file::create_private(path).map_err(|cause| Error::io("create it", cause))?;
    }
    let metadata = fs::metadata(path).map_err(|cause| Error::io("open it", cause))?;
    ensure!(metadata.is_file(), Invalid, "it is not a regular file");
    if (1..LEAST_FILE_BYTES).contains(&metadata.len()) {
        return Err(foreign());
    }
    // A write past `ulimit -f` would kill a caller with SIGXFSZ. The writer's thread takes no signals.
    let may_write = access == Access::Make || 2 * metadata.len() <= sys::file::size_limit();
    ensure!(may_write || access == Access::Read, Limit, "it and its journal may not fit under ulimit -f");
    // A reader may have to undo the transaction of a writer that was killed. Closing undoes our own.
    let mode = if may_write { OpenFlags::SQLITE_OPEN_READ_WRITE } else { OpenFlags::SQLITE_OPEN_READ_ONLY };
    let db = Connection::open_with_flags(path, mode | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    db.busy_timeout(LOCK_WAIT)?;
    if access == Access::Make && metadata.len() == 0 {
        // Without this, the file would never shrink.
        db.execute_batch("PRAGMA auto_vacuum = FULL")?;
    }
    db.execute_batch(if access == Access::Read {
        "BEGIN"
    } else {
        "PRAGMA synchronous = NORMAL; BEGIN EXCLUSIVE"
    })?;
    let is_made = is_made(&db)?;
    if access == Access::Make {
        sys::file::make_private(path).map_err(|cause| Error::io("make it private", cause))?;
        if !is_made {
            db.execute_batch(&format!(
                "PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION}; {SCHEMA}"
            ))?;
        }
    } else if !is_made {
        return Ok(T::default());
    }
    let value = body(&db)?;
    db.execute_batch("COMMIT")?;
    Ok(value)
}

/// Runs `body` in a transaction, and again while the file is locked. A file with no tables yet gives the
/// default.
fn transact<T: Default>(
    path: &Path,
    access: Access,
    patience: Duration,
    mut body: impl FnMut(&Connection) -> Result<T>,
) -> Result<T> {
    let start = Instant::now();
    // SQLite gives some relative names a meaning, such as ":memory:".
    let result = path::absolute(path).map_err(|cause| Error::io("open it", cause)).and_then(|path| {
        loop {
            match sys::fork::between_forks(LOCK_WAIT, || attempt(&path, access, &mut body))
                .and_then(|result| result)
            {
                Err(error) if error.kind() == ErrorKind::Busy && start.elapsed() < patience => {
                    std::thread::sleep(Duration::from_millis(1));
                }
                result => return result,
            }
        }
    });
    result.map_err(|error| error.within(format_args!("records file {path:?}")))
}
