//! Hosts with hundreds of routes between them, and more links than may migrate at once.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use nccl_plugin_host::Buffer;
use testkit::mock::{Call, Device, Host};
use testkit::rig::{RECEIVER, Rig, SENDER, VERBS_ALONE, infiniband, traced};
use testkit::{Case, cases, eventually, process, warned};

use crate::peer::Peer;
use crate::route::{self, HOME};

/// There are 256 routes. A stopped peer stops its mock adapter too, so a few probes fail.
const FEW_PROBES: usize = 32;
const LINKS: usize = 100;
const CROWD: usize = 300;
const SEVERAL_LOOKS: Duration = Duration::from_millis(300);

pub fn cases() -> Vec<Case> {
    cases![
        a_slow_peer_gets_few_probes_at_set_up,
        a_slow_peer_gets_few_probes_after_a_failure,
        a_hundred_links_leave_a_port_and_return,
        a_hundred_links_outlast_an_outage,
        a_link_with_a_refused_send_leaves_ahead_of_the_idle,
    ]
}

/// Eight RoCE ports, `a0` to `a7` or `b0` to `b7`.
fn host(letter: char) -> Host {
    let first = 1 + 8 * (letter as u8 - b'a');
    traced((0..8).map(|index| Device::roce(&format!("{letter}{index}"), first + index)))
}

/// Runs `work` while the process `pid` runs for only a fiftieth of the time.
fn slowing<T>(pid: u32, work: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        let (_working, done) = mpsc::channel::<()>();
        scope.spawn(move || {
            while done.recv_timeout(Duration::from_millis(2)) == Err(RecvTimeoutError::Timeout) {
                process::signal(pid, libc::SIGSTOP);
                thread::sleep(Duration::from_millis(100));
                process::signal(pid, libc::SIGCONT);
            }
        });
        work()
    })
}

fn assert_few_probes(rig: &Rig) {
    let mut probes = rig.fabric.calls("create_qp");
    probes.retain(|qp| qp.pid == std::process::id() && qp.number("send_depth") == 1);
    let count = probes.len();
    assert!((2..=FEW_PROBES).contains(&count), "{count} probes");
}

fn a_slow_peer_gets_few_probes_at_set_up() {
    let rig = Rig::start(&host('a'), &[]);
    let mut peer = Peer::spawn(&rig, &host('b'), &[]);
    let sender = slowing(peer.rank.pid(), || peer.connect_to(&rig).unwrap());
    route::await_standby(&rig);
    peer.carry(&sender);
    assert_eq!(route::taken(), ["a0>b0"]);
    assert_few_probes(&rig);
    sender.close().unwrap();
}

fn a_slow_peer_gets_few_probes_after_a_failure() {
    let rig = Rig::start(&host('a'), &[]).with_migrations();
    let mut peer = Peer::spawn(&rig, &host('b'), &[]);
    let sender = peer.connect_to(&rig).unwrap();
    route::await_standby(&rig);
    slowing(peer.rank.pid(), || {
        rig.fabric.take_down("a0");
        route::await_failovers(1);
    });
    peer.carry_over(&sender, "a1>b0");
    assert_few_probes(&rig);
    sender.close().unwrap();
}

fn await_links_on(route: &str, count: usize) {
    let arrivals = || route::taken().iter().filter(|it| *it == route).count();
    eventually(route, || arrivals() == count);
}

fn a_hundred_links_leave_a_port_and_return() {
    let rig = Rig::start(&infiniband(), &[VERBS_ALONE]).with_migrations();
    let links: Vec<_> = (0..LINKS).map(|_| rig.link()).collect();
    rig.fabric.take_down(SENDER);
    await_links_on(&route::without(SENDER), LINKS);
    links.iter().for_each(|link| _ = link.transfer(&[4096]));
    rig.fabric.bring_up(SENDER);
    await_links_on(HOME, 2 * LINKS);
    links.iter().for_each(|link| _ = link.transfer(&[4096]));
}

fn a_hundred_links_outlast_an_outage() {
    let rig = Rig::start(&infiniband(), &[VERBS_ALONE]).with_migrations();
    let mut links: Vec<_> = (0..LINKS).map(|_| rig.link()).collect();
    rig.fabric.cut(RECEIVER);
    rig.fabric.take_down(SENDER);
    eventually("the outage", || warned(&["every path to"]));
    // The links that hold the permits to migrate are among these.
    links.drain(..LINKS / 2);
    rig.fabric.mend(RECEIVER);
    await_links_on(&route::without(SENDER), LINKS / 2);
    links.iter().for_each(|link| _ = link.transfer(&[4096]));
}

fn a_link_with_a_refused_send_leaves_ahead_of_the_idle() {
    let rig = Rig::start(&infiniband(), &[VERBS_ALONE]).with_migrations();
    let mut peer = Peer::spawn(&rig, &infiniband(), &[VERBS_ALONE]);
    let connect = |_| peer.connect_to(&rig).unwrap();
    let senders: Vec<_> = (0..CROWD).map(connect).collect();
    route::await_standby(&rig);
    let last = senders.last().unwrap();
    let region = last.register(&Buffer::new(1)).unwrap();
    // While the peer is stopped no migration ends, so one call is all that tells of the link's work.
    process::signal(peer.rank.pid(), libc::SIGSTOP);
    rig.fabric.take_down(SENDER);
    thread::sleep(SEVERAL_LOOKS);
    assert!(last.isend(region.all()).unwrap().is_none());
    thread::sleep(SEVERAL_LOOKS);
    process::signal(peer.rank.pid(), libc::SIGCONT);
    route::await_failovers(CROWD);

    peer.carry(last);
    let ours = |name| {
        let calls = rig.fabric.calls(name).into_iter();
        calls.filter(|call| call.pid == std::process::id())
    };
    let post = ours("post_send").rfind(|post| !post.flag("probe")).unwrap();
    let is_later = |qp: &Call| qp.number("id") > post.number("id") && qp.number("send_depth") > 1;
    let later = ours("create_qp").filter(is_later).count();
    assert!(later > CROWD / 2, "only {later} links migrated after it");
    last.dereg_mr(region).unwrap();
    senders.into_iter().for_each(|it| it.close().unwrap());
}
