//! The tuner's answers, and that every rank of a job gets the same ones.

use std::ffi::c_int;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::Command;

use braid::tools::profile::{self, Profile};
use braid::{Communicator, Rendezvous, Transport, UniqueId};
use nccl_plugin_host::abi::INVALID_USAGE;
use nccl_plugin_host::abi::tuner::*;
use nccl_plugin_host::tuner::{Answer, Context, Costs, Tuner, VERSIONS};
use nccl_plugin_host::{Options, Plugin};
use testkit::doctor::{Diagnosis, doctor, text};
use testkit::mock::{Fabric, Host};
use testkit::process::set_env;
use testkit::rig::{Rig, code, infiniband};
use testkit::{Case, PATIENCE, Settings, case, cases, job, paths, warned};

use crate::peer::Peer;

const PROFILE: &str = "BRAID_PROFILE";
const TCP: (&str, &str) = (PROFILE, "tcp");
const COLLECTIVES: [c_int; 5] = [BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE];
const SMALL: usize = 64;
const LARGE: usize = 1 << 30;

/// NCCL would take a ring with LL128. A ring is best for Simple too.
const COSTS: Costs = {
    let mut costs = [[IGNORED; PROTOCOLS]; ALGORITHMS];
    costs[TREE] = [20.0, IGNORED, 50.0];
    costs[RING] = [30.0, 10.0, 40.0];
    costs
};
const UNTOUCHED: Answer = Answer {
    costs: COSTS,
    channels: 0,
};

pub fn cases() -> Vec<Case> {
    let mut all = cases![
        the_symbols_are_found_only_with_a_profile,
        large_collectives_take_simple,
        v2_leaves_the_choice_between_ring_and_tree_to_nccl,
        v2_asks_only_for_channels_that_exist,
        ignored_entries_stay_ignored,
        only_wan_adds_latency_and_only_to_the_network,
        one_node_is_left_alone,
        another_network_is_left_alone,
        the_users_protocol_wins => assert_left_to_nccl(("NCCL_PROTO", "LL128"), true),
        the_users_algorithm_wins => assert_left_to_nccl(("NCCL_ALGO", "Ring"), true),
        the_users_min_channels_win => assert_left_to_nccl(("NCCL_MIN_NCHANNELS", "31"), false),
        the_users_max_channels_win => assert_left_to_nccl(("NCCL_MAX_NCHANNELS", "1"), false),
        the_users_min_ctas_win => assert_left_to_nccl(("NCCL_MIN_CTAS", "31"), false),
        the_users_max_ctas_win => assert_left_to_nccl(("NCCL_MAX_CTAS", "1"), false),
        the_users_thresholds_win => assert_left_to_nccl(("NCCL_THREAD_THRESHOLDS", "8"), false),
        one_profile_connects_hosts_with_and_without_rdma,
        another_profile_is_refused => assert_refused(&[(PROFILE, "wan")], &["tcp on", "wan on"]),
        no_profile_is_refused => assert_refused(&[], &["tcp on", "none on", "--profile"]),
        one_ranks_own_protocol_is_refused =>
            assert_refused(&[TCP, ("NCCL_ALGO", "Ring")], &["NCCL_ALGO", "every rank"]),
        one_ranks_own_channels_are_refused =>
            assert_refused(&[TCP, ("NCCL_MAX_CTAS", "31")], &["own channels", "every rank"]),
        the_library_connects_whatever_the_profiles_are,
        the_doctor_suggests_no_profile_for_rdma,
    ];
    for profile in Profile::ALL {
        let name = format!("a_mixed_job_plans_alike_under_{profile}");
        all.push(case(name, move || a_mixed_job_plans_alike(profile)));
        if profile != Profile::None {
            let name = format!("channels_grow_with_the_share_under_{profile}");
            all.push(case(name, move || channels_grow_with_the_share(profile)));
        }
    }
    all
}

/// Sets the variables that `braid run --profile` would, and returns the profile's channels.
fn enter(profile: Profile) -> c_int {
    let variables = profile::variables(profile, |_| None);
    set_env([(PROFILE, profile.name())]);
    set_env(variables.iter().map(|(name, it)| (name, it.to_string())));
    let channels = variables.iter().find(|it| it.0 == "NCCL_MIN_NCHANNELS");
    channels.map_or(0, |it| it.1 as c_int)
}

fn start(profile: Profile, settings: Settings) -> Rig {
    enter(profile);
    Rig::start(&Host::default(), settings)
}

fn load(version: u32) -> Option<Tuner> {
    Tuner::load(paths::plugin(), version).unwrap()
}

/// The tuner of the communicator that a rig has made.
fn tuner(version: u32, ranks: usize, nodes: usize) -> Context {
    let comm_id = Options::default().comm_id;
    load(version).unwrap().init(comm_id, ranks, nodes).unwrap()
}

fn sizes() -> impl Iterator<Item = usize> {
    (0..32).flat_map(|shift| [2 << shift, 3 << shift])
}

/// Returns the latencies and the answer for every collective and size, and finalizes the tuner.
fn sweep(tuner: Context) -> (Latencies, Vec<Answer>) {
    let questions = COLLECTIVES
        .iter()
        .flat_map(|&it| sizes().map(move |bytes| (it, bytes)));
    let answers = questions.map(|(it, bytes)| tuner.ask(it, bytes, COSTS).unwrap());
    let outcome = (tuner.latencies, answers.collect());
    tuner.finalize().unwrap();
    outcome
}

fn is_untouched(tuner: Context) -> bool {
    let (latencies, answers) = sweep(tuner);
    latencies == Latencies::default() && answers.iter().all(|it| *it == UNTOUCHED)
}

fn choice(tuner: &Context, collective: c_int, bytes: usize) -> (usize, usize) {
    let answer = tuner.ask(collective, bytes, COSTS).unwrap();
    answer.choice().unwrap()
}

fn the_symbols_are_found_only_with_a_profile() {
    let found = || VERSIONS.filter_map(load).count();
    assert_eq!(found(), 0);
    for (value, expected) in [
        ("", 0),
        ("none", 0),
        ("fast", 0),
        ("tcp", 6),
        (" CUDA_IPC", 6),
    ] {
        set_env([(PROFILE, value)]);
        assert_eq!(found(), expected, "{value:?}");
    }
}

fn large_collectives_take_simple() {
    let _rig = start(Profile::Tcp, &[]);
    for version in VERSIONS {
        let tuner = tuner(version, 16, 2);
        for collective in COLLECTIVES {
            assert_eq!(tuner.ask(collective, SMALL, COSTS).unwrap().costs, COSTS);
            assert_eq!(choice(&tuner, collective, LARGE), (RING, SIMPLE));
        }
        for share in sizes() {
            let whole = tuner.ask(BROADCAST, share, COSTS);
            assert_eq!(tuner.ask(ALL_REDUCE, 16 * share, COSTS), whole);
        }
        assert_eq!(tuner.ask(ALL_REDUCE + 7, SMALL, COSTS), Ok(UNTOUCHED));
    }
}

fn channels_grow_with_the_share(profile: Profile) {
    let most = enter(profile);
    let _rig = start(profile, &[]);
    for version in VERSIONS {
        let tuner = tuner(version, 4, 4);
        let channels = |bytes| tuner.ask(ALL_GATHER, bytes, COSTS).unwrap().channels;
        let mut counts: Vec<_> = sizes().map(channels).collect();
        counts.dedup();
        assert_eq!((counts.pop(), counts[0]), (Some(0), 1), "{counts:?}");
        assert!(counts.is_sorted() && counts.len() > 1, "{counts:?}");
        assert!(counts.iter().all(|&count| count < most), "{counts:?}");
    }
}

fn v2_leaves_the_choice_between_ring_and_tree_to_nccl() {
    let _rig = start(Profile::Tcp, &[]);
    let tuner = tuner(2, 8, 4);
    assert_eq!(tuner.ask(ALL_REDUCE, LARGE, COSTS).unwrap().costs, COSTS);
    assert_eq!(choice(&tuner, ALL_GATHER, LARGE), (RING, SIMPLE));
}

fn v2_asks_only_for_channels_that_exist() {
    let _rig = Rig::start(&Host::default(), &[TCP]);
    let channels = |version| {
        tuner(version, 2, 2)
            .ask(REDUCE, SMALL, COSTS)
            .unwrap()
            .channels
    };
    assert_eq!([2, 3].map(channels), [0, 1]);
}

fn ignored_entries_stay_ignored() {
    let _rig = start(Profile::Tcp, &[]);
    let ignored = |costs: Costs| costs.map(|row| row.map(|cost| cost == IGNORED));
    let without_simple = COSTS.map(|[ll, ll128, _]| [ll, ll128, IGNORED]);
    for version in VERSIONS {
        let (_, answers) = sweep(tuner(version, 2, 2));
        assert!(answers.iter().all(|it| ignored(it.costs) == ignored(COSTS)));
        let answer = tuner(version, 2, 2).ask(ALL_REDUCE, LARGE, without_simple);
        assert_eq!(answer.unwrap().costs, without_simple);
    }
}

fn only_wan_adds_latency_and_only_to_the_network() {
    let rig = start(Profile::Tcp, &[]);
    assert_eq!(tuner(7, 8, 8).latencies, Latencies::default());
    drop(rig);
    enter(Profile::Wan);
    let net = Plugin::load(paths::plugin()).unwrap().init().unwrap();
    for version in 5..=7 {
        let mut latencies = tuner(version, 8, 8).latencies;
        let network = std::mem::take(&mut latencies.hardware[NET]);
        assert!(network.as_flattened().iter().all(|&us| us >= 1000.0));
        assert_eq!(latencies, Latencies::default());
    }
    net.finalize().unwrap();
}

fn one_node_is_left_alone() {
    let _rig = start(Profile::Wan, &[]);
    for version in VERSIONS {
        assert!(is_untouched(tuner(version, 8, 1)), "v{version}");
        assert!(!is_untouched(tuner(version, 8, 2)), "v{version}");
    }
}

fn another_network_is_left_alone() {
    enter(Profile::Wan);
    let mut rig = Rig::prepare(&Host::default(), &[("NCCL_NET", "Socket")]);
    assert!({ VERSIONS }.all(|version| is_untouched(tuner(version, 2, 2))));

    // A communicator's own configuration can name Braid in spite of NCCL_NET.
    rig.init(Options::default()).unwrap();
    for version in VERSIONS {
        assert_eq!(
            is_untouched(tuner(version, 2, 2)),
            version < 5,
            "v{version}"
        );
        assert!(is_untouched(load(version).unwrap().init(7, 2, 2).unwrap()));
    }
    drop(rig);
    assert!(is_untouched(tuner(7, 2, 2)));
}

/// The variable must take from the tuner either the protocol or the channels, and not both.
fn assert_left_to_nccl(variable: (&str, &str), is_protocol: bool) {
    let _rig = start(Profile::Tcp, &[variable]);
    for version in VERSIONS {
        let (_, answers) = sweep(tuner(version, 2, 2));
        assert_eq!(answers.iter().all(|it| it.costs == COSTS), is_protocol);
        assert_eq!(answers.iter().all(|it| it.channels == 0), !is_protocol);
    }
}

fn a_mixed_job_plans_alike(profile: Profile) {
    let mut fabric = None;
    let prepare = |rank, command: &mut Command| {
        let host = if rank == 0 {
            infiniband()
        } else {
            Host::default()
        };
        command.envs(fabric.get_or_insert_with(Fabric::new).environment(&host));
    };
    job::run(2, prepare, |peers| {
        enter(profile);
        let net = Plugin::load(paths::plugin()).unwrap().init().unwrap();
        let device = net.properties(0).unwrap();
        let mut plans = Vec::new();
        for version in VERSIONS.filter(|&version| load(version).is_some()) {
            for (ranks, nodes) in [(2, 2), (16, 2), (24, 3)] {
                // The answers themselves would not fit in the socket between the ranks.
                let mut digest = DefaultHasher::new();
                format!("{:?}", sweep(tuner(version, ranks, nodes))).hash(&mut digest);
                plans.push((version, ranks, digest.finish()));
            }
        }
        assert_eq!(plans.is_empty(), profile == Profile::None);
        let all = peers.all_gather((device.name, device.latency, plans));
        let [(rdma, latency, plans), (tcp, other_latency, other_plans)] = &all[..] else {
            panic!("the job has two ranks");
        };
        assert_eq!([rdma, tcp], ["mlx5_0", "lo"]);
        assert_eq!([*latency, *other_latency], [0.0; 2]);
        assert_eq!(plans, other_plans);
        net.finalize().unwrap();
    });
}

fn one_profile_connects_hosts_with_and_without_rdma() {
    let rig = Rig::start(&infiniband(), &[TCP]);
    Peer::spawn(&rig, &Host::default(), &[(PROFILE, "TCP")]).exchange(&rig);
    assert!(!warned(&[PROFILE]));
}

fn assert_refused(theirs: Settings, words: &[&str]) {
    let rig = Rig::start(&infiniband(), &[TCP]);
    let mut peer = Peer::spawn(&rig, &infiniband(), theirs);
    assert_eq!(code(peer.accept_from(&rig)), INVALID_USAGE);
    assert!(warned(&[&["accepting from"], words].concat()));
    assert_eq!(code(peer.connect_to(&rig)), INVALID_USAGE);
    assert!(warned(&[&["connecting to"], words].concat()));
}

fn the_library_connects_whatever_the_profiles_are() {
    let prepare = |rank, command: &mut Command| {
        let profile = if rank == 0 { "wan" } else { "none" };
        command.envs([(PROFILE, profile), ("BRAID_TRANSPORTS", "tcp")]);
    };
    job::run(2, prepare, |peers| {
        let id = (peers.rank == 0).then(|| UniqueId::new().unwrap().to_bytes().to_vec());
        let id = UniqueId::from_bytes(&peers.all_gather(id).remove(0).unwrap()).unwrap();
        let bootstrap = Rendezvous::join(&id, peers.rank, 2, PATIENCE).unwrap();
        let communicator = Communicator::new(&bootstrap).unwrap();
        let connection = communicator
            .connect(1 - peers.rank, 0)
            .wait(PATIENCE)
            .unwrap();
        assert_eq!(connection.transport(), Transport::Tcp);
        peers.meet();
    });
}

fn the_doctor_suggests_no_profile_for_rdma() {
    let _fabric = Fabric::enter(&infiniband());
    let [plain, tuned] = ["none", "tcp"].map(|it| Diagnosis::of(doctor().env(PROFILE, it)));
    for diagnosis in [&plain, &tuned] {
        diagnosis.assert_counts(0, 0);
        assert_eq!(diagnosis.0["profile"]["suggested"], "none");
    }
    let note = "BRAID_PROFILE=tcp is set although this host has RDMA";
    assert!(text(&tuned.0["profile"]["message"]).starts_with(note));
}
