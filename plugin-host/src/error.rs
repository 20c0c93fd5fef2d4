//! What can go wrong in loading and calling a plugin.

use std::fmt;

use nccl_plugin_abi::{self as abi, NcclResult};

/// The result of a call into a plugin.
pub type Result<T> = std::result::Result<T, Error>;

/// A call into a plugin that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The plugin returned something other than success.
    Code {
        /// NCCL's name of the call.
        call: &'static str,
        /// The result code.
        code: NcclResult,
    },
    /// The plugin broke NCCL's contract.
    Breach {
        /// NCCL's name of the call.
        call: &'static str,
        /// What the plugin did wrong.
        what: &'static str,
    },
}

impl Error {
    /// The plugin's raw result, unless this is a breach.
    pub fn code(&self) -> Option<NcclResult> {
        match *self {
            Self::Code { code, .. } => Some(code),
            Self::Breach { .. } => None,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code { call, code } => write!(f, "{call} returned {code} ({})", meaning(code)),
            Self::Breach { call, what } => write!(f, "{call} {what}"),
        }
    }
}

impl std::error::Error for Error {}

/// Why a library cannot serve as a plugin.
#[derive(Clone, Debug)]
pub struct LoadError(pub(crate) String);

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for LoadError {}

/// Why GPU memory is unavailable.
#[derive(Clone, Debug)]
pub struct GpuError(pub(crate) String);

impl fmt::Display for GpuError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for GpuError {}

#[inline]
pub(crate) fn check(call: &'static str, code: NcclResult) -> Result<()> {
    match code {
        abi::SUCCESS => Ok(()),
        code => Err(Error::Code { call, code }),
    }
}

#[inline]
pub(crate) fn require(holds: bool, call: &'static str, what: &'static str) -> Result<()> {
    holds.then_some(()).ok_or(Error::Breach { call, what })
}

fn meaning(code: NcclResult) -> &'static str {
    match code {
        abi::UNHANDLED_CUDA_ERROR => "unhandled CUDA error",
        abi::SYSTEM_ERROR => "system error",
        abi::INTERNAL_ERROR => "internal error",
        abi::INVALID_ARGUMENT => "invalid argument",
        abi::INVALID_USAGE => "invalid usage",
        abi::REMOTE_ERROR => "remote error",
        abi::IN_PROGRESS => "in progress",
        abi::TIMEOUT => "timeout",
        _ => "unknown to NCCL",
    }
}
