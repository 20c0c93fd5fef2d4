//! The settings that bound or switch off a failover.

use std::net::TcpListener;
use std::time::Instant;

use testkit::process::{descriptor_limits, set_descriptor_limits};
use testkit::seconds;

use crate::case::{Case, EACH_TRANSPORT, VERBS};
use crate::job::Step::Over;
use crate::job::{Job, LIGHT, expect_longer_than, expect_warning};
use crate::network::{Fault, Network, Plan};

pub fn cases() -> Vec<Case> {
    let one_rail = |case: Case| case.cabled(Plan::rails(1)).on(VERBS);
    vec![
        one_rail(Case::new(a_fallback_limit_of_zero_forbids_tcp))
            .with("BRAID_FALLBACK_LIMIT", "0")
            .with("BRAID_PEER_TIMEOUT", "3s"),
        one_rail(Case::new(a_fallback_limit_ends_tcp))
            .with("BRAID_FALLBACK_LIMIT", "3s")
            .with("BRAID_PEER_TIMEOUT", "3s"),
        Case::new(without_a_path_timeout_only_reported_faults_count)
            .with("BRAID_PATH_TIMEOUT", "off")
            .on(EACH_TRANSPORT),
        Case::plain(a_path_is_kept_for_its_timeout).with("BRAID_PATH_TIMEOUT", "3000"),
        Case::plain(a_failover_keeps_to_the_port_range).with("BRAID_PORTS", "41000-41003"),
        Case::plain(an_address_that_gets_no_port_is_named).with("BRAID_PORTS", "41000"),
        Case::plain(the_soft_limit_on_descriptors_grows_in_steps),
    ]
}

fn a_fallback_limit_of_zero_forbids_tcp(network: &Network) {
    let (job, stream) = Job::running_with(network, LIGHT);
    network.inject(Fault::NoRdma("b0"));
    let start = stream.meter();
    stream.expect_failure();
    let traffic = stream.meter().since(&start);
    assert!(
        traffic.total() < 300_000 || traffic.transport() == "verbs",
        "{traffic:?}"
    );
    job.expect_migrations(&[]);
    expect_warning(&job.a, &["BRAID_FALLBACK_LIMIT"]);
}

fn a_fallback_limit_ends_tcp(network: &Network) {
    let (job, stream) = Job::running_with(network, LIGHT);
    let start = Instant::now();
    network.inject(Fault::NoRdma("b0"));
    stream.expect_over("tcp", "b0");
    stream.expect_failure();
    expect_longer_than(seconds(3), start);
    let warnings = job.a.log().warnings();
    let last = warnings.iter().rfind(|line| !line.contains("summary: "));
    assert!(last.is_some_and(|line| line.contains("BRAID_FALLBACK_LIMIT")));
}

fn without_a_path_timeout_only_reported_faults_count(network: &Network) {
    let (job, stream) = Job::running_with(network, LIGHT);
    let start = stream.meter();
    network.inject(Fault::Silent("b0"));
    stream.stays_healthy_for(seconds(2));
    let traffic = stream.meter().since(&start);
    assert!(traffic.bytes("b1") < 300_000, "{traffic:?}");
    network.repair(Fault::Silent("b0"));
    stream.expect_on("b0");
    job.expect_migrations(&[]);
    network.inject(Fault::Down("a0"));
    stream.expect_on("b1");
    stream.finish();
    job.expect_migrations(&[Over("b0", "b1")]);
}

fn a_path_is_kept_for_its_timeout(network: &Network) {
    let (job, stream) = Job::running_with(network, LIGHT);
    let start = Instant::now();
    network.inject(Fault::Silent("b0"));
    stream.expect_on("b1");
    expect_longer_than(seconds(2), start);
    stream.finish();
    job.expect_migrations(&[Over("b0", "b1")]);
}

fn a_failover_keeps_to_the_port_range(network: &Network) {
    network.inject(Fault::Firewall(41_000, 41_003));
    let (_job, stream) = Job::running_with(network, LIGHT);
    network.inject(Fault::Down("b0"));
    stream.expect_on("b1");
    stream.finish();
    let listeners = ["a", "b"].map(|host| network.listeners(host)).concat();
    let inside = listeners
        .iter()
        .all(|address| (41_000..=41_003).contains(&address.port()));
    assert!(inside && !listeners.is_empty(), "{listeners:?}");
}

fn an_address_that_gets_no_port_is_named(network: &Network) {
    let address = (network.plan.address("b1"), 41_000);
    let _squatter = network.on("b", || TcpListener::bind(address)).unwrap();
    let (job, stream) = Job::running_with(network, LIGHT);
    stream.finish();
    expect_warning(&job.b, &["BRAID_PORTS", "is taken on b1"]);
}

fn the_soft_limit_on_descriptors_grows_in_steps(network: &Network) {
    let job = Job::start(network);
    set_descriptor_limits(job.a.pid(), 32, 1024);
    let stream = job.open(&["a0"], &["b0"], LIGHT);
    stream.carry_up_to(4);
    let (soft, _) = descriptor_limits(job.a.pid());
    assert!([128, 512].contains(&soft), "the soft limit is {soft}");
    stream.finish();
}
