//! Callers that have no business with the ranks, from a host of the test's own network.

use std::io::Write;
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use testkit::{Random, holds_within, note};

use crate::network::Network;
use crate::network::meter::{number, table};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    Idle,
    /// Hangs up at once, as a port scanner does.
    Knocking,
    Garbage,
    /// Begins as a real message does, and goes on a byte at a time.
    Dripping,
}

pub struct Crowd {
    callers: Vec<(Manner, Socket)>,
}

impl Crowd {
    /// Calls each rank's listeners `count` times from host c. A real `handle` lends its first bytes.
    pub fn gather(network: &Network, count: usize, manners: &[Manner], handle: &[u8]) -> Self {
        let listeners = ["a", "b"].map(|host| network.listeners(host));
        let mut random = Random(1);
        let mut callers = Vec::new();
        for addresses in &listeners {
            assert!(!addresses.is_empty(), "a rank listens nowhere");
            let call = |index: usize| call(addresses[index % addresses.len()]);
            let sockets: Vec<_> = network.on("c", || (0..count).map(call).collect());
            let is_answered = |socket: &Socket| socket.peer_addr().is_ok();
            holds_within(Duration::from_secs(1), || sockets.iter().all(is_answered));
            for socket in sockets {
                let manner = random.pick(manners);
                // The rank may have hung up already.
                let _ = (&socket).write(&greeting(manner, handle, &mut random));
                callers.extend((manner != Manner::Knocking).then_some((manner, socket)));
            }
        }
        note(format_args!(
            "{count} strangers called each of {listeners:?}"
        ));
        Self { callers }
    }

    /// Keeps the slow callers talking while `body` runs, for a minute at most.
    pub fn drip_during<T>(&self, body: impl FnOnce() -> T) -> T {
        let (done, wait) = std::sync::mpsc::channel::<()>();
        thread::scope(|scope| {
            scope.spawn(move || {
                for _ in 0..120 {
                    let slow = self.callers.iter().filter(|it| it.0 == Manner::Dripping);
                    slow.for_each(|(_, socket)| _ = socket.send(&[1]));
                    let outcome = wait.recv_timeout(Duration::from_millis(500));
                    if outcome == Err(std::sync::mpsc::RecvTimeoutError::Disconnected) {
                        return;
                    }
                }
            });
            let _done = done;
            body()
        })
    }
}

/// How many TCP connections a host has answered, by its kernel's count.
pub fn calls_answered(network: &Network, host: &str) -> usize {
    let table = network.on(host, || table("snmp"));
    let (_, counters) = table.rsplit_once("\nTcp:").unwrap();
    // This column is `PassiveOpens`.
    number(counters, 5) as usize
}

fn call(address: SocketAddr) -> Socket {
    let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
    let _in_progress = socket.connect(&address.into());
    socket
}

fn greeting(manner: Manner, handle: &[u8], random: &mut Random) -> Vec<u8> {
    let (genuine, noise) = match manner {
        Manner::Idle | Manner::Knocking => (0, 0),
        Manner::Garbage => (
            random.pick(&[0, 4, 6, 8, handle.len()]),
            random.pick(&[1, 100, 3000]),
        ),
        Manner::Dripping => (8, 0),
    };
    let noise = (0..noise).map(|_| random.word() as u8);
    handle[..genuine].iter().copied().chain(noise).collect()
}
