//! Losing single connections while their route works.

use testkit::seconds;

use crate::case::{Case, TCP};
use crate::job::Step::Again;
use crate::job::{Job, LIGHT};
use crate::network::{Fault, Flow, Network, Plan};

pub fn cases() -> Vec<Case> {
    let case = |name: &str, body: fn(&Network)| Case::named(&format!("streams::{name}"), body);
    let one_rail = |case: Case| case.cabled(Plan::rails(1)).on(TCP);
    vec![
        case("the_busiest_is_reset", |network| {
            replaced_on_its_route(network, |flow| assert!(network.reset("a0", flow)))
        })
        .on(TCP),
        // As when one of a switch's equal routes breaks, or a firewall forgets a connection.
        case("the_busiest_is_dropped", |network| {
            replaced_on_its_route(network, |flow| network.inject(Fault::NoFlow(flow)))
        })
        .on(TCP),
        Case::new(all_are_reset),
        one_rail(Case::new(all_are_reset_while_idle)),
        one_rail(case("any_one_may_be_reset", |network| {
            each_in_turn(network, |flow| _ = network.reset("a0", flow))
        })),
        one_rail(case("any_one_may_be_dropped", |network| {
            each_in_turn(network, |flow| network.inject(Fault::NoFlow(flow)))
        })),
    ]
}

fn replaced_on_its_route(network: &Network, cut: impl Fn(Flow)) {
    let (job, stream) = Job::running(network);
    cut(network.busiest_flow("b0"));
    stream.expect_progress();
    stream.expect_on("b0");
    stream.finish();
    job.expect_migrations(&[Again("b0")]);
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

/// A migration replaces several connections, so each round has a new job, and cuts the next oldest.
fn each_in_turn(network: &Network, cut: impl Fn(Flow)) {
    for turn in 0..16 {
        let (_job, stream) = Job::running_with(network, LIGHT);
        let Some(&flow) = network.connections("a0").get(turn) else {
            return assert!(turn > 0, "there was no connection");
        };
        cut(flow);
        // This is more than the buffers can have held.
        stream.expect_progress();
        stream.expect_traffic("traffic", 4, |_| true);
        stream.finish();
    }
}
