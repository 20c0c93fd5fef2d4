//! The settings that change how NCCL plans a collective. Ranks that plan differently hang or corrupt
//! data, so these settings must be the same in the whole job.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// `BRAID_PROFILE`: the kind of network that a job is tuned for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Profile {
    /// NCCL's own tuning, which suits RDMA.
    #[default]
    None,
    /// TCP within a data centre.
    Tcp,
    /// Round trips of several milliseconds.
    Wan,
    /// Shared memory between containers.
    Shm,
    /// CUDA IPC between containers.
    CudaIpc,
}

/// Everything that the tuner's answers depend on, apart from NCCL's arguments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tuning {
    /// The job's profile.
    pub profile: Profile,
    /// There is a profile, and the user has left the protocol to the tuner.
    pub chooses_protocol: bool,
    /// There is a profile, and the user has left the channels to the tuner.
    pub chooses_channels: bool,
}

impl Profile {
    /// Every value of the setting.
    pub const ALL: [Self; 5] = [Self::None, Self::Tcp, Self::Wan, Self::Shm, Self::CudaIpc];

    /// The name that `BRAID_PROFILE` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Tcp => "tcp",
            Self::Wan => "wan",
            Self::Shm => "shm",
            Self::CudaIpc => "cuda-ipc",
        }
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Tuning {
    /// Fails unless two processes, each given with its host's name, would plan alike.
    pub fn check_agreement(
        (host, ours): (&str, Self),
        (other, theirs): (&str, Self),
    ) -> Result<()> {
        let (profile, other_profile) = (ours.profile, theirs.profile);
        let setter = |is_ours_tuned| if is_ours_tuned { other } else { host };
        let cause = if profile != other_profile {
            format!(
                "BRAID_PROFILE is {profile} on {host} and {other_profile} on {other}; start every \
                 rank with the same `braid run --profile`"
            )
        } else if ours.chooses_protocol != theirs.chooses_protocol {
            format!(
                "under BRAID_PROFILE={profile}, only the rank on {} sets NCCL_PROTO or NCCL_ALGO; \
                 set it on every rank or on none",
                setter(ours.chooses_protocol)
            )
        } else if ours.chooses_channels != theirs.chooses_channels {
            format!(
                "under BRAID_PROFILE={profile}, only the rank on {} sets its own channels, as with \
                 NCCL_MAX_NCHANNELS; set those variables on every rank or on none",
                setter(ours.chooses_channels)
            )
        } else {
            return Ok(());
        };
        Err(Error::usage(format!(
            "the two ranks would plan collectives differently: {cause}"
        )))
    }
}
