//! The process's one recorder: starting and stopping it, and handing it records.

use std::{
    env, iter,
    path::PathBuf,
    str::FromStr,
    sync::{
        Arc, Once,
        atomic::{AtomicBool, AtomicU8, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{Record, action::Action, file, queue::Queue, record::Id, source::configurations, writer::Link};
use crate::{
    Error, ErrorKind, Result,
    error::{ensure, error},
    sys::{self, fork::PerProcess, sync::Mutex},
};

const MIN_FILE_BYTES: u64 = 1 << 20;
pub const MAX_TEXT_BYTES: usize = 4096;
/// How long a start waits for the file, and an exit for the last records.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Level {
    #[default]
    Basic = 1,
    Full = 2,
}

impl Level {
    pub fn name(self) -> &'static str {
        if self == Self::Basic { "basic" } else { "full" }
    }
}

impl FromStr for Level {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known =
            [Self::Basic, Self::Full].into_iter().find(|level| level.name().eq_ignore_ascii_case(name));
        known.ok_or_else(|| error!(Invalid, "{name:?} is no level; give basic or full"))
    }
}

#[derive(Clone, Debug)]
pub struct Options {
    pub path: PathBuf,
    pub level: Level,
    pub label: String,
    /// Past this, the oldest records in the file go.
    pub max_bytes: u64,
}

impl Options {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), level: Level::Basic, label: String::new(), max_bytes: 256 << 20 }
    }

    fn from_environment() -> Result<Option<Self>> {
        fn read<T>(name: &str, into: &mut T, parse: impl Fn(&str) -> Result<T>) -> Result<()> {
            let Some(text) = env::var_os(name).filter(|text| !text.is_empty()) else { return Ok(()) };
            *into = parse(text.to_string_lossy().trim()).map_err(|error| error.within(name))?;
            Ok(())
        }
        let Some(path) = env::var_os("KVLOFT_RECORDS").filter(|path| !path.is_empty()) else {
            return Ok(None);
        };
        let mut options = Self::new(path);
        read("KVLOFT_RECORDS_LEVEL", &mut options.level, str::parse)?;
        read("KVLOFT_RECORDS_LABEL", &mut options.label, |text| Ok(text.into()))?;
        read("KVLOFT_RECORDS_SIZE", &mut options.max_bytes, |text| {
            parse_size::parse_size(text).map_err(|_| error!(Invalid, "{text:?} is not a size such as 256MiB"))
        })?;
        Ok(Some(options))
    }

    fn checked(mut self) -> Result<Self> {
        let size = self.max_bytes;
        ensure!(
            size >= MIN_FILE_BYTES,
            Limit,
            "the records file is limited to {size} bytes; the least is 1 MiB"
        );
        check_text("the label", &self.label)?;
        ensure!(!self.path.as_os_str().is_empty(), Invalid, "the records file's path is empty");
        // The process may change its directory later.
        self.path =
            std::path::absolute(&self.path).map_err(|cause| Error::io("find the directory", cause))?;
        Ok(self)
    }
}

fn check_text(what: &str, text: &str) -> Result<()> {
    ensure!(text.len() <= MAX_TEXT_BYTES, Limit, "{what} has more than {MAX_TEXT_BYTES} bytes");
    Ok(())
}

/// 0, or a `Level`. It is all that a call looks at while nothing is recorded.
static LEVEL: AtomicU8 = AtomicU8::new(0);

#[derive(Default)]
struct Recorder {
    /// What a forked child records with, once it has a handle. A fork may well find `running` locked.
    options: Mutex<Option<Options>>,
    /// After the first handle or start, the environment has had its say.
    is_decided: AtomicBool,
    /// Held through a start or stop.
    turn: Mutex<()>,
    running: Mutex<Option<Running>>,
}

struct Running {
    queue: Queue,
    link: Arc<Link>,
}

#[inline]
fn recorder() -> &'static Recorder {
    static RECORDER: PerProcess<Recorder> = PerProcess::new();
    RECORDER.get(|parent| {
        let options = parent.and_then(|parent| parent.options.try_lock()?.clone());
        let is_off = options.is_none() && parent.is_some_and(|parent| parent.is_decided.load(Relaxed));
        Recorder { options: Mutex::new(options), is_decided: is_off.into(), ..Recorder::default() }
    })
}

impl Recorder {
    fn link(&self) -> Option<Arc<Link>> {
        self.running.lock().as_ref().map(|running| running.link.clone())
    }

    fn launch(&self, options: Options) -> Result<Arc<Link>> {
        static AT_EXIT: Once = Once::new();
        extern "C" fn at_exit() {
            let _ = std::panic::catch_unwind(|| stop(PATIENCE));
        }
        let () = file::check_built()?;
        let link = Link::new(options.checked()?);
        AT_EXIT.call_once(|| sys::host::at_exit(at_exit));
        let queue = Queue::new();
        *self.running.lock() = Some(Running { queue, link: link.clone() });
        link.spawn_writer().inspect_err(|_| *self.running.lock() = None)?;
        *self.options.lock() = Some(link.options.clone());
        LEVEL.store(link.options.level as u8, Relaxed);
        configurations().lock().values().for_each(|record| note(|| record.clone()));
        Ok(link)
    }

    fn halt(&self, timeout: Duration) -> Result<()> {
        LEVEL.store(0, Relaxed);
        *self.options.lock() = None;
        let Some(link) = self.link() else { return Ok(()) };
        let result = link.flush(timeout);
        let running = self.running.lock().take();
        drop(running);
        link.close();
        result
    }
}

/// Runs `body` on the queue, if it is still this writer's.
pub(super) fn with_queue<T>(link: &Arc<Link>, body: impl FnOnce(&mut Queue) -> T) -> Option<T> {
    let mut running = recorder().running.lock();
    running
        .as_mut()
        .filter(|running| Arc::ptr_eq(&running.link, link))
        .map(|running| body(&mut running.queue))
}

/// Starts a session, after ending the one that is running. It fails if the file cannot be used, unless it
/// is only locked.
pub fn start(options: Options) -> Result<()> {
    let (recorder, options) = (recorder(), options.checked()?);
    let _turn = recorder.turn.lock();
    recorder.is_decided.store(true, Relaxed);
    let _ = recorder.halt(PATIENCE);
    match recorder.launch(options)?.flush(PATIENCE) {
        Err(error) if error.kind() != ErrorKind::Timeout => {
            let _ = recorder.halt(Duration::ZERO);
            Err(error)
        }
        _ => Ok(()),
    }
}

/// Starts recording if `KVLOFT_RECORDS` names a file, or the parent of a fork was recording. Every handle
/// calls it, and only a call before any start or stop counts. It does not wait for the file.
pub fn start_from_environment() -> Result<()> {
    let recorder = recorder();
    if recorder.is_decided.load(Relaxed) {
        return Ok(());
    }
    let _turn = recorder.turn.lock();
    if recorder.is_decided.load(Relaxed) {
        return Ok(());
    }
    let inherited = recorder.options.lock().take();
    let options = inherited.map_or_else(Options::from_environment, |options| Ok(Some(options)));
    let result = options.and_then(|options| options.map(|options| recorder.launch(options)).transpose());
    recorder.is_decided.store(true, Relaxed);
    result.map(drop)
}

/// Waits until all that was recorded so far is in the file, or says why it is not.
pub fn flush(timeout: Duration) -> Result<()> {
    recorder().link().map_or(Ok(()), |link| link.flush(timeout))
}

/// Flushes and ends the session. Nothing is recorded afterwards, whatever it returns.
pub fn stop(timeout: Duration) -> Result<()> {
    let recorder = recorder();
    let _turn = recorder.turn.lock();
    recorder.is_decided.store(true, Relaxed);
    recorder.halt(timeout)
}

/// The engine's own note. With a duration it is a span, which ends now.
pub fn mark(name: &str, text: &str, duration: Option<Duration>) -> Result<()> {
    ensure!(!name.is_empty(), Invalid, "the name is empty");
    check_text("the name", name).and(check_text("the text", text))?;
    start_from_environment().unwrap_or_else(|error| tracing::warn!("nothing is recorded: {error}"));
    note(|| {
        let (name, text) = (name.into(), text.into());
        match duration {
            Some(duration) => Record::Span { name, text, duration_ns: duration.as_nanos() as u64 },
            None => Record::Mark { name, text },
        }
    });
    Ok(())
}

#[inline]
pub fn is_full() -> bool {
    LEVEL.load(Relaxed) == Level::Full as u8
}

/// Records at either level.
#[inline]
pub fn note(record: impl FnOnce() -> Record) {
    if LEVEL.load(Relaxed) != 0 {
        note_blocks(record(), iter::empty());
    }
}

/// Records a record whose own list of blocks is left empty.
#[inline]
pub fn note_blocks(record: Record, blocks: impl ExactSizeIterator<Item = Id>) {
    enqueue(|queue| queue.push(record, blocks));
}

/// Records at the full level.
#[inline]
pub fn note_action(handle: u32, action: impl FnOnce() -> Action) {
    if is_full() {
        push_action(handle, action());
    }
}

#[inline(never)]
fn push_action(handle: u32, action: Action) {
    enqueue(|queue| queue.push_action(handle, action));
}

#[inline]
fn enqueue(push: impl FnOnce(&mut Queue) -> bool) {
    let mut running = recorder().running.lock();
    if let Some(Running { queue, link }) = &mut *running
        && push(queue)
    {
        let link = link.clone();
        drop(running);
        link.hurry();
    }
}
