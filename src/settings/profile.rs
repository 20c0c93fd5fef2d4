//! The numbers of each profile, which `braid run` and the tuner share.

use std::ffi::OsStr;
use std::time::Duration;

use super::{Profile, Settings, Tuning};
use crate::error::Result;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// A rank's share of a collective is the bytes that one step of a ring moves over all channels.
#[derive(Clone, Copy, Debug)]
pub struct Parameters {
    /// The tuner chooses Simple for a share of more than this many bytes.
    pub ll_limit: usize,
    /// The tuner uses one channel for each such part of a share.
    pub bytes_per_channel: usize,
    /// What the tuner adds to each network hop in NCCL's cost model.
    pub latency: Duration,
    /// The value of `NCCL_MIN_NCHANNELS`.
    pub channels: usize,
    /// NCCL's other variables.
    pub variables: &'static [(&'static str, usize)],
}

impl Parameters {
    pub fn of(profile: Profile) -> Option<Self> {
        Some(match profile {
            Profile::None => return None,
            Profile::Tcp => Self {
                ll_limit: 16 * KIB,
                bytes_per_channel: 256 * KIB,
                latency: Duration::ZERO,
                channels: 4,
                variables: &[
                    ("NCCL_BUFFSIZE", 8 * MIB),
                    ("NCCL_P2P_NET_CHUNKSIZE", MIB),
                    ("NCCL_NCHANNELS_PER_NET_PEER", 2),
                ],
            },
            Profile::Wan => Self {
                ll_limit: 16 * KIB,
                bytes_per_channel: 256 * KIB,
                latency: Duration::from_millis(10),
                channels: 4,
                variables: &[
                    ("NCCL_BUFFSIZE", 32 * MIB),
                    ("NCCL_P2P_NET_CHUNKSIZE", 4 * MIB),
                    ("NCCL_NCHANNELS_PER_NET_PEER", 2),
                ],
            },
            Profile::Shm => Self {
                ll_limit: 16 * KIB,
                bytes_per_channel: 128 * KIB,
                latency: Duration::ZERO,
                channels: 4,
                variables: &[
                    ("NCCL_BUFFSIZE", 8 * MIB),
                    ("NCCL_P2P_NET_CHUNKSIZE", MIB),
                    ("NCCL_NCHANNELS_PER_NET_PEER", 2),
                ],
            },
            Profile::CudaIpc => Self {
                ll_limit: 16,
                bytes_per_channel: 512 * KIB,
                latency: Duration::ZERO,
                channels: 16,
                variables: &[
                    ("NCCL_BUFFSIZE", 16 * MIB),
                    ("NCCL_NTHREADS", 512),
                    ("NCCL_P2P_NET_CHUNKSIZE", 512 * KIB),
                    ("NCCL_NCHANNELS_PER_NET_PEER", 8),
                ],
            },
        })
    }
}

/// Reads a value of `BRAID_PROFILE` as `init` does.
pub fn parse_profile(text: &OsStr) -> Result<Profile> {
    let lookup = |name: &str| (name == "BRAID_PROFILE").then(|| text.into());
    let (settings, mut diagnostics) = Settings::review(lookup);
    diagnostics.errors.pop().map_or(Ok(settings.profile), Err)
}

impl Settings {
    pub fn tuning(&self) -> Tuning {
        let Some(Parameters { channels, .. }) = Parameters::of(self.profile) else {
            return Tuning::default();
        };
        let bounds = [
            self.min_channels,
            self.min_ctas,
            self.max_channels,
            self.max_ctas,
        ];
        Tuning {
            profile: self.profile,
            chooses_protocol: self.protocols.is_none() && self.algorithms.is_none(),
            chooses_channels: bounds.into_iter().flatten().all(|count| count == channels)
                && self.thread_thresholds.is_none(),
        }
    }

    /// The most channels that the user allows.
    pub fn channel_limit(&self) -> Option<usize> {
        self.max_channels.into_iter().chain(self.max_ctas).min()
    }
}
