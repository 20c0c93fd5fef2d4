//! `--memory gpu`, on the mock CUDA driver.

use std::fs;
use std::process::Command;

use serde_json::Value;
use testkit::mock::{Fabric, Gpu, Host};
use testkit::process::Run;
use testkit::{Case, cases};

use super::{FAULTY, LIBRARY, QUICK, bench, serve};

pub fn cases() -> Vec<Case> {
    cases![
        both_kinds_of_gpu_memory_go_over_cuda_ipc,
        staged_gpu_buffers_are_reported_with_the_transport_that_carried_them,
        a_yardstick_gets_gpu_buffers_if_it_takes_them,
        wrong_data_on_the_gpu_fails_the_run,
        a_device_that_takes_no_gpu_pointers_is_an_error_with_its_fix,
        a_server_takes_the_kind_of_memory_from_its_client,
        only_gpu_memory_needs_the_driver,
    ]
}

fn both_kinds_of_gpu_memory_go_over_cuda_ipc() {
    for (memory, way) in [("gpu", "VMM export"), ("gpu-legacy", "legacy IPC")] {
        let machine = Machine::new();
        let mut command = machine.measure(bench(&LIBRARY), memory);
        command.env("NCCL_DEBUG", "INFO").arg("--json");
        let (code, stdout, stderr) = Run::start(&mut command).end();
        assert_eq!(code, Some(0), "{stderr}");
        assert!(stderr.contains(&format!("cuda-ipc ({way})")), "{stderr}");
        let report: Value = serde_json::from_str(&stdout).unwrap();
        assert_eq!(report["plugins"][0]["memory"], memory);
        assert_eq!(report["plugins"][0]["transport"], "cuda-ipc");
    }
}

fn staged_gpu_buffers_are_reported_with_the_transport_that_carried_them() {
    for (variable, value, transport) in [
        ("NCCL_P2P_DISABLE", "1", "shm"),
        ("BRAID_TRANSPORTS", "tcp", "tcp"),
    ] {
        let machine = Machine::new();
        let mut command = machine.measure(bench(&LIBRARY), "gpu");
        let table = Run::start(command.env(variable, value)).succeeds();
        let line = table.lines().next().unwrap();
        let start = format!("braid over {transport}, ");
        assert!(line.starts_with(&start), "{table}");
        assert!(line.ends_with(", GPU buffers"), "{table}");
    }
}

fn a_yardstick_gets_gpu_buffers_if_it_takes_them() {
    let machine = Machine::new();
    let mut command = machine.measure(bench(&LIBRARY), "gpu");
    command.arg("--against").arg(&*FAULTY);
    let mut yardstick = |variables: &[(&str, &str)]| {
        let table = Run::start(command.envs(variables.iter().copied())).succeeds();
        let lines: Vec<_> = table.lines().collect();
        assert!(lines[0].starts_with("braid over cuda-ipc, "), "{table}");
        lines[1].to_owned()
    };
    let line = yardstick(&[]);
    assert!(line.starts_with("faulty over cuda-ipc, "), "{line}");
    assert!(line.ends_with(", GPU buffers"), "{line}");
    let line = yardstick(&[("HOST_ONLY", "1")]);
    assert!(line.starts_with("faulty over shm, "), "{line}");
    let ending = ", host buffers: it takes no GPU pointers";
    assert!(line.ends_with(ending), "{line}");
}

fn wrong_data_on_the_gpu_fails_the_run() {
    let machine = Machine::new();
    super::assert_wrong_data_fails(|command| {
        let mut command = machine.host(command);
        command.env("ON_GPU", "1").args(["--memory", "gpu"]);
        command
    });
}

fn a_device_that_takes_no_gpu_pointers_is_an_error_with_its_fix() {
    let machine = Machine::new();
    let mut command = machine.measure(bench(&LIBRARY), "gpu");
    Run::start(command.env_remove("BRAID_GPU_DIRECT")).fails_with(
        "rank 0: device lo of braid takes no GPU pointers; for Braid set BRAID_GPU_DIRECT=on",
    );
}

fn a_server_takes_the_kind_of_memory_from_its_client() {
    let machine = Machine::new();
    let client = |address: &str| {
        let mut command = machine.measure(bench(&LIBRARY), "gpu");
        Run::start(command.args(["--peer", address]))
    };
    let mut command = machine.host(bench(&LIBRARY));
    let (server, address) = serve(&mut command);
    let table = client(&address).succeeds();
    assert!(table.starts_with("braid over cuda-ipc, "), "{table}");
    server.succeeds();

    command = machine.host(bench(&LIBRARY));
    let (server, address) = serve(command.env_remove("BRAID_GPU_DIRECT"));
    client(&address).fails_with(&format!("rank 1 at {address}: device lo of braid takes no"));
    server.fails_with("hung up");
}

fn only_gpu_memory_needs_the_driver() {
    // The loader stops at this file, so it hides a real driver too.
    let dir = tempfile::tempdir().unwrap();
    let library = dir.path().join("libcuda.so.1");
    let run = |memory| {
        let mut command = super::quick("8");
        command.env("LD_LIBRARY_PATH", dir.path());
        Run::start(command.args(["--memory", memory]))
    };
    fs::write(&library, "not a library").unwrap();
    run("gpu").fails_with("needs NVIDIA's driver, and libcuda.so.1 cannot be loaded");
    assert!(run("host").succeeds().starts_with("braid over tcp, "));
    fs::copy(&*FAULTY, &library).unwrap();
    run("gpu").fails_with("libcuda.so.1 lacks cuInit");
}

/// One machine with a mock GPU. Dropping it fails the test if the driver was misused.
struct Machine(Fabric);

impl Machine {
    fn new() -> Self {
        Self(Fabric::new())
    }

    fn host(&self, mut command: Command) -> Command {
        command
            .envs(self.0.environment(&Host::new([])))
            .env("LD_LIBRARY_PATH", Gpu::cuda_search_path())
            .envs([("BRAID_GPU_DIRECT", "on"), ("NCCL_IB_DISABLE", "1")]);
        for variable in ["BRAID_TRANSPORTS", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"] {
            command.env_remove(variable);
        }
        command
    }

    fn measure(&self, command: Command, memory: &str) -> Command {
        let mut command = self.host(command);
        command.args(QUICK);
        command.args(["--sizes", "1,4097,2M", "--memory", memory]);
        command
    }
}
