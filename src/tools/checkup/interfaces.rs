//! What a host can tell of its IP interfaces without sending anything.

use super::{Finding, Port, Topic};
use crate::device::Interface;
use crate::device::skipped::CHECK_THE_CABLE;
use crate::sys::{netdev, sysfs};

/// A sound link damages far fewer packets than this share.
const NOTABLE_DAMAGE: f64 = 1e-4;
/// A link that comes up may damage a few.
const FEWEST_DAMAGED: u64 = 100;

pub(super) fn lack_of_carrier(name: &str) -> Finding {
    Topic::Interfaces.warning(format!(
        "{name} has an address and no carrier, so a job would run without it; {CHECK_THE_CABLE}, or \
         leave it out with NCCL_SOCKET_IFNAME"
    ))
}

pub(super) fn damaged_packets(interface: &Interface) -> Option<Finding> {
    let name = interface.device();
    judge_damage(name, netdev::receive_errors(name)?)
}

fn judge_damage(name: &str, [sound, damaged]: [u64; 2]) -> Option<Finding> {
    let share = damaged as f64 / (sound as f64 + damaged as f64);
    (damaged >= FEWEST_DAMAGED && share >= NOTABLE_DAMAGE).then(|| {
        Topic::Interfaces.warning(format!(
            "{name} has counted errors in {:.2}% of the packets that it has received; \
             {CHECK_THE_CABLE}, and run braid check to see whether it still loses packets",
            100.0 * share
        ))
    })
}

/// Warns if the loss of one data NIC, which Braid would outlive, would cut NCCL's own sockets.
/// Those use the first of the `chosen` interfaces.
pub(super) fn exposed_sockets(chosen: &[Interface], ports: &[Port]) -> Option<Finding> {
    let first = chosen.first().filter(|it| !it.address().is_loopback())?;
    let has_its_address = |port: &Port| port.gids.iter().any(|it| it.address == first.address());
    let is_under_it = |port: &Port| sysfs::ipoib_port(first.device()).as_ref() == Some(&port.name);
    let fix = match ports {
        _ if sysfs::path(format!("class/net/{}/bonding", first.device())).exists() => return None,
        [] if chosen.len() > 1 => "have a bond come first in `ip address`",
        [_, _, ..] if ports.iter().any(has_its_address) || ports.iter().any(is_under_it) => {
            "name a bond or the management network in NCCL_SOCKET_IFNAME"
        }
        _ => return None,
    };
    Some(Topic::Interfaces.warning(format!(
        "NCCL's own sockets would use {}, which is also a data rail. They cannot fail over, so \
         while it is down a job stops when it needs a new connection; {fix}",
        first.name
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_many_damaged_packets_are_a_finding() {
        for counts in [[0, 0], [10, 99], [1 << 40, 100_000]] {
            assert!(judge_damage("eth0", counts).is_none(), "{counts:?}");
        }
        let finding = judge_damage("eth0", [9000, 1000]).unwrap();
        assert!(finding.message.contains("errors in 10.00%"));
    }
}
