//! One object of a batch.

use crate::{
    Result,
    error::ensure,
    key::{Name, NameBuf},
    memory::Segments,
};

/// What happened to one item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Found, read or stored. A put of a name that is there already is done.
    Done,
    Missing,
    /// The memory given is not of the object's size.
    WrongSize,
    /// The object failed its check, and has been dropped.
    Damaged,
    /// The object is larger than the store, or than what may be evicted for it.
    NoRoom,
    /// The tier has written its bytes for the day.
    WriteLimit,
    /// It is not known; the call's error says why.
    Failed,
}

/// A few bytes that are stored and checked with an object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    bytes: [u8; Self::MAX_BYTES],
    len: u8,
}

impl Metadata {
    pub const MAX_BYTES: usize = 32;

    pub fn new(bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() <= Self::MAX_BYTES, Limit, "metadata has {} bytes; the limit is 32", bytes.len());
        let mut metadata = Self { len: bytes.len() as u8, ..Self::default() };
        metadata.bytes[..bytes.len()].copy_from_slice(bytes);
        Ok(metadata)
    }

    /// The bytes with zeros after them, and their count.
    pub(crate) fn padded(self) -> ([u8; Self::MAX_BYTES], usize) {
        (self.bytes, self.len.into())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

#[derive(Debug)]
pub struct Item<'a> {
    pub name: Name<'a>,
    /// The object without which this one is useless. It is evicted only after this one.
    pub parent: Option<Name<'a>>,
    /// Objects that name one group are evicted together.
    pub group: Option<Name<'a>>,
    /// Lower priorities are evicted first.
    pub priority: i8,
    /// Given to a put or reserve, and filled in by a hit.
    pub metadata: Metadata,
    /// A put's source or a get's destination.
    pub bytes: Segments<'a>,
    /// Given to a reserve, and otherwise filled in with the object's true size.
    pub size: u64,
    pub outcome: Outcome,
    /// Filled in by a get. A copy to another tier is stored only if its bytes still have this checksum.
    pub checksum: Option<u64>,
}

/// All that a put says of an object but its bytes.
#[derive(Clone, Debug)]
pub struct Label {
    pub name: NameBuf,
    pub parent: Option<NameBuf>,
    pub group: Option<NameBuf>,
    pub priority: i8,
    pub metadata: Metadata,
}

impl Label {
    pub fn named(name: NameBuf) -> Self {
        Self { name, parent: None, group: None, priority: 0, metadata: Metadata::default() }
    }

    pub fn of(item: &Item<'_>) -> Self {
        let (parent, group) = (item.parent.map(Into::into), item.group.map(Into::into));
        Self { name: item.name.into(), parent, group, priority: item.priority, metadata: item.metadata }
    }

    pub fn item(&self) -> Item<'_> {
        Item {
            parent: self.parent.as_ref().map(NameBuf::as_name),
            group: self.group.as_ref().map(NameBuf::as_name),
            priority: self.priority,
            metadata: self.metadata,
            ..Item::new(self.name.as_name())
        }
    }
}

impl<'a> Item<'a> {
    pub fn new(name: Name<'a>) -> Self {
        Self {
            name,
            parent: None,
            group: None,
            priority: 0,
            metadata: Metadata::default(),
            bytes: Segments::default(),
            size: 0,
            outcome: Outcome::Failed,
            checksum: None,
        }
    }

    pub fn with_bytes(name: Name<'a>, bytes: impl Into<Segments<'a>>) -> Self {
        Self { bytes: bytes.into(), ..Self::new(name) }
    }

    pub(super) fn check_unchanged(&self, checksum: u64) -> Result<()> {
        ensure!(
            self.checksum.is_none_or(|read| read == checksum),
            Damaged,
            "its bytes changed after they were read"
        );
        Ok(())
    }

    pub(super) fn check_storable(&self, size: u64) -> Result<()> {
        ensure!(size > 0, Invalid, "\"{}\" has no bytes; an object has at least one", self.name);
        ensure!(self.parent != Some(self.name), Invalid, "\"{}\" names itself as its parent", self.name);
        Ok(())
    }
}
