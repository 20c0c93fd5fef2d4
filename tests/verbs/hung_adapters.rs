//! One adapter's firmware hangs in a call, and links still fail over to the other adapters.

use std::thread;
use std::time::Duration;

use nccl_plugin_host::Buffer;
use testkit::mock::Device;
use testkit::rig::{NO_PATH_TIMEOUT, RECEIVER, Rig, SENDER, infiniband, roce};
use testkit::{Case, MIB, cases, eventually, try_until, warned};

use crate::failover::RETRY_EXCEEDED;
use crate::flow::{Flow, SIZES};
use crate::route::{self, HOME};

const SPARE: &str = "mlx5_2";
const KEPT: &str = "the sanitizer reports a queue pair that could not be destroyed as a leak";

pub fn cases() -> Vec<Case> {
    let mut cases = cases![needs || cfg!(sanitized).then_some(KEPT);
        a_fence_that_fails_at_the_sender_fails_the_link,
        a_fence_that_fails_at_the_receiver_fails_the_link,
        deregistration_fails_if_its_fence_does,
    ];
    cases.extend(cases![
        a_port_that_cannot_be_queried_is_left_on_its_event,
        failover_does_not_wait_for_a_removed_adapter_to_close,
        failover_does_not_wait_for_the_hosts_registration,
        set_up_does_not_wait_to_destroy_a_rail_that_was_rejected,
        failover_does_not_wait_to_deregister_from_a_failed_adapter,
        failover_does_not_wait_to_destroy_a_control_queue_pair,
        a_fence_that_never_ends_fails_the_link,
        a_hung_fence_at_the_sender_holds_up_only_its_own_link,
        a_hung_fence_at_the_receiver_holds_up_only_its_own_link,
        deregistration_waits_for_a_fence_that_is_under_way,
        failover_does_not_wait_for_a_query_of_the_psn,
        set_up_avoids_a_sender_that_cannot_create_a_probe,
        set_up_avoids_a_receiver_that_cannot_create_a_probe,
    ]);
    cases
}

/// Makes the calls of `verb` hang until the guard is dropped, so that a failing case can end.
struct Hang<'a>(&'a Rig, &'a str, &'a str);

impl<'a> Hang<'a> {
    fn start(rig: &'a Rig, device: &'a str, verb: &'a str) -> Self {
        rig.fabric.hang_calls(device, verb);
        Self(rig, device, verb)
    }

    fn await_call(&self) {
        eventually("a hung call", || {
            !self.0.fabric.calls("firmware_fault").is_empty()
        });
    }
}

impl Drop for Hang<'_> {
    fn drop(&mut self) {
        self.0.fabric.repair_calls(self.1, self.2);
    }
}

fn with_a_spare() -> Rig {
    let mut host = infiniband();
    host.devices.push(Device::infiniband(SPARE, 3));
    Rig::start(&host, &[]).with_migrations()
}

fn a_port_that_cannot_be_queried_is_left_on_its_event() {
    let rig = Rig::start(&roce(), &[NO_PATH_TIMEOUT]).with_migrations();
    let link = rig.link();
    let mut flow = Flow::of_host_memory(&link);
    flow.stall_in_mid_message(&rig, 5 * MIB);
    let hang = Hang::start(&rig, SENDER, "query_port");
    rig.fabric.take_down(SENDER);
    hang.await_call();
    flow.carry_over(&route::without(SENDER));
    eventually("the cause", || warned(&["failover", SENDER, "is down"]));
    drop(hang);
    rig.fabric.mend(SENDER);
    rig.fabric.bring_up(SENDER);
    flow.carry_over(HOME);
}

fn failover_does_not_wait_for_a_removed_adapter_to_close() {
    let rig = with_a_spare();
    let link = rig.link_between(0, 1);
    let mut flow = Flow::of_host_memory(&link);
    let hang = Hang::start(&rig, SPARE, "close_device");
    rig.fabric.remove(SPARE);
    hang.await_call();
    rig.fabric.take_down(SENDER);
    flow.carry_over(&route::without(SENDER));
}

fn failover_does_not_wait_for_the_hosts_registration() {
    let rig = Rig::start(&infiniband(), &[]).with_migrations();
    let link = rig.link();
    let mut flow = Flow::of_host_memory(&link);
    route::await_standby(&rig);
    let (source, target) = (Buffer::new(MIB), Buffer::new(MIB));
    let from = thread::scope(|scope| {
        let hang = Hang::start(&rig, SENDER, "reg_mr");
        let registering = scope.spawn(|| link.sender().register(&source).unwrap());
        hang.await_call();
        rig.fabric.take_down(SENDER);
        flow.carry_over(&route::without(SENDER));
        drop(hang);
        registering.join().unwrap()
    });
    // The registration began before the failover, and must be valid on the new adapter.
    let to = link.receiver().register(&target).unwrap();
    source.fill_pattern(0..MIB, 1);
    assert_eq!(link.carry(from.all(), to.all()).unwrap(), MIB);
    assert_eq!(target.pattern_mismatch(0..MIB, 1), None);
    link.sender().dereg_mr(from).unwrap();
    link.receiver().dereg_mr(to).unwrap();
}

fn set_up_does_not_wait_to_destroy_a_rail_that_was_rejected() {
    let rig = Rig::start(&infiniband(), &[]).with_migrations();
    let first = rig.link();
    route::await_standby(&rig);
    let hang = Hang::start(&rig, SENDER, "destroy_qp");
    rig.fabric.fail_calls(RECEIVER, "create_qp", libc::ENOMEM);
    let second = rig.link();
    second.exercise();
    first.exercise();
    let faults = rig.fabric.calls("firmware_fault");
    assert!(faults.iter().any(|it| it.text("call") == "destroy_qp"));
    drop(hang);
}

/// A link releases its registrations with a failed adapter in the migration after it has left it.
fn failover_does_not_wait_to_deregister_from_a_failed_adapter() {
    let rig = with_a_spare();
    let link = rig.link_between(0, 1);
    let mut flow = Flow::of_host_memory(&link);
    // The first migration must lead to the sender's adapter, whichever route answers soonest.
    rig.fabric.take_down(SPARE);
    rig.fabric.remove(RECEIVER);
    route::await_failovers(1);
    rig.fabric.bring_up(SPARE);
    eventually("the old queue pairs to be released", || {
        let mut live = rig.fabric.live("reg_mr", "dereg_mr");
        live.retain(|mr| mr.text("device") == RECEIVER);
        live.iter().all(|mr| mr.number("length") >= MIB as u64)
    });
    let hang = Hang::start(&rig, RECEIVER, "dereg_mr");
    rig.fabric.take_down(SENDER);
    flow.carry_over(&format!("{SPARE}>{SPARE}"));
    hang.await_call();
}

/// The standby's control path lies on the spare adapter, and no link does.
fn failover_does_not_wait_to_destroy_a_control_queue_pair() {
    let rig = with_a_spare();
    let link = rig.link_between(0, 1);
    let mut flow = Flow::of_host_memory(&link);
    route::await_standby(&rig);
    let hang = Hang::start(&rig, SPARE, "destroy_qp");
    rig.fabric.remove(SPARE);
    hang.await_call();
    rig.fabric.take_down(SENDER);
    flow.carry_over(&route::without(SENDER));
}

/// Breaks a queue pair under the flow, and runs the flow until the fence has called the firmware.
fn start_a_fence(rig: &Rig, flow: &mut Flow) {
    rig.fabric.fail("completion", 0, 1, RETRY_EXCEEDED);
    flow.queue(&SIZES);
    eventually("the fence", || {
        let _ = flow.step();
        !rig.fabric.calls("firmware_fault").is_empty()
    });
}

fn a_fence_that_fails_at_the_sender_fails_the_link() {
    assert_failing_fence_is_named(SENDER);
}

fn a_fence_that_fails_at_the_receiver_fails_the_link() {
    assert_failing_fence_is_named(RECEIVER);
}

fn assert_failing_fence_is_named(device: &str) {
    let mut rig = Rig::start(&infiniband(), &[]).with_migrations();
    // The fault may also meet the queue pair that was to replace the old one.
    rig.undestroyable = 2;
    let (link, spared) = (rig.link(), rig.link());
    let mut flow = Flow::of_host_memory(&link);
    route::await_standby(&rig);
    rig.fabric.fail_calls(device, "destroy_qp", libc::EIO);
    start_a_fence(&rig, &mut flow);
    assert!(flow.drain().is_err());
    rig.fabric.repair_calls(device, "destroy_qp");
    eventually("the cause", || warned(&["cannot fence", device]));
    assert_eq!(route::failovers(), [""; 0]);
    let refusals = [&mut flow.source, &mut flow.target].map(|it| it.try_deregister().is_err());
    assert_eq!(refusals, [device == SENDER, device == RECEIVER]);
    spared.exercise();
}

fn a_fence_that_never_ends_fails_the_link() {
    let rig = Rig::start(&infiniband(), &[]).with_migrations();
    let link = rig.link();
    let mut flow = Flow::of_host_memory(&link);
    route::await_standby(&rig);
    let hang = Hang::start(&rig, RECEIVER, "destroy_qp");
    start_a_fence(&rig, &mut flow);
    assert!(flow.drain().is_err());
    eventually("the cause", || {
        warned(&["cannot fence", RECEIVER, "did not answer"])
    });
    drop(hang);
}

fn a_hung_fence_at_the_sender_holds_up_only_its_own_link() {
    assert_others_fail_over(SENDER);
}

fn a_hung_fence_at_the_receiver_holds_up_only_its_own_link() {
    assert_others_fail_over(RECEIVER);
}

fn assert_others_fail_over(device: &str) {
    let rig = with_a_spare();
    let (link, other) = (rig.link_between(0, 1), rig.link_between(2, 2));
    let (mut flow, mut others) = (Flow::of_host_memory(&link), Flow::of_host_memory(&other));
    route::await_standby(&rig);
    let hang = Hang::start(&rig, device, "destroy_qp");
    start_a_fence(&rig, &mut flow);
    rig.fabric.fail("completion", 0, 1, RETRY_EXCEEDED);
    others.carry(&SIZES);
    assert!(route::await_failovers(1)[0].contains(SPARE));
    // No replay may begin while the old queue pair could still write.
    flow.step_a_while();
    assert!(flow.unreceived() > 0);
    drop(hang);
    flow.drain().unwrap();
    route::await_failovers(2);
}

fn deregistration_waits_for_a_fence_that_is_under_way() {
    let rig = Rig::start(&infiniband(), &[]).with_migrations();
    let link = rig.link();
    let mut flow = Flow::of_host_memory(&link);
    route::await_standby(&rig);
    let target = Buffer::new(MIB);
    let region = link.receiver().register(&target).unwrap();
    let hang = Hang::start(&rig, RECEIVER, "destroy_qp");
    start_a_fence(&rig, &mut flow);
    let _open = try_until("irecv", || link.receiver().irecv(&[region.all()])).unwrap();
    thread::scope(|scope| {
        let deregistering = scope.spawn(|| link.receiver().dereg_mr(region).unwrap());
        thread::sleep(Duration::from_millis(300));
        let has_returned = deregistering.is_finished();
        drop(hang);
        assert!(!has_returned, "deregMr returned before the fence was over");
    });
}

fn deregistration_fails_if_its_fence_does() {
    let mut rig = Rig::start(&infiniband(), &[]);
    rig.undestroyable = 1;
    let link = rig.link();
    let target = Buffer::new(MIB);
    let region = link.receiver().register(&target).unwrap();
    let _open = try_until("irecv", || link.receiver().irecv(&[region.all()])).unwrap();
    rig.fabric.fail_calls(RECEIVER, "destroy_qp", libc::EIO);
    assert!(link.receiver().dereg_mr(region).is_err());
    rig.fabric.repair_calls(RECEIVER, "destroy_qp");
    eventually("the cause", || warned(&["cannot fence", RECEIVER]));
}

fn failover_does_not_wait_for_a_query_of_the_psn() {
    let rig = Rig::start(&roce(), &[]).with_migrations();
    let link = rig.link();
    let mut flow = Flow::of_host_memory(&link);
    let hang = Hang::start(&rig, RECEIVER, "query_qp");
    flow.stall_in_mid_message(&rig, 5 * MIB);
    flow.carry_over(&route::without(SENDER));
    hang.await_call();
}

fn set_up_avoids_a_sender_that_cannot_create_a_probe() {
    assert_set_up_avoids(SENDER);
}

fn set_up_avoids_a_receiver_that_cannot_create_a_probe() {
    assert_set_up_avoids(RECEIVER);
}

fn assert_set_up_avoids(device: &str) {
    let rig = Rig::start(&infiniband(), &[]).with_migrations();
    let hang = Hang::start(&rig, device, "create_qp");
    let link = rig.link();
    let mut flow = Flow::of_host_memory(&link);
    flow.carry_over(&route::without(device));
    drop(hang);
    flow.carry_over(HOME);
}
