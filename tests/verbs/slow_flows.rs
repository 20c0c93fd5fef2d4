//! Queue pairs that are far slower than their adapter, with GPU memory at both ends.

use testkit::mock::{Gpu, Host};
use testkit::rig::{RECEIVER, Rig, SENDER, infiniband, roce, with_each};
use testkit::{Case, KIB, Log, MIB, cases, eventually, logged, warned};

use crate::flow::{Flow, Kind, SIZES};
use crate::route::{self, HOME};

const KIB_PER_SECOND: u32 = 4 << 10;
const SPREAD: &str = " in 8 flows)";

pub fn cases() -> Vec<Case> {
    cases![
        a_roce_link_spreads_and_carries_every_size,
        a_spread_link_fails_over_to_one_flow,
        a_link_that_lacks_queue_pairs_to_spread_keeps_its_route,
        an_infiniband_link_does_not_spread_but_takes_a_standby,
    ]
}

/// Runs `body` on a link whose queue pairs on NCCL's choice are slow.
fn with_slow_flows(host: Host, body: impl FnOnce(&Rig, &mut Flow)) {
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
        flow.flush(MIB).unwrap();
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

fn an_infiniband_link_does_not_spread_but_takes_a_standby() {
    with_slow_flows(infiniband(), |_, flow| {
        send_until(flow, "a failover", || warned(&["failover", "it was slow"]));
        // That route shares its NIC with the slow one at neither end.
        assert_eq!(route::current(), format!("{RECEIVER}>{SENDER}"));
        flow.carry(&SIZES);
        assert_eq!(Log::of_this_process().containing(SPREAD), [""; 0]);
    });
}
