//! Rails that work, but are slow or lose packets.

use std::thread::sleep;
use std::time::{Duration, Instant};

use testkit::rank::Mix;
use testkit::{KIB, eventually, seconds};

use crate::case::{Case, EACH_TRANSPORT, TCP};
use crate::job::Step::{Back, Over};
use crate::job::{Job, await_line, expect_warning};
use crate::network::{Fault, Loss, Network, Plan};
use crate::stream::Stream;

const TRIAL: &str = "trial with ";

pub fn cases() -> Vec<Case> {
    vec![
        Case::new(a_slow_rail_is_left_until_its_repair),
        Case::plain(a_rail_that_stays_slow_is_not_taken_back),
        Case::new(a_lossy_rail_is_left)
            .on(TCP)
            .allow_for_tcp_backoff(),
        Case::plain(a_rail_that_crawls_from_the_start_is_left),
        Case::new(a_fused_rail_that_crawls_is_left_out).on(EACH_TRANSPORT),
        Case::new(a_standby_that_is_no_faster_is_not_kept).on(EACH_TRANSPORT),
        Case::plain(a_failed_trial_leads_back_to_the_first_standby).cabled(Plan::rails(3)),
        Case::plain(the_only_rail_is_warned_of).cabled(Plan::rails(1)),
        Case::plain(a_slow_rail_is_kept_without_steering).with("BRAID_STEERING", "off"),
        Case::new(a_slow_receiver_causes_no_trial).on(TCP),
        Case::plain(incast_causes_no_trial).cabled(Plan::cluster(5)),
        Case::plain(links_that_share_a_nic_cause_no_trial),
    ]
}

pub fn steady(network: &Network) -> Mix {
    Mix::Only(network.target.scaled(256 * KIB, 64 * KIB))
}

/// A job that has run for long enough to know its rail's speed.
fn settled(network: &Network) -> (Job<'_>, Stream<'_>) {
    let (job, stream) = Job::running_with(network, steady(network));
    stream.stays_healthy_for(seconds(2));
    (job, stream)
}

#[track_caller]
fn expect_no_trial(job: &Job) {
    assert_eq!(job.a.log().containing(TRIAL), [""; 0]);
    job.expect_no_warning();
}

fn a_slow_rail_is_left_until_its_repair(network: &Network) {
    let (job, stream) = settled(network);
    network.throttle("b0", network.usual_rate() / 5);
    job.expect_migrations(&[Over("b0", "b1")]);
    expect_warning(&job.a, &["since it was slow, at "]);
    stream.expect_on("b1");
    network.throttle("b0", network.usual_rate());
    job.expect_migrations(&[Over("b0", "b1"), Back("b1", "b0")]);
    stream.expect_on("b0");
    stream.finish();
}

fn a_rail_that_stays_slow_is_not_taken_back(network: &Network) {
    let (job, stream) = settled(network);
    network.throttle("b0", network.usual_rate() / 100);
    job.expect_migrations(&[Over("b0", "b1")]);
    await_line(&job.a, "has not paid");
    stream.expect_on("b1");
    stream.finish();
    job.expect_migrations(&[Over("b0", "b1")]);
}

fn a_lossy_rail_is_left(network: &Network) {
    network.turn_segmentation_offload_off("a0");
    let (job, stream) = settled(network);
    let (percent, after) = (2, 0);
    network.inject(Fault::LossTo("b0", Loss { percent, after }));
    job.expect_migrations(&[Over("b0", "b1")]);
    expect_warning(&job.a, &["since it lost ", "% of its packets"]);
    stream.expect_on("b1");
    stream.finish();
}

fn a_rail_that_crawls_from_the_start_is_left(network: &Network) {
    network.limit("b0", network.usual_rate() / 100);
    let (job, stream) = Job::linked(network, steady(network));
    stream.flow();
    job.expect_migrations(&[Over("b0", "b1")]);
    stream.expect_on("b1");
    stream.finish();
}

/// What is queued on that rail would hold up the link for longer than a migration does.
fn a_fused_rail_that_crawls_is_left_out(network: &Network) {
    let job = Job::start(network);
    let mix = Mix::Only(network.target.scaled(512 * KIB, 128 * KIB));
    let stream = job.open(&["a0", "a1"], &["b0", "b1"], mix);
    stream.flow();
    stream.stays_healthy_for(seconds(2));
    // On a busy machine Braid may expect less than half of the usual rate.
    network.throttle("b1", network.usual_rate() / network.target.scaled(100, 40));
    job.expect_migrations(&[Over("b1", "b0")]);
    stream.expect_on("b0");
    stream.finish();
}

fn a_standby_that_is_no_faster_is_not_kept(network: &Network) {
    let (job, stream) = settled(network);
    for nic in ["b1", "b0"] {
        network.throttle(nic, network.usual_rate() / 4);
    }
    await_line(&job.a, "has not paid");
    stream.expect_on("b0");
    stream.finish();
    job.expect_no_warning();
}

/// The two standbys rank alike, so the link has no preference that would take it back.
fn a_failed_trial_leads_back_to_the_first_standby(network: &Network) {
    let (job, stream) = settled(network);
    network.inject(Fault::Down("a0"));
    network.inject(Fault::Down("b0"));
    stream.expect_on("b1");
    network.throttle("b2", network.usual_rate() / 5);
    network.throttle("b1", network.usual_rate() / 4);
    await_line(&job.a, "has not paid");
    stream.stays_healthy_for(seconds(1));
    let before = stream.meter();
    stream.stays_healthy_for(seconds(1));
    assert!(stream.meter().since(&before).share("b1") > 0.95);
    stream.finish();
}

fn the_only_rail_is_warned_of(network: &Network) {
    let (job, stream) = settled(network);
    network.throttle("b0", network.usual_rate() / 10);
    await_line(&job.a, "has no standby");
    expect_warning(&job.a, &["has no standby", "b0", "it was slow"]);
    stream.finish();
    job.expect_migrations(&[]);
}

fn a_slow_rail_is_kept_without_steering(network: &Network) {
    let (job, stream) = settled(network);
    network.throttle("b0", network.usual_rate() / 10);
    stream.stays_healthy_for(seconds(5));
    stream.finish();
    expect_no_trial(&job);
}

/// The receiver gets a tenth of a core, and each of its turns frees less than the rail can carry.
fn a_slow_receiver_causes_no_trial(network: &Network) {
    let (job, stream) = settled(network);
    let start = Instant::now();
    while start.elapsed() < seconds(6) {
        job.b.signal(libc::SIGSTOP);
        sleep(Duration::from_millis(230));
        job.b.signal(libc::SIGCONT);
        sleep(Duration::from_millis(20));
    }
    stream.finish();
    expect_no_trial(&job);
}

/// Each link gets a quarter of what the first had alone, but the receiver's NIC is full.
fn incast_causes_no_trial(network: &Network) {
    let (job, first) = settled(network);
    // A host that has only seen the rail behind a queue takes it for long, and opens more streams.
    first.drain();
    let others = [("c", "c0"), ("d", "d0"), ("e", "e0")].map(|(host, nic)| {
        let (sender, mix) = (network.start_rank(host), steady(network));
        let stream = Stream::dial(network, (&sender, &[nic]), (&job.b, &["b0"]), mix);
        stream.connected();
        stream
    });
    others.iter().chain([&first]).for_each(Stream::flow);
    eventually("all four to send", || {
        others.iter().all(|it| it.arrived() > 0)
    });
    first.stays_healthy_for(seconds(6));
    for stream in others.iter().chain([&first]) {
        assert_eq!(stream.sender.rank.log().containing(TRIAL), [""; 0]);
        stream.finish();
    }
    job.expect_no_warning();
}

fn links_that_share_a_nic_cause_no_trial(network: &Network) {
    let (job, first) = settled(network);
    let others = [(); 3].map(|()| job.open(&["a0"], &["b0"], steady(network)));
    others.iter().for_each(Stream::flow);
    first.stays_healthy_for(seconds(5));
    others.iter().chain([&first]).for_each(|it| _ = it.finish());
    expect_no_trial(&job);
}
