//! The library's examples, which check their own data, with a rank on each host.

use std::path::Path;
use std::process::Command;

use testkit::process::Process;
use testkit::{PATIENCE, eventually, note, paths, within};

use crate::case::{Case, EACH_TRANSPORT};
use crate::network::{Fault, Network, Plan, Reading};
use crate::target::Target;

const EXAMPLES: [&str; 3] = ["mesh_write", "batch_transfer", "scatter_get"];
/// In kbit/s. An example takes 6 s at least on such a rail, so the cut comes in mid-run.
const CRAWL: u64 = 2000;

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for example in EXAMPLES {
        for (name, fault) in [("whole", None), ("cut", Some(Fault::Silent("b0")))] {
            let name = format!("one_sided::{example}_{name}");
            let case = Case::named(&name, move |network| run(network, example, fault));
            // Steering would leave the crawling rail before the cut.
            let steering = if fault.is_some() { "off" } else { "on" };
            cases.push(case.on(EACH_TRANSPORT).with("BRAID_STEERING", steering));
        }
    }
    let vanishing = Case::new(a_rank_that_only_waits_misses_a_vanished_host);
    cases.push(
        vanishing
            .cabled(Plan::rails(1))
            .with("BRAID_PEER_TIMEOUT", "3s")
            .on(&[Target::Tcp]),
    );
    cases
}

fn run(network: &Network, example: &str, fault: Option<Fault>) {
    let directory = tempfile::tempdir().unwrap();
    fault.inspect(|_| network.limit("b0", CRAWL));
    let start = network.meter("b");
    let ranks = start_ranks(network, example, directory.path());
    if let Some(fault) = fault {
        await_data(network, &start);
        network.inject(fault);
    }
    let said = ranks.each_ref().map(|it| finish(it, true)).concat();
    let (transport, traffic) = (network.target.transport(), network.meter("b").since(&start));
    note(format_args!("saw {traffic:?}"));
    assert!(said.contains(&format!("were right, over {transport}")));
    assert_eq!(traffic.transport(), transport);
    assert_eq!(traffic.busiest(), if fault.is_some() { "b1" } else { "b0" });
    assert!(fault.is_none() || said.contains("failover with"));
}

/// The target of `batch_transfer` sits in a barrier, on a connection with nothing under way.
fn a_rank_that_only_waits_misses_a_vanished_host(network: &Network) {
    let directory = tempfile::tempdir().unwrap();
    network.limit("b0", CRAWL);
    let start = network.meter("b");
    let [_source, target] = start_ranks(network, "batch_transfer", directory.path());
    await_data(network, &start);
    network.inject(Fault::Silent("b0"));
    assert!(finish(&target, false).contains("within BRAID_PEER_TIMEOUT"));
}

fn await_data(network: &Network, start: &Reading) {
    eventually("data to be under way", || {
        network.meter("b").since(start).bytes("b0") > 100_000
    });
}

fn start_ranks(network: &Network, example: &str, directory: &Path) -> [Process; 2] {
    [("a", "0"), ("b", "1")].map(|(host, rank)| {
        let mut command = Command::new(paths::example(example));
        command.envs([("RANK", rank), ("WORLD_SIZE", "2"), ("ROUNDS", "3")]);
        command.env("ID_FILE", directory.join("id"));
        network.on(host, || Process::capture(&mut command))
    })
}

/// Returns what the rank printed.
fn finish(rank: &Process, succeeds: bool) -> String {
    let status = within(PATIENCE, || rank.exit_status());
    note(rank.output());
    assert_eq!(status.map(|it| it.success()), Some(succeeds), "{status:?}");
    rank.output()
}
