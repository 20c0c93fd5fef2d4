//! Asynchronous events.

use nccl_plugin_host::Slice;
use nccl_plugin_host::abi::SYSTEM_ERROR;
use testkit::mock::Event;
use testkit::rig::{RECEIVER, Rig, SENDER, code, finish, infiniband};
use testkit::{Case, case, cases, eventually, logged, try_until, warned};

use crate::route;

pub fn cases() -> Vec<Case> {
    let mut all = cases![
        port_events_are_logged_and_harmless,
        a_device_fault_migrates_only_its_connections,
        fatal_events_can_be_ignored,
        a_fault_migrates_a_send_that_waits_for_its_grant,
        closing_survives_a_storm_of_events,
    ];
    for event in [Event::QpFatal, Event::CqError] {
        let name = format!("{event:?}_migrates_only_its_connection");
        all.push(case(name, move || assert_migrates_one_connection(event)));
    }
    for event in [Event::QpAccessError, Event::QpRequestError] {
        let name = format!("{event:?}_fails_only_its_connection");
        all.push(case(name, move || assert_fails_one_connection(event)));
    }
    all
}

fn raise(rig: &Rig, device: &str, event: Event, element: u64) {
    let acknowledged = || rig.fabric.calls("ack_async_event").len();
    let before = acknowledged();
    rig.fabric.raise(device, event, element);
    eventually("an acknowledgement", || acknowledged() > before);
}

/// Raises the event on the queue pair of the device's first link.
fn raise_on_link(rig: &Rig, device: &str, event: Event) {
    raise(rig, device, event, rig.queue_pairs(device)[0].number("id"));
}

fn port_events_are_logged_and_harmless() {
    let (rig, link) = Rig::linked(&infiniband(), &[]);
    raise(&rig, RECEIVER, Event::PortError, 1);
    eventually("a warning", || warned(&[RECEIVER, "port"]));
    for event in [
        Event::PortActive,
        Event::GidChange,
        Event::LidChange,
        Event::ClientReregister,
    ] {
        raise(&rig, RECEIVER, event, 1);
    }
    raise_on_link(&rig, RECEIVER, Event::Established);
    link.exercise();
    rig.link().exercise();
    assert!(!logged(&[" over tcp"]));
}

fn assert_fails_one_connection(event: Event) {
    let rig = Rig::start(&infiniband(), &[]);
    let (hit, spared) = (rig.link(), rig.link());
    let receiver = hit.receiver();
    let mut receive = try_until("irecv", || receiver.irecv(&[Slice::empty()])).unwrap();
    raise_on_link(&rig, RECEIVER, event);
    assert_eq!(code(finish(receiver, &mut receive)), SYSTEM_ERROR);
    assert!(warned(&[RECEIVER]));
    spared.exercise();
}

fn assert_migrates_one_connection(event: Event) {
    let rig = Rig::start(&infiniband(), &[]).with_migrations();
    let (hit, spared) = (rig.link(), rig.link());
    let (sender, receiver) = (hit.sender(), hit.receiver());
    let mut receive = try_until("irecv", || receiver.irecv(&[Slice::empty()])).unwrap();
    raise_on_link(&rig, RECEIVER, event);
    route::await_failovers(1);
    let mut send = try_until("isend", || sender.isend(Slice::empty())).unwrap();
    assert_eq!(finish(sender, &mut send).unwrap(), [0]);
    assert_eq!(finish(receiver, &mut receive).unwrap(), [0]);
    eventually("the reconnection's line", || {
        warned(&["reconnection", RECEIVER, "failed"])
    });
    spared.exercise();
    assert_eq!(rig.queue_pairs(RECEIVER).len(), 3);
}

fn a_device_fault_migrates_only_its_connections() {
    let rig = Rig::start(&infiniband(), &[]).with_migrations();
    let (hit, spared) = (rig.link(), rig.link_between(0, 0));
    rig.fabric.remove(RECEIVER);
    hit.exercise();
    spared.exercise();
    let failovers = route::await_failovers(1);
    assert!(failovers.len() == 1 && failovers[0].contains(RECEIVER));
    assert!(warned(&[RECEIVER, "failed or was removed"]));
}

fn a_fault_migrates_a_send_that_waits_for_its_grant() {
    let (rig, link) = Rig::migrating(&infiniband(), &[]);
    let is_refused = || link.sender().isend(Slice::empty()).unwrap().is_none();
    assert!(is_refused());
    raise_on_link(&rig, SENDER, Event::QpFatal);
    eventually("a failover", || {
        is_refused() && !route::failovers().is_empty()
    });
    link.exercise();
}

fn fatal_events_can_be_ignored() {
    let (rig, link) = Rig::linked(&infiniband(), &[("NCCL_IB_RETURN_ASYNC_EVENTS", "0")]);
    raise_on_link(&rig, RECEIVER, Event::QpFatal);
    raise(&rig, RECEIVER, Event::DeviceFatal, 0);
    link.exercise();
}

/// Destroying a queue pair waits for its events to be acknowledged.
fn closing_survives_a_storm_of_events() {
    let rig = Rig::start(&infiniband(), &[]).with_migrations();
    for _ in 0..20 {
        let _link = rig.link();
        let queue_pair = rig.queue_pairs(SENDER).pop().unwrap().number("id");
        for event in [Event::QpFatal, Event::CqError].repeat(5) {
            rig.fabric.raise(SENDER, event, queue_pair);
        }
    }
    rig.link().exercise();
}
