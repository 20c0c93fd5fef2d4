//! Where the plugin's log says that this process's links send.

use std::collections::HashSet;

use testkit::rig::{RECEIVER, Rig, SENDER};
use testkit::{Log, eventually};

pub const TCP: &str = "tcp";
/// The route that [`Rig::link`] asks for.
pub const HOME: &str = "mlx5_0>mlx5_1";

/// The one RDMA route that a host with two NICs has without this one.
pub fn without(lost: &str) -> String {
    let left = if lost == SENDER { RECEIVER } else { SENDER };
    format!("{left}>{left}")
}

/// The lines that tell of a migration after a fault, which may be a reconnection.
pub fn failovers() -> Vec<String> {
    let mut lines = Log::of_this_process().containing("; paused ");
    lines.retain(|line| !line.contains("failback with"));
    lines
}

/// Each route taken so far: [`TCP`], or rails such as `mlx5_0>mlx5_2 mlx5_1>mlx5_3`.
pub fn taken() -> Vec<String> {
    let route = |line: &String| {
        let (before, after) = line.rsplit_once(" over ")?;
        if !before.ends_with("; now") && !before.contains("sending to ") {
            return None;
        }
        let Some(rails) = after.strip_prefix("verbs (") else {
            return after.starts_with("tcp (").then(|| TCP.to_owned());
        };
        let rails = rails.split([';', ')']).next()?.split(" + ").map(|rail| {
            let ends = rail.split(" to ").filter_map(|end| end.split(':').next());
            ends.collect::<Vec<_>>().join(">")
        });
        Some(rails.collect::<Vec<_>>().join(" "))
    };
    let lines = Log::of_this_process().containing(" over ");
    lines.iter().filter_map(route).collect()
}

/// The lines that tell of an RDMA route's first successful probe.
pub fn proven() -> Vec<String> {
    let mut lines = Log::of_this_process().containing("proved a route");
    lines.retain(|line| line.contains(": verbs ("));
    lines
}

pub fn current() -> String {
    taken().pop().expect("a link")
}

/// The log's line may come a moment after the traffic.
pub fn await_failovers(count: usize) -> Vec<String> {
    eventually("a failover", || failovers().len() >= count);
    failovers()
}

/// Waits until the sender has control paths on two routes, so that no probe is half made.
pub fn await_standby(rig: &Rig) {
    eventually("a standby", || {
        let mut probes = rig.fabric.calls("post_send");
        probes.retain(|post| post.flag("probe"));
        let ends: HashSet<_> = probes.iter().map(|post| post.number("id")).collect();
        ends.len() >= 4
    });
}
