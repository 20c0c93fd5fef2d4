//! Losing the path in use while another works.

use testkit::rank::Mix;
use testkit::{MIB, eventually, seconds, until};

use crate::case::{Case, EACH_TRANSPORT, TCP, VERBS};
use crate::job::Step::{Again, Back, Over};
use crate::job::{Job, LIGHT, expect_warning};
use crate::network::{Fault, Network, Plan};
use crate::stream::Stream;
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    const EVERYWHERE: &[Target] = &[Target::Tcp, Target::TcpWorkers, Target::Verbs];

    let mut cases = Vec::new();
    let mut add = |name, fault, [busy, idle]: [&'static [Target]; 2]| {
        let case = |name: String, run: fn(&Network, Fault)| {
            Case::named(&name, move |network| run(network, fault))
        };
        cases.push(case(format!("failover::{name}"), under_traffic).on(busy));
        cases.push(case(format!("failover::idle_{name}"), while_idle).on(idle));
    };
    // Where each runs under traffic, and where on an idle link.
    let (always, usual, tcp) = ([EVERYWHERE; 2], [EVERYWHERE, TCP], [TCP; 2]);
    add("link_down_at_the_sender", Fault::Down("a0"), always);
    add("link_down_at_the_receiver", Fault::Down("b0"), usual);
    add("carrier_lost_at_the_sender", Fault::Unplugged("a0"), tcp);
    add("dormant_at_the_sender", Fault::Dormant("a0"), tcp);
    add("silent_loss", Fault::Silent("b0"), always);
    add("silent_loss_towards_the_receiver", Fault::Deaf("b0"), usual);
    add("silent_loss_towards_the_sender", Fault::Mute("b0"), usual);
    add("loss_of_large_packets", Fault::Narrow("b0"), usual);
    add("connections_refused", Fault::Refusing("b0"), tcp);
    add("device_removed_at_the_sender", Fault::NoDevice("a0"), usual);
    add(
        "device_removed_at_the_receiver",
        Fault::NoDevice("b0"),
        usual,
    );
    cases.extend([
        Case::new(an_address_returns_under_another_index)
            .cabled(Plan::rails(2).without_ipv6())
            .on(EACH_TRANSPORT),
        Case::new(the_rail_of_the_handshake_is_not_needed)
            .with("BRAID_PEER_TIMEOUT", "3s")
            .on(TCP),
        Case::new(rdma_outlives_every_tcp_path)
            .with("NCCL_SOCKET_IFNAME", "=a0,b0")
            .with("BRAID_PEER_TIMEOUT", "4s")
            .on(VERBS),
        Case::new(one_failure_follows_another).cabled(Plan::rails(3)),
        Case::new(the_new_path_fails_during_the_replay)
            .with("BRAID_STEERING", "off")
            .cabled(Plan::rails(3)),
        Case::new(links_in_both_directions_migrate).on(TCP),
        // A repaired port's link-local route may pass its probe first, which adds a failback.
        (Case::new(the_order_is_same_route_then_other_nic_then_tcp).on(VERBS))
            .with("NCCL_IB_GID_INDEX", "1"),
    ]);
    cases
}

fn under_traffic(network: &Network, fault: Fault) {
    let (job, stream) = Job::running(network);
    network.inject(fault);
    stream.expect_on("b1");
    job.expect_migrations(&[Over("b0", "b1")]);
    network.repair(fault);
    stream.expect_on("b0");
    stream.finish();
    job.expect_migrations(&[Over("b0", "b1"), Back("b1", "b0")]);
}

/// Nobody calls the plugin while the fault strikes, nor while it is repaired.
fn while_idle(network: &Network, fault: Fault) {
    let (job, stream) = Job::running_with(network, LIGHT);
    stream.drain();
    network.inject(fault);
    stream.stays_healthy_for(seconds(1));
    stream.flow();
    stream.expect_on("b1");
    stream.drain();
    network.repair(fault);
    stream.stays_healthy_for(seconds(1));
    stream.flow();
    stream.expect_on("b0");
    stream.finish();
    job.expect_migrations(&[Over("b0", "b1"), Back("b1", "b0")]);
}

fn an_address_returns_under_another_index(network: &Network) {
    let (job, stream) = Job::running(network);
    for nic in ["a0", "b0"] {
        let index = || network.target.in_guest().then(|| network.gid_index(nic));
        let before = index();
        network.inject(Fault::NoAddress(nic));
        stream.expect_on("b1");
        // It takes the old index if that is free.
        network.add_spare_address(nic);
        network.repair(Fault::NoAddress(nic));
        assert!(
            before.is_none() || index() != before,
            "the GID kept its index"
        );
        stream.expect_on("b0");
    }
    stream.finish();
    job.expect_migrations(&[Over("b0", "b1"), Back("b1", "b0")].repeat(2));
}

fn the_rail_of_the_handshake_is_not_needed(network: &Network) {
    let (job, stream) = Job::running(network);
    network.inject(Fault::Silent("b0"));
    stream.expect_on("b1");
    stream.stays_healthy_for(seconds(5));
    stream.expect_on("b1");
    stream.finish();
    job.expect_migrations(&[Over("b0", "b1")]);
    let later = job.flow("a0", "b0");
    later.expect_on("b1");
    later.finish();
}

/// TCP may use only the first rail, so the ranks must agree on the migration over RDMA.
fn rdma_outlives_every_tcp_path(network: &Network) {
    let (job, stream) = Job::running(network);
    // Set-up does not wait for a standby, and with no TCP left none can be made.
    job.await_proof("verbs", "a1", "b1");
    network.inject(Fault::Silent("b0"));
    stream.expect_on("b1");
    stream.stays_healthy_for(seconds(5));
    stream.expect_on("b1");
    network.repair(Fault::Silent("b0"));
    stream.expect_on("b0");
    stream.finish();
    job.expect_migrations(&[Over("b0", "b1"), Back("b1", "b0")]);
}

fn one_failure_follows_another(network: &Network) {
    let (_job, stream) = Job::running(network);
    network.inject(Fault::Down("a0"));
    stream.expect_traffic("another rail", 1, |traffic| traffic.share("b0") < 0.05);
    network.inject(Fault::Silent("b1"));
    stream.expect_on("b2");
    network.repair(Fault::Silent("b1"));
    network.inject(Fault::Down("b2"));
    stream.expect_on("b1");
    network.repair(Fault::Down("a0"));
    network.inject(Fault::Mute("b1"));
    stream.expect_on("b0");
    stream.finish();
}

/// The standbys are so slow that the replay takes seconds.
fn the_new_path_fails_during_the_replay(network: &Network) {
    let (job, stream) = Job::linked(network, Mix::Only(network.target.scaled(8 * MIB, 2 * MIB)));
    for nic in ["b0", "b1", "b2"] {
        network.limit(nic, network.usual_rate() / 16);
    }
    let await_data = |nic| {
        let start = stream.meter();
        eventually("the message to be under way", || {
            assert_eq!(stream.arrived(), 0, "the message was too quick");
            stream.meter().since(&start).bytes(nic) > 150_000
        })
    };
    stream.allow(2);
    await_data("b0");
    network.inject(Fault::Silent("b0"));
    // The counters cannot tell which: on rails this slow, probes and control messages weigh as much as data.
    let first_failover = until("a failover", || job.migrations().pop());
    let (second, third) = match first_failover.now.uses("b1") {
        true => ("b1", "b2"),
        false => ("b2", "b1"),
    };
    await_data(second);
    network.inject(Fault::Silent(second));
    eventually("another", || job.migrations().len() > 1);
    network.limit(third, network.usual_rate());
    stream.finish();
    job.expect_migrations(&[Over("b0", second), Over(second, third)]);
}

fn links_in_both_directions_migrate(network: &Network) {
    let job = Job::start(network);
    let (a, b) = ((&job.a, &["a0"][..]), (&job.b, &["b0"][..]));
    let dial = |(from, to)| Stream::dial(network, from, to, LIGHT);
    let streams: Vec<_> = [(a, b), (b, a)].repeat(8).into_iter().map(dial).collect();
    for stream in &streams {
        stream.connected();
    }
    streams.iter().for_each(|stream| stream.flow());
    let expect_on = |nics: [&'static str; 2]| {
        for (stream, nic) in streams.iter().zip(nics.into_iter().cycle()) {
            stream.expect_progress();
            stream.expect_on(nic);
        }
    };
    expect_on(["b0", "a0"]);
    network.inject(Fault::Silent("b0"));
    expect_on(["b1", "a1"]);
    network.repair(Fault::Silent("b0"));
    expect_on(["b0", "a0"]);
    for stream in &streams {
        stream.finish();
    }
}

fn the_order_is_same_route_then_other_nic_then_tcp(network: &Network) {
    let (job, stream) = Job::running(network);
    network.inject(Fault::NoFlow(network.busiest_flow("b0")));
    job.expect_migrations(&[Again("b0")]);
    stream.expect_over("verbs", "b0");
    network.inject(Fault::NoRdma("b0"));
    stream.expect_over("verbs", "b1");
    network.inject(Fault::NoRdma("b1"));
    stream.expect_over("tcp", "b0");
    expect_warning(&job.a, &["using TCP with host-b"]);
    network.repair(Fault::NoRdma("b1"));
    stream.expect_over("verbs", "b1");
    network.repair(Fault::NoRdma("b0"));
    stream.expect_over("verbs", "b0");
    stream.finish();
    job.expect_migrations(&[
        Again("b0"),
        Over("b0", "b1"),
        Over("b1", "b0"),
        Back("b0", "b1"),
        Back("b1", "b0"),
    ]);
    let transports = Vec::from_iter(job.migrations().into_iter().map(|it| it.now.transport));
    assert_eq!(transports, ["verbs", "verbs", "tcp", "verbs", "verbs"]);
    for (rank, line) in [
        (&job.a, "closed the link to host-b"),
        (&job.b, "closed the link from host-a"),
    ] {
        let both = |line: &String| {
            line.contains(" bytes over verbs, ") && line.contains(" bytes over tcp")
        };
        eventually("a closing line with both transports", || {
            rank.log().containing(line).iter().any(both)
        });
    }
}
