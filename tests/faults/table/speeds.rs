//! The rows on paths that work, but are slow, lossy or shared.

use std::thread::sleep;
use std::time::{Duration, Instant};

use testkit::rank::{Mix, WINDOW};
use testkit::{KIB, seconds};

use super::rows::{Measured, ON_TCP, arrivals, row, watch};
use super::{Figure, WATCH};
use crate::case::Case;
use crate::cases::slow_rails::steady;
use crate::job::Job;
use crate::network::{Fault, Loss, Network, Nic, Plan};
use crate::stream::Stream;
use crate::target::Target::{self, NcclIb, NcclSocket, Tcp, TcpWorkers, Verbs};

pub(super) const UNFUSED: &[Target] = &[Tcp, TcpWorkers, NcclSocket, Verbs, NcclIb];
const FUSED: &[Target] = &[Tcp, TcpWorkers, Verbs, NcclIb];
/// A rate has been regained once it has held for this long.
const SPAN: Duration = Duration::from_millis(500);

pub fn cases() -> Vec<Case> {
    let slowed = |name, divisor: u64| {
        row(name, move |it| {
            regain(it, || it.throttle("b0", it.usual_rate() / divisor))
        })
    };
    let lossy = |name, percent| {
        let fault = Fault::LossTo("b0", Loss { percent, after: 0 });
        row(name, move |it| regain(it, || it.inject(fault)))
    };
    let fused = |name, divisor| row(name, move |it| regain_fused(it, divisor)).on(FUSED);
    let unfused = [
        slowed("90% regained: rail at a third", 3),
        slowed("90% regained: rail at 1%", 100),
        lossy("90% regained: 2% loss", 2),
        lossy("90% regained: 5% loss", 5),
        lossy("90% regained: 20% loss", 20),
        row("return: slow rail repaired", return_after_repair),
        row("share: no fault", |it| share_of_first_rail(it, 1)),
        row("share: both rails at a quarter", |it| {
            share_of_first_rail(it, 4)
        }),
        row(
            "share: slowest of four links on four spines",
            slowest_of_four,
        )
        .cabled(Plan::FOUR_PAIRS_ON_FOUR_SPINES),
        row("share: two cables, one at a third", unequal_cables).cabled(Plan::spines(2)),
    ];
    let others = [
        fused("90% regained: fused rail at a third", 3),
        fused("90% regained: fused rail at 1%", 100),
        row(
            "share: collectives on fused rails, one at a tenth",
            collectives_on_unequal_rails,
        )
        .on(&[Tcp, TcpWorkers]),
        row("share: four senders to one receiver", incast)
            .cabled(Plan::cluster(5))
            .on(ON_TCP),
    ];
    unfused
        .map(|case| case.on(UNFUSED))
        .into_iter()
        .chain(others)
        .collect()
}

/// From the fault to the end of the first span after which no span has less than 90% of the rate.
fn regain(network: &Network, strike: impl FnOnce()) -> Measured {
    let job = Job::start(network);
    let stream = flowing(&job, (&["a0"], &["b0"]), steady(network))?;
    let [clean] = rates([&stream], seconds(2));
    strike();
    time_to_reach(&stream, 0.9 * clean)
}

/// The goal is 90% of what the two rails can still carry together.
fn regain_fused(network: &Network, divisor: u64) -> Measured {
    // In the guest the limits must be lower than usual, or its cores would set the pace.
    let rate = network.usual_rate() / network.target.scaled(1, 2);
    ["b0", "b1"].iter().for_each(|nic| network.limit(nic, rate));
    let (job, mix) = (
        Job::start(network),
        Mix::Only(network.target.scaled(512, 128) * KIB),
    );
    let stream = flowing(&job, (&["a0", "a1"], &["b0", "b1"]), mix)?;
    let [clean] = rates([&stream], seconds(2));
    network.throttle("b0", rate / divisor);
    time_to_reach(&stream, 0.9 * clean * (1.0 + 1.0 / divisor as f64) / 2.0)
}

/// Four links in each direction send a window of messages, wait for each other and pause, as in
/// collectives. The figure is a share of both rails' limits, over the time of the sending.
fn collectives_on_unequal_rails(network: &Network) -> Measured {
    const SIZE: usize = 512 * KIB;
    let (rate, job) = (2 * network.usual_rate(), Job::start(network));
    let (a, b): (&[Nic], &[Nic]) = (&["a0", "a1"], &["b0", "b1"]);
    a.iter().chain(b).for_each(|nic| network.limit(nic, rate));
    let directions = [((&job.a, a), (&job.b, b)), ((&job.b, b), (&job.a, a))];
    let dial = |(from, to)| Stream::dial(network, from, to, Mix::Only(SIZE));
    let links = Vec::from_iter(directions.repeat(4).into_iter().map(dial));
    let mut rounds = (1..).map(|round| {
        sleep(Duration::from_millis(50));
        let (start, groups) = (Instant::now(), round * WINDOW);
        links.iter().for_each(|link| link.allow(groups));
        for link in &links {
            while link.receiver.healthy().groups < groups {
                assert!(start.elapsed() < WATCH);
                sleep(Duration::from_millis(1));
            }
        }
        start.elapsed()
    });
    links.iter().for_each(|link| _ = link.connected());
    rounds.nth(10);
    [a[0], b[0]]
        .iter()
        .for_each(|nic| network.throttle(nic, rate / 10));
    let times = Vec::from_iter(rounds.skip(4).take(30));
    testkit::note(format_args!("the times are {times:.0?}"));
    let bytes = times.len() * 4 * WINDOW as usize * SIZE;
    let time: Duration = times.iter().sum();
    Ok(share(bytes as f64 / time.as_secs_f64(), rate + rate / 10))
}

/// The rate counts as reached with the first of six spans whose mean reaches it, if that one does.
fn time_to_reach(stream: &Stream, goal: f64) -> Measured {
    let (start, mut counts) = (Instant::now(), Vec::new());
    let mut reached = None;
    watch(stream, || {
        counts.push((start.elapsed(), stream.receiver.status().bytes));
        let holds = |from: usize, time: Duration| {
            let (began, before) = counts[from];
            let end = counts[from..].iter().find(|it| it.0 >= began + time);
            end.is_some_and(|end| (end.1 - before) as f64 >= goal * (end.0 - began).as_secs_f64())
        };
        reached = (0..counts.len()).find(|&at| holds(at, SPAN) && holds(at, 6 * SPAN));
        reached.is_some()
    })?;
    Ok(Figure::Time(counts[reached.unwrap()].0 + SPAN))
}

/// From the repair until the first rail carries all the traffic, and keeps it.
fn return_after_repair(network: &Network) -> Measured {
    let job = Job::start(network);
    let stream = flowing(&job, (&["a0"], &["b0"]), steady(network))?;
    sleep(seconds(2));
    network.throttle("b0", network.usual_rate() / 10);
    sleep(seconds(5));
    network.throttle("b0", network.usual_rate());
    let repaired = Instant::now();
    watch(&stream, || {
        let before = stream.meter();
        sleep(seconds(1));
        stream.meter().since(&before).share("b0") > 0.95
    })?;
    Ok(Figure::Time(repaired.elapsed() - seconds(1)))
}

/// What arrives in the 10 s after both rails are slowed by `divisor`, as a share of one's limit.
fn share_of_first_rail(network: &Network, divisor: u64) -> Measured {
    let (job, limit) = (Job::start(network), network.usual_rate() / divisor);
    let stream = flowing(&job, (&["a0"], &["b0"]), steady(network))?;
    sleep(seconds(2));
    ["b1", "b0"]
        .iter()
        .for_each(|nic| network.throttle(nic, limit));
    let [rate] = rates([&stream], seconds(10));
    Ok(share(rate, limit))
}

fn incast(network: &Network) -> Measured {
    let receiver = network.start_rank("b");
    let streams = [("a", "a0"), ("c", "c0"), ("d", "d0"), ("e", "e0")].map(|(host, nic)| {
        let (sender, mix) = (network.start_rank(host), steady(network));
        let stream = Stream::dial(network, (&sender, &[nic]), (&receiver, &["b0"]), mix);
        stream.flow();
        sleep(seconds(1));
        stream
    });
    let rates = rates(streams.each_ref(), seconds(8));
    Ok(share(rates.iter().sum(), network.usual_rate()))
}

/// What the slowest link delivers from its 10th second on, as a share of what a spine can.
fn slowest_of_four(network: &Network) -> Measured {
    network.set_hash_seed(std::process::id());
    let streams = crate::cases::spreading::four_links(network);
    sleep(seconds(10));
    let rates = rates(streams.each_ref(), seconds(5));
    testkit::note(format_args!("the rates are {rates:.0?}"));
    Ok(share(
        rates.into_iter().fold(f64::INFINITY, f64::min),
        network.spine_rate(),
    ))
}

/// A bond hashes its flows over its members as the leaves do over their spines.
fn unequal_cables(network: &Network) -> Measured {
    let rate = network.spine_rate();
    network.set_hash_seed(std::process::id());
    network.limit_spine(1, rate / 3);
    let job = Job::start(network);
    let stream = flowing(
        &job,
        (&["a0"], &["b0"]),
        crate::cases::spreading::large(network),
    )?;
    sleep(seconds(10));
    let [delivered] = rates([&stream], seconds(5));
    Ok(share(delivered, rate + rate / 3))
}

fn flowing<'a>(job: &Job<'a>, (from, to): (&[Nic], &[Nic]), mix: Mix) -> Measured<Stream<'a>> {
    let stream = job.open(from, to, mix);
    stream.flow();
    arrivals(&stream, 2 * WINDOW)?;
    Ok(stream)
}

/// The bytes of messages that each stream delivers in a second, over that time.
fn rates<const N: usize>(streams: [&Stream; N], time: Duration) -> [f64; N] {
    let count = |stream: &Stream| (stream.receiver.healthy().bytes, Instant::now());
    let before = streams.map(count);
    sleep(time);
    let after = streams.map(count);
    std::array::from_fn(|at| {
        (after[at].0 - before[at].0) as f64 / (after[at].1 - before[at].1).as_secs_f64()
    })
}

/// `limit` is in kbit/s, and includes the packets' headers, which leave about 95% for messages.
fn share(rate: f64, limit: u64) -> Figure {
    Figure::Share(rate / 125.0 / limit as f64)
}
