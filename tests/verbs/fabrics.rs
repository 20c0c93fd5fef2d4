//! Two hosts whose NICs are of different kinds, or cabled so that only some pairs can talk.

use nccl_plugin_host::abi::REMOTE_ERROR;
use testkit::mock::{Device, Host};
use testkit::rig::{Rig, VERBS_ALONE, code, traced};
use testkit::{Case, cases, logged, warned};

use crate::failover::RETRY_EXCEEDED;
use crate::peer::Peer;
use crate::route::{self, TCP};

pub fn cases() -> Vec<Case> {
    cases![
        a_mixed_host_meets_each_peer_on_its_own_fabric,
        mixed_hosts_meet_although_their_devices_differ_in_kind,
        infiniband_fails_over_to_roce_and_back,
        a_pair_that_cannot_talk_is_passed_over,
        hosts_on_separate_fabrics_meet_over_tcp,
        with_verbs_alone_the_error_lists_every_pair,
        a_link_takes_another_queue_pair_then_another_nic_then_tcp_and_returns,
    ]
}

/// Two InfiniBand NICs, `a0` and `a1` or `b0` and `b1`.
fn host(letter: char) -> Host {
    let device = |index| Device::infiniband(&format!("{letter}{index}"), letter as u8 * 2 + index);
    traced([0, 1].map(device))
}

fn mixed(letter: char, roce_index: usize) -> Host {
    let mut host = host(letter);
    let old = &host.devices[roce_index];
    host.devices[roce_index] = Device::roce(&old.name, old.ports[0].lid as u8);
    host
}

const PAIRS: [(&str, &str); 4] = [("a0", "b0"), ("a0", "b1"), ("a1", "b0"), ("a1", "b1")];

fn a_mixed_host_meets_each_peer_on_its_own_fabric() {
    let rig = Rig::start(&mixed('a', 1), &[]);
    Peer::spawn(&rig, &traced([Device::roce("roce", 1)]), &[]).exchange(&rig);
    Peer::spawn(&rig, &traced([Device::infiniband("ib", 2)]), &[]).exchange(&rig);
    assert_eq!(route::taken(), ["a1>roce", "a0>ib"]);
    assert!(!logged(&[" over tcp"]));
}

fn mixed_hosts_meet_although_their_devices_differ_in_kind() {
    let rig = Rig::start(&mixed('a', 1), &[]);
    Peer::spawn(&rig, &mixed('b', 0), &[]).exchange(&rig);
    assert!(["a0>b1", "a1>b0"].contains(&&*route::current()));
    assert!(!logged(&[" over tcp"]));
}

fn infiniband_fails_over_to_roce_and_back() {
    let rig = Rig::start(&mixed('a', 1), &[]).with_migrations();
    let mut peer = Peer::spawn(&rig, &mixed('b', 1), &[]);
    let sender = peer.connect_to(&rig).unwrap();
    route::await_standby(&rig);
    rig.fabric.cut_after("a0", 1 << 20);
    peer.carry_over(&sender, "a1>b1");
    rig.fabric.mend("a0");
    peer.carry_over(&sender, "a0>b0");
    assert_eq!(route::taken(), ["a0>b0", "a1>b1", "a0>b0"]);
    sender.close().unwrap();
}

fn a_pair_that_cannot_talk_is_passed_over() {
    let rig = Rig::start(&host('a'), &[]);
    separate(&rig, &[("a0", "b0"), ("a0", "b1"), ("a1", "b1")]);
    Peer::spawn(&rig, &host('b'), &[]).exchange(&rig);
    assert_eq!(route::taken(), ["a1>b0"]);
    assert!(!logged(&[" over tcp"]));
}

fn hosts_on_separate_fabrics_meet_over_tcp() {
    let rig = Rig::start(&host('a'), &[]).with_migrations();
    separate(&rig, &PAIRS);
    Peer::spawn(&rig, &host('b'), &[]).exchange(&rig);
    assert_eq!(route::taken(), [TCP]);
    assert!(warned(&["using TCP", "a0:1", "b0:1"]));
}

fn with_verbs_alone_the_error_lists_every_pair() {
    let rig = Rig::start(&host('a'), &[VERBS_ALONE, ("BRAID_PEER_TIMEOUT", "4s")]);
    let mut peer = Peer::spawn(&rig, &host('b'), &[]);
    separate(&rig, &PAIRS);
    assert_eq!(code(peer.connect_to(&rig)), REMOTE_ERROR);
    for (from, to) in PAIRS {
        let number = 2 * b'a' + u8::from(from == "a1");
        assert!(warned(&[&format!("{from}:1 fe80::1:{number:x} to {to}:1")]));
    }
}

fn separate(rig: &Rig, pairs: &[(&str, &str)]) {
    for (one, other) in pairs {
        rig.fabric.separate(one, other);
    }
}

fn a_link_takes_another_queue_pair_then_another_nic_then_tcp_and_returns() {
    let rig = Rig::start(&host('a'), &[]).with_migrations();
    // Rails that are not cross-connected.
    separate(&rig, &[("a0", "b1"), ("a1", "b0")]);
    let mut peer = Peer::spawn(&rig, &host('b'), &[]);
    let sender = peer.connect_to(&rig).unwrap();
    route::await_standby(&rig);

    rig.fabric.fail("completion", 5, 1, RETRY_EXCEEDED);
    peer.carry(&sender);
    route::await_failovers(1);
    rig.fabric.cut_after("a0", 1 << 20);
    peer.carry_over(&sender, "a1>b1");
    rig.fabric.take_down("b1");
    peer.carry_over(&sender, TCP);
    rig.fabric.bring_up("b1");
    peer.carry_over(&sender, "a1>b1");
    rig.fabric.mend("a0");
    peer.carry_over(&sender, "a0>b0");
    assert_eq!(
        route::taken(),
        ["a0>b0", "a0>b0", "a1>b1", TCP, "a1>b1", "a0>b0"]
    );
    assert_eq!(route::failovers().len(), 3);
    sender.close().unwrap();
}
