//! Losing single connections while their route works.

use testkit::seconds;

use crate::case::{Case, TCP};
use crate::job::Step::Over;
use crate::job::{Job, LIGHT};
use crate::network::{Fault, Flow, Network, Plan};
use crate::stream::Stream;

pub fn cases() -> Vec<Case> {
    vec![
        Case::new(the_busiest_is_reset).on(TCP),
        Case::new(the_busiest_is_dropped).on(TCP),
        Case::new(all_are_reset),
        Case::new(all_are_reset_while_idle)
            .cabled(Plan::rails(1))
            .on(TCP),
        Case::new(any_one_may_be_reset)
            .cabled(Plan::rails(1))
            .on(TCP),
        Case::new(any_one_may_be_dropped)
            .cabled(Plan::rails(1))
            .on(TCP),
    ]
}

fn the_busiest_is_reset(network: &Network) {
    replaced_on_its_route(network, |flow| assert!(network.reset("a0", flow)));
}

/// As when one of a switch's equal routes breaks, or a firewall forgets a connection.
fn the_busiest_is_dropped(network: &Network) {
    replaced_on_its_route(network, |flow| network.inject(Fault::NoFlow(flow)));
}

fn replaced_on_its_route(network: &Network, cut: impl Fn(Flow)) {
    let (job, stream) = Job::running(network);
    cut(network.busiest_flow("b0"));
    stream.expect_progress();
    stream.expect_on("b0");
    stream.finish();
    job.expect_migrations(&[Over("b0", "b0")]);
}

/// This looks much like the peer's exit. On verbs it must not disturb the queue pairs.
fn all_are_reset(network: &Network) {
    let (_job, stream) = Job::running(network);
    for nic in ["a0", "b0"] {
        assert!(network.reset_all(nic) > 0);
        stream.expect_progress();
        stream.expect_on("b0");
    }
    stream.finish();
}

fn all_are_reset_while_idle(network: &Network) {
    let (_job, stream) = Job::running_with(network, LIGHT);
    for nic in ["a0", "b0"] {
        stream.drain();
        assert!(network.reset_all(nic) > 0);
        stream.stays_healthy_for(seconds(3));
        stream.flow();
        stream.expect_on("b0");
    }
    stream.finish();
}

fn any_one_may_be_reset(network: &Network) {
    each_in_turn(network, |flow| _ = network.reset("a0", flow));
}

fn any_one_may_be_dropped(network: &Network) {
    each_in_turn(network, |flow| network.inject(Fault::NoFlow(flow)));
}

/// A migration replaces several connections, so each round has a new job, and cuts the next oldest.
fn each_in_turn(network: &Network, cut: impl Fn(Flow)) {
    for turn in 0..16 {
        let (_job, stream) = Job::running_with(network, LIGHT);
        let Some(&flow) = network.connections("a0").get(turn) else {
            return assert!(turn > 0, "there was no connection");
        };
        cut(flow);
        outlast_buffers(&stream);
        stream.finish();
    }
}

fn outlast_buffers(stream: &Stream) {
    stream.expect_progress();
    stream.expect_traffic("traffic", 4, |_| true);
}
