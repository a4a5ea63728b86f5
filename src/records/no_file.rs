//! Stands in for `file/` in a build without the flight recorder. Every use of a file is refused.

use std::path::Path;

use super::{Options, Record, Row, Session, reader::Position};
use crate::{Result, error::error};

pub(super) fn check_built<T>() -> Result<T> {
    Err(error!(Unsupported, "this build has KVLOFT_RECORDS off"))
}

pub(super) fn encode(_: &Record) -> Vec<u8> {
    Vec::new()
}

pub(super) fn decode(_: &[u8]) -> Option<Record> {
    None
}

pub(super) fn sessions(_: &Path, _: &mut Position) -> Result<Vec<Session>> {
    check_built()
}

pub(super) fn rows(_: &Path, _: &[&str], _: &mut Position) -> Result<Vec<Row>> {
    check_built()
}

pub fn prune(_: &Path, _: u64) -> Result<u64> {
    check_built()
}

pub(super) struct Appender;

impl Appender {
    pub fn new(_: &Options, _: Session) -> Self {
        Self
    }

    pub fn has_session(&self) -> bool {
        false
    }

    pub fn batch_bytes(&self) -> usize {
        0
    }

    pub fn make(&self) -> Result<()> {
        check_built()
    }

    pub fn append(&mut self, _: &[Row]) -> Result<bool> {
        check_built()
    }
}
