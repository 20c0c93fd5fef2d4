//! The library's errors.

use std::fmt;

use crate::error::{self, Fault};
use crate::protocol::rma::Nak;
use crate::rma::{OpError, Timeout};

pub type Result<T> = std::result::Result<T, Error>;

/// Its text names the cause and, where one is known, the fix.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The bytes lie outside the local or the remote memory.
    OutOfBounds,
    /// The owner did not register its memory for this kind of access.
    PermissionDenied,
    /// This rank's own memory was given as a peer's.
    LocalAsRemote,
    /// The remote memory is a third rank's.
    WrongOwner,
    /// The owner has deregistered the memory.
    StaleDescriptor,
    /// The time was up. What was waited for goes on, and may be waited for again.
    Timeout,
    /// An atomic add or a signal was left out, since an operation before it had failed.
    Cancelled,
    InvalidArgument,
    /// The settings, or calls that do not fit together.
    InvalidUsage,
    /// The peer, or the network on the way to it.
    Remote,
    /// This machine: a system call, an adapter, a limit.
    System,
}

impl Error {
    /// For a [`Bootstrap`](super::Bootstrap) of the application's own.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { kind, message }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(super) fn argument(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub(super) fn timeout(what: impl fmt::Display, timeout: &Timeout) -> Self {
        let message = format!("gave up waiting for {what} after {:?}", timeout.limit());
        Self::new(ErrorKind::Timeout, message)
    }

    pub(super) fn context(self, context: impl fmt::Display) -> Self {
        Self::new(self.kind, format!("{context}: {self}"))
    }
}

impl From<error::Error> for Error {
    fn from(error: error::Error) -> Self {
        let kind = match error.fault() {
            Fault::Local => ErrorKind::System,
            Fault::Remote => ErrorKind::Remote,
            Fault::Usage => ErrorKind::InvalidUsage,
            Fault::Argument => ErrorKind::InvalidArgument,
        };
        Self::new(kind, error.to_string())
    }
}

impl From<Nak> for Error {
    fn from(nak: Nak) -> Self {
        let kind = match nak {
            Nak::Stale => ErrorKind::StaleDescriptor,
            Nak::OutOfBounds { .. } => ErrorKind::OutOfBounds,
            Nak::Forbidden(_) => ErrorKind::PermissionDenied,
            Nak::Misaligned => ErrorKind::InvalidArgument,
            Nak::Skipped => ErrorKind::Cancelled,
            Nak::Failed(_) => ErrorKind::Remote,
        };
        Self::new(kind, nak.to_string())
    }
}

impl From<OpError> for Error {
    fn from(failure: OpError) -> Self {
        match failure {
            OpError::Denied(nak) => Self::from(nak).context("the owner refused an operation"),
            OpError::Failed(error) | OpError::Broken(error) => error.into(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
