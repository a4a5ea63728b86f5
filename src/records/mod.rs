//! The counters, which are always on, and the flight recorder. `docs/operating.md` describes both.

pub mod action;
#[cfg_attr(not(feature = "records"), path = "no_file.rs")]
mod file;
mod meter;
pub mod metric;
mod prometheus;
mod queue;
mod reader;
pub mod record;
mod recorder;
mod source;
mod writer;

pub use file::prune;
pub use meter::{Sample, samples};
pub use prometheus::prometheus_text;
pub use reader::{Filter, Records, Row, Session, Sessions};
pub use record::Record;
pub use recorder::{Level, MAX_TEXT_BYTES, Options, flush, mark, start, start_from_environment, stop};
pub(crate) use recorder::{is_full, note, note_action, note_blocks};
pub(crate) use source::Source;
