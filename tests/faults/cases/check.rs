//! `braid check` names the planted fault and no other. The hosts meet on a management network.

use std::process::Command;
use std::time::Instant;

use serde_json::Value;
use testkit::doctor::text;
use testkit::process::Run;
use testkit::{note, paths};

use crate::case::{Case, VERBS};
use crate::culprit::{THREE_PERCENT, names_only, one_way, random, slow_down};
use crate::network::{Fault, Network, Nic, Plan, host_name};
use crate::operator::list;

/// In kbit/s. Eight hosts at this speed leave the processors to the other cases.
const RATE: u64 = 24_000;

pub fn cases() -> Vec<Case> {
    let eight = |case: Case| case.cabled(Plan::managed_cluster(8));
    vec![
        eight(Case::plain(
            a_sound_cluster_has_no_culprit_and_a_slow_or_lossy_port_is_named,
        )),
        eight(Case::plain(
            a_dead_nic_a_one_way_loss_and_a_dead_switch_are_named,
        )),
        Case::plain(what_needs_no_traffic_is_named_too).cabled(Plan::managed_cluster(4)),
        Case::plain(a_ring_with_no_switch_is_measured_cable_by_cable).cabled(Plan::ring_and_lan()),
        Case::plain(flows_that_share_a_spine_make_no_culprit)
            .cabled(Plan::FOUR_PAIRS_ON_FOUR_SPINES),
        Case::new(a_slow_and_a_dead_rdma_port_are_named)
            .cabled(Plan::managed_cluster(3))
            .on(VERBS),
    ]
}

/// The hosts meet on the management network, or without one on the first rail.
fn start(network: &Network, rank: usize, options: &[&str]) -> Run {
    let (plan, hosts) = (network.plan, network.plan.hosts());
    let lan = Vec::from_iter(plan.nics().filter(|nic| nic.ends_with('9')));
    let root = plan.address(lan.first().unwrap_or(&"a0"));
    let (own_lan, rails): (Vec<_>, Vec<_>) =
        (plan.nics_of(hosts[rank]).into_iter()).partition(|it| lan.contains(it));
    let mut command = Command::new(paths::command());
    command.args(["check", "--root", &root]).args(options);
    command.args([format!("--rank={rank}"), format!("--hosts={}", hosts.len())]);
    let interfaces = network.target.scaled(rails, own_lan).join(",");
    command.envs([
        ("NCCL_SOCKET_IFNAME", &*format!("={interfaces}")),
        ("NCCL_CONF_FILE", "/dev/null"),
    ]);
    network.name_host(&mut command, host_name(hosts[rank]).as_bytes());
    network.on(hosts[rank], || Run::start(&mut command))
}

/// Returns what rank 0 has printed. Every rank must end with the same status.
pub fn run(network: &Network, options: &[&str]) -> (bool, String) {
    let runs: Vec<_> = (0..network.plan.hosts().len())
        .map(|it| start(network, it, options))
        .collect();
    let ends: Vec<_> = runs.into_iter().map(Run::end).collect();
    let (code, stdout, stderr) = &ends[0];
    assert!(
        matches!(code, Some(0 | 1)) && !stdout.is_empty(),
        "{code:?}: {stderr}"
    );
    for other in &ends[1..] {
        assert_eq!((&other.0, &*other.1), (code, ""), "{}", other.2);
    }
    (*code == Some(0), stdout.clone())
}

pub fn check(network: &Network, options: &[&str]) -> Value {
    let began = Instant::now();
    let (is_healthy, json) = run(network, &[options, &["--json"]].concat());
    let report: Value = serde_json::from_str(&json).unwrap();
    note(format_args!(
        "{} rounds in {:.1?}: {}",
        report["rounds"],
        began.elapsed(),
        report["culprits"]
    ));
    assert_eq!(
        [
            report["healthy"] == true,
            list(&report["culprits"]).is_empty()
        ],
        [is_healthy; 2]
    );
    report
}

#[track_caller]
fn expect_nic(network: &Network, nic: Nic, fault: &str, words: &str) {
    let report = check(network, &[]);
    let culprit = &report["culprits"][0];
    let is_right = names_only(&report["culprits"], nic, false) && culprit["fault"] == fault;
    assert!(
        is_right && text(&culprit["message"]).contains(words),
        "{nic}: {report}"
    );
}

fn data_nics(network: &Network) -> Vec<Nic> {
    network.plan.segments[..2].concat()
}

fn a_sound_cluster_has_no_culprit_and_a_slow_or_lossy_port_is_named(network: &Network) {
    let (mut random, nics) = (random(), data_nics(network));
    slow_down(network, RATE);
    let report = check(network, &[]);
    assert!(report["healthy"] == true, "{report}");
    for nic in &nics {
        for side in ["from", "to"] {
            let own = list(&report["pairs"])
                .iter()
                .filter(|it| it[side]["nic"] == *nic);
            assert_eq!(own.count(), 2, "{side} {nic}");
        }
    }
    for rail in list(&report["rails"]) {
        let share = rail["usual"]["bytes_per_second"].as_f64().unwrap() / (125 * RATE) as f64;
        assert!(share < 1.2, "more than the port carries: {rail}");
    }

    let slow = random.pick(&nics);
    network.limit(slow, RATE / 3);
    expect_nic(network, slow, "slow", "when it receives");
    network.limit(slow, RATE);

    let lossy = random.pick(&nics);
    let faults = [
        (Fault::LossTo(lossy, THREE_PERCENT), "receives"),
        (Fault::LossFrom(lossy, THREE_PERCENT), "sends"),
    ];
    let (fault, direction) = random.pick(&faults);
    network.inject(fault);
    expect_nic(network, lossy, "lossy", direction);
}

fn a_dead_nic_a_one_way_loss_and_a_dead_switch_are_named(network: &Network) {
    let (mut random, nics) = (random(), data_nics(network));
    slow_down(network, RATE);
    let (dead, half_dead) = (random.pick(&nics), random.pick(&nics));
    for (nic, fault) in [
        (dead, Fault::Silent(dead)),
        (half_dead, one_way(half_dead, &mut random)),
    ] {
        network.inject(fault);
        expect_nic(network, nic, "dead", "is dead");
        network.repair(fault);
        network.fix_neighbours();
    }

    let rail = random.below(2);
    network.inject(Fault::DeadSwitch(rail));
    let (is_healthy, screen) = run(network, &[]);
    note(format_args!("braid check:\n{screen}"));
    assert!(!is_healthy && screen.ends_with(&format!("1 culprit: rail {rail}.\n")));
    let row = format!("{rail}           {}", "XX ".repeat(8));
    assert!(screen.lines().any(|line| line == row));
    assert!(screen.lines().count() < 24 && screen.lines().all(|it| it.chars().count() <= 80));
}

fn what_needs_no_traffic_is_named_too(network: &Network) {
    slow_down(network, RATE);
    network.inject(Fault::Unplugged("b0"));
    network.inject(Fault::NoAddress("c1"));
    let options = ["--json", "--timeout=10", "--sample-ms=200"];
    let ends = [0, 1, 2]
        .map(|rank| start(network, rank, &options))
        .map(Run::end);
    assert!(ends.iter().all(|end| end.0 == Some(1)), "{ends:?}");
    let report: Value = serde_json::from_str(&ends[0].1).unwrap();
    let messages = list(&report["culprits"])
        .iter()
        .map(|it| text(&it["message"]));
    let messages: Vec<_> = messages.map(|it| it.split_once('.').unwrap().0).collect();
    let expected = [
        "rank 3 did not join within --timeout",
        "b0 on host-b has no link",
        "host-c has 1 interface where most hosts have 2",
    ];
    assert_eq!(messages, expected, "{report}");
}

fn a_ring_with_no_switch_is_measured_cable_by_cable(network: &Network) {
    for &nic in &network.plan.segments[..4].concat() {
        network.limit(nic, RATE);
    }
    network.inject(Fault::Silent("c0"));
    let report = check(network, &[]);
    assert_eq!(list(&report["pairs"]).len(), 8, "{report}");
    let culprits = &report["culprits"];
    assert!(
        names_only(culprits, "b1", true) && names_only(culprits, "c0", true),
        "{report}"
    );
}

/// Each spine is as fast as a NIC, so two flows that the leaves hash alike get half.
fn flows_that_share_a_spine_make_no_culprit(network: &Network) {
    network.plan.nics().for_each(|nic| network.limit(nic, RATE));
    (0..4).for_each(|spine| network.limit_spine(spine, RATE));
    let report = check(network, &[]);
    assert!(
        report["healthy"] == true && list(&report["pairs"]).len() == 16,
        "{report}"
    );
}

fn a_slow_and_a_dead_rdma_port_are_named(network: &Network) {
    const RATE: u64 = 8_000;
    let (mut random, nics) = (random(), data_nics(network));
    let rails = network.plan.segments;
    let (slow, dead) = (random.pick(rails[0]), random.pick(rails[1]));
    for &nic in &nics {
        network.gid_index(nic);
        network.limit(nic, if nic == slow { RATE / 3 } else { RATE });
    }
    network.inject(Fault::NoRdma(dead));
    let report = check(network, &["--sample-ms=600"]);
    assert_eq!(report["rails"][0]["transport"], "verbs");
    let [first, second] = list(&report["culprits"]) else {
        panic!("{report}");
    };
    for (nic, fault) in [(slow, "slow"), (dead, "dead")] {
        let is_it =
            |it: &Value| it["fault"] == fault && names_only(&[it.clone()].into(), nic, false);
        assert!(is_it(first) || is_it(second), "{nic}: {report}");
    }
}
