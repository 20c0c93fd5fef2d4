//! Pauses and silence: when a link waits, when it leaves RDMA, and how many probes that costs.

use std::collections::HashSet;
use std::thread;
use std::time::{Duration, Instant};

use nccl_plugin_host::{Buffer, Options, Region, Request, SendComm};
use testkit::mock::{Call, Device, Host};
use testkit::rank::Order;
use testkit::rig::{RECEIVER, Rig, SENDER, finish, infiniband, roce};
use testkit::{Case, MIB, cases, eventually, note, poll_slowly, seconds, try_until};

use crate::flow::{Flow, SIZES};
use crate::peer::Peer;
use crate::route::{self, HOME, TCP};

const NICS: u8 = 8;

const FALLBACK_DELAY: Duration = seconds(5);
const PAUSE: Duration = seconds(2);
const MAX_PROBES: usize = 64;
const MAX_PROBES_OF_A_NIC: usize = 8;
/// A class whose priority on RoCE is 3.
const CLASS: i32 = 106;

pub fn cases() -> Vec<Case> {
    cases![
        a_total_loss_of_rdma_takes_a_crowd_to_tcp_after_five_seconds,
        a_pause_of_every_nic_keeps_a_crowd_on_rdma_with_few_probes,
        a_crowd_learns_of_a_silent_nic_from_a_few_probes,
        set_up_waits_out_a_pause,
        a_stall_costs_few_queries_of_the_psn,
        a_lost_queue_pair_is_replaced_before_its_link_has_shown_a_rate,
        a_port_that_flaps_is_still_better_than_tcp,
        a_link_leaves_a_nic_on_which_only_its_own_class_is_paused,
        a_pause_of_another_class_does_not_keep_a_link_from_its_nic,
    ]
}

/// This process, with `BRAID_TEST_LINKS` links to each of `BRAID_TEST_PEERS` others. All hosts have
/// eight RoCE ports with four GIDs each.
struct Crowd {
    /// Each link, and its registration of the source.
    links: Vec<(SendComm, Region)>,
    peers: Vec<Peer>,
    _source: Buffer,
    rig: Rig,
}

fn host(letter: char) -> Host {
    let first = 1 + NICS * (letter as u8 - b'a');
    Host::new((0..NICS).map(|index| Device::roce(&format!("{letter}{index}"), first + index)))
}

fn our_nics() -> impl Iterator<Item = String> {
    (0..NICS).map(|index| format!("a{index}"))
}

impl Crowd {
    /// `before_set_up` runs once the peers are there.
    fn connect(before_set_up: impl FnOnce(&Rig)) -> Self {
        poll_slowly();
        let size = |name, usual| std::env::var(name).map_or(usual, |it| it.parse().unwrap());
        let (count, links) = (size("BRAID_TEST_PEERS", 16), size("BRAID_TEST_LINKS", 1));
        let rig = Rig::start(&host('a'), &[]).with_migrations();
        let spawn = |_| Peer::spawn(&rig, &host('b'), &[]);
        let mut peers: Vec<_> = (0..count).map(spawn).collect();
        for peer in &peers {
            // Each peer stands for another host, so together they must not starve this process.
            // SAFETY: the call takes no pointer.
            unsafe { libc::setpriority(libc::PRIO_PROCESS, peer.rank.pid(), count / 8) };
            peer.rank.tell(Order::Init);
        }
        before_set_up(&rig);
        let senders = (0..links).flat_map(|_| Peer::connect_to_all(&mut peers, &rig));
        let source = Buffer::new(4096);
        let register = |sender: SendComm| {
            let region = sender.register(&source).unwrap();
            (sender, region)
        };
        Self {
            links: senders.map(register).collect(),
            peers,
            _source: source,
            rig,
        }
    }

    fn await_standbys(&self) {
        eventually("the standbys", || {
            route::proven().len() >= 2 * self.peers.len()
        });
    }

    fn send(&self) -> Vec<Request> {
        let send = |(sender, region): &(SendComm, Region)| {
            try_until("isend", || sender.isend(region.all())).unwrap()
        };
        self.links.iter().map(send).collect()
    }

    fn finish(self, mut sends: Vec<Request>) {
        for ((sender, _), send) in self.links.iter().zip(&mut sends) {
            finish(sender, send).unwrap();
        }
        for (sender, region) in self.links {
            sender.dereg_mr(region).unwrap();
            sender.close().unwrap();
        }
    }
}

/// The most queue pairs for probes that this process had at one time, of those made in `calls`.
fn most_probes(calls: &[Call], is_counted: impl Fn(&Call) -> bool) -> usize {
    let (mut live, mut most) = (HashSet::new(), 0);
    for call in calls.iter().filter(|call| call.pid == std::process::id()) {
        match &*call.verb {
            "create_qp" if call.number("send_depth") == 1 && is_counted(call) => {
                live.insert(call.number("id"));
            }
            "destroy_qp" => _ = live.remove(&call.number("id")),
            _ => {}
        }
        most = most.max(live.len());
    }
    most
}

fn links_on_tcp() -> usize {
    route::taken().iter().filter(|it| *it == TCP).count()
}

fn a_pause_of_every_nic_keeps_a_crowd_on_rdma_with_few_probes() {
    let crowd = Crowd::connect(|_| ());
    crowd.await_standbys();
    let fabric = &crowd.rig.fabric;
    let (earlier, commands) = (fabric.record().len(), fabric.firmware_commands());
    our_nics().for_each(|nic| fabric.pause(&nic, 0));
    let sends = crowd.send();
    thread::sleep(PAUSE);
    // After the pause, the queue pair of a probe that succeeds stays as a control path.
    let calls = fabric.record().split_off(earlier);
    our_nics().for_each(|nic| fabric.resume(&nic));
    let probes = most_probes(&calls, |_| true);
    let commands = fabric.firmware_commands() - commands;
    let peers = crowd.peers.len();
    crowd.finish(sends);
    note(format_args!(
        "{peers} peers: {probes} probes at a time, {commands} firmware commands on all hosts, {} \
         failovers, {} to TCP",
        route::failovers().len(),
        links_on_tcp()
    ));
    assert_eq!(links_on_tcp(), 0);
    assert!((1..=MAX_PROBES).contains(&probes), "{probes} probes");
}

fn a_total_loss_of_rdma_takes_a_crowd_to_tcp_after_five_seconds() {
    let crowd = Crowd::connect(|_| ());
    crowd.await_standbys();
    let (fabric, peers) = (&crowd.rig.fabric, crowd.peers.len());
    let (earlier, began) = (fabric.record().len(), Instant::now());
    our_nics().for_each(|nic| fabric.cut(&nic));
    let sends = crowd.send();
    eventually("the first link on TCP", || links_on_tcp() > 0);
    let first = began.elapsed();
    eventually("every link on TCP", || links_on_tcp() == sends.len());
    let last = began.elapsed();
    let probes = most_probes(&fabric.record()[earlier..], |_| true);
    note(format_args!(
        "{peers} peers: on TCP after {first:?} to {last:?}, {probes} probes at a time"
    ));
    assert!(first >= FALLBACK_DELAY, "{first:?}");
    assert!(probes <= MAX_PROBES, "{probes} probes");
    crowd.finish(sends);
}

fn a_crowd_learns_of_a_silent_nic_from_a_few_probes() {
    let crowd = Crowd::connect(|rig| rig.fabric.cut("a0"));
    let calls = crowd.rig.fabric.record();
    let probes = most_probes(&calls, |qp| qp.text("device") == "a0");
    assert!(probes <= MAX_PROBES_OF_A_NIC, "{probes} probes");
    assert_eq!(links_on_tcp(), 0);
    let sends = crowd.send();
    crowd.finish(sends);
}

fn with_one_nic(mut host: Host) -> Host {
    host.devices.truncate(1);
    host
}

fn set_up_waits_out_a_pause() {
    let rig = Rig::start(&with_one_nic(infiniband()), &[]);
    rig.fabric.pause(SENDER, 0);
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(PAUSE);
            rig.fabric.resume(SENDER);
        });
        rig.link().exercise();
    });
    assert_eq!(route::taken(), [route::without(RECEIVER)]);
}

fn a_stall_costs_few_queries_of_the_psn() {
    let (rig, link) = Rig::migrating(&with_one_nic(roce()), &[]);
    let mut flow = Flow::of_host_memory(&link);
    // A delay makes the mock record each call.
    let delay = Duration::from_millis(1);
    rig.fabric.delay_calls(SENDER, "query_qp", delay);
    flow.stall_in_mid_message(&rig, 5 * MIB);
    thread::sleep(PAUSE);
    let queries = rig.fabric.calls("firmware_fault").len();
    rig.fabric.mend(SENDER);
    flow.drain().unwrap();
    assert!((1..=10).contains(&queries), "{queries} queries");
    assert_eq!(links_on_tcp(), 0);
}

/// A switch hashes the link's packets to a dead cable, and those of the probes to a sound one.
fn a_lost_queue_pair_is_replaced_before_its_link_has_shown_a_rate() {
    // By time alone, the write would be given three minutes.
    const LEN: usize = 4 * MIB;
    let settings = [
        ("NCCL_IB_QPS_PER_CONNECTION", "16"),
        ("NCCL_IB_TIMEOUT", "0"),
    ];
    let (rig, link) = Rig::migrating(&roce(), &settings);
    let (source, target) = (Buffer::new(LEN), Buffer::new(LEN));
    let from = link.sender().register(&source).unwrap();
    let to = link.receiver().register(&target).unwrap();
    link.exercise();
    let mut receives = [(); 15].map(|()| {
        let receive = || link.receiver().irecv(&[to.all()]);
        try_until("irecv", receive).unwrap()
    });
    // The receiver finds that its grants have arrived, so only the sender can notice the loss.
    thread::sleep(Duration::from_millis(300));
    rig.fabric.lose_queue_pairs(SENDER);
    let mut sends = [(); 15].map(|()| {
        let send = || link.sender().isend(from.all());
        try_until("isend", send).unwrap()
    });
    for (send, receive) in sends.iter_mut().zip(&mut receives) {
        finish(link.sender(), send).unwrap();
        assert_eq!(finish(link.receiver(), receive).unwrap(), [LEN]);
    }
    link.deregister(from, to);
    assert!(route::await_failovers(1)[0].contains("reconnection with"));
    assert_eq!(route::taken(), [HOME; 2]);
}

/// The seventh flap would hold the route for 32 s, and the eighth for longer than a case waits.
fn a_port_that_flaps_is_still_better_than_tcp() {
    let (rig, link) = Rig::migrating(&with_one_nic(infiniband()), &[]);
    for _ in 0..8 {
        rig.fabric.take_down(SENDER);
        eventually("TCP", || route::current() == TCP);
        rig.fabric.bring_up(SENDER);
        eventually("RDMA", || route::current() != TCP);
    }
    link.exercise();
}

fn rig_in_class(host: &Host) -> Rig {
    let mut rig = Rig::prepare(host, &[]);
    let options = Options {
        traffic_class: CLASS,
        ..Options::default()
    };
    rig.init(options).unwrap();
    rig
}

fn a_link_leaves_a_nic_on_which_only_its_own_class_is_paused() {
    let rig = rig_in_class(&roce()).with_migrations();
    let link = rig.link();
    let mut flow = Flow::of_host_memory(&link);
    rig.fabric.pause(SENDER, 3);
    flow.carry(&SIZES);
    route::await_failovers(1);
    assert_eq!(route::taken(), [HOME, &route::without(SENDER)]);
    rig.fabric.resume(SENDER);
    flow.carry_over(HOME);
}

fn a_pause_of_another_class_does_not_keep_a_link_from_its_nic() {
    let rig = rig_in_class(&roce());
    rig.fabric.pause(SENDER, 0);
    rig.link().exercise();
    assert_eq!(route::taken(), [HOME]);
}
