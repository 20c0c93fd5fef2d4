//! Holds the built library to what NCCL expects of a net plugin, through `dlopen`.
//!
//! A test is named `TARGET::vVERSION::TOPIC::CASE`, and each of its ranks is a process of its own.
//! With `NCCL_BUILTIN_DIR` naming the output of `scripts/nccl-builtin`, the same cases run on
//! NCCL's own transports, which checks the cases. `scripts/test-soft-roce` runs the targets that
//! need an RDMA stack. The `ipc-gpu` targets need NVIDIA's driver; `scripts/gpu-bundle` packs this
//! program for a machine that has it. A filter may list alternatives, with commas between them.

mod case;
mod cases;
mod endpoint;
mod gpu;
mod launch;
mod process;
mod rank;
mod remote;
mod seccomp;
mod target;

use std::sync::LazyLock;

use testkit::job::Peers;
use testkit::suite;

use crate::case::{Case, Run};
use crate::target::Target;

testkit::count_allocations!();

fn main() {
    if std::env::var_os(remote::RELAY_VARIABLE).is_some() {
        remote::relay();
    }
    let Some(name) = suite::requested_case() else {
        let case = |run: Run| {
            testkit::Case::launched(run.name(), move || launch::launch(run))
                .needs(move || run.obstacle())
        };
        // Most cases spend half their time waiting.
        let at_once = 1 + std::thread::available_parallelism().unwrap().get();
        return suite::run_cases(Target::all().flat_map(runs).map(case), Some(at_once));
    };
    let targets = Target::all().filter(|it| name.starts_with(it.name()));
    let run = targets
        .flat_map(runs)
        .find(|run| run.name() == name)
        .unwrap();
    match Peers::of_this_process() {
        Some(peers) => rank::play(run, peers),
        None => launch::launch_in_this_namespace(run),
    }
}

fn runs(target: Target) -> impl Iterator<Item = Run> {
    static CASES: LazyLock<Vec<Case>> = LazyLock::new(cases::all);
    CASES.iter().flat_map(move |case| case.runs(target))
}
