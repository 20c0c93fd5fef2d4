//! What can go wrong in loading and calling a plugin.

use nccl_plugin_abi::{self as abi, NcclResult};

/// The result of a call into a plugin.
pub type Result<T> = std::result::Result<T, Error>;

/// A call into a plugin that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The plugin returned something other than success.
    #[error("{call} returned {code} ({})", meaning(*code))]
    Code {
        /// NCCL's name of the call.
        call: &'static str,
        /// The result code.
        code: NcclResult,
    },
    /// The plugin broke NCCL's contract.
    #[error("{call} {what}")]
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

/// Why a library cannot serve as a plugin.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct LoadError(pub(crate) String);

/// Why GPU memory is unavailable.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct GpuError(pub(crate) String);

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
