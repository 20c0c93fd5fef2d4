//! Queue pairs that are far slower than their adapter, with GPU memory at both ends.

use std::time::{Duration, Instant};

use nccl_plugin_host::Buffer;
use testkit::mock::{Gpu, Host};
use testkit::rig::{RECEIVER, Rig, SENDER, infiniband, roce, with_each};
use testkit::{Case, KIB, Log, MIB, cases, eventually, logged, seconds, warned};

use crate::flow::{Flow, Kind, SIZES};
use crate::gpu_failover::reads;
use crate::route::{self, HOME};

const KIB_PER_SECOND: u32 = 4 << 10;
const SPREAD: &str = " in 8 flows)";

pub fn cases() -> Vec<Case> {
    cases![
        a_roce_link_spreads_and_carries_every_size,
        a_spread_link_fails_over_to_one_flow,
        a_link_that_lacks_queue_pairs_to_spread_keeps_its_route,
        a_link_that_cannot_go_back_to_one_flow_stays_spread,
        an_infiniband_link_does_not_spread_but_takes_a_standby,
        a_trial_waits_for_a_slow_registration,
    ]
}

/// Runs `body` on a link whose queue pairs on NCCL's choice are slow.
fn with_slow_flows(mut host: Host, body: impl FnOnce(&Rig, &mut Flow)) {
    host.makes_trials = true;
    let (rig, link) = Rig::migrating(&with_each(host, |it| it.dmabuf = true), &[]);
    let gpu = Gpu::cuda();
    let mut flow = Flow::new(&link, Kind::DmaBuf(&gpu), Kind::DmaBuf(&gpu));
    route::await_standby(&rig);
    rig.fabric.limit_flows(SENDER, KIB_PER_SECOND);
    body(&rig, &mut flow);
}

fn send_until(flow: &mut Flow, what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || {
        if flow.unsent() < 8 {
            flow.queue(&[128 * KIB; 8]);
        }
        flow.step().unwrap();
        holds()
    });
}

fn spread(flow: &mut Flow) {
    send_until(flow, "spreading to pay", || logged(&[SPREAD, "has paid"]));
}

fn a_roce_link_spreads_and_carries_every_size() {
    with_slow_flows(roce(), |rig, flow| {
        spread(flow);
        rig.fabric.limit_flows(SENDER, 0);
        let before = rig.posts(SENDER).len();
        flow.carry(&SIZES);
        let read = reads(rig, RECEIVER).len();
        flow.flush(MIB).unwrap();
        assert_eq!(reads(rig, RECEIVER).len(), read + 1, "one for each port");
        flow.polled = true;
        flow.carry(&SIZES);
        let posts = rig.posts(SENDER).into_iter().skip(before);
        let used = std::collections::HashSet::<_>::from_iter(posts.map(|it| it.number("id")));
        assert!(used.len() >= 8, "only {used:?} carried data");
    });
}

fn a_spread_link_fails_over_to_one_flow() {
    with_slow_flows(roce(), |rig, flow| {
        spread(flow);
        rig.fabric.take_down(SENDER);
        flow.carry_over(&route::without(SENDER));
        let failover = route::await_failovers(1).pop().unwrap();
        assert!(
            !failover
                .split_once("; now over ")
                .unwrap()
                .1
                .contains(SPREAD),
            "{failover}"
        );
    });
}

fn a_link_that_lacks_queue_pairs_to_spread_keeps_its_route() {
    with_slow_flows(roce(), |rig, flow| {
        // The receiver refuses the proposal, and the sender then destroys its eight queue pairs.
        rig.fabric.fail_calls(RECEIVER, "create_qp", libc::ENOMEM);
        let destroyed = || rig.fabric.calls("destroy_qp").len();
        let before = destroyed();
        send_until(flow, "the proposal to be given up", || {
            destroyed() >= before + 8
        });
        rig.fabric.limit_flows(SENDER, 0);
        flow.carry(&SIZES);
        assert_eq!(route::taken(), [HOME]);
    });
}

fn a_link_that_cannot_go_back_to_one_flow_stays_spread() {
    with_slow_flows(roce(), |rig, flow| {
        send_until(flow, "more flows", || logged(&["; now over ", SPREAD]));
        rig.fabric.limit_flows(SENDER, KIB_PER_SECOND / 16);
        rig.fabric.fail_calls(SENDER, "create_qp", libc::ENOMEM);
        send_until(flow, "the verdict", || logged(&[SPREAD, "has not paid"]));
        rig.fabric.limit_flows(SENDER, 0);
        let start = Instant::now();
        send_until(flow, "a second", || start.elapsed() > seconds(1));
        let failed_calls = rig.fabric.calls("firmware_fault").len();
        assert!((1..=4).contains(&failed_calls), "{failed_calls}");
        assert_eq!(route::taken(), [HOME; 2]);
    });
}

fn a_trial_waits_for_a_slow_registration() {
    with_slow_flows(infiniband(), |rig, flow| {
        let buffers = [(); 40].map(|()| Buffer::new(64 * KIB));
        let sender = flow.link.sender();
        let regions = buffers.each_ref().map(|it| sender.register(it).unwrap());
        rig.fabric
            .delay_calls(RECEIVER, "reg_mr", Duration::from_millis(100));
        send_until(flow, "a failover", || warned(&["failover", "it was slow"]));
        assert!(route::taken()[1..].iter().all(|it| it != HOME));
        rig.fabric.repair_calls(RECEIVER, "reg_mr");
        regions
            .into_iter()
            .for_each(|it| sender.dereg_mr(it).unwrap());
    });
}

fn an_infiniband_link_does_not_spread_but_takes_a_standby() {
    with_slow_flows(infiniband(), |_, flow| {
        send_until(flow, "a failover", || warned(&["failover", "it was slow"]));
        // That route shares its NIC with the slow one at neither end.
        assert_eq!(route::current(), format!("{RECEIVER}>{SENDER}"));
        flow.carry(&SIZES);
        assert_eq!(Log::of_this_process().containing(SPREAD), [""; 0]);
    });
}
