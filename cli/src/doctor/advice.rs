//! The profile that suits this host, or this host and its peer.

use std::time::Duration;

use braid::tools::checkup::Checkup;
use braid::tools::profile::Profile;
use braid::tools::report::Transport;
use serde::Serialize;

use super::exchange::HostReport;
use super::matrix::{Matrix, State};

/// From this round trip on, NCCL's default buffers limit a connection to a few Gbit/s.
const LONG_ROUND_TRIP: Duration = Duration::from_millis(5);

/// Advice is no finding, since a job works with any profile that all its ranks share.
#[derive(Serialize)]
pub struct Advice {
    pub current: Profile,
    pub suggested: Profile,
    /// The shortest round trip to the peer.
    pub round_trip_us: Option<u128>,
    pub message: String,
}

impl Advice {
    pub fn for_host(checkup: &Checkup) -> Self {
        let reason = match checkup.fitting_profile {
            Profile::None => "this host has RDMA",
            Profile::Shm => "the ranks can share memory",
            Profile::CudaIpc => "the ranks can use CUDA IPC",
            _ => "this host uses no RDMA port",
        };
        Self::new(
            checkup.tuning.profile,
            checkup.fitting_profile,
            reason,
            None,
        )
    }

    /// Both hosts come to the same suggestion.
    pub fn for_pair(ours: &HostReport, theirs: &HostReport, matrix: &Matrix) -> Self {
        let round_trip = ours.round_trip.into_iter().chain(theirs.round_trip).min();
        let works = |transport| {
            let mut pairs = matrix.pairs.iter();
            pairs.any(|it| it.transport == transport && it.state == State::Works)
        };
        let (suggested, reason) = match (round_trip, ours.fitting_profile, theirs.fitting_profile) {
            (Some(time), ..) if time >= LONG_ROUND_TRIP => {
                let reason = format!("a round trip takes {} ms", time.as_millis());
                (Profile::Wan, reason)
            }
            (_, Profile::None, Profile::None) => (Profile::None, "both hosts have RDMA".into()),
            _ if !works(Transport::Shm) => (Profile::Tcp, "the two hosts would use TCP".into()),
            (_, Profile::CudaIpc, Profile::CudaIpc) => {
                (Profile::CudaIpc, "the ranks can use CUDA IPC".into())
            }
            _ => (Profile::Shm, "the ranks can share memory".into()),
        };
        Self::new(ours.tuning.profile, suggested, &reason, round_trip)
    }

    fn new(
        current: Profile,
        suggested: Profile,
        reason: &str,
        round_trip: Option<Duration>,
    ) -> Self {
        const JOB_WIDE: &str = "The profile must be the same on every rank.";
        let message = match (current, suggested) {
            (Profile::None, Profile::None) => format!("No profile is needed, since {reason}."),
            (_, Profile::None) => format!(
                "BRAID_PROFILE={current} is set although {reason}. Unset it, unless the job has \
                 distant hosts or hosts without RDMA. {JOB_WIDE}"
            ),
            _ if current == suggested => {
                format!("BRAID_PROFILE={current} fits, since {reason}. {JOB_WIDE}")
            }
            _ => format!("Use `braid run --profile {suggested}`, since {reason}. {JOB_WIDE}"),
        };
        Self {
            current,
            suggested,
            round_trip_us: round_trip.map(|time| time.as_micros()),
            message,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn suggestion(hosts: [(Profile, u64); 2]) -> Profile {
        let [ours, theirs] = hosts.map(|(fitting_profile, milliseconds)| HostReport {
            host: String::new(),
            failures: Vec::new(),
            unplugged: Vec::new(),
            nics: Ok(Vec::new()),
            probes: Ok(Vec::new()),
            round_trip: Some(Duration::from_millis(milliseconds)),
            tuning: Default::default(),
            fitting_profile,
        });
        let matrix = Matrix::judge(&ours, &theirs, &mut Vec::new()).unwrap();
        Advice::for_pair(&ours, &theirs, &matrix).suggested
    }

    #[test]
    fn distance_counts_first_and_then_the_lesser_host() {
        let (rdma, tcp) = (Profile::None, Profile::Tcp);
        assert_eq!(suggestion([(tcp, 5), (tcp, 20)]), Profile::Wan);
        assert_eq!(suggestion([(rdma, 20), (rdma, 20)]), Profile::Wan);
        assert_eq!(suggestion([(rdma, 20), (rdma, 4)]), rdma);
        assert_eq!(suggestion([(rdma, 1), (tcp, 1)]), tcp);
        assert_eq!(suggestion([(Profile::Shm, 1); 2]), tcp);
    }
}
