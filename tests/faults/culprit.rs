//! Faults that are planted at a random place, and whether a command has named that place alone.

use std::time::UNIX_EPOCH;

use serde_json::Value;
use testkit::doctor::text;
use testkit::{Random, note};

use crate::network::{Fault, Loss, Network, Nic, host_name, host_of};
use crate::operator::list;

pub const THREE_PERCENT: Loss = Loss {
    percent: 3,
    after: 0,
};

/// Each run chooses other places, unless `FAULTS_SEED` repeats an earlier one's.
pub fn random() -> Random {
    let now = UNIX_EPOCH.elapsed().unwrap().as_micros() as u64;
    let seed = std::env::var("FAULTS_SEED").map_or(now, |seed| seed.parse().unwrap());
    note(format_args!("FAULTS_SEED={seed}"));
    Random(seed)
}

/// A loss of everything in one of the two directions.
pub fn one_way(nic: Nic, random: &mut Random) -> Fault {
    random.pick(&[Fault::Deaf(nic), Fault::Mute(nic)])
}

/// Sets the speed of every port on the first two rails, and lets the switch see single packets.
pub fn slow_down(network: &Network, rate: u64) {
    for &nic in network.plan.segments.iter().take(2).copied().flatten() {
        network.limit(nic, rate);
        network.turn_segmentation_offload_off(nic);
    }
}

/// Whether the only culprit is that NIC, or, if `may_be_path`, a path that ends there.
pub fn names_only(culprits: &Value, nic: Nic, may_be_path: bool) -> bool {
    let is_it =
        |end: &Value| end["host"] == host_name(host_of(nic)) && text(&end["nic"]).contains(nic);
    let [culprit] = list(culprits) else {
        return false;
    };
    match list(&culprit["ends"]) {
        [end] => is_it(end),
        [from, to] => may_be_path && (is_it(from) || is_it(to)),
        _ => false,
    }
}
