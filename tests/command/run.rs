//! `braid run`: the command's environment, its fate, and launchers.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use testkit::{Case, cases};

use crate::layout::*;

const FORWARDED: [&str; 4] = [
    "NCCL_NET_PLUGIN",
    "NCCL_NET",
    "NCCL_NET_PLUGIN_REF_COUNT",
    "LD_LIBRARY_PATH",
];

pub fn cases() -> Vec<Case> {
    cases![
        conflicting_settings_are_replaced_with_a_notice,
        gpu_direct_sets_what_cuda_ipc_needs_and_names_what_keeps_it_off,
        the_search_path_keeps_its_entries_and_has_no_empty_one,
        running_it_within_itself_changes_nothing_more,
        the_command_has_its_arguments_process_status_and_signals,
        a_command_that_cannot_start_has_the_status_that_a_shell_gives,
        open_mpi_is_told_to_forward_the_settings,
        other_launchers_keep_their_arguments,
    ]
}

fn conflicting_settings_are_replaced_with_a_notice() {
    let layout = Layout::checkout("release");
    let mut run = layout.braid(&["run", "env"]);
    run.env("NCCL_NET", "IB\x1b[2J").env("NCCL_NET_PLUGIN", "");
    run.env("NCCL_NET_PLUGIN_REF_COUNT", "0");
    let (_, stdout, stderr) = outcome(run.env("BRAID_GPU_DIRECT", "off"));
    let set = variables(&stdout);
    assert_eq!(
        FORWARDED.map(|name| &set[name])[..3],
        ["braid", "braid", "1"]
    );
    assert_eq!(set["BRAID_GPU_DIRECT"], "off");
    assert_eq!(
        stderr,
        "braid: NCCL_NET=braid replaces NCCL_NET=IB?[2J\n\
         braid: NCCL_NET_PLUGIN_REF_COUNT=1 replaces NCCL_NET_PLUGIN_REF_COUNT=0\n"
    );
}

fn gpu_direct_sets_what_cuda_ipc_needs_and_names_what_keeps_it_off() {
    let layout = Layout::checkout("release");
    let run = || layout.braid(&["run", "--gpu-direct", "env"]);
    let set = variables(&quietly(&mut run()));
    let names = [
        "BRAID_GPU_DIRECT",
        "NCCL_NET_GDR_LEVEL",
        "NCCL_NET_GDR_READ",
    ];
    assert_eq!(names.map(|name| &set[name]), ["on", "SYS", "1"]);

    for (name, value) in [("NCCL_P2P_DISABLE", "1"), ("BRAID_TRANSPORTS", "tcp")] {
        let (_, _, stderr) = outcome(run().env(name, value));
        assert!(stderr.contains(&format!("off, because {name}")), "{stderr}");
    }
    quietly(run().envs([("NCCL_P2P_DISABLE", "1"), ("BRAID_TRANSPORTS", "cuda-ipc")]));
}

fn the_search_path_keeps_its_entries_and_has_no_empty_one() {
    let layout = Layout::checkout("release");
    let ours = layout.directory().display().to_string();
    let later = format!("/a:{ours}:/b");
    for (old, kept) in [
        ("", ""),
        (":", ""),
        (":/a::/b;", ":/a:/b"),
        (&later, ":/a:/b"),
    ] {
        let listing = quietly(layout.braid(&["run", "env"]).env("LD_LIBRARY_PATH", old));
        assert_eq!(variables(&listing)["LD_LIBRARY_PATH"], ours.clone() + kept);
    }
}

fn running_it_within_itself_changes_nothing_more() {
    let layout = Layout::checkout("release");
    let once = ["run", "--gpu-direct", "--", "env"];
    let twice = [&once[..3], &["release/braid", "run", "--", "env"]].concat();
    let [once, twice] = [&once[..], &twice]
        .map(|arguments| quietly(layout.braid(arguments).env("LD_LIBRARY_PATH", "/a")));
    assert_eq!(once, twice);
}

fn the_command_has_its_arguments_process_status_and_signals() {
    let layout = Layout::checkout("release");
    let script = r#"printf '%s|' $$ "$@"; exit 42"#;
    let mut run = layout.braid(&["run", "sh", "-c", script, "sh", "--help", "--", "", ODD]);
    let child = run.stdout(Stdio::piped()).spawn().unwrap();
    let expected = format!("{}|--help|--||{ODD}|", child.id());
    let (status, stdout, _) = parts(child.wait_with_output().unwrap());
    assert_eq!((status, stdout), (Some(42), expected));

    // Rust ignores this signal in its own programs, and a command would inherit that.
    let killed = layout.braid(&["run", "sh", "-c", "kill -PIPE $$"]).status();
    assert_eq!(killed.unwrap().signal(), Some(libc::SIGPIPE));
}

fn a_command_that_cannot_start_has_the_status_that_a_shell_gives() {
    let layout = Layout::checkout("release");
    fs::write(layout.root.join("notes"), "").unwrap();
    for (arguments, expected, complaint) in [
        (&["run", "no-such-program"][..], 127, "PATH"),
        (&["run", "./notes"], 126, "executable"),
        (&["run"], 2, "<COMMAND>"),
        (&["run", "--gpu-dirct", "true"], 2, "--gpu-direct"),
    ] {
        let (status, _, stderr) = outcome(&mut layout.braid(arguments));
        assert_eq!(status, Some(expected), "{stderr}");
        assert!(stderr.contains(complaint), "{stderr}");
    }
}

/// `braid run` of a launcher that prints its arguments, and then Open MPI's list of variables.
pub fn launch(layout: &Layout, version: &str, line: &str) -> Command {
    let words: Vec<_> = line.split(' ').collect();
    let script = format!(
        "#!/bin/sh\n[ \"$1\" = --version ] && echo '{version}' || \
         printf '%s\\n' \"$*${{OMPI_MCA_mca_base_env_list:+ $OMPI_MCA_mca_base_env_list}}\""
    );
    fs::write(layout.root.join("script"), script).unwrap();
    quietly(layout.command("install").args(["script", words[0]]));
    layout.braid(&[&["run", "--"], &words[..]].concat())
}

fn open_mpi_is_told_to_forward_the_settings() {
    let layout = Layout::checkout("release");
    let mpirun = |line| launch(&layout, "mpirun (Open MPI) 4.1.4", line);
    let (exports, list) = (FORWARDED.join(" -x "), FORWARDED.join(";"));
    assert_eq!(
        quietly(&mut mpirun("./mpirun -n 1 a : -n 2 b")),
        format!("-x {exports} -n 1 a : -x {exports} -n 2 b\n")
    );
    assert_eq!(
        quietly(&mut mpirun("./mpiexec --mca mca_base_env_list A=1 a")),
        format!("--mca mca_base_env_list A=1;{list} a\n")
    );
    let mut listed = mpirun("./mpirun.openmpi a");
    listed.env("OMPI_MCA_mca_base_env_list", FORWARDED[0]);
    assert_eq!(quietly(&mut listed), format!("a {list}\n"));

    let (_, _, stderr) = outcome(&mut mpirun("./mpirun -x NCCL_NET=IB a"));
    assert!(stderr.contains("`-x NCCL_NET=IB` may override"), "{stderr}");
}

fn other_launchers_keep_their_arguments() {
    let layout = Layout::checkout("release");
    let launch = |line| launch(&layout, "HYDRA build details:", line);
    assert_eq!(quietly(&mut launch("./mpirun -n 2 a")), "-n 2 a\n");
    assert_eq!(quietly(&mut launch("./srun -n 2 a")), "-n 2 a\n");
    quietly(launch("./srun --export=ALL,A=1 a").env("SLURM_EXPORT_ENV", "NONE"));

    for (line, inherited) in [("./srun --export A a", "ALL"), ("./srun a", "NONE")] {
        let (_, _, stderr) = outcome(launch(line).env("SLURM_EXPORT_ENV", inherited));
        assert!(stderr.contains("--export=ALL"), "{stderr}");
    }
}
