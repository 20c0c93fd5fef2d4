//! The production state machines of a link, of liveness and of an exit, on a network that breaks
//! and a clock that the test owns.
//!
//! A schedule is a sequence of small steps by hosts, threads, adapters and cables, all chosen from
//! one seed. The simulation decides nothing for the link: it carries out the machines' actions, and
//! checks the rules, those on memory in [`memory`] and the others in [`oracle`].

mod control_paths;
mod departure;
mod fast_path;
mod faults;
mod memory;
mod network;
mod oracle;
mod path_set;
mod plan;
mod process;
mod receiving;
mod scripted;
mod sending;
mod steering;
mod world;

use std::panic;

use self::plan::Plan;
use self::world::World;
use super::random::{Random, for_each_seed};

const SCHEDULES: u64 = 10_000;
/// The schedules that must reach each rare case.
const ENOUGH: u64 = 10;

macro_rules! rare_cases {
    ($($case:ident,)*) => {
        #[derive(Clone, Copy, Debug)]
        enum Rare { $($case,)* }
        const RARE: &[Rare] = &[$(Rare::$case,)*];
    };
}

rare_cases! {
    FaultWhileProposing,
    FaultWhileFencing,
    FaultBeforeResume,
    Withdrawal,
    Reject,
    KeptToRdma,
    LeftSharedMemory,
    MemoryUnreachable,
    Failback,
    Reconnection,
    FlowsSilent,
    SlowPathKept,
    AdapterRemoved,
    TcpToVerbs,
    VerbsToTcp,
    LateDataMetTheFence,
    FenceInMidChunk,
    CompletionsLost,
    GrantsLost,
    CommitOfAPrefix,
    AcknowledgedAndLost,
    CommitBroughtEager,
    BytesLandedTwice,
    ClosedWithoutCommit,
    ClosedInMigration,
    FinalCommitDelivered,
    WatermarkAfterExit,
    ExitTold,
    ExitWaitedForLink,
    ExitWaitedForMessage,
    ExitTimedOut,
    LongDrain,
    PeerTimedOut,
    FenceFailed,
    OutOfCredit,
    EagerOutOfOrder,
    BulkEagerInPlace,
    BulkEagerReplayed,
    BulkEagerInClose,
    WindowGivenBack,
    GrantRequest,
    PathFull,
    SentWhole,
    Striped,
    Bounced,
    FenceWaited,
    StandbyDenied,
    GrantedOnFastPath,
    SlotsWrapped,
    Staged,
    ThirdRail,
    PacketOverwritten,
    ControlBytesRepeated,
    ControlPathLostInMidPacket,
    StandbyKept,
    StandbyGivenUp,
    ReturnKept,
    ReturnUndone,
    FlowsKept,
    FlowsGivenUp,
    FaultInTrial,
    SendsCrossedATrial,
    SendsWereSpread,
    SpreadPathsFailed,
    NoBetterRoute,
}

/// The rare cases of one schedule.
#[derive(Default)]
struct Reached(u128);

impl Reached {
    fn note(&mut self, case: Rare, has_happened: bool) {
        self.0 |= u128::from(has_happened) << case as u8;
    }

    fn has(&self, case: Rare) -> bool {
        self.0 >> case as u8 & 1 == 1
    }
}

#[test]
fn the_rules_hold_under_every_schedule() {
    let mut counts: Vec<_> = RARE.iter().map(|&case| (case, 0)).collect();
    let is_full_run = for_each_seed("PROTOCOL_SCHEDULES", SCHEDULES, |mut random| {
        let reached = World::new(Plan::new(&mut random), random).run();
        for (case, count) in &mut counts {
            *count += u64::from(reached.has(*case));
        }
    });
    println!("schedules that reached each rare case: {counts:?}");
    counts.retain(|(_, count)| *count < ENOUGH);
    assert!(!is_full_run || counts.is_empty(), "too rare: {counts:?}");
}

#[test]
fn a_removed_fence_is_caught() {
    let run = |seed, fences| {
        let mut random = Random::new(seed);
        let plan = Plan {
            fences,
            ..Plan::new(&mut random)
        };
        panic::catch_unwind(|| World::new(plan, random).run()).err()
    };
    let caught = (1..=500).find_map(|seed| Some((seed, run(seed, false)?)));
    let (seed, complaint) = caught.expect("no schedule missed the fence");
    let complaint = complaint.downcast::<String>().unwrap();
    assert!(
        complaint.contains("after its receive completed"),
        "{complaint}"
    );
    assert!(run(seed, true).is_none());
}
