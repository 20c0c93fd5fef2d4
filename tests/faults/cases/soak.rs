//! One random fault after another. `FAULTS_SEED` chooses others, and `FAULTS_COUNT` how many.

use std::env;

use testkit::procfs::{Footprint, NO_THREAD_CACHES};
use testkit::rank::{Mix, Rank};
use testkit::{KIB, MIB, PATIENCE, Random, eventually, holds_within, note};

use crate::case::Case;
use crate::job::Job;
use crate::network::{Fault, Network, Nic, Plan};
use crate::stream::Stream;
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    let soak = |name: &str, count| {
        Case::named(name, move |network| soak(network, count))
            .cabled(Plan::rails(3).without_ipv6())
            .with("GLIBC_TUNABLES", NO_THREAD_CACHES)
    };
    vec![
        soak("soak::a_thousand_faults", 1000)
            .with("BRAID_PATH_TIMEOUT", "100")
            .on(&[Target::TcpWorkers]),
        soak("soak::three_hundred_faults", 300)
            .with("BRAID_PATH_TIMEOUT", "100")
            .on(&[Target::Tcp]),
        soak("soak::thirty_faults", 30).on(&[Target::Verbs]),
    ]
}

fn soak(network: &Network, count: usize) {
    let seed = env::var("FAULTS_SEED").map_or(1, |seed| seed.parse().unwrap());
    let count = env::var("FAULTS_COUNT").map_or(count, |count| count.parse().unwrap());
    let mut random = Random(seed);
    let (job, stream) =
        Job::running_with(network, Mix::UpTo(network.target.scaled(MIB, 256 * KIB)));
    let ranks = [&job.a, &job.b];
    // The first faults make what is kept for later ones, such as registrations on the standbys.
    let warm_up = count / 5;
    if network.target.in_guest() {
        fall_back_once(&stream);
    }
    let mut early = Vec::new();
    for number in 0..count {
        note(format_args!("fault {number} of seed {seed}"));
        break_rail(&stream, &mut random);
        let footprints = ranks.map(|rank| rank.footprint());
        note(format_args!("{footprints:?}"));
        if number < warm_up {
            early.push(footprints);
        }
    }
    stream.drain();
    let failovers = job.migrations().iter().filter(|found| !found.back).count();
    assert!(
        failovers > count / 2,
        "{count} faults caused only {failovers} failovers"
    );
    for (index, rank) in ranks.into_iter().enumerate() {
        let most = |field: fn(&Footprint) -> usize| {
            early.iter().map(|both| field(&both[index])).max().unwrap()
        };
        // One sample taken in the middle of a failover would hide a leak of half a megabyte.
        let mut heaps = Vec::from_iter(early.iter().map(|both| both[index].heap));
        heaps.sort_unstable();
        let before = Footprint {
            descriptors: most(|used| used.descriptors),
            threads: most(|used| used.threads),
            setup_threads: most(|used| used.setup_threads),
            heap: heaps[heaps.len() / 2],
            resident: most(|used| used.resident),
        };
        let settled = holds_within(PATIENCE, || has_not_grown(network, before, rank));
        let (host, now) = (rank.host, rank.footprint());
        let summary = format!("{host} went from {before:?} to {now:?}");
        assert!(settled, "{summary}");
        note(format_args!("after {failovers} failovers, {summary}"));
    }
    if network.target.in_guest() {
        for host in ["a", "b"] {
            // The link's own, and a control path on each of a few routes.
            eventually("spare queue pairs to go", || network.queue_pairs(host) <= 8);
        }
    }
    stream.finish();
}

/// Otherwise a rare fault would be the first to make what TCP needs, and look like a leak.
fn fall_back_once(stream: &Stream) {
    let (network, faults) = (stream.network, ["b2", "b1", "b0"].map(Fault::NoRdma));
    faults.iter().for_each(|&fault| network.inject(fault));
    stream.expect_over("tcp", "b0");
    faults.iter().for_each(|&fault| network.repair(fault));
    stream.expect_on("b0");
}

/// The margins are for control paths that were down when `before` was taken, and for the allocator,
/// which keeps memory for each of the threads that come and go on verbs.
fn has_not_grown(network: &Network, before: Footprint, rank: &Rank) -> bool {
    let now = rank.footprint();
    now.descriptors <= before.descriptors + 4
        && now.threads <= before.threads
        && now.heap <= before.heap + network.target.scaled(64, 256) * KIB
        // The sanitizer holds on to freed memory, to catch its use.
        && (now.resident <= before.resident + 4 * MIB || cfg!(sanitized))
}

/// Breaks the rail in use, sees traffic go on, and repairs it.
fn break_rail(stream: &Stream, random: &mut Random) {
    let network = stream.network;
    let start = stream.meter();
    stream.expect_progress();
    let rail = network.plan.segment(stream.meter().since(&start).busiest());
    let nic = random.pick(network.plan.segments[rail]);
    let mut faults = Vec::from_iter(choose(network, random, nic));
    // At times a second rail goes with it, which leaves the third.
    if random.below(8) == 0 {
        let other = network.plan.segments[(rail + 1 + random.below(2)) % 3];
        faults.push(Fault::Down(random.pick(other)));
    }
    faults.iter().for_each(|&fault| network.inject(fault));
    stream.expect_progress();
    faults.iter().for_each(|&fault| network.repair(fault));
}

/// Mostly faults that are reported, and so are over quickly. A reset needs no repair.
fn choose(network: &Network, random: &mut Random, nic: Nic) -> Option<Fault> {
    let resets = network.target.scaled(20, 1);
    Some(match random.below(20 + resets) {
        0..8 => Fault::Down(nic),
        8..11 => Fault::Unplugged(nic),
        11..14 => Fault::NoAddress(nic),
        14 => Fault::NoDevice(nic),
        15 => Fault::Silent(nic),
        16 => Fault::Deaf(nic),
        17 => Fault::Mute(nic),
        18..20 => network
            .target
            .scaled(Fault::Refusing(nic), Fault::NoRdma(nic)),
        _ => {
            network.reset_all(nic);
            return None;
        }
    })
}
