//! `regMr` and `deregMr` while a link changes its paths.

use std::sync::mpsc::{self, TrySendError};
use std::thread;
use std::time::Duration;

use testkit::mock::Memory;
use testkit::rig::{RECEIVER, Rig, SENDER};
use testkit::{Case, MIB, case, cases, eventually};

use crate::failover::RETRY_EXCEEDED;
use crate::flow::{Flow, Kind};
use crate::gpu_memory::{gpu_descriptors, migrating_rig, register};
use crate::route::{self, HOME, TCP};

const SIZE: usize = 16 * MIB;

/// How far a failover has come.
#[derive(Clone, Copy)]
enum Moment {
    Beginning,
    Replay,
}

type Check = fn(&Rig, &mut Flow);

pub fn cases() -> Vec<Case> {
    let mut all = cases![another_thread_registers_throughout];
    for (when, moment) in [("beginning", Moment::Beginning), ("replay", Moment::Replay)] {
        for (way, lost) in [("a_standby", &[SENDER][..]), ("tcp", &[RECEIVER, SENDER])] {
            for (what, on_gpu) in [("host", false), ("gpu", true)] {
                let name =
                    |end| format!("a_{what}_{end}_is_let_go_at_the_{when}_of_a_failover_to_{way}");
                let run = |check: Check| move || in_mid_failover(on_gpu, lost, moment, check);
                all.push(case(name("target"), run(assert_nothing_writes)));
                all.push(case(name("source"), run(assert_nothing_stale_arrives)));
            }
        }
    }
    all
}

/// Memory that was registered at any moment must be good on whichever path comes next.
fn another_thread_registers_throughout() {
    let (rig, gpu, link) = migrating_rig(&[]);
    let kinds = [
        Kind::Host,
        Kind::DmaBuf(&gpu),
        Kind::Gpu(&gpu, Memory::Mapped),
    ];
    thread::scope(|scope| {
        let ((offer, flows), link) = (mpsc::sync_channel(1), &link);
        scope.spawn(move || {
            for round in 0..1_000_000 {
                let flow = Flow::new(link, kinds[round % 3], kinds[round / 3 % 3]);
                if let Err(TrySendError::Disconnected(_)) = offer.try_send(flow) {
                    break;
                }
                thread::sleep(Duration::from_micros(200));
            }
        });
        let carry_over = |wanted: &str| {
            let carry = || flows.recv().unwrap().carry(&[9, 300_000]);
            eventually(wanted, || {
                carry();
                route::current() == wanted
            });
            (0..5).for_each(|_| carry());
        };
        rig.fabric.take_down(SENDER);
        carry_over(&route::without(SENDER));
        rig.fabric.remove(RECEIVER);
        carry_over(TCP);
        rig.fabric.bring_up(SENDER);
        carry_over(&route::without(RECEIVER));
        rig.fabric.restore(RECEIVER);
        carry_over(HOME);
        for count in route::failovers().len() + 1..12 {
            rig.fabric.fail("acknowledgement", 1, 1, RETRY_EXCEEDED);
            carry_over(HOME);
            route::await_failovers(count);
        }
    });
    let mut left = rig.fabric.live("reg_mr", "dereg_mr");
    left.retain(|mr| mr.number("length") >= MIB as u64);
    assert!(left.is_empty(), "{left:#?}");
    assert_eq!(gpu_descriptors(), 0);
}

fn in_mid_failover(on_gpu: bool, lost: &[&str], moment: Moment, check: Check) {
    let (rig, gpu, link) = migrating_rig(&[]);
    let other = rig.link();
    let kind = Kind::of(&gpu, on_gpu.then_some(Memory::Mapped));
    let mut flow = Flow::new(&link, kind, kind);
    // It shares the registration, whose key therefore stays good.
    let kept = on_gpu.then(|| register(other.receiver(), flow.target.address(), SIZE).unwrap());
    flow.stall_in_mid_message(&rig, SIZE);
    // The replay is held up too: over TCP by slow copies, and on the standby by another cut.
    gpu.delay_copies(Duration::from_millis(20));
    rig.fabric.cut_after(RECEIVER, 3_000_000);
    lost.iter().for_each(|device| rig.fabric.take_down(device));
    if let Moment::Replay = moment {
        // The other link migrates too.
        route::await_failovers(2);
        if route::current() != TCP {
            flow.step_until("the next cut", |_| rig.fabric.calls("cut").len() == 2);
        }
    }
    check(&rig, &mut flow);
    other.exercise();
    if let Some(kept) = kept {
        other.receiver().dereg_mr(kept).unwrap();
    }
}

/// The other end fails, unless the message was quick enough to finish.
fn settle(rig: &Rig, flow: &mut Flow, is_done: impl Fn(&Flow) -> bool) {
    rig.fabric.mend(RECEIVER);
    eventually("the other end", || flow.step().is_err() || is_done(flow));
}

fn assert_nothing_writes(rig: &Rig, flow: &mut Flow) {
    flow.target.deregister();
    flow.target.write(0, &vec![0; SIZE]);
    settle(rig, flow, |flow| flow.unsent() == 0);
    thread::sleep(Duration::from_millis(200));
    assert!(flow.target.read(0, SIZE) == vec![0; SIZE], "a write landed");
}

/// The flow checks the bytes if the receive succeeds.
fn assert_nothing_stale_arrives(rig: &Rig, flow: &mut Flow) {
    flow.source.deregister();
    flow.source.write(0, &vec![0xDD; SIZE]);
    settle(rig, flow, |flow| flow.unreceived() == 0);
}
