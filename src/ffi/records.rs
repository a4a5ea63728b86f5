//! The flight recorder: recording, reading and pruning.

use std::{
    borrow::Cow,
    ffi::{c_char, c_void},
    path::Path,
    time::Duration,
};

use super::{
    args::{Growable, optional_text, options, output, text},
    op::timeout,
    status::{boundary, c_string, kvloft_status},
};
use crate::{
    Result,
    error::error,
    records::{self, Filter, Level, Options, Records, Sessions},
    store::StoreOptions,
    sys::host::path_from_bytes,
};

/// ---- What is recorded: `kvloft_records_options.level`
///
/// Configuration, counters, refusals, expired leases, damage, faults, purges and the engine's marks. A run
/// that stores, evicts and purges nothing, and meets no fault, writes no rows.
pub const KVLOFT_RECORDS_BASIC: u32 = 0;
/// Also each request's keyed hashes, and each publish, eviction and move between tiers.
pub const KVLOFT_RECORDS_FULL: u32 = 1;

/// The most bytes of a label, or of a mark's name or detail.
pub const KVLOFT_RECORDS_MAX_TEXT: usize = 4096;
const _: () = assert!(KVLOFT_RECORDS_MAX_TEXT == records::MAX_TEXT_BYTES);

#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_records_options {
    pub struct_size: u32,
    /// A `KVLOFT_RECORDS_*`.
    pub level: u32,
    /// Names the session. It may be NULL.
    pub label: *const c_char,
    /// Past this, the file's oldest records go. The default is 256 MiB.
    pub max_bytes: u64,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_records_options {}

/// Safety: the header's pointer rules.
unsafe fn file<'a>(path: *const c_char) -> Result<&'a Path> {
    // SAFETY: by this function's contract.
    unsafe { text(path, "path").map(path_from_bytes) }
}

/// Safety: the header's pointer rules.
unsafe fn words<'a>(text: *const c_char) -> Cow<'a, str> {
    // SAFETY: by this function's contract.
    String::from_utf8_lossy(unsafe { optional_text(text) }.unwrap_or_default())
}

/// Starts recording the whole process to a file that any number of processes may share, after ending the
/// session that is running. It takes the place of the variable `KVLOFT_RECORDS`. `settings` may be NULL. It
/// fails if the file cannot be used, unless it is only locked. Later trouble with the file costs records
/// only.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_records_start(
    path: *const c_char,
    settings: *const kvloft_records_options,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let (defaults, settings) = (Options::new(file(path)?), options(settings, "settings")?);
        let level = match settings.level {
            KVLOFT_RECORDS_BASIC => Level::Basic,
            KVLOFT_RECORDS_FULL => Level::Full,
            other => return Err(error!(Invalid, "level is {other}, which is no KVLOFT_RECORDS_* level")),
        };
        let max_bytes = if settings.max_bytes == 0 { defaults.max_bytes } else { settings.max_bytes };
        records::start(Options { level, label: words(settings.label).into(), max_bytes, ..defaults })
    })
}

/// Waits until all that was recorded so far is in the file, or says why it is not. `exit` does so too, for
/// up to 2 s.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn kvloft_records_flush(timeout_ms: u32) -> kvloft_status {
    boundary(|| records::flush(timeout(timeout_ms).unwrap_or(StoreOptions::TIMEOUT)))
}

/// Flushes, and ends the session whatever it returns. `KVLOFT_RECORDS` starts none afterwards.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn kvloft_records_stop(timeout_ms: u32) -> kvloft_status {
    boundary(|| records::stop(timeout(timeout_ms).unwrap_or(StoreOptions::TIMEOUT)))
}

/// Records the engine's own mark, or with a duration, a span that ends now. `detail` may be NULL. Both are
/// stored as they are. With no recording, it does nothing.
///
/// Threads: any. It never waits for the file. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_records_mark(
    name: *const c_char,
    detail: *const c_char,
    duration_ns: u64,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let (name, duration) =
            (String::from_utf8_lossy(text(name, "name")?), Duration::from_nanos(duration_ns));
        records::mark(&name, &words(detail), Some(duration).filter(|duration| !duration.is_zero()))
    })
}

/// One process's run.
#[repr(C)]
pub struct kvloft_session {
    pub struct_size: u32,
    pub pid: u32,
    /// A later session has a higher one. It is never 0.
    pub id: u64,
    /// Since 1970.
    pub start_us: u64,
    /// kvloft's.
    pub version: *const c_char,
    pub label: *const c_char,
    /// The operating system, processor, kernel and host name.
    pub system: *const c_char,
    /// "basic" or "full".
    pub level: *const c_char,
}

/// Takes a session, which lasts for the call, and returns 0 for the next. It must not throw.
pub type kvloft_session_fn =
    Option<unsafe extern "C" fn(user: *mut c_void, session: *const kvloft_session) -> i32>;

/// Gives `each` the sessions of a file, oldest first. `out_skipped` counts the rows that did not decode. A
/// file of another format version is `KVLOFT_ERROR_MISMATCH`, and one that stays locked for 5 s is
/// `KVLOFT_ERROR_BUSY`.
///
/// Threads: any. The callback may call kvloft, and holds up no writer. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_records_sessions(
    path: *const c_char,
    each: kvloft_session_fn,
    user: *mut c_void,
    out_skipped: *mut u64,
) -> kvloft_status {
    // SAFETY: the header's pointer rules; all that the callback gets outlives its call.
    boundary(|| unsafe {
        let (skipped, mut sessions) =
            (output(out_skipped, "out_skipped")?.write(0), Sessions::of(file(path)?));
        let each = each.ok_or_else(|| error!(Invalid, "each is NULL"))?;
        for session in &mut sessions {
            let session = session?;
            let texts = [&session.version, &session.label, &session.system, &session.level]
                .map(|text| c_string(text));
            let [version, label, system, level] = texts.each_ref().map(|text| text.as_ptr());
            let (struct_size, records::Session { id, start_us, pid, .. }) =
                (size_of::<kvloft_session>() as u32, session);
            if each(user, &kvloft_session { struct_size, pid, id, start_us, version, label, system, level })
                != 0
            {
                break;
            }
        }
        *skipped = sessions.skipped();
        Ok(())
    })
}

/// One entry of the flight recorder.
#[repr(C)]
pub struct kvloft_record {
    pub struct_size: u32,
    pub reserved: u32,
    pub session: u64,
    /// Counts the session's records of every kind from 0. A dropped one leaves a gap.
    pub sequence: u64,
    /// Since the session's start, by the monotonic clock.
    pub time_ns: u64,
    pub kind: *const c_char,
    /// CBOR. `docs/formats.md` has each kind's fields.
    pub body: *const u8,
    pub body_size: usize,
}

/// Takes a record, which lasts for the call, and returns 0 for the next. It must not throw.
pub type kvloft_record_fn =
    Option<unsafe extern "C" fn(user: *mut c_void, record: *const kvloft_record) -> i32>;

/// As `kvloft_records_sessions`, for the records of a `kind` and a `session`, by session and then by sequence
/// number. NULL is every kind, and 0 every session. Its memory does not grow with the file.
///
/// Threads: any. The callback may call kvloft, and holds up no writer. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_records_read(
    path: *const c_char,
    kind: *const c_char,
    session: u64,
    each: kvloft_record_fn,
    user: *mut c_void,
    out_skipped: *mut u64,
) -> kvloft_status {
    // SAFETY: the header's pointer rules; all that the callback gets outlives its call.
    boundary(|| unsafe {
        let (skipped, kind) =
            (output(out_skipped, "out_skipped")?.write(0), (!kind.is_null()).then(|| words(kind)));
        let each = each.ok_or_else(|| error!(Invalid, "each is NULL"))?;
        let (session, kind) = (Some(session).filter(|&id| id != 0), kind.as_deref());
        let mut rows = Records::of(file(path)?, Filter { session, kinds: kind.as_slice() })?;
        for found in &mut rows {
            let (row, _) = found?;
            let kind = c_string(row.kind);
            let record = kvloft_record {
                struct_size: size_of::<kvloft_record>() as u32,
                reserved: 0,
                session: row.session,
                sequence: row.sequence,
                time_ns: row.time_ns,
                kind: kind.as_ptr(),
                body: row.body.as_ptr(),
                body_size: row.body.len(),
            };
            if each(user, &record) != 0 {
                break;
            }
        }
        *skipped = rows.skipped();
        Ok(())
    })
}

/// Keeps the newest `keep` sessions of a file, and says how many went. What a running process writes under a
/// pruned session goes at the next prune.
///
/// Threads: any, and other processes may write meanwhile. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_records_prune(
    path: *const c_char,
    keep: u64,
    out_pruned: *mut u64,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let pruned = output(out_pruned, "out_pruned")?.write(0);
        *pruned = records::prune(file(path)?, keep)?;
        Ok(())
    })
}
