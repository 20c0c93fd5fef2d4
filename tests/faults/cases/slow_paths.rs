//! The only path is one on which TCP needs seconds for what usually takes a round trip.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use testkit::rank::{Mix, WINDOW};
use testkit::{KIB, seconds, within};

use crate::case::Case;
use crate::job::{Job, LIGHT};
use crate::network::{Fault, Network, Plan};
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    let cases = [
        Case::new(the_mtu_has_to_be_discovered),
        Case::new(a_queue_delays_every_packet_by_two_seconds),
    ];
    let fit = |case: Case| {
        case.cabled(Plan::rails(1).without_ipv6())
            .on(&[Target::Tcp, Target::NcclSocket])
    };
    cases.map(fit).into()
}

fn the_mtu_has_to_be_discovered(network: &Network) {
    for (host, nic) in [("a", "a0"), ("b", "b0")] {
        network.turn_segmentation_offload_off(nic);
        network.set_sysctl(host, "ipv4/tcp_mtu_probing", "1");
    }
    network.inject(Fault::Narrow("b0"));
    let (_job, stream) = Job::linked(network, LIGHT);
    stream.carry_up_to(8 * WINDOW);
    stream.finish();
}

fn a_queue_delays_every_packet_by_two_seconds(network: &Network) {
    /// Set-up takes about ten round trips.
    const LIMIT: Duration = seconds(90);
    const KBIT_PER_SECOND: u64 = 2000;
    network.fix_neighbours();
    network.limit("b0", KBIT_PER_SECOND);
    let job = Job::start(network);
    let filler = network.on("a", || UdpSocket::bind("0.0.0.0:0")).unwrap();
    let (to, is_done) = (network.plan.address("b0") + ":9", AtomicBool::new(false));
    // The queue is filled, and then kept at its depth.
    let fill = || {
        const FRAME_BYTES: u64 = 1000;
        const HEADER_BYTES: usize = 42;
        let (start, mut sent) = (Instant::now(), 0);
        while !is_done.load(Ordering::Relaxed) && start.elapsed() < LIMIT {
            let due = (start.elapsed() + seconds(2)).as_millis() as u64 * KBIT_PER_SECOND / 8;
            while sent < due {
                let _ = filler.send_to(&[0; FRAME_BYTES as usize - HEADER_BYTES], &to);
                sent += FRAME_BYTES;
            }
            thread::sleep(Duration::from_millis(10));
        }
    };
    socket2::SockRef::from(&filler)
        .set_send_buffer_size(8 << 20)
        .unwrap();
    thread::scope(|scope| {
        scope.spawn(fill);
        thread::sleep(Duration::from_millis(200));
        let (start, stream) = (Instant::now(), job.dial(&["a0"], &["b0"], Mix::Only(KIB)));
        stream.allow(WINDOW);
        let arrived = within(LIMIT, || {
            (stream.arrived() == WINDOW).then(|| start.elapsed())
        });
        is_done.store(true, Ordering::Relaxed);
        let time = arrived.expect("the messages did not arrive");
        assert!(time > seconds(3), "the queue was empty: they took {time:?}");
    });
}
