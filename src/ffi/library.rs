//! Calls that need no handle: the version and the log.

use std::{
    cell::Cell,
    ffi::{c_char, c_void},
    fmt::{Debug, Write},
};

use tracing::{Event, Level, Metadata, Subscriber, field::Field, span};

use super::status::{boundary, c_string, kvloft_status};
use crate::{
    error::ensure,
    sys::{fork::PerProcess, sync::RwLock},
};

/// The library's version, such as "0.1.0".
///
/// Threads: any. The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn kvloft_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// ---- Log levels, for `kvloft_set_log`
pub const KVLOFT_LOG_ERROR: u32 = 1;
pub const KVLOFT_LOG_WARNING: u32 = 2;
pub const KVLOFT_LOG_INFO: u32 = 3;
pub const KVLOFT_LOG_DEBUG: u32 = 4;

/// Takes one log line, which lasts for the call. It may run on any thread, several at once, and must
/// not throw. It may call kvloft, but the call that logs waits for it, and what those calls log is dropped.
pub type kvloft_log_fn = Option<unsafe extern "C" fn(user: *mut c_void, level: u32, message: *const c_char)>;

#[derive(Clone, Copy, Default)]
struct Sink {
    callback: kvloft_log_fn,
    user: usize,
    max_level: u32,
}

/// A forked child keeps its parent's sink, unless that was being replaced.
fn sink() -> &'static RwLock<Sink> {
    static SINK: PerProcess<RwLock<Sink>> = PerProcess::new();
    SINK.get(|parent| RwLock::new(parent.and_then(RwLock::try_read).map(|sink| *sink).unwrap_or_default()))
}

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Sends log lines up to `max_level` (a `KVLOFT_LOG_*`) to `callback`. NULL, the default, is silence.
///
/// Threads: any. Borrows `user` until the next call of this function returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_set_log(
    callback: kvloft_log_fn,
    user: *mut c_void,
    max_level: u32,
) -> kvloft_status {
    boundary(|| {
        ensure!(
            max_level <= KVLOFT_LOG_DEBUG,
            Invalid,
            "max_level is {max_level}, which is no KVLOFT_LOG_* level"
        );
        ensure!(!IN_CALLBACK.get(), Busy, "the log callback cannot replace itself");
        // This fails only when the bridge is in place already.
        let _ = tracing::subscriber::set_global_default(Bridge);
        *sink().write() = Sink { callback, user: user.expose_provenance(), max_level };
        Ok(())
    })
}

/// Passes events to the sink. kvloft opens no spans.
struct Bridge;

impl Subscriber for Bridge {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn event(&self, event: &Event<'_>) {
        let level = match *event.metadata().level() {
            Level::ERROR => KVLOFT_LOG_ERROR,
            Level::WARN => KVLOFT_LOG_WARNING,
            Level::INFO => KVLOFT_LOG_INFO,
            _ => KVLOFT_LOG_DEBUG,
        };
        if IN_CALLBACK.get() {
            return;
        }
        let sink = sink().read();
        let Some(callback) = sink.callback.filter(|_| level <= sink.max_level) else { return };
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| {
            let _ = write!(message, "{value:?}");
        });
        IN_CALLBACK.set(true);
        // SAFETY: the read lock keeps `kvloft_set_log` from returning while `user` is in use.
        unsafe {
            callback(std::ptr::with_exposed_provenance_mut(sink.user), level, c_string(&message).as_ptr())
        };
        IN_CALLBACK.set(false);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
