//! Who may connect, and where. A damaged handle may name any address, so all of this is isolated.

use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};

use nccl_plugin_host::{Buffer, Handle, Listener, Net, abi};
use testkit::{A_WHILE, KIB, until, within};

use crate::case::Case;
use crate::endpoint::Loopback;
use crate::process::listening_ports;
use crate::rank::Rank;
use crate::target::Target;

const FIRST_PORT: u16 = 41_000;

pub fn cases() -> Vec<Case> {
    let refusals = [
        Case::alone(a_garbage_handle_is_refused),
        Case::alone(a_wrong_token_is_refused),
        Case::alone(the_handle_of_a_closed_listener_is_refused),
    ];
    let refusals = refusals.map(|case| {
        case.with("BRAID_PEER_TIMEOUT", "2s")
            .on([Target::Tcp, Target::VerbsMock])
    });
    let ports = [
        Case::alone(strangers_do_not_disturb_a_listener),
        Case::alone(listeners_keep_to_the_port_range),
    ];
    let ports = ports.map(|case| case.with("BRAID_PORTS", "41000-41007").on([Target::Tcp]));
    let all = refusals.into_iter().chain(ports);
    all.map(Case::isolated).collect()
}

fn a_garbage_handle_is_refused(rank: &Rank) {
    let noise = Buffer::new(abi::HANDLE_SIZE);
    let mut handles = vec![[0; abi::HANDLE_SIZE], [0xFF; abi::HANDLE_SIZE]];
    handles.extend((0..30).map(|seed| {
        noise.fill_pattern(0..noise.len(), seed);
        Handle::try_from(noise.to_vec(0..noise.len())).unwrap()
    }));
    expect_refusals(rank.net(), &handles, None);
    Loopback::new(rank.net(), KIB).finish(KIB, 1);
}

fn a_wrong_token_is_refused(rank: &Rank) {
    let net = rank.net();
    let (mut listener, handle) = net.listen(0).unwrap();
    let others = [(); 3].map(|()| net.listen(0).unwrap());
    // The token is wherever one process's handles differ.
    let forgeries: Vec<_> = (0..abi::HANDLE_SIZE)
        .filter(|&at| others.iter().any(|(_, other)| other[at] != handle[at]))
        .map(|at| {
            let mut forgery = handle;
            forgery[at] ^= 0x40;
            forgery
        })
        .collect();
    assert!(forgeries.len() >= 8, "the token is short enough to guess");
    for (other, _) in others {
        other.close().unwrap();
    }
    expect_refusals(net, &forgeries, Some(&mut listener));
    listener.close().unwrap();
    Loopback::new(net, KIB).finish(KIB, 1);
}

fn the_handle_of_a_closed_listener_is_refused(rank: &Rank) {
    let (listener, handle) = rank.net().listen(0).unwrap();
    listener.close().unwrap();
    expect_refusals(rank.net(), &[handle], None);
    Loopback::new(rank.net(), KIB).finish(KIB, 1);
}

fn strangers_do_not_disturb_a_listener(rank: &Rank) {
    let net = rank.net();
    let (mut listener, handle) = net.listen(0).unwrap();
    let address = (Ipv4Addr::LOCALHOST, listening_ports()[0]);
    let greetings: [&[u8]; 5] = [
        b"",
        b"x",
        b"GET / HTTP/1.1\r\n\r\n",
        &[0; KIB],
        &[0xFF; KIB],
    ];
    let _strangers = greetings.map(|greeting| {
        drop(TcpStream::connect(address).unwrap());
        let mut stranger = TcpStream::connect(address).unwrap();
        stranger.write_all(greeting).unwrap();
        stranger
    });
    assert!(within(A_WHILE, || listener.accept().unwrap()).is_none());
    let link = Loopback::join(&mut net.connect(0, &handle), listener, KIB);
    link.finish(KIB, 1);
}

fn listeners_keep_to_the_port_range(rank: &Rank) {
    let _taken = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, FIRST_PORT)).unwrap();
    let listeners = [(); 3].map(|()| rank.net().listen(0).unwrap().0);
    let ports = listening_ports();
    let in_range = |port| (FIRST_PORT..FIRST_PORT + 8).contains(port);
    assert!(ports.len() > 1 && ports.iter().all(in_range), "{ports:?}");
    Loopback::new(rank.net(), KIB).finish(KIB, 1);
    for listener in listeners {
        listener.close().unwrap();
    }
}

/// Every connect must fail, and `listener`, until its own deadline, must admit none.
fn expect_refusals(net: &Net, handles: &[Handle], mut listener: Option<&mut Listener>) {
    let mut attempts: Vec<_> = handles.iter().map(|h| net.connect(0, h)).collect();
    until("every connect to fail", || {
        attempts.retain_mut(|attempt| match attempt.poll() {
            Ok(None) => true,
            Ok(Some(_)) => panic!("a wrong handle connected"),
            Err(error) => {
                assert!(matches!(error.code(), Some(2..=6)), "{error}");
                false
            }
        });
        match listener.as_mut().map(|listener| listener.accept()) {
            Some(Ok(Some(_))) => panic!("a wrong handle was accepted"),
            Some(Err(_)) => listener = None,
            _ => {}
        }
        attempts.is_empty().then_some(())
    });
}
