//! Runs whole jobs under random faults, on Braid and on NCCL's Socket transport, and fails for any
//! that only Socket finishes. Socket survives no reset, so with those Braid runs alone.
//!
//! `FAULTS_SCHEDULES` is the number of schedules of each kind, and `FAULTS_SEED` the first seed.

mod schedule;

use std::rc::Rc;
use std::time::Instant;
use std::{env, thread};

use testkit::job::Verdict;
use testkit::rank::{FAILED, Order, Rank};
use testkit::{note, seconds, within};

use self::schedule::{Action, Schedule};
use crate::case::{Case, Run};
use crate::job::Job;
use crate::network::{Network, Plan};
use crate::target::Target;

/// The director's last line, if a rank got an error or hung. Anything worse makes it panic.
const UNFINISHED: &str = "the job did not finish";

pub fn cases() -> Vec<Case> {
    let number = |name, default| env::var(name).map_or(default, |text| text.parse().unwrap());
    let (first, count) = (number("FAULTS_SEED", 1), number("FAULTS_SCHEDULES", 16));
    let case = |seed: u64, has_resets| {
        let schedule = Schedule::new(seed, has_resets);
        let targets: &[Target] = match (has_resets, seed % 2) {
            (false, 0) => &[Target::Tcp, Target::NcclSocket],
            (false, _) => &[Target::TcpWorkers, Target::NcclSocket],
            (true, 0) => &[Target::Tcp],
            (true, _) => &[Target::TcpWorkers],
        };
        let kind = match has_resets {
            true => "with_resets",
            false => "beside_socket",
        };
        let name = format!("differential::{kind}::{seed}");
        let plan = Plan::rails(schedule.rails);
        let case = Case::named(&name, move |network| direct(network, &schedule));
        case.cabled(plan).on(targets)
    };
    let seeds = first..first + count;
    seeds
        .flat_map(|seed| [case(seed, false), case(seed, true)])
        .collect()
}

/// With `--nocapture`, each prints who finished.
pub fn comparisons() -> Vec<testkit::Case> {
    let runs: Vec<_> = Run::all(cases()).collect();
    let comparison = |runs: &[Run]| {
        let (braid, socket) = (runs[0], runs.get(1).copied());
        let case = testkit::Case::launched(braid.case.name.clone(), move || compare(braid, socket));
        case.needs(move || braid.obstacle().or_else(|| socket?.obstacle()))
    };
    let schedules = runs.chunk_by(|a, b| a.case.name == b.case.name);
    schedules.map(comparison).collect()
}

fn compare(braid: Run, socket: Option<Run>) -> Verdict {
    let (output, socket_output) = thread::scope(|scope| {
        let socket = socket.map(|run| scope.spawn(move || run.launch()));
        (braid.launch(), socket.map(|thread| thread.join().unwrap()))
    });
    let has_finished = |output: &String| !output.contains(UNFINISHED);
    let (output, name) = (output?, &braid.case.name);
    let braid_finished = has_finished(&output);
    let socket_finished = socket_output.transpose()?.as_ref().map(has_finished);
    if !braid_finished && socket_finished != Some(false) {
        return Err(output);
    }
    Ok(vec![format!(
        "{name}: Braid finished: {braid_finished}, Socket: {socket_finished:?}\n"
    )])
}

fn direct(network: &Network, schedule: &Schedule) {
    note(format_args!("{schedule:?}"));
    let job = Job::start(network);
    let (ranks, mix) = ([&job.a, &job.b], schedule.mix);
    if let Some(rank) = schedule.short_rank {
        ranks[rank].tell(Order::RunShortOfDescriptors);
    }
    let listen = |rank: &Rc<Rank>, nic| rank.listen(network.end(&[nic], mix)).1;
    let mut connects = vec![(&job.a, "a0", listen(&job.b, "b0"))];
    if schedule.is_two_way {
        connects.push((&job.b, "b0", listen(&job.a, "a0")));
    }
    let start = Instant::now();
    for &(time, action) in &schedule.events {
        thread::sleep(time.saturating_sub(start.elapsed()));
        let statuses = ranks.map(|rank| rank.exit_status());
        if statuses.iter().all(Option::is_some) {
            break;
        }
        match action {
            Action::Connect => {
                for (rank, nic, handle) in connects.drain(..) {
                    rank.send(Order::Connect(network.end(&[nic], mix), handle));
                }
            }
            Action::Allow(rank, groups) => ranks[rank].send(Order::AllowEach(groups)),
            Action::Leave(rank, pause, exit) => {
                note(format_args!("{} may finish", ranks[rank].host));
                ranks[rank].send(Order::Leave(schedule.groups, pause, exit));
            }
            Action::Inject(fault) => network.inject(fault),
            Action::Repair(fault) => network.repair(fault),
            Action::Signal(rank, _) if statuses[rank].is_some() => {}
            Action::Signal(rank, signal) => ranks[rank].signal(signal),
            // Once a process is gone, nobody is left to replay what a reset destroys.
            Action::Reset(_) if statuses.iter().any(Option::is_some) => {}
            Action::Reset(nic) => _ = network.reset_all(nic),
        }
    }
    let has_failed = |rank: &Rank| rank.exit_status().is_some_and(|it| !it.success());
    within(seconds(60), || {
        let have_left = ranks.iter().all(|rank| rank.exit_status().is_some());
        (have_left || ranks.iter().any(|rank| has_failed(rank))).then_some(())
    });
    let codes = ranks.map(|rank| rank.exit_status().map(|status| status.code()));
    let is_sane = |code| matches!(code, None | Some(Some(0 | FAILED)));
    assert!(codes.into_iter().all(is_sane), "a rank crashed: {codes:?}");
    if codes != [Some(Some(0)); 2] {
        note(format_args!("{UNFINISHED}: {codes:?}"));
    }
}
