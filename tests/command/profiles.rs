//! The profiles of `braid run` and `braid env`.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use serde_json::Value;
use testkit::{Case, cases, paths};

use crate::layout::*;
use crate::run::launch;

const PROFILE: &str = "BRAID_PROFILE";
const CHANNELS: &str = "NCCL_MIN_NCHANNELS";
const CHUNK: &str = "NCCL_P2P_NET_CHUNKSIZE";

pub fn cases() -> Vec<Case> {
    cases![
        each_sets_what_its_page_says,
        gpu_direct_and_cuda_ipc_imply_each_other,
        an_inherited_profile_acts_like_the_option,
        an_unknown_profile_is_an_error,
        the_users_values_win_and_are_forwarded,
        a_limit_on_channels_lowers_the_minimum,
        the_values_of_a_replaced_profile_are_not_the_users,
        a_dockerfile_ignores_the_environment,
    ]
}

fn run(layout: &Layout, options: &[&str]) -> Command {
    layout.braid(&[&["run"], options, &["env"]].concat())
}

fn set_by(command: &mut Command) -> BTreeMap<String, String> {
    variables(&quietly(command))
}

fn each_sets_what_its_page_says() {
    let layout = Layout::checkout("release");
    let page = fs::read_to_string(paths::source("docs/profiles.md")).unwrap();
    let rows = page.lines().filter(|line| line.starts_with("| `NCCL_"));
    let cells = |row| Vec::from_iter(str::split(row, '|').map(|it| it.trim_matches([' ', '`'])));
    let rows: Vec<_> = rows.map(cells).collect();
    for (column, profile) in (2..).zip(["tcp", "wan", "shm", "cuda-ipc"]) {
        let mut expected = set_by(&mut run(&layout, &["--gpu-direct", "--profile", "none"]));
        let filled = rows.iter().filter(|row| !row[column].is_empty());
        expected.extend(filled.map(|row| (row[1].into(), row[column].into())));
        expected.insert(PROFILE.into(), profile.into());
        let options = ["--gpu-direct", "--profile", profile];
        assert_eq!(set_by(&mut run(&layout, &options)), expected);
    }
    let plain = set_by(&mut run(&layout, &[]));
    assert!(!plain.contains_key(PROFILE) && !plain.contains_key(CHANNELS));
}

fn gpu_direct_and_cuda_ipc_imply_each_other() {
    let layout = Layout::checkout("release");
    let set = |options| set_by(&mut run(&layout, options));
    assert_eq!(set(&["--gpu-direct"]), set(&["--profile", "CUDA_IPC"]));
    assert_eq!(set(&["--gpu-direct"])[PROFILE], "cuda-ipc");
    let both = set(&["--gpu-direct", "--profile", "tcp"]);
    assert_eq!([&both[PROFILE], &both["BRAID_GPU_DIRECT"]], ["tcp", "on"]);
    assert!(!set(&["--profile", "tcp"]).contains_key("BRAID_GPU_DIRECT"));
}

fn an_inherited_profile_acts_like_the_option() {
    let layout = Layout::checkout("release");
    for (profile, spelling) in [("wan", " WAN"), ("cuda-ipc", "cuda_ipc")] {
        let expected = set_by(&mut run(&layout, &["--profile", profile]));
        assert_eq!(set_by(run(&layout, &[]).env(PROFILE, spelling)), expected);
        let file = format!("{PROFILE}={spelling}\n");
        fs::write(layout.root.join("home/.nccl.conf"), file).unwrap();
        assert_eq!(set_by(&mut run(&layout, &[])), expected);
    }
}

fn an_unknown_profile_is_an_error() {
    let layout = Layout::checkout("release");
    let given = outcome(&mut run(&layout, &["--profile", "fast"]));
    let inherited = outcome(run(&layout, &[]).env(PROFILE, "fast"));
    for ((status, stdout, stderr), expected) in [(given, 2), (inherited, 1)] {
        assert_eq!((status, &*stdout), (Some(expected), ""));
        assert!(stderr.contains("tcp, wan, shm"), "{stderr}");
    }
}

fn the_users_values_win_and_are_forwarded() {
    let layout = Layout::checkout("release");
    fs::write(layout.root.join("home/.nccl.conf"), format!("{CHUNK}=4096")).unwrap();
    let own = [(PROFILE, "tcp"), (CHANNELS, ODD)];
    let set = set_by(run(&layout, &[]).envs(own));
    assert_eq!((&*set[CHANNELS], set.get(CHUNK)), (ODD, None));

    let line = quietly(launch(&layout, "Open MPI", "./mpirun a").envs(own));
    let is_forwarded = |name| line.contains(&format!("-x {name} "));
    assert_eq!(
        [PROFILE, CHANNELS, CHUNK].map(is_forwarded),
        [true, true, false]
    );

    let json = quietly(layout.braid(&["env", "--json"]).envs(own));
    let json: Value = serde_json::from_str(&json).unwrap();
    assert_eq!(json["environment"][CHANNELS], ODD);
    let lines = quietly(layout.braid(&["env"]).envs(own));
    let evaluated = set_by(layout.command("sh").args(["-c", &(lines + "env")]));
    assert_eq!((&*evaluated[CHANNELS], evaluated.get(CHUNK)), (ODD, None));
}

fn a_limit_on_channels_lowers_the_minimum() {
    let layout = Layout::checkout("release");
    for limit in ["NCCL_MAX_NCHANNELS", "NCCL_MAX_CTAS"] {
        let set = set_by(run(&layout, &["--profile", "cuda-ipc"]).env(limit, "3"));
        assert_eq!(set[CHANNELS], "3");
    }
}

fn the_values_of_a_replaced_profile_are_not_the_users() {
    let layout = Layout::checkout("release");
    let [tcp, wan] = ["tcp", "wan"].map(|it| set_by(&mut run(&layout, &["--profile", it])));
    assert_ne!(tcp[CHUNK], wan[CHUNK]);
    let (_, stdout, stderr) = outcome(run(&layout, &["--profile", "tcp"]).envs(&wan));
    assert_eq!(variables(&stdout)[CHUNK], tcp[CHUNK]);
    assert!(
        stderr.contains("=tcp replaces BRAID_PROFILE=wan"),
        "{stderr}"
    );
    let (_, _, stderr) = outcome(run(&layout, &["--profile", "none"]).envs(&wan));
    let leftover = format!("NCCL_BUFFSIZE={} remains", wan["NCCL_BUFFSIZE"]);
    assert!(stderr.contains(&leftover), "{stderr}");
}

fn a_dockerfile_ignores_the_environment() {
    let layout = Layout::install("prefix", "lib");
    let print = |options: &[&str]| layout.braid(&[&["env", "--dockerfile"], options].concat());
    let tuned = quietly(&mut print(&["--profile", "tcp"]));
    assert!(tuned.contains("ENV BRAID_PROFILE=tcp\nENV NCCL_MIN_NCHANNELS="));

    fs::write(layout.root.join("home/.nccl.conf"), format!("{CHUNK}=4096")).unwrap();
    let own = [(PROFILE, "wan"), (CHANNELS, "31")];
    assert_eq!(quietly(print(&["--profile", "tcp"]).envs(own)), tuned);
    assert!(!quietly(print(&[]).envs(own)).contains(PROFILE));
}
