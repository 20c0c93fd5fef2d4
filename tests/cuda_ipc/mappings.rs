//! When the receiver maps the sender's memory, and when it lets go.

use std::time::{Duration, Instant};

use testkit::memory::Kind::{self, Host, Owned, Vmm};
use testkit::rank::Order;
use testkit::{Case, MIB, case, cases, eventually};

use crate::link::{Link, Message, ROOM, over};
use crate::machine::{Layout, Machine};

pub fn cases() -> Vec<Case> {
    type Check = fn(Kind);
    let checks: [(&str, Check); 10] = testkit::named![
        is_mapped_once_until_the_last_deregistration,
        is_unmapped_when_the_sender_dies,
        is_unmapped_when_the_sender_closes,
        is_unmapped_when_the_receiver_closes,
        is_mapped_at_the_receivers_first_gpu_registration,
        is_mapped_anew_at_a_reused_address,
        of_two_senders_is_kept_apart,
        leaves_nothing_after_many_registrations,
        registered_twice_outlasts_either_registration,
        that_is_never_mapped_holds_few_descriptors
    ];
    let mut all = cases![
        deregistration_waits_until_a_legacy_handle_is_closed,
        deregistration_waits_for_a_copy_from_a_legacy_handle,
        a_stopped_receiver_holds_deregistration_up_once,
        a_dead_receiver_does_not_hold_deregistration_up,
    ];
    for (memory, kind) in [("vmm", Vmm), ("owned", Owned)] {
        for (name, check) in checks {
            all.push(case(format!("{memory}_memory_{name}"), move || check(kind)));
        }
    }
    all
}

#[track_caller]
fn await_imports(machine: &Machine, count: i32) {
    eventually(&format!("{count} mappings"), || {
        let census = machine.receiver().census();
        census.imports == count && census.reservations <= count && census.handles == 0
    });
}

/// In odd rounds the offer may still be on its way, or being mapped.
fn deregistration_waits_until_a_legacy_handle_is_closed() {
    let (machine, link) = Machine::linked();
    let _target = link.receiver.buffer(Vmm, 0, ROOM);
    for round in 0..40 {
        let source = link.sender.buffer(Owned, 0, MIB);
        if round % 2 == 0 {
            await_imports(&machine, 1);
        }
        source.deregister();
        assert_eq!(machine.receiver().census().imports, 0);
    }
    machine.assert_no_warnings();
}

fn deregistration_waits_for_a_copy_from_a_legacy_handle() {
    let (machine, link) = Machine::linked();
    let [source, target] = link.buffers([Owned, Vmm]);
    Message::of(8).carry(&source, &target);
    machine.receiver().tell(Order::HoldCopies);
    let _requests = (target.post(0..MIB, false), source.post(0..MIB, false));
    eventually("a copy", || machine.receiver().ask(Order::IsCopying));
    machine.receiver().tell(Order::ReleaseCopies(200));
    source.deregister();
    assert_eq!(machine.calls("cuda_unmap").len(), 1);
}

fn a_stopped_receiver_holds_deregistration_up_once() {
    let (machine, link) = Machine::linked();
    let _target = link.receiver.buffer(Vmm, 0, ROOM);
    let [vmm, first, second] = [Vmm, Owned, Owned].map(|kind| link.sender.buffer(kind, 0, MIB));
    await_imports(&machine, 3);
    machine.receiver().stop();
    let warnings = [vmm, first, second].map(|source| {
        source.deregister();
        machine
            .sender_logged("still has a cudaMalloc buffer open")
            .len()
    });
    machine.receiver().signal(libc::SIGCONT);
    assert_eq!(warnings, [0, 1, 1]);
    await_imports(&machine, 0);
}

fn a_dead_receiver_does_not_hold_deregistration_up() {
    let (machine, link) = Machine::linked();
    let [source, _target] = link.buffers([Owned, Vmm]);
    await_imports(&machine, 1);
    machine.receiver().kill();
    let began = Instant::now();
    source.deregister();
    assert!(began.elapsed() < Duration::from_secs(2));
    assert!(machine.sender_logged("still has").is_empty());
}

fn is_mapped_once_until_the_last_deregistration(kind: Kind) {
    let machine = Machine::new(Layout::Apart, &[]);
    let whole = machine.sender().allocate(kind, 0, ROOM);
    let ends = [whole, whole, whole.part(MIB..3 * MIB)].map(|span| {
        let link = machine.link();
        let target = link.receiver.buffer(Vmm, 0, ROOM);
        let source = link.sender.register(span);
        Message::of(MIB).carry(&source, &target);
        (link, source, target)
    });
    for (_, source, target) in &ends {
        Message::of(MIB).carry(source, target);
        assert_eq!(machine.receiver().census().imports, 1);
        source.deregister();
    }
    await_imports(&machine, 0);
    assert_eq!(machine.calls("cuda_map").len(), 1);
    for (link, ..) in ends {
        assert_eq!(link.close(), over("cuda-ipc", 2 * MIB));
    }
}

/// The link is idle when it ends, so no request is there to notice.
fn assert_unmapped_by(kind: Kind, end: impl FnOnce(&Machine, &Link)) {
    let (machine, link) = Machine::linked();
    let [source, target] = link.buffers([kind, Vmm]);
    await_imports(&machine, 1);
    Message::of(MIB).carry(&source, &target);
    end(&machine, &link);
    await_imports(&machine, 0);
}

fn is_unmapped_when_the_sender_closes(kind: Kind) {
    assert_unmapped_by(kind, |_, link| link.sender.close());
}

fn is_unmapped_when_the_receiver_closes(kind: Kind) {
    assert_unmapped_by(kind, |_, link| link.receiver.close());
}

fn is_unmapped_when_the_sender_dies(kind: Kind) {
    assert_unmapped_by(kind, |machine, _| machine.sender().kill());
}

fn is_mapped_at_the_receivers_first_gpu_registration(kind: Kind) {
    let (machine, link) = Machine::linked();
    let [source, on_host] = link.buffers([kind, Host]);
    let withdrawn = link.sender.buffer(kind, 0, MIB);
    withdrawn.deregister();
    machine.sender().tell(Order::Free(withdrawn.span));
    Message::of(MIB).carry(&source, &on_host);
    assert_eq!(machine.receiver().census(), Default::default());

    let target = link.receiver.buffer(Vmm, 0, ROOM);
    Message::of(2 * MIB).carry(&source, &target);
    await_imports(&machine, 1);
    assert_eq!(link.close()["cuda-ipc"], 2 * MIB);
    machine.assert_no_warnings();
}

fn is_mapped_anew_at_a_reused_address(kind: Kind) {
    for layout in [Layout::Apart, Layout::Together] {
        let (machine, link) = Machine::linked_with(layout, &[]);
        let [mut source, target] = link.buffers([kind, Vmm]);
        for _ in 0..5 {
            Message::of(4096).carry(&source, &target);
            source.deregister();
            machine.sender().tell(Order::Reallocate(source.span));
            source = link.sender.register(source.span);
        }
        assert_eq!(link.close(), over("cuda-ipc", 5 * 4096));
        machine.assert_no_warnings();
    }
}

/// Each is its process's first allocation, so the driver gives both the same id.
fn of_two_senders_is_kept_apart(kind: Kind) {
    let machine = Machine::new(Layout::Apart, &[]);
    let third = machine.add_rank();
    let links = [machine.link(), Link::new(&third, machine.receiver())];
    let buffers = links.each_ref().map(|link| link.buffers([kind, Vmm]));
    for [source, target] in buffers.iter().chain(&buffers) {
        Message::of(MIB).carry(source, target);
    }
    await_imports(&machine, 2);
    third.kill();
    await_imports(&machine, 1);
    Message::of(MIB).carry(&buffers[0][0], &buffers[0][1]);
}

/// Each buffer is freed while its offer may still be on the way.
fn leaves_nothing_after_many_registrations(kind: Kind) {
    let (machine, link) = Machine::linked();
    let [source, target] = link.buffers([kind, Vmm]);
    for _ in 0..100 {
        let passing = link.sender.buffer(kind, 0, 4096);
        passing.deregister();
        machine.sender().tell(Order::Free(passing.span));
    }
    Message::of(MIB).carry(&source, &target);
    await_imports(&machine, 1);
    assert_eq!(machine.sender().census().handles, 0);
    assert_eq!(link.close(), over("cuda-ipc", MIB));
    machine.assert_no_warnings();
}

fn registered_twice_outlasts_either_registration(kind: Kind) {
    let (machine, link) = Machine::linked();
    let target = link.receiver.buffer(Vmm, 0, ROOM);
    let span = machine.sender().allocate(kind, 0, ROOM);
    for first in [0, 1] {
        let sources = [span; 2].map(|span| link.sender.register(span));
        for source in [&sources[first], &sources[1 - first]] {
            Message::of(MIB).carry(source, &target);
            source.deregister();
        }
        await_imports(&machine, 0);
    }
    assert_eq!(link.close(), over("cuda-ipc", 4 * MIB));
    machine.assert_no_warnings();
}

fn that_is_never_mapped_holds_few_descriptors(kind: Kind) {
    let (machine, link) = Machine::linked();
    let target = link.receiver.buffer(Host, 0, MIB);
    let sources: Vec<_> = (0..200)
        .map(|_| link.sender.buffer(kind, 0, 4096))
        .collect();
    eventually("a refusal", || !machine.sender_warnings().is_empty());
    for source in &sources {
        Message::of(100).carry(source, &target);
    }
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", machine.receiver().pid()));
    assert!(descriptors.unwrap().count() < 150);
    assert_eq!(machine.receiver().census(), Default::default());
}
