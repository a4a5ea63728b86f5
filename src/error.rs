//! The one error type: a fixed kind, and a message that names the cause.

use std::{any::Any, fmt::Display, io};

/// What went wrong. A miss is never an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// An argument, URL or input is malformed.
    Invalid,
    /// Input is past a stated limit.
    Limit,
    /// This build cannot do what was asked.
    Unsupported,
    /// Something is in use; trying again later may work.
    Busy,
    /// The deadline passed.
    Timeout,
    /// The caller cancelled the work.
    Cancelled,
    /// The operating system refused or failed.
    Io,
    /// The file system or memory is full.
    NoSpace,
    /// Stored bytes failed their check.
    Damaged,
    /// Stored data has another format version, or other settings than were asked for.
    Mismatch,
    /// The handle or id is no longer, or never was, valid in this process.
    Stale,
    /// A fault in kvloft itself.
    Internal,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string().into() }
    }

    /// `doing` completes "cannot …".
    #[cold]
    pub fn io(doing: impl Display, cause: impl Into<io::Error>) -> Self {
        use io::ErrorKind::{OutOfMemory, QuotaExceeded, StorageFull};
        let cause = cause.into();
        let full = matches!(cause.kind(), StorageFull | QuotaExceeded | OutOfMemory);
        Self::new(
            if full { ErrorKind::NoSpace } else { ErrorKind::Io },
            format_args!("cannot {doing}: {cause}"),
        )
    }

    #[cold]
    pub(crate) fn from_panic(panic: &(dyn Any + Send)) -> Self {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Self::new(ErrorKind::Internal, format_args!("internal fault: {}", text.unwrap_or("a panic")))
    }

    /// Says where the error arose, such as which item of a batch.
    #[cold]
    pub fn within(self, place: impl Display) -> Self {
        Self::new(self.kind, format_args!("{place}: {self}"))
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Makes an [`Error`] of the named kind from a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an [`Error`] of the named kind unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!($kind, $($message)+));
        }
    };
}

pub(crate) use {ensure, error};
