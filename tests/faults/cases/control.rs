//! Checks of the rig itself, on NCCL's own transports, which stay on the path that they are given.

use testkit::{eventually, seconds};

use crate::case::Case;
use crate::job::{Job, LIGHT};
use crate::network::{Fault, Network};
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    vec![
        Case::new(the_meter_tells_the_rails_apart).on(&[Target::NcclSocket, Target::NcclIb]),
        Case::new(each_kind_of_loss_stops_traffic_without_an_error).on(&[Target::NcclSocket]),
        Case::new(a_reset_is_an_error).on(&[Target::NcclSocket]),
    ]
}

fn the_meter_tells_the_rails_apart(network: &Network) {
    let job = Job::start(network);
    for (from, to) in [("a0", "b0"), ("a1", "b1")] {
        let stream = job.flow(from, to);
        stream.expect_on(to);
        stream.finish();
    }
}

fn each_kind_of_loss_stops_traffic_without_an_error(network: &Network) {
    let (_job, stream) = Job::running_with(network, LIGHT);
    let flow = Fault::NoFlow(network.busiest_flow("b0"));
    for fault in [
        Fault::Silent("b0"),
        Fault::Deaf("b0"),
        Fault::Mute("b0"),
        Fault::Narrow("b0"),
        flow,
    ] {
        network.inject(fault);
        eventually("traffic to stop", || {
            let before = stream.arrived();
            stream.stays_healthy_for(seconds(1) / 2);
            stream.arrived() == before
        });
        network.repair(fault);
        stream.expect_on("b0");
    }
    stream.finish();
}

fn a_reset_is_an_error(network: &Network) {
    let (_job, stream) = Job::running_with(network, LIGHT);
    assert!(network.reset("a0", network.busiest_flow("b0")));
    stream.expect_failure();
}
