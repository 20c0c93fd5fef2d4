//! Failing calls, failing work, cut links and peers that vanish.

use libc::{EINVAL, ENOMEM, ETIMEDOUT};
use nccl_plugin_host::abi::{REMOTE_ERROR, SYSTEM_ERROR};
use nccl_plugin_host::{Buffer, Result, Slice};
use testkit::mock::Event;
use testkit::rig::{
    NO_PATH_TIMEOUT, RECEIVER, Rig, SENDER, VERBS_ALONE, code, finish, infiniband, roce, with_each,
};
use testkit::{Case, Settings, case, cases, try_until, warned};

use crate::peer::Peer;
use crate::route;

const SHORT_PATIENCE: (&str, &str) = ("BRAID_PEER_TIMEOUT", "10s");
const SHORT_SLEEP: (&str, &str) = ("NCCL_IB_MQP_RETRY_SLEEP_MSEC", "5");

// Values of `ibv_wc_status`.
const LOCAL_PROTECTION_ERROR: i32 = 4;

pub fn cases() -> Vec<Case> {
    let mut all = cases![
        a_timed_out_step_is_retried_with_growing_pauses,
        a_retry_resumes_at_the_step_that_failed,
        retries_are_counted,
        other_errors_are_not_retried,
        every_error_can_be_retried,
        a_refused_ece_is_not_fatal,
        ece_refused_for_one_queue_pair_leaves_none_at_odds => assert_ece_agrees_or_fails("2"),
        ece_refused_at_the_sender_leaves_none_at_odds => assert_ece_agrees_or_fails("1"),
        a_gid_index_that_names_a_hole_is_explained,
        a_failed_registration_leaves_the_link_working,
        a_grant_that_cannot_be_posted_fails_over =>
            assert_call_fails_over("post_send", 0, "post a grant on mlx5_1"),
        a_write_that_cannot_be_posted_fails_over =>
            assert_call_fails_over("post_send", 1, "post a write on mlx5_0"),
        a_failed_poll_fails_over =>
            assert_call_fails_over("poll_cq", 0, "poll completions on mlx5_"),
        a_failed_work_request_is_an_error,
        cut_links_are_an_error_after_the_peer_timeout,
        a_short_cut_is_ridden_out,
        a_killed_receiver_fails_a_pending_send,
        a_killed_sender_fails_a_pending_receive,
    ];
    for verb in [
        "create_cq",
        "create_qp",
        "reg_mr",
        "modify_qp_rts",
        "post_recv",
        "probe_create_qp",
        "probe_reg_mr",
        "probe_modify_qp_rts",
    ] {
        for skip in [0, 1] {
            let name = format!("failure_of_{verb}_{skip}_leaks_nothing");
            all.push(case(name, move || assert_set_up_unwinds(verb, skip)));
        }
    }
    all
}

/// Connects while the first `count` steps to RTR of a link's queue pairs fail with `errno`.
fn connect_despite(count: u32, errno: i32, settings: Settings) -> (Rig, Result<()>) {
    let settings = [&[VERBS_ALONE, SHORT_SLEEP, SHORT_PATIENCE], settings].concat();
    let rig = Rig::start(&roce(), &settings);
    rig.fabric.fail("modify_qp_rtr", 0, count, errno);
    let outcome = rig.try_link().map(|link| link.exercise());
    (rig, outcome)
}

fn a_timed_out_step_is_retried_with_growing_pauses() {
    let (rig, outcome) = connect_despite(4, ETIMEDOUT, &[]);
    outcome.unwrap();
    assert_one_queue_pair_got_through(&rig);
    let attempts = rig.fabric.calls("injected");
    let waited_ns = attempts[3].number("at") - attempts[0].number("at");
    assert!(waited_ns >= (5 + 10 + 15) * 1_000_000, "{waited_ns} ns");
}

fn a_retry_resumes_at_the_step_that_failed() {
    let settings = [VERBS_ALONE, SHORT_SLEEP, ("NCCL_IB_MQP_RETRY_CNT", "2")];
    let rig = Rig::start(&roce(), &settings);
    rig.fabric.fail("modify_qp_rts", 0, 1, ETIMEDOUT);
    rig.link().exercise();
    assert_one_queue_pair_got_through(&rig);
}

/// How often each queue pair met the injected fault.
fn faults_by_queue_pair(rig: &Rig) -> Vec<usize> {
    let faults = rig.fabric.calls("injected");
    let runs = faults.chunk_by(|a, b| a.text("id") == b.text("id"));
    runs.map(<[_]>::len).collect()
}

/// A new attempt at the path would give a link too, but with other queue pairs.
fn assert_one_queue_pair_got_through(rig: &Rig) {
    assert_eq!(faults_by_queue_pair(rig).len(), 1);
    let hit = rig.fabric.calls("injected")[0].number("id");
    assert_eq!(rig.queue_pairs(RECEIVER)[0].number("id"), hit);
}

fn retries_are_counted() {
    let (rig, outcome) = connect_despite(4, ETIMEDOUT, &[("NCCL_IB_MQP_RETRY_CNT", "2")]);
    outcome.unwrap();
    assert_eq!(faults_by_queue_pair(&rig), [3, 1]);
}

fn other_errors_are_not_retried() {
    let (rig, outcome) = connect_despite(u32::MAX, EINVAL, &[]);
    // The receiver takes the step first, and connect reports it.
    assert_eq!(code(outcome), REMOTE_ERROR);
    assert!(!warned(&["within BRAID_PEER_TIMEOUT"]));
    assert_eq!(faults_by_queue_pair(&rig).into_iter().max(), Some(1));
}

fn every_error_can_be_retried() {
    let (rig, outcome) = connect_despite(2, EINVAL, &[("NCCL_IB_MQP_RETRY_ALL", "1")]);
    outcome.unwrap();
    assert_one_queue_pair_got_through(&rig);
}

fn a_refused_ece_is_not_fatal() {
    let host = with_each(roce(), |device| device.ece = 7);
    let rig = Rig::start(&host, &[VERBS_ALONE]);
    rig.fabric.fail("set_ece", 0, 100, EINVAL);
    rig.link().exercise();
    assert!(rig.fabric.has_called("injected"));
}

/// Set-up may fail, but must not give a link whose ends use different options.
fn assert_ece_agrees_or_fails(queue_pairs: &str) {
    let host = with_each(roce(), |device| device.ece = 7);
    let settings = [VERBS_ALONE, ("NCCL_IB_QPS_PER_CONNECTION", queue_pairs)];
    let rig = Rig::start(&host, &settings).with_migrations();
    rig.fabric.fail("set_ece", 1, 1, EINVAL);
    match rig.try_link() {
        Ok(link) => link.exercise(),
        Err(_) => assert!(warned(&["ECE"])),
    }
    assert_eq!(rig.fabric.calls("injected").len(), 1);
}

fn a_gid_index_that_names_a_hole_is_explained() {
    let mut rig = Rig::prepare(&roce(), &[VERBS_ALONE, ("NCCL_IB_GID_INDEX", "9")]);
    let outcome = rig.init(Default::default()).and_then(|()| rig.try_link());
    assert!(outcome.is_err());
    assert!(warned(&["NCCL_IB_GID_INDEX"]));
}

/// The rig's drop finds what was left behind.
fn assert_set_up_unwinds(verb: &str, skip: u32) {
    let rig = Rig::start(&infiniband(), &[VERBS_ALONE]);
    rig.fabric.fail(verb, skip, u32::MAX, ENOMEM);
    assert!(rig.try_link().is_err());
    assert!(warned(&["mlx5_"]));
}

/// The first post is the receiver's grant, the second the sender's write.
fn assert_call_fails_over(verb: &str, skip: u32, blamed: &str) {
    let (rig, link) = Rig::migrating(&infiniband(), &[NO_PATH_TIMEOUT]);
    rig.fabric.fail(verb, skip, 1, libc::EIO);
    link.exercise();
    let failover = &route::await_failovers(1)[0];
    assert!(failover.contains(blamed), "{failover}");
}

fn a_failed_registration_leaves_the_link_working() {
    let (rig, link) = Rig::linked(&infiniband(), &[]);
    rig.fabric.fail("reg_mr", 0, 1, ENOMEM);
    assert_eq!(code(link.sender().register(&Buffer::new(64))), SYSTEM_ERROR);
    assert!(warned(&["ulimit -l"]));
    link.exercise();
}

fn a_failed_work_request_is_an_error() {
    let (rig, link) = Rig::linked(&infiniband(), &[]);
    let (sender, receiver) = (link.sender(), link.receiver());
    let mut receive = try_until("irecv", || receiver.irecv(&[Slice::empty()])).unwrap();
    rig.fabric
        .fail("acknowledgement", 0, 1, LOCAL_PROTECTION_ERROR);
    let mut send = try_until("isend", || sender.isend(Slice::empty())).unwrap();
    assert_eq!(code(finish(sender, &mut send)), SYSTEM_ERROR);
    assert!(warned(&[SENDER]));
    finish(receiver, &mut receive).unwrap();
}

fn cut_links_are_an_error_after_the_peer_timeout() {
    let settings = [
        VERBS_ALONE,
        ("NCCL_IB_TIMEOUT", "10"),
        ("BRAID_PEER_TIMEOUT", "3s"),
    ];
    let (rig, link) = Rig::linked(&infiniband(), &settings);
    link.exercise();
    rig.fabric.cut(SENDER);
    rig.fabric.cut(RECEIVER);
    assert_eq!(code(link.try_transfer(&[100])), REMOTE_ERROR);
    assert!(warned(&["within BRAID_PEER_TIMEOUT", SENDER, RECEIVER]));
}

fn a_short_cut_is_ridden_out() {
    let (rig, link) = Rig::linked(&infiniband(), &[NO_PATH_TIMEOUT]);
    rig.fabric.cut(SENDER);
    rig.fabric.raise(SENDER, Event::PortError, 1);
    std::thread::scope(|scope| {
        scope.spawn(|| link.exercise());
        std::thread::sleep(std::time::Duration::from_millis(300));
        rig.fabric.mend(SENDER);
    });
}

// In these two the adapter would wait for ever, so the plugin has to notice by itself.
const NO_TIMEOUT: Settings = &[("NCCL_IB_TIMEOUT", "0")];

fn a_killed_receiver_fails_a_pending_send() {
    let rig = Rig::start(&infiniband(), NO_TIMEOUT);
    let mut peer = Peer::spawn(&rig, &infiniband(), &[]);
    let sender = peer.connect_to(&rig).unwrap();
    let region = sender.register(&Buffer::new(1 << 20)).unwrap();
    peer.post_receive();
    rig.fabric.hold(true);
    let mut send = try_until("isend", || sender.isend(region.all())).unwrap();
    peer.rank.kill();
    rig.fabric.hold(false);
    assert_eq!(code(finish(&sender, &mut send)), REMOTE_ERROR);
    sender.dereg_mr(region).unwrap();
    sender.close().unwrap();
}

fn a_killed_sender_fails_a_pending_receive() {
    let rig = Rig::start(&infiniband(), NO_TIMEOUT);
    let mut peer = Peer::spawn(&rig, &infiniband(), &[]);
    let receiver = peer.accept_from(&rig).unwrap();
    let mut receive = try_until("irecv", || receiver.irecv(&[Slice::empty()])).unwrap();
    peer.rank.kill();
    assert_eq!(code(finish(&receiver, &mut receive)), REMOTE_ERROR);
    receiver.close().unwrap();
}
