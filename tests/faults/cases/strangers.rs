//! Callers at the ranks' ports that hold no valid handle.

use std::rc::Rc;

use testkit::process::raise_descriptor_limit;
use testkit::rank::Rank;
use testkit::{MIB, eventually, note, until};

use crate::case::{Case, EACH_TRANSPORT};
use crate::crowd::{Crowd, Manner, calls_answered};
use crate::job::Step::{Back, Over};
use crate::job::{Job, LIGHT};
use crate::network::{Fault, Network, Nic, Plan};
use crate::target::Target;

/// What any number of strangers may cost a rank.
const MOST_DESCRIPTORS: usize = 600;
const MOST_SETUP_THREADS: usize = 16;
const MOST_MEMORY: usize = 8 * MIB;

pub fn cases() -> Vec<Case> {
    const ALL: &[Manner] = &[
        Manner::Idle,
        Manner::Knocking,
        Manner::Garbage,
        Manner::Dripping,
    ];
    let crowd = |name: &str, manners: &'static [Manner]| {
        let name = format!("strangers::{name}");
        Case::named(&name, move |network| a_job_goes_on_among(network, manners))
    };
    let cases = [
        crowd("idle_connections", &[Manner::Idle]).on(&[Target::Tcp]),
        crowd("garbage", &[Manner::Garbage, Manner::Knocking]).on(&[Target::Tcp]),
        crowd("slow_drips", &[Manner::Dripping]).on(&[Target::Tcp]),
        crowd("all_kinds_at_once", ALL).on(EACH_TRANSPORT),
        Case::plain(wrong_tokens),
    ];
    // A set-up that had to wait for strangers to go away would run out of time.
    let fit = |case: Case| case.with("BRAID_PEER_TIMEOUT", "6s");
    Vec::from(cases.map(|case| fit(case).cabled(Plan::THREE_HOSTS)))
}

fn a_job_goes_on_among(network: &Network, manners: &[Manner]) {
    raise_descriptor_limit();
    let count = network.target.scaled(2000, 400);
    let (job, stream) = Job::running_with(network, LIGHT);
    let (unused, handle) = job.b.listen(network.end(&["b0"], LIGHT));
    unused.close();
    let before = [&job.a, &job.b].map(|rank| (rank, rank.footprint()));
    let expect_bounds = || {
        for (rank, before) in before {
            let now = rank.footprint();
            note(format_args!("{} has {now:?}", rank.host));
            let bounded = now.descriptors < before.descriptors + MOST_DESCRIPTORS
                && now.heap < before.heap + MOST_MEMORY
                && now.threads - now.setup_threads <= before.threads - before.setup_threads + 1
                && now.setup_threads < before.setup_threads + MOST_SETUP_THREADS;
            assert!(bounded, "{} had {before:?}", rank.host);
        }
    };

    let crowd = Crowd::gather(network, count, manners, &handle);
    crowd.drip_during(|| {
        let second = job.open(&["a1"], &["b1"], LIGHT);
        second.carry_up_to(20);
        expect_bounds();
        second.finish();
        stream.expect_on("b0");
    });
    job.expect_migrations(&[]);
    for host in ["a", "b"] {
        eventually("the strangers to get through", || {
            calls_answered(network, host) >= count
        });
    }
    expect_bounds();
    drop(crowd);

    let crowd = Crowd::gather(network, count, manners, &handle);
    crowd.drip_during(|| {
        network.inject(Fault::Down("a0"));
        stream.expect_on("b1");
        expect_bounds();
        network.repair(Fault::Down("a0"));
        stream.expect_on("b0");
    });
    stream.finish();
    job.expect_migrations(&[Over("b0", "b1"), Back("b1", "b0")]);
}

/// A third rank calls with handles that are right but for one bit.
fn wrong_tokens(network: &Network) {
    let (job, stream) = Job::running_with(network, LIGHT);
    let stranger = network.start_rank("c");
    let calls = ["a", "b"].map(|host| calls_answered(network, host));
    let forge = |rank: &Rc<Rank>, nic: Nic| {
        let [(listener, handle), others @ ..] =
            [(); 4].map(|()| rank.listen(network.end(&[nic], LIGHT)));
        others.iter().for_each(|(other, _)| other.close());
        // The token is wherever one process's handles differ.
        let token =
            (0..handle.len()).filter(|&at| others.iter().any(|other| other.1[at] != handle[at]));
        let call = |at: usize| {
            let mut forgery = handle.clone();
            forgery[at] ^= 0x40;
            stranger.connect(network.end(&["c1"], LIGHT), forgery)
        };
        let callers: Vec<_> = token.map(call).collect();
        assert!(callers.len() >= 8, "the token is short enough to guess");
        (listener, callers)
    };
    let attempts = [forge(&job.a, "a1"), forge(&job.b, "b1")];
    network.inject(Fault::Down("a0"));
    stream.expect_on("b1");
    for (listener, callers) in &attempts {
        for caller in callers {
            until("a wrong token to be refused", || {
                let status = caller.status();
                assert_eq!(status.set_up, None, "a wrong token connected");
                status.error
            });
        }
        assert_eq!(listener.status().set_up, None, "a wrong token was accepted");
    }
    for (host, before) in ["a", "b"].into_iter().zip(calls) {
        assert!(
            calls_answered(network, host) >= before + 8,
            "few forgeries reached {host}"
        );
    }
    job.open(&["a1"], &["b1"], LIGHT).carry_up_to(20);
    stream.finish();
    job.expect_migrations(&[Over("b0", "b1")]);
}
