//! What RCCL does and NCCL does not. Cases with HIP memory are in the verbs suite.

use nccl_plugin_host::{Options, abi};
use testkit::{KIB, until};

use super::life_cycle::use_once;
use super::ordering::poll_while_receiving;
use crate::case::Case;
use crate::endpoint::Loopback;
use crate::rank::Rank;
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    vec![
        Case::pair(flags_follow_lines_of_64_bytes).on([Target::Tcp, Target::ShmWorkers]),
        Case::alone(a_send_may_carry_the_completion_hint).on([Target::Tcp, Target::VerbsMock]),
        Case::alone(the_context_serves_the_hosts_own_transport_as_its_config)
            .every_version_from(11)
            .on([Target::Tcp]),
    ]
}

/// The last line is not half of a longer one.
fn flags_follow_lines_of_64_bytes(rank: &Rank) {
    poll_while_receiving(rank, 64, 224 * KIB - 64);
}

/// The test host refuses a hint that is left in `*request`.
fn a_send_may_carry_the_completion_hint(rank: &Rank) {
    const LEN: usize = 128 * KIB;
    let link = Loopback::new(rank.net(), LEN);
    let Loopback { sender, receiver } = &link;
    let message = sender.message(0..LEN, 1);
    // With no receive posted, a transport may take the send or put it off.
    let early = sender.comm.isend_optional(message).unwrap();
    let target = receiver.region.all();
    let mut receive = until("irecv", || receiver.comm.irecv_optional(target).unwrap());
    let mut send = early.unwrap_or_else(|| {
        until("isend", || {
            assert!(receiver.comm.test(&mut receive).unwrap().is_none());
            sender.comm.isend_optional(message).unwrap()
        })
    });
    let received = until("the receive", || {
        if !send.is_done() {
            sender.comm.test(&mut send).unwrap();
        }
        receiver.comm.test(&mut receive).unwrap()
    });
    assert_eq!(received.to_vec(), [LEN]);
    receiver.expect(0..LEN, 1);
    if !send.is_done() {
        sender.wait(send);
    }
    link.close();
}

/// Where Braid serves no one-sided calls, the host's IB transport gets the network's context.
fn the_context_serves_the_hosts_own_transport_as_its_config(rank: &Rank) {
    for traffic_class in [abi::TRAFFIC_CLASS_UNDEF, 106] {
        let options = Options {
            traffic_class,
            ..Options::default()
        };
        let net = rank.load().init_with(options).unwrap();
        let config = net.context().cast::<abi::CommConfig>();
        // SAFETY: the context points to a `CommConfig` that lives until `finalize`.
        unsafe {
            assert_eq!((*config).traffic_class, traffic_class);
            (*config).traffic_class = 3;
        }
        use_once(&net, 1);
        net.finalize().unwrap();
    }
}
