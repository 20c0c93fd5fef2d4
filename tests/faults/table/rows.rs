//! The measurements. Each is the same for every plugin, and looks only at messages and counters.

use std::thread::sleep;
use std::time::{Duration, Instant};

use testkit::process::raise_descriptor_limit;
use testkit::rank::{EndOrder, Mix, WINDOW};
use testkit::{KIB, MIB, seconds, within};

use super::speeds::UNFUSED;
use super::{Figure, WATCH};
use crate::case::Case;
use crate::cases::{spines, spreading};
use crate::crowd::{Crowd, Manner};
use crate::culprit::random;
use crate::job::{Job, await_line};
use crate::network::{Fault, Network, Nic, Plan};
use crate::operator::output_of;
use crate::stream::Stream;
use crate::target::Target::{self, NcclIb, NcclIbFailover, NcclSocket, Tcp, TcpWorkers, Verbs};

/// Small enough that the time between two arrivals is a few milliseconds.
const STEADY: Mix = Mix::Only(32 * KIB);

pub(super) const ON_TCP: &[Target] = &[Tcp, TcpWorkers, NcclSocket];
const BRAID: &[Target] = &[Tcp, TcpWorkers, Verbs];
const ON_VERBS: &[Target] = &[Verbs, NcclIb, NcclIbFailover];

/// Ends a measurement early, with the figure that says why.
pub(super) type Measured<T = Figure> = Result<T, Figure>;

pub fn cases() -> Vec<Case> {
    let fault = |name, fault| row(name, move |it| pause(it, || it.inject(fault)));
    let strike = |name, strike: fn(&Network)| row(name, move |it| pause(it, || strike(it)));
    let ring =
        || row("set-up: ring of four, all to all", set_up_in_a_ring).cabled(Plan::ring_and_lan());
    let absence = |name, fault, time| row(name, move |it| failback(it, fault, seconds(time)));
    let on_spines = |case: Case| case.cabled(Plan::spines(4)).on(UNFUSED);
    vec![
        strike("pause: no fault", |_| sleep(seconds(1))),
        fault("pause: link down at the sender", Fault::Down("a0")),
        fault("pause: link down at the receiver", Fault::Down("b0")),
        fault("pause: address removed", Fault::NoAddress("a0")),
        fault("pause: device removed", Fault::NoDevice("a0")),
        strike("pause: connections reset", |it| _ = it.reset_all("a0")).on(ON_TCP),
        fault("pause: silent loss", Fault::Silent("b0")),
        fault("pause: silent loss towards the sender", Fault::Mute("b0")),
        strike("pause: one flow dropped", |network| {
            network.inject(Fault::NoFlow(network.busiest_flow("b0")))
        }),
        // The link would otherwise spread, in the guest even before the spine dies.
        on_spines(row("pause: a spine dies", dead_spine)).with("BRAID_STEERING", "off"),
        on_spines(row(
            "pause: a spine dies under a spread link",
            dead_spine_when_spread,
        )),
        row("pause: a second link down", second_failure).cabled(Plan::rails(3)),
        strike("pause: RDMA blocked on every rail", |network| {
            network.inject(Fault::NoRdma("b1"));
            network.inject(Fault::NoRdma("b0"));
        })
        .on(ON_VERBS),
        row("pause: the sender drains its NIC", |it| drain(it, "a0")).on(BRAID),
        row("pause: the receiver drains its NIC", |it| drain(it, "b0")).on(BRAID),
        row("report: the standby goes silent", dead_standby).on(BRAID),
        absence("return: link down for 1 s", Fault::Down("a0"), 1),
        absence("return: silent loss for 40 s", Fault::Silent("b0"), 40),
        row("set-up: no fault", |network| set_up(network, "b0")),
        row("set-up: rails not cross-connected", |it| set_up(it, "b1")),
        row("set-up: first address leads nowhere", |network| {
            network.inject(Fault::NoDecoys);
            set_up(network, "b0")
        })
        .cabled(Plan::rails(2).with_decoys()),
        row("set-up: large packets dropped", |network| {
            network.inject(Fault::Narrow("b0"));
            set_up(network, "b0")
        }),
        ring().on(ON_TCP),
        // NCCL's IB transport sets up over one interface, which every host must reach.
        ring()
            .with("NCCL_SOCKET_IFNAME", "a9,b9,c9,d9")
            .on(ON_VERBS),
        row("set-up: 2,000 idle strangers", set_up_among_strangers)
            .cabled(Plan::THREE_HOSTS)
            .on(&[Tcp, TcpWorkers]),
        row("striping: rails limited 3:1", striping).on(&[
            Tcp,
            TcpWorkers,
            Verbs,
            NcclIb,
            NcclIbFailover,
        ]),
    ]
}

pub(super) fn row(
    name: &str,
    measure: impl Fn(&Network) -> Measured + Send + Sync + 'static,
) -> Case {
    let body = move |network: &Network| measure(network).unwrap_or_else(|figure| figure).report();
    Case::named(name, body).on(&Target::ALL)
}

fn pause(network: &Network, strike: impl FnOnce()) -> Measured {
    let job = Job::start(network);
    pause_of(&running(network, &job)?, strike)
}

fn drain(network: &Network, nic: Nic) -> Measured {
    let job = Job::start(network);
    let stream = running(network, &job)?;
    pause_of(&stream, || {
        let said = output_of(&["drain", nic], &[&job.a, &job.b]);
        assert!(said.starts_with("Drained "), "{said}");
    })
}

/// From the fault until the sender's warning. The fault comes at a random time between two proofs.
fn dead_standby(network: &Network) -> Measured {
    let job = Job::start(network);
    let stream = running(network, &job)?;
    job.await_proof(network.target.transport(), "a1", "b1");
    stream.stays_healthy_for(Duration::from_millis(random().below(5000) as u64));
    network.inject(Fault::Silent("b1"));
    let began = Instant::now();
    await_line(&job.a, "a standby to host-b is down");
    Ok(Figure::Time(began.elapsed()))
}

fn dead_spine(network: &Network) -> Measured {
    let job = Job::start(network);
    kill_busiest_spine(&running(network, &job)?)
}

/// NCCL's transports carry the same messages, in the one flow that they have.
fn dead_spine_when_spread(network: &Network) -> Measured {
    let job = Job::start(network);
    let stream = job.open(&["a0"], &["b0"], spreading::large(network));
    stream.flow();
    let has_spread = || {
        !job.a
            .log()
            .containing(" flows) with host-b has paid")
            .is_empty()
    };
    watch(&stream, || !network.target.is_braid() || has_spread())?;
    kill_busiest_spine(&stream)
}

/// Each run's ports and flow labels are random, so each hashes anew.
fn kill_busiest_spine(stream: &Stream) -> Measured {
    let fault = Fault::DeadSpine(spines::busiest_spine(stream));
    pause_of(stream, || stream.network.inject(fault))
}

fn second_failure(network: &Network) -> Measured {
    let job = Job::start(network);
    let stream = running(network, &job)?;
    pause_of(&stream, || network.inject(Fault::Down("a0")))?;
    let start = stream.meter();
    sleep(seconds(1));
    let rail = network.plan.segment(stream.meter().since(&start).busiest());
    pause_of(&stream, || {
        network.inject(Fault::Down(network.plan.segments[rail][0]))
    })
}

/// The longest time between two arrivals, from before the fault until well after it.
fn pause_of(stream: &Stream, strike: impl FnOnce()) -> Measured {
    let longest = || stream.receiver.ask(EndOrder::LongestPause);
    let _: Duration = longest();
    strike();
    // More than the switch and the sockets can have held.
    arrivals(stream, stream.network.target.scaled(40, 4) * WINDOW)?;
    Ok(Figure::Time(longest()))
}

/// From the repair until the first rail carries data again.
fn failback(network: &Network, fault: Fault, absence: Duration) -> Measured {
    let job = Job::start(network);
    let stream = running(network, &job)?;
    network.inject(fault);
    let start = Instant::now();
    watch(&stream, || start.elapsed() > absence)?;
    network.repair(fault);
    let (repaired, before) = (Instant::now(), stream.meter());
    watch(&stream, || {
        stream.meter().since(&before).bytes("b0") > 200_000
    })?;
    let time = repaired.elapsed();
    arrivals(&stream, 2 * WINDOW)?;
    Ok(Figure::Time(time))
}

/// How long the first `connect` takes, provided that messages then arrive.
fn set_up(network: &Network, to: Nic) -> Measured {
    let job = Job::start(network);
    let stream = match (network.target, to) {
        (NcclIbFailover, "b1") => job.dial(&["a0", "a1"], &["b1", "b0"], STEADY),
        (_, "b0") => dial(network, &job),
        _ => job.dial(&["a0"], &[to], STEADY),
    };
    time_to_connect(&stream)
}

fn set_up_among_strangers(network: &Network) -> Measured {
    raise_descriptor_limit();
    let job = Job::start(network);
    time_to_connect(&dial(network, &job))?;
    let _crowd = Crowd::gather(network, 2000, &[Manner::Idle], &[]);
    time_to_connect(&dial(network, &job))
}

/// The slowest of twelve links, each between the first fast ports of its hosts. Nothing forwards.
fn set_up_in_a_ring(network: &Network) -> Measured {
    let start = |host| (network.start_rank(host), network.plan.nics_of(host));
    let hosts = Vec::from_iter(network.plan.hosts().into_iter().map(start));
    let mut streams = Vec::new();
    for (from, steps) in (0..4).flat_map(|from| (1..4).map(move |steps| (from, steps))) {
        let [from, to] = [from, (from + steps) % 4].map(|at| (&hosts[at].0, &hosts[at].1[..1]));
        streams.push(Stream::dial(network, from, to, STEADY));
    }
    streams
        .iter()
        .try_fold(Figure::Time(Duration::ZERO), |slowest, stream| {
            let time = time_to_connect(stream)?;
            Ok(if time > slowest { time } else { slowest })
        })
}

fn time_to_connect(stream: &Stream) -> Measured {
    stream.allow(WINDOW);
    watch(stream, || stream.receiver.status().groups == WINDOW)?;
    Ok(Figure::Time(stream.sender.status().set_up.unwrap()))
}

/// What two fused rails deliver, as a share of the sum of their limits.
fn striping(network: &Network) -> Measured {
    // In the guest the limits must be lower than usual, or its cores would set the pace.
    let sum = network.usual_rate() / network.target.scaled(1, 4);
    network.limit("b0", sum * 3 / 4);
    network.limit("b1", sum / 4);
    let job = Job::start(network);
    let mix = Mix::Only(network.target.scaled(MIB, MIB / 4));
    let stream = job.open(&["a0", "a1"], &["b0", "b1"], mix);
    stream.flow();
    arrivals(&stream, 2 * WINDOW)?;
    // Messages arrive in bursts, so the switch's count is the steadier one.
    let (start, before) = (Instant::now(), stream.meter());
    sleep(seconds(4));
    let kilobits = stream.meter().since(&before).total() as f64 / 125.0;
    let rate = kilobits / start.elapsed().as_secs_f64();
    arrivals(&stream, 1)?;
    Ok(Figure::Share(rate / sum as f64))
}

/// On the first rail; but NCCL's failover needs all the NICs fused.
fn dial<'a>(network: &Network, job: &Job<'a>) -> Stream<'a> {
    let [a, b] = ["a", "b"].map(|host| network.plan.nics_of(host));
    match network.target {
        NcclIbFailover => job.dial(&a, &b, STEADY),
        _ => job.dial(&["a0"], &["b0"], STEADY),
    }
}

fn running<'a>(network: &Network, job: &Job<'a>) -> Measured<Stream<'a>> {
    let stream = dial(network, job);
    stream.connected();
    stream.flow();
    arrivals(&stream, 8 * WINDOW)?;
    Ok(stream)
}

pub(super) fn arrivals(stream: &Stream, count: u64) -> Measured<()> {
    let goal = stream.receiver.status().groups + count;
    watch(stream, || stream.receiver.status().groups >= goal)
}

pub(super) fn watch(stream: &Stream, mut done: impl FnMut() -> bool) -> Measured<()> {
    let start = Instant::now();
    let outcome = within(WATCH, || {
        let failed = stream.ends().iter().any(|end| end.status().error.is_some());
        if failed {
            Some(Err(Figure::Error(start.elapsed())))
        } else {
            done().then_some(Ok(()))
        }
    });
    outcome.unwrap_or(Err(Figure::Nothing))
}
