//! Which pairs of addresses are worth a probe.

use super::{Ends, Prober, all_ends, constraints, ends, only};
use crate::error::Error;
use crate::info::Fabric::{InfiniBand, Ip, Local, RoCE};
use crate::info::{Egress, PeerInfo, SharedSubnet};
use crate::route::{Binding, Candidate, Source, candidates};
use crate::tests::hosts::{always_from, info, ip, nic, railed};

fn rdma_pairs(sender: &PeerInfo, receiver: &PeerInfo) -> Vec<Ends> {
    let found = candidates(sender, receiver, |_| Vec::new());
    let rdma = found.iter().filter(|it| it.route.is_rdma());
    rdma.map(|it| ends(&it.route)).collect()
}

/// The NICs at both ends of each TCP route, when the kernel offers that one source.
fn tcp_ends(receiver: &PeerInfo, source: &str, binding: Binding) -> Vec<[Option<u8>; 2]> {
    let sender = info(["10.0.0.1", "10.0.1.1"].map(|address| nic(Ip, &[address])));
    let ip = ip(source);
    let found = candidates(&sender, receiver, |_| vec![Source { ip, binding }]);
    assert!(found.iter().all(|it| it.binding == binding));
    let ends = |it: &Candidate| [it.route.from.nic, it.route.to.nic];
    found.iter().map(ends).collect()
}

#[test]
fn rails_may_be_routed_so_all_pairs_count_and_a_rails_own_is_nearest() {
    let found = candidates(&railed(1, 4), &railed(2, 4), |_| Vec::new());
    let rdma = found.iter().filter(|it| it.route.is_rdma());
    let (along, across): (Vec<&Candidate>, Vec<_>) =
        rdma.partition(|it| it.route.from.nic == it.route.to.nic);
    assert_eq!((along.len(), across.len()), (4, 12));
    assert!(
        along
            .iter()
            .all(|own| across.iter().all(|other| own.nearness > other.nearness))
    );
}

#[test]
fn in_a_triangle_the_shared_cable_is_tried_first() {
    // Each host's second port leads to the next host's first.
    let host = |number: u8| {
        let before = format!("10.0.{}.2", (number + 2) % 3);
        info([
            nic(RoCE, &[&before]),
            nic(RoCE, &[&format!("10.0.{number}.1")]),
        ])
    };
    for number in 0..3 {
        for (peer, cable) in [((number + 1) % 3, (1, 0)), ((number + 2) % 3, (0, 1))] {
            let mut prober = Prober::new(&host(number), &host(peer));
            prober.search(constraints(&[0, 1], &[0, 1]), false, only(&[cable]));
            assert_eq!(ends(&prober.checked[0]), cable);

            // NCCL may have chosen the ports that lead to the third host.
            let mut prober = Prober::new(&host(number), &host(peer));
            let (rails, _) =
                prober.search(constraints(&[cable.1], &[cable.0]), false, only(&[cable]));
            assert_eq!(all_ends(&rails), [cable]);
        }
    }
}

#[test]
fn infiniband_pairs_only_with_infiniband() {
    let sender = info([nic(InfiniBand, &["fe80::1"]), nic(RoCE, &["fe80::2"])]);
    let receiver = info([nic(RoCE, &["fe80::3"]), nic(InfiniBand, &["fec0::4"])]);
    assert_eq!(rdma_pairs(&sender, &receiver), [(0, 1), (1, 0)]);
    assert_eq!(
        rdma_pairs(&info([nic(InfiniBand, &["fe80::1"])]), &railed(2, 2)),
        []
    );
}

#[test]
fn gids_pair_only_with_their_own_family_scope_and_version() {
    let host = |number: u8| {
        let gids = ["10.0.0.", "fd00::", "fe80::", "10.0.0."];
        let mut nics = gids.map(|gid| nic(RoCE, &[&format!("{gid}{number}")]));
        nics[3].addresses.as_mut().unwrap()[0].roce_v1 = true;
        info(nics)
    };
    assert_eq!(
        rdma_pairs(&host(1), &host(2)),
        [(0, 0), (1, 1), (2, 2), (3, 3)]
    );
}

#[test]
fn link_local_gids_that_look_alike_are_no_nearer() {
    let sender = info([nic(RoCE, &["fe80::a:1"]), nic(RoCE, &["fe80::ffff:1"])]);
    let receiver = info([nic(RoCE, &["fe80::ffff:2"]), nic(RoCE, &["fe80::a:2"])]);
    let rails = Prober::new(&sender, &receiver).healthy_rails(&[0, 1], &[0, 1]);
    assert_eq!(all_ends(&rails), [(0, 0), (1, 1)]);
}

#[test]
fn only_the_kernels_own_choice_may_be_an_address_that_is_not_in_the_peer_info() {
    let receiver = info([nic(Ip, &["10.9.0.9"])]);
    let ends = |source, binding| tcp_ends(&receiver, source, binding);
    assert_eq!(ends("10.0.1.1", Binding::Address), [[Some(1), Some(0)]]);
    assert_eq!(ends("172.16.0.1", Binding::None), [[None, Some(0)]]);
    assert!(ends("172.16.0.1", Binding::Device).is_empty());
}

#[test]
fn a_listener_that_is_bound_to_its_nic_is_used_only_from_its_subnet() {
    let mut receiver = info([nic(Ip, &["10.0.0.9"])]);
    let address = &mut receiver.nics[0].addresses.as_mut().unwrap()[0];
    address.device_port = 7001;
    address.shared = Some(SharedSubnet {
        egress: Egress::OtherUnlessBound,
        has_arp_flux: false,
    });
    let ends = |source| tcp_ends(&receiver, source, Binding::None);
    assert_eq!(ends("10.0.0.1"), [[Some(0), Some(0)], [Some(0), None]]);
    assert_eq!(ends("10.0.1.1"), [[Some(1), None]]);
}

#[test]
fn an_address_where_nothing_listens_is_left_out() {
    let mut receiver = railed(2, 0);
    receiver.nics[0].addresses.as_mut().unwrap()[0].port = 0;
    assert_eq!(
        candidates(&railed(1, 0), &receiver, always_from("192.168.0.1")),
        []
    );
}

#[test]
fn an_interface_that_came_after_init_is_not_waited_for() {
    let awaited = [0, 2, 3].map(|down| {
        let mut host = info([Ip, Local, Ip, RoCE].map(|fabric| nic(fabric, &["10.0.0.1"])));
        host.nics[down].addresses = Err((&Error::path("it is down")).into());
        host.awaits_a_nic()
    });
    assert_eq!(awaited, [true, false, true]);
}
