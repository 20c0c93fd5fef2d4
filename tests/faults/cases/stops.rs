//! Ranks that are stopped for longer than the peer timeout, in set-up and in an outage.

use std::rc::Rc;
use std::thread::sleep;
use std::time::Duration;

use testkit::rank::{Rank, WINDOW};
use testkit::seconds;

use crate::case::Case;
use crate::job::{Job, LIGHT};
use crate::network::{Fault, Network};
use crate::stream::Stream;
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    let in_set_up = |name, both| Case::named(name, move |it| stop_during_set_up(it, both));
    let cases = [
        in_set_up("stops::the_receiver_is_stopped_during_set_up", false),
        in_set_up("stops::both_are_stopped_during_set_up", true),
        Case::new(both_are_stopped_during_an_outage),
    ];
    let fit = |case: Case| {
        case.with("BRAID_PEER_TIMEOUT", "3s")
            .on(&[Target::Tcp, Target::NcclSocket])
    };
    cases.map(fit).into()
}

/// The first link to a peer is set up in another way than the later ones.
fn stop_during_set_up(network: &Network, stops_sender: bool) {
    let job = Job::start(network);
    let stopped = &[&job.b, &job.a][..1 + usize::from(stops_sender)];
    for _first_and_second in 0..2 {
        let (receiver, handle) = job.b.listen(network.end(&["b0"], LIGHT));
        receiver.status();
        job.b.signal(libc::SIGSTOP);
        let sender = job.a.connect(network.end(&["a0"], LIGHT), handle);
        sleep(Duration::from_millis(100));
        signal(stopped, libc::SIGSTOP);
        sleep(seconds(5));
        signal(stopped, libc::SIGCONT);
        let stream = Stream {
            network,
            sender,
            receiver,
        };
        stream.connected();
        stream.carry_up_to(WINDOW);
    }
}

/// The ranks resume before the repair, so that they have time to give up.
fn both_are_stopped_during_an_outage(network: &Network) {
    let (job, stream) = Job::running_with(network, LIGHT);
    let faults = ["b0", "b1"].map(Fault::Silent);
    faults.iter().for_each(|&fault| network.inject(fault));
    sleep(seconds(1));
    signal(&[&job.a, &job.b], libc::SIGSTOP);
    sleep(seconds(4));
    signal(&[&job.a, &job.b], libc::SIGCONT);
    stream.stays_healthy_for(Duration::from_millis(100));
    faults.iter().for_each(|&fault| network.repair(fault));
    stream.expect_progress();
    stream.finish();
}

fn signal(ranks: &[&Rc<Rank>], signal: libc::c_int) {
    ranks.iter().for_each(|rank| rank.signal(signal));
}
