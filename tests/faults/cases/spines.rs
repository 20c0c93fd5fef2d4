//! Two leaves are joined by equal-cost spines, of which one dies while the routes stay.

use std::time::Instant;

use testkit::rank::{Mix, WINDOW};
use testkit::{KIB, seconds};

use crate::case::{Case, TCP};
use crate::job::{Job, LIGHT, Step};
use crate::network::{Fault, Network, Plan};
use crate::stream::Stream;

pub fn cases() -> Vec<Case> {
    let cases = [
        Case::new(each_dead_spine_costs_one_reconnection).with("NCCL_IB_QPS_PER_CONNECTION", "4"),
        Case::new(links_start_while_a_spine_is_dead).on(TCP),
    ];
    // Trials would add migrations of their own.
    let fit = |case: Case| case.cabled(Plan::spines(4)).with("BRAID_STEERING", "off");
    cases.map(fit).into()
}

/// The spine that carries most of the traffic from now on.
pub fn busiest_spine(stream: &Stream) -> usize {
    let before = stream.network.spine_bytes();
    // Messages alone would not do, since they may have crossed already.
    stream.expect_on("b0");
    let after = stream.network.spine_bytes();
    let spines = 0..after.len();
    spines.max_by_key(|&it| after[it] - before[it]).unwrap()
}

/// Nearly half of all new flows are silent too, be they a link's, a probe's or a control path's. A
/// route that was taken for dead would show as a warning of an outage.
fn each_dead_spine_costs_one_reconnection(network: &Network) {
    let (job, stream) = Job::running_with(network, Mix::Only(32 * KIB));
    let rounds = network.target.scaled(6, 2);
    for round in 1..=rounds {
        let fault = Fault::DeadSpine(busiest_spine(&stream));
        network.inject(fault);
        job.expect_migrations(&vec![Step::Again("b0"); round]);
        stream.expect_progress();
        stream.expect_progress();
        network.repair(fault);
    }
    stream.finish();
    assert_eq!(job.a.log().warnings().len(), rounds);
}

/// Each connection that met the dead spine and waited for its time limit would take 1.5 s, which
/// comes to a minute for these links.
fn links_start_while_a_spine_is_dead(network: &Network) {
    network.inject(Fault::DeadSpine(0));
    let (job, start) = (Job::start(network), Instant::now());
    for _ in 0..12 {
        let stream = job.open(&["a0"], &["b0"], LIGHT);
        stream.carry_up_to(WINDOW);
        stream.close();
    }
    assert!(start.elapsed() < seconds(10), "{:?}", start.elapsed());
    job.expect_no_warning();
}
