//! Finding a path that works, with no settings.

use std::time::Duration;

use testkit::rank::Mix;
use testkit::{KIB, until};

use crate::case::{Case, EACH_TRANSPORT, VERBS};
use crate::job::{Job, LIGHT, expect_warning, route};
use crate::network::{DECOY_SUBNET, Fault, Network, Nic, Plan};
use crate::stream::Stream;

pub fn cases() -> Vec<Case> {
    let cases = [
        Case::new(rails_need_not_be_cross_connected),
        Case::new(a_triangle_has_a_subnet_for_each_cable).cabled(Plan::TRIANGLE),
        Case::new(a_first_address_may_lead_nowhere)
            .cabled(Plan::rails(1).with_decoys().without_ipv6()),
        Case::new(a_link_that_drops_large_packets_is_not_used),
        Case::new(a_dead_candidate_delays_only_the_first_connection),
        Case::new(the_error_lists_each_pair_that_failed_its_probe).with("BRAID_PEER_TIMEOUT", "4s"),
        Case::new(the_rail_may_fall_silent_at_any_packet),
    ];
    let mut cases = Vec::from(cases.map(|case| case.on(EACH_TRANSPORT)));
    cases.extend([
        Case::new(tcp_serves_where_rdma_is_blocked).on(VERBS),
        Case::plain(a_reset_may_come_at_any_packet),
        Case::plain(the_error_lists_each_address_of_a_silent_peer).with("BRAID_PEER_TIMEOUT", "2s"),
        Case::plain(connect_times_out_although_an_address_has_changed)
            .with("BRAID_PEER_TIMEOUT", "2s"),
        Case::plain(connect_times_out_although_handshakes_complete)
            .with("BRAID_PEER_TIMEOUT", "2s"),
    ]);
    cases
}

fn rails_need_not_be_cross_connected(network: &Network) {
    let job = Job::start(network);
    let stream = job.open(&["a0"], &["b1"], LIGHT);
    let path = job.a.log().first_path("host-b");
    let (from, to) = if path.uses("b0") {
        ("a0", "b0")
    } else {
        ("a1", "b1")
    };
    assert_eq!(
        path.routes,
        route(network, network.target.transport(), from, to)
    );
    stream.flow();
    stream.expect_on(to);
    stream.finish();
    job.expect_migrations(&[]);
}

/// NCCL names each host's first NIC, which leads to only one of its neighbours.
fn a_triangle_has_a_subnet_for_each_cable(network: &Network) {
    let ranks = ["a", "b", "c"].map(|host| (network.start_rank(host), network.plan.nics_of(host)));
    let links = [
        (0, 1, "b0"),
        (1, 2, "c0"),
        (2, 0, "a1"),
        (1, 0, "a0"),
        (2, 1, "b1"),
        (0, 2, "c1"),
    ];
    let streams = links.map(|(from, to, cable)| {
        let [from, to] = [from, to].map(|index| (&ranks[index].0, &ranks[index].1[..1]));
        (Stream::dial(network, from, to, LIGHT), cable)
    });
    for (stream, cable) in streams {
        stream.connected();
        stream.flow();
        stream.expect_on(cable);
        stream.finish();
    }
}

fn a_first_address_may_lead_nowhere(network: &Network) {
    network.inject(Fault::NoDecoys);
    let (job, stream) = Job::running_with(network, LIGHT);
    stream.finish();
    let path = job.a.log().first_path("host-b");
    assert!(!path.routes.contains(DECOY_SUBNET), "{path:?}");
    job.expect_migrations(&[]);
}

fn a_link_that_drops_large_packets_is_not_used(network: &Network) {
    network.inject(Fault::Narrow("b0"));
    let (job, stream) = Job::linked(network, LIGHT);
    let path = job.a.log().first_path("host-b");
    assert!(path.uses("b1") && !path.uses("b0"), "{path:?}");
    stream.flow();
    stream.expect_on("b1");
    stream.finish();
    job.expect_migrations(&[]);
}

fn tcp_serves_where_rdma_is_blocked(network: &Network) {
    network.inject(Fault::NoRdma("b0"));
    network.inject(Fault::NoRdma("b1"));
    let (job, stream) = Job::linked(network, LIGHT);
    assert_eq!(job.a.log().first_path("host-b").transport, "tcp");
    stream.flow();
    stream.expect_over("tcp", "b0");
    expect_warning(&job.a, &["using TCP with host-b"]);
    network.repair(Fault::NoRdma("b0"));
    stream.expect_over("verbs", "b0");
    stream.finish();
}

/// Later connections are held against the first, and against those that name the good rail.
fn a_dead_candidate_delays_only_the_first_connection(network: &Network) {
    network.inject(Fault::Silent("b0"));
    let job = Job::start(network);
    let connect = |from: Nic, to: Nic| {
        let stream = job.dial(&[from], &[to], Mix::Only(KIB));
        let time = stream.connected();
        stream.carry_up_to(1);
        (time, stream)
    };
    let (first, _open) = connect("a0", "b0");
    let quickest = |from, to| (0..5).map(|_| connect(from, to).0).min().unwrap();
    let (later, good) = (quickest("a0", "b0"), quickest("a1", "b1"));
    let bound = (first / 3).max(2 * good + Duration::from_millis(10));
    assert!(
        later < bound,
        "first {first:?}, later {later:?}, on the good rail {good:?}"
    );
}

fn the_error_lists_each_pair_that_failed_its_probe(network: &Network) {
    network.inject(Fault::Narrow("b0"));
    network.inject(Fault::Narrow("b1"));
    let job = Job::start(network);
    job.dial(&["a0"], &["b0"], LIGHT).expect_failure();
    for transport in ["tcp", network.target.transport()] {
        for (from, to) in [("a0", "b0"), ("a1", "b1")] {
            let pair = route(network, transport, from, to) + ": ";
            expect_warning(&job.a, &["no path to host-b", &pair]);
        }
    }
}

/// A peer that has never answered has told neither its name nor those of its NICs.
fn the_error_lists_each_address_of_a_silent_peer(network: &Network) {
    network.inject(Fault::Silent("b0"));
    network.inject(Fault::Refusing("b1"));
    let job = Job::start(network);
    let stream = job.dial(&["a0"], &["b0"], LIGHT);
    until("connect to fail", || stream.sender.status().error);
    let [silent, refusing] = ["b0", "b1"].map(|nic| network.plan.address(nic));
    expect_warning(&job.a, &["no path to ", &silent, &refusing, "refused"]);
}

/// Nobody acknowledges the control message with the new address, which must not look like a
/// stopped peer.
fn connect_times_out_although_an_address_has_changed(network: &Network) {
    network.inject(Fault::Silent("b0"));
    network.inject(Fault::Silent("b1"));
    let job = Job::start(network);
    let stream = job.dial(&["a0"], &["b0"], LIGHT);
    network.inject(Fault::Down("a1"));
    until("connect to fail", || stream.sender.status().error);
}

fn connect_times_out_although_handshakes_complete(network: &Network) {
    network.inject(Fault::NoPayload);
    let job = Job::start(network);
    let stream = job.dial(&["a0"], &["b0"], LIGHT);
    until("connect to fail", || stream.sender.status().error);
}

fn the_rail_may_fall_silent_at_any_packet(network: &Network) {
    let counts: &[u32] = network
        .target
        .scaled(&[1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 25, 32], &[3, 9, 18]);
    for &count in counts {
        set_up_despite(network, Fault::SilentAfter("b0", count), Some("b1"));
    }
}

fn a_reset_may_come_at_any_packet(network: &Network) {
    for count in 0..16 {
        for nic in ["a0", "b0"] {
            set_up_despite(network, Fault::ResetAfter(nic, count), None);
        }
    }
}

/// Starts new processes, so that they know nothing of each other.
fn set_up_despite(network: &Network, fault: Fault, expected: Option<Nic>) {
    let job = Job::start(network);
    network.inject(fault);
    let stream = job.flow("a0", "b0");
    match expected {
        Some(nic) => stream.expect_on(nic),
        None => stream.carry_up_to(stream.drain() + 40),
    }
    stream.finish();
    network.repair(fault);
}
