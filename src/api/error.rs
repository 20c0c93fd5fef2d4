//! The library's errors.

use std::fmt;

use crate::error::{self, Fault};
use crate::protocol::rma::Nak;
use crate::rma::{OpError, Timeout};

/// The result of the library's calls.
pub type Result<T> = std::result::Result<T, Error>;

/// An error of the library. Its text names the cause and, where one is known, the fix.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What went wrong. Match on the kind, because the wording of an error's text may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The bytes lie outside the local or the remote memory.
    OutOfBounds,
    /// The owner did not register its memory for this kind of access.
    PermissionDenied,
    /// This rank's own memory was given as a peer's.
    LocalAsRemote,
    /// The remote memory belongs to another rank than the connection's peer.
    WrongOwner,
    /// The owner has deregistered the memory.
    StaleDescriptor,
    /// A wait ran out of time. The awaited work goes on, and may be waited for again.
    Timeout,
    /// An atomic add or a signal was skipped, because an operation before it had failed.
    Cancelled,
    /// One argument of the call is invalid.
    InvalidArgument,
    /// The settings are wrong, or calls do not fit together.
    InvalidUsage,
    /// The peer has failed, or the network on the way to it has.
    Remote,
    /// A system call, an adapter or a limit of this machine caused the failure.
    System,
}

impl Error {
    /// Makes an error, for an application that implements [`Bootstrap`](super::Bootstrap).
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { kind, message }
    }

    /// Returns what went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(super) fn argument(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub(super) fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidUsage, message)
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
