//! listen, connect and accept.

use std::time::{Duration, Instant};

use nccl_plugin_host::{Listener, Options, POISON, SendComm, abi};
use testkit::{A_WHILE, KIB, eventually, try_until, until, within};

use super::misuse::expect_code;
use crate::case::Case;
use crate::endpoint::{Loopback, Receiver, Sender};
use crate::process::Stopped;
use crate::rank::{End, Rank};

const NO_DEADLINE: &str = "NCCL's transports wait for ever";

pub fn cases() -> Vec<Case> {
    vec![
        Case::alone(the_bootstrap_connects_a_device_to_itself).every_version(),
        Case::alone(listen_writes_the_whole_handle)
            .every_version()
            .not_on_nccl("NCCL's transports write only what they use")
            .not_on_gpu(),
        Case::pair(accept_does_not_wait_for_the_sender),
        Case::pair(connect_does_not_wait_for_the_receiver).stops_its_peer(),
        Case::pair(interleaved_attempts_find_their_partners).every_version(),
        Case::alone(a_handles_address_serves_another_connection),
        Case::alone(accept_has_a_deadline)
            .with("BRAID_PEER_TIMEOUT", "500ms")
            .not_on_nccl(NO_DEADLINE)
            .not_on_gpu(),
    ]
}

fn the_bootstrap_connects_a_device_to_itself(rank: &Rank) {
    let options = Options {
        bootstrap: true,
        ..Options::default()
    };
    let net = rank.load().init_with(options).unwrap();
    for device in 0..net.devices().unwrap() {
        let link = Loopback::of(net.connect_to_self(device, device).unwrap(), KIB);
        let Loopback { sender, receiver } = &link;
        let mut receive = receiver.post(&[receiver.region.all()]);
        let mut send = sender.post(sender.message(0..100, 1));
        eventually("both requests", || {
            let sent = send.is_done() || sender.comm.test_without_sizes(&mut send).unwrap();
            let received =
                receive.is_done() || receiver.comm.test_without_sizes(&mut receive).unwrap();
            sent && received
        });
        receiver.expect(0..100, 1);
        link.close();
    }
    net.finalize().unwrap();
}

fn listen_writes_the_whole_handle(rank: &Rank) {
    // A random byte may equal the poison, but not in every handle.
    let handles = [(); 8].map(|()| {
        let (listener, handle) = rank.net().listen(0).unwrap();
        listener.close().unwrap();
        handle
    });
    let unwritten = (0..abi::HANDLE_SIZE).filter(|&at| handles.iter().all(|h| h[at] == POISON));
    // One byte of a port, an address or a process's identity may well stay the same.
    assert!(unwritten.count() < 4, "{:?}", handles[0]);
}

fn accept_does_not_wait_for_the_sender(rank: &Rank) {
    let net = rank.net();
    if rank.receives {
        let (mut listener, handle) = net.listen(0).unwrap();
        assert!(within(A_WHILE, || listener.accept().unwrap()).is_none());
        rank.tell_handle(&handle);
        accept_and_receive(rank, listener);
    } else {
        let mut connecting = net.connect(0, &rank.hear_handle());
        send(rank, until("connect", || connecting.poll().unwrap()));
    }
}

fn connect_does_not_wait_for_the_receiver(rank: &Rank) {
    let net = rank.net();
    if rank.receives {
        let (listener, handle) = net.listen(0).unwrap();
        rank.tell_handle(&handle);
        rank.tell(std::process::id() as usize);
        rank.hear();
        accept_and_receive(rank, listener);
    } else {
        let mut connecting = net.connect(0, &rank.hear_handle());
        let stopped = Stopped::new(rank.hear());
        let early = within(A_WHILE, || connecting.poll().unwrap());
        drop(stopped);
        rank.tell(0);
        let comm = early.unwrap_or_else(|| until("connect", || connecting.poll().unwrap()));
        send(rank, comm);
    }
}

fn accept_and_receive(rank: &Rank, mut listener: Listener) {
    let receiver = Receiver::new(until("accept", || listener.accept().unwrap()), KIB);
    listener.close().unwrap();
    receiver.receive(KIB, 1);
    rank.finish(End::Receiver(receiver));
}

fn send(rank: &Rank, comm: SendComm) {
    let sender = Sender::new(comm, KIB);
    sender.send(KIB, 1);
    rank.finish(End::Sender(sender));
}

fn interleaved_attempts_find_their_partners(rank: &Rank) {
    let net = rank.net();
    let count = rank.scaled(16, 4);
    let mut listeners = Vec::new();
    for _ in 0..count {
        let (listener, handle) = net.listen(0).unwrap();
        rank.tell_handle(&handle);
        listeners.push(listener);
    }
    let mut attempts: Vec<_> = (0..count)
        .map(|_| net.connect(0, &rank.hear_handle()))
        .collect();
    let mut senders: Vec<_> = (0..count).map(|_| None).collect();
    let mut receivers: Vec<_> = (0..count).map(|_| None).collect();
    until("all connections", || {
        for (up, down) in (0..count).zip((0..count).rev()) {
            if senders[down].is_none() {
                senders[down] = attempts[down].poll().unwrap();
            }
            if receivers[up].is_none() {
                receivers[up] = listeners[up].accept().unwrap();
            }
        }
        (senders.iter().all(Option::is_some) && receivers.iter().all(Option::is_some)).then_some(())
    });
    for listener in listeners {
        listener.close().unwrap();
    }
    // Each rank sends to the other, so the two ends here are those of different connections.
    let ends = senders.into_iter().flatten();
    let ends = ends.zip(receivers.into_iter().flatten());
    let links: Vec<_> = ends.map(|ends| Loopback::of(ends, KIB)).collect();
    for (index, link) in links.iter().enumerate() {
        link.carry(KIB, index);
    }
    rank.meet();
    links.into_iter().for_each(Loopback::close);
}

fn a_handles_address_serves_another_connection(rank: &Rank) {
    let net = rank.net();
    let mut connecting = net.connect(0, &[0; abi::HANDLE_SIZE]);
    let links = [(); 3].map(|()| {
        let (listener, handle) = net.listen(0).unwrap();
        connecting.restart(&handle);
        Loopback::join(&mut connecting, listener, KIB)
    });
    for (index, link) in links.into_iter().enumerate() {
        link.finish(KIB, index);
    }
}

fn accept_has_a_deadline(rank: &Rank) {
    let net = rank.net();
    let start = Instant::now();
    let (mut listener, _) = net.listen(0).unwrap();
    let outcome = try_until("the deadline", || listener.accept());
    expect_code(outcome, abi::REMOTE_ERROR);
    assert!(start.elapsed() >= Duration::from_millis(500), "too early");
    listener.close().unwrap();
}
