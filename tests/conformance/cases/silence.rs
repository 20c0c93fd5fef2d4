//! A network that drops packets without a word. The filter is set in the case's own namespace.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::net::TcpStream;
use std::os::fd::FromRawFd;

use nccl_plugin_host::abi;
use testkit::{KIB, namespace, until};

use crate::case::Case;
use crate::endpoint::Loopback;
use crate::process::listening_ports;
use crate::rank::{Rank, logged};
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    let cases = [
        Case::alone(a_forgotten_data_stream_is_replaced),
        Case::alone(a_silent_host_fails_both_ends).with("BRAID_PEER_TIMEOUT", "2s"),
    ];
    let fit = |case: Case| case.isolated().on([Target::Tcp]).needs(missing_nft);
    cases.map(fit).into()
}

/// As when a firewall forgets an idle connection, and keeps the control stream.
fn a_forgotten_data_stream_is_replaced(rank: &Rank) {
    let link = Loopback::new(rank.net(), KIB);
    let before = bytes_sent_by_port();
    link.carry(KIB, 1);
    let mut carriers = bytes_sent_by_port();
    carriers.retain(|port, sent| before.get(port).is_some_and(|it| *sent >= it + KIB as u64));
    let [data] = carriers.keys().copied().collect::<Vec<_>>()[..] else {
        panic!("one stream should have carried the message, not {carriers:?}")
    };
    drop_packets_of(data);
    link.carry(KIB, 2);
    until("a reconnection", || logged("reconnection with").pop());
    link.close();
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

/// The bytes sent by each socket that is connected to our listener, keyed by its local port.
fn bytes_sent_by_port() -> HashMap<u16, u64> {
    let listener = listening_ports()[0];
    let entry = |fd| {
        // SAFETY: the socket is only asked for its addresses, and never closed.
        let socket = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(fd) });
        if socket.peer_addr().ok()?.port() != listener {
            return None;
        }
        let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: zeros are a valid `tcp_info`, and the kernel writes at most `len` bytes of it.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let to = (&raw mut info).cast();
            libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, to, &mut len);
            info
        };
        Some((socket.local_addr().ok()?.port(), info.tcpi_bytes_sent))
    };
    (3..64).filter_map(entry).collect()
}

fn drop_packets_of(port: u16) {
    let rules = format!(
        "add table inet silence; \
         add chain inet silence input {{ type filter hook input priority 0; }}; \
         add rule inet silence input tcp sport {port} drop; \
         add rule inet silence input tcp dport {port} drop"
    );
    testkit::process::run(namespace::tool("nft").arg(rules));
}

fn missing_nft() -> Option<&'static str> {
    let outcome = namespace::tool("nft").arg("--version").output();
    outcome.is_err().then_some("nftables is not installed")
}
