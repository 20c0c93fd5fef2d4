//! Each NIC has a /31 to a router, and a host's default route leads through its first.

use testkit::seconds;

use crate::case::Case;
use crate::job::{Job, LIGHT};
use crate::network::{Fault, Network, Plan};
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    let routed = |case: Case| case.cabled(Plan::routed());
    vec![
        routed(Case::plain(traffic_keeps_to_the_chosen_nics_and_fails_over)),
        routed(Case::plain(the_first_connection_needs_no_default_route)),
        routed(Case::plain(a_reconnection_needs_no_default_route)),
        routed(Case::plain(a_rule_may_come_later)),
        routed(Case::new(without_rules_the_default_route_serves))
            .on(&[Target::Tcp, Target::NcclSocket]),
        Case::plain(a_default_gateway_gets_no_traffic_of_a_direct_rail),
    ]
}

fn add_rules(network: &Network) {
    network.configure_ipv4(&[("rp_filter", 1)]);
    (network.plan.nics()).for_each(|nic| network.add_source_rule(nic));
}

fn traffic_keeps_to_the_chosen_nics_and_fails_over(network: &Network) {
    add_rules(network);
    let job = Job::start(network);
    let stream = job.flow("a1", "b1");
    network.expect_through(&stream, "a1", "b1");
    network.inject(Fault::Silent("a0"));
    stream.stays_healthy_for(seconds(1));
    network.expect_through(&stream, "a1", "b1");
    job.expect_no_warning_but_of_standbys();
    network.repair(Fault::Silent("a0"));
    network.inject(Fault::Silent("a1"));
    network.expect_through(&stream, "a0", "b1");
    network.repair(Fault::Silent("a1"));
    network.expect_through(&stream, "a1", "b1");
    stream.finish();
}

fn the_first_connection_needs_no_default_route(network: &Network) {
    add_rules(network);
    network.inject(Fault::Silent("a0"));
    let job = Job::start(network);
    let stream = job.flow("a1", "b1");
    network.expect_through(&stream, "a1", "b1");
    stream.finish();
    job.expect_no_warning();
}

/// The outage is long enough to end every connection between the two processes.
fn a_reconnection_needs_no_default_route(network: &Network) {
    add_rules(network);
    let (_job, stream) = Job::running_with(network, LIGHT);
    network.inject(Fault::Silent("a0"));
    network.inject(Fault::Silent("a1"));
    stream.stays_healthy_for(seconds(4));
    network.repair(Fault::Silent("a1"));
    network.expect_through(&stream, "a1", "b0");
    stream.finish();
}

/// Nothing has failed, so only the kernel's event can tell of the better route.
fn a_rule_may_come_later(network: &Network) {
    network.add_source_rule("b1");
    let job = Job::start(network);
    let stream = job.flow("a1", "b1");
    network.expect_through(&stream, "a0", "b1");
    job.expect_no_warning();
    network.add_source_rule("a1");
    network.expect_through(&stream, "a1", "b1");
    stream.finish();
}

fn without_rules_the_default_route_serves(network: &Network) {
    network.configure_ipv4(&[("rp_filter", 2)]);
    let job = Job::start(network);
    let stream = job.flow("a1", "b1");
    stream.expect_traffic("b1", 1, |traffic| traffic.share("b1") > 0.95);
    stream.finish();
    job.expect_no_warning();
}

/// This case is on plain rails, where `b0` stands in for the management network's router.
fn a_default_gateway_gets_no_traffic_of_a_direct_rail(network: &Network) {
    network.configure_ipv4(&[("rp_filter", 2)]);
    let router = network.plan.address("b0");
    network.ip("a0", &format!("route add default via {router}"));
    let job = Job::start(network);
    let stream = job.open(&["a0"], &["b1"], LIGHT);
    let path = job.a.log().first_path("host-b");
    assert_eq!(path.uses("a0"), path.uses("b0"), "{path:?}");
    stream.carry_up_to(4);
    stream.finish();
    job.expect_no_warning();
}
