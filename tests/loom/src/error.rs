//! For `crate::error`.

use std::io;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub struct Error(pub String);

impl Error {
    pub fn local(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn usage(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn violation(text: &str) -> Self {
        Self(text.into())
    }

    pub fn os(action: &str, cause: io::Error) -> Self {
        Self(format!("cannot {action}: {cause}"))
    }

    pub fn source_revoked() -> Self {
        Self::local("taken back")
    }
}
