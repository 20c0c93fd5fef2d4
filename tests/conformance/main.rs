//! Holds the built library to what NCCL expects of a net plugin, through `dlopen`.
//!
//! A test is named `TARGET::vVERSION::TOPIC::CASE`, and each of its ranks is a process of its own.
//! With `NCCL_BUILTIN_DIR` naming the output of `scripts/nccl-builtin`, the same cases run on
//! NCCL's own transports, which checks the cases. `scripts/test-soft-roce` runs the targets that
//! need an RDMA stack. The `ipc-gpu` targets need NVIDIA's driver; `scripts/gpu-bundle` packs this
//! program for a machine that has it. A filter may list alternatives, with commas between them.

mod allocations;
mod case;
mod cases;
mod emulation;
mod endpoint;
mod gpu;
#[path = "../sanitizer/heap.rs"]
mod heap;
mod launch;
#[path = "../mock/mod.rs"]
mod mock;
mod namespace;
mod process;
mod rank;
mod remote;
mod seccomp;
mod target;
mod wait;

use std::process::ExitCode;
use std::sync::LazyLock;

use libtest_mimic::{Arguments, Completion, Trial};

use crate::case::{Case, Run};
use crate::target::Target;

fn main() -> ExitCode {
    if std::env::var_os(remote::RELAY_VARIABLE).is_some() {
        return remote::relay();
    }
    if let Ok(name) = std::env::var(launch::RUN_VARIABLE) {
        let run = runs().find(|run| run.name() == name);
        rank::play(run.expect("the launcher names a known run"));
        return ExitCode::SUCCESS;
    }
    let mut arguments = Arguments::from_args();
    let alternatives = arguments.filter.take_if(|filter| filter.contains(','));
    let is_wanted = |run: &Run| {
        let has_one_of = |parts: &str| parts.split(',').any(|part| run.name().contains(part));
        alternatives.as_deref().is_none_or(has_one_of)
    };
    let trials = runs().filter(is_wanted).map(|run| {
        Trial::ignorable_test(run.name(), move || match run.obstacle() {
            Some(reason) => Ok(Completion::ignored_with(reason)),
            None => launch::launch(run).map(|()| Completion::Completed),
        })
    });
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

fn runs() -> impl Iterator<Item = Run> {
    static CASES: LazyLock<Vec<Case>> = LazyLock::new(cases::all);
    Target::ALL
        .into_iter()
        .flat_map(move |target| CASES.iter().flat_map(move |case| case.runs(target)))
}
