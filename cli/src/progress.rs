//! Shows how long work is getting on, on stderr if that is a terminal.

use std::{
    io::{self, IsTerminal},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use kvloft::op::Control;

/// Work that ends sooner shows nothing.
const DELAY: Duration = Duration::from_millis(300);
const REDRAW: Duration = Duration::from_millis(100);

/// What the work counts, and to how much if that is known.
#[derive(Clone, Copy)]
pub enum Measure {
    Time,
    Count(Option<u64>),
    Bytes(Option<u64>),
}

impl Measure {
    fn template(self) -> &'static str {
        match self {
            Self::Time => "{spinner} {msg}  {elapsed}",
            Self::Count(None) => "{spinner} {msg}  {human_pos}  {elapsed}",
            Self::Bytes(None) => "{spinner} {msg}  {bytes}  {elapsed}",
            Self::Count(Some(_)) => "{msg} {wide_bar} {percent}%  {eta} left",
            Self::Bytes(Some(_)) => "{msg} {wide_bar} {bytes} of {total_bytes}  {eta} left",
        }
    }
}

pub fn is_shown() -> bool {
    io::stderr().is_terminal()
}

fn run<T>(
    (what, measure): (&'static str, Measure),
    update: impl Fn(&ProgressBar) + Sync,
    work: impl FnOnce(&ProgressBar) -> T,
) -> T {
    let bar = &ProgressBar::hidden().with_message(what);
    if !is_shown() {
        return work(bar);
    }
    bar.set_style(ProgressStyle::with_template(measure.template()).expect("the templates are well formed"));
    if let Measure::Count(Some(total)) | Measure::Bytes(Some(total)) = measure {
        bar.set_length(total);
    }
    let update = &update;
    thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        // Without the thread, the work only goes unseen.
        let _ = thread::Builder::new().spawn_scoped(scope, move || {
            let goes_on = |wait| ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
            if goes_on(DELAY) {
                bar.set_draw_target(ProgressDrawTarget::stderr());
                while goes_on(REDRAW) {
                    update(bar);
                    bar.tick();
                }
                bar.finish_and_clear();
            }
        });
        work(bar)
    })
}

/// For work that moves the bar itself. It must not write to the terminal.
pub fn watch<T>(what: &'static str, measure: Measure, work: impl FnOnce(&ProgressBar) -> T) -> T {
    run((what, measure), |_| {}, work)
}

/// For a call that reports its bytes to a control.
pub fn watch_call<T>(
    what: &'static str,
    total: Option<u64>,
    control: &Control,
    call: impl FnOnce() -> T,
) -> T {
    let before = control.bytes_moved();
    run((what, Measure::Bytes(total)), |bar| bar.set_position(control.bytes_moved() - before), |_| call())
}
