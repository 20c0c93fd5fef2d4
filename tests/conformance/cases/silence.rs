//! A network that drops packets without a word. The filter is set in the case's own namespace.

use std::mem::ManuallyDrop;
use std::net::TcpStream;
use std::os::fd::FromRawFd;
use std::process::Command;

use nccl_plugin_host::abi;

use crate::case::Case;
use crate::endpoint::{KIB, Loopback};
use crate::process::listening_ports;
use crate::rank::{Rank, logged};
use crate::target::Target;
use crate::wait::{A_WHILE, until};

pub fn cases() -> Vec<Case> {
    let cases = [
        Case::alone(a_forgotten_data_stream_is_replaced),
        Case::alone(a_silent_host_fails_both_ends).with("BRAID_PEER_TIMEOUT", "2s"),
    ];
    let fit = |case: Case| {
        case.isolated()
            .only_on(|target| target == Target::Tcp)
            .skip_if(
                |_| nft().arg("--version").output().is_err(),
                "nftables is not installed",
            )
    };
    cases.map(fit).into()
}

/// As when a firewall forgets an idle connection, and keeps the control stream.
fn a_forgotten_data_stream_is_replaced(rank: &Rank) {
    // The first link brings the lifelines, so all that the second adds is its own.
    let first = Loopback::new(rank.net(), KIB);
    std::thread::sleep(A_WHILE);
    let earlier = callers_ports();
    let link = Loopback::new(rank.net(), KIB);
    link.carry(KIB, 1);
    let mut own = callers_ports();
    own.retain(|port| !earlier.contains(port));
    let [_control, data] = own[..] else {
        panic!("a link should have two streams, not {own:?}")
    };
    drop_packets_of(data);
    link.carry(KIB, 2);
    until("a failover", || logged("failover with").pop());
    [first, link].into_iter().for_each(Loopback::close);
}

fn a_silent_host_fails_both_ends(rank: &Rank) {
    let link = Loopback::new(rank.net(), 1024 * KIB);
    link.carry(KIB, 1);
    drop_packets_of(listening_ports()[0]);
    let mut receive = link.receiver.post(&[link.receiver.region.all()]);
    let errors = [
        until("the receive to fail", || {
            link.receiver.comm.test(&mut receive).err()
        }),
        until("the send to fail", || {
            link.sender.comm.isend(link.sender.region.all()).err()
        }),
    ];
    assert_eq!(
        errors.map(|error| error.code()),
        [Some(abi::REMOTE_ERROR); 2]
    );
    link.close();
}

/// The local ports of the sockets that called our listener, oldest first.
fn callers_ports() -> Vec<u16> {
    let listener = listening_ports()[0];
    let port = |fd| {
        // SAFETY: it is only asked for its addresses, and never closed.
        let socket = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(fd) });
        (socket.peer_addr().ok()?.port() == listener).then(|| socket.local_addr().unwrap().port())
    };
    (3..64).filter_map(port).collect()
}

fn drop_packets_of(port: u16) {
    let rules = format!(
        "add table inet silence; \
         add chain inet silence input {{ type filter hook input priority 0; }}; \
         add rule inet silence input tcp sport {port} drop; \
         add rule inet silence input tcp dport {port} drop"
    );
    assert!(nft().arg(rules).status().unwrap().success());
}

fn nft() -> Command {
    let mut command = Command::new("nft");
    command.env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin");
    command
}
